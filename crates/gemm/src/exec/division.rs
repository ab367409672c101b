//! Divides the output among threads.
//!
//! An [`Area`] cannot leave its thread, so this is the one place where threads come to share an
//! output. They never write the same element: each task goes to one thread, neither the tasks of a
//! [`Split`] nor the parts of a task overlap, and the problems of a layer lie in different phases.

use std::ops::{Deref, Range};

use conv_pack::Span;

use super::output::Output;
use super::output_box::OutputBox;
use super::split::Split;
use super::threads::Team;
use super::tiling::{TileRun, Tiling};
use crate::kernel::finish::Area;
use crate::layer::cancel::Cancel;
use crate::layer::problem::Problem;

/// Which outputs a task has, without the right to write them. Any thread may look at it.
#[derive(Clone)]
pub struct Scope<'a> {
    split: &'a Split,
    block: OutputBox,
    group: usize,
    columns: Range<usize>,
    /// Its lines of each tile.
    lines: Range<usize>,
    cancel: &'a Cancel,
}

impl<'a> Scope<'a> {
    /// Its box of outputs. If it has tiles, the width is their numbers.
    pub fn block(&self) -> &OutputBox {
        &self.block
    }

    pub fn group(&self) -> usize {
        self.group
    }

    /// Its columns, within the group.
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The run's flag, for a task that may take long.
    pub fn cancel(&self) -> &'a Cancel {
        self.cancel
    }

    /// The numbers of its tiles.
    pub fn tile_numbers(&self) -> Range<usize> {
        self.block.along[2].clone()
    }

    /// The place of a run's first tile among its own. Tiles without outputs have places too.
    #[inline]
    pub fn slot_of(&self, run: &TileRun) -> usize {
        run.number - self.block.along[2].start
    }

    /// Its lines among those of a run's outputs.
    #[inline]
    pub fn lines_of(&self, run: &TileRun) -> Range<usize> {
        let height = run.outputs[1].count;
        self.lines.start.min(height)..self.lines.end.min(height)
    }

    /// Its tiles, at most `longest` at a time.
    #[inline]
    pub fn runs(&self, longest: usize) -> impl Iterator<Item = TileRun> + Clone + use<'a> {
        self.tiling().runs(self.tile_numbers(), longest)
    }

    /// The scope of some of its tiles, when those come so many at a time.
    pub fn some_tiles(&self, index: usize, together: usize) -> Scope<'a> {
        let mut scope = self.clone();
        scope.block.along[2] = chunk(&self.block.along[2], index, together);
        scope
    }

    fn tiling(&self) -> &'a Tiling {
        self.split.tiling.as_ref().expect("the task has tiles")
    }
}

/// One of the stretches of at most `longest` that a range falls into. Those past its end are empty.
fn chunk(range: &Range<usize>, index: usize, longest: usize) -> Range<usize> {
    let edge = |index: usize| range.start + index.saturating_mul(longest).min(range.len());
    edge(index)..edge(index + 1)
}

/// The most tiles, lines of each tile, and columns in the tasks that a shared block is divided
/// into.
#[derive(Clone, Copy, Debug)]
pub struct Grain {
    pub tiles: usize,
    pub lines: usize,
    pub columns: usize,
}

/// Some outputs of a problem, which one thread computes.
pub struct Task<'a> {
    whole: &'a Area<'a>,
    problem: &'a Problem,
    scope: Scope<'a>,
}

impl<'a> Deref for Task<'a> {
    type Target = Scope<'a>;

    fn deref(&self) -> &Scope<'a> {
        &self.scope
    }
}

/// What one thread does with its scratch and its tasks.
pub type TaskWork<'a> = dyn Fn(&mut [u8], &mut dyn Iterator<Item = Task<'_>>) + Sync + 'a;

impl<'a> Task<'a> {
    fn new(
        whole: &'a Area<'a>,
        problem: &'a Problem,
        split: &'a Split,
        number: usize,
        cancel: &'a Cancel,
    ) -> Self {
        let (block, group, columns) = split.get(number);
        let lines = 0..split
            .tiling
            .as_ref()
            .map_or(0, |tiling| tiling.along()[1].side.outputs);
        Task {
            whole,
            problem,
            scope: Scope {
                split,
                block,
                group,
                columns,
                lines,
                cancel,
            },
        }
    }

    #[inline]
    fn output_at(&self, images: Range<usize>, [z, y, x]: [Span; 3]) -> Output<'a> {
        let before = self.split.columns_before(self.group);
        let is_inside = |span: Span, axis: usize| {
            (span.at(span.count - 1) as usize) < self.problem.axes[axis].output
        };
        assert!(
            is_inside(z, 0) && is_inside(y, 1) && is_inside(x, 2),
            "the split is for a larger problem"
        );
        Output::new(
            self.whole,
            self.problem,
            [span(&images), z, y, x],
            before + self.columns.start..before + self.columns.end,
        )
    }

    /// The outputs of its box.
    #[inline]
    pub fn output(&self) -> Output<'a> {
        assert!(self.split.tiling.is_none(), "the task has tiles");
        self.output_at(
            self.block.images.clone(),
            self.block.along.each_ref().map(span),
        )
    }

    /// Its tiles, at most `longest` at a time, each with the outputs of [its
    /// lines](Scope::lines_of).
    #[inline]
    pub fn tiles(&self, longest: usize) -> impl Iterator<Item = (TileRun, Output<'a>)> + Clone {
        let with_output = |run: TileRun| {
            let whole = self.output_at(run.image..run.image + 1, run.outputs);
            (run, whole.along(1, self.lines_of(&run)))
        };
        self.runs(longest)
            .filter(|run| !self.lines_of(run).is_empty())
            .map(with_output)
    }

    /// Spreads its tiles over the team, as smaller tasks. Consecutive ones share their tiles.
    pub(super) fn divide(&self, grain: Grain, team: &mut Team<'_>, work: &TaskWork<'_>) {
        let Task {
            whole,
            problem,
            scope,
        } = self;
        let shared = SharedArea(whole);
        let column_parts = scope.columns.len().div_ceil(grain.columns);
        let line_parts = scope.lines.len().div_ceil(grain.lines);
        let tile_parts = scope.tile_numbers().len().div_ceil(grain.tiles);
        team.spread(
            tile_parts * column_parts * line_parts,
            &|memory, numbers| {
                let task = |number: usize| {
                    let scope = Scope {
                        lines: chunk(&scope.lines, number % line_parts, grain.lines),
                        columns: chunk(
                            &scope.columns,
                            number / line_parts % column_parts,
                            grain.columns,
                        ),
                        ..scope.some_tiles(number / line_parts / column_parts, grain.tiles)
                    };
                    Task {
                        whole: shared.get(),
                        problem,
                        scope,
                    }
                };
                work(memory, &mut numbers.map(task))
            },
        );
    }
}

fn span(range: &Range<usize>) -> Span {
    Span {
        first: range.start as isize,
        count: range.len(),
        step: 1,
    }
}

/// The work of one thread on tasks of the problem with this index, given its memory.
pub(super) type Work<'a> = dyn Fn(usize, &mut [u8], &mut dyn Iterator<Item = Task<'_>>) + Sync + 'a;

/// Problems that have no output in common.
#[derive(Debug)]
pub(super) struct Disjoint(Vec<Problem>);

struct SharedArea<'a>(&'a Area<'a>);

impl<'a> SharedArea<'a> {
    fn get(&self) -> &'a Area<'a> {
        self.0
    }
}

#[allow(unsafe_code)]
// SAFETY: threads reach the area only through their tasks, whose outputs are disjoint. It outlives
// them all.
unsafe impl Sync for SharedArea<'_> {}

impl Disjoint {
    pub fn new(problems: Vec<Problem>) -> Disjoint {
        // Two outputs differ if their remainders by the step do. So it is enough that no box of
        // remainders comes twice.
        let remainders = |problem: &Problem| {
            problem.placement.map(|along| {
                let remainder = |phase| {
                    along
                        .of(Span::all(1), phase)
                        .first
                        .rem_euclid(along.step as isize)
                };
                (0..along.phases).map(remainder).collect::<Vec<_>>()
            })
        };
        let mut boxes: Vec<_> = problems.iter().map(remainders).collect();
        for axis in 0..3 {
            let mut runs: Vec<&[isize]> = boxes.iter().map(|each| &each[axis][..]).collect();
            runs.sort_unstable();
            runs.dedup();
            let mut all = runs.concat();
            all.sort_unstable();
            let same_step = problems
                .iter()
                .all(|problem| problem.placement[axis].step == problems[0].placement[axis].step);
            assert!(
                same_step && all.is_sorted_by(|a, b| a < b),
                "phases overlap"
            );
        }
        boxes.sort_unstable();
        assert!(boxes.is_sorted_by(|a, b| a < b), "problems overlap");
        Disjoint(problems)
    }

    /// Spreads the tasks of each problem's split over the team.
    pub fn spread(&self, whole: &Area<'_>, splits: &[Split], team: &mut Team<'_>, work: &Work<'_>) {
        spread(&self.0, whole, splits, team, work);
    }

    /// The tasks of one problem, for the calling thread.
    pub fn tasks<'a>(
        &'a self,
        index: usize,
        whole: &'a Area<'a>,
        split: &'a Split,
        cancel: &'a Cancel,
    ) -> impl Iterator<Item = Task<'a>> {
        let numbers = (0..split.len()).take_while(|_| !cancel.is_cancelled());
        numbers.map(move |number| Task::new(whole, &self.0[index], split, number, cancel))
    }
}

/// Spreads the tasks of a layer that is a single problem.
pub(super) fn spread_one(
    problem: &Problem,
    whole: &Area<'_>,
    split: Split,
    team: &mut Team<'_>,
    work: &Work<'_>,
) {
    assert!(problem.is_dense());
    spread(std::slice::from_ref(problem), whole, &[split], team, work);
}

fn spread(
    problems: &[Problem],
    whole: &Area<'_>,
    splits: &[Split],
    team: &mut Team<'_>,
    work: &Work<'_>,
) {
    let shared = SharedArea(whole);
    let count = problems.len();
    let longest = splits.iter().map(Split::len).max().unwrap_or(0);
    let cancel = team.cancel;
    team.spread(longest * count, &|memory, numbers| {
        let task = |index: usize, number: usize| {
            Task::new(
                shared.get(),
                &problems[index],
                &splits[index],
                number,
                cancel,
            )
        };
        if count == 1 {
            return work(0, memory, &mut numbers.map(|number| task(0, number)));
        }
        // The problems take turns, and so meet the same input and output in the cache.
        for (index, number) in numbers.map(|number| (number % count, number / count)) {
            if number < splits[index].len() {
                work(index, memory, &mut std::iter::once(task(index, number)));
            }
        }
    });
}
