//! The middle stage of a block: the transforms down each column of frequencies, and the products between them.

use std::ops::Range;

use conv_pack::cpu::{MAX_LANES, Real};

use super::pack::{FftWeights, Spectra};
use super::tiles::{InLanes, NEAR_BYTES, Tiles};
use crate::algo::accuracy::Summing;
use crate::exec::scratch::Scratch;
use crate::kernel::fft::{LaneProduct, Points};
use crate::kernel::product::{NextPanels, PackedWeights, Pass, RowTable, Segment};
use crate::layer::problem::Problem;

/// The part of a task that goes through one pass.
pub struct Job {
    pub units: usize,
    pub group: usize,
    pub columns: Range<usize>,
    /// The words in use of a piece's inputs in a pixel, and of its outputs.
    pub input_words: usize,
    pub output_words: usize,
}

pub struct Products<'a, T> {
    tiles: &'a Tiles,
    summing: Summing,
    slots: &'a mut [T],
    table: RowTable<'a>,
    segments: &'a mut [Segment],
}

impl<'a, T: Real> Products<'a, T> {
    pub fn new<'b: 'a>(tiles: &'a Tiles, tile_rows: usize, summing: Summing, scratch: &mut Scratch<'b>) -> Self {
        let slots = scratch.take(tiles.buffers(tiles.block_units)[1]);
        let table = RowTable::new(scratch.take(2 * tiles.block_units), scratch.take(1), tile_rows);
        Products { tiles, summing, slots, table, segments: scratch.take(2 * tiles.round_pieces) }
    }

    /// For each column of frequencies: the rest of the transform, the products, and the first of the way back.
    pub fn multiply_columns(&mut self, weights: &FftWeights<T>, lines: &mut [T], job: &Job, pieces: Range<usize>) {
        let tiles = self.tiles;
        let FftWeights { transform, spectra } = weights;
        let slot = tiles.slot(job.units);
        let gaps = tiles.gaps();
        let steps = tiles.slot_steps();
        let unit_words = tiles.unit_words();
        let together = (NEAR_BYTES / size_of::<T>() / (3 * tiles.column * tiles.width)).max(1);
        let units = || (0..job.units).step_by(together).map(|first| (first, together.min(job.units - first)));
        let segments = if let Spectra::Matrices(_) = spectra { self.list_rows(job, &pieces) } else { 0 };
        let ahead = tiles.column_step().max(MAX_LANES);
        for column in 0..tiles.columns() {
            for (unit, count) in units() {
                for bundle in tiles.bundles(pieces.clone(), job.input_words) {
                    let from = tiles.column_points(&mut lines[unit * unit_words + bundle.start..], column, unit_words);
                    let words = &mut self.slots[slot + unit * steps[0] + bundle.in_slot..];
                    let to = Points { words, pitch: steps[0], stride: slot, gap: gaps[0] };
                    let fft = transform.of_column(tiles, column, count, bundle.words.len());
                    fft.forward_into(from, to, segments > 0, ahead);
                }
            }
            match spectra {
                Spectra::Matrices(matrices) => self.multiply_matrices(matrices, job, column, segments),
                Spectra::Lanes(weights) => self.multiply_lanes(weights.as_slice(), job, column, &pieces),
            }
            for (unit, count) in units() {
                for (index, bundle) in tiles.bundles(0..1, job.output_words).enumerate() {
                    // The first bundles overwrite inputs that have just been read.
                    let is_far = index >= pieces.len() * job.input_words.div_ceil(tiles.width);
                    let words = &mut self.slots[unit * steps[1] + bundle.in_slot..];
                    let from = Points { words, pitch: steps[1], stride: slot, gap: gaps[1] };
                    let to = tiles.column_points(&mut lines[unit * unit_words + bundle.start..], column, unit_words);
                    transform.of_column(tiles, column, count, bundle.words.len()).inverse_into(
                        from,
                        to,
                        is_far.then_some(ahead),
                    );
                }
            }
        }
    }

    /// A tile is `re, im, -re`. Against weights of `re` over `im`, its first two thirds give the real part of the
    /// product with their conjugate, and its last two the imaginary part. Tells how many segments that takes.
    fn list_rows(&mut self, job: &Job, pieces: &Range<usize>) -> usize {
        let tiles = self.tiles;
        let third = tiles.gaps()[0] * size_of::<T>();
        let channels = tiles.problem.channels;
        self.table.clear([1, 1, 1, 2 * job.units], [0; 4]);
        (0..job.units).for_each(|tile| self.table.push_line([0, 0, 0, 2 * tile], 2, 3 * tile * third, third));
        self.table.cut(2 * job.units);
        let segment = |part: usize, piece: usize| {
            let input = part * third + (piece - pieces.start) * tiles.piece_words() * size_of::<T>();
            Segment::new(input, (part * tiles.tiling.pieces() + piece) * channels, channels)
        };
        Segment::joined(
            (0..2).flat_map(|part| pieces.clone().map(move |piece| segment(part, piece))),
            self.segments,
            size_of::<T>(),
        )
        .len()
    }

    fn multiply_matrices(&mut self, matrices: &PackedWeights, job: &Job, column: usize, segments: usize) {
        let tiles = self.tiles;
        let strip = self.table.strips().next().expect("the block has tiles");
        let slot = tiles.slot(job.units);
        let first = job.group * tiles.frequencies() + column * tiles.column;
        for index in 0..tiles.column {
            let next = NextPanels { matrix: first + index + 1, column: job.columns.start, depth: 0..matrices.depth };
            let (sums, operand) = self.slots[index * slot..].split_at_mut(slot);
            let pass = Pass::new(bytemuck::cast_slice(operand), matrices.view(first + index, &job.columns, next));
            self.summing.multiply(
                pass,
                strip,
                &self.segments[..segments],
                bytemuck::cast_slice_mut(sums),
                tiles.gaps()[1],
            );
        }
    }

    fn multiply_lanes(&mut self, weights: &[T], job: &Job, column: usize, pieces: &Range<usize>) {
        let tiles = self.tiles;
        let Problem { cpu, channels, filters: all_filters, .. } = tiles.problem;
        let (group, filters, weight_words) = match tiles.in_lanes {
            InLanes::Groups => (job.columns.start / tiles.width, 0..1, tiles.width),
            _ => (job.group, job.columns.clone(), if tiles.mixes_lanes() { 2 * tiles.width } else { 1 }),
        };
        let piece = channels * 2 * weight_words;
        let weight_steps = [all_filters * tiles.tiling.pieces() * piece, tiles.tiling.pieces() * piece];
        let frequency = group * tiles.frequencies() + column * tiles.column;
        let weights = &weights[frequency * weight_steps[0] + filters.start * weight_steps[1] + pieces.start * piece..];
        let product = LaneProduct {
            cpu,
            frequencies: tiles.column,
            sources: pieces.len() * channels,
            filters: filters.len(),
            width: tiles.width,
            slot: tiles.slot(1),
            gaps: tiles.gaps(),
            weight_words,
            weight_steps,
        };
        product.multiply(self.slots, weights);
    }
}
