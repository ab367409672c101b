//! How a filter slides along one spatial axis.

use std::ops::Range;

use crate::{Error, Result};

/// The most that an axis may measure, padded or not, and the largest stride and filter reach. Sums of a few of these
/// cannot overflow.
pub const MAX_EXTENT: usize = isize::MAX as usize >> 7;

/// Refuses a length past [`MAX_EXTENT`].
pub fn checked_extent(what: std::fmt::Arguments<'_>, extent: u128) -> Result<usize> {
    usize::try_from(extent)
        .ok()
        .filter(|&extent| extent <= MAX_EXTENT)
        .ok_or_else(|| Error::TooLarge(format!("{what} is too large: the limit along an axis is {MAX_EXTENT}")))
}

/// Output `o` reads input `o * stride + t * dilation - pad` for each tap `t`. Positions outside the input are padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Negative when the first inputs are never read.
    pub pad: isize,
}

/// Evenly spaced positions along an axis of the input, some of which may lie in the padding.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Span {
    pub first: isize,
    pub count: usize,
    pub step: usize,
}

impl Span {
    /// Which of the positions lie in an input of `size`.
    #[inline]
    pub fn inside(self, size: usize) -> Range<usize> {
        let before = |position: isize| {
            let distance = (position - self.first).max(0) as usize;
            (if self.step == 1 { distance } else { distance.div_ceil(self.step) }).min(self.count)
        };
        before(0)..before(size as isize)
    }

    /// The position with this index.
    #[inline]
    pub fn at(self, index: usize) -> isize {
        self.first + (index * self.step) as isize
    }

    /// The positions that lie in an input of `size`.
    pub fn clipped(self, size: usize) -> Span {
        let inside = self.inside(size);
        Span { first: self.at(inside.start), count: inside.len(), step: self.step }
    }
}

impl Axis {
    /// An axis that copies `size` positions one to one. Unused axes are this, with size 1.
    pub const fn identity(size: usize) -> Axis {
        Axis { input: size, output: size, kernel: 1, stride: 1, dilation: 1, pad: 0 }
    }

    /// Whether each output reads the input at its own position and nothing else.
    pub fn is_identity(&self) -> bool {
        self.kernel == 1 && self.pad == 0 && self.input == self.output && (self.stride == 1 || self.output == 1)
    }

    /// Where the first tap of an output lies.
    #[inline]
    pub fn origin(&self, output: usize) -> isize {
        (output * self.stride) as isize - self.pad
    }

    /// Where any tap of an output lies.
    #[inline]
    pub fn position(&self, output: usize, tap: usize) -> isize {
        self.origin(output) + (tap * self.dilation) as isize
    }

    /// The taps of an output that fall inside the input.
    #[inline]
    pub fn taps(&self, output: usize) -> Range<usize> {
        Span { first: self.origin(output), count: self.kernel, step: self.dilation }.inside(self.input)
    }

    /// The outputs for which a tap falls inside the input.
    #[inline]
    pub fn outputs_reached(&self, tap: usize) -> Range<usize> {
        let first = (tap * self.dilation) as isize - self.pad;
        Span { first, count: self.output, step: self.stride }.inside(self.input)
    }

    /// Splits `outputs` into runs that have the same taps inside the input, and gives each with those taps.
    pub fn runs(&self, mut outputs: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + Clone {
        std::iter::from_fn(move || {
            let start = outputs.next()?;
            let taps = self.taps(start);
            if taps.len() == self.kernel {
                outputs.start = self.outputs_reached(self.kernel - 1).end.min(outputs.end);
            } else {
                outputs.start = outputs.clone().find(|&output| self.taps(output) != taps).unwrap_or(outputs.end);
            }
            Some((start..outputs.start, taps))
        })
    }

    /// The spacing of the positions that are read at all.
    pub fn grid(&self) -> usize {
        let (mut a, mut b) = (self.stride, if self.kernel == 1 { 0 } else { self.dilation });
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a
    }

    /// The positions that a range of outputs reads, which must not be empty.
    pub fn window(&self, outputs: &Range<usize>) -> Span {
        let step = self.grid();
        let length = (outputs.len() - 1) * self.stride + (self.kernel - 1) * self.dilation;
        Span { first: self.origin(outputs.start), count: length / step + 1, step }
    }
}
