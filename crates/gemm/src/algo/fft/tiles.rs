//! The tiles of a problem, and where their words lie in the memory of a block.

use std::ops::Range;

use conv_pack::cpu::MAX_LANES;

use crate::algo::guard::survey_bytes;
use crate::exec::scratch::odd_lines;
use crate::exec::tiling::Tiling;
use crate::layer::problem::Problem;

/// The most memory for a block, unless the filter is large.
const BLOCK_BYTES: usize = 22 << 20;
/// A block may in any case take this many times the memory of a filter.
const FILTER_SIZES: usize = 64;
/// The most tiles of a block on one thread.
pub const MAX_TILES: usize = 24;
/// The most tiles of a block that threads share.
pub const MAX_SHARED_TILES: usize = 64;
/// What goes through all its passes together, within the first-level cache.
pub const NEAR_BYTES: usize = 16 << 10;
/// The most words of a bundle.
pub const MAX_WIDTH: usize = 32;

/// Names a [variant](super::variant::Variant) by what the lanes of its vectors hold.
#[derive(Clone, Copy, Debug)]
pub enum InLanes {
    Channels,
    Groups,
    Tiles,
    Phases,
}

impl InLanes {
    pub const ALL: [InLanes; 4] = [
        InLanes::Channels,
        InLanes::Groups,
        InLanes::Tiles,
        InLanes::Phases,
    ];
}

/// How a variant fills its lanes. This is all that the stages of a block know about it.
#[derive(Clone, Copy, Debug)]
pub struct Filling {
    /// The words of a bundle.
    pub width: usize,
    /// The words that a pixel has for the inputs of one piece.
    pub input_words: usize,
    /// The words that a pixel has for the most outputs of a task.
    pub output_words: usize,
    /// The words of those that one input channel or one filter takes.
    pub channel_words: usize,
    /// The words from pixel to pixel in a line.
    pub pixel_words: usize,
    /// The tiles of a unit. If there are several, each has a lane.
    pub unit_tiles: usize,
    /// Whether each lane is a group of the layer.
    pub has_groups: bool,
    /// Whether the products are those of matrices, with the filters in the lanes. Otherwise they go
    /// lane by lane.
    pub has_matrices: bool,
    /// For products lane by lane, the words of a weight's real part.
    pub weight_words: usize,
    /// Whether each lane of such a product takes terms from all lanes.
    pub mixes_lanes: bool,
}

impl Filling {
    /// One bundle for each pixel, with one word for each channel.
    pub fn of_width(width: usize) -> Filling {
        Filling {
            width,
            input_words: width,
            output_words: width,
            channel_words: 1,
            pixel_words: width,
            unit_tiles: 1,
            has_groups: false,
            has_matrices: false,
            weight_words: 1,
            mixes_lanes: false,
        }
    }

    /// Whether each lane is another tile.
    pub fn has_tiles(&self) -> bool {
        self.unit_tiles > 1
    }

    /// Whether each bundle comes from a single channel.
    pub fn has_planes(&self) -> bool {
        self.channel_words > 1
    }
}

/// A *bundle* is the words of a pixel that are transformed together. A *unit* is a tile, or a
/// vector of tiles.
///
/// ```text
/// lines     [unit][bundle][line][first half of the pixels: bundle] [second half]      real, and imaginary
/// slots     [frequency of a column][unit][re: piece 0, piece 1, ...] [im] [-re]
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    pub problem: Problem,
    pub tiling: Tiling,
    pub in_lanes: InLanes,
    pub filling: Filling,
    /// The words from the first half of a line to the second.
    pub gap: usize,
    /// The words from line to line.
    pub line: usize,
    /// The frequencies that go through the products together.
    pub column: usize,
    /// The most pieces that go through together, in a *round*.
    pub round_pieces: usize,
    /// The most units of a block, or 0 if none fits.
    pub block_units: usize,
}

/// Some words of a unit's pixels.
pub struct Bundle {
    /// Its place among the bundles of the unit.
    pub index: usize,
    /// Where its words lie in a part of a slot.
    pub in_slot: usize,
    pub piece: usize,
    pub words: Range<usize>,
}

impl Bundle {
    /// The input channels, or the filters of the task, that its words belong to.
    #[inline]
    pub fn channels(&self, filling: &Filling) -> Range<usize> {
        self.words.start / filling.channel_words..self.words.end / filling.channel_words
    }
}

/// The most memory for a block whose tiles may grow with the filter.
pub fn block_bytes(problem: &Problem) -> usize {
    BLOCK_BYTES.max(
        (problem.channels * problem.taps()).saturating_mul(FILTER_SIZES * problem.cpu.word_bytes),
    )
}

impl Tiles {
    /// The most memory for a block.
    pub fn budget(&self) -> usize {
        if self.filling.has_tiles() {
            BLOCK_BYTES
        } else {
            block_bytes(&self.problem)
        }
    }

    /// The memory for a block of so many units, with what the guard needs for them.
    pub fn block_bytes(&self, units: usize) -> usize {
        let guard = survey_bytes(&self.tiling) + self.subjects(units) * self.tiling.tile_outputs();
        self.buffers(units).iter().sum::<usize>() * self.problem.cpu.word_bytes + guard
    }

    /// What tells apart the spectra of a filter.
    pub fn key(&self) -> Vec<usize> {
        [self.tiling.key(), vec![self.in_lanes as usize]].concat()
    }

    pub fn lines(&self) -> usize {
        self.tiling.points()[..2].iter().product()
    }

    pub fn frequencies(&self) -> usize {
        self.lines() * self.line_frequencies()
    }

    pub fn line_frequencies(&self) -> usize {
        self.tiling.points()[2] / 2 * self.filling.pixel_words / self.filling.width
    }

    /// The units whose column fits the first-level cache together.
    pub fn bunch_units(&self) -> usize {
        (NEAR_BYTES / self.problem.cpu.word_bytes / (3 * self.column * self.filling.width)).max(1)
    }

    /// The lines that fit the first-level cache together.
    pub fn bunch_lines(&self) -> usize {
        (NEAR_BYTES / self.problem.cpu.word_bytes / self.line).max(1)
    }

    /// The guard's *subjects* in a block. Each is one group of one tile.
    pub fn subjects(&self, units: usize) -> usize {
        if self.filling.has_groups {
            self.filling.width
        } else {
            units * self.filling.unit_tiles
        }
    }

    pub fn rounds(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let pieces = self.tiling.pieces();
        let most = self.round_pieces;
        (0..pieces)
            .step_by(most)
            .map(move |first| first..pieces.min(first + most))
    }

    /// The words that a piece takes in a part of a slot.
    pub fn piece_words(&self) -> usize {
        self.filling
            .input_words
            .next_multiple_of(self.problem.cpu.lanes)
    }

    /// The words from part to part of a slot's inputs, and of its products.
    pub fn gaps(&self) -> [usize; 2] {
        [
            self.round_pieces * self.piece_words(),
            self.filling
                .output_words
                .next_multiple_of(self.problem.cpu.lanes),
        ]
    }

    /// The words from unit to unit in a slot's inputs, and in its products.
    pub fn slot_steps(&self) -> [usize; 2] {
        [
            self.gaps()[0] * if self.filling.has_matrices { 3 } else { 2 },
            2 * self.gaps()[1],
        ]
    }

    /// The words from slot to slot. The products of a frequency overwrite the inputs of the one
    /// before.
    pub fn slot(&self, units: usize) -> usize {
        odd_lines(units * self.slot_steps()[0].max(self.slot_steps()[1]))
    }

    /// The words from bundle to bundle in the lines.
    pub fn bundle_words(&self) -> usize {
        odd_lines(self.lines() * self.line)
    }

    /// The words from unit to unit in the lines, whose outputs overwrite their inputs.
    pub fn unit_words(&self) -> usize {
        let bundles = (self.round_pieces * self.filling.input_words.div_ceil(self.filling.width))
            .max(self.filling.output_words.div_ceil(self.filling.width));
        bundles * self.bundle_words()
    }

    /// The bundles of some pieces with `words` words each.
    #[inline]
    pub fn bundles(
        &self,
        pieces: Range<usize>,
        words: usize,
    ) -> impl Iterator<Item = Bundle> + use<> {
        let width = self.filling.width;
        let piece_words = self.piece_words();
        let first = pieces.start;
        let all =
            pieces.flat_map(move |piece| (0..words).step_by(width).map(move |word| (piece, word)));
        all.enumerate().map(move |(index, (piece, word))| Bundle {
            index,
            in_slot: (piece - first) * piece_words + word,
            piece,
            words: word..words.min(word + width),
        })
    }

    /// The words of the lines, of the slots, and of the outputs of earlier rounds. Finishing reads
    /// a vector further.
    pub fn buffers(&self, units: usize) -> [usize; 3] {
        let totals = self.filling.output_words.div_ceil(self.filling.width) * self.bundle_words();
        let has_rounds = self.round_pieces < self.tiling.pieces();
        [
            units * self.unit_words() + MAX_LANES,
            (self.column + 1) * self.slot(units),
            if has_rounds { units * totals } else { 0 },
        ]
    }

    /// The real numbers in the spectra of one filter.
    pub fn spectrum_numbers(&self) -> f64 {
        2.0 * self.frequencies() as f64 * self.tiling.pieces() as f64 * self.problem.channels as f64
    }
}
