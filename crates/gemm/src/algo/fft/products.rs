//! The middle stage of a block: the transforms down each column of frequencies, and the products
//! between them.

use std::ops::Range;

use conv_pack::cpu::Real;

use super::pack::FftWeights;
use super::packer::Spectra;
use super::tiles::{Bundle, Filling, Tiles};
use crate::algo::accuracy::Summing;
use crate::exec::scratch::Scratch;
use crate::kernel::fft::{LaneProduct, Points};
use crate::kernel::product::{NextPanels, PackedWeights, Pass, RowTable, Segment};
use crate::layer::problem::Problem;

/// The part of a task that goes through one round of one pass.
#[derive(Clone)]
pub struct Job {
    pub units: usize,
    pub group: usize,
    pub columns: Range<usize>,
    pub pieces: Range<usize>,
    /// The words in use of a piece's inputs in a pixel, and of its outputs.
    pub input_words: usize,
    pub output_words: usize,
}

impl Job {
    /// For so many tiles, and all pieces.
    pub fn new(tiles: &Tiles, count: usize, group: usize, columns: Range<usize>) -> Job {
        Job {
            units: count.div_ceil(tiles.filling.unit_tiles),
            group,
            pieces: 0..tiles.tiling.pieces(),
            input_words: if tiles.filling.has_groups {
                columns.len()
            } else {
                tiles.filling.input_words
            },
            output_words: tiles.filling.channel_words * columns.len(),
            columns,
        }
    }

    pub fn input_bundles(&self, tiles: &Tiles) -> usize {
        self.pieces.len() * self.input_words.div_ceil(tiles.filling.width)
    }

    pub fn output_bundles(&self, tiles: &Tiles) -> usize {
        self.output_words.div_ceil(tiles.filling.width)
    }
}

/// The words from unit to unit, and from bundle to bundle.
#[derive(Clone, Copy)]
pub struct Steps {
    pub unit: usize,
    pub bundle: usize,
    /// The words from a point to what is worth fetching meanwhile.
    pub ahead: usize,
}

impl Steps {
    pub fn start(self, unit: usize, bundle: &Bundle) -> usize {
        unit * self.unit + bundle.index * self.bundle
    }
}

/// Where a column goes once it is transformed back.
pub struct ColumnTarget<'a, T> {
    /// The first bundle of each unit.
    pub points: Points<&'a mut [T]>,
    pub steps: Steps,
    /// So many bundles are in the cache already.
    pub near_bundles: usize,
}

pub struct Products<'a, T> {
    tiles: &'a Tiles,
    summing: Summing,
    slots: &'a mut [T],
    table: RowTable<'a>,
    segments: &'a mut [Segment],
    segment_count: usize,
}

impl<'a, T: Real> Products<'a, T> {
    /// For at most so many units at a time.
    pub fn new<'b: 'a>(
        tiles: &'a Tiles,
        units: usize,
        tile_rows: usize,
        summing: Summing,
        scratch: &mut Scratch<'b>,
    ) -> Self {
        let slots = scratch.take(tiles.buffers(units)[1]);
        let table = RowTable::new(scratch.take(2 * units), scratch.take(1), tile_rows);
        Products {
            tiles,
            summing,
            slots,
            table,
            segments: scratch.take(2 * tiles.round_pieces),
            segment_count: 0,
        }
    }

    /// Gets ready for the columns of a job.
    pub fn start(&mut self, weights: &FftWeights<T>, job: &Job) {
        self.segment_count = if let Spectra::Matrices(_) = weights.spectra {
            self.list_rows(job)
        } else {
            0
        };
    }

    /// The job's units, as many at a time as fit the first-level cache.
    fn bunches(&self, job: &Job) -> impl Iterator<Item = Range<usize>> + use<T> {
        let together = self.tiles.bunch_units();
        let units = job.units;
        (0..units)
            .step_by(together)
            .map(move |first| first..units.min(first + together))
    }

    /// Ends the transform of a column of frequencies, and multiplies it.
    pub fn multiply(
        &mut self,
        weights: &FftWeights<T>,
        job: &Job,
        column: usize,
        lines: &[T],
        steps: Steps,
    ) {
        let tiles = self.tiles;
        let slot = tiles.slot(job.units);
        let [gap, _] = tiles.gaps();
        let [pitch, _] = tiles.slot_steps();
        let lines = &lines[column * tiles.column_step()..];
        for units in self.bunches(job) {
            for bundle in tiles.bundles(job.pieces.clone(), job.input_words) {
                let from =
                    tiles.column_points(&lines[steps.start(units.start, &bundle)..], steps.unit);
                let words = &mut self.slots[slot + units.start * pitch + bundle.in_slot..];
                let fft =
                    weights
                        .transform
                        .of_column(tiles, column, units.len(), bundle.words.len());
                fft.forward_into(
                    from,
                    Points {
                        words,
                        pitch,
                        stride: slot,
                        gap,
                    },
                    self.segment_count > 0,
                    steps.ahead,
                );
            }
        }
        match &weights.spectra {
            Spectra::Matrices(matrices) => self.multiply_matrices(matrices, job, column),
            Spectra::Lanes(weights) => self.multiply_lanes(weights.as_slice(), job, column),
        }
    }

    /// Transforms the products of that column back.
    pub fn transform_back(
        &mut self,
        weights: &FftWeights<T>,
        job: &Job,
        column: usize,
        to: ColumnTarget<'_, T>,
    ) {
        let tiles = self.tiles;
        let slot = tiles.slot(job.units);
        let [_, gap] = tiles.gaps();
        let [_, pitch] = tiles.slot_steps();
        let ColumnTarget {
            points,
            steps,
            near_bundles,
        } = to;
        for units in self.bunches(job) {
            for bundle in tiles.bundles(0..1, job.output_words) {
                let words = &mut self.slots[units.start * pitch + bundle.in_slot..];
                let from = Points {
                    words,
                    pitch,
                    stride: slot,
                    gap,
                };
                let words = &mut points.words[steps.start(units.start, &bundle)..];
                let to = Points {
                    words,
                    pitch: points.pitch,
                    stride: points.stride,
                    gap: points.gap,
                };
                let fft =
                    weights
                        .transform
                        .of_column(tiles, column, units.len(), bundle.words.len());
                fft.inverse_into(
                    from,
                    to,
                    (bundle.index >= near_bundles).then_some(steps.ahead),
                );
            }
        }
    }

    /// A tile is `re, im, -re`. Against weights of `re` over `im`, its first two thirds give the
    /// real part of the product with their conjugate, and its last two the imaginary part. Tells
    /// how many segments that takes.
    fn list_rows(&mut self, job: &Job) -> usize {
        let pieces = &job.pieces;
        let tiles = self.tiles;
        let third = tiles.gaps()[0] * size_of::<T>();
        let channels = tiles.problem.channels;
        self.table.clear([1, 1, 1, 2 * job.units], [0; 4]);
        (0..job.units).for_each(|tile| {
            self.table
                .push_line([0, 0, 0, 2 * tile], 2, 3 * tile * third, third)
        });
        self.table.cut(2 * job.units);
        let segment = |part: usize, piece: usize| {
            let input =
                part * third + (piece - pieces.start) * tiles.piece_words() * size_of::<T>();
            Segment::new(
                input,
                (part * tiles.tiling.pieces() + piece) * channels,
                channels,
            )
        };
        Segment::joined(
            (0..2).flat_map(|part| pieces.clone().map(move |piece| segment(part, piece))),
            self.segments,
            size_of::<T>(),
        )
        .len()
    }

    fn multiply_matrices(&mut self, matrices: &PackedWeights, job: &Job, column: usize) {
        let tiles = self.tiles;
        let strip = self.table.strips().next().expect("the block has tiles");
        let slot = tiles.slot(job.units);
        let first = job.group * tiles.frequencies() + column * tiles.column;
        for index in 0..tiles.column {
            let next = NextPanels {
                matrix: first + index + 1,
                column: job.columns.start,
                depth: 0..matrices.depth,
            };
            let (sums, operand) = self.slots[index * slot..].split_at_mut(slot);
            let pass = Pass::new(
                bytemuck::cast_slice(operand),
                matrices.view(first + index, &job.columns, next),
            );
            self.summing.multiply(
                pass,
                strip,
                &self.segments[..self.segment_count],
                bytemuck::cast_slice_mut(sums),
                tiles.gaps()[1],
            );
        }
    }

    fn multiply_lanes(&mut self, weights: &[T], job: &Job, column: usize) {
        let pieces = &job.pieces;
        let tiles = self.tiles;
        let Problem {
            cpu,
            channels,
            filters: all_filters,
            ..
        } = tiles.problem;
        let Filling {
            has_groups,
            weight_words,
            ..
        } = tiles.filling;
        let group = if has_groups {
            job.columns.start / tiles.filling.width
        } else {
            job.group
        };
        let filters = if has_groups {
            0..1
        } else {
            job.columns.clone()
        };
        let piece = channels * 2 * weight_words;
        let filter_step = tiles.tiling.pieces() * piece;
        let frequency_step = all_filters * filter_step;
        let frequency = group * tiles.frequencies() + column * tiles.column;
        let weights = &weights
            [frequency * frequency_step + filters.start * filter_step + pieces.start * piece..];
        let [source_gap, result_gap] = tiles.gaps();
        let product = LaneProduct {
            cpu,
            frequencies: tiles.column,
            sources: pieces.len() * channels,
            filters: filters.len(),
            width: tiles.filling.width,
            slot: tiles.slot(1),
            source_gap,
            result_gap,
            weight_words,
            frequency_step,
            filter_step,
        };
        product.multiply(self.slots, weights);
    }
}
