//! Crops a problem to a box of the layer's outputs, and to the input under that box.
//!
//! Three kinds of position occur. *Outputs* are the layer's. *Own* outputs are a problem's, which
//! its placement maps to the layer's. *Seen* inputs are those of the problem's axes, which include
//! the margins of a padding mode.

use std::ops::Range;

use conv_pack::{Axis, Margins, PaddingMode, Span};

use super::problem::{Placement, Problem};

/// The part of the input that a box needs along one axis.
#[derive(Clone, Debug)]
pub struct InputCrop {
    /// Positions of the stored image. In circular padding they may pass its end, and go on at its
    /// start.
    pub stored: Range<usize>,
    seen: Range<usize>,
    /// The margin that is left before the stored positions.
    before: usize,
}

/// The smallest range that holds all the given ranges.
pub fn hull<T: Ord>(ranges: impl Iterator<Item = Range<T>>) -> Option<Range<T>> {
    ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
}

impl InputCrop {
    pub fn whole(problem: &Problem, axis: usize) -> InputCrop {
        let seen = 0..problem.axes[axis].input;
        match problem.margins {
            Some(margins) => InputCrop {
                stored: 0..margins.stored[axis],
                seen,
                before: margins.before[axis],
            },
            None => InputCrop {
                stored: seen.clone(),
                seen,
                before: 0,
            },
        }
    }

    /// The crop that holds the positions that are `read`. It is never empty, even if they all lie
    /// in zero padding.
    pub fn new(problem: &Problem, axis: usize, read: Range<isize>, may_wrap: bool) -> InputCrop {
        let size = problem.axes[axis].input as isize;
        let start = read.start.clamp(0, size - 1);
        let seen = start as usize..read.end.clamp(start + 1, size) as usize;
        let Some(margins) = problem.margins else {
            return InputCrop {
                stored: seen.clone(),
                seen,
                before: 0,
            };
        };
        let before = margins.before[axis] as isize;
        let stored = margins.stored[axis] as isize;
        let first = seen.start as isize - before;
        let end = seen.end as isize - before;
        if margins.mode == PaddingMode::Circular {
            let first = first.rem_euclid(stored) as usize;
            let room = if may_wrap {
                stored as usize
            } else {
                stored as usize - first
            };
            return match seen.len() <= room {
                true => InputCrop {
                    stored: first..first + seen.len(),
                    seen,
                    before: 0,
                },
                false => InputCrop::whole(problem, axis),
            };
        }
        // A margin needs the edge that it mirrors, and as many positions inside as it has outside.
        let low = first.min(2 * stored - 1 - end).max(0);
        let high = end.max(1 - first).min(stored);
        let start = start.min(before + low);
        InputCrop {
            stored: low as usize..high as usize,
            seen: start as usize..seen.end,
            before: (before + low - start) as usize,
        }
    }
}

impl Problem {
    /// The own outputs that land in a range of the layer's, if any do.
    pub fn own_outputs(&self, axis: usize, outputs: &Range<usize>) -> Option<Range<usize>> {
        let placement = self.placement[axis].cropped(outputs, 0);
        let all = Span::all(self.axes[axis].output);
        let phases =
            (0..placement.phases).map(|phase| placement.of(all, phase).inside(placement.size));
        hull(phases.filter(|own| !own.is_empty()))
    }

    /// The problem of some `own` outputs alone, which reads only `inputs` and writes only the box
    /// of `outputs`.
    pub fn cropped(
        &self,
        outputs: &[Range<usize>; 3],
        own: &[Range<usize>; 3],
        inputs: &[InputCrop; 3],
    ) -> Problem {
        let axes = std::array::from_fn(|index| {
            let axis = self.axes[index];
            let own = &own[index];
            let seen = &inputs[index].seen;
            Axis {
                input: seen.len(),
                output: own.len(),
                pad: seen.start as isize - axis.position(own.start, 0),
                ..axis
            }
        });
        let placement = std::array::from_fn(|axis| {
            self.placement[axis].cropped(&outputs[axis], own[axis].start)
        });
        let has_margins = inputs
            .iter()
            .any(|input| input.before > 0 || input.stored.len() != input.seen.len());
        let margins = self.margins.filter(|_| has_margins).map(|margins| Margins {
            before: inputs.each_ref().map(|input| input.before),
            stored: inputs.each_ref().map(|input| input.stored.len()),
            ..margins
        });
        Problem {
            axes,
            margins,
            placement,
            ..*self
        }
    }
}

impl Placement {
    /// The placement of the own outputs from `first` on, within a range of the layer's.
    fn cropped(self, outputs: &Range<usize>, first: usize) -> Placement {
        let first = self.first + (first * self.step) as isize - outputs.start as isize;
        Placement {
            first,
            size: outputs.len(),
            ..self
        }
    }
}
