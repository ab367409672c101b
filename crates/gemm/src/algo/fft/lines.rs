//! Moves pixels between the tensors and the lines of a bundle.

use std::ops::Range;

use conv_pack::{Conversion, Rows, Span, Strides, Tensor};

use super::tiles::{InLanes, Tiles};
use crate::exec::input::COPY_FITS;
use crate::exec::output::Output;
use crate::exec::tiling::TileRun;
use crate::kernel::region::Sums;

/// The words that each lane has on its way between a plane and a vector.
pub const STAGED_WORDS: usize = 512;
pub const STAGE_PITCH: usize = STAGED_WORDS + 16;

/// A tile, and its output unless that is done.
pub type Tile<'a> = Option<(TileRun, Output<'a>)>;

/// Some lines of one plane of a tile.
#[derive(Clone)]
pub struct Lines {
    pub z: usize,
    pub ys: Range<usize>,
}

impl Tiles {
    /// Makes `columns` rows of the `rows` rows of a matrix, where those lie `pitches` words apart.
    fn transpose(&self, from: &[f32], [rows, columns]: [usize; 2], to: &mut [f32], pitches: [usize; 2]) {
        let strides = Strides { image: 0, pixel: 1, channel: pitches[0] };
        let planes =
            Tensor::on(self.problem.cpu, bytemuck::cast_slice(from), Conversion::F32, strides, [1, 1, columns]);
        let to = Rows { data: bytemuck::cast_slice_mut(to), pitch: 4 * pitches[1] };
        planes.copy_line(0, [0, 0], Span::all(columns), 0..rows, to).expect(COPY_FITS);
    }

    /// Copies some channels of what a unit reads for a piece.
    pub fn load(
        &self,
        (tensor, channels): (&Tensor<'_>, Range<usize>),
        (image, inputs): (&[usize], &[[Span; 3]]),
        Lines { z, ys }: Lines,
        to: &mut [f32],
        stage: &mut [f32],
    ) {
        let longest = if self.in_lanes == InLanes::Tiles { STAGED_WORDS } else { usize::MAX / 2 };
        for (y, line) in ys.zip(to.chunks_mut(self.line)) {
            for xs in self.stretches(inputs[0][2].count, longest) {
                let copy = |tile: usize, to: &mut [f32], pitch: usize| {
                    let [planes, lines, pixels] = inputs[tile];
                    let span = Span {
                        first: pixels.first.saturating_add_unsigned(xs.start.saturating_mul(pixels.step)),
                        count: xs.len(),
                        ..pixels
                    };
                    let line = [(planes, z), (lines, y)]
                        .map(|(span, at)| span.first.saturating_add_unsigned(at.saturating_mul(span.step)));
                    let to = Rows { data: bytemuck::cast_slice_mut(to), pitch: 4 * pitch };
                    tensor.copy_line(image[tile], line, span, channels.clone(), to).expect(COPY_FITS);
                };
                let to = &mut line[self.pixel(xs.start)..];
                if self.in_lanes != InLanes::Tiles {
                    copy(0, to, self.width);
                    continue;
                }
                (0..inputs.len()).for_each(|tile| copy(tile, &mut stage[tile * STAGE_PITCH..], 1));
                self.transpose(stage, [self.width, xs.len()], to, [STAGE_PITCH, self.width]);
            }
        }
    }

    /// Finishes some lines of a unit from a bundle, which holds these columns of the task.
    pub fn store(
        &self,
        from: &[f32],
        tiles: &[Tile<'_>],
        columns: Range<usize>,
        Lines { z, ys }: Lines,
        stage: &mut [f32],
    ) {
        let finish = |tile: &Tile<'_>, ys: Range<usize>, xs: &Range<usize>, words: &[f32], steps: [usize; 2]| {
            let Some((_, output)) = tile else { return };
            let [_, depth, height, width] = output.extent();
            if z < depth && ys.start < height && xs.start < width {
                let output = output.along(0, z..z + 1).along(1, ys.start..ys.end.min(height));
                let sums = Sums { words, steps: [0, 0, steps[0], steps[1]], floats: false };
                output.along(2, xs.start..xs.end.min(width)).columns(columns.clone()).finish(sums);
            }
        };
        let outputs = self.tiling.0[2].side.outputs;
        if self.in_lanes != InLanes::Tiles {
            for xs in self.stretches(outputs, outputs) {
                finish(&tiles[0], ys.clone(), &xs, &from[self.pixel(xs.start)..], [self.line, self.width]);
            }
            return;
        }
        for xs in self.stretches(outputs, STAGED_WORDS) {
            let together = STAGED_WORDS / xs.len();
            for first in ys.clone().step_by(together) {
                let own = first..ys.end.min(first + together);
                for y in own.clone() {
                    let (from, to) = (
                        &from[(y - ys.start) * self.line + self.pixel(xs.start)..],
                        &mut stage[(y - first) * xs.len()..],
                    );
                    self.transpose(from, [xs.len(), self.width], to, [self.width, STAGE_PITCH]);
                }
                for (tile, words) in tiles.iter().zip(stage.chunks(STAGE_PITCH)) {
                    finish(tile, own.clone(), &xs, words, [xs.len(), 1]);
                }
            }
        }
    }
}
