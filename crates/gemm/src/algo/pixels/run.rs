//! Adds up a block, one input channel after another.

use std::sync::Arc;

use conv_pack::Result;
use conv_pack::cpu::MAX_LANES;

use super::pack::{BroadcastWeights, tile_filters};
use super::plane::Plane;
use crate::exec::block::largest_box;
use crate::exec::division::Task;
use crate::exec::input::Input;
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Columns, Cuts, Split};
use crate::kernel::pixels::{PlaneSums, SLOTS, Stencil};
use crate::kernel::region::Sums;
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The most filters that share a copy of the input.
pub const BLOCK_FILTERS: usize = 16;
/// The largest block, and the most words in its plane unless one tile needs more.
pub const EXTENT: [usize; 4] = [1, 1, 32, 192];
const PLANE_WORDS: usize = 1 << 17;

#[derive(Debug)]
pub struct Pixels {
    problem: Problem,
    weights: Arc<BroadcastWeights>,
    extent: [usize; 4],
    plane: Plane,
    stencil: Stencil,
    tile_filters: usize,
}

impl Pixels {
    pub fn new(part: &Part<'_>) -> Result<Pixels> {
        let (problem, tile_filters) = (part.problem, tile_filters(&part.problem));
        // The extent fixes the order of the taps, so it follows the problem alone, not the caches or the threads.
        let ([_, height, width], unit) = (problem.output_size(), [1, 1, SLOTS / tile_filters, problem.cpu.lanes]);
        let in_units = [1, 1, height.min(EXTENT[2]).div_ceil(unit[2]), width.min(EXTENT[3]).div_ceil(unit[3])];
        let scaled = |extent: [usize; 4]| [0, 1, 2, 3].map(|axis| extent[axis] * unit[axis]);
        let extent = scaled(largest_box(in_units, [1; 4], |extent| {
            Plane::new(&problem.axes, scaled(extent)).words() <= PLANE_WORDS
        }));
        let plane = Plane::new(&problem.axes, extent);
        let stencil = Stencil::new(tile_filters, &plane.lines(), plane.0[2].offsets.clone(), plane.0[2].len);
        Ok(Pixels { problem, weights: BroadcastWeights::of(part)?, extent, plane, stencil, tile_filters })
    }

    /// The plane, and the sums with room for the vector that finishing reads from the last.
    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> [&'a mut [f32]; 2] {
        let sums = BLOCK_FILTERS.min(self.weights.filters) * self.extent[2] * self.extent[3] + MAX_LANES;
        [self.plane.words(), sums].map(|words| scratch.take(words))
    }
}

impl Runner for Pixels {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn weight_bytes(&self) -> usize {
        size_of_val(&self.weights.values[..])
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (problem, width) = (&self.problem, self.tile_filters);
        let columns = Columns { groups: problem.groups, count: problem.filters, width, panels: BLOCK_FILTERS / width };
        let cuts =
            Cuts { tasks_each: 1, tolerance: 0.05, few_rows: SLOTS * self.extent[3], columns_per_row: usize::MAX };
        Split::of_boxes(batch, problem.output_size(), self.extent, 1, columns).balanced(threads, cuts)
    }

    fn run(&self, input: &Input<'_>, scratch: &mut Scratch<'_>, tasks: &mut dyn Iterator<Item = Task<'_>>) {
        let (problem, [plane, sums]) = (&self.problem, self.buffers(scratch));
        let tensor = input.tensor(problem, Word::Float);
        let (filter_pitch, line_pitch) = (self.extent[2] * self.extent[3], self.extent[3]);
        for task in tasks {
            let ([_, _, lines, width], filters) = (task.block().extent(), task.columns());
            let counts =
                [1, lines.next_multiple_of(SLOTS / self.tile_filters), width.next_multiple_of(problem.cpu.lanes)];
            let channels = task.group() * problem.channels..(task.group() + 1) * problem.channels;
            for channel in channels.clone() {
                self.plane.copy((&tensor, channel), &problem.axes, task.block(), counts, plane);
                let weights = &self.weights.values[(channel * self.weights.filters + filters.start) * problem.taps()..];
                let block = PlaneSums { sums, filter_pitch, line_pitch, filters: filters.len(), lines, width };
                self.stencil.multiply(problem.cpu, plane, weights, block, channel > channels.start);
            }
            for filter in 0..filters.len() {
                let sums = Sums { words: &sums[filter * filter_pitch..], steps: [0, 0, line_pitch, 1], floats: true };
                task.output().columns(filter..filter + 1).finish(sums);
            }
        }
    }
}
