//! The view through which all output is written.

use std::ops::Range;

use conv_pack::cpu::{Cpu, Cursor, CursorMut, MAX_LANES};
use conv_pack::{Span, Strides};

use super::bounds::{ZEROS, assert_holds, dense_steps};
use super::coming::Coming;
use super::epilogue::{Epilogue, Finishing};
use super::finish::Lines;
use super::sink::Sink;

/// What is added to the output.
#[derive(Clone, Copy, Debug)]
pub enum Residual<T> {
    None,
    /// What the output holds.
    Output,
    Other(T),
}

/// Sums in memory: a row for each pixel, with the channels side by side.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub words: &'a [f32],
    /// The words from image to image, and from pixel to pixel along each axis.
    pub steps: [usize; 4],
    /// Whether they are f32 even if the layer's sums are integers.
    pub floats: bool,
}

/// A box of an output's pixels and a range of their channels, with the epilogue that leads there.
///
/// It can be narrowed but never widened, and it cannot leave its thread. Whatever is written through it lies inside.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    sink: Sink<'a>,
    cpu: Cpu,
    /// Images, depth, height and width.
    extent: [usize; 4],
    /// The pixels from one place to the next along each of those.
    steps: [usize; 4],
    channels: usize,
}

impl<'a> Region<'a> {
    /// All of an output, of `channels` channels from the start of the slice on.
    pub fn new(
        cpu: Cpu,
        epilogue: &'a Epilogue,
        (output, strides): (&'a mut [u8], Strides),
        residual: Residual<(&'a [u8], Strides)>,
        extent: [usize; 4],
        channels: usize,
    ) -> Region<'a> {
        let pixels = extent[1..].iter().copied().fold(1, usize::saturating_mul);
        let check = |tensor: &[u8], Strides { image, pixel, channel }: Strides| {
            let len = tensor.len() >> epilogue.finishing.output_bytes().trailing_zeros();
            assert_holds(len, [extent[0], pixels, channels], [image, pixel, channel], 1);
            let (distinct, least_image) = match channel {
                1 => (pixel >= channels, pixels.saturating_mul(pixel)),
                _ => (pixel == 1 && channel >= pixels, channels.saturating_mul(channel)),
            };
            // Kernels count channels-last pixels on across images.
            let images_follow = extent[0] == 1 || image == least_image || (channel > 1 && image > least_image);
            assert!(distinct && images_follow, "the strides are those of neither layout");
        };
        check(output, strides);
        let scales = if epilogue.finishing.is_integer() { epilogue.scale.len() } else { usize::MAX };
        assert!(epilogue.bias.len().min(scales).saturating_sub(MAX_LANES) >= channels);

        let output = CursorMut::from(output);
        let (residual, residual_strides) = match residual {
            Residual::None => (None, strides),
            Residual::Output => (Some(output.read_only()), strides),
            Residual::Other((other, strides)) => {
                check(other, strides);
                (Some(Cursor::from(other)), strides)
            }
        };
        let Epilogue { finishing, ref limits, ref stages, ref bias, ref scale } = *epilogue;
        let stages =
            (stages.activation.is_some() || stages.around_residual.is_some() && residual.is_some()).then_some(stages);
        let (bias, scale) = (Cursor::from(&bias[..]), Cursor::from(&scale[..]));
        let sink = Sink { output, strides, residual, residual_strides, finishing, limits, stages, bias, scale };
        Region { sink, cpu, extent, steps: dense_steps(extent, 1), channels }
    }

    pub fn extent(&self) -> [usize; 4] {
        self.extent
    }

    pub fn steps(&self) -> [usize; 4] {
        self.steps
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    /// Some evenly spaced places along each axis, and some of the channels. None of them may be empty.
    #[inline]
    pub fn select(&self, places: [Span; 4], channels: Range<usize>) -> Region<'a> {
        assert!(channels.start < channels.end && channels.end <= self.channels, "channels outside the region");
        let mut region = Region { channels: channels.len(), ..*self };
        for (axis, Span { first, count, step }) in places.into_iter().enumerate() {
            let last = count.wrapping_sub(1).saturating_mul(step).saturating_add(first as usize);
            assert!(step > 0 && last < self.extent[axis], "pixels outside the region");
            region.extent[axis] = count;
            region.steps[axis] = self.steps[axis].wrapping_mul(step);
        }
        let pixel = (1..4).map(|axis| places[axis].first as usize * self.steps[axis]).sum();
        assert!(places[0].step == 1, "images are taken one after another");
        let start = self.sink.place(places[0].first as usize, pixel, channels.start);
        let bytes = self.sink.finishing.output_bytes();
        region.sink.output = self.sink.output.skip(start.output * bytes);
        region.sink.residual = self.sink.residual.map(|residual| residual.skip(start.residual * bytes));
        region.sink.bias = self.sink.bias.skip(channels.start);
        region.sink.scale = self.sink.scale.skip(channels.start);
        region
    }

    /// A single line of floats with its channels as pixels, and its pixels as channels, which have no bias.
    pub fn swapped(&self) -> Region<'a> {
        let [1, 1, 1, width] = self.extent else { panic!("only a single line can be swapped") };
        assert!(self.steps[3] == 1 && width + MAX_LANES <= ZEROS.len() && !self.sink.finishing.is_integer());
        // A single pixel counts as channels-last, with a stride between pixels that nothing uses.
        let swap = |strides: Strides| if width == 1 { Strides { pixel: 1, ..strides } } else { strides }.swapped();
        let (strides, residual_strides) = (swap(self.sink.strides), swap(self.sink.residual_strides));
        let sink = Sink { strides, residual_strides, bias: Cursor::from(&ZEROS[..]), ..self.sink };
        Region { sink, extent: [1, 1, 1, self.channels], steps: [0, 0, 0, 1], channels: width, ..*self }
    }

    /// The lines of its first channel and plane, if they are f32 side by side.
    pub fn coming(&self) -> Option<Coming<'a>> {
        let is_dense = self.sink.finishing == Finishing::F32 && self.sink.strides.pixel == 1 && self.steps[3] == 1;
        is_dense.then(|| Coming::new(self.sink.output.read_only(), self.steps[2]))
    }

    pub fn bias(&self, channel: usize) -> f32 {
        assert!(channel < self.channels);
        // SAFETY: the table has each of the region's channels.
        unsafe { self.sink.bias.skip(channel).read() }
    }

    /// Whether kernels can finish their tiles straight into it, which they can if the channels lie side by side.
    pub fn takes_tiles(&self) -> bool {
        self.sink.strides.channel == 1 && self.sink.residual_strides.channel == 1
    }

    /// The sink for a kernel that stores tiles of this kind of sums.
    #[inline]
    pub(super) fn sink(&self, integer: bool) -> &Sink<'a> {
        assert!(self.takes_tiles() && integer == self.sink.finishing.is_integer());
        &self.sink
    }

    /// Finishes all of the region. Each row of the sums must be readable up to a whole number of vectors.
    pub fn finish(&self, Sums { words, steps: sum_steps, floats }: Sums<'_>) {
        let ([images, depth, height, width], [_, _, down, across]) = (self.extent, self.steps);
        assert_holds(words.len(), self.extent, sum_steps, self.channels.next_multiple_of(self.cpu.lanes));
        // Lines that follow each other on both sides are one long line.
        let follow = down == width.wrapping_mul(across) && sum_steps[2] == width.wrapping_mul(sum_steps[3]);
        let extent = if follow { [images, depth, 1, height * width] } else { self.extent };
        let (sink, sums) = (&self.sink, Cursor::from(words));
        let lines =
            Lines { sink, extent, steps: self.steps, channels: self.channels, sums, sum_steps, float_sums: floats };
        // SAFETY: the lines are this region, and the sums were checked.
        unsafe { lines.finish(self.cpu) }
    }
}
