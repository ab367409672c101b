//! What the guard has found out about a block, and the finishing of just the outputs that a pass serves.
//!
//! A *subject* is one group of one tile. With groups in the lanes, a block is one tile and its subjects are the lanes.
//! Otherwise it is one group, and its subjects are the tiles.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use conv_pack::Tensor;
use conv_pack::cpu::Real;

use super::exact::nearest_integer;
use super::lines::{Lines, TileSums};
use super::tiles::{InLanes, MAX_WIDTH, Tiles};
use crate::algo::guard::{Guard, GuardBuffers, Labels, Subject, Verdict};
use crate::exec::division::Task;
use crate::exec::output::Output;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::TileRun;
use crate::kernel::finish::Sums;
use crate::kernel::levels::Level;

/// A tile of a block, with its place there and the pass that it goes through.
#[derive(Clone, Copy)]
pub struct OpenTile<'a> {
    pub index: usize,
    pub pass: usize,
    pub run: TileRun,
    pub output: Output<'a>,
}

pub struct Subjects<'a> {
    in_lanes: InLanes,
    /// Without one, the sums are integers, and every verdict stays that of a whole tile.
    guard: Option<(&'a Guard, GuardBuffers<'a>)>,
    loudest: &'a mut [Level],
    verdicts: &'a mut [Verdict],
    /// Whether any verdict is that of a survey.
    any_surveyed: bool,
    /// The labels of each subject, `pitch` apart.
    labels: &'a mut [u8],
    pitch: usize,
}

impl<'a> Subjects<'a> {
    pub fn new<'b: 'a>(tiles: &Tiles, guard: Option<&'a Guard>, scratch: &mut Scratch<'b>) -> Subjects<'a> {
        let count = tiles.subjects(tiles.block_units);
        let pitch = guard.map_or(0, |_| tiles.tiling.tile_outputs());
        Subjects {
            in_lanes: tiles.in_lanes,
            loudest: scratch.take(count),
            verdicts: scratch.take(count),
            any_surveyed: true,
            labels: scratch.take(count * pitch),
            guard: guard.map(|guard| (guard, guard.buffers(scratch))),
            pitch,
        }
    }

    /// Starts a block.
    pub fn clear(&mut self) {
        self.loudest.fill(0);
        if std::mem::take(&mut self.any_surveyed) {
            self.verdicts.fill(Verdict::zeroed());
        }
    }

    pub fn any_surveyed(&self) -> bool {
        self.any_surveyed
    }

    fn of_tile(&self, tile: &OpenTile<'_>) -> Range<usize> {
        if self.in_lanes == InLanes::Groups { 0..tile.output.column_count() } else { tile.index..tile.index + 1 }
    }

    /// The one in a lane of a unit, if any is.
    fn in_lane(&self, unit: &[OpenTile<'_>], lane: usize) -> Option<usize> {
        match self.in_lanes {
            InLanes::Channels | InLanes::Phases => Some(unit[0].index),
            InLanes::Groups => (lane < self.verdicts.len()).then_some(lane),
            InLanes::Tiles => unit.get(lane).map(|tile| tile.index),
        }
    }

    /// Notes that a lane of a unit has an input of this level.
    pub fn hear(&mut self, unit: &[OpenTile<'_>], lane: usize, level: Level) {
        if let Some(subject) = self.in_lane(unit, lane) {
            self.loudest[subject] = self.loudest[subject].max(level);
        }
    }

    /// The layer's group of a subject, and its filters in that group.
    fn filters(&self, task: &Task<'_>, subject: usize) -> (usize, Range<usize>) {
        if self.in_lanes == InLanes::Groups {
            (task.columns().start + subject, 0..1)
        } else {
            (task.group(), task.columns())
        }
    }

    /// Comes to a verdict on the subjects of a tile, once all its inputs have been heard.
    pub fn judge(&mut self, task: &Task<'_>, tile: &OpenTile<'_>, tensor: &Tensor<'_>) {
        for subject in self.of_tile(tile) {
            let (group, _) = self.filters(task, subject);
            let Some((guard, buffers)) = &mut self.guard else { return };
            if !guard.is_quickly_cleared(tensor, &tile.run, group, self.loudest[subject]) {
                let labels = &mut self.labels[subject * self.pitch..];
                self.verdicts[subject] = guard.survey(tensor, &tile.run, group, 0, labels, buffers);
                self.any_surveyed = true;
            }
        }
    }

    /// The passes that a tile needs after the first.
    pub fn passes(&self, tile: &OpenTile<'_>) -> usize {
        self.verdicts[self.of_tile(tile)].iter().map(|verdict| verdict.passes.into()).max().unwrap_or(0)
    }

    /// Whether a further pass of a tile is in f64, though the layer is in f32.
    pub fn is_wide(&self, tile: &OpenTile<'_>) -> bool {
        self.verdicts[self.of_tile(tile).start].is_wide(tile.pass)
    }

    pub fn has_wide_pass(&self, tile: &OpenTile<'_>) -> bool {
        (1..=self.passes(tile)).any(|pass| self.is_wide(&OpenTile { pass, ..*tile }))
    }

    /// Leaves the outputs of a tile's wide passes to plain sums.
    pub fn drop_wide_passes(&mut self, tile: &OpenTile<'_>) {
        self.verdicts[tile.index].drop_wide_passes(&mut self.labels[tile.index * self.pitch..][..self.pitch]);
    }

    /// Whether the first pass serves no output of a tile, apart from the patches.
    pub fn skips_first(&self, tile: &OpenTile<'_>) -> bool {
        self.verdicts[self.of_tile(tile)].iter().all(Verdict::skips_first)
    }

    /// The [sieve](Verdict::sieve) of each lane. That of the first pass lets in all that is finite.
    pub fn sieves<T: Real>(&self, unit: &[OpenTile<'_>]) -> [[T; MAX_WIDTH]; 3] {
        let mut sieves = [f64::INFINITY, 1.0, 1.0].map(|value| [T::nearest(value); MAX_WIDTH]);
        for lane in (0..MAX_WIDTH).take_while(|_| unit[0].pass > 0) {
            let Some(subject) = self.in_lane(unit, lane) else { break };
            let pass = unit[if self.in_lanes == InLanes::Tiles { lane } else { 0 }].pass;
            sieves.iter_mut().zip(self.verdicts[subject].sieve(pass)).for_each(|(lanes, value)| lanes[lane] = value);
        }
        sieves
    }

    /// Finishes those of some sums that the tile's pass serves. They are for these columns of the task.
    #[inline]
    pub fn finish<T: Real>(&self, tile: &OpenTile<'_>, columns: Range<usize>, mut sums: TileSums<'_, T>) {
        let [_, depth, height, width] = tile.output.extent();
        sums.lines.ys.end = sums.lines.ys.end.min(height);
        sums.xs.end = sums.xs.end.min(width);
        if sums.lines.z >= depth || sums.lines.ys.is_empty() || sums.xs.is_empty() {
            return;
        }
        let whole = [sums.lines.ys.clone(), sums.xs.clone()];
        if T::IS_DOUBLE && self.guard.is_none() {
            let rounded = sums.narrowed::<u32>(columns.len(), nearest_integer);
            finish_box(tile, &rounded, whole, columns.start, columns)
        } else if !self.any_surveyed {
            finish_box(tile, &sums, whole, columns.start, columns)
        } else if T::IS_DOUBLE && tile.pass > 0 && self.is_wide(tile) {
            let rounded = sums.narrowed::<f32>(columns.len(), |sum| (sum as f32).to_bits());
            self.finish_labelled(tile, columns, rounded)
        } else {
            self.finish_labelled(tile, columns, sums)
        }
    }

    #[inline(never)]
    fn finish_labelled<T: Real>(&self, tile: &OpenTile<'_>, columns: Range<usize>, sums: TileSums<'_, T>) {
        let pass = tile.pass;
        let Lines { z, ys } = sums.lines.clone();
        let finish_whole = |sums: &TileSums<'_, T>, own: Range<usize>| {
            if pass == 0 && !own.is_empty() {
                finish_box(tile, sums, [ys.clone(), sums.xs.clone()], columns.start, own);
            }
        };
        // The columns of neighbouring subjects that are whole are finished together.
        let mut first_whole = columns.start;
        for subject in self.of_tile(tile) {
            let own = if self.in_lanes == InLanes::Groups { subject..subject + 1 } else { columns.clone() };
            let verdict = &self.verdicts[subject];
            let labels = Labels::of(&tile.run, &self.labels[subject * self.pitch..]);
            for y in ys.clone().take_while(|_| pass == 0 && verdict.has_patches()) {
                let line = &mut sums.words[(y - ys.start) * sums.steps[0] + own.start - columns.start..];
                labels.patch([z, y], &sums.xs, line, sums.steps[1], own.len());
            }
            if !verdict.is_whole() {
                finish_whole(&sums, first_whole..own.start);
                first_whole = own.end;
                labels.boxes_in(pass as u8, z, ys.clone(), &sums.xs, &mut |ys, xs| {
                    finish_box(tile, &sums, [ys, xs], columns.start, own.clone())
                });
            }
        }
        finish_whole(&sums, first_whole..columns.end);
    }

    /// Computes the outputs of a tile that no pass serves.
    pub fn sum_plainly(&mut self, task: &Task<'_>, tile: &OpenTile<'_>, tensor: &Tensor<'_>, windows: &mut [u8]) {
        for index in self.of_tile(tile).filter(|&index| !self.verdicts[index].is_whole()) {
            let (group, filters) = self.filters(task, index);
            let output =
                if self.in_lanes == InLanes::Groups { tile.output.columns(index..index + 1) } else { tile.output };
            let subject = Subject { tensor, tile: &tile.run, output, group, filters, cancel: task.cancel() };
            let labels = &self.labels[index * self.pitch..];
            let Some((guard, buffers)) = &mut self.guard else { return };
            guard.sum_plainly(&subject, &self.verdicts[index], labels, windows, buffers);
        }
    }
}

/// Finishes some lines, pixels and columns of sums that start with the column `first`.
fn finish_box<T: Pod>(
    tile: &OpenTile<'_>,
    sums: &TileSums<'_, T>,
    [ys, xs]: [Range<usize>; 2],
    first: usize,
    columns: Range<usize>,
) {
    let [down, across] = sums.steps;
    let words = &sums.words
        [(ys.start - sums.lines.ys.start) * down + (xs.start - sums.xs.start) * across + columns.start - first..];
    let output = tile.output.along(0, sums.lines.z..sums.lines.z + 1).along(1, ys).along(2, xs);
    output.columns(columns).finish(Sums::new(words, [0, 0, down, across]));
}
