//! Kernels multiply 32-bit *words*: one f32, two i16 or four bytes.

use conv_pack::cpu::{ByteProducts, Descriptor, Simd};

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Float,
    /// i16 on both sides, which is exact everywhere.
    Shorts,
    /// u8 by i8. This is exact only where the CPU's products do not saturate, or the weights rule that out.
    Bytes,
}

impl Word {
    /// The operands in a word.
    pub const fn operands(self) -> usize {
        match self {
            Word::Float => 1,
            Word::Shorts => 2,
            Word::Bytes => 4,
        }
    }

    /// The registers that a multiplication needs for products, constants, and a load that the compiler moves ahead.
    pub(super) const fn spare_registers(self, cpu: &Descriptor) -> usize {
        match (self, cpu.byte_products) {
            (Word::Bytes, ByteProducts::Exact) => 0,
            (Word::Bytes, ByteProducts::SaturatingPairs) => 2,
            _ => 1,
        }
    }
}

/// A [`Word`] as a type, and how a vector of such words meets a vector of weights.
pub(super) trait Multiply {
    const WORD: Word;
    const INTEGER: bool = !matches!(Self::WORD, Word::Float);

    fn multiply_add<S: Simd>(simd: S, input: S::Vector, weights: S::Vector, sum: S::Vector) -> S::Vector;
}

macro_rules! multiplies {
    ($($name:ident: $word:ident, $method:ident;)*) => {$(
        pub(super) struct $name;

        impl Multiply for $name {
            const WORD: Word = Word::$word;

            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, input: S::Vector, weights: S::Vector, sum: S::Vector) -> S::Vector {
                simd.$method(input, weights, sum)
            }
        }
    )*};
}

multiplies! {
    Floats: Float, mul_add;
    Shorts: Shorts, dot_i16;
    Bytes: Bytes, dot_bytes;
}
