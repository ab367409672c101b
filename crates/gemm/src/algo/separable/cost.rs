//! The work of the passes.

use super::run::Blocking;
use crate::algo::counting::{
    IN_A_PLANE, LONE_STORE_MOVES, TILE_STEPS, copied_in_vectors, moved_singly, pixel_pitch,
    scattering,
};
use crate::algo::counts::Counts;
use crate::layer::problem::Problem;

/// Each multiplication has a load of its own, and takes as long as this many that have none.
const LOADING: f64 = 2.0;
/// Inputs that lie at most this many elements apart are gathered at this share of the cost of
/// moving each alone.
const NEAR_STEP: usize = 4;
const NEAR_SHARE: f64 = 0.5;

/// The work for one image.
pub fn counts(problem: &Problem) -> Counts {
    let extent = Blocking::new(problem).extent;
    let size = problem.output_size();
    let parts = [0, 1, 2].map(|axis| size[axis].div_ceil(extent[axis + 1]));
    let [planes, lines, pixels] = [0, 1, 2].map(|axis| size[axis].div_ceil(parts[axis]));
    let [read_planes, read_lines, read_pixels] =
        Blocking::window(problem, [1, planes, lines, pixels]);
    let vectors = |pixels: usize| {
        (pixels.next_multiple_of(Blocking::unit(problem)) / problem.cpu.lanes) as f64
    };
    let pass = |axis: usize, lines: usize, pixels: usize| {
        let taps = problem.axes[axis].kernel;
        let sums = if taps > 1 {
            (planes * lines) as f64 * vectors(pixels)
        } else {
            0.0
        };
        Counts {
            multiplies: LOADING * taps as f64,
            idle_steps: TILE_STEPS,
            ..Counts::default()
        }
        .times(sums)
    };
    let passes =
        pass(0, read_lines, read_pixels) + pass(1, lines, read_pixels) + pass(2, lines, pixels);

    let moved = |step: usize, count: usize, singly: f64| match step {
        1 => copied_in_vectors(problem, count as f64),
        _ => moved_singly(singly * count as f64),
    };
    let input_step = pixel_pitch(problem, 1);
    let calls = if input_step == 1 && problem.margins.is_none() {
        IN_A_PLANE
    } else {
        1.0
    };
    let gathering = if input_step <= NEAR_STEP {
        NEAR_SHARE
    } else {
        1.0
    };
    let copy = Counts {
        lines_copied: calls,
        ..moved(input_step, read_pixels, gathering)
    };
    let output_step =
        pixel_pitch(problem, problem.filters).saturating_mul(problem.placement[2].step);
    let storing = LONE_STORE_MOVES * scattering(problem, output_step);
    let store = Counts {
        lines_finished: 1.0,
        ..moved(output_step, pixels, storing)
    };
    let filter = passes
        + store.times((planes * lines) as f64)
        + Counts {
            tile_runs: planes as f64,
            ..Counts::default()
        };
    let block = filter + copy.times((read_planes * read_lines) as f64);
    block.times(
        parts.iter().map(|&parts| parts as f64).product::<f64>()
            * (problem.groups * problem.filters) as f64,
    )
}
