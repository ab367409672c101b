//! The left operand: rows in strips, and the segments of their depth.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::kernel::bounds::{dense_steps, offset};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    /// Bytes from the origin of the input, wrapping.
    pub input: usize,
    /// The pixel that the row is finished into, counted from the area's first.
    pub pixel: usize,
    /// The row's index in the block of sums.
    pub slot: usize,
}

/// A stretch of the depth that is contiguous in every row.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// Bytes from the row's address, wrapping.
    pub input: usize,
    /// The first row of the panels that the segment meets.
    pub depth: usize,
    pub words: u32,
    /// A bit for each row of a tile that reads zeros instead.
    pub padded_rows: u32,
}

impl Segment {
    pub const ALL_ROWS: u32 = u8::MAX as u32;

    /// A segment that every row reads, `input` bytes from its address.
    pub fn new(input: usize, depth: usize, words: usize) -> Segment {
        Segment {
            input,
            depth,
            words: words as u32,
            padded_rows: 0,
        }
    }

    /// Lists some segments in `room`, with those that continue each other as one.
    #[inline]
    pub fn joined(
        segments: impl Iterator<Item = Segment>,
        room: &mut [Segment],
        word_bytes: usize,
    ) -> &[Segment] {
        let mut count = 0;
        segments.for_each(|next| next.append_to(room, &mut count, word_bytes));
        &room[..count]
    }

    /// Appends this segment to the first `count` segments of a list.
    #[inline]
    pub fn append_to(self, list: &mut [Segment], count: &mut usize, word_bytes: usize) {
        let follows = |last: &Segment| {
            let words = last.words as usize;
            last.input.wrapping_add(word_bytes * words) == self.input
                && last.depth + words == self.depth
                && last.padded_rows == self.padded_rows
        };
        match list[..*count].last_mut() {
            Some(last) if follows(last) => last.words += self.words,
            _ => {
                list[*count] = self;
                *count += 1;
            }
        }
    }
}

/// What is worked out once for a strip, so that each pass over it can be checked in constant time.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StripBounds {
    start: usize,
    end: usize,
    pub(super) lowest_input: usize,
    pub(super) highest_input: usize,
    pub(super) tiles: usize,
    /// The height of the strip's tiles, of which the first `taller` have one row more.
    pub(super) height: usize,
    pub(super) taller: usize,
}

/// The pixels of a box as rows in any order, cut into strips. No row's pixel or slot lies outside
/// the box.
pub struct RowTable<'a> {
    rows: &'a mut [Row],
    strips: &'a mut [StripBounds],
    row_count: usize,
    strip_count: usize,
    tile_rows: usize,
    extent: [usize; 4],
    steps: [usize; 4],
    slots: usize,
    /// A lower and an upper bound on the inputs of the rows that are in no strip yet.
    uncut_inputs: [usize; 2],
}

const NO_INPUTS: [usize; 2] = [usize::MAX, 0];

/// Rows that have the same segments.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    table: &'a RowTable<'a>,
    index: usize,
}

impl<'a> RowTable<'a> {
    /// An empty table in this memory, for tiles of at most `tile_rows` rows.
    pub fn new(
        rows: &'a mut [Row],
        strips: &'a mut [StripBounds],
        tile_rows: usize,
    ) -> RowTable<'a> {
        RowTable {
            rows,
            strips,
            row_count: 0,
            strip_count: 0,
            tile_rows,
            extent: [0; 4],
            steps: [0; 4],
            slots: 0,
            uncut_inputs: NO_INPUTS,
        }
    }

    /// Starts again for a box of this extent, whose pixels lie these steps apart in the output.
    pub fn clear(&mut self, extent: [usize; 4], steps: [usize; 4]) {
        self.row_count = 0;
        self.strip_count = 0;
        self.uncut_inputs = NO_INPUTS;
        self.extent = extent;
        self.steps = steps;
        self.slots = extent.into_iter().fold(1, usize::saturating_mul);
    }

    /// Adds `count` pixels of a line from the place `first` on, whose inputs start at `input`,
    /// `input_step` apart.
    #[inline]
    pub fn push_line(&mut self, first: [usize; 4], count: usize, input: usize, input_step: usize) {
        let rows = &mut self.rows[self.row_count..][..count];
        assert!(
            (0..4).all(|axis| first[axis] < self.extent[axis])
                && count <= self.extent[3] - first[3]
        );
        let mut next = Row {
            input,
            pixel: offset(first, self.steps),
            slot: offset(first, dense_steps(self.extent, 1)),
        };
        for row in rows {
            *row = next;
            next.input = next.input.wrapping_add(input_step);
            next.pixel = next.pixel.wrapping_add(self.steps[3]);
            next.slot += 1;
        }
        self.row_count += count;
        let last = count
            .saturating_sub(1)
            .checked_mul(input_step)
            .and_then(|reach| reach.checked_add(input));
        let [low, high] = self.uncut_inputs;
        self.uncut_inputs = last.map_or([0, usize::MAX], |last| [low.min(input), high.max(last)]);
    }

    /// Makes a strip of the next `count` rows that are in none yet.
    pub fn cut(&mut self, count: usize) {
        let start = self.strips[..self.strip_count]
            .last()
            .map_or(0, |last| last.end);
        assert!(count <= self.row_count - start);
        let [lowest_input, highest_input] = self.uncut_inputs;
        if start + count == self.row_count {
            self.uncut_inputs = NO_INPUTS;
        }
        // The heights are even, as in 16 = 6 + 5 + 5, because a short last tile would wait on its
        // own sums.
        let tiles = count.div_ceil(self.tile_rows);
        let height = count / tiles;
        let taller = count % tiles;
        self.strips[self.strip_count] = StripBounds {
            start,
            end: start + count,
            lowest_input,
            highest_input,
            tiles,
            height,
            taller,
        };
        self.strip_count += 1;
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub fn strips(&self) -> impl Iterator<Item = Strip<'_>> {
        (0..self.strip_count).map(|index| Strip { table: self, index })
    }
}

impl<'a> Strip<'a> {
    #[inline]
    pub(super) fn bounds(&self) -> &'a StripBounds {
        &self.table.strips[self.index]
    }

    /// The strip's places among all the rows of the table.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.bounds().start..self.bounds().end
    }

    #[inline]
    pub fn rows(&self) -> &'a [Row] {
        &self.table.rows[self.range()]
    }

    /// A bound on the slots of the strip's rows.
    #[inline]
    pub(super) fn slots(&self) -> usize {
        self.table.slots
    }

    /// Whether the strip's pixels were numbered for an area of this extent and these steps.
    #[inline]
    pub(super) fn lies_in(&self, extent: [usize; 4], steps: [usize; 4]) -> bool {
        self.table.extent == extent && self.table.steps == steps
    }
}
