//! The input of a run, and the one way to read windows of it: in place, or through a copy.

use std::ops::Range;

use conv_pack::{Bytes, Conversion, Format, Rows, Span, Strides, Tensor};

use crate::kernel::bounds::dense_steps;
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
            (_, InputType::Float) if problem.cpu.has_doubles() => Conversion::BytesToF64(self.bytes),
            (_, InputType::Float) => Conversion::BytesToF32(self.bytes),
            (_, InputType::I16) => Conversion::BytesToI16(self.bytes),
            (_, InputType::U8) => Conversion::Bytes(self.bytes),
            (_, InputType::I8) => Conversion::Bytes(self.bytes.as_signed()),
        };
        Tensor::on(problem.cpu, self.data, conversion, self.strides, problem.axes.map(|axis| axis.input))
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
}

/// Gives a kernel its windows.
pub struct Reader<'a> {
    pub tensor: Tensor<'a>,
    buffer: &'a mut [u8],
    /// What the buffer holds.
    held: Option<(Range<usize>, [Span; 3], Range<usize>)>,
}

impl<'a> Reader<'a> {
    pub fn new(tensor: Tensor<'a>, buffer: &'a mut [u8]) -> Reader<'a> {
        Reader { tensor, buffer, held: None }
    }

    /// The buffer, for another use.
    pub fn buffer(&mut self) -> &mut [u8] {
        self.held = None;
        self.buffer
    }

    /// Some channels of the pixels in a box, which lies inside the images. With a `pitch` they are copied that many
    /// bytes apart, unless the last call did that. Without one, the input must [lie as](Problem::lies_as) the kernel
    /// wants it.
    #[inline]
    pub fn read(
        &mut self,
        images: Range<usize>,
        spans: [Span; 3],
        channels: Range<usize>,
        pitch: Option<usize>,
    ) -> Window<'_> {
        let (tensor, [depth, height, width]) = (&self.tensor, spans.map(|span| span.count));
        if depth == 0 || height == 0 || width == 0 {
            return Window { data: &[], steps: [0; 4] };
        }
        let Some(pitch) = pitch else {
            let (bytes, [_, lines, pixels]) = (tensor.conversion.stored_bytes(), tensor.size);
            let [z, y, x] = spans.map(|span| span.first as usize);
            let dense = dense_steps(tensor.size, tensor.strides.pixel * bytes);
            let [deep, down, across] = [0, 1, 2].map(|axis| dense[axis].wrapping_mul(spans[axis].step));
            let data = tensor.from(images.start, (z * lines + y) * pixels + x, channels.start).expect(COPY_FITS);
            return Window { data, steps: [tensor.strides.image * bytes, deep, down, across] };
        };
        let steps = dense_steps([images.len(), depth, height, width], pitch);
        let wanted = Some((images.clone(), spans, channels.clone()));
        if self.held != wanted {
            for (index, image) in images.enumerate() {
                let rows = Rows { data: &mut self.buffer[index * steps[0]..], pitch };
                tensor.copy_window(image, spans, channels.clone(), rows).expect(COPY_FITS);
            }
            self.held = wanted;
        }
        Window { data: self.buffer, steps }
    }
}
