//! The copy that turns rows of floats into packets.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, MAX_LANES, Routine, Simd};

use super::packets::{MAX_CHANNELS, Packets};
use super::rounding::{ROW_NORM, Rounding};
use crate::kernel::bounds::assert_holds;

/// Below this norm, squares may have vanished.
const LEAST_NORM: f32 = 1e-15;

/// A sum with this has no fraction, and its low 16 bits are the other term as an i16.
const WHOLE: f32 = (3 << 22) as f32;

/// Rows of channels on their way into packets. The steps from row to row are in words.
pub struct RowScaling<'a> {
    pub packets: Packets,
    /// What each channel is multiplied by first. None is above 1.
    pub factors: &'a [f32],
    pub rows: usize,
    pub from: &'a [f32],
    pub from_step: usize,
    pub to: &'a mut [u32],
    pub to_step: usize,
}

impl RowScaling<'_> {
    /// Makes the copy, and tells whether it met an infinity.
    ///
    /// A packet with a NaN gets that as its scale. A packet with infinities gets their signs as its values, 0 for its
    /// other channels, and an infinite scale.
    pub fn copy(self, cpu: Cpu) -> bool {
        assert!(self.packets.channels() <= self.factors.len());
        assert_holds(self.from.len(), [self.rows], [self.from_step], self.packets.channels());
        assert_holds(self.to.len(), [self.rows], [self.to_step], self.packets.pixel_words());
        cpu.run(Checked(self))
    }
}

struct Checked<'a>(RowScaling<'a>);

/// One packet of a checked copy.
#[derive(Clone, Copy)]
struct Packet<'a> {
    from: Cursor<'a, f32>,
    factors: Cursor<'a, f32>,
    channels: usize,
    to: CursorMut<'a, u32>,
}

impl Routine for Checked<'_> {
    type Real = f32;
    type Output = bool;

    /// It takes a packet for each lane at a time, so that their norms share one transposition, root and division.
    #[inline(always)]
    fn run<S: Simd<Real = f32>>(self, simd: S) -> bool {
        let RowScaling { packets, factors, rows, from, from_step, to, to_step } = self.0;
        let pairs = packets.pairs();
        let first = Packet { from: from.into(), factors: factors.into(), channels: 0, to: to.into() };
        let mut batch = [first; MAX_LANES];
        let mut met_infinity = false;
        let [mut row, mut index] = [0; 2];
        while row < rows {
            let mut squares = [simd.zero(); MAX_LANES];
            let mut count = 0;
            while count < S::LANES && row < rows {
                let channels = packets.channels_of(index..index + 1);
                batch[count] = Packet {
                    from: first.from.skip(row * from_step + channels.start),
                    factors: first.factors.skip(channels.start),
                    channels: channels.end - channels.start,
                    to: first.to.skip(row * to_step + index * packets.words()),
                };
                // SAFETY: the slices were checked for these rows and packets.
                squares[count] = unsafe { batch[count].squares(simd, pairs) };
                count += 1;
                index += 1;
                if index == packets.count() {
                    index = 0;
                    row += 1;
                }
            }

            simd.transpose(&mut squares);
            let mut total = squares[0];
            for lane in 1..S::LANES {
                total = simd.add(total, squares[lane]);
            }
            let [mut norms, mut scales, mut inverses] = [[0.0_f32; MAX_LANES]; 3];
            simd.store(&mut norms[..S::LANES], total);
            for lane in 0..S::LANES {
                norms[lane] = norms[lane].sqrt();
                scales[lane] = norms[lane] * (1.0 / ROW_NORM) as f32;
                inverses[lane] = 1.0 / scales[lane];
            }

            for lane in 0..count {
                // SAFETY: the packet is one of the checked rows.
                unsafe {
                    if norms[lane] < LEAST_NORM || norms[lane] == f32::INFINITY {
                        met_infinity |= batch[lane].round_out_of_range(pairs);
                    } else {
                        batch[lane].round(simd, pairs, inverses[lane]);
                        batch[lane].to.skip(pairs).write(scales[lane]);
                    }
                }
            }
        }
        met_infinity
    }
}

/// The safety contract of each method: the packet lies in its slices, and has at most twice `pairs` channels.
impl Packet<'_> {
    /// The pairs that fill whole vectors, and have both their channels.
    #[inline(always)]
    fn whole_pairs<S: Simd>(self, pairs: usize) -> usize {
        self.channels.saturating_sub(pairs) / S::LANES * S::LANES
    }

    /// A vector of channels times their factors.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, channel: usize) -> S::Vector {
        // SAFETY: the caller names a whole vector of the packet's channels.
        unsafe { simd.mul(self.from.skip(channel).load(simd), self.factors.skip(channel).load(simd)) }
    }

    /// As `load`, with zeros from the channel `end` on, or from the packet's own end.
    #[inline(always)]
    unsafe fn load_until<S: Simd>(self, simd: S, channel: usize, end: usize) -> S::Vector {
        let count = end.min(self.channels).saturating_sub(channel).min(S::LANES);
        if count == 0 {
            return simd.zero();
        }
        // SAFETY: these are channels of the packet.
        unsafe {
            simd.mul(self.from.skip(channel).load_part(simd, count), self.factors.skip(channel).load_part(simd, count))
        }
    }

    /// A vector whose lanes add up to the square of the norm.
    #[inline(always)]
    unsafe fn squares<S: Simd>(self, simd: S, pairs: usize) -> S::Vector {
        let [mut lows, mut highs] = [simd.zero(); 2];
        let mut pair = 0;
        while pair < self.whole_pairs::<S>(pairs) {
            // SAFETY: the packet has both vectors.
            let [low, high] = unsafe { [self.load(simd, pair), self.load(simd, pairs + pair)] };
            lows = simd.mul_add(low, low, lows);
            highs = simd.mul_add(high, high, highs);
            pair += S::LANES;
        }
        while pair < pairs {
            // SAFETY: passed on from the caller.
            let [low, high] =
                unsafe { [self.load_until(simd, pair, pairs), self.load_until(simd, pairs + pair, 2 * pairs)] };
            lows = simd.mul_add(low, low, lows);
            highs = simd.mul_add(high, high, highs);
            pair += S::LANES;
        }
        simd.add(lows, highs)
    }

    /// Writes the pairs, given the inverse of the scale.
    #[inline(always)]
    unsafe fn round<S: Simd<Real = f32>>(self, simd: S, pairs: usize, inverse: f32) {
        let inverse = simd.splat(inverse);
        let mut pair = 0;
        // SAFETY: the packet has these channels and words.
        unsafe {
            while pair < self.whole_pairs::<S>(pairs) {
                let words = paired(simd, self.load(simd, pair), self.load(simd, pairs + pair), inverse);
                self.to.skip(pair).write(words);
                pair += S::LANES;
            }
            while pair < pairs {
                let low = self.load_until(simd, pair, pairs);
                let high = self.load_until(simd, pairs + pair, 2 * pairs);
                let count = (pairs - pair).min(S::LANES);
                self.to.skip(pair).store_part(simd, count, S::LANES, paired(simd, low, high, inverse));
                pair += S::LANES;
            }
        }
    }

    /// Writes a packet without a NaN whose squares leave the range of f32, and tells whether it holds an infinity.
    #[inline(never)]
    unsafe fn round_out_of_range(self, pairs: usize) -> bool {
        // SAFETY: the packet has these channels.
        let input = |channel: usize| unsafe { self.from.skip(channel).read() };
        let mut words = [0_u32; MAX_CHANNELS / 2 + 1];
        let mut is_infinite = false;
        // Zeros are common, and need no more than this.
        if (0..self.channels).fold(0, |bits, channel| bits | input(channel).to_bits()) << 1 != 0 {
            is_infinite = (0..self.channels).fold(false, |any, channel| any | input(channel).is_infinite());
            let values = &mut [0.0; MAX_CHANNELS][..self.channels];
            for (channel, value) in values.iter_mut().enumerate() {
                // SAFETY: each channel has a factor.
                *value = f64::from(input(channel)) * f64::from(unsafe { self.factors.skip(channel).read() });
            }
            let scale = if is_infinite {
                values.iter_mut().for_each(|value| *value = if value.is_infinite() { value.signum() } else { 0.0 });
                f32::INFINITY
            } else {
                Rounding::ROW.round(values)
            };
            Rounding::write(values, scale, pairs, &mut words, 1);
        }
        for (index, &word) in words[..=pairs].iter().enumerate() {
            // SAFETY: the packet has its pairs and its scale.
            unsafe { self.to.skip(index).write(word) };
        }
        is_infinite
    }
}

/// Words whose halves are two vectors times `inverse`, rounded.
#[inline(always)]
fn paired<S: Simd<Real = f32>>(simd: S, low: S::Vector, high: S::Vector, inverse: S::Vector) -> S::Vector {
    let low = simd.mul_add(low, inverse, simd.splat(WHOLE));
    let high = simd.mul_add(high, inverse, simd.splat(WHOLE));
    simd.or(simd.and(low, simd.splat_i32(0xffff)), simd.shift_left(high, simd.splat_i32(16)))
}
