//! What a survey finds out about one tile of one group.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use conv_pack::cpu::Real;

use crate::exec::tiling::TileRun;
use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::finish::Sums;
use crate::kernel::levels::{Level, Scale, at_level};

/// The most passes after the first. With each, the inputs span at least four octaves less.
pub(super) const MAX_PASSES: usize = 64;

// An output's label is the number of its pass, or one of the following four.

/// The label of an output whose window holds only zeros. It is patched into the first pass.
pub(super) const ZERO: u8 = 0x80;
/// The label of an output whose window holds a NaN. It is patched into the first pass.
pub(super) const GAP: u8 = 0xc0;
/// The label of an output whose window holds an infinity.
pub(super) const INFINITE: u8 = 0x7e;
/// The label of an output that gets plain sums.
pub(super) const PLAIN: u8 = 0x7f;

/// A box that is computed whole has at least this share of plain outputs, unless it is very small.
const DENSE_SHARE: f64 = 0.75;
/// The labels that are counted in one byte: a whole number of vectors, and fewer than 256.
const COUNTED_LABELS: usize = 192;
/// The labels that are tested without a branch between them.
const CHUNK: usize = 16;

/// The pass that an output is finished in.
#[inline(always)]
fn pass_of(label: u8) -> u8 {
    if label >= ZERO { 0 } else { label }
}

/// Which passes and labels a tile needs. A tile that needed no survey has a verdict of all zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Verdict {
    /// The passes after the first, and the highest level that each lets in.
    pub passes: Level,
    pub(super) tops: [Level; MAX_PASSES],
    /// Whether each further pass is in f64 though the layer is in f32. This flag and all below are
    /// 0 or 1.
    pub(super) are_wide: [u8; MAX_PASSES],
    /// Whether the first pass serves no output, apart from the patches.
    pub(super) skips_first: Level,
    /// Whether any output is labelled as a patch, as infinite, and as plain.
    pub(super) has_patches: Level,
    pub(super) has_infinite: Level,
    pub(super) has_plain: Level,
}

impl Verdict {
    pub fn skips_first(&self) -> bool {
        self.skips_first != 0
    }

    pub fn has_patches(&self) -> bool {
        self.has_patches != 0
    }

    pub fn has_infinite(&self) -> bool {
        self.has_infinite != 0
    }

    pub fn has_plain(&self) -> bool {
        self.has_plain != 0
    }

    /// Whether all outputs are finished in the first pass.
    pub fn is_whole(&self) -> bool {
        self.passes == 0 && !self.has_plain() && !self.has_infinite()
    }

    /// Whether a pass after the first is in f64 though the layer is in f32.
    pub fn is_wide(&self, pass: usize) -> bool {
        self.are_wide[..self.passes.into()].get(pass - 1) == Some(&1)
    }

    /// Leaves the outputs of the wide passes to plain sums.
    pub fn drop_wide_passes(&mut self, labels: &mut [u8]) {
        let is_wide = |label: u8| label > 0 && self.is_wide(label.into());
        labels
            .iter_mut()
            .filter(|label| is_wide(**label))
            .for_each(|label| *label = PLAIN);
        self.has_plain = 1;
    }

    /// For a pass after the first: the bound below which inputs enter, the factor that keeps them
    /// in a safe range, and the one that undoes it.
    pub fn sieve<T: Real>(&self, pass: usize) -> [T; 3] {
        let scale = Scale::of(T::IS_DOUBLE);
        let Some(&top) = self.tops[..self.passes.into()].get(pass - 1) else {
            return [0.0, 1.0, 1.0].map(T::nearest);
        };
        if self.is_wide(pass) {
            return [at_level::<f32>(top + 1).into(), 1.0, 1.0].map(T::nearest);
        }
        let reach = 2 * scale.safe_octaves * scale.octave;
        let power = if scale.is_safe(top) {
            scale.one
        } else {
            top / scale.octave * scale.octave
        };
        let power = power.clamp(scale.one - reach, scale.one + reach);
        [top + 1, 2 * scale.one - power, power].map(at_level)
    }
}

/// A label for each output of a tile, or of a part of it.
#[derive(Clone, Copy)]
pub struct Labels<'a> {
    labels: &'a [u8],
    steps: [usize; 3],
    pub extent: [usize; 3],
}

impl<'a> Labels<'a> {
    /// The labels of a single tile, which lie in row-major order.
    pub fn of(tile: &TileRun, labels: &'a [u8]) -> Labels<'a> {
        let extent = tile.outputs.map(|span| span.count);
        Labels {
            labels,
            steps: dense_steps(extent, 1),
            extent,
        }
    }

    pub fn part(&self, part: &[Range<usize>; 3]) -> Labels<'a> {
        let first = offset(part.each_ref().map(|range| range.start), self.steps);
        Labels {
            labels: &self.labels[first..],
            extent: part.each_ref().map(Range::len),
            ..*self
        }
    }

    #[inline]
    fn line(&self, z: usize, y: usize, xs: &Range<usize>) -> &[u8] {
        &self.labels[offset([z, y, 0], self.steps)..][xs.clone()]
    }

    pub(super) fn count(&self, label: u8) -> usize {
        let [depth, height, width] = self.extent;
        let lines = (0..depth).flat_map(|z| (0..height).map(move |y| self.line(z, y, &(0..width))));
        // Counts of one byte fill the vectors as the labels do.
        let in_chunk = |chunk: &[u8]| {
            chunk
                .iter()
                .fold(0_u8, |count, &other| count + u8::from(other == label))
        };
        lines
            .flat_map(|line| line.chunks(COUNTED_LABELS))
            .map(|chunk| usize::from(in_chunk(chunk)))
            .sum()
    }

    /// Copies some columns of the sums of a line's plain outputs into rows that lie `pitch` words
    /// apart.
    pub fn copy_plain<T: Real>(
        &self,
        [z, y]: [usize; 2],
        from: Sums<'_>,
        columns: Range<usize>,
        to: &mut [T],
        pitch: usize,
    ) {
        let words: &[T] = bytemuck::cast_slice(from.words);
        let labels = self.line(z, y, &(0..self.extent[2]));
        for x in (0..labels.len()).filter(|&x| labels[x] == PLAIN) {
            to[x * pitch..][..columns.len()]
                .copy_from_slice(&words[offset([0, z, y, x], from.steps)..][columns.clone()]);
        }
    }

    /// Gives the windows of zeros and the gaps in part of a line their sums: `columns` words,
    /// `step` from pixel to pixel.
    pub fn patch<T: Real>(
        &self,
        [z, y]: [usize; 2],
        xs: &Range<usize>,
        sums: &mut [T],
        step: usize,
        columns: usize,
    ) {
        let patched = |label: u8, sum: T| match label {
            ZERO => T::nearest(0.0),
            GAP => T::nearest(f64::NAN),
            _ => sum,
        };
        let labels = self.line(z, y, xs);
        if step == 1 {
            return sums
                .iter_mut()
                .zip(labels)
                .for_each(|(sum, &label)| *sum = patched(label, *sum));
        }
        for (pixel, &label) in sums
            .chunks_mut(step)
            .zip(labels)
            .filter(|(_, label)| **label >= ZERO)
        {
            pixel[..columns].fill(patched(label, T::default()));
        }
    }

    /// Calls `visit` with the plane, the lines and the pixels of boxes that hold just the outputs
    /// with a label.
    pub(super) fn boxes(
        &self,
        label: u8,
        visit: &mut dyn FnMut(usize, Range<usize>, Range<usize>),
    ) {
        let [depth, height, width] = self.extent;
        (0..depth).for_each(|z| {
            self.boxes_in(label, z, 0..height, &(0..width), &mut |ys, xs| {
                visit(z, ys, xs)
            })
        });
    }

    /// Calls `visit` with boxes that cover the plain outputs within part of a plane, and few
    /// others. It cuts no box of the `least` lines and pixels.
    pub(super) fn cover(
        &self,
        [zs, ys, xs]: [Range<usize>; 3],
        least: [usize; 2],
        visit: &mut dyn FnMut([Range<usize>; 3]),
    ) {
        let mut hull: Option<[Range<usize>; 3]> = None;
        for y in ys {
            let line = self.line(zs.start, y, &xs);
            let first = xs.start + leading(line, |label| label != PLAIN);
            if first < xs.end {
                let end = xs.end - trailing(line, |label| label != PLAIN);
                let [_, ys, xs] = hull.get_or_insert([zs.clone(), y..y, first..end]);
                ys.end = y + 1;
                *xs = xs.start.min(first)..xs.end.max(end);
            }
        }
        let Some(hull) = hull else { return };
        let units = [1, 2].map(|axis| hull[axis].len().div_ceil(least[axis - 1]));
        let area = hull[1].len() * hull[2].len();
        if units == [1, 1] || self.part(&hull).count(PLAIN) as f64 >= DENSE_SHARE * area as f64 {
            return visit(hull);
        }
        let longer = usize::from(units[1] > units[0]);
        let middle = hull[longer + 1].start + units[longer] / 2 * least[longer];
        let mut first = hull.clone();
        let mut second = hull;
        first[longer + 1].end = middle;
        second[longer + 1].start = middle;
        self.cover(first, least, visit);
        self.cover(second, least, visit);
    }

    /// Calls `visit` with the lines and pixels of boxes that hold just one pass's outputs within
    /// part of a plane.
    pub fn boxes_in(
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
            let end = (first + 1..ys.end)
                .find(|&y| self.line(z, y, xs) != line)
                .unwrap_or(ys.end);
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
    let holds = |chunk: &&[u8; CHUNK]| {
        chunk
            .iter()
            .fold(true, |all, &label| all & condition(label))
    };
    let whole = CHUNK * labels.as_chunks().0.iter().take_while(holds).count();
    whole
        + labels[whole..]
            .iter()
            .take_while(|&&label| condition(label))
            .count()
}

/// How many labels at the end meet a condition.
#[inline(always)]
fn trailing(labels: &[u8], condition: impl Fn(u8) -> bool) -> usize {
    let holds = |chunk: &&[u8; CHUNK]| {
        chunk
            .iter()
            .fold(true, |all, &label| all & condition(label))
    };
    let whole = CHUNK * labels.as_rchunks().1.iter().rev().take_while(holds).count();
    whole
        + labels[..labels.len() - whole]
            .iter()
            .rev()
            .take_while(|&&label| condition(label))
            .count()
}
