//! The checked entry to Winograd's transforms.
//!
//! The width of a tile is transformed between the pixels and the planes, and with it a height of as
//! many points. The depth, and any other height, are passes of their own over the planes.

use conv_pack::cpu::Cpu;

use super::bodies::{
    Forward, ForwardCall, InPlace, InPlaceCall, Inverse, InverseCall, Outputs, Patch, Planes,
};
use super::points::{Division, Points};
use crate::kernel::bounds::{ZERO_WORDS, assert_holds, whole_words};
use crate::kernel::finish::{Area, Sink};
use crate::kernel::levels::Level;

/// The transforms for one shape of tile, in floats or in exact integers. Its slices hold words.
#[derive(Clone, Copy, Debug)]
pub struct Transforms {
    cpu: Cpu,
    exact: bool,
    /// A tile's points and outputs along the depth, the height and the width.
    points: [usize; 3],
    outputs: [usize; 3],
    /// The lines that go through one call.
    lines: usize,
    pub division: Division,
}

/// A row of sums for each output of an inverse.
pub struct SumRows<'a> {
    pub words: &'a mut [u8],
    /// The words from row to row.
    pub pitch: usize,
    /// The lines and columns of the outputs.
    pub outputs: [usize; 2],
    pub channels: usize,
}

/// The planes that one call meets.
struct CallPlanes {
    /// The first byte of the first plane.
    start: usize,
    planes: Planes,
}

/// Where the outputs of an inverse go.
struct Target<'a> {
    to: Outputs<'a>,
    /// The lines and columns that are wanted.
    outputs: [usize; 2],
    /// The steps from line to line and from column to column, in pixels of a sink or in words of
    /// sums.
    steps: [usize; 2],
    channels: usize,
}

/// Runs the routine whose constants go with a key. Integers have only the keys before the
/// semicolon.
macro_rules! dispatch {
    ($self:ident, $routine:ident<$integer:ty>($call:expr), $key:expr,
     $($both:pat => <$($b:literal),*>),*; $($floats:pat => <$($f:literal),*>),*) => {
        // SAFETY: the call has been checked for the tile that these constants stand for.
        unsafe {
            match ($self.exact, $self.cpu.has_doubles(), $key) {
                $((true, _, $both) => $routine::<$integer, $($b),*>::start($self.cpu, $call),)*
                $((false, false, $both) => $routine::<f32, $($b),*>::start($self.cpu, $call),)*
                $((false, false, $floats) => $routine::<f32, $($f),*>::start($self.cpu, $call),)*
                $((false, true, $both) => $routine::<f64, $($b),*>::start($self.cpu, $call),)*
                $((false, true, $floats) => $routine::<f64, $($f),*>::start($self.cpu, $call),)*
                _ => panic!("no such tile"),
            }
        }
    };
}

impl Transforms {
    pub fn new(cpu: Cpu, exact: bool, points: [usize; 3], outputs: [usize; 3]) -> Transforms {
        let is_untransformed = |axis: usize| points[axis] == 1 && outputs[axis] == 1;
        assert!(
            (0..3).all(|axis| is_untransformed(axis) || (2..points[axis]).contains(&outputs[axis]))
        );
        let division = Division::by(
            points
                .iter()
                .map(|&points| Points::of(points, exact).multiple)
                .product(),
        );
        let lines = if points[1] == points[2] { points[1] } else { 1 };
        Transforms {
            cpu,
            exact,
            points,
            outputs,
            lines,
            division,
        }
    }

    /// Checks the planes that one call meets, from a position in depth and a line on.
    #[inline]
    fn call_planes(
        &self,
        memory: &[u8],
        planes: Planes,
        [z, y]: [usize; 2],
        tiles: usize,
        words: usize,
    ) -> CallPlanes {
        let [_, height, width] = self.points;
        let padded = words.next_multiple_of(self.cpu.lanes);
        let planes_of_call = Planes {
            plane: planes.plane * if self.lines == 1 { height } else { 1 },
            ..planes
        };
        let start = (z * width * height + y) * planes.plane * self.cpu.word_bytes;
        assert_holds(
            whole_words(&memory[start..], self.cpu.word_bytes),
            [self.lines * width, tiles],
            [planes_of_call.plane, planes.tile],
            padded,
        );
        CallPlanes {
            start,
            planes: planes_of_call,
        }
    }

    /// Transforms plane `z` of the input under a run of tiles, and tells the highest level among
    /// floats. When all planes are there, [`complete`](Self::complete) has to follow.
    pub fn forward(&self, patch: Patch<'_>, z: usize, to: &mut [u8], planes: Planes) -> Level {
        let padded = patch.words.next_multiple_of(self.cpu.lanes);
        assert!(patch.words <= padded && padded <= ZERO_WORDS);
        assert_holds(
            patch.data.len(),
            patch.inside.clone().map(|range| range.len()),
            patch.steps,
            self.cpu.word_bytes * padded,
        );
        let mut loudest = 0;
        for y in (0..self.points[1]).step_by(self.lines) {
            let mut patch = patch.clone();
            if self.lines == 1 {
                let skipped = y
                    .checked_sub(patch.inside[0].start)
                    .filter(|_| y < patch.inside[0].end);
                patch.inside[0] = 0..usize::from(skipped.is_some() && !patch.inside[1].is_empty());
                patch.data =
                    &patch.data[patch.inside[0].end * skipped.unwrap_or(0) * patch.steps[0]..];
            }
            let CallPlanes { start, planes } =
                self.call_planes(to, planes, [z, y], patch.tiles, patch.words);
            let call = ForwardCall {
                patch,
                advance: self.outputs[2],
                to: (&mut to[start..]).into(),
                planes,
            };
            let level = dispatch!(self, Forward<i16>(call), [self.lines, self.points[2]],
                [1, 1] => <1, 1>, [1, 4] => <1, 4>, [1, 6] => <1, 6>, [4, 4] => <4, 4>, [6, 6] => <6, 6>;
                [1, 8] => <1, 8>, [8, 8] => <8, 8>);
            loudest = loudest.max(level);
        }
        loudest
    }

    /// Whether an axis is transformed in place, by [`complete`](Self::complete) and
    /// [`begin_inverse`](Self::begin_inverse).
    pub fn has_own_passes(&self) -> bool {
        self.points[0] > 1 || self.points[1] > self.lines
    }

    /// Does the rest of the forward transform of the first `tiles` tiles.
    #[inline]
    pub fn complete(&self, inputs: &mut [u8], planes: Planes, tiles: usize) {
        self.passes(
            inputs,
            planes,
            tiles,
            |points, call| dispatch!(self, InPlace<i16>(call), points, 4 => <4, 4>, 6 => <6, 6>; 8 => <8, 8>),
        );
    }

    /// Begins the inverse of the first `tiles` tiles.
    #[inline]
    pub fn begin_inverse(&self, products: &mut [u8], planes: Planes, tiles: usize) {
        self.passes(
            products,
            planes,
            tiles,
            |points, call| dispatch!(self, InPlace<i32>(call), points, 4 => <4, 3>, 6 => <6, 5>; 8 => <8, 7>),
        );
    }

    #[inline]
    fn passes(
        &self,
        all: &mut [u8],
        planes: Planes,
        tiles: usize,
        pass: impl Fn(usize, InPlaceCall<'_>),
    ) {
        let [depth, height, width] = self.points;
        let words = tiles * planes.tile;
        let mut along = |axis: usize, first: usize, step: usize| {
            let at = &mut all[first * planes.plane * self.cpu.word_bytes..];
            let step = step * planes.plane;
            assert_holds(
                whole_words(at, self.cpu.word_bytes),
                [self.points[axis]],
                [step],
                words.next_multiple_of(self.cpu.lanes),
            );
            pass(
                self.points[axis],
                InPlaceCall {
                    at: at.into(),
                    step,
                    words,
                    outputs: self.outputs[axis],
                },
            )
        };
        if depth > 1 {
            (0..width * height).for_each(|first| along(0, first, width * height));
        }
        if height > self.lines {
            (0..depth * width).for_each(|column| along(1, column * height, 1));
        }
    }

    /// Whether [`inverse_into`](Self::inverse_into) can write this area.
    pub fn can_finish(&self, area: &Area<'_>) -> bool {
        let fits_vectors = self.cpu.masks_lanes || area.channels().is_multiple_of(self.cpu.lanes);
        let takes_floats =
            |sink: &Sink<'_>| sink.cpu == self.cpu && sink.finishes_in_registers(false);
        !self.exact
            && !self.cpu.is_compact
            && fits_vectors
            && area.takes_tiles()
            && takes_floats(area.sink(false))
    }

    /// The lines of a tile's outputs that one inverse gives.
    pub fn inverse_lines(&self) -> usize {
        self.outputs[1].min(self.lines)
    }

    /// Ends the inverse of a run of tiles, from a plane and a line of their outputs on, through the
    /// epilogue and into an area.
    pub fn inverse_into(&self, from: &[u8], planes: Planes, first: [usize; 2], area: &Area<'_>) {
        let [images, depth, height, width] = area.extent();
        let [_, _, down, across] = area.steps();
        assert!(self.can_finish(area) && images == 1 && depth == 1);
        let to = Outputs::Sink(area.sink(false));
        let target = Target {
            to,
            outputs: [height, width],
            steps: [down, across],
            channels: area.channels(),
        };
        self.inverse_to(from, planes, first, target);
    }

    /// Ends the inverse of a run of tiles, from a plane and a line of their outputs on, into rows
    /// of sums.
    pub fn inverse(&self, from: &[u8], planes: Planes, first: [usize; 2], to: SumRows<'_>) {
        let SumRows {
            words,
            pitch,
            outputs,
            channels,
        } = to;
        let steps = [outputs[1] * pitch, pitch];
        assert_holds(
            whole_words(words, self.cpu.word_bytes),
            outputs,
            steps,
            channels.next_multiple_of(self.cpu.lanes),
        );
        self.inverse_to(
            from,
            planes,
            first,
            Target {
                to: Outputs::Sums(words.into()),
                outputs,
                steps,
                channels,
            },
        );
    }

    fn inverse_to(&self, from: &[u8], planes: Planes, first: [usize; 2], target: Target<'_>) {
        let Target {
            to,
            outputs,
            steps,
            channels: columns,
        } = target;
        let tile = [self.inverse_lines(), self.outputs[2]];
        let size = self.points[2];
        let division = self.division;
        let CallPlanes { start, planes } =
            self.call_planes(from, planes, first, outputs[1].div_ceil(tile[1]), columns);
        let call = InverseCall {
            from: from[start..].into(),
            planes,
            to,
            tile,
            outputs,
            steps,
            columns,
            division,
        };
        // The commonest filter has bodies of its own.
        let three_by_three = tile.map(|outputs| outputs + 2) == [size; 2];
        dispatch!(self, Inverse<i32>(call), (self.lines, size, three_by_three),
            (1, 1, _) => <1, 1, 1>, (1, 4, _) => <1, 4, 3>, (1, 6, _) => <1, 6, 5>,
            (4, 4, false) => <4, 4, 3>, (6, 6, true) => <6, 6, 4>, (6, 6, false) => <6, 6, 5>, (4, 4, true) => <4, 4, 2>;
            (1, 8, _) => <1, 8, 7>, (8, 8, true) => <8, 8, 6>, (8, 8, false) => <8, 8, 7>)
    }
}
