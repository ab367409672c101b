//! Where the tiles of a transform lie.
//!
//! The outputs that are a multiple of the dilation apart read inputs that are too. So each plane of the output falls
//! into *sheets*, one for each pair of remainders, and each sheet is an undilated problem.

use std::ops::Range;

use conv_pack::axis::Span;

use crate::blocks::{Blocks, Split};
use crate::conv::Problem;
use crate::sink::{Line, Sink};

/// The tiles of a problem with stride 1 in height and width, numbered by image, plane, sheet, row and column.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub problem: Problem,
    /// The height and width of a tile's input.
    pub size: [usize; 2],
    /// Those of its output.
    pub outputs: [usize; 2],
    steps: [usize; 2],
    sheets: [usize; 2],
    /// In the largest sheet. Others may have a row or a column of tiles without outputs.
    tiles: [usize; 2],
}

/// Tiles side by side in one sheet.
#[derive(Clone, Copy, Debug)]
pub struct TileRun {
    pub image: usize,
    pub plane: usize,
    /// The first output, and how many there are, in height and width.
    first: [usize; 2],
    pub outputs: [usize; 2],
    pub tiles: usize,
}

impl Tiling {
    pub fn new(problem: &Problem, size: [usize; 2]) -> Tiling {
        let axes = [problem.axes[1], problem.axes[2]];
        let outputs = [0, 1].map(|axis| size[axis] + 1 - axes[axis].kernel);
        let steps = axes.map(|axis| if axis.kernel == 1 { 1 } else { axis.dilation });
        let sheets = [0, 1].map(|axis| steps[axis].min(axes[axis].output));
        let tiles = [0, 1].map(|axis| axes[axis].output.div_ceil(steps[axis]).div_ceil(outputs[axis]));
        Tiling { problem: *problem, size, outputs, steps, sheets, tiles }
    }

    /// The numbers that one image takes up.
    pub fn per_image(&self) -> usize {
        self.problem.axes[0].output * self.sheets[0] * self.sheets[1] * self.tiles[0] * self.tiles[1]
    }

    /// How many of them have outputs, in one plane.
    pub fn used_per_plane(&self) -> usize {
        let along = |axis: usize| {
            let (output, step) = (self.problem.axes[axis + 1].output, self.steps[axis]);
            output % step * self.tiles[axis] + (step - output % step) * (output / step).div_ceil(self.outputs[axis])
        };
        along(0) * along(1)
    }

    /// Tasks of at most `tiles` consecutive tiles, which are a block's width, and `panels` times `width` filters.
    pub fn split(&self, batch: usize, tiles: usize, width: usize, panels: usize) -> Split {
        let blocks = Blocks::new(1, [1, 1, batch * self.per_image()], [1, 1, 1, tiles]);
        Split::new(blocks, self.problem.groups, self.problem.filters, width, panels)
    }

    /// The tiles with these numbers that have outputs, at most `longest` at a time.
    pub fn runs(&self, mut numbers: Range<usize>, longest: usize) -> impl Iterator<Item = TileRun> + Clone {
        let run = move || {
            let mut rest = numbers.clone().next()?;
            let [column, row, x, y, plane] =
                [self.tiles[1], self.tiles[0], self.sheets[1], self.sheets[0], self.problem.axes[0].output].map(
                    |count| {
                        let digit = rest % count;
                        rest /= count;
                        digit
                    },
                );
            let tiles = numbers.len().min(self.tiles[1] - column).min(longest);
            numbers.start += tiles;
            let first = [y + row * self.outputs[0] * self.steps[0], x + column * self.outputs[1] * self.steps[1]];
            let left =
                |axis: usize| self.problem.axes[axis + 1].output.saturating_sub(first[axis]).div_ceil(self.steps[axis]);
            let outputs = [left(0).min(self.outputs[0]), left(1).min(tiles * self.outputs[1])];
            Some(TileRun { image: rest, plane, first, outputs, tiles: outputs[1].div_ceil(self.outputs[1]) })
        };
        std::iter::from_fn(run).filter(|run| run.outputs[0] > 0 && run.outputs[1] > 0)
    }

    /// The inputs under a run, for one tap of the filter's depth.
    pub fn spans(&self, run: &TileRun, depth_tap: usize) -> [Span; 3] {
        let [depth, height, width] = &self.problem.axes;
        let count = (run.tiles - 1) * self.outputs[1] + self.size[1];
        [
            Span { first: depth.position(run.plane, depth_tap), count: 1, step: 1 },
            Span { first: height.origin(run.first[0]), count: self.size[0], step: self.steps[0] },
            Span { first: width.origin(run.first[1]), count, step: self.steps[1] },
        ]
    }

    /// The pixel of a run's first output, and the pixels from one of its rows, and columns, to the next.
    pub fn pixels(&self, run: &TileRun) -> (usize, [usize; 2]) {
        let grid = &self.problem.grid;
        (
            grid.pixel([run.plane, run.first[0], run.first[1]]),
            [0, 1].map(|axis| self.sheets[axis] * grid.steps[axis + 1]),
        )
    }

    /// Finishes some rows of a run, from sums whose pixels and rows lie `pitches` words apart.
    ///
    /// # Safety
    /// That of [`Sink::finish_rows`] for each of the rows.
    pub unsafe fn finish(
        &self,
        sink: &Sink,
        run: &TileRun,
        rows: Range<usize>,
        sums: *const f32,
        pitches: [usize; 2],
        channels: Range<usize>,
    ) {
        let ((first, [down, step]), width) = (self.pixels(run), run.outputs[1]);
        let joined = if down == width * step && pitches[1] == width * pitches[0] { rows.len() } else { 1 };
        for row in rows.clone().step_by(joined) {
            let line = Line {
                image: run.image,
                pixel: first + row * down,
                step,
                count: joined * width,
                channels: channels.clone(),
            };
            // SAFETY: passed on from the caller.
            unsafe { sink.finish_rows(sums.add((row - rows.start) * pitches[1]), pitches[0], line) };
        }
    }
}
