//! How a vector of stored elements becomes the operands of a kernel.

use bytemuck::Pod;
use half::{bf16, f16};

use super::real::Real;
use super::simd::Simd;
use crate::conversion::Bytes;

/// A conversion from a tensor's elements to operands, of which one, two or four fill a *word*.
pub trait Convert: Copy {
    /// The stored type.
    type From: Pod;
    /// The operand type.
    type To: Pod;
    type Word: Real;

    /// Converts one element.
    fn one<S: Simd>(self, simd: S, value: Self::From) -> Self::To;

    /// Converts the elements at the start of `raw`, one to a lane. Bits above a narrow operand are
    /// zero.
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector;

    /// Converts the elements at the start of `raw` into a whole vector of operands.
    #[inline(always)]
    fn dense<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        self.spread(simd, raw)
    }
}

macro_rules! floats {
    ($($name:ident: $from:ty => $to:ty, |$simd:ident, $value:ident| $one:expr, |$raw:ident| $spread:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Convert for $name {
            type From = $from;
            type To = $to;
            type Word = $to;

            #[inline(always)]
            fn one<S: Simd>(self, $simd: S, $value: $from) -> $to {
                $one
            }

            #[inline(always)]
            fn spread<S: Simd>(self, $simd: S, $raw: S::Vector) -> S::Vector {
                $spread
            }
        }
    )*};
}

floats! {
    FromF64: f64 => f64, |_simd, value| value, |raw| raw;
    FromF32: f32 => f32, |_simd, value| value, |raw| raw;
    FromF16: f16 => f32,
        |simd, value| bytemuck::must_cast_slice(&[simd.widen_f16(simd.splat_i32(value.to_bits().into()))])[0],
        |raw| simd.widen_f16(raw);
    FromBf16: bf16 => f32, |_simd, value| value.to_f32_const(), |raw| _simd.shift_left(_simd.widen_u16(raw), _simd.splat_i32(16));
}

impl Convert for Bytes {
    type From = u8;
    type To = u8;
    type Word = f32;

    #[inline(always)]
    fn one<S: Simd>(self, _: S, value: u8) -> u8 {
        value ^ self.flip()
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.xor(simd.widen_u8(raw), simd.splat_i32(self.flip().into()))
    }

    #[inline(always)]
    fn dense<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.xor(raw, simd.splat_i32(i32::from_ne_bytes([self.flip(); 4])))
    }
}

#[derive(Clone, Copy)]
pub struct BytesToI16(pub Bytes);

impl Convert for BytesToI16 {
    type From = u8;
    type To = i16;
    type Word = f32;

    #[inline(always)]
    fn one<S: Simd>(self, simd: S, value: u8) -> i16 {
        i16::from(self.0.one(simd, value)) - i16::from(self.0.zero())
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.sub_i16(
            self.0.spread(simd, raw),
            simd.splat_i32(self.0.zero().into()),
        )
    }

    #[inline(always)]
    fn dense<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        const IN_BOTH_HALVES: i32 = 0x1_0001;
        let zero_points = simd.splat_i32(i32::from(self.0.zero()) * IN_BOTH_HALVES);
        simd.sub_i16(simd.widen_u8_to_u16(self.0.dense(simd, raw)), zero_points)
    }
}

#[derive(Clone, Copy)]
pub struct BytesToF32(pub Bytes);

impl Convert for BytesToF32 {
    type From = u8;
    type To = f32;
    type Word = f32;

    #[inline(always)]
    fn one<S: Simd>(self, simd: S, value: u8) -> f32 {
        BytesToI16(self.0).one(simd, value).into()
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.i32_to_f32(simd.sub_i32(
            self.0.spread(simd, raw),
            simd.splat_i32(self.0.zero().into()),
        ))
    }
}

#[derive(Clone, Copy)]
pub struct BytesToF64(pub Bytes);

impl Convert for BytesToF64 {
    type From = u8;
    type To = f64;
    type Word = f64;

    #[inline(always)]
    fn one<S: Simd>(self, simd: S, value: u8) -> f64 {
        BytesToI16(self.0).one(simd, value).into()
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        // The lowest bit of 2^52 is worth 1, so setting its low bits to a byte adds that byte.
        const BASE: f64 = (1_u64 << 52) as f64;
        let wide = simd.widen_u8(simd.widen_u8_to_u16(self.0.dense(simd, raw)));
        simd.sub(
            simd.or(wide, simd.constant(BASE)),
            simd.constant(BASE + f64::from(self.0.zero())),
        )
    }
}
