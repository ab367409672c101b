//! What a survey finds out about one tile of one group.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use conv_pack::cpu::Real;

use crate::kernel::levels::{Level, Scale, at_level};

/// The most passes after the first. With each, the inputs span at least four octaves less.
pub(super) const MAX_PASSES: usize = 64;

/// An output's label is the number of its pass, or one of these: its window holds only zeros, it holds a NaN, or it gets
/// plain sums. The first two are patched into the first pass.
pub(super) const ZERO: u8 = 0x80;
pub(super) const GAP: u8 = 0xc0;
pub const PLAIN: u8 = 0x7f;

/// The pass that an output is finished in.
#[inline(always)]
fn pass_of(label: u8) -> u8 {
    if label >= ZERO { 0 } else { label }
}

/// All zeros is that of a tile which needed no survey.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Verdict {
    /// The passes after the first, and the highest level that each lets in.
    pub passes: Level,
    pub(super) tops: [Level; MAX_PASSES],
    /// Each is 0 or 1: whether any input is not finite, and whether any output is to be patched or summed plainly.
    pub(super) is_spoiled: Level,
    pub(super) has_patches: Level,
    pub(super) has_plain: Level,
}

impl Verdict {
    pub fn has_patches(&self) -> bool {
        self.has_patches != 0
    }

    pub fn has_plain(&self) -> bool {
        self.has_plain != 0
    }

    /// Whether all outputs are finished in the first pass.
    pub fn is_whole(&self) -> bool {
        self.passes == 0 && !self.has_plain()
    }

    /// The same for a transform that lets in what is not finite.
    pub fn is_whole_without_sifting(&self) -> bool {
        self.is_whole() && self.is_spoiled == 0
    }

    /// For a pass after the first: the bound below which inputs enter, the factor that keeps them in a safe range, and
    /// the one that undoes it.
    pub fn sieve<T: Real>(&self, pass: usize) -> [T; 3] {
        let scale = Scale::of(T::IS_DOUBLE);
        let Some(&top) = self.tops[..self.passes.into()].get(pass - 1) else { return [0.0, 1.0, 1.0].map(T::nearest) };
        let reach = 2 * scale.safe_octaves * scale.octave;
        let power = if scale.is_safe(top) { scale.one } else { top / scale.octave * scale.octave };
        let power = power.clamp(scale.one - reach, scale.one + reach);
        [top + 1, 2 * scale.one - power, power].map(at_level)
    }
}

/// A label for each output of a tile, in row-major order.
#[derive(Clone, Copy)]
pub struct Labels<'a> {
    pub labels: &'a [u8],
    pub extent: [usize; 3],
}

impl Labels<'_> {
    #[inline]
    fn line(&self, z: usize, y: usize, xs: &Range<usize>) -> &[u8] {
        &self.labels[(z * self.extent[1] + y) * self.extent[2]..][xs.clone()]
    }

    /// Gives the windows of zeros and the gaps in part of a line their sums: `columns` words, `step` from pixel to pixel.
    pub fn patch<T: Real>(&self, [z, y]: [usize; 2], xs: &Range<usize>, sums: &mut [T], step: usize, columns: usize) {
        let patched = |label: u8, sum: T| match label {
            ZERO => T::nearest(0.0),
            GAP => T::nearest(f64::NAN),
            _ => sum,
        };
        let labels = self.line(z, y, xs);
        if step == 1 {
            return sums.iter_mut().zip(labels).for_each(|(sum, &label)| *sum = patched(label, *sum));
        }
        for (pixel, &label) in sums.chunks_mut(step).zip(labels).filter(|(_, label)| **label >= ZERO) {
            pixel[..columns].fill(patched(label, T::default()));
        }
    }

    /// Calls `visit` with the lines and pixels of boxes that cover one pass's outputs within part of a plane.
    pub fn boxes(
        &self,
        pass: u8,
        z: usize,
        ys: Range<usize>,
        xs: &Range<usize>,
        visit: &mut dyn FnMut(Range<usize>, Range<usize>),
    ) {
        let mut first = ys.start;
        while first < ys.end {
            let line = self.line(z, first, xs);
            let end = (first + 1..ys.end).find(|&y| self.line(z, y, xs) != line).unwrap_or(ys.end);
            let mut x = 0;
            while x < line.len() {
                let is_wanted = pass_of(line[x]) == pass;
                let alike = leading(&line[x..], |label| (pass_of(label) == pass) == is_wanted);
                if is_wanted {
                    visit(first..end, xs.start + x..xs.start + x + alike);
                }
                x += alike;
            }
            first = end;
        }
    }
}

/// How many labels at the start meet a condition. Whole chunks are tested without a branch.
#[inline(always)]
fn leading(labels: &[u8], condition: impl Fn(u8) -> bool) -> usize {
    let holds = |chunk: &&[u8; 16]| chunk.iter().fold(true, |all, &label| all & condition(label));
    let whole = 16 * labels.as_chunks().0.iter().take_while(holds).count();
    whole + labels[whole..].iter().take_while(|&&label| condition(label)).count()
}
