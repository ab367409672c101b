//! The vectors of any instruction set, with an f64 in each of half as many lanes.

use std::mem::MaybeUninit;

use super::descriptor::Descriptor;
use super::simd::{MAX_LANES, Native, Routine, Sealed, Simd};

#[derive(Clone, Copy)]
pub struct Doubles<S>(pub S);

/// Hands operations on vectors to the instruction set, under the same name or another.
macro_rules! forward {
    ($($name:ident($($vector:ident),*)),*) => { forward!($($name($($vector),*) => $name),*); };
    ($($name:ident($($vector:ident),*) => $native:ident),*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: Self::Vector),*) -> Self::Vector {
            self.0.$native($($vector),*)
        }
    )*};
}

impl<S> Sealed for Doubles<S> {}

impl<S: Native> Simd for Doubles<S> {
    type Real = f64;
    type Vector = S::Vector;
    const CPU: Descriptor = S::CPU.for_doubles();

    #[inline(always)]
    fn run<R: Routine>(self, routine: R) -> R::Output {
        self.0.run(routine)
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8]) -> S::Vector {
        self.0.load_bytes(from)
    }

    #[inline(always)]
    fn store_bytes(self, to: &mut [MaybeUninit<u8>], vector: S::Vector) {
        self.0.store_bytes(to, vector)
    }

    #[inline(always)]
    fn load_part(self, from: &[u8]) -> S::Vector {
        self.0.load_part(from)
    }

    #[inline(always)]
    fn store_part<T>(self, to: &mut [MaybeUninit<u8>], most: usize, vector: S::Vector) {
        self.0.store_part::<T>(to, most, vector)
    }

    #[inline(always)]
    fn splat(self, value: f64) -> S::Vector {
        self.0.splat_f64(value)
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> S::Vector {
        self.0.splat_i32(value)
    }

    forward! {
        add(a, b) => add_f64, sub(a, b) => sub_f64, mul(a, b) => mul_f64, div(a, b) => div_f64,
        mul_add(a, b, c) => mul_add_f64, neg_mul_add(a, b, c) => neg_mul_add_f64,
        fused_mul_add(a, b, c) => fused_mul_add_f64, max(a, b) => max_f64, min(a, b) => min_f64, less(a, b) => less_f64,
        into_exponent(a) => into_exponent_f64, even_then_odd(a, b) => even_then_odd_f64
    }

    forward! {
        settled(a), and(a, b), or(a, b), xor(a, b), add_i32(a, b), sub_i32(a, b), mul_i32(a, b), max_i32(a, b),
        min_i32(a, b), add_i16(a, b), sub_i16(a, b), mul_i16(a, b), shift_left(a, bits), shift_right(a, bits),
        shift_right_signed(a, bits), dot_i16(a, b, sum), dot_bytes(a, b, sum), i32_to_f32(a), round_to_i32(a),
        widen_u8(a), widen_u8_to_u16(a), widen_u16(a), widen_f16(a), narrow_u8(a), narrow_u16(a), narrow_f16(a),
        narrow_four(a, b, c, d, floor, base)
    }

    #[inline(always)]
    fn permute(self, a: S::Vector, indices: S::Vector) -> S::Vector {
        let halves = self.load(&[[0_u32, 1]; MAX_LANES / 2]);
        self.0
            .permute(a, self.add_i32(self.add_i32(indices, indices), halves))
    }

    /// Zipping the upper rows with the lower ones moves one bit of the row's number into that of
    /// the column.
    #[inline(always)]
    fn transpose(self, rows: &mut [S::Vector; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let before = *rows;
            for row in 0..Self::LANES / 2 {
                rows[2 * row] = self
                    .0
                    .zip_low_f64(before[row], before[row + Self::LANES / 2]);
                rows[2 * row + 1] = self
                    .0
                    .zip_high_f64(before[row], before[row + Self::LANES / 2]);
            }
        }
    }
}
