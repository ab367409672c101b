//! How kernels notice a value that a transform must not be given.

use conv_pack::cpu::{MAX_LANES, Simd};

/// 2^60. Below it in both the input and the weights, no transform leaves the range of f32 on the way.
pub const LEAST_MARK: f32 = (1_u64 << 60) as f32;

/// Keeps the first `count` lanes of a vector, and clears the others, which may hold anything.
#[inline(always)]
pub(super) fn first_lanes<S: Simd>(simd: S, vector: S::Vector, count: usize) -> S::Vector {
    static ONES_THEN_ZEROS: [[i32; MAX_LANES]; 2] = [[-1; MAX_LANES], [0; MAX_LANES]];
    simd.and(vector, simd.load(&ONES_THEN_ZEROS.as_flattened()[MAX_LANES - count.min(S::LANES)..][..S::LANES]))
}

/// Whether any lane is a NaN, or is at least `limit`.
#[inline(always)]
pub(super) fn reaches<S: Simd>(vector: S::Vector, limit: f32) -> bool {
    !bytemuck::must_cast_slice::<_, f32>(&[vector]).iter().fold(true, |below, &lane| below & (lane < limit))
}
