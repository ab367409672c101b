//! Winograd's algorithm for 3x3 filters. Further taps in depth add to the depth of the product.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use conv_pack::axis::Span;
use conv_pack::convert::Conversion;
use conv_pack::simd::{MAX_LANES, dispatch, lanes};
use conv_pack::source::{Rows, Source};
use conv_pack::{Format, Layout, Result};

use super::filters::transformed;
use super::minimal::{Forward, Inverse, MAX_SIZE, Planes};
use super::plane_stride;
use super::points::Points;
use super::tiling::{TileRun, Tiling};
use crate::blocks::{Cuts, Split, Task};
use crate::conv::filters::Filters;
use crate::conv::{Job, Method, Problem};
use crate::finish::Finishing;
use crate::kernel::{Row, Segment, ZEROS};
use crate::product::{Pass, Product};
use crate::sink::Sink;
use crate::workspace::Scratch;

/// The most memory for the transformed inputs and products of a block.
const BLOCK_BYTES: usize = 3700 << 10;
/// Up to this many words of channels are transformed once for all filters.
const WHOLE_DEPTH: usize = 512;
/// Words of each pixel that are copied or finished at a time, and the longest run of tiles that they are for.
const STAGED_WORDS: usize = 64;
const STAGED_TILES: usize = 16;
const STAGE_WORDS: usize = MAX_SIZE * (STAGED_TILES * (MAX_SIZE - 2) + 2) * STAGED_WORDS;

/// Runs a transform in the tiles' size, on floats or on this type of integer.
macro_rules! transform {
    ($tiling:expr, $integer:ty, $routine:ident { $($fields:tt)* }) => {
        transform!(@ $tiling, $routine, { $($fields)*, number: PhantomData },
            false f32, 4; false f32, 6; false f32, 8; true $integer, 4; true $integer, 6;)
    };
    (@ $tiling:expr, $routine:ident, $fields:tt, $($exact:literal $number:ty, $size:literal;)*) => {
        match ($tiling.problem.is_integer(), $tiling.size[0]) {
            $(($exact, $size) => dispatch($tiling.problem.isa, $routine::<$number, $size> $fields),)*
            (_, size) => unreachable!("no tile has size {size}"),
        }
    };
}

fn channels_per_word(problem: &Problem) -> usize {
    1 + usize::from(problem.is_integer())
}

#[derive(Debug)]
struct Packed(Product);

#[derive(Debug)]
pub struct Winograd {
    tiling: Tiling,
    packed: Arc<Packed>,
    /// The most tiles, words of channels and panels in a block.
    tiles: usize,
    words: usize,
    panels: usize,
}

impl Winograd {
    /// Each tile size, with its largest error over `max|x|` times a filter's Euclidean norm, as measured on inputs of
    /// random sign and with a margin.
    pub const SIZES: [(usize, f64); 3] = [(4, 2e-6), (6, 1.1e-5), (8, 6e-5)];

    /// The largest tile that 16 bits hold.
    pub const MAX_INTEGER_SIZE: usize = 6;

    /// The words that a pixel's channels take.
    pub fn pixel_words(problem: &Problem) -> usize {
        problem.channels.div_ceil(channels_per_word(problem))
    }

    /// Integer sums are exact while their magnitude stays below this.
    pub fn exact_below(size: usize) -> i64 {
        Points::of(size, true).exact_below()
    }

    /// The most tiles, words of channels and columns in a block.
    pub fn block(tiling: &Tiling) -> [usize; 3] {
        let (problem, positions) = (&tiling.problem, tiling.size[0] * tiling.size[1]);
        // When the depth takes several blocks, all of a task's sums have to wait for the last.
        let all = Self::pixel_words(problem);
        let (words, columns) = match problem.axes[0].kernel == 1 && all <= WHOLE_DEPTH {
            true => (all, 64),
            false => (all.min(128), 256),
        };
        let tile_bytes = 4 * positions * (plane_stride(words) + plane_stride(columns.min(problem.filters)));
        // Weights that come from further away are worth using on more tiles.
        let weight_bytes = 4 * positions * problem.axes[0].kernel * all * problem.filters;
        let tiles = if weight_bytes <= 8 << 20 { 18 } else { 60 };
        [(BLOCK_BYTES / tile_bytes).min(tiles), words, columns]
    }

    pub fn new(problem: &Problem, filters: &Filters<'_>, size: usize) -> Result<Winograd> {
        let pack = if problem.is_integer() { transformed::<i16, false> } else { transformed::<f32, false> };
        let basis = || Points::of(size, problem.is_integer()).basis();
        let packed = filters.packed([size, 0], || pack(problem, filters, [basis(), basis()]).map(Packed))?;
        let tiling = Tiling::new(problem, [size; 2]);
        let ([tiles, words, columns], width) = (Self::block(&tiling), packed.0.width());
        Ok(Winograd {
            tiling,
            packed,
            tiles,
            words,
            panels: (columns / width).clamp(1, problem.filters.div_ceil(width)),
        })
    }

    /// The words from tile to tile and from plane to plane, of the transformed inputs and of the products.
    fn strides(&self) -> [[usize; 2]; 2] {
        let columns = self.tiling.problem.filters.min(self.panels * self.packed.0.width());
        [self.words, columns].map(|words| {
            let tile = if words.is_multiple_of(256) { plane_stride(words) } else { words.next_multiple_of(MAX_LANES) };
            [tile, plane_stride(self.tiles * tile)]
        })
    }

    fn positions(&self) -> usize {
        self.tiling.size[0] * self.tiling.size[1]
    }
}

impl Method for Winograd {
    fn weight_bytes(&self) -> usize {
        self.packed.0.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        let [[_, inputs], [_, products]] = self.strides();
        Scratch::bytes::<Row>(self.tiles) + 4 * (self.positions() * (inputs + products) + STAGE_WORDS)
    }

    fn cycles(&self) -> f64 {
        self.tiling.per_image() as f64
            * (self.weight_bytes() / 8 / self.packed.0.kernels.lanes + 8 * self.positions()) as f64
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let cuts = Cuts { tasks_each: 1, tolerance: 0.05, few_rows: 6, columns_per_row: 8 };
        self.tiling.split(batch, self.tiles, self.packed.0.width(), self.panels).balanced(threads, cuts)
    }

    unsafe fn work(&self, job: &Job, mut scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let [inputs, products] = self.strides().map(|[tile, plane]| Planes {
            start: scratch.take::<f32>(self.positions() * plane).as_mut_ptr(),
            plane,
            tile,
        });
        let (rows, stage, mut source) =
            (scratch.take(self.tiles), scratch.take(STAGE_WORDS), job.floats(&self.tiling.problem));
        if self.tiling.problem.is_integer() {
            source.conversion = Conversion::BytesToI16(job.bytes);
        }
        let mut worker = Worker { plan: self, source, sink: &job.sink, inputs, products, rows, stage, held: None };
        for (block, group, columns) in tasks {
            // SAFETY: passed on from the caller.
            unsafe { worker.run(&block.0[3], group, columns) };
        }
    }
}

struct Worker<'a> {
    plan: &'a Winograd,
    source: Source,
    sink: &'a Sink,
    inputs: Planes,
    products: Planes,
    rows: &'a mut [Row],
    stage: &'a mut [f32],
    /// The first tile, depth tap and channel of what `inputs` holds, and how many `rows` that makes.
    held: Option<([usize; 3], usize)>,
}

impl Worker<'_> {
    unsafe fn run(&mut self, tiles: &Range<usize>, group: usize, columns: Range<usize>) {
        let Winograd { tiling, packed, words: step, .. } = self.plan;
        let (problem, product, positions) = (&tiling.problem, &packed.0, self.plan.positions());
        let (depth_axis, products) = (&problem.axes[0], self.products);
        let (all, per_word) = (Winograd::pixel_words(problem), channels_per_word(problem));
        // A tile leaves out the depth taps that fall in the padding, so no tap can be trusted to come first.
        let starts_from_zero = depth_axis.outputs_reached(0) == (0..depth_axis.output);
        // SAFETY: the planes were sized for the largest block, and `rows` lists the tiles that were transformed.
        unsafe {
            if !starts_from_zero {
                products.start.write_bytes(0, positions * products.plane);
            }
            for tap in 0..depth_axis.kernel {
                for first in (0..all).step_by(*step) {
                    let (words, depth) = ((*step).min(all - first), tap * all + first);
                    let channels = (words * per_word).min(problem.channels - first * per_word);
                    let rows = self.transform(tiles, tap, group * problem.channels + first * per_word, channels);
                    let segment = [Segment { input: 0, depth, words: words as u32, padded_rows: 0 }];
                    let last = depth + words == product.panels.depth();
                    let later = if last { (columns.end % problem.filters, 0) } else { (columns.start, depth + words) };
                    for position in (0..positions).filter(|_| rows > 0) {
                        let (matrix, sums) =
                            (group * positions + position, products.start.add(position * products.plane));
                        let (next, (column, start)) = if position + 1 < positions {
                            (matrix + 1, (columns.start, depth))
                        } else {
                            (group * positions, later)
                        };
                        let input = self.inputs.start.add(position * self.inputs.plane).cast();
                        let pass = Pass {
                            next: Some((next, column, start..start + words)),
                            initial: if depth == 0 && starts_from_zero { std::ptr::null() } else { sums },
                            ..Pass::new(input, matrix, columns.clone(), sums, products.tile)
                        };
                        product.multiply(&pass, &self.rows[..rows], &segment);
                    }
                }
            }
            let mut from = products;
            for run in tiling.runs(tiles.clone(), STAGED_TILES) {
                self.transform_back(&run, from, group * problem.filters + columns.start, columns.len());
                from.start = from.start.add(run.tiles * from.tile);
            }
        }
    }

    /// Fills `inputs` and `rows` unless they hold this already, and tells how many rows there are.
    unsafe fn transform(&mut self, tiles: &Range<usize>, tap: usize, channel: usize, channels: usize) -> usize {
        let (tiling, key) = (&self.plan.tiling, [tiles.start, tap, channel]);
        if let Some((_, rows)) = self.held.filter(|(held, _)| *held == key) {
            return rows;
        }
        let (mut rows, mut slot) = (0, 0);
        for run in tiling.runs(tiles.clone(), STAGED_TILES) {
            let spans = tiling.spans(&run, tap);
            if !spans[0].inside(self.source.size[0]).is_empty() {
                let to = Planes { start: self.inputs.start.wrapping_add(rows * self.inputs.tile), ..self.inputs };
                // SAFETY: the planes have room for the block's tiles, and the caller vouches for the source.
                unsafe { self.transform_run(&run, spans, channel..channel + channels, to) };
                for tile in 0..run.tiles {
                    self.rows[rows + tile] = Row { input: 4 * (rows + tile) * to.tile, pixel: 0, slot: slot + tile };
                }
                rows += run.tiles;
            }
            slot += run.tiles;
        }
        self.held = Some((key, rows));
        rows
    }

    unsafe fn transform_run(&mut self, run: &TileRun, spans: [Span; 3], channels: Range<usize>, to: Planes) {
        let (Winograd { tiling, .. }, source) = (self.plan, &self.source);
        let problem = &tiling.problem;
        let whole_vectors = channels.len().is_multiple_of(lanes(problem.isa));
        let in_place = problem.input == Format::F32 && problem.layout == Layout::Nhwc && whole_vectors;
        let inside = [1, 2].map(|axis| spans[axis].inside(source.size[axis]));
        let per_word = channels_per_word(problem);
        let step = if in_place { channels.len() } else { STAGED_WORDS * per_word };
        for first in channels.clone().step_by(step) {
            let count = step.min(channels.end - first);
            let words = count.div_ceil(per_word);
            // The first pixel that is not padding, and the words from row to row and from column to column.
            let (start, steps): (*const f32, [usize; 2]) = if inside.iter().any(Range::is_empty) {
                (ZEROS.as_ptr(), [0; 2])
            } else if in_place {
                let [y, x] = [0, 1].map(|axis| spans[axis + 1].at(inside[axis].start) as usize);
                let pixel = (spans[0].first as usize * source.size[1] + y) * source.size[2] + x;
                let steps = [spans[1].step.wrapping_mul(source.size[2]), spans[2].step];
                (source.at(run.image, pixel, first).cast(), steps.map(|step| step.wrapping_mul(source.strides.pixel)))
            } else {
                let (pitch, clipped) =
                    (words.next_multiple_of(MAX_LANES), [0, 1, 2].map(|axis| spans[axis].clipped(source.size[axis])));
                let rows = Rows { start: self.stage.as_mut_ptr().cast(), pitch: 4 * pitch };
                // SAFETY: the stage holds the largest run, and the caller vouches for the source.
                unsafe { source.window(run.image, clipped, first..first + count, rows) };
                (self.stage.as_ptr(), [inside[1].len() * pitch, pitch])
            };
            let origin = start.wrapping_sub(
                inside[0].start.wrapping_mul(steps[0]).wrapping_add(inside[1].start.wrapping_mul(steps[1])),
            );
            let to = Planes { start: to.start.wrapping_add((first - channels.start) / per_word), ..to };
            let (inside, zeros) = (inside.clone(), ZEROS.as_ptr());
            // SAFETY: whole vectors are readable in the input, the stage and the zeros, and the planes are padded to them.
            unsafe { transform!(tiling, i16, Forward { origin, steps, inside, zeros, tiles: run.tiles, words, to }) }
        }
    }

    unsafe fn transform_back(&mut self, run: &TileRun, from: Planes, channel: usize, columns: usize) {
        let (tiling, outputs) = (&self.plan.tiling, run.outputs);
        let inverse = |from, sink: &Sink, pixel, steps, channel, columns| {
            // SAFETY: the planes are padded to whole vectors, and both calls below give a sink that takes them.
            unsafe { transform!(tiling, i32, Inverse { from, sink, pixel, steps, outputs, channel, columns }) }
        };
        if self.sink.finishing == Finishing::F32
            && self.sink.channels_last()
            && columns.is_multiple_of(lanes(self.sink.isa))
        {
            let (pixel, steps) = tiling.pixels(run);
            return inverse(from, self.sink, run.image * tiling.problem.grid.pixels + pixel, steps, channel, columns);
        }
        let (stage, pitch) = (self.stage.as_mut_ptr(), plane_stride(STAGED_WORDS));
        for first in (0..columns).step_by(STAGED_WORDS) {
            let (count, from) =
                (STAGED_WORDS.min(columns - first), Planes { start: from.start.wrapping_add(first), ..from });
            inverse(from, &Sink::unchanged(self.sink.isa, stage, pitch), 0, [outputs[1], 1], 0, count);
            let channels = channel + first..channel + first + count;
            // SAFETY: the stage now holds these outputs, and the caller vouches for the sink.
            unsafe { tiling.finish(self.sink, run, 0..outputs[0], stage, [pitch, outputs[1] * pitch], channels) };
        }
    }
}
