//! The arithmetic of ranges and boxes, and the check that kernels make of their slices.

use std::ops::Range;

use bytemuck::Pod;

/// The [`zeros`] hold at least this many words.
pub const ZERO_WORDS: usize = 2048;

/// What is read in place of padding, and of a bias that is not wanted.
#[inline(always)]
pub fn zeros<T: Pod>() -> &'static [T] {
    static ZEROS: [f64; ZERO_WORDS] = [0.0; _];
    bytemuck::must_cast_slice(&ZEROS)
}

/// The words in a slice of any type.
#[inline(always)]
pub(super) fn whole_words<T>(slice: &[T], word_bytes: usize) -> usize {
    size_of_val(slice) >> word_bytes.trailing_zeros()
}

/// Part `index` of `parts` nearly equal parts of `0..len`. The longer ones come first.
#[inline]
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    if parts == 1 {
        return 0..len;
    }
    let size = len / parts;
    let longer = len % parts;
    let start = index * size + index.min(longer);
    start..start + size + usize::from(index < longer)
}

/// The offset of a place in a box. The arithmetic wraps, because a place in the padding may lie
/// anywhere.
#[inline(always)]
pub fn offset<const N: usize>(place: [usize; N], steps: [usize; N]) -> usize {
    (0..N).fold(0, |sum, axis| {
        place[axis].wrapping_mul(steps[axis]).wrapping_add(sum)
    })
}

/// The steps of a row-major box whose last axis has the step `innermost`.
#[inline]
pub fn dense_steps<const N: usize>(extent: [usize; N], innermost: usize) -> [usize; N] {
    let mut steps = [innermost; N];
    for axis in (1..N).rev() {
        steps[axis - 1] = steps[axis] * extent[axis];
    }
    steps
}

/// Panics unless a slice of `len` holds `width` elements at each place of a box.
#[inline(always)]
#[track_caller]
pub(super) fn assert_holds<const N: usize>(
    len: usize,
    extent: [usize; N],
    steps: [usize; N],
    width: usize,
) {
    let reach = |axis: usize| extent[axis].wrapping_sub(1).saturating_mul(steps[axis]);
    let end = (0..N).map(reach).fold(width, usize::saturating_add);
    assert!(
        end <= len || extent.contains(&0),
        "a kernel was given too short a slice"
    );
}
