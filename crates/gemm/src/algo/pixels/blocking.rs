//! The shapes of tiles, blocks and pieces. The pieces fix the order of the taps, so they follow the
//! filter alone.

use conv_pack::{Axis, Layout};

use super::plane::Plane;
use crate::exec::output_box::largest_box;
use crate::kernel::pixels::SLOTS;
use crate::layer::problem::{PARTIAL_SUM_TERMS, Problem};

/// The most filters that share a copy of the input.
pub const BLOCK_FILTERS: usize = 16;
/// The most lines and pixels of a block.
const LINES: usize = 32;
const PIXELS: usize = 192;
/// The width of a piece leaves room for this many lines of the filter.
const PIECE_LINES: usize = 24;
/// The filters of a group are *short* if they have at most this many weights for a channel, and
/// this many lines.
const SHORT_WEIGHTS: usize = 49;
const SHORT_LINES: usize = 7;
/// The filters that a tile may have.
const TILE_FILTERS: [usize; 3] = [4, 2, 1];
/// Each filter of a tile makes its slots quicker by about one part in this many.
const SHARING_PARTS: u128 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub tile_filters: usize,
    /// A single line of outputs fills a tile's lines with stretches of this length.
    pub fold: Option<usize>,
    pub piece: [usize; 3],
    /// The largest block, and the lines and pixels that it is a multiple of.
    pub extent: [usize; 4],
    unit: [usize; 2],
}

/// The most taps that are multiplied from one copy of the input.
pub fn piece_of([depth, height, width]: [usize; 3]) -> [usize; 3] {
    // Tall pieces fill the lines of a tile best, and whole lines of the filter have the longest
    // loops.
    let even = |taps: usize, most: usize| taps.div_ceil(taps.div_ceil(most.max(1)));
    let across = even(width, PARTIAL_SUM_TERMS / height.min(PIECE_LINES));
    let down = even(height, PARTIAL_SUM_TERMS / across);
    [
        even(depth, PARTIAL_SUM_TERMS / (down * across)),
        down,
        across,
    ]
}

/// Whether the sums of two phases are woven into one line, which is then stored in whole vectors. A
/// CPU with masks stores each phase quickly enough by itself.
pub fn weaves(problem: &Problem) -> bool {
    problem.has_woven_phases() && problem.layout == Layout::Nchw && !problem.cpu.masks_lanes
}

impl Blocking {
    pub fn new(problem: &Problem) -> Blocking {
        let height = problem.axes[1].kernel;
        let [_, lines, pixels] = problem.output_size();
        let lanes = problem.cpu.lanes;
        let stretch = problem.cpu.pixel_vectors * lanes;
        let fold = (lines == 1 && height == 1 && pixels > stretch).then_some(stretch);
        // A tile gets as many filters as waste the fewest slots.
        let tile_lines = fold.map_or(lines, |fold| pixels.div_ceil(fold));
        let slots = |filters: usize| {
            problem.filters.next_multiple_of(filters) as u128
                * tile_lines.next_multiple_of(SLOTS / filters) as u128
        };
        let cost =
            |&filters: &usize| SHARING_PARTS * slots(filters) / (SHARING_PARTS + filters as u128);
        let tile_filters = TILE_FILTERS.into_iter().min_by_key(cost).unwrap_or(1);

        let piece = piece_of(problem.kernel());
        let unit @ [unit_lines, unit_pixels] = match fold {
            Some(fold) => [1, SLOTS * fold],
            None => [SLOTS / tile_filters, lanes],
        };
        let is_short = problem.taps() * problem.filters <= SHORT_WEIGHTS && height <= SHORT_LINES;
        let [most_lines, most_floats] = match fold {
            Some(_) => [1, LINES * PIXELS / problem.filters.min(4)],
            // Short filters wait for memory, which delivers long lines fastest.
            None if is_short => [LINES / 2, 4 * PIXELS],
            None => [LINES, PIXELS],
        };
        // A line of wider words gets as many bytes as one of f32.
        let most_pixels = most_floats * size_of::<f32>() / problem.cpu.word_bytes;
        let lines = lines.min(most_lines).next_multiple_of(unit_lines);
        let pixels = pixels.min(most_pixels).next_multiple_of(unit_pixels);
        Blocking {
            tile_filters,
            fold,
            piece,
            extent: [1, 1, lines, pixels],
            unit,
        }
    }

    /// Shrinks the blocks until their plane has at most `words`, as far as possible.
    pub fn fitted(self, axes: &[Axis; 3], words: usize) -> Blocking {
        let [unit_lines, unit_pixels] = self.unit;
        let of_units = |[_, _, lines, pixels]: [usize; 4]| Blocking {
            extent: [1, 1, lines * unit_lines, pixels * unit_pixels],
            ..self
        };
        let in_units = [
            1,
            1,
            self.extent[2] / unit_lines,
            self.extent[3] / unit_pixels,
        ];
        of_units(largest_box(in_units, [1; 4], |units| {
            of_units(units).plane(axes).words() <= words
        }))
    }

    /// The plane that holds the inputs of one piece under the largest block.
    pub fn plane(&self, axes: &[Axis; 3]) -> Plane {
        Plane::new(
            &[0, 1, 2].map(|axis| Axis {
                kernel: self.piece[axis],
                ..axes[axis]
            }),
            self.extent,
        )
    }

    /// The outputs along each axis that whole tiles compute for so many lines and pixels.
    #[inline]
    pub fn rounded(&self, lines: usize, pixels: usize) -> [usize; 3] {
        [
            1,
            lines.next_multiple_of(self.unit[0]),
            pixels.next_multiple_of(self.unit[1]),
        ]
    }
}
