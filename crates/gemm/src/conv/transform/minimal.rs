//! Winograd's transforms of the input and of the products, for tiles of `N` inputs.
//!
//! The two [points](Points) of a pair share the even and the odd half of their sums.
#![allow(clippy::needless_range_loop, reason = "constant loops over constant indices keep the values in registers")]

use std::marker::PhantomData;

use conv_pack::simd::{Routine, Simd, prefetch};

use super::numbers::Number;
use super::points::Points;
use crate::finish::ToF32;
use crate::sink::Sink;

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

/// Where the values of consecutive tiles lie: position `(y, x)` is plane `x * N + y`.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: *mut f32,
    pub plane: usize,
    pub tile: usize,
}

/// Transforms the input under a run of tiles.
///
/// As a [`Routine`], it needs `words`, rounded up to vectors, to be readable at each pixel inside the ranges and at
/// `zeros`, and writable in each plane of each tile.
pub struct Forward<T, const N: usize> {
    /// The run's first pixel, even if that is padding, and the words from row to row and from column to column.
    pub origin: *const f32,
    pub steps: [usize; 2],
    /// The rows and columns that are not padding.
    pub inside: [std::ops::Range<usize>; 2],
    pub zeros: *const f32,
    pub tiles: usize,
    pub words: usize,
    pub to: Planes,
    pub number: PhantomData<T>,
}

impl<T: Number, const N: usize> Routine for Forward<T, N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let (mut pixels, mut half) = ([[self.zeros; N]; N], [[simd.zero(); N]; N]);
        for tile in 0..self.tiles {
            for y in self.inside[0].clone() {
                for x in 0..N {
                    let column = tile * (N - 2) + x;
                    let pixel = self
                        .origin
                        .wrapping_add(y.wrapping_mul(self.steps[0]).wrapping_add(column.wrapping_mul(self.steps[1])));
                    pixels[y][x] = if self.inside[1].contains(&column) { pixel } else { self.zeros };
                }
            }
            for word in (0..self.words).step_by(S::LANES) {
                // SAFETY: each pixel is inside the ranges or is `zeros`, and the planes have this tile and word.
                unsafe {
                    for y in 0..rolled(N) {
                        let mut row = [simd.zero(); N];
                        for x in 0..N {
                            row[x] = simd.load(pixels[y][x].add(word));
                            // What the next tile adds.
                            if x >= 2 {
                                prefetch(pixels[y][x].add(word).wrapping_add(self.steps[1].wrapping_mul(N - 2)));
                            }
                        }
                        half[y] = forward::<S, T, N>(simd, &row);
                    }
                    let mut to = self.to.start.add(tile * self.to.tile + word);
                    for x in 0..rolled(N) {
                        let mut column = [simd.zero(); N];
                        for y in 0..N {
                            column[y] = half[y][x];
                        }
                        for value in forward::<S, T, N>(simd, &column) {
                            simd.store(to, value);
                            prefetch(to.wrapping_add(AHEAD));
                            to = to.wrapping_add(self.to.plane);
                        }
                    }
                }
            }
        }
    }
}

/// Keeps a loop from being unrolled, which would only spill the tile in a worse order.
#[inline(always)]
fn rolled(count: usize) -> usize {
    std::hint::black_box(count).min(count)
}

/// Transforms a run of tiles back, into a channels-last f32 sink. Integers go to its output as they are.
///
/// As a [`Routine`], it needs `columns`, rounded up to vectors, to be readable in each plane of each tile, and the sink
/// to take that many channels from `channel` on at each output.
pub struct Inverse<'a, T, const N: usize> {
    pub from: Planes,
    pub sink: &'a Sink,
    /// The first output's pixel, and the pixels from row to row and from column to column.
    pub pixel: usize,
    pub steps: [usize; 2],
    pub outputs: [usize; 2],
    pub channel: usize,
    pub columns: usize,
    pub number: PhantomData<T>,
}

impl<T: Number, const N: usize> Routine for Inverse<'_, T, N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let (sink, mut half) = (&{ *self.sink }, [[simd.zero(); N]; N]);
        let across = sink.at_pixel(self.steps[1], 0);
        for (tile, first) in (0..self.outputs[1]).step_by(N - 2).enumerate() {
            let width = self.outputs[1] - first;
            for column in (0..self.columns).step_by(S::LANES) {
                // SAFETY: the planes have this tile and column, and only outputs within `outputs` are stored.
                unsafe {
                    let mut from = self.from.start.add(tile * self.from.tile + column);
                    for x in 0..rolled(N) {
                        let mut products = [simd.zero(); N];
                        for y in 0..N {
                            products[y] = simd.load(from);
                            prefetch(from.wrapping_add(AHEAD));
                            from = from.wrapping_add(self.from.plane);
                        }
                        let outputs = inverse::<S, T, N>(simd, &products);
                        for y in 0..N - 2 {
                            half[y][x] = outputs[y];
                        }
                    }
                    let terms = sink.terms::<S, ToF32>(simd, self.channel + column);
                    for y in 0..self.outputs[0].min(N - 2) {
                        let outputs = inverse::<S, T, N>(simd, &half[y]);
                        let mut at = sink
                            .at_pixel(self.pixel + y * self.steps[0] + first * self.steps[1], self.channel + column);
                        for x in 0..N - 2 {
                            // The same output of the next tile.
                            prefetch(
                                sink.output
                                    .cast::<f32>()
                                    .wrapping_add(at[0])
                                    .wrapping_add(across[0].wrapping_mul(N - 2)),
                            );
                            if x < width && T::EXACT {
                                let (factor, shift) = const { Points::of(N, T::EXACT).division() };
                                let multiple = simd.mul_i32(outputs[x], simd.splat_i32(factor));
                                let sums = simd.shift_right_signed(multiple, simd.splat_i32(shift as i32));
                                simd.store(sink.output.cast::<i32>().add(at[0]), sums);
                            } else if x < width {
                                sink.store::<S, ToF32>(simd, outputs[x], terms, at, S::LANES);
                            }
                            at = [at[0] + across[0], at[1] + across[1]];
                        }
                    }
                }
            }
        }
    }
}
