//! The types that floats are added up in.

use std::fmt::Debug;
use std::ops::AddAssign;

use bytemuck::Pod;

use super::doubles::Doubles;
use super::simd::{Native, Simd};

/// `f32` or `f64`. One of them is a *word*, which fills a lane of a vector. Integer layers have the
/// words of `f32`.
pub trait Real: Pod + Send + Sync + Debug + Default + PartialOrd + AddAssign + Into<f64> {
    /// The size of a word in units of 32 bits: 1 for `f32`, and 2 for `f64`.
    const HALVES: usize = size_of::<Self>() / 4;
    const IS_DOUBLE: bool = Self::HALVES == 2;

    /// An instruction set's vectors, with this type in their lanes.
    type Vectors<S: Native>: Simd<Real = Self, Vector = S::Vector>;

    fn vectors<S: Native>(simd: S) -> Self::Vectors<S>;

    /// Rounds `value` to this type.
    fn nearest(value: f64) -> Self;

    fn of(scalar: Scalar) -> Self;
}

/// A number in both types, so that no kernel has to convert it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scalar {
    pub single: f32,
    pub double: f64,
}

impl Scalar {
    pub const fn new(value: f64) -> Scalar {
        Scalar {
            single: value as f32,
            double: value,
        }
    }
}

impl From<f32> for Scalar {
    fn from(single: f32) -> Scalar {
        Scalar {
            single,
            double: single.into(),
        }
    }
}

macro_rules! reals {
    ($($type:ty: $field:ident, $vectors:ty, $wrap:expr;)*) => {$(
        impl Real for $type {
            type Vectors<S: Native> = $vectors;

            #[inline(always)]
            fn vectors<S: Native>(simd: S) -> $vectors {
                $wrap(simd)
            }

            #[inline(always)]
            fn nearest(value: f64) -> $type {
                value as $type
            }

            #[inline(always)]
            fn of(scalar: Scalar) -> $type {
                scalar.$field
            }
        }
    )*};
}

reals! {
    f32: single, S, std::convert::identity;
    f64: double, Doubles<S>, Doubles;
}
