//! Moves pixels between the tensors and the lines of a bundle.

use std::ops::Range;

use bytemuck::Pod;
use conv_pack::cpu::Real;
use conv_pack::{Rows, Span, Tensor};

use super::tiles::Tiles;
use crate::exec::input::COPY_FITS;

/// The words that each lane has on its way between a plane and a vector.
pub const STAGED_WORDS: usize = 512;
pub const STAGE_PITCH: usize = STAGED_WORDS + 16;

/// Some lines of one plane of a tile.
#[derive(Clone)]
pub struct Lines {
    pub z: usize,
    pub ys: Range<usize>,
}

/// The sums of a box of one tile's outputs.
pub struct TileSums<'a, T> {
    /// The tile's place in its unit.
    pub tile: usize,
    pub lines: Lines,
    pub xs: Range<usize>,
    pub words: &'a mut [T],
    /// The words from line to line, and from pixel to pixel.
    pub steps: [usize; 2],
}

impl<'a, T: Pod> TileSums<'a, T> {
    /// Turns sums in f64 for so many columns into words of 32 bits, where they lie.
    #[inline]
    pub fn narrowed<U: Pod>(
        self,
        columns: usize,
        narrow: impl Fn(f64) -> u32 + Copy,
    ) -> TileSums<'a, U> {
        let TileSums {
            tile,
            lines,
            xs,
            words,
            steps: [down, across],
        } = self;
        let words: &mut [u32] = bytemuck::cast_slice_mut(words);
        let len = (xs.len() - 1) * across + columns;
        (0..lines.ys.len())
            .for_each(|line| halve_in_place(&mut words[2 * line * down..][..2 * len], narrow));
        TileSums {
            tile,
            lines,
            xs,
            words: bytemuck::cast_slice_mut(words),
            steps: [2 * down, across],
        }
    }
}

/// Turns f64 into words of 32 bits, which then fill the first half of the slice.
#[inline]
fn halve_in_place(words: &mut [u32], narrow: impl Fn(f64) -> u32 + Copy) {
    #[inline(always)]
    fn halve<const COUNT: usize>(words: &mut [u32], first: usize, narrow: impl Fn(f64) -> u32) {
        let values: [f64; COUNT] =
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[2 * first..][..2 * COUNT]));
        words[first..][..COUNT].copy_from_slice(&values.map(narrow));
    }
    let count = words.len() / 2;
    (0..count / 8).for_each(|chunk| halve::<8>(words, 8 * chunk, narrow));
    (count / 8 * 8..count).for_each(|first| halve::<1>(words, first, narrow));
}

/// Turns the f32 in the first half of a slice into f64.
fn widen_in_place(words: &mut [f32]) {
    #[inline(always)]
    fn widen<const COUNT: usize>(words: &mut [f32], first: usize) {
        let values: [f32; COUNT] = *words[first..].first_chunk().expect("it lies inside");
        words[2 * first..][..2 * COUNT]
            .copy_from_slice(bytemuck::cast_slice(&values.map(f64::from)));
    }
    let count = words.len() / 2;
    (count / 8 * 8..count)
        .rev()
        .for_each(|first| widen::<1>(words, first));
    (0..count / 8)
        .rev()
        .for_each(|chunk| widen::<8>(words, 8 * chunk));
}

/// Some positions of a span. Those far out in the padding stay there.
#[inline]
pub fn part_of(span: Span, indices: &Range<usize>) -> Span {
    let first = span
        .first
        .saturating_add_unsigned(indices.start.saturating_mul(span.step));
    Span {
        first,
        count: indices.len(),
        ..span
    }
}

/// The inputs that a unit reads for one bundle.
pub struct Source<'a> {
    pub tensor: &'a Tensor<'a>,
    pub channels: Range<usize>,
    /// The image of each tile.
    pub images: &'a [usize],
    /// The positions of each tile along each axis.
    pub inputs: &'a [[Span; 3]],
}

/// Some lines of a bundle that are to be filled.
pub struct Target<'a, T> {
    pub lines: Lines,
    pub words: &'a mut [T],
    pub staging: &'a mut [T],
}

impl Source<'_> {
    pub fn line_pixels(&self) -> usize {
        self.inputs[0][2].count
    }

    /// Copies the pixels `xs` of line `y` of plane `z` of a tile, so that they lie `pitch` operands
    /// apart.
    #[inline]
    pub fn copy_line<T: Real>(
        &self,
        tile: usize,
        [z, y]: [usize; 2],
        xs: &Range<usize>,
        to: &mut [T],
        pitch: usize,
    ) {
        let [planes, lines, pixels] = self.inputs[tile];
        let line = [
            part_of(planes, &(z..z)).first,
            part_of(lines, &(y..y)).first,
        ];
        let to = Rows {
            data: bytemuck::cast_slice_mut(to),
            pitch: self.tensor.conversion.operand_bytes() * pitch,
        };
        let copied = self.tensor.copy_line(
            self.images[tile],
            line,
            part_of(pixels, xs),
            self.channels.clone(),
            to,
        );
        copied.expect(COPY_FITS);
    }

    /// Turns what a copy has written into words. They differ in a wide pass, where the tensor's
    /// copies are still f32.
    #[inline]
    pub fn widen<T: Real>(&self, copied: &mut [T]) {
        if self.tensor.conversion.operand_bytes() < size_of::<T>() {
            widen_in_place(bytemuck::cast_slice_mut(copied));
        }
    }

    /// Copies the lines of a single tile, with the channels of each pixel side by side.
    pub fn copy_pixels<T: Real>(&self, tiles: &Tiles, target: Target<'_, T>) {
        let Target {
            lines: Lines { z, ys },
            words,
            ..
        } = target;
        let pixels = self.line_pixels();
        for (y, line) in ys.zip(words.chunks_mut(tiles.line)) {
            for xs in tiles.stretches(pixels, pixels) {
                self.copy_line(
                    0,
                    [z, y],
                    &xs,
                    &mut line[tiles.pixel(xs.start)..],
                    tiles.filling.width,
                );
            }
        }
    }
}

/// Some lines of a bundle that have been transformed back.
pub struct Transformed<'a, T> {
    pub lines: Lines,
    pub words: &'a mut [T],
    pub staging: &'a mut [T],
    /// The tiles that the unit has.
    pub tile_count: usize,
}

impl<T> Transformed<'_, T> {
    /// Hands `finish` the sums of a single tile where they lie.
    #[inline]
    pub fn hand_over_in_place(self, tiles: &Tiles, mut finish: impl FnMut(TileSums<'_, T>)) {
        let outputs = tiles.tiling.along()[2].side.outputs;
        let steps = [tiles.line, tiles.filling.pixel_words];
        for xs in tiles.stretches(outputs, outputs) {
            let words = &mut self.words[tiles.pixel(xs.start)..];
            finish(TileSums {
                tile: 0,
                lines: self.lines.clone(),
                xs,
                words,
                steps,
            });
        }
    }
}
