//! What happens to a vector of finished sums: bias, residual, clamp, and conversion to the output type.

use conv_pack::convert::{Bytes, Convert, FromBf16, FromF16, FromF32};
use conv_pack::simd::Simd;
use half::{bf16, f16};

/// The constants of an epilogue that all channels share.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The clamp, as f32 in units of the output's scale, or as the bits of i32 for [`ToI32`].
    pub low: f32,
    pub high: f32,
    pub zero_point: i32,
    /// For bytes: `low` as two i16, and the byte that stands for it four times.
    pub floor: i32,
    pub base: i32,
    pub residual: Bytes,
    pub residual_scale: f32,
}

/// A vector of sums, and the terms of the channel in each of its lanes.
#[derive(Clone, Copy)]
pub struct Terms<V> {
    pub sum: V,
    /// f32 or i32, like the sum.
    pub bias: V,
    pub scale: V,
    /// Elements of the output's type, as they were loaded.
    pub residual: Option<V>,
}

/// One kind of epilogue.
pub trait Finish {
    type Output;
    /// Whether the sums are i32.
    const INTEGER: bool;

    /// The outputs, side by side at the start of a vector.
    fn apply<S: Simd>(simd: S, limits: &Limits, terms: Terms<S::Vector>) -> S::Vector;
}

/// The kinds of epilogue, chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finishing {
    F32,
    F16,
    Bf16,
    I32,
    Dequantize,
    Requantize,
}

impl Finishing {
    /// Whether the kernels apply it themselves.
    pub fn is_fused(self) -> bool {
        !matches!(self, Finishing::I32 | Finishing::Dequantize)
    }
}

/// Evaluates `$body` with `$finish` naming the [`Finish`] that a [`Finishing`] stands for.
macro_rules! with_finish {
    ($finishing:expr, $finish:ident => $body:expr) => {
        $crate::finish::with_finish!(@ $finishing, $finish, $body,
            F32 ToF32, F16 ToF16, Bf16 ToBf16, I32 ToI32, Dequantize Dequantize, Requantize Requantize)
    };
    (@ $finishing:expr, $finish:ident, $body:expr, $($variant:ident $type:ident),*) => {
        match $finishing {$(
            $crate::finish::Finishing::$variant => {
                type $finish = $crate::finish::$type;
                $body
            }
        )*}
    };
}
pub(crate) use with_finish;

/// The same for the [fused](Finishing::is_fused) kinds that take the same sums as `$own`.
macro_rules! with_fused_finish {
    ($own:ty, $finishing:expr, $finish:ident => $body:expr) => {
        $crate::finish::with_fused_finish!(@ $own, $finishing, $finish, $body,
            (true, _) Requantize, (_, Finishing::F16) ToF16, (_, Finishing::Bf16) ToBf16, _ ToF32)
    };
    (@ $own:ty, $finishing:expr, $finish:ident, $body:expr, $($kind:tt $type:ident),*) => {{
        use $crate::finish::Finishing;
        match (<$own>::INTEGER, $finishing) {$(
            $kind => {
                type $finish = $crate::finish::$type;
                $body
            }
        )*}
    }};
}
pub(crate) use with_fused_finish;

/// Adds the residual and clamps. A NaN stays, because it is the second operand of `max` and `min`.
#[inline(always)]
fn float_tail<S: Simd>(
    simd: S,
    limits: &Limits,
    value: S::Vector,
    residual: Option<S::Vector>,
    convert: impl Convert,
) -> S::Vector {
    let value = match residual {
        Some(residual) => simd.add(value, convert.spread(simd, residual)),
        None => value,
    };
    simd.min(simd.splat(limits.high), simd.max(simd.splat(limits.low), value))
}

#[inline(always)]
fn scaled<S: Simd>(simd: S, terms: Terms<S::Vector>) -> S::Vector {
    simd.mul(simd.i32_to_f32(simd.add_i32(terms.sum, terms.bias)), terms.scale)
}

/// Rounds to nearest, ties to even.
#[inline(always)]
fn narrow_bf16<S: Simd>(simd: S, value: S::Vector) -> S::Vector {
    let sixteen = simd.splat_i32(16);
    // Without its payload, a NaN cannot carry into the sign.
    let magnitude = simd.min_i32(simd.and(value, simd.splat_i32(i32::MAX)), simd.splat_i32(0x7fc0_0000));
    let value = simd.or(magnitude, simd.and(value, simd.splat_i32(i32::MIN)));
    let odd = simd.and(simd.shift_right(value, sixteen), simd.splat_i32(1));
    simd.narrow_u16(simd.shift_right(simd.add_i32(simd.add_i32(value, odd), simd.splat_i32(0x7fff)), sixteen))
}

macro_rules! finishes {
    ($($(#[$doc:meta])* $name:ident -> $output:ty, integer = $integer:literal, |$simd:ident, $limits:ident, $terms:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Finish for $name {
            type Output = $output;
            const INTEGER: bool = $integer;

            #[inline(always)]
            fn apply<S: Simd>($simd: S, $limits: &Limits, $terms: Terms<S::Vector>) -> S::Vector {
                $body
            }
        }
    )*};
}

finishes! {
    ToF32 -> f32, integer = false, |simd, limits, terms|
        float_tail(simd, limits, simd.add(terms.sum, terms.bias), terms.residual, FromF32);
    ToF16 -> f16, integer = false, |simd, limits, terms|
        simd.narrow_f16(float_tail(simd, limits, simd.add(terms.sum, terms.bias), terms.residual, FromF16));
    ToBf16 -> bf16, integer = false, |simd, limits, terms|
        narrow_bf16(simd, float_tail(simd, limits, simd.add(terms.sum, terms.bias), terms.residual, FromBf16));
    ToI32 -> i32, integer = true, |simd, limits, terms| {
        let sum = simd.add_i32(simd.add_i32(terms.sum, terms.bias), terms.residual.unwrap_or(simd.zero()));
        simd.min_i32(simd.splat(limits.high), simd.max_i32(simd.splat(limits.low), sum))
    };
    Dequantize -> f32, integer = true, |simd, limits, terms| float_tail(simd, limits, scaled(simd, terms), terms.residual, FromF32);
    /// Serves i8 too: the clamp keeps the value in the type's range, and the low byte is the same either way. Nothing
    /// is fused, so that every instruction set rounds alike.
    Requantize -> u8, integer = true, |simd, limits, terms| {
        let mut steps = scaled(simd, terms);
        if let Some(residual) = terms.residual {
            let residual = simd.i32_to_f32(limits.residual.centred(simd, residual));
            steps = simd.add(steps, simd.mul(residual, simd.splat(limits.residual_scale)));
        }
        round_to_bytes(simd, limits, steps)
    };
}

/// Clamps first, because a float past 32 bits would convert to `i32::MIN`. A NaN becomes the lower bound.
#[inline(always)]
pub fn round_to_bytes<S: Simd>(simd: S, limits: &Limits, steps: S::Vector) -> S::Vector {
    let clamped = simd.min(simd.max(steps, simd.splat(limits.low)), simd.splat(limits.high));
    simd.narrow_u8(simd.add_i32(simd.round_to_i32(clamped), simd.splat_i32(limits.zero_point)))
}

/// [`Requantize`] without bias or residual for up to four vectors, whose bytes come side by side. Narrowing them
/// together takes fewer instructions, and does the lower clamp on the way.
#[inline(always)]
pub fn requantize_together<S: Simd, const N: usize>(
    simd: S,
    limits: &Limits,
    sums: &[S::Vector; N],
    scales: [S::Vector; N],
) -> S::Vector {
    let mut steps = [simd.zero(); 4];
    for (index, step) in steps.iter_mut().enumerate() {
        let scaled = simd.mul(simd.i32_to_f32(sums[index % N]), scales[index % N]);
        *step = simd.round_to_i32(simd.min(scaled, simd.splat(limits.high)));
    }
    let [a, b, c, d] = steps;
    simd.narrow_four(a, b, c, d, simd.splat_i32(limits.floor), simd.splat_i32(limits.base))
}
