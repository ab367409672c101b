//! Where sums go: through the epilogue, into the caller's output in the caller's layout.

use std::marker::PhantomData;
use std::ops::Range;

use conv_pack::Isa;
use conv_pack::simd::{MAX_LANES, Routine, Simd, dispatch, prefetch};
use conv_pack::source::Strides;

use crate::finish::{Finish, Finishing, Limits, Terms, with_finish};
use crate::kernel::ZEROS;

/// The output of one run, with its epilogue.
///
/// Its methods need `isa` to be available, every element that they are given to lie in the output and in the residual,
/// and no other thread to touch those elements.
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    pub isa: Isa,
    pub finishing: Finishing,
    pub limits: Limits,
    /// A word for each channel, and a whole vector after the last.
    pub bias: *const f32,
    /// Likewise, for integer sums only.
    pub scale: *const f32,
    /// Whether integer sums arrive as f32.
    pub float_sums: bool,
    pub output: *mut u8,
    pub strides: Strides,
    /// Null, another tensor, or the output itself.
    pub residual: *const u8,
    pub residual_strides: Strides,
}

// SAFETY: threads write to different elements, as the methods require.
unsafe impl Sync for Sink {}

/// Pixels of one image at a constant step, and a range of their channels.
#[derive(Clone, Debug)]
pub struct Line {
    pub image: usize,
    pub pixel: usize,
    pub step: usize,
    pub count: usize,
    pub channels: Range<usize>,
}

/// The bias and scale of the channel in each lane.
#[derive(Clone, Copy)]
pub struct ChannelTerms<V> {
    pub bias: V,
    pub scale: V,
}

impl Sink {
    /// A sink that leaves f32 sums of a few channels as they are, in rows `pitch` words apart.
    pub fn unchanged(isa: Isa, rows: *mut f32, pitch: usize) -> Sink {
        let (strides, bias) = (Strides { image: 0, pixel: pitch, channel: 1 }, ZEROS.as_ptr());
        Sink {
            isa,
            finishing: Finishing::F32,
            limits: Limits { low: f32::NEG_INFINITY, high: f32::INFINITY, ..Limits::default() },
            bias,
            scale: bias,
            float_sums: false,
            output: rows.cast(),
            strides,
            residual: std::ptr::null(),
            residual_strides: strides,
        }
    }

    /// Whether a vector of channels can be stored as it is. Pixels may then be numbered on across images.
    pub fn channels_last(&self) -> bool {
        self.strides.channel == 1 && self.residual_strides.channel == 1
    }

    /// The sink that counts its images, pixels and channels from this element. Its terms stay where they are.
    pub fn skip(&self, image: usize, pixel: usize, channel: usize) -> Sink {
        let size = with_finish!(self.finishing, F => size_of::<<F as Finish>::Output>());
        let [output, residual] = self.at(image, pixel, channel).map(|elements| elements * size);
        let residual = if self.residual.is_null() { self.residual } else { self.residual.wrapping_add(residual) };
        Sink { output: self.output.wrapping_add(output), residual, ..*self }
    }

    /// The terms of the channels from `channel` on.
    ///
    /// # Safety
    /// The channel exists.
    #[inline(always)]
    pub unsafe fn terms<S: Simd, F: Finish>(&self, simd: S, channel: usize) -> ChannelTerms<S::Vector> {
        // SAFETY: both tables reach a vector past the last channel.
        unsafe {
            let scale = if F::INTEGER { simd.load(self.scale.add(channel)) } else { simd.zero() };
            ChannelTerms { bias: simd.load(self.bias.add(channel)), scale }
        }
    }

    /// The same for a kernel, whose integer sums start from their bias.
    ///
    /// # Safety
    /// The channel exists.
    #[inline(always)]
    pub unsafe fn late_terms<S: Simd, F: Finish>(&self, simd: S, channel: usize) -> ChannelTerms<S::Vector> {
        // SAFETY: passed on from the caller.
        let terms = unsafe { self.terms::<S, F>(simd, channel) };
        if F::INTEGER { ChannelTerms { bias: simd.zero(), ..terms } } else { terms }
    }

    /// The terms of one channel in every lane.
    #[inline(always)]
    unsafe fn splat_terms<S: Simd, F: Finish>(&self, simd: S, channel: usize) -> ChannelTerms<S::Vector> {
        // SAFETY: the caller's channel exists.
        unsafe {
            let scale = if F::INTEGER { simd.splat(*self.scale.add(channel)) } else { simd.zero() };
            ChannelTerms { bias: simd.splat(*self.bias.add(channel)), scale }
        }
    }

    /// The index of an element in the output and in the residual.
    #[inline(always)]
    pub fn at(&self, image: usize, pixel: usize, channel: usize) -> [usize; 2] {
        [self.strides.at(image, pixel, channel), self.residual_strides.at(image, pixel, channel)]
    }

    /// The same for a [`channels_last`](Self::channels_last) sink.
    #[inline(always)]
    pub fn at_pixel(&self, pixel: usize, channel: usize) -> [usize; 2] {
        [pixel * self.strides.pixel + channel, pixel * self.residual_strides.pixel + channel]
    }

    /// Finishes the first `count` lanes of `sum` into consecutive elements.
    ///
    /// # Safety
    /// See the type. `F` is the sink's kind of epilogue.
    #[inline(always)]
    pub unsafe fn store<S: Simd, F: Finish>(
        &self,
        simd: S,
        sum: S::Vector,
        ChannelTerms { bias, scale }: ChannelTerms<S::Vector>,
        [at, residual_at]: [usize; 2],
        count: usize,
    ) {
        let size = size_of::<F::Output>();
        // SAFETY: the caller vouches for `count` elements at both indices.
        unsafe {
            let residual = match self.residual.is_null() {
                true => None,
                false => Some(simd.load_bytes(self.residual.add(residual_at * size), count * size)),
            };
            let outputs = F::apply(simd, &self.limits, Terms { sum, bias, scale, residual });
            simd.store_bytes(self.output.add(at * size), count * size, outputs);
        }
    }

    /// Finishes a line whose sums lie in a row for each pixel, `pitch` words apart.
    ///
    /// # Safety
    /// See the type. Each row is readable up to a whole number of vectors.
    pub unsafe fn finish_rows(&self, sums: *const f32, pitch: usize, line: Line) {
        // SAFETY: passed on from the caller.
        unsafe { self.finish(Sums::Rows { pitch }, sums, line) }
    }

    /// Finishes a line of one channel, whose sums lie side by side.
    ///
    /// # Safety
    /// See the type. A whole vector is readable from each of the sums.
    pub unsafe fn finish_plane(&self, sums: *const f32, line: Line) {
        // SAFETY: passed on from the caller.
        unsafe { self.finish(Sums::Plane, sums, line) }
    }

    unsafe fn finish(&self, order: Sums, sums: *const f32, line: Line) {
        // SAFETY: passed on from the caller.
        unsafe {
            with_finish!(self.finishing, F => dispatch(self.isa, FinishLine::<F> { sink: self, order, sums, line, kind: PhantomData }))
        }
    }
}

#[derive(Clone, Copy)]
enum Sums {
    Rows { pitch: usize },
    Plane,
}

struct FinishLine<'a, F> {
    sink: &'a Sink,
    order: Sums,
    sums: *const f32,
    line: Line,
    kind: PhantomData<F>,
}

impl<F: Finish> Routine for FinishLine<'_, F> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        // A copy, which the compiler knows that no store can change.
        let sink = &{ *self.sink };
        let pixels_last = self.line.step == 1 && sink.strides.pixel == 1 && sink.residual_strides.pixel == 1;
        // SAFETY: each way visits the line's elements once, and reads the sums as the caller allows.
        unsafe {
            match self.order {
                Sums::Rows { pitch } if sink.channels_last() => self.along_channels(simd, sink, pitch, S::LANES),
                Sums::Rows { pitch } if pixels_last => self.transposed(simd, sink, pitch),
                Sums::Rows { pitch } => self.along_channels(simd, sink, pitch, 1),
                Sums::Plane if pixels_last => self.along_pixels(simd, sink),
                Sums::Plane => self.along_channels(simd, sink, 1, 1),
            }
        }
    }
}

impl<F: Finish> FinishLine<'_, F> {
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, sink: &Sink, at: usize, lanes: usize) -> S::Vector {
        // SAFETY: the caller stays within the sums.
        let sums = unsafe { if lanes == 1 { simd.splat(*self.sums.add(at)) } else { simd.load(self.sums.add(at)) } };
        if F::INTEGER && sink.float_sums { simd.round_to_i32(sums) } else { sums }
    }

    /// Stores `lanes` channels at a time, which is a whole vector or 1.
    #[inline(always)]
    unsafe fn along_channels<S: Simd>(&self, simd: S, sink: &Sink, pitch: usize, lanes: usize) {
        let Line { image, pixel, step, count, ref channels } = self.line;
        let whole = channels.len() / lanes * lanes;
        for index in 0..count {
            let pixel = pixel + index * step;
            // SAFETY: the pixel and the channels are the line's.
            unsafe {
                for column in (0..whole).step_by(lanes) {
                    let (sum, channel) =
                        (self.load(simd, sink, index * pitch + column, lanes), channels.start + column);
                    sink.store::<S, F>(
                        simd,
                        sum,
                        sink.terms::<S, F>(simd, channel),
                        sink.at(image, pixel, channel),
                        lanes,
                    );
                }
                if whole < channels.len() {
                    let (sum, channel) = (self.load(simd, sink, index * pitch + whole, lanes), channels.start + whole);
                    let at = sink.at(image, pixel, channel);
                    sink.store::<S, F>(simd, sum, sink.terms::<S, F>(simd, channel), at, channels.end - channel);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn along_pixels<S: Simd>(&self, simd: S, sink: &Sink) {
        let Line { image, pixel, count, ref channels, .. } = self.line;
        // SAFETY: the pixels and the channel are the line's.
        unsafe {
            let terms = sink.splat_terms::<S, F>(simd, channels.start);
            for index in (0..count).step_by(S::LANES) {
                let (sum, at) = (self.load(simd, sink, index, S::LANES), sink.at(image, pixel + index, channels.start));
                sink.store::<S, F>(simd, sum, terms, at, S::LANES.min(count - index));
            }
        }
    }

    #[inline(always)]
    unsafe fn transposed<S: Simd>(&self, simd: S, sink: &Sink, pitch: usize) {
        let (count, columns) = (self.line.count, self.line.channels.len());
        for column in (0..columns).step_by(S::LANES) {
            for index in (0..count).step_by(S::LANES) {
                let size = [S::LANES.min(count - index), S::LANES.min(columns - column)];
                // SAFETY: the square lies within the line.
                unsafe {
                    if size == [S::LANES; 2] {
                        self.square(simd, sink, pitch, [index, column], [S::LANES; 2]);
                    } else {
                        self.square(simd, sink, pitch, [index, column], size);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn square<S: Simd>(
        &self,
        simd: S,
        sink: &Sink,
        pitch: usize,
        [index, column]: [usize; 2],
        [pixels, channels]: [usize; 2],
    ) {
        let mut square = [simd.zero(); MAX_LANES];
        // SAFETY: only `pixels` rows are read, and `channels` channels of those pixels are written.
        unsafe {
            for (row, sums) in square[..S::LANES].iter_mut().enumerate() {
                *sums = self.load(simd, sink, (index + row.min(pixels - 1)) * pitch + column, S::LANES);
            }
            simd.transpose(&mut square);
            let first = self.line.channels.start + column;
            let mut at = sink.at(self.line.image, self.line.pixel + index, first);
            // The next channels' stores, if there are any, would each begin a stream that the hardware has not seen.
            let more_channels = (first + S::LANES + channels) * sink.strides.channel <= sink.strides.image;
            let ahead = S::LANES * if more_channels { sink.strides.channel } else { 1 };
            for (row, sums) in square[..channels].iter().enumerate() {
                prefetch(sink.output.cast::<F::Output>().wrapping_add(at[0] + ahead));
                sink.store::<S, F>(simd, *sums, sink.splat_terms::<S, F>(simd, first + row), at, pixels);
                at = [at[0] + sink.strides.channel, at[1] + sink.residual_strides.channel];
            }
        }
    }
}
