//! Rounds one packet in f64, which has room for the square of any f32.

use super::packets::MAX_CHANNELS;

/// The norm that a row's packet is scaled to, before it is rounded.
pub const ROW_NORM: f64 = 32750.0;
/// The norm that a filter's packet is scaled to.
const FILTER_NORM: f64 = 65500.0;

// Rounding moves a value of a row by at most a half, and a weight by at most 1.
const _: () = {
    let rounding = MAX_CHANNELS.isqrt() as f64 + 1.0;
    assert!(ROW_NORM + rounding / 2.0 < i16::MAX as f64);
    assert!((ROW_NORM + rounding / 2.0) * (FILTER_NORM + rounding) < i32::MAX as f64);
};

/// Adding this number rounds a value to an integer. Without SSE4.1, `round_ties_even` would be a
/// call.
const WHOLE: f64 = (3_u64 << 51) as f64;

#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    norm: f64,
    /// The least magnitude of a rounded value, unless it was 0 before.
    least: f64,
}

impl Rounding {
    pub const ROW: Rounding = Rounding {
        norm: ROW_NORM,
        least: 0.0,
    };
    /// No weight becomes 0, since its sign decides what an infinite input gives.
    pub const FILTER: Rounding = Rounding {
        norm: FILTER_NORM,
        least: 1.0,
    };
    /// Transformed weights meet no infinity, and so may become 0.
    pub const TRANSFORMED_FILTER: Rounding = Rounding {
        norm: FILTER_NORM,
        least: 0.0,
    };

    /// Turns finite values into whole multiples of a scale, and gives the scale.
    pub fn round(self, values: &mut [f64]) -> f32 {
        // Several sums side by side do not wait for each other.
        const CHAINS: usize = 8;
        let mut squares = [0.0_f64; CHAINS];
        let mut largest = [0.0_f64; CHAINS];
        let mut take_in = |chunk: &[f64]| {
            for (lane, value) in chunk.iter().enumerate() {
                squares[lane] += value * value;
                largest[lane] = if value.abs() > largest[lane] {
                    value.abs()
                } else {
                    largest[lane]
                };
            }
        };
        let (chunks, rest) = values.as_chunks::<CHAINS>();
        chunks.iter().for_each(|chunk| take_in(chunk));
        take_in(rest);
        let norm = squares.iter().sum::<f64>().sqrt();
        let largest = largest.into_iter().fold(0.0, f64::max);
        if largest == 0.0 {
            return 0.0;
        }
        // A subnormal scale has few digits, so it must be rounded up before it is used.
        let scale = ((norm / self.norm).max(largest / f64::from(i16::MAX)) as f32).next_up();
        let inverse = 1.0 / f64::from(scale);
        for value in values {
            let least = if *value == 0.0 { 0.0 } else { self.least };
            let magnitude = value.abs() * inverse + WHOLE - WHOLE;
            *value = if magnitude > least { magnitude } else { least }.copysign(*value);
        }
        scale
    }

    /// Writes rounded values and their scale as a packet of `pairs` pairs, whose words lie `step`
    /// apart.
    pub fn write(values: &[f64], scale: f32, pairs: usize, to: &mut [u32], step: usize) {
        let half = |channel: usize| {
            values
                .get(channel)
                .map_or(0, |&value| (value + WHOLE).to_bits() as u32 & 0xffff)
        };
        for pair in 0..pairs {
            to[pair * step] = half(pair) | half(pairs + pair) << 16;
        }
        to[pairs * step] = scale.to_bits();
    }
}
