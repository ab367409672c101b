//! Lowers a transposed convolution to an ordinary one for each phase of its stride.
//!
//! Input `i` and tap `t` add to output `i * stride + t * dilation - pad`. The outputs with the same remainder by the
//! stride share their taps, and read the input at stride 1. So no zeros are inserted, and each output is written once.

use conv_pack::axis::{Axis, checked_extent};
use conv_pack::{Padding, PerAxis, Result, ensure};

use super::filters::Taps;
use super::problem::Grid;
use super::{Job, Method};
use crate::blocks::{Blocks, Split, Task};
use crate::kernel::ZEROS;
use crate::sink::Line;
use crate::workspace::Scratch;

/// Gives the axes of a transposed layer their pad and output size.
pub fn complete(mut axes: [Axis; 3], rank: usize, padding: &Padding, output_padding: &PerAxis) -> Result<[Axis; 3]> {
    let extras = output_padding.resolve("output padding", rank)?;
    for (index, (axis, extra)) in axes[3 - rank..].iter_mut().zip(extras).enumerate() {
        let Axis { input, kernel, stride, dilation, .. } = *axis;
        ensure!(
            extra < stride.max(dilation),
            "output padding {extra} on axis {index} must be less than the stride {stride} or the dilation {dilation}"
        );
        let last = (kernel - 1) * dilation + 1 + extra;
        let [before, after] = padding.resolve(index, rank, last.saturating_sub(stride))?;
        // The named paddings promise `input * stride` outputs, even where the filter is shorter than the stride.
        let last = if matches!(padding, Padding::Explicit(_)) { last } else { last.max(stride) };
        let whole = (input - 1) as u128 * stride as u128 + last as u128;
        let whole = checked_extent(format_args!("size {input} with stride {stride}"), whole)?;
        ensure!(
            before.saturating_add(after) < whole,
            "pads {before} and {after} on axis {index} leave nothing of the {whole} outputs"
        );
        (axis.output, axis.pad) = (whole - before - after, before as isize);
    }
    Ok(axes)
}

#[derive(Clone, Copy)]
struct Phase {
    first_output: usize,
    axis: Axis,
    taps: Taps,
}

/// The phases of one axis that have both taps and outputs.
fn axis_phases(whole: &Axis) -> Vec<Phase> {
    let (stride, common) = (whole.stride as isize, Axis { kernel: 2, ..*whole }.grid());
    let period = whole.stride / common;
    let phase = |first_tap: usize| {
        let count = (whole.kernel - first_tap).div_ceil(period);
        // The last tap meets the lowest input, so the taps are taken backwards.
        let last_tap = first_tap + (count - 1) * period;
        let shift = (last_tap * whole.dilation) as isize - whole.pad;
        let first_output = shift.rem_euclid(stride) as usize;
        let output = whole.output.saturating_sub(first_output).div_ceil(whole.stride);
        let (dilation, pad) = (whole.dilation / common, shift.div_euclid(stride));
        let axis = Axis { input: whole.input, output, kernel: count, stride: 1, dilation, pad };
        Phase { first_output, axis, taps: Taps { first: last_tap, step: -(period as isize), count } }
    };
    (0..whole.kernel.min(period)).map(phase).filter(|phase| phase.axis.output > 0).collect()
}

/// The ordinary convolutions that make up a transposed one: their axes, their outputs' places and their taps.
pub fn phases(axes: &[Axis; 3]) -> impl Iterator<Item = ([Axis; 3], Grid, [Taps; 3])> {
    let ([depths, heights, widths], whole) = (axes.each_ref().map(axis_phases), Grid::dense(axes));
    (0..depths.len() * heights.len() * widths.len()).map(move |index| {
        let line = index / widths.len();
        let phase = [depths[line / heights.len()], heights[line % heights.len()], widths[index % widths.len()]];
        let steps = [0, 1, 2].map(|axis| whole.steps[axis] * axes[axis].stride.min(axes[axis].output));
        let grid = Grid { origin: whole.pixel(phase.map(|phase| phase.first_output)), steps, ..whole };
        (phase.map(|phase| phase.axis), grid, phase.map(|phase| phase.taps))
    })
}

/// The outputs that no tap reaches. They get the epilogue of a zero sum.
#[derive(Debug)]
pub struct Gaps {
    axes: [Axis; 3],
    /// The sorted remainders that have a phase, for each axis.
    covered: [Vec<usize>; 3],
    channels: usize,
}

impl Gaps {
    pub fn of(axes: &[Axis; 3], channels: usize) -> Option<Gaps> {
        let covered = axes.each_ref().map(|axis| {
            let mut remainders: Vec<usize> = axis_phases(axis).iter().map(|phase| phase.first_output).collect();
            remainders.sort_unstable();
            remainders
        });
        let any = axes.iter().zip(&covered).any(|(axis, covered)| covered.len() < axis.stride.min(axis.output));
        any.then_some(Gaps { axes: *axes, covered, channels })
    }

    fn covers(&self, axis: usize, output: usize) -> bool {
        self.covered[axis].binary_search(&(output % self.axes[axis].stride)).is_ok()
    }
}

impl Method for Gaps {
    fn weight_bytes(&self) -> usize {
        0
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    fn cycles(&self) -> f64 {
        Grid::dense(&self.axes).pixels as f64 * self.channels as f64 / 4.0
    }

    fn split(&self, batch: usize, _: usize) -> Split {
        let size = self.axes.map(|axis| axis.output);
        Split::new(Blocks::new(batch, size, [1, 1, 4, size[2]]), 1, self.channels, ZEROS.len(), 1)
    }

    unsafe fn work(&self, job: &Job, _: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let (grid, Axis { output: width, stride, .. }) = (Grid::dense(&self.axes), self.axes[2]);
        for (block, _, channels) in tasks {
            for [image, z, y] in block.lines() {
                let partly = self.covers(0, z) && self.covers(1, y);
                let step = if partly { stride.min(width) } else { 1 };
                for x in (0..step).filter(|&x| !(partly && self.covers(2, x))) {
                    let (pixel, count) = (grid.pixel([z, y, x]), (width - x).div_ceil(step));
                    // SAFETY: the line belongs to this task. Every pixel reads the same zeros, which cover the channels.
                    unsafe {
                        job.sink.finish_rows(
                            ZEROS.as_ptr(),
                            0,
                            Line { image, pixel, step, count, channels: channels.clone() },
                        )
                    };
                }
            }
        }
    }
}
