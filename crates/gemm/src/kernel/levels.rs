//! Magnitudes on a coarse scale, on which the inputs of a transform are compared.

use conv_pack::cpu::{MAX_LANES, Real, Simd};

/// The exponent of a float and the first bits of its fraction. The lowest bit is also set if any
/// later one is.
///
/// Levels are in the order of the magnitudes, and a ratio is a difference. Zero has level 0, and
/// NaN the highest ones.
pub type Level = u16;

/// The levels of one type.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// The levels from one power of two to the next.
    pub octave: Level,
    /// The level of 1.
    pub one: Level,
    /// The level of infinity.
    pub infinite: Level,
    /// With inputs and weights within this many octaves of 1, no transform leaves the range of the
    /// type on the way.
    pub safe_octaves: Level,
}

impl Scale {
    pub const fn of(doubles: bool) -> Scale {
        let exponent_bits = if doubles { 11 } else { 8 };
        // The sign takes one bit of a level, and the fraction has what the exponent leaves.
        let octave = 1 << (Level::BITS - 1 - exponent_bits);
        let exponent_bias = (1 << (exponent_bits - 1)) - 1;
        let infinite_exponent = (1 << exponent_bits) - 1;
        let safe_octaves = if doubles { 480 } else { 60 };
        Scale {
            octave,
            one: exponent_bias * octave,
            infinite: infinite_exponent * octave,
            safe_octaves,
        }
    }

    pub fn is_safe(&self, level: Level) -> bool {
        level.abs_diff(self.one) < self.safe_octaves * self.octave
    }
}

/// The first 32 bits of a magnitude, of which the lowest is also set if any later one is.
#[inline(always)]
fn first_bits<T: Real>(value: T) -> u32 {
    let value = [value];
    let halves: &[u32] = bytemuck::must_cast_slice(&value);
    halves[T::HALVES - 1] & MAGNITUDE | u32::from(T::IS_DOUBLE && halves[0] & MAGNITUDE != 0)
}

#[inline(always)]
fn level_of_bits(bits: u32) -> Level {
    (bits >> 16) as Level | Level::from(bits & 0xffff != 0)
}

#[inline(always)]
pub fn level<T: Real>(value: T) -> Level {
    level_of_bits(first_bits(value))
}

#[inline(always)]
pub fn highest_among<T: Real>(values: &[T]) -> Level {
    let (chunks, rest) = values.as_chunks::<8>();
    let mut highest = rest
        .iter()
        .fold(0, |highest, &value| first_bits(value).max(highest));
    if !chunks.is_empty() {
        let mut lanes = [0; 8];
        for chunk in chunks {
            lanes
                .iter_mut()
                .zip(chunk)
                .for_each(|(lane, &value)| *lane = first_bits(value).max(*lane));
        }
        highest = lanes.into_iter().fold(highest, u32::max);
    }
    level_of_bits(highest)
}

/// The least magnitude whose first bits are this level.
#[inline]
pub fn at_level<T: Real>(level: Level) -> T {
    let mut value = [T::default()];
    bytemuck::cast_slice_mut::<_, u32>(&mut value)[T::HALVES - 1] = u32::from(level) << 16;
    value[0]
}

/// All bits but the sign.
const MAGNITUDE: u32 = u32::MAX >> 1;

/// Takes more values into a running maximum, which starts as zeros. Its lanes have at least the
/// values' levels.
#[inline(always)]
pub(super) fn louder<S: Simd>(simd: S, loudest: S::Vector, values: S::Vector) -> S::Vector {
    simd.max_i32(loudest, simd.and(values, simd.splat_i32(MAGNITUDE as i32)))
}

/// Keeps the first `count` lanes of a vector, and clears the others, which may hold anything.
#[inline(always)]
pub(super) fn first_lanes<S: Simd>(simd: S, vector: S::Vector, count: usize) -> S::Vector {
    static ONES_THEN_ZEROS: [[i32; MAX_LANES]; 2] = [[-1; MAX_LANES], [0; MAX_LANES]];
    let ones = count.min(S::LANES) * S::Real::HALVES;
    simd.and(
        vector,
        simd.load(
            &ONES_THEN_ZEROS.as_flattened()[MAX_LANES - ones..][..S::LANES * S::Real::HALVES],
        ),
    )
}

/// The highest level among the lanes.
#[inline(always)]
pub(super) fn highest<S: Simd>(vector: S::Vector) -> Level {
    highest_among(bytemuck::must_cast_slice::<_, S::Real>(&[vector]))
}
