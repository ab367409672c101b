//! The activations on vectors. Each multiply-add is fused on every CPU, so that all give the same bits.
//!
//! Arguments are cut off where the curve is flat to well within its error. That keeps infinities and subnormal numbers
//! out of the arithmetic.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::{Add, Div, Mul, Sub};

use conv_pack::cpu::Simd;

use super::activation::Activation;

/// The vectors that go through a curve together. One alone would wait for its own long chain of results.
pub const TOGETHER: usize = 4;

/// `(2^f - 1) / f` from -0.5 to 0.5, from the highest power.
const EXP2: [f32; 5] = [0.001_333_354_7, 0.009_666_25, 0.055_505_004, 0.240_223_51, LN_2];
/// `(1 + log2(the normal distribution's tail beyond a)) / a`, fitted for the least error of GELU.
const TAIL: [f32; 5] = [-0.000_512_355_2, 0.007_346_937_4, -0.052_454_107, -0.459_343_82, -1.151_067_9];
/// Adding this leaves the nearest integer, as an exponent of f32, in the low bits.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

#[derive(Clone, Copy)]
struct Values<S: Simd>(S, [S::Vector; TOGETHER]);

/// Evaluates an operation of [`Simd`] for each of the vectors.
macro_rules! each {
    ($operation:ident($first:expr $(, $other:expr)*)) => {{
        let Values(simd, mut vectors) = $first;
        for index in 0..TOGETHER {
            vectors[index] = simd.$operation(vectors[index] $(, $other.1[index])*);
        }
        Values(simd, vectors)
    }};
}

macro_rules! operators {
    ($($trait:ident: $method:ident),*) => {$(
        impl<S: Simd> $trait for Values<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!($method(self, other))
            }
        }

        impl<S: Simd> $trait<f32> for Values<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.constant(other))
            }
        }
    )*};
}

operators!(Add: add, Sub: sub, Mul: mul, Div: div);

impl<S: Simd> Values<S> {
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Values(self.0, [self.0.splat(value); TOGETHER])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        each!(fused_mul_add(self, factor, term))
    }

    /// A NaN stays.
    #[inline(always)]
    fn at_least(self, bound: f32) -> Self {
        each!(max(self.constant(bound), self))
    }

    #[inline(always)]
    fn at_most(self, bound: f32) -> Self {
        each!(min(self.constant(bound), self))
    }

    #[inline(always)]
    fn polynomial(self, [a, b, c, d, e]: [f32; 5]) -> Self {
        let high = self.constant(a).mul_add(self, self.constant(b)).mul_add(self, self.constant(c));
        high.mul_add(self, self.constant(d)).mul_add(self, self.constant(e))
    }

    /// `2^n` for the nearest integer `n`, which lies from -126 to 127, and what is left.
    #[inline(always)]
    fn split(self) -> (Self, Self) {
        let (rounded, bits) = (self + ROUNDER, self.constant(f32::from_bits(23)));
        (each!(shift_left(rounded, bits)), self - (rounded - ROUNDER))
    }

    /// `2^self`, as two factors.
    #[inline(always)]
    fn exp2(self) -> (Self, Self) {
        let (power, rest) = self.split();
        (power, rest.polynomial(EXP2).mul_add(rest, self.constant(1.0)))
    }

    /// `2^self - 1`, which stays accurate near 0.
    #[inline(always)]
    fn exp2_less_one(self) -> Self {
        let (power, rest) = self.split();
        power.mul_add(rest.polynomial(EXP2) * rest, power - 1.0)
    }

    /// `self / (1 + 2^exponent)`.
    #[inline(always)]
    fn gated(self, exponent: Self) -> Self {
        let (power, factor) = exponent.at_least(-100.0).exp2();
        self / power.mul_add(factor, self.constant(1.0))
    }
}

/// Where values come from and go to. Implementations are `#[inline(always)]`.
pub trait Stream<S: Simd> {
    fn take(&mut self, simd: S) -> Option<[S::Vector; TOGETHER]>;

    /// Takes the results of the values that were taken last.
    fn put(&mut self, simd: S, results: [S::Vector; TOGETHER]);
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, mut stream: impl Stream<S>) {
    macro_rules! for_all {
        (|$v:ident| $curve:expr) => {
            while let Some(vectors) = stream.take(simd) {
                let $v = Values(simd, vectors);
                stream.put(simd, $curve.1);
            }
        };
    }
    match activation {
        Activation::LeakyRelu(slope) => for_all!(|v| v.at_most(0.0).mul_add(v.constant(slope), v.at_least(0.0))),
        Activation::Elu(factor) => for_all!(|v| {
            let below = (v.at_most(0.0).at_least(-40.0) * LOG2_E).exp2_less_one();
            below.mul_add(v.constant(factor), v.at_least(0.0))
        }),
        Activation::Sigmoid => for_all!(|v| v.constant(1.0).gated(v.at_least(-87.0) * -LOG2_E)),
        Activation::Tanh => for_all!(|v| {
            let rise = (v.at_least(-10.0).at_most(10.0) * (2.0 * LOG2_E)).exp2_less_one();
            rise / (rise + 2.0)
        }),
        Activation::Silu => for_all!(|v| {
            let v = v.at_least(-50.0);
            v.gated(v * -LOG2_E)
        }),
        Activation::HardSwish => for_all!(|v| {
            let v = v.at_least(-3.0);
            (v + 3.0).at_most(6.0) * (1.0 / 6.0) * v
        }),
        Activation::Gelu => for_all!(|v| {
            let sign = v.constant(-0.0);
            let low = each!(or(v, sign)).at_least(-7.0);
            // The polynomial is taken at the magnitude, which is `-low`.
            let [a, b, c, d, e] = TAIL;
            let (power, factor) = low.polynomial([-a, b, -c, d, -e]).mul_add(low, v.constant(-1.0)).exp2();
            (low * power).mul_add(factor, v.at_least(0.0))
        }),
        Activation::GeluTanh => for_all!(|v| {
            // Twice the root of 2 / pi, for powers of 2.
            const SLOPE: f32 = -1.595_769 * LOG2_E;
            let v = v.at_least(-8.0);
            v.gated((v * v).mul_add(v.constant(0.044715 * SLOPE), v.constant(SLOPE)) * v)
        }),
    }
}
