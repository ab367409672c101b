//! The pixels that a block reads, and the table through which a tile finds them.

use bytemuck::{Pod, Zeroable};
use conv_pack::{Axis, Margins, Span};

use crate::kernel::bounds::{assert_holds, part};

/// The outputs of a tile. Fewer sums would wait on each other.
pub const PIXELS: usize = 8;

/// Pixels in place or in a copy, as an image of their own whose output is the block.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    pub axes: [Axis; 3],
    /// With margins, the data is the stored image, and the axes count from the start of the larger
    /// one.
    pub margins: Option<&'a Margins>,
    /// The pixels, from the first word that the block loads of the first pixel.
    pub data: &'a [u8],
    /// The bytes from pixel to pixel along each axis.
    pub steps: [usize; 3],
    /// A pixel of padding, from the same word on as `data`.
    pub padding: &'a [u8],
}

impl Image<'_> {
    /// Panics unless every pixel has `bytes` bytes.
    pub(super) fn assert_holds(&self, bytes: usize) {
        let size = self
            .margins
            .map_or(self.axes.map(|axis| axis.input), |margins| margins.stored);
        assert!(self.margins.is_none_or(
            |margins| !size.contains(&0) && size[2].is_multiple_of(margins.interleaved)
        ));
        assert_holds(self.data.len(), size, self.steps, bytes);
        assert!(bytes <= self.padding.len());
    }

    /// An axis with what lies outside the stored pixels as its padding.
    #[inline(always)]
    pub(super) fn stored(&self, index: usize) -> Axis {
        let axis = self.axes[index];
        let within = |margins: &Margins| Axis {
            input: margins.stored[index],
            pad: axis.pad + margins.before[index] as isize,
            ..axis
        };
        self.margins.map_or(axis, within)
    }

    /// Where a line starts in `data`, unless it is padding.
    #[inline(always)]
    pub(super) fn line(&self, depth: isize, height: isize) -> Option<usize> {
        let depth = depth as usize;
        let height = height as usize;
        let (z, y) = match self.margins {
            Some(margins) => (margins.source(0, depth), margins.source(1, height)),
            None => (depth, height),
        };
        let start = z
            .wrapping_mul(self.steps[0])
            .wrapping_add(y.wrapping_mul(self.steps[1]));
        (depth < self.axes[0].input && height < self.axes[1].input).then_some(start)
    }
}

/// An axis for `outputs` outputs from `first` on, in memory that holds only the positions of
/// `span`.
#[inline]
pub fn within(axis: &Axis, span: Span, first: usize, outputs: usize) -> Axis {
    let whole = Axis {
        input: span.count,
        output: outputs,
        pad: span.first - axis.position(first, 0),
        ..*axis
    };
    match span.step {
        1 => whole,
        step => Axis {
            stride: axis.stride / step,
            dilation: axis.dilation / step,
            pad: whole.pad / step as isize,
            ..whole
        },
    }
}

/// Taps of one line of the filter that lie a stride apart. They meet the same inputs, which are so
/// loaded only once.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Slide {
    pub first: usize,
    pub taps: usize,
}

impl Slide {
    pub const MAX_TAPS: usize = 4;
    pub const MAX_INPUTS: usize = PIXELS + Slide::MAX_TAPS - 1;

    /// The step from one tap of a slide to the next.
    pub fn tap_step(axis: &Axis) -> usize {
        // Taps share their inputs if a whole number of them makes a stride.
        let period = if axis.stride.is_multiple_of(axis.dilation) {
            axis.stride / axis.dilation
        } else {
            axis.kernel
        };
        period.min(axis.kernel)
    }

    /// The slides of a line of the filter.
    pub fn of_line(axis: &Axis) -> Vec<Slide> {
        let period = Slide::tap_step(axis);
        let of_phase = |phase: usize| {
            let taps = (axis.kernel - phase).div_ceil(period);
            let count = taps.div_ceil(Slide::MAX_TAPS);
            let parts = (0..count).map(move |index| part(taps, count, index));
            parts.map(move |part| Slide {
                first: phase + part.start * period,
                taps: part.len(),
            })
        };
        (0..period).flat_map(of_phase).collect()
    }

    /// The pixels that a tile reads for this slide.
    #[inline(always)]
    pub fn inputs(&self) -> usize {
        PIXELS + self.taps - 1
    }
}

/// Room for the slides of one tile, and the addresses of their inputs.
pub struct Table<'a> {
    pub slides: &'a mut [Slide],
    pub inputs: &'a mut [usize],
    /// Whether lines of padding are left out.
    pub skips: bool,
}

/// What a [`Table`] lists for one tile.
pub(super) struct Listed {
    pub slides: usize,
    pub inputs: usize,
    /// Whether any slide lies in a line of padding.
    pub has_padded_lines: bool,
}

impl Table<'_> {
    /// Lists the tile at an output of the image, given the slides of one line of the filter.
    #[inline]
    pub(super) fn fill(
        &mut self,
        image: &Image<'_>,
        slides: &[Slide],
        [z, y, x]: [usize; 3],
    ) -> Listed {
        let [deep, down, _] = image.axes;
        let across = image.stored(2);
        let data = image.data.as_ptr().expose_provenance();
        let padding = image.padding.as_ptr().expose_provenance();
        let pitch = image.steps[2];
        let mut count = 0;
        let mut filled = 0;
        let mut has_padded_lines = false;
        for depth_tap in 0..deep.kernel {
            for height_tap in 0..down.kernel {
                let (line, width) =
                    match image.line(deep.position(z, depth_tap), down.position(y, height_tap)) {
                        Some(line) => (data.wrapping_add(line), across.input),
                        None if self.skips => continue,
                        None => (padding, 0),
                    };
                has_padded_lines |= width == 0;
                for slide in slides {
                    let first =
                        (depth_tap * down.kernel + height_tap) * across.kernel + slide.first;
                    self.slides[count] = Slide { first, ..*slide };
                    let mut column = across.position(x, slide.first) as usize;
                    let mut pixel = line.wrapping_add(column.wrapping_mul(pitch));
                    // A loop of fixed length unrolls. The next slide overwrites what is too much.
                    for input in &mut self.inputs[filled..][..Slide::MAX_INPUTS] {
                        *input = std::hint::select_unpredictable(column < width, pixel, padding);
                        column = column.wrapping_add(across.stride);
                        pixel = pixel.wrapping_add(across.stride.wrapping_mul(pitch));
                    }
                    if let Some(margins) = image.margins.filter(|_| width > 0) {
                        let first = image.axes[2].position(x, slide.first) as usize;
                        let inputs = self.inputs[filled..][..slide.inputs()]
                            .iter_mut()
                            .enumerate();
                        for (index, input) in inputs.filter(|(_, input)| **input == padding) {
                            *input = line
                                + margins.source(
                                    2,
                                    first.wrapping_add(index.wrapping_mul(across.stride)),
                                ) * pitch;
                        }
                    }
                    count += 1;
                    filled += slide.inputs();
                }
            }
        }
        Listed {
            slides: count,
            inputs: filled,
            has_padded_lines,
        }
    }
}
