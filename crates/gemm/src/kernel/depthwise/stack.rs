//! Tall depthwise filters in integers. A lane has only one channel to multiply, so its word is
//! filled with the lines above instead, and one multiplication does two or four lines of the
//! filter.
//!
//! ```text
//! line 0     [x0  ?  ?  ?]       the bytes of one lane, from the lowest
//! line 1     [x1 x0  ?  ?]       `?` meets only weights of zero
//! line 2     [x2 x1 x0  ?]
//! line 3     [x3 x2 x1 x0]
//! ```

use std::ops::Range;

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Routine, Simd};
use conv_pack::{Axis, Span};

use super::image::{Image, within};
use super::lanes::{Lanes, Load};
use crate::kernel::bounds::assert_holds;

/// The size of the word in which a lane's lines are stacked.
pub const STACK_BYTES: usize = 4;

/// The memory that [`stack`] needs for a block of this height and width, with pixels `pitch` bytes
/// apart.
pub fn stack_bytes(axes: &[Axis; 3], height: usize, width: usize, pitch: usize) -> usize {
    let columns = axes[2].window(&(0..width)).count.min(axes[2].input);
    let pixels = axes[1].window(&(0..height)).count.saturating_mul(columns);
    pixels.saturating_add(1).saturating_mul(pitch)
}

/// Copies an image so that each lane of `vectors` has a word of its own, which holds a pixel and
/// those above it.
pub fn stack<'a>(
    cpu: Cpu,
    lanes: &Lanes,
    image: &Image<'_>,
    vectors: &Range<usize>,
    to: &'a mut [u8],
    pitch: usize,
) -> Image<'a> {
    let [_, down, across] = image.axes;
    assert!(image.margins.is_none());
    let lines = down.window(&(0..down.output));
    let columns = across.window(&(0..across.output)).clipped(across.input);
    let (padding, data) = to.split_at_mut(pitch);
    let steps = [0, columns.count.wrapping_mul(pitch), pitch];
    let loaded = lanes.loaded(vectors);
    image.assert_holds(loaded.len());
    if columns.count > 0 {
        let last_column = (columns.first as usize)
            .saturating_add((columns.count - 1).saturating_mul(columns.step));
        assert!(last_column < across.input);
    }
    assert_holds(
        data.len(),
        [1, lines.count, columns.count],
        steps,
        STACK_BYTES * cpu.lanes * vectors.len(),
    );
    for word in padding.chunks_exact_mut(STACK_BYTES) {
        let zero = image.padding[0];
        word.copy_from_slice(&if lanes.stacked == 4 {
            [zero; 4]
        } else {
            [zero, 0, zero, 0]
        });
    }
    for (index, vector) in vectors.clone().enumerate() {
        let Load { start, shift } = lanes.load(vector);
        let from = start.wrapping_sub(loaded.start);
        assert!(from.saturating_add(cpu.lanes) <= loaded.len());
        let to = CursorMut::from(&mut *data).skip(STACK_BYTES * cpu.lanes * index);
        cpu.run(StackVector {
            image,
            lanes,
            lines,
            columns,
            from,
            shift,
            to,
            steps,
        });
    }
    // A stack ends on the filter's last line.
    let pad = -(((down.kernel - 1) % lanes.stacked) as isize);
    let down = Axis {
        input: lines.count,
        kernel: down.kernel.div_ceil(lanes.stacked),
        dilation: lanes.stacked,
        pad,
        ..down
    };
    Image {
        axes: [
            Axis::identity(1),
            down,
            within(&across, columns, 0, across.output),
        ],
        margins: None,
        data,
        steps,
        padding,
    }
}

/// One vector of [`stack`], which has checked that every pixel has it on both sides.
struct StackVector<'a> {
    image: &'a Image<'a>,
    lanes: &'a Lanes,
    lines: Span,
    columns: Span,
    from: usize,
    shift: usize,
    to: CursorMut<'a, u8>,
    steps: [usize; 3],
}

impl Routine for StackVector<'_> {
    type Real = f32;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let StackVector {
            image,
            lanes,
            lines,
            columns,
            steps: [_, line_bytes, pitch],
            ..
        } = self;
        let bits = simd.splat_i32(if lanes.stacked == 4 { 8 } else { 16 });
        let indices = simd.add_i32(simd.load(&lanes.indices), simd.splat_i32(self.shift as i32));
        for line in 0..lines.count {
            let (mut from, step) = match image.line(image.axes[0].position(0, 0), lines.at(line)) {
                Some(start) => {
                    let first = Cursor::from(image.data)
                        .skip(start)
                        .skip((columns.first as usize).wrapping_mul(image.steps[2]));
                    (first, columns.step.wrapping_mul(image.steps[2]))
                }
                None => (Cursor::from(image.padding), 0),
            };
            let above = self.to.skip(line.saturating_sub(1) * line_bytes);
            let to = self.to.skip(line * line_bytes);
            for column in 0..columns.count {
                // SAFETY: the pixel that is read lies in the image or is the padding, and the
                // others lie in the copy.
                unsafe {
                    let own = simd.permute(
                        simd.widen_u8(from.skip(self.from).load_first(simd, S::LANES)),
                        indices,
                    );
                    let above = simd.shift_left(above.skip(column * pitch).load(simd), bits);
                    to.skip(column * pitch).write(simd.or(above, own));
                }
                from = from.skip(step);
            }
        }
    }
}
