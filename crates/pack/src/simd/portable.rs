use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{MAX_LANES, Routine, Simd, read_short, write_short};

/// Plain arrays, which the compiler vectorises for the target's baseline.
#[derive(Clone, Copy)]
pub struct Portable;

/// Implements operations on whole vectors, read as arrays of one type, by the value of lane `$at` of the result.
macro_rules! lanewise {
    ($from:ty => $to:ty, $at:ident; $($name:ident($($vector:ident),*) = $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: [f32; 4]),*) -> [f32; 4] {
            $(let $vector: $from = cast($vector);)*
            cast::<$to, _>(from_fn(|$at| $lane))
        }
    )*};
}

impl Simd for Portable {
    type Vector = [f32; 4];
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    #[inline(never)]
    unsafe fn enter<R: Routine>(routine: R) -> R::Output {
        // SAFETY: passed on from the caller.
        unsafe { routine.run(Portable) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> [f32; 4] {
        // SAFETY: both arms read `count` bytes, which the caller vouches for.
        unsafe { if count >= 16 { from.cast::<[f32; 4]>().read_unaligned() } else { cast(read_short(from, count)) } }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8, count: usize, vector: [f32; 4]) {
        // SAFETY: both arms write `count` bytes, which the caller vouches for.
        unsafe {
            if count >= 16 {
                to.cast::<[f32; 4]>().write_unaligned(vector)
            } else {
                write_short(to, count, cast(vector))
            }
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    lanewise! { [f32; 4] => [f32; 4], i;
        add(a, b) = a[i] + b[i];
        sub(a, b) = a[i] - b[i];
        mul(a, b) = a[i] * b[i];
        div(a, b) = a[i] / b[i];
        mul_add(a, b, c) = a[i] * b[i] + c[i];
        neg_mul_add(a, b, c) = c[i] - a[i] * b[i];
        max(a, b) = if a[i] > b[i] { a[i] } else { b[i] };
        min(a, b) = if a[i] < b[i] { a[i] } else { b[i] };
        even_then_odd(a, b) = if i < 2 { a[2 * i] } else { b[2 * i - 3] };
    }

    lanewise! { [i32; 4] => [i32; 4], i;
        add_i32(a, b) = a[i].wrapping_add(b[i]);
        sub_i32(a, b) = a[i].wrapping_sub(b[i]);
        mul_i32(a, b) = a[i].wrapping_mul(b[i]);
        max_i32(a, b) = a[i].max(b[i]);
        min_i32(a, b) = a[i].min(b[i]);
        permute(a, indices) = a[indices[i] as usize % 4];
        and(a, b) = a[i] & b[i];
        or(a, b) = a[i] | b[i];
        xor(a, b) = a[i] ^ b[i];
        shift_left(a, bits) = a[i] << bits[i];
        shift_right(a, bits) = (a[i] as u32 >> bits[i]) as i32;
        shift_right_signed(a, bits) = a[i] >> bits[i];
        dot_i16(a, b, sum) =
            sum[i].wrapping_add((a[i] >> 16) * (b[i] >> 16)).wrapping_add(a[i] as i16 as i32 * b[i] as i16 as i32);
        dot_bytes(a, b, sum) = sum[i].wrapping_add(
            [0, 8, 16, 24].iter().map(|bit| (a[i] >> bit) as u8 as i32 * (b[i] >> bit) as i8 as i32).sum()
        );
    }

    lanewise! { [i16; 8] => [i16; 8], i;
        add_i16(a, b) = a[i].wrapping_add(b[i]);
        sub_i16(a, b) = a[i].wrapping_sub(b[i]);
        mul_i16(a, b) = a[i].wrapping_mul(b[i]);
    }
    lanewise! { [i32; 4] => [f32; 4], i; i32_to_f32(a) = a[i] as f32; }
    lanewise! { [f32; 4] => [i32; 4], i; round_to_i32(a) = a[i].round_ties_even() as i32; }
    lanewise! { [u8; 16] => [u32; 4], i; widen_u8(a) = a[i].into(); }
    lanewise! { [u8; 16] => [u16; 8], i; widen_u8_to_u16(a) = a[i].into(); }
    lanewise! { [u16; 8] => [u32; 4], i; widen_u16(a) = a[i].into(); }
    lanewise! { [f16; 8] => [f32; 4], i; widen_f16(a) = a[i].to_f32_const(); }
    lanewise! { [u32; 4] => [u8; 16], i; narrow_u8(a) = a[i % 4] as u8; }
    lanewise! { [i32; 4] => [u8; 16], i;
        narrow_four(a, b, c, d, floor, base) =
            ([a, b, c, d][i / 4][i % 4].saturating_sub(floor[0] >> 16).clamp(0, 255) as u8).wrapping_add(base[0] as u8);
    }
    lanewise! { [u32; 4] => [u16; 8], i; narrow_u16(a) = a[i % 4] as u16; }
    lanewise! { [f32; 4] => [f16; 8], i; narrow_f16(a) = f16::from_f32_const(a[i % 4]); }

    #[inline(always)]
    fn transpose(self, rows: &mut [[f32; 4]; MAX_LANES]) {
        let square: [[f32; 4]; 4] = from_fn(|row| from_fn(|column| rows[column][row]));
        rows[..4].copy_from_slice(&square);
    }
}
