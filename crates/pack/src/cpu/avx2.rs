//! AVX2 with FMA and F16C: Intel since Haswell, and AMD since Zen. With AVX-VNNI: since Alder Lake
//! and Zen 5.

use std::arch::is_x86_feature_detected as is_detected;
use std::arch::x86_64::*;
use std::convert::identity;
use std::mem::MaybeUninit;

use bytemuck::cast;

use super::descriptor::{ByteProducts, Descriptor};
use super::short::{read_short, write_short};
use super::simd::{MAX_LANES, Native, Routine, Sealed, Simd};

#[derive(Clone, Copy)]
pub struct Avx2<const DOTS: u8>(());

/// The dot products of integers: those of AVX2, those of AVX-VNNI, or for tests the latter's
/// results by other means.
pub const PAIRS: u8 = 0;
pub const VNNI: u8 = 1;
pub const IMITATED_VNNI: u8 = 2;

entry_point!(Enter, has_avx2, Avx2::<PAIRS>(()), "avx2", "fma", "f16c");
entry_point!(
    EnterVnni,
    has_vnni,
    Avx2::<VNNI>(()),
    "avx2",
    "fma",
    "f16c",
    "avxvnni"
);
entry_point!(
    EnterImitation,
    can_imitate,
    Avx2::<IMITATED_VNNI>(()),
    "avx2",
    "fma",
    "f16c"
);

integer_dots!("avx2", "avxvnni", "{{vex}} ", __m256i, ymm_reg);

#[target_feature(enable = "avx2")]
#[inline]
fn settled(mut vector: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) vector, options(nostack, preserves_flags))
    };
    vector
}

/// `vpdpbusd` as two products of i16: of the even bytes, and of the odd ones.
#[target_feature(enable = "avx2")]
#[inline]
fn imitated_dot_bytes(a: __m256i, b: __m256i, sum: __m256i) -> __m256i {
    let (even_a, even_b) = (_mm256_slli_epi16::<8>(a), _mm256_slli_epi16::<8>(b));
    let sum = dot_i16(
        _mm256_srli_epi16::<8>(even_a),
        _mm256_srai_epi16::<8>(even_b),
        sum,
    );
    dot_i16(_mm256_srli_epi16::<8>(a), _mm256_srai_epi16::<8>(b), sum)
}

impl<const DOTS: u8> Sealed for Avx2<DOTS> {}

impl<const DOTS: u8> Simd for Avx2<DOTS> {
    type Real = f32;
    type Vector = __m256;
    const CPU: Descriptor = Descriptor {
        detect: if DOTS == VNNI { has_vnni } else { has_avx2 },
        lanes: 8,
        word_bytes: 4,
        registers: 16,
        tile_rows: [8, 6, 3, 0],
        panel_vectors: &[2, 3, 1],
        pixel_vectors: 3,
        multiplies_by_lane: false,
        broadcasts_operands: false,
        masks_lanes: false,
        byte_products: if DOTS == PAIRS {
            ByteProducts::SaturatingPairs
        } else {
            ByteProducts::Exact
        },
        has_quick_shorts: true,
        prefers_matrixmultiply: false,
        is_compact: false,
    };

    #[inline(always)]
    fn run<R: Routine>(self, routine: R) -> R::Output {
        // SAFETY: the token proves that the CPU has the features.
        unsafe {
            if const { DOTS == PAIRS } {
                Enter::enter(routine)
            } else if const { DOTS == VNNI } {
                EnterVnni::enter(routine)
            } else {
                EnterImitation::enter(routine)
            }
        }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8]) -> __m256 {
        let start = from.as_ptr();
        // SAFETY: no arm reads more than the slice has.
        unsafe {
            match from.len() {
                32.. => _mm256_loadu_ps(start.cast()),
                16.. => _mm256_set_m128(cast(read_short(&from[16..])), _mm_loadu_ps(start.cast())),
                8 => _mm256_zextps128_ps256(_mm_castsi128_ps(_mm_loadl_epi64(start.cast()))),
                _ => _mm256_zextps128_ps256(cast(read_short(from))),
            }
        }
    }

    #[inline(always)]
    fn store_bytes(self, to: &mut [MaybeUninit<u8>], vector: __m256) {
        // SAFETY: no arm writes more than the slice has.
        unsafe {
            if to.len() >= 32 {
                return _mm256_storeu_ps(to.as_mut_ptr().cast(), vector);
            }
            let mut rest = _mm256_castps256_ps128(vector);
            if to.len() >= 16 {
                _mm_storeu_ps(to.as_mut_ptr().cast(), rest);
                rest = _mm256_extractf128_ps::<1>(vector);
            }
            write_short(to, cast(rest))
        }
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Vector {
        self.splat(f32::from_bits(value as u32))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: the token proves that the CPU has AVX.
        unsafe { _mm256_set1_ps(value) }
    }

    operations! { identity, identity;
        settled(a) = settled(a);
        add(a, b) = _mm256_add_ps(a, b);
        sub(a, b) = _mm256_sub_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b);
        div(a, b) = _mm256_div_ps(a, b);
        mul_add(a, b, c) = _mm256_fmadd_ps(a, b, c);
        neg_mul_add(a, b, c) = _mm256_fnmadd_ps(a, b, c);
        permute(a, indices) = _mm256_permutevar8x32_ps(a, _mm256_castps_si256(indices));
        max(a, b) = _mm256_max_ps(a, b);
        min(a, b) = _mm256_min_ps(a, b);
        less(a, b) = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        even_then_odd(a, b) = {
            let by_halves = _mm256_castps_pd(_mm256_shuffle_ps::<0b11_01_10_00>(a, b));
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0b11_01_10_00>(by_halves))
        };
    }

    operations! { _mm256_castps_si256, identity;
        i32_to_f32(a) = _mm256_cvtepi32_ps(a);
        widen_f16(a) = _mm256_cvtph_ps(_mm256_castsi256_si128(a));
    }

    operations! { identity, _mm256_castsi256_ps;
        round_to_i32(a) = _mm256_cvtps_epi32(a);
        narrow_f16(a) = _mm256_zextsi128_si256(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
    }

    operations! { _mm256_castps_si256, _mm256_castsi256_ps;
        add_i32(a, b) = _mm256_add_epi32(a, b);
        sub_i32(a, b) = _mm256_sub_epi32(a, b);
        mul_i32(a, b) = _mm256_mullo_epi32(a, b);
        max_i32(a, b) = _mm256_max_epi32(a, b);
        min_i32(a, b) = _mm256_min_epi32(a, b);
        add_i16(a, b) = _mm256_add_epi16(a, b);
        sub_i16(a, b) = _mm256_sub_epi16(a, b);
        mul_i16(a, b) = _mm256_mullo_epi16(a, b);
        and(a, b) = _mm256_and_si256(a, b);
        or(a, b) = _mm256_or_si256(a, b);
        xor(a, b) = _mm256_xor_si256(a, b);
        shift_left(a, bits) = _mm256_sllv_epi32(a, bits);
        shift_right(a, bits) = _mm256_srlv_epi32(a, bits);
        shift_right_signed(a, bits) = _mm256_srav_epi32(a, bits);
        dot_i16(a, b, sum) = if DOTS == VNNI { vnni_dot_i16(a, b, sum) } else { dot_i16(a, b, sum) };
        dot_bytes(a, b, sum) = match DOTS {
            PAIRS => dot_byte_pairs(a, b, _mm256_set1_epi16(1), sum),
            VNNI => _mm256_dpbusd_avx_epi32(sum, a, b),
            _ => imitated_dot_bytes(a, b, sum),
        };
        widen_u8(a) = _mm256_cvtepu8_epi32(_mm256_castsi256_si128(a));
        widen_u8_to_u16(a) = _mm256_cvtepu8_epi16(_mm256_castsi256_si128(a));
        widen_u16(a) = _mm256_cvtepu16_epi32(_mm256_castsi256_si128(a));
        narrow_u8(a) = {
            let by_halves = _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0c_08_04_00));
            _mm256_permutevar8x32_epi32(by_halves, _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0))
        };
        narrow_four(a, b, c, d, floor, base) = {
            let ab = _mm256_subs_epi16(_mm256_packs_epi32(a, b), floor);
            let cd = _mm256_subs_epi16(_mm256_packs_epi32(c, d), floor);
            let by_halves = _mm256_add_epi8(_mm256_packus_epi16(ab, cd), base);
            _mm256_permutevar8x32_epi32(by_halves, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        };
        narrow_u16(a) = {
            let by_halves = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            _mm256_permute4x64_epi64::<0b10_00_10_00>(by_halves)
        };
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m256; MAX_LANES]) {
        let mut mixed = *rows;
        // SAFETY: the token proves that the CPU has AVX.
        unsafe {
            for at in [0, 4] {
                let [a, b, c, d] = [rows[at], rows[at + 1], rows[at + 2], rows[at + 3]];
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                mixed[at] = _mm256_shuffle_ps::<0x44>(ab_low, cd_low);
                mixed[at + 1] = _mm256_shuffle_ps::<0xee>(ab_low, cd_low);
                mixed[at + 2] = _mm256_shuffle_ps::<0x44>(ab_high, cd_high);
                mixed[at + 3] = _mm256_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for at in 0..4 {
                rows[at] = _mm256_permute2f128_ps::<0x20>(mixed[at], mixed[at + 4]);
                rows[at + 4] = _mm256_permute2f128_ps::<0x31>(mixed[at], mixed[at + 4]);
            }
        }
    }
}

impl<const DOTS: u8> Native for Avx2<DOTS> {
    type Base = Avx2<PAIRS>;
    type Unfused = Self;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Avx2(())
    }

    #[inline(always)]
    fn splat_f64(self, value: f64) -> Self::Vector {
        // SAFETY: the token proves that the CPU has AVX.
        unsafe { _mm256_castpd_ps(_mm256_set1_pd(value)) }
    }

    operations! { _mm256_castps_pd, _mm256_castpd_ps;
        add_f64(a, b) = _mm256_add_pd(a, b);
        sub_f64(a, b) = _mm256_sub_pd(a, b);
        mul_f64(a, b) = _mm256_mul_pd(a, b);
        div_f64(a, b) = _mm256_div_pd(a, b);
        mul_add_f64(a, b, c) = _mm256_fmadd_pd(a, b, c);
        neg_mul_add_f64(a, b, c) = _mm256_fnmadd_pd(a, b, c);
        max_f64(a, b) = _mm256_max_pd(a, b);
        min_f64(a, b) = _mm256_min_pd(a, b);
        less_f64(a, b) = _mm256_cmp_pd::<_CMP_LT_OQ>(a, b);
        into_exponent_f64(a) = _mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(a)));
        even_then_odd_f64(a, b) = _mm256_permute4x64_pd::<0b11_01_10_00>(_mm256_shuffle_pd::<0b1010>(a, b));
        zip_low_f64(a, b) = _mm256_permute2f128_pd::<0x20>(_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b));
        zip_high_f64(a, b) = _mm256_permute2f128_pd::<0x31>(_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b));
    }
}
