//! The work of the direct path with pixels in the lanes.

use conv_pack::cpu::Counts;
use conv_pack::{Axis, Layout};

use super::pack::tile_filters;
use super::run::{BLOCK_FILTERS, EXTENT};
use crate::algo::counting::{TILE_STEPS, vectors};
use crate::kernel::pixels::SLOTS;
use crate::layer::problem::Problem;

/// A tile of one vector waits for its own sums, and takes as long as one of this many.
const BUSY_VECTORS: f64 = 1.6;

/// The positions that `outputs` consecutive outputs read.
fn reach(axis: &Axis, outputs: usize) -> f64 {
    outputs as f64 * axis.stride.min(axis.kernel) as f64 + (axis.kernel - 1) as f64 * outputs.min(axis.dilation) as f64
}

/// For one image.
pub fn counts(problem: &Problem) -> Counts {
    let ([planes, height, width], [deep, down, across]) = (problem.output_size(), &problem.axes);
    let (filters, taps) = (tile_filters(problem), problem.taps() as f64);
    let lines = planes as f64 * height.next_multiple_of(SLOTS / filters) as f64;
    let sums = lines * vectors(problem, width).max(BUSY_VECTORS) * problem.filters.next_multiple_of(filters) as f64;
    let sum = Counts {
        multiplies: taps,
        idle_steps: TILE_STEPS,
        filter_lines: taps / across.kernel as f64,
        edge_multiplies: if filters < SLOTS { taps / down.kernel as f64 } else { 0.0 },
        ..Counts::default()
    };

    let planar = |channels: usize| problem.layout == Layout::Nchw || problem.groups * channels == 1;
    let moved = |count: f64, in_vectors: bool| match in_vectors {
        true => Counts { vectors_copied: count / problem.cpu.lanes as f64, ..Counts::default() },
        false => Counts { elements_moved: count, ..Counts::default() },
    };
    let blocks = (height as f64 / EXTENT[2] as f64).max(1.0) * problem.filters.div_ceil(BLOCK_FILTERS) as f64;
    let lines_read = planes as f64 * deep.kernel as f64 * reach(down, height.min(EXTENT[2])) * blocks;
    let line = Counts {
        lines_copied: across.stride.min(across.kernel) as f64,
        ..moved(reach(across, width), planar(problem.channels) && across.stride <= 2)
    };
    let outputs = match planar(problem.filters) && problem.placement[2].step == 1 {
        true => moved(problem.output_pixels() as f64, true),
        // A lone store through the epilogue is worth two copies.
        false => moved(2.0 * problem.output_pixels() as f64, false),
    };
    let (channel, filter) = (sum.times(sums) + line.times(lines_read), Counts { lines_finished: lines, ..outputs });
    (channel.times(problem.channels as f64) + filter.times(problem.filters as f64)).times(problem.groups as f64)
}
