//! The vector operations in plain Rust, for any number of lanes. They are also the definition of
//! each operation.

use bytemuck::{Pod, Zeroable};

/// A vector of `4 * N` lanes, aligned as real vectors are so that it can be seen as f64 too.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(16))]
pub struct Lanes<const N: usize>(pub [[f32; 4]; N]);

// SAFETY: the type holds floats alone, and its size is a multiple of its alignment.
unsafe impl<const N: usize> Pod for Lanes<N> {}

/// Implements operations on vectors that are read as arrays of `$from`, by the value of element
/// `$at` of the result.
macro_rules! lanewise {
    ($inline:meta, $from:ty => $to:ty, $at:ident; $($name:ident($($vector:ident),*) = $element:expr;)*) => {$(
        #[$inline]
        fn $name(self, $($vector: Self::Vector),*) -> Self::Vector {
            $(let $vector: [$from; Self::LANES * 4 / size_of::<$from>()] = bytemuck::must_cast($vector);)*
            let mut result = [<$to>::default(); Self::LANES * 4 / size_of::<$to>()];
            let mut $at = 0;
            while $at < result.len() {
                result[$at] = $element;
                $at += 1;
            }
            bytemuck::must_cast(result)
        }
    )*};
}

/// The operations on floats of one type, under these names.
macro_rules! lanewise_floats {
    ($inline:meta, $type:ty, $bits:ty, fused $fused:literal: $add:ident $sub:ident $mul:ident $div:ident $mul_add:ident
     $neg_mul_add:ident $fused_mul_add:ident $max:ident $min:ident $less:ident $even_then_odd:ident) => {
        lanewise! { $inline, $type => $type, i;
            $add(a, b) = a[i] + b[i];
            $sub(a, b) = a[i] - b[i];
            $mul(a, b) = a[i] * b[i];
            $div(a, b) = a[i] / b[i];
            $mul_add(a, b, c) = if $fused { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] };
            $neg_mul_add(a, b, c) = if $fused { (-a[i]).mul_add(b[i], c[i]) } else { c[i] - a[i] * b[i] };
            $max(a, b) = if a[i] > b[i] { a[i] } else { b[i] };
            $min(a, b) = if a[i] < b[i] { a[i] } else { b[i] };
            $even_then_odd(a, b) = if 2 * i < a.len() { a[2 * i] } else { b[2 * i + 1 - a.len()] };
        }
        lanewise! { inline(never), $type => $type, i; $fused_mul_add(a, b, c) = a[i].mul_add(b[i], c[i]); }
        lanewise! { $inline, $type => $bits, i; $less(a, b) = -<$bits>::from(a[i] < b[i]); }
    };
}

/// All of an implementation of `Native` but its `Unfused`.
macro_rules! lanewise_native {
    ($inline:meta, fused $fused:literal) => {
        type Base = Self;

        #[inline(always)]
        unsafe fn assume() -> Self {
            Self
        }

        #[$inline]
        fn splat_f64(self, value: f64) -> Self::Vector {
            bytemuck::must_cast([value; Self::LANES / 2])
        }

        lanewise_floats! { $inline, f64, i64, fused $fused: add_f64 sub_f64 mul_f64 div_f64 mul_add_f64 neg_mul_add_f64
            fused_mul_add_f64 max_f64 min_f64 less_f64 even_then_odd_f64
        }
        lanewise! { $inline, u64 => u64, i;
            into_exponent_f64(a) = a[i] << 52;
            zip_low_f64(a, b) = [&a, &b][i % 2][i / 2];
            zip_high_f64(a, b) = [&a, &b][i % 2][(a.len() + i) / 2];
        }
    };
}

/// All of an implementation of `Simd` but its descriptor. What takes many instructions is never
/// inlined.
macro_rules! lanewise_simd {
    ($lanes:literal lanes, $inline:meta, fused $fused:literal) => {
        type Real = f32;
        type Vector = super::lanewise::Lanes<{ $lanes / 4 }>;

        #[inline(never)]
        fn run<R: Routine>(self, routine: R) -> R::Output {
            routine.run(<R::Real as super::real::Real>::vectors(self))
        }

        #[$inline]
        fn load_bytes(self, from: &[u8]) -> Self::Vector {
            let mut vector: Self::Vector = bytemuck::Zeroable::zeroed();
            for (index, quarter) in vector.0.iter_mut().enumerate() {
                *quarter = super::short::load_sixteen(from.get(16 * index..).unwrap_or_default());
            }
            vector
        }

        #[$inline]
        fn store_bytes(self, to: &mut [std::mem::MaybeUninit<u8>], vector: Self::Vector) {
            for (index, &quarter) in vector.0.iter().enumerate() {
                super::short::store_sixteen(to.get_mut(16 * index..).unwrap_or_default(), quarter);
            }
        }

        #[$inline]
        fn splat(self, value: f32) -> Self::Vector {
            bytemuck::must_cast([value; $lanes])
        }

        #[$inline]
        fn splat_i32(self, value: i32) -> Self::Vector {
            bytemuck::must_cast([value; $lanes])
        }

        lanewise_floats! { $inline, f32, i32, fused $fused: add sub mul div mul_add neg_mul_add fused_mul_add max min less
            even_then_odd
        }
        lanewise! { $inline, i32 => i32, i;
            add_i32(a, b) = a[i].wrapping_add(b[i]);
            sub_i32(a, b) = a[i].wrapping_sub(b[i]);
            mul_i32(a, b) = a[i].wrapping_mul(b[i]);
            max_i32(a, b) = a[i].max(b[i]);
            min_i32(a, b) = a[i].min(b[i]);
            permute(a, indices) = a[indices[i] as usize % $lanes];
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
        lanewise! { $inline, i16 => i16, i;
            add_i16(a, b) = a[i].wrapping_add(b[i]);
            sub_i16(a, b) = a[i].wrapping_sub(b[i]);
            mul_i16(a, b) = a[i].wrapping_mul(b[i]);
        }
        lanewise! { $inline, i32 => f32, i; i32_to_f32(a) = a[i] as f32; }
        lanewise! { inline(never), f32 => i32, i; round_to_i32(a) = a[i].round_ties_even() as i32; }
        lanewise! { $inline, u8 => u32, i; widen_u8(a) = a[i].into(); }
        lanewise! { $inline, u8 => u16, i; widen_u8_to_u16(a) = a[i].into(); }
        lanewise! { $inline, u16 => u32, i; widen_u16(a) = a[i].into(); }
        // The other conversions of `half` use F16C wherever the CPU has it, even if the system has
        // AVX off.
        lanewise! { inline(never), half::f16 => f32, i; widen_f16(a) = a[i].to_f32_const(); }
        lanewise! { inline(never), f32 => half::f16, i; narrow_f16(a) = half::f16::from_f32_const(a[i % $lanes]); }
        lanewise! { $inline, u32 => u8, i; narrow_u8(a) = a[i % $lanes] as u8; }
        lanewise! { $inline, u32 => u16, i; narrow_u16(a) = a[i % $lanes] as u16; }
        lanewise! { inline(never), i32 => u8, i;
            narrow_four(a, b, c, d, floor, base) = {
                let above = [&a, &b, &c, &d][i / $lanes][i % $lanes].saturating_sub(floor[0] >> 16);
                (above.clamp(0, 255) as u8).wrapping_add(base[0] as u8)
            };
        }

        #[$inline]
        fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]) {
            let before = *rows;
            for (row, lanes) in rows[..$lanes].iter_mut().enumerate() {
                let column: [f32; $lanes] = std::array::from_fn(|column| before[column].0[row / 4][row % 4]);
                *lanes = bytemuck::must_cast(column);
            }
        }
    };
}
