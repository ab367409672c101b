//! Overlap-save convolution for large filters, with the channels in the lanes.
//!
//! A block of tiles goes through three stages. First every row is transformed. Then, for one column of frequencies at
//! a time and so within the cache, come the transform down the column, a product for each frequency, and the inverse.
//! Last, the rows that hold outputs are transformed back.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::Result;
use conv_pack::simd::{dispatch, lanes};
use conv_pack::source::{Rows, Source};

use super::butterflies::{MAX_POINTS, Points, RowPair, Transform, root};
use super::filters::{Basis, transformed};
use super::plane_stride;
use super::tiling::{TileRun, Tiling};
use crate::blocks::{Cuts, Split, Task};
use crate::conv::filters::Filters;
use crate::conv::{Job, Method, Problem};
use crate::kernel::{Row, Segment};
use crate::product::{Pass, Product};
use crate::sink::Sink;
use crate::workspace::Scratch;

/// The most memory for a block.
const BLOCK_BYTES: usize = 23 << 20;
const MAX_COLUMNS: usize = 256;
/// Channels that are transformed together, so that two rows of them fit the first-level cache.
const BUNDLE: usize = 32;
/// How early a column of spectra is fetched from the last cache.
const BUNDLES_AHEAD: usize = 4;

#[derive(Debug)]
struct Packed(Product);

#[derive(Debug)]
pub struct Fft {
    tiling: Tiling,
    packed: Arc<Packed>,
    /// The most tiles in a block.
    tiles: usize,
}

/// How the row transforms of a block lie within one column of frequencies: by tile, by bundle of channels, by row, and
/// then the real and the imaginary parts.
#[derive(Clone, Copy, Debug)]
struct Spectra {
    /// The channels rounded up to vectors, and those of a bundle.
    padded: usize,
    width: usize,
    rows: usize,
}

impl Spectra {
    fn new(problem: &Problem, channels: usize, rows: usize) -> Spectra {
        let padded = channels.next_multiple_of(lanes(problem.isa));
        Spectra { padded, width: padded.min(BUNDLE), rows }
    }

    fn bundle_words(&self) -> usize {
        self.rows * 2 * self.width
    }

    fn tile_words(&self) -> usize {
        self.padded.div_ceil(self.width) * self.bundle_words()
    }

    /// Each bundle of a tile's first `channels` channels: where it starts, its first channel, and how many it has.
    fn bundles(self, tile: usize, channels: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let bundle = move |(index, first): (usize, usize)| {
            (tile * self.tile_words() + index * self.bundle_words(), first, self.width.min(channels - first))
        };
        (0..channels).step_by(self.width).enumerate().map(bundle)
    }
}

/// The sizes of a block's buffers, in words.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    input: Spectra,
    output: Spectra,
    /// Of one column of frequencies, whose output overwrites its input.
    column: usize,
    /// Of one frequency's operand. Its product overwrites the operand of the frequency before.
    slot: usize,
    total: usize,
}

impl Sizes {
    fn new(tiling: &Tiling, tiles: usize) -> Sizes {
        let (problem, [height, width]) = (&tiling.problem, tiling.size);
        let input = Spectra::new(problem, problem.channels, height);
        let output = Spectra::new(problem, problem.filters.min(MAX_COLUMNS), tiling.outputs[0].next_multiple_of(2));
        // The inverse also writes the rows that hold no output, each bundle's under the next bundle.
        let column =
            plane_stride((tiles * input.tile_words()).max(tiles * output.tile_words() + 2 * height * output.width));
        let slot = plane_stride(tiles * (3 * input.padded).max(2 * output.padded));
        Sizes { input, output, column, slot, total: (width / 2 + 1) * column + (height + 1) * slot + STAGE_WORDS }
    }
}

const STAGE_WORDS: usize = 2 * MAX_POINTS * BUNDLE;

impl Fft {
    pub const SIZES: [usize; 4] = [8, 16, 32, MAX_POINTS];

    pub fn frequencies([height, width]: [usize; 2]) -> usize {
        height * (width / 2 + 1)
    }

    /// The size of the transformed weights.
    pub fn weight_bytes(problem: &Problem, size: [usize; 2]) -> f64 {
        let columns = problem.filters.next_multiple_of(lanes(problem.isa));
        (8 * Self::frequencies(size)) as f64 * (problem.groups * problem.channels) as f64 * columns as f64
    }

    /// The most tiles in a block, which is 0 if not even one fits.
    pub fn block(tiling: &Tiling) -> usize {
        // Weights that come from further away are worth using on more tiles.
        let wanted = if Self::weight_bytes(&tiling.problem, tiling.size) <= 8e6 { 6 } else { 24 };
        (1..=wanted).rev().find(|&tiles| 4 * Sizes::new(tiling, tiles).total <= BLOCK_BYTES).unwrap_or(0)
    }

    pub fn new(problem: &Problem, filters: &Filters<'_>, size: [usize; 2]) -> Result<Fft> {
        // The conjugate makes the product a correlation. The scale undoes the inverse's and the doubled rows'.
        let basis = |axis: usize, count: usize, scale: f64| -> Basis {
            let (points, taps) = (size[axis], problem.axes[axis + 1].kernel);
            let factor = |power: usize| root(power % points, points).map(|part| part * scale / points as f64);
            (0..count).map(|frequency| (0..taps).map(|tap| factor(frequency * tap)).collect()).collect()
        };
        let pack = || {
            transformed::<f32, true>(problem, filters, [basis(0, size[0], 1.0), basis(1, size[1] / 2 + 1, 0.5)])
                .map(Packed)
        };
        let tiling = Tiling::new(problem, size);
        Ok(Fft { tiling, packed: filters.packed(size, pack)?, tiles: Self::block(&tiling) })
    }
}

impl Method for Fft {
    fn weight_bytes(&self) -> usize {
        self.packed.0.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        4 * Sizes::new(&self.tiling, self.tiles).total + Scratch::bytes::<Row>(2 * self.tiles)
    }

    fn cycles(&self) -> f64 {
        let per_tile = self.weight_bytes() / 4 / self.packed.0.kernels.lanes + 40 * Self::frequencies(self.tiling.size);
        self.tiling.per_image() as f64 * per_tile as f64
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let (cuts, width) =
            (Cuts { tasks_each: 1, tolerance: 0.12, few_rows: 1, columns_per_row: 16 }, self.packed.0.width());
        self.tiling.split(batch, self.tiles, width, MAX_COLUMNS / width).balanced(threads, cuts)
    }

    unsafe fn work(&self, job: &Job, mut scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let (sizes, [height, width]) = (Sizes::new(&self.tiling, self.tiles), self.tiling.size);
        let [spectra, slots, stage] = [(width / 2 + 1) * sizes.column, (height + 1) * sizes.slot, STAGE_WORDS]
            .map(|words| scratch.take::<f32>(words).as_mut_ptr());
        let rows = scratch.take::<Row>(2 * self.tiles);
        // A tile is `im, re, -im`. Against weights of `re` over `im`, its last two thirds give the real part of the
        // product, and its first two the imaginary part.
        for (slot, row) in rows.iter_mut().enumerate() {
            *row = Row { input: 4 * sizes.input.padded * (slot / 2 * 3 + 1 - slot % 2), pixel: 0, slot };
        }
        let source = job.floats(&self.tiling.problem);
        for (block, group, columns) in tasks {
            let sizes = Sizes::new(&self.tiling, block.pixels());
            let worker = Worker { plan: self, sizes, source, sink: &job.sink, spectra, slots, stage, rows };
            // SAFETY: passed on from the caller.
            unsafe { worker.run(&block.0[3], group, columns) };
        }
    }
}

struct Worker<'a> {
    plan: &'a Fft,
    sizes: Sizes,
    source: Source,
    sink: &'a Sink,
    spectra: *mut f32,
    slots: *mut f32,
    stage: *mut f32,
    rows: &'a [Row],
}

impl Worker<'_> {
    unsafe fn run(&self, numbers: &Range<usize>, group: usize, columns: Range<usize>) {
        let tiling = &self.plan.tiling;
        let tiles = tiling.runs(numbers.clone(), 1).enumerate();
        let (count, first) = (tiles.clone().count(), group * tiling.problem.filters + columns.start);
        // SAFETY: the buffers were sized for the largest block, and the caller vouches for the tensors.
        unsafe {
            tiles.clone().for_each(|(index, tile)| self.transform_rows(index, &tile, group));
            for column in (0..=tiling.size[1] / 2).filter(|_| count > 0) {
                self.multiply_column(
                    count,
                    group * (tiling.size[1] / 2 + 1) + column,
                    self.spectra.add(column * self.sizes.column),
                    &columns,
                );
            }
            tiles.for_each(|(index, tile)| self.finish_rows(index, &tile, first..first + columns.len()));
        }
    }

    /// Two rows of pixels in the stage, as complex points, and where their spectra lie.
    fn row_pair(&self, spectra: Spectra, bundle: usize, row: usize) -> (Points, [Points; 2]) {
        let (width, points) = (spectra.width, self.plan.tiling.size[1]);
        let spectrum =
            |row: usize| Points::new(self.spectra.wrapping_add(bundle + 2 * width * row), width, self.sizes.column);
        (Points::new(self.stage, points * width, width), [spectrum(row), spectrum(row + 1)])
    }

    unsafe fn transform_rows(&self, index: usize, tile: &TileRun, group: usize) {
        let (tiling, source) = (&self.plan.tiling, &self.source);
        let (problem, [plane, heights, widths]) = (&tiling.problem, tiling.spans(tile, 0));
        for (bundle, first, channels) in self.sizes.input.bundles(index, problem.channels) {
            let first = group * problem.channels + first;
            for row in (0..heights.count).step_by(2) {
                let ((joint, rows), points) = (self.row_pair(self.sizes.input, bundle, row), widths.count);
                // SAFETY: the stage holds two rows of a bundle, and the spectra hold this tile.
                unsafe {
                    for (row, start) in [(row, joint.re), (row + 1, joint.im)] {
                        let (line, to) = (
                            source.line_start(plane.first, heights.at(row)),
                            Rows { start: start.cast(), pitch: 4 * joint.stride },
                        );
                        source.line(tile.image, line, widths, source.size[2], &(first..first + channels), to);
                    }
                    dispatch(problem.isa, Transform::new(points, channels, joint, joint));
                    dispatch(problem.isa, RowPair::<true> { points, channels, joint, rows });
                }
            }
        }
    }

    /// `number` counts the columns of all groups.
    unsafe fn multiply_column(&self, tiles: usize, number: usize, spectra: *mut f32, columns: &Range<usize>) {
        let (Fft { tiling, packed, .. }, Sizes { input, output, slot, column, .. }) = (self.plan, self.sizes);
        let (problem, points) = (&tiling.problem, tiling.size[0]);
        let segment = |input: usize, depth: usize, words: usize| Segment {
            input: 4 * input,
            depth,
            words: words as u32,
            padded_rows: 0,
        };
        let segments = match problem.channels {
            whole if whole == input.padded => &[segment(0, 0, 2 * whole)][..],
            ragged => &[segment(0, 0, ragged), segment(input.padded, ragged, ragged)],
        };
        // SAFETY: the slots hold these tiles for each frequency and one more, and the spectra hold them too.
        unsafe {
            for tile in 0..tiles {
                for (bundle, first, channels) in input.bundles(tile, problem.channels) {
                    let (from, operand) = (spectra.add(bundle), self.slots.add(slot + 3 * input.padded * tile + first));
                    let (next, all) = (bundle + BUNDLES_AHEAD * input.bundle_words(), tiles * input.tile_words());
                    let coming = spectra.wrapping_add(if next < all { next } else { column + next - all });
                    let (from, to) = (
                        Points::new(from, input.width, 2 * input.width),
                        Points::new(operand, input.padded, slot).swapped(),
                    );
                    dispatch(problem.isa, Transform::<true> { points, channels, from, to, coming });
                }
            }
            for frequency in 0..points {
                let (matrix, sums) = (number * points + frequency, self.slots.add(frequency * slot));
                let next = Some((matrix + 1, columns.start, 0..2 * problem.channels));
                let pass =
                    Pass { next, ..Pass::new(sums.add(slot).cast(), matrix, columns.clone(), sums, output.padded) };
                packed.0.multiply(&pass, &self.rows[..2 * tiles], segments);
            }
            for tile in 0..tiles {
                for (bundle, first, channels) in output.bundles(tile, columns.len()) {
                    let from = Points::new(self.slots.add(2 * output.padded * tile + first), output.padded, slot);
                    let to = Points::new(spectra.add(bundle), output.width, 2 * output.width);
                    dispatch(problem.isa, Transform::new(points, channels, from.swapped(), to.swapped()));
                }
            }
        }
    }

    unsafe fn finish_rows(&self, index: usize, tile: &TileRun, outputs: Range<usize>) {
        let (tiling, isa) = (&self.plan.tiling, self.sink.isa);
        for (bundle, first, channels) in self.sizes.output.bundles(index, outputs.len()) {
            let first = outputs.start + first;
            for row in (0..tile.outputs[0]).step_by(2) {
                let ((joint, rows), points) = (self.row_pair(self.sizes.output, bundle, row), tiling.size[1]);
                // SAFETY: the stage holds two rows of a bundle, and the caller vouches for the sink.
                unsafe {
                    dispatch(isa, RowPair::<false> { points, channels, joint, rows });
                    dispatch(isa, Transform::new(points, channels, joint.swapped(), joint.swapped()));
                    let (rows, pitches) = (row..tile.outputs[0].min(row + 2), [joint.stride, points * joint.stride]);
                    tiling.finish(self.sink, tile, rows, self.stage, pitches, first..first + channels);
                }
            }
        }
    }
}
