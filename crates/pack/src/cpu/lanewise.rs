//! The vector operations in plain Rust, for any number of lanes. They are also the definition of each operation.

/// Implements operations on vectors that are read as arrays of `$from`, by the value of element `$at` of the result.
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

/// All of an implementation of `Simd` but its descriptor.
macro_rules! lanewise_simd {
    ($lanes:literal lanes, $inline:meta, fused $fused:literal) => {
        type Vector = [f32; $lanes];
        type Base = Self;

        #[inline(always)]
        unsafe fn assume() -> Self {
            Self
        }

        #[inline(never)]
        fn run<R: Routine>(self, routine: R) -> R::Output {
            routine.run(self)
        }

        #[$inline]
        fn load_bytes(self, from: &[u8]) -> Self::Vector {
            let mut vector = [0.0; $lanes];
            for (index, quarter) in vector.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                *quarter = super::short::load_sixteen(from.get(16 * index..).unwrap_or_default());
            }
            vector
        }

        #[$inline]
        fn store_bytes(self, to: &mut [u8], vector: Self::Vector) {
            for (index, &quarter) in vector.as_chunks::<4>().0.iter().enumerate() {
                super::short::store_sixteen(to.get_mut(16 * index..).unwrap_or_default(), quarter);
            }
        }

        #[$inline]
        fn splat(self, value: f32) -> Self::Vector {
            [value; $lanes]
        }

        lanewise! { $inline, f32 => f32, i;
            add(a, b) = a[i] + b[i];
            sub(a, b) = a[i] - b[i];
            mul(a, b) = a[i] * b[i];
            div(a, b) = a[i] / b[i];
            fused_mul_add(a, b, c) = a[i].mul_add(b[i], c[i]);
            mul_add(a, b, c) = if $fused { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] };
            neg_mul_add(a, b, c) = if $fused { (-a[i]).mul_add(b[i], c[i]) } else { c[i] - a[i] * b[i] };
            max(a, b) = if a[i] > b[i] { a[i] } else { b[i] };
            min(a, b) = if a[i] < b[i] { a[i] } else { b[i] };
            even_then_odd(a, b) = if 2 * i < $lanes { a[2 * i] } else { b[2 * i + 1 - $lanes] };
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
        lanewise! { $inline, f32 => i32, i; round_to_i32(a) = a[i].round_ties_even() as i32; }
        lanewise! { $inline, u8 => u32, i; widen_u8(a) = a[i].into(); }
        lanewise! { $inline, u8 => u16, i; widen_u8_to_u16(a) = a[i].into(); }
        lanewise! { $inline, u16 => u32, i; widen_u16(a) = a[i].into(); }
        // The other conversions of `half` use F16C wherever the CPU has it, even if the system has AVX off.
        lanewise! { $inline, half::f16 => f32, i; widen_f16(a) = a[i].to_f32_const(); }
        lanewise! { $inline, f32 => half::f16, i; narrow_f16(a) = half::f16::from_f32_const(a[i % $lanes]); }
        lanewise! { $inline, u32 => u8, i; narrow_u8(a) = a[i % $lanes] as u8; }
        lanewise! { $inline, u32 => u16, i; narrow_u16(a) = a[i % $lanes] as u16; }
        lanewise! { $inline, i32 => u8, i;
            narrow_four(a, b, c, d, floor, base) = {
                let above = [&a, &b, &c, &d][i / $lanes][i % $lanes].saturating_sub(floor[0] >> 16);
                (above.clamp(0, 255) as u8).wrapping_add(base[0] as u8)
            };
        }

        #[$inline]
        fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]) {
            let before = *rows;
            for (row, lanes) in rows[..$lanes].iter_mut().enumerate() {
                *lanes = std::array::from_fn(|column| before[column][row]);
            }
        }
    };
}
