//! Where the kernel finds the rows of the virtual matrix.

use std::ops::Range;

use conv_pack::Span;

use crate::exec::input::{Reader, Window};
use crate::exec::output_box::OutputBox;
use crate::exec::scratch::spread_pitch;
use crate::kernel::bounds::dense_steps;
use crate::layer::problem::Problem;

/// The three ways to get at a block, from the cheapest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The input has its channels side by side, and in the kernel's type.
    InPlace,
    /// The part of the input under the block is copied into that form, each element once.
    Window,
    /// Each MCB x KCB block of the virtual matrix is copied. It bounds the scratch where a window
    /// would not.
    Im2col,
}

/// The address of each tap of each row of a block, in wrapping bytes. Taps in the padding point
/// anywhere.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addresses {
    /// The first tap of the first row.
    pub origin: usize,
    pub row_steps: [usize; 4],
    pub tap_steps: [usize; 3],
}

impl Addresses {
    /// The addresses in memory that holds the positions of `spans`, these steps apart.
    fn in_window(
        problem: &Problem,
        block: &OutputBox,
        spans: [Span; 3],
        steps: [usize; 4],
    ) -> Addresses {
        let mut addresses = Addresses {
            origin: 0,
            row_steps: steps,
            tap_steps: [0; 3],
        };
        for (index, (axis, span)) in problem.axes.iter().zip(spans).enumerate() {
            let bytes = |distance: isize| {
                let pixels = if span.step == 1 {
                    distance
                } else {
                    distance / span.step as isize
                };
                (pixels as usize).wrapping_mul(steps[index + 1])
            };
            addresses.origin = addresses.origin.wrapping_add(bytes(
                axis.position(block.along[index].start, 0) - span.first,
            ));
            addresses.row_steps[index + 1] = bytes(axis.stride as isize);
            addresses.tap_steps[index] = bytes(axis.dilation as isize);
        }
        addresses
    }
}

/// The left operand of one problem's product.
#[derive(Clone, Copy, Debug)]
pub struct LeftOperand {
    pub access: Access,
    /// The bytes of one tap.
    pub tap_bytes: usize,
}

impl LeftOperand {
    /// The memory for a block of this extent, and `depth` words of it at a time.
    pub fn buffer_bytes(&self, problem: &Problem, extent: [usize; 4], depth: usize) -> usize {
        match self.access {
            Access::InPlace => 0,
            Access::Window => problem
                .window_pixels(extent)
                .saturating_mul(spread_pitch(self.tap_bytes)),
            Access::Im2col => {
                extent.iter().product::<usize>() * spread_pitch(problem.cpu.word_bytes * depth)
            }
        }
    }

    /// Gives the operands that fill up a tap's last word a defined value.
    pub fn clear(&self, problem: &Problem, reader: &mut Reader<'_>) {
        if problem.is_integer()
            && problem.channels * reader.tensor.conversion.operand_bytes() != self.tap_bytes
        {
            reader.buffer().fill(0);
        }
    }

    /// Memory with some words of the depth of a block's rows, of at most `depth` at a time, and
    /// their addresses in it.
    #[inline]
    pub fn read<'a>(
        &self,
        problem: &Problem,
        reader: &'a mut Reader<'_>,
        (block, channels): (&OutputBox, Range<usize>),
        (words, depth): (&Range<usize>, usize),
    ) -> (Window<'a>, Addresses) {
        if self.access != Access::Im2col {
            let spans = block.window(&problem.axes);
            let pitch = spread_pitch(self.tap_bytes);
            let window = reader.read(
                block.images.clone(),
                spans,
                channels,
                (self.access == Access::Window).then_some(pitch),
            );
            return (
                window,
                Addresses::in_window(problem, block, spans, window.steps),
            );
        }
        let pitch = spread_pitch(problem.cpu.word_bytes * depth);
        self.clear(problem, reader);
        let addresses = Addresses {
            origin: (words.start * problem.cpu.word_bytes).wrapping_neg(),
            row_steps: dense_steps(block.extent(), pitch),
            tap_steps: dense_steps(problem.kernel(), self.tap_bytes),
        };
        (
            reader.read_im2col(
                problem,
                block,
                channels,
                self.tap_bytes,
                words.clone(),
                pitch,
            ),
            addresses,
        )
    }
}
