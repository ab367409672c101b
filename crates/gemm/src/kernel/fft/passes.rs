//! Runs the passes of some transforms.

use std::ops::Deref;

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Real, Routine, Simd};

use super::butterfly::{Complex, Values, small_dft};
use super::twiddles::{Pass, Passes};
use crate::kernel::bounds::assert_holds;
use crate::kernel::levels::{Level, first_lanes, highest, louder};

/// Where the points of some transforms lie. Each has a real and an imaginary *part*, and each part
/// has the channels side by side, padded to whole vectors.
pub struct Points<Words> {
    pub words: Words,
    /// The words from transform to transform, from point to point, and from part to part.
    pub pitch: usize,
    pub stride: usize,
    pub gap: usize,
}

/// Points whose slice has been checked.
#[derive(Clone, Copy)]
struct Checked<'a, T, const WRITABLE: bool = true> {
    start: Cursor<'a, T, WRITABLE>,
    pitch: usize,
    stride: usize,
    gap: usize,
}

impl<'a, T: Real> Checked<'a, T> {
    #[inline]
    fn read_only(self) -> Checked<'a, T, false> {
        let Checked {
            start,
            pitch,
            stride,
            gap,
        } = self;
        Checked {
            start: start.read_only(),
            pitch,
            stride,
            gap,
        }
    }
}

/// `count` transforms for each of `channels` channels.
#[derive(Clone, Copy)]
pub struct Fft<'a, T> {
    pub cpu: Cpu,
    pub passes: &'a Passes<T>,
    /// The part of a longer transform that these transforms are, or else 0.
    pub part: usize,
    pub count: usize,
    pub channels: usize,
}

impl<T: Real> Fft<'_, T> {
    #[inline]
    fn padded(&self) -> usize {
        (self.channels.saturating_sub(1) | (self.cpu.lanes - 1)).saturating_add(1)
    }

    #[inline]
    fn checked<'a, Words, const WRITABLE: bool>(
        &self,
        points: Points<Words>,
        parts: usize,
    ) -> Checked<'a, T, WRITABLE>
    where
        Words: Deref<Target = [T]> + Into<Cursor<'a, T, WRITABLE>>,
    {
        let Points {
            words,
            pitch,
            stride,
            gap,
        } = points;
        assert_holds(
            words.len(),
            [self.count, self.passes.points(), parts],
            [pitch, stride, gap],
            self.padded(),
        );
        Checked {
            start: words.into(),
            pitch,
            stride,
            gap,
        }
    }

    /// Transforms in place.
    pub fn forward(&self, points: Points<&mut [T]>) {
        let points = self.checked(points, 2);
        self.passes
            .list
            .iter()
            .for_each(|pass| self.pass(pass, FORWARD, points.read_only(), points, None));
    }

    /// Transforms back in place, without scaling.
    pub fn inverse(&self, points: Points<&mut [T]>) {
        let points = self.checked(points, 2);
        self.passes
            .list
            .iter()
            .rev()
            .for_each(|pass| self.pass(pass, INVERSE, points.read_only(), points, None));
    }

    /// Transforms into other points, which with `negate` get their negated real part as a third.
    /// Meanwhile it fetches what lies `ahead` words after each point.
    pub fn forward_into(
        &self,
        from: Points<&[T]>,
        to: Points<&mut [T]>,
        negate: bool,
        ahead: usize,
    ) {
        let mut from = self.checked(from, 2);
        let to = self.checked(to, 2 + usize::from(negate));
        for (index, pass) in self.passes.list.iter().enumerate() {
            let is_last = index + 1 == self.passes.list.len();
            let way = if negate && is_last { NEGATING } else { FORWARD };
            self.pass(pass, way, from, to, Some(ahead).filter(|_| index == 0));
            from = to.read_only();
        }
    }

    /// Transforms back into other points, without scaling. It overwrites `from` too, and fetches
    /// what lies `ahead` of `to`.
    pub fn inverse_into(&self, from: Points<&mut [T]>, to: Points<&mut [T]>, ahead: Option<usize>) {
        let from = self.checked(from, 2);
        let to = self.checked(to, 2);
        for (index, pass) in self.passes.list.iter().enumerate().rev() {
            let is_last = index == 0;
            self.pass(
                pass,
                INVERSE,
                from.read_only(),
                if is_last { to } else { from },
                ahead.filter(|_| is_last),
            );
        }
    }

    /// Takes the points into a running maximum for each channel, and tells the highest level among
    /// them.
    pub fn measure(&self, points: Points<&mut [T]>, loudest: &mut [T]) -> Level {
        self.cpu.run(Measure {
            fft: self,
            points: self.checked(points, 2),
            loudest,
        })
    }

    /// Multiplies the values of each channel by its factor if they are below its bound in
    /// magnitude, and clears the others.
    pub fn sift(&self, points: Points<&mut [T]>, bounds: &[T], factors: &[T]) {
        self.cpu.run(Sift {
            fft: self,
            points: self.checked(points, 2),
            bounds,
            factors,
        })
    }

    #[inline]
    fn pass(
        &self,
        pass: &Pass<T>,
        way: u8,
        from: Checked<'_, T, false>,
        to: Checked<'_, T>,
        ahead: Option<usize>,
    ) {
        let first = if pass.period > pass.blocks {
            self.part.saturating_mul(pass.blocks)
        } else {
            0
        };
        assert!(
            first <= pass.period.saturating_sub(pass.blocks),
            "the transform has no such part"
        );
        // Points that follow each other are more channels.
        let dense = from.stride == self.padded() && to.stride == self.padded();
        let offsets = if dense { 1 } else { pass.span };
        let words = if dense {
            pass.span * self.padded()
        } else {
            self.channels
        };
        let call = PassCall {
            pass,
            first,
            count: self.count,
            offsets,
            words,
            from,
            to,
            ahead,
        };
        macro_rules! in_radix {
            ($way:expr, $twiddled:expr; $($radix:literal)*) => {
                match pass.radix {
                    $($radix => self.cpu.run(Butterflies::<T, $radix, $way, $twiddled>(&call)),)*
                    radix => unreachable!("no pass has radix {radix}"),
                }
            };
        }
        // A branch within a butterfly would make the compiler spill all its values.
        match (way, pass.all_ones) {
            (FORWARD, true) => in_radix!(FORWARD, false; 2 3 4 5 6 8),
            (FORWARD, false) => in_radix!(FORWARD, true; 2 3 4 5 6 8),
            (INVERSE, true) => in_radix!(INVERSE, false; 2 3 4 5 6 8),
            (INVERSE, false) => in_radix!(INVERSE, true; 2 3 4 5 6 8),
            _ => in_radix!(NEGATING, true; 2 3 4 5 6 8),
        }
    }
}

/// The ways of a pass. `NEGATING` is a forward pass that also stores the negated real parts.
const FORWARD: u8 = 0;
const NEGATING: u8 = 1;
const INVERSE: u8 = 2;

/// One pass between checked points, which may be the same.
#[derive(Clone, Copy)]
struct PassCall<'a, T> {
    pass: &'a Pass<T>,
    /// The twiddles of the first block.
    first: usize,
    count: usize,
    /// The butterflies of a block, and the words of each.
    offsets: usize,
    words: usize,
    from: Checked<'a, T, false>,
    to: Checked<'a, T>,
    /// What to fetch meanwhile.
    ahead: Option<usize>,
}

/// Where a pass reads, and where it writes.
#[derive(Clone, Copy)]
struct Ends<'a, T> {
    source: Cursor<'a, T>,
    target: CursorMut<'a, T>,
}

impl<T: Real> Ends<'_, T> {
    #[inline(always)]
    fn step(self, source: usize, target: usize) -> Self {
        Ends {
            source: self.source.step(source),
            target: self.target.step(target),
        }
    }
}

struct Butterflies<'a, T, const RADIX: usize, const WAY: u8, const TWIDDLED: bool>(
    &'a PassCall<'a, T>,
);

impl<T: Real, const RADIX: usize, const WAY: u8, const TWIDDLED: bool> Routine
    for Butterflies<'_, T, RADIX, WAY, TWIDDLED>
{
    type Real = T;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        if const { S::CPU.is_compact && !TWIDDLED } {
            // Twiddles of 1 change no value.
            return simd.run(Butterflies::<T, RADIX, WAY, true>(self.0));
        }
        // The compiler knows that no store can change this local copy.
        let call @ PassCall { pass, from, to, .. } = &{ *self.0 };
        // A vector on the stack makes the compiler align the stack. Vectors that are spilled across
        // two cache lines are slow to load again.
        std::hint::black_box(&std::mem::MaybeUninit::<S::Vector>::uninit());
        let source_step = pass.span * from.stride;
        let target_step = pass.span * to.stride;
        let all_twiddles = Cursor::from(&pass.twiddles[..]);
        let blocks = pass.blocks;
        let period = pass.period;
        let mut starts = Ends {
            source: from.start,
            target: to.start,
        };
        for _ in 0..call.count {
            let mut block = starts;
            let mut number = call.first;
            for _ in 0..blocks {
                let twiddles = all_twiddles.step(number * (RADIX - 1));
                let mut point = block;
                for _ in 0..call.offsets {
                    let mut word = 0;
                    while word < call.words {
                        let Ends { source, target } = point.step(word, word);
                        if let Some(ahead) = call.ahead {
                            let far = if WAY == INVERSE {
                                target.read_only()
                            } else {
                                source
                            };
                            let step = if WAY == INVERSE {
                                target_step
                            } else {
                                source_step
                            };
                            let gap = if WAY == INVERSE { to.gap } else { from.gap };
                            for index in 0..RADIX {
                                let coming = far.step(ahead + index * step);
                                coming.prefetch();
                                coming.skip(gap).prefetch();
                            }
                        }
                        // SAFETY: these are a butterfly and a vector of the checked points, and the
                        // block's twiddles.
                        unsafe {
                            small_dft::<S, RADIX>(
                                simd,
                                Butterfly::<S, WAY, TWIDDLED> {
                                    simd,
                                    call,
                                    source,
                                    target,
                                    source_step,
                                    target_step,
                                    twiddles,
                                },
                            )
                        };
                        word += S::LANES;
                    }
                    point = point.step(from.stride, to.stride);
                }
                block = block.step(RADIX * source_step, RADIX * target_step);
                number = if number + 1 == period { 0 } else { number + 1 };
            }
            starts = starts.step(from.pitch, to.pitch);
        }
    }
}

/// One vector of one butterfly of a call. Swapping the parts before and after a transform makes it
/// the inverse.
struct Butterfly<'a, S: Simd, const WAY: u8, const TWIDDLED: bool> {
    simd: S,
    call: &'a PassCall<'a, S::Real>,
    source: Cursor<'a, S::Real>,
    target: CursorMut<'a, S::Real>,
    /// The words from one of the butterfly's points to the next, on each side.
    source_step: usize,
    target_step: usize,
    twiddles: Cursor<'a, [S::Real; 2]>,
}

impl<S: Simd, const WAY: u8, const TWIDDLED: bool> Butterfly<'_, S, WAY, TWIDDLED> {
    /// # Safety
    /// The index is below the radix of the call.
    #[inline(always)]
    unsafe fn twiddled(&self, index: usize, value: Complex<S>) -> Complex<S> {
        if !TWIDDLED || index == 0 {
            return value;
        }
        let twiddle = self.twiddles.skip(index - 1).cast::<S::Real>();
        // SAFETY: the block has a twiddle for each index but 0.
        unsafe { value.times(self.simd, twiddle.read(), twiddle.skip(1).read()) }
    }
}

impl<S: Simd, const WAY: u8, const TWIDDLED: bool> Values<S> for Butterfly<'_, S, WAY, TWIDDLED> {
    #[inline(always)]
    unsafe fn get(&self, index: usize) -> Complex<S> {
        let at = self.source.step(index * self.source_step);
        // SAFETY: this is one of the checked points.
        unsafe {
            let re = at.load(self.simd);
            let im = at.skip(self.call.from.gap).load(self.simd);
            if WAY == INVERSE {
                Complex { re: im, im: re }
            } else {
                self.twiddled(index, Complex { re, im })
            }
        }
    }

    #[inline(always)]
    unsafe fn set(&self, index: usize, value: Complex<S>) {
        let at = self.target.step(index * self.target_step);
        let gap = self.call.to.gap;
        // SAFETY: this is one of the checked points, which have a third part if it is wanted.
        unsafe {
            let Complex {
                re: first,
                im: second,
            } = if WAY == INVERSE {
                self.twiddled(index, value)
            } else {
                value
            };
            at.write(if WAY == INVERSE { second } else { first });
            at.skip(gap)
                .write(if WAY == INVERSE { first } else { second });
            if WAY == NEGATING {
                at.skip(2 * gap)
                    .write(self.simd.xor(first, self.simd.constant(-0.0)));
            }
        }
    }
}

/// The arguments of [`Fft::measure`], checked.
struct Measure<'a, T> {
    fft: &'a Fft<'a, T>,
    points: Checked<'a, T>,
    loudest: &'a mut [T],
}

impl<T: Real> Routine for Measure<'_, T> {
    type Real = T;
    type Output = Level;
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) -> Level {
        let Fft {
            count,
            channels,
            passes,
            ..
        } = *self.fft;
        let Checked {
            start,
            pitch,
            stride,
            gap,
        } = self.points;
        let mut all = simd.zero();
        for channel in (0..channels).step_by(S::LANES) {
            let mut loudest = [simd.zero(); 2];
            for transform in 0..count {
                for point in 0..passes.points() {
                    for part in 0..2 {
                        let at =
                            start.skip(transform * pitch + point * stride + part * gap + channel);
                        // SAFETY: this is a vector of the checked points.
                        loudest[part] = louder(simd, loudest[part], unsafe { at.load(simd) });
                    }
                }
            }
            let loudest = first_lanes(
                simd,
                louder(simd, loudest[0], loudest[1]),
                channels - channel,
            );
            let running = &mut self.loudest[channel..][..S::LANES];
            simd.store(running, louder(simd, simd.load(running), loudest));
            all = louder(simd, all, loudest);
        }
        highest::<S>(all)
    }
}

/// The arguments of [`Fft::sift`], checked.
struct Sift<'a, T> {
    fft: &'a Fft<'a, T>,
    points: Checked<'a, T>,
    bounds: &'a [T],
    factors: &'a [T],
}

impl<T: Real> Routine for Sift<'_, T> {
    type Real = T;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let Fft {
            count,
            channels,
            passes,
            ..
        } = *self.fft;
        let Checked {
            start,
            pitch,
            stride,
            gap,
        } = self.points;
        let sign = simd.constant(-0.0);
        for channel in (0..channels).step_by(S::LANES) {
            let negated_bounds = simd.or(simd.load(&self.bounds[channel..][..S::LANES]), sign);
            let factors = simd.load(&self.factors[channel..][..S::LANES]);
            for transform in 0..count {
                for point in 0..passes.points() {
                    for part in 0..2 {
                        let at =
                            start.skip(transform * pitch + point * stride + part * gap + channel);
                        // SAFETY: this is a vector of the checked points.
                        unsafe {
                            let values = at.load(simd);
                            let is_kept = simd.less(negated_bounds, simd.or(values, sign));
                            at.write(simd.mul(simd.and(values, is_kept), factors));
                        }
                    }
                }
            }
        }
    }
}
