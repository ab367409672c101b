//! The work of the FFTs and their products.

use conv_pack::cpu::Counts;

use super::tiles::{BUNDLE, MAX_COLUMNS, Tiles, frequencies, weight_bytes};
use crate::algo::counting::{TILE_STEPS, copies, pixels_read, product_row, vectors, weight_reads};
use crate::kernel::word::Word;

/// Moving a vector through all the stages is worth this many levels of butterflies.
const MOVING_LEVELS: f64 = 16.0;
/// Of spectra of this size, half have left the second-level cache when they are needed again.
const NEAR_BYTES: f64 = 2e6;
/// Few tiles share out badly, however many threads there are: as if there were this many more.
const IDLE_TILES: f64 = 0.3;

pub fn counts(tiles: &Tiles, batch: usize) -> Counts {
    let (problem, [height, width], frequencies) = (&tiles.problem, tiles.size, frequencies(tiles.size) as f64);
    let (groups, count) = (problem.groups as f64, batch as f64 * tiles.tiling.used() as f64);
    let block = count.min(tiles.block_tiles() as f64);
    let products =
        product_row(problem, Word::Float, [2.0 * block, 2.0 * problem.channels as f64, TILE_STEPS], problem.filters);

    let spectra = 8.0
        * block
        * frequencies
        * problem.channels.max(problem.filters.min(MAX_COLUMNS)).next_multiple_of(problem.cpu.lanes) as f64;
    // The inverse leaves out the rows that hold no output.
    let transformed = vectors(problem, problem.channels) + 0.8 * vectors(problem, problem.filters);
    let fft_steps = frequencies * transformed * (MOVING_LEVELS + f64::from((height * width).ilog2()));
    let tile = Counts {
        fft_steps,
        far_fft_steps: fft_steps * spectra / (spectra + NEAR_BYTES),
        fft_calls: ((height + width) * (problem.channels.div_ceil(BUNDLE) + problem.filters.div_ceil(BUNDLE))) as f64,
        calls: frequencies / block,
        ..products.times(2.0 * frequencies)
    };
    let times = (tiles.tiling.used() as f64 * (height * width) as f64 / pixels_read(problem)).max(1.0);
    let copies = copies(problem, times, problem.axes[2].dilation > 1).times(batch as f64);
    let all = tile.times(groups * count) + weight_reads(weight_bytes(problem, tiles.size), count / block) + copies;
    all.times(1.0 + IDLE_TILES / (groups * count))
}
