//! How a filter slides along one spatial axis.
//!
//! The axes of a [`Geometry`](crate::Geometry) are checked. On others, arithmetic wraps and a step
//! of 0 counts as 1.

use std::ops::Range;

/// Evenly spaced positions along an axis of the input, some of which may lie in the padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first position, which is negative in the padding before the input.
    pub first: isize,
    /// The number of positions.
    pub count: usize,
    /// The distance from one position to the next.
    pub step: usize,
}

impl Span {
    /// Every position of an input of `size`.
    pub const fn all(size: usize) -> Span {
        Span {
            first: 0,
            count: size,
            step: 1,
        }
    }

    /// The indices of the positions that lie in an input of `size`.
    #[inline]
    pub fn inside(self, size: usize) -> Range<usize> {
        let before = |position: isize| {
            let distance = position.saturating_sub(self.first).max(0) as usize;
            (if self.step <= 1 {
                distance
            } else {
                distance.div_ceil(self.step)
            })
            .min(self.count)
        };
        before(0)..before(size as isize)
    }

    /// The position with this index.
    #[inline]
    pub fn at(self, index: usize) -> isize {
        self.first
            .wrapping_add_unsigned(index.wrapping_mul(self.step))
    }

    /// The positions that lie in an input of `size`.
    #[inline]
    #[must_use]
    pub fn clipped(self, size: usize) -> Span {
        let inside = self.inside(size);
        Span {
            first: self.at(inside.start),
            count: inside.len(),
            step: self.step,
        }
    }
}

/// Output `o` reads input `o * stride + t * dilation - pad` for each tap `t`. Positions outside the
/// input are padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The size of the input.
    pub input: usize,
    /// The size of the output.
    pub output: usize,
    /// The taps of the filter.
    pub kernel: usize,
    /// The distance from one output's inputs to the next one's.
    pub stride: usize,
    /// The distance from one tap to the next.
    pub dilation: usize,
    /// The padding before the input. It is negative when the first inputs are never read.
    pub pad: isize,
}

impl Axis {
    /// An axis that copies `size` positions one to one. Unused axes are this, with size 1.
    pub const fn identity(size: usize) -> Axis {
        Axis {
            input: size,
            output: size,
            kernel: 1,
            stride: 1,
            dilation: 1,
            pad: 0,
        }
    }

    /// Whether each output reads the input at its own position and nothing else.
    pub fn is_identity(&self) -> bool {
        self.kernel == 1
            && self.pad == 0
            && self.input == self.output
            && (self.stride == 1 || self.output == 1)
    }

    /// Joins the axes of a point-wise layer into one, so that copies and blocks run over whole
    /// images. Other axes stay.
    pub fn flattened(axes: &[Axis; 3]) -> [Axis; 3] {
        let pixels = axes
            .iter()
            .map(|axis| axis.input)
            .fold(1, usize::saturating_mul);
        if axes.iter().all(Axis::is_identity) {
            [1, 1, pixels].map(Axis::identity)
        } else {
            *axes
        }
    }

    /// Where a tap of an output lies.
    #[inline]
    pub fn position(&self, output: usize, tap: usize) -> isize {
        let padded = output
            .wrapping_mul(self.stride)
            .wrapping_add(tap.wrapping_mul(self.dilation));
        (padded as isize).wrapping_sub(self.pad)
    }

    /// The taps of an output that fall inside the input.
    #[inline]
    pub fn taps(&self, output: usize) -> Range<usize> {
        Span {
            first: self.position(output, 0),
            count: self.kernel,
            step: self.dilation,
        }
        .inside(self.input)
    }

    /// The outputs for which a tap falls inside the input.
    #[inline]
    pub fn outputs_reached(&self, tap: usize) -> Range<usize> {
        Span {
            first: self.position(0, tap),
            count: self.output,
            step: self.stride,
        }
        .inside(self.input)
    }

    /// The greatest common divisor of the stride and the dilation.
    #[inline]
    pub fn common_step(&self) -> usize {
        let mut a = self.stride;
        let mut b = self.dilation;
        while b > 1 {
            (a, b) = (b, a % b);
        }
        if b == 1 { 1 } else { a.max(1) }
    }

    /// A span that holds all positions that some outputs read, padding included. Its step is the
    /// greatest common divisor of the stride and the dilation, or the stride for a single tap. The
    /// range must not be empty.
    #[inline]
    pub fn window(&self, outputs: &Range<usize>) -> Span {
        let step = if self.kernel == 1 {
            self.stride.max(1)
        } else {
            self.common_step()
        };
        let first = self.position(outputs.start, 0);
        let length = self
            .position(outputs.end.wrapping_sub(1), self.kernel.wrapping_sub(1))
            .abs_diff(first);
        let steps = if step == 1 { length } else { length / step };
        Span {
            first,
            count: steps.saturating_add(1),
            step,
        }
    }
}
