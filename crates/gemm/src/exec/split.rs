//! Cuts the outputs of a batch into tasks that never overlap.

use std::ops::Range;

use super::output_box::OutputBox;
use super::tiling::Tiling;
use crate::kernel::bounds::part;

/// Doubling the tasks adds about this share to the time.
const TASK_COST: f64 = 0.08;

/// The tasks of a run: each block, for each group, for each part of the group's columns.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// Images, planes, lines and *units* of a line, and into how many nearly equal parts each
    /// falls.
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
    /// The columns of one group.
    pub count: usize,
    /// A task has at most `panels` times `width` of them, from a multiple of `width` on.
    pub width: usize,
    pub panels: usize,
}

/// What further cuts are worth to an algorithm. Each has a price: some input or some weights are
/// read once more.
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

/// What a task of a transform costs besides its products, which are one for each tile and column.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overheads {
    /// Transforming a unit's inputs takes as long as this many of its columns.
    pub input_columns: f64,
    /// Whether a thread keeps those inputs for its further tasks of the same block.
    pub keeps_inputs: bool,
    /// Reading the weights takes as long as multiplying them by this many units. The two overlap.
    pub weight_rows: f64,
}

impl Overheads {
    /// For a product on packed weights of this size, with so many operands in a word and so many
    /// rows for each unit.
    pub fn of_panels(weight_bytes: usize, operands: usize, unit_rows: usize) -> Overheads {
        /// Weights of this size stay in a core's own cache. Larger ones come through what all cores
        /// share.
        const NEAR_BYTES: usize = 1 << 20;
        let weight_rows = if weight_bytes <= NEAR_BYTES {
            3.0
        } else {
            20.0
        };
        Overheads {
            input_columns: 24.0 * operands as f64,
            keeps_inputs: false,
            weight_rows: weight_rows / unit_rows as f64,
        }
    }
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
        let column_parts = columns
            .count
            .div_ceil(columns.width)
            .div_ceil(columns.panels);
        Split {
            size,
            parts,
            unit,
            line,
            tiling: None,
            columns,
            column_parts,
        }
    }

    /// As few ranges of consecutive tiles as possible, of at most `tiles`. They are cut at
    /// multiples of `unit`.
    pub fn of_tiles(
        batch: usize,
        tiling: Tiling,
        tiles: usize,
        unit: usize,
        columns: Columns,
    ) -> Split {
        Split {
            tiling: Some(tiling),
            ..Split::of_boxes(
                1,
                [1, 1, batch * tiling.per_image()],
                [1, 1, 1, tiles],
                unit,
                columns,
            )
        }
    }

    /// This split without any task.
    pub(super) fn emptied(self) -> Split {
        Split {
            parts: [0; 4],
            ..self
        }
    }

    pub(super) fn len(&self) -> usize {
        self.blocks() * self.columns.groups * self.column_parts
    }

    /// The blocks of one group. Each reads all the group's weights.
    pub(super) fn blocks(&self) -> usize {
        self.parts.iter().product()
    }

    /// The block, the group and the columns of a task. Consecutive tasks share their block.
    pub(super) fn get(&self, task: usize) -> (OutputBox, usize, Range<usize>) {
        let Columns {
            groups,
            count,
            width,
            ..
        } = self.columns;
        let panels = part(
            count.div_ceil(width),
            self.column_parts,
            task % self.column_parts,
        );
        let block_and_group = task / self.column_parts;
        let mut index = block_and_group / groups;
        let mut ranges = [const { 0..0 }; 4];
        for axis in (0..4).rev() {
            ranges[axis] = part(self.size[axis], self.parts[axis], index % self.parts[axis]);
            index /= self.parts[axis];
        }
        let [images, planes, lines, units] = ranges;
        let block = OutputBox {
            images,
            along: [
                planes,
                lines,
                units.start * self.unit..self.line.min(units.end * self.unit),
            ],
        };
        (
            block,
            block_and_group % groups,
            panels.start * width..count.min(panels.end * width),
        )
    }

    /// The columns of all groups before this one.
    pub(super) fn columns_before(&self, group: usize) -> usize {
        group * self.columns.count
    }

    /// The units of the largest block.
    pub fn rows(&self) -> usize {
        (0..4)
            .map(|axis| self.size[axis].div_ceil(self.parts[axis]))
            .product()
    }

    /// The columns of the widest task.
    pub fn widest(&self) -> usize {
        let Columns { count, width, .. } = self.columns;
        count.min(count.div_ceil(width).div_ceil(self.column_parts) * width)
    }

    /// The work of the thread that ends last, in products of a unit by a column.
    pub(super) fn longest_work(&self, threads: usize, overheads: Overheads) -> f64 {
        let with_weights = |rows: f64| (rows * rows + overheads.weight_rows.powi(2)).sqrt();
        let mean_rows =
            with_weights(self.size.iter().product::<usize>() as f64 / self.blocks() as f64);
        let most_rows = with_weights(self.rows() as f64);
        let tasks = self.len().div_ceil(threads);
        let transforms = if overheads.keeps_inputs {
            tasks.div_ceil(self.column_parts)
        } else {
            tasks
        };
        // Threads that run out take over from the others, so only one task's excess counts.
        let further_columns =
            tasks.saturating_sub(1) as f64 * self.columns.count as f64 / self.column_parts as f64;
        let further_inputs = transforms.saturating_sub(1) as f64 * overheads.input_columns;
        mean_rows * (further_columns + further_inputs)
            + most_rows * (self.widest() as f64 + overheads.input_columns)
    }

    /// Cuts further until the threads end together. If that would take too many tasks, it takes the
    /// cut under which they end soonest.
    pub fn balanced(mut self, threads: usize, cuts: Cuts) -> Split {
        if threads == 1 || self.len() == 0 {
            return self;
        }
        let panels = self.columns.count.div_ceil(self.columns.width);
        let least_parts = self.column_parts;
        let least_tasks = self.len().max(cuts.tasks_each * threads);
        let is_even = |split: &Split| {
            split.len() >= cuts.tasks_each * threads && split.imbalance(threads) <= cuts.tolerance
        };
        let mut best = self;
        let mut least_loss = f64::INFINITY;
        while !is_even(&self) {
            let tasks = self.len();
            let cutting = TASK_COST * (tasks as f64 / least_tasks as f64 - 1.0).max(0.0);
            let loss = self.imbalance(threads) + cutting;
            if loss < least_loss {
                best = self;
                least_loss = loss;
            }
            // Only a multiple of the threads can be even. Small steps towards it let the rows and
            // the columns take turns.
            let more = |parts: usize| {
                let even = (tasks + 1).next_multiple_of(threads) / (tasks / parts);
                even.min(parts + parts / 2).max(parts + 1)
            };
            let rows = self.rows();
            let columns = panels / self.column_parts * self.columns.width;
            let small = rows <= cuts.few_rows;
            if cutting >= least_loss {
                return best;
            } else if self.column_parts < panels
                && (small || columns >= rows.saturating_mul(cuts.columns_per_row))
            {
                self.column_parts = more(self.column_parts).min(panels);
            } else if let Some(axis) =
                (0..4).find(|&axis| !small && self.parts[axis] < self.size[axis])
            {
                self.parts[axis] = more(self.parts[axis]).min(self.size[axis]);
            } else {
                return best;
            }
        }
        // A cut between the rows may have made those between the columns needless.
        (least_parts..self.column_parts)
            .map(|column_parts| Split {
                column_parts,
                ..self
            })
            .find(is_even)
            .unwrap_or(self)
    }

    /// How much longer than with a perfect split the last thread may take.
    fn imbalance(&self, threads: usize) -> f64 {
        let all = self.size.iter().product::<usize>() as f64
            * (self.columns.groups * self.columns.count) as f64;
        self.longest_work(threads, Overheads::default()) * threads as f64 / all - 1.0
    }
}
