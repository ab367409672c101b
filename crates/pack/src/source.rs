//! An input tensor described by its strides, and the two ways to copy from it: a window, or a block of im2col.

use std::ops::Range;

use crate::axis::{Axis, Span};
use crate::convert::Conversion;
use crate::copy::CopyPixels;
use crate::simd::dispatch;
use crate::{Isa, Layout, with_conversion};

/// Where a tensor's elements lie. Pixels are numbered in row-major order within their image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Strides {
    pub image: usize,
    pub pixel: usize,
    pub channel: usize,
}

impl Strides {
    /// The strides of a tensor without gaps.
    pub fn dense(layout: Layout, channels: usize, pixels: usize) -> Strides {
        match layout {
            Layout::Nchw if pixels > 1 && channels > 1 => {
                Strides { image: channels * pixels, pixel: 1, channel: pixels }
            }
            _ => Strides { image: channels * pixels, pixel: channels, channel: 1 },
        }
    }

    /// The index of an element.
    #[inline(always)]
    pub fn at(&self, image: usize, pixel: usize, channel: usize) -> usize {
        image * self.image + pixel * self.pixel + channel * self.channel
    }
}

/// An input tensor, and how to convert it.
///
/// Its methods need `isa` to be available, and every image, pixel and channel that they are given to be readable.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Source {
    pub data: *const u8,
    pub strides: Strides,
    /// Depth, height and width.
    pub size: [usize; 3],
    pub conversion: Conversion,
    pub isa: Isa,
}

// SAFETY: a source is only read from.
unsafe impl Sync for Source {}

/// Rows of operands to be written, `pitch` bytes apart.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Rows {
    pub start: *mut u8,
    pub pitch: usize,
}

impl Rows {
    fn skip(self, rows: usize) -> Rows {
        Rows { start: self.start.wrapping_add(rows * self.pitch), ..self }
    }

    /// # Safety
    /// The first `bytes` bytes of each of these rows are writable.
    unsafe fn fill(self, rows: Range<usize>, bytes: usize, value: u8) {
        // SAFETY: passed on from the caller.
        unsafe {
            if bytes == self.pitch && !rows.is_empty() {
                self.skip(rows.start).start.write_bytes(value, rows.len() * bytes);
            } else {
                rows.for_each(|row| self.skip(row).start.write_bytes(value, bytes));
            }
        }
    }
}

impl Source {
    /// The address of an element.
    #[inline]
    pub fn at(&self, image: usize, pixel: usize, channel: usize) -> *const u8 {
        self.data.wrapping_add(self.strides.at(image, pixel, channel) * self.conversion.stored_bytes())
    }

    /// Copies the pixels of `span` that lie in `0..limit`, counted from pixel `base`, and pads the others. With no
    /// base, all are padding.
    ///
    /// # Safety
    /// See the type. `to` has a row of at least `channels` operands for each position of `span`.
    pub unsafe fn line(
        &self,
        image: usize,
        base: Option<usize>,
        span: Span,
        limit: usize,
        channels: &Range<usize>,
        to: Rows,
    ) {
        let inside = base.map_or(0..0, |_| span.inside(limit));
        let (operand, padding) = (self.conversion.operand_bytes(), self.conversion.padding());
        // SAFETY: the three parts are the `span.count` rows of `to`, and the pixels that are read lie in the image.
        unsafe {
            to.fill(0..inside.start, channels.len() * operand, padding);
            to.fill(inside.end..span.count, channels.len() * operand, padding);
            let Some(base) = base.filter(|_| !inside.is_empty()) else { return };
            let from = self.at(image, base + span.at(inside.start) as usize, channels.start);
            with_conversion!(self.conversion, |convert| {
                let copy = CopyPixels {
                    convert,
                    from: from.cast(),
                    count: inside.len(),
                    pixel_stride: span.step.min(limit) * self.strides.pixel,
                    channels: channels.len(),
                    channel_stride: self.strides.channel,
                    to: to.skip(inside.start).start.cast(),
                    pitch: to.pitch / operand,
                };
                dispatch(self.isa, copy)
            })
        }
    }

    /// The number of the first pixel in a line of the image, unless the line lies in the padding.
    #[inline]
    pub fn line_start(&self, depth: isize, height: isize) -> Option<usize> {
        let (depth, height) = (depth as usize, height as usize);
        (depth < self.size[0] && height < self.size[1]).then(|| (depth * self.size[1] + height) * self.size[2])
    }

    /// Copies a box of one image, a row for each pixel in row-major order, with padding where it leaves the image.
    ///
    /// # Safety
    /// See the type. `to` has a row of at least `channels` operands for each pixel of the box.
    pub unsafe fn window(&self, image: usize, spans: [Span; 3], channels: Range<usize>, to: Rows) {
        let [depths, heights, widths] = spans;
        let width = self.size[2];
        let whole_lines = (widths.first, widths.count, widths.step, heights.step) == (0, width, 1, 1);
        for plane in 0..depths.count {
            let (depth, to) = (depths.at(plane), to.skip(plane * heights.count * widths.count));
            // SAFETY: passed on from the caller.
            unsafe {
                if whole_lines {
                    let span = Span { first: heights.first * width as isize, count: heights.count * width, step: 1 };
                    self.line(image, self.line_start(depth, 0), span, self.size[1] * width, &channels, to);
                    continue;
                }
                for line in 0..heights.count {
                    let base = self.line_start(depth, heights.at(line));
                    self.line(image, base, widths, width, &channels, to.skip(line * widths.count));
                }
            }
        }
    }

    /// Copies a block of the virtual matrix of `channels`. Each tap takes `tap_width` columns, and those past the
    /// channels are left as they are.
    ///
    /// # Safety
    /// See the type. `axes` are this tensor's, the block lies in the matrix, and `to` has room for it.
    pub unsafe fn im2col(
        &self,
        axes: &[Axis; 3],
        channels: Range<usize>,
        tap_width: usize,
        mut rows: Range<usize>,
        columns: Range<usize>,
        mut to: Rows,
    ) {
        let [depth, height, width] = axes;
        let operand = self.conversion.operand_bytes();
        let taps = columns.start / tap_width..columns.end.div_ceil(tap_width);
        while !rows.is_empty() {
            let (line, x) = (rows.start / width.output, rows.start % width.output);
            let (image, z, y) =
                (line / height.output / depth.output, line / height.output % depth.output, line % height.output);
            let count = rows.len().min(width.output - x);
            for tap in taps.clone() {
                let (first, end) =
                    (columns.start.max(tap * tap_width), columns.end.min(tap * tap_width + channels.len()));
                if first >= end {
                    continue;
                }
                let position = |axis: &Axis, output, tap| axis.position(output, tap % axis.kernel);
                let base = self.line_start(
                    position(depth, z, tap / width.kernel / height.kernel),
                    position(height, y, tap / width.kernel),
                );
                let span = Span { first: position(width, x, tap), count, step: width.stride };
                let channel = channels.start + first - tap * tap_width;
                let to = Rows { start: to.start.wrapping_add((first - columns.start) * operand), ..to };
                // SAFETY: these rows and columns are part of the block.
                unsafe { self.line(image, base, span, width.input, &(channel..channel + end - first), to) };
            }
            (rows.start, to) = (rows.start + count, to.skip(count));
        }
    }
}

/// Joins the axes of a point-wise layer into one, so that copies and blocks run over whole images.
pub fn flattened(axes: &[Axis; 3]) -> [Axis; 3] {
    let pixels = axes.iter().map(|axis| axis.input).product();
    if axes.iter().all(Axis::is_identity) { [1, 1, pixels].map(Axis::identity) } else { *axes }
}
