//! AVX-512 F, BW, DQ and VL, with or without VNNI: Intel's servers since Skylake, and AMD since
//! Zen 4.

use std::arch::is_x86_feature_detected as is_detected;
use std::arch::x86_64::*;
use std::convert::identity;
use std::mem::MaybeUninit;

use super::descriptor::{ByteProducts, Descriptor};
use super::simd::{MAX_LANES, MAX_SCATTER_STEP, Native, Routine, Sealed, Simd};

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool>(());

entry_point!(
    Enter,
    has_avx512,
    Avx512::<false>(()),
    "avx2",
    "fma",
    "f16c",
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl"
);
entry_point!(
    EnterVnni,
    has_vnni,
    Avx512::<true>(()),
    "avx2",
    "fma",
    "f16c",
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl",
    "avx512vnni"
);

integer_dots!("avx512bw", "avx512vnni", "", __m512i, zmm_reg);

/// Hides a constant. The optimiser rewrites shuffles whose indices it knows into three times as
/// many.
#[target_feature(enable = "avx512f")]
#[inline]
fn opaque(mut indices: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(zmm_reg) indices, options(pure, nomem, nostack, preserves_flags))
    };
    indices
}

/// One store of words that lie a step apart.
struct Spread {
    /// The word that each lane gets.
    sources: [u32; MAX_LANES],
    /// The lanes that get a word.
    mask: u16,
    /// The number of words that are stored.
    words: usize,
}

/// The spread for each step, from 1 on.
static SPREADS: [Spread; MAX_SCATTER_STEP] = {
    let mut spreads = [const {
        Spread {
            sources: [0; MAX_LANES],
            mask: 0,
            words: 0,
        }
    }; _];
    let mut step = 1;
    while step <= MAX_SCATTER_STEP {
        let spread = &mut spreads[step - 1];
        while spread.words * step < MAX_LANES {
            spread.sources[spread.words * step] = spread.words as u32;
            spread.mask |= 1 << (spread.words * step);
            spread.words += 1;
        }
        step += 1;
    }
    spreads
};

#[inline(always)]
fn first_bits(count: usize) -> u64 {
    !u64::MAX.unbounded_shl(count as u32)
}

impl<const VNNI: bool> Sealed for Avx512<VNNI> {}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Real = f32;
    type Vector = __m512;
    const CPU: Descriptor = Descriptor {
        detect: if VNNI { has_vnni } else { has_avx512 },
        lanes: 16,
        word_bytes: 4,
        registers: 32,
        // Six rows of four vectors run at peak, and narrower tiles gain from eight.
        tile_rows: [8, 8, 8, 6],
        panel_vectors: &[4, 3, 2, 1],
        pixel_vectors: 4,
        multiplies_by_lane: false,
        broadcasts_operands: true,
        masks_lanes: true,
        byte_products: if VNNI {
            ByteProducts::Exact
        } else {
            ByteProducts::SaturatingPairs
        },
        has_quick_shorts: VNNI,
        prefers_matrixmultiply: false,
        is_compact: false,
    };

    #[inline(always)]
    fn run<R: Routine>(self, routine: R) -> R::Output {
        // SAFETY: the token proves that the CPU has the features.
        unsafe {
            if VNNI {
                EnterVnni::enter(routine)
            } else {
                Enter::enter(routine)
            }
        }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8]) -> __m512 {
        let start = from.as_ptr();
        // SAFETY: no arm reads more than the slice has. Masked bytes do not fault.
        unsafe {
            match from.len() {
                64.. => _mm512_loadu_ps(start.cast()),
                32 => _mm512_zextps256_ps512(_mm256_loadu_ps(start.cast())),
                16 => _mm512_zextps128_ps512(_mm_loadu_ps(start.cast())),
                count => {
                    _mm512_castsi512_ps(_mm512_maskz_loadu_epi8((1 << count) - 1, start.cast()))
                }
            }
        }
    }

    #[inline(always)]
    fn store_bytes(self, to: &mut [MaybeUninit<u8>], vector: __m512) {
        let start = to.as_mut_ptr();
        // SAFETY: no arm writes more than the slice has. Masked bytes are not touched.
        unsafe {
            match to.len() {
                64.. => _mm512_storeu_ps(start.cast(), vector),
                32 => _mm256_storeu_ps(start.cast(), _mm512_castps512_ps256(vector)),
                16 => _mm_storeu_ps(start.cast(), _mm512_castps512_ps128(vector)),
                count => _mm512_mask_storeu_epi8(
                    start.cast(),
                    (1 << count) - 1,
                    _mm512_castps_si512(vector),
                ),
            }
        }
    }

    #[inline(always)]
    fn load_part(self, from: &[u8]) -> __m512 {
        // SAFETY: the mask has no more words than the slice, and the others do not fault.
        unsafe { _mm512_maskz_loadu_ps(first_bits(from.len() / 4) as u16, from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store_part<T>(self, to: &mut [MaybeUninit<u8>], most: usize, vector: __m512) {
        let start = to.as_mut_ptr();
        let bytes = bytemuck::must_cast(vector);
        let mask = first_bits(to.len());
        // SAFETY: no mask has more than the slice, and the rest is not touched.
        unsafe {
            // A mask of bytes slows a store down even if it is full. A narrow store crosses fewer
            // cache lines.
            match most {
                _ if size_of::<T>() >= 4 => {
                    _mm512_mask_storeu_ps(start.cast(), first_bits(to.len() / 4) as u16, vector)
                }
                16 | 32 | 64 if to.len() == most => self.store_bytes(&mut to[..most], vector),
                ..=16 => {
                    _mm_mask_storeu_epi8(start.cast(), mask as u16, _mm512_castsi512_si128(bytes))
                }
                17..=32 => _mm256_mask_storeu_epi8(
                    start.cast(),
                    mask as u32,
                    _mm512_castsi512_si256(bytes),
                ),
                _ => _mm512_mask_storeu_epi8(start.cast(), mask, bytes),
            }
        }
    }

    #[inline(always)]
    unsafe fn scatter(self, mut to: *mut u8, step: usize, count: usize, vector: __m512) -> bool {
        let Some(Spread {
            sources,
            mask,
            words,
        }) = SPREADS.get(step.wrapping_sub(1))
        else {
            return false;
        };
        let mut done = 0;
        while done < count {
            let spread = self.permute(
                vector,
                self.add_i32(self.load(sources), self.splat_i32(done as i32)),
            );
            // SAFETY: the mask has only the caller's words, and the others are not touched.
            unsafe {
                _mm512_mask_storeu_ps(
                    to.cast(),
                    mask & first_bits((count - done) * step) as u16,
                    spread,
                )
            };
            done += words;
            to = to.wrapping_add(4 * words * step);
        }
        true
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Vector {
        self.splat(f32::from_bits(value as u32))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    operations! { identity, identity;
        add(a, b) = _mm512_add_ps(a, b);
        sub(a, b) = _mm512_sub_ps(a, b);
        mul(a, b) = _mm512_mul_ps(a, b);
        div(a, b) = _mm512_div_ps(a, b);
        mul_add(a, b, c) = _mm512_fmadd_ps(a, b, c);
        neg_mul_add(a, b, c) = _mm512_fnmadd_ps(a, b, c);
        permute(a, indices) = _mm512_permutexvar_ps(_mm512_castps_si512(indices), a);
        max(a, b) = _mm512_max_ps(a, b);
        min(a, b) = _mm512_min_ps(a, b);
        less(a, b) = _mm512_castsi512_ps(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b)));
        even_then_odd(a, b) =
            _mm512_permutex2var_ps(a, _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 17, 19, 21, 23, 25, 27, 29, 31), b);
    }

    operations! { _mm512_castps_si512, identity;
        i32_to_f32(a) = _mm512_cvtepi32_ps(a);
        widen_f16(a) = _mm512_cvtph_ps(_mm512_castsi512_si256(a));
    }

    operations! { identity, _mm512_castsi512_ps;
        round_to_i32(a) = _mm512_cvtps_epi32(a);
        narrow_f16(a) = _mm512_zextsi256_si512(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
    }

    operations! { _mm512_castps_si512, _mm512_castsi512_ps;
        add_i32(a, b) = _mm512_add_epi32(a, b);
        sub_i32(a, b) = _mm512_sub_epi32(a, b);
        mul_i32(a, b) = _mm512_mullo_epi32(a, b);
        max_i32(a, b) = _mm512_max_epi32(a, b);
        min_i32(a, b) = _mm512_min_epi32(a, b);
        add_i16(a, b) = _mm512_add_epi16(a, b);
        sub_i16(a, b) = _mm512_sub_epi16(a, b);
        mul_i16(a, b) = _mm512_mullo_epi16(a, b);
        and(a, b) = _mm512_and_si512(a, b);
        or(a, b) = _mm512_or_si512(a, b);
        xor(a, b) = _mm512_xor_si512(a, b);
        shift_left(a, bits) = _mm512_sllv_epi32(a, bits);
        shift_right(a, bits) = _mm512_srlv_epi32(a, bits);
        shift_right_signed(a, bits) = _mm512_srav_epi32(a, bits);
        dot_i16(a, b, sum) = if VNNI { vnni_dot_i16(a, b, sum) } else { dot_i16(a, b, sum) };
        dot_bytes(a, b, sum) = if VNNI {
            _mm512_dpbusd_epi32(sum, a, b)
        } else {
            dot_byte_pairs(a, b, _mm512_set1_epi16(1), sum)
        };
        widen_u8(a) = _mm512_cvtepu8_epi32(_mm512_castsi512_si128(a));
        widen_u8_to_u16(a) = _mm512_cvtepu8_epi16(_mm512_castsi512_si256(a));
        widen_u16(a) = _mm512_cvtepu16_epi32(_mm512_castsi512_si256(a));
        narrow_u8(a) = _mm512_zextsi128_si512(_mm512_cvtepi32_epi8(a));
        narrow_u16(a) = _mm512_zextsi256_si512(_mm512_cvtepi32_epi16(a));
        narrow_four(a, b, c, d, floor, base) = {
            let ab = _mm512_subs_epi16(_mm512_packs_epi32(a, b), floor);
            let cd = _mm512_subs_epi16(_mm512_packs_epi32(c, d), floor);
            let by_quarters = _mm512_add_epi8(_mm512_packus_epi16(ab, cd), base);
            let in_order = opaque(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
            _mm512_permutexvar_epi32(in_order, by_quarters)
        };
    }

    /// Loads the lines whole, so that the calls for two vectors share their loads.
    #[inline(always)]
    fn zip_bytes(self, [a, b, c]: [&[u8]; 3], vector: usize) -> __m512 {
        let is_single = a.len() == Self::LANES;
        let loaded = [self.load_bytes(a), self.load_bytes(b), self.load_bytes(c)];
        let [a, b, c]: [__m512i; 3] = bytemuck::must_cast(loaded);
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe {
            let [a_half, b_half] = [_mm512_castsi512_si256(a), _mm512_castsi512_si256(b)];
            let (ab, b_start) = match is_single {
                true => (
                    _mm512_castsi256_si512(_mm256_permute2x128_si256::<0x20>(a_half, b_half)),
                    4,
                ),
                false => (_mm512_inserti64x4::<1>(a, b_half), 8),
            };
            let quarters = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
            let starts = _mm512_add_epi32(
                _mm512_setr4_epi32(0, b_start, 16, 16),
                _mm512_set1_epi32(4 * vector as i32),
            );
            let by_quarters =
                _mm512_permutex2var_epi32(ab, opaque(_mm512_add_epi32(starts, quarters)), c);
            let by_lanes = _mm512_set4_epi32(0x0f0b_0703, 0x0e0a_0602, 0x0d09_0501, 0x0c08_0400);
            _mm512_castsi512_ps(_mm512_shuffle_epi8(by_quarters, by_lanes))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m512; MAX_LANES]) {
        let mut mixed = *rows;
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe {
            // Four by four within each quarter of a vector, then the quarters four by four.
            for at in [0, 4, 8, 12] {
                let [a, b, c, d] = [rows[at], rows[at + 1], rows[at + 2], rows[at + 3]];
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                mixed[at] = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                mixed[at + 1] = _mm512_shuffle_ps::<0xee>(ab_low, cd_low);
                mixed[at + 2] = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                mixed[at + 3] = _mm512_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for at in 0..4 {
                let [a, b, c, d] = [mixed[at], mixed[at + 4], mixed[at + 8], mixed[at + 12]];
                let (ab_even, ab_odd) = (
                    _mm512_shuffle_f32x4::<0x88>(a, b),
                    _mm512_shuffle_f32x4::<0xdd>(a, b),
                );
                let (cd_even, cd_odd) = (
                    _mm512_shuffle_f32x4::<0x88>(c, d),
                    _mm512_shuffle_f32x4::<0xdd>(c, d),
                );
                rows[at] = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even);
                rows[at + 4] = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd);
                rows[at + 8] = _mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even);
                rows[at + 12] = _mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd);
            }
        }
    }
}

impl<const VNNI: bool> Native for Avx512<VNNI> {
    type Base = Avx512<false>;
    type Unfused = Self;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Avx512(())
    }

    #[inline(always)]
    fn splat_f64(self, value: f64) -> Self::Vector {
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe { _mm512_castpd_ps(_mm512_set1_pd(value)) }
    }

    operations! { _mm512_castps_pd, _mm512_castpd_ps;
        add_f64(a, b) = _mm512_add_pd(a, b);
        sub_f64(a, b) = _mm512_sub_pd(a, b);
        mul_f64(a, b) = _mm512_mul_pd(a, b);
        div_f64(a, b) = _mm512_div_pd(a, b);
        mul_add_f64(a, b, c) = _mm512_fmadd_pd(a, b, c);
        neg_mul_add_f64(a, b, c) = _mm512_fnmadd_pd(a, b, c);
        max_f64(a, b) = _mm512_max_pd(a, b);
        min_f64(a, b) = _mm512_min_pd(a, b);
        less_f64(a, b) = _mm512_castsi512_pd(_mm512_movm_epi64(_mm512_cmp_pd_mask::<_CMP_LT_OQ>(a, b)));
        into_exponent_f64(a) = _mm512_castsi512_pd(_mm512_slli_epi64::<52>(_mm512_castpd_si512(a)));
        even_then_odd_f64(a, b) = _mm512_permutex2var_pd(a, _mm512_setr_epi64(0, 2, 4, 6, 9, 11, 13, 15), b);
        zip_low_f64(a, b) = _mm512_permutex2var_pd(a, _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), b);
        zip_high_f64(a, b) = _mm512_permutex2var_pd(a, _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15), b);
    }
}
