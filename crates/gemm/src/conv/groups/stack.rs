//! Tall depthwise filters in integers. A lane has only one channel to multiply, so its word is filled with the lines
//! above instead, and one multiplication does two or four lines of the filter.

use std::ops::Range;

use conv_pack::axis::Axis;
use conv_pack::simd::{Routine, Simd};

use super::image::{Image, within};
use super::lanes::Lanes;
use crate::workspace::spread_pitch;

/// Copies an image so that each word holds a pixel in its lowest bits, and then those above it. Each lane has its own.
///
/// As a [`Routine`], it needs what the vectors load to be readable in every pixel, and `to` to have
/// [`bytes`](Self::bytes) for the block at this [`pitch`](Self::pitch).
pub struct Stack<'a> {
    pub image: &'a Image,
    pub lanes: &'a Lanes,
    pub vectors: &'a Range<usize>,
    pub zero: u8,
    pub to: *mut u8,
    pub pitch: usize,
}

impl Stack<'_> {
    /// For a block of this height and width, and a pixel of padding.
    pub fn bytes(axes: &[Axis; 3], [height, width]: [usize; 2], lanes: &Lanes, vectors: usize) -> usize {
        let columns = axes[2].window(&(0..width)).count.min(axes[2].input);
        let pixels = axes[1].window(&(0..height)).count.saturating_mul(columns).saturating_add(1);
        pixels.saturating_mul(Self::pitch(lanes, vectors))
    }

    pub fn pitch(lanes: &Lanes, vectors: usize) -> usize {
        spread_pitch(4 * lanes.lanes * vectors)
    }
}

impl Routine for Stack<'_> {
    type Output = Image;

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) -> Image {
        let Stack { image, lanes, vectors, zero, to: padding, pitch } = self;
        let [deep, down, across] = &image.axes;
        let lines = down.window(&(0..down.output));
        let columns = across.window(&(0..across.output)).clipped(across.input);
        let (bits, line_bytes) = (simd.splat_i32(32 / lanes.stacked as i32), columns.count * pitch);
        let zeros =
            simd.splat_i32(i32::from(zero).wrapping_mul(if lanes.stacked == 4 { 0x0101_0101 } else { 0x1_0001 }));
        // SAFETY: the pixels that are read lie in the image, and those that are written within `bytes`.
        unsafe {
            for (index, vector) in vectors.clone().enumerate() {
                let ([start, shift], to) = (lanes.load(vector), padding.add(4 * S::LANES * index));
                let indices = simd.add_i32(simd.load(lanes.indices.as_ptr()), simd.splat_i32(shift as i32));
                simd.store(to, zeros);
                for line in 0..lines.count {
                    let (mut from, step) = match image.line(deep.origin(0), lines.at(line)) {
                        Some(from) => (
                            from.wrapping_add((columns.first as usize).wrapping_mul(image.pitch)),
                            columns.step.wrapping_mul(image.pitch),
                        ),
                        None => (image.padding, 0),
                    };
                    // What lies above the first line meets only weights of zero.
                    let [above, to] =
                        [line.saturating_sub(1), line].map(|line| to.wrapping_add(pitch + line * line_bytes));
                    for column in 0..columns.count {
                        let own =
                            simd.permute(simd.widen_u8(simd.load_bytes(from.wrapping_add(start), S::LANES)), indices);
                        let above = simd.shift_left(simd.load(above.add(column * pitch)), bits);
                        simd.store(to.add(column * pitch), simd.or(above, own));
                        from = from.wrapping_add(step);
                    }
                }
            }
        }
        let (kernel, dilation) = (down.kernel.div_ceil(lanes.stacked), lanes.stacked);
        let down =
            Axis { input: lines.count, kernel, dilation, pad: -(((down.kernel - 1) % dilation) as isize), ..*down };
        let padding = padding.cast_const().wrapping_sub(4 * S::LANES * vectors.start);
        let axes = [Axis::identity(1), down, within(across, columns, 0, across.output)];
        Image { axes, start: padding.wrapping_add(pitch), padding, pitch }
    }
}
