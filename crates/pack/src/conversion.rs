//! What a tensor's elements are, and what they become in a copy.

const SIGN_BIT: u8 = 0x80;

/// `u8` or `i8` with a zero point, seen as `u8`. Flipping the top bit of an `i8` adds 128, and its
/// zero point moves too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bytes {
    flip: u8,
    zero: u8,
}

impl Bytes {
    /// Describes `i8` if `signed`, and else `u8`. Only the low byte of the zero point counts.
    pub const fn new(signed: bool, zero_point: i32) -> Bytes {
        let flip = if signed { SIGN_BIT } else { 0 };
        Bytes {
            flip,
            zero: zero_point as u8 ^ flip,
        }
    }

    /// Sees the bytes as `i8` instead. A stored `u8` is then flipped, and a stored `i8` is not.
    #[doc(hidden)]
    pub const fn as_signed(self) -> Bytes {
        Bytes {
            flip: self.flip ^ SIGN_BIT,
            zero: self.zero ^ SIGN_BIT,
        }
    }

    /// The bit to flip: 0x80 for `i8`, and else 0.
    #[inline(always)]
    pub fn flip(self) -> u8 {
        self.flip
    }

    /// The zero point after the flip.
    #[inline(always)]
    pub fn zero(self) -> u8 {
        self.zero
    }
}

/// The stored type of a [`Tensor`](crate::Tensor), and the type of the *operands* that its copies
/// hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conversion {
    /// `f32` as it is.
    F32,
    /// `f16` to `f32`.
    F16,
    /// `bf16` to `f32`.
    Bf16,
    /// Bytes to `u8`, which keep their zero point.
    Bytes(Bytes),
    /// Bytes less their zero point, as `i16`.
    BytesToI16(Bytes),
    /// Bytes less their zero point, as `f32`.
    BytesToF32(Bytes),
    /// `f64` as it is.
    F64,
    /// Bytes less their zero point, as `f64`.
    BytesToF64(Bytes),
}

impl Conversion {
    /// The size of a stored element.
    #[inline]
    pub fn stored_bytes(self) -> usize {
        match self {
            Conversion::F64 => 8,
            Conversion::F32 => 4,
            Conversion::F16 | Conversion::Bf16 => 2,
            _ => 1,
        }
    }

    /// The size of an operand.
    #[inline]
    pub fn operand_bytes(self) -> usize {
        match self {
            Conversion::Bytes(_) => 1,
            Conversion::BytesToI16(_) => 2,
            Conversion::F64 | Conversion::BytesToF64(_) => 8,
            _ => 4,
        }
    }

    /// Whether stored elements are operands already.
    #[inline]
    pub fn is_identity(self) -> bool {
        matches!(
            self,
            Conversion::F32 | Conversion::F64 | Conversion::Bytes(Bytes { flip: 0, .. })
        )
    }

    /// The byte that an operand in the padding consists of.
    #[inline]
    pub fn padding(self) -> u8 {
        if let Conversion::Bytes(bytes) = self {
            bytes.zero
        } else {
            0
        }
    }
}
