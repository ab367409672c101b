//! The quick test: whether every window of some tiles holds a loud input.
//!
//! Neighbouring outputs share part of their windows, so a loud input there serves them all. The
//! probe tries one pixel for each such *chunk* of outputs. Only where that is faint does it search
//! all that they share, and then halve the chunk.

use std::ops::Range;

use conv_pack::{Axis, Format, Margins, Span, Tensor};
use half::f16;

use super::Guard;
use crate::exec::tiling::TileRun;
use crate::kernel::levels::{Level, at_level};

/// The channels that are read without a branch between them.
const TOGETHER: usize = 8;
/// A survey reads this many pixels while a search reads one, but setting it up takes as long as a
/// search of so many.
const SURVEY_GAIN: usize = 8;
const LEAST_BUDGET: usize = 64;
/// The highest 16 bits of a float, without its sign.
const MAGNITUDE_BITS: u16 = 0x7fff;

/// The words of 16 bits that are tested at once.
const GLANCE: usize = 16;

/// The masks for the words from an element's highest on, if elements have so many bytes.
fn glance(bytes: usize) -> Option<&'static [i16; GLANCE]> {
    const M: i16 = MAGNITUDE_BITS as i16;
    match bytes {
        2 => Some(&[M; GLANCE]),
        4 => Some(&[M, 0, M, 0, M, 0, M, 0, M, 0, M, 0, M, 0, M, 0]),
        _ => None,
    }
}

/// One axis of the outputs, and of the stored input.
struct Line<'a> {
    axis: &'a Axis,
    outputs: Span,
    /// How many taps earlier the next output meets the same input, or 0 if it never does.
    shift: usize,
    /// The most outputs that share an input.
    chunk: usize,
    /// The bytes from one stored position to the next.
    step: usize,
}

struct Probe<'a> {
    lines: [Line<'a>; 3],
    margins: Option<&'a Margins>,
    /// The input, from the highest 16 bits of the group's first element on.
    data: &'a [u8],
    channels: usize,
    channel_step: usize,
    /// If the channels lie side by side, what keeps their magnitudes in a pixel's first words.
    glance: Option<&'static [i16; GLANCE]>,
    /// The least that the highest 16 bits of a loud input can be, without the sign.
    least: u16,
    /// The pixels that searches may still read. After that many, a survey is quicker.
    budget: usize,
}

impl Guard {
    /// Whether the first pass is certain to serve all outputs of some tiles, whose inputs have at
    /// most this level.
    #[inline]
    pub fn is_quickly_cleared(
        &self,
        tensor: &Tensor<'_>,
        run: &TileRun,
        group: usize,
        loudest: Level,
    ) -> bool {
        let least = loudest.saturating_sub(self.pass_rules.ratio);
        if !self.pass_rules.scale.is_safe(loudest) || !self.pass_rules.scale.is_safe(least) {
            return loudest == 0;
        }
        let stored = tensor.without_margins();
        let bytes = stored.conversion.stored_bytes();
        let pixel = stored.strides.pixel * bytes;
        let steps = [
            stored.size[1] * stored.size[2] * pixel,
            stored.size[2] * pixel,
            pixel,
        ];
        let line = |index: usize| {
            let along = &self.tiling.along()[index];
            Line {
                axis: &along.axis,
                outputs: run.outputs[index],
                shift: along.shift,
                chunk: along.sharing,
                step: steps[index],
            }
        };
        let Some(data) = stored.from(run.image, 0, self.channels(group).start) else {
            return false;
        };
        let mut probe = Probe {
            lines: [line(0), line(1), line(2)],
            margins: self.problem.margins.as_ref(),
            data: &data[bytes - size_of::<u16>()..],
            channels: self.problem.channels,
            channel_step: stored.strides.channel * bytes,
            glance: glance(bytes).filter(|_| {
                stored.strides.channel == 1 && self.problem.channels * bytes >= 2 * GLANCE
            }),
            least: if self.problem.input == Format::F16 {
                f16::from_f32_const(at_level(least)).to_bits() + 1
            } else {
                least
            },
            budget: LEAST_BUDGET
                + run.tiles * self.tiling.points().iter().product::<usize>() / SURVEY_GAIN,
        };
        probe.covers_all()
    }
}

impl Line<'_> {
    #[inline]
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Line {
            chunk,
            outputs: Span { count, .. },
            ..
        } = *self;
        let mut next = 0;
        std::iter::from_fn(move || {
            let outputs = next..count.min(next + chunk);
            next = outputs.end;
            (!outputs.is_empty()).then_some(outputs)
        })
    }

    /// The first tap of a chunk's first output that all its others meet too.
    #[inline]
    fn first_shared(&self, chunk: &Range<usize>) -> usize {
        (chunk.len() - 1) * self.shift
    }
}

impl Probe<'_> {
    /// The bytes before a tap of a chunk's first output along one axis, unless it lies in zero
    /// padding.
    #[inline]
    fn offset(&self, index: usize, chunk: &Range<usize>, tap: usize) -> Option<usize> {
        let line = &self.lines[index];
        let position = line
            .axis
            .position(line.outputs.at(chunk.start) as usize, tap) as usize;
        (position < line.axis.input).then(|| {
            self.margins
                .map_or(position, |margins| margins.source(index, position))
                * line.step
        })
    }

    /// Whether a pixel is loud. Mostly its first channels are, and they lie in one vector.
    #[inline(always)]
    fn is_loud(&self, pixel: usize) -> bool {
        let words = self.data[pixel..].first_chunk::<{ 2 * GLANCE }>();
        let is_loud_at_a_glance = self.glance.zip(words).is_some_and(|(masks, words)| {
            let words: [i16; GLANCE] = bytemuck::cast(*words);
            let magnitudes = words
                .iter()
                .zip(masks)
                .map(|(word, mask)| i16::from_le(*word) & mask);
            magnitudes.fold(false, |any, magnitude| {
                any | (magnitude >= self.least as i16)
            })
        });
        is_loud_at_a_glance || self.has_loud_channel(pixel)
    }

    #[inline(never)]
    fn has_loud_channel(&self, pixel: usize) -> bool {
        let magnitude = |channel: usize| {
            let bits = self.data[pixel + channel * self.channel_step..]
                .first_chunk()
                .copied()
                .unwrap_or_default();
            u16::from_le_bytes(bits) & MAGNITUDE_BITS
        };
        let mut first = 0;
        while first + TOGETHER <= self.channels {
            if (first..first + TOGETHER).fold(0, |most, channel| magnitude(channel).max(most))
                >= self.least
            {
                return true;
            }
            first += TOGETHER;
        }
        (first..self.channels).any(|channel| magnitude(channel) >= self.least)
    }

    #[inline]
    fn covers_all(&mut self) -> bool {
        for zs in self.lines[0].chunks() {
            let plane = self.offset(0, &zs, self.lines[0].first_shared(&zs));
            for ys in self.lines[1].chunks() {
                let line = plane
                    .zip(self.offset(1, &ys, self.lines[1].first_shared(&ys)))
                    .map(|(z, y)| z + y);
                for xs in self.lines[2].chunks() {
                    let pixel = line.zip(self.offset(2, &xs, self.lines[2].first_shared(&xs)));
                    let is_first_try_loud = pixel.is_some_and(|(line, x)| self.is_loud(line + x));
                    if !is_first_try_loud && !self.covers([zs.clone(), ys.clone(), xs]) {
                        return false;
                    }
                }
            }
        }
        true
    }

    /// Whether each window of a chunk holds a loud input. Gives `false` too once the budget is
    /// spent.
    #[inline(never)]
    fn covers(&mut self, chunk: [Range<usize>; 3]) -> bool {
        let [deep, down, across] = [0, 1, 2].map(|index| {
            let line = &self.lines[index];
            let inside = line.axis.taps(line.outputs.at(chunk[index].start) as usize);
            inside.start.max(line.first_shared(&chunk[index]))..inside.end
        });
        for z in deep {
            for y in down.clone() {
                let Some(budget) = self.budget.checked_sub(across.len()) else {
                    return false;
                };
                self.budget = budget;
                let Some((z, y)) = self
                    .offset(0, &chunk[0], z)
                    .zip(self.offset(1, &chunk[1], y))
                else {
                    continue;
                };
                if across
                    .clone()
                    .filter_map(|x| self.offset(2, &chunk[2], x))
                    .any(|x| self.is_loud(z + y + x))
                {
                    return true;
                }
            }
        }
        let Some(axis) = (0..3)
            .filter(|&axis| chunk[axis].len() > 1)
            .max_by_key(|&axis| chunk[axis].len())
        else {
            return false;
        };
        let Range { start, end } = chunk[axis];
        [start..start.midpoint(end), start.midpoint(end)..end]
            .into_iter()
            .all(|half| {
                let mut smaller = chunk.clone();
                smaller[axis] = half;
                self.covers(smaller)
            })
    }
}
