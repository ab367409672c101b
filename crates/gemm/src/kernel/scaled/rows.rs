//! The copy that turns rows of floats into packets.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, MAX_LANES, Routine, Simd};

use super::packets::{MAX_CHANNELS, Packets};
use super::rounding::{ROW_NORM, Rounding};
use crate::kernel::bounds::assert_holds;

/// Below this norm, squares may have vanished.
const LEAST_NORM: f32 = 1e-15;

/// Adding this number rounds a value to an integer, and leaves that as an i16 in the low 16 bits of
/// the sum.
const WHOLE: f32 = (3 << 22) as f32;

/// The rows that share each load of the factors.
const TOGETHER: usize = 4;

/// Rows of channels on their way into packets. The steps from row to row are in words.
pub struct RowScaling<'a> {
    pub packets: Packets,
    /// What each channel is multiplied by first. No factor is above 1.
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
    /// A packet with a NaN gets that as its scale. A packet with infinities gets their signs as its
    /// values, 0 for its other channels, and an infinite scale.
    pub fn copy(self, cpu: Cpu) -> bool {
        assert!(self.packets.channels() <= self.factors.len());
        assert_holds(
            self.from.len(),
            [self.rows],
            [self.from_step],
            self.packets.channels(),
        );
        assert_holds(
            self.to.len(),
            [self.rows],
            [self.to_step],
            self.packets.pixel_words(),
        );
        cpu.run(Checked(self))
    }
}

struct Checked<'a>(RowScaling<'a>);

impl Routine for Checked<'_> {
    type Real = f32;
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd<Real = f32>>(self, simd: S) -> bool {
        let RowScaling {
            packets,
            factors,
            rows,
            from,
            from_step,
            to,
            to_step,
        } = self.0;
        let to = CursorMut::from(to);
        let mut met_infinity = false;
        for row in (0..rows).step_by(MAX_LANES) {
            for packet in 0..packets.count() {
                let channels = packets.channels_of(packet..packet + 1);
                let batch = Batch {
                    rows: MAX_LANES.min(rows - row),
                    channels: channels.end - channels.start,
                    pairs: packets.pairs(),
                    factors: Cursor::from(factors).skip(channels.start),
                    from: Cursor::from(from).skip(row * from_step + channels.start),
                    from_step,
                    to: to.skip(row * to_step + packet * packets.words()),
                    to_step,
                };
                // SAFETY: the slices were checked for these rows and packets.
                met_infinity |= unsafe { batch.copy(simd) };
            }
        }
        met_infinity
    }
}

/// One packet from each of up to [`MAX_LANES`] rows, whose norms share their transposition, root
/// and division.
///
/// Each method's safety contract is that these packets lie in their slices.
#[derive(Clone, Copy)]
struct Batch<'a> {
    rows: usize,
    channels: usize,
    pairs: usize,
    factors: Cursor<'a, f32>,
    from: Cursor<'a, f32>,
    from_step: usize,
    to: CursorMut<'a, u32>,
    to_step: usize,
}

/// Evaluates `$body` for each vector of a batch's pairs, with the numbers of channels in its low
/// and its high halves. Both numbers are constants in all but the last turns.
macro_rules! for_each_vector {
    ($batch:ident, $lanes:expr, |$pair:ident, $lows:ident, $highs:ident| $body:block) => {
        let with_both_channels = $batch.channels.saturating_sub($batch.pairs);
        let mut $pair = 0;
        while $pair + $lanes <= with_both_channels {
            let $lows = $lanes;
            let $highs = $lanes;
            $body
            $pair += $lanes;
        }
        while $pair < $batch.pairs {
            let $lows = $batch.pairs.min($batch.channels).saturating_sub($pair).min($lanes);
            let $highs = with_both_channels.saturating_sub($pair).min($lanes);
            $body
            $pair += $lanes;
        }
    };
}

impl Batch<'_> {
    /// Scales and rounds the batch, and tells whether it met an infinity.
    #[inline(always)]
    unsafe fn copy<S: Simd<Real = f32>>(self, simd: S) -> bool {
        let mut squares = [simd.zero(); MAX_LANES];
        for (first, squares) in (0..self.rows)
            .step_by(TOGETHER)
            .zip(squares.as_chunks_mut().0)
        {
            // SAFETY: passed on from the caller.
            *squares = unsafe { self.squares(simd, self.rows_from(first)) };
        }

        let mut norms = [0.0_f32; MAX_LANES];
        for first in (0..MAX_LANES).step_by(S::LANES) {
            let mut square = [simd.zero(); MAX_LANES];
            square[..S::LANES].copy_from_slice(&squares[first..][..S::LANES]);
            simd.transpose(&mut square);
            let mut total = square[0];
            for lane in 1..S::LANES {
                total = simd.add(total, square[lane]);
            }
            simd.store(&mut norms[first..][..S::LANES], total);
        }
        let mut scales = [0.0_f32; MAX_LANES];
        let mut inverses = [0.0_f32; MAX_LANES];
        let mut out_of_range = 0_u32;
        for row in 0..MAX_LANES {
            norms[row] = norms[row].sqrt();
            scales[row] = norms[row] * (1.0 / ROW_NORM) as f32;
            inverses[row] = 1.0 / scales[row];
            out_of_range |=
                u32::from((norms[row] < LEAST_NORM) | (norms[row] == f32::INFINITY)) << row;
        }

        for first in (0..self.rows).step_by(TOGETHER) {
            // SAFETY: passed on from the caller.
            unsafe { self.round(simd, self.rows_from(first), &scales, &inverses) };
        }
        let mut met_infinity = false;
        out_of_range &= (1 << self.rows) - 1;
        while out_of_range != 0 {
            // SAFETY: this is one of the rows.
            met_infinity |=
                unsafe { self.round_out_of_range(out_of_range.trailing_zeros() as usize) };
            out_of_range &= out_of_range - 1;
        }
        met_infinity
    }

    /// The rows that go together. Past the end, the last one is done again.
    #[inline(always)]
    fn rows_from(self, first: usize) -> [usize; TOGETHER] {
        std::array::from_fn(|index| (first + index).min(self.rows - 1))
    }

    /// For each row, `count` channels from `first` on times their factors, and then zeros.
    #[inline(always)]
    unsafe fn load<S: Simd>(
        self,
        simd: S,
        rows: [usize; TOGETHER],
        first: usize,
        count: usize,
    ) -> [S::Vector; TOGETHER] {
        let mut values = [simd.zero(); TOGETHER];
        if count == 0 {
            return values;
        }
        macro_rules! load {
            ($cursor:expr) => {
                // SAFETY: the caller names channels of the packets.
                unsafe {
                    if count == S::LANES {
                        $cursor.load(simd)
                    } else {
                        $cursor.load_part(simd, count)
                    }
                }
            };
        }
        let factors = load!(self.factors.skip(first));
        for index in 0..TOGETHER {
            values[index] = simd.mul(
                load!(self.from.skip(rows[index] * self.from_step).skip(first)),
                factors,
            );
        }
        values
    }

    /// For each row, a vector whose lanes add up to the square of its norm.
    #[inline(always)]
    unsafe fn squares<S: Simd>(self, simd: S, rows: [usize; TOGETHER]) -> [S::Vector; TOGETHER] {
        let mut sums = [simd.zero(); TOGETHER];
        for_each_vector!(self, S::LANES, |pair, lows, highs| {
            // SAFETY: these are channels of the packets.
            let low = unsafe { self.load(simd, rows, pair, lows) };
            // SAFETY: these are channels of the packets.
            let high = unsafe { self.load(simd, rows, self.pairs + pair, highs) };
            for index in 0..TOGETHER {
                sums[index] = simd.mul_add(
                    high[index],
                    high[index],
                    simd.mul_add(low[index], low[index], sums[index]),
                );
            }
        });
        sums
    }

    /// Writes the packets of some rows, given the scales of all and their inverses.
    #[inline(always)]
    unsafe fn round<S: Simd<Real = f32>>(
        self,
        simd: S,
        rows: [usize; TOGETHER],
        scales: &[f32; MAX_LANES],
        inverses: &[f32; MAX_LANES],
    ) {
        let whole = simd.splat(WHOLE);
        let mut factors = [simd.zero(); TOGETHER];
        let mut words = [self.to; TOGETHER];
        for index in 0..TOGETHER {
            factors[index] = simd.splat(inverses[rows[index] % MAX_LANES]);
            words[index] = self.to.skip(rows[index] * self.to_step);
            // SAFETY: a packet ends with its scale.
            unsafe {
                words[index]
                    .skip(self.pairs)
                    .write(scales[rows[index] % MAX_LANES])
            };
        }
        for_each_vector!(self, S::LANES, |pair, lows, highs| {
            // SAFETY: these are channels of the packets.
            let low = unsafe { self.load(simd, rows, pair, lows) };
            // SAFETY: these are channels of the packets.
            let high = unsafe { self.load(simd, rows, self.pairs + pair, highs) };
            for index in 0..TOGETHER {
                let low = simd.and(
                    simd.mul_add(low[index], factors[index], whole),
                    simd.splat_i32(0xffff),
                );
                let high = simd.shift_left(
                    simd.mul_add(high[index], factors[index], whole),
                    simd.splat_i32(16),
                );
                let to = words[index].skip(pair);
                // SAFETY: these are pairs of the packet.
                unsafe {
                    match lows == S::LANES {
                        true => to.write(simd.or(low, high)),
                        false => to.store_part(
                            simd,
                            (self.pairs - pair).min(S::LANES),
                            S::LANES,
                            simd.or(low, high),
                        ),
                    }
                }
            }
        });
    }

    /// Writes a packet without a NaN whose squares leave the range of f32, and tells whether it
    /// holds an infinity.
    #[inline(never)]
    unsafe fn round_out_of_range(self, row: usize) -> bool {
        let pairs = self.pairs;
        // SAFETY: the packet has these channels.
        let input =
            |channel: usize| unsafe { self.from.skip(row * self.from_step + channel).read() };
        let mut words = [0_u32; MAX_CHANNELS / 2 + 1];
        let mut is_infinite = false;
        // A packet of zeros is common, and needs no rounding. The shift drops the signs.
        let has_nonzero =
            (0..self.channels).fold(0, |bits, channel| bits | input(channel).to_bits()) << 1 != 0;
        if has_nonzero {
            is_infinite =
                (0..self.channels).fold(false, |any, channel| any | input(channel).is_infinite());
            let values = &mut [0.0; MAX_CHANNELS][..self.channels];
            for (channel, value) in values.iter_mut().enumerate() {
                // SAFETY: each channel has a factor.
                *value = f64::from(input(channel))
                    * f64::from(unsafe { self.factors.skip(channel).read() });
            }
            let scale = if is_infinite {
                values.iter_mut().for_each(|value| {
                    *value = if value.is_infinite() {
                        value.signum()
                    } else {
                        0.0
                    }
                });
                f32::INFINITY
            } else {
                Rounding::ROW.round(values)
            };
            Rounding::write(values, scale, pairs, &mut words, 1);
        }
        for (index, &word) in words[..=pairs].iter().enumerate() {
            // SAFETY: the packet has its pairs and its scale.
            unsafe { self.to.skip(row * self.to_step + index).write(word) };
        }
        is_infinite
    }
}
