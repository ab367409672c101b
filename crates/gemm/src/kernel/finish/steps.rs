//! The body of the epilogue, for one vector of sums.

use std::marker::PhantomData;

use bytemuck::Pod;
use conv_pack::cpu::convert::{BytesToF32, Convert, FromBf16, FromF16};
use conv_pack::cpu::{Real, Simd};
use half::{bf16, f16};

use super::numbers::{Finishing, Limits};

/// The bias and scale of the channel in each lane.
#[derive(Clone, Copy)]
pub struct Terms<V> {
    pub bias: V,
    pub scale: V,
}

/// A [`Finishing`] as a type. The steps are those of floats, unless it has its own.
pub trait Finish {
    /// What the lanes of the sums hold.
    type Real: Real;
    type Output: Pod;
    const INTEGER: bool = false;

    /// The steps before the activation. A value without `terms` has them already, and a residual is
    /// as it was loaded.
    #[inline(always)]
    fn begin<S: Simd>(
        simd: S,
        limits: &Limits,
        mut value: S::Vector,
        terms: Option<Terms<S::Vector>>,
        residual: Option<S::Vector>,
    ) -> S::Vector {
        if let Some(terms) = terms {
            value = Self::with_terms(simd, value, terms);
        }
        if let Some(residual) = residual {
            value = Self::with_residual(simd, limits, value, residual);
        }
        value
    }

    /// The steps after the activation. The outputs lie side by side at the start of the result.
    #[inline(always)]
    fn end<S: Simd>(
        simd: S,
        limits: &Limits,
        value: S::Vector,
        late_residual: Option<S::Vector>,
    ) -> S::Vector {
        let mut value = Self::clamped(simd, limits, value);
        if let Some(residual) = late_residual {
            value = Self::saturated(
                simd,
                limits,
                Self::with_residual(simd, limits, value, residual),
            );
        }
        Self::narrowed(simd, limits, value)
    }

    /// All steps of an epilogue without stages.
    #[inline(always)]
    fn whole<S: Simd>(
        simd: S,
        limits: &Limits,
        sum: S::Vector,
        terms: Terms<S::Vector>,
        residual: Option<S::Vector>,
    ) -> S::Vector {
        Self::end(
            simd,
            limits,
            Self::begin(simd, limits, sum, Some(terms), residual),
            None,
        )
    }

    /// The sum with its bias, in units of the output.
    #[inline(always)]
    fn with_terms<S: Simd>(simd: S, sum: S::Vector, terms: Terms<S::Vector>) -> S::Vector {
        if Self::INTEGER {
            simd.mul(simd.i32_to_f32(simd.add_i32(sum, terms.bias)), terms.scale)
        } else {
            simd.add(sum, terms.bias)
        }
    }

    #[inline(always)]
    fn with_residual<S: Simd>(
        simd: S,
        _: &Limits,
        value: S::Vector,
        residual: S::Vector,
    ) -> S::Vector {
        simd.add(value, residual)
    }

    /// Applies the clamp. A NaN stays, because it is the second operand of `max` and `min`.
    #[inline(always)]
    fn clamped<S: Simd>(simd: S, limits: &Limits, value: S::Vector) -> S::Vector {
        simd.min(
            simd.scalar(limits.high),
            simd.max(simd.scalar(limits.low), value),
        )
    }

    /// The value within the range of the output's type.
    #[inline(always)]
    fn saturated<S: Simd>(_: S, _: &Limits, value: S::Vector) -> S::Vector {
        value
    }

    #[inline(always)]
    fn narrowed<S: Simd>(_: S, _: &Limits, value: S::Vector) -> S::Vector {
        value
    }
}

/// Floats that are stored as they were added up.
pub struct Same<T>(PhantomData<T>);
pub type F32 = Same<f32>;
pub type F64 = Same<f64>;

impl<T: Real> Finish for Same<T> {
    type Real = T;
    type Output = T;
}

macro_rules! finishes {
    (|$simd:ident, $limits:ident, $value:ident|
     $($(#[$doc:meta])* $name:ident: integer $integer:literal => $output:ty {
         $(with_terms($terms:ident) = $with_terms:expr;)?
         $(fn $step:ident($($residual:ident)?) = $body:expr;)*
     })*) => {$(
        $(#[$doc])*
        pub struct $name;

        #[allow(unused_variables)]
        impl Finish for $name {
            type Real = f32;
            type Output = $output;
            const INTEGER: bool = $integer;

            $(#[inline(always)]
            fn with_terms<S: Simd>($simd: S, $value: S::Vector, $terms: Terms<S::Vector>) -> S::Vector {
                $with_terms
            })?

            $(#[inline(always)]
            fn $step<S: Simd>($simd: S, $limits: &Limits, $value: S::Vector $(, $residual: S::Vector)?) -> S::Vector {
                $body
            })*
        }
    )*};
}

finishes! { |simd, limits, value|
    F16: integer false => f16 {
        fn with_residual(residual) = simd.add(value, FromF16.spread(simd, residual));
        fn narrowed() = simd.narrow_f16(value);
    }
    Bf16: integer false => bf16 {
        fn with_residual(residual) = simd.add(value, FromBf16.spread(simd, residual));
        fn narrowed() = narrow_bf16(simd, value);
    }
    I32: integer true => i32 {
        with_terms(terms) = simd.add_i32(value, terms.bias);
        fn with_residual(residual) = simd.add_i32(value, residual);
        fn clamped() =
            simd.min_i32(simd.splat_i32(limits.integers[1]), simd.max_i32(simd.splat_i32(limits.integers[0]), value));
    }
    Dequantize: integer true => f32 {}
    /// Requantizes to u8, or to i8: the clamp keeps the value in the type's range, and the low byte
    /// is the same either way. No multiplication is fused with an addition, so that every
    /// instruction set rounds alike. A NaN becomes the lower bound.
    Requantize: integer true => u8 {
        fn with_residual(residual) = {
            let steps = BytesToF32(limits.residual).spread(simd, residual);
            simd.add(value, simd.mul(steps, simd.scalar(limits.residual_scale.into())))
        };
        fn clamped() = simd.min(simd.max(value, simd.scalar(limits.low)), simd.scalar(limits.high));
        fn saturated() =
            simd.min(simd.max(value, simd.scalar(limits.range[0].into())), simd.scalar(limits.range[1].into()));
        fn narrowed() = simd.narrow_u8(simd.add_i32(simd.round_to_i32(value), simd.splat_i32(limits.zero_point)));
    }
}

/// Evaluates `$body` with `$finish` naming the [`Finish`] that a [`Finishing`] stands for.
macro_rules! with_finish {
    ($finishing:expr, $finish:ident => $body:expr) => {
        super::steps::with_finish!(@ $finishing, $finish, $body, F64 F32 F16 Bf16 I32 Dequantize Requantize)
    };
    (@ $finishing:expr, $finish:ident, $body:expr, $($kind:ident)*) => {
        match $finishing {$(
            super::numbers::Finishing::$kind => {
                type $finish = super::steps::$kind;
                $body
            }
        )*}
    };
}
pub(super) use with_finish;

impl Finishing {
    /// Whether the sums are i32.
    pub fn is_integer(self) -> bool {
        with_finish!(self, F => F::INTEGER)
    }

    pub fn output_bytes(self) -> usize {
        with_finish!(self, F => size_of::<<F as Finish>::Output>())
    }

    pub fn word_bytes(self) -> usize {
        with_finish!(self, F => size_of::<<F as Finish>::Real>())
    }
}

/// Rounds to nearest, ties to even.
#[inline(always)]
fn narrow_bf16<S: Simd>(simd: S, value: S::Vector) -> S::Vector {
    let sixteen = simd.splat_i32(16);
    let odd = simd.and(simd.shift_right(value, sixteen), simd.splat_i32(1));
    // A NaN is only cut short, as its payload could carry into the sign. Adding the bias has made
    // it quiet, so it stays one.
    let half = simd.and(
        simd.add_i32(odd, simd.splat_i32(0x7fff)),
        simd.less(value, simd.constant(f64::INFINITY)),
    );
    simd.narrow_u16(simd.shift_right(simd.add_i32(value, half), sixteen))
}

/// [`Requantize`] without bias or residual for four vectors, whose bytes come side by side.
/// Narrowing them together takes fewer instructions, and does the lower clamp on the way.
#[inline(always)]
pub fn requantize_four<S: Simd>(
    simd: S,
    limits: &Limits,
    sums: [S::Vector; 4],
    scales: [S::Vector; 4],
) -> S::Vector {
    let mut steps = sums;
    for index in 0..4 {
        let scaled = simd.mul(simd.i32_to_f32(sums[index]), scales[index]);
        steps[index] = simd.round_to_i32(simd.min(scaled, simd.scalar(limits.high)));
    }
    let [a, b, c, d] = steps;
    simd.narrow_four(
        a,
        b,
        c,
        d,
        simd.splat_i32(limits.floor),
        simd.splat_i32(limits.base),
    )
}
