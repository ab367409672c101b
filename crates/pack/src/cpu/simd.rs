//! The vector operations that all packers and kernels are written in.
//!
//! A vector is a row of lanes, each of which holds a [`Real`]. Operations on integers read it as
//! lanes of 32 bits. A kernel's body is a [`Routine`], and reaches full speed only through
//! [`Simd::run`], which compiles it with the instruction set switched on. Whatever it calls must be
//! `#[inline(always)]`: in a closure or function that is not inlined, each intrinsic silently
//! becomes a call.

use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::descriptor::Descriptor;
use super::real::{Real, Scalar};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "lanes are laid out in little-endian order"
);

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// The longest step at which a CPU with masks [scatters](Simd::scatter) whole vectors.
pub const MAX_SCATTER_STEP: usize = 8;

/// A computation with one generic body for all instruction sets.
pub trait Routine {
    /// The type in the lanes of the routine's vectors.
    type Real: Real;
    type Output;
    /// Whether the routine calls [`Simd::mul_add`]. If not, reproducible layers share its code with
    /// all others.
    const ADDS_PRODUCTS: bool = true;

    /// Does the work. Implementations are `#[inline(always)]`.
    fn run<S: Simd<Real = Self::Real>>(self, simd: S) -> Self::Output;
}

macro_rules! by_lane {
    ($($name:ident: $whole:ident),*) => {$(
        /// Adds to `sum` the product of `b` and one lane of `a`, broadcast. The lane is a constant
        /// once this is inlined.
        #[inline(always)]
        fn $name(self, a: Self::Vector, lane: usize, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
            self.$whole(self.permute(a, self.splat_i32(lane as i32)), b, sum)
        }
    )*};
}

/// Keeps other crates from implementing [`Simd`], whose safe methods trust each other to store only
/// defined bytes.
pub trait Sealed {}

/// A token that proves that the CPU has an instruction set.
pub trait Simd: Copy + Sealed + 'static {
    type Real: Real;
    type Vector: Pod;
    const CPU: Descriptor;
    const LANES: usize = Self::CPU.lanes;

    /// Runs `routine` in a function of its own, compiled for this instruction set.
    fn run<R: Routine>(self, routine: R) -> R::Output;

    /// Fills the start of a vector with the start of `from`, and any rest with zeros.
    fn load_bytes(self, from: &[u8]) -> Self::Vector;
    /// Fills the start of `to` with the start of a vector.
    fn store_bytes(self, to: &mut [MaybeUninit<u8>], vector: Self::Vector);

    fn splat(self, value: Self::Real) -> Self::Vector;
    fn splat_i32(self, value: i32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once where the CPU has an instruction for that.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `c - a * b`, rounded as [`mul_add`](Self::mul_add) rounds.
    fn neg_mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `a` where it is greater, and else `b`. Where either is NaN, the result is `b`.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a` where it is less, and else `b`.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// All ones where `a` is less, and zeros elsewhere, also where either is NaN.
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    // Integer arithmetic wraps.
    fn add_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_i16(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_i16(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_i16(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, a: Self::Vector, bits: Self::Vector) -> Self::Vector;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::Vector, bits: Self::Vector) -> Self::Vector;
    /// Shifts copies of the sign in.
    fn shift_right_signed(self, a: Self::Vector, bits: Self::Vector) -> Self::Vector;

    /// Adds to each lane of `sum` the two products of the i16 in that lane of `a` and `b`.
    fn dot_i16(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Adds to each lane of `sum` the four products of the u8 in that lane of `a` and the i8 in
    /// `b`, in the way that [`Descriptor::byte_products`] says.
    fn dot_bytes(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector;
    /// Rounds to the nearest integer, and ties to even. A value below the range gives `i32::MIN`;
    /// one above it is not allowed.
    fn round_to_i32(self, a: Self::Vector) -> Self::Vector;
    // Widening reads the start of a vector, and narrowing fills it. Integers are zero-extended and
    // truncated.
    fn widen_u8(self, a: Self::Vector) -> Self::Vector;
    fn widen_u8_to_u16(self, a: Self::Vector) -> Self::Vector;
    fn widen_u16(self, a: Self::Vector) -> Self::Vector;
    fn widen_f16(self, a: Self::Vector) -> Self::Vector;
    fn narrow_u8(self, a: Self::Vector) -> Self::Vector;
    fn narrow_u16(self, a: Self::Vector) -> Self::Vector;
    fn narrow_f16(self, a: Self::Vector) -> Self::Vector;

    /// A byte for each i32 of four vectors, in order: `base` plus how far it lies above `floor`,
    /// from 0 to 255. The sum wraps. `floor` is one i16 of at most 2^14 in size, repeated, and
    /// `base` one byte.
    fn narrow_four(
        self,
        a: Self::Vector,
        b: Self::Vector,
        c: Self::Vector,
        d: Self::Vector,
        floor: Self::Vector,
        base: Self::Vector,
    ) -> Self::Vector;

    /// Lanes 0, 2, 4... of `a`, then lanes 1, 3, 5... of `b`.
    fn even_then_odd(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// For each lane of `indices`, that lane of `a`. Indices count modulo the lanes, and stand in
    /// each [half](Real::HALVES) of their own.
    fn permute(self, a: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// Transposes the square of the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]);

    /// `a * b + c`, rounded once on every CPU.
    #[inline(always)]
    fn fused_mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, c)
    }

    /// [`load_bytes`](Self::load_bytes) for whole words, without a branch on the length where the
    /// CPU has masks.
    #[inline(always)]
    fn load_part(self, from: &[u8]) -> Self::Vector {
        self.load_bytes(from)
    }

    /// [`store_bytes`](Self::store_bytes) for whole elements, without a branch on the length where
    /// the CPU has masks. The elements take at most `_most` bytes, which is a constant.
    #[inline(always)]
    fn store_part<T>(self, to: &mut [MaybeUninit<u8>], _most: usize, vector: Self::Vector) {
        self.store_bytes(to, vector)
    }

    /// Stores the first `count` words `step` words apart, if the CPU has a faster way than one by
    /// one. Tells whether it has.
    ///
    /// # Safety
    /// Each of the `count` words may be written, and `count` is from 1 to the number of lanes.
    #[inline(always)]
    unsafe fn scatter(
        self,
        _to: *mut u8,
        _step: usize,
        _count: usize,
        _vector: Self::Vector,
    ) -> bool {
        false
    }

    by_lane!(mul_add_by: mul_add, dot_i16_by: dot_i16, dot_bytes_by: dot_bytes);

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat_i32(0)
    }

    /// Broadcasts `value`, rounded to the type in the lanes.
    #[inline(always)]
    fn constant(self, value: f64) -> Self::Vector {
        self.splat(Real::nearest(value))
    }

    #[inline(always)]
    fn scalar(self, value: Scalar) -> Self::Vector {
        self.splat(Real::of(value))
    }

    /// Shifts the lowest bits of each lane to where its exponent lies.
    #[inline(always)]
    fn into_exponent(self, a: Self::Vector) -> Self::Vector {
        self.shift_left(a, self.splat_i32(f32::MANTISSA_DIGITS as i32 - 1))
    }

    /// Makes the compiler compute `vector` here and no later. It would otherwise put the work off
    /// until the inputs fill the registers.
    #[inline(always)]
    fn settled(self, vector: Self::Vector) -> Self::Vector {
        vector
    }

    /// As [`load_bytes`](Self::load_bytes), from elements of any type.
    #[inline(always)]
    fn load<T: Pod>(self, from: &[T]) -> Self::Vector {
        self.load_bytes(bytemuck::must_cast_slice(from))
    }

    /// As [`store_bytes`](Self::store_bytes), into elements of any type.
    #[inline(always)]
    fn store<T: Pod>(self, to: &mut [T], vector: Self::Vector) {
        let bytes: *mut [u8] = bytemuck::must_cast_slice_mut(to);
        // SAFETY: a store writes only bytes that have a value.
        self.store_bytes(unsafe { &mut *(bytes as *mut [MaybeUninit<u8>]) }, vector)
    }

    /// Gives each lane a byte of each line as its three low bytes. The fourth is undefined. The
    /// lines have a byte for each lane of one vector or of two, and `vector` says which of them to
    /// make.
    #[inline(always)]
    fn zip_bytes(self, lines: [&[u8]; 3], vector: usize) -> Self::Vector {
        let mut words = [self.zero(); 3];
        for line in 0..3 {
            words[line] =
                self.widen_u8(self.load_bytes(&lines[line][vector * Self::LANES..][..Self::LANES]));
        }
        let high = self.or(words[1], self.shift_left(words[2], self.splat_i32(8)));
        self.or(words[0], self.shift_left(high, self.splat_i32(8)))
    }

    /// The wrapping sum of the bytes in some slices. Call this on [base](Native::Base) vectors,
    /// which multiply u8 by i8.
    #[inline(always)]
    fn sum_bytes<'a>(self, slices: impl Iterator<Item = &'a [u8]>, signed: bool) -> i32 {
        let mut sums = self.zero();
        let ones = self.splat_i32(0x0101_0101);
        for slice in slices {
            for bytes in slice.chunks(4 * Self::LANES) {
                let bytes = self.load_bytes(bytes);
                sums = if signed {
                    self.dot_bytes(ones, bytes, sums)
                } else {
                    self.dot_bytes(bytes, ones, sums)
                };
            }
        }
        bytemuck::must_cast_slice(&[sums])
            .iter()
            .fold(0_i32, |total, &lane| total.wrapping_add(lane))
    }
}

/// An instruction set. Its own vectors hold f32, and these operations make [those of
/// f64](Real::Vectors) from them.
pub trait Native: Simd<Real = f32> {
    /// The instruction set without any extension for integer products. All other code is compiled
    /// for this alone.
    type Base: Native;
    /// The instruction set with the fastest [`mul_add`](Simd::mul_add), for code that never calls
    /// it.
    type Unfused: Native;

    /// # Safety
    /// The CPU has the instruction set. Debug builds assert that in [`run`](Simd::run).
    unsafe fn assume() -> Self;

    fn splat_f64(self, value: f64) -> Self::Vector;
    fn add_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add_f64(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn neg_mul_add_f64(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn max_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn less_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn into_exponent_f64(self, a: Self::Vector) -> Self::Vector;
    fn even_then_odd_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The first halves of `a` and `b`, lane by lane in turn.
    fn zip_low_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The second halves of `a` and `b`, lane by lane in turn.
    fn zip_high_f64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    #[inline(always)]
    fn fused_mul_add_f64(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.mul_add_f64(a, b, c)
    }
}
