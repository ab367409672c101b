//! The activations on vectors. Each multiply-add is fused on every CPU, so that all give the same
//! bits.
//!
//! Arguments are cut off where the curve is flat to well within its error. That keeps infinities
//! and subnormal numbers out of the arithmetic.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};
use std::ops::{Add, Div, Mul, Sub};

use conv_pack::cpu::{CursorMut, Real, Routine, Scalar, Simd};

use super::activation::Activation;
use super::numbers::Stages;

/// The vectors that go through a curve together. One alone would wait for its own long chain of
/// results.
pub const TOGETHER: usize = 4;

// Where arguments are cut off, in both precisions.
const LEAST_GATE_EXPONENT: f64 = -100.0;
const ELU_START: f64 = -40.0;
const SIGMOID_START: f64 = -87.0;
const SILU_START: f64 = -50.0;
const GELU_TANH_START: f64 = -8.0;
const MISH_START: f64 = -50.0;
const MISH_END: f64 = 20.0;

/// What the curves need to be right to the precision of one type. Polynomials start with the
/// highest power.
struct Precision {
    /// `(2^f - 1) / f` from -0.5 to 0.5.
    exp2: &'static [f64],
    /// `(1 + log2(the normal distribution's tail beyond a)) / a`, fitted for the least error of
    /// GELU.
    tail: &'static [f64],
    /// Adding this number leaves the nearest integer, as an exponent of the type, in the low bits.
    rounder: f64,
    /// The magnitude from which on tanh is flat.
    tanh_end: f64,
    /// The magnitude from which on GELU is as flat, or as straight, as ReLU.
    gelu_end: f64,
}

const SINGLE: Precision = Precision {
    exp2: &[
        0.001_333_354_7,
        0.009_666_25,
        0.055_505_004,
        0.240_223_51,
        LN_2,
    ],
    tail: &[
        -0.000_512_355_2,
        0.007_346_937_4,
        -0.052_454_107,
        -0.459_343_82,
        -1.151_067_9,
    ],
    rounder: ((3 << 22) + 127) as f64,
    tanh_end: 10.0,
    gelu_end: 7.0,
};

#[rustfmt::skip]
const DOUBLE: Precision = Precision {
    exp2: &[
        1.3691488853904128e-12, 2.5678435993488206e-11, 4.4455382718708116e-10, 7.054911620801123e-09,
        1.01780860092397e-07, 1.321548679014431e-06, 1.5252733804059841e-05, 0.0001540353039338161,
        0.0013333558146428443, 0.009618129107628477, 0.05550410866482158, 0.24022650695910072,
        LN_2,
    ],
    tail: &[
        -1.103171646321973e-15, 5.991104202911646e-14, -1.5017623819491926e-12, 2.300947491563951e-11,
        -2.39923582826216e-10, 1.784393834857055e-09, -9.528138222870707e-09, 3.45856787394236e-08,
        -6.299043021882478e-08, -1.3355601161474104e-07, 1.40259808485703e-06, -4.20700075237188e-06,
        -2.232420640434375e-06, 7.517396378931885e-05, -0.00030584603051626093, 5.333551191582973e-05,
        0.006899133173361948, -0.0524211940200107, -0.4592240942021616, -1.1511040990743144,
    ],
    rounder: ((3_u64 << 51) + 1023) as f64,
    tanh_end: 20.0,
    gelu_end: 8.5,
};

/// The vectors that go through a curve together, with arithmetic on all of them.
#[derive(Clone, Copy)]
struct Values<S: Simd> {
    simd: S,
    vectors: [S::Vector; TOGETHER],
}

/// Evaluates an operation of [`Simd`] for each of the vectors.
macro_rules! each {
    ($operation:ident($first:expr $(, $other:expr)*)) => {{
        let Values { simd, mut vectors } = $first;
        for index in 0..TOGETHER {
            vectors[index] = simd.$operation(vectors[index] $(, $other.vectors[index])*);
        }
        Values { simd, vectors }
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

        impl<S: Simd> $trait<f64> for Values<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                self.$method(self.constant(other))
            }
        }
    )*};
}

operators!(Add: add, Sub: sub, Mul: mul, Div: div);

impl<S: Simd> Values<S> {
    const PRECISION: Precision = if S::Real::IS_DOUBLE { DOUBLE } else { SINGLE };

    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        self.scalar(Scalar::new(value))
    }

    #[inline(always)]
    fn scalar(self, value: Scalar) -> Self {
        Values {
            simd: self.simd,
            vectors: [self.simd.scalar(value); TOGETHER],
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        each!(fused_mul_add(self, factor, term))
    }

    /// Raises the values to `bound`. A NaN stays.
    #[inline(always)]
    fn at_least(self, bound: f64) -> Self {
        each!(max(self.constant(bound), self))
    }

    #[inline(always)]
    fn at_most(self, bound: f64) -> Self {
        each!(min(self.constant(bound), self))
    }

    /// The polynomial, or with a `sign` of -1 its negative at `-self`.
    #[inline(always)]
    fn polynomial(self, coefficients: &[f64], sign: f64) -> Self {
        let mut sum = self;
        for (index, &coefficient) in coefficients.iter().enumerate() {
            let is_even_power = (coefficients.len() - index) % 2 == 1;
            let term = self.constant(if is_even_power {
                sign * coefficient
            } else {
                coefficient
            });
            sum = if index == 0 {
                term
            } else {
                sum.mul_add(self, term)
            };
        }
        sum
    }

    /// `2^n` for the nearest integer `n`, which lies from -126 to 127, and what is left.
    #[inline(always)]
    fn split(self) -> (Self, Self) {
        let rounded = self + Self::PRECISION.rounder;
        (
            each!(into_exponent(rounded)),
            self - (rounded - Self::PRECISION.rounder),
        )
    }

    /// `2^self`, as two factors.
    #[inline(always)]
    fn exp2(self) -> (Self, Self) {
        let (power, rest) = self.split();
        (
            power,
            rest.polynomial(Self::PRECISION.exp2, 1.0)
                .mul_add(rest, self.constant(1.0)),
        )
    }

    /// `2^self - 1`, which stays accurate near 0.
    #[inline(always)]
    fn exp2_less_one(self) -> Self {
        let (power, rest) = self.split();
        power.mul_add(
            rest.polynomial(Self::PRECISION.exp2, 1.0) * rest,
            power - 1.0,
        )
    }

    /// `self / (1 + 2^exponent)`.
    #[inline(always)]
    fn gated(self, exponent: Self) -> Self {
        let (power, factor) = exponent.at_least(LEAST_GATE_EXPONENT).exp2();
        self / power.mul_add(factor, self.constant(1.0))
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, mut rows: InPlace<'_, S::Real>) {
    let Stages {
        activation: Some(activation),
        parameter,
        unit,
        ..
    } = *rows.stages
    else {
        return;
    };
    let Precision {
        tail,
        tanh_end,
        gelu_end,
        ..
    } = Values::<S>::PRECISION;
    // A requantized output counts in steps of `unit`, and the curves take real values.
    let to_real = Scalar::from(unit.unwrap_or(1.0));
    let to_steps = Scalar::from(unit.unwrap_or(1.0).recip());
    macro_rules! for_all {
        (|$v:ident| $curve:expr) => {
            while let Some(places) = rows.next_vectors(S::LANES) {
                let mut loaded = Values {
                    simd,
                    vectors: [simd.zero(); TOGETHER],
                };
                // SAFETY: these are whole vectors of the rows.
                unsafe {
                    for index in 0..TOGETHER {
                        loaded.vectors[index] = places[index].load(simd);
                    }
                    let $v = loaded * loaded.scalar(to_real);
                    let results = $curve * loaded.scalar(to_steps);
                    for index in 0..TOGETHER {
                        places[index].write(results.vectors[index]);
                    }
                }
            }
        };
    }
    match activation {
        Activation::LeakyRelu(_) => {
            for_all!(|v| v.at_most(0.0).mul_add(v.scalar(parameter), v.at_least(0.0)))
        }
        Activation::Elu(_) => for_all!(|v| {
            let below = (v.at_most(0.0).at_least(ELU_START) * LOG2_E).exp2_less_one();
            below.mul_add(v.scalar(parameter), v.at_least(0.0))
        }),
        Activation::Sigmoid => {
            for_all!(|v| v.constant(1.0).gated(v.at_least(SIGMOID_START) * -LOG2_E))
        }
        Activation::Tanh => for_all!(|v| {
            let rise = (v.at_least(-tanh_end).at_most(tanh_end) * (2.0 * LOG2_E)).exp2_less_one();
            rise / (rise + 2.0)
        }),
        Activation::Silu => for_all!(|v| {
            let v = v.at_least(SILU_START);
            v.gated(v * -LOG2_E)
        }),
        Activation::HardSwish => for_all!(|v| {
            let v = v.at_least(-3.0);
            (v + 3.0).at_most(6.0) * (1.0 / 6.0) * v
        }),
        Activation::Gelu => for_all!(|v| {
            let sign = v.constant(-0.0);
            let low = each!(or(v, sign)).at_least(-gelu_end);
            // The polynomial is taken at the magnitude, which is `-low`.
            let (power, factor) = low
                .polynomial(tail, -1.0)
                .mul_add(low, v.constant(-1.0))
                .exp2();
            (low * power).mul_add(factor, v.at_least(0.0))
        }),
        Activation::GeluTanh => for_all!(|v| {
            // Twice the root of 2 / pi, for powers of 2.
            const SLOPE: f64 = -SQRT_2 * FRAC_2_SQRT_PI * LOG2_E;
            let v = v.at_least(GELU_TANH_START);
            v.gated((v * v).mul_add(v.constant(0.044715 * SLOPE), v.constant(SLOPE)) * v)
        }),
        Activation::HardSigmoid => {
            for_all!(|v| (v.at_least(-3.0) + 3.0).at_most(6.0) * (1.0 / 6.0))
        }
        Activation::Mish => for_all!(|v| {
            let v = v.at_least(MISH_START);
            let (power, factor) = (v.at_most(MISH_END) * LOG2_E).exp2();
            let growth = power * factor;
            // The tangent of `ln(1 + growth)` is `rise / (rise + 2)`.
            let rise = growth * (growth + 2.0);
            rise / (rise + 2.0) * v
        }),
    }
}

/// Puts rows of values through an activation where they lie.
pub struct InPlace<'a, T> {
    first: CursorMut<'a, T>,
    rows: usize,
    len: usize,
    pitch: usize,
    /// The words of each of the first rows that are done.
    done: usize,
    stages: &'a Stages,
}

impl<'a, T: Real> InPlace<'a, T> {
    /// # Safety
    /// The rows, of `len` words and `pitch` words apart, have values and may be written. Each is
    /// one or more whole vectors of the CPU that it runs on.
    #[inline(always)]
    pub unsafe fn new(
        first: CursorMut<'a, T>,
        rows: usize,
        len: usize,
        pitch: usize,
        stages: &'a Stages,
    ) -> Self {
        InPlace {
            first,
            rows,
            len,
            pitch,
            done: 0,
            stages,
        }
    }

    /// A vector from each of the next rows. The last row stands in for those that are missing: all
    /// are loaded before any is stored.
    #[inline(always)]
    fn next_vectors(&mut self, lanes: usize) -> Option<[CursorMut<'a, T>; TOGETHER]> {
        let last = self.rows.checked_sub(1)?;
        let mut places = [self.first.skip(self.done); TOGETHER];
        for index in 1..TOGETHER {
            places[index] = places[index - 1].skip(if index <= last { self.pitch } else { 0 });
        }
        self.done += lanes;
        if self.done == self.len {
            self.first = self.first.skip(TOGETHER * self.pitch);
            self.rows = self.rows.saturating_sub(TOGETHER);
            self.done = 0;
        }
        Some(places)
    }
}

impl<T: Real> Routine for InPlace<'_, T> {
    type Real = T;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        activate(simd, self)
    }
}
