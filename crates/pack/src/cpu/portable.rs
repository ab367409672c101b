//! Any CPU: plain arrays, which the compiler vectorises for the target's baseline.

use super::descriptor::{ByteProducts, Descriptor};
use super::simd::{MAX_LANES, Native, Routine, Sealed, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

impl Sealed for Portable {}

impl Simd for Portable {
    const CPU: Descriptor = Descriptor {
        detect: || true,
        lanes: 4,
        word_bytes: 4,
        registers: 16,
        tile_rows: [3, 3, 0, 0],
        panel_vectors: &[2, 1],
        pixel_vectors: 3,
        multiplies_by_lane: false,
        broadcasts_operands: false,
        masks_lanes: false,
        byte_products: ByteProducts::Exact,
        has_quick_shorts: false,
        prefers_matrixmultiply: true,
        is_compact: true,
    };

    // A forced inlining would copy each loop over the lanes into the kernels before it is unrolled,
    // which builds slowly.
    lanewise_simd!(4 lanes, inline, fused false);
}

impl Native for Portable {
    type Unfused = Self;

    lanewise_native!(inline, fused false);
}

/// The portable vectors of reproducible layers. Without an instruction for it, each fused
/// multiply-add is a call, so these vectors are built quickly rather than made fast.
#[derive(Clone, Copy)]
pub struct Fused;

impl Sealed for Fused {}

impl Simd for Fused {
    const CPU: Descriptor = Descriptor {
        tile_rows: [1, 0, 0, 0],
        pixel_vectors: 1,
        panel_vectors: &[1],
        prefers_matrixmultiply: false,
        ..Portable::CPU
    };

    lanewise_simd!(4 lanes, inline(never), fused true);
}

impl Native for Fused {
    type Unfused = Portable;

    lanewise_native!(inline(never), fused true);
}
