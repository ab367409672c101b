//! The input of a run, and the one way to read windows of it: in place, or through a copy.

use std::ops::Range;

use conv_pack::{Bytes, Conversion, Format, Rows, Span, Strides, Tensor};

use super::output_box::OutputBox;
use super::scaler::Scaler;
use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::word::InputType;
use crate::layer::problem::Problem;

/// A batch of images, from the layer's first channel on.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub data: &'a [u8],
    pub strides: Strides,
    /// How to read integers.
    pub bytes: Bytes,
}

impl<'a> Input<'a> {
    /// A view whose copies have this type. Only bytes keep their zero point.
    pub fn tensor(&self, problem: &Problem, wanted: InputType) -> Tensor<'a> {
        let conversion = match (problem.input, wanted) {
            (Format::F64, _) => Conversion::F64,
            (Format::F32, _) => Conversion::F32,
            (Format::F16, _) => Conversion::F16,
            (Format::Bf16, _) => Conversion::Bf16,
            (_, InputType::Float) if problem.cpu.has_doubles() => {
                Conversion::BytesToF64(self.bytes)
            }
            (_, InputType::Float) => Conversion::BytesToF32(self.bytes),
            (_, InputType::I16) => Conversion::BytesToI16(self.bytes),
            (_, InputType::U8) => Conversion::Bytes(self.bytes),
            (_, InputType::I8) => Conversion::Bytes(self.bytes.as_signed()),
        };
        Tensor::on(
            problem.cpu,
            self.data,
            conversion,
            self.strides,
            problem.axes.map(|axis| axis.input),
        )
        .with_margins(problem.margins)
    }
}

/// A copy fails only where an algorithm has miscounted.
pub const COPY_FITS: &str = "the copy lies within the input and the scratch";

/// Pixels of the input with their channels side by side.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    /// Starts with the first channel of the first pixel.
    pub data: &'a [u8],
    /// The bytes from image to image, and from pixel to pixel along each axis.
    pub steps: [usize; 4],
    /// Whether it is packets, of which one holds an infinity.
    pub has_infinities: bool,
}

/// Gives a kernel its windows.
pub struct Reader<'a> {
    pub tensor: Tensor<'a>,
    buffer: &'a mut [u8],
    /// With this, the copies are packets.
    scaler: Option<Scaler<'a>>,
    /// What the buffer holds.
    held: Option<(Range<usize>, [Span; 3], Range<usize>)>,
}

impl<'a> Reader<'a> {
    pub fn new(tensor: Tensor<'a>, buffer: &'a mut [u8]) -> Reader<'a> {
        Reader {
            tensor,
            buffer,
            scaler: None,
            held: None,
        }
    }

    /// Has the scaler make the copies, if there is one.
    pub fn scaled_by(self, scaler: Option<Scaler<'a>>) -> Reader<'a> {
        Reader { scaler, ..self }
    }

    /// Whether the latest copy is packets, of which one holds an infinity.
    fn has_infinities(&self) -> bool {
        self.scaler
            .as_ref()
            .is_some_and(|scaler| scaler.met_infinity)
    }

    /// Copies some words of the virtual matrix over a group's channels, for a block whose pixels
    /// are consecutive rows of it. They come to lie `pitch` bytes apart.
    pub fn read_im2col(
        &mut self,
        problem: &Problem,
        block: &OutputBox,
        channels: Range<usize>,
        tap_bytes: usize,
        words: Range<usize>,
        pitch: usize,
    ) -> Window<'_> {
        self.held = None;
        let to = Rows {
            data: self.buffer,
            pitch,
        };
        let operands = |bytes: usize| bytes / self.tensor.conversion.operand_bytes();
        let copied = if let Some(scaler) = &mut self.scaler {
            scaler.met_infinity = false;
            scaler.copy_im2col(&self.tensor, &problem.axes, block, channels, words, to)
        } else {
            let [planes, lines, pixels] = problem.output_size();
            let [z, y, x] = &block.along;
            let first = offset(
                [block.images.start, z.start, y.start, x.start],
                dense_steps([1, planes, lines, pixels], 1),
            );
            let rows = first..first + block.pixels();
            let [start, end] =
                [words.start, words.end].map(|word| operands(word * problem.cpu.word_bytes));
            self.tensor.copy_im2col(
                &problem.axes,
                channels,
                operands(tap_bytes),
                [rows, start..end],
                to,
            )
        };
        copied.expect(COPY_FITS);
        Window {
            data: self.buffer,
            steps: [0, 0, 0, pitch],
            has_infinities: self.has_infinities(),
        }
    }

    /// The buffer, for another use.
    pub fn buffer(&mut self) -> &mut [u8] {
        self.held = None;
        self.buffer
    }

    /// Some channels of the pixels in a box, which lies inside the images. With a `pitch` they are
    /// copied that many bytes apart, unless the last call did that. Without one, the input must
    /// [lie as](Problem::lies_as) the kernel wants it.
    #[inline]
    pub fn read(
        &mut self,
        images: Range<usize>,
        spans: [Span; 3],
        channels: Range<usize>,
        pitch: Option<usize>,
    ) -> Window<'_> {
        let tensor = &self.tensor;
        let [depth, height, width] = spans.map(|span| span.count);
        if depth == 0 || height == 0 || width == 0 {
            return Window {
                data: &[],
                steps: [0; 4],
                has_infinities: false,
            };
        }
        let Some(pitch) = pitch else {
            let bytes = tensor.conversion.stored_bytes();
            let [_, lines, pixels] = tensor.size;
            let [z, y, x] = spans.map(|span| span.first as usize);
            let dense = dense_steps(tensor.size, tensor.strides.pixel * bytes);
            let [deep, down, across] =
                [0, 1, 2].map(|axis| dense[axis].wrapping_mul(spans[axis].step));
            let data = tensor
                .from(images.start, (z * lines + y) * pixels + x, channels.start)
                .expect(COPY_FITS);
            return Window {
                data,
                steps: [tensor.strides.image * bytes, deep, down, across],
                has_infinities: false,
            };
        };
        let steps = dense_steps([images.len(), depth, height, width], pitch);
        let wanted = Some((images.clone(), spans, channels.clone()));
        if self.held != wanted {
            if let Some(scaler) = &mut self.scaler {
                scaler.met_infinity = false;
            }
            for (index, image) in images.enumerate() {
                let rows = Rows {
                    data: &mut self.buffer[index * steps[0]..],
                    pitch,
                };
                let copied = match &mut self.scaler {
                    Some(scaler) => {
                        scaler.copy_window(tensor, image, spans, channels.clone(), rows)
                    }
                    None => tensor.copy_window(image, spans, channels.clone(), rows),
                };
                copied.expect(COPY_FITS);
            }
            self.held = wanted;
        }
        Window {
            data: self.buffer,
            steps,
            has_infinities: self.has_infinities(),
        }
    }
}
