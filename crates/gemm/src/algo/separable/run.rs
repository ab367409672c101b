//! One block of one filter:
//!
//! 1. copy the window under it, with its padding;
//! 2. filter along the depth, for one plane of outputs;
//! 3. filter along the height and then along the width, for one band of lines, and finish it.

use std::sync::Arc;

use conv_pack::cpu::{MAX_LANES, Real};
use conv_pack::{Rows, Span, Tensor};

use super::pack::Factors;
use crate::exec::ahead::coming;
use crate::exec::division::Task;
use crate::exec::input::{COPY_FITS, Input};
use crate::exec::output_box::largest_box;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::{Columns, Cuts, Split};
use crate::kernel::axis::{AxisFilter, LEAST_VECTORS};
use crate::kernel::finish::Sums;
use crate::kernel::word::InputType;
use crate::layer::problem::Problem;

/// The most memory for a window with one plane of sums, and the most planes, lines and pixels of a
/// block.
const WINDOW_BYTES: usize = 1 << 20;
const LARGEST: [usize; 3] = [16, 64, 1024];
/// The lines of a band.
const BAND: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub extent: [usize; 4],
}

impl Blocking {
    pub fn new(problem: &Problem) -> Blocking {
        let unit = Self::unit(problem);
        let [planes, lines, pixels] =
            [0, 1, 2].map(|axis| problem.axes[axis].output.min(LARGEST[axis]));
        let [deep, down, _] = Self::window(problem, [1; 4]);
        let in_pixels = |[_, planes, lines, units]: [usize; 4]| Blocking {
            extent: [1, planes, lines, units * unit],
        };
        let extent = largest_box(
            [1, planes, lines, pixels.div_ceil(unit)],
            [0, deep, down, 1],
            |extent| in_pixels(extent).is_bounded(problem),
        );
        in_pixels(extent)
    }

    /// The pixels that the kernel rounds a line up to.
    pub fn unit(problem: &Problem) -> usize {
        LEAST_VECTORS * problem.cpu.lanes
    }

    /// The planes, lines and pixels under a block, with the padding.
    pub fn window(problem: &Problem, extent: [usize; 4]) -> [usize; 3] {
        [0, 1, 2].map(|axis| {
            extent[axis + 1] + (problem.axes[axis].kernel - 1) * problem.axes[axis].dilation
        })
    }

    /// The words from line to line in every buffer.
    fn pitch(&self, problem: &Problem) -> usize {
        odd_lines(Self::window(problem, self.extent)[2].next_multiple_of(Self::unit(problem)))
    }

    /// The lines of a block's window, over all its planes.
    fn window_lines(&self, problem: &Problem) -> usize {
        let [planes, lines, _] = Self::window(problem, self.extent);
        planes.saturating_mul(lines)
    }

    /// The lines of one plane of sums along the depth, if the filter has a depth.
    fn plane_lines(&self, problem: &Problem) -> usize {
        let [_, lines, _] = Self::window(problem, self.extent);
        if problem.axes[0].kernel > 1 { lines } else { 0 }
    }

    pub fn is_bounded(&self, problem: &Problem) -> bool {
        let lines = self
            .window_lines(problem)
            .saturating_add(self.plane_lines(problem))
            .saturating_add(2 * BAND);
        lines.saturating_mul(self.pitch(problem)) <= WINDOW_BYTES / problem.cpu.word_bytes
    }
}

#[derive(Debug)]
pub struct Separable<T> {
    problem: Problem,
    factors: Arc<Factors<T>>,
    blocking: Blocking,
}

struct Buffers<'a, T> {
    window: &'a mut [T],
    /// One plane after the pass along the depth.
    plane: &'a mut [T],
    /// One band after the pass along the height, and after the pass along the width.
    columns: &'a mut [T],
    band: &'a mut [T],
}

impl<T: Real> Separable<T> {
    pub fn new(problem: &Problem, factors: Arc<Factors<T>>) -> Self {
        Separable {
            problem: *problem,
            factors,
            blocking: Blocking::new(problem),
        }
    }

    fn factors(&self) -> &[T] {
        self.factors.0.as_deref().unwrap_or_default()
    }

    /// Finishing reads up to a vector past the last sum.
    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> Buffers<'a, T> {
        let Separable {
            problem, blocking, ..
        } = self;
        let mut take = |lines: usize| scratch.take(lines * blocking.pitch(problem) + MAX_LANES);
        Buffers {
            window: take(blocking.window_lines(problem)),
            plane: take(blocking.plane_lines(problem)),
            columns: take(BAND),
            band: take(BAND),
        }
    }

    fn run_task(&self, task: &Task<'_>, tensor: &Tensor<'_>, buffers: &mut Buffers<'_, T>) {
        let Buffers {
            window,
            plane,
            columns,
            band,
        } = buffers;
        let Problem { axes, cpu, .. } = &self.problem;
        let block = task.block();
        let [_, depth, height, width] = block.extent();
        let pitch = self.blocking.pitch(&self.problem);
        let read = Blocking::window(&self.problem, block.extent());
        let steps = [read[1] * pitch, pitch, 1];

        // 1. Copy the window.
        let [zs, ys, xs] = [0, 1, 2].map(|axis| Span {
            first: axes[axis].position(block.along[axis].start, 0),
            count: read[axis],
            step: 1,
        });
        for (z, to) in window.chunks_mut(steps[0]).take(zs.count).enumerate() {
            let to = Rows {
                data: bytemuck::cast_slice_mut(to),
                pitch: pitch * size_of::<T>(),
            };
            tensor
                .copy_plane([block.images.start, task.group()], zs.at(z), [ys, xs], to)
                .expect(COPY_FITS);
        }

        let kernel = self.problem.kernel();
        let filter = task.group() * self.problem.filters + task.columns().start;
        let factors = &self.factors()[filter * kernel.iter().sum::<usize>()..];
        let along = |axis: usize, lines: usize, width: usize| AxisFilter {
            cpu: *cpu,
            weights: &factors[kernel[..axis].iter().sum()..][..kernel[axis]],
            // An axis of one tap may have any dilation.
            step: steps[axis].saturating_mul(axes[axis].dilation),
            pitch,
            lines,
            width,
            coming: None,
        };
        for z in 0..depth {
            // 2. Filter along the depth.
            let lines = pass(along(0, read[1], read[2]), &window[z * steps[0]..], plane);
            let output = task.output().along(0, z..z + 1);
            let start = [
                block.along[0].start + z,
                block.along[1].start,
                block.along[2].start,
            ];
            let ahead = coming(
                &self.problem,
                tensor,
                (block.images.start, start),
                task.group(),
                &output,
            );
            for y in (0..height).step_by(BAND) {
                // 3. Filter a band along the height and the width.
                let count = BAND.min(height - y);
                let [next_input, own_output] =
                    [0, 1].map(|side| ahead.map(|both| both[side].below::<T>(y)));
                let down = AxisFilter {
                    coming: own_output,
                    ..along(1, count, read[2])
                };
                let across = AxisFilter {
                    coming: next_input,
                    ..along(2, count, width)
                };
                let sums = pass(across, pass(down, &lines[y * pitch..], columns), band);
                output
                    .along(1, y..y + count)
                    .finish(Sums::new(sums, [0, 0, pitch, 1]));
            }
        }
    }
}

/// The results of a filter along one axis. A single tap is 1, and changes nothing.
fn pass<'a, T: Real>(filter: AxisFilter<'_, T>, from: &'a [T], to: &'a mut [T]) -> &'a [T] {
    if filter.weights.len() == 1 {
        return from;
    }
    filter.apply(from, to);
    to
}

impl<T: Real> Runner for Separable<T> {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(Separable::new(problem, self.factors.clone()))
    }

    fn weight_bytes(&self) -> usize {
        size_of_val(self.factors())
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let problem = &self.problem;
        let columns = Columns {
            groups: problem.groups,
            count: problem.filters,
            width: 1,
            panels: 1,
        };
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.05,
            few_rows: 4 * BAND,
            columns_per_row: usize::MAX,
        };
        Split::of_boxes(
            batch,
            problem.output_size(),
            self.blocking.extent,
            Blocking::unit(problem),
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
        let tensor = input.tensor(&self.problem, InputType::Float);
        let mut buffers = self.buffers(scratch);
        tasks.for_each(|task| self.run_task(&task, &tensor, &mut buffers));
    }
}
