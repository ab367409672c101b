//! The work of Winograd's transforms and products.

use conv_pack::cpu::Counts;

use super::tiles::Tiles;
use crate::algo::counting::{TILE_STEPS, copies, product_row, taps_inside, vectors, weight_reads};

/// Finding the pixels under a tile is worth this many vectors of them.
const LISTING_VECTORS: f64 = 0.5;

pub fn counts(tiles: &Tiles, batch: usize) -> Counts {
    let (problem, size, positions) = (&tiles.problem, tiles.size as f64, tiles.positions() as f64);
    let (count, planes) = (batch as f64 * tiles.tiling.used() as f64, taps_inside(&problem.axes[0]));
    let blocks = (count / tiles.block_tiles as f64).max(1.0);
    let transformed =
        planes * (vectors(problem, tiles.pixel_words) + LISTING_VECTORS) + vectors(problem, problem.filters);
    let products = product_row(problem, tiles.word, [count, tiles.pixel_words as f64, TILE_STEPS], problem.filters);
    let position = Counts { winograd_steps: transformed * size, ..products.times(planes) };
    let group = Counts { calls: blocks * positions * planes, ..position.times(count * positions) };
    let copies = copies(problem, size / (size - 2.0), problem.axes[2].dilation > 1);
    group.times(problem.groups as f64) + weight_reads(tiles.weight_bytes(), blocks) + copies.times(batch as f64)
}
