//! The work of the swapped product.

use super::run::MAX_PIXELS;
use crate::algo::counting::{ProductRow, TILE_STEPS, vectors};
use crate::algo::counts::Counts;
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// A panel is as deep as the channels, and leaves the first cache: with this many, each step takes
/// twice as long.
const SLOW_DEPTH: f64 = 4000.0;

pub fn counts(problem: &Problem, batch: usize) -> Counts {
    let groups = problem.groups as f64;
    let channels = problem.channels as f64;
    let filters = problem.filters as f64;
    let row = ProductRow {
        word: Word::Float,
        block_rows: filters,
        words: channels + 1.0,
        idle_steps: TILE_STEPS + channels * channels / SLOW_DEPTH,
        columns: problem.output_pixels(),
    };
    let products = row.counts(problem).times(filters);
    let group = Counts {
        tasks: (problem.output_pixels() as f64 / MAX_PIXELS as f64).ceil(),
        panel_vectors: vectors(problem, problem.output_pixels()) * channels,
        ..products
    };
    // The weights are copied before they are multiplied, so nothing hides their reading.
    let bytes = problem.cpu.word_bytes as f64 * groups * channels * filters;
    Counts {
        copied_weight_bytes: bytes,
        ..group.times(batch as f64 * groups)
    }
}
