//! How groups lie in the lanes of a vector.

use std::ops::Range;

use conv_pack::cpu::{Cpu, Descriptor, MAX_LANES};
use conv_pack::{Axis, Format};

use crate::kernel::word::Word;

/// How each lane gets its word: as it lies, from another lane, or the same for all.
pub const PLAIN: u8 = 0;
pub const PERMUTED: u8 = 1;
pub const BROADCAST: u8 = 2;

/// The height of a filter whose lines the kernel can zip into words as it loads them.
pub const ZIPPED_LINES: usize = 3;

/// Stacking pays only if the filter is more than this many times as tall as its stride.
const STACKING_RATIO: usize = 3;

/// Whether a tile of plain lanes may have two vectors, which share the work of finding their
/// pixels.
pub const fn takes_pairs(cpu: &Descriptor) -> bool {
    cpu.registers >= 32
}

/// A layer, as far as its lanes depend on it.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub count: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// The output channels of one group.
    pub filters: usize,
    pub axes: [Axis; 3],
    /// The narrowest operands that the layer's weights fit.
    pub word: Word,
    /// The type of an input in half precision whose channels come last.
    pub half: Option<Format>,
}

/// Each vector of outputs holds whole groups, whose inputs one load can fetch.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    pub lanes: usize,
    pub word: Word,
    /// The channels that a lane multiplies at once.
    pub word_channels: usize,
    /// The bytes that a word's channels are stored in.
    pub word_bytes: usize,
    /// The type of the input, if the kernel widens it from half precision where it lies.
    pub half: Option<Format>,
    /// The lines of the image that are stacked in a word.
    pub stacked: usize,
    /// Whether the kernel stacks the lines itself, so that no copy has to.
    pub zipped: bool,
    /// The input words of one group.
    pub words: usize,
    /// The input words of all groups.
    pub all_words: usize,
    /// The input words of one vector.
    span: usize,
    /// The output channels of one vector.
    pub columns: usize,
    pub vectors: usize,
    /// The rows of one vector's weights: one for each tap and word of a group, and one for the sums
    /// of its integers.
    pub rows: usize,
    /// The last word that a plain vector is loaded from.
    last_load: usize,
    /// For each lane, the first word of its group in the vector's span, in each 32 bits of the
    /// lane.
    pub indices: [u32; MAX_LANES],
}

/// Where in a pixel a vector is loaded from.
#[derive(Clone, Copy)]
pub struct Load {
    /// The first word that is loaded.
    pub start: usize,
    /// The words from `start` to the vector's own first word.
    pub shift: usize,
}

impl Lanes {
    /// Lays the groups out in lanes. Gives `None` if a group is wider than a vector.
    pub fn of(
        cpu: Cpu,
        Groups {
            count,
            channels,
            filters,
            axes,
            word,
            half,
        }: Groups,
    ) -> Option<Lanes> {
        let widens = word == Word::Bytes && !cpu.byte_products.suit_all_weights();
        let most_operands = if widens { Word::Shorts } else { word }.operands();
        let word_channels = most_operands.min(1 << channels.trailing_zeros());
        let [deep, down, across] = axes;
        let flat = channels == 1 && deep.kernel == 1;
        let tall = flat && down.dilation == 1 && down.kernel > STACKING_RATIO * down.stride;
        // Zipping and permuting together take more than 16 registers.
        let has_registers_to_zip = filters == 1 || cpu.registers > 16;
        let zipped =
            flat && down.kernel == ZIPPED_LINES && most_operands == 4 && has_registers_to_zip;
        let stacked = if tall || zipped { most_operands } else { 1 };
        let words = channels / word_channels;
        let group_lanes = words.max(filters);
        if group_lanes > cpu.fewest_lanes() {
            return None;
        }
        let groups_per_vector = cpu.lanes / group_lanes;
        let half =
            half.filter(|_| channels == 1 && filters == 1 && count >= cpu.lanes && !cpu.is_compact);
        let float_bytes = half.map_or(cpu.word_bytes, |format| format.bytes());
        Some(Lanes {
            lanes: cpu.lanes,
            word: if word == Word::Bytes && word_channels.max(stacked) < 4 {
                Word::Shorts
            } else {
                word
            },
            word_channels,
            word_bytes: if word == Word::Float {
                float_bytes
            } else {
                word_channels
            },
            half,
            stacked,
            zipped,
            words,
            all_words: count.checked_mul(words)?,
            span: groups_per_vector * words,
            columns: groups_per_vector * filters,
            vectors: count.div_ceil(groups_per_vector),
            rows: [deep.kernel, down.kernel.div_ceil(stacked), across.kernel]
                .into_iter()
                .try_fold(words, usize::checked_mul)?
                .checked_add(1)?,
            last_load: if stacked > 1 && !zipped {
                usize::MAX
            } else {
                count.saturating_sub(cpu.lanes)
            },
            indices: std::array::from_fn(|half| {
                (half * 4 / cpu.word_bytes / filters * words) as u32
            }),
        })
    }

    /// Where a vector is loaded from. Loads stay within the pixel, and on a multiple of their
    /// length if they can.
    #[inline(always)]
    pub(super) fn load(&self, vector: usize) -> Load {
        let first = vector * self.span;
        let within = first & (self.lanes - 1);
        let start = if within + self.span <= self.lanes {
            first - within
        } else {
            first
        };
        let start = start.min(self.all_words.saturating_sub(self.lanes));
        Load {
            start,
            shift: first - start,
        }
    }

    /// The words of a pixel that some vectors load.
    pub fn loaded(&self, vectors: &Range<usize>) -> Range<usize> {
        self.load(vectors.start).start..self.load(vectors.end - 1).start + self.lanes
    }

    /// A bound on the words of a pixel that any `count` vectors load.
    pub fn most_loaded(&self, count: usize) -> usize {
        (count - 1) * self.span
            + self.lanes
            + if self.span == self.lanes {
                0
            } else {
                self.lanes
            }
    }

    pub fn copies_stacks(&self) -> bool {
        self.stacked > 1 && !self.zipped
    }

    /// How each lane gets its word: [`PLAIN`], [`PERMUTED`] or [`BROADCAST`]. Only 32 bits are
    /// broadcast from memory.
    pub fn fetch(&self) -> u8 {
        match self.is_plain() {
            true => PLAIN,
            false if self.span == self.words && self.word_bytes == 4 => BROADCAST,
            false => PERMUTED,
        }
    }

    /// Whether each lane's word lies in that lane as it is loaded.
    pub fn is_plain(&self) -> bool {
        self.copies_stacks()
            || (self.words == 1
                && self.word_channels == 1
                && self.span == self.lanes
                && self.columns == self.lanes)
    }

    /// [`load`](Self::load) for plain lanes, given the vector's first word. Its weights are packed
    /// where they are loaded.
    #[inline(always)]
    pub fn plain_load(&self, first: usize) -> Load {
        let start = first.min(self.last_load);
        Load {
            start,
            shift: first - start,
        }
    }
}
