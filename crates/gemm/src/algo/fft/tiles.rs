//! The tiles of a problem, what lies in the lanes, and the sizes of a block.

use std::ops::Range;

use conv_pack::cpu::LINE;

use super::sizes::side;
use crate::algo::accuracy::SHORT_SUM;
use crate::algo::counting::panel_bytes;
use crate::algo::guard::survey_bytes;
use crate::exec::scratch::odd_lines;
use crate::exec::tiling::Tiling;
use crate::kernel::fft::radices;
use crate::layer::problem::Problem;

/// The most memory for a block, unless that is less than this many times a filter's own. And its most tiles.
const BLOCK_BYTES: usize = 22 << 20;
const FILTER_SIZES: usize = 64;
pub const MAX_TILES: usize = 24;
/// The most tiles of a block that threads share.
pub const MAX_SHARED_TILES: usize = 64;
/// What goes through all its passes together, within the first-level cache.
pub const NEAR_BYTES: usize = 16 << 10;
/// The most words of a bundle.
pub const MAX_WIDTH: usize = 32;
/// The words of a line from which on its halves would crowd into the same sets of the cache.
const LONG_LINE: usize = 4096;

/// What the lanes of a vector hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InLanes {
    /// Channels on the way in and filters on the way out. The products are those of a matrix.
    Channels,
    /// The groups of a depthwise layer.
    Groups,
    /// One channel of several tiles.
    Tiles,
    /// Neighbouring pixels of one channel of one tile, each of which is a *phase* of the line. A tile may then be as large
    /// as the image. The products mix the lanes, unless the filter has a single tap along the width.
    Phases,
}

/// A *bundle* is the words of a pixel that are transformed together. A *unit* is a tile, or a vector of tiles.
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
    /// The words of a bundle, of a piece's inputs in a pixel, and of the most columns of a task.
    pub width: usize,
    pub input_words: usize,
    pub output_words: usize,
    /// The words from pixel to pixel in a line.
    pub pixel_words: usize,
    /// The words from the first half of a line to the second, and from line to line.
    pub gap: usize,
    pub line: usize,
    /// The frequencies that go through the products together.
    pub column: usize,
    /// The most pieces that go through together, in a *round*, and the most units of a block. That is 0 if none fits.
    pub round_pieces: usize,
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

/// The phases of a line, if they lie in the lanes.
pub fn phases(problem: &Problem) -> usize {
    problem.cpu.deciding().lanes
}

pub fn block_bytes(problem: &Problem) -> usize {
    BLOCK_BYTES.max((problem.channels * problem.taps()).saturating_mul(FILTER_SIZES * problem.cpu.word_bytes))
}

impl Tiles {
    pub fn new(problem: &Problem, points: [usize; 3], in_lanes: InLanes) -> Tiles {
        let tiling = Tiling::new(&problem.axes, [0, 1, 2].map(|axis| side(&problem.axes[axis], points[axis])));
        let lanes = problem.cpu.lanes;
        let line_words = LINE / problem.cpu.word_bytes;
        let (width, input_words, output_words) = match in_lanes {
            InLanes::Channels => {
                let width = problem.channels.max(problem.filters).next_multiple_of(lanes).min(2 * line_words);
                (width, problem.channels, problem.filters.min(256))
            }
            InLanes::Groups => (line_words, line_words, line_words),
            InLanes::Tiles => (lanes, lanes * problem.channels, lanes * problem.filters.min(16)),
            InLanes::Phases => {
                let width = phases(problem);
                (width, width * problem.channels, width * problem.filters.min(4))
            }
        };
        let pixel_words = if in_lanes == InLanes::Phases { 1 } else { width };
        let half = points[2] / 2 * pixel_words;
        let gap = if 2 * half < LONG_LINE { half } else { odd_lines(half) };
        let column = match points[0] * points[1] {
            1 => {
                // The last passes along the line.
                let most = if in_lanes == InLanes::Channels { 8 } else { 128 };
                let mut left = radices(half / width)
                    .scan(half / width, |left, radix| Some(std::mem::replace(left, *left / radix)));
                left.find(|&left| left <= most).unwrap_or(1)
            }
            lines => lines,
        };
        let (line, round_pieces) = (odd_lines(gap + half), tiling.pieces());
        let mut tiles = Tiles {
            problem: *problem,
            tiling,
            in_lanes,
            width,
            input_words,
            output_words,
            pixel_words,
            gap,
            line,
            column,
            round_pieces,
            block_units: 1,
        };
        let wanted = match in_lanes {
            // Weights that come from further away are worth using on more tiles.
            InLanes::Channels if tiles.weight_bytes() > 8e6 => MAX_TILES,
            InLanes::Channels => ((64 << 10) / tiles.unit_words() / 3 * 3).clamp(6, MAX_TILES),
            _ => 1,
        };
        let fits = |tiles: &Tiles, units: usize| tiles.block_bytes(units) <= tiles.budget();
        let is_short =
            |tiles: &Tiles| in_lanes == InLanes::Channels || tiles.round_pieces * problem.channels <= SHORT_SUM;
        if problem.cpu != problem.cpu.deciding() {
            tiles.round_pieces = Tiles::new(&problem.for_deciding(), points, in_lanes).round_pieces;
            tiles.block_units = (2..=wanted).rev().find(|&units| fits(&tiles, units)).unwrap_or(1);
            return tiles;
        }
        while tiles.round_pieces > 1 && !(is_short(&tiles) && fits(&tiles, wanted.min(3))) {
            tiles.round_pieces = tiles.round_pieces.div_ceil(2);
        }
        tiles.block_units = (1..=wanted).rev().find(|&units| fits(&tiles, units)).unwrap_or(0);
        tiles
    }

    /// The most memory for a block.
    pub fn budget(&self) -> usize {
        if self.in_lanes == InLanes::Tiles { BLOCK_BYTES } else { block_bytes(&self.problem) }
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
        self.tiling.points()[2] / 2 * self.pixel_words / self.width
    }

    /// The units whose column fits the first-level cache together.
    pub fn bunch_units(&self) -> usize {
        (NEAR_BYTES / self.problem.cpu.word_bytes / (3 * self.column * self.width)).max(1)
    }

    /// The lines that fit the first-level cache together.
    pub fn bunch_lines(&self) -> usize {
        (NEAR_BYTES / self.problem.cpu.word_bytes / self.line).max(1)
    }

    /// The words that one filter takes in a pixel of the outputs.
    pub fn filter_words(&self) -> usize {
        if matches!(self.in_lanes, InLanes::Tiles | InLanes::Phases) { self.width } else { 1 }
    }

    /// Whether the products mix the lanes.
    pub fn mixes_lanes(&self) -> bool {
        self.in_lanes == InLanes::Phases && self.tiling.along()[2].side.taps > 1
    }

    pub fn unit_tiles(&self) -> usize {
        if self.in_lanes == InLanes::Tiles { self.width } else { 1 }
    }

    /// The guard's *subjects* in a block. Each is one group of one tile.
    pub fn subjects(&self, units: usize) -> usize {
        if matches!(self.in_lanes, InLanes::Channels | InLanes::Phases) { units } else { self.width }
    }

    pub fn rounds(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let (pieces, most) = (self.tiling.pieces(), self.round_pieces);
        (0..pieces).step_by(most).map(move |first| first..pieces.min(first + most))
    }

    /// The words that a piece takes in a part of a slot.
    pub fn piece_words(&self) -> usize {
        self.input_words.next_multiple_of(self.problem.cpu.lanes)
    }

    /// The words from part to part of a slot's inputs, and of its products.
    pub fn gaps(&self) -> [usize; 2] {
        [self.round_pieces * self.piece_words(), self.output_words.next_multiple_of(self.problem.cpu.lanes)]
    }

    /// The words from unit to unit in a slot's inputs, and in its products.
    pub fn slot_steps(&self) -> [usize; 2] {
        [self.gaps()[0] * if self.in_lanes == InLanes::Channels { 3 } else { 2 }, 2 * self.gaps()[1]]
    }

    /// The words from slot to slot. The products of a frequency overwrite the inputs of the one before.
    pub fn slot(&self, units: usize) -> usize {
        odd_lines(units * self.slot_steps()[0].max(self.slot_steps()[1]))
    }

    /// The words from bundle to bundle in the lines.
    pub fn bundle_words(&self) -> usize {
        odd_lines(self.lines() * self.line)
    }

    /// The words from unit to unit in the lines, whose outputs overwrite their inputs.
    pub fn unit_words(&self) -> usize {
        let bundles =
            (self.round_pieces * self.input_words.div_ceil(self.width)).max(self.output_words.div_ceil(self.width));
        bundles * self.bundle_words()
    }

    /// The bundles of some pieces with `words` words each.
    #[inline]
    pub fn bundles(&self, pieces: Range<usize>, words: usize) -> impl Iterator<Item = Bundle> + use<> {
        let width = self.width;
        let piece_words = self.piece_words();
        let first = pieces.start;
        let all = pieces.flat_map(move |piece| (0..words).step_by(width).map(move |word| (piece, word)));
        all.enumerate().map(move |(index, (piece, word))| Bundle {
            index,
            in_slot: (piece - first) * piece_words + word,
            piece,
            words: word..words.min(word + width),
        })
    }

    /// The words of the lines, of the slots, and of the outputs of earlier rounds. Finishing reads a vector further.
    pub fn buffers(&self, units: usize) -> [usize; 3] {
        let totals = self.output_words.div_ceil(self.width) * self.bundle_words();
        let has_rounds = self.round_pieces < self.tiling.pieces();
        [
            units * self.unit_words() + 16,
            (self.column + 1) * self.slot(units),
            if has_rounds { units * totals } else { 0 },
        ]
    }

    pub fn weight_bytes(&self) -> f64 {
        let Problem { groups, channels, filters, .. } = self.problem;
        let per_filter = 2.0 * self.frequencies() as f64 * self.tiling.pieces() as f64 * channels as f64;
        match self.in_lanes {
            InLanes::Channels => panel_bytes(&self.problem, per_filter),
            InLanes::Groups => {
                self.problem.cpu.word_bytes as f64 * per_filter * groups.next_multiple_of(self.width) as f64
            }
            InLanes::Tiles | InLanes::Phases => {
                let words = if self.mixes_lanes() { 2 * self.width } else { 1 };
                (self.problem.cpu.word_bytes * words) as f64 * per_filter * groups as f64 * filters as f64
            }
        }
    }
}
