//! Where the tiles of a transform lie.
//!
//! The outputs that are a multiple of the dilation apart read inputs that are too. So the output falls into *sheets*,
//! one for each remainder along each axis, and each sheet is an undilated problem.
//!
//! ```text
//! outputs    0 1 2 3 4 5 6 7 8      a dilation of 2, and tiles of 3 outputs
//! sheet 0    a   a   a   b   b      tiles a and b
//! sheet 1      c   c   c   d        tiles c and d
//! ```

use std::ops::Range;

use conv_pack::{Axis, Span};

/// The tiles along one axis.
#[derive(Clone, Copy, Debug)]
struct Along {
    size: usize,
    /// The outputs of a tile, and the step between them.
    outputs: usize,
    step: usize,
    sheets: usize,
    /// In the largest sheet. Others may end with a tile that has no outputs.
    tiles: usize,
}

impl Along {
    /// The outputs of some tiles of a sheet.
    #[inline]
    fn span(&self, sheet: usize, tile: usize, tiles: usize) -> Span {
        let first = sheet + tile * self.outputs * self.step;
        let left = self.size.saturating_sub(first);
        let left = if self.step == 1 { left } else { left.div_ceil(self.step) };
        Span { first: first as isize, count: left.min(tiles * self.outputs), step: self.step }
    }
}

/// The tiles of a batch, numbered by image, then by sheet and tile along the depth, the height and the width.
#[derive(Clone, Copy, Debug)]
pub struct Tiling([Along; 3]);

/// Tiles side by side in one sheet.
#[derive(Clone, Copy, Debug)]
pub struct TileRun {
    pub image: usize,
    pub outputs: [Span; 3],
    pub tiles: usize,
}

impl Tiling {
    /// Tiles of this many outputs along each axis.
    pub fn new(axes: &[Axis; 3], outputs: [usize; 3]) -> Tiling {
        Tiling([0, 1, 2].map(|index| {
            let (axis, outputs) = (axes[index], outputs[index]);
            let step = if axis.kernel == 1 || outputs == 1 { 1 } else { axis.dilation / axis.common_step() };
            let tiles = axis.output.div_ceil(step).div_ceil(outputs);
            Along { size: axis.output, outputs, step, sheets: step.min(axis.output), tiles }
        }))
    }

    /// The numbers that one image takes up.
    pub fn per_image(&self) -> usize {
        self.0.iter().map(|along| along.sheets * along.tiles).product()
    }

    /// How many of them have outputs.
    pub fn used(&self) -> usize {
        let used = |&Along { size, outputs, step, tiles, .. }: &Along| {
            size % step * tiles + (step - size % step) * (size / step).div_ceil(outputs)
        };
        self.0.iter().map(used).product()
    }

    /// The tiles with these numbers that have outputs, at most `longest` at a time.
    pub(super) fn runs(&self, mut numbers: Range<usize>, longest: usize) -> impl Iterator<Item = TileRun> + Clone {
        let run = move || {
            let mut rest = numbers.clone().next()?;
            let mut digit = |count: usize| {
                let before = rest;
                rest = if count == 1 { rest } else { rest / count };
                before - rest * count
            };
            let [deep, down, across] = &self.0;
            let [column, x, row, y, plane, z] =
                [across.tiles, across.sheets, down.tiles, down.sheets, deep.tiles, deep.sheets].map(&mut digit);
            let tiles = numbers.len().min(across.tiles - column).min(longest);
            numbers.start += tiles;
            let outputs = [deep.span(z, plane, 1), down.span(y, row, 1), across.span(x, column, tiles)];
            Some(TileRun { image: rest, outputs, tiles: outputs[2].count.div_ceil(across.outputs) })
        };
        std::iter::from_fn(run).filter(|run| run.outputs.iter().all(|span| span.count > 0))
    }
}
