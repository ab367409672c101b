//! The work of the swapped product.

use conv_pack::cpu::Counts;

use crate::algo::counting::{TILE_STEPS, product_row, vectors};
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// A panel is as deep as the channels, and leaves the first cache: with this many, each step takes twice as long.
const SLOW_DEPTH: f64 = 4000.0;

pub fn counts(problem: &Problem, batch: usize) -> Counts {
    let [groups, channels, filters] = [problem.groups, problem.channels, problem.filters].map(|count| count as f64);
    let idle = TILE_STEPS + channels * channels / SLOW_DEPTH;
    let products =
        product_row(problem, Word::Float, [filters, channels + 1.0, idle], problem.output_pixels()).times(filters);
    let group = Counts {
        tasks: (problem.output_pixels() as f64 / 512.0).ceil(),
        panel_vectors: vectors(problem, problem.output_pixels()) * channels,
        ..products
    };
    // The weights are copied before they are multiplied, so nothing hides their reading.
    let bytes = problem.cpu.word_bytes as f64 * groups * channels * filters;
    Counts { copied_weight_bytes: bytes, ..group.times(batch as f64 * groups) }
}
