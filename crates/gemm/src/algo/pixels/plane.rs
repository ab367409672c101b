//! The copy of one channel under a block, with its padding and without its stride.
//!
//! ```text
//! input      0 1 2 3 4 5 6 7 8       five taps at stride 2, for three outputs
//! plane      0 2 4 6 8 | 1 3 5 7     two stretches. The taps lie at the offsets 0, 5, 1, 6 and 2
//! ```

use conv_pack::{Axis, Rows, Span, Tensor};

use crate::exec::input::COPY_FITS;
use crate::kernel::pixels::{FilterRow, Stencil};

/// One axis of the plane. Output `o` of a block reads tap `t` at index `o + offsets[t]`.
#[derive(Debug)]
pub struct Unstrided {
    stretches: Vec<Stretch>,
    offsets: Vec<usize>,
    len: usize,
    pub stride: usize,
    dilation: usize,
}

/// Positions a stride apart, which lie side by side in the plane.
#[derive(Debug)]
struct Stretch {
    first_tap: usize,
    /// How many more positions the stretch has than there are outputs.
    beyond: usize,
}

impl Unstrided {
    /// Taps share a stretch if they are a whole number of strides apart, and near enough to
    /// overlap. They lie in the same order either way, which is the order that they are added in.
    fn new(axis: &Axis, outputs: usize) -> Unstrided {
        // Every `period`th tap lies a whole number of strides further on, and that number is
        // `shift`.
        let period = (axis.stride / axis.common_step()).min(axis.kernel);
        let shift = axis.dilation / axis.common_step();
        let together = if shift <= outputs { axis.kernel } else { 1 };
        let mut unstrided = Unstrided {
            stretches: Vec::new(),
            offsets: vec![0; axis.kernel],
            len: 0,
            stride: axis.stride,
            dilation: axis.dilation,
        };
        for first_tap in
            (0..period).flat_map(|phase| (phase..axis.kernel).step_by(period).step_by(together))
        {
            let taps = (first_tap..axis.kernel).step_by(period).take(together);
            let beyond = (taps.len() - 1) * shift;
            taps.enumerate()
                .for_each(|(index, tap)| unstrided.offsets[tap] = unstrided.len + index * shift);
            unstrided.stretches.push(Stretch { first_tap, beyond });
            unstrided.len += outputs + beyond;
        }
        unstrided
    }

    /// The index and the input positions of each stretch, for `count` outputs whose first tap lies
    /// at `first`.
    fn spans(&self, first: isize, count: usize) -> impl Iterator<Item = (usize, Span)> {
        self.stretches
            .iter()
            .map(move |&Stretch { first_tap, beyond }| {
                let first = first.wrapping_add_unsigned(first_tap * self.dilation);
                (
                    self.offsets[first_tap],
                    Span {
                        first,
                        count: count + beyond,
                        step: self.stride,
                    },
                )
            })
    }
}

#[derive(Debug)]
pub struct Plane(pub [Unstrided; 3]);

impl Plane {
    /// The plane for blocks of at most this extent.
    pub fn new(axes: &[Axis; 3], extent: [usize; 4]) -> Plane {
        Plane([0, 1, 2].map(|axis| Unstrided::new(&axes[axis], extent[axis + 1])))
    }

    pub fn words(&self) -> usize {
        self.0.iter().map(|axis| axis.len).product()
    }

    /// Where the first `taps` of a piece lie, in the plane and in the weights of a whole piece.
    pub fn stencil(
        &self,
        tile_filters: usize,
        fold: Option<usize>,
        taps: [usize; 3],
        piece: [usize; 3],
    ) -> Stencil {
        let [deep, down, across] = &self.0;
        let row = |z: usize, y: usize| FilterRow {
            plane: (deep.offsets[z] * down.len + down.offsets[y]) * across.len,
            weights: (z * piece[1] + y) * piece[2],
        };
        let rows: Vec<_> = (0..taps[0] * taps[1])
            .map(|line| row(line / taps[1], line % taps[1]))
            .collect();
        let columns = across.offsets[..taps[2]].to_vec();
        Stencil::new(
            tile_filters,
            &rows,
            columns,
            fold.unwrap_or(across.len),
            piece.iter().product(),
        )
    }

    /// Copies one channel of an image for `counts` outputs, whose first tap lies at `first`.
    pub fn copy(
        &self,
        tensor: &Tensor<'_>,
        image: usize,
        channel: usize,
        first: [isize; 3],
        counts: [usize; 3],
        to: &mut [u8],
    ) {
        let word_bytes = tensor.conversion.operand_bytes();
        let spans = |axis: usize| self.0[axis].spans(first[axis], counts[axis]);
        let planes = spans(0)
            .flat_map(|(index, span)| (0..span.count).map(move |at| (index + at, span.at(at))));
        for (z_index, z) in planes {
            for (y_index, ys) in spans(1) {
                for (x_index, xs) in spans(2) {
                    let start = (z_index * self.0[1].len + y_index) * self.0[2].len + x_index;
                    let rows = Rows {
                        data: &mut to[start * word_bytes..],
                        pitch: word_bytes * self.0[2].len,
                    };
                    tensor
                        .copy_plane([image, channel], z, [ys, xs], rows)
                        .expect(COPY_FITS);
                }
            }
        }
    }
}
