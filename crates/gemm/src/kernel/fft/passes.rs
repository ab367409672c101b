//! Runs the passes of some transforms.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Routine, Simd};

use super::butterfly::{Complex, small_dft};
use super::twiddles::{Pass, Passes};
use crate::kernel::bounds::assert_holds;
use crate::kernel::marks::{LEAST_MARK, first_lanes, reaches};

/// Where the points of some transforms lie. Each has a real and an imaginary *part*, and each part has the channels
/// side by side, padded to whole vectors.
pub struct Points<'a> {
    pub words: &'a mut [f32],
    /// The words from transform to transform, from point to point, and from part to part.
    pub pitch: usize,
    pub stride: usize,
    pub gap: usize,
}

/// Points whose slice has been checked.
#[derive(Clone, Copy)]
struct Checked<'a> {
    start: CursorMut<'a, f32>,
    pitch: usize,
    stride: usize,
    gap: usize,
}

/// `count` transforms for each of `channels` channels.
#[derive(Clone, Copy)]
pub struct Fft<'a> {
    pub cpu: Cpu,
    pub passes: &'a Passes,
    /// Which part of a longer transform they are, if they are one.
    pub part: usize,
    pub count: usize,
    pub channels: usize,
}

impl Fft<'_> {
    #[inline]
    fn padded(&self) -> usize {
        (self.channels.saturating_sub(1) | (self.cpu.lanes - 1)).saturating_add(1)
    }

    #[inline]
    fn checked<'a>(&self, Points { words, pitch, stride, gap }: Points<'a>, parts: usize) -> Checked<'a> {
        assert_holds(words.len(), [self.count, self.passes.points(), parts], [pitch, stride, gap], self.padded());
        Checked { start: words.into(), pitch, stride, gap }
    }

    /// Transforms in place.
    pub fn forward(&self, points: Points<'_>) {
        let points = self.checked(points, 2);
        self.passes.list.iter().for_each(|pass| self.pass::<false>(pass, points, points, Extra::None));
    }

    /// The way back, without scaling.
    pub fn inverse(&self, points: Points<'_>) {
        let points = self.checked(points, 2);
        self.passes.list.iter().rev().for_each(|pass| self.pass::<true>(pass, points, points, Extra::None));
    }

    /// Transforms into other points, which with `negate` get their negated real part as a third. Meanwhile it fetches
    /// what lies `ahead` words after each point.
    pub fn forward_into(&self, from: Points<'_>, to: Points<'_>, negate: bool, ahead: usize) {
        let (mut from, to) = (self.checked(from, 2), self.checked(to, 2 + usize::from(negate)));
        for (index, pass) in self.passes.list.iter().enumerate() {
            let extra = match negate && index + 1 == self.passes.list.len() {
                true => Extra::Negate,
                false if index == 0 => Extra::Fetch(ahead),
                false => Extra::None,
            };
            self.pass::<false>(pass, from, to, extra);
            from = to;
        }
    }

    /// The way back, without scaling. It overwrites `from` too.
    pub fn inverse_into(&self, from: Points<'_>, to: Points<'_>) {
        let (from, to) = (self.checked(from, 2), self.checked(to, 2));
        for (index, pass) in self.passes.list.iter().enumerate().rev() {
            self.pass::<true>(pass, from, if index == 0 { to } else { from }, Extra::None);
        }
    }

    /// Whether any of the points holds a mark.
    pub fn finds_mark(&self, points: Points<'_>) -> bool {
        self.cpu.run(FindMark { fft: self, points: self.checked(points, 2) })
    }

    #[inline]
    fn pass<const INVERSE: bool>(&self, pass: &Pass, from: Checked<'_>, to: Checked<'_>, extra: Extra) {
        let first = if pass.period > pass.blocks { self.part.saturating_mul(pass.blocks) } else { 0 };
        assert!(first <= pass.period.saturating_sub(pass.blocks), "the transform has no such part");
        // Points that follow each other are more channels.
        let dense = from.stride == self.padded() && to.stride == self.padded();
        let [offsets, words] = if dense { [1, pass.span * self.padded()] } else { [pass.span, self.channels] };
        let call = Call { pass, first, count: self.count, offsets, words, from, to, extra };
        match pass.radix {
            2 => self.cpu.run(Butterflies::<2, INVERSE>(&call)),
            3 => self.cpu.run(Butterflies::<3, INVERSE>(&call)),
            4 => self.cpu.run(Butterflies::<4, INVERSE>(&call)),
            5 => self.cpu.run(Butterflies::<5, INVERSE>(&call)),
            6 => self.cpu.run(Butterflies::<6, INVERSE>(&call)),
            _ => self.cpu.run(Butterflies::<8, INVERSE>(&call)),
        }
    }
}

/// What a forward pass does besides.
#[derive(Clone, Copy)]
enum Extra {
    None,
    Fetch(usize),
    Negate,
}

/// One pass between checked points, which may be the same.
#[derive(Clone, Copy)]
struct Call<'a> {
    pass: &'a Pass,
    /// The twiddles of the first block.
    first: usize,
    count: usize,
    /// The butterflies of a block, and the words of each.
    offsets: usize,
    words: usize,
    from: Checked<'a>,
    to: Checked<'a>,
    extra: Extra,
}

struct Butterflies<'a, const RADIX: usize, const INVERSE: bool>(&'a Call<'a>);

impl<const RADIX: usize, const INVERSE: bool> Routine for Butterflies<'_, RADIX, INVERSE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // A copy, which the compiler knows that no store can change.
        let call @ Call { pass, from, to, .. } = &{ *self.0 };
        assert!(pass.radix == RADIX);
        let (steps, all) = ([pass.span * from.stride, pass.span * to.stride], Cursor::from(&pass.twiddles[..]));
        let (blocks, period, has_twiddles) = (pass.blocks, pass.period, !pass.twiddles.is_empty());
        for transform in 0..call.count {
            let (mut source, mut target) =
                (from.start.skip(transform * from.pitch), to.start.skip(transform * to.pitch));
            let mut number = call.first;
            for _ in 0..blocks {
                let twiddles = has_twiddles.then_some(all.skip(number * (RADIX - 1)));
                for offset in 0..call.offsets {
                    let (source, target, mut word) =
                        (source.skip(offset * from.stride), target.skip(offset * to.stride), 0);
                    while word < call.words {
                        // SAFETY: these are a butterfly and a vector of the checked points, and the block's twiddles.
                        unsafe { Self::butterfly(simd, call, [source.skip(word), target.skip(word)], steps, twiddles) };
                        word += S::LANES;
                    }
                }
                (source, target) = (source.skip(RADIX * steps[0]), target.skip(RADIX * steps[1]));
                number = if number + 1 == period { 0 } else { number + 1 };
            }
        }
    }
}

impl<const RADIX: usize, const INVERSE: bool> Butterflies<'_, RADIX, INVERSE> {
    /// Swapping the parts before and after a transform makes it the inverse.
    ///
    /// # Safety
    /// The call's points have a vector at `RADIX` steps from each cursor on, and there are `RADIX - 1` twiddles.
    #[inline(always)]
    unsafe fn butterfly<S: Simd>(
        simd: S,
        call: &Call<'_>,
        [source, target]: [CursorMut<'_, f32>; 2],
        [source_step, target_step]: [usize; 2],
        twiddles: Option<Cursor<'_, [f32; 2]>>,
    ) {
        let mut values = [Complex::<S>(simd.zero(), simd.zero()); 8];
        // SAFETY: passed on from the caller.
        unsafe {
            if !INVERSE && let Extra::Fetch(ahead) = call.extra {
                for index in 0..RADIX {
                    source.skip(ahead).skip(index * source_step).prefetch();
                    source.skip(ahead + call.from.gap).skip(index * source_step).prefetch();
                }
            }
            for index in 0..RADIX {
                let (re, im) = (source.skip(index * source_step), source.skip(call.from.gap).skip(index * source_step));
                let (re, im) = (re.load(simd), im.load(simd));
                values[index] = if INVERSE { Complex(im, re) } else { Complex(re, im) };
            }
            if INVERSE {
                values = small_dft::<S, RADIX>(simd, values);
            }
            if let Some(twiddles) = twiddles {
                for index in 1..RADIX {
                    let twiddle = twiddles.skip(index - 1).cast::<f32>();
                    values[index] = values[index].times(simd, twiddle.read(), twiddle.skip(1).read());
                }
            }
            if !INVERSE {
                values = small_dft::<S, RADIX>(simd, values);
            }
            for index in 0..RADIX {
                let Complex(re, im) = values[index];
                target.skip(index * target_step).write(if INVERSE { im } else { re });
                target.skip(call.to.gap).skip(index * target_step).write(if INVERSE { re } else { im });
            }
            if !INVERSE && let Extra::Negate = call.extra {
                for index in 0..RADIX {
                    let negated = simd.xor(values[index].0, simd.splat(-0.0));
                    target.skip(2 * call.to.gap).skip(index * target_step).write(negated);
                }
            }
        }
    }
}

struct FindMark<'a> {
    fft: &'a Fft<'a>,
    points: Checked<'a>,
}

impl Routine for FindMark<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> bool {
        let (Fft { count, channels, passes, .. }, Checked { start, pitch, stride, gap }) = (*self.fft, self.points);
        // Magnitudes are in the order of their bits, and NaNs come last.
        let (magnitude, mut all) = (simd.splat_i32(i32::MAX), simd.zero());
        for channel in (0..channels).step_by(S::LANES) {
            let mut largest = [simd.zero(); 2];
            for transform in 0..count {
                for point in 0..passes.points() {
                    for part in 0..2 {
                        // SAFETY: this is a vector of the checked points.
                        let value =
                            unsafe { start.skip(transform * pitch + point * stride + part * gap + channel).load(simd) };
                        largest[part] = simd.max_i32(largest[part], simd.and(value, magnitude));
                    }
                }
            }
            all = simd.max_i32(all, first_lanes(simd, simd.max_i32(largest[0], largest[1]), channels - channel));
        }
        reaches::<S>(all, LEAST_MARK)
    }
}
