//! The work of the product for all taps, and of adding up its diagonals.

use conv_pack::Layout;

use super::pack::word;
use super::run::Blocking;
use crate::algo::counting::{ProductRow, TILE_STEPS, copies, pixels_read, taps_inside, vectors};
use crate::algo::counts::Counts;
use crate::layer::problem::Problem;

/// Adding a vector of products takes as long as this many multiplications, and so does loading and
/// storing its sum.
const ADDING_STEPS: f64 = 3.0;

/// The work for one image.
pub fn counts(problem: &Problem) -> Counts {
    let Blocking { extent, rows, .. } = Blocking::new(problem);
    let [deep, down, across] = &problem.axes;
    let mut blocks =
        [0, 1, 2].map(|axis| problem.axes[axis].output.div_ceil(extent[axis + 1]) as f64);
    if let Some(first) = problem
        .axes
        .iter()
        .position(|axis| axis.output > 1)
        .filter(|_| blocks == [1.0; 3])
    {
        // Threads will cut a single block in two, and repeat the products at the cut.
        blocks[first] = 2.0;
    }
    // The positions that the blocks read along each axis. Whole lines of padding are left out.
    let [planes, lines, pixels] = [0, 1, 2].map(|index| {
        let axis = &problem.axes[index];
        let whole =
            (axis.output + axis.kernel - 1).min(if index < 2 { axis.input } else { usize::MAX });
        whole as f64 + (blocks[index] - 1.0) * (axis.kernel - 1) as f64
    });
    let inputs = planes * lines * pixels;
    let copied_lines = planes * lines * blocks[2];
    let passes = (inputs / rows as f64).max(planes * blocks[1] * blocks[2]);
    let words = problem.channels.div_ceil(word(problem).operands());
    let columns = problem.taps() * problem.filters;
    let row = ProductRow {
        word: word(problem),
        block_rows: inputs / passes,
        words: words as f64,
        idle_steps: TILE_STEPS,
        columns,
    };

    let added_lines =
        taps_inside(deep) * taps_inside(down) * deep.output as f64 * down.output as f64;
    let added = added_lines
        * across.output as f64
        * (across.kernel + 1) as f64
        * vectors(problem, problem.filters);
    let copied = if problem.layout == Layout::Nhwc {
        inputs * vectors(problem, words) / 2.0
    } else {
        0.0
    };
    let rest = Counts {
        multiplies: ADDING_STEPS * added,
        lines_finished: added_lines * blocks[2],
        lines_copied: copied_lines,
        vectors_copied: copied + problem.output_pixels() as f64 * vectors(problem, problem.filters),
        calls: passes,
        tasks: blocks.iter().product(),
        ..Counts::default()
    };
    (row.counts(problem).times(inputs) + rest).times(problem.groups as f64)
        + copies(problem, inputs / pixels_read(problem), false)
}
