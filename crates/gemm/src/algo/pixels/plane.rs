//! The copy of one channel under a block, with its padding and without its stride.
//!
//! ```text
//! input      0 1 2 3 4 5 6 7 8       five taps at stride 2, for three outputs
//! plane      0 2 4 6 8 | 1 3 5 7     two pieces. The taps lie at the offsets 0, 5, 1, 6 and 2
//! ```

use conv_pack::{Axis, Rows, Span, Tensor};

use crate::exec::block::Block;
use crate::exec::input::COPY_FITS;

/// One axis of the plane. Output `o` of a block reads tap `t` at index `o + offsets[t]`.
#[derive(Debug)]
pub struct Unstrided {
    pieces: Vec<Piece>,
    pub offsets: Vec<usize>,
    pub len: usize,
}

/// Positions a stride apart, which lie side by side in the plane.
#[derive(Debug)]
struct Piece {
    first_tap: usize,
    /// How many more there are than outputs.
    beyond: usize,
}

impl Unstrided {
    /// Taps share a piece if they are a whole number of strides apart, and near enough to overlap.
    fn new(axis: &Axis, outputs: usize) -> Unstrided {
        let (period, shift) = (axis.stride / axis.common_step(), axis.dilation / axis.common_step());
        let period = if shift <= outputs { period.min(axis.kernel) } else { axis.kernel };
        let mut unstrided = Unstrided { pieces: Vec::new(), offsets: vec![0; axis.kernel], len: 0 };
        for first_tap in 0..period {
            let taps = (first_tap..axis.kernel).step_by(period);
            let beyond = (taps.len() - 1) * shift;
            taps.enumerate().for_each(|(index, tap)| unstrided.offsets[tap] = unstrided.len + index * shift);
            unstrided.pieces.push(Piece { first_tap, beyond });
            unstrided.len += outputs + beyond;
        }
        unstrided
    }

    /// The index and the input positions of each piece, for `count` outputs from `start` on.
    fn spans(&self, axis: &Axis, start: usize, count: usize) -> impl Iterator<Item = (usize, Span)> {
        self.pieces.iter().map(move |&Piece { first_tap, beyond }| {
            (
                self.offsets[first_tap],
                Span { first: axis.position(start, first_tap), count: count + beyond, step: axis.stride },
            )
        })
    }
}

#[derive(Debug)]
pub struct Plane(pub [Unstrided; 3]);

impl Plane {
    /// For blocks of at most this extent.
    pub fn new(axes: &[Axis; 3], extent: [usize; 4]) -> Plane {
        Plane([0, 1, 2].map(|axis| Unstrided::new(&axes[axis], extent[axis + 1])))
    }

    pub fn words(&self) -> usize {
        self.0.iter().map(|axis| axis.len).product()
    }

    /// The line that each row of the filter meets for a block's first line.
    pub fn lines(&self) -> Vec<usize> {
        let [deep, down, _] = &self.0;
        deep.offsets.iter().flat_map(|z| down.offsets.iter().map(move |y| z * down.len + y)).collect()
    }

    /// Copies one channel for `counts` outputs from the start of a block on.
    pub fn copy(
        &self,
        (tensor, channel): (&Tensor<'_>, usize),
        axes: &[Axis; 3],
        block: &Block,
        counts: [usize; 3],
        to: &mut [f32],
    ) {
        let spans = |axis: usize| self.0[axis].spans(&axes[axis], block.along[axis].start, counts[axis]);
        let positions =
            |axis| spans(axis).flat_map(|(index, span)| (0..span.count).map(move |at| (index + at, span.at(at))));
        for (z_index, z) in positions(0) {
            for (y_index, y) in positions(1) {
                for (x_index, span) in spans(2) {
                    let start = (z_index * self.0[1].len + y_index) * self.0[2].len + x_index;
                    let rows = Rows { data: bytemuck::cast_slice_mut(&mut to[start..]), pitch: 4 };
                    tensor.copy_line(block.images.start, [z, y], span, channel..channel + 1, rows).expect(COPY_FITS);
                }
            }
        }
    }
}
