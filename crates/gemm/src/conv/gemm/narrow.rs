//! Depthwise layers and narrow groups, as a lane-wise product over the output channels of all groups.
//!
//! A group of few channels cannot fill a vector, and joining groups with zero weights would let a NaN cross between
//! them. So each lane gets the input of its own group. In a plain depthwise layer the channels lie that way already.
//! Otherwise each pixel of the window is dealt out once: for each panel, for each word of a group, a word per column.

use std::ops::Range;

use conv_pack::buffer::zeros;
use conv_pack::simd::{MAX_LANES, Routine, Simd, dispatch};
use conv_pack::{Isa, Result};

use crate::conv::Problem;
use crate::product::Product;

/// The size of one group.
#[derive(Clone, Copy, Debug)]
pub struct GroupShape {
    /// Of input. Integers go two to a word where the channels are even.
    pub words: usize,
    pub filters: usize,
}

impl GroupShape {
    pub fn of(problem: &Problem) -> GroupShape {
        let per_word = if problem.is_integer() && problem.channels.is_multiple_of(2) { 2 } else { 1 };
        GroupShape { words: problem.channels / per_word, filters: problem.filters }
    }

    /// The problem as the product sees it: one group with all the filters.
    pub fn joined(problem: &Problem) -> Problem {
        Problem { groups: 1, filters: problem.groups * problem.filters, ..*problem }
    }

    pub fn is_one_to_one(self) -> bool {
        (self.words, self.filters) == (1, 1)
    }

    /// The groups that some columns belong to.
    pub fn groups(self, columns: &Range<usize>) -> Range<usize> {
        columns.start / self.filters..columns.end.div_ceil(self.filters)
    }

    /// A pixel of the window for whole panels of `columns` columns, with room for the vector that dealing reads last.
    pub fn pixel_bytes(self, columns: usize) -> usize {
        4 * (self.words * columns + if self.is_one_to_one() { 0 } else { MAX_LANES })
    }
}

#[derive(Debug)]
pub struct NarrowGroups {
    pub shape: GroupShape,
    /// For each column, the first word of its group, wrapping. The last is repeated to fill a vector.
    first_words: Vec<u32>,
}

impl NarrowGroups {
    pub fn new(shape: GroupShape, columns: usize) -> Result<NarrowGroups> {
        let mut first_words = zeros(columns + MAX_LANES)?;
        for (column, word) in first_words.iter_mut().enumerate() {
            *word = (column.min(columns - 1) / shape.filters * shape.words) as u32;
        }
        Ok(NarrowGroups { shape, first_words })
    }

    /// Deals out `pixels` pixels in place.
    ///
    /// # Safety
    /// The CPU has `isa`. Each pixel has [`GroupShape::pixel_bytes`] for the columns, which start with a panel, and
    /// begins with the words of their groups.
    pub unsafe fn deal(
        &self,
        isa: Isa,
        window: &mut [u8],
        [pixels, pitch]: [usize; 2],
        columns: &Range<usize>,
        product: &Product,
    ) {
        if !self.shape.is_one_to_one() {
            let window = window[..pixels * pitch].as_mut_ptr().cast();
            // SAFETY: passed on from the caller.
            unsafe { dispatch(isa, Deal { groups: self, window, pixels, pitch: pitch / 4, columns, product }) }
        }
    }
}

struct Deal<'a> {
    groups: &'a NarrowGroups,
    window: *mut f32,
    pixels: usize,
    pitch: usize,
    columns: &'a Range<usize>,
    product: &'a Product,
}

/// The most words that the groups of one panel have, and a vector more.
const PANEL_WORDS: usize = crate::kernel::MAX_DEPTH + MAX_LANES;

impl Routine for Deal<'_> {
    type Output = ();

    /// Goes from the last panel to the first: a panel's words never lie after its own place, so none is overwritten
    /// before it was read.
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let (words, first_words) = (self.groups.shape.words, &self.groups.first_words[self.columns.start..]);
        let mut saved = [0.0_f32; PANEL_WORDS];
        for panel in (0..self.columns.len()).step_by(self.product.width()).rev() {
            let width = self.product.panels.width_at(self.columns.start + panel);
            let word_of = |column: usize| first_words[column].wrapping_sub(first_words[0]) as usize;
            let (start, length) = (word_of(panel), word_of(panel + width - 1) + words - word_of(panel));
            // SAFETY: reads stay within a pixel's words and a vector more, and writes within its panels.
            unsafe {
                if width == 2 * S::LANES && self.fits_vectors::<S>(&first_words[panel..], words) {
                    self.deal_from_registers(simd, panel, [start, word_of(panel + S::LANES)]);
                    continue;
                }
                for pixel in 0..self.pixels {
                    let pixel = self.window.add(pixel * self.pitch);
                    saved.as_mut_ptr().copy_from_nonoverlapping(pixel.add(start), length);
                    for word in 0..words {
                        for column in 0..width {
                            *pixel.add(panel * words + word * width + column) =
                                saved[word_of(panel + column) - start + word];
                        }
                    }
                }
            }
        }
    }
}

impl Deal<'_> {
    /// Whether each of two vectors of columns finds all its groups in one vector of words.
    #[inline(always)]
    fn fits_vectors<S: Simd>(&self, first_words: &[u32], words: usize) -> bool {
        [0, S::LANES]
            .iter()
            .all(|&at| first_words[at + S::LANES - 1].wrapping_sub(first_words[at]) as usize + words <= S::LANES)
    }

    #[inline(always)]
    unsafe fn deal_from_registers<S: Simd>(&self, simd: S, panel: usize, starts: [usize; 2]) {
        let (words, first_words) = (self.groups.shape.words, &self.groups.first_words[self.columns.start + panel..]);
        // SAFETY: the table reaches a vector past the last column, and the caller vouches for the pixels.
        unsafe {
            let left = simd.sub_i32(simd.load(first_words.as_ptr()), simd.splat_i32(first_words[0] as i32));
            let right =
                simd.sub_i32(simd.load(first_words[S::LANES..].as_ptr()), simd.splat_i32(first_words[S::LANES] as i32));
            for pixel in 0..self.pixels {
                let pixel = self.window.add(pixel * self.pitch);
                let (inputs, mut indices) =
                    ([simd.load(pixel.add(starts[0])), simd.load(pixel.add(starts[1]))], [left, right]);
                for word in 0..words {
                    for vector in 0..2 {
                        let to = pixel.add(panel * words + (2 * word + vector) * S::LANES);
                        simd.store(to, simd.permute(inputs[vector], indices[vector]));
                        indices[vector] = simd.add_i32(indices[vector], simd.splat_i32(1));
                    }
                }
            }
        }
    }
}
