//! DFTs of 2 to 8 points in registers.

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
    fn scaled_butterfly(self, simd: S, factor: f32, other: Self) -> [Self; 2] {
        let factor = simd.splat(factor);
        let sum = Complex(simd.mul_add(factor, other.0, self.0), simd.mul_add(factor, other.1, self.1));
        [sum, Complex(simd.neg_mul_add(factor, other.0, self.0), simd.neg_mul_add(factor, other.1, self.1))]
    }

    /// `self + factor * other`.
    #[inline(always)]
    fn plus(self, simd: S, factor: f32, other: Self) -> Self {
        Complex(simd.mul_add(simd.splat(factor), other.0, self.0), simd.mul_add(simd.splat(factor), other.1, self.1))
    }

    #[inline(always)]
    pub fn times(self, simd: S, re: f32, im: f32) -> Self {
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
fn mirrored<S: Simd>(simd: S, middle: Complex<S>, sine: f32, other: Complex<S>) -> [Complex<S>; 2] {
    let [first, second] = middle.scaled_butterfly(simd, sine, Complex(other.1, other.0));
    [Complex(first.0, second.1), Complex(second.0, first.1)]
}

#[inline(always)]
fn three_points<S: Simd>(simd: S, [a, b, c]: [Complex<S>; 3]) -> [Complex<S>; 3] {
    let [sum, difference] = b.butterfly(simd, c);
    let [second, third] = mirrored(simd, a.plus(simd, -0.5, sum), 0.866_025_4, difference);
    [a.plus(simd, 1.0, sum), second, third]
}

#[inline(always)]
fn five_points<S: Simd>(simd: S, [a, b, c, d, e]: [Complex<S>; 5]) -> [Complex<S>; 5] {
    // The cosines of a fifth and of two fifths of a turn, the sine of a fifth, and the other sine over that.
    let (near, far, sine, ratio) = (0.309_017, -0.809_017, 0.951_056_54, 0.618_034);
    let ([outer, outer_difference], [inner, inner_difference]) = (b.butterfly(simd, e), c.butterfly(simd, d));
    let middle = a.plus(simd, near, outer).plus(simd, far, inner);
    let [second, fifth] = mirrored(simd, middle, sine, outer_difference.plus(simd, ratio, inner_difference));
    let middle = a.plus(simd, far, outer).plus(simd, near, inner);
    let [fourth, third] = mirrored(simd, middle, sine, inner_difference.plus(simd, -ratio, outer_difference));
    [a.plus(simd, 1.0, outer).plus(simd, 1.0, inner), second, third, fourth, fifth]
}

/// The DFT of the first `RADIX` values.
#[inline(always)]
pub fn small_dft<S: Simd, const RADIX: usize>(simd: S, mut x: [Complex<S>; 8]) -> [Complex<S>; 8] {
    match RADIX {
        2 => [x[0], x[1]] = x[0].butterfly(simd, x[1]),
        3 => [x[0], x[1], x[2]] = three_points(simd, [x[0], x[1], x[2]]),
        4 => [x[0], x[1], x[2], x[3]] = four_points(simd, [x[0], x[1], x[2], x[3]]),
        5 => [x[0], x[1], x[2], x[3], x[4]] = five_points(simd, [x[0], x[1], x[2], x[3], x[4]]),
        6 => {
            // Good and Thomas's order needs no twiddles between 3 and 2.
            let (even, odd) = (three_points(simd, [x[0], x[2], x[4]]), three_points(simd, [x[3], x[5], x[1]]));
            [x[0], x[3]] = even[0].butterfly(simd, odd[0]);
            [x[4], x[1]] = even[1].butterfly(simd, odd[1]);
            [x[2], x[5]] = even[2].butterfly(simd, odd[2]);
        }
        _ => {
            let (even, odd) =
                (four_points(simd, [x[0], x[2], x[4], x[6]]), four_points(simd, [x[1], x[3], x[5], x[7]]));
            let half_root = std::f32::consts::FRAC_1_SQRT_2;
            // Times `1 - i`, and times `1 + i`.
            let first = Complex(simd.add(odd[1].0, odd[1].1), simd.sub(odd[1].1, odd[1].0));
            let third = Complex(simd.sub(odd[3].0, odd[3].1), simd.add(odd[3].0, odd[3].1));
            [x[0], x[4]] = even[0].butterfly(simd, odd[0]);
            [x[1], x[5]] = even[1].scaled_butterfly(simd, half_root, first);
            [x[2], x[6]] = even[2].turned_butterfly(simd, odd[2]);
            [x[7], x[3]] = even[3].scaled_butterfly(simd, half_root, third);
        }
    }
    x
}
