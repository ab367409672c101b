//! Lowers a transposed convolution to ordinary ones.
//!
//! Input `i` and tap `t` add to output `i * stride + t * dilation - pad`. The outputs with the same
//! remainder by the stride are a *phase*: they share their taps, and read the input at stride 1. So
//! no zeros are inserted, and each output is written once. A phase is numbered by its first tap.
//!
//! ```text
//! five taps at stride 3     phase 0: taps 0 and 3 \  one convolution of two taps, with twice the filters
//!                           phase 1: taps 1 and 4 /
//!                           phase 2: tap  2          another of one tap
//! ```

use std::ops::Range;

use conv_pack::{Axis, Error, Padding, PerAxis, Result, checked_extent, ensure};

use super::originals::Taps;
use super::problem::{Placement, Problem};

/// More convolutions than this take longer to plan than to run.
const MANY_PARTS: usize = 64;
/// A bound on the memory that a plan needs for each convolution, besides its weights.
const PART_BYTES: usize = 4096;
/// Phases are not joined if that computes more than this many times the outputs along some axis.
const MAX_WASTE: usize = 16;

/// Gives the axes of a transposed layer their pad and output size.
pub fn complete(
    mut axes: [Axis; 3],
    rank: usize,
    padding: &Padding,
    output_padding: &PerAxis,
) -> Result<[Axis; 3]> {
    let extras = output_padding.resolve("output padding", rank)?;
    for (index, (axis, extra)) in axes[3 - rank..].iter_mut().zip(extras).enumerate() {
        let Axis {
            input,
            kernel,
            stride,
            dilation,
            ..
        } = *axis;
        ensure!(
            extra < stride.max(dilation),
            "output padding {extra} on axis {index} must be less than the stride {stride} or the \
             dilation {dilation}"
        );
        let last = (kernel - 1) * dilation + 1 + extra;
        let [before, after] = padding.resolve(index, rank, last.saturating_sub(stride))?;
        // The named paddings promise `input * stride` outputs, even where the filter is shorter
        // than the stride.
        let last = if matches!(padding, Padding::Explicit(_)) {
            last
        } else {
            last.max(stride)
        };
        let whole = (input - 1) as u128 * stride as u128 + last as u128;
        let whole = checked_extent(format_args!("size {input} with stride {stride}"), whole)?;
        ensure!(
            before.saturating_add(after) < whole,
            "pads {before} and {after} on axis {index} leave nothing of the {whole} outputs"
        );
        axis.output = whole - before - after;
        axis.pad = before as isize;
        if input == 1 {
            // A single input has no stride. With one that is wide enough, each tap is a phase, and
            // no product is wasted.
            axis.stride = whole.next_multiple_of(dilation);
        }
    }
    Ok(axes)
}

/// The taps from one of a phase to its next.
fn period(whole: &Axis) -> usize {
    whole.stride / whole.common_step()
}

/// The ordinary convolution along one axis for some consecutive phases.
#[derive(Clone, Copy)]
struct Run {
    axis: Axis,
    placement: Placement,
    taps: Taps,
}

impl Run {
    /// `None` if the padding cuts all its outputs off.
    fn new(whole: &Axis, phases: Range<usize>) -> Option<Run> {
        let period = period(whole);
        let stride = whole.stride as isize;
        let count = (whole.kernel - phases.start).div_ceil(period);
        // Where a phase puts what the first input gives with its first tap.
        let origin = |phase: usize| (phase * whole.dilation) as isize - whole.pad;
        let first = -origin(phases.end - 1).div_euclid(stride);
        let last = (whole.output as isize - 1 - origin(phases.start)).div_euclid(stride);
        let output = usize::try_from(last - first).ok()? + 1;
        let dilation = whole.dilation / whole.common_step();
        let pad = ((count - 1) * dilation) as isize - first;
        Some(Run {
            axis: Axis {
                input: whole.input,
                output,
                kernel: count,
                stride: 1,
                dilation,
                pad,
            },
            placement: Placement {
                first: first * stride + origin(phases.start),
                step: whole.stride,
                phases: phases.len(),
                phase_step: whole.dilation,
                size: whole.output,
                short: phases
                    .clone()
                    .filter(|phase| phase + (count - 1) * period >= whole.kernel)
                    .count(),
            },
            // The last tap meets the lowest input, so the taps are taken backwards.
            taps: Taps {
                first: phases.start + (count - 1) * period,
                step: -(period as isize),
                count,
            },
        })
    }

    /// The run of some phases, without the first and last ones that the padding cuts off.
    fn trimmed(whole: &Axis, phases: Range<usize>) -> Option<Run> {
        let mut live = phases.filter(|&phase| Run::new(whole, phase..phase + 1).is_some());
        let first = live.next()?;
        Run::new(whole, first..live.next_back().unwrap_or(first) + 1)
    }
}

/// A division of the phases along each axis into runs. Each box of runs is one ordinary
/// convolution.
pub struct Phases([Vec<Run>; 3]);

impl Phases {
    /// Each phase on its own.
    fn apart(axes: &[Axis; 3]) -> Phases {
        let each = |whole: &Axis| {
            (0..whole.kernel.min(period(whole)))
                .filter_map(|phase| Run::new(whole, phase..phase + 1))
                .collect()
        };
        Phases(axes.each_ref().map(each))
    }

    /// Phases with as many taps as each other are more filters of one convolution.
    fn joined(axes: &[Axis; 3]) -> Phases {
        Phases(axes.each_ref().map(|whole| {
            let longer = whole.kernel % period(whole);
            let runs = [0..longer, longer..whole.kernel.min(period(whole))];
            runs.into_iter()
                .filter_map(|phases| Run::trimmed(whole, phases))
                .collect()
        }))
    }

    /// All phases are filters of one convolution, in which those with fewer taps leave gaps.
    fn ragged(axes: &[Axis; 3]) -> Phases {
        Phases(axes.each_ref().map(|whole| {
            Run::trimmed(whole, 0..whole.kernel.min(period(whole)))
                .into_iter()
                .collect()
        }))
    }

    /// The divisions that are worth a look. The first is never ragged.
    pub fn choices(axes: &[Axis; 3]) -> Vec<Phases> {
        let apart = Phases::apart(axes);
        let joined = Phases::joined(axes);
        let ragged = Phases::ragged(axes);
        // Joined phases also compute what the padding cuts off, which a wide dilation can make
        // nearly all.
        let longest = |runs: &Vec<Run>| runs.iter().map(|run| run.axis.output).max().unwrap_or(0);
        let wasteful = |phases: &Phases| {
            (0..3).any(|axis| longest(&phases.0[axis]) > MAX_WASTE * longest(&apart.0[axis]))
        };
        let ragged = (ragged.len() < joined.len() && !wasteful(&ragged)).then_some(ragged);
        let mut choices = match apart.len() {
            parts if wasteful(&joined) || parts <= joined.len() => vec![apart],
            ..=MANY_PARTS => vec![apart, joined],
            _ => vec![joined],
        };
        choices.extend(ragged);
        choices
    }

    fn len(&self) -> usize {
        self.0.iter().map(Vec::len).product()
    }

    /// The ordinary convolutions of a layer, and the taps of the first phase of each.
    pub fn parts(&self, whole: &Problem) -> Result<impl Iterator<Item = (Problem, [Taps; 3])>> {
        // The parts' many small allocations would abort if they failed, so one large allocation is
        // tried first.
        if Vec::<[u8; PART_BYTES]>::new()
            .try_reserve_exact(self.len())
            .is_err()
        {
            return Err(Error::TooLarge(format!(
                "cannot allocate memory for {} phases of the stride",
                self.len()
            )));
        }
        let [depths, heights, widths] = &self.0;
        Ok((0..self.len()).map(move |index| {
            let line = index / widths.len();
            let runs = [
                depths[line / heights.len()],
                heights[line % heights.len()],
                widths[index % widths.len()],
            ];
            let problem = Problem {
                axes: runs.map(|run| run.axis),
                placement: runs.map(|run| run.placement),
                ..*whole
            };
            (
                Problem {
                    filters: whole.filters * problem.phases(),
                    ..problem
                },
                runs.map(|run| run.taps),
            )
        }))
    }
}

/// The remainders by the stride that some tap reaches, in order, of those that the output has.
pub fn reached(whole: &Axis) -> Vec<usize> {
    let remainder = |phase: usize| {
        ((phase * whole.dilation) as isize - whole.pad).rem_euclid(whole.stride as isize) as usize
    };
    let mut remainders: Vec<usize> = (0..whole.kernel.min(period(whole)))
        .map(remainder)
        .filter(|&at| at < whole.output)
        .collect();
    remainders.sort_unstable();
    remainders
}
