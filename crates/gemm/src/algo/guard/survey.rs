//! The exact test: the largest input in each window of one tile, and the label that follows from
//! it.

use conv_pack::cpu::Real;
use conv_pack::{Span, Tensor};

use super::buffers::{SCANNED, SurveyBuffers};
use super::labels::Verdict;
use super::sliding::{SLACK, doublings, slide};
use super::{Guard, GuardBuffers};
use crate::exec::input::{Reader, Window};
use crate::exec::output_box::parts;
use crate::exec::tiling::TileRun;
use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::levels::{Level, highest_among, level};
use crate::kernel::word::InputType;

/// The most channels that are copied at a time.
const SCANNED_CHANNELS: usize = 128;

impl Guard {
    /// Labels the outputs of a single tile, for one group. Its largest input counts as at least
    /// `least_top`.
    pub fn survey(
        &self,
        tensor: &Tensor<'_>,
        tile: &TileRun,
        group: usize,
        least_top: Level,
        labels: &mut [u8],
        buffers: &mut GuardBuffers<'_>,
    ) -> Verdict {
        let SurveyBuffers {
            scanned,
            points,
            windows,
        } = &mut buffers.survey;
        let [depth, height, width] = tile.outputs.map(|span| span.count);
        let windows = &mut windows[..depth * height * width];
        let steps = dense_steps(self.tiling.points(), 1);
        let infinite = self.pass_rules.scale.infinite;
        let mut loudest = 0;
        let mut loudest_finite = 0;
        windows.fill(0);
        for piece in (0..self.tiling.pieces()).map(|number| self.tiling.piece(number)) {
            // 1. The level of each pixel, over its channels.
            self.measure(
                tensor,
                tile.image,
                self.tiling.inputs(tile, piece),
                group,
                points,
                scanned,
            );
            let points = &mut **points;
            let windows = &mut *windows;
            let taps = [0, 1, 2].map(|axis| self.tiling.along()[axis].taps(piece[axis]).len());
            let [all, finite] = self.problem.cpu.vectorized(
                #[inline(always)]
                move || {
                    // Less the level of infinity, the finite ones wrap around to the top. The slack
                    // has some.
                    let mut all = 0;
                    let mut finite = 0;
                    for &level in &*points {
                        all = level.max(all);
                        finite = level.wrapping_sub(infinite).max(finite);
                    }
                    // 2. The largest level under the piece's taps. What wraps into the next line is
                    //    no output's, or is padding, as in the transform itself.
                    let count = points.len() - SLACK;
                    for axis in 0..3 {
                        for distance in doublings(taps[axis]) {
                            slide(points, count, distance * steps[axis], Level::max);
                        }
                    }
                    for (z, windows) in windows.chunks_mut(height * width).enumerate() {
                        for (y, windows) in windows.chunks_mut(width).enumerate() {
                            let levels = &points[offset([z, y, 0], steps)..];
                            windows
                                .iter_mut()
                                .zip(levels)
                                .for_each(|(window, &level)| *window = level.max(*window));
                        }
                    }
                    [all, finite.wrapping_add(infinite)]
                },
            );
            loudest = all.max(loudest);
            loudest_finite = finite.max(loudest_finite);
        }
        // A pixel's NaN hides the finite values of its other channels, which the first pass has let
        // in all the same.
        let is_hidden = self.problem.channels > 1;
        let is_spoiled =
            loudest >= infinite && (is_hidden || self.pass_rules.costs.further.is_none());
        let first_top = Some(loudest_finite.max(least_top))
            .filter(|&top| !is_spoiled && self.pass_rules.scale.is_safe(top));
        let signs_cost = |most: f64| self.infinities(tensor, tile, group).cost(most, scanned);
        self.pass_rules
            .label(windows, first_top, signs_cost, labels)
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
        let all = self.channels(group);
        let inside = [0, 1, 2].map(|axis| spans[axis].inside(tensor.size[axis]));
        let size = inside.each_ref().map(|inside| inside.len());
        let steps = dense_steps(spans.map(|span| span.count), 1);
        let in_place = self.problem.lies_as(InputType::Float, all.len());
        let together = if in_place {
            all.len()
        } else {
            all.len().min(SCANNED_CHANNELS)
        };
        let most = if in_place {
            usize::MAX
        } else {
            SCANNED / together
        };
        let mut reader = Reader::new(*tensor, bytemuck::cast_slice_mut(scanned));
        points.fill(0);
        for part in parts(size, [1, (most / size[2].max(1)).max(1), most]) {
            let first = [0, 1, 2].map(|axis| inside[axis].start + part[axis].start);
            let read = [0, 1, 2].map(|axis| Span {
                first: spans[axis].at(first[axis]),
                count: part[axis].len(),
                ..spans[axis]
            });
            for channel in all.clone().step_by(together) {
                let channels = together.min(all.end - channel);
                let pitch = (!in_place).then_some(channels * self.problem.cpu.word_bytes);
                let window =
                    reader.read(image..image + 1, read, channel..channel + channels, pitch);
                let extent = [read[1].count, read[2].count];
                let levels = &mut points[offset(first, steps)..];
                match self.problem.cpu.has_doubles() {
                    true => self.take_in::<f64>(window, extent, channels, levels, steps[1]),
                    false => self.take_in::<f32>(window, extent, channels, levels, steps[1]),
                }
            }
        }
    }

    /// Raises the levels of some lines, which lie `pitch` apart, to those of a window's pixels.
    fn take_in<T: Real>(
        &self,
        window: Window<'_>,
        [lines, pixels]: [usize; 2],
        channels: usize,
        levels: &mut [Level],
        pitch: usize,
    ) {
        let values: &[T] = bytemuck::cast_slice(window.data);
        let [_, _, down, across] = window.steps.map(|bytes| bytes / size_of::<T>());
        self.problem.cpu.vectorized(
            #[inline(always)]
            move || {
                for line in 0..lines {
                    let values = &values[line * down..];
                    let levels = &mut levels[line * pitch..][..pixels];
                    if channels == 1 && across == 1 {
                        levels
                            .iter_mut()
                            .zip(values)
                            .for_each(|(most, &value)| *most = level(value).max(*most));
                        continue;
                    }
                    for (pixel, most) in levels.iter_mut().enumerate() {
                        *most = highest_among(&values[pixel * across..][..channels]).max(*most);
                    }
                }
            },
        )
    }
}
