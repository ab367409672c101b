//! Complex FFTs of 8 to 64 points in two passes. The lanes hold separate transforms, so nothing is shuffled.
#![allow(clippy::needless_range_loop, reason = "constant loops over constant indices keep the values in registers")]

use std::f64::consts::TAU;
use std::sync::LazyLock;

use conv_pack::buffer::LINE;
use conv_pack::simd::{Routine, Simd, prefetch};

pub const MAX_POINTS: usize = 64;

/// The real parts of the powers of `exp(-2 pi i / 64)`, and the imaginary parts.
static TWIDDLES: LazyLock<[[f32; MAX_POINTS]; 2]> =
    LazyLock::new(|| [0, 1].map(|part| std::array::from_fn(|power| root(MAX_POINTS - power, MAX_POINTS)[part] as f32)));

/// `exp(2 pi i power / points)`, by a series, because `sin` and `cos` may differ in their last bit between hosts.
pub fn root(power: usize, points: usize) -> [f64; 2] {
    let (quarters, rest) = (4 * power / points, 4 * power % points);
    let angle = TAU / 4.0 * rest as f64 / points as f64;
    let step = |[re, im]: [f64; 2], term: u32| [1.0 - im * angle / f64::from(term), re * angle / f64::from(term)];
    (0..quarters % 4).fold((1..24).rev().fold([1.0, 0.0], step), |[re, im], _| [-im, re])
}

#[derive(Clone, Copy)]
struct Complex<S: Simd>(S::Vector, S::Vector);

impl<S: Simd> Complex<S> {
    /// The sum and the difference.
    #[inline(always)]
    fn butterfly(self, simd: S, other: Self) -> [Self; 2] {
        [
            Complex(simd.add(self.0, other.0), simd.add(self.1, other.1)),
            Complex(simd.sub(self.0, other.0), simd.sub(self.1, other.1)),
        ]
    }

    /// The same with `other` times `-i`.
    #[inline(always)]
    fn turned_butterfly(self, simd: S, other: Self) -> [Self; 2] {
        [
            Complex(simd.add(self.0, other.1), simd.sub(self.1, other.0)),
            Complex(simd.sub(self.0, other.1), simd.add(self.1, other.0)),
        ]
    }

    /// The same with `other` times a real factor.
    #[inline(always)]
    fn scaled_butterfly(self, simd: S, factor: f32, other: Self) -> [Self; 2] {
        let factor = simd.splat(factor);
        let sum = Complex(simd.mul_add(factor, other.0, self.0), simd.mul_add(factor, other.1, self.1));
        [sum, Complex(simd.neg_mul_add(factor, other.0, self.0), simd.neg_mul_add(factor, other.1, self.1))]
    }

    #[inline(always)]
    fn times(self, simd: S, re: f32, im: f32) -> Self {
        let (re, im) = (simd.splat(re), simd.splat(im));
        Complex(simd.neg_mul_add(self.1, im, simd.mul(self.0, re)), simd.mul_add(self.0, im, simd.mul(self.1, re)))
    }
}

#[inline(always)]
fn four_points<S: Simd>(simd: S, [a, b, c, d]: [Complex<S>; 4]) -> [Complex<S>; 4] {
    let ([even_sum, even_difference], [odd_sum, odd_difference]) = (a.butterfly(simd, c), b.butterfly(simd, d));
    let ([first, third], [second, fourth]) =
        (even_sum.butterfly(simd, odd_sum), even_difference.turned_butterfly(simd, odd_difference));
    [first, second, third, fourth]
}

/// The DFT of the first `RADIX` values, which is 2, 4 or 8.
#[inline(always)]
fn small_dft<S: Simd, const RADIX: usize>(simd: S, mut x: [Complex<S>; 8]) -> [Complex<S>; 8] {
    match RADIX {
        2 => [x[0], x[1]] = x[0].butterfly(simd, x[1]),
        4 => [x[0], x[1], x[2], x[3]] = four_points(simd, [x[0], x[1], x[2], x[3]]),
        _ => {
            let (even, odd) =
                (four_points(simd, [x[0], x[2], x[4], x[6]]), four_points(simd, [x[1], x[3], x[5], x[7]]));
            let half_root = std::f32::consts::FRAC_1_SQRT_2;
            // Times `1 - i`, and times `1 + i`.
            let first = Complex(simd.add(odd[1].0, odd[1].1), simd.sub(odd[1].1, odd[1].0));
            let third = Complex(simd.sub(odd[3].0, odd[3].1), simd.add(odd[3].0, odd[3].1));
            [x[0], x[4]] = even[0].butterfly(simd, odd[0]);
            [x[1], x[5]] = even[1].scaled_butterfly(simd, half_root, first);
            [x[2], x[6]] = even[2].turned_butterfly(simd, odd[2]);
            [x[7], x[3]] = even[3].scaled_butterfly(simd, half_root, third);
        }
    }
    x
}

/// Complex points that lie `stride` words apart, each with the channels side by side.
#[derive(Clone, Copy)]
pub struct Points {
    pub re: *mut f32,
    pub im: *mut f32,
    pub stride: usize,
}

impl Points {
    /// Points whose imaginary parts lie `gap` words after the real ones.
    pub fn new(re: *mut f32, gap: usize, stride: usize) -> Points {
        Points { re, im: re.wrapping_add(gap), stride }
    }

    /// Swapping the parts before and after a transform makes it the inverse.
    pub fn swapped(self) -> Points {
        Points { re: self.im, im: self.re, ..self }
    }

    /// One in `step` points from `point` on, and the channels from `channel` on.
    #[inline(always)]
    fn every(self, step: usize, point: usize, channel: usize) -> Points {
        let at = point * self.stride + channel;
        Points { re: self.re.wrapping_add(at), im: self.im.wrapping_add(at), stride: step * self.stride }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, point: usize, channel: usize) -> Complex<S> {
        let at = point * self.stride + channel;
        // SAFETY: passed on from the caller.
        unsafe { Complex(simd.load(self.re.add(at)), simd.load(self.im.add(at))) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(self, simd: S, point: usize, channel: usize, value: Complex<S>) {
        let at = point * self.stride + channel;
        // SAFETY: passed on from the caller.
        unsafe {
            simd.store(self.re.add(at), value.0);
            simd.store(self.im.add(at), value.1);
        }
    }
}

/// The forward transform of `points` points, for each of `channels` channels. It may work in place. With `NEGATE`, the
/// imaginary parts are also stored negated, as far after the real parts as they themselves lie before them.
///
/// As a [`Routine`], it needs the channels, rounded up to vectors, to be accessible in all those places.
#[derive(Clone, Copy)]
pub struct Transform<const NEGATE: bool> {
    pub points: usize,
    pub channels: usize,
    pub from: Points,
    pub to: Points,
    /// With `NEGATE`, as much memory as `from` has is fetched from here for later.
    pub coming: *const f32,
}

impl<const NEGATE: bool> Routine for Transform<NEGATE> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.points {
                8 => self.passes::<S, 4, 2>(simd),
                16 => self.passes::<S, 4, 4>(simd),
                32 => self.passes::<S, 4, 8>(simd),
                _ => self.passes::<S, 8, 8>(simd),
            }
        }
    }
}

impl Transform<false> {
    pub fn new(points: usize, channels: usize, from: Points, to: Points) -> Self {
        Transform { points, channels, from, to, coming: std::ptr::null() }
    }
}

impl<const NEGATE: bool> Transform<NEGATE> {
    #[inline(always)]
    unsafe fn passes<S: Simd, const FIRST: usize, const SECOND: usize>(self, simd: S) {
        let Transform { from, to, mut coming, .. } = self;
        let (twiddles, zero) = (&*TWIDDLES, Complex::<S>(simd.zero(), simd.zero()));
        let mut between = std::mem::MaybeUninit::<[[Complex<S>; SECOND]; FIRST]>::uninit();
        let between = between.as_mut_ptr().cast::<Complex<S>>();
        // Unknown counts keep the outer loops rolled, and so the code within the instruction cache.
        let [first, second] = std::hint::black_box([FIRST, SECOND]);
        for channel in (0..self.channels).step_by(S::LANES) {
            // SAFETY: the first pass fills all of `between`, and the caller vouches for the points.
            unsafe {
                for offset in 0..second {
                    let (mut values, from) = ([zero; 8], from.every(SECOND, offset, channel));
                    for index in 0..FIRST {
                        values[index] = from.load(simd, index, 0);
                    }
                    let values = small_dft::<S, FIRST>(simd, values);
                    between.add(offset).write(values[0]);
                    for index in 1..FIRST {
                        let power = index * offset * (MAX_POINTS / FIRST / SECOND) % MAX_POINTS;
                        let value = values[index].times(simd, twiddles[0][power], twiddles[1][power]);
                        between.add(index * SECOND + offset).write(value);
                    }
                }
                for offset in 0..first {
                    for _ in 0..if NEGATE { (8 * SECOND * S::LANES).div_ceil(LINE) } else { 0 } {
                        prefetch(coming);
                        coming = coming.wrapping_byte_add(LINE);
                    }
                    let (mut values, to) = ([zero; 8], to.every(FIRST, offset, channel));
                    for index in 0..SECOND {
                        values[index] = between.add(offset * SECOND + index).read();
                    }
                    let (values, negated) = (
                        small_dft::<S, SECOND>(simd, values),
                        to.re.offset(if NEGATE { to.re.offset_from(to.im) } else { 0 }),
                    );
                    for index in 0..SECOND {
                        to.store(simd, index, 0, values[index]);
                        if NEGATE {
                            simd.store(negated.add(index * to.stride), simd.xor(values[index].1, simd.splat(-0.0)));
                        }
                    }
                }
            }
        }
    }
}

/// Two real rows go through one complex transform, as its real and its imaginary part. This converts between that
/// transform's `points` points and the first `points / 2 + 1` of each row's own, which come out doubled.
///
/// As a [`Routine`], it needs the channels, rounded up to vectors, to be accessible in all those points.
pub struct RowPair<const SEPARATE: bool> {
    pub points: usize,
    pub channels: usize,
    pub joint: Points,
    /// The second row lies right after the first in each point, and the next pair after that.
    pub rows: [Points; 2],
}

impl<const SEPARATE: bool> Routine for RowPair<SEPARATE> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let [first, second] = self.rows;
        let pair_bytes = 2 * (second.re.addr() - first.re.addr());
        for point in 0..=self.points / 2 {
            let mirror = (self.points - point) & (self.points - 1);
            for line in (0..pair_bytes).step_by(LINE) {
                prefetch(first.re.wrapping_add(point * first.stride).wrapping_byte_add(pair_bytes + line));
            }
            for channel in (0..self.channels).step_by(S::LANES) {
                // SAFETY: passed on from the caller.
                unsafe {
                    if SEPARATE {
                        let (z, m) = (self.joint.load(simd, point, channel), self.joint.load(simd, mirror, channel));
                        first.store(simd, point, channel, Complex(simd.add(z.0, m.0), simd.sub(z.1, m.1)));
                        second.store(simd, point, channel, Complex(simd.add(z.1, m.1), simd.sub(m.0, z.0)));
                    } else {
                        let (a, b) = (first.load(simd, point, channel), second.load(simd, point, channel));
                        self.joint.store(simd, mirror, channel, Complex(simd.add(a.0, b.1), simd.sub(b.0, a.1)));
                        self.joint.store(simd, point, channel, Complex(simd.sub(a.0, b.1), simd.add(a.1, b.0)));
                    }
                }
            }
        }
    }
}
