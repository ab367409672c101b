//! The vector loops that all packing comes down to.
#![allow(unsafe_code)]

use crate::conversion::Conversion;
use crate::cpu::convert::{
    BytesToF32, BytesToF64, BytesToI16, Convert, FromBf16, FromF16, FromF32, FromF64,
};
use crate::cpu::{Cpu, Cursor, CursorMut, MAX_LANES, Real, Routine, Simd};

/// Up to this many channels, a plain loop beats filling a fraction of each vector.
const FEW_CHANNELS: usize = 4;

/// Pixels at a constant step in any layout, and the rows of operands that they become, with the
/// channels side by side.
#[derive(Clone, Copy)]
pub struct PixelRun {
    pub count: usize,
    pub channels: usize,
    pub pixel_stride: usize,
    pub channel_stride: usize,
    /// The operands from one row to the next.
    pub pitch: usize,
}

impl PixelRun {
    /// Converts the run from the start of `from` into the start of `to`. Gives `None` if the run is
    /// empty, or leaves either slice.
    #[inline]
    pub fn copy(self, cpu: Cpu, conversion: Conversion, from: &[u8], to: &mut [u8]) -> Option<()> {
        let last_pixel = self.count.checked_sub(1)?;
        let last_channel = self.channels.checked_sub(1)?;
        let last_read = last_pixel
            .checked_mul(self.pixel_stride)?
            .checked_add(last_channel.checked_mul(self.channel_stride)?)?;
        let last_written = last_pixel
            .checked_mul(self.pitch)?
            .checked_add(last_channel)?;
        macro_rules! copy {
            ($convert:expr) => {
                CopyPixels::checked($convert, self, from, last_read, to, last_written)
                    .map(|copy| copy.on(cpu))
            };
        }
        match conversion {
            Conversion::F32 => copy!(FromF32),
            Conversion::F64 => copy!(FromF64),
            Conversion::F16 => copy!(FromF16),
            Conversion::Bf16 => copy!(FromBf16),
            Conversion::Bytes(bytes) => copy!(bytes),
            Conversion::BytesToI16(bytes) => copy!(BytesToI16(bytes)),
            Conversion::BytesToF32(bytes) => copy!(BytesToF32(bytes)),
            Conversion::BytesToF64(bytes) => copy!(BytesToF64(bytes)),
        }
    }
}

/// A run that lies within both its slices. What lies between two rows keeps its value.
#[derive(Clone, Copy)]
struct CopyPixels<'a, C: Convert> {
    convert: C,
    from: Cursor<'a, C::From>,
    to: CursorMut<'a, C::To>,
    run: PixelRun,
}

impl<C: Convert> Routine for CopyPixels<'_, C> {
    type Real = C::Word;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let PixelRun {
            count,
            channels,
            pixel_stride,
            channel_stride,
            pitch,
        } = self.run;
        let side_by_side = channel_stride == 1 || channels == 1;
        if side_by_side && pixel_stride == channels && pitch == channels {
            self.run = PixelRun {
                count: 1,
                channels: count * channels,
                channel_stride: 1,
                ..self.run
            };
        }
        match (self.run.channels, pixel_stride) {
            (1, 2) if const { Self::PER_WORD == 1 } && pitch == 1 => self.every_other(simd),
            (1, 3) if const { Self::PER_WORD == 1 } && pitch == 1 => self.every_nth::<S, 3>(simd),
            (1, 4) if const { Self::PER_WORD == 1 } && pitch == 1 => self.every_nth::<S, 4>(simd),
            (3, 3) if const { Self::PER_WORD > 1 } && channel_stride == 1 && pitch == 4 => {
                self.byte_triples(simd)
            }
            // With a constant count, the channels of a colour image are copied without a loop.
            (3, _) => self.one_by_one(simd, 0, 0..3),
            (1, _) => self.one_by_one(simd, 0, 0..1),
            (few @ ..=FEW_CHANNELS, _) => self.one_by_one(simd, 0, 0..few),
            _ if side_by_side => self.along_channels(simd),
            (_, 1) => self.transposed::<S, 1>(simd),
            (_, 2) => self.transposed::<S, 2>(simd),
            // One channel at a time, so that its cache lines are used up before the next one's
            // evict them.
            _ => {
                for channel in 0..channels {
                    self.one_by_one(simd, 0, channel..channel + 1);
                }
            }
        }
    }
}

impl<'a, C: Convert> CopyPixels<'a, C> {
    /// The operands in a word.
    const PER_WORD: usize = size_of::<C::Word>() / size_of::<C::To>();

    #[inline(always)]
    fn on(self, cpu: Cpu) {
        cpu.with_words::<C::Word>().run(self)
    }

    #[inline(always)]
    fn checked(
        convert: C,
        run: PixelRun,
        from: &'a [u8],
        last_read: usize,
        to: &'a mut [u8],
        last_written: usize,
    ) -> Option<Self> {
        let fits = last_read < from.len() / size_of::<C::From>()
            && last_written < to.len() / size_of::<C::To>();
        fits.then(|| CopyPixels {
            convert,
            from: Cursor::from(from).cast(),
            to: CursorMut::from(to).cast(),
            run,
        })
    }

    /// Copies some channels of the pixels from `first` on.
    #[inline(always)]
    fn one_by_one<S: Simd>(self, simd: S, first: usize, channels: std::ops::Range<usize>) {
        let run = self.run;
        assert!(channels.end <= run.channels);
        for pixel in first..run.count {
            for channel in channels.clone() {
                // SAFETY: the pixel and the channel are the run's.
                unsafe {
                    let value = self
                        .from
                        .skip(pixel * run.pixel_stride + channel * run.channel_stride)
                        .read();
                    self.to
                        .skip(pixel * run.pitch + channel)
                        .write(self.convert.one(simd, value));
                }
            }
        }
    }

    /// Gives each pixel of a colour image four operands, of which the last stays as it is.
    #[inline(always)]
    fn byte_triples<S: Simd>(self, simd: S) {
        // Each pixel starts in one of the loaded `words`, at one of its `bits`.
        let words = simd.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| {
            3 * lane as u32 / 4
        }));
        let bits = simd.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| {
            3 * lane as u32 % 4 * 8
        }));
        // The mask covers three operands of every four, as bytes or as i16.
        let mask_pair = [[0xff_ffff; 2], [u32::MAX, 0xffff]][usize::from(Self::PER_WORD == 2)];
        let mask = simd.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| {
            mask_pair[lane % 2]
        }));
        let one = simd.splat_i32(1);
        let mut done = 0;
        while 3 * done + 4 * S::LANES <= 3 * self.run.count {
            // SAFETY: whole vectors are read and written only while they end before the last pixel
            // does.
            unsafe {
                let bytes = self.from.skip(3 * done).load(simd);
                let low = simd.shift_right(simd.permute(bytes, words), bits);
                let next = simd.shift_left(simd.permute(bytes, simd.add_i32(words, one)), one);
                let triples = simd.or(
                    low,
                    simd.shift_left(next, simd.sub_i32(simd.splat_i32(31), bits)),
                );
                let to = self.to.skip(4 * done);
                let old = to.load(simd);
                let new = self.convert.dense(simd, triples);
                to.write(simd.xor(old, simd.and(simd.xor(old, new), mask)));
            }
            done += S::LANES * Self::PER_WORD / 4;
        }
        self.one_by_one(simd, done, 0..3)
    }

    /// Copies one channel whose pixels lie two elements apart.
    #[inline(always)]
    fn every_other<S: Simd>(self, simd: S) {
        let count = self.run.count;
        if count < S::LANES {
            return self.one_by_one(simd, 0, 0..1);
        }
        for pixel in overlapping(count, S::LANES) {
            // SAFETY: the vector ends at or before the last pixel.
            unsafe {
                self.to
                    .skip(pixel)
                    .write(self.load_strided::<S, 2>(simd, 2 * pixel, S::LANES))
            };
        }
    }

    /// Copies one channel whose pixels lie `STRIDE` elements apart, as in a colour image or one
    /// phase of a stride.
    #[inline(always)]
    fn every_nth<S: Simd, const STRIDE: usize>(self, simd: S) {
        // `places` tells where each lane's element lies. The mask of each load selects the lanes
        // that it supplies.
        let place = |half: usize| half / C::Word::HALVES * STRIDE;
        let places = simd.load(&std::array::from_fn::<_, MAX_LANES, _>(|half| {
            place(half) as u32
        }));
        let masks: [[i32; MAX_LANES]; STRIDE] = std::array::from_fn(|load| {
            std::array::from_fn(|half| -i32::from(place(half) / S::LANES == load))
        });
        let mut done = 0;
        while done + S::LANES < self.run.count {
            let mut words = simd.zero();
            // SAFETY: the loads end before the pixel after these, which is the run's too.
            unsafe {
                for (load, mask) in masks.iter().enumerate() {
                    let loaded = self
                        .from
                        .skip(STRIDE * done + load * S::LANES)
                        .load_first(simd, S::LANES);
                    let placed = simd.permute(self.convert.spread(simd, loaded), places);
                    words = simd.or(words, simd.and(placed, simd.load(mask)));
                }
                self.to.skip(done).write(words);
            }
            done += S::LANES;
        }
        self.one_by_one(simd, done, 0..1)
    }

    /// Copies pixels whose channels lie side by side, a vector of channels at a time.
    #[inline(always)]
    fn along_channels<S: Simd>(self, simd: S) {
        let run = self.run;
        let step = S::LANES * Self::PER_WORD;
        for pixel in 0..run.count {
            let from = self.from.skip(pixel * run.pixel_stride);
            let to = self.to.skip(pixel * run.pitch);
            macro_rules! copy_channels {
                ($first:expr, $count:expr) => {
                    // SAFETY: every copy ends at or before the last channel.
                    unsafe {
                        let operands = self
                            .convert
                            .dense(simd, from.skip($first).load_first(simd, $count));
                        to.skip($first).store_first(simd, $count, operands)
                    }
                };
            }
            if run.channels < step {
                copy_channels!(0, run.channels);
                continue;
            }
            let mut channel = 0;
            while channel + step < run.channels {
                copy_channels!(channel, step);
                channel += step;
            }
            copy_channels!(run.channels - step, step);
        }
    }

    /// Transposes planes into rows of channels, one square of vectors at a time.
    #[inline(always)]
    fn transposed<S: Simd, const STRIDE: usize>(self, simd: S) {
        let step = S::LANES * Self::PER_WORD;
        let channels = step.min(self.run.channels);
        let pixels = S::LANES.min(self.run.count);
        for channel in overlapping(self.run.channels, channels) {
            for pixel in overlapping(self.run.count, pixels) {
                // SAFETY: the square lies within the run.
                unsafe {
                    if (channels, pixels) == (step, S::LANES) {
                        self.square::<S, STRIDE>(simd, channel, step, pixel, S::LANES);
                    } else {
                        // Unknown counts keep the loops of this rare case rolled.
                        let (channels, pixels) = std::hint::black_box((channels, pixels));
                        self.square::<S, STRIDE>(simd, channel, channels, pixel, pixels);
                    }
                }
            }
        }
    }

    /// Transposes one square, which starts at `channel` and `pixel`.
    ///
    /// # Safety
    /// The channels and pixels are the run's, and fill at most a vector each.
    #[inline(always)]
    unsafe fn square<S: Simd, const STRIDE: usize>(
        self,
        simd: S,
        channel: usize,
        channels: usize,
        pixel: usize,
        pixels: usize,
    ) {
        let mut words = [simd.zero(); MAX_LANES];
        for (index, word) in words[..channels.div_ceil(Self::PER_WORD)]
            .iter_mut()
            .enumerate()
        {
            for part in 0..Self::PER_WORD {
                let channel = channel + (index * Self::PER_WORD + part).min(channels - 1);
                let at = channel * self.run.channel_stride + pixel * STRIDE;
                // SAFETY: these are the square's pixels in one of its channels.
                let lanes = unsafe { self.load_strided::<S, STRIDE>(simd, at, pixels) };
                *word = simd.or(
                    *word,
                    simd.shift_left(lanes, simd.splat_i32((part * 32 / Self::PER_WORD) as i32)),
                );
            }
        }
        simd.transpose(&mut words);
        let mut to = self.to.step(pixel * self.run.pitch + channel);
        for row in &words[..pixels] {
            // SAFETY: these are the square's channels in one of its rows.
            unsafe { to.store_first(simd, channels, *row) };
            to = to.step(self.run.pitch);
        }
    }

    /// Reads and converts `count` elements that lie `STRIDE` apart, which is 1 or 2, one to a lane.
    ///
    /// # Safety
    /// The first and the last of them are the run's, and `count` is from 1 to the number of lanes.
    #[inline(always)]
    unsafe fn load_strided<S: Simd, const STRIDE: usize>(
        self,
        simd: S,
        at: usize,
        count: usize,
    ) -> S::Vector {
        let from = self.from.step(at);
        let length = (count - 1) * STRIDE + 1;
        // SAFETY: no load goes past `length` elements.
        unsafe {
            let first = self
                .convert
                .spread(simd, from.load_first(simd, length.min(S::LANES)));
            if STRIDE == 1 {
                return first;
            }
            // The second load starts one early, so that it can end on the last element.
            let second = from
                .skip(length.min(S::LANES - 1))
                .load_first(simd, length.saturating_sub(S::LANES - 1));
            simd.even_then_odd(first, self.convert.spread(simd, second))
        }
    }
}

/// The starts of chunks of `size` that cover `0..len`. The last overlaps its neighbour rather than
/// being ragged.
#[inline(always)]
fn overlapping(len: usize, size: usize) -> impl Iterator<Item = usize> {
    (0..len)
        .step_by(size)
        .map(move |start| start.min(len - size))
}
