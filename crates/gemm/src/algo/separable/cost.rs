//! The work of the passes.

use conv_pack::Layout;
use conv_pack::cpu::Counts;

use super::run::Blocking;
use crate::algo::counting::{IN_A_PLANE, TILE_STEPS, scattering};
use crate::layer::problem::Problem;

/// Each multiplication has a load of its own, and takes as long as this many that have none.
const LOADING: f64 = 2.0;

/// For one image.
pub fn counts(problem: &Problem) -> Counts {
    let extent = Blocking::new(problem).extent;
    let size = problem.output_size();
    let parts = [0, 1, 2].map(|axis| size[axis].div_ceil(extent[axis + 1]));
    let [planes, lines, pixels] = [0, 1, 2].map(|axis| size[axis].div_ceil(parts[axis]));
    let [read_planes, read_lines, read_pixels] = Blocking::window(problem, [1, planes, lines, pixels]);
    let vectors = |pixels: usize| (pixels.next_multiple_of(Blocking::unit(problem)) / problem.cpu.lanes) as f64;
    let pass = |axis: usize, lines: usize, pixels: usize| {
        let taps = problem.axes[axis].kernel;
        let sums = if taps > 1 { (planes * lines) as f64 * vectors(pixels) } else { 0.0 };
        Counts { multiplies: LOADING * taps as f64, idle_steps: TILE_STEPS, ..Counts::default() }.times(sums)
    };
    let passes = pass(0, read_lines, read_pixels) + pass(1, lines, read_pixels) + pass(2, lines, pixels);

    // The elements from pixel to pixel in a tensor with so many channels in a group.
    let pitch = |channels: usize| if problem.layout == Layout::Nchw { 1 } else { problem.groups * channels };
    let moved = |step: usize, count: usize, singly: f64| match step {
        1 => Counts { vectors_copied: count as f64 / problem.cpu.lanes as f64, ..Counts::default() },
        _ => Counts { elements_moved: singly * count as f64, ..Counts::default() },
    };
    let calls = if pitch(1) == 1 && problem.margins.is_none() { IN_A_PLANE } else { 1.0 };
    let copy = Counts { lines_copied: calls, ..moved(pitch(1), read_pixels, if pitch(1) <= 4 { 0.5 } else { 1.0 }) };
    let step = pitch(problem.filters).saturating_mul(problem.placement[2].step);
    let store = Counts { lines_finished: 1.0, ..moved(step, pixels, 2.0 * scattering(problem, step)) };
    let filter =
        passes + store.times((planes * lines) as f64) + Counts { tile_runs: planes as f64, ..Counts::default() };
    let block = filter + copy.times((read_planes * read_lines) as f64);
    block.times(parts.iter().map(|&parts| parts as f64).product::<f64>() * (problem.groups * problem.filters) as f64)
}
