//! Copies of the input in [packets](crate::kernel::scaled), for the fast precision.

use std::ops::Range;

use conv_pack::cpu::Cpu;
use conv_pack::{Axis, Result, Rows, Span, Tensor};

use super::output_box::OutputBox;
use super::scratch::{Scratch, odd_lines};
use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::scaled::{Packets, RowScaling};
use crate::kernel::word::InputType;
use crate::layer::problem::Problem;

/// The pixels that are converted to rows of f32 at a time, one packet of each. Most stay in the
/// first-level cache.
const STAGED_PIXELS: usize = 32;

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
        Scaler {
            cpu: problem.cpu,
            packets,
            factors,
            reads_in_place,
            stage,
            met_infinity: false,
        }
    }

    /// As [`Tensor::copy_window`], for the channels of a group and a box that lies inside the
    /// image.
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
        // Short lines go together, as far as they follow each other in the input or fit the stage.
        let together = match self.reads_in_place {
            true if pixels == Span::all(tensor.size[2]) && lines.step == 1 => lines.count,
            true => 1,
            false => (STAGED_PIXELS / pixels.count).max(1),
        };
        for z in 0..planes.count {
            for y in (0..lines.count).step_by(together) {
                let plane = Span {
                    first: planes.at(z),
                    count: 1,
                    ..planes
                };
                let some = Span {
                    first: lines.at(y),
                    count: together.min(lines.count - y),
                    ..lines
                };
                let to = &mut words[(z * lines.count + y) * pixels.count * to_step..];
                self.copy_lines(tensor, image, [plane, some, pixels], &channels, to, to_step)?;
            }
        }
        Ok(())
    }

    /// Copies one line, or several that go together. The channels start with a packet.
    fn copy_lines(
        &mut self,
        tensor: &Tensor<'_>,
        image: usize,
        [plane, lines, pixels]: [Span; 3],
        channels: &Range<usize>,
        to: &mut [u32],
        to_step: usize,
    ) -> Result<()> {
        let rows = lines.count * pixels.count;
        let packets = self.packets.holding(channels);
        if self.reads_in_place {
            let start = tensor.line_start([plane.first, lines.first]);
            let from = start.and_then(|start| {
                tensor.from(image, start + pixels.first as usize, channels.start)
            });
            let scaling = RowScaling {
                packets,
                factors: &self.factors[channels.clone()],
                rows,
                from: bytemuck::cast_slice(from.expect("the box lies inside the image")),
                from_step: tensor.strides.pixel.wrapping_mul(pixels.step),
                to,
                to_step,
            };
            self.met_infinity |= scaling.copy(self.cpu);
            return Ok(());
        }
        let from_step = self.stage.len() / STAGED_PIXELS;
        for (packet, own) in packets.each().enumerate() {
            let own = channels.start + own.start..channels.start + own.end;
            for first in (0..rows).step_by(STAGED_PIXELS) {
                let staged = STAGED_PIXELS.min(rows - first);
                // Several lines are staged whole.
                let some = Span {
                    first: pixels.at(first),
                    count: staged / lines.count,
                    ..pixels
                };
                let stage = Rows {
                    data: bytemuck::cast_slice_mut(self.stage),
                    pitch: from_step * size_of::<f32>(),
                };
                tensor.copy_window(image, [plane, lines, some], own.clone(), stage)?;
                let scaling = RowScaling {
                    packets: packets.holding(&own),
                    factors: &self.factors[own.clone()],
                    rows: staged,
                    from: self.stage,
                    from_step,
                    to: &mut to[first * to_step + packet * packets.words()..],
                    to_step,
                };
                self.met_infinity |= scaling.copy(self.cpu);
            }
        }
        Ok(())
    }

    /// Copies some words of a block's rows of the virtual matrix, which are whole packets. Taps in
    /// the padding are left as they are, since the kernel does not read them.
    pub fn copy_im2col(
        &mut self,
        tensor: &Tensor<'_>,
        axes: &[Axis; 3],
        block: &OutputBox,
        channels: Range<usize>,
        words: Range<usize>,
        to: Rows<'_>,
    ) -> Result<()> {
        let to_step = to.pitch / size_of::<u32>();
        let to: &mut [u32] = bytemuck::cast_slice_mut(to.data);
        let row_steps = dense_steps(block.extent(), to_step);
        let tap_steps = dense_steps(axes.map(|axis| axis.kernel), 1);
        let tap_words = self.packets.pixel_words();
        for tap in words.start / tap_words..words.end.div_ceil(tap_words) {
            let own_words = words.start.max(tap * tap_words)..words.end.min((tap + 1) * tap_words);
            let packet_at = |word: usize| (word - tap * tap_words) / self.packets.words();
            let own = self
                .packets
                .channels_of(packet_at(own_words.start)..packet_at(own_words.end));
            let own = channels.start + own.start..channels.start + own.end;
            let spans = [0, 1, 2].map(|index| {
                let axis = &axes[index];
                let outputs = &block.along[index];
                let first = axis.position(outputs.start, tap / tap_steps[index] % axis.kernel);
                Span {
                    first,
                    count: outputs.len(),
                    step: axis.stride,
                }
            });
            let [planes, lines, pixels] =
                [0, 1, 2].map(|index| spans[index].inside(axes[index].input));
            if pixels.is_empty() {
                continue;
            }
            for (index, image) in block.images.clone().enumerate() {
                for (z, y) in planes
                    .clone()
                    .flat_map(|z| lines.clone().map(move |y| (z, y)))
                {
                    let one = |span: Span, at: usize| Span {
                        first: span.at(at),
                        count: 1,
                        step: 1,
                    };
                    let line = [
                        one(spans[0], z),
                        one(spans[1], y),
                        spans[2].clipped(axes[2].input),
                    ];
                    let start = offset([index, z, y, pixels.start], row_steps) + own_words.start
                        - words.start;
                    self.copy_lines(tensor, image, line, &own, &mut to[start..], to_step)?;
                }
            }
        }
        Ok(())
    }
}
