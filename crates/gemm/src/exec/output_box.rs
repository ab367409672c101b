//! Boxes of outputs.

use std::ops::Range;

use conv_pack::{Axis, Span};

/// Some images, and a range of outputs along the depth, the height and the width.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputBox {
    pub images: Range<usize>,
    pub along: [Range<usize>; 3],
}

impl OutputBox {
    #[inline]
    pub fn extent(&self) -> [usize; 4] {
        [
            self.images.len(),
            self.along[0].len(),
            self.along[1].len(),
            self.along[2].len(),
        ]
    }

    pub fn pixels(&self) -> usize {
        self.extent().iter().product()
    }

    /// Some of its lines, counted from the first.
    #[inline]
    pub fn lines(&self, lines: &Range<usize>) -> OutputBox {
        let mut block = self.clone();
        let first = self.along[1].start;
        block.along[1] = first + lines.start..first + lines.end;
        block
    }

    /// The part of the input under it, without the padding.
    #[inline]
    pub fn window(&self, axes: &[Axis; 3]) -> [Span; 3] {
        [0, 1, 2].map(|axis| {
            axes[axis]
                .window(&self.along[axis])
                .clipped(axes[axis].input)
        })
    }
}

/// The largest box within `size` that `fits`, or a single pixel. It shrinks the axis whose extent
/// is largest against its weight. Axes of weight 0 go first, from the outermost.
pub fn largest_box(
    size: [usize; 4],
    weights: [usize; 4],
    fits: impl Fn([usize; 4]) -> bool,
) -> [usize; 4] {
    let mut extent = size;
    while !fits(extent) {
        let excess = |axis: usize| extent[axis] as f64 / weights[axis] as f64;
        let Some(axis) = (0..4)
            .rev()
            .filter(|&axis| extent[axis] > 1)
            .max_by(|&a, &b| excess(a).total_cmp(&excess(b)))
        else {
            break;
        };
        extent[axis] -= (extent[axis] / 8).max(1);
    }
    extent
}

/// Cuts a box of this size into parts of at most `extent`, in row-major order.
pub fn parts(size: [usize; 3], extent: [usize; 3]) -> impl Iterator<Item = [Range<usize>; 3]> {
    let mut next = (!size.contains(&0)).then_some([0; 3]);
    std::iter::from_fn(move || {
        let part = next.map(|first| {
            [0, 1, 2]
                .map(|axis| first[axis]..first[axis] + extent[axis].min(size[axis] - first[axis]))
        })?;
        next = (0..3)
            .rfind(|&axis| part[axis].end < size[axis])
            .map(|moved| {
                [0, 1, 2].map(|axis| {
                    if axis < moved {
                        part[axis].start
                    } else {
                        usize::from(axis == moved) * part[axis].end
                    }
                })
            });
        Some(part)
    })
}
