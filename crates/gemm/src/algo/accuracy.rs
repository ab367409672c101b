//! Whether a transform keeps its error bound with a layer's weights.
//!
//! Rounding errors that are independent add up like a filter's Euclidean norm. But channels may resemble each other, as
//! the frames of a video do. Then the weights of one tap act as their sum, and if they are alike too, every addition
//! rounds the same way. The estimate takes the worst of the three. Its constants were measured, not proved.

use conv_pack::Result;

use super::candidate::Refusal;
use super::marks::LEAST_MARK;
use crate::kernel::product::{Pass, Segment, Start, Strip};
use crate::layer::check::Part;

/// What the transforms may add to the error, over `max|x| * sum|w|`.
const ALLOWED_ERROR: f64 = 5e-6;
/// The largest errors of a tile with a gain of 1: of its transforms, of a sum over the root of its terms, and of a sum
/// of equal terms over their number.
const OF_TRANSFORMS: f64 = 2.6e-7;
const OF_SUMS: f64 = 4.5e-8;
const OF_EQUAL_SUMS: f64 = 4e-8;

/// The terms of a short sum.
pub const SHORT_SUM: usize = 32;

/// How the products of a position are added up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Summing {
    Whole,
    /// [`SHORT_SUM`] at a time, which is slower and drifts less.
    Short,
}

/// The largest norms among a layer's filters, each over the sum of that filter's magnitudes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Norms {
    /// The Euclidean norm of the weights, or that of each tap's running sum over the channels if it is larger.
    euclidean: f64,
    /// That of the running sums, as far as the weights agree in sign.
    alike: f64,
}

impl Norms {
    /// `Err` if a weight is as large as a mark, or is not a number.
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<Result<Norms, Refusal>> {
        let norms = filters.packed(&[], || {
            let (mut norms, mut running) = (Norms::default(), conv_pack::zeros::<f64>(problem.taps())?);
            for (group, filter) in filters.each() {
                let (mut magnitude, mut squares, mut running_squares) = (0.0, 0.0, 0.0);
                running.fill(0.0);
                for channel in 0..problem.channels {
                    for (tap, running) in running.iter_mut().enumerate() {
                        let weight = f64::from(filters.get(group, filter, channel, tap));
                        if weight.is_nan() || weight.abs() >= LEAST_MARK.into() {
                            return Ok(Err(Refusal::LargeWeight(weight)));
                        }
                        *running += weight;
                        magnitude += weight.abs();
                        squares += weight * weight;
                        running_squares += *running * *running;
                    }
                }
                // This is the Euclidean norm again, on average, if the signs are random.
                let summed = (2.0 * running_squares / (problem.channels + 1) as f64).sqrt() / magnitude;
                let agreement = running.iter().map(|sum| sum.abs()).sum::<f64>() / magnitude;
                // `max` passes over the NaN of a filter of zeros.
                norms.euclidean = norms.euclidean.max(squares.sqrt() / magnitude).max(summed);
                norms.alike = norms.alike.max(summed * agreement * agreement);
            }
            Ok(Ok(norms))
        })?;
        Ok(*norms)
    }

    /// Whether a tile keeps the bound, if it multiplies errors by `gain` and its sums have so many terms.
    pub fn allow(&self, gain: f64, terms: usize, summing: Summing) -> bool {
        let terms = if summing == Summing::Whole { terms } else { terms.min(SHORT_SUM) + terms / SHORT_SUM } as f64;
        let independent = self.euclidean * (OF_TRANSFORMS * OF_TRANSFORMS + OF_SUMS * OF_SUMS * terms).sqrt();
        gain * independent.max(self.alike * OF_EQUAL_SUMS * terms) <= ALLOWED_ERROR
    }
}

impl Summing {
    /// [`Pass::multiply`] in this way.
    #[inline]
    pub fn multiply(self, mut pass: Pass<'_>, strip: Strip<'_>, segments: &[Segment], sums: &mut [f32], pitch: usize) {
        if self == Summing::Whole || segments.is_empty() {
            return pass.multiply(strip, segments, sums, pitch);
        }
        if matches!(pass.start, Start::Sums) {
            pass.start = Start::Apart;
        }
        // The cuts follow the depth alone, since the lanes decide which segments are joined.
        let cut = |segment: Segment| {
            let (first, end) = (segment.depth, segment.depth + segment.words as usize);
            (first / SHORT_SUM..end.div_ceil(SHORT_SUM)).map(move |sum| {
                let own = first.max(sum * SHORT_SUM)..end.min((sum + 1) * SHORT_SUM);
                Segment::new(segment.input / 4 + own.start - first, own.start, own.len())
            })
        };
        let (mut parts, room) = (segments.iter().copied().flat_map(cut).peekable(), &mut [segments[0]; SHORT_SUM]);
        while let Some(first) = parts.next() {
            let rest = std::iter::from_fn(|| parts.next_if(|next| next.depth / SHORT_SUM == first.depth / SHORT_SUM));
            pass.multiply(strip, Segment::joined(std::iter::once(first).chain(rest), room), sums, pitch);
            (pass.start, pass.panels.ahead_depth) = (Start::Apart, 0);
        }
    }
}
