//! The view through which all output is written.

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::Pod;
use conv_pack::cpu::{Cpu, Cursor, CursorMut, MAX_LANES, Real};
use conv_pack::{Span, Strides};

use super::deferred::{Deferred, Dimension};
use super::lines::Lines;
use super::numbers::{Epilogue, Finishing};
use super::sink::Sink;
use crate::kernel::bounds::{ZERO_WORDS, assert_holds, dense_steps, whole_words, zeros};
use crate::kernel::coming::Coming;

/// The memory of an output.
#[derive(Debug)]
pub enum OutputBytes<'a> {
    Written(&'a mut [u8]),
    /// Memory that may never have been written, and so cannot be its own residual.
    Fresh(&'a mut [MaybeUninit<u8>]),
}

impl<'a> OutputBytes<'a> {
    pub fn bytes(&self) -> usize {
        match self {
            OutputBytes::Written(bytes) => bytes.len(),
            OutputBytes::Fresh(bytes) => bytes.len(),
        }
    }

    /// The memory from byte `first` on.
    pub fn from(self, first: usize) -> OutputBytes<'a> {
        match self {
            OutputBytes::Written(bytes) => OutputBytes::Written(&mut bytes[first..]),
            OutputBytes::Fresh(bytes) => OutputBytes::Fresh(&mut bytes[first..]),
        }
    }
}

/// What is added to the output.
#[derive(Clone, Copy, Debug)]
pub enum Residual<T> {
    None,
    /// What the output holds.
    Output,
    Other(T),
}

/// Sums in memory.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub words: &'a [u8],
    /// The words from image to image, and from pixel to pixel along each axis.
    pub steps: [usize; 4],
    /// The words from channel to channel.
    pub channel_step: usize,
    /// Whether the words are f32 even if the layer's sums are integers.
    pub floats: bool,
}

impl<'a> Sums<'a> {
    /// A row for each pixel, with the channels side by side and in the layer's own type.
    #[inline]
    pub fn new<T: Pod>(words: &'a [T], steps: [usize; 4]) -> Sums<'a> {
        Sums {
            words: bytemuck::cast_slice(words),
            steps,
            channel_step: 1,
            floats: false,
        }
    }
}

/// A box of an output's pixels and a range of their channels, with the epilogue that leads there.
///
/// An area can be narrowed but never widened, and cannot leave its thread. Whatever is written
/// through it lies inside.
#[derive(Clone, Copy, Debug)]
pub struct Area<'a> {
    sink: Sink<'a>,
    /// Images, depth, height and width.
    extent: [usize; 4],
    /// The pixels from one place to the next along each axis of the extent.
    steps: [usize; 4],
    channels: usize,
}

impl<'a> Area<'a> {
    /// All of an output, of `channels` channels from the start of the slice on.
    pub fn new(
        cpu: Cpu,
        epilogue: &'a Epilogue,
        (output, strides): (OutputBytes<'a>, Strides),
        residual: Residual<(&'a [u8], Strides)>,
        extent: [usize; 4],
        channels: usize,
    ) -> Area<'a> {
        let pixels = extent[1..].iter().copied().fold(1, usize::saturating_mul);
        let check = |bytes: usize,
                     Strides {
                         image,
                         pixel,
                         channel,
                     }: Strides| {
            let len = bytes >> epilogue.finishing.output_bytes().trailing_zeros();
            assert_holds(
                len,
                [extent[0], pixels, channels],
                [image, pixel, channel],
                1,
            );
            let channels_last = channel == 1;
            let distinct = if channels_last {
                pixel >= channels
            } else {
                pixel == 1 && channel >= pixels
            };
            let least_image = if channels_last {
                pixels.saturating_mul(pixel)
            } else {
                channels.saturating_mul(channel)
            };
            // Kernels count channels-last pixels on across images.
            let images_follow =
                extent[0] == 1 || image == least_image || (channel > 1 && image > least_image);
            assert!(
                distinct && images_follow,
                "the strides are those of neither layout"
            );
        };
        check(output.bytes(), strides);
        let scales = if epilogue.finishing.is_integer() {
            epilogue.scale.len()
        } else {
            usize::MAX
        };
        assert!(cpu.word_bytes == epilogue.finishing.word_bytes());
        assert!(!epilogue.stages.has_slopes || epilogue.slopes.len() == epilogue.bias.len());
        assert!(
            (epilogue.bias.len().min(scales) / cpu.word_bytes).saturating_sub(MAX_LANES)
                >= channels
        );

        let output = match output {
            OutputBytes::Written(bytes) => CursorMut::from(bytes),
            OutputBytes::Fresh(_) if matches!(residual, Residual::Output) => {
                panic!("fresh memory cannot be read")
            }
            OutputBytes::Fresh(bytes) => CursorMut::fresh(bytes),
        };
        let residual_strides = if let Residual::Other((_, own)) = residual {
            own
        } else {
            strides
        };
        let residual = match residual {
            Residual::None => None,
            Residual::Output => Some(output.read_only()),
            Residual::Other((other, _)) => {
                check(other.len(), residual_strides);
                Some(Cursor::from(other))
            }
        };
        let before_residual = epilogue
            .stages
            .before_residual
            .as_ref()
            .filter(|_| residual.is_some());
        let has_curve = epilogue.stages.activation.is_some() || epilogue.stages.has_slopes;
        let sink = Sink {
            cpu,
            output,
            strides,
            residual,
            residual_strides,
            finishing: epilogue.finishing,
            limits: before_residual.unwrap_or(&epilogue.limits),
            stages: (has_curve || before_residual.is_some()).then_some(&epilogue.stages),
            bias: Cursor::from(&epilogue.bias[..]),
            scale: Cursor::from(&epilogue.scale[..]),
            slopes: Cursor::from(&epilogue.slopes[..]),
            is_swapped: false,
        };
        Area {
            sink,
            extent,
            steps: dense_steps(extent, 1),
            channels,
        }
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

    /// Some evenly spaced places along each axis, and some of the channels. None of them may be
    /// empty.
    #[inline]
    pub fn select(&self, places: [Span; 4], channels: Range<usize>) -> Area<'a> {
        assert!(
            channels.start < channels.end && channels.end <= self.channels,
            "channels outside the area"
        );
        assert!(!self.sink.is_swapped);
        let mut area = Area {
            channels: channels.len(),
            ..*self
        };
        for (axis, Span { first, count, step }) in places.into_iter().enumerate() {
            let last = count
                .wrapping_sub(1)
                .saturating_mul(step)
                .saturating_add(first as usize);
            assert!(
                step > 0 && last < self.extent[axis],
                "pixels outside the area"
            );
            area.extent[axis] = count;
            area.steps[axis] = self.steps[axis].wrapping_mul(step);
        }
        let pixel = (1..4)
            .map(|axis| places[axis].first as usize * self.steps[axis])
            .sum();
        assert!(places[0].step == 1, "images are taken one after another");
        let start = self
            .sink
            .place(places[0].first as usize, pixel, channels.start);
        area.sink = self.sink.moved_to(start).with_terms_from(channels.start);
        area
    }

    /// Views a single line of floats with its channels as pixels, and its pixels as channels, which
    /// have no bias. The view takes only tiles.
    pub fn swapped(&self) -> Area<'a> {
        let [1, 1, 1, width] = self.extent else {
            panic!("only a single line can be swapped")
        };
        assert!(
            self.steps[3] == 1
                && width + MAX_LANES <= ZERO_WORDS
                && !self.sink.finishing.is_integer()
        );
        assert!(!self.sink.is_swapped);
        // A single pixel counts as channels-last, with a stride between pixels that nothing uses.
        let swap = |strides: Strides| {
            if width == 1 {
                Strides {
                    pixel: 1,
                    ..strides
                }
            } else {
                strides
            }
            .swapped()
        };
        let strides = swap(self.sink.strides);
        let residual_strides = swap(self.sink.residual_strides);
        let sink = Sink {
            strides,
            residual_strides,
            bias: Cursor::from(zeros()),
            is_swapped: true,
            ..self.sink
        };
        Area {
            sink,
            extent: [1, 1, 1, self.channels],
            steps: [0, 0, 0, 1],
            channels: width,
        }
    }

    /// The lines of the area's first channel and plane, if they are words side by side.
    pub fn coming(&self) -> Option<Coming<'a>> {
        let is_dense = matches!(self.sink.finishing, Finishing::F32 | Finishing::F64)
            && self.sink.strides.pixel == 1
            && self.steps[3] == 1;
        is_dense.then(|| Coming::new(self.sink.output.read_only(), self.steps[2]))
    }

    pub fn bias<T: Real>(&self, channel: usize) -> T {
        self.sink.cpu.assert_words::<T>();
        assert!(channel < self.channels);
        // SAFETY: the table has each of the area's channels.
        unsafe { self.sink.bias.cast().skip(channel).read() }
    }

    /// Whether kernels can finish their tiles straight into the area, which they can if the
    /// channels lie side by side.
    pub fn takes_tiles(&self) -> bool {
        self.sink.strides.channel == 1 && self.sink.residual_strides.channel == 1
    }

    /// The sink for a kernel that stores tiles of this kind of sums.
    #[inline]
    pub(in crate::kernel) fn sink(&self, integer: bool) -> &Sink<'a> {
        assert!(self.takes_tiles() && integer == self.sink.finishing.is_integer());
        &self.sink
    }

    /// Lets `fill` store each output of the area once. If the activation can wait, it gets an area
    /// without one.
    ///
    /// The kernels take only one thing on trust, here and for fresh memory: that every output is
    /// written.
    #[inline]
    pub fn filled_by(&self, fill: &mut dyn FnMut(&Area<'a>)) {
        let Strides {
            image,
            pixel,
            channel,
        } = self.sink.strides;
        let along = |axis: usize| Dimension {
            count: self.extent[axis],
            step: self.steps[axis].wrapping_mul(pixel),
        };
        let axes = || {
            let images = Dimension {
                count: self.extent[0],
                step: image,
            };
            let channels = Dimension {
                count: self.channels,
                step: channel,
            };
            [images, along(1), along(2), along(3), channels]
        };
        let Some(deferred) = Deferred::of(&self.sink, axes) else {
            return fill(self);
        };
        fill(&Area {
            sink: Sink {
                stages: None,
                ..self.sink
            },
            ..*self
        });
        // SAFETY: the box is this area, which has just been filled.
        unsafe { deferred.finish() }
    }

    /// Finishes all of the area. Each row of the sums must be readable up to a whole number of
    /// vectors.
    #[inline]
    pub fn finish(&self, sums: Sums<'_>) {
        if self.sink.stages.is_none() {
            return self.finish_lines(sums);
        }
        self.filled_by(&mut |area| area.finish_lines(sums))
    }

    fn finish_lines(
        &self,
        Sums {
            words,
            steps: sum_steps,
            channel_step,
            floats,
        }: Sums<'_>,
    ) {
        let [images, depth, height, width] = self.extent;
        let [_, _, down, across] = self.steps;
        let cpu = &*self.sink.cpu;
        assert!(!self.sink.is_swapped);
        // Channels that lie apart in the sums are finished one plane at a time.
        let planes = if channel_step == 1 { 1 } else { self.channels };
        let channels = if channel_step == 1 { self.channels } else { 1 };
        let reach = (planes - 1)
            .saturating_mul(channel_step)
            .saturating_add(channels.next_multiple_of(cpu.lanes));
        assert_holds(
            whole_words(words, cpu.word_bytes),
            self.extent,
            sum_steps,
            reach,
        );
        // Lines that follow each other on both sides are one long line.
        let follow =
            down == width.wrapping_mul(across) && sum_steps[2] == width.wrapping_mul(sum_steps[3]);
        let extent = if follow {
            [images, depth, 1, height * width]
        } else {
            self.extent
        };
        for plane in 0..planes {
            let moved;
            let mut sink = &self.sink;
            if plane > 0 {
                moved = sink
                    .moved_to(sink.place(0, 0, plane))
                    .with_terms_from(plane);
                sink = &moved;
            }
            let sums = Cursor::from(words).skip(plane * channel_step * cpu.word_bytes);
            // SAFETY: the lines lie in this area, and the sums were checked.
            unsafe {
                Lines {
                    sink,
                    extent,
                    steps: self.steps,
                    channels,
                    sums,
                    sum_steps,
                    float_sums: floats,
                }
                .finish()
            }
        }
    }
}
