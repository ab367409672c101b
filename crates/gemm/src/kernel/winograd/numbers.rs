//! The kinds of number that Winograd's transforms work in. Integers wrap, and their factors are
//! whole. Every factor is exact in f32.

use conv_pack::cpu::{Real, Simd};

/// A vector of numbers, and its sums with constant factors.
pub trait Number {
    /// What the lanes are counted in.
    type Real: Real;
    const EXACT: bool;

    fn add<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn sub<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn times<S: Simd>(simd: S, factor: f32, value: S::Vector) -> S::Vector;

    /// `sum + factor * value`.
    #[inline(always)]
    fn add_scaled<S: Simd>(simd: S, sum: S::Vector, factor: f32, value: S::Vector) -> S::Vector {
        match factor {
            1.0 => Self::add(simd, sum, value),
            -1.0 => Self::sub(simd, sum, value),
            ..0.0 if Self::EXACT => Self::sub(simd, sum, Self::times(simd, -factor, value)),
            _ if Self::EXACT => Self::add(simd, sum, Self::times(simd, factor, value)),
            ..0.0 => simd.neg_mul_add(simd.constant((-factor).into()), value, sum),
            _ => simd.mul_add(simd.constant(factor.into()), value, sum),
        }
    }
}

macro_rules! numbers {
    ($($type:ty: $real:ty, exact $exact:literal, $add:ident, $sub:ident, $mul:ident, |$simd:ident, $factor:ident| $splat:expr;)*) => {$(
        impl Number for $type {
            type Real = $real;
            const EXACT: bool = $exact;

            #[inline(always)]
            fn add<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
                simd.$add(a, b)
            }

            #[inline(always)]
            fn sub<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
                simd.$sub(a, b)
            }

            #[inline(always)]
            fn times<S: Simd>($simd: S, $factor: f32, value: S::Vector) -> S::Vector {
                if $factor == 1.0 { value } else { $simd.$mul($splat, value) }
            }
        }
    )*};
}

numbers! {
    f64: f64, exact false, add, sub, mul, |simd, factor| simd.constant(factor.into());
    f32: f32, exact false, add, sub, mul, |simd, factor| simd.constant(factor.into());
    i16: f32, exact true, add_i16, sub_i16, mul_i16, |simd, factor| simd.splat_i32(i32::from(factor as i16 as u16) * 0x1_0001);
    i32: f32, exact true, add_i32, sub_i32, mul_i32, |simd, factor| simd.splat_i32(factor as i32);
}
