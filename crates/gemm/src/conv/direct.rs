//! The direct path for few output channels, down to one grey image: pixels in the lanes, weights broadcast.
//!
//! Each input channel of a block is copied into a padded plane in which the stride is undone, so that every tap is a
//! plain vector load. A tile is a few *slots*, each a line of one filter's outputs. Slots share their loads whether they
//! are different filters or neighbouring lines of the same one.
#![allow(clippy::needless_range_loop, reason = "constant loops over constant indices keep the sums in registers")]

use std::sync::Arc;

use conv_pack::Result;
use conv_pack::axis::{Axis, Span};
use conv_pack::buffer::zeros;
use conv_pack::simd::{MAX_LANES, Routine, Simd, dispatch, lanes};
use conv_pack::source::{Rows, Source};

use super::filters::Filters;
use super::{Job, Method, Problem};
use crate::blocks::{Block, Blocks, Cuts, Split, Task, largest_box};
use crate::sink::Line;
use crate::workspace::Scratch;

const SLOTS: usize = 4;
/// The most filters that share a copy of the input.
const FILTERS: usize = 16;
/// The largest block, and the most words in its plane unless one tile needs more.
const EXTENT: [usize; 4] = [1, 1, 32, 192];
const PLANE_WORDS: usize = 1 << 17;

/// The vectors in a slot.
const fn tile_vectors(lanes: usize) -> usize {
    if lanes == MAX_LANES { 4 } else { 3 }
}

/// One axis of the plane. Output `o` of a block reads tap `t` at index `o + offsets[t]`.
#[derive(Debug)]
struct Unstrided {
    /// What is copied, from the block's origin: each piece's first position, and how many it has beyond the outputs.
    pieces: Vec<[usize; 2]>,
    offsets: Vec<usize>,
    len: usize,
}

impl Unstrided {
    /// Taps share a piece if they are a whole number of strides apart, and near enough to overlap.
    fn new(axis: &Axis, outputs: usize) -> Unstrided {
        let period = axis.stride / Axis { kernel: 2, ..*axis }.grid();
        let shift = axis.dilation / (axis.stride / period);
        let period = if shift <= outputs { period.min(axis.kernel) } else { axis.kernel };
        let mut unstrided = Unstrided { pieces: Vec::new(), offsets: vec![0; axis.kernel], len: 0 };
        for first in 0..period {
            let taps = (first..axis.kernel).step_by(period);
            let beyond = (taps.len() - 1) * shift;
            taps.enumerate().for_each(|(index, tap)| unstrided.offsets[tap] = unstrided.len + index * shift);
            unstrided.pieces.push([first * axis.dilation, beyond]);
            unstrided.len += outputs + beyond;
        }
        unstrided
    }

    /// The index and the input positions of each piece, for `count` outputs from `start` on in a block of `extent`.
    fn spans(&self, axis: &Axis, start: usize, count: usize, extent: usize) -> impl Iterator<Item = (usize, Span)> {
        let (origin, step) = (axis.origin(start), axis.stride);
        self.pieces.iter().scan(0, move |index, &[first, beyond]| {
            *index += extent + beyond;
            Some((*index - extent - beyond, Span { first: origin + first as isize, count: count + beyond, step }))
        })
    }
}

/// A line of the plane that a tile reads, and the row of the filter that each slot meets there, if any.
#[derive(Clone, Copy, Debug)]
struct Visit {
    plane: usize,
    weights: [Option<usize>; SLOTS],
}

/// `[group][channel][filter][tap]`, with zero filters up to a whole number of tiles.
struct Packed(Vec<f32>);

pub struct Direct {
    problem: Problem,
    weights: Arc<Packed>,
    extent: [usize; 4],
    plane: [Unstrided; 3],
    /// How many filters, and how many lines of each, are in a tile.
    tile: [usize; 2],
    visits: Vec<Visit>,
}

impl std::fmt::Debug for Direct {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Direct").field("extent", &self.extent).field("tile", &self.tile).finish_non_exhaustive()
    }
}

impl Direct {
    /// The filters and the lines in a tile.
    pub fn tile(problem: &Problem) -> [usize; 2] {
        let waste = |filters: usize| {
            let lines = SLOTS / filters;
            problem.filters.next_multiple_of(filters) as u128 * problem.axes[1].output.next_multiple_of(lines) as u128
        };
        let filters = [4, 2, 1].into_iter().min_by_key(|&filters| waste(filters)).unwrap_or(1);
        [filters, SLOTS / filters]
    }

    pub fn new(problem: &Problem, filters: &Filters<'_>) -> Result<Direct> {
        let (tile, taps, [_, height, width]) = (Self::tile(problem), problem.taps(), problem.output_size());
        let padded = problem.filters.next_multiple_of(tile[0]);
        let weights = filters.packed([padded, 0], || {
            let mut packed = zeros(problem.groups * problem.channels * padded * taps)?;
            for (row, weights) in packed.chunks_mut(taps).enumerate().filter(|(row, _)| row % padded < problem.filters)
            {
                let (group, channel) = (row / padded / problem.channels, row / padded % problem.channels);
                weights
                    .iter_mut()
                    .enumerate()
                    .for_each(|(tap, weight)| *weight = filters.get(group, row % padded, channel, tap));
            }
            Ok(Packed(packed))
        })?;

        // The extent fixes the order of the taps, so it follows the problem alone, not the caches or the threads.
        let unit = [1, 1, tile[1], lanes(problem.isa)];
        let in_units = [1, 1, height.min(EXTENT[2]).div_ceil(unit[2]), width.min(EXTENT[3]).div_ceil(unit[3])];
        let scaled = |extent: [usize; 4]| [0, 1, 2, 3].map(|axis| extent[axis] * unit[axis]);
        let plane = |extent: [usize; 4]| [0, 1, 2].map(|axis| Unstrided::new(&problem.axes[axis], extent[axis + 1]));
        let fits = |extent| plane(scaled(extent)).iter().map(|axis| axis.len).product::<usize>() <= PLANE_WORDS;
        let extent = scaled(largest_box(in_units, [1; 4], fits));
        let plane = plane(extent);

        let [_, kernel_height, kernel_width] = problem.axes.map(|axis| axis.kernel);
        let mut visits = std::collections::BTreeMap::new();
        for row in 0..taps / kernel_width {
            for slot in 0..SLOTS {
                let line = plane[0].offsets[row / kernel_height] * plane[1].len
                    + plane[1].offsets[row % kernel_height]
                    + slot / tile[0];
                let visit = visits.entry(line).or_insert(Visit { plane: line * plane[2].len, weights: [None; SLOTS] });
                visit.weights[slot] = Some(slot % tile[0] * taps + row * kernel_width);
            }
        }
        Ok(Direct { problem: *problem, weights, extent, plane, tile, visits: visits.into_values().collect() })
    }

    fn plane_words(&self) -> usize {
        self.plane.iter().map(|axis| axis.len).product()
    }

    /// With room for the vector that finishing reads from the last sum.
    fn sums_words(&self) -> usize {
        FILTERS.min(self.problem.filters.next_multiple_of(self.tile[0])) * self.extent[2] * self.extent[3] + MAX_LANES
    }

    /// Copies one channel of the input under a block, rounded up to whole tiles.
    unsafe fn copy_plane(&self, source: &Source, block: &Block, counts: [usize; 3], channel: usize, plane: &mut [f32]) {
        let spans = |axis: usize| {
            self.plane[axis].spans(
                &self.problem.axes[axis],
                block.0[axis + 1].start,
                counts[axis],
                self.extent[axis + 1],
            )
        };
        let positions =
            |axis| spans(axis).flat_map(|(index, span)| (0..span.count).map(move |at| (index + at, span.at(at))));
        for (z_index, z) in positions(0) {
            for (y_index, y) in positions(1) {
                for (x_index, span) in spans(2) {
                    let start = (z_index * self.plane[1].len + y_index) * self.plane[2].len + x_index;
                    let to = Rows { start: plane[start..][..span.count].as_mut_ptr().cast(), pitch: 4 };
                    // SAFETY: `to` has a word for each position, and the caller vouches for the source.
                    unsafe {
                        source.line(
                            block.0[0].start,
                            source.line_start(z, y),
                            span,
                            source.size[2],
                            &(channel..channel + 1),
                            to,
                        )
                    };
                }
            }
        }
    }

    /// One block of up to [`FILTERS`] filters from `first` on.
    unsafe fn run_block(
        &self,
        job: &Job,
        block: &Block,
        [group, first, filters]: [usize; 3],
        plane: &mut [f32],
        sums: &mut [f32],
    ) {
        let (problem, source, sink) = (&self.problem, job.floats(&self.problem), job.float_sink());
        let ([_, _, height, width], [_, _, lines, pitch]) = (block.extent(), self.extent);
        let padded = problem.filters.next_multiple_of(self.tile[0]);
        let counts = [1, height.next_multiple_of(self.tile[1]), width.next_multiple_of(lanes(problem.isa))];
        // SAFETY: the plane and the sums were sized for `extent`, which `counts` stay within.
        unsafe {
            for channel in 0..problem.channels {
                let input_channel = group * problem.channels + channel;
                self.copy_plane(&source, block, counts, input_channel, plane);
                let weights = &self.weights.0[(input_channel * padded + first) * problem.taps()..];
                dispatch(
                    problem.isa,
                    Sweep { direct: self, plane, weights, sums, filters, counts, resume: channel > 0 },
                );
            }
            for filter in 0..filters {
                let channel = group * problem.filters + first + filter;
                for (line, [image, z, y]) in block.lines().enumerate() {
                    let (pixel, step) = (problem.grid.pixel([z, y, block.0[3].start]), problem.grid.steps[2]);
                    let sums = sums[(filter * lines + line) * pitch..].as_ptr();
                    sink.finish_plane(sums, Line { image, pixel, step, count: width, channels: channel..channel + 1 });
                }
            }
        }
    }
}

impl Method for Direct {
    fn weight_bytes(&self) -> usize {
        size_of_val(&self.weights.0[..])
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::bytes::<f32>(self.plane_words()) + Scratch::bytes::<f32>(self.sums_words())
    }

    fn cycles(&self) -> f64 {
        self.problem.output_pixels() as f64 * self.weights.0.len() as f64 / lanes(self.problem.isa) as f64
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (problem, few_rows) = (&self.problem, SLOTS * self.extent[3]);
        let blocks = Blocks::new(batch, problem.output_size(), self.extent);
        let cuts = Cuts { tasks_each: 1, tolerance: 0.05, few_rows, columns_per_row: usize::MAX };
        Split::new(blocks, problem.groups, problem.filters, self.tile[0], FILTERS / self.tile[0])
            .balanced(threads, cuts)
    }

    unsafe fn work(&self, job: &Job, mut scratch: Scratch<'_>, tasks: &mut dyn Iterator<Item = Task>) {
        let (plane, sums) = (scratch.take(self.plane_words()), scratch.take(self.sums_words()));
        for (block, group, filters) in tasks {
            // SAFETY: passed on from the caller.
            unsafe { self.run_block(job, &block, [group, filters.start, filters.len()], plane, sums) };
        }
    }
}

/// Adds one plane's products to the sums of a block. As a [`Routine`], it needs the plane to be filled for `counts`.
struct Sweep<'a> {
    direct: &'a Direct,
    plane: &'a [f32],
    weights: &'a [f32],
    sums: &'a mut [f32],
    filters: usize,
    counts: [usize; 3],
    resume: bool,
}

impl Routine for Sweep<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(mut self, simd: S) {
        let ([filters, lines], vectors) = (self.direct.tile, self.counts[2] / S::LANES);
        let tiles = vectors.div_ceil(tile_vectors(S::LANES));
        for y in (0..self.counts[1]).step_by(lines) {
            for filter in (0..self.filters).step_by(filters) {
                let mut done = 0;
                for tile in 0..tiles {
                    let (width, at) = (
                        if tiles == 1 { vectors } else { (vectors - done).div_ceil(tiles - tile) },
                        [filter, y, done * S::LANES],
                    );
                    // SAFETY: the tile lies within `counts`.
                    unsafe {
                        match width {
                            1 => self.tile::<S, 1>(simd, at),
                            2 => self.tile::<S, 2>(simd, at),
                            4 if tile_vectors(S::LANES) == 4 => self.tile::<S, 4>(simd, at),
                            _ => self.tile::<S, 3>(simd, at),
                        }
                    }
                    done += width;
                }
            }
        }
    }
}

impl Sweep<'_> {
    #[inline(always)]
    unsafe fn tile<S: Simd, const VECTORS: usize>(&mut self, simd: S, [filter, y, x]: [usize; 3]) {
        let Direct { problem, extent, plane: [_, _, along], tile, visits, .. } = self.direct;
        let (mut sums, mut places) = ([[simd.zero(); VECTORS]; SLOTS], [self.sums.as_mut_ptr(); SLOTS]);
        // SAFETY: slots stay within the rounded-up filters and lines, and visits within the plane and the filters.
        unsafe {
            for slot in 0..SLOTS {
                let (own_filter, own_line) = (slot & (tile[0] - 1), slot >> tile[0].trailing_zeros());
                places[slot] = places[slot].add(((filter + own_filter) * extent[2] + y + own_line) * extent[3] + x);
                for vector in (0..VECTORS).filter(|_| self.resume) {
                    sums[slot][vector] = simd.load(places[slot].add(vector * S::LANES));
                }
            }
            let (plane, weights) =
                (self.plane.as_ptr().add(y * along.len + x), self.weights.as_ptr().add(filter * problem.taps()));
            for visit in visits {
                let line = plane.add(visit.plane);
                if let [Some(a), Some(b), Some(c), Some(d)] = visit.weights {
                    Self::taps(simd, line, &along.offsets, weights, [Some(a), Some(b), Some(c), Some(d)], &mut sums);
                } else {
                    Self::taps(simd, line, &along.offsets, weights, visit.weights, &mut sums);
                }
            }
            for slot in 0..SLOTS {
                for vector in 0..VECTORS {
                    simd.store(places[slot].add(vector * S::LANES), sums[slot][vector]);
                }
            }
        }
    }

    /// One row of the filter. A slot without a row is left out, not multiplied by zero, which would spread a NaN.
    #[inline(always)]
    unsafe fn taps<S: Simd, const VECTORS: usize>(
        simd: S,
        line: *const f32,
        offsets: &[usize],
        weights: *const f32,
        rows: [Option<usize>; SLOTS],
        sums: &mut [[S::Vector; VECTORS]; SLOTS],
    ) {
        for (tap, &offset) in offsets.iter().enumerate() {
            let mut inputs = [simd.zero(); VECTORS];
            // SAFETY: passed on from the caller.
            unsafe {
                for vector in 0..VECTORS {
                    inputs[vector] = simd.load(line.add(offset + vector * S::LANES));
                }
                for slot in 0..SLOTS {
                    let Some(row) = rows[slot] else { continue };
                    let weight = simd.splat(*weights.add(row + tap));
                    for vector in 0..VECTORS {
                        sums[slot][vector] = simd.mul_add(inputs[vector], weight, sums[slot][vector]);
                    }
                }
            }
        }
    }
}
