//! The pixels that a block reads, and the table through which a tile finds them.

use conv_pack::axis::{Axis, Span};

use super::tile::Slide;

/// Pixels in row-major order, in place or in a copy, as an image of their own whose output is the block.
#[derive(Clone, Copy)]
pub struct Image {
    pub axes: [Axis; 3],
    /// Where the first word of the first pixel is, or would be, and the same for a pixel of padding.
    pub start: *const u8,
    pub padding: *const u8,
    pub pitch: usize,
}

/// An axis for `outputs` outputs from `first` on, in memory that holds only the positions of `span`.
pub fn within(axis: &Axis, span: Span, first: usize, outputs: usize) -> Axis {
    let (stride, dilation) = (axis.stride / span.step, axis.dilation / span.step);
    let pad = (span.first - axis.origin(first)) / span.step as isize;
    Axis { input: span.count, output: outputs, kernel: axis.kernel, stride, dilation, pad }
}

/// The slides and inputs of one tile.
pub struct Table<'a> {
    pub slides: &'a mut [Slide],
    pub inputs: *mut *const u8,
    /// Whether lines of padding are left out.
    pub skips: bool,
}

impl Image {
    /// The first pixel of a line, unless it is padding.
    pub fn line(&self, depth: isize, height: isize) -> Option<*const u8> {
        let ([deep, down, across], depth, height) = (&self.axes, depth as usize, height as usize);
        (depth < deep.input && height < down.input)
            .then(|| self.start.wrapping_add((depth * down.input + height) * across.input * self.pitch))
    }
}

impl Table<'_> {
    /// Lists the tile at an output of the image, given the slides of one line of the filter. Tells how many slides
    /// there are, and whether any lies in a line of padding.
    ///
    /// # Safety
    /// There is room for the inputs of every slide of every line, and for [`Slide::MAX_INPUTS`] more.
    pub unsafe fn fill(&mut self, image: &Image, slides: &[Slide], [z, y, x]: [usize; 3]) -> (usize, bool) {
        // A copy, which the compiler knows that no store can change.
        let image = *image;
        let [deep, down, across] = &image.axes;
        let (mut count, mut inputs, mut padded_lines) = (0, self.inputs, false);
        for depth_tap in 0..deep.kernel {
            for height_tap in 0..down.kernel {
                let (line, width) = match image.line(deep.position(z, depth_tap), down.position(y, height_tap)) {
                    Some(line) => (line, across.input),
                    None if self.skips => continue,
                    None => (image.padding, 0),
                };
                padded_lines |= width == 0;
                for slide in slides {
                    let first = (depth_tap * down.kernel + height_tap) * across.kernel + slide.first;
                    (self.slides[count], count) = (Slide { first, ..*slide }, count + 1);
                    let mut column = across.position(x, slide.first) as usize;
                    let mut pixel = line.wrapping_add(column.wrapping_mul(image.pitch));
                    // A loop of fixed length unrolls. The next slide overwrites what is too much.
                    for index in 0..Slide::MAX_INPUTS {
                        // SAFETY: passed on from the caller.
                        unsafe {
                            inputs.add(index).write(std::hint::select_unpredictable(
                                column < width,
                                pixel,
                                image.padding,
                            ))
                        };
                        column = column.wrapping_add(across.stride);
                        pixel = pixel.wrapping_add(across.stride.wrapping_mul(image.pitch));
                    }
                    inputs = inputs.wrapping_add(slide.inputs());
                }
            }
        }
        (count, padded_lines)
    }
}
