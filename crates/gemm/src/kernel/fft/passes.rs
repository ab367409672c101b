//! Runs the passes of some transforms.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Routine, Simd};

use super::butterfly::{Complex, Values, small_dft};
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
        self.passes.list.iter().for_each(|pass| self.pass(pass, FORWARD, [points; 2], None));
    }

    /// The way back, without scaling.
    pub fn inverse(&self, points: Points<'_>) {
        let points = self.checked(points, 2);
        self.passes.list.iter().rev().for_each(|pass| self.pass(pass, INVERSE, [points; 2], None));
    }

    /// Transforms into other points, which with `negate` get their negated real part as a third. Meanwhile it fetches
    /// what lies `ahead` words after each point.
    pub fn forward_into(&self, from: Points<'_>, to: Points<'_>, negate: bool, ahead: usize) {
        let (mut from, to) = (self.checked(from, 2), self.checked(to, 2 + usize::from(negate)));
        for (index, pass) in self.passes.list.iter().enumerate() {
            let last = index + 1 == self.passes.list.len();
            self.pass(
                pass,
                if negate && last { NEGATING } else { FORWARD },
                [from, to],
                Some(ahead).filter(|_| index == 0),
            );
            from = to;
        }
    }

    /// The way back, without scaling. It overwrites `from` too, and fetches what lies `ahead` of `to`.
    pub fn inverse_into(&self, from: Points<'_>, to: Points<'_>, ahead: Option<usize>) {
        let (from, to) = (self.checked(from, 2), self.checked(to, 2));
        for (index, pass) in self.passes.list.iter().enumerate().rev() {
            self.pass(pass, INVERSE, [from, if index == 0 { to } else { from }], ahead.filter(|_| index == 0));
        }
    }

    /// Whether any of the points holds a mark.
    pub fn finds_mark(&self, points: Points<'_>) -> bool {
        self.cpu.run(FindMark { fft: self, points: self.checked(points, 2) })
    }

    #[inline]
    fn pass(&self, pass: &Pass, way: u8, [from, to]: [Checked<'_>; 2], ahead: Option<usize>) {
        let first = if pass.period > pass.blocks { self.part.saturating_mul(pass.blocks) } else { 0 };
        assert!(first <= pass.period.saturating_sub(pass.blocks), "the transform has no such part");
        // Points that follow each other are more channels.
        let dense = from.stride == self.padded() && to.stride == self.padded();
        let [offsets, words] = if dense { [1, pass.span * self.padded()] } else { [pass.span, self.channels] };
        let call = Call { pass, first, count: self.count, offsets, words, from, to, ahead };
        macro_rules! in_radix {
            ($way:expr, $twiddled:expr; $($radix:literal)*) => {
                match pass.radix {
                    $($radix => self.cpu.run(Butterflies::<$radix, $way, $twiddled>(&call)),)*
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

/// The ways of a pass. The second also stores the negated real parts.
const FORWARD: u8 = 0;
const NEGATING: u8 = 1;
const INVERSE: u8 = 2;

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
    /// What to fetch meanwhile.
    ahead: Option<usize>,
}

struct Butterflies<'a, const RADIX: usize, const WAY: u8, const TWIDDLED: bool>(&'a Call<'a>);

impl<const RADIX: usize, const WAY: u8, const TWIDDLED: bool> Routine for Butterflies<'_, RADIX, WAY, TWIDDLED> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // A copy, which the compiler knows that no store can change.
        let call @ Call { pass, from, to, .. } = &{ *self.0 };
        // This aligns the stack. Vectors that are spilled across two cache lines are slow to load again.
        std::hint::black_box(&std::mem::MaybeUninit::<S::Vector>::uninit());
        let (steps, all) = ([pass.span * from.stride, pass.span * to.stride], Cursor::from(&pass.twiddles[..]));
        let (blocks, period) = (pass.blocks, pass.period);
        let mut starts = [from.start, to.start];
        for _ in 0..call.count {
            let (mut block, mut number) = (starts, call.first);
            for _ in 0..blocks {
                let (twiddles, mut point) = (all.step(number * (RADIX - 1)), block);
                for _ in 0..call.offsets {
                    let mut word = 0;
                    while word < call.words {
                        let [source, target] = [point[0].step(word), point[1].step(word)];
                        if let Some(ahead) = call.ahead {
                            let (far, step, gap) =
                                if WAY == INVERSE { (target, steps[1], to.gap) } else { (source, steps[0], from.gap) };
                            for index in 0..RADIX {
                                let coming = far.step(ahead + index * step);
                                coming.prefetch();
                                coming.skip(gap).prefetch();
                            }
                        }
                        // SAFETY: these are a butterfly and a vector of the checked points, and the block's twiddles.
                        unsafe {
                            small_dft::<S, RADIX>(
                                simd,
                                Butterfly::<S, WAY, TWIDDLED> { simd, call, source, target, steps, twiddles },
                            )
                        };
                        word += S::LANES;
                    }
                    point = [point[0].step(from.stride), point[1].step(to.stride)];
                }
                block = [block[0].step(RADIX * steps[0]), block[1].step(RADIX * steps[1])];
                number = if number + 1 == period { 0 } else { number + 1 };
            }
            starts = [starts[0].step(from.pitch), starts[1].step(to.pitch)];
        }
    }
}

/// One vector of one butterfly of a call. Swapping the parts before and after a transform makes it the inverse.
struct Butterfly<'a, S, const WAY: u8, const TWIDDLED: bool> {
    simd: S,
    call: &'a Call<'a>,
    source: CursorMut<'a, f32>,
    target: CursorMut<'a, f32>,
    steps: [usize; 2],
    twiddles: Cursor<'a, [f32; 2]>,
}

impl<S: Simd, const WAY: u8, const TWIDDLED: bool> Butterfly<'_, S, WAY, TWIDDLED> {
    /// # Safety
    /// The index is below the radix of the call.
    #[inline(always)]
    unsafe fn twiddled(&self, index: usize, value: Complex<S>) -> Complex<S> {
        if !TWIDDLED || index == 0 {
            return value;
        }
        let twiddle = self.twiddles.skip(index - 1).cast::<f32>();
        // SAFETY: the block has a twiddle for each index but 0.
        unsafe { value.times(self.simd, twiddle.read(), twiddle.skip(1).read()) }
    }
}

impl<S: Simd, const WAY: u8, const TWIDDLED: bool> Values<S> for Butterfly<'_, S, WAY, TWIDDLED> {
    #[inline(always)]
    unsafe fn get(&self, index: usize) -> Complex<S> {
        let at = self.source.step(index * self.steps[0]);
        // SAFETY: this is one of the checked points.
        unsafe {
            let (re, im) = (at.load(self.simd), at.skip(self.call.from.gap).load(self.simd));
            if WAY == INVERSE { Complex(im, re) } else { self.twiddled(index, Complex(re, im)) }
        }
    }

    #[inline(always)]
    unsafe fn set(&self, index: usize, value: Complex<S>) {
        let (at, gap) = (self.target.step(index * self.steps[1]), self.call.to.gap);
        // SAFETY: this is one of the checked points, which have a third part if it is wanted.
        unsafe {
            let Complex(first, second) = if WAY == INVERSE { self.twiddled(index, value) } else { value };
            at.write(if WAY == INVERSE { second } else { first });
            at.skip(gap).write(if WAY == INVERSE { first } else { second });
            if WAY == NEGATING {
                at.skip(2 * gap).write(self.simd.xor(first, self.simd.splat(-0.0)));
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
