//! The outputs whose windows hold an infinity, without their sums.
//!
//! Such an output is an infinity if all its infinite products have the same sign, and otherwise a
//! NaN. So each *run* of infinities in a line leaves the signs of the filter's taps on the outputs
//! that it reaches, and the finite inputs cost nothing.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use conv_pack::cpu::{MAX_LANES, Real};
use conv_pack::{Rows, Span, Tensor};

use super::buffers::{SCANNED, SurveyBuffers};
use super::labels::{INFINITE, Labels};
use super::sliding::{SLACK, doublings, slide};
use crate::exec::input::COPY_FITS;
use crate::exec::output::Output;
use crate::exec::tiling::{TileRun, Tiling};
use crate::kernel::finish::Sums;
use crate::layer::cancel::Cancel;
use crate::layer::originals::{FilterChannel, Originals};
use crate::layer::problem::Problem;

/// The signs among an output's infinite products. A weight of zero gives both, which is a NaN.
const POSITIVE: u8 = 1;
const NEGATIVE: u8 = 2;
const BOTH: u8 = POSITIVE | NEGATIVE;

/// The most runs that are listed at a time, and the most taps of a line whose signs are listed at a
/// time.
const LISTED_RUNS: usize = 512;
const LISTED_TAPS: usize = 2048;
/// The inputs that are tested for an infinity without a branch between them.
const CHUNK: usize = 16;
/// The products of plain sums that take as long as starting to scan a line, and as scanning one
/// input.
const LINE_COST: f64 = 2000.0;
const INPUT_COST: f64 = 5.0;
/// The products of plain sums that take as long as starting on a run for a line of taps, and as
/// leaving one sign.
const RUN_COST: f64 = 500.0;
const SIGN_COST: f64 = 0.5;

/// Neighbouring infinities of one sign, among the points of a piece.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Run {
    first: [usize; 3],
    len: usize,
    is_negative: usize,
}

/// One group of one tile.
pub struct Infinities<'a> {
    pub problem: &'a Problem,
    pub tiling: &'a Tiling,
    pub originals: &'a Originals,
    pub tensor: &'a Tensor<'a>,
    pub tile: &'a TileRun,
    pub group: usize,
}

impl Infinities<'_> {
    /// Writes the outputs that are labelled as infinite, for some filters.
    pub fn set(
        &self,
        labels: Labels<'_>,
        filters: Range<usize>,
        output: Output<'_>,
        buffers: &mut SurveyBuffers<'_>,
        cancel: &Cancel,
    ) {
        match self.problem.cpu.has_doubles() {
            true => self.set_in::<f64>(labels, filters, output, buffers, cancel),
            false => self.set_in::<f32>(labels, filters, output, buffers, cancel),
        }
    }

    fn set_in<T: Real>(
        &self,
        labels: Labels<'_>,
        filters: Range<usize>,
        output: Output<'_>,
        SurveyBuffers {
            scanned, windows, ..
        }: &mut SurveyBuffers<'_>,
        cancel: &Cancel,
    ) {
        let values: &mut [T] = &mut bytemuck::cast_slice_mut(scanned)[..SCANNED];
        let [depth, height, width] = labels.extent;
        let signs: &mut [u8] = &mut bytemuck::cast_slice_mut(windows)[..depth * height * width];
        let value_of = [0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN].map(T::nearest);
        for (column, filter) in filters.enumerate() {
            self.find_signs(filter, values, signs, cancel);
            if cancel.is_cancelled() {
                break;
            }
            let output = output.columns(column..column + 1);
            labels.boxes(INFINITE, &mut |z, ys, xs| {
                for (y, first) in
                    ys.flat_map(|y| xs.clone().step_by(SCANNED - MAX_LANES).map(move |x| (y, x)))
                {
                    let own = first..xs.end.min(first + SCANNED - MAX_LANES);
                    let signs = &signs[(z * height + y) * width..][own.clone()];
                    values
                        .iter_mut()
                        .zip(signs)
                        .for_each(|(value, &sign)| *value = value_of[usize::from(sign & BOTH)]);
                    output
                        .along(0, z..z + 1)
                        .along(1, y..y + 1)
                        .along(2, own)
                        .finish(Sums::new(values, [0, 0, 0, 1]));
                }
            });
        }
    }

    /// Each piece with each channel.
    fn sources(&self) -> impl Iterator<Item = ([usize; 3], usize)> {
        let pieces = (0..self.tiling.pieces()).map(|number| self.tiling.piece(number));
        pieces.flat_map(|piece| (0..self.problem.channels).map(move |channel| (piece, channel)))
    }

    /// How many outputs plain sums compute in the time that [`set`](Self::set) takes, unless that
    /// is more than `most`.
    pub fn cost(&self, most: f64, scanned: &mut [f64]) -> Option<f64> {
        let [planes, lines, pixels] = self.tiling.points().map(|points| points as f64);
        let [deep, down, across] = self.tiling.sides().map(|side| side.taps as f64);
        let sources = (self.tiling.pieces() * self.problem.channels) as f64;
        let terms = (self.problem.taps() * self.problem.channels) as f64;
        let mut products = 2.0 * sources * planes * lines * (LINE_COST + INPUT_COST * pixels);
        for (piece, channel) in self.sources() {
            if products > most * terms {
                return None;
            }
            let count = &mut |run: Run| {
                let steps = 1 + doublings(run.len).count();
                products +=
                    deep * down * steps as f64 * (RUN_COST + SIGN_COST * (across + run.len as f64));
            };
            match self.problem.cpu.has_doubles() {
                true => self.scan::<f64>(piece, channel, scanned, count),
                false => self.scan::<f32>(piece, channel, bytemuck::cast_slice_mut(scanned), count),
            }
        }
        Some(products / terms).filter(|&outputs| outputs <= most)
    }

    fn find_signs<T: Real>(
        &self,
        filter: usize,
        values: &mut [T],
        signs: &mut [u8],
        cancel: &Cancel,
    ) {
        signs.fill(0);
        let mut runs = [Run::zeroed(); LISTED_RUNS];
        for (piece, channel) in self.sources() {
            let weights = FilterChannel {
                group: self.group,
                filter,
                channel,
            };
            let mut count = 0;
            self.scan(piece, channel, values, &mut |run| {
                if count == LISTED_RUNS {
                    if !cancel.is_cancelled() {
                        self.leave_signs(&runs, piece, weights, signs);
                    }
                    count = 0;
                }
                runs[count] = run;
                count += 1;
            });
            self.leave_signs(&runs[..count], piece, weights, signs);
        }
    }

    /// Finds the runs in one channel of what the tile reads for a piece.
    fn scan<T: Real>(
        &self,
        piece: [usize; 3],
        channel: usize,
        values: &mut [T],
        found: &mut dyn FnMut(Run),
    ) {
        let Infinities { tensor, tile, .. } = self;
        let [planes, lines, pixels] = self.tiling.inputs(tile, piece);
        let channel = self.group * self.problem.channels + channel;
        let inside = pixels.inside(tensor.size[2]);
        let is_infinite = |value: &T| (*value).into().is_infinite();
        for (z, y) in planes
            .inside(tensor.size[0])
            .flat_map(|z| lines.inside(tensor.size[1]).map(move |y| (z, y)))
        {
            for first in inside.clone().step_by(SCANNED) {
                let span = Span {
                    first: pixels.at(first),
                    count: SCANNED.min(inside.end - first),
                    ..pixels
                };
                let rows = Rows {
                    data: bytemuck::cast_slice_mut(values),
                    pitch: size_of::<T>(),
                };
                tensor
                    .copy_line(
                        tile.image,
                        [planes.at(z), lines.at(y)],
                        span,
                        channel..channel + 1,
                        rows,
                    )
                    .expect(COPY_FITS);
                let mut x = 0;
                while x < span.count {
                    let rest = &values[x..span.count];
                    let is_clear = |chunk: &[T; CHUNK]| {
                        !chunk
                            .iter()
                            .fold(false, |any, value| any | is_infinite(value))
                    };
                    if rest.first_chunk().is_some_and(is_clear) {
                        x += CHUNK;
                        continue;
                    }
                    let Some(skipped) = rest.iter().position(is_infinite) else {
                        break;
                    };
                    let len = rest[skipped..]
                        .iter()
                        .take_while(|&&value| value == rest[skipped])
                        .count();
                    let is_negative = (rest[skipped] < T::default()).into();
                    found(Run {
                        first: [z, y, first + x + skipped],
                        len,
                        is_negative,
                    });
                    x += skipped + len;
                }
            }
        }
    }

    /// Adds the signs of the products of some runs with a filter's channel to those of the tile's
    /// outputs.
    fn leave_signs(
        &self,
        runs: &[Run],
        piece: [usize; 3],
        weights: FilterChannel,
        signs: &mut [u8],
    ) {
        if runs.is_empty() {
            return;
        }
        let [deep, down, across] =
            [0, 1, 2].map(|axis| self.tiling.along()[axis].taps(piece[axis]));
        // The signs of the taps' products with a positive input, and with a negative one. The last
        // tap reaches the first output, so the taps are listed backwards.
        let mut listed = [[0_u8; LISTED_TAPS]; 2];
        let mut spread = [0_u8; LISTED_TAPS + SCANNED + SLACK];
        for (at_z, z) in deep.enumerate() {
            for (at_y, y) in down.clone().enumerate() {
                let mut taps = across.clone();
                for at_x in (0..across.len()).step_by(LISTED_TAPS) {
                    let count = LISTED_TAPS.min(across.len() - at_x);
                    for (index, x) in (0..count).rev().zip(&mut taps) {
                        let mut weight = [0.0_f64];
                        self.originals.copy_line(weights, [z, y, x], &mut weight);
                        let may_be_positive = u8::from(weight[0] >= 0.0);
                        let may_be_negative = u8::from(weight[0] <= 0.0);
                        listed[0][index] = may_be_positive * POSITIVE + may_be_negative * NEGATIVE;
                        listed[1][index] = may_be_positive * NEGATIVE + may_be_negative * POSITIVE;
                    }
                    let last_tap = [at_z, at_y, at_x + count - 1];
                    self.problem.cpu.vectorized(
                        #[inline(always)]
                        || {
                            for run in runs {
                                self.leave_line(
                                    run,
                                    last_tap,
                                    &listed[run.is_negative][..count],
                                    &mut spread,
                                    signs,
                                );
                            }
                        },
                    );
                }
            }
        }
    }

    /// Adds the signs of one run's products with part of a line of taps, which ends at `last_tap`
    /// of the piece.
    #[inline(always)]
    fn leave_line(
        &self,
        run: &Run,
        last_tap: [usize; 3],
        listed: &[u8],
        spread: &mut [u8],
        signs: &mut [u8],
    ) {
        let [depth, height, width] = self.tile.outputs.map(|span| span.count);
        let [z, y] = [0, 1].map(|axis| run.first[axis].wrapping_sub(last_tap[axis]));
        // The first output that is reached may lie before the tile.
        let skipped = last_tap[2].saturating_sub(run.first[2]);
        let x = run.first[2].saturating_sub(last_tap[2]);
        let reach = listed.len() + run.len - 1;
        if z >= depth || y >= height || x >= width || skipped >= reach {
            return;
        }
        let mut reached = listed;
        if run.len > 1 {
            spread[..reach + SLACK].fill(0);
            spread[run.len - 1..reach].copy_from_slice(listed);
            for distance in doublings(run.len) {
                slide(spread, reach, distance, |sign, later| sign | later);
            }
            reached = &spread[..reach];
        }
        let line = &mut signs[(z * height + y) * width..][x..width];
        line.iter_mut()
            .zip(&reached[skipped..])
            .for_each(|(sign, reached)| *sign |= reached);
    }
}
