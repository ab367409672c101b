//! One pass over a block of tiles:
//!
//! 1. copy and transform every line, for one round of pieces;
//! 2. in the first pass, and before any output is written, ask the guard about each tile;
//! 3. transform, multiply and transform back, column by column of frequencies;
//! 4. transform the lines back, and go to 1 for the next round, or finish the outputs of this pass.

use std::ops::Range;

use conv_pack::cpu::{MAX_LANES, Real};
use conv_pack::{Span, Tensor};

use super::lines::{Lines, STAGE_PITCH};
use super::pack::FftWeights;
use super::products::{Job, Products};
use super::subjects::{OpenTile, Subjects};
use super::tiles::{InLanes, MAX_WIDTH, NEAR_BYTES, Tiles};
use crate::algo::accuracy::Summing;
use crate::exec::division::Task;
use crate::exec::scratch::Scratch;
use crate::kernel::levels::{Scale, level};

/// The memory of a pass. Nothing in it outlasts the pass.
pub struct PassBuffers<'a, T> {
    lines: &'a mut [T],
    totals: &'a mut [T],
    stage: &'a mut [T],
    products: Products<'a, T>,
}

impl<'a, T: Real> PassBuffers<'a, T> {
    pub fn new<'b: 'a>(tiles: &'a Tiles, tile_rows: usize, summing: Summing, scratch: &mut Scratch<'b>) -> Self {
        let [lines, _, totals] = tiles.buffers(tiles.block_units);
        PassBuffers {
            lines: scratch.take(lines),
            products: Products::new(tiles, tile_rows, summing, scratch),
            totals: scratch.take(totals),
            stage: scratch.take(MAX_LANES * STAGE_PITCH),
        }
    }
}

pub struct BlockPass<'a, 'b, T> {
    pub tiles: &'a Tiles,
    pub weights: &'a FftWeights<T>,
    pub buffers: PassBuffers<'a, T>,
    pub subjects: &'a mut Subjects<'b>,
}

/// The tiles of one unit. Either all go through their first pass, or none does.
#[derive(Clone, Copy)]
struct Unit<'a, 'b> {
    index: usize,
    tiles: &'a [OpenTile<'b>],
}

#[derive(Clone, Copy)]
struct Round {
    is_first: bool,
    is_last: bool,
    /// Whether no sum is wanted.
    only_patches: bool,
}

impl<T: Real> BlockPass<'_, '_, T> {
    pub fn run(&mut self, task: &Task<'_>, list: &[OpenTile<'_>], tensor: &Tensor<'_>) {
        let tiles = self.tiles;
        let columns = task.columns();
        let job = Job {
            units: list.len().div_ceil(tiles.unit_tiles()),
            group: task.group(),
            input_words: if tiles.in_lanes == InLanes::Groups { columns.len() } else { tiles.input_words },
            output_words: tiles.filter_words() * columns.len(),
            columns,
        };
        let units = || list.chunks(tiles.unit_tiles()).enumerate().map(|(index, tiles)| Unit { index, tiles });
        for pieces in tiles.rounds() {
            let is_first = pieces.start == 0;
            let is_last = pieces.end == tiles.tiling.pieces();
            let judges = is_last && list[0].pass == 0;
            for unit in units() {
                if task.cancel().is_cancelled() {
                    return;
                }
                // 1.
                self.transform_lines(&job, unit, pieces.clone(), tensor);
                // 2. It comes early, while the input is in the cache.
                if judges {
                    unit.tiles.iter().for_each(|tile| self.subjects.judge(task, tile, tensor));
                }
            }
            let only_patches = judges && list.iter().all(|tile| self.subjects.skips_first(tile));
            // 3.
            if !only_patches {
                self.buffers.products.multiply_columns(self.weights, self.buffers.lines, &job, pieces);
            }
            // 4.
            units().for_each(|unit| self.finish_lines(&job, unit, Round { is_first, is_last, only_patches }));
        }
    }

    /// Cuts the first lines of a tile's first planes into bunches that fit the first-level cache. Each comes with the
    /// word at which it starts.
    fn bunches(tiles: &Tiles, [planes, lines]: [usize; 2]) -> impl Iterator<Item = (usize, Lines)> + use<T> {
        let together = (NEAR_BYTES / size_of::<T>() / tiles.line).max(1);
        let height = tiles.tiling.points()[1];
        let line = tiles.line;
        (0..planes).flat_map(move |z| {
            (0..lines)
                .step_by(together)
                .map(move |y| ((z * height + y) * line, Lines { z, ys: y..lines.min(y + together) }))
        })
    }

    fn transform_lines(&mut self, job: &Job, unit: Unit<'_, '_>, pieces: Range<usize>, tensor: &Tensor<'_>) {
        let tiles = self.tiles;
        let [depth, height, _] = tiles.tiling.points();
        let first = job.group * tiles.problem.channels;
        let [bounds, factors, _] = self.subjects.sieves(unit.tiles);
        let mut images = [0; MAX_LANES];
        let mut inputs = [[Span::all(0); 3]; MAX_LANES];
        for bundle in tiles.bundles(pieces, job.input_words) {
            for (lane, OpenTile { run, .. }) in unit.tiles.iter().enumerate() {
                images[lane] = run.image;
                inputs[lane] = tiles.tiling.inputs(run, tiles.tiling.piece(bundle.piece));
            }
            let [first, channels, used] = match tiles.in_lanes {
                InLanes::Channels => [first + bundle.words.start, bundle.words.len(), bundle.words.len()],
                InLanes::Groups => [job.columns.start, bundle.words.len(), bundle.words.len()],
                InLanes::Tiles => [first + bundle.words.start / tiles.width, 1, unit.tiles.len()],
                InLanes::Phases => [first + bundle.words.start / tiles.width, 1, tiles.width],
            };
            let inputs = &inputs[..unit.tiles.len()];
            let [planes, rows] = [0, 1].map(|axis| {
                let all = inputs.iter().map(|spans| spans[axis].inside(tensor.size[axis]));
                all.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default()
            });
            let mut loudest = [T::default(); MAX_WIDTH];
            let mut highest = 0;
            for (start, Lines { z, ys }) in Self::bunches(tiles, [depth, height]) {
                let words = &mut self.buffers.lines[unit.index * tiles.unit_words() + bundle.start + start..]
                    [..ys.len() * tiles.line];
                // Lines of padding are their own transform.
                let first_row = if planes.contains(&z) { rows.start.clamp(ys.start, ys.end) } else { ys.end };
                let own = first_row..rows.end.clamp(first_row, ys.end);
                let (before, words) = words.split_at_mut((own.start - ys.start) * tiles.line);
                let (words, after) = words.split_at_mut(own.len() * tiles.line);
                [before, after].into_iter().for_each(bytemuck::fill_zeroes);
                if own.is_empty() {
                    continue;
                }
                let fft = self.weights.transform.of_lines(tiles, own.len(), used);
                tiles.load(
                    (tensor, first..first + channels),
                    (&images, inputs),
                    Lines { z, ys: own },
                    words,
                    self.buffers.stage,
                );
                let measures = unit.tiles[0].pass == 0 && !tiles.problem.is_integer();
                let found = if measures { fft.measure(tiles.line_points(words, tiles.line), &mut loudest) } else { 0 };
                if unit.tiles[0].pass > 0 || found >= Scale::of(T::IS_DOUBLE).infinite {
                    fft.sift(tiles.line_points(words, tiles.line), &bounds, &factors);
                }
                fft.forward(tiles.line_points(words, tiles.line));
                highest = highest.max(found);
            }
            match tiles.in_lanes {
                InLanes::Channels | InLanes::Phases => self.subjects.hear(unit.tiles, 0, highest),
                _ => (0..used).for_each(|lane| self.subjects.hear(unit.tiles, lane, level(loudest[lane]))),
            }
        }
    }

    /// Transforms the lines that hold outputs back. After the last round it finishes them.
    fn finish_lines(&mut self, job: &Job, unit: Unit<'_, '_>, Round { is_first, is_last, only_patches }: Round) {
        let tiles = self.tiles;
        let most = [0, 1].map(|axis| unit.tiles.iter().map(|tile| tile.run.outputs[axis].count).max().unwrap_or(0));
        let totals = unit.index * (self.buffers.totals.len() / tiles.block_units);
        let [_, _, factors] = self.subjects.sieves::<T>(unit.tiles);
        let is_scaled = unit.tiles[0].pass > 0 && factors != [T::nearest(1.0); MAX_WIDTH];
        for bundle in tiles.bundles(0..1, job.output_words) {
            let columns = bundle.words.start / tiles.filter_words()..bundle.words.end / tiles.filter_words();
            for (start, lines) in Self::bunches(tiles, most) {
                let words = &mut self.buffers.lines[unit.index * tiles.unit_words() + bundle.start + start..];
                let totals = totals + bundle.start + start..totals + bundle.start + start + lines.ys.len() * tiles.line;
                let fft = self.weights.transform.of_lines(tiles, lines.ys.len(), bundle.words.len());
                if !only_patches {
                    fft.inverse(tiles.line_points(words, tiles.line));
                }
                if !is_first {
                    words
                        .iter_mut()
                        .zip(&self.buffers.totals[totals.clone()])
                        .for_each(|(word, &total)| *word += total);
                }
                if !is_last {
                    self.buffers.totals[totals.clone()].copy_from_slice(&words[..totals.len()]);
                    continue;
                }
                if is_scaled {
                    fft.sift(tiles.line_points(words, tiles.line), &[T::nearest(f64::INFINITY); MAX_WIDTH], &factors);
                }
                tiles.store(words, unit.tiles.len(), lines, self.buffers.stage, |sums| {
                    self.subjects.finish(&unit.tiles[sums.tile], columns.clone(), sums)
                });
            }
        }
    }
}
