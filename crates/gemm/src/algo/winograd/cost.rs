//! The work of Winograd's transforms and products.

use super::tiles::{Tiles, products_along};
use crate::algo::accuracy::{SHORT_SUM, Summing};
use crate::algo::counting::{
    PACKET_STEPS, ProductRow, TILE_STEPS, copies, far_share, scaling, taps_inside, vectors,
    weight_reads,
};
use crate::algo::counts::Counts;
use crate::exec::tiling::Along;

/// Short sums count this many times their passes, so that whole sums win where both have as many.
const SHORT_SUM_PENALTY: f64 = 1.01;

pub fn counts(tiles: &Tiles, summing: Summing, batch: usize) -> Counts {
    let problem = &tiles.problem;
    let [deep, down, across] = tiles.tiling.along();
    let [depth, height, width] = tiles.tiling.points();
    let positions = tiles.positions() as f64;
    let count = batch as f64 * tiles.tiling.used() as f64;
    let blocks = (count / tiles.block_tiles as f64).max(1.0);
    // Without a transform in depth, the planes of padding are left out.
    let deep_pieces = if depth == 1 {
        taps_inside(&deep.axis)
    } else {
        deep.pieces as f64
    };
    let pieces = deep_pieces * tiles.pieces as f64;
    let passes = match summing {
        Summing::Whole => deep_pieces * tiles.blocks().count() as f64,
        Summing::Chunked => {
            SHORT_SUM_PENALTY * pieces * tiles.pixel_words.div_ceil(SHORT_SUM) as f64
        }
    };
    let live = (products_along(down) * products_along(across)) as f64
        / (height * width * tiles.pieces) as f64;
    let words = live * pieces * tiles.pixel_words as f64;
    let packets = tiles
        .packets
        .map_or(0.0, |packets| words / packets.words() as f64);
    let idle_steps = TILE_STEPS * passes + PACKET_STEPS * packets;
    let products = ProductRow {
        word: tiles.word,
        block_rows: count,
        words,
        idle_steps,
        columns: problem.filters,
    }
    .counts(problem);

    let column_blocks = problem.filters.div_ceil(tiles.block_columns) as f64;
    let repeats = if tiles.block_words * tiles.pieces == tiles.depth() {
        1.0
    } else {
        column_blocks
    };
    let scaled = tiles.packets.map_or(Counts::default(), |packets| {
        scaling(problem, packets).times(repeats * pieces)
    });
    let transformed = repeats * pieces * vectors(problem, tiles.unscaled().pixel_words)
        + vectors(problem, problem.filters);
    let own_passes = f64::from(depth > 1) + f64::from(height > 1 && height != width);
    let block_words =
        (tiles.pieces * tiles.block_words + tiles.block_columns.min(problem.filters)) as f64;
    // The pieces of a stride each come back for their own pixels, in an order that the hardware
    // does not fetch ahead.
    let revisited = if across.axis.stride > 1 && across.pieces > 1 {
        transformed - vectors(problem, problem.filters)
    } else {
        0.0
    };
    let position = Counts {
        winograd_steps: transformed * (depth + height + width - 3) as f64,
        winograd_vectors: transformed * (1.0 + own_passes),
        far_vectors: (transformed + revisited)
            * far_share(problem.cpu.word_bytes as f64 * positions * block_words * count / blocks),
        winograd_inputs: repeats * pieces,
        ..products + scaled
    };
    let runs = count / across.used().min(tiles.run_tiles) as f64
        * (depth as f64 * pieces + column_blocks)
        / 2.0;
    let group = Counts {
        tile_runs: runs,
        calls: blocks * positions * passes * column_blocks,
        ..position.times(count * positions)
    };
    let overlap = |along: &Along| along.side.points as f64 / along.side.outputs as f64;
    let reads =
        overlap(deep) * deep_pieces / deep.axis.stride.min(deep.axis.kernel) as f64 * overlap(down);
    let apart = across.step
        * if tiles.shares_copies {
            1
        } else {
            across.axis.stride
        };
    let copies = copies(problem, repeats * reads, apart > 1);
    group.times(problem.groups as f64)
        + weight_reads(live * tiles.weight_bytes(), blocks)
        + copies.times(batch as f64)
}
