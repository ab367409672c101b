//! Where the tiles of a transform lie, and which inputs they read.
//!
//! A transform does a short filter at stride 1 without dilation. Every axis comes down to that in
//! two ways.
//!
//! The outputs that are a multiple of the dilation apart read inputs that are too. So the output
//! falls into *sheets*, one for each remainder, and each sheet is an undilated problem.
//!
//! ```text
//! outputs    0 1 2 3 4 5 6 7 8      a dilation of 2, and tiles of 3 outputs
//! sheet 0    a   a   a   b   b      tiles a and b
//! sheet 1      c   c   c   d        tiles c and d
//! ```
//!
//! The filter falls into *pieces* of taps that lie a stride apart. Each piece meets inputs of its
//! own, at stride 1, so the pieces are more channels: their products are added before the transform
//! back.
//!
//! ```text
//! taps       0 1 2 3 4 5 6          a stride of 2, and pieces of 3 taps
//! piece 0    x   x   x
//! piece 1      x   x   x
//! piece 2                x   .   .  filled up with zeros
//! ```

use std::ops::Range;

use conv_pack::{Axis, Span};

/// A tile along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    /// The inputs that are transformed together.
    pub points: usize,
    /// The taps of a piece.
    pub taps: usize,
    pub outputs: usize,
}

impl Side {
    /// No transform: each tap is a piece.
    pub const PLAIN: Side = Side::new(1, 1);

    pub const fn new(points: usize, taps: usize) -> Side {
        Side {
            points,
            taps,
            outputs: points + 1 - taps,
        }
    }
}

/// The taps from one of a piece to its next.
fn period(axis: &Axis) -> usize {
    (axis.stride / axis.common_step()).min(axis.kernel)
}

/// The most taps that one piece could have.
pub fn phase_taps(axis: &Axis) -> usize {
    axis.kernel.div_ceil(period(axis))
}

/// The tiles along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Along {
    pub axis: Axis,
    pub side: Side,
    pub pieces: usize,
    period: usize,
    /// From one output of a tile to the next.
    pub step: usize,
    /// How many taps earlier the next of those meets the same input, and how many of them can meet
    /// one.
    pub shift: usize,
    pub sharing: usize,
    sheets: usize,
    /// In the largest sheet. Others may end with a tile that has no outputs.
    tiles: usize,
}

impl Along {
    pub fn new(axis: Axis, side: Side) -> Along {
        let period = period(&axis);
        let step = if side.taps == 1 {
            1
        } else {
            axis.dilation / axis.common_step()
        };
        let full = axis.kernel / (side.taps * period);
        let pieces = full * period + period.min(axis.kernel - full * side.taps * period);
        let tiles = axis.output.div_ceil(step).div_ceil(side.outputs);
        let shares = step == axis.dilation / axis.common_step();
        let shift = if shares {
            axis.stride / axis.common_step()
        } else {
            0
        };
        let sharing = if shares {
            (axis.kernel - 1) / shift + 1
        } else {
            1
        };
        Along {
            axis,
            side,
            pieces,
            period,
            step,
            shift,
            sharing,
            sheets: step.min(axis.output),
            tiles,
        }
    }

    /// The tiles that have outputs.
    pub fn used(&self) -> usize {
        let size = self.axis.output;
        let step = self.step;
        size % step * self.tiles + (step - size % step) * (size / step).div_ceil(self.side.outputs)
    }

    #[inline]
    fn first_tap(&self, piece: usize) -> usize {
        if piece < self.period {
            piece
        } else {
            piece % self.period + piece / self.period * self.side.taps * self.period
        }
    }

    /// The taps of the filter that a piece has. The last pieces may have fewer than the others.
    pub fn taps(&self, piece: usize) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        (self.first_tap(piece)..self.axis.kernel)
            .step_by(self.period)
            .take(self.side.taps)
    }

    /// How many pieces lack their last tap.
    pub fn short_pieces(&self) -> usize {
        let all = self.side.taps * self.period;
        let full = self.axis.kernel / all;
        let left = self.axis.kernel % all;
        self.pieces - full * self.period - left.saturating_sub(all - self.period)
    }

    /// What `tiles` tiles with these outputs read for a piece.
    #[inline]
    pub fn inputs(&self, outputs: Span, tiles: usize, piece: usize) -> Span {
        Span {
            first: self
                .axis
                .position(outputs.first as usize, self.first_tap(piece)),
            count: (tiles - 1) * self.side.outputs + self.side.points,
            step: self.axis.stride * self.step,
        }
    }

    /// What they read for all pieces, if those lie on one grid.
    #[inline]
    pub fn all_inputs(&self, outputs: Span, tiles: usize) -> Option<Span> {
        let first = self.inputs(outputs, tiles, 0);
        let count = (first.count - 1) * self.period + self.first_tap(self.pieces - 1) + 1;
        (self.side.taps > 1).then_some(Span {
            count,
            step: self.axis.dilation,
            ..first
        })
    }

    /// The outputs that one tile of each sheet has together.
    pub fn cut_step(&self) -> usize {
        self.side.outputs.saturating_mul(self.step)
    }

    /// Some outputs, and the others of their tiles.
    pub fn whole_tiles(&self, outputs: Range<usize>) -> Range<usize> {
        let step = self.cut_step();
        outputs.start / step * step
            ..outputs
                .end
                .div_ceil(step)
                .saturating_mul(step)
                .min(self.axis.output)
    }

    /// From the first position to the last that [whole tiles](Self::whole_tiles) read for any
    /// piece.
    pub fn read_by(&self, outputs: &Range<usize>) -> Range<isize> {
        let first = self.axis.position(outputs.start, 0);
        if outputs.end == self.axis.output {
            return first..self.axis.input as isize;
        }
        let last_tile = self.span(self.step - 1, outputs.end / self.cut_step() - 1, 1);
        let inputs = self.inputs(last_tile, 1, self.pieces - 1);
        first..inputs.at(inputs.count - 1) + 1
    }

    /// The outputs of some tiles of a sheet.
    #[inline]
    fn span(&self, sheet: usize, tile: usize, tiles: usize) -> Span {
        let first = sheet + tile * self.side.outputs * self.step;
        let left = self.axis.output.saturating_sub(first);
        let left = if self.step == 1 {
            left
        } else {
            left.div_ceil(self.step)
        };
        Span {
            first: first as isize,
            count: left.min(tiles * self.side.outputs),
            step: self.step,
        }
    }
}

/// The tiles of a batch, numbered by image, then by sheet and tile along the depth, the height and
/// the width.
///
/// No two have an output in common, which threads rely on. So its axes can be read, but only made
/// here.
#[derive(Clone, Copy, Debug)]
pub struct Tiling([Along; 3]);

/// Tiles side by side in one sheet.
#[derive(Clone, Copy, Debug)]
pub struct TileRun {
    /// The number of the first tile.
    pub number: usize,
    pub image: usize,
    pub outputs: [Span; 3],
    pub tiles: usize,
}

impl TileRun {
    /// Some of its outputs along an axis. They count as one tile.
    pub fn along(mut self, axis: usize, outputs: &Range<usize>) -> TileRun {
        let span = &mut self.outputs[axis];
        *span = Span {
            first: span.at(outputs.start),
            count: outputs.len(),
            ..*span
        };
        TileRun { tiles: 1, ..self }
    }

    /// Narrows the run to a box of its outputs.
    pub fn part(self, [zs, ys, xs]: &[Range<usize>; 3]) -> TileRun {
        self.along(0, zs).along(1, ys).along(2, xs)
    }
}

impl Tiling {
    pub fn new(axes: &[Axis; 3], sides: [Side; 3]) -> Tiling {
        Tiling([0, 1, 2].map(|axis| Along::new(axes[axis], sides[axis])))
    }

    #[inline]
    pub fn along(&self) -> &[Along; 3] {
        &self.0
    }

    #[inline]
    pub fn points(&self) -> [usize; 3] {
        self.0.each_ref().map(|along| along.side.points)
    }

    /// The outputs of a whole tile.
    pub fn tile_outputs(&self) -> usize {
        self.0.iter().map(|along| along.side.outputs).product()
    }

    pub fn sides(&self) -> [Side; 3] {
        self.0.map(|along| along.side)
    }

    /// What tells apart the transformed weights of two tilings of a filter.
    pub fn key(&self) -> Vec<usize> {
        self.0
            .iter()
            .flat_map(|along| [along.side.points, along.side.taps])
            .collect()
    }

    pub fn pieces(&self) -> usize {
        self.0.iter().map(|along| along.pieces).product()
    }

    /// The piece along each axis, for a number that counts all of them in row-major order.
    #[inline]
    pub fn piece(&self, number: usize) -> [usize; 3] {
        if number == 0 {
            return [0; 3];
        }
        let line = number / self.0[2].pieces;
        [
            line / self.0[1].pieces,
            line % self.0[1].pieces,
            number % self.0[2].pieces,
        ]
    }

    /// Each tap of a piece: its place in the piece, and its number in the filter.
    pub fn taps(&self, piece: usize) -> impl Iterator<Item = ([usize; 3], usize)> + use<> {
        let [deep, down, across] = self.0;
        let [z, y, x] = self.piece(piece);
        let lines = deep.taps(z).enumerate().flat_map(move |(at_z, z)| {
            down.taps(y)
                .enumerate()
                .map(move |(at_y, y)| (at_z, at_y, z * down.axis.kernel + y))
        });
        lines.flat_map(move |(at_z, at_y, line)| {
            across
                .taps(x)
                .enumerate()
                .map(move |(at_x, x)| ([at_z, at_y, at_x], line * across.axis.kernel + x))
        })
    }

    /// What a run of tiles reads for a piece.
    #[inline]
    pub fn inputs(&self, run: &TileRun, piece: [usize; 3]) -> [Span; 3] {
        [0, 1, 2].map(|axis| {
            self.0[axis].inputs(run.outputs[axis], [1, 1, run.tiles][axis], piece[axis])
        })
    }

    /// The numbers that one image takes up.
    pub fn per_image(&self) -> usize {
        self.0
            .iter()
            .map(|along| along.sheets * along.tiles)
            .product()
    }

    /// How many of them have outputs.
    pub fn used(&self) -> usize {
        self.0.iter().map(Along::used).product()
    }

    /// The tiles with these numbers that have outputs, at most `longest` at a time.
    #[inline]
    pub(super) fn runs(
        &self,
        mut numbers: Range<usize>,
        longest: usize,
    ) -> impl Iterator<Item = TileRun> + Clone {
        let [deep, down, across] = &self.0;
        let counts = [
            across.tiles,
            across.sheets,
            down.tiles,
            down.sheets,
            deep.tiles,
            deep.sheets,
            usize::MAX,
        ];
        let mut rest = numbers.start;
        let mut digits = counts.map(|count| {
            let before = rest;
            rest = if count == 1 { rest } else { rest / count };
            before - rest * count
        });
        let run = move || {
            let [column, x, row, y, plane, z, image] = digits;
            let tiles = Some(numbers.len().min(across.tiles - column).min(longest))
                .filter(|&tiles| tiles > 0)?;
            let number = numbers.start;
            numbers.start += tiles;
            digits[0] += tiles;
            for place in 0..6 {
                if digits[place] < counts[place] {
                    break;
                }
                (digits[place], digits[place + 1]) = (0, digits[place + 1] + 1);
            }
            let outputs = [
                deep.span(z, plane, 1),
                down.span(y, row, 1),
                across.span(x, column, tiles),
            ];
            let last_is_empty = outputs[2].count <= (tiles - 1) * across.side.outputs;
            Some(TileRun {
                number,
                image,
                outputs,
                tiles: tiles - usize::from(last_is_empty),
            })
        };
        std::iter::from_fn(run).filter(|run| run.outputs.iter().all(|span| span.count > 0))
    }
}
