//! Convolution as the product of the virtual im2col matrix and the packed weights.

mod blocking;
mod operand;
mod strips;
mod weights;
mod zero_points;

use std::ops::Range;
use std::sync::Arc;

use conv_pack::convert::Conversion;
use conv_pack::simd::dispatch;
use conv_pack::source::Source;
use conv_pack::{Isa, Result};

use super::blocks::Block;
use super::filters::Filters;
use super::{Job, Method, Problem};
use crate::kernel::{Operands, Segment};
use crate::parallel::{self, part};
use crate::product::Pass;
use crate::workspace::{Scratch, Workspace};
use blocking::Blocking;
use operand::{Access, View};
use strips::{Segmenter, Strips};
use weights::Packed;
use zero_points::Seed;

#[derive(Debug)]
pub struct Gemm {
    problem: Problem,
    packed: Arc<Packed>,
    blocking: Blocking,
}

impl Gemm {
    pub fn new(problem: &Problem, filters: &Filters<'_>) -> Result<Gemm> {
        Ok(Gemm::with_packing(problem, Packed::of(problem, filters)?))
    }

    /// The same weights on other images, or in another layout.
    pub fn resized(&self, problem: &Problem) -> Gemm {
        Gemm::with_packing(problem, self.packed.clone())
    }

    fn with_packing(problem: &Problem, packed: Arc<Packed>) -> Gemm {
        let problem = problem.flattened();
        Gemm { problem, blocking: Blocking::new(&problem, &packed), packed }
    }

    /// The rows of a block, and the words in each row of its sums.
    fn sums_size(&self) -> [usize; 2] {
        let columns = self.blocking.panels * self.packed.product.width();
        // An odd number of cache lines, so that a column of sums spreads over the cache's sets.
        [self.blocking.extent.iter().product(), columns.min(self.problem.filters).next_multiple_of(16) | 16]
    }

    fn buffer_bytes(&self) -> usize {
        self.blocking.operand.buffer_bytes(&self.problem, self.blocking.extent, self.blocking.depth)
    }
}

impl Method for Gemm {
    fn weight_bytes(&self) -> usize {
        self.packed.product.bytes() + self.packed.zero_points.as_ref().map_or(0, |tables| tables.bytes())
    }

    fn scratch_bytes(&self) -> usize {
        let [rows, pitch] = self.sums_size();
        let lists = Strips::scratch_bytes(rows) + Scratch::bytes::<Segment>(self.blocking.depth);
        lists + Scratch::bytes::<f32>((rows + 1) * pitch) + Scratch::bytes::<u8>(self.buffer_bytes())
    }

    unsafe fn run(&self, job: &Job, workspace: &mut Workspace) -> Result<()> {
        let (problem, product) = (&self.problem, &self.packed.product);
        let (width, panels) = (product.width(), problem.filters.div_ceil(product.width()));
        let steps = (job.batch * problem.output_pixels()) as f64 * (product.bytes() / 4 / product.kernels.lanes) as f64;
        let threads = parallel::threads_for(steps / 2.0);
        let (blocks, parts) = self.blocking.split(problem, job.batch, (panels, width), threads);
        let tasks = blocks.len() * problem.groups * parts;
        parallel::spread(workspace, threads, self.scratch_bytes(), tasks, &|scratch, tasks| {
            let mut worker = Worker::new(self, job, scratch);
            for task in tasks {
                let (own, piece) = (part(panels, parts, task % parts), task / parts);
                let columns = own.start * width..problem.filters.min(own.end * width);
                // SAFETY: each task has outputs of its own, within the tensors that the caller vouches for.
                unsafe { worker.run(blocks.get(piece / problem.groups), piece % problem.groups, columns) };
            }
        })
    }
}

/// One thread's state.
struct Worker<'a> {
    gemm: &'a Gemm,
    job: &'a Job,
    source: Source,
    strips: Strips<'a>,
    segmenter: Segmenter<'a>,
    sums: &'a mut [f32],
    shared_sums: &'a mut [f32],
    buffer: &'a mut [u8],
    /// The block that `strips` holds, and the group whose window of it is in `buffer`.
    current: Option<(Block, View, usize)>,
}

impl<'a> Worker<'a> {
    fn new(gemm: &'a Gemm, job: &'a Job, mut scratch: Scratch<'a>) -> Worker<'a> {
        let (Gemm { problem, packed, blocking }, [rows, pitch]) = (gemm, gemm.sums_size());
        let mut source = job.floats(problem);
        match packed.operands {
            Operands::Floats => {}
            Operands::Shorts => source.conversion = Conversion::BytesToI16(job.bytes),
            Operands::Bytes => source.conversion = Conversion::Bytes(job.bytes),
        }
        let strips = Strips::new(&mut scratch, rows, packed.product.tile_rows.max(1));
        let (kernel, segments) = (problem.axes.map(|axis| axis.kernel), scratch.take(blocking.depth));
        let segmenter = Segmenter { kernel, tap_words: packed.tap_words, skips: packed.finite, segments };
        let (shared_sums, sums) = scratch.take((rows + 1) * pitch).split_at_mut(pitch);
        let buffer = scratch.take(gemm.buffer_bytes());
        blocking.operand.clear(problem, &source, buffer);
        Worker { gemm, job, source, strips, segmenter, sums, shared_sums, buffer, current: None }
    }

    /// The blocked loop, for MCB rows and NCB columns.
    unsafe fn run(&mut self, block: Block, group: usize, columns: Range<usize>) {
        let (Gemm { problem, packed, blocking }, sink) = (self.gemm, &self.job.sink);
        let (words, width) = (packed.product.panels.depth(), packed.product.width());
        let channels = group * problem.channels..(group + 1) * problem.channels;
        let portable = (problem.isa, packed.operands) == (Isa::Portable, Operands::Floats);
        let fused = !portable && sink.channels_last() && sink.finishing == packed.product.kernels.finishing;
        let (sums, pitch) = (self.sums.as_mut_ptr(), self.shared_sums.len());
        // SAFETY: the scratch was sized for the largest block, the view describes the memory that `input` points
        // into, and the segments keep to taps inside the image.
        unsafe {
            let view = self.enter(&block, group, channels.clone());
            for start in (0..words).step_by(blocking.depth) {
                let depth = start..words.min(start + blocking.depth);
                let input = match blocking.operand.access {
                    Access::InPlace => self.source.at(block.0[0].start, 0, channels.start),
                    Access::Window => self.buffer.as_ptr(),
                    Access::Im2col => {
                        blocking.operand.copy_im2col(
                            problem,
                            &self.source,
                            (&block, &view),
                            (channels.clone(), &depth),
                            self.buffer,
                        );
                        self.buffer.as_ptr().wrapping_sub(4 * start)
                    }
                };
                let last = depth.end == words;
                let pass = Pass {
                    input,
                    matrix: group,
                    columns: columns.clone(),
                    ahead: if last {
                        columns.len() * words - start * width.min(columns.len())
                    } else {
                        depth.len() * width
                    } as isize,
                    initial: if start == 0 { std::ptr::null() } else { sums },
                    initial_pitch: pitch,
                    sums,
                    pitch,
                    sink: (last && fused).then_some(sink),
                };
                if portable {
                    self.multiply_portably(&pass, block.pixels(), &view, depth)
                } else {
                    self.multiply(&pass, &view, depth)
                }
            }
            if !fused {
                let first = group * problem.filters;
                block.finish(problem, sink, sums, pitch, first + columns.start..first + columns.end);
            }
        }
    }

    /// Arranges the rows and copies the window, unless the task before did.
    unsafe fn enter(&mut self, block: &Block, group: usize, channels: Range<usize>) -> View {
        let Gemm { problem, blocking, .. } = self.gemm;
        let (view, staged) = match self.current.take() {
            Some((current, view, staged)) if current == *block => (view, Some(staged)),
            _ => {
                let view = blocking.operand.view(problem, &self.source, block, blocking.depth);
                self.strips.arrange(problem, block, &view);
                (view, None)
            }
        };
        if blocking.operand.access == Access::Window && staged != Some(group) {
            // SAFETY: passed on from the caller.
            unsafe { blocking.operand.copy_window(problem, &self.source, block, channels, self.buffer) };
        }
        self.current = Some((block.clone(), view, group));
        view
    }

    unsafe fn multiply(&mut self, pass: &Pass<'_>, view: &View, depth: Range<usize>) {
        let (Gemm { problem, packed, .. }, input_zero) = (self.gemm, self.job.bytes.zero);
        let zero_points = packed.zero_points.as_ref().filter(|tables| tables.matter(input_zero, depth.start == 0));
        for (regions, rows) in self.strips.iter() {
            let (segments, mut pass) = (self.segmenter.cut(regions, view, &depth), pass.clone());
            // SAFETY: passed on from the caller.
            unsafe {
                if let Some(zero_points) = zero_points {
                    let (pass, shared) = (&mut pass, &mut *self.shared_sums);
                    dispatch(problem.isa, Seed { zero_points, input_zero, pass, regions, rows, segments, shared });
                }
                let resumes_in_place = pass.initial == pass.sums && pass.sink.is_none();
                if !(segments.is_empty() && resumes_in_place) {
                    packed.product.multiply(&pass, rows, segments);
                }
            }
        }
    }

    /// Hands an im2col block to `matrixmultiply`, panel by panel.
    unsafe fn multiply_portably(&self, pass: &Pass<'_>, rows: usize, view: &View, depth: Range<usize>) {
        let (panels, keep) = (&self.gemm.packed.product.panels, if pass.initial.is_null() { 0.0 } else { 1.0 });
        for column in pass.columns.clone().step_by(panels.shape().width()) {
            let width = panels.width_at(column);
            let weights = panels.as_slice()[panels.offset(pass.matrix, column) + depth.start * width..].as_ptr();
            let (input, sums) = (self.buffer.as_ptr().cast(), pass.sums.wrapping_add(column - pass.columns.start));
            let [input_pitch, weight_pitch, pitch] =
                [view.output_steps[3] / 4, width, pass.pitch].map(|words| words as isize);
            // SAFETY: the three matrices lie in the buffer, the panel and the sums. With a beta of 0, C is not read.
            unsafe {
                matrixmultiply::sgemm(
                    rows,
                    depth.len(),
                    width,
                    1.0,
                    input,
                    input_pitch,
                    1,
                    weights,
                    weight_pitch,
                    1,
                    keep,
                    sums,
                    pitch,
                    1,
                );
            }
        }
    }
}
