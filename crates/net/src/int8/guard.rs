//! Tells whether a tensor is like those of the calibration.

use super::calibration::Ranges;
use crate::ops::numbers::vectorized;
use crate::ops::view::View;

/// A value may lie this share of the calibrated range outside it, and is then clipped.
const MARGIN: f32 = 0.5;
/// An image that spans less than this share of the range would have too few of its bytes.
const LEAST_SPAN: f32 = 0.125;

/// The limits for each image of a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Guard {
    low: f32,
    high: f32,
    least_span: f32,
}

impl Guard {
    /// Admits all that is finite.
    pub const FINITE: Guard = Guard {
        low: f32::MIN,
        high: f32::MAX,
        least_span: 0.0,
    };

    pub fn around(ranges: &Ranges) -> Guard {
        let low = ranges.low.iter().copied().fold(0.0, f32::min);
        let high = ranges.high.iter().copied().fold(0.0, f32::max);
        let span = high - low;
        Guard {
            low: low - MARGIN * span,
            high: high + MARGIN * span,
            least_span: LEAST_SPAN * span,
        }
    }

    /// Whether every image of a tensor of f32 keeps the limits. Ranges hold 0, so zeros alone are
    /// exact, and are admitted.
    pub fn admits(&self, view: &View, storage: &[u8]) -> bool {
        let image_len = view.pixels * view.pitch;
        let line_len = if view.is_dense() {
            image_len
        } else {
            view.channels
        };
        view.elements::<f32>(storage)
            .chunks(image_len)
            .all(|image| {
                let mut extremes = [0.0, 0.0];
                for line in image.chunks(line_len.max(view.pitch)) {
                    extremes = widened(extremes, &line[..line_len]);
                }
                let [low, high] = extremes;
                let is_in_range = low >= self.low && high <= self.high;
                let spans_enough = high - low >= self.least_span || high == low;
                is_in_range && spans_enough
            })
    }
}

/// The least and the greatest of two extremes and some values. A NaN lies beyond the infinity of
/// its sign.
fn widened(extremes: [f32; 2], values: &[f32]) -> [f32; 2] {
    // As integers, floats are in order once all but the sign of the negative ones is flipped.
    // Flipping again undoes it.
    let flipped = |bits: i32| bits ^ ((bits >> (i32::BITS - 1)) & i32::MAX);
    let [mut low, mut high] = extremes.map(|extreme| flipped(extreme.to_bits().cast_signed()));
    [low, high] = vectorized(
        #[inline(always)]
        move || {
            for value in values {
                let rank = flipped(value.to_bits().cast_signed());
                low = low.min(rank);
                high = high.max(rank);
            }
            [low, high]
        },
    );
    [low, high].map(|rank| f32::from_bits(flipped(rank).cast_unsigned()))
}
