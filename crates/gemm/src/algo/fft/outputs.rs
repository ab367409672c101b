//! Writes a task's outputs: in each pass just those that it serves, and last those that no pass
//! serves.

use std::ops::Range;

use bytemuck::Pod;
use conv_pack::Tensor;
use conv_pack::cpu::Real;

use super::exact::nearest_integer;
use super::lines::{Lines, TileSums};
use super::subjects::{OpenTile, Subjects};
use super::tiles::MAX_TILES;
use crate::algo::guard::{GuardBuffers, Subject};
use crate::exec::division::Task;
use crate::exec::output::Output;
use crate::kernel::finish::Sums;

/// The part of a block that one task writes. Lines count from the first of a tile, and columns from
/// the first of the block.
pub struct Outputs<'a, 'b> {
    task: &'a Task<'a>,
    subjects: &'a Subjects<'b>,
    /// From the task's first tile on, its lines of each, if it has any.
    tiles: [Option<Output<'a>>; MAX_TILES],
    pub first_column: usize,
}

impl<'a, 'b> Outputs<'a, 'b> {
    pub fn new(task: &'a Task<'a>, subjects: &'a Subjects<'b>) -> Outputs<'a, 'b> {
        let mut tiles = [None; MAX_TILES];
        task.tiles(1)
            .for_each(|(run, output)| tiles[task.slot_of(&run)] = Some(output));
        Outputs {
            task,
            subjects,
            tiles,
            first_column: task.columns().start - subjects.judge.columns.start,
        }
    }

    /// The task's outputs of a tile.
    #[inline]
    pub fn of(&self, tile: &OpenTile) -> Option<&Output<'a>> {
        self.tiles
            .get(
                tile.run
                    .number
                    .checked_sub(self.task.tile_numbers().start)?,
            )?
            .as_ref()
    }

    /// Applies the epilogue to the sums whose outputs come from the tile's current pass, and stores
    /// them. The columns count from the block's first.
    #[inline]
    pub fn finish<T: Real>(
        &self,
        tile: &OpenTile,
        columns: Range<usize>,
        mut sums: TileSums<'_, T>,
    ) {
        let [depth, height, width] = tile.run.outputs.map(|span| span.count);
        sums.lines.ys.end = sums.lines.ys.end.min(height);
        sums.xs.end = sums.xs.end.min(width);
        if sums.lines.z >= depth || sums.lines.ys.is_empty() || sums.xs.is_empty() {
            return;
        }
        let whole = [sums.lines.ys.clone(), sums.xs.clone()];
        let judge = &self.subjects.judge;
        if T::IS_DOUBLE && judge.guard.is_none() {
            // Only integer layers have no guard. Their sums are rounded to the bits of an i32.
            let rounded = sums.narrowed::<u32>(columns.len(), nearest_integer);
            self.finish_box(tile, &rounded, whole, columns.start, columns)
        } else if !judge.any_surveyed() {
            // No tile needed a survey, so the first pass serves every output.
            self.finish_box(tile, &sums, whole, columns.start, columns)
        } else if T::IS_DOUBLE && tile.pass > 0 && self.subjects.is_wide(tile) {
            // This pass of a layer in f32 was made in f64.
            let rounded = sums.narrowed::<f32>(columns.len(), |sum| (sum as f32).to_bits());
            self.finish_labelled(tile, columns, rounded)
        } else {
            self.finish_labelled(tile, columns, sums)
        }
    }

    #[inline(never)]
    fn finish_labelled<T: Real>(
        &self,
        tile: &OpenTile,
        columns: Range<usize>,
        sums: TileSums<'_, T>,
    ) {
        let pass = tile.pass;
        let judge = &self.subjects.judge;
        let Lines { z, ys } = sums.lines.clone();
        let finish_whole = |sums: &TileSums<'_, T>, own: Range<usize>| {
            if pass == 0 && !own.is_empty() {
                self.finish_box(
                    tile,
                    sums,
                    [ys.clone(), sums.xs.clone()],
                    columns.start,
                    own,
                );
            }
        };
        // The columns of neighbouring subjects that are whole are finished together.
        let mut first_whole = columns.start;
        for subject in judge.subjects_of(tile) {
            let own = if judge.has_groups {
                subject..subject + 1
            } else {
                columns.clone()
            };
            let verdict = self.subjects.verdict(subject);
            let labels = self.subjects.labels(subject, tile);
            for y in ys
                .clone()
                .take_while(|_| pass == 0 && verdict.has_patches())
            {
                let line =
                    &mut sums.words[(y - ys.start) * sums.steps[0] + own.start - columns.start..];
                labels.patch([z, y], &sums.xs, line, sums.steps[1], own.len());
            }
            if !verdict.is_whole() {
                finish_whole(&sums, first_whole..own.start);
                first_whole = own.end;
                labels.boxes_in(pass as u8, z, ys.clone(), &sums.xs, &mut |ys, xs| {
                    self.finish_box(tile, &sums, [ys, xs], columns.start, own.clone())
                });
            }
        }
        finish_whole(&sums, first_whole..columns.end);
    }

    /// Finishes some lines, pixels and columns of sums that start with the column `first`.
    fn finish_box<T: Pod>(
        &self,
        tile: &OpenTile,
        sums: &TileSums<'_, T>,
        [ys, xs]: [Range<usize>; 2],
        first: usize,
        columns: Range<usize>,
    ) {
        let [down, across] = sums.steps;
        let skipped = (ys.start - sums.lines.ys.start) * down + (xs.start - sums.xs.start) * across;
        let words = &sums.words[skipped + columns.start - first..];
        let first_line = self.task.lines_of(&tile.run).start;
        let output = self
            .of(tile)
            .expect("the task has the tile")
            .along(0, sums.lines.z..sums.lines.z + 1);
        let output = output
            .along(1, ys.start - first_line..ys.end - first_line)
            .along(2, xs);
        let output =
            output.columns(columns.start - self.first_column..columns.end - self.first_column);
        output.finish(Sums::new(words, [0, 0, down, across]));
    }

    /// Computes the outputs of a tile that no pass serves.
    pub fn sum_plainly(
        &self,
        tile: &OpenTile,
        tensor: &Tensor<'_>,
        windows: &mut [u8],
        buffers: &mut GuardBuffers<'_>,
    ) {
        let judge = &self.subjects.judge;
        let (Some(guard), Some(&output)) = (judge.guard, self.of(tile)) else {
            return;
        };
        let [depth, _, width] = tile.run.outputs.map(|span| span.count);
        let own = [0..depth, self.task.lines_of(&tile.run), 0..width];
        for index in judge
            .subjects_of(tile)
            .filter(|&index| !self.subjects.verdict(index).is_whole())
        {
            let has_groups = judge.has_groups;
            let subject = Subject {
                tensor,
                tile: &tile.run.part(&own),
                output: if has_groups {
                    output.columns(index..index + 1)
                } else {
                    output
                },
                group: judge.group_of(index),
                filters: if has_groups {
                    0..1
                } else {
                    self.task.columns()
                },
                cancel: self.task.cancel(),
            };
            let labels = self.subjects.labels(index, tile).part(&own);
            guard.sum_plainly(
                &subject,
                self.subjects.verdict(index),
                labels,
                windows,
                buffers,
            );
        }
    }
}
