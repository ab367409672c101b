//! A view of a batch of images, and the copies that can be made from it: a line, a plane, a window,
//! or a block of im2col.

use std::ops::Range;

use crate::axis::{Axis, Span};
use crate::conversion::Conversion;
use crate::copy::PixelRun;
use crate::cpu::{Cpu, Isa};
use crate::error::{Error, Result};
use crate::margins::Margins;
use crate::options::Layout;

/// Where a tensor's elements lie, counted in elements. Pixels are numbered in row-major order
/// within their image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// The elements from one image to the next.
    pub image: usize,
    /// The elements from one pixel to the next.
    pub pixel: usize,
    /// The elements from one channel to the next.
    pub channel: usize,
}

impl Strides {
    /// The strides of a tensor without gaps. With one pixel or one channel, both layouts count as
    /// channels-last.
    #[inline]
    pub fn dense(layout: Layout, channels: usize, pixels: usize) -> Strides {
        let image = channels.saturating_mul(pixels);
        match layout {
            Layout::Nchw if pixels > 1 && channels > 1 => Strides {
                image,
                pixel: 1,
                channel: pixels,
            },
            _ => Strides {
                image,
                pixel: channels,
                channel: 1,
            },
        }
    }

    /// The index of an element, in wrapping arithmetic.
    #[inline(always)]
    pub fn at(&self, image: usize, pixel: usize, channel: usize) -> usize {
        let within = pixel
            .wrapping_mul(self.pixel)
            .wrapping_add(channel.wrapping_mul(self.channel));
        image.wrapping_mul(self.image).wrapping_add(within)
    }

    /// The strides under which channels count as pixels, and pixels as channels.
    #[must_use]
    pub fn swapped(self) -> Strides {
        Strides {
            pixel: self.channel,
            channel: self.pixel,
            ..self
        }
    }
}

/// Rows of operands to be written, as bytes. A row holds the channels of one pixel.
#[derive(Debug)]
pub struct Rows<'a> {
    /// The first row starts here.
    pub data: &'a mut [u8],
    /// The bytes from one row to the next: a whole number of operands.
    pub pitch: usize,
}

impl Rows<'_> {
    /// The rows from `row` on, without the first `bytes` of each.
    #[inline]
    fn skip(&mut self, row: usize, bytes: usize) -> Option<Rows<'_>> {
        Some(Rows {
            data: self
                .data
                .get_mut(row.checked_mul(self.pitch)?.checked_add(bytes)?..)?,
            pitch: self.pitch,
        })
    }

    /// Copies the first `bytes` of row `from` into row `to`.
    #[inline]
    fn repeat(&mut self, from: usize, to: usize, bytes: usize) -> Option<()> {
        self.skip(from.max(to), bytes)?;
        self.data.copy_within(
            from * self.pitch..from * self.pitch + bytes,
            to * self.pitch,
        );
        Some(())
    }

    /// Sets the first `bytes` of some rows to `value`.
    #[inline]
    fn fill(&mut self, rows: Range<usize>, bytes: usize, value: u8) -> Option<()> {
        // Rows without gaps are filled as one long row.
        let is_contiguous = bytes == self.pitch;
        let count = if is_contiguous {
            rows.len().min(1)
        } else {
            rows.len()
        };
        let bytes = if is_contiguous {
            bytes.checked_mul(rows.len())?
        } else {
            bytes
        };
        for row in rows.take(count) {
            self.skip(row, 0)?.data.get_mut(..bytes)?.fill(value);
        }
        Some(())
    }
}

/// A batch of images in a slice of bytes, with any strides. [`Im2col`](crate::Im2col) and the
/// convolutions of `conv-gemm` make all their copies through it.
///
/// Each copy converts the elements, and fills what lies outside the image with padding. It fails if
/// it would leave either slice, and may then have been made in part.
///
/// ```
/// use conv_pack::{Conversion, Layout, Rows, Span, Strides, Tensor};
///
/// // Two channels of three pixels become rows of channels, after a pixel of padding.
/// let planes = [1.0_f32, 2.0, 3.0, 10.0, 20.0, 30.0];
/// let strides = Strides::dense(Layout::Nchw, 2, 3);
/// let tensor = Tensor::new(
///     bytemuck::cast_slice(&planes),
///     Conversion::F32,
///     strides,
///     [1, 1, 3],
/// );
/// let mut copy = [f32::NAN; 6];
/// let to = Rows {
///     data: bytemuck::cast_slice_mut(&mut copy),
///     pitch: 8,
/// };
/// tensor.copy_line(
///     0,
///     [0, 0],
///     Span {
///         first: -1,
///         count: 3,
///         step: 1,
///     },
///     0..2,
///     to,
/// )?;
/// assert_eq!(copy, [0.0, 0.0, 1.0, 10.0, 2.0, 20.0]);
/// # Ok::<(), conv_pack::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    /// The elements.
    pub data: &'a [u8],
    /// The type of the elements, and what a copy converts them to.
    pub conversion: Conversion,
    /// Where the elements lie.
    pub strides: Strides,
    /// The depth, height and width of an image.
    pub size: [usize; 3],
    margins: Option<Margins>,
    cpu: Cpu,
}

#[cold]
fn outside(channels: &Range<usize>, image: usize) -> Error {
    Error::Invalid(format!(
        "a copy of channels {channels:?} of image {image} leaves the tensor or its rows"
    ))
}

impl<'a> Tensor<'a> {
    /// A view that copies with the CPU's best instruction set.
    pub fn new(
        data: &'a [u8],
        conversion: Conversion,
        strides: Strides,
        size: [usize; 3],
    ) -> Tensor<'a> {
        Tensor::on(Cpu::best(), data, conversion, strides, size)
    }

    #[doc(hidden)]
    #[inline]
    pub fn on(
        cpu: Cpu,
        data: &'a [u8],
        conversion: Conversion,
        strides: Strides,
        size: [usize; 3],
    ) -> Tensor<'a> {
        Tensor {
            data,
            conversion,
            strides,
            size,
            margins: None,
            cpu,
        }
    }

    /// Declares that the view's size includes these margins. The view then serves only for making
    /// copies.
    #[doc(hidden)]
    #[inline]
    pub fn with_margins(self, margins: Option<Margins>) -> Tensor<'a> {
        Tensor { margins, ..self }
    }

    /// A view of the stored image alone.
    #[doc(hidden)]
    #[inline]
    pub fn without_margins(self) -> Tensor<'a> {
        Tensor {
            size: self.margins.map_or(self.size, |margins| margins.stored),
            margins: None,
            ..self
        }
    }

    /// Makes the view copy with another instruction set.
    ///
    /// # Errors
    /// The CPU lacks it.
    pub fn with_isa(self, isa: Isa) -> Result<Self> {
        Ok(Tensor {
            cpu: isa.require()?,
            ..self
        })
    }

    pub(crate) fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// The bytes from one element to the end of the slice, if the slice has that element.
    #[inline]
    pub fn from(&self, image: usize, pixel: usize, channel: usize) -> Option<&'a [u8]> {
        self.data.get(
            self.strides
                .at(image, pixel, channel)
                .checked_mul(self.conversion.stored_bytes())?..,
        )
    }

    /// The number of the first pixel in the line at a depth and height, unless it lies in the
    /// padding.
    #[inline]
    pub fn line_start(&self, [depth, height]: [isize; 2]) -> Option<usize> {
        // A negative position wraps, and is then larger than any size.
        let depth = depth as usize;
        let height = height as usize;
        let line = depth.wrapping_mul(self.size[1]).wrapping_add(height);
        (depth < self.size[0] && height < self.size[1]).then_some(line.wrapping_mul(self.size[2]))
    }

    /// Copies some pixels of the line at a depth and height, a row for each.
    ///
    /// # Errors
    /// The copy leaves a slice, or has no channel.
    pub fn copy_line(
        &self,
        image: usize,
        line: [isize; 2],
        span: Span,
        channels: Range<usize>,
        to: Rows,
    ) -> Result<()> {
        self.line(image, line, span, &channels, to)
            .ok_or_else(|| outside(&channels, image))
    }

    fn line(
        &self,
        image: usize,
        line: [isize; 2],
        span: Span,
        channels: &Range<usize>,
        mut to: Rows,
    ) -> Option<()> {
        let start = self.line_start(line);
        let inside = start.map_or(0..0, |_| span.inside(self.size[2]));
        let operand_bytes = self.conversion.operand_bytes();
        if inside.len() < span.count {
            let bytes = channels.len().checked_mul(operand_bytes)?;
            to.fill(0..inside.start, bytes, self.conversion.padding())?;
            to.fill(inside.end..span.count, bytes, self.conversion.padding())?;
        }
        let Some(start) = start.filter(|_| !inside.is_empty()) else {
            return Some(());
        };
        let span = Span {
            first: span.at(inside.start),
            count: inside.len(),
            ..span
        };
        let to = to.skip(inside.start, 0)?;
        match &self.margins {
            None => self.pixels(image, start, span, channels, to),
            Some(margins) => self.line_with_margins(margins, image, line, span, channels, to),
        }
    }

    /// Copies stored pixels of the line that starts with the pixel `start`.
    #[inline]
    fn pixels(
        &self,
        image: usize,
        start: usize,
        span: Span,
        channels: &Range<usize>,
        to: Rows,
    ) -> Option<()> {
        let run = PixelRun {
            count: span.count,
            channels: channels.len(),
            pixel_stride: span.step.min(self.size[2]).wrapping_mul(self.strides.pixel),
            channel_stride: self.strides.channel,
            pitch: to.pitch >> self.conversion.operand_bytes().trailing_zeros(),
        };
        let from = self.from(image, start.wrapping_add_signed(span.first), channels.start)?;
        run.copy(self.cpu, self.conversion, from, to.data)
    }

    #[inline(never)]
    fn line_with_margins(
        &self,
        margins: &Margins,
        image: usize,
        [z, y]: [isize; 2],
        span: Span,
        channels: &Range<usize>,
        mut to: Rows,
    ) -> Option<()> {
        let [_, height, width] = margins.stored;
        let start =
            (margins.source(0, z as usize) * height + margins.source(1, y as usize)) * width;
        let shifted = Span {
            first: span.first - margins.before[2] as isize,
            ..span
        };
        let inside = shifted.inside(width);
        let stored = shifted.clipped(width);
        if !inside.is_empty() {
            self.pixels(image, start, stored, channels, to.skip(inside.start, 0)?)?;
        }
        let bytes = channels.len() * self.conversion.operand_bytes();
        for row in (0..inside.start).chain(inside.end..span.count) {
            let source = Span {
                first: margins.source(2, span.at(row) as usize) as isize,
                count: 1,
                step: 1,
            };
            // A row that is there already needs no converting or gathering.
            let index = usize::try_from(source.first - stored.first).ok();
            let already_copied = index.filter(|&index| span.step == 1 && index < stored.count);
            match already_copied {
                Some(index) => to.repeat(inside.start + index, row, bytes)?,
                None => self.pixels(image, start, source, channels, to.skip(row, 0)?)?,
            }
        }
        Some(())
    }

    /// Copies some lines of one channel at a depth, a row for each, in which the pixels lie side by
    /// side.
    #[doc(hidden)]
    pub fn copy_plane(
        &self,
        [image, channel]: [usize; 2],
        depth: isize,
        spans: [Span; 2],
        to: Rows,
    ) -> Result<()> {
        self.plane(image, channel, depth, spans, to)
            .ok_or_else(|| outside(&(channel..channel + 1), image))
    }

    fn plane(
        &self,
        image: usize,
        channel: usize,
        depth: isize,
        [ys, xs]: [Span; 2],
        mut to: Rows,
    ) -> Option<()> {
        let operand_bytes = self.conversion.operand_bytes();
        let [_, height, width] = self.size;
        let lines = ys.inside(height);
        let pixels = xs.inside(width);
        let start = self
            .line_start([depth, ys.at(lines.start)])
            .filter(|_| !lines.is_empty() && !pixels.is_empty());
        let lines_are_contiguous =
            xs.step == 1 && self.strides.pixel == 1 && self.margins.is_none();
        let Some(start) = start.filter(|_| lines_are_contiguous) else {
            return (0..ys.count).try_for_each(|line| {
                let to = Rows {
                    pitch: operand_bytes,
                    ..to.skip(line, 0)?
                };
                self.line(image, [depth, ys.at(line)], xs, &(channel..channel + 1), to)
            });
        };
        let bytes = xs.count.checked_mul(operand_bytes)?;
        let padding = self.conversion.padding();
        to.fill(0..lines.start, bytes, padding)?;
        to.fill(lines.end..ys.count, bytes, padding)?;
        for side in [0..pixels.start, pixels.end..xs.count]
            .into_iter()
            .filter(|side| !side.is_empty())
        {
            to.skip(0, side.start * operand_bytes)?.fill(
                lines.clone(),
                side.len() * operand_bytes,
                padding,
            )?;
        }
        // With the lines as pixels and their pixels as channels, the rest is a single copy.
        let pixel_stride = ys.step.min(height).wrapping_mul(width);
        let pitch = to.pitch >> operand_bytes.trailing_zeros();
        let run = PixelRun {
            count: lines.len(),
            channels: pixels.len(),
            pixel_stride,
            channel_stride: 1,
            pitch,
        };
        let from = self.from(
            image,
            start.wrapping_add_signed(xs.at(pixels.start)),
            channel,
        )?;
        run.copy(
            self.cpu,
            self.conversion,
            from,
            to.skip(lines.start, pixels.start * operand_bytes)?.data,
        )
    }

    /// Copies a box of one image, a row for each pixel in row-major order.
    ///
    /// # Errors
    /// The copy leaves a slice, or has no channel.
    pub fn copy_window(
        &self,
        image: usize,
        spans: [Span; 3],
        channels: Range<usize>,
        to: Rows,
    ) -> Result<()> {
        self.window(image, spans, &channels, to)
            .ok_or_else(|| outside(&channels, image))
    }

    fn window(
        &self,
        image: usize,
        spans: [Span; 3],
        channels: &Range<usize>,
        mut to: Rows,
    ) -> Option<()> {
        let [depths, mut heights, mut widths] = spans;
        let mut tensor = *self;
        let [depth, height, width] = self.size;
        // Whole lines follow each other, and are copied as one long line.
        if widths == Span::all(width) && heights.step == 1 && self.margins.is_none() {
            tensor.size = [depth, 1, height.checked_mul(width)?];
            let first = heights.first.checked_mul(width as isize)?;
            widths = Span {
                first,
                count: heights.count.checked_mul(width)?,
                step: 1,
            };
            heights = Span::all(1);
        }
        let planes = if widths.count == 0 { 0 } else { depths.count };
        let mut row = 0_usize;
        for plane in 0..planes {
            for line in 0..heights.count {
                tensor.line(
                    image,
                    [depths.at(plane), heights.at(line)],
                    widths,
                    channels,
                    to.skip(row, 0)?,
                )?;
                row = row.checked_add(widths.count)?;
            }
        }
        Some(())
    }

    /// Copies a block of the virtual matrix that `axes` define over some channels. Each tap takes
    /// `tap_width` columns, of which those past the channels are left as they are.
    ///
    /// # Errors
    /// The copy leaves a slice, or a size is 0.
    pub fn copy_im2col(
        &self,
        axes: &[Axis; 3],
        channels: Range<usize>,
        tap_width: usize,
        [rows, columns]: [Range<usize>; 2],
        to: Rows,
    ) -> Result<()> {
        self.im2col(axes, &channels, tap_width, rows, columns, to)
            .ok_or_else(|| outside(&channels, 0))
    }

    fn im2col(
        &self,
        [depth, height, width]: &[Axis; 3],
        channels: &Range<usize>,
        tap_width: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        mut to: Rows,
    ) -> Option<()> {
        let divide = |value: usize, by: usize| Some((value.checked_div(by)?, value % by));
        let mut row = rows.start;
        while row < rows.end {
            let (line, x) = divide(row, width.output)?;
            let (plane, y) = divide(line, height.output)?;
            let (image, z) = divide(plane, depth.output)?;
            let count = (rows.end - row).min(width.output - x);
            let mut column = columns.start;
            let (mut tap, mut channel) = divide(columns.start, tap_width)?;
            while column < columns.end {
                let taken = (tap_width - channel).min(columns.end - column);
                let (tap_line, tap_x) = divide(tap, width.kernel)?;
                let (tap_z, tap_y) = divide(tap_line, height.kernel)?;
                let span = Span {
                    first: width.position(x, tap_x),
                    count,
                    step: width.stride,
                };
                let first = channels.start.checked_add(channel)?;
                let copied_channels = first..channels.end.min(first.saturating_add(taken));
                if !copied_channels.is_empty() {
                    let skipped_bytes =
                        (column - columns.start).checked_mul(self.conversion.operand_bytes())?;
                    let to = to.skip(row - rows.start, skipped_bytes)?;
                    let line = [depth.position(z, tap_z), height.position(y, tap_y)];
                    self.line(image, line, span, &copied_channels, to)?;
                }
                column += taken;
                tap += 1;
                channel = 0;
            }
            row += count;
        }
        Some(())
    }
}
