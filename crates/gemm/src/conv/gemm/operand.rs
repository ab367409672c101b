//! Where the kernel finds the rows of the virtual matrix.

use std::ops::Range;

use conv_pack::axis::Span;
use conv_pack::source::{Rows, Source};

use crate::blocks::Block;
use crate::conv::Problem;
use crate::workspace::spread_pitch;

/// The three ways to get at a block, from the cheapest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The input has its channels side by side, and in the kernel's type.
    InPlace,
    /// The part of the input under the block is copied into that form, each element once.
    Window,
    /// Each MCB x KCB block of the virtual matrix is copied. It bounds the scratch where a window would not.
    Im2col,
}

/// The address of each tap of each row of a block, in wrapping bytes. Taps in the padding point anywhere.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// The first tap of the first row, from the start of the memory.
    pub origin: usize,
    pub output_steps: [usize; 4],
    tap_steps: [usize; 3],
}

fn dot<const N: usize>(indices: [usize; N], steps: [usize; N]) -> usize {
    indices.iter().zip(steps).fold(0, |sum, (index, step)| index.wrapping_mul(step).wrapping_add(sum))
}

/// The strides of a row-major box.
fn dense<const N: usize>(extent: [usize; N], innermost: usize) -> [usize; N] {
    std::array::from_fn(|axis| extent[axis + 1..].iter().product::<usize>() * innermost)
}

impl View {
    #[inline]
    pub fn row(&self, within_block: [usize; 4]) -> usize {
        dot(within_block, self.output_steps)
    }

    #[inline]
    pub fn tap(&self, tap: [usize; 3]) -> usize {
        dot(tap, self.tap_steps)
    }

    /// Into memory that holds the positions of `spans`, with these strides in bytes for images and axes.
    fn of_spans(problem: &Problem, block: &Block, spans: [Span; 3], strides: [usize; 4]) -> View {
        let mut view = View { origin: 0, output_steps: strides, tap_steps: [0; 3] };
        for (index, (axis, span)) in problem.axes.iter().zip(spans).enumerate() {
            let (stride, first) = (strides[index + 1], axis.origin(block.0[index + 1].start) - span.first);
            view.origin = view.origin.wrapping_add(((first / span.step as isize) as usize).wrapping_mul(stride));
            view.output_steps[index + 1] = (axis.stride / span.step).wrapping_mul(stride);
            view.tap_steps[index] = (axis.dilation / span.step).wrapping_mul(stride);
        }
        view
    }
}

/// The left operand of one problem's product.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub access: Access,
    /// The bytes of one tap.
    pub tap_bytes: usize,
}

impl Operand {
    /// The memory for a block of this extent, and `depth` words of it at a time.
    pub fn buffer_bytes(&self, problem: &Problem, extent: [usize; 4], depth: usize) -> usize {
        match self.access {
            Access::InPlace => 0,
            Access::Window => problem.window_pixels(extent).saturating_mul(spread_pitch(self.tap_bytes)),
            Access::Im2col => extent.iter().product::<usize>() * spread_pitch(4 * depth),
        }
    }

    pub fn view(&self, problem: &Problem, source: &Source, block: &Block, depth: usize) -> View {
        match self.access {
            Access::InPlace => {
                let bytes = source.conversion.stored_bytes();
                let [z, y, x] = dense(source.size, source.strides.pixel * bytes);
                let spans = source.size.map(|count| Span { first: 0, count, step: 1 });
                View::of_spans(problem, block, spans, [source.strides.image * bytes, z, y, x])
            }
            Access::Window => {
                let spans = problem.window(block);
                let extent = [1, spans[0].count, spans[1].count, spans[2].count];
                View::of_spans(problem, block, spans, dense(extent, spread_pitch(self.tap_bytes)))
            }
            Access::Im2col => View {
                origin: 0,
                output_steps: dense(block.extent(), spread_pitch(4 * depth)),
                tap_steps: dense(problem.axes.map(|axis| axis.kernel), self.tap_bytes),
            },
        }
    }

    /// Gives the operands that fill up a tap's last word a defined value, once for all blocks that are windows.
    pub fn clear(&self, problem: &Problem, source: &Source, buffer: &mut [u8]) {
        if !(problem.channels * source.conversion.operand_bytes()).is_multiple_of(4) {
            buffer.fill(0);
        }
    }

    /// Copies the window of a block.
    ///
    /// # Safety
    /// `source` holds the block's images of `problem`, and `buffer` has [`buffer_bytes`](Self::buffer_bytes).
    pub unsafe fn copy_window(
        &self,
        problem: &Problem,
        source: &Source,
        block: &Block,
        channels: Range<usize>,
        buffer: &mut [u8],
    ) {
        let (spans, pitch) = (problem.window(block), spread_pitch(self.tap_bytes));
        let bytes = spans.iter().map(|span| span.count).product::<usize>() * pitch;
        for (index, image) in block.0[0].clone().enumerate().filter(|_| bytes > 0) {
            let to = Rows { start: buffer[index * bytes..][..bytes].as_mut_ptr(), pitch };
            // SAFETY: `to` has a row for each pixel of the spans, and the caller vouches for the source.
            unsafe { source.window(image, spans, channels.clone(), to) };
        }
    }

    /// Copies some words of the rows of a block, which are consecutive rows of the virtual matrix.
    ///
    /// # Safety
    /// That of [`copy_window`](Self::copy_window), and `view` is the block's.
    pub unsafe fn copy_im2col(
        &self,
        problem: &Problem,
        source: &Source,
        (block, view): (&Block, &View),
        (channels, words): (Range<usize>, &Range<usize>),
        buffer: &mut [u8],
    ) {
        let ([depth, height, width], operand) = (problem.output_size(), source.conversion.operand_bytes());
        let first = dot(block.0.clone().map(|range| range.start), dense([1, depth, height, width], 1));
        let (rows, columns) = (first..first + block.pixels(), 4 * words.start / operand..4 * words.end / operand);
        self.clear(problem, source, buffer);
        let to = Rows { start: buffer.as_mut_ptr(), pitch: view.output_steps[3] };
        // SAFETY: the buffer has a row of the pitch for each pixel, and the caller vouches for the source.
        unsafe { source.im2col(&problem.axes, channels, self.tap_bytes / operand, rows, columns, to) };
    }
}
