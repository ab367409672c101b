//! The exact test: the largest input in each window of one tile, and the label that follows from it.

use std::ops::Range;

use bytemuck::Zeroable;
use conv_pack::cpu::{Real, Routine, Simd};
use conv_pack::{Rows, Span, Tensor};

use super::buffers::{SCANNED, SurveyBuffers};
use super::labels::{GAP, MAX_PASSES, PLAIN, Verdict, ZERO};
use super::{Guard, GuardBuffers};
use crate::exec::input::COPY_FITS;
use crate::exec::tiling::TileRun;
use crate::kernel::bounds::dense_steps;
use crate::kernel::levels::{Level, level};

/// The most channels that are looked through at a time.
const SCANNED_CHANNELS: usize = 128;
/// The levels that slide together.
const CHUNK: usize = 64;
/// A pass takes as long as this many products of plain sums for each of its points.
const PRODUCTS_PER_POINT: usize = 4;

/// Plain loops, which the compiler vectorises with the CPU's own vectors once they are inlined here.
struct Vectorized<F>(F);

impl<R, F: FnOnce() -> R> Routine for Vectorized<F> {
    type Real = f32;
    type Output = R;
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> R {
        self.0()
    }
}

impl Guard {
    #[inline(always)]
    fn vectorized<R>(&self, loops: impl FnOnce() -> R) -> R {
        self.problem.cpu.with_words::<f32>().run(Vectorized(loops))
    }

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
        let infinite = self.scale.infinite;
        let [mut loudest, mut loudest_finite] = [0; 2];
        windows.fill(0);
        for piece in (0..self.tiling.pieces()).map(|number| self.tiling.piece(number)) {
            // 1. The level of each pixel, over its channels.
            self.measure(tensor, tile.image, self.tiling.inputs(tile, piece), group, points, scanned);
            let [all, finite] = self.vectorized(
                #[inline(always)]
                || {
                    points.iter().fold([0; 2], |[all, finite], &each| {
                        [each.max(all), finite.max(if each < infinite { each } else { 0 })]
                    })
                },
            );
            loudest = all.max(loudest);
            loudest_finite = finite.max(loudest_finite);

            // 2. The largest under the piece's taps. Each step doubles the taps that it stands for.
            for (axis, along) in self.tiling.along().iter().enumerate() {
                let taps = along.taps(piece[axis]).len();
                for covered in (0..).map(|doublings| 1 << doublings).take_while(|&covered| covered < taps) {
                    self.slide(points, covered.min(taps - covered) * steps[axis]);
                }
            }
            self.vectorized(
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
        let is_hidden = loudest >= infinite && self.problem.channels > 1;
        let first_top = Some(loudest_finite.max(least_top)).filter(|&top| !is_hidden && self.scale.is_safe(top));
        Verdict { is_spoiled: (loudest >= infinite).into(), ..self.label(windows, first_top, labels) }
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
        self.vectorized(
            #[inline(always)]
            || {
                if channels.len() == 1 {
                    return levels.iter_mut().zip(rows).for_each(|(most, &value)| *most = level(value).max(*most));
                }
                for (most, row) in levels.iter_mut().zip(rows.chunks_exact(channels.len())) {
                    *most = row.iter().fold(*most, |most, &value| level(value).max(most));
                }
            },
        )
    }

    /// Raises each level to the one that lies `distance` after it. What wraps into the next line is no output's, or is
    /// padding, as in the transform itself.
    fn slide(&self, levels: &mut [Level], distance: usize) {
        self.vectorized(
            #[inline(always)]
            || {
                let count = levels.len().saturating_sub(distance);
                for first in (0..count - count % CHUNK).step_by(CHUNK) {
                    let later: [Level; CHUNK] = *levels[first + distance..].first_chunk().expect("it lies inside");
                    levels[first..][..CHUNK]
                        .iter_mut()
                        .zip(later)
                        .for_each(|(level, later)| *level = later.max(*level));
                }
                for index in count - count % CHUNK..count {
                    levels[index] = levels[index].max(levels[index + distance]);
                }
            },
        )
    }

    /// `first_top` is the highest level that the first pass has let in, if its results are of any use.
    fn label(&self, windows: &[Level], first_top: Option<Level>, labels: &mut [u8]) -> Verdict {
        let infinite = self.scale.infinite;
        let floor_of = |top: Level| top.saturating_sub(self.ratio).max(1);
        let mut floor = first_top.map_or(infinite, floor_of);
        let mut verdict = Verdict::zeroed();
        let [has_patches, has_infinite] = self.vectorized(
            #[inline(always)]
            || {
                let mut found = [false; 2];
                for (label, &window) in labels.iter_mut().zip(windows) {
                    let patch = if window == 0 { ZERO } else { GAP };
                    let is_patched = (window == 0) | (window > infinite);
                    *label = if is_patched { patch } else { PLAIN * u8::from((window < floor) | (window == infinite)) };
                    found = [found[0] | is_patched, found[1] | (window == infinite)];
                }
                found
            },
        );
        verdict.has_patches = has_patches.into();
        let pass_products = PRODUCTS_PER_POINT * self.tiling.points().iter().product::<usize>() * self.tiling.pieces();
        loop {
            // The outputs that are left have levels from 1 up to the floor.
            let is_left = |window: Level| window.wrapping_sub(1) < floor - 1;
            let (left, top) = self.vectorized(
                #[inline(always)]
                || {
                    windows.iter().fold((0_u32, 0), |(left, top), &window| {
                        (left + u32::from(is_left(window)), top.max(if is_left(window) { window } else { 0 }))
                    })
                },
            );
            if left as usize * self.problem.taps() <= pass_products || usize::from(verdict.passes) == MAX_PASSES {
                return Verdict { has_plain: (has_infinite || left > 0).into(), ..verdict };
            }
            // The lowest bit of a level stands for all later bits, so a bound can only follow an odd one.
            verdict.tops[usize::from(verdict.passes)] = top | 1;
            verdict.passes += 1;
            floor = floor_of(top | 1);
            let pass = verdict.passes as u8;
            self.vectorized(
                #[inline(always)]
                || {
                    for (label, &window) in labels.iter_mut().zip(windows) {
                        *label = if window.wrapping_sub(floor) <= top - floor { pass } else { *label };
                    }
                },
            );
        }
    }
}
