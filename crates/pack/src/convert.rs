//! How stored elements become the operands of a kernel.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::Simd;

/// A conversion from a tensor's elements to operands, of which one, two or four fill a 32-bit *word*.
pub trait Convert: Copy {
    /// The stored type.
    type From: Pod;
    /// The operand type.
    type To: Pod;

    /// Converts one element.
    fn one(self, value: Self::From) -> Self::To;

    /// Converts the elements at the start of `raw`, one to a lane. Bits above a narrow operand are zero.
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector;

    /// Converts the elements at the start of `raw` into a whole vector of operands.
    #[inline(always)]
    fn dense<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        self.spread(simd, raw)
    }

    /// Reads `count` elements and converts them, one to a lane.
    ///
    /// # Safety
    /// They are readable, and at most as many as the lanes.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, from: *const Self::From, count: usize) -> S::Vector {
        // SAFETY: passed on from the caller.
        self.spread(simd, unsafe { simd.load_bytes(from.cast(), count * size_of::<Self::From>()) })
    }
}

/// f32 as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct FromF32;
/// f16 to f32.
#[derive(Clone, Copy, Debug, Default)]
pub struct FromF16;
/// bf16 to f32.
#[derive(Clone, Copy, Debug, Default)]
pub struct FromBf16;

macro_rules! floats {
    ($($name:ident: $from:ty, |$simd:ident, $raw:ident| $spread:expr;)*) => {$(
        impl Convert for $name {
            type From = $from;
            type To = f32;

            #[inline(always)]
            fn one(self, value: $from) -> f32 {
                value.into()
            }

            #[inline(always)]
            fn spread<S: Simd>(self, $simd: S, $raw: S::Vector) -> S::Vector {
                $spread
            }
        }
    )*};
}

floats! {
    FromF32: f32, |_simd, raw| raw;
    FromF16: f16, |simd, raw| simd.widen_f16(raw);
    FromBf16: bf16, |simd, raw| simd.shift_left(simd.widen_u16(raw), simd.splat_i32(16));
}

/// u8 or i8, seen as u8. Flipping the top bit of an i8 adds 128, and the zero point moves with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bytes {
    /// 0x80 for i8, else 0.
    pub flip: u8,
    /// The zero point after the flip.
    pub zero: u8,
}

impl Bytes {
    /// Bytes with a zero point that lies in their type's range.
    pub fn new(signed: bool, zero_point: i32) -> Bytes {
        let flip = u8::from(signed) << 7;
        Bytes { flip, zero: zero_point as u8 ^ flip }
    }

    /// The elements at the start of `raw` less the zero point, as one i32 to a lane.
    #[inline(always)]
    pub fn centred<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.sub_i32(self.spread(simd, raw), simd.splat_i32(self.zero.into()))
    }
}

impl Convert for Bytes {
    type From = u8;
    type To = u8;

    #[inline(always)]
    fn one(self, value: u8) -> u8 {
        value ^ self.flip
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.xor(simd.widen_u8(raw), simd.splat_i32(self.flip.into()))
    }

    #[inline(always)]
    fn dense<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.xor(raw, simd.splat_i32(i32::from_ne_bytes([self.flip; 4])))
    }
}

/// Bytes less their zero point, as i16.
#[derive(Clone, Copy, Debug)]
pub struct BytesToI16(pub Bytes);

impl Convert for BytesToI16 {
    type From = u8;
    type To = i16;

    #[inline(always)]
    fn one(self, value: u8) -> i16 {
        i16::from(self.0.one(value)) - i16::from(self.0.zero)
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.sub_i16(self.0.spread(simd, raw), simd.splat_i32(self.0.zero.into()))
    }

    #[inline(always)]
    fn dense<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.sub_i16(simd.widen_u8_to_u16(self.0.dense(simd, raw)), simd.splat_i32(i32::from(self.0.zero) * 0x1_0001))
    }
}

/// Bytes less their zero point, as f32.
#[derive(Clone, Copy, Debug)]
pub struct BytesToF32(pub Bytes);

impl Convert for BytesToF32 {
    type From = u8;
    type To = f32;

    #[inline(always)]
    fn one(self, value: u8) -> f32 {
        BytesToI16(self.0).one(value).into()
    }

    #[inline(always)]
    fn spread<S: Simd>(self, simd: S, raw: S::Vector) -> S::Vector {
        simd.i32_to_f32(self.0.centred(simd, raw))
    }
}

/// One of the conversions above, chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Conversion {
    F32,
    F16,
    Bf16,
    Bytes(Bytes),
    BytesToI16(Bytes),
    BytesToF32(Bytes),
}

/// Evaluates `$body` with `$convert` bound to the [`Convert`] that a [`Conversion`] stands for.
#[doc(hidden)]
#[macro_export]
macro_rules! with_conversion {
    ($conversion:expr, |$convert:ident| $body:expr) => {{
        use $crate::convert::*;
        match $conversion {
            Conversion::F32 => {
                let $convert = FromF32;
                $body
            }
            Conversion::F16 => {
                let $convert = FromF16;
                $body
            }
            Conversion::Bf16 => {
                let $convert = FromBf16;
                $body
            }
            Conversion::Bytes($convert) => $body,
            Conversion::BytesToI16(bytes) => {
                let $convert = BytesToI16(bytes);
                $body
            }
            Conversion::BytesToF32(bytes) => {
                let $convert = BytesToF32(bytes);
                $body
            }
        }
    }};
}

impl Conversion {
    /// The size of a stored element.
    pub fn stored_bytes(self) -> usize {
        match self {
            Conversion::F32 => 4,
            Conversion::F16 | Conversion::Bf16 => 2,
            _ => 1,
        }
    }

    /// The size of an operand.
    pub fn operand_bytes(self) -> usize {
        match self {
            Conversion::Bytes(_) => 1,
            Conversion::BytesToI16(_) => 2,
            _ => 4,
        }
    }

    /// Whether stored elements are operands already.
    pub fn is_identity(self) -> bool {
        matches!(self, Conversion::F32 | Conversion::Bytes(Bytes { flip: 0, .. }))
    }

    /// The byte that an operand in the padding consists of.
    pub fn padding(self) -> u8 {
        if let Conversion::Bytes(bytes) = self { bytes.zero } else { 0 }
    }
}
