//! The work of the direct path with pixels in the lanes.

use conv_pack::Axis;

use super::blocking::{BLOCK_FILTERS, Blocking, weaves};
use crate::algo::counting::{
    IN_A_PLANE, LONE_STORE_MOVES, TILE_STEPS, copied_in_vectors, moved_singly, pixel_pitch,
    scattering, vectors,
};
use crate::algo::counts::Counts;
use crate::kernel::pixels::SLOTS;
use crate::layer::problem::Problem;

/// A tile of one vector waits for its own sums, and takes as long as one of this many.
const BUSY_VECTORS: f64 = 1.6;
/// Inputs that lie at most this many elements apart are still copied in vectors.
const MAX_VECTOR_STEP: usize = 4;

/// The positions that `outputs` consecutive outputs read with so many taps.
fn reach(axis: &Axis, outputs: usize, taps: usize) -> f64 {
    outputs as f64 * axis.stride.min(taps) as f64
        + (taps - 1) as f64 * outputs.min(axis.dilation) as f64
}

/// The work for one image.
pub fn counts(problem: &Problem) -> Counts {
    let [planes, height, width] = problem.output_size();
    let [_, down, across] = &problem.axes;
    let blocking @ Blocking {
        tile_filters,
        fold,
        piece,
        extent,
        ..
    } = Blocking::new(problem);
    // Pieces that meet only padding are left out.
    let [deep_pieces, down_pieces, across_pieces] = [0, 1, 2].map(|index| {
        let axis = &problem.axes[index];
        let piece = piece[index] as f64;
        let met = (axis.input as f64 + extent[index + 1] as f64 * axis.stride as f64)
            / axis.dilation as f64;
        (axis.kernel as f64 / piece).min(met / piece + 1.0)
    });
    let pieces = deep_pieces * down_pieces * across_pieces;
    let taps = piece.iter().product::<usize>() as f64;
    let [_, lines, pixels] = blocking.rounded(height, width);
    let lines = planes as f64 * lines as f64;
    let sums = lines
        * vectors(problem, pixels).max(BUSY_VECTORS)
        * problem.filters.next_multiple_of(tile_filters) as f64;
    let edge = match fold {
        Some(fold) if across.stride == 1 && across.dilation == 1 => {
            taps * (fold as f64 / piece[2] as f64).min(0.5)
        }
        Some(_) => 0.5 * taps,
        None => taps / (piece[1] as f64).max(2.0),
    };
    let sum = Counts {
        multiplies: taps,
        idle_steps: TILE_STEPS,
        filter_lines: taps / piece[2] as f64,
        edge_multiplies: edge * (SLOTS / tile_filters - 1) as f64 / (SLOTS - 1) as f64,
        ..Counts::default()
    };

    let down_blocks = height.div_ceil(extent[2]);
    let across_blocks = width.div_ceil(extent[3]);
    let blocks = planes as f64
        * down_blocks as f64
        * across_blocks as f64
        * problem.filters.div_ceil(BLOCK_FILTERS) as f64;
    let lines_read = blocks * piece[0] as f64 * reach(down, height.div_ceil(down_blocks), piece[1]);
    let read = reach(across, width.div_ceil(across_blocks), piece[2]);
    let copy = match pixel_pitch(problem, problem.channels).saturating_mul(across.stride) {
        step @ ..=MAX_VECTOR_STEP => copied_in_vectors(problem, read * step.div_ceil(2) as f64),
        _ => moved_singly(read),
    };
    let together = pixel_pitch(problem, problem.channels) == 1
        && across.stride == 1
        && problem.margins.is_none();
    let calls = if together {
        IN_A_PLANE + blocks / lines_read
    } else {
        across.stride.min(piece[2]) as f64
    };
    let line = Counts {
        lines_copied: calls,
        ..copy
    };
    let outputs = match pixel_pitch(problem, problem.phase_filters())
        .saturating_mul(problem.placement[2].step)
    {
        1 => copied_in_vectors(problem, problem.output_pixels() as f64),
        _ if weaves(problem) => copied_in_vectors(problem, 2.0 * problem.output_pixels() as f64),
        step => moved_singly(
            LONE_STORE_MOVES * scattering(problem, step) * problem.output_pixels() as f64,
        ),
    };
    let gathered = blocks * taps * problem.filters.min(BLOCK_FILTERS) as f64;
    let channel = (sum.times(sums)
        + line.times(lines_read)
        + Counts {
            calls: blocks,
            ..moved_singly(gathered)
        })
    .times(pieces);
    let filter = Counts {
        calls: blocks / problem.filters.div_ceil(BLOCK_FILTERS) as f64,
        lines_finished: lines * across_blocks as f64,
        ..outputs
    };
    let group = channel.times(problem.channels as f64) + filter.times(problem.filters as f64);
    (group
        + Counts {
            tile_runs: blocks,
            ..Counts::default()
        })
    .times(problem.groups as f64)
}
