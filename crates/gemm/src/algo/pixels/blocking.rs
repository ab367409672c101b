//! The shapes of tiles, blocks and pieces. The pieces fix the order of the taps, so they follow the filter alone.

use conv_pack::{Axis, Layout};

use super::plane::Plane;
use crate::exec::output_box::largest_box;
use crate::kernel::pixels::SLOTS;
use crate::layer::problem::{PIECE_TERMS, Problem};

/// The most filters that share a copy of the input.
pub const BLOCK_FILTERS: usize = 16;
/// The most lines and pixels of a block.
const LINES: usize = 32;
const PIXELS: usize = 192;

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
    // Tall pieces fill the lines of a tile best, and whole lines of the filter have the longest loops.
    let even = |taps: usize, most: usize| taps.div_ceil(taps.div_ceil(most.max(1)));
    let across = even(width, PIECE_TERMS / height.min(24));
    let down = even(height, PIECE_TERMS / across);
    [even(depth, PIECE_TERMS / (down * across)), down, across]
}

/// Whether the sums of two phases are woven into one line, which is then stored in whole vectors. A CPU with masks stores
/// each phase quickly enough by itself.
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
        // As many filters as waste the fewest slots.
        let tile_lines = fold.map_or(lines, |fold| pixels.div_ceil(fold));
        let slots = |filters: usize| {
            problem.filters.next_multiple_of(filters) as u128 * tile_lines.next_multiple_of(SLOTS / filters) as u128
        };
        let tile_filters =
            [4, 2, 1].into_iter().min_by_key(|&filters| 32 * slots(filters) / (32 + filters as u128)).unwrap_or(1);

        let piece = piece_of(problem.kernel());
        let (unit, largest) = match fold {
            Some(fold) => ([1, SLOTS * fold], [1, LINES * PIXELS / problem.filters.min(4)]),
            // Short filters wait for memory, which delivers long lines fastest.
            None if problem.taps() * problem.filters <= 49 && height <= 7 => {
                ([SLOTS / tile_filters, lanes], [LINES / 2, 4 * PIXELS])
            }
            None => ([SLOTS / tile_filters, lanes], [LINES, PIXELS]),
        };
        // Those are for f32, and wider words get as many bytes.
        let largest = [largest[0], largest[1] * size_of::<f32>() / problem.cpu.word_bytes];
        let [lines, pixels] = [0, 1].map(|axis| [lines, pixels][axis].min(largest[axis]).next_multiple_of(unit[axis]));
        Blocking { tile_filters, fold, piece, extent: [1, 1, lines, pixels], unit }
    }

    /// The same with blocks whose plane has at most `words`, as far as possible, and that plane.
    pub fn fitted(self, axes: &[Axis; 3], words: usize) -> (Blocking, Plane) {
        let axes = [0, 1, 2].map(|axis| Axis { kernel: self.piece[axis], ..axes[axis] });
        let scaled = |[_, _, lines, pixels]: [usize; 4]| [1, 1, lines * self.unit[0], pixels * self.unit[1]];
        let in_units = [1, 1, self.extent[2] / self.unit[0], self.extent[3] / self.unit[1]];
        let extent = scaled(largest_box(in_units, [1; 4], |extent| Plane::new(&axes, scaled(extent)).words() <= words));
        (Blocking { extent, ..self }, Plane::new(&axes, extent))
    }

    /// The outputs along each axis that whole tiles compute for so many lines and pixels.
    #[inline]
    pub fn rounded(&self, [lines, pixels]: [usize; 2]) -> [usize; 3] {
        [1, lines.next_multiple_of(self.unit[0]), pixels.next_multiple_of(self.unit[1])]
    }
}
