//! What happens to a vector of finished sums: bias, residual, activation, clamp, and conversion to the output type.

use bytemuck::Pod;
use conv_pack::Bytes;
use conv_pack::cpu::Simd;
use conv_pack::cpu::convert::{BytesToF32, Convert, FromBf16, FromF16};
use half::{bf16, f16};

use super::activation::Activation;

/// The numbers of a layer's epilogue.
#[derive(Debug)]
pub struct Epilogue {
    pub finishing: Finishing,
    pub limits: Limits,
    pub stages: Stages,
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

/// What takes an epilogue out of the kernels, and through passes of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stages {
    pub activation: Option<Activation>,
    /// The real value of a step of a requantized output.
    pub unit: Option<f32>,
    /// If the residual comes last: the clamp before it, and the one after it, which is the range of the type.
    pub around_residual: Option<[Limits; 2]>,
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

    /// The sum with its bias, in units of the output.
    fn value<S: Simd>(simd: S, sum: S::Vector, terms: Terms<S::Vector>) -> S::Vector;

    /// Adds a residual of the output's type, as it was loaded.
    fn add<S: Simd>(simd: S, limits: &Limits, value: S::Vector, residual: S::Vector) -> S::Vector;

    fn clamp<S: Simd>(simd: S, limits: &Limits, value: S::Vector) -> S::Vector;

    /// The outputs, side by side at the start of a vector.
    fn narrow<S: Simd>(simd: S, limits: &Limits, value: S::Vector) -> S::Vector;

    /// All of those in turn.
    #[inline(always)]
    fn apply<S: Simd>(
        simd: S,
        limits: &Limits,
        sum: S::Vector,
        terms: Terms<S::Vector>,
        residual: Option<S::Vector>,
    ) -> S::Vector {
        let mut value = Self::value(simd, sum, terms);
        if let Some(residual) = residual {
            value = Self::add(simd, limits, value, residual);
        }
        Self::narrow(simd, limits, Self::clamp(simd, limits, value))
    }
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
    /// Limits that clamp nothing. They are of no use for bytes.
    pub fn open_limits(self) -> Limits {
        let integers = [i32::MIN, i32::MAX].map(|bound| f32::from_bits(bound as u32));
        let [low, high] = if self == Finishing::I32 { integers } else { [f32::NEG_INFINITY, f32::INFINITY] };
        Limits { low, high, ..Limits::default() }
    }

    /// Whether the sums are i32.
    pub(super) fn is_integer(self) -> bool {
        with_finish!(self, F => F::INTEGER)
    }

    pub(super) fn output_bytes(self) -> usize {
        with_finish!(self, F => size_of::<<F as Finish>::Output>())
    }
}

macro_rules! finishes {
    (|$simd:ident, $limits:ident, $value:ident, $terms:ident, $residual:ident|
     $($(#[$doc:meta])* $name:ident: integer $integer:literal => $output:ty {
         value: $start:expr, add: $add:expr, clamp: $clamp:expr, narrow: $narrow:expr $(,)?
     })*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        #[allow(unused_variables)]
        impl Finish for $name {
            type Output = $output;
            const INTEGER: bool = $integer;

            #[inline(always)]
            fn value<S: Simd>($simd: S, $value: S::Vector, $terms: Terms<S::Vector>) -> S::Vector {
                $start
            }

            #[inline(always)]
            fn add<S: Simd>($simd: S, $limits: &Limits, $value: S::Vector, $residual: S::Vector) -> S::Vector {
                $add
            }

            #[inline(always)]
            fn clamp<S: Simd>($simd: S, $limits: &Limits, $value: S::Vector) -> S::Vector {
                $clamp
            }

            #[inline(always)]
            fn narrow<S: Simd>($simd: S, $limits: &Limits, $value: S::Vector) -> S::Vector {
                $narrow
            }
        }
    )*};
}

finishes! { |simd, limits, value, terms, residual|
    F32: integer false => f32 {
        value: simd.add(value, terms.bias),
        add: simd.add(value, residual),
        clamp: clamp(simd, limits, value),
        narrow: value,
    }
    F16: integer false => f16 {
        value: simd.add(value, terms.bias),
        add: simd.add(value, FromF16.spread(simd, residual)),
        clamp: clamp(simd, limits, value),
        narrow: simd.narrow_f16(value),
    }
    Bf16: integer false => bf16 {
        value: simd.add(value, terms.bias),
        add: simd.add(value, FromBf16.spread(simd, residual)),
        clamp: clamp(simd, limits, value),
        narrow: narrow_bf16(simd, value),
    }
    I32: integer true => i32 {
        value: simd.add_i32(value, terms.bias),
        add: simd.add_i32(value, residual),
        clamp: simd.min_i32(simd.splat(limits.high), simd.max_i32(simd.splat(limits.low), value)),
        narrow: value,
    }
    Dequantize: integer true => f32 {
        value: scaled(simd, value, terms),
        add: simd.add(value, residual),
        clamp: clamp(simd, limits, value),
        narrow: value,
    }
    /// Serves i8 too: the clamp keeps the value in the type's range, and the low byte is the same either way. No
    /// multiplication is fused with an addition, so that every instruction set rounds alike. A NaN becomes the lower
    /// bound.
    Requantize: integer true => u8 {
        value: scaled(simd, value, terms),
        add: {
            let steps = BytesToF32(limits.residual).spread(simd, residual);
            simd.add(value, simd.mul(steps, simd.splat(limits.residual_scale)))
        },
        clamp: simd.min(simd.max(value, simd.splat(limits.low)), simd.splat(limits.high)),
        narrow: simd.narrow_u8(simd.add_i32(simd.round_to_i32(value), simd.splat_i32(limits.zero_point))),
    }
}

/// A NaN stays, because it is the second operand of `max` and `min`.
#[inline(always)]
pub(super) fn clamp<S: Simd>(simd: S, limits: &Limits, value: S::Vector) -> S::Vector {
    simd.min(simd.splat(limits.high), simd.max(simd.splat(limits.low), value))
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
