//! Prepares a layer's weights for the fast precision, and tells whether they keep its error bound.
//!
//! A scale serves a whole [packet](crate::kernel::scaled), so a small channel beside a large one
//! would lose its digits, although its weights may make up for its size. So each input channel is
//! multiplied by a *factor*, which is the norm of its weights over all filters, and its weights are
//! divided by that. Every channel then counts as much as it matters.

use std::sync::Arc;

use conv_pack::{Result, zeros};

use super::candidate::Refusal;
use crate::kernel::scaled::{MAX_CHANNELS, Packets, ROW_NORM, Rounding};
use crate::layer::check::Part;
use crate::layer::filters::total;
use crate::layer::problem::Problem;

/// What the rounding of both operands may add to an output's error, over `max|x| * sum|w|`. The
/// rest of the promised 4e-3 is left to the sums in f32 and to a transform.
pub const ROUNDING_ERROR: f64 = 3.8e-3;
/// Scaled words are taken only where they are expected to be quicker by this share. Less is not
/// worth their digits, and is within the error of the estimate.
pub const LEAST_GAIN: f64 = 0.05;
/// With fewer channels, the scales cost more than the narrower product saves.
const LEAST_CHANNELS: usize = 16;
/// Filters whose magnitudes add up to less are outside the promise: their scales are subnormal.
const LEAST_MAGNITUDE: f64 = 1e-36;
/// A filter's norm stays below 2 to this power, so that no sum times its scale leaves f32.
const MAX_OCTAVES: u16 = 60;
/// The least factor of a channel that has weights. It keeps the squares of ordinary inputs normal.
const LEAST_FACTOR: f64 = 1e-9;
/// Factors are lowered by up to this share, each by another. Equal channels would otherwise all
/// round the same way.
const DITHER: f64 = 0.1;
/// The fractions of this number's multiples spread the channels evenly over the dither.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

/// The values of `is_scaled` that are worth a candidate: `false`, and `true` too where the fast
/// precision may gain.
pub fn scalings(problem: &Problem) -> impl Iterator<Item = bool> + use<> {
    std::iter::once(false)
        .chain((problem.may_scale && problem.channels >= LEAST_CHANNELS).then_some(true))
}

#[derive(Debug)]
pub struct Balance {
    /// A factor for each channel of each group, from 0 to 1.
    pub factors: Vec<f32>,
    /// The inverse of each factor, and 0 for a channel without weights.
    inverses: Vec<f64>,
    /// The largest Euclidean norm of a divided filter, over the sum of that filter's own
    /// magnitudes.
    pub euclidean: f64,
}

impl Balance {
    /// The packets of the plain product.
    pub fn plain_packets(channels: usize) -> Packets {
        Packets::new(channels, MAX_CHANNELS)
    }

    /// `Err` unless the plain product is proved to keep the bound with these weights, on any input.
    pub fn of(part: &Part<'_>) -> Result<Result<Arc<Balance>, Refusal>> {
        let balance = part.filters.remembered(|| {
            let factors = match factors(part)? {
                Ok(factors) => factors,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let inverses = factors.iter().map(|&factor| {
                if factor > 0.0 {
                    1.0 / f64::from(factor)
                } else {
                    0.0
                }
            });
            let mut balance = Balance {
                inverses: inverses.collect(),
                factors,
                euclidean: 0.0,
            };
            let error = balance.measure(part)?;
            Ok(Refusal::LargeError
                .unless(error <= ROUNDING_ERROR)
                .map(|()| Arc::new(balance)))
        })?;
        Ok(Result::clone(&balance))
    }

    /// Divides the weights of a packet that starts with this channel of the layer. They lie `step`
    /// apart.
    pub fn divide<T: Copy + Into<f64>>(
        &self,
        first: usize,
        weights: &[T],
        step: usize,
        to: &mut [f64],
    ) {
        for (index, (to, inverse)) in to.iter_mut().zip(&self.inverses[first..]).enumerate() {
            *to = weights[index * step].into() * inverse;
        }
    }

    /// The norm of some channels' factors. It is the largest norm of their packet where no input is
    /// above 1.
    pub fn norm(factors: &[f32]) -> f64 {
        factors
            .iter()
            .map(|&factor| f64::from(factor) * f64::from(factor))
            .sum::<f64>()
            .sqrt()
    }

    /// Sets `euclidean`, and gives the largest error of the plain product over `max|x| * sum|w|`.
    ///
    /// An input is off by at most half its scale. A weight is off by what rounding it here shows,
    /// times an input of at most its channel's factor.
    fn measure(&mut self, Part { problem, filters }: &Part<'_>) -> Result<f64> {
        let packets = Balance::plain_packets(problem.channels);
        let taps = problem.taps();
        let groups = self.factors.chunks(problem.channels);
        let largest_scales: Vec<f64> = groups
            .flat_map(|factors| {
                packets
                    .each()
                    .map(|own| Balance::norm(&factors[own]) / ROW_NORM)
            })
            .collect();
        let mut divided = [0.0; MAX_CHANNELS];
        let mut rounded = [0.0; MAX_CHANNELS];
        let mut worst = 0.0_f64;
        let mut euclidean = 0.0_f64;
        filters.visit(|number, weights| {
            let group = number / problem.filters;
            let mut error = 0.0;
            let mut squares = 0.0;
            for (channels, input_scale) in packets
                .each()
                .zip(&largest_scales[group * packets.count()..])
            {
                let first = group * problem.channels + channels.start;
                let divided = &mut divided[..channels.len()];
                let rounded = &mut rounded[..channels.len()];
                for tap in 0..taps {
                    self.divide(
                        first,
                        &weights[channels.start * taps + tap..],
                        taps,
                        divided,
                    );
                    squares += total(divided, |weight| weight * weight);
                    rounded.copy_from_slice(divided);
                    let scale = f64::from(Rounding::FILTER.round(rounded));
                    for ((term, whole), &factor) in divided
                        .iter_mut()
                        .zip(&*rounded)
                        .zip(&self.factors[first..])
                    {
                        let weight = whole * scale;
                        *term = (weight - *term).abs() * f64::from(factor)
                            + weight.abs() * input_scale / 2.0;
                    }
                    error += total(divided, |term| term);
                }
            }
            let magnitude = total(weights, f64::abs);
            if magnitude >= LEAST_MAGNITUDE {
                worst = worst.max(error / magnitude);
                euclidean = euclidean.max(squares.sqrt() / magnitude);
            }
        })?;
        self.euclidean = euclidean;
        Ok(worst)
    }
}

/// The factors of all channels. Each filter counts alike in them, whatever its size.
fn factors(Part { problem, filters }: &Part<'_>) -> Result<Result<Vec<f32>, Refusal>> {
    let taps = problem.taps();
    let limit = (1_u64 << MAX_OCTAVES) as f64;
    let mut shares = zeros::<f64>(problem.groups * problem.channels * taps)?;
    let mut wild = None;
    filters.visit(|number, weights| {
        let squares = total(weights, |weight| weight * weight);
        if squares.is_nan() || squares.sqrt() >= limit {
            wild = weights
                .iter()
                .map(|weight| weight.abs())
                .max_by(f64::total_cmp);
        } else if squares > 0.0 {
            let inverse = 1.0 / squares;
            let shares = &mut shares[number / problem.filters * weights.len()..];
            shares
                .iter_mut()
                .zip(weights)
                .for_each(|(share, weight)| *share += weight * weight * inverse);
        }
    })?;
    if let Some(weight) = wild {
        return Ok(Err(Refusal::LargeWeight(weight, MAX_OCTAVES)));
    }
    let norms: Vec<f64> = shares
        .chunks(taps)
        .map(|channel| channel.iter().sum::<f64>().sqrt())
        .collect();
    let of_groups = norms.chunks(problem.channels).flat_map(|norms| {
        let largest = norms.iter().copied().fold(0.0, f64::max);
        norms.iter().enumerate().map(move |(channel, &norm)| {
            let dither = 1.0 - DITHER * (channel as f64 * GOLDEN_RATIO).fract();
            if norm > 0.0 {
                ((norm / largest).max(LEAST_FACTOR) * dither) as f32
            } else {
                0.0
            }
        })
    });
    Ok(Ok(of_groups.collect()))
}
