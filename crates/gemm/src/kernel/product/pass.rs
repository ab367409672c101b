//! The checked entry to the product: one strip of rows times some panels.

use bytemuck::Pod;
use conv_pack::cpu::{Cursor, CursorMut};

use super::rows::{Segment, Strip};
use super::tile::{Prefetch, ProductCall, UNROLL};
use super::weights::PanelView;
use crate::kernel::bounds::{ZERO_WORDS, assert_holds, whole_words};
use crate::kernel::finish::Area;
use crate::kernel::word::Word;

/// What the sums start from.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    /// What the block of sums holds.
    Sums,
    /// Zero, and what the block of sums holds is added at the end. Only for floats.
    Apart,
    /// One row, which every row of sums starts from. Only for integers.
    Row(&'a [f32]),
}

/// A visit to some panels.
///
/// Each sum takes its terms one by one, in the order of the segments. Its bits therefore depend
/// neither on the tile's shape, nor on the row's place, nor on where the depth is cut into passes
/// that start from the sums.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub input: &'a [u8],
    /// The byte of the input that rows count from, wrapping.
    pub origin: usize,
    pub panels: PanelView<'a>,
    pub start: Start<'a>,
    /// The area that takes the results through the epilogue. Without one they go to the block of
    /// sums.
    pub output: Option<&'a Area<'a>>,
}

impl<'a> Pass<'a> {
    /// A pass from zero into the block of sums.
    pub fn new(input: &'a [u8], panels: PanelView<'a>) -> Pass<'a> {
        Pass {
            input,
            origin: 0,
            panels,
            start: Start::Zero,
            output: None,
        }
    }

    /// Multiplies the rows of a strip over the segments. `sums` has a row for each slot, `pitch`
    /// words apart.
    #[inline]
    pub fn multiply<T: Pod>(
        &self,
        strip: Strip<'_>,
        segments: &[Segment],
        sums: &mut [T],
        pitch: usize,
    ) {
        self.multiply_into(strip, segments, bytemuck::cast_slice_mut(sums), pitch)
    }

    fn multiply_into(&self, strip: Strip<'_>, segments: &[Segment], sums: &mut [u8], pitch: usize) {
        let PanelView {
            kernels,
            depth,
            vectors,
            columns,
            ..
        } = self.panels;
        let lanes = kernels.lanes();
        let word_bytes = kernels.word_bytes();
        let bounds = strip.bounds();
        let all_vectors = columns.div_ceil(lanes);
        let padded = all_vectors.saturating_mul(lanes);
        assert!(padded.saturating_mul(depth) <= whole_words(self.panels.words, word_bytes));
        assert_holds(
            whole_words(sums, word_bytes),
            [strip.slots()],
            [pitch],
            padded,
        );
        assert!(kernels.word() != Word::Scaled || self.panels.packet_words > 0);
        segments
            .iter()
            .for_each(|segment| self.check(strip, segment));
        let sink = self.output.map(|output| {
            assert!(strip.lies_in(output.extent(), output.steps()) && columns == output.channels());
            let sink = output.sink(kernels.word().has_integer_sums());
            assert!(
                sink.cpu.word_bytes == word_bytes
                    && sink.cpu.lanes == lanes
                    && kernels.word().is_finished(&sink.cpu)
            );
            sink
        });

        let sums = CursorMut::from(sums);
        let initial = match self.start {
            Start::Zero | Start::Apart => None,
            Start::Sums => Some(sums.read_only()),
            Start::Row(row) => Some(Cursor::from(
                &bytemuck::cast_slice(row)[..padded * word_bytes],
            )),
        };
        let initial_pitch = if matches!(self.start, Start::Sums) {
            pitch
        } else {
            0
        };
        // The tiles share the fetching, so that it never comes as a burst.
        let width = vectors * lanes;
        let per_turn = if self.panels.ahead_depth == 0 {
            0
        } else {
            (word_bytes * UNROLL * width).div_ceil(bounds.tiles)
        };
        let per_tile = per_turn * (self.panels.ahead_depth / UNROLL);
        let mut call = ProductCall {
            input: Cursor::from(self.input).skip(self.origin),
            rows: &[],
            segments,
            weights: Cursor::from(self.panels.words),
            depth,
            packet_words: self.panels.packet_words,
            prefetch: Prefetch {
                ahead: 0,
                per_tile,
                per_turn,
            },
            initial,
            initial_pitch,
            sums,
            pitch,
            adds_sums: matches!(self.start, Start::Apart),
            sink,
            columns: 0..0,
        };
        let (tall, short) = strip.rows().split_at(bounds.taller * (bounds.height + 1));
        let last_vectors = all_vectors % vectors;
        let middle = columns.min((all_vectors - last_vectors) * lanes);
        for (columns, vectors) in [(0..middle, vectors), (middle..columns, last_vectors)] {
            for (rows, height, first_tile) in [
                (tall, bounds.height + 1, 0),
                (short, bounds.height, bounds.taller),
            ] {
                if !columns.is_empty() && !rows.is_empty() {
                    call.rows = rows;
                    call.columns = columns.clone();
                    call.prefetch.ahead = self
                        .panels
                        .ahead
                        .wrapping_mul(word_bytes)
                        .wrapping_add(first_tile * per_tile);
                    // SAFETY: the table belongs to a detected CPU, the kernel has the shape of
                    // these tiles and panels, and all else was checked above.
                    unsafe { kernels.kernel(height, vectors)(&call) };
                }
            }
        }
    }

    /// Panics unless the segment lies within the panels, and within the input in each row that
    /// reads it.
    #[inline]
    fn check(&self, strip: Strip<'_>, segment: &Segment) {
        let words = segment.words as usize;
        let bounds = strip.bounds();
        assert!(
            segment.depth.saturating_add(words) <= self.panels.depth,
            "a segment leaves the panels"
        );
        assert!(segment.padded_rows == 0 || words <= ZERO_WORDS);
        let holds = |lowest: usize, spread: usize| {
            let start = self.origin.wrapping_add(segment.input).wrapping_add(lowest);
            start
                .saturating_add(spread)
                .saturating_add(self.panels.kernels.word_bytes() * words)
                <= self.input.len()
        };
        let holds_all_rows = holds(
            bounds.lowest_input,
            bounds.highest_input - bounds.lowest_input,
        );
        if holds_all_rows || segment.padded_rows == Segment::ALL_ROWS {
            return;
        }
        // The rows that read zeros may point anywhere. Their bits are by tile, so only a single
        // tile can be excused.
        let excused = if bounds.tiles == 1 {
            segment.padded_rows
        } else {
            0
        };
        for (index, row) in strip.rows().iter().enumerate() {
            assert!(
                excused.unbounded_shr(index as u32) & 1 == 1 || holds(row.input, 0),
                "a row leaves the input"
            );
        }
    }
}
