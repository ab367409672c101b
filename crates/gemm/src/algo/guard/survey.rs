//! The exact test: the largest input in each window of one tile, and the label that follows from it.

use std::ops::Range;

use conv_pack::cpu::Real;
use conv_pack::{Rows, Span, Tensor};

use super::buffers::{SCANNED, SurveyBuffers};
use super::labels::Verdict;
use super::vectorized::{doublings, slide, vectorized};
use super::{Guard, GuardBuffers};
use crate::exec::input::COPY_FITS;
use crate::exec::tiling::TileRun;
use crate::kernel::bounds::dense_steps;
use crate::kernel::levels::{Level, highest_among, level};

/// The most channels that are looked through at a time.
const SCANNED_CHANNELS: usize = 128;

impl Guard {
    /// Labels the outputs of a single tile, for one group. Its largest input counts as at least `least_top`.
    pub fn survey(
        &self,
        tensor: &Tensor<'_>,
        tile: &TileRun,
        group: usize,
        least_top: Level,
        labels: &mut [u8],
        buffers: &mut GuardBuffers<'_>,
    ) -> Verdict {
        let SurveyBuffers { scanned, points, windows } = &mut buffers.survey;
        let [depth, height, width] = tile.outputs.map(|span| span.count);
        let windows = &mut windows[..depth * height * width];
        let steps = dense_steps(self.tiling.points(), 1);
        let infinite = self.passes.scale.infinite;
        let [mut loudest, mut loudest_finite] = [0; 2];
        windows.fill(0);
        for piece in (0..self.tiling.pieces()).map(|number| self.tiling.piece(number)) {
            // 1. The level of each pixel, over its channels.
            self.measure(tensor, tile.image, self.tiling.inputs(tile, piece), group, points, scanned);
            let [all, finite] = vectorized(
                self.problem.cpu,
                #[inline(always)]
                || {
                    points.iter().fold([0; 2], |[all, finite], &each| {
                        [each.max(all), finite.max(if each < infinite { each } else { 0 })]
                    })
                },
            );
            loudest = all.max(loudest);
            loudest_finite = finite.max(loudest_finite);

            // 2. The largest under the piece's taps.
            for (axis, along) in self.tiling.along().iter().enumerate() {
                let taps = along.taps(piece[axis]).len();
                for distance in doublings(taps) {
                    // What wraps into the next line is no output's, or is padding, as in the transform itself.
                    vectorized(
                        self.problem.cpu,
                        #[inline(always)]
                        || slide(points, distance * steps[axis], Level::max),
                    );
                }
            }
            vectorized(
                self.problem.cpu,
                #[inline(always)]
                || {
                    for (line, windows) in windows.chunks_exact_mut(width).enumerate() {
                        let levels = &points[line / height * steps[0] + line % height * steps[1]..];
                        windows.iter_mut().zip(levels).for_each(|(window, &level)| *window = level.max(*window));
                    }
                },
            );
        }
        // A pixel's NaN hides the finite values of its other channels, which the first pass has let in all the same.
        let is_hidden = self.problem.channels > 1;
        let is_spoiled = loudest >= infinite && (is_hidden || self.passes.costs.further.is_none());
        let first_top =
            Some(loudest_finite.max(least_top)).filter(|&top| !is_spoiled && self.passes.scale.is_safe(top));
        self.passes.label(windows, first_top, labels)
    }

    /// Gives each pixel under some spans the highest level among a group's channels.
    fn measure(
        &self,
        tensor: &Tensor<'_>,
        image: usize,
        spans: [Span; 3],
        group: usize,
        points: &mut [Level],
        scanned: &mut [f64],
    ) {
        let [planes, lines, pixels] = spans;
        let all = self.channels(group);
        let word_bytes = self.problem.cpu.word_bytes;
        points.fill(0);
        for z in planes.inside(tensor.size[0]) {
            for y in lines.inside(tensor.size[1]) {
                let inside = pixels.inside(tensor.size[2]);
                let levels = &mut points[(z * lines.count + y) * pixels.count..][inside.clone()];
                for first in all.clone().step_by(SCANNED_CHANNELS) {
                    let channels = first..all.end.min(first + SCANNED_CHANNELS);
                    let longest = SCANNED / channels.len();
                    for (x, levels) in inside.clone().step_by(longest).zip(levels.chunks_mut(longest)) {
                        let span = Span { first: pixels.at(x), count: levels.len(), ..pixels };
                        let rows = Rows { data: bytemuck::cast_slice_mut(scanned), pitch: word_bytes * channels.len() };
                        tensor
                            .copy_line(image, [planes.at(z), lines.at(y)], span, channels.clone(), rows)
                            .expect(COPY_FITS);
                        match self.problem.cpu.has_doubles() {
                            true => self.take_in::<f64>(scanned, &channels, levels),
                            false => self.take_in::<f32>(bytemuck::cast_slice(scanned), &channels, levels),
                        }
                    }
                }
            }
        }
    }

    fn take_in<T: Real>(&self, rows: &[T], channels: &Range<usize>, levels: &mut [Level]) {
        vectorized(
            self.problem.cpu,
            #[inline(always)]
            || {
                if channels.len() == 1 {
                    return levels.iter_mut().zip(rows).for_each(|(most, &value)| *most = level(value).max(*most));
                }
                for (most, row) in levels.iter_mut().zip(rows.chunks_exact(channels.len())) {
                    *most = highest_among(row).max(*most);
                }
            },
        )
    }
}
