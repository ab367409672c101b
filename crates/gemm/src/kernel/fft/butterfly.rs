//! DFTs of 2 to 8 points in registers.

use std::f64::consts::FRAC_1_SQRT_2;

use conv_pack::cpu::Simd;

// The sines and cosines of fractions of a turn.
const SIN_THIRD: f64 = 0.866_025_403_784_438_6;
const COS_THIRD: f64 = -0.5;
const SIN_FIFTH: f64 = 0.951_056_516_295_153_5;
const COS_FIFTH: f64 = 0.309_016_994_374_947_45;
const COS_TWO_FIFTHS: f64 = -0.809_016_994_374_947_5;
/// The sine of two fifths of a turn over the sine of one fifth.
const SINE_RATIO: f64 = 0.618_033_988_749_894_9;

/// A complex number in each lane.
#[derive(Clone, Copy)]
pub struct Complex<S: Simd> {
    pub re: S::Vector,
    pub im: S::Vector,
}

impl<S: Simd> Complex<S> {
    /// The sum and the difference.
    #[inline(always)]
    fn butterfly(self, simd: S, other: Self) -> [Self; 2] {
        [
            Complex {
                re: simd.add(self.re, other.re),
                im: simd.add(self.im, other.im),
            },
            Complex {
                re: simd.sub(self.re, other.re),
                im: simd.sub(self.im, other.im),
            },
        ]
    }

    /// The sum and the difference of `self` and `-i * other`.
    #[inline(always)]
    fn turned_butterfly(self, simd: S, other: Self) -> [Self; 2] {
        [
            Complex {
                re: simd.add(self.re, other.im),
                im: simd.sub(self.im, other.re),
            },
            Complex {
                re: simd.sub(self.re, other.im),
                im: simd.add(self.im, other.re),
            },
        ]
    }

    /// The sum and the difference of `self` and `factor * other`.
    #[inline(always)]
    fn scaled_butterfly(self, simd: S, factor: f64, other: Self) -> [Self; 2] {
        let factor = simd.constant(factor);
        let sum = Complex {
            re: simd.mul_add(factor, other.re, self.re),
            im: simd.mul_add(factor, other.im, self.im),
        };
        [
            sum,
            Complex {
                re: simd.neg_mul_add(factor, other.re, self.re),
                im: simd.neg_mul_add(factor, other.im, self.im),
            },
        ]
    }

    #[inline(always)]
    fn settled(self, simd: S) -> Self {
        Complex {
            re: simd.settled(self.re),
            im: simd.settled(self.im),
        }
    }

    /// `self + factor * other`.
    #[inline(always)]
    fn plus(self, simd: S, factor: f64, other: Self) -> Self {
        Complex {
            re: simd.mul_add(simd.constant(factor), other.re, self.re),
            im: simd.mul_add(simd.constant(factor), other.im, self.im),
        }
    }

    #[inline(always)]
    pub fn times(self, simd: S, re: S::Real, im: S::Real) -> Self {
        let re = simd.splat(re);
        let im = simd.splat(im);
        Complex {
            re: simd.neg_mul_add(self.im, im, simd.mul(self.re, re)),
            im: simd.mul_add(self.re, im, simd.mul(self.im, re)),
        }
    }
}

#[inline(always)]
fn four_points<S: Simd>(simd: S, [a, b, c, d]: [Complex<S>; 4]) -> [Complex<S>; 4] {
    let [even_sum, even_difference] = a.butterfly(simd, c);
    let [odd_sum, odd_difference] = b.butterfly(simd, d);
    let [first, third] = even_sum.butterfly(simd, odd_sum);
    let [second, fourth] = even_difference.turned_butterfly(simd, odd_difference);
    [first, second, third, fourth]
}

/// `middle - i * sine * other`, and `middle + i * sine * other`.
#[inline(always)]
fn mirrored<S: Simd>(simd: S, middle: Complex<S>, sine: f64, other: Complex<S>) -> [Complex<S>; 2] {
    let [first, second] = middle.scaled_butterfly(
        simd,
        sine,
        Complex {
            re: other.im,
            im: other.re,
        },
    );
    [
        Complex {
            re: first.re,
            im: second.im,
        },
        Complex {
            re: second.re,
            im: first.im,
        },
    ]
}

#[inline(always)]
fn three_points<S: Simd>(simd: S, [a, b, c]: [Complex<S>; 3]) -> [Complex<S>; 3] {
    let [sum, difference] = b.butterfly(simd, c);
    let [second, third] = mirrored(simd, a.plus(simd, COS_THIRD, sum), SIN_THIRD, difference);
    [a.plus(simd, 1.0, sum), second, third]
}

#[inline(always)]
fn five_points<S: Simd>(simd: S, [a, b, c, d, e]: [Complex<S>; 5]) -> [Complex<S>; 5] {
    let [outer, outer_difference] = b.butterfly(simd, e);
    let [inner, inner_difference] = c.butterfly(simd, d);
    let middle = a
        .plus(simd, COS_FIFTH, outer)
        .plus(simd, COS_TWO_FIFTHS, inner);
    let [second, fifth] = mirrored(
        simd,
        middle,
        SIN_FIFTH,
        outer_difference.plus(simd, SINE_RATIO, inner_difference),
    );
    let middle = a
        .plus(simd, COS_TWO_FIFTHS, outer)
        .plus(simd, COS_FIFTH, inner);
    let [fourth, third] = mirrored(
        simd,
        middle,
        SIN_FIFTH,
        inner_difference.plus(simd, -SINE_RATIO, outer_difference),
    );
    [
        a.plus(simd, 1.0, outer).plus(simd, 1.0, inner),
        second,
        third,
        fourth,
        fifth,
    ]
}

#[inline(always)]
fn settled<S: Simd, const N: usize>(simd: S, mut values: [Complex<S>; N]) -> [Complex<S>; N] {
    for index in 0..N {
        values[index] = values[index].settled(simd);
    }
    values
}

/// Where the values of a DFT come from and go to.
pub trait Values<S: Simd> {
    /// # Safety
    /// The index is below the radix that the values were made for.
    unsafe fn get(&self, index: usize) -> Complex<S>;
    /// # Safety
    /// The index is below the radix that the values were made for.
    unsafe fn set(&self, index: usize, value: Complex<S>);
}

/// A DFT of `RADIX` points. It gets each value as late and sets it as early as it can, since 16
/// registers are few.
///
/// # Safety
/// The values were made for this radix.
#[inline(always)]
pub unsafe fn small_dft<S: Simd, const RADIX: usize>(simd: S, values: impl Values<S>) {
    macro_rules! get {
        ($($index:literal),*) => { [$(values.get($index)),*] };
    }
    macro_rules! set {
        ($indices:expr, $results:expr) => {{
            let indices = $indices;
            let results = $results;
            for at in 0..indices.len() {
                values.set(indices[at], results[at]);
            }
        }};
    }
    // SAFETY: each arm stays below its radix.
    unsafe {
        match RADIX {
            2 => set!([0, 1], values.get(0).butterfly(simd, values.get(1))),
            3 => set!([0, 1, 2], three_points(simd, get![0, 1, 2])),
            4 => set!([0, 1, 2, 3], four_points(simd, get![0, 1, 2, 3])),
            5 => set!([0, 1, 2, 3, 4], five_points(simd, get![0, 1, 2, 3, 4])),
            6 => {
                // Good and Thomas's order needs no twiddles between 3 and 2.
                let even = settled(simd, three_points(simd, get![0, 2, 4]));
                let odd = three_points(simd, get![3, 5, 1]);
                set!([0, 3], even[0].butterfly(simd, odd[0]));
                set!([4, 1], even[1].butterfly(simd, odd[1]));
                set!([2, 5], even[2].butterfly(simd, odd[2]));
            }
            _ => {
                let even = settled(simd, four_points(simd, get![0, 2, 4, 6]));
                let odd = settled(simd, four_points(simd, get![1, 3, 5, 7]));
                set!([0, 4], even[0].butterfly(simd, odd[0]));
                set!([2, 6], even[2].turned_butterfly(simd, odd[2]));
                // `first` is `odd[1]` times `1 - i`, and `third` is `odd[3]` times `1 + i`.
                let first = Complex {
                    re: simd.add(odd[1].re, odd[1].im),
                    im: simd.sub(odd[1].im, odd[1].re),
                };
                set!([1, 5], even[1].scaled_butterfly(simd, FRAC_1_SQRT_2, first));
                let third = Complex {
                    re: simd.sub(odd[3].re, odd[3].im),
                    im: simd.add(odd[3].re, odd[3].im),
                };
                set!([7, 3], even[3].scaled_butterfly(simd, FRAC_1_SQRT_2, third));
            }
        }
    }
}
