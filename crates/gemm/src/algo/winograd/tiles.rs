//! The tiles of a problem, and how many of them make a block.

use crate::algo::counting::panel_bytes;
use crate::exec::scratch::odd_lines;
use crate::exec::tiling::Tiling;
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// The most memory for the transformed inputs and products of a block.
const BLOCK_BYTES: usize = 3700 << 10;
/// Up to this many words of channels are transformed once for all filters.
const WHOLE_DEPTH: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    pub problem: Problem,
    pub tiling: Tiling,
    /// The side of a tile's input.
    pub size: usize,
    pub word: Word,
    /// The words that a pixel's channels take.
    pub pixel_words: usize,
    /// The most tiles, words of channels and columns in a block.
    pub block_tiles: usize,
    pub block_words: usize,
    pub block_columns: usize,
}

impl Tiles {
    pub fn new(problem: &Problem, size: usize) -> Tiles {
        let word = if problem.is_integer() { Word::Shorts } else { Word::Float };
        let (pixel_words, positions, planes) =
            (problem.channels.div_ceil(word.operands()), size * size, problem.axes[0].kernel);
        // When the depth takes several blocks, all of a task's sums have to wait for the last.
        let (block_words, block_columns) =
            if planes == 1 && pixel_words <= WHOLE_DEPTH { (pixel_words, 64) } else { (pixel_words.min(128), 256) };
        let tile_bytes = 4 * positions * (odd_lines(block_words) + odd_lines(block_columns.min(problem.filters)));
        // Weights that come from further away are worth using on more tiles.
        let wanted = if 4 * positions * planes * pixel_words * problem.filters <= 8 << 20 { 18 } else { 60 };
        let (tiling, block_tiles) =
            (Tiling::new(&problem.axes, [1, size - 2, size - 2]), wanted.min(BLOCK_BYTES / tile_bytes));
        Tiles { problem: *problem, tiling, size, word, pixel_words, block_tiles, block_words, block_columns }
    }

    pub fn positions(&self) -> usize {
        self.size * self.size
    }

    pub fn weight_bytes(&self) -> f64 {
        panel_bytes(&self.problem, (self.positions() * self.problem.axes[0].kernel * self.pixel_words) as f64)
    }
}
