//! Moves pixels between the tensors and the lines of a bundle.

use std::ops::Range;

use bytemuck::Pod;
use conv_pack::cpu::Real;
use conv_pack::{Conversion, Rows, Span, Strides, Tensor};

use super::tiles::{InLanes, Tiles};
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
    pub fn narrowed<U: Pod>(self, columns: usize, narrow: impl Fn(f64) -> u32 + Copy) -> TileSums<'a, U> {
        let TileSums { tile, lines, xs, words, steps: [down, across] } = self;
        let words: &mut [u32] = bytemuck::cast_slice_mut(words);
        let len = (xs.len() - 1) * across + columns;
        (0..lines.ys.len()).for_each(|line| halve_in_place(&mut words[2 * line * down..][..2 * len], narrow));
        TileSums { tile, lines, xs, words: bytemuck::cast_slice_mut(words), steps: [2 * down, across] }
    }
}

/// Turns f64 into words of 32 bits, which then fill the first half of the slice.
#[inline]
fn halve_in_place(words: &mut [u32], narrow: impl Fn(f64) -> u32 + Copy) {
    #[inline(always)]
    fn halve<const COUNT: usize>(words: &mut [u32], first: usize, narrow: impl Fn(f64) -> u32) {
        let values: [f64; COUNT] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[2 * first..][..2 * COUNT]));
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
        words[2 * first..][..2 * COUNT].copy_from_slice(bytemuck::cast_slice(&values.map(f64::from)));
    }
    let count = words.len() / 2;
    (count / 8 * 8..count).rev().for_each(|first| widen::<1>(words, first));
    (0..count / 8).rev().for_each(|chunk| widen::<8>(words, 8 * chunk));
}

/// Some positions of a span. Those far out in the padding stay there.
#[inline]
fn part_of(span: Span, indices: &Range<usize>) -> Span {
    let first = span.first.saturating_add_unsigned(indices.start.saturating_mul(span.step));
    Span { first, count: indices.len(), ..span }
}

impl Tiles {
    /// Makes `columns` rows of the `rows` rows of a matrix, where those lie `pitches` words apart.
    fn transpose<T: Real>(&self, from: &[T], [rows, columns]: [usize; 2], to: &mut [T], pitches: [usize; 2]) {
        let strides = Strides { image: 0, pixel: 1, channel: pitches[0] };
        let conversion = if T::IS_DOUBLE { Conversion::F64 } else { Conversion::F32 };
        let planes = Tensor::on(self.problem.cpu, bytemuck::cast_slice(from), conversion, strides, [1, 1, columns]);
        let to = Rows { data: bytemuck::cast_slice_mut(to), pitch: size_of::<T>() * pitches[1] };
        planes.copy_line(0, [0, 0], Span::all(columns), 0..rows, to).expect(COPY_FITS);
    }

    /// Copies some channels of what a unit reads for a piece. For a wide pass, the tensor's copies are still f32.
    pub fn load<T: Real>(
        &self,
        (tensor, channels): (&Tensor<'_>, Range<usize>),
        (image, inputs): (&[usize], &[[Span; 3]]),
        Lines { z, ys }: Lines,
        to: &mut [T],
        staging: &mut [T],
    ) {
        let operand_bytes = tensor.conversion.operand_bytes();
        let widen = |copied: &mut [T]| {
            if operand_bytes < size_of::<T>() {
                widen_in_place(bytemuck::cast_slice_mut(copied));
            }
        };
        if self.in_lanes == InLanes::Phases {
            let [planes, lines, pixels] = inputs[0];
            for xs in self.stretches(pixels.count, pixels.count) {
                let spans = [part_of(lines, &ys), part_of(pixels, &xs)];
                let to = &mut to[self.pixel(xs.start)..];
                let rows = Rows { data: bytemuck::cast_slice_mut(to), pitch: size_of::<T>() * self.line };
                tensor
                    .copy_plane([image[0], channels.start], part_of(planes, &(z..z)).first, spans, rows)
                    .expect(COPY_FITS);
                to.chunks_mut(self.line).take(ys.len()).for_each(|line| widen(&mut line[..xs.len()]));
            }
            return;
        }
        let longest = if self.in_lanes == InLanes::Tiles { STAGED_WORDS } else { usize::MAX / 2 };
        for (y, line) in ys.zip(to.chunks_mut(self.line)) {
            for xs in self.stretches(inputs[0][2].count, longest) {
                let copy = |tile: usize, to: &mut [T], pitch: usize| {
                    let [planes, lines, pixels] = inputs[tile];
                    let span = part_of(pixels, &xs);
                    let line = [part_of(planes, &(z..z)).first, part_of(lines, &(y..y)).first];
                    let to = Rows { data: bytemuck::cast_slice_mut(to), pitch: operand_bytes * pitch };
                    tensor.copy_line(image[tile], line, span, channels.clone(), to).expect(COPY_FITS);
                };
                let to = &mut line[self.pixel(xs.start)..];
                if self.in_lanes != InLanes::Tiles {
                    copy(0, to, self.width);
                    continue;
                }
                for (tile, staged) in staging.chunks_mut(STAGE_PITCH).take(inputs.len()).enumerate() {
                    copy(tile, staged, 1);
                    widen(&mut staged[..xs.len()]);
                }
                self.transpose(staging, [self.width, xs.len()], to, [STAGE_PITCH, self.width]);
            }
        }
    }

    /// Hands `finish` the sums in some lines of a bundle, for each of the unit's first `count` tiles.
    #[inline]
    pub fn store<T: Real>(
        &self,
        from: &mut [T],
        count: usize,
        Lines { z, ys }: Lines,
        staging: &mut [T],
        mut finish: impl FnMut(TileSums<'_, T>),
    ) {
        let outputs = self.tiling.along()[2].side.outputs;
        if self.in_lanes != InLanes::Tiles {
            for xs in self.stretches(outputs, outputs) {
                let words = &mut from[self.pixel(xs.start)..];
                finish(TileSums {
                    tile: 0,
                    lines: Lines { z, ys: ys.clone() },
                    xs,
                    words,
                    steps: [self.line, self.pixel_words],
                });
            }
            return;
        }
        for xs in self.stretches(outputs, STAGED_WORDS) {
            let together = STAGED_WORDS / xs.len();
            for first in ys.clone().step_by(together) {
                let own = first..ys.end.min(first + together);
                for y in own.clone() {
                    let from = &from[(y - ys.start) * self.line + self.pixel(xs.start)..];
                    self.transpose(
                        from,
                        [xs.len(), self.width],
                        &mut staging[(y - first) * xs.len()..],
                        [self.width, STAGE_PITCH],
                    );
                }
                for (tile, words) in staging.chunks_mut(STAGE_PITCH).take(count).enumerate() {
                    finish(TileSums {
                        tile,
                        lines: Lines { z, ys: own.clone() },
                        xs: xs.clone(),
                        words,
                        steps: [xs.len(), 1],
                    });
                }
            }
        }
    }
}
