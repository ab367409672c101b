//! Kernels multiply *words*: one f32 or f64, two i16 or four bytes.

use conv_pack::cpu::{ByteProducts, Descriptor, Real, Simd};

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// One float, of the type in the CPU's lanes.
    Float,
    /// i16 on both sides, which is exact everywhere.
    Shorts,
    /// Bytes by i8. This is exact only where the CPU's products do not saturate, or the weights
    /// rule that out.
    Bytes,
    /// Floats as i16 on both sides, in packets that end with their scale. The sums are f32.
    Scaled,
}

/// The type of the inputs in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputType {
    Float,
    I16,
    U8,
    I8,
}

impl Word {
    /// The type that the input is read as.
    #[inline(always)]
    pub fn input_type(self, cpu: &Descriptor) -> InputType {
        match (self, cpu.byte_products) {
            (Word::Float | Word::Scaled, _) => InputType::Float,
            (Word::Shorts, _) => InputType::I16,
            (Word::Bytes, ByteProducts::ExactSigned) => InputType::I8,
            (Word::Bytes, _) => InputType::U8,
        }
    }

    /// The operands in a word.
    pub const fn operands(self) -> usize {
        match self {
            Word::Float => 1,
            Word::Shorts | Word::Scaled => 2,
            Word::Bytes => 4,
        }
    }

    /// Whether the sums are i32.
    pub const fn has_integer_sums(self) -> bool {
        matches!(self, Word::Shorts | Word::Bytes)
    }

    /// Whether a CPU has kernels for this kind of word.
    pub const fn is_offered(self, cpu: &Descriptor) -> bool {
        match self {
            Word::Bytes => !matches!(cpu.byte_products, ByteProducts::Slow),
            Word::Scaled => cpu.has_quick_shorts,
            Word::Float | Word::Shorts => true,
        }
    }

    /// Whether the product's tiles can go through the epilogue. Where bytes suit all weights, only
    /// Winograd multiplies i16.
    pub(super) const fn is_finished(self, cpu: &Descriptor) -> bool {
        !(matches!(self, Word::Shorts) && cpu.byte_products.suit_all_weights())
    }

    /// The registers that a multiplication needs for products, constants, and a load that the
    /// compiler moves ahead.
    pub(super) const fn spare_registers(self, cpu: &Descriptor) -> usize {
        match (self, cpu.byte_products) {
            (Word::Bytes, ByteProducts::Exact | ByteProducts::ExactSigned) => 0,
            (Word::Bytes, ByteProducts::SaturatingPairs) => 2,
            _ => 1,
        }
    }
}

impl InputType {
    /// The number that a byte stands for.
    #[inline(always)]
    pub fn value_of(self, byte: u8) -> i32 {
        if self == InputType::I8 {
            (byte as i8).into()
        } else {
            byte.into()
        }
    }
}

/// A [`Word`] as a type, and how a vector of such words meets a vector of weights.
pub trait Multiply {
    type Real: Real;
    const WORD: Word;
    const INTEGER: bool = Self::WORD.has_integer_sums();

    fn multiply_add<S: Simd>(
        simd: S,
        input: S::Vector,
        weights: S::Vector,
        sum: S::Vector,
    ) -> S::Vector;

    /// [`multiply_add`](Self::multiply_add) with one lane of `inputs`, broadcast.
    fn multiply_add_by<S: Simd>(
        simd: S,
        inputs: S::Vector,
        lane: usize,
        weights: S::Vector,
        sum: S::Vector,
    ) -> S::Vector;
}

macro_rules! multiplies {
    ($($name:ident: $real:ty, $word:ident, $method:ident, $by_lane:ident;)*) => {$(
        pub struct $name;

        impl Multiply for $name {
            type Real = $real;
            const WORD: Word = Word::$word;

            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, input: S::Vector, weights: S::Vector, sum: S::Vector) -> S::Vector {
                simd.$method(input, weights, sum)
            }

            #[inline(always)]
            fn multiply_add_by<S: Simd>(
                simd: S,
                inputs: S::Vector,
                lane: usize,
                weights: S::Vector,
                sum: S::Vector,
            ) -> S::Vector {
                simd.$by_lane(inputs, lane, weights, sum)
            }
        }
    )*};
}

multiplies! {
    Doubles: f64, Float, mul_add, mul_add_by;
    Floats: f32, Float, mul_add, mul_add_by;
    Shorts: f32, Shorts, dot_i16, dot_i16_by;
    Bytes: f32, Bytes, dot_bytes, dot_bytes_by;
    Scaled: f32, Scaled, dot_i16, dot_i16_by;
}
