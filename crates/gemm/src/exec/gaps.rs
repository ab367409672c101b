//! The outputs of a transposed layer that no tap reaches. They get the epilogue of a zero sum.

use std::ops::Range;

use conv_pack::{Axis, Span};

use super::division::Task;
use super::split::{Columns, Split};
use crate::kernel::bounds::{ZERO_WORDS, zeros};
use crate::kernel::finish::Sums;
use crate::layer::crop::InputCrop;
use crate::layer::phases;
use crate::layer::problem::{Placement, Problem};

#[derive(Debug)]
pub struct Gaps {
    pub(super) whole: Problem,
    /// For each axis, the remainders by the stride that have a phase.
    reached: [Vec<usize>; 3],
}

impl Gaps {
    /// `None` if the transposed layer has no gaps.
    pub fn of(whole: &Problem) -> Option<Gaps> {
        let reached = whole.axes.each_ref().map(phases::reached);
        let any = whole
            .axes
            .iter()
            .zip(&reached)
            .any(|(axis, reached)| reached.len() < axis.stride.min(axis.output));
        any.then_some(Gaps {
            whole: *whole,
            reached,
        })
    }

    /// The gaps in a box of the outputs, if it has any.
    pub(super) fn cropped(
        &self,
        outputs: &[Range<usize>; 3],
        inputs: &[InputCrop; 3],
    ) -> Option<Gaps> {
        let axes = std::array::from_fn(|index| {
            let axis = self.whole.axes[index];
            let outputs = &outputs[index];
            let pad = axis.pad + outputs.start as isize;
            Axis {
                input: inputs[index].stored.len(),
                output: outputs.len(),
                pad,
                ..axis
            }
        });
        Gaps::of(&Problem {
            axes,
            placement: Placement::dense(&axes),
            ..self.whole
        })
    }

    fn reaches(&self, axis: usize, output: usize) -> bool {
        self.reached[axis]
            .binary_search(&(output % self.whole.axes[axis].stride))
            .is_ok()
    }

    /// A task is one line.
    pub(super) fn split(&self, batch: usize) -> Split {
        let size = self.whole.output_size();
        let columns = Columns {
            groups: 1,
            count: self.whole.groups * self.whole.filters,
            width: ZERO_WORDS,
            panels: 1,
        };
        Split::of_boxes(batch, size, [1, 1, 1, size[2]], 1, columns)
    }

    pub(super) fn fill(&self, task: &Task<'_>) {
        let line = task.output().area().expect("the line is dense");
        let [z, y, _] = &task.block().along;
        let Axis {
            output: width,
            stride,
            ..
        } = self.whole.axes[2];
        let partly = self.reaches(0, z.start) && self.reaches(1, y.start);
        let step = if partly { stride.min(width) } else { 1 };
        for x in (0..step).filter(|&x| !(partly && self.reaches(2, x))) {
            let pixels = Span {
                first: x as isize,
                count: (width - x).div_ceil(step),
                step,
            };
            let gap = line.select(
                [Span::all(1), Span::all(1), Span::all(1), pixels],
                0..line.channels(),
            );
            gap.finish(Sums::new(zeros::<u8>(), [0; 4]));
        }
    }
}
