//! Whether a transform keeps its error bound with a layer's weights.
//!
//! Rounding errors that are independent add up like a filter's Euclidean norm. But channels may
//! resemble each other, as the frames of a video do. Then the weights of one tap act as their sum,
//! and if they are alike too, every addition rounds the same way. The estimate takes the worst of
//! the three. Its constants were measured, not proved.

use conv_pack::cpu::Cpu;
use conv_pack::{Result, zeros};

use super::candidate::Refusal;
use crate::kernel::levels::Scale;
use crate::kernel::product::{Pass, Segment, Start, Strip};
use crate::layer::check::Part;
use crate::layer::filters::total;
use crate::layer::originals::FilterChannel;

/// What the transforms may add to the error, over `max|x| * sum|w|`. All errors here are those of
/// f32. In f64 they are 2^-29 times as large, but the transformed weights and the twiddles are not
/// rounded from a wider type.
pub const ALLOWED_ERROR: f64 = 5e-6;
/// The largest error of the transforms of a tile with a gain of 1.
const OF_TRANSFORMS: f64 = 2.6e-7;
/// The largest error of a sum, over the root of the number of its terms.
const OF_SUMS: f64 = 4.5e-8;
/// The largest error of a sum of equal terms, over their number.
const OF_EQUAL_SUMS: f64 = 4e-8;

/// How many times larger the transforms' errors are in f64, whose weights and twiddles come from no
/// wider type.
const UNROUNDED: f64 = 1.5;

/// The terms of a short sum.
pub const SHORT_SUM: usize = 32;

/// How the products of a position are added up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Summing {
    Whole,
    /// [`SHORT_SUM`] at a time, which is slower and drifts less.
    Chunked,
}

/// The largest norms among a layer's filters, each over the sum of that filter's magnitudes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Norms {
    /// The Euclidean norm of the weights, or that of each tap's running sum over the channels if it
    /// is larger.
    euclidean: f64,
    /// The Euclidean norm of the running sums, as far as the weights agree in sign.
    alike: f64,
}

/// The weights that are read at a time, unless one channel has more.
const COPIED_WEIGHTS: usize = 1024;

fn power_of_two(exponent: u16) -> f64 {
    const BIAS: u64 = f64::MAX_EXP as u64 - 1;
    f64::from_bits((BIAS + u64::from(exponent)) << (f64::MANTISSA_DIGITS - 1))
}

impl Norms {
    /// `Err` if a weight could leave the range of its type in a transform, or is not a number.
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<Result<Norms, Refusal>> {
        let norms = filters.remembered(|| {
            let octaves = Scale::of(problem.cpu.has_doubles()).safe_octaves;
            let limit = power_of_two(octaves);
            let mut norms = Norms::default();
            let taps = problem.taps();
            let together = (COPIED_WEIGHTS / taps).clamp(1, problem.channels);
            let mut running = zeros::<f64>(taps)?;
            let mut copy = zeros::<f64>(together * taps)?;
            let mut sums = zeros::<f64>(together * taps)?;
            for filter in filters.each() {
                let mut magnitude = 0.0;
                let mut squares = 0.0;
                let mut running_squares = 0.0;
                running.fill(0.0);
                for first in (0..problem.channels).step_by(together) {
                    let weights = &mut copy[..together.min(problem.channels - first) * taps];
                    filters.originals.copy_taps(
                        FilterChannel {
                            channel: first,
                            ..filter
                        },
                        weights,
                    );
                    for (weights, sums) in
                        weights.chunks_exact(taps).zip(sums.chunks_exact_mut(taps))
                    {
                        for ((running, weight), sum) in running.iter_mut().zip(weights).zip(sums) {
                            *running += weight;
                            *sum = *running;
                        }
                    }
                    magnitude += total(weights, f64::abs);
                    squares += total(weights, |weight| weight * weight);
                    running_squares += total(&sums[..weights.len()], |sum| sum * sum);
                    let is_wild = |weight: f64| weight.is_nan() || weight.abs() >= limit;
                    if is_wild(magnitude)
                        && let Some(&weight) = weights.iter().find(|&&weight| is_wild(weight))
                    {
                        return Ok(Err(Refusal::LargeWeight(weight, octaves)));
                    }
                }
                if magnitude > 0.0 && magnitude * limit < 1.0 {
                    // The squares may have vanished, so the worst is assumed.
                    norms.euclidean = norms.euclidean.max(1.0);
                }
                // With random signs, the norm of the running sums is on average the Euclidean norm
                // again.
                let summed =
                    (2.0 * running_squares / (problem.channels + 1) as f64).sqrt() / magnitude;
                let agreement = total(&running, f64::abs) / magnitude;
                // `max` passes over the NaN of a filter of zeros.
                norms.euclidean = norms.euclidean.max(squares.sqrt() / magnitude).max(summed);
                norms.alike = norms.alike.max(summed * agreement * agreement);
            }
            Ok(Ok(norms))
        })?;
        Ok(*norms)
    }

    /// The error of a tile that multiplies errors by `gain`, and whose sums have so many terms.
    pub fn error(&self, cpu: Cpu, gain: f64, terms: usize, summing: Summing) -> f64 {
        let terms = if summing == Summing::Whole {
            terms
        } else {
            terms.min(SHORT_SUM) + terms / SHORT_SUM
        } as f64;
        let of_transforms = OF_TRANSFORMS * if cpu.has_doubles() { UNROUNDED } else { 1.0 };
        let independent =
            self.euclidean * (of_transforms * of_transforms + OF_SUMS * OF_SUMS * terms).sqrt();
        gain * independent.max(self.alike * OF_EQUAL_SUMS * terms)
    }
}

impl Summing {
    /// [`Pass::multiply`], with the products added up in this way.
    #[inline]
    pub fn multiply(
        self,
        pass: Pass<'_>,
        strip: Strip<'_>,
        segments: &[Segment],
        sums: &mut [u8],
        pitch: usize,
    ) {
        if self == Summing::Whole || segments.is_empty() {
            return pass.multiply(strip, segments, sums, pitch);
        }
        Self::multiply_in_short_sums(pass, strip, segments, sums, pitch)
    }

    fn multiply_in_short_sums(
        mut pass: Pass<'_>,
        strip: Strip<'_>,
        segments: &[Segment],
        sums: &mut [u8],
        pitch: usize,
    ) {
        let word_bytes = pass.panels.kernels.word_bytes();
        if matches!(pass.start, Start::Sums) {
            pass.start = Start::Apart;
        }
        // The cuts follow the depth alone, since the lanes decide which segments are joined.
        let cut = |segment: Segment| {
            let first = segment.depth;
            let end = segment.depth + segment.words as usize;
            (first / SHORT_SUM..end.div_ceil(SHORT_SUM)).map(move |sum| {
                let own = first.max(sum * SHORT_SUM)..end.min((sum + 1) * SHORT_SUM);
                Segment::new(
                    segment.input + (own.start - first) * word_bytes,
                    own.start,
                    own.len(),
                )
            })
        };
        let mut parts = segments.iter().copied().flat_map(cut).peekable();
        let room = &mut [segments[0]; SHORT_SUM];
        while let Some(first) = parts.next() {
            let rest = std::iter::from_fn(|| {
                parts.next_if(|next| next.depth / SHORT_SUM == first.depth / SHORT_SUM)
            });
            pass.multiply(
                strip,
                Segment::joined(std::iter::once(first).chain(rest), room, word_bytes),
                sums,
                pitch,
            );
            pass.start = Start::Apart;
            pass.panels.ahead_depth = 0;
        }
    }
}
