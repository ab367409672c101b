//! Lowers axes of one tap away, so that the taps lie along the axes that algorithms are fast on.
//!
//! Such an axis is *absorbed* by the one before it. If it has several positions, as the colours of
//! a photo do, those are signals that take turns, and a dilation keeps them apart.
//!
//! ```text
//! 3 x 2 under 2 x 1 taps       a0 b0        6 under 2 taps at a dilation of 2
//!                              a1 b1   ->   a0 b0 a1 b1 a2 b2
//!                              a2 b2
//! ```

use conv_pack::{Axis, Margins};

use super::problem::{Placement, Problem};

/// More signals than this fill the vectors as they lie.
const MAX_INTERLEAVED: usize = 16;

impl Problem {
    /// This problem with the axes marked that are worth absorbing. It must not be part of a
    /// transposed layer.
    pub fn with_axes_marked_to_absorb(self) -> Problem {
        let Some(first) = self.axes.iter().position(|axis| axis.kernel > 1) else {
            return self;
        };
        let last = self
            .axes
            .iter()
            .rposition(|axis| axis.kernel > 1)
            .unwrap_or(first);
        let is_identity = |index: usize| {
            let axis = &self.axes[index];
            let is_stored = |margins: Margins| {
                margins.before[index] == 0 && margins.stored[index] == axis.input
            };
            axis.is_identity() && self.margins.is_none_or(is_stored)
        };
        let signals = self.axes[last + 1..]
            .iter()
            .map(|axis| axis.input)
            .fold(1, usize::saturating_mul);
        // With channels, the vectors are full anyway.
        let interleaves = signals <= MAX_INTERLEAVED
            && self.groups * self.channels == 1
            && self.axes[last].stride == 1
            && (last + 1..3).all(is_identity);
        let is_absorbed = |index: usize| {
            let has_one_position = self.axes[index].input == 1;
            let holds_signals = index > last && interleaves;
            index > first && is_identity(index) && (has_one_position || holds_signals)
        };
        Problem {
            absorbed: [0, 1, 2].map(is_absorbed),
            ..self
        }
    }

    /// The axes that are left.
    fn kept(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..3).filter(|&axis| !self.absorbed[axis])
    }

    /// The problem that an algorithm sees. Its tensors and weights are the same memory.
    pub fn with_axes_absorbed(&self) -> Problem {
        if !self.absorbed.contains(&true) {
            return *self;
        }
        let interleaved = (0..3)
            .filter(|&axis| self.absorbed[axis])
            .map(|axis| self.axes[axis].input)
            .product();
        let mut axes = [Axis::identity(1); 3];
        let mut margins = self.margins.map(|margins| Margins {
            before: [0; 3],
            stored: [1; 3],
            interleaved,
            ..margins
        });
        for (from, to) in self.kept().rev().zip([2, 1, 0]) {
            let axis = self.axes[from];
            let signals = if to == 2 { interleaved } else { 1 };
            axes[to] = Axis {
                input: axis.input * signals,
                output: axis.output * signals,
                dilation: axis.dilation * signals,
                pad: axis.pad * signals as isize,
                ..axis
            };
            if let Some((margins, own)) = margins.as_mut().zip(self.margins) {
                margins.before[to] = own.before[from] * signals;
                margins.stored[to] = own.stored[from] * signals;
            }
        }
        let mut placement = Placement::dense(&axes);
        for (from, to) in self.kept().rev().zip([2, 1, 0]) {
            let signals = if to == 2 { interleaved } else { 1 };
            placement[to].first = self.placement[from].first * signals as isize;
            placement[to].size = self.placement[from].size * signals;
        }
        Problem {
            axes,
            margins,
            placement,
            absorbed: [false; 3],
            ..*self
        }
    }

    /// Values for the axes of the lowered problem, at the places of this one's. Absorbed axes get
    /// `none`.
    pub fn raised<T: Copy>(&self, lowered: [T; 3], none: T) -> [T; 3] {
        let mut values = [none; 3];
        self.kept()
            .rev()
            .zip([2, 1, 0])
            .for_each(|(own, index)| values[own] = lowered[index]);
        values
    }
}
