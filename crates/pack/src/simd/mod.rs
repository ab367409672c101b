//! The vector operations that all packers and kernels are written in. Intrinsics appear in this module only.
//!
//! A vector is a row of 32-bit lanes, read as floats or as integers by each operation. A generic body is a
//! [`Routine`], and reaches full speed only through [`Simd::enter`] or [`dispatch`], which compile it with the
//! instruction set switched on. Whatever it calls must be `#[inline(always)]`: in a closure or function that is not
//! inlined, each intrinsic silently becomes a call.

/// Implements operations from vectors to a vector, given a cast into and out of the type that their bodies use.
#[cfg(target_arch = "x86_64")]
macro_rules! operations {
    ($cast_in:path, $cast_out:path; $($name:ident($($vector:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: Self::Vector),*) -> Self::Vector {
            // SAFETY: the token proves that the CPU has these instructions, and they touch no memory.
            unsafe {
                $(let $vector = $cast_in($vector);)*
                $cast_out($body)
            }
        }
    )*};
}

/// Defines the function that routines run in. As a method of the routine it is compiled with the routine's module,
/// and modules compile in parallel.
#[cfg(target_arch = "x86_64")]
macro_rules! entry_point {
    ($name:ident, $features:literal, $token:expr) => {
        trait $name: Routine + Sized {
            #[target_feature(enable = $features)]
            #[inline(never)]
            unsafe fn enter(self) -> Self::Output {
                // SAFETY: passed on from the caller.
                unsafe { self.run($token) }
            }
        }

        impl<R: Routine> $name for R {}
    };
}

/// Defines the integer dot products for one width of register. Given intrinsics, the optimiser reorders the additions
/// and moves loads ahead until it runs out of registers. These tie each sum to its register, and let no load pass.
#[cfg(target_arch = "x86_64")]
macro_rules! integer_dots {
    ($feature:literal, $vector:ty, $class:ident) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn dot_i16(a: $vector, b: $vector, mut sum: $vector) -> $vector {
            let _product: $vector;
            // SAFETY: the feature has these instructions, and they touch only the registers named.
            unsafe {
                std::arch::asm!(
                    "vpmaddwd {product}, {a}, {b}",
                    "vpaddd {sum}, {sum}, {product}",
                    a = in($class) a, b = in($class) b, sum = inout($class) sum, product = out($class) _product,
                    options(nostack, preserves_flags),
                )
            };
            sum
        }

        #[target_feature(enable = $feature)]
        #[inline]
        fn dot_byte_pairs(a: $vector, b: $vector, ones: $vector, mut sum: $vector) -> $vector {
            let _product: $vector;
            // SAFETY: the feature has these instructions, and they touch only the registers named.
            unsafe {
                std::arch::asm!(
                    "vpmaddubsw {product}, {a}, {b}",
                    "vpmaddwd {product}, {product}, {ones}",
                    "vpaddd {sum}, {sum}, {product}",
                    a = in($class) a, b = in($class) b, ones = in($class) ones,
                    sum = inout($class) sum, product = out($class) _product,
                    options(nostack, preserves_flags),
                )
            };
            sum
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use crate::Isa;

const _: () = assert!(cfg!(target_endian = "little"), "lanes are laid out in little-endian order");

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// A piece of work with one generic body for all instruction sets.
pub trait Routine {
    /// What the work returns.
    type Output;

    /// Does the work. Implementations are `#[inline(always)]`.
    ///
    /// # Safety
    /// Whatever the implementing type asks of its fields.
    unsafe fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// Runs `routine` on `isa`.
///
/// # Safety
/// The CPU has `isa`, and the routine's own conditions hold.
#[inline(always)]
pub unsafe fn dispatch<R: Routine>(isa: Isa, routine: R) -> R::Output {
    // SAFETY: passed on from the caller.
    unsafe {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Vnni => Avx512::<false>::enter(routine),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Avx2::enter(routine),
            _ => Portable::enter(routine),
        }
    }
}

/// The lanes of the vectors that [`dispatch`] uses for `isa`.
pub const fn lanes(isa: Isa) -> usize {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Vnni => Avx512::<false>::LANES,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => Avx2::LANES,
        _ => Portable::LANES,
    }
}

/// Asks for a cache line to be brought to the second level. Any address is allowed, but an unmapped one is slow.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    prefetch_to::<T, 2>(address);
}

/// The same for a line that is about to be loaded, and so belongs in the first level.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    prefetch_to::<T, 3>(address);
}

/// `HINT` is `_MM_HINT_T1` or `_MM_HINT_T0`.
#[inline(always)]
fn prefetch_to<T, const HINT: i32>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<HINT>(address.cast())
    };
    let _ = address;
}

/// The size of one core's second-level cache, kept within the range that block sizes were chosen for.
pub fn level2_cache_bytes() -> usize {
    static KIB: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe, reason = "newer compilers call cpuid safe")]
        // SAFETY: every x86-64 CPU has cpuid. Intel and AMD both give the size in KiB in this leaf.
        return unsafe { std::arch::x86_64::__cpuid(0x8000_0006).ecx as usize >> 16 };
        #[cfg(not(target_arch = "x86_64"))]
        512
    });
    (*KIB).clamp(256, 2048) << 10
}

/// A token that proves that the CPU has an instruction set.
#[allow(missing_docs, reason = "the plain operations are named for what they do")]
pub trait Simd: Copy {
    type Vector: Copy;
    const LANES: usize;
    /// How many vector registers a routine can count on.
    const REGISTERS: usize;

    /// Runs `routine` in a function of its own, compiled for this instruction set.
    ///
    /// # Safety
    /// The CPU has the instruction set, and the routine's own conditions hold.
    unsafe fn enter<R: Routine>(routine: R) -> R::Output;

    /// Fills the start of a vector with `count` bytes, at most a whole vector, and the rest with zeros.
    ///
    /// # Safety
    /// Those bytes are readable, at any alignment.
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> Self::Vector;

    /// Writes the first `count` bytes of a vector, at most all of it.
    ///
    /// # Safety
    /// Those bytes are writable, at any alignment.
    unsafe fn store_bytes(self, to: *mut u8, count: usize, vector: Self::Vector);

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once except on [`Portable`].
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `c - a * b`, likewise.
    fn neg_mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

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
    /// Adds to each lane of `sum` the four products of the u8 in that lane of `a` and the i8 in `b`. On x86 without
    /// VNNI, the first two products and the last two are each added with saturation at 16 bits.
    fn dot_bytes(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector;
    /// Takes ties to even. A value below the range gives `i32::MIN`; one above it is not allowed.
    fn round_to_i32(self, a: Self::Vector) -> Self::Vector;
    // Widening reads the start of a vector, and narrowing fills it. Integers are zero-extended and truncated.
    fn widen_u8(self, a: Self::Vector) -> Self::Vector;
    fn widen_u8_to_u16(self, a: Self::Vector) -> Self::Vector;
    fn widen_u16(self, a: Self::Vector) -> Self::Vector;
    fn widen_f16(self, a: Self::Vector) -> Self::Vector;
    fn narrow_u8(self, a: Self::Vector) -> Self::Vector;
    fn narrow_u16(self, a: Self::Vector) -> Self::Vector;
    fn narrow_f16(self, a: Self::Vector) -> Self::Vector;

    /// A byte for each i32 of four vectors, in order: `base` plus how far it lies above `floor`, from 0 to 255. The
    /// sum wraps. `floor` is one i16 of at most 2^14 in size, repeated, and `base` one byte.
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
    /// For each lane of `indices`, that lane of `a`. Indices count modulo the lanes.
    fn permute(self, a: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// Transposes the square of the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]);

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Vector {
        self.splat(f32::from_bits(value as u32))
    }

    /// # Safety
    /// A whole vector is readable at `from`.
    #[inline(always)]
    unsafe fn load<T>(self, from: *const T) -> Self::Vector {
        // SAFETY: passed on from the caller.
        unsafe { self.load_bytes(from.cast(), Self::LANES * 4) }
    }

    /// # Safety
    /// A whole vector is writable at `to`.
    #[inline(always)]
    unsafe fn store<T>(self, to: *mut T, vector: Self::Vector) {
        // SAFETY: passed on from the caller.
        unsafe { self.store_bytes(to.cast(), Self::LANES * 4, vector) }
    }

    /// Widens the bytes at the start of three vectors into the three low bytes of each lane. The fourth is undefined.
    #[inline(always)]
    fn zip_bytes(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        let high = self.or(self.widen_u8(b), self.shift_left(self.widen_u8(c), self.splat_i32(8)));
        self.or(self.widen_u8(a), self.shift_left(high, self.splat_i32(8)))
    }

    /// The wrapping sum of all lanes.
    #[inline(always)]
    fn total_i32(self, vector: Self::Vector) -> i32 {
        let mut lanes = [0_i32; MAX_LANES];
        // SAFETY: the array holds the longest vector.
        unsafe { self.store(lanes.as_mut_ptr(), vector) };
        lanes[..Self::LANES].iter().fold(0, |total, lane| total.wrapping_add(*lane))
    }
}

/// Reads `count` bytes, at most 16, with two loads that may overlap. Masked loads would be shorter, but AMD leaves
/// open whether their unused lanes fault.
///
/// # Safety
/// Those bytes are readable.
#[inline(always)]
unsafe fn read_short(from: *const u8, count: usize) -> u128 {
    macro_rules! both_ends {
        ($piece:ty) => {{
            let last = count - size_of::<$piece>();
            // SAFETY: both pieces lie within `count` bytes.
            let ends = unsafe { [from, from.add(last)].map(|at| at.cast::<$piece>().read_unaligned() as u128) };
            ends[0] | ends[1] << (8 * last)
        }};
    }
    match count {
        8.. => both_ends!(u64),
        4.. => both_ends!(u32),
        2.. => both_ends!(u16),
        1 => both_ends!(u8),
        0 => 0,
    }
}

/// The reverse of [`read_short`]. AVX2's masked stores are slower than this on AMD.
///
/// # Safety
/// Those bytes are writable.
#[inline(always)]
unsafe fn write_short(to: *mut u8, count: usize, bytes: u128) {
    macro_rules! both_ends {
        ($piece:ty) => {{
            let last = count - size_of::<$piece>();
            // SAFETY: both pieces lie within `count` bytes.
            unsafe {
                to.cast::<$piece>().write_unaligned(bytes as $piece);
                to.add(last).cast::<$piece>().write_unaligned((bytes >> (8 * last)) as $piece);
            }
        }};
    }
    match count {
        8.. => both_ends!(u64),
        4.. => both_ends!(u32),
        2.. => both_ends!(u16),
        1 => both_ends!(u8),
        0 => {}
    }
}
