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

use super::filters::Filters;
use super::{Job, Method, Problem};
use crate::blocks::{Block, Split, Task};
use crate::kernel::{Operands, Segment};
use crate::product::Pass;
use crate::workspace::Scratch;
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

    fn cycles(&self) -> f64 {
        // Each word of depth costs half a cycle for a vector of columns, and finishing the vector about as much as 8.
        let (problem, product) = (&self.problem, &self.packed.product);
        let vectors = problem.groups * problem.filters.div_ceil(product.kernels.lanes);
        problem.output_pixels() as f64 * vectors as f64 * (product.panels.depth() + 8) as f64 / 2.0
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        self.blocking.split(&self.problem, batch, self.packed.product.width(), threads)
    }

    unsafe fn work(&self, job: &Job, scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let mut worker = Worker::new(self, job, scratch);
        for (block, group, columns) in tasks {
            // SAFETY: passed on from the caller.
            unsafe { worker.run(block, group, columns) };
        }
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
    /// The block that `strips` holds, and the first channel of the window in `buffer`.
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
        let words = packed.product.panels.depth();
        let channels = group * problem.channels..(group + 1) * problem.channels;
        let portable = (problem.isa, packed.operands) == (Isa::Portable, Operands::Floats);
        let fused = !portable && sink.channels_last() && sink.finishing.is_fused();
        let [image, z, y, x] = block.0.clone().map(|range| range.start);
        let from_block = sink.skip(image, problem.grid.pixel([z, y, x]), 0);
        let (sums, pitch) = (self.sums.as_mut_ptr(), self.shared_sums.len());
        // SAFETY: the scratch was sized for the largest block, the view describes the memory that `input` points
        // into, and the segments keep to taps inside the image.
        unsafe {
            let view = self.enter(&block, channels.clone());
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
                let next = if last {
                    (group, columns.end, 0..blocking.depth)
                } else {
                    (group, columns.start, depth.end..depth.end + depth.len())
                };
                let pass = Pass {
                    next: Some(next),
                    initial: if start == 0 { std::ptr::null() } else { sums },
                    sink: (last && fused).then_some(&from_block),
                    ..Pass::new(input.wrapping_add(view.origin), group, columns.clone(), sums, pitch)
                };
                if portable {
                    self.multiply_portably(&pass, block.pixels(), &view, depth)
                } else {
                    self.multiply(&pass, &view, depth)
                }
            }
            if !fused {
                let first = group * problem.filters;
                self.job.finish_block(&problem.grid, &block, sums, pitch, first + columns.start..first + columns.end);
            }
        }
    }

    /// Arranges the rows and copies the window, unless the task before did.
    unsafe fn enter(&mut self, block: &Block, channels: Range<usize>) -> View {
        let (Gemm { problem, blocking, .. }, wanted) = (self.gemm, channels.start);
        let (view, staged) = match self.current.take() {
            Some((current, view, staged)) if current == *block => (view, Some(staged)),
            _ => {
                let view = blocking.operand.view(problem, &self.source, block, blocking.depth);
                self.strips.arrange(problem, block, &view);
                (view, None)
            }
        };
        if blocking.operand.access == Access::Window && staged != Some(wanted) {
            // SAFETY: passed on from the caller.
            unsafe { blocking.operand.copy_window(problem, &self.source, block, channels, self.buffer) };
        }
        self.current = Some((block.clone(), view, wanted));
        view
    }

    unsafe fn multiply(&mut self, pass: &Pass<'_>, view: &View, depth: Range<usize>) {
        let (Gemm { problem, packed, .. }, input_zero) = (self.gemm, self.job.bytes.zero);
        let zero_points = packed.zero_points.as_ref().filter(|tables| tables.matter(input_zero, depth.start == 0));
        for (regions, rows) in self.strips.iter() {
            let (segments, mut pass) = (self.segmenter.cut(regions, view, &depth), pass.clone());
            // The border has too few tiles to spread a fetch over.
            pass.next.take_if(|_| 4 * rows.len() < self.strips.rows());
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
