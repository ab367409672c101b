//! Which element types go together.

use conv_pack::Element;
use half::{bf16, f16};

/// `f32`, `f16` or `bf16`. Sums are f32 for all of them.
pub trait Float: Weight + Into<f32> {}

/// `u8` or `i8`.
pub trait Byte: Weight + Into<i32> {}

/// A type of weights, which decides the types that a [`Conv`](crate::Conv) starts with.
pub trait Weight: Element {
    /// The type itself for floats, and `u8` for bytes.
    type Input: Element;
    /// The type itself for floats, and `i32` for bytes.
    type Output: Element;

    #[doc(hidden)]
    fn value(self) -> f32;
}

macro_rules! weights {
    ($($type:ty: $kind:ident, $input:ty => $output:ty, $value:expr;)*) => {$(
        impl $kind for $type {}
        impl Weight for $type {
            type Input = $input;
            type Output = $output;

            #[inline]
            fn value(self) -> f32 {
                $value(self)
            }
        }
    )*};
}

// `half`'s other conversions use F16C wherever the CPU has it, even if the system has switched AVX off.
weights! {
    f32: Float, f32 => f32, f32::from;
    f16: Float, f16 => f16, f16::to_f32_const;
    bf16: Float, bf16 => bf16, bf16::to_f32_const;
    u8: Byte, u8 => i32, f32::from;
    i8: Byte, u8 => i32, f32::from;
}
