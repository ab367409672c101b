//! What one task writes.

use std::ops::Range;

use conv_pack::Span;

use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::region::{Region, Sums};
use crate::layer::problem::Problem;

/// A box of a problem's outputs and a range of its columns, which count on across the groups. It can only be narrowed.
///
/// It hides where they lie in the layer's output. For a transposed layer that is a [`Region`] for each phase, less what
/// the padding cuts off.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    whole: &'a Region<'a>,
    problem: &'a Problem,
    places: [Span; 4],
    first_column: usize,
    columns: usize,
}

impl<'a> Output<'a> {
    #[inline]
    pub(super) fn new(
        whole: &'a Region<'a>,
        problem: &'a Problem,
        places: [Span; 4],
        columns: Range<usize>,
    ) -> Output<'a> {
        Output { whole, problem, places, first_column: columns.start, columns: columns.len() }
    }

    #[inline]
    pub fn extent(&self) -> [usize; 4] {
        self.places.map(|span| span.count)
    }

    /// Some of its columns.
    #[inline]
    pub fn columns(&self, columns: Range<usize>) -> Output<'a> {
        assert!(columns.end <= self.columns, "columns outside the task");
        Output { first_column: self.first_column + columns.start, columns: columns.len(), ..*self }
    }

    /// Some of its outputs along the depth, the height or the width.
    #[inline]
    pub fn along(&self, axis: usize, outputs: Range<usize>) -> Output<'a> {
        let (mut narrowed, span) = (*self, self.places[axis + 1]);
        assert!(outputs.end <= span.count, "outputs outside the task");
        narrowed.places[axis + 1] = Span { first: span.at(outputs.start), count: outputs.len(), ..span };
        narrowed
    }

    /// The places of the phase that has a column, and the layer's channels from there to the end of the phase.
    #[inline]
    fn phase_of(&self, column: usize) -> ([Span; 4], Range<usize>) {
        let (problem, left) = (self.problem, self.first_column + self.columns - column);
        let ([deep, down, across], [images, z, y, x]) = (&problem.placement, self.places);
        if problem.phases() == 1 {
            return ([images, deep.of(z, 0), down.of(y, 0), across.of(x, 0)], column..column + left);
        }
        let own = problem.phase_filters();
        let (group, phase, filter) = (column / problem.filters, column % problem.filters / own, column % own);
        let line = phase / across.phases;
        let places = [
            images,
            deep.of(z, line / down.phases),
            down.of(y, line % down.phases),
            across.of(x, phase % across.phases),
        ];
        (places, group * own + filter..group * own + own.min(filter + left))
    }

    /// All of it as one region, if it is one.
    #[inline]
    pub fn region(&self) -> Option<Region<'a>> {
        let ((places, channels), size) = (self.phase_of(self.first_column), self.whole.extent());
        let inside =
            (1..4).all(|axis| places[axis].first >= 0 && places[axis].at(places[axis].count - 1) < size[axis] as isize);
        (inside && channels.len() == self.columns).then(|| self.whole.select(places, channels))
    }

    /// Finishes all of it from a row of sums for each pixel, in row-major order and `pitch` words apart.
    pub fn finish_rows(&self, words: &[f32], pitch: usize) {
        self.finish(Sums { words, steps: dense_steps(self.extent(), pitch), floats: false });
    }

    /// Finishes all of it. A vector must be readable from each column of the sums.
    pub fn finish(&self, sums: Sums<'_>) {
        let (size, mut done) = (self.whole.extent(), 0);
        while done < self.columns {
            let (mut places, channels) = self.phase_of(self.first_column + done);
            let (mut sums, mut phases) = (sums, 1);
            if self.problem.placement[2].phases > 1
                && places[3].count == 1
                && channels.len() == self.problem.phase_filters()
            {
                // The phases of a single output are a line.
                let (across, own) = (&self.problem.placement[2], channels.len());
                phases =
                    ((self.columns - done) / own).min(across.phases - (self.first_column + done) / own % across.phases);
                (places[3].count, places[3].step, sums.steps[3]) = (phases, across.phase_step, own);
            }
            let skipped = [0, 1, 2, 3].map(|axis| places[axis].inside(size[axis]).start);
            let places = [0, 1, 2, 3].map(|axis| places[axis].clipped(size[axis]));
            if places.iter().all(|span| span.count > 0) {
                let words = &sums.words[offset(skipped, sums.steps) + done..];
                self.whole.select(places, channels.clone()).finish(Sums { words, ..sums });
            }
            done += phases * channels.len();
        }
    }
}
