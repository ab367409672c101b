//! Hands the kernel the pixels under a block: in place, in a window, or in stacks.

use std::sync::Arc;

use conv_pack::cpu::LINE;
use conv_pack::{Layout, Result, Span, Tensor};

use super::pack::{LaneWeights, NARROW, groups};
use crate::exec::division::Task;
use crate::exec::input::{Input, Reader, Window};
use crate::exec::output_box::{OutputBox, largest_box};
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, spread_pitch};
use crate::exec::split::{Columns, Cuts, Split};
use crate::kernel::depthwise::{
    Image, Lanes, PIXELS, Slider, Table, TableSize, Target, stack, stack_bytes, within,
};
use crate::kernel::word::{InputType, Word};
use crate::layer::check::Part;
use crate::layer::problem::{PARTIAL_SUM_TERMS, Problem};

/// The most memory for copies of the input.
const COPY_BYTES: usize = 1 << 20;
/// Rows of weights in a task, which stay in the second-level cache. Long stretches of each pixel
/// are read fastest.
const WEIGHT_ROWS: usize = 4096;
/// The most tiles of a task, over all its vectors.
const TILES: usize = 1024;
/// The most vectors of a task that copies its input, and of one that reads it in place.
const COPIED_VECTORS: usize = 8;
const UNCOPIED_VECTORS: usize = TILES / 4;

#[derive(Debug)]
pub struct Depthwise {
    problem: Problem,
    weights: Arc<LaneWeights>,
    slider: Slider,
    /// The largest block, with its width in tiles, and the most vectors of a task.
    extent: [usize; 4],
    vectors: usize,
}

struct Buffers<'a> {
    /// The addresses of one tile's inputs.
    table: Table<'a>,
    /// One pixel of padding.
    padding: &'a mut [u8],
    window: &'a mut [u8],
    stacks: &'a mut [u8],
    sums: &'a mut [u8],
}

/// The kernel reads integers as the bytes that they are, and widens them itself.
fn stored_type(problem: &Problem, lanes: &Lanes) -> InputType {
    if lanes.word == Word::Shorts {
        InputType::U8
    } else {
        lanes.word.input_type(&problem.cpu)
    }
}

/// Whether no block needs a window.
pub fn in_place(problem: &Problem, lanes: &Lanes) -> bool {
    let channels = problem.groups * problem.channels;
    let stored =
        lanes.half.is_some() || problem.is_stored_as(stored_type(problem, lanes), channels);
    stored
        && lanes.all_words >= lanes.lanes
        && (problem.margins.is_none() || !lanes.copies_stacks())
}

fn in_pixels([images, depth, height, tiles]: [usize; 4]) -> [usize; 4] {
    [images, depth, height, tiles * PIXELS]
}

/// The bytes from pixel to pixel in a window.
fn window_pitch(lanes: &Lanes, vectors: usize) -> usize {
    spread_pitch(lanes.most_loaded(vectors) * lanes.word_bytes)
}

/// The bytes from pixel to pixel in stacks.
fn stack_pitch(lanes: &Lanes, vectors: usize) -> usize {
    spread_pitch(size_of::<u32>() * lanes.lanes * vectors)
}

/// The memory for the window of a block whose width is given in tiles.
fn window_bytes(problem: &Problem, lanes: &Lanes, extent: [usize; 4], vectors: usize) -> usize {
    let pixels = if in_place(problem, lanes) {
        0
    } else {
        problem.window_pixels(in_pixels(extent))
    };
    pixels.saturating_mul(window_pitch(lanes, vectors))
}

/// The memory for the stacks of a block whose width is given in tiles.
fn stacks_bytes(problem: &Problem, lanes: &Lanes, extent: [usize; 4], vectors: usize) -> usize {
    let [_, _, height, width] = in_pixels(extent);
    if lanes.copies_stacks() {
        stack_bytes(&problem.axes, height, width, stack_pitch(lanes, vectors))
    } else {
        0
    }
}

/// Whether the copies of a block, whose width is given in tiles, stay within their bound.
pub fn fits(problem: &Problem, lanes: &Lanes, extent: [usize; 4], vectors: usize) -> bool {
    let window = window_bytes(problem, lanes, extent, vectors);
    window.saturating_add(stacks_bytes(problem, lanes, extent, vectors)) <= COPY_BYTES
}

impl Depthwise {
    pub fn new(part: &Part<'_>) -> Result<Depthwise> {
        Ok(Depthwise::with_weights(
            &part.problem,
            LaneWeights::of(part)?,
        ))
    }

    fn with_weights(problem: &Problem, weights: Arc<LaneWeights>) -> Depthwise {
        let problem = problem.flattened();
        let partial_sum_terms = problem.has_long_sums().then_some(PARTIAL_SUM_TERMS);
        let slider = Slider::new(
            problem.cpu,
            groups(&problem, weights.integers),
            partial_sum_terms,
        )
        .expect(NARROW);
        let lanes = slider.lanes();
        let [_, height, width] = problem.output_size();
        let copies = !in_place(&problem, lanes) || lanes.copies_stacks();
        let most = (WEIGHT_ROWS / lanes.rows)
            .clamp(
                1,
                if copies {
                    COPIED_VECTORS
                } else {
                    UNCOPIED_VECTORS
                },
            )
            .min(lanes.vectors);
        let vectors = (1..=most)
            .rev()
            .find(|&vectors| fits(&problem, lanes, [1; 4], vectors))
            .unwrap_or(1);
        let extent = largest_box(
            [1, 1, height, width.div_ceil(PIXELS)],
            [0, 0, 1, 4],
            |extent| {
                extent[2].saturating_mul(extent[3] * vectors) <= TILES
                    && fits(&problem, lanes, extent, vectors)
            },
        );
        Depthwise {
            problem,
            weights,
            slider,
            extent,
            vectors,
        }
    }

    /// How many of a block's lines need no copy. If a pixel is shorter than a vector, a load goes
    /// on into the next ones. Such a load does no harm, except at the end of the input.
    fn lines_in_place(&self, tensor: &Tensor<'_>, block: &OutputBox) -> usize {
        let problem = &self.problem;
        let lanes = self.slider.lanes();
        let height = block.along[1].len();
        if in_place(problem, lanes) {
            return height;
        }
        if !problem.lies_as(
            stored_type(problem, lanes),
            problem.groups * problem.channels,
        ) {
            return 0;
        }
        let has_room = |lines: &usize| {
            let [z, y, x] = block
                .lines(&(0..*lines))
                .window(&problem.axes)
                .map(|span| span.at(span.count.max(1) - 1));
            let last = tensor
                .line_start([z, y])
                .and_then(|line| tensor.from(block.images.start, line.wrapping_add_signed(x), 0));
            last.is_some_and(|rest| rest.len() >= lanes.lanes * lanes.word_bytes)
        };
        (1..=height).rev().find(has_room).unwrap_or(0)
    }

    /// The words from one pixel's sums to the next.
    fn sums_pitch(&self) -> usize {
        let lanes = self.slider.lanes();
        let word_bytes = self.problem.cpu.word_bytes;
        let words = (self.vectors - 1) * lanes.columns + lanes.lanes;
        spread_pitch((words * word_bytes).next_multiple_of(LINE)) / word_bytes
    }

    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> Buffers<'a> {
        let Depthwise {
            ref problem,
            extent,
            vectors,
            ..
        } = *self;
        let lanes = self.slider.lanes();
        let TableSize { slides, inputs } = self.slider.table_size();
        let table = Table {
            slides: scratch.take(slides),
            inputs: scratch.take(inputs),
            skips: false,
        };
        let pixels: usize = in_pixels(extent).iter().product();
        Buffers {
            table,
            padding: scratch.take(window_pitch(lanes, vectors)),
            window: scratch.take(window_bytes(problem, lanes, extent, vectors)),
            stacks: scratch.take(stacks_bytes(problem, lanes, extent, vectors)),
            sums: scratch.take(pixels * self.sums_pitch() * problem.cpu.word_bytes),
        }
    }
}

impl Runner for Depthwise {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(Depthwise::with_weights(problem, self.weights.clone()))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.words.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let problem = &self.problem;
        let width = self.slider.lanes().columns;
        let columns = Columns {
            groups: 1,
            count: problem.groups * problem.filters,
            width,
            panels: self.vectors,
        };
        // Threads take cache lines from each other if they share a pixel's channels, or a plane's
        // pixels.
        let columns_per_row = if problem.layout == Layout::Nhwc {
            20
        } else {
            2
        };
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.03,
            few_rows: 4,
            columns_per_row,
        };
        // Where a pixel ends within a line, both would write to it.
        let shares_lines = !(columns.count * problem.input.bytes()).is_multiple_of(LINE)
            && problem.layout == Layout::Nhwc;
        let by_rows = Cuts {
            tolerance: 0.15,
            few_rows: 1,
            columns_per_row: usize::MAX,
            ..cuts
        };
        let cuts = if shares_lines { by_rows } else { cuts };
        Split::of_boxes(
            batch,
            problem.output_size(),
            in_pixels(self.extent),
            PIXELS,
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
        let problem = &self.problem;
        let lanes = self.slider.lanes();
        let Buffers {
            mut table,
            padding,
            window,
            stacks,
            sums,
        } = self.buffers(scratch);
        let tensor = input.tensor(problem, stored_type(problem, lanes));
        let margins = problem
            .margins
            .as_ref()
            .filter(|_| in_place(problem, lanes));
        let mut reader = Reader::new(
            if margins.is_some() {
                tensor.without_margins()
            } else {
                tensor
            },
            window,
        );
        let window_pitch = window_pitch(lanes, self.vectors);
        let stack_pitch = stack_pitch(lanes, self.vectors);
        let zero = tensor.conversion.padding();
        padding.fill(zero);
        table.skips = self.weights.finite && zero == 0 && !lanes.zipped;
        for task in tasks {
            let columns = task.columns();
            let vectors = columns.start / lanes.columns..columns.end.div_ceil(lanes.columns);
            let words = lanes.loaded(&vectors);
            let channels = words.start * lanes.word_channels
                ..words.end.min(lanes.all_words) * lanes.word_channels;
            let weights = &self.weights.words.as_slice()
                [vectors.start * lanes.rows * lanes.lanes * problem.cpu.word_bytes..];
            let uncopied = self.lines_in_place(&tensor, task.block());
            let height = task.block().along[1].len();
            for (lines, pitch) in [(0..uncopied, None), (uncopied..height, Some(window_pitch))] {
                if lines.is_empty() {
                    continue;
                }
                let block = task.block().lines(&lines);
                // Margins may show any pixel.
                let spans = match margins {
                    Some(_) => problem.axes.map(|axis| Span::all(axis.input)),
                    None => block.window(&problem.axes),
                };
                let Window { data, steps, .. } =
                    reader.read(block.images, spans, channels.clone(), pitch);
                let axes = [0, 1, 2].map(|axis| {
                    within(
                        &problem.axes[axis],
                        spans[axis],
                        block.along[axis].start,
                        block.along[axis].len(),
                    )
                });
                let mut image = Image {
                    axes,
                    margins,
                    data,
                    steps: [1, 2, 3].map(|axis| steps[axis]),
                    padding,
                };
                if lanes.copies_stacks() {
                    image = stack(problem.cpu, lanes, &image, &vectors, stacks, stack_pitch);
                }
                let area = task
                    .output()
                    .along(1, lines)
                    .area()
                    .expect("a problem of one phase lies inside the output");
                area.filled_by(&mut |area| {
                    let to = Target {
                        area,
                        sums,
                        pitch: self.sums_pitch(),
                    };
                    self.slider
                        .convolve(&image, weights, vectors.clone(), &mut table, to)
                });
            }
        }
    }
}
