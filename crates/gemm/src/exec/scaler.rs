//! Copies of the input in [packets](crate::kernel::scaled), for the fast precision.

use std::ops::Range;

use conv_pack::cpu::Cpu;
use conv_pack::{Axis, Result, Rows, Span, Tensor};

use super::scratch::{Scratch, odd_lines};
use crate::kernel::scaled::{Packets, RowScaling};
use crate::kernel::word::InputType;
use crate::layer::problem::Problem;

/// The pixels that are converted to rows of f32 at a time, one packet of each. They stay in the first-level cache.
const STAGED_PIXELS: usize = 16;

pub struct Scaler<'a> {
    cpu: Cpu,
    packets: Packets,
    /// One for each channel of the layer.
    factors: &'a [f32],
    /// Whether the input is rows of f32 already.
    reads_in_place: bool,
    stage: &'a mut [f32],
    /// Whether a copy has met an infinity since this was cleared.
    pub met_infinity: bool,
}

impl<'a> Scaler<'a> {
    pub fn new<'s: 'a>(
        problem: &Problem,
        packets: Packets,
        factors: &'a [f32],
        scratch: &mut Scratch<'s>,
    ) -> Scaler<'a> {
        let reads_in_place = problem.lies_as(InputType::Float, problem.channels);
        let stage = scratch.take(STAGED_PIXELS * odd_lines(2 * packets.pairs()));
        Scaler { cpu: problem.cpu, packets, factors, reads_in_place, stage, met_infinity: false }
    }

    /// As [`Tensor::copy_window`], for the channels of a group and a box that lies inside the image.
    pub fn copy_window(
        &mut self,
        tensor: &Tensor<'_>,
        image: usize,
        [planes, lines, pixels]: [Span; 3],
        channels: Range<usize>,
        to: Rows<'_>,
    ) -> Result<()> {
        let to_step = to.pitch / size_of::<u32>();
        let words: &mut [u32] = bytemuck::cast_slice_mut(to.data);
        for number in 0..planes.count * lines.count {
            let line = [planes.at(number / lines.count), lines.at(number % lines.count)];
            let to = &mut words[number * pixels.count * to_step..];
            let stored = tensor
                .line_start(line)
                .filter(|_| self.reads_in_place)
                .and_then(|start| tensor.from(image, start + pixels.first as usize, channels.start));
            if let Some(from) = stored {
                let scaling = RowScaling {
                    packets: self.packets,
                    factors: &self.factors[channels.clone()],
                    rows: pixels.count,
                    from: bytemuck::cast_slice(from),
                    from_step: tensor.strides.pixel.wrapping_mul(pixels.step),
                    to,
                    to_step,
                };
                self.met_infinity |= scaling.copy(self.cpu);
                continue;
            }
            for packet in 0..self.packets.count() {
                let own = self.channels_of(packet, &channels);
                let to = &mut to[packet * self.packets.words()..];
                self.copy_staged(&own, pixels.count, to, to_step, &|some, stage| {
                    let span = Span { first: pixels.at(some.start), count: some.len(), ..pixels };
                    tensor.copy_line(image, line, span, own.clone(), stage)
                })?;
            }
        }
        Ok(())
    }

    /// As [`Tensor::copy_im2col`], for some rows and words of the virtual matrix. The words are whole packets.
    pub fn copy_im2col(
        &mut self,
        tensor: &Tensor<'_>,
        axes: &[Axis; 3],
        channels: Range<usize>,
        [rows, words]: [Range<usize>; 2],
        to: Rows<'_>,
    ) -> Result<()> {
        let to_step = to.pitch / size_of::<u32>();
        let to: &mut [u32] = bytemuck::cast_slice_mut(to.data);
        for word in words.clone().step_by(self.packets.words()) {
            let tap = word / self.packets.pixel_words();
            let own = self.channels_of(word / self.packets.words() % self.packets.count(), &channels);
            self.copy_staged(&own, rows.len(), &mut to[word - words.start..], to_step, &|some, stage| {
                let block = [rows.start + some.start..rows.start + some.end, tap * own.len()..(tap + 1) * own.len()];
                tensor.copy_im2col(axes, own.clone(), own.len(), block, stage)
            })?;
        }
        Ok(())
    }

    /// The channels of the layer that one packet of a group holds.
    fn channels_of(&self, packet: usize, group: &Range<usize>) -> Range<usize> {
        let own = self.packets.channels_of(packet..packet + 1);
        group.start + own.start..group.start + own.end
    }

    /// Writes one packet of `count` rows, which `stage_rows` copies as floats a few at a time.
    fn copy_staged(
        &mut self,
        channels: &Range<usize>,
        count: usize,
        to: &mut [u32],
        to_step: usize,
        stage_rows: &dyn Fn(Range<usize>, Rows<'_>) -> Result<()>,
    ) -> Result<()> {
        let from_step = self.stage.len() / STAGED_PIXELS;
        for first in (0..count).step_by(STAGED_PIXELS) {
            let rows = STAGED_PIXELS.min(count - first);
            let stage = Rows { data: bytemuck::cast_slice_mut(self.stage), pitch: from_step * size_of::<f32>() };
            stage_rows(first..first + rows, stage)?;
            let scaling = RowScaling {
                packets: self.packets.holding(channels),
                factors: &self.factors[channels.clone()],
                rows,
                from: self.stage,
                from_step,
                to: &mut to[first * to_step..],
                to_step,
            };
            self.met_infinity |= scaling.copy(self.cpu);
        }
        Ok(())
    }
}
