//! Winograd's transforms along one axis, on vectors in registers.
//!
//! The two [points](Points) of a pair share the even and the odd half of their sums.

use conv_pack::cpu::Simd;

use super::numbers::Number;
use super::points::Points;

/// Every other value from `first` on, weighted by a polynomial whose leading coefficient is 1.
#[inline(always)]
fn weighted<S: Simd, T: Number, const N: usize>(
    simd: S,
    values: &[S::Vector; N],
    first: usize,
    polynomial: [f32; 4],
    degree: usize,
) -> S::Vector {
    let mut sum = values[first + 2 * degree];
    for power in 0..degree {
        sum = T::add_scaled(simd, sum, polynomial[power], values[first + 2 * power]);
    }
    sum
}

/// Transforms a line of inputs.
#[inline(always)]
pub fn forward<S: Simd, T: Number, const N: usize>(
    simd: S,
    inputs: &[S::Vector; N],
) -> [S::Vector; N] {
    if N == 1 {
        return *inputs;
    }
    let points = const { Points::of(N, T::EXACT).pairs };
    let pairs = points.len();
    let polynomials = const { Points::of(N, T::EXACT).polynomials() };
    let mut outputs = [weighted::<S, T, N>(simd, inputs, 0, polynomials[pairs], pairs); N];
    for pair in 0..pairs {
        let even = weighted::<S, T, N>(simd, inputs, 2, polynomials[pair], pairs - 1);
        let odd = weighted::<S, T, N>(simd, inputs, 1, polynomials[pair], pairs - 1);
        outputs[2 * pair + 1] = T::add_scaled(simd, even, points[pair], odd);
        outputs[2 * pair + 2] = T::add_scaled(simd, even, -points[pair], odd);
    }
    outputs[N - 1] = weighted::<S, T, N>(simd, inputs, 1, polynomials[pairs], pairs);
    outputs
}

/// Transforms products back. The first `count` results are the outputs. `count` is at most `MOST`,
/// and equals it if `MOST` is `N - 2`.
#[inline(always)]
pub fn inverse<S: Simd, T: Number, const N: usize, const MOST: usize>(
    simd: S,
    products: &[S::Vector; N],
    count: usize,
) -> [S::Vector; N] {
    /// Ones for the last output, which alone gets the product at infinity.
    static IS_LAST: [i32; 16] = [0, 0, 0, 0, 0, 0, 0, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    if N == 1 {
        return *products;
    }
    let Points { pairs, gains, .. } = const { Points::of(N, T::EXACT) };
    let has_fixed_count = MOST + 2 == N;
    let at_infinity = T::times(simd, gains[N / 2], products[N - 1]);
    let mut outputs = [T::times(simd, gains[0], products[0]); N];
    for output in 1..MOST {
        let is_last = simd.splat_i32(IS_LAST[(8 - count % 8 + output) % 16]);
        outputs[output] = if has_fixed_count {
            at_infinity
        } else {
            simd.and(at_infinity, is_last)
        };
    }
    for pair in 0..pairs.len() {
        let plus = products[2 * pair + 1];
        let minus = products[2 * pair + 2];
        let halves = [T::add(simd, plus, minus), T::sub(simd, plus, minus)];
        let mut power = gains[pair + 1];
        for output in 0..MOST {
            // Only the first output has a term from 0, and only the last one from infinity.
            let is_first_term = has_fixed_count && pair == 0 && output > 0 && output + 1 < MOST;
            outputs[output] = match is_first_term {
                true => T::times(simd, power, halves[output % 2]),
                false => T::add_scaled(simd, outputs[output], power, halves[output % 2]),
            };
            power *= pairs[pair];
        }
    }
    outputs
}
