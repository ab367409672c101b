//! How groups lie in the lanes of a vector, and the weights in that order.

use std::ops::Range;

use conv_pack::buffer::Buffer;
use conv_pack::simd::{MAX_LANES, lanes};
use conv_pack::{Result, checked_product};

use crate::conv::Problem;
use crate::conv::filters::Filters;
use crate::kernel::bytes_saturate;

/// Each vector of outputs holds whole groups, whose inputs one load can fetch.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    pub lanes: usize,
    /// The channels that a lane multiplies at once, and the bytes that they are stored in.
    pub word_channels: usize,
    pub word_bytes: usize,
    /// The lines of the image that are stacked in a word, and whether the kernel does that and not a [copy](super::stack).
    pub stacked: usize,
    pub zipped: bool,
    /// The input of one group, and that of all.
    pub words: usize,
    pub all_words: usize,
    /// The input words and the output channels of one vector.
    span: usize,
    pub columns: usize,
    pub vectors: usize,
    /// For each lane, the first word of its group in the vector's span.
    pub indices: [u32; MAX_LANES],
}

impl Lanes {
    /// `None` if a group is wider than a vector. Four integers go to a word only if the weights `fit_bytes`.
    pub fn of(problem: &Problem, fit_bytes: bool) -> Option<Lanes> {
        let (Problem { channels, filters, groups, .. }, lanes) = (*problem, lanes(problem.isa));
        let most = match problem.is_integer() {
            true if fit_bytes && !bytes_saturate(problem.isa) => 4,
            integer => 1 + usize::from(integer),
        };
        let word_channels = most.min(1 << channels.trailing_zeros());
        // With fewer lines than this for each that an output moves on, stacking costs what it saves.
        let [deep, down, _] = &problem.axes;
        let tall = (channels, deep.kernel, down.dilation) == (1, 1, 1) && down.kernel > 3 * down.stride;
        let zipped = (channels, deep.kernel, down.kernel, most) == (1, 1, 3, 4);
        let words = channels / word_channels;
        let together = Some(lanes / words.max(filters)).filter(|&groups| groups > 0)?;
        Some(Lanes {
            lanes,
            word_channels,
            word_bytes: if problem.is_integer() { word_channels } else { 4 },
            stacked: if tall || zipped { most } else { 1 },
            zipped,
            words,
            all_words: groups * words,
            span: together * words,
            columns: together * filters,
            vectors: groups.div_ceil(together),
            indices: std::array::from_fn(|lane| (lane / filters * words) as u32),
        })
    }

    /// The word of a pixel that a vector is loaded from, and how many words later its own begin. Loads stay within the
    /// pixel, and on a multiple of their length if they can.
    #[inline(always)]
    pub fn load(&self, vector: usize) -> [usize; 2] {
        let first = vector * self.span;
        let within = first & (self.lanes - 1);
        let start = if within + self.span <= self.lanes { first - within } else { first };
        let start = start.min(self.all_words.saturating_sub(self.lanes));
        [start, first - start]
    }

    /// The words of a pixel that some vectors load.
    pub fn loaded(&self, vectors: &Range<usize>) -> Range<usize> {
        self.load(vectors.start)[0]..self.load(vectors.end - 1)[0] + self.lanes
    }

    /// A bound on that for any `count` vectors.
    pub fn most_loaded(&self, count: usize) -> usize {
        (count - 1) * self.span + self.lanes + if self.span == self.lanes { 0 } else { self.lanes }
    }

    pub fn copies_stacks(&self) -> bool {
        self.stacked > 1 && !self.zipped
    }

    pub fn holds_one_group(&self) -> bool {
        self.span == self.words
    }

    /// How many vectors, from the first, are loaded with each word in its own lane already.
    pub fn unpermuted(&self) -> usize {
        match self.words {
            _ if self.copies_stacks() => self.vectors,
            1 if self.span == self.columns => self.all_words / self.lanes,
            _ => 0,
        }
    }
}

/// For each vector: a row of words for each tap and each word of a group, and then the sum of each filter's integers.
#[derive(Debug)]
pub struct Packed {
    pub lanes: Lanes,
    pub weights: Buffer,
    /// The rows of one vector.
    pub rows: usize,
    /// Whether leaving out a tap is the same as multiplying it by zero.
    pub finite: bool,
}

impl Packed {
    pub fn new(problem: &Problem, filters: &Filters<'_>) -> Result<Packed> {
        let all = || filters.each().flat_map(|(group, filter)| filters.of(group, filter));
        let lanes = Lanes::of(problem, all().all(|weight| (-128.0..=127.0).contains(&weight)))
            .expect("the planner has checked that the groups are narrow");
        let ([depth, height, width], stacked) = (problem.axes.map(|axis| axis.kernel), lanes.stacked);
        let rows = (depth * height).div_ceil(stacked) * width * lanes.words + 1;
        // Stacks end on the filter's last line.
        let (above, bits) = (height.next_multiple_of(stacked) - height, 32 / lanes.word_channels.max(stacked).max(2));
        let mut weights = Buffer::zeros::<u32>(checked_product("the weights", &[lanes.vectors, rows, lanes.lanes])?)?;
        for (column, (group, filter)) in filters.each().enumerate() {
            let words = &mut weights.as_mut_slice::<u32>()[column / lanes.columns * rows * lanes.lanes..];
            let at = |row: usize| row * lanes.lanes + column % lanes.columns;
            for tap in 0..problem.taps() {
                for channel in 0..problem.channels {
                    let weight = filters.get(group, filter, channel, tap);
                    let (line, word) = (tap / width + above, channel / lanes.word_channels);
                    let word = &mut words[at((line / stacked * width + tap % width) * lanes.words + word)];
                    if !problem.is_integer() {
                        *word = weight.to_bits();
                        continue;
                    }
                    let part = channel % lanes.word_channels + stacked - 1 - line % stacked;
                    *word |= (weight as i32 as u32 & ((1 << bits) - 1)) << (part * bits);
                    words[at(rows - 1)] = words[at(rows - 1)].wrapping_add_signed(weight as i32);
                }
            }
        }
        Ok(Packed { lanes, weights, rows, finite: all().all(f32::is_finite) })
    }
}
