//! Copies some pixels into panels, and multiplies rows of weights by them.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{PanelShape, Result, Rows, Span, Tensor};

use super::pack::WeightRows;
use crate::exec::division::Task;
use crate::exec::input::{COPY_FITS, Input};
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, spread_pitch};
use crate::exec::split::{Columns, Cuts, Split};
use crate::kernel::product::{Kernels, PanelView, Pass, RowTable, Segment};
use crate::kernel::word::{InputType, Word};
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The words of input in a block, unless one panel has more, and the most pixels.
const INPUT_WORDS: usize = 32 << 10;
pub const MAX_PIXELS: usize = 512;
/// The most weights and filters of a task.
const WEIGHT_WORDS: usize = 64 << 10;
const MAX_FILTERS: usize = 256;

#[derive(Debug)]
pub struct Pointwise<T> {
    problem: Problem,
    weights: Arc<WeightRows<T>>,
    kernels: &'static Kernels,
    shape: PanelShape,
    /// The most pixels and filters of a task.
    pixels: usize,
    filters: usize,
}

struct Buffers<'a, T> {
    /// The list of a task's filters.
    table: RowTable<'a>,
    weights: &'a mut [T],
    /// The task's input.
    panels: &'a mut [T],
    /// A row of sums, which the product asks for but never needs.
    sums: &'a mut [T],
}

impl<T: Real> Pointwise<T> {
    pub fn new(part: &Part<'_>) -> Result<Self> {
        let problem = part.problem.flattened();
        let kernels = Kernels::of(problem.cpu, Word::Float);
        let depth = problem.channels + 1;
        let shape = kernels.shape(problem.output_pixels());
        let pixels = ((INPUT_WORDS / depth).min(MAX_PIXELS) / shape.width()).max(1) * shape.width();
        let filters = (WEIGHT_WORDS / depth).min(MAX_FILTERS).min(problem.filters);
        Ok(Pointwise {
            problem,
            weights: WeightRows::of(part)?,
            kernels,
            shape,
            pixels,
            filters,
        })
    }

    /// The words from one filter's row to the next.
    fn pitch(&self) -> usize {
        spread_pitch(size_of::<T>() * (self.problem.channels + 1)) / size_of::<T>()
    }

    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> Buffers<'a, T> {
        let table = RowTable::new(
            scratch.take(self.filters),
            scratch.take(1),
            self.kernels.rows(self.shape.vectors),
        );
        Buffers {
            table,
            weights: scratch.take(self.filters * self.pitch()),
            panels: scratch.take((self.problem.channels + 1) * self.pixels),
            sums: scratch.take(self.pixels),
        }
    }

    /// Copies some pixels of a group into panels, each with a row of ones at the end.
    fn copy_input(
        &self,
        swapped: &Tensor<'_>,
        image: usize,
        group: usize,
        pixels: &Range<usize>,
        to: &mut [T],
    ) {
        let channels = self.problem.channels;
        let width = self.shape.width();
        let span = Span {
            first: (group * channels) as isize,
            count: channels,
            step: 1,
        };
        for (first, panel) in pixels
            .clone()
            .step_by(width)
            .zip(to.chunks_mut((channels + 1) * width))
        {
            let pixels = first..pixels.end.min(first + width);
            let width = pixels.len().next_multiple_of(self.shape.lanes);
            panel[channels * width..][..width].fill(T::nearest(1.0));
            let rows = Rows {
                data: bytemuck::cast_slice_mut(panel),
                pitch: size_of::<T>() * width,
            };
            swapped
                .copy_line(image, [0, 0], span, pixels, rows)
                .expect(COPY_FITS);
        }
    }
}

impl<T: Real> Runner for Pointwise<T> {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(Pointwise {
            problem: problem.flattened(),
            weights: self.weights.clone(),
            ..*self
        })
    }

    fn weight_bytes(&self) -> usize {
        size_of_val(&self.weights.0[..])
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let problem = &self.problem;
        let lanes = self.shape.lanes;
        let columns = Columns {
            groups: problem.groups,
            count: problem.filters,
            width: 1,
            panels: self.filters,
        };
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.03,
            few_rows: self.shape.vectors,
            columns_per_row: lanes,
        };
        Split::of_boxes(
            batch,
            problem.output_size(),
            [1, 1, 1, self.pixels],
            lanes,
            columns,
        )
        .balanced(threads, cuts)
    }

    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let Problem {
            groups, channels, ..
        } = self.problem;
        let Buffers {
            mut table,
            weights,
            panels,
            sums,
        } = self.buffers(scratch);
        let mut swapped = input.tensor(&self.problem, InputType::Float);
        swapped.strides = swapped.strides.swapped();
        swapped.size = [1, 1, groups * channels];
        // What the buffers still hold from the task before.
        let mut held_weights = None;
        let mut held_input = None;
        for task in tasks {
            let image = task.block().images.start;
            let pixels = &task.block().along[2];
            let group = task.group();
            let filters = task.columns();
            let area = task.output().area().expect("the problem is dense");
            let output = area.swapped();
            let first = group * self.problem.filters + filters.start;
            if held_weights.replace(first) != Some(first) {
                for (filter, row) in weights
                    .chunks_mut(self.pitch())
                    .take(filters.len())
                    .enumerate()
                {
                    row[..channels].copy_from_slice(
                        &self.weights.0[(first + filter) * channels..][..channels],
                    );
                    row[channels] = area.bias(filter);
                }
                table.clear(output.extent(), output.steps());
                table.push_line([0; 4], filters.len(), 0, size_of::<T>() * self.pitch());
                table.cut(filters.len());
            }
            if held_input.replace((image, pixels.start, group))
                != Some((image, pixels.start, group))
            {
                self.copy_input(&swapped, image, group, pixels, panels);
            }
            let depth = channels + 1;
            let panels = PanelView {
                kernels: self.kernels,
                words: bytemuck::cast_slice(panels),
                depth,
                vectors: self.shape.vectors,
                columns: pixels.len(),
                packet_words: 0,
                ahead: 0,
                ahead_depth: 0,
            };
            output.filled_by(&mut |output| {
                let pass = Pass {
                    output: Some(output),
                    ..Pass::new(bytemuck::cast_slice(weights), panels)
                };
                table
                    .strips()
                    .for_each(|strip| pass.multiply(strip, &[Segment::new(0, 0, depth)], sums, 0));
            });
        }
    }
}
