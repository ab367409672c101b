//! Which element types go together.

use conv_pack::Element;
use half::{bf16, f16};

/// `f32`, `f16` or `bf16`. Sums are f32 for all of them.
pub trait Float: Weight + Into<f32> {}

/// `u8` or `i8`.
pub trait Byte: Weight + Into<i32> {}

/// A type of weights, which decides the types that a [`Conv`](crate::Conv) starts with.
///
/// `f64` is not among them, so that numbers without a type stay `f32`. It has
/// [`Conv::from_f64`](crate::Conv::from_f64).
pub trait Weight: Element {
    /// The type itself for floats, and `u8` for bytes.
    type Input: Element;
    /// The type itself for floats, and `i32` for bytes.
    type Output: Element;
}

macro_rules! weights {
    ($($type:ty: $kind:ident, $input:ty => $output:ty;)*) => {$(
        impl $kind for $type {}
        impl Weight for $type {
            type Input = $input;
            type Output = $output;
        }
    )*};
}

weights! {
    f32: Float, f32 => f32;
    f16: Float, f16 => f16;
    bf16: Float, bf16 => bf16;
    u8: Byte, u8 => i32;
    i8: Byte, u8 => i32;
}
