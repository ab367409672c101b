//! Magnitudes on a coarse scale, on which the inputs of a transform are compared.

use conv_pack::cpu::{MAX_LANES, Real, Simd};

/// The exponent of a float and the first bits of its fraction. The lowest bit is also set if any later one is.
///
/// Levels are in the order of the magnitudes, and a ratio is a difference. Zero has level 0, and NaN the highest ones.
pub type Level = u16;

/// The levels of one type.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// The levels from one power of two to the next.
    pub octave: Level,
    pub one: Level,
    pub infinite: Level,
    /// With inputs and weights within this many octaves of 1, no transform leaves the range of the type on the way.
    pub safe_octaves: Level,
}

impl Scale {
    pub const fn of(doubles: bool) -> Scale {
        let octave = if doubles { 1 << 4 } else { 1 << 7 };
        Scale { octave, one: 0x4000 - octave, infinite: 0x8000 - octave, safe_octaves: if doubles { 480 } else { 60 } }
    }

    pub fn is_safe(&self, level: Level) -> bool {
        level.abs_diff(self.one) < self.safe_octaves * self.octave
    }
}

#[inline(always)]
pub fn level<T: Real>(value: T) -> Level {
    highest_among(&[value])
}

#[inline(always)]
pub fn highest_among<T: Real>(values: &[T]) -> Level {
    let mut highest = 0;
    for halves in bytemuck::must_cast_slice::<T, u32>(values).chunks_exact(T::HALVES) {
        let has_rest = T::IS_DOUBLE && halves[0] & MAGNITUDE != 0;
        highest = (halves[T::HALVES - 1] & MAGNITUDE | u32::from(has_rest)).max(highest);
    }
    (highest >> 16) as Level | Level::from(highest & 0xffff != 0)
}

/// The least magnitude whose first bits are this level.
#[inline]
pub fn at_level<T: Real>(level: Level) -> T {
    let mut value = [T::default()];
    bytemuck::cast_slice_mut::<_, u32>(&mut value)[T::HALVES - 1] = u32::from(level) << 16;
    value[0]
}

const MAGNITUDE: u32 = u32::MAX >> 1;

/// Takes more values into a running maximum, which starts as zeros. Its lanes have at least the values' levels.
#[inline(always)]
pub(super) fn louder<S: Simd>(simd: S, loudest: S::Vector, values: S::Vector) -> S::Vector {
    simd.max_i32(loudest, simd.and(values, simd.splat_i32(MAGNITUDE as i32)))
}

/// Keeps the first `count` lanes of a vector, and clears the others, which may hold anything.
#[inline(always)]
pub(super) fn first_lanes<S: Simd>(simd: S, vector: S::Vector, count: usize) -> S::Vector {
    static ONES_THEN_ZEROS: [[i32; MAX_LANES]; 2] = [[-1; MAX_LANES], [0; MAX_LANES]];
    let ones = count.min(S::LANES) * S::Real::HALVES;
    simd.and(vector, simd.load(&ONES_THEN_ZEROS.as_flattened()[MAX_LANES - ones..][..S::LANES * S::Real::HALVES]))
}

/// The highest level among the lanes.
#[inline(always)]
pub(super) fn highest<S: Simd>(vector: S::Vector) -> Level {
    highest_among(bytemuck::must_cast_slice::<_, S::Real>(&[vector]))
}
