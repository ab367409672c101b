//! What happens to a vector of finished sums: bias, residual, clamp, and conversion to the output type.

use bytemuck::Pod;
use conv_pack::Bytes;
use conv_pack::cpu::Simd;
use conv_pack::cpu::convert::{BytesToF32, Convert, FromBf16, FromF16, FromF32};
use half::{bf16, f16};

/// The numbers of a layer's epilogue.
#[derive(Debug)]
pub struct Epilogue {
    pub finishing: Finishing,
    pub limits: Limits,
    /// A word for each channel, f32 or i32 like the sums, and a whole vector after the last.
    pub bias: Vec<f32>,
    /// Likewise, for integer sums only.
    pub scale: Vec<f32>,
}

/// The constants of an epilogue that all channels share.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The clamp, as f32 in units of the output's scale, or as the bits of i32 for an i32 output.
    pub low: f32,
    pub high: f32,
    pub zero_point: i32,
    /// For bytes: `low` as two i16, and the byte that stands for it four times.
    pub floor: i32,
    pub base: i32,
    pub residual: Bytes,
    pub residual_scale: f32,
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

/// The bias and scale of the channel in each lane.
#[derive(Clone, Copy)]
pub(super) struct Terms<V> {
    pub bias: V,
    pub scale: V,
}

/// A [`Finishing`] as a type.
pub(super) trait Finish {
    type Output: Pod;
    const INTEGER: bool;

    /// The outputs, side by side at the start of a vector. The residual is of their type, as it was loaded.
    fn apply<S: Simd>(
        simd: S,
        limits: &Limits,
        sum: S::Vector,
        terms: Terms<S::Vector>,
        residual: Option<S::Vector>,
    ) -> S::Vector;
}

/// Evaluates `$body` with `$finish` naming the [`Finish`] that a [`Finishing`] stands for.
macro_rules! with_finish {
    ($finishing:expr, $finish:ident => $body:expr) => {
        $crate::kernel::epilogue::with_finish!(@ $finishing, $finish, $body, F32 F16 Bf16 I32 Dequantize Requantize)
    };
    (@ $finishing:expr, $finish:ident, $body:expr, $($kind:ident)*) => {
        match $finishing {$(
            $crate::kernel::epilogue::Finishing::$kind => {
                type $finish = $crate::kernel::epilogue::$kind;
                $body
            }
        )*}
    };
}
pub(super) use with_finish;

impl Finishing {
    /// Whether the sums are i32.
    pub(super) fn is_integer(self) -> bool {
        with_finish!(self, F => F::INTEGER)
    }

    pub(super) fn output_bytes(self) -> usize {
        with_finish!(self, F => size_of::<<F as Finish>::Output>())
    }
}

macro_rules! finishes {
    (|$simd:ident, $limits:ident, $sum:ident, $terms:ident, $residual:ident|
     $($(#[$doc:meta])* $name:ident: integer $integer:literal => $output:ty, $body:expr;)*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        impl Finish for $name {
            type Output = $output;
            const INTEGER: bool = $integer;

            #[inline(always)]
            fn apply<S: Simd>(
                $simd: S,
                $limits: &Limits,
                $sum: S::Vector,
                $terms: Terms<S::Vector>,
                $residual: Option<S::Vector>,
            ) -> S::Vector {
                $body
            }
        }
    )*};
}

finishes! { |simd, limits, sum, terms, residual|
    F32: integer false => f32, add_and_clamp(simd, limits, simd.add(sum, terms.bias), residual, FromF32);
    F16: integer false => f16, simd.narrow_f16(add_and_clamp(simd, limits, simd.add(sum, terms.bias), residual, FromF16));
    Bf16: integer false => bf16, narrow_bf16(simd, add_and_clamp(simd, limits, simd.add(sum, terms.bias), residual, FromBf16));
    I32: integer true => i32, {
        let sum = simd.add_i32(simd.add_i32(sum, terms.bias), residual.unwrap_or(simd.zero()));
        simd.min_i32(simd.splat(limits.high), simd.max_i32(simd.splat(limits.low), sum))
    };
    Dequantize: integer true => f32, add_and_clamp(simd, limits, scaled(simd, sum, terms), residual, FromF32);
    /// Serves i8 too: the clamp keeps the value in the type's range, and the low byte is the same either way. No
    /// multiplication is fused with an addition, so that every instruction set rounds alike.
    Requantize: integer true => u8, {
        let mut steps = scaled(simd, sum, terms);
        if let Some(residual) = residual {
            let residual = BytesToF32(limits.residual).spread(simd, residual);
            steps = simd.add(steps, simd.mul(residual, simd.splat(limits.residual_scale)));
        }
        round_to_bytes(simd, limits, steps)
    };
}

/// A NaN stays, because it is the second operand of `max` and `min`.
#[inline(always)]
pub(super) fn clamp<S: Simd>(simd: S, limits: &Limits, value: S::Vector) -> S::Vector {
    simd.min(simd.splat(limits.high), simd.max(simd.splat(limits.low), value))
}

#[inline(always)]
fn add_and_clamp<S: Simd>(
    simd: S,
    limits: &Limits,
    value: S::Vector,
    residual: Option<S::Vector>,
    convert: impl Convert,
) -> S::Vector {
    match residual {
        Some(residual) => clamp(simd, limits, simd.add(value, convert.spread(simd, residual))),
        None => clamp(simd, limits, value),
    }
}

#[inline(always)]
fn scaled<S: Simd>(simd: S, sum: S::Vector, terms: Terms<S::Vector>) -> S::Vector {
    simd.mul(simd.i32_to_f32(simd.add_i32(sum, terms.bias)), terms.scale)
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

/// Clamps first, because a float past 32 bits would convert to `i32::MIN`. A NaN becomes the lower bound.
#[inline(always)]
pub(super) fn round_to_bytes<S: Simd>(simd: S, limits: &Limits, steps: S::Vector) -> S::Vector {
    let clamped = simd.min(simd.max(steps, simd.splat(limits.low)), simd.splat(limits.high));
    simd.narrow_u8(simd.add_i32(simd.round_to_i32(clamped), simd.splat_i32(limits.zero_point)))
}

/// [`Requantize`] without bias or residual for four vectors, whose bytes come side by side. Narrowing them together
/// takes fewer instructions, and does the lower clamp on the way.
#[inline(always)]
pub(super) fn requantize_four<S: Simd>(
    simd: S,
    limits: &Limits,
    sums: [S::Vector; 4],
    scales: [S::Vector; 4],
) -> S::Vector {
    let mut steps = sums;
    for index in 0..4 {
        let scaled = simd.mul(simd.i32_to_f32(sums[index]), scales[index]);
        steps[index] = simd.round_to_i32(simd.min(scaled, simd.splat(limits.high)));
    }
    let [a, b, c, d] = steps;
    simd.narrow_four(a, b, c, d, simd.splat_i32(limits.floor), simd.splat_i32(limits.base))
}
