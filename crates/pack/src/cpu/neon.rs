//! Arm's 64-bit CPUs, with or without the byte products that they have had since Cortex-A75 and
//! Apple's A13.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected as is_detected};
use std::convert::identity;
use std::mem::MaybeUninit;

use bytemuck::must_cast as cast;

use super::descriptor::{ByteProducts, Descriptor};
use super::short::{load_sixteen, store_sixteen};
use super::simd::{MAX_LANES, Native, Routine, Sealed, Simd};

#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(());

entry_point!(Enter, has_neon, Neon::<false>(()), "neon");
entry_point!(EnterDot, has_dot, Neon::<true>(()), "neon", "dotprod");

/// Defines an instruction that `core::arch` lacks, or that the optimiser would take apart. `$lane`
/// picks a form.
macro_rules! products {
    ($($feature:literal fn $name:ident($class:ident) { $($lane:pat => $text:literal,)* })*) => {$(
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name<const LANE: usize>(a: float32x4_t, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
            // SAFETY: the feature has these instructions, and they touch only the registers named.
            unsafe {
                match LANE {
                    $($lane => asm!(
                        $text, "/* {lane} {odd} */", a = in($class) a, b = in(vreg) b, sum = inout(vreg) sum,
                        lane = const LANE, odd = const LANE + 4, options(nostack, preserves_flags),
                    ),)*
                }
            };
            sum
        }
    )*};
}

const ALL_LANES: usize = 4;

products! {
    "dotprod" fn sdot(vreg) {
        ALL_LANES => "sdot {sum:v}.4s, {b:v}.16b, {a:v}.16b",
        _ => "sdot {sum:v}.4s, {b:v}.16b, {a:v}.4b[{lane}]",
    }
    // The operands must be `unzipped`. Only the first sixteen registers can lend an i16.
    "neon" fn smlal(vreg_low16) {
        ALL_LANES => "smlal {sum:v}.4s, {b:v}.4h, {a:v}.4h\nsmlal2 {sum:v}.4s, {b:v}.8h, {a:v}.8h",
        _ => "smlal {sum:v}.4s, {b:v}.4h, {a:v}.h[{lane}]\nsmlal2 {sum:v}.4s, {b:v}.8h, {a:v}.h[{odd}]",
    }
}

/// The first i16 of each lane, and then the second of each. The compiler does this once for all
/// uses of an operand.
#[inline(always)]
fn unzipped(pairs: float32x4_t) -> float32x4_t {
    let order: [u8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
    // SAFETY: every such CPU has NEON.
    cast(unsafe { vqtbl1q_u8(cast(pairs), cast(order)) })
}

/// Calls a function with the lane as its constant.
macro_rules! with_lane {
    ($lane:ident, $function:ident $arguments:tt) => {
        // SAFETY: the token proves that the CPU has the instruction.
        unsafe {
            match $lane {
                0 => $function::<0> $arguments,
                1 => $function::<1> $arguments,
                2 => $function::<2> $arguments,
                _ => $function::<3> $arguments,
            }
        }
    };
}

/// One instruction from a vector to a vector.
macro_rules! convert {
    ($text:literal, $from:expr) => {{
        let to: float32x4_t;
        asm!($text, out(vreg) to, in(vreg) identity::<float32x4_t>($from), options(pure, nomem, nostack));
        to
    }};
}

impl<const DOT: bool> Sealed for Neon<DOT> {}

impl<const DOT: bool> Simd for Neon<DOT> {
    type Real = f32;
    type Vector = float32x4_t;
    const CPU: Descriptor = Descriptor {
        detect: if DOT { has_dot } else { has_neon },
        lanes: 4,
        word_bytes: 4,
        registers: 32,
        // Each row also takes a register for its next four words.
        tile_rows: [8, 8, 6, 5],
        panel_vectors: &[4, 3, 2, 1],
        pixel_vectors: 4,
        multiplies_by_lane: true,
        broadcasts_operands: false,
        masks_lanes: false,
        byte_products: if DOT {
            ByteProducts::ExactSigned
        } else {
            ByteProducts::Slow
        },
        has_quick_shorts: false,
        prefers_matrixmultiply: false,
        is_compact: false,
    };

    #[inline(always)]
    fn run<R: Routine>(self, routine: R) -> R::Output {
        // SAFETY: the token proves that the CPU has the features.
        unsafe {
            if DOT {
                EnterDot::enter(routine)
            } else {
                Enter::enter(routine)
            }
        }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8]) -> float32x4_t {
        load_sixteen(from)
    }

    #[inline(always)]
    fn store_bytes(self, to: &mut [MaybeUninit<u8>], vector: float32x4_t) {
        store_sixteen(to, vector)
    }

    #[inline(always)]
    fn settled(self, mut vector: float32x4_t) -> float32x4_t {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0:v} */", inout(vreg) vector, options(nostack, preserves_flags)) };
        vector
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Vector {
        self.splat(f32::from_bits(value as u32))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        // SAFETY: the token proves that the CPU has NEON.
        unsafe { vdupq_n_f32(value) }
    }

    #[inline(always)]
    fn mul_add_by(
        self,
        a: float32x4_t,
        lane: usize,
        b: float32x4_t,
        sum: float32x4_t,
    ) -> float32x4_t {
        with_lane!(lane, vfmaq_laneq_f32(sum, b, a))
    }

    #[inline(always)]
    fn dot_i16_by(
        self,
        a: float32x4_t,
        lane: usize,
        b: float32x4_t,
        sum: float32x4_t,
    ) -> float32x4_t {
        let (a, b) = (unzipped(a), unzipped(b));
        with_lane!(lane, smlal(a, b, sum))
    }

    #[inline(always)]
    fn dot_bytes_by(
        self,
        a: float32x4_t,
        lane: usize,
        b: float32x4_t,
        sum: float32x4_t,
    ) -> float32x4_t {
        if DOT {
            with_lane!(lane, sdot(a, b, sum))
        } else {
            self.dot_bytes(self.permute(a, self.splat_i32(lane as i32)), b, sum)
        }
    }

    operations! { cast, cast;
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        neg_mul_add(a, b, c) = vfmsq_f32(c, a, b);
        // Arm's own `fmax` and `fmin` keep a NaN on either side, and order the zeros.
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        less(a, b) = vcltq_f32(a, b);
        add_i32(a, b) = vaddq_s32(a, b);
        sub_i32(a, b) = vsubq_s32(a, b);
        mul_i32(a, b) = vmulq_s32(a, b);
        max_i32(a, b) = vmaxq_s32(a, b);
        min_i32(a, b) = vminq_s32(a, b);
        add_i16(a, b) = vaddq_s16(a, b);
        sub_i16(a, b) = vsubq_s16(a, b);
        mul_i16(a, b) = vmulq_s16(a, b);
        and(a, b) = vandq_u32(a, b);
        or(a, b) = vorrq_u32(a, b);
        xor(a, b) = veorq_u32(a, b);
        shift_left(a, bits) = vshlq_u32(a, bits);
        shift_right(a, bits) = vshlq_u32(a, vnegq_s32(bits));
        shift_right_signed(a, bits) = vshlq_s32(a, vnegq_s32(bits));
        dot_i16(a, b, sum) = smlal::<ALL_LANES>(unzipped(a), unzipped(b), sum);
        dot_bytes(a, b, sum) = if DOT {
            sdot::<ALL_LANES>(a, b, sum)
        } else {
            // A product of u8 and i8 fits 16 bits.
            let even_b = vshrq_n_s16::<8>(vshlq_n_s16::<8>(cast(b)));
            let even = vmulq_s16(vandq_s16(cast(a), vdupq_n_s16(0xff)), even_b);
            let odd = vmulq_s16(cast(vshrq_n_u16::<8>(cast(a))), vshrq_n_s16::<8>(cast(b)));
            cast(vpadalq_s16(vpadalq_s16(cast(sum), even), odd))
        };
        i32_to_f32(a) = vcvtq_f32_s32(a);
        round_to_i32(a) = vcvtnq_s32_f32(a);
        widen_u8(a) = vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8(a))));
        widen_u8_to_u16(a) = vmovl_u8(vget_low_u8(a));
        widen_u16(a) = vmovl_u16(vget_low_u16(a));
        widen_f16(a) = convert!("fcvtl {0:v}.4s, {1:v}.4h", a);
        narrow_f16(a) = convert!("fcvtn {0:v}.4h, {1:v}.4s", a);
        narrow_u8(a) = vqtbl1q_u8(a, cast([0x0c08_0400_u32; 4]));
        narrow_u16(a) = vuzp1q_u16(a, a);
        narrow_four(a, b, c, d, floor, base) = {
            let ab = vqsubq_s16(vqmovn_high_s32(vqmovn_s32(a), b), floor);
            let cd = vqsubq_s16(vqmovn_high_s32(vqmovn_s32(c), d), floor);
            vaddq_u8(vqmovun_high_s16(vqmovun_s16(ab), cd), base)
        };
        even_then_odd(a, b) = vuzp1q_f32(a, vrev64q_f32(b));
        permute(a, indices) = {
            let lanes = vandq_u32(indices, vdupq_n_u32(3));
            vqtbl1q_u8(a, cast(vmlaq_n_u32(vdupq_n_u32(0x0302_0100), lanes, 0x0404_0404)))
        };
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [float32x4_t; MAX_LANES]) {
        let [a, b, c, d, ..] = *rows;
        // SAFETY: the token proves that the CPU has NEON.
        unsafe {
            let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
            let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            rows[0] = vzip1q_f32(ac_low, bd_low);
            rows[1] = vzip2q_f32(ac_low, bd_low);
            rows[2] = vzip1q_f32(ac_high, bd_high);
            rows[3] = vzip2q_f32(ac_high, bd_high);
        }
    }
}

impl<const DOT: bool> Native for Neon<DOT> {
    type Base = Neon<false>;
    type Unfused = Self;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Neon(())
    }

    #[inline(always)]
    fn splat_f64(self, value: f64) -> Self::Vector {
        // SAFETY: the token proves that the CPU has NEON.
        unsafe { cast(vdupq_n_f64(value)) }
    }

    operations! { cast, cast;
        add_f64(a, b) = vaddq_f64(a, b);
        sub_f64(a, b) = vsubq_f64(a, b);
        mul_f64(a, b) = vmulq_f64(a, b);
        div_f64(a, b) = vdivq_f64(a, b);
        mul_add_f64(a, b, c) = vfmaq_f64(c, a, b);
        neg_mul_add_f64(a, b, c) = vfmsq_f64(c, a, b);
        max_f64(a, b) = vbslq_f64(vcgtq_f64(a, b), a, b);
        min_f64(a, b) = vbslq_f64(vcltq_f64(a, b), a, b);
        less_f64(a, b) = vcltq_f64(a, b);
        into_exponent_f64(a) = vshlq_n_u64::<52>(a);
        even_then_odd_f64(a, b) = vcopyq_laneq_f64::<1, 1>(a, b);
        zip_low_f64(a, b) = vzip1q_f64(a, b);
        zip_high_f64(a, b) = vzip2q_f64(a, b);
    }
}
