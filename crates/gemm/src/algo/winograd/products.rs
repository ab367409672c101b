//! The second stage: for each position, a product of the transformed inputs and weights.

use std::ops::Range;

use super::engine::Winograd;
use super::forward::DepthBlock;
use super::tiles::Tiles;
use crate::kernel::product::{Segment, Start};

/// Some words of a block of the depth, whose pieces lie side by side in a row from a byte on.
#[derive(Clone)]
pub struct Slice {
    pub words: Range<usize>,
    pub first_byte: usize,
}

impl Winograd {
    /// The blocks of the depth, in the order of the sums.
    pub fn depth_blocks(&self) -> impl Iterator<Item = DepthBlock> {
        let in_piece = self.tiles.pixel_words.div_ceil(self.tiles.block_words);
        (0..self.tiles.tiling.along()[0].pieces * in_piece).map(|number| self.depth_block(number))
    }

    /// The block of the depth that has this number.
    pub fn depth_block(&self, number: usize) -> DepthBlock {
        let Tiles {
            pixel_words,
            block_words,
            ..
        } = self.tiles;
        let in_piece = pixel_words.div_ceil(block_words);
        let first = number % in_piece * block_words;
        DepthBlock {
            piece: number / in_piece,
            words: first..pixel_words.min(first + block_words),
        }
    }

    /// The rows of the weights that a block meets.
    pub fn depth_of(&self, block: &DepthBlock) -> Range<usize> {
        let first = self.tiles.depth_of(block.piece, &block.words);
        first..first + self.tiles.pieces * block.words.len()
    }

    /// What the first block's products start from. It clears the sums where they start from those.
    pub fn first_start(&self, sums: &mut [u8]) -> Start<'static> {
        let deep = &self.tiles.tiling.along()[0];
        if deep.side.points > 1 || deep.axis.outputs_reached(0) == (0..deep.axis.output) {
            return Start::Zero;
        }
        // A flat tile leaves out the taps in depth that fall in the padding, so no tap can be
        // trusted to come first.
        sums.fill(0);
        Start::Sums
    }

    /// Whether a position lies at infinity along the height (2) and along the width (1).
    #[inline]
    pub fn at_infinity(&self, line: usize, column: usize) -> usize {
        let [_, height, width] = self.tiles.tiling.points();
        2 * usize::from(line + 1 == height) + usize::from(column + 1 == width)
    }

    /// Lists the segments of a block that comes in these slices, for the positions that lie so [at
    /// infinity](Self::at_infinity).
    pub fn segments<'a>(
        &self,
        block: &DepthBlock,
        slices: impl Iterator<Item = Slice> + Clone,
        at_infinity: usize,
        room: &'a mut [Segment],
    ) -> &'a [Segment] {
        let cpu = self.tiles.problem.cpu;
        let depth = self.depth_of(block).start;
        let segment = |piece: usize, Slice { words, first_byte }: Slice| {
            let input = first_byte
                + self
                    .tiles
                    .bytes(piece * words.len().next_multiple_of(cpu.lanes));
            Segment::new(
                input,
                depth + piece * block.words.len() + words.start - block.words.start,
                words.len(),
            )
        };
        let live = (0..self.tiles.pieces).filter(|&piece| self.lacks[piece] & at_infinity == 0);
        let all = live.flat_map(|piece| slices.clone().map(move |slice| segment(piece, slice)));
        Segment::joined(all, room, cpu.word_bytes)
    }
}
