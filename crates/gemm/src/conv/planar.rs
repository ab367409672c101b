//! Point-wise layers on channels-first floats, as a product with the roles swapped: the weights are broadcast, and the
//! pixels lie in the lanes. Nothing is transposed, which would cost more than the arithmetic of a few channels.
//!
//! The bias is one more step of the depth, against a row of ones. That rounds as adding it does, so the bits are those
//! of the usual product.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::axis::{Axis, Span};
use conv_pack::buffer::zeros;
use conv_pack::source::{Rows, Source, Strides};
use conv_pack::{Isa, Layout, PanelShape, Result};

use super::filters::Filters;
use super::{Grid, Job, Method, Problem};
use crate::blocks::{Blocks, Cuts, Split, Task};
use crate::kernel::{Kernels, MAX_DEPTH, Operands, Prefetch, Row, Segment, Strip, ZEROS};
use crate::sink::Line;
use crate::workspace::{Scratch, spread_pitch};

/// The words of input in a block, unless one panel has more, and the most pixels.
const INPUT_WORDS: usize = 32 << 10;
const MAX_PIXELS: usize = 512;
/// The most weights and filters of a task.
const WEIGHT_WORDS: usize = 64 << 10;
const MAX_FILTERS: usize = 256;
/// The depth is never cut, so this bounds the scratch.
const MAX_CHANNELS: usize = 2048;

const _: () = assert!(MAX_PIXELS < MAX_DEPTH, "the zeros stand in for the bias of each pixel");

/// `[group][filter][channel]`.
#[derive(Debug)]
struct Packed(Vec<f32>);

#[derive(Debug)]
pub struct Planar {
    problem: Problem,
    weights: Arc<Packed>,
    kernels: &'static Kernels,
    shape: PanelShape,
    /// The most pixels and filters of a task.
    pixels: usize,
    filters: usize,
}

impl Planar {
    pub fn can_do(problem: &Problem) -> bool {
        let point_wise = problem.axes.iter().all(Axis::is_identity) && problem.grid == Grid::dense(&problem.axes);
        let planes = problem.layout == Layout::Nchw && problem.output_pixels() > 1;
        point_wise
            && planes
            && !problem.is_integer()
            && problem.isa != Isa::Portable
            && problem.channels <= MAX_CHANNELS
    }

    pub fn new(problem: &Problem, filters: &Filters<'_>) -> Result<Planar> {
        let weights = filters.packed([0; 2], || {
            let mut packed = zeros(problem.groups * problem.filters * problem.channels)?;
            let all = filters.each().flat_map(|(group, filter)| filters.of(group, filter));
            packed.iter_mut().zip(all).for_each(|(slot, weight)| *slot = weight);
            Ok(Packed(packed))
        })?;
        let (kernels, depth) = (Kernels::of(problem.isa, Operands::Floats), problem.channels + 1);
        let shape = kernels.shape(problem.output_pixels());
        let pixels = ((INPUT_WORDS / depth).min(MAX_PIXELS) / shape.width()).max(1) * shape.width();
        let filters = (WEIGHT_WORDS / depth).min(MAX_FILTERS).min(problem.filters);
        Ok(Planar { problem: *problem, weights, kernels, shape, pixels, filters })
    }

    /// The words from one filter's row to the next.
    fn pitch(&self) -> usize {
        spread_pitch(4 * (self.problem.channels + 1)) / 4
    }

    /// The words of a task's weights, input and sums.
    fn buffers(&self) -> [usize; 3] {
        [self.filters * self.pitch(), (self.problem.channels + 1) * self.pixels, self.filters * self.pixels]
    }

    /// Copies the weights of some output channels, each row with its bias at the end.
    unsafe fn copy_weights(&self, job: &Job, outputs: Range<usize>, to: &mut [f32]) {
        let channels = self.problem.channels;
        for (output, row) in outputs.zip(to.chunks_mut(self.pitch())) {
            row[..channels].copy_from_slice(&self.weights.0[output * channels..][..channels]);
            // SAFETY: the sink has a bias for each output channel.
            row[channels] = unsafe { *job.sink.bias.add(output) };
        }
    }

    /// Copies some pixels of a group into panels, each with a row of ones at the end.
    unsafe fn copy_input(&self, source: &Source, image: usize, group: usize, pixels: &Range<usize>, to: &mut [f32]) {
        let (channels, width) = (self.problem.channels, self.shape.width());
        let span = Span { first: 0, count: channels, step: 1 };
        for (first, panel) in pixels.clone().step_by(width).zip(to.chunks_mut((channels + 1) * width)) {
            let pixels = first..pixels.end.min(first + width);
            let width = pixels.len().next_multiple_of(self.shape.lanes);
            panel[channels * width..][..width].fill(1.0);
            let rows = Rows { start: panel.as_mut_ptr().cast(), pitch: 4 * width };
            // SAFETY: the panel has a row for each channel, and the caller vouches for the source.
            unsafe { source.line(image, Some(group * channels), span, channels, &pixels, rows) };
        }
    }
}

/// The strides under which a tensor's channels count as pixels, and its pixels as channels.
fn swapped(strides: Strides) -> Strides {
    Strides { pixel: strides.channel, channel: strides.pixel, ..strides }
}

impl Method for Planar {
    fn weight_bytes(&self) -> usize {
        size_of_val(&self.weights.0[..])
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::bytes::<Row>(self.filters) + self.buffers().map(Scratch::bytes::<f32>).iter().sum::<usize>()
    }

    fn cycles(&self) -> f64 {
        let (problem, vectors) = (&self.problem, self.problem.output_pixels().div_ceil(self.shape.lanes));
        vectors as f64 * (problem.groups * problem.filters) as f64 * (problem.channels + 8) as f64 / 2.0
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (problem, lanes) = (&self.problem, self.shape.lanes);
        let size = [1, 1, problem.output_pixels().div_ceil(lanes)];
        let cuts = Cuts { tasks_each: 1, tolerance: 0.03, few_rows: self.shape.vectors, columns_per_row: lanes };
        Split::new(
            Blocks::new(batch, size, [1, 1, 1, self.pixels / lanes]),
            problem.groups,
            problem.filters,
            1,
            self.filters,
        )
        .balanced(threads, cuts)
    }

    unsafe fn work(&self, job: &Job, mut scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let (problem, rows) = (&self.problem, scratch.take::<Row>(self.filters));
        let [weights, input, sums] = self.buffers().map(|words| scratch.take::<f32>(words));
        for (slot, row) in rows.iter_mut().enumerate() {
            *row = Row { input: 4 * slot * self.pitch(), pixel: slot, slot };
        }
        let source = Source { strides: swapped(job.strides), ..job.floats(problem) };
        let (depth, lanes) = (problem.channels + 1, self.shape.lanes);
        let (mut held_weights, mut held_input) = (0..0, None);
        for (block, group, filters) in tasks {
            let (image, vectors) = (block.0[0].start, &block.0[3]);
            let pixels = vectors.start * lanes..problem.output_pixels().min(vectors.end * lanes);
            let outputs = group * problem.filters + filters.start..group * problem.filters + filters.end;
            let mut sink = job.sink.skip(image, pixels.start, outputs.start);
            (sink.strides, sink.residual_strides, sink.bias) =
                (swapped(sink.strides), swapped(sink.residual_strides), ZEROS.as_ptr());
            let fused = sink.channels_last();
            // SAFETY: the buffers were sized for the largest task, and the zeros are longer than its pixels. The caller
            // vouches for the tensors.
            unsafe {
                if std::mem::replace(&mut held_weights, outputs.clone()) != outputs {
                    self.copy_weights(job, outputs.clone(), weights);
                }
                if held_input.replace((image, pixels.start, group)) != Some((image, pixels.start, group)) {
                    self.copy_input(&source, image, group, &pixels, input);
                }
                let strip = Strip {
                    input: weights.as_ptr().cast(),
                    rows: &rows[..outputs.len()],
                    segments: &[Segment { input: 0, depth: 0, words: depth as u32, padded_rows: 0 }],
                    weights: input.as_ptr(),
                    panel_stride: depth * self.shape.width(),
                    prefetch: Prefetch::default(),
                    initial: std::ptr::null(),
                    initial_pitch: 0,
                    sums: sums.as_mut_ptr(),
                    pitch: self.pixels,
                    sink: fused.then_some(&sink),
                    channel: 0,
                    columns: pixels.len(),
                };
                self.kernels.multiply(self.shape.vectors, &strip);
                if !fused {
                    let line = Line { image: 0, pixel: 0, step: 1, count: outputs.len(), channels: 0..pixels.len() };
                    sink.finish_rows(sums.as_ptr(), self.pixels, line);
                }
            }
        }
    }
}
