//! Cuts the outputs of a batch into boxes, and those into tasks.

use std::ops::Range;

use crate::parallel::part;

/// A box of outputs: ranges of images, depth, height and width.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block(pub [Range<usize>; 4]);

impl Block {
    pub fn extent(&self) -> [usize; 4] {
        self.0.clone().map(|range| range.len())
    }

    pub fn pixels(&self) -> usize {
        self.extent().iter().product()
    }

    /// Each line's image, depth and height.
    pub fn lines(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [images, depths, heights, _] = self.0.clone();
        images.flat_map(move |image| {
            let heights = heights.clone();
            depths.clone().flat_map(move |z| heights.clone().map(move |y| [image, z, y]))
        })
    }
}

/// A grid of nearly equal boxes.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    size: [usize; 4],
    parts: [usize; 4],
}

impl Blocks {
    /// As few boxes as possible, of at most `extent`.
    pub fn new(batch: usize, [depth, height, width]: [usize; 3], extent: [usize; 4]) -> Blocks {
        let size = [batch, depth, height, width];
        Blocks { size, parts: std::array::from_fn(|axis| size[axis].div_ceil(extent[axis])) }
    }

    fn len(&self) -> usize {
        self.parts.iter().product()
    }

    /// The first box is the largest.
    pub fn get(&self, mut index: usize) -> Block {
        let mut block = Block([0, 1, 2, 3].map(|_| 0..0));
        for axis in (0..4).rev() {
            block.0[axis] = part(self.size[axis], self.parts[axis], index % self.parts[axis]);
            index /= self.parts[axis];
        }
        block
    }

    /// Makes one more cut across the outermost axis that has room for it, and tells whether there was one.
    fn refine(&mut self) -> bool {
        let axis = (0..4).find(|&axis| self.parts[axis] < self.size[axis]);
        axis.map(|axis| self.parts[axis] += 1).is_some()
    }
}

/// A block, a group, and some of the group's output channels.
pub type Task = (Block, usize, Range<usize>);

/// The tasks of a run: each block, for each group, for each part of the group's output channels.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    blocks: Blocks,
    groups: usize,
    columns: usize,
    /// Parts begin at multiples of this.
    width: usize,
    parts: usize,
}

/// What further cuts are worth to an algorithm. Each has a price: some input or some weights are read once more.
#[derive(Clone, Copy, Debug)]
pub struct Cuts {
    /// The tasks that each thread should have, so that a late one can be helped.
    pub tasks_each: usize,
    /// The share of the time that threads may spend waiting.
    pub tolerance: f64,
    /// Blocks this small are not cut.
    pub few_rows: usize,
    /// A task with this many columns for each row is cut between its columns.
    pub columns_per_row: usize,
}

impl Split {
    /// As few parts as possible, of at most `panels` times `width` columns.
    pub fn new(blocks: Blocks, groups: usize, columns: usize, width: usize, panels: usize) -> Split {
        Split { blocks, groups, columns, width, parts: columns.div_ceil(width).div_ceil(panels) }
    }

    pub fn len(&self) -> usize {
        self.blocks.len() * self.groups * self.parts
    }

    /// Consecutive tasks share their block.
    pub fn get(&self, task: usize) -> Task {
        let (panels, piece) =
            (part(self.columns.div_ceil(self.width), self.parts, task % self.parts), task / self.parts);
        let columns = panels.start * self.width..self.columns.min(panels.end * self.width);
        (self.blocks.get(piece / self.groups), piece % self.groups, columns)
    }

    /// Cuts further until the threads end together.
    pub fn balanced(mut self, threads: usize, cuts: Cuts) -> Split {
        let panels = self.columns.div_ceil(self.width);
        while threads > 1 && (self.len() < cuts.tasks_each * threads || self.imbalance(threads) > cuts.tolerance) {
            let (rows, columns) = (self.blocks.get(0).pixels(), panels / self.parts * self.width);
            if self.parts < panels && (rows <= cuts.few_rows || columns >= rows.saturating_mul(cuts.columns_per_row)) {
                self.parts += 1;
            } else if rows <= cuts.few_rows || !self.blocks.refine() {
                break;
            }
        }
        self
    }

    /// How much longer than with a perfect split the last thread may take.
    fn imbalance(&self, threads: usize) -> f64 {
        let (tasks, (block, _, columns)) = (self.len(), self.get(0));
        let all = self.blocks.size.iter().product::<usize>() as f64 * (self.groups * self.columns) as f64;
        let largest = (block.pixels() * columns.len()) as f64 * tasks as f64 / all;
        // Threads that run out take over from the others, so only one task's excess counts.
        (tasks.div_ceil(threads) as f64 + largest - 1.0) * threads as f64 / tasks as f64 - 1.0
    }
}

/// The largest box within `size` that `fits`, or a single pixel. It shrinks the axis whose extent is largest against
/// its weight. Axes of weight 0 go first, from the outermost.
pub fn largest_box(size: [usize; 4], weights: [usize; 4], fits: impl Fn([usize; 4]) -> bool) -> [usize; 4] {
    let mut extent = size;
    while !fits(extent) {
        let excess = |axis: usize| extent[axis] as f64 / weights[axis] as f64;
        let Some(axis) = (0..4).rev().filter(|&axis| extent[axis] > 1).max_by(|&a, &b| excess(a).total_cmp(&excess(b)))
        else {
            break;
        };
        extent[axis] -= (extent[axis] / 8).max(1);
    }
    extent
}
