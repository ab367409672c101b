//! Cuts the outputs of a batch into tasks that never overlap.

use std::ops::Range;

use super::output_box::OutputBox;
use super::tiling::Tiling;
use crate::kernel::bounds::part;

/// The tasks of a run: each block, for each group, for each part of the group's columns.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// Images, planes, lines and *units* of a line, and into how many nearly equal parts each falls.
    size: [usize; 4],
    parts: [usize; 4],
    /// The outputs of a unit and of a line.
    unit: usize,
    line: usize,
    /// With this, the only line is the numbers of its tiles.
    pub(super) tiling: Option<Tiling>,
    columns: Columns,
    column_parts: usize,
}

/// The output channels of a problem, as a task sees them.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    pub groups: usize,
    /// Those of one group.
    pub count: usize,
    /// A task has at most `panels` times `width` of them, from a multiple of `width` on.
    pub width: usize,
    pub panels: usize,
}

/// What further cuts are worth to an algorithm. Each has a price: some input or some weights are read once more.
#[derive(Clone, Copy, Debug)]
pub struct Cuts {
    /// The tasks that each thread should have, so that a late one can be helped.
    pub tasks_each: usize,
    /// The share of the time that threads may spend waiting.
    pub tolerance: f64,
    /// Blocks of this few units are not cut.
    pub few_rows: usize,
    /// A task with this many columns for each unit is cut between its columns.
    pub columns_per_row: usize,
}

impl Split {
    /// As few boxes as possible, of at most `extent`. Lines are cut at multiples of `unit`.
    pub fn of_boxes(
        batch: usize,
        [depth, height, line]: [usize; 3],
        extent: [usize; 4],
        unit: usize,
        columns: Columns,
    ) -> Split {
        let size = [batch, depth, height, line.div_ceil(unit)];
        let extent = [extent[0], extent[1], extent[2], extent[3].div_ceil(unit)];
        let parts = std::array::from_fn(|axis| size[axis].div_ceil(extent[axis]));
        let column_parts = columns.count.div_ceil(columns.width).div_ceil(columns.panels);
        Split { size, parts, unit, line, tiling: None, columns, column_parts }
    }

    /// As few ranges of consecutive tiles as possible, of at most `tiles`. They are cut at multiples of `unit`.
    pub fn of_tiles(batch: usize, tiling: Tiling, tiles: usize, unit: usize, columns: Columns) -> Split {
        Split {
            tiling: Some(tiling),
            ..Split::of_boxes(1, [1, 1, batch * tiling.per_image()], [1, 1, 1, tiles], unit, columns)
        }
    }

    pub(super) fn len(&self) -> usize {
        self.parts.iter().product::<usize>() * self.columns.groups * self.column_parts
    }

    /// The block, the group and the columns of a task. Consecutive tasks share their block.
    pub(super) fn get(&self, task: usize) -> (OutputBox, usize, Range<usize>) {
        let Columns { groups, count, width, .. } = self.columns;
        let panels = part(count.div_ceil(width), self.column_parts, task % self.column_parts);
        let piece = task / self.column_parts;
        let (mut index, mut ranges) = (piece / groups, [const { 0..0 }; 4]);
        for axis in (0..4).rev() {
            ranges[axis] = part(self.size[axis], self.parts[axis], index % self.parts[axis]);
            index /= self.parts[axis];
        }
        let [images, planes, lines, units] = ranges;
        let block =
            OutputBox { images, along: [planes, lines, units.start * self.unit..self.line.min(units.end * self.unit)] };
        (block, piece % groups, panels.start * width..count.min(panels.end * width))
    }

    /// The columns of all groups before this one.
    pub(super) fn columns_before(&self, group: usize) -> usize {
        group * self.columns.count
    }

    /// The units of the largest block.
    fn rows(&self) -> usize {
        (0..4).map(|axis| self.size[axis].div_ceil(self.parts[axis])).product()
    }

    /// Cuts further until the threads end together.
    pub fn balanced(mut self, threads: usize, cuts: Cuts) -> Split {
        let (panels, least_parts) = (self.columns.count.div_ceil(self.columns.width), self.column_parts);
        let is_even = |split: &Split| {
            threads == 1 || split.len() >= cuts.tasks_each * threads && split.imbalance(threads) <= cuts.tolerance
        };
        while !is_even(&self) {
            let (rows, columns) = (self.rows(), panels / self.column_parts * self.columns.width);
            let small = rows <= cuts.few_rows;
            if self.column_parts < panels && (small || columns >= rows.saturating_mul(cuts.columns_per_row)) {
                self.column_parts += 1;
            } else if let Some(axis) = (0..4).find(|&axis| !small && self.parts[axis] < self.size[axis]) {
                self.parts[axis] += 1;
            } else {
                break;
            }
        }
        // A cut between the rows may have made those between the columns needless.
        (least_parts..self.column_parts)
            .map(|column_parts| Split { column_parts, ..self })
            .find(is_even)
            .unwrap_or(self)
    }

    /// How much longer than with a perfect split the last thread may take.
    fn imbalance(&self, threads: usize) -> f64 {
        let (tasks, Columns { groups, count, width, .. }) = (self.len(), self.columns);
        let columns = count.min(count.div_ceil(width).div_ceil(self.column_parts) * width);
        let all = self.size.iter().product::<usize>() as f64 * (groups * count) as f64;
        let largest = (self.rows() * columns) as f64 * tasks as f64 / all;
        // Threads that run out take over from the others, so only one task's excess counts.
        (tasks.div_ceil(threads) as f64 + largest - 1.0) * threads as f64 / tasks as f64 - 1.0
    }
}
