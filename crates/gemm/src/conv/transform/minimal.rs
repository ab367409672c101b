//! Winograd's minimal filtering, F(m, 3), for tiles of `N = m + 2`.
//!
//! A tile size is nothing but its interpolation points: 0, then pairs of `p` and `-p`, then infinity. The two points of
//! a pair share the even and the odd half of their sums.
#![allow(clippy::needless_range_loop, reason = "constant loops over constant indices keep the values in registers")]

use conv_pack::simd::{Routine, Simd, prefetch};

use super::filters::Basis;
use crate::finish::ToF32;
use crate::sink::Sink;

pub const MAX_SIZE: usize = 8;

/// Words to fetch ahead in each plane. The planes are more streams than the hardware follows.
const AHEAD: usize = 32;

/// The positive points. Those for 6 err two to four times less than the usual 1 and 2.
const fn points(size: usize) -> &'static [f32] {
    match size {
        4 => &[1.0],
        6 => &[0.625, 1.5],
        _ => &[0.5, 1.0, 2.0],
    }
}

/// Row `j` has the coefficients in `y` of the product of `y - p^2` over all pairs but `j`. All are exact in f32.
const fn polynomials(size: usize) -> [[f32; 4]; 4] {
    let (points, mut rows, mut row) = (points(size), [[1.0, 0.0, 0.0, 0.0]; 4], 0);
    while row < 4 {
        let mut pair = 0;
        while pair < points.len() {
            let ([a, b, c, d], square) = (rows[row], points[pair] * points[pair]);
            if pair != row {
                rows[row] = [-square * a, a - square * b, b - square * c, c - square * d];
            }
            pair += 1;
        }
        row += 1;
    }
    rows
}

/// The transform of the three taps along one axis.
pub fn basis(size: usize) -> Basis {
    let pairs = points(size).iter().flat_map(|&point| [f64::from(point), f64::from(-point)]);
    let finite: Vec<f64> = std::iter::once(0.0).chain(pairs).collect();
    let row = |&point: &f64| {
        let scale: f64 = finite.iter().filter(|&&other| other != point).map(|other| point - other).product();
        [1.0 / scale, point / scale, point * point / scale]
    };
    finite.iter().map(row).chain([[0.0, 0.0, 1.0]]).map(|row| row.map(|factor| [factor, 0.0]).to_vec()).collect()
}

/// `sum + factor * value`, for a constant factor.
#[inline(always)]
fn add_scaled<S: Simd>(simd: S, sum: S::Vector, factor: f32, value: S::Vector) -> S::Vector {
    match factor {
        1.0 => simd.add(sum, value),
        -1.0 => simd.sub(sum, value),
        ..0.0 => simd.neg_mul_add(simd.splat(-factor), value, sum),
        _ => simd.mul_add(simd.splat(factor), value, sum),
    }
}

/// Every other value from `first` on, weighted by a polynomial whose leading coefficient is 1.
#[inline(always)]
fn weighted<S: Simd, const N: usize>(
    simd: S,
    values: &[S::Vector; N],
    first: usize,
    polynomial: [f32; 4],
    degree: usize,
) -> S::Vector {
    let mut sum = values[first + 2 * degree];
    for power in 0..degree {
        sum = add_scaled(simd, sum, polynomial[power], values[first + 2 * power]);
    }
    sum
}

#[inline(always)]
fn forward<S: Simd, const N: usize>(simd: S, inputs: &[S::Vector; N]) -> [S::Vector; N] {
    let (points, polynomials, pairs) = (const { points(N) }, const { polynomials(N) }, N / 2 - 1);
    let mut outputs = [weighted(simd, inputs, 0, polynomials[pairs], pairs); N];
    for pair in 0..pairs {
        let even = weighted(simd, inputs, 2, polynomials[pair], pairs - 1);
        let odd = weighted(simd, inputs, 1, polynomials[pair], pairs - 1);
        outputs[2 * pair + 1] = add_scaled(simd, even, points[pair], odd);
        outputs[2 * pair + 2] = add_scaled(simd, even, -points[pair], odd);
    }
    outputs[N - 1] = weighted(simd, inputs, 1, polynomials[pairs], pairs);
    outputs
}

/// The first `N - 2` results are the outputs.
#[inline(always)]
fn inverse<S: Simd, const N: usize>(simd: S, products: &[S::Vector; N]) -> [S::Vector; N] {
    let (points, mut outputs) = (const { points(N) }, [products[0]; N]);
    outputs[N - 3] = products[N - 1];
    for pair in 0..N / 2 - 1 {
        let (plus, minus) = (products[2 * pair + 1], products[2 * pair + 2]);
        let (halves, mut power) = ([simd.add(plus, minus), simd.sub(plus, minus)], 1.0);
        for output in 0..N - 2 {
            outputs[output] = match pair == 0 && output > 0 && output < N - 3 {
                true => simd.mul(simd.splat(power), halves[output % 2]),
                false => add_scaled(simd, outputs[output], power, halves[output % 2]),
            };
            power *= points[pair];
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
/// As a [`Routine`], it needs `channels`, rounded up to vectors, to be readable at each pixel inside the ranges and at
/// `zeros`, and writable in each plane of each tile.
pub struct Forward<const N: usize> {
    /// The run's first pixel, even if that is padding, and the words from row to row and from column to column.
    pub origin: *const f32,
    pub steps: [usize; 2],
    /// The rows and columns that are not padding.
    pub inside: [std::ops::Range<usize>; 2],
    pub zeros: *const f32,
    pub tiles: usize,
    pub channels: usize,
    pub to: Planes,
}

impl<const N: usize> Routine for Forward<N> {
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
            for channel in (0..self.channels).step_by(S::LANES) {
                // SAFETY: each pixel is inside the ranges or is `zeros`, and the planes have this tile and channel.
                unsafe {
                    for y in 0..rolled(N) {
                        let mut row = [simd.zero(); N];
                        for x in 0..N {
                            row[x] = simd.load(pixels[y][x].add(channel));
                        }
                        half[y] = forward(simd, &row);
                    }
                    let mut to = self.to.start.add(tile * self.to.tile + channel);
                    for x in 0..rolled(N) {
                        let mut column = [simd.zero(); N];
                        for y in 0..N {
                            column[y] = half[y][x];
                        }
                        for value in forward(simd, &column) {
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

/// Transforms a run of tiles back, into a channels-last f32 sink.
///
/// As a [`Routine`], it needs `columns`, rounded up to vectors, to be readable in each plane of each tile, and the sink
/// to take that many channels from `channel` on at each output.
pub struct Inverse<'a, const N: usize> {
    pub from: Planes,
    pub sink: &'a Sink,
    /// The first output's pixel, and the pixels from row to row and from column to column.
    pub pixel: usize,
    pub steps: [usize; 2],
    pub outputs: [usize; 2],
    pub channel: usize,
    pub columns: usize,
}

impl<const N: usize> Routine for Inverse<'_, N> {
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
                        let outputs = inverse(simd, &products);
                        for y in 0..N - 2 {
                            half[y][x] = outputs[y];
                        }
                    }
                    let terms = sink.terms::<S, ToF32>(simd, self.channel + column);
                    for y in 0..self.outputs[0].min(N - 2) {
                        let outputs = inverse(simd, &half[y]);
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
                            if x < width {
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
