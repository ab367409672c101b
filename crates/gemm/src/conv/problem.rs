//! What every algorithm is given, and what it offers.

use std::fmt::Debug;
use std::ops::{Deref, Range};

use conv_pack::axis::{Axis, Span};
use conv_pack::convert::{Bytes, Conversion};
use conv_pack::source::{Source, Strides, flattened};
use conv_pack::{Format, Isa, Layout, Result};

use crate::blocks::{Block, Split, Task};
use crate::parallel;
use crate::sink::{Line, Sink};
use crate::workspace::{Scratch, Workspace};

/// An ordinary convolution of one image, checked.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub axes: [Axis; 3],
    pub grid: Grid,
    pub groups: usize,
    /// Input channels of one group.
    pub channels: usize,
    /// Output channels of one group.
    pub filters: usize,
    pub layout: Layout,
    pub input: Format,
    pub isa: Isa,
}

/// Where a problem's outputs lie among the pixels of the output image. A phase of a transposed layer has gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub origin: usize,
    pub steps: [usize; 3],
    /// Of the whole output image.
    pub pixels: usize,
}

impl Grid {
    pub fn dense(axes: &[Axis; 3]) -> Grid {
        let [depth, height, width] = axes.map(|axis| axis.output);
        Grid { origin: 0, steps: [height * width, width, 1], pixels: depth * height * width }
    }

    /// The pixels between two outputs that are so far apart in images, depth, height and width.
    #[inline(always)]
    pub fn distance(&self, [images, z, y, x]: [usize; 4]) -> usize {
        images * self.pixels + z * self.steps[0] + y * self.steps[1] + x * self.steps[2]
    }

    #[inline(always)]
    pub fn pixel(&self, [z, y, x]: [usize; 3]) -> usize {
        self.origin + self.distance([0, z, y, x])
    }
}

impl Problem {
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    pub fn output_size(&self) -> [usize; 3] {
        self.axes.map(|axis| axis.output)
    }

    pub fn output_pixels(&self) -> usize {
        self.output_size().iter().product()
    }

    pub fn input_pixels(&self) -> usize {
        self.axes.iter().map(|axis| axis.input).product()
    }

    pub fn is_integer(&self) -> bool {
        self.input.bytes() == 1
    }

    /// The *window* of a block: the part of the input under it, without the padding.
    pub fn window(&self, block: &Block) -> [Span; 3] {
        [0, 1, 2].map(|axis| self.axes[axis].window(&block.0[axis + 1]).clipped(self.axes[axis].input))
    }

    /// The most pixels in the window of a block of this extent.
    pub fn window_pixels(&self, extent: [usize; 4]) -> usize {
        let along = self.axes.iter().zip(&extent[1..]).map(|(axis, &outputs)| {
            let span = axis.window(&(0..outputs));
            span.count.min(axis.input.div_ceil(span.step))
        });
        along.fold(extent[0], usize::saturating_mul)
    }

    /// The same problem, as one long line if it is point-wise.
    pub fn flattened(self) -> Problem {
        let axes = flattened(&self.axes);
        if self.grid == Grid::dense(&self.axes) { Problem { axes, grid: Grid::dense(&axes), ..self } } else { self }
    }
}

/// The tensors of one run.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub batch: usize,
    pub input: *const u8,
    pub strides: Strides,
    /// How to read an integer input.
    pub bytes: Bytes,
    pub sink: Sink,
}

// SAFETY: the input is only read.
unsafe impl Sync for Job {}

impl Job {
    /// The input, converted to f32. Integers lose their zero point.
    pub fn floats(&self, problem: &Problem) -> Source {
        let conversion = match problem.input {
            Format::F32 => Conversion::F32,
            Format::F16 => Conversion::F16,
            Format::Bf16 => Conversion::Bf16,
            _ => Conversion::BytesToF32(self.bytes),
        };
        let size = problem.axes.map(|axis| axis.input);
        Source { data: self.input, strides: self.strides, size, conversion, isa: problem.isa }
    }

    /// The output, for sums that are f32 whatever the input.
    pub fn float_sink(&self) -> Sink {
        Sink { float_sums: true, ..self.sink }
    }

    /// Finishes a block in a pass of its own, for the layouts and types that a kernel does not store.
    ///
    /// # Safety
    /// That of [`Sink::finish_rows`]. The sums hold the block in row-major order.
    pub unsafe fn finish_block(
        &self,
        grid: &Grid,
        block: &Block,
        sums: *const f32,
        pitch: usize,
        channels: Range<usize>,
    ) {
        let [_, _, height, width] = block.extent();
        let joined = if width * grid.steps[2] == grid.steps[1] { height } else { 1 };
        for (index, [image, z, y]) in block.lines().enumerate().step_by(joined) {
            let (pixel, channels) = (grid.pixel([z, y, block.0[3].start]), channels.clone());
            let line = Line { image, pixel, step: grid.steps[2], count: joined * width, channels };
            // SAFETY: passed on from the caller.
            unsafe { self.sink.finish_rows(sums.add(index * width * pitch), pitch, line) };
        }
    }
}

/// An algorithm, planned for one problem.
pub trait Method: Debug + Send + Sync {
    /// The packed weights.
    fn weight_bytes(&self) -> usize;

    /// What each thread needs, whatever the batch.
    fn scratch_bytes(&self) -> usize;

    /// A rough count of one core's cycles for one image, which decides how many threads are worth waking.
    fn cycles(&self) -> f64;

    /// The tasks of a batch. Together they write each of the problem's outputs once.
    fn split(&self, batch: usize, threads: usize) -> Split;

    /// Does some of those tasks.
    ///
    /// # Safety
    /// The job's tensors hold the batch, in the problem's types and sizes, and the input has the problem's layout.
    /// Nothing else touches the outputs of these tasks.
    unsafe fn work(&self, job: &Job, scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>);
}

impl Job {
    /// The scratch of each thread.
    pub fn scratch_bytes(methods: &[impl Deref<Target = dyn Method>]) -> usize {
        methods.iter().map(|method| method.scratch_bytes()).max().unwrap_or(0)
    }

    /// Runs the methods that make up a layer on the caller's pool.
    ///
    /// # Safety
    /// That of [`Method::work`] for each, with a batch of at least one image.
    pub unsafe fn run(
        &self,
        methods: &[impl Deref<Target = dyn Method> + Sync],
        workspace: &mut Workspace,
    ) -> Result<()> {
        let threads =
            parallel::threads_for(self.batch as f64 * methods.iter().map(|method| method.cycles()).sum::<f64>());
        let (team, splits) = workspace.team(threads, Self::scratch_bytes(methods))?;
        splits.clear();
        splits.extend(methods.iter().map(|method| method.split(self.batch, threads.div_ceil(methods.len()))));
        let (splits, longest) = (&*splits, splits.iter().map(Split::len).max().unwrap_or(0));
        team.spread(longest * methods.len(), &|Scratch(memory), tasks| {
            // SAFETY: each task goes to one thread, and the caller vouches for the tensors.
            unsafe {
                if let [method] = methods {
                    return method.work(self, Scratch(memory), &mut tasks.map(|task| splits[0].get(task)));
                }
                // The phases of a transposed layer take turns, and so meet the same input and output in the cache.
                for (index, task) in tasks.map(|task| (task % methods.len(), task / methods.len())) {
                    if task < splits[index].len() {
                        methods[index].work(self, Scratch(memory), &mut std::iter::once(splits[index].get(task)));
                    }
                }
            }
        });
        Ok(())
    }
}
