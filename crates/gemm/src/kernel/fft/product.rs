//! The product of spectra where the lanes hold tiles, groups or phases.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Real, Routine, Simd};

use crate::kernel::bounds::assert_holds;

/// For each frequency and filter, the sum over some sources of their spectrum times the conjugate
/// of the weights'.
///
/// ```text
/// slot f + 1     [re: source 0, source 1, ...] [im: ...]     each of `width` words
/// slot f         [re: filter 0, filter 1, ...] [im: ...]     the results
/// weights        [frequency][filter][source][re, im]         each one word for all lanes, `width` words, or twice that
/// ```
///
/// With twice the width, the weights are the diagonals of a matrix that mixes the lanes. Lane `l`
/// of a result gets lane `k` of a source times word `width - 1 - k + l`.
#[derive(Clone, Copy)]
pub struct LaneProduct {
    pub cpu: Cpu,
    pub frequencies: usize,
    pub sources: usize,
    pub filters: usize,
    pub width: usize,
    /// The words from slot to slot.
    pub slot: usize,
    /// The words from the real to the imaginary parts of the sources.
    pub source_gap: usize,
    /// The words from the real to the imaginary parts of the results.
    pub result_gap: usize,
    /// The words of a weight's real part, which its imaginary part follows.
    pub weight_words: usize,
    /// The words from one frequency's weights to the next one's.
    pub frequency_step: usize,
    /// The words from one filter's weights to the next one's.
    pub filter_step: usize,
}

impl LaneProduct {
    pub fn multiply<T: Real>(&self, slots: &mut [T], weights: &[T]) {
        let LaneProduct {
            frequencies,
            sources,
            filters,
            width,
            slot,
            weight_words,
            ..
        } = *self;
        assert!(
            width.is_multiple_of(self.cpu.lanes) && [1, width, 2 * width].contains(&weight_words)
        );
        assert_holds(
            slots.len().saturating_sub(slot),
            [frequencies, 2, sources],
            [slot, self.source_gap, width],
            width,
        );
        assert_holds(
            slots.len(),
            [frequencies, 2, filters],
            [slot, self.result_gap, width],
            width,
        );
        let steps = [self.frequency_step, self.filter_step, 2 * weight_words];
        assert_holds(
            weights.len(),
            [frequencies, filters, sources],
            steps,
            2 * weight_words,
        );
        let call = Checked {
            product: *self,
            slots: slots.into(),
            weights: weights.into(),
        };
        match weight_words {
            1 => self.cpu.run(Multiply::<T, true>(call)),
            _ if weight_words > width => self.cpu.run(Mix(call)),
            _ => self.cpu.run(Multiply::<T, false>(call)),
        }
    }
}

/// The arguments of [`LaneProduct::multiply`], checked.
struct Checked<'a, T> {
    product: LaneProduct,
    slots: CursorMut<'a, T>,
    weights: Cursor<'a, T>,
}

/// The product lane by lane. With `BROADCAST`, all lanes share each weight.
struct Multiply<'a, T, const BROADCAST: bool>(Checked<'a, T>);

impl<T: Real, const BROADCAST: bool> Routine for Multiply<'_, T, BROADCAST> {
    type Real = T;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let call = &self.0;
        let LaneProduct {
            frequencies,
            sources,
            filters,
            width,
            slot,
            frequency_step,
            filter_step,
            ..
        } = call.product;
        // The commonest case needs only one loop.
        if BROADCAST && (sources, filters, width) == (1, 1, S::LANES) {
            for frequency in 0..frequencies {
                let to = call.slots.skip(frequency * slot);
                let weights = call.weights.skip(frequency * frequency_step);
                // SAFETY: the slots and the weights have this frequency.
                unsafe { Self::sum(simd, &call.product, 1, to.skip(slot), weights, to) };
            }
            return;
        }
        for frequency in 0..frequencies {
            for filter in 0..filters {
                let to = call.slots.skip(frequency * slot);
                let mut word = 0;
                let weights = call
                    .weights
                    .skip(frequency * frequency_step + filter * filter_step);
                while word < width {
                    let weights = weights.skip(if BROADCAST { 0 } else { word });
                    // SAFETY: the slots and the weights have this frequency, filter and vector.
                    unsafe {
                        Self::sum(
                            simd,
                            &call.product,
                            sources,
                            to.skip(slot + word),
                            weights,
                            to.skip(filter * width + word),
                        )
                    };
                    word += S::LANES;
                }
            }
        }
    }
}

impl<T: Real, const BROADCAST: bool> Multiply<'_, T, BROADCAST> {
    /// Adds up one vector of results over the sources.
    ///
    /// # Safety
    /// The cursors lie at one vector of the product's first source, of its weights, and of its
    /// result.
    #[inline(always)]
    unsafe fn sum<S: Simd<Real = T>>(
        simd: S,
        &LaneProduct {
            width,
            weight_words,
            source_gap,
            result_gap,
            ..
        }: &LaneProduct,
        sources: usize,
        mut from: CursorMut<'_, T>,
        mut weights: Cursor<'_, T>,
        to: CursorMut<'_, T>,
    ) {
        let mut sums = [simd.zero(); 2];
        // SAFETY: passed on from the caller.
        unsafe {
            for _ in 0..sources {
                let re = from.load(simd);
                let im = from.skip(source_gap).load(simd);
                let (cosine, sine) = match BROADCAST {
                    true => (
                        simd.splat(weights.read()),
                        simd.splat(weights.skip(1).read()),
                    ),
                    false => (weights.load(simd), weights.skip(weight_words).load(simd)),
                };
                sums[0] = simd.mul_add(im, sine, simd.mul_add(re, cosine, sums[0]));
                sums[1] = simd.neg_mul_add(re, sine, simd.mul_add(im, cosine, sums[1]));
                from = from.skip(width);
                weights = weights.skip(2 * weight_words);
            }
            to.write(sums[0]);
            to.skip(result_gap).write(sums[1]);
        }
    }
}

/// The product whose weights mix the lanes.
struct Mix<'a, T>(Checked<'a, T>);

impl<T: Real> Routine for Mix<'_, T> {
    type Real = T;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let call = &self.0;
        let LaneProduct {
            frequencies,
            sources,
            filters,
            width,
            slot,
            frequency_step,
            filter_step,
            ..
        } = call.product;
        let LaneProduct {
            source_gap,
            result_gap,
            ..
        } = call.product;
        for frequency in 0..frequencies {
            for filter in 0..filters {
                for word in (0..width).step_by(S::LANES) {
                    let mut from = call.slots.skip((frequency + 1) * slot);
                    let mut weights = call
                        .weights
                        .skip(frequency * frequency_step + filter * filter_step + word + width - 1);
                    let mut totals = [simd.zero(); 2];
                    // SAFETY: the slots and the weights have this frequency, filter and vector, for
                    // each source.
                    unsafe {
                        for _ in 0..sources {
                            // A sum for each of the four products, so that none waits. Starting
                            // afresh keeps them short.
                            let mut sums = [simd.zero(); 4];
                            for lane in 0..width {
                                let re = simd.splat(from.skip(lane).read());
                                let im = simd.splat(from.skip(source_gap + lane).read());
                                let cosine = weights.skip(lane.wrapping_neg()).load(simd);
                                let sine = weights.skip(2 * width - lane).load(simd);
                                sums[0] = simd.mul_add(re, cosine, sums[0]);
                                sums[1] = simd.mul_add(im, sine, sums[1]);
                                sums[2] = simd.mul_add(im, cosine, sums[2]);
                                sums[3] = simd.mul_add(re, sine, sums[3]);
                            }
                            totals[0] = simd.add(totals[0], simd.add(sums[0], sums[1]));
                            totals[1] = simd.add(totals[1], simd.sub(sums[2], sums[3]));
                            from = from.skip(width);
                            weights = weights.skip(4 * width);
                        }
                        let to = call.slots.skip(frequency * slot + filter * width + word);
                        to.write(totals[0]);
                        to.skip(result_gap).write(totals[1]);
                    }
                }
            }
        }
    }
}
