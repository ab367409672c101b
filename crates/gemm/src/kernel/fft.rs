//! Complex FFTs of 8 to 64 points in two passes. The lanes hold separate transforms, so nothing is shuffled.

use std::f64::consts::TAU;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use conv_pack::cpu::{Cpu, CursorMut, LINE, Routine, Simd};

use super::bounds::assert_holds;

pub const MAX_POINTS: usize = 64;

/// The real parts of the powers of `exp(-2 pi i / 64)`, and the imaginary parts.
static TWIDDLES: LazyLock<[[f32; MAX_POINTS]; 2]> =
    LazyLock::new(|| [0, 1].map(|part| std::array::from_fn(|power| root(MAX_POINTS - power, MAX_POINTS)[part] as f32)));

/// `exp(2 pi i power / points)`, by a series, because `sin` and `cos` may differ in their last bit between hosts.
pub fn root(power: usize, points: usize) -> [f64; 2] {
    let (quarters, rest) = (4 * power / points, 4 * power % points);
    let angle = TAU / 4.0 * rest as f64 / points as f64;
    let step = |[re, im]: [f64; 2], term: u32| [1.0 - im * angle / f64::from(term), re * angle / f64::from(term)];
    (0..quarters % 4).fold((1..24).rev().fold([1.0, 0.0], step), |[re, im], _| [-im, re])
}

#[derive(Clone, Copy)]
struct Complex<S: Simd>(S::Vector, S::Vector);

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

    #[inline(always)]
    fn times(self, simd: S, re: f32, im: f32) -> Self {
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

/// The DFT of the first `RADIX` values, which is 2, 4 or 8.
#[inline(always)]
fn small_dft<S: Simd, const RADIX: usize>(simd: S, mut x: [Complex<S>; 8]) -> [Complex<S>; 8] {
    match RADIX {
        2 => [x[0], x[1]] = x[0].butterfly(simd, x[1]),
        4 => [x[0], x[1], x[2], x[3]] = four_points(simd, [x[0], x[1], x[2], x[3]]),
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

/// Where the points of a transform lie. Each has a few *parts*, such as the real and the imaginary one, and each part
/// has the channels side by side, padded to whole vectors.
pub struct Points<'a> {
    pub words: &'a mut [f32],
    /// The words from point to point, and from part to part.
    pub stride: usize,
    pub gap: usize,
}

/// Complex points whose slice has been checked.
#[derive(Clone, Copy)]
struct Complexes<'a> {
    re: CursorMut<'a, f32>,
    im: CursorMut<'a, f32>,
    stride: usize,
}

impl Complexes<'_> {
    /// Swapping the parts before and after a transform makes it the inverse.
    fn swapped_if(self, swap: bool) -> Self {
        if swap { Complexes { re: self.im, im: self.re, ..self } } else { self }
    }

    #[inline(always)]
    fn skip(self, words: usize) -> Self {
        Complexes { re: self.re.skip(words), im: self.im.skip(words), ..self }
    }

    /// One in `step` points from `point` on, and the channels from `channel` on.
    #[inline(always)]
    fn every(self, step: usize, point: usize, channel: usize) -> Self {
        Complexes { stride: step * self.stride, ..self.skip(point * self.stride + channel) }
    }

    /// # Safety
    /// The point, and the vector at the channel, are among those that were checked.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, point: usize, channel: usize) -> Complex<S> {
        let at = self.skip(point * self.stride + channel);
        // SAFETY: passed on from the caller.
        unsafe { Complex(at.re.load(simd), at.im.load(simd)) }
    }

    /// # Safety
    /// That of [`load`](Self::load).
    #[inline(always)]
    unsafe fn store<S: Simd>(self, point: usize, channel: usize, value: Complex<S>) {
        let at = self.skip(point * self.stride + channel);
        // SAFETY: passed on from the caller.
        unsafe {
            at.re.write(value.0);
            at.im.write(value.1);
        }
    }
}

/// Transforms of `points` points, for each of `channels` channels.
#[derive(Clone, Copy)]
pub struct Fft {
    pub cpu: Cpu,
    pub points: usize,
    pub channels: usize,
}

impl Fft {
    #[inline]
    fn checked<'a>(&self, view: Points<'a>, points: usize, parts: usize) -> Complexes<'a> {
        assert!(self.points.is_power_of_two() && (8..=MAX_POINTS).contains(&self.points));
        let padded = (self.channels.saturating_sub(1) | (self.cpu.lanes - 1)).saturating_add(1);
        assert_holds(view.words.len(), [points, parts], [view.stride, view.gap], padded);
        let re = CursorMut::from(view.words);
        Complexes { re, im: re.skip(view.gap), stride: view.stride }
    }

    #[inline]
    fn transform(&self, from: Complexes<'_>, to: Complexes<'_>, inverse: bool) {
        let (from, to) = (from.swapped_if(inverse), to.swapped_if(inverse));
        self.cpu.run(Transform::<false> { fft: *self, from, to, negated: 0, coming: 0 })
    }

    /// Transforms two real rows, which are the parts of `pair`, at the price of one complex row. The first
    /// `points / 2 + 1` frequencies of each come out doubled, as the four parts of `spectra`. The pair is overwritten.
    pub fn forward_rows(&self, pair: Points<'_>, spectra: Points<'_>) {
        let (gap, joint) = (spectra.gap, self.checked(pair, self.points, 2));
        let first = self.checked(spectra, self.points / 2 + 1, 4);
        self.transform(joint, joint, false);
        self.cpu.run(RowPair::<true> { fft: *self, joint, first, gap });
    }

    /// The way back from [`forward_rows`](Self::forward_rows), without scaling.
    pub fn inverse_rows(&self, spectra: Points<'_>, pair: Points<'_>) {
        let (gap, joint) = (spectra.gap, self.checked(pair, self.points, 2));
        let first = self.checked(spectra, self.points / 2 + 1, 4);
        self.cpu.run(RowPair::<false> { fft: *self, joint, first, gap });
        self.transform(joint, joint, true);
    }

    /// Transforms complex points into the three parts `im, re, -im`. Meanwhile it fetches as much memory as it reads,
    /// from `coming` words after the start of `from`.
    pub fn forward(&self, from: Points<'_>, to: Points<'_>, coming: usize) {
        let (negated, from) = (to.gap, self.checked(from, self.points, 2));
        let to = self.checked(to, self.points, 3).swapped_if(true);
        self.cpu.run(Transform::<true> { fft: *self, from, to, negated, coming })
    }

    /// Transforms complex points back, without scaling.
    pub fn inverse(&self, from: Points<'_>, to: Points<'_>) {
        self.transform(self.checked(from, self.points, 2), self.checked(to, self.points, 2), true);
    }
}

/// A forward transform between checked points, which may be the same. With `NEGATE`, the imaginary parts are also
/// stored negated, `negated` words after the real ones.
struct Transform<'a, const NEGATE: bool> {
    fft: Fft,
    from: Complexes<'a>,
    to: Complexes<'a>,
    negated: usize,
    coming: usize,
}

impl<const NEGATE: bool> Routine for Transform<'_, NEGATE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match self.fft.points {
            8 => self.passes::<S, 4, 2>(simd),
            16 => self.passes::<S, 4, 4>(simd),
            32 => self.passes::<S, 4, 8>(simd),
            _ => self.passes::<S, 8, 8>(simd),
        }
    }
}

impl<const NEGATE: bool> Transform<'_, NEGATE> {
    #[inline(always)]
    fn passes<S: Simd, const FIRST: usize, const SECOND: usize>(self, simd: S) {
        assert!(FIRST * SECOND == self.fft.points);
        let (from, to, mut coming) = (self.from, self.to, self.from.re.skip(self.coming));
        let (twiddles, zero) = (&*TWIDDLES, Complex::<S>(simd.zero(), simd.zero()));
        let mut between = [[MaybeUninit::<Complex<S>>::uninit(); SECOND]; FIRST];
        for channel in (0..self.fft.channels).step_by(S::LANES) {
            // Unknown counts keep the outer loops rolled, and so the code within the instruction cache.
            for offset in 0..std::hint::black_box(SECOND).min(SECOND) {
                let (mut values, from) = ([zero; 8], from.every(SECOND, offset, channel));
                for index in 0..FIRST {
                    // SAFETY: this is one of the points.
                    values[index] = unsafe { from.load(simd, index, 0) };
                }
                let values = small_dft::<S, FIRST>(simd, values);
                between[0][offset].write(values[0]);
                for index in 1..FIRST {
                    let power = index * offset * (MAX_POINTS / FIRST / SECOND) % MAX_POINTS;
                    between[index][offset].write(values[index].times(simd, twiddles[0][power], twiddles[1][power]));
                }
            }
            for offset in 0..std::hint::black_box(FIRST).min(FIRST) {
                for _ in 0..if NEGATE { (8 * SECOND * S::LANES).div_ceil(LINE) } else { 0 } {
                    coming.prefetch();
                    coming = coming.skip(LINE / 4);
                }
                let (mut values, to) = ([zero; 8], to.every(FIRST, offset, channel));
                for index in 0..SECOND {
                    // SAFETY: the first pass has filled all of `between`.
                    values[index] = unsafe { between[offset][index].assume_init() };
                }
                let values = small_dft::<S, SECOND>(simd, values);
                for index in 0..SECOND {
                    // SAFETY: this is one of the points, which with `NEGATE` have a third part.
                    unsafe {
                        to.store(index, 0, values[index]);
                        if NEGATE {
                            to.re
                                .skip(self.negated)
                                .skip(index * to.stride)
                                .write(simd.xor(values[index].1, simd.splat(-0.0)));
                        }
                    }
                }
            }
        }
    }
}

/// Converts between the checked spectrum of two real rows that went through one transform, and those of each.
struct RowPair<'a, const SEPARATE: bool> {
    fft: Fft,
    joint: Complexes<'a>,
    /// The second row's parts follow the first's, `gap` apart, and the next pair's follow those.
    first: Complexes<'a>,
    gap: usize,
}

impl<const SEPARATE: bool> Routine for RowPair<'_, SEPARATE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let RowPair { fft: Fft { points, channels, .. }, joint, first, gap } = self;
        let second = first.skip(2 * gap);
        for point in 0..points / 2 + 1 {
            let mirror = (points - point) & (points - 1);
            for word in (4 * gap..8 * gap).step_by(LINE / 4) {
                first.re.skip(point * first.stride + word).prefetch();
            }
            for channel in (0..channels).step_by(S::LANES) {
                // SAFETY: the joint spectrum has all the points, and each row those up to the middle one.
                unsafe {
                    if SEPARATE {
                        let (z, m) = (joint.load(simd, point, channel), joint.load(simd, mirror, channel));
                        first.store::<S>(point, channel, Complex(simd.add(z.0, m.0), simd.sub(z.1, m.1)));
                        second.store::<S>(point, channel, Complex(simd.add(z.1, m.1), simd.sub(m.0, z.0)));
                    } else {
                        let (a, b) = (first.load(simd, point, channel), second.load(simd, point, channel));
                        joint.store::<S>(mirror, channel, Complex(simd.add(a.0, b.1), simd.sub(b.0, a.1)));
                        joint.store::<S>(point, channel, Complex(simd.sub(a.0, b.1), simd.add(a.1, b.0)));
                    }
                }
            }
        }
    }
}
