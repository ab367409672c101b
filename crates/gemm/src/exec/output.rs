//! What one task writes.

use std::ops::Range;

use conv_pack::Span;

use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::finish::{Area, Sums};
use crate::layer::problem::Problem;

/// A box of a problem's outputs and a range of its columns, which count on across the groups. It
/// can only be narrowed.
///
/// It hides where they lie in the layer's output. For a transposed layer that is an [`Area`] for
/// each phase, less what the padding cuts off.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    whole: &'a Area<'a>,
    problem: &'a Problem,
    places: [Span; 4],
    first_column: usize,
    columns: usize,
}

impl<'a> Output<'a> {
    #[inline]
    pub(super) fn new(
        whole: &'a Area<'a>,
        problem: &'a Problem,
        places: [Span; 4],
        columns: Range<usize>,
    ) -> Output<'a> {
        Output {
            whole,
            problem,
            places,
            first_column: columns.start,
            columns: columns.len(),
        }
    }

    #[inline]
    pub fn extent(&self) -> [usize; 4] {
        self.places.map(|span| span.count)
    }

    pub fn column_count(&self) -> usize {
        self.columns
    }

    /// Some of its columns.
    #[inline]
    pub fn columns(&self, columns: Range<usize>) -> Output<'a> {
        assert!(columns.end <= self.columns, "columns outside the task");
        Output {
            first_column: self.first_column + columns.start,
            columns: columns.len(),
            ..*self
        }
    }

    /// Some of its outputs along the depth, the height or the width.
    #[inline]
    pub fn along(&self, axis: usize, outputs: Range<usize>) -> Output<'a> {
        let mut narrowed = *self;
        let span = self.places[axis + 1];
        assert!(outputs.end <= span.count, "outputs outside the task");
        narrowed.places[axis + 1] = Span {
            first: span.at(outputs.start),
            count: outputs.len(),
            ..span
        };
        narrowed
    }

    /// The outputs of as many columns from `column` on as are one box of pixels, with a range of
    /// channels.
    ///
    /// Along an axis with a single output, as on a single pixel, the phases of a transposed layer
    /// are evenly spaced pixels. Several of them then make a box, if they lie in the columns in
    /// that order.
    #[inline]
    fn stretch_from(&self, column: usize) -> Stretch {
        let problem = self.problem;
        let left = self.first_column + self.columns - column;
        let [images, own @ ..] = self.places;
        let place = |phase: [usize; 3]| {
            let [z, y, x] =
                [0, 1, 2].map(|axis| problem.placement[axis].of(own[axis], phase[axis]));
            [images, z, y, x]
        };
        if problem.phases() == 1 {
            return Stretch {
                places: place([0; 3]),
                channels: column..column + left,
                columns: left,
                phase_column_steps: [None; 3],
            };
        }
        let phase_filters = problem.phase_filters();
        let [columns_between_phases, filter_step] = problem.column_steps();
        let within = column % problem.filters;
        let filter = within / filter_step % phase_filters;
        let channel = column / problem.filters * phase_filters + filter;
        let counts = problem.placement.map(|along| along.phases);
        let steps = dense_steps(counts, columns_between_phases);
        let phase = [0, 1, 2].map(|axis| within / steps[axis] % counts[axis]);

        // The box grows from the innermost of the columns' axes outwards, for as long as it spans
        // the whole of every axis further in.
        let channels = if problem.phases_last {
            1
        } else {
            left.min(phase_filters - filter)
        };
        let mut stretch = Stretch {
            places: place(phase),
            channels: channel..channel + channels,
            columns: channels,
            phase_column_steps: [None; 3],
        };
        for axis in (0..3).rev().filter(|&axis| counts[axis] > 1) {
            if stretch.columns < steps[axis] || own[axis].count > 1 {
                return stretch;
            }
            let count = (left / steps[axis]).min(counts[axis] - phase[axis]);
            stretch.places[axis + 1].count = count;
            stretch.places[axis + 1].step = problem.placement[axis].phase_step;
            stretch.phase_column_steps[axis] = Some(steps[axis]);
            stretch.columns *= count;
        }
        if problem.phases_last && stretch.columns == filter_step {
            stretch.channels.end = channel + (left / filter_step).min(phase_filters - filter);
            stretch.columns *= stretch.channels.len();
        }
        stretch
    }

    /// All of it as one area, if it is one.
    #[inline]
    pub fn area(&self) -> Option<Area<'a>> {
        let Stretch {
            places, channels, ..
        } = self.stretch_from(self.first_column);
        let size = self.whole.extent();
        let inside = (1..4).all(|axis| {
            places[axis].first >= 0 && places[axis].at(places[axis].count - 1) < size[axis] as isize
        });
        (inside && channels.len() == self.columns).then(|| self.whole.select(places, channels))
    }

    /// Finishes all of it from a row of sums for each pixel, in row-major order and `pitch` words
    /// apart.
    pub fn finish_rows(&self, words: &[u8], pitch: usize) {
        self.finish(Sums::new(words, dense_steps(self.extent(), pitch)));
    }

    /// Finishes all of it from sums whose columns lie side by side. A vector must be readable from
    /// each column.
    pub fn finish(&self, sums: Sums<'_>) {
        let channel_step = if self.problem.phases_last {
            self.problem.phases()
        } else {
            1
        };
        let mut done = 0;
        while done < self.columns {
            let Stretch {
                places,
                channels,
                columns,
                phase_column_steps,
            } = self.stretch_from(self.first_column + done);
            let [z, y, x] =
                [0, 1, 2].map(|axis| phase_column_steps[axis].unwrap_or(sums.steps[axis + 1]));
            let words = &sums.words[done * self.problem.cpu.word_bytes..];
            self.finish_inside(
                places,
                channels,
                Sums {
                    words,
                    steps: [sums.steps[0], z, y, x],
                    channel_step,
                    ..sums
                },
            );
            done += columns;
        }
    }

    /// Whether it has just the two columns of [woven phases](Problem::has_woven_phases).
    pub fn is_woven(&self) -> bool {
        self.problem.has_woven_phases()
            && self.columns == 2
            && self.first_column.is_multiple_of(2)
            && self.places[3].step == 1
    }

    /// Finishes such columns from lines in which their sums take turns, as their outputs do.
    pub fn finish_woven(&self, sums: Sums<'_>) {
        assert!(self.is_woven());
        let Stretch {
            mut places,
            channels,
            ..
        } = self.columns(0..1).stretch_from(self.first_column);
        places[3] = Span {
            count: 2 * places[3].count,
            step: 1,
            ..places[3]
        };
        self.finish_inside(places, channels, sums);
    }

    /// Finishes what the padding does not cut off a box.
    #[inline]
    fn finish_inside(&self, places: [Span; 4], channels: Range<usize>, sums: Sums<'_>) {
        let size = self.whole.extent();
        let skipped = [0, 1, 2, 3].map(|axis| places[axis].inside(size[axis]).start);
        let places = [0, 1, 2, 3].map(|axis| places[axis].clipped(size[axis]));
        if places.iter().all(|span| span.count > 0) {
            let words = &sums.words[offset(skipped, sums.steps) * self.problem.cpu.word_bytes..];
            self.whole
                .select(places, channels)
                .finish(Sums { words, ..sums });
        }
    }
}

/// Consecutive columns whose outputs are one box of the layer's.
struct Stretch {
    places: [Span; 4],
    channels: Range<usize>,
    columns: usize,
    /// Along the axes whose places are phases: the columns from one to the next.
    phase_column_steps: [Option<usize>; 3],
}
