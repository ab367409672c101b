//! The loops of Winograd's transforms: over the lines and columns of tiles, and along a further
//! axis in place.

use std::marker::PhantomData;
use std::ops::Range;

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Routine, Simd};

use super::line::{forward, inverse};
use super::numbers::Number;
use super::points::Division;
use crate::kernel::bounds::zeros;
use crate::kernel::finish::{Sink, Spaced, TilePixels, TilePlace};
use crate::kernel::levels::{Level, first_lanes, highest, louder};

/// The bytes to fetch ahead in each plane. The planes are more streams than the hardware follows.
const AHEAD: usize = 128;

/// Defines a routine, which only unsafe code can start.
macro_rules! routine {
    ($(#[$doc:meta])* $name:ident<$($constant:ident),*>($call:ident) -> $output:ty) => {
        $(#[$doc])*
        pub struct $name<'a, T, $(const $constant: usize),*>($call<'a>, PhantomData<T>);

        impl<'a, T: Number, $(const $constant: usize),*> $name<'a, T, $($constant),*> {
            /// # Safety
            /// The arguments have been checked for these constants and this CPU.
            #[inline(always)]
            pub unsafe fn start(cpu: Cpu, call: $call<'a>) -> $output {
                cpu.run(Self(call, PhantomData))
            }
        }
    };
}

/// The words from tile to tile and from plane to plane, where transformed tiles lie.
///
/// ```text
/// plane (z * width + x) * height + y      [tile 0: channels] [tile 1: channels] ...      one position of every tile
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Planes {
    pub tile: usize,
    pub plane: usize,
}

/// One plane of the input under a run of tiles.
#[derive(Clone)]
pub struct Patch<'a> {
    /// The pixels, from the first that is not padding. Each pixel is padded to whole vectors.
    pub data: &'a [u8],
    /// The bytes from row to row and from column to column.
    pub steps: [usize; 2],
    /// The rows and columns that are not padding.
    pub inside: [Range<usize>; 2],
    pub tiles: usize,
    pub words: usize,
}

/// Keeps a loop from being unrolled, which would only spill the tile in a worse order.
#[inline(always)]
fn rolled(count: usize) -> usize {
    if count == 1 {
        1
    } else {
        std::hint::black_box(count).min(count)
    }
}

/// The checked arguments of a forward transform. Tiles lie `advance` columns apart.
pub struct ForwardCall<'a> {
    pub patch: Patch<'a>,
    pub advance: usize,
    pub to: CursorMut<'a, u8>,
    pub planes: Planes,
}

routine! {
    /// The forward transform of a run of tiles, which also tells the highest level among floats.
    Forward<HEIGHT, WIDTH>(ForwardCall) -> Level
}

impl<T: Number, const HEIGHT: usize, const WIDTH: usize> Routine for Forward<'_, T, HEIGHT, WIDTH> {
    type Real = T::Real;
    type Output = Level;
    const ADDS_PRODUCTS: bool = !T::EXACT;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Level {
        let ForwardCall {
            patch,
            advance,
            to,
            planes,
        } = self.0;
        let Patch {
            data,
            steps: [down, across],
            inside: [rows, columns],
            tiles,
            words,
        } = patch;
        let zeros = Cursor::from(zeros::<S::Real>());
        let mut pixels = [[zeros; WIDTH]; HEIGHT];
        let mut half = [[simd.zero(); WIDTH]; HEIGHT];
        let mut loudest = simd.zero();
        for tile in 0..tiles {
            for y in rows.clone() {
                let line = Cursor::from(data).skip((y - rows.start).wrapping_mul(down));
                for x in 0..WIDTH {
                    let column = tile * advance + x;
                    let pixel = line
                        .skip(column.wrapping_sub(columns.start).wrapping_mul(across))
                        .cast();
                    pixels[y][x] = if columns.contains(&column) {
                        pixel
                    } else {
                        zeros
                    };
                }
            }
            let mut word = 0;
            while word < words {
                let mut tile_loudest = simd.zero();
                for y in 0..rolled(HEIGHT) {
                    let mut row = [simd.zero(); WIDTH];
                    for x in 0..WIDTH {
                        let pixel = pixels[y][x].skip(word);
                        // SAFETY: the pixel is inside the patch or is the zeros, and is padded to
                        // whole vectors.
                        row[x] = unsafe { pixel.load(simd) };
                        tile_loudest = louder(simd, tile_loudest, row[x]);
                        // Prefetch the pixels that the next tile adds.
                        if x >= 1 {
                            pixel
                                .cast::<u8>()
                                .skip(across.wrapping_mul(advance))
                                .prefetch();
                        }
                    }
                    half[y] = forward::<S, T, WIDTH>(simd, &row);
                }
                if !T::EXACT {
                    loudest = louder(simd, loudest, first_lanes(simd, tile_loudest, words - word));
                }
                let mut to = to.cast::<S::Real>().skip(tile * planes.tile + word);
                for x in 0..if HEIGHT == 1 { WIDTH } else { rolled(WIDTH) } {
                    let mut column = [simd.zero(); HEIGHT];
                    for y in 0..HEIGHT {
                        column[y] = half[y][x];
                    }
                    let values = forward::<S, T, HEIGHT>(simd, &column);
                    for y in 0..HEIGHT {
                        // SAFETY: every plane has this tile and this vector.
                        unsafe { to.write(values[y]) };
                        to.cast::<u8>().skip(AHEAD).prefetch();
                        to = to.step(planes.plane);
                    }
                }
                word += S::LANES;
            }
        }
        highest::<S>(loudest)
    }
}

#[derive(Clone, Copy)]
pub enum Outputs<'a> {
    Sink(&'a Sink<'a>),
    Sums(CursorMut<'a, u8>),
}

/// The checked arguments of an inverse. The steps are in pixels of a sink, or in words of sums.
pub struct InverseCall<'a> {
    pub from: Cursor<'a, u8>,
    pub planes: Planes,
    pub to: Outputs<'a>,
    /// The lines and columns of one tile's outputs.
    pub tile: [usize; 2],
    /// The lines and columns that are wanted of the whole run.
    pub outputs: [usize; 2],
    pub steps: [usize; 2],
    pub columns: usize,
    pub division: Division,
}

routine! {
    /// The inverse of a run of tiles. A tile has at most `MOST` outputs along an axis that is
    /// transformed.
    Inverse<HEIGHT, WIDTH, MOST>(InverseCall) -> ()
}

impl<T: Number, const HEIGHT: usize, const WIDTH: usize, const MOST: usize> Routine
    for Inverse<'_, T, HEIGHT, WIDTH, MOST>
{
    type Real = T::Real;
    type Output = ();
    const ADDS_PRODUCTS: bool = !T::EXACT;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let InverseCall {
            from,
            planes,
            tile,
            outputs: [height, width],
            steps: [down, across],
            columns,
            ..
        } = self.0;
        let mut half = [[simd.zero(); WIDTH]; HEIGHT];
        for (index, first) in (0..width).step_by(tile[1]).enumerate() {
            let rows = (width - first).min(tile[1]).min(MOST);
            let mut channel = 0;
            while channel < columns {
                let mut from = from.cast::<S::Real>().skip(index * planes.tile + channel);
                for x in 0..if HEIGHT == 1 { WIDTH } else { rolled(WIDTH) } {
                    let mut products = [simd.zero(); HEIGHT];
                    for y in 0..HEIGHT {
                        // SAFETY: every plane has this tile and this vector.
                        products[y] = unsafe { from.load(simd) };
                        from.cast::<u8>().skip(AHEAD).prefetch();
                        from = from.step(planes.plane);
                    }
                    let outputs = inverse::<S, T, HEIGHT, MOST>(simd, &products, tile[0]);
                    for y in 0..MOST.min(HEIGHT) {
                        half[y][x] = outputs[y];
                    }
                }
                for y in 0..height.min(MOST).min(HEIGHT) {
                    let pixels = Spaced {
                        first: y
                            .wrapping_mul(down)
                            .wrapping_add(first.wrapping_mul(across)),
                        step: across,
                    };
                    let at = TilePlace {
                        pixels,
                        rows,
                        channel,
                        columns: S::LANES.min(columns - channel),
                    };
                    // SAFETY: these are outputs of the call.
                    unsafe {
                        self.store(
                            simd,
                            inverse::<S, T, WIDTH, MOST>(simd, &half[y], tile[1]),
                            at,
                        )
                    };
                }
                channel += S::LANES;
            }
        }
    }
}

impl<T: Number, const HEIGHT: usize, const WIDTH: usize, const MOST: usize>
    Inverse<'_, T, HEIGHT, WIDTH, MOST>
{
    /// Stores one line of a tile.
    ///
    /// # Safety
    /// The place lies within the call's outputs and columns.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, simd: S, outputs: [S::Vector; WIDTH], at: TilePlace<Spaced>) {
        match self.0.to {
            Outputs::Sink(_) if const { T::EXACT || S::CPU.is_compact } => unreachable!(),
            Outputs::Sink(sink) => {
                let mut sums = [[simd.zero()]; MOST];
                // Prefetch where the next tile stores this line.
                let next =
                    sink.place_of_pixel(at.pixels.step.wrapping_mul(self.0.tile[1]), at.channel);
                let mut last = sink.output.cast::<S::Real>().skip(next.output);
                for x in 0..MOST {
                    sums[x][0] = outputs[x];
                    TilePixels::<MOST>::row(at.pixels, x, &mut last, sink.strides.pixel).prefetch();
                }
                // SAFETY: the sink is of the sums' type and owns the place.
                unsafe { sink.store_floats(simd, sums, at) }
            }
            Outputs::Sums(sums) => {
                let Division { factor, shift } = self.0.division;
                let mut last = sums.cast::<S::Real>().skip(at.channel);
                for x in 0..MOST {
                    let sum = match T::EXACT {
                        true => simd.shift_right_signed(
                            simd.mul_i32(outputs[x], simd.splat_i32(factor)),
                            simd.splat_i32(shift as i32),
                        ),
                        false => outputs[x],
                    };
                    if x < at.rows {
                        // SAFETY: the sums have a whole vector at each output.
                        unsafe { TilePixels::<MOST>::row(at.pixels, x, &mut last, 1).write(sum) };
                    }
                }
            }
        }
    }
}

/// The checked arguments of a transform in place: whole vectors of `words` words, in planes `step`
/// apart.
pub struct InPlaceCall<'a> {
    pub at: CursorMut<'a, u8>,
    pub step: usize,
    pub words: usize,
    pub outputs: usize,
}

routine! {
    /// A transform along one axis: the forward one if `MOST` is `N`, and otherwise the inverse.
    InPlace<N, MOST>(InPlaceCall) -> ()
}

impl<T: Number, const N: usize, const MOST: usize> Routine for InPlace<'_, T, N, MOST> {
    type Real = T::Real;
    type Output = ();
    const ADDS_PRODUCTS: bool = !T::EXACT;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let InPlaceCall {
            at,
            step,
            words,
            outputs,
        } = self.0;
        let at = at.cast::<S::Real>();
        for word in (0..words).step_by(S::LANES) {
            let mut values = [simd.zero(); N];
            // SAFETY: each of the planes has this vector.
            unsafe {
                for plane in 0..N {
                    values[plane] = at.skip(plane * step + word).load(simd);
                }
                let values = match MOST == N {
                    true => forward::<S, T, N>(simd, &values),
                    false => inverse::<S, T, N, MOST>(simd, &values, outputs),
                };
                for plane in 0..MOST {
                    at.skip(plane * step + word).write(values[plane]);
                }
            }
        }
    }
}
