//! Depthwise layers and narrow groups, with the output channels of several groups in the lanes.
//!
//! A group of few channels cannot fill a vector, and joining groups with zero weights would let a NaN cross between
//! them. So each lane gets the input of its own group. In a plain depthwise layer the channels lie that way already;
//! otherwise each load is permuted. The kernel finds its pixels through a table, in which padding points at a pixel of
//! zero points.

mod image;
mod lanes;
mod stack;
mod tile;

use std::ops::Range;
use std::sync::Arc;

use conv_pack::axis::{Axis, Span};
use conv_pack::convert::Conversion;
use conv_pack::simd::{MAX_LANES, dispatch};
use conv_pack::source::{Rows, Source};
use conv_pack::{Format, Layout, Result};

use super::filters::Filters;
use super::{Job, Method, Problem};
use crate::blocks::{Block, Blocks, Cuts, Split, Task, largest_box};
use crate::workspace::{Scratch, spread_pitch};
use image::{Image, Table, within};
pub use lanes::Lanes;
use lanes::Packed;
use stack::Stack;
pub use tile::PIXELS;
use tile::{Kernel, MAX_TAPS, Slide, Sweep};

/// The most taps of a filter and the most memory for copies of the input, which together bound the scratch.
const MAX_FILTER: usize = 4096;
const COPY_BYTES: usize = 1 << 20;
/// Rows of weights in a task, which stay in the second-level cache. Long stretches of each pixel are read fastest.
const WEIGHT_ROWS: usize = 4096;
/// The vectors of a task that copies its input, and the tiles of all vectors of any task.
const COPIED_VECTORS: usize = 8;
const TILES: usize = 1024;

#[derive(Debug)]
pub struct Groups {
    problem: Problem,
    packed: Arc<Packed>,
    kernels: [Kernel; 2],
    /// Those of the filter's first line, and the step between the taps of each.
    slides: Vec<Slide>,
    tap_step: usize,
    /// The largest block, with its width in tiles, and the most vectors of a task.
    extent: [usize; 4],
    vectors: usize,
}

fn in_place(problem: &Problem, lanes: &Lanes) -> bool {
    matches!(problem.input, Format::F32 | Format::U8)
        && problem.layout == Layout::Nhwc
        && lanes.all_words >= lanes.lanes
}

fn in_pixels([images, depth, height, tiles]: [usize; 4]) -> [usize; 4] {
    [images, depth, height, tiles * PIXELS]
}

fn pixel_bytes(lanes: &Lanes, vectors: usize) -> usize {
    spread_pitch(lanes.most_loaded(vectors) * lanes.word_bytes)
}

/// The window of a block, and its stacked copy.
fn copy_bytes(problem: &Problem, lanes: &Lanes, extent: [usize; 4], vectors: usize) -> [usize; 2] {
    let extent = in_pixels(extent);
    let pixels = if in_place(problem, lanes) { 0 } else { problem.window_pixels(extent) };
    let stack =
        if lanes.copies_stacks() { Stack::bytes(&problem.axes, [extent[2], extent[3]], lanes, vectors) } else { 0 };
    [pixels.saturating_mul(pixel_bytes(lanes, vectors)), stack]
}

fn fits(problem: &Problem, lanes: &Lanes, extent: [usize; 4], vectors: usize) -> bool {
    let [window, stack] = copy_bytes(problem, lanes, extent, vectors);
    window.saturating_add(stack) <= COPY_BYTES
}

impl Groups {
    /// Whether the groups are narrow, and the scratch stays within its bound.
    pub fn can_do(problem: &Problem) -> bool {
        let serves = |bytes| Lanes::of(problem, bytes).is_some_and(|lanes| fits(problem, &lanes, [1; 4], 1));
        problem.groups > 1 && problem.taps() <= MAX_FILTER && serves(false) && serves(true)
    }

    pub fn new(problem: &Problem, filters: &Filters<'_>) -> Result<Groups> {
        let packed = filters.packed([0; 2], || Packed::new(problem, filters))?;
        let (problem, lanes) = (problem.flattened(), &packed.lanes);
        let (slides, tap_step) = Self::slides(&problem.axes[2]);

        let [_, height, width] = problem.output_size();
        let copies = !in_place(&problem, lanes) || lanes.copies_stacks();
        let most =
            (WEIGHT_ROWS / packed.rows).clamp(1, if copies { COPIED_VECTORS } else { TILES / 4 }).min(lanes.vectors);
        let vectors = (1..=most).rev().find(|&vectors| fits(&problem, lanes, [1; 4], vectors)).unwrap_or(1);
        let whole = [1, 1, height, width.div_ceil(PIXELS)];
        let extent = largest_box(whole, [0, 0, 1, 4], |extent| {
            extent[2].saturating_mul(extent[3] * vectors) <= TILES && fits(&problem, lanes, extent, vectors)
        });
        Ok(Groups { problem, kernels: tile::kernels(problem.isa, lanes), packed, slides, tap_step, extent, vectors })
    }

    /// Taps share their inputs if a whole number of them makes a stride.
    pub fn slides(axis: &Axis) -> (Vec<Slide>, usize) {
        let period = if axis.stride.is_multiple_of(axis.dilation) { axis.stride / axis.dilation } else { axis.kernel };
        let period = period.min(axis.kernel);
        let of_phase = |phase: usize| {
            let taps = (axis.kernel - phase).div_ceil(period);
            let count = taps.div_ceil(MAX_TAPS);
            let parts = (0..count).map(move |index| crate::parallel::part(taps, count, index));
            parts.map(move |part| Slide { first: phase + part.start * period, taps: part.len() })
        };
        ((0..period).flat_map(of_phase).collect(), period)
    }

    /// The most slides and inputs of a tile.
    fn table_size(&self) -> [usize; 2] {
        let lines = self.problem.axes[0].kernel * self.problem.axes[1].kernel;
        [lines * self.slides.len(), lines * self.slides.iter().map(Slide::inputs).sum::<usize>() + Slide::MAX_INPUTS]
    }

    /// The rows of a block's sums, and the words in each.
    fn sums_size(&self) -> [usize; 2] {
        let lanes = &self.packed.lanes;
        let words = ((self.vectors - 1) * lanes.columns + lanes.lanes).next_multiple_of(MAX_LANES);
        [in_pixels(self.extent).iter().product(), spread_pitch(4 * words) / 4]
    }

    /// A pixel of padding, and the copies.
    fn buffer_bytes(&self) -> [usize; 3] {
        let [window, stack] = copy_bytes(&self.problem, &self.packed.lanes, self.extent, self.vectors);
        [pixel_bytes(&self.packed.lanes, self.vectors), window, stack]
    }
}

impl Method for Groups {
    fn weight_bytes(&self) -> usize {
        self.packed.weights.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        let ([slides, inputs], [rows, pitch]) = (self.table_size(), self.sums_size());
        let tables = Scratch::bytes::<Slide>(slides) + Scratch::bytes::<usize>(inputs);
        let buffers: usize = self.buffer_bytes().map(Scratch::bytes::<u8>).iter().sum();
        tables + buffers + Scratch::bytes::<f32>(rows * pitch)
    }

    fn cycles(&self) -> f64 {
        self.problem.output_pixels() as f64 * self.packed.lanes.vectors as f64 * (self.packed.rows + 16) as f64 / 2.0
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (problem, [depth, height, width]) = (&self.problem, self.problem.output_size());
        let blocks = Blocks::new(batch, [depth, height, width.div_ceil(PIXELS)], self.extent);
        let cuts = Cuts { tasks_each: 1, tolerance: 0.03, few_rows: 4, columns_per_row: 4 };
        Split::new(blocks, 1, problem.groups * problem.filters, self.packed.lanes.columns, self.vectors)
            .balanced(threads, cuts)
    }

    unsafe fn work(&self, job: &Job, mut scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let ([slides, inputs], [rows, pitch]) = (self.table_size(), self.sums_size());
        let (slides, inputs) = (scratch.take(slides), scratch.take::<usize>(inputs).as_mut_ptr().cast());
        let [padding, window, stack] = self.buffer_bytes().map(|bytes| scratch.take(bytes));
        let (sums, mut source) = (scratch.take(rows * pitch).as_mut_ptr(), job.floats(&self.problem));
        if self.problem.is_integer() {
            source.conversion = Conversion::Bytes(job.bytes);
        }
        padding.fill(source.conversion.padding());
        let skips = self.packed.finite && source.conversion.padding() == 0 && !self.packed.lanes.zipped;
        let table = Table { slides, inputs, skips };
        let mut worker = Worker { plan: self, job, source, table, padding, window, stack, sums };
        for (Block([images, depths, heights, tiles]), _, columns) in tasks {
            let widths = tiles.start * PIXELS..self.problem.axes[2].output.min(tiles.end * PIXELS);
            // SAFETY: passed on from the caller.
            unsafe { worker.run(&Block([images, depths, heights, widths]), columns) };
        }
    }
}

struct Worker<'a> {
    plan: &'a Groups,
    job: &'a Job,
    source: Source,
    table: Table<'a>,
    padding: &'a [u8],
    window: &'a mut [u8],
    stack: &'a mut [u8],
    sums: *mut f32,
}

impl Worker<'_> {
    unsafe fn run(&mut self, block: &Block, columns: Range<usize>) {
        let (Groups { problem, packed, kernels, tap_step, .. }, sink) = (self.plan, &self.job.sink);
        let (lanes, [_, pitch]) = (&packed.lanes, self.plan.sums_size());
        let vectors = columns.start / lanes.columns..columns.end.div_ceil(lanes.columns);
        let middle = lanes.unpermuted().clamp(vectors.start, vectors.end);
        let line_inputs = self.plan.slides.iter().map(Slide::inputs).sum();
        let fused = sink.channels_last() && sink.finishing.is_fused();
        // SAFETY: the scratch was sized for the largest block, and the table points into the image or at the padding.
        unsafe {
            let (mut image, zero) = (self.image(block, &vectors), self.source.conversion.padding());
            if lanes.copies_stacks() {
                let (to, pitch) = (self.stack.as_mut_ptr(), Stack::pitch(lanes, self.plan.vectors));
                image = dispatch(problem.isa, Stack { image: &image, lanes, vectors: &vectors, zero, to, pitch });
            }
            let across = &image.axes[2];
            let inside = across.outputs_reached(0).start..across.outputs_reached(across.kernel - 1).end;
            for (line, [number, z, y]) in block.lines().enumerate() {
                let mut x = 0;
                while x < across.output {
                    let (slides, padded_lines) =
                        self.table.fill(&image, &self.plan.slides, [z - block.0[1].start, y - block.0[2].start, x]);
                    // Tiles that meet no padding share a table.
                    let tiles =
                        if padded_lines || x < inside.start { 1 } else { inside.end.saturating_sub(x) / PIXELS };
                    let pixel = number * problem.grid.pixels + problem.grid.pixel([z, y, block.0[3].start + x]);
                    let mut sweep = Sweep {
                        packed,
                        vectors: 0..0,
                        columns: problem.groups * problem.filters,
                        slides: &self.table.slides[..if lanes.zipped { slides / 3 } else { slides }],
                        line_inputs,
                        tap_step: *tap_step,
                        inputs: self.table.inputs,
                        tiles: tiles.max(1),
                        tile_bytes: (PIXELS * across.stride).wrapping_mul(image.pitch),
                        outputs: PIXELS.min(across.output - x),
                        input_zero: zero,
                        sink: fused.then_some(sink),
                        sums: self.sums.wrapping_sub(columns.start),
                        first: if fused { pixel } else { (line * across.output + x) * pitch },
                        step: if fused { problem.grid.steps[2] } else { pitch },
                    };
                    for (kernel, vectors) in kernels.iter().zip([vectors.start..middle, middle..vectors.end]) {
                        if !vectors.is_empty() {
                            sweep.vectors = vectors;
                            kernel(&sweep);
                        }
                    }
                    x += sweep.tiles * PIXELS;
                }
            }
            if !fused {
                self.job.finish_block(&problem.grid, block, self.sums, pitch, columns);
            }
        }
    }

    /// Copies the window, unless the input can be read in place.
    unsafe fn image(&mut self, block: &Block, vectors: &Range<usize>) -> Image {
        let (Groups { problem, packed, .. }, number) = (self.plan, block.0[0].start);
        let (lanes, words) = (&packed.lanes, packed.lanes.loaded(vectors));
        let before = words.start * lanes.word_bytes;
        let (spans, start, pitch) = if in_place(problem, lanes) {
            let pitch = self.source.strides.pixel * self.source.conversion.stored_bytes();
            (self.source.size.map(|count| Span { first: 0, count, step: 1 }), self.source.at(number, 0, 0), pitch)
        } else {
            let (spans, pitch) = (problem.window(block), pixel_bytes(lanes, self.plan.vectors));
            let bytes = spans.iter().map(|span| span.count).product::<usize>() * pitch;
            let rows = Rows { start: self.window[..bytes].as_mut_ptr(), pitch };
            let channels = words.start * lanes.word_channels..words.end.min(lanes.all_words) * lanes.word_channels;
            if bytes > 0 {
                // SAFETY: `rows` has a row for each pixel of the spans, and the caller vouches for the source.
                unsafe { self.source.window(number, spans, channels, rows) };
            }
            (spans, rows.start.cast_const().wrapping_sub(before), pitch)
        };
        let axes = [0, 1, 2]
            .map(|axis| within(&problem.axes[axis], spans[axis], block.0[axis + 1].start, block.0[axis + 1].len()));
        Image { axes, start, padding: self.padding.as_ptr().wrapping_sub(before), pitch }
    }
}
