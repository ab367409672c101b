//! DFTs of 2 to 8 points in registers.

use std::f64::consts::FRAC_1_SQRT_2;

use conv_pack::cpu::Simd;

#[derive(Clone, Copy)]
pub struct Complex<S: Simd>(pub S::Vector, pub S::Vector);

impl<S: Simd> Complex<S> {
    /// The sum and the difference.
    #[inline(always)]
    fn butterfly(self, simd: S, other: Self) -> [Self; 2] {
        [
            Complex(simd.add(self.0, other.0), simd.add(self.1, other.1)),
            Complex(simd.sub(self.0, other.0), simd.sub(self.1, other.1)),
        ]
    }

    /// The same with `other` times `-i`.
    #[inline(always)]
    fn turned_butterfly(self, simd: S, other: Self) -> [Self; 2] {
        [
            Complex(simd.add(self.0, other.1), simd.sub(self.1, other.0)),
            Complex(simd.sub(self.0, other.1), simd.add(self.1, other.0)),
        ]
    }

    /// The same with `other` times a real factor.
    #[inline(always)]
    fn scaled_butterfly(self, simd: S, factor: f64, other: Self) -> [Self; 2] {
        let factor = simd.constant(factor);
        let sum = Complex(simd.mul_add(factor, other.0, self.0), simd.mul_add(factor, other.1, self.1));
        [sum, Complex(simd.neg_mul_add(factor, other.0, self.0), simd.neg_mul_add(factor, other.1, self.1))]
    }

    #[inline(always)]
    fn settled(self, simd: S) -> Self {
        Complex(simd.settled(self.0), simd.settled(self.1))
    }

    /// `self + factor * other`.
    #[inline(always)]
    fn plus(self, simd: S, factor: f64, other: Self) -> Self {
        Complex(
            simd.mul_add(simd.constant(factor), other.0, self.0),
            simd.mul_add(simd.constant(factor), other.1, self.1),
        )
    }

    #[inline(always)]
    pub fn times(self, simd: S, re: S::Real, im: S::Real) -> Self {
        let (re, im) = (simd.splat(re), simd.splat(im));
        Complex(simd.neg_mul_add(self.1, im, simd.mul(self.0, re)), simd.mul_add(self.0, im, simd.mul(self.1, re)))
    }
}

#[inline(always)]
fn four_points<S: Simd>(simd: S, [a, b, c, d]: [Complex<S>; 4]) -> [Complex<S>; 4] {
    let ([even_sum, even_difference], [odd_sum, odd_difference]) = (a.butterfly(simd, c), b.butterfly(simd, d));
    let ([first, third], [second, fourth]) =
        (even_sum.butterfly(simd, odd_sum), even_difference.turned_butterfly(simd, odd_difference));
    [first, second, third, fourth]
}

/// `middle - i * sine * other`, and `middle + i * sine * other`.
#[inline(always)]
fn mirrored<S: Simd>(simd: S, middle: Complex<S>, sine: f64, other: Complex<S>) -> [Complex<S>; 2] {
    let [first, second] = middle.scaled_butterfly(simd, sine, Complex(other.1, other.0));
    [Complex(first.0, second.1), Complex(second.0, first.1)]
}

#[inline(always)]
fn three_points<S: Simd>(simd: S, [a, b, c]: [Complex<S>; 3]) -> [Complex<S>; 3] {
    let [sum, difference] = b.butterfly(simd, c);
    let [second, third] = mirrored(simd, a.plus(simd, -0.5, sum), 0.866_025_403_784_438_6, difference);
    [a.plus(simd, 1.0, sum), second, third]
}

#[inline(always)]
fn five_points<S: Simd>(simd: S, [a, b, c, d, e]: [Complex<S>; 5]) -> [Complex<S>; 5] {
    // The cosines of a fifth and of two fifths of a turn, the sine of a fifth, and the other sine over that.
    let [near, far] = [0.309_016_994_374_947_45, -0.809_016_994_374_947_5];
    let [sine, ratio] = [0.951_056_516_295_153_5, 0.618_033_988_749_894_9];
    let ([outer, outer_difference], [inner, inner_difference]) = (b.butterfly(simd, e), c.butterfly(simd, d));
    let middle = a.plus(simd, near, outer).plus(simd, far, inner);
    let [second, fifth] = mirrored(simd, middle, sine, outer_difference.plus(simd, ratio, inner_difference));
    let middle = a.plus(simd, far, outer).plus(simd, near, inner);
    let [fourth, third] = mirrored(simd, middle, sine, inner_difference.plus(simd, -ratio, outer_difference));
    [a.plus(simd, 1.0, outer).plus(simd, 1.0, inner), second, third, fourth, fifth]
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
    /// Likewise.
    unsafe fn set(&self, index: usize, value: Complex<S>);
}

/// A DFT of `RADIX` points. It gets each value as late and sets it as early as it can, since 16 registers are few.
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
            let (indices, results) = ($indices, $results);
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
                // Times `1 - i`, and times `1 + i`.
                let first = Complex(simd.add(odd[1].0, odd[1].1), simd.sub(odd[1].1, odd[1].0));
                set!([1, 5], even[1].scaled_butterfly(simd, FRAC_1_SQRT_2, first));
                let third = Complex(simd.sub(odd[3].0, odd[3].1), simd.add(odd[3].0, odd[3].1));
                set!([7, 3], even[3].scaled_butterfly(simd, FRAC_1_SQRT_2, third));
            }
        }
    }
}
