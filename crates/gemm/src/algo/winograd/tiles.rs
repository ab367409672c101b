//! The tiles of a problem, and how many of them make a block.

use std::ops::Range;

use conv_pack::cpu::LINE;
use conv_pack::{Axis, Span};

use crate::algo::counting::panel_bytes;
use crate::exec::scratch::odd_lines;
use crate::exec::tiling::{Along, Side, TileRun, Tiling, phase_taps};
use crate::kernel::scaled::Packets;
use crate::kernel::winograd::{Planes, Points};
use crate::kernel::word::{InputType, Word};
use crate::layer::problem::Problem;

/// The most memory for the transformed inputs and products of a block, and what the second-level
/// cache holds easily and barely.
pub const BLOCK_BYTES: usize = 3200 << 10;
const SMALL_BLOCK_BYTES: usize = 240 << 10;
const LARGE_BLOCK_BYTES: usize = 640 << 10;
/// Up to this many words of depth are transformed once for all filters. Twice as many fit if tiles
/// have one axis.
const WHOLE_DEPTH: usize = 512;
/// Otherwise a product has this many, so that its weights and the next one's fit the second-level
/// cache.
const PASS_DEPTH: usize = 256;
/// The longest run of tiles, and the most pixels that a run copies at a time.
const RUN_TILES: usize = 16;
pub const STAGED_PIXELS: usize = 1024;
/// The most channels in a packet. A transform multiplies their error, so they are fewer than in the
/// plain product.
const PACKET_CHANNELS: usize = 160;
/// The memory for transformed floats that wait to be scaled, unless one tile needs more. The
/// first-level cache holds the smaller size. An input that is copied first needs longer runs.
const UNSCALED_BYTES: usize = 24 << 10;
const UNSCALED_COPY_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    pub problem: Problem,
    pub tiling: Tiling,
    pub word: Word,
    /// For scaled words. A block of the depth holds whole ones.
    pub packets: Option<Packets>,
    /// The words that a pixel's channels take.
    pub pixel_words: usize,
    /// The pieces in height and width, which lie side by side in the depth of one product.
    pub pieces: usize,
    /// The most tiles, words of channels and columns in a block.
    pub block_tiles: usize,
    pub block_words: usize,
    pub block_columns: usize,
    pub run_tiles: usize,
    /// Whether the pieces along the width share one copy of their inputs.
    pub shares_copies: bool,
}

/// The pieces that take the fewest multiplications with tiles of so many points.
fn side(axis: &Axis, points: usize, is_integer: bool) -> Side {
    if points == 1 || phase_taps(axis) == 1 {
        return Side::PLAIN;
    }
    // Longer pieces would err too much, or leave 16 bits.
    let longest = if is_integer { 3 } else { points / 2 + 1 };
    let per_output =
        |side: &Side| products_along(&Along::new(*axis, *side)) as f64 / side.outputs as f64;
    (2..=longest.min(phase_taps(axis)))
        .rev()
        .map(|taps| Side::new(points, taps))
        .min_by(|a, b| per_output(a).total_cmp(&per_output(b)))
        .unwrap_or(Side::PLAIN)
}

/// The products of one tile along an axis. A piece that lacks its last tap has none at infinity.
pub fn products_along(along: &Along) -> usize {
    along.pieces * along.side.points - along.short_pieces()
}

impl Tiles {
    /// With this many points along the depth, and along the height and the width.
    pub fn new(problem: &Problem, [deep, flat]: [usize; 2], is_scaled: bool) -> Tiles {
        let floats = if is_scaled { Word::Scaled } else { Word::Float };
        let word = if problem.is_integer() {
            Word::Shorts
        } else {
            floats
        };
        let packets = is_scaled.then(|| Packets::new(problem.channels, PACKET_CHANNELS));
        let sides = [0, 1, 2].map(|axis| {
            side(
                &problem.axes[axis],
                [deep, flat, flat][axis],
                problem.is_integer(),
            )
        });
        let tiling = Tiling::new(&problem.axes, sides);
        let pixel_words = packets.map_or(
            problem.channels.div_ceil(word.operands()),
            Packets::pixel_words,
        );
        let unit = packets.map_or(16, Packets::words);
        let [deep, down, across] = tiling.along();
        let positions: usize = tiling.points().iter().product();
        let pieces = down.pieces * across.pieces;
        let whole = if positions <= 8 {
            2 * WHOLE_DEPTH
        } else {
            WHOLE_DEPTH
        };
        // When the depth takes several blocks, all of a task's sums have to wait for the last.
        let (block_words, block_columns) = match deep.pieces == 1 && pieces * pixel_words <= whole {
            true => (pixel_words, 64),
            false => (
                pixel_words.min(
                    (whole / 4)
                        .min(PASS_DEPTH / pieces)
                        .next_multiple_of(unit)
                        .max(unit),
                ),
                256,
            ),
        };
        let inputs = pieces * block_words.next_multiple_of(problem.cpu.lanes);
        let tile_bytes = problem.cpu.word_bytes
            * positions
            * (odd_lines(inputs) + odd_lines(block_columns.min(problem.filters)));
        // Weights that come from further away are worth using on more tiles.
        let wanted = match problem.cpu.word_bytes
            * positions
            * tiling.pieces()
            * pixel_words
            * problem.filters
            <= 8 << 20
        {
            // A block that leaves the second-level cache anyway had better read the weights less
            // often.
            true if 18 * tile_bytes > LARGE_BLOCK_BYTES => 36,
            true => (SMALL_BLOCK_BYTES / tile_bytes / 6 * 6).clamp(18, 96),
            false => 60,
        };
        // The floats that wait to be scaled take as much as two tiles, or as their usual memory.
        let unscaled_bytes = if is_scaled {
            UNSCALED_COPY_BYTES.max(2 * tile_bytes)
        } else {
            0
        };
        let block_tiles = wanted.min(BLOCK_BYTES.saturating_sub(unscaled_bytes) / tile_bytes);

        let shared_copy_fits = |tiles: &usize| {
            let inputs = across.all_inputs(Span::all(1), *tiles);
            inputs.is_some_and(|inputs| inputs.count * down.side.points <= STAGED_PIXELS)
        };
        let shared = (4..=RUN_TILES)
            .rev()
            .find(shared_copy_fits)
            .filter(|_| across.pieces > 1);
        let run_tiles = shared.unwrap_or(RUN_TILES);
        let shares_copies = shared.is_some();
        let problem = *problem;
        Tiles {
            problem,
            tiling,
            word,
            packets,
            pixel_words,
            pieces,
            block_tiles,
            block_words,
            block_columns,
            run_tiles,
            shares_copies,
        }
    }

    /// The tiles as the transforms see them: scaled words are still floats there, in the same
    /// blocks of channels.
    pub fn unscaled(&self) -> Tiles {
        if self.packets.is_none() {
            return *self;
        }
        let block_words = self.channels_of(&(0..self.block_words)).len();
        Tiles {
            word: Word::Float,
            packets: None,
            pixel_words: self.problem.channels,
            block_words,
            ..*self
        }
    }

    /// The tiles that are transformed before they are scaled, and where they lie meanwhile.
    pub fn unscaled_planes(&self) -> (usize, Planes) {
        let Tiles {
            problem,
            pieces,
            block_words,
            ..
        } = self.unscaled();
        let tile = pieces * block_words.next_multiple_of(problem.cpu.lanes);
        let is_copied = !problem.lies_as(InputType::Float, problem.channels);
        let bytes = if is_copied {
            UNSCALED_COPY_BYTES
        } else {
            UNSCALED_BYTES
        };
        let tiles = (bytes / (size_of::<f32>() * self.positions() * tile)).clamp(1, self.run_tiles);
        (
            tiles,
            Planes {
                tile,
                plane: odd_lines(tiles * tile),
            },
        )
    }

    /// Planes for so many tiles, of so many words each.
    pub fn planes(&self, tiles: usize, words: usize) -> Planes {
        let line = LINE / self.problem.cpu.word_bytes;
        let tile = if words.is_multiple_of(256) {
            odd_lines(words)
        } else {
            words.next_multiple_of(line)
        };
        Planes {
            tile,
            plane: odd_lines(tiles * tile),
        }
    }

    /// The words of a tile's inputs, for so many words of each piece.
    pub fn input_words(&self, words: usize) -> usize {
        self.pieces * words.next_multiple_of(self.problem.cpu.lanes)
    }

    #[inline]
    pub fn bytes(&self, words: usize) -> usize {
        words * self.problem.cpu.word_bytes
    }

    /// The bytes of all positions in such planes.
    pub fn planes_bytes(&self, planes: Planes) -> usize {
        self.bytes(self.positions() * planes.plane)
    }

    /// The planes that a run reads for a piece in depth, unless it is a single one in the padding.
    pub fn planes_read(&self, run: &TileRun, piece: usize) -> Option<Span> {
        let deep = &self.tiling.along()[0];
        let planes = deep.inputs(run.outputs[0], 1, piece);
        (planes.count > 1 || !planes.inside(deep.axis.input).is_empty()).then_some(planes)
    }

    /// The channels of a group that a block of the depth holds.
    pub fn channels_of(&self, block: &Range<usize>) -> Range<usize> {
        match self.packets {
            Some(packets) => {
                packets.channels_of(block.start / packets.words()..block.end / packets.words())
            }
            None => {
                block.start * self.word.operands()
                    ..self.problem.channels.min(block.end * self.word.operands())
            }
        }
    }

    pub fn positions(&self) -> usize {
        self.tiling.points().iter().product()
    }

    /// How many times larger the rounding errors of floats come out, at the worst output and tap.
    pub fn gain(&self) -> f64 {
        self.tiling
            .sides()
            .iter()
            .map(|side| Points::of(side.points, false).error_gain(side.taps))
            .product()
    }

    /// The words of a pixel in each block of the depth.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Tiles {
            pixel_words,
            block_words,
            ..
        } = *self;
        (0..pixel_words)
            .step_by(block_words)
            .map(move |first| first..pixel_words.min(first + block_words))
    }

    /// Where a block starts in the depth of the weights, for a piece along the depth of the filter.
    pub fn depth_of(&self, deep_piece: usize, block: &Range<usize>) -> usize {
        (deep_piece * self.pixel_words + block.start) * self.pieces
    }

    /// The words of depth in all blocks.
    pub fn depth(&self) -> usize {
        self.tiling.pieces() * self.pixel_words
    }

    /// The outputs along the width that some of a run's tiles have.
    pub fn outputs_of(&self, run: &TileRun, tiles: &Range<usize>) -> Range<usize> {
        let outputs = self.tiling.along()[2].side.outputs;
        tiles.start * outputs..run.outputs[2].count.min(tiles.end * outputs)
    }

    pub fn some_tiles(&self, run: &TileRun, tiles: Range<usize>) -> TileRun {
        TileRun {
            number: run.number + tiles.start,
            tiles: tiles.len(),
            ..run.along(2, &self.outputs_of(run, &tiles))
        }
    }

    pub fn weight_bytes(&self) -> f64 {
        panel_bytes(&self.problem, self.positions() as f64 * self.depth() as f64)
    }
}
