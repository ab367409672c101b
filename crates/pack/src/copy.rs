//! The vector loops that all packing comes down to.

use crate::convert::Convert;
use crate::simd::{MAX_LANES, Routine, Simd};

/// Up to this many channels, a plain loop beats filling a fraction of each vector.
const FEW_CHANNELS: usize = 4;

/// Converts a run of pixels, in any layout, into rows of operands with the channels side by side.
///
/// As a [`Routine`], it needs all the elements that the fields describe to be readable, and `channels` operands in
/// each of the `count` rows to be writable. It changes nothing else, but may read and rewrite what lies between
/// two rows, which must be initialised.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct CopyPixels<C: Convert> {
    pub convert: C,
    pub from: *const C::From,
    pub count: usize,
    pub pixel_stride: usize,
    pub channels: usize,
    pub channel_stride: usize,
    pub to: *mut C::To,
    /// Operands from one row to the next.
    pub pitch: usize,
}

impl<C: Convert> Routine for CopyPixels<C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(mut self, simd: S) {
        let side_by_side = self.channel_stride == 1 || self.channels == 1;
        if side_by_side && self.pixel_stride == self.channels && self.pitch == self.channels {
            (self.count, self.channels, self.channel_stride) = (1, self.count * self.channels, 1);
        }
        // SAFETY: each of these visits the pixels and channels that the caller vouches for.
        unsafe {
            match self.pixel_stride {
                2 if self.pitch == 1 && Self::PER_WORD == 1 && self.channels == 1 => self.every_other(simd),
                3 if (self.channels, self.channel_stride, self.pitch, Self::PER_WORD) == (3, 1, 4, 4) => {
                    self.byte_triples(simd)
                }
                // With a constant count, the channels of a colour image are copied without a loop.
                _ if self.channels == 3 => CopyPixels { channels: 3, ..self }.one_by_one(),
                _ if self.channels == 1 => CopyPixels { channels: 1, ..self }.one_by_one(),
                _ if self.channels <= FEW_CHANNELS => self.one_by_one(),
                _ if side_by_side => self.along_channels(simd),
                1 => self.transposed::<S, 1>(simd),
                2 => self.transposed::<S, 2>(simd),
                // One channel at a time, so that its cache lines are used up before the next one's evict them.
                _ => (0..self.channels).for_each(|channel| {
                    let (from, to) = (self.from.add(channel * self.channel_stride), self.to.add(channel));
                    CopyPixels { from, to, channels: 1, ..self }.one_by_one()
                }),
            }
        }
    }
}

impl<C: Convert> CopyPixels<C> {
    const PER_WORD: usize = 4 / size_of::<C::To>();

    #[inline(always)]
    unsafe fn one_by_one(self) {
        for pixel in 0..self.count {
            for channel in 0..self.channels {
                // SAFETY: the pixel and the channel are in range.
                unsafe {
                    let value = self.from.add(pixel * self.pixel_stride + channel * self.channel_stride).read();
                    self.to.add(pixel * self.pitch + channel).write(self.convert.one(value));
                }
            }
        }
    }

    /// Gives each pixel of a colour image a word, whose last byte stays as it is.
    #[inline(always)]
    unsafe fn byte_triples<S: Simd>(self, simd: S) {
        let [words, bits] = const {
            let (mut tables, mut lane) = ([[0_u32; MAX_LANES]; 2], 0);
            while lane < MAX_LANES {
                (tables[0][lane], tables[1][lane]) = (3 * lane as u32 / 4, 3 * lane as u32 % 4 * 8);
                lane += 1;
            }
            tables
        };
        let mut done = 0;
        // SAFETY: whole vectors are read and written only while they end before the last pixel does.
        unsafe {
            let (words, bits, one) = (simd.load(words.as_ptr()), simd.load(bits.as_ptr()), simd.splat_i32(1));
            while 3 * done + 4 * S::LANES <= 3 * self.count {
                let (bytes, to) = (self.convert.dense(simd, simd.load(self.from.add(3 * done))), self.to.add(4 * done));
                let low = simd.shift_right(simd.permute(bytes, words), bits);
                let next = simd.shift_left(simd.permute(bytes, simd.add_i32(words, one)), one);
                let triples = simd.or(low, simd.shift_left(next, simd.sub_i32(simd.splat_i32(31), bits)));
                let kept = simd.and(simd.load(to), simd.splat_i32(!0xff_ffff));
                simd.store(to, simd.or(simd.and(triples, simd.splat_i32(0xff_ffff)), kept));
                done += S::LANES;
            }
            let (from, to) = (self.from.add(3 * done), self.to.add(4 * done));
            CopyPixels { from, to, count: self.count - done, channels: 3, ..self }.one_by_one()
        }
    }

    #[inline(always)]
    unsafe fn every_other<S: Simd>(self, simd: S) {
        let count = S::LANES.min(self.count);
        for pixel in (0..self.count).step_by(S::LANES).map(|pixel| pixel.min(self.count - count)) {
            // SAFETY: the piece ends at or before the last pixel.
            unsafe {
                let lanes = load_strided::<S, C, 2>(simd, self.convert, self.from.add(2 * pixel), count);
                simd.store_bytes(self.to.add(pixel).cast(), 4 * count, lanes);
            }
        }
    }

    #[inline(always)]
    unsafe fn along_channels<S: Simd>(self, simd: S) {
        let step = S::LANES * Self::PER_WORD;
        for pixel in 0..self.count {
            // SAFETY: every piece ends at or before the last channel.
            unsafe {
                let (from, to) = (self.from.add(pixel * self.pixel_stride), self.to.add(pixel * self.pitch));
                if self.channels < step {
                    self.piece(simd, from, to, self.channels);
                    continue;
                }
                for channel in (0..self.channels - step).step_by(step) {
                    self.piece(simd, from.add(channel), to.add(channel), step);
                }
                self.piece(simd, from.add(self.channels - step), to.add(self.channels - step), step);
            }
        }
    }

    #[inline(always)]
    unsafe fn piece<S: Simd>(self, simd: S, from: *const C::From, to: *mut C::To, count: usize) {
        // SAFETY: the caller gives `count` elements on both sides.
        unsafe {
            let raw = simd.load_bytes(from.cast(), count * size_of::<C::From>());
            simd.store_bytes(to.cast(), count * size_of::<C::To>(), self.convert.dense(simd, raw));
        }
    }

    /// Goes square by square. The last square in each direction overlaps its neighbour rather than being ragged.
    #[inline(always)]
    unsafe fn transposed<S: Simd, const STRIDE: usize>(self, simd: S) {
        let step = S::LANES * Self::PER_WORD;
        let (channels, pixels) = (step.min(self.channels), S::LANES.min(self.count));
        for channel in (0..self.channels).step_by(step) {
            for pixel in (0..self.count).step_by(S::LANES) {
                let (channel, pixel) = (channel.min(self.channels - channels), pixel.min(self.count - pixels));
                // SAFETY: the square lies within the pixels and channels.
                unsafe {
                    if (channels, pixels) == (step, S::LANES) {
                        self.square::<S, STRIDE>(simd, channel, step, pixel, S::LANES);
                    } else {
                        self.square::<S, STRIDE>(simd, channel, channels, pixel, pixels);
                    }
                }
            }
        }
    }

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
        // SAFETY: only `channels` channels of `pixels` pixels are read and written.
        unsafe {
            let from = self.from.add(channel * self.channel_stride + pixel * STRIDE);
            for (index, word) in words[..S::LANES].iter_mut().enumerate().take(channels.div_ceil(Self::PER_WORD)) {
                for part in 0..Self::PER_WORD {
                    let channel = (index * Self::PER_WORD + part).min(channels - 1);
                    let lanes = load_strided::<S, C, STRIDE>(
                        simd,
                        self.convert,
                        from.add(channel * self.channel_stride),
                        pixels,
                    );
                    *word = simd.or(*word, simd.shift_left(lanes, simd.splat_i32((part * 32 / Self::PER_WORD) as i32)));
                }
            }
            simd.transpose(&mut words);
            for (index, row) in words[..pixels].iter().enumerate() {
                let to = self.to.add((pixel + index) * self.pitch + channel);
                simd.store_bytes(to.cast(), channels * size_of::<C::To>(), *row);
            }
        }
    }
}

/// Reads and converts `count` elements that lie `STRIDE` apart, which is 1 or 2, one to a lane.
///
/// # Safety
/// All from the first to the last of them is readable, and `count` is from 1 to the number of lanes.
#[inline(always)]
unsafe fn load_strided<S: Simd, C: Convert, const STRIDE: usize>(
    simd: S,
    convert: C,
    from: *const C::From,
    count: usize,
) -> S::Vector {
    let length = (count - 1) * STRIDE + 1;
    // SAFETY: no load goes past `length` elements.
    unsafe {
        if STRIDE == 1 {
            convert.load(simd, from, count)
        } else if count == S::LANES {
            // The second load starts one early, so that it ends on the last element.
            simd.even_then_odd(convert.load(simd, from, count), convert.load(simd, from.add(count - 1), count))
        } else if length > S::LANES {
            let rest = convert.load(simd, from.add(S::LANES - 1), length + 1 - S::LANES);
            simd.even_then_odd(convert.load(simd, from, S::LANES), rest)
        } else {
            simd.even_then_odd(convert.load(simd, from, length), simd.zero())
        }
    }
}

/// Adds up runs of bytes, each given by its start and length. As a [`Routine`], it needs them to be readable.
pub struct SumBytes<I>(pub I);

impl<I: Iterator<Item = (*const u8, usize)>> Routine for SumBytes<I> {
    type Output = i32;

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) -> i32 {
        let (step, ones, mut sums) = (4 * S::LANES, simd.splat_i32(0x0101_0101), simd.zero());
        for (start, length) in self.0 {
            for at in (0..length).step_by(step) {
                // SAFETY: the load ends within the run.
                sums = simd.dot_bytes(unsafe { simd.load_bytes(start.add(at), step.min(length - at)) }, ones, sums);
            }
        }
        simd.total_i32(sums)
    }
}
