//! Plain sums for the tiles of a transform that hold a *mark*: a NaN, an infinity, or a huge fill value.
//!
//! A transform would spread a mark over its whole tile. Its kernels only tell whether a block may hold one. Whether a
//! tile does is then decided here from its own inputs, so that it depends on neither the block nor the threads.

use std::ops::Range;

use conv_pack::{Result, Rows, Span, Tensor};

use super::pixels::{BLOCK_FILTERS, PixelBuffers, Pixels};
use crate::exec::input::COPY_FITS;
use crate::exec::output::Output;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::{TileRun, Tiling};
pub use crate::kernel::marks::LEAST_MARK;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The inputs that are looked through at a time, and the most channels among them.
const SCANNED: usize = 2048;
const SCANNED_CHANNELS: usize = 128;

#[derive(Debug)]
pub struct PlainSums {
    tiling: Tiling,
    channels: usize,
    pixels: Pixels,
}

pub struct MarkBuffers<'a> {
    scanned: &'a mut [f32],
    pixels: PixelBuffers<'a>,
}

impl PlainSums {
    /// For runs of at most `tiles` tiles.
    pub fn new(part: &Part<'_>, tiling: Tiling, tiles: usize) -> Result<PlainSums> {
        let [_, height, width] = tiling.0.map(|along| along.side.outputs);
        let pixels = Pixels::for_sheets(part, tiling.0.map(|along| along.step), [height, tiles * width])?;
        Ok(PlainSums { tiling, channels: part.problem.channels, pixels })
    }

    pub fn moved(&self, problem: &Problem) -> PlainSums {
        let tiling = Tiling::new(&problem.axes, self.tiling.sides());
        PlainSums { tiling, channels: self.channels, pixels: self.pixels.with_problem(problem) }
    }

    pub fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> MarkBuffers<'a> {
        MarkBuffers { scanned: scratch.take(SCANNED), pixels: self.pixels.buffers(scratch) }
    }

    /// Whether the transform of these tiles reads a mark in any of these groups.
    pub fn are_marked(
        &self,
        tensor: &Tensor<'_>,
        run: &TileRun,
        groups: Range<usize>,
        buffers: &mut MarkBuffers<'_>,
    ) -> bool {
        let all = groups.start * self.channels..groups.end * self.channels;
        let mut line_is_marked = |line: [isize; 2], span: Span, channels: Range<usize>| {
            let longest = SCANNED / channels.len();
            (0..span.count).step_by(longest).any(|first| {
                let span = Span { first: span.at(first), count: longest.min(span.count - first), ..span };
                let values = &mut buffers.scanned[..span.count * channels.len()];
                let rows = Rows { data: bytemuck::cast_slice_mut(values), pitch: 4 * channels.len() };
                tensor.copy_line(run.image, line, span, channels.clone(), rows).expect(COPY_FITS);
                !values.iter().fold(true, |clean, value| clean & (value.abs() < LEAST_MARK))
            })
        };
        (0..self.tiling.pieces()).any(|piece| {
            let inputs = self.tiling.inputs(run, self.tiling.piece(piece));
            let [z, y, x] = [0, 1, 2].map(|axis| inputs[axis].clipped(tensor.size[axis]));
            (0..z.count * y.count).any(|line| {
                all.clone().step_by(SCANNED_CHANNELS).any(|first| {
                    let line = [z.at(line / y.count), y.at(line % y.count)];
                    line_is_marked(line, x, first..all.end.min(first + SCANNED_CHANNELS))
                })
            })
        })
    }

    /// Computes the output of some tiles, for some filters of a group.
    pub fn convolve(
        &self,
        tensor: &Tensor<'_>,
        (run, output): (&TileRun, Output<'_>),
        (group, filters): (usize, Range<usize>),
        buffers: &mut MarkBuffers<'_>,
    ) {
        let extent = self.pixels.extent();
        let cuts = |axis: usize| {
            let (count, longest) = (run.outputs[axis].count, extent[axis + 1]);
            (0..count).step_by(longest).map(move |first| first..count.min(first + longest))
        };
        for (z, y) in cuts(0).flat_map(|z| cuts(1).map(move |y| (z.clone(), y))) {
            for (x, first) in
                cuts(2).flat_map(|x| (0..filters.len()).step_by(BLOCK_FILTERS).map(move |at| (x.clone(), at)))
            {
                let own = first..filters.len().min(first + BLOCK_FILTERS);
                let start = [0, 1, 2].map(|axis| run.outputs[axis].at([z.start, y.start, x.start][axis]) as usize);
                let output = output.along(0, z.clone()).along(1, y.clone()).along(2, x).columns(own.clone());
                let filters = filters.start + own.start..filters.start + own.end;
                self.pixels.convolve(tensor, (run.image, start), (group, filters), output, &mut buffers.pixels);
            }
        }
    }
}
