use std::fmt::{Debug, Display};

use half::{bf16, f16};

/// A type that tensors are made of: `f64`, `f32`, `f16`, `bf16`, `u8`, `i8` or `i32`. It cannot be
/// implemented elsewhere.
pub trait Element:
    bytemuck::Pod + Send + Sync + Default + PartialOrd + Debug + Display + Sealed
{
    #[doc(hidden)]
    const FORMAT: Format;
}

pub trait Sealed {}

/// An element type as a value, so that only the innermost loops are compiled for each type.
// Stored layers number the variants, so new ones go to the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Format {
    F32,
    F16,
    Bf16,
    U8,
    I8,
    I32,
    F64,
}

impl Format {
    /// The size of an element.
    pub const fn bytes(self) -> usize {
        match self {
            Format::F64 => 8,
            Format::F32 | Format::I32 => 4,
            Format::F16 | Format::Bf16 => 2,
            Format::U8 | Format::I8 => 1,
        }
    }
}

macro_rules! elements {
    ($($type:ty: $format:ident),*) => {$(
        impl Sealed for $type {}
        impl Element for $type {
            const FORMAT: Format = Format::$format;
        }
    )*};
}

elements!(f32: F32, f16: F16, bf16: Bf16, u8: U8, i8: I8, i32: I32, f64: F64);
