//! Winograd's transforms of the input and of the products, for tiles of `N` inputs.
//!
//! The two [points](Points) of a pair share the even and the odd half of their sums.

use std::marker::PhantomData;
use std::ops::Range;

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Routine, Simd};

use super::numbers::Number;
use super::points::Points;
use crate::kernel::bounds::{ZEROS, assert_holds};
use crate::kernel::region::Region;
use crate::kernel::sink::{Sink, TilePlace};

pub const MAX_SIZE: usize = 8;

/// Words to fetch ahead in each plane. The planes are more streams than the hardware follows.
const AHEAD: usize = 32;

/// Every other value from `first` on, weighted by a polynomial whose leading coefficient is 1.
#[inline(always)]
fn weighted<S: Simd, T: Number, const N: usize>(
    simd: S,
    values: &[S::Vector; N],
    first: usize,
    polynomial: [f32; 4],
    degree: usize,
) -> S::Vector {
    let mut sum = values[first + 2 * degree];
    for power in 0..degree {
        sum = T::add_scaled(simd, sum, polynomial[power], values[first + 2 * power]);
    }
    sum
}

#[inline(always)]
fn forward<S: Simd, T: Number, const N: usize>(simd: S, inputs: &[S::Vector; N]) -> [S::Vector; N] {
    let (points, pairs) = (const { Points::of(N, T::EXACT).pairs }, N / 2 - 1);
    let polynomials = const { Points::of(N, T::EXACT).polynomials() };
    let mut outputs = [weighted::<S, T, N>(simd, inputs, 0, polynomials[pairs], pairs); N];
    for pair in 0..pairs {
        let even = weighted::<S, T, N>(simd, inputs, 2, polynomials[pair], pairs - 1);
        let odd = weighted::<S, T, N>(simd, inputs, 1, polynomials[pair], pairs - 1);
        outputs[2 * pair + 1] = T::add_scaled(simd, even, points[pair], odd);
        outputs[2 * pair + 2] = T::add_scaled(simd, even, -points[pair], odd);
    }
    outputs[N - 1] = weighted::<S, T, N>(simd, inputs, 1, polynomials[pairs], pairs);
    outputs
}

/// The first `N - 2` results are the outputs.
#[inline(always)]
fn inverse<S: Simd, T: Number, const N: usize>(simd: S, products: &[S::Vector; N]) -> [S::Vector; N] {
    let Points { pairs, gains, .. } = const { Points::of(N, T::EXACT) };
    let mut outputs = [T::times(simd, gains[0], products[0]); N];
    outputs[N - 3] = T::times(simd, gains[N / 2], products[N - 1]);
    for pair in 0..N / 2 - 1 {
        let (plus, minus) = (products[2 * pair + 1], products[2 * pair + 2]);
        let (halves, mut power) = ([T::add(simd, plus, minus), T::sub(simd, plus, minus)], gains[pair + 1]);
        for output in 0..N - 2 {
            outputs[output] = match pair == 0 && output > 0 && output < N - 3 {
                true => T::times(simd, power, halves[output % 2]),
                false => T::add_scaled(simd, outputs[output], power, halves[output % 2]),
            };
            power *= pairs[pair];
        }
    }
    outputs
}

/// The words from tile to tile and from plane to plane, where transformed tiles lie.
///
/// ```text
/// plane x * N + y      [tile 0: channels] [tile 1: channels] ...      position (y, x) of every tile
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Planes {
    pub tile: usize,
    pub plane: usize,
}

/// The input under a run of tiles.
pub struct Patch<'a> {
    /// Starts with the first pixel that is not padding. Each pixel is padded to whole vectors.
    pub data: &'a [u8],
    /// The bytes from row to row and from column to column.
    pub steps: [usize; 2],
    /// The rows and columns that are not padding.
    pub inside: [Range<usize>; 2],
    pub tiles: usize,
    pub words: usize,
}

/// The transforms for one size of tile, in floats or in exact integers.
#[derive(Clone, Copy, Debug)]
pub struct Transforms {
    pub cpu: Cpu,
    pub size: usize,
    pub exact: bool,
}

/// Runs `$routine` in the size of the tiles, on floats or on this type of integer.
macro_rules! in_size {
    ($transforms:expr, $integer:ty, $routine:ident($arguments:expr)) => {
        match ($transforms.exact, $transforms.size) {
            (false, 4) => $transforms.cpu.run($routine::<f32, 4>($arguments, PhantomData)),
            (false, 6) => $transforms.cpu.run($routine::<f32, 6>($arguments, PhantomData)),
            (false, 8) => $transforms.cpu.run($routine::<f32, 8>($arguments, PhantomData)),
            (true, 4) => $transforms.cpu.run($routine::<$integer, 4>($arguments, PhantomData)),
            (true, 6) => $transforms.cpu.run($routine::<$integer, 6>($arguments, PhantomData)),
            (_, size) => panic!("no tile has size {size}"),
        }
    };
}

impl Transforms {
    fn assert_holds(&self, len: usize, planes: Planes, tiles: usize, words: usize) {
        assert_holds(
            len,
            [self.size * self.size, tiles],
            [planes.plane, planes.tile],
            words.next_multiple_of(self.cpu.lanes),
        );
    }

    /// Transforms the input under a run of tiles into the start of `to`.
    pub fn forward(&self, patch: Patch<'_>, to: &mut [f32], planes: Planes) {
        let padded = patch.words.next_multiple_of(self.cpu.lanes);
        assert!(patch.words <= padded && padded <= ZEROS.len());
        assert_holds(patch.data.len(), patch.inside.clone().map(|range| range.len()), patch.steps, 4 * padded);
        self.assert_holds(to.len(), planes, patch.tiles, patch.words);
        in_size!(self, i16, Forward(ForwardCall { patch, to: to.into(), planes }))
    }

    /// Whether [`inverse_into`](Self::inverse_into) can write this region.
    pub fn can_finish(&self, region: &Region<'_>) -> bool {
        let whole_vectors = region.channels().is_multiple_of(self.cpu.lanes);
        !self.exact && whole_vectors && region.takes_tiles() && region.sink(false).finishes_in_registers(false)
    }

    /// Transforms a run of tiles back, through the epilogue and into the region that they cover.
    pub fn inverse_into(&self, from: &[f32], planes: Planes, region: &Region<'_>) {
        let ([_, _, height, width], [_, _, down, across]) = (region.extent(), region.steps());
        assert!(self.can_finish(region));
        self.inverse_to(
            from,
            planes,
            Outputs::Sink(region.sink(false)),
            [height, width],
            [down, across],
            region.channels(),
        );
    }

    /// Transforms a run of tiles back into a row of sums for each of its outputs, `pitch` words apart.
    pub fn inverse(
        &self,
        from: &[f32],
        planes: Planes,
        outputs: [usize; 2],
        columns: usize,
        to: &mut [f32],
        pitch: usize,
    ) {
        let steps = [outputs[1] * pitch, pitch];
        assert_holds(to.len(), outputs, steps, columns.next_multiple_of(self.cpu.lanes));
        self.inverse_to(from, planes, Outputs::Sums(to.into()), outputs, steps, columns);
    }

    fn inverse_to(
        &self,
        from: &[f32],
        planes: Planes,
        to: Outputs<'_>,
        outputs: [usize; 2],
        steps: [usize; 2],
        columns: usize,
    ) {
        self.assert_holds(from.len(), planes, outputs[1].div_ceil(self.size - 2), columns);
        in_size!(self, i32, Inverse(InverseCall { from: from.into(), planes, to, outputs, steps, columns }))
    }
}

/// Keeps a loop from being unrolled, which would only spill the tile in a worse order.
#[inline(always)]
fn rolled(count: usize) -> usize {
    std::hint::black_box(count).min(count)
}

/// The checked arguments of [`Transforms::forward`].
struct ForwardCall<'a> {
    patch: Patch<'a>,
    to: CursorMut<'a, f32>,
    planes: Planes,
}

struct Forward<'a, T, const N: usize>(ForwardCall<'a>, PhantomData<T>);

impl<T: Number, const N: usize> Routine for Forward<'_, T, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let ForwardCall {
            patch: Patch { data, steps: [down, across], inside: [rows, columns], tiles, words },
            to,
            planes,
        } = self.0;
        let zeros = Cursor::from(&ZEROS[..]);
        let (mut pixels, mut half) = ([[zeros; N]; N], [[simd.zero(); N]; N]);
        for tile in 0..tiles {
            for y in rows.clone() {
                let line = Cursor::from(data).skip((y - rows.start).wrapping_mul(down));
                for x in 0..N {
                    let column = tile * (N - 2) + x;
                    let pixel = line.skip(column.wrapping_sub(columns.start).wrapping_mul(across)).cast();
                    pixels[y][x] = if columns.contains(&column) { pixel } else { zeros };
                }
            }
            for word in (0..words).step_by(S::LANES) {
                for y in 0..rolled(N) {
                    let mut row = [simd.zero(); N];
                    for x in 0..N {
                        let pixel = pixels[y][x].skip(word);
                        // SAFETY: the pixel is inside the patch or is the zeros, and is padded to whole vectors.
                        row[x] = unsafe { pixel.load(simd) };
                        // What the next tile adds.
                        if x >= 2 {
                            pixel.cast::<u8>().skip(across.wrapping_mul(N - 2)).prefetch();
                        }
                    }
                    half[y] = forward::<S, T, N>(simd, &row);
                }
                let mut to = to.skip(tile * planes.tile + word);
                for x in 0..rolled(N) {
                    let mut column = [simd.zero(); N];
                    for y in 0..N {
                        column[y] = half[y][x];
                    }
                    let values = forward::<S, T, N>(simd, &column);
                    for y in 0..N {
                        // SAFETY: every plane has this tile and this vector.
                        unsafe { to.write(values[y]) };
                        to.skip(AHEAD).prefetch();
                        to = to.skip(planes.plane);
                    }
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Outputs<'a> {
    Sink(&'a Sink<'a>),
    Sums(CursorMut<'a, f32>),
}

/// The checked arguments of an inverse. The steps are in pixels of a sink, or in words of sums.
struct InverseCall<'a> {
    from: Cursor<'a, f32>,
    planes: Planes,
    to: Outputs<'a>,
    outputs: [usize; 2],
    steps: [usize; 2],
    columns: usize,
}

struct Inverse<'a, T, const N: usize>(InverseCall<'a>, PhantomData<T>);

impl<T: Number, const N: usize> Routine for Inverse<'_, T, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let InverseCall { from, planes, outputs: [height, width], steps: [down, across], columns, .. } = self.0;
        let mut half = [[simd.zero(); N]; N];
        for (tile, first) in (0..width).step_by(N - 2).enumerate() {
            for channel in (0..columns).step_by(S::LANES) {
                let mut from = from.skip(tile * planes.tile + channel);
                for x in 0..rolled(N) {
                    let mut products = [simd.zero(); N];
                    for y in 0..N {
                        // SAFETY: every plane has this tile and this vector.
                        products[y] = unsafe { from.load(simd) };
                        from.skip(AHEAD).prefetch();
                        from = from.skip(planes.plane);
                    }
                    let outputs = inverse::<S, T, N>(simd, &products);
                    for y in 0..N - 2 {
                        half[y][x] = outputs[y];
                    }
                }
                for y in 0..height.min(N - 2) {
                    let mut at =
                        TilePlace { pixels: [0; N], rows: (width - first).min(N - 2), channel, columns: S::LANES };
                    for x in 0..N {
                        at.pixels[x] = y.wrapping_mul(down).wrapping_add((first + x).wrapping_mul(across));
                    }
                    // SAFETY: these are outputs of the call.
                    unsafe { self.store(simd, inverse::<S, T, N>(simd, &half[y]), at) };
                }
            }
        }
    }
}

impl<T: Number, const N: usize> Inverse<'_, T, N> {
    /// Stores one line of a tile.
    ///
    /// # Safety
    /// The place lies within the call's outputs and columns.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, simd: S, outputs: [S::Vector; N], at: TilePlace<N>) {
        match self.0.to {
            Outputs::Sink(_) if T::EXACT => unreachable!(),
            Outputs::Sink(sink) => {
                let mut sums = [[simd.zero()]; N];
                for x in 0..N - 2 {
                    sums[x][0] = outputs[x];
                    // The same output of the next tile.
                    let next = at.pixels[x].wrapping_add(self.0.steps[1].wrapping_mul(N - 2));
                    sink.output.cast::<f32>().skip(sink.place_of_pixel(next, at.channel).output).prefetch();
                }
                // SAFETY: the sink is f32 and owns the place.
                unsafe { sink.store_floats(simd, sums, at) }
            }
            Outputs::Sums(sums) => {
                let (factor, shift) = const { Points::of(N, T::EXACT).division() };
                for x in 0..N - 2 {
                    let sum = match T::EXACT {
                        true => simd.shift_right_signed(
                            simd.mul_i32(outputs[x], simd.splat_i32(factor)),
                            simd.splat_i32(shift as i32),
                        ),
                        false => outputs[x],
                    };
                    if x < at.rows {
                        // SAFETY: the sums have a whole vector at each output.
                        unsafe { sums.skip(at.pixels[x] + at.channel).write(sum) };
                    }
                }
            }
        }
    }
}
