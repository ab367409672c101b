//! The epilogue as a pass of its own, from sums in memory into any layout.

use std::marker::PhantomData;

use conv_pack::Strides;
use conv_pack::cpu::{Cursor, CursorMut, MAX_LANES, Routine, Simd};

use super::batch::{BATCH_VECTORS, Batch, Elements};
use super::numbers::{Finishing, Limits};
use super::sink::{Place, Sink, load_residual};
use super::steps::{Finish, Terms, with_finish};
use crate::kernel::bounds::offset;

/// Lines of pixels, and their sums.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub sink: &'a Sink<'a>,
    /// Images, planes, lines and pixels.
    pub extent: [usize; 4],
    /// The pixels from one place to the next along each axis of the extent.
    pub steps: [usize; 4],
    pub channels: usize,
    /// A row for each pixel, with the channels side by side.
    pub sums: Cursor<'a, u8>,
    pub sum_steps: [usize; 4],
    /// Whether integer sums arrive as f32.
    pub float_sums: bool,
}

impl Lines<'_> {
    /// # Safety
    /// The lines are the sink's own. Each row of sums can be read up to a whole number of vectors.
    /// Debug builds assert that at each access.
    #[inline]
    pub unsafe fn finish(self) {
        if self.sink.stages.is_none() {
            return with_finish!(self.sink.finishing, F => self.sink.cpu.run(FinishLines::<F>(self, PhantomData)));
        }
        let [images, depth, height, _] = self.extent;
        let mut room = None;
        for (image, z) in (0..images).flat_map(|image| (0..depth).map(move |z| (image, z))) {
            for y in 0..height {
                let sink = &self.sink.moved_to(self.sink.place(
                    image,
                    z * self.steps[1] + y * self.steps[2],
                    0,
                ));
                let sums = self
                    .sums
                    .skip(offset([image, z, y, 0], self.sum_steps) * sink.cpu.word_bytes);
                // SAFETY: this is one of the lines.
                unsafe { Lines { sink, sums, ..self }.in_stages(&mut room) };
            }
        }
    }

    /// Finishes the first line batch by batch. Sums that are not in the output's order go through
    /// `room` first.
    ///
    /// # Safety
    /// The contract of [`finish`](Self::finish) holds.
    unsafe fn in_stages(self, room: &mut Option<[f32; BATCH_VECTORS * MAX_LANES]>) {
        const NUMBERS: [usize; BATCH_VECTORS] = {
            let mut numbers = [0; BATCH_VECTORS];
            let mut index = 0;
            while index < BATCH_VECTORS {
                numbers[index] = index;
                index += 1;
            }
            numbers
        };
        let sink = self.sink;
        let width = self.extent[3];
        let lanes = sink.cpu.lanes;
        let pixel = sink.place(0, self.steps[3], 0);
        let channel = sink.place(0, 0, 1);
        let channels_last = self.channels > 1 && channel.output == 1 && channel.residual == 1;
        let most_channels = if channels_last {
            BATCH_VECTORS * lanes
        } else {
            lanes
        };
        let most_pixels = match channels_last {
            true => BATCH_VECTORS / self.channels.div_ceil(lanes).min(BATCH_VECTORS),
            false => BATCH_VECTORS / self.channels.min(lanes) * lanes,
        };
        // This kind of finishing leaves a word with its bias in the room.
        let finishing = match sink.finishing {
            Finishing::Requantize => Finishing::Dequantize,
            Finishing::F16 | Finishing::Bf16 => Finishing::F32,
            whole_words => whole_words,
        };
        for first in (0..self.channels).step_by(most_channels) {
            let channels = most_channels.min(self.channels - first);
            for x in (0..width).step_by(most_pixels) {
                let pixels = most_pixels.min(width - x);
                let count = if channels_last { pixels } else { channels };
                let len = if channels_last { channels } else { pixels };
                let own = &sink.moved_to(sink.place(0, x * self.steps[3], 0));
                let lines = &NUMBERS[..count];
                let sums = self
                    .sums
                    .skip((x * self.sum_steps[3] + first) * sink.cpu.word_bytes);
                let needs_rounding = self.float_sums && sink.finishing.is_integer();
                if channels_last && !needs_rounding {
                    let pitch = self.sum_steps[3];
                    let elements = Elements::Sums(first);
                    // SAFETY: these are sums of the line.
                    unsafe {
                        Batch {
                            sink: own,
                            values: sums,
                            pitch,
                            lines,
                            line_step: pixel,
                            len,
                            elements,
                        }
                        .finish()
                    };
                    continue;
                }
                let pitch = len.next_multiple_of(lanes);
                let strides = Strides {
                    image: 0,
                    pixel: pitch,
                    channel: 1,
                };
                let strides = if channels_last {
                    strides
                } else {
                    strides.swapped()
                };
                let line_step = if channels_last { pixel } else { channel };
                let step = if channels_last { channel } else { pixel };
                let room = room.get_or_insert_with(|| [0.0; _]);
                let early = Sink {
                    output: CursorMut::from(&mut room[..]).cast(),
                    strides,
                    residual: None,
                    residual_strides: strides,
                    finishing,
                    limits: &Limits::open(),
                    stages: None,
                    ..sink.with_terms_from(first)
                };
                // SAFETY: the room holds a batch, and these are sums of the line.
                unsafe {
                    Lines {
                        sink: &early,
                        extent: [1, 1, 1, pixels],
                        steps: [1; 4],
                        channels,
                        sums,
                        ..self
                    }
                    .finish();
                    let sink = &own.moved_to(sink.place(0, 0, first)).with_terms_from(first);
                    let values = Cursor::from(&room[..]).cast();
                    let elements = Elements::Values {
                        step,
                        are_channels: channels_last,
                    };
                    Batch {
                        sink,
                        values,
                        pitch,
                        lines,
                        line_step,
                        len,
                        elements,
                    }
                    .finish();
                }
            }
        }
    }
}

/// Lines that keep the contract of [`Lines::finish`], whose sink is of the kind `F` and has no
/// stages.
struct FinishLines<'a, F>(Lines<'a>, PhantomData<F>);

impl<F: Finish> Routine for FinishLines<'_, F> {
    type Real = F::Real;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Lines {
            extent: [images, depth, height, count],
            steps: [_, deep, down, step],
            channels,
            sum_steps,
            ..
        } = self.0;
        // The compiler knows that no store can change these local copies.
        let limits = &{ *self.0.sink.limits };
        let sink = Sink {
            limits,
            ..*self.0.sink
        };
        let channels_last = sink.strides.channel == 1 && sink.residual_strides.channel == 1;
        for image in 0..images {
            for z in 0..depth {
                for y in 0..height {
                    let line = Line::<F> {
                        sink: sink.moved::<F>(sink.place(image, z * deep + y * down, 0)),
                        step,
                        count,
                        channels,
                        sums: self.0.sums.cast().step(offset([image, z, y, 0], sum_steps)),
                        pitch: sum_steps[3],
                        float_sums: self.0.float_sums,
                    };
                    match channels {
                        1 if line.pitch == 1 => line.along_pixels(simd),
                        2.. if channels_last => line.along_channels(simd),
                        _ => line.transposed(simd),
                    }
                }
            }
        }
    }
}

/// One line of pixels, which keeps the contract of [`FinishLines`].
struct Line<'a, F: Finish> {
    /// The sink, from the line's first pixel on.
    sink: Sink<'a>,
    step: usize,
    count: usize,
    channels: usize,
    sums: Cursor<'a, F::Real>,
    pitch: usize,
    float_sums: bool,
}

impl<F: Finish> Line<'_, F> {
    #[inline(always)]
    fn place(&self, index: usize, channel: usize) -> Place {
        self.sink.place(0, index * self.step, channel)
    }

    /// # Safety
    /// The pixel and the channel are the line's, and the channel starts a vector.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, index: usize, channel: usize) -> S::Vector {
        // SAFETY: a row can be read up to a whole number of vectors.
        self.as_sums(simd, unsafe {
            self.sums.skip(index * self.pitch + channel).load(simd)
        })
    }

    #[inline(always)]
    fn as_sums<S: Simd>(&self, simd: S, loaded: S::Vector) -> S::Vector {
        if F::INTEGER && self.float_sums {
            simd.round_to_i32(loaded)
        } else {
            loaded
        }
    }

    /// The terms of one channel in every lane.
    ///
    /// # Safety
    /// The channel is the line's.
    #[inline(always)]
    unsafe fn splat_terms<S: Simd>(&self, simd: S, channel: usize) -> Terms<S::Vector> {
        // SAFETY: the tables have each channel.
        unsafe {
            let scale = if F::INTEGER {
                simd.splat(self.sink.scale.cast::<S::Real>().skip(channel).read())
            } else {
                simd.zero()
            };
            Terms {
                bias: simd.splat(self.sink.bias.cast::<S::Real>().skip(channel).read()),
                scale,
            }
        }
    }

    /// Finishes a line whose channels lie side by side, a vector of channels at a time.
    #[inline(always)]
    fn along_channels<S: Simd>(&self, simd: S) {
        for index in 0..self.count {
            let start = self.place(index, 0);
            let mut channel = 0;
            while channel < self.channels {
                let at = Place {
                    output: start.output + channel,
                    residual: start.residual + channel,
                };
                // SAFETY: the pixel and the channels are the line's, and these lie side by side.
                unsafe {
                    let terms = self.sink.terms::<S, F>(simd, channel);
                    self.sink.store::<S, F>(
                        simd,
                        self.load(simd, index, channel),
                        terms,
                        at,
                        self.channels - channel,
                    );
                }
                channel += S::LANES;
            }
        }
    }

    /// Finishes one channel of the pixels from `index` on, which need not lie side by side.
    ///
    /// # Safety
    /// The first pixel and the channel are the line's.
    #[inline(always)]
    unsafe fn store_pixels<S: Simd>(
        &self,
        simd: S,
        sum: S::Vector,
        terms: Terms<S::Vector>,
        at: Place,
        index: usize,
    ) {
        let sink = &self.sink;
        let count = S::LANES.min(self.count - index);
        // SAFETY: only pixels of the line are read and written.
        unsafe {
            let residual_step = sink.residual_strides.pixel * self.step;
            let residual =
                load_residual::<S, F>(simd, sink.residual, at.residual, residual_step, count);
            let outputs = F::whole(simd, sink.limits, sum, terms, residual);
            sink.output
                .cast::<F::Output>()
                .skip(at.output)
                .store_spaced(simd, sink.strides.pixel * self.step, count, outputs)
        }
    }

    /// Finishes a line of one channel, a vector of pixels at a time.
    #[inline(always)]
    fn along_pixels<S: Simd>(&self, simd: S) {
        let start = self.place(0, 0);
        let mut index = 0;
        // SAFETY: the line has one channel, whose pixels lie side by side in the sums.
        unsafe {
            let terms = self.splat_terms(simd, 0);
            if self.step == 1
                && self.sink.strides.pixel == 1
                && self.sink.residual_strides.pixel == 1
            {
                while index + S::LANES <= self.count {
                    let at = Place {
                        output: start.output + index,
                        residual: start.residual + index,
                    };
                    self.sink
                        .store::<S, F>(simd, self.load(simd, index, 0), terms, at, S::LANES);
                    index += S::LANES;
                }
            }
            if const { S::CPU.masks_lanes && !F::INTEGER && size_of::<F::Output>() == 4 }
                && self.sink.residual.is_none()
            {
                // With a constant step, the masks are constants too.
                index = match self.step * self.sink.strides.pixel {
                    2 => self.scatter_vectors(simd, terms, 2),
                    3 => self.scatter_vectors(simd, terms, 3),
                    4 => self.scatter_vectors(simd, terms, 4),
                    _ => index,
                };
            }
            while index < self.count {
                self.store_pixels(
                    simd,
                    self.load(simd, index, 0),
                    terms,
                    self.place(index, 0),
                    index,
                );
                index += S::LANES;
            }
        }
    }

    /// Finishes the whole vectors of pixels, and tells how many pixels that is.
    ///
    /// # Safety
    /// The line has one channel and no residual. Its pixels lie side by side in the sums, and
    /// `step` apart in the output.
    #[inline(always)]
    unsafe fn scatter_vectors<S: Simd>(
        &self,
        simd: S,
        terms: Terms<S::Vector>,
        step: usize,
    ) -> usize {
        let to = self.sink.output.cast::<F::Output>();
        let mut index = 0;
        while index + S::LANES <= self.count {
            // SAFETY: these pixels are the line's.
            unsafe {
                let outputs = F::whole(
                    simd,
                    self.sink.limits,
                    self.load(simd, index, 0),
                    terms,
                    None,
                );
                to.skip(index * step)
                    .store_spaced(simd, step, S::LANES, outputs);
            }
            index += S::LANES;
        }
        index
    }

    /// Turns rows of channels into planes, square by square.
    #[inline(always)]
    fn transposed<S: Simd>(&self, simd: S) {
        let strides = self.sink.strides;
        let mut square = [simd.zero(); MAX_LANES];
        let is_plain = self.step * strides.pixel == 1 && self.sink.residual.is_none();
        for first in (0..self.channels).step_by(S::LANES) {
            let channels = S::LANES.min(self.channels - first);
            // The next channels' stores, if there are any, would each begin a stream that the
            // hardware has not seen.
            let ahead = S::LANES
                * if first + S::LANES + channels <= self.channels {
                    strides.channel
                } else {
                    1
                };
            for index in (0..self.count).step_by(S::LANES) {
                // SAFETY: only the line's pixels and channels are read and written.
                unsafe {
                    let mut sums = self.sums.step(index * self.pitch + first);
                    let left = self.count - index;
                    for row in 0..S::LANES {
                        square[row] = self.as_sums(simd, sums.load(simd));
                        sums = sums.step(if row + 1 < left { self.pitch } else { 0 });
                    }
                    simd.transpose(&mut square);
                    let mut line = Line {
                        sink: self.sink.moved::<F>(self.place(index, first)),
                        ..*self
                    };
                    if const { !S::CPU.is_compact }
                        && is_plain
                        && left >= S::LANES
                        && channels == S::LANES
                    {
                        let mut to = line.sink.output.cast::<F::Output>();
                        for row in 0..S::LANES {
                            to.skip(ahead).prefetch();
                            let outputs = F::whole(
                                simd,
                                self.sink.limits,
                                square[row],
                                self.splat_terms(simd, first + row),
                                None,
                            );
                            to.store_first(simd, S::LANES, outputs);
                            to = to.step(strides.channel);
                        }
                        continue;
                    }
                    // Only this copy is indexed at run time, which leaves the square in registers.
                    let mut spilled = [simd.zero(); MAX_LANES];
                    spilled[..S::LANES].copy_from_slice(&square[..S::LANES]);
                    for row in 0..channels {
                        line.sink.output.cast::<F::Output>().skip(ahead).prefetch();
                        line.store_pixels(
                            simd,
                            spilled[row],
                            self.splat_terms(simd, first + row),
                            Place::default(),
                            index,
                        );
                        line.sink = line.sink.moved::<F>(self.place(0, 1));
                    }
                }
            }
        }
    }
}
