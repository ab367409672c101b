//! The one body of all microkernels.
#![allow(clippy::needless_range_loop, reason = "constant loops over constant indices keep the sums in registers")]

use std::marker::PhantomData;

use conv_pack::buffer::LINE;
use conv_pack::simd::{Routine, Simd, prefetch, prefetch_near};

use super::{Row, Strip, UNROLL, ZEROS};
use crate::finish::{Finish, Finishing, Requantize, ToF32, requantize_together, with_fused_finish};
use crate::sink::{ChannelTerms, Sink};

/// Panels outgrow the first-level cache, and Intel's cores do not fetch them in time by themselves. In bytes.
const WEIGHTS_AHEAD: usize = 12 * LINE;

/// How a broadcast word of the input meets a vector of weights.
pub trait Operation {
    type Finish: Finish;
    /// For products, constants, and the next load that the compiler moves ahead.
    const SPARE_REGISTERS: usize;

    fn multiply_add<S: Simd>(simd: S, input: S::Vector, weights: S::Vector, sum: S::Vector) -> S::Vector;
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident: $method:ident, $spare:literal spare, $finish:ident;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Operation for $name {
            type Finish = $finish;
            const SPARE_REGISTERS: usize = $spare;

            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, input: S::Vector, weights: S::Vector, sum: S::Vector) -> S::Vector {
                simd.$method(input, weights, sum)
            }
        }
    )*};
}

operations! {
    Floats: mul_add, 1 spare, ToF32;
    Shorts: dot_i16, 1 spare, Requantize;
    /// Bytes by way of 16-bit pair sums.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    BytePairs: dot_bytes, 2 spare, Requantize;
    /// Bytes in one exact step.
    ByteQuads: dot_bytes, 0 spare, Requantize;
}

pub struct Tile<'a, O, const ROWS: usize, const VECTORS: usize>(&'a Strip<'a>, PhantomData<O>);

type Sums<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::Vector; VECTORS]; ROWS];

impl<O: Operation, const ROWS: usize, const VECTORS: usize> Routine for Tile<'_, O, ROWS, VECTORS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let (strip, width) = (self.0, VECTORS * S::LANES);
        for (index, rows) in strip.rows.as_chunks::<ROWS>().0.iter().enumerate() {
            let ahead = strip.prefetch.ahead.wrapping_add(index * strip.prefetch.per_tile);
            for panel in 0..strip.columns.div_ceil(width) {
                // SAFETY: the contract of `Kernel` covers these rows, this panel and its columns.
                unsafe {
                    let mut sums = self.start(simd, rows, panel * width);
                    self.accumulate(simd, rows, panel, ahead, &mut sums);
                    match strip.sink {
                        Some(sink) => self.finish(simd, &{ *sink }, rows, panel * width, &sums),
                        None => self.save(simd, rows, panel * width, &sums),
                    }
                }
            }
        }
    }
}

impl<O: Operation, const ROWS: usize, const VECTORS: usize> Tile<'_, O, ROWS, VECTORS> {
    /// # Safety
    /// That of [`Kernel`](super::Kernel).
    pub unsafe fn kernel<S: Simd>(strip: &Strip<'_>) {
        // SAFETY: passed on from the caller.
        unsafe { S::enter(Tile::<O, ROWS, VECTORS>(strip, PhantomData)) }
    }

    #[inline(always)]
    unsafe fn start<S: Simd>(&self, simd: S, rows: &[Row; ROWS], column: usize) -> Sums<S, ROWS, VECTORS> {
        let (strip, mut sums) = (self.0, [[simd.zero(); VECTORS]; ROWS]);
        if let (true, Some(sink)) = (O::Finish::INTEGER, strip.sink) {
            for vector in 0..VECTORS {
                // SAFETY: each vector starts with a channel that exists.
                sums[0][vector] =
                    unsafe { sink.terms::<S, O::Finish>(simd, strip.channel + column + vector * S::LANES).bias };
            }
            sums = [sums[0]; ROWS];
        }
        if !strip.initial.is_null() {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let at = rows[row].slot * strip.initial_pitch + column + vector * S::LANES;
                    // SAFETY: `initial` holds every slot for the width of the panels.
                    let initial = unsafe { simd.load(strip.initial.add(at)) };
                    sums[row][vector] =
                        if O::Finish::INTEGER { simd.add_i32(sums[row][vector], initial) } else { initial };
                }
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        &self,
        simd: S,
        rows: &[Row; ROWS],
        panel: usize,
        ahead: usize,
        sums: &mut Sums<S, ROWS, VECTORS>,
    ) {
        let (strip, width) = (self.0, VECTORS * S::LANES);
        let panel = strip.weights.wrapping_add(panel * strip.panel_stride);
        let mut coming = panel.wrapping_byte_add(ahead);
        for segment in strip.segments {
            let mut inputs = [ZEROS.as_ptr(); ROWS];
            for row in 0..ROWS {
                inputs[row] = strip.input.wrapping_add(segment.input).wrapping_add(rows[row].input).cast();
            }
            if segment.padded_rows != 0 {
                for row in 0..ROWS {
                    inputs[row] = if segment.padded_rows >> row & 1 == 1 { ZEROS.as_ptr() } else { inputs[row] };
                }
            }
            let (words, mut word) = (segment.words as usize, 0);
            // SAFETY: the segment is readable in each of `inputs`, and lies within the panel.
            unsafe {
                let mut weights = panel.add(segment.depth * width);
                while word + UNROLL <= words {
                    // Enough for two tiles to cover all the coming weights. Eight tiles need only a quarter each.
                    let lines = (2 * UNROLL * width).div_ceil(LINE);
                    let few = lines.div_ceil(4);
                    for line in 0..lines {
                        if line == few && strip.prefetch.per_turn <= few * LINE {
                            break;
                        }
                        prefetch(coming.wrapping_byte_add(line * LINE));
                    }
                    coming = coming.wrapping_byte_add(strip.prefetch.per_turn);
                    for turn in 0..UNROLL {
                        Self::step(simd, &inputs, word + turn, weights.add(turn * width), sums);
                    }
                    (word, weights) = (word + UNROLL, weights.add(UNROLL * width));
                }
                while word < words {
                    Self::step(simd, &inputs, word, weights, sums);
                    (word, weights) = (word + 1, weights.add(width));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn step<S: Simd>(
        simd: S,
        inputs: &[*const f32; ROWS],
        word: usize,
        weights: *const f32,
        sums: &mut Sums<S, ROWS, VECTORS>,
    ) {
        let mut loaded = [simd.zero(); VECTORS];
        // SAFETY: the caller gives a word of every input and a row of the panel.
        unsafe {
            for vector in 0..VECTORS {
                loaded[vector] = simd.load(weights.add(vector * S::LANES));
                if (4 * vector * S::LANES).is_multiple_of(LINE) {
                    prefetch_near(weights.wrapping_add(vector * S::LANES).wrapping_byte_add(WEIGHTS_AHEAD));
                }
            }
            for row in 0..ROWS {
                let input = simd.splat(inputs[row].add(word).read_unaligned());
                for vector in 0..VECTORS {
                    sums[row][vector] = O::multiply_add(simd, input, loaded[vector], sums[row][vector]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn save<S: Simd>(&self, simd: S, rows: &[Row; ROWS], column: usize, sums: &Sums<S, ROWS, VECTORS>) {
        let Strip { sums: block, pitch, .. } = *self.0;
        for row in 0..ROWS {
            let start = rows[row].slot * pitch + column;
            for vector in 0..VECTORS {
                // SAFETY: the block holds every slot for the width of the panels.
                unsafe { simd.store(block.add(start + vector * S::LANES), sums[row][vector]) };
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        sink: &Sink,
        rows: &[Row; ROWS],
        column: usize,
        sums: &Sums<S, ROWS, VECTORS>,
    ) {
        let channel = self.0.channel + column;
        // SAFETY: the sink takes these pixels and channels, and only the last vector can be short.
        unsafe {
            let mut terms = [sink.late_terms::<S, O::Finish>(simd, channel); VECTORS];
            for vector in 1..VECTORS {
                terms[vector] = sink.late_terms::<S, O::Finish>(simd, channel + vector * S::LANES);
            }
            let last = S::LANES.min(self.0.columns - column - (VECTORS - 1) * S::LANES);
            let short_code =
                if O::Finish::INTEGER { sink.residual.is_null() } else { sink.finishing == Finishing::F32 };
            if last == S::LANES && short_code {
                let sink =
                    &Sink { residual: if O::Finish::INTEGER { std::ptr::null() } else { sink.residual }, ..*sink };
                // Written out, because a loop this long would stay rolled and send the sums to the stack.
                macro_rules! finish_rows {
                    ($($row:literal)*) => {$(
                        if const { $row < ROWS } {
                            let row = $row % ROWS;
                            Self::finish_row::<S, O::Finish>(simd, sink, sink.at_pixel(rows[row].pixel, channel), &sums[row], &terms, S::LANES);
                        }
                    )*};
                }
                finish_rows!(0 1 2 3 4 5 6 7);
            } else {
                // Half floats, quantized residuals and short stores are long code, so this loop stays rolled. It indexes
                // a copy, which leaves the sums themselves in registers.
                let copy = *sums;
                with_fused_finish!(O::Finish, sink.finishing, F => {
                    for (row, sums) in rows.iter().zip(std::hint::black_box(&copy[..])) {
                        Self::finish_row::<S, F>(simd, sink, sink.at_pixel(row.pixel, channel), sums, &terms, last);
                    }
                })
            }
        }
    }

    #[inline(always)]
    unsafe fn finish_row<S: Simd, F: Finish>(
        simd: S,
        sink: &Sink,
        [at, residual_at]: [usize; 2],
        sums: &[S::Vector; VECTORS],
        terms: &[ChannelTerms<S::Vector>; VECTORS],
        last: usize,
    ) {
        if O::Finish::INTEGER && VECTORS > 1 && sink.residual.is_null() {
            let bytes = requantize_together(simd, &sink.limits, sums, terms.map(|terms| terms.scale));
            // SAFETY: passed on from the caller.
            return unsafe { simd.store_bytes(sink.output.add(at), (VECTORS - 1) * S::LANES + last, bytes) };
        }
        for vector in 0..VECTORS {
            let at = [at + vector * S::LANES, residual_at + vector * S::LANES];
            // SAFETY: passed on from the caller.
            unsafe {
                if vector + 1 < VECTORS || last == S::LANES {
                    sink.store::<S, F>(simd, sums[vector], terms[vector], at, S::LANES);
                } else {
                    sink.store::<S, F>(simd, sums[vector], terms[vector], at, last);
                }
            }
        }
    }
}
