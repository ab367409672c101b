//! The first stage: the transform of the inputs under some tiles.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use conv_pack::Span;
use conv_pack::cpu::LINE;

use super::engine::{STAGED_BYTES, Winograd};
use super::tiles::Tiles;
use crate::exec::division::Scope;
use crate::exec::input::Reader;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::TileRun;
use crate::kernel::levels::Level;
use crate::kernel::winograd::{Patch, Planes};
use crate::kernel::word::Word;

/// What the transform tells the guard about a tile.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Measured {
    /// For scaled words, the input that its windows need.
    pub need: f32,
    /// The highest level among the inputs of its run.
    pub loudest: Level,
    unused: Level,
}

impl Measured {
    pub fn max(self, other: Measured) -> Measured {
        Measured {
            need: self.need.max(other.need),
            loudest: self.loudest.max(other.loudest),
            unused: 0,
        }
    }
}

/// Some words of each pixel, for one piece along the depth of the filter.
#[derive(Clone, PartialEq)]
pub struct DepthBlock {
    pub piece: usize,
    pub words: Range<usize>,
}

/// Where transformed tiles go.
pub struct Transformed<'a> {
    pub words: &'a mut [u8],
    pub planes: Planes,
    /// For each tile. The transform raises what is there.
    pub measured: &'a mut [Measured],
}

impl Winograd {
    /// The memory for transformed tiles that wait to be scaled.
    pub fn unscaled_floats<'a>(&self, scratch: &mut Scratch<'a>) -> &'a mut [f32] {
        scratch.take(
            self.scaling
                .as_ref()
                .map_or(0, |scaling| self.tiles.positions() * scaling.floats.plane),
        )
    }

    pub fn transform(
        &self,
        scope: &Scope<'_>,
        block: &DepthBlock,
        reader: &mut Reader<'_>,
        floats: &mut [f32],
        to: Transformed<'_>,
    ) {
        let Transformed {
            words,
            planes: layout,
            measured,
        } = to;
        let group = scope.group() * self.tiles.problem.channels;
        let own = self.tiles.channels_of(&block.words);
        let channels = group + own.start..group + own.end;
        for run in scope.runs(self.tiles.run_tiles) {
            let Some(planes) = self.tiles.planes_read(&run, block.piece) else {
                continue;
            };
            let slot = scope.slot_of(&run);
            let to = &mut words[self.tiles.bytes(slot * layout.tile)..];
            let measured = &mut measured[slot..][..run.tiles];
            let mut loudest = 0;
            let mut transform = |run: &TileRun, to: &mut [u8], layout: Planes| {
                loudest = self
                    .transform_run(run, planes, channels.clone(), reader, to, layout)
                    .max(loudest);
            };
            match &self.scaling {
                None => transform(&run, to, layout),
                Some(scaling) => {
                    for (tile, Measured { need, .. }) in measured.iter_mut().enumerate() {
                        let waiting = tile % scaling.tiles;
                        if waiting == 0 {
                            let some = self
                                .tiles
                                .some_tiles(&run, tile..run.tiles.min(tile + scaling.tiles));
                            transform(&some, bytemuck::cast_slice_mut(floats), scaling.floats);
                        }
                        let from = &floats[waiting * scaling.floats.tile..];
                        let to = &mut bytemuck::cast_slice_mut(to)[tile * layout.tile..];
                        *need = scaling
                            .scale(&self.tiles, &channels, from, to, layout)
                            .max(*need);
                    }
                }
            }
            measured
                .iter_mut()
                .for_each(|tile| tile.loudest = tile.loudest.max(loudest));
        }
    }

    /// Transforms a run into planes with this layout, and tells the highest level among its inputs,
    /// if they are floats.
    fn transform_run(
        &self,
        run: &TileRun,
        planes: Span,
        channels: Range<usize>,
        reader: &mut Reader<'_>,
        to: &mut [u8],
        layout: Planes,
    ) -> Level {
        let Tiles {
            problem,
            tiling,
            shares_copies,
            ..
        } = &self.tiles;
        let word = if problem.is_integer() {
            Word::Shorts
        } else {
            Word::Float
        };
        let [deep, down, across] = tiling.along();
        let lanes = problem.cpu.lanes;
        let mut loudest = 0;
        let in_place = problem.lies_as(word.input_type(&problem.cpu), channels.len())
            && channels.len().is_multiple_of(lanes);
        let step = if in_place {
            channels.len()
        } else {
            STAGED_BYTES / self.tiles.bytes(1) * word.operands()
        };
        let shared = across
            .all_inputs(run.outputs[2], run.tiles)
            .filter(|_| *shares_copies && !in_place);
        let piece_words = channels
            .len()
            .div_ceil(word.operands())
            .next_multiple_of(lanes);
        for first in channels.clone().step_by(step) {
            let own = first..channels.end.min(first + step);
            let words = own.len().div_ceil(word.operands());
            let done = (first - channels.start) / word.operands();
            let pitch = (!in_place).then_some(self.tiles.bytes(words).next_multiple_of(LINE));
            for (z, down_piece) in
                (0..planes.count).flat_map(|z| (0..down.pieces).map(move |piece| (z, piece)))
            {
                let plane = Span {
                    first: planes.at(z),
                    count: 1,
                    step: 1,
                }
                .clipped(deep.axis.input);
                let lines = down.inputs(run.outputs[1], 1, down_piece);
                let rows = if plane.count == 0 {
                    0..0
                } else {
                    lines.inside(down.axis.input)
                };
                for piece in 0..across.pieces {
                    let pixels = across.inputs(run.outputs[2], run.tiles, piece);
                    let columns = pixels.inside(across.axis.input);
                    let read = shared.unwrap_or(pixels).clipped(across.axis.input);
                    let spans = [
                        plane,
                        Span {
                            first: lines.at(rows.start),
                            count: rows.len(),
                            ..lines
                        },
                        read,
                    ];
                    let window = reader.read(run.image..run.image + 1, spans, own.clone(), pitch);
                    let mut data = window.data;
                    let mut steps = [window.steps[2], window.steps[3]];
                    if shared.is_some() && !columns.is_empty() {
                        data = &data[pixels.at(columns.start).abs_diff(read.first) / read.step
                            * steps[1]..];
                        steps[1] *= pixels.step / read.step;
                    }
                    let patch = Patch {
                        data,
                        steps,
                        inside: [rows.clone(), columns],
                        tiles: run.tiles,
                        words,
                    };
                    let to = &mut to[self
                        .tiles
                        .bytes((down_piece * across.pieces + piece) * piece_words + done)..];
                    loudest = self.transforms.forward(patch, z, to, layout).max(loudest);
                }
            }
        }
        self.transforms.complete(to, layout, run.tiles);
        loudest
    }
}
