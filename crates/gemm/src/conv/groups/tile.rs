//! The kernel for narrow groups: a few pixels of a line, by one vector of output channels.
#![allow(clippy::needless_range_loop, reason = "constant loops over constant indices keep the sums in registers")]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use conv_pack::Isa;
#[cfg(target_arch = "x86_64")]
use conv_pack::simd::{Avx2, Avx512};
use conv_pack::simd::{Portable, Routine, Simd};

use super::lanes::{Lanes, Packed};
use crate::finish::{Finish, Finishing, requantize_together, with_fused_finish};
use crate::kernel::{ByteQuads, Floats, Operation, Shorts};
use crate::sink::Sink;

/// The outputs of a tile. Fewer sums would wait on each other.
pub const PIXELS: usize = 8;
/// The most taps in a [`Slide`].
pub const MAX_TAPS: usize = 4;

/// Taps of one line of the filter that lie a stride apart. They meet the same inputs, which are so loaded only once.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Slide {
    pub first: usize,
    pub taps: usize,
}

impl Slide {
    pub const MAX_INPUTS: usize = PIXELS + MAX_TAPS - 1;

    /// The pixels that a tile reads for it.
    pub fn inputs(&self) -> usize {
        PIXELS + self.taps - 1
    }
}

/// The arguments of a [`Kernel`]: tiles side by side in one line.
#[derive(Clone)]
pub struct Sweep<'a> {
    pub packed: &'a Packed,
    pub vectors: Range<usize>,
    /// The output channels of all groups.
    pub columns: usize,
    pub slides: &'a [Slide],
    /// From one tap of a slide to the next.
    pub tap_step: usize,
    /// The inputs of the first tile, slide after slide: where the first word of each pixel is, or would be.
    pub inputs: *const *const u8,
    /// The inputs for one line of the filter. A zipping kernel gets the slides of the first, and the inputs of all three.
    pub line_inputs: usize,
    pub tiles: usize,
    /// From each input to the next tile's.
    pub tile_bytes: usize,
    /// How many outputs of each tile are kept.
    pub outputs: usize,
    pub input_zero: u8,
    /// Takes the results, unless they go to `sums`.
    pub sink: Option<&'a Sink>,
    /// Where the first channel of pixel 0 is, or would be.
    pub sums: *mut f32,
    /// The first output and the step to the next, in pixels of the sink or in words of the sums.
    pub first: usize,
    pub step: usize,
}

/// Each sum takes its terms in the order of the slides, then of a group's words, then of a slide's taps.
///
/// # Safety
/// - The CPU has the kernel's instruction set, and the kernel is the one for these vectors.
/// - What [`Lanes::loaded`] names is readable at every input of every tile; in a stacked image, each whole vector.
/// - A sink is channels-last, has a [fused](Finishing::is_fused) epilogue for this kind of sums, and may be given these
///   outputs. The sums have room for a whole vector at each, whose spare lanes the next vector overwrites.
pub type Kernel = unsafe fn(&Sweep<'_>);

/// The kernel for [unpermuted](Lanes::unpermuted) vectors, and that for the others.
pub fn kernels(isa: Isa, lanes: &Lanes) -> [Kernel; 2] {
    macro_rules! choose {
        ($floats:ty, $integers:ty $(, $quads:ident)?) => {
            match (lanes.word_channels, lanes.word_bytes, lanes.stacked) {
                (1, 4, _) if lanes.holds_one_group() => [Tile::<Floats, 4, BROADCAST>::kernel::<$floats>; 2],
                (1, 4, _) => [Tile::<Floats, 4, PLAIN>::kernel::<$floats>, Tile::<Floats, 4, PERMUTED>::kernel::<$floats>],
                $(
                    (4, ..) if lanes.holds_one_group() => [Tile::<$quads, 4, BROADCAST>::kernel::<$integers>; 2],
                    (4, ..) => [Tile::<$quads, 4, PERMUTED>::kernel::<$integers>; 2],
                    _ if lanes.zipped => [Tile::<$quads, 1, PLAIN, true>::kernel::<$integers>, Tile::<$quads, 1, PERMUTED, true>::kernel::<$integers>],
                    (.., 4) => [Tile::<$quads, 4, PLAIN>::kernel::<$integers>; 2],
                )?
                (2, ..) => [Tile::<Shorts, 2, PERMUTED>::kernel::<$integers>; 2],
                (.., 2) => [Tile::<Shorts, 4, PLAIN>::kernel::<$integers>; 2],
                _ => [Tile::<Shorts, 1, PLAIN>::kernel::<$integers>, Tile::<Shorts, 1, PERMUTED>::kernel::<$integers>],
            }
        };
    }
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Vnni => choose!(Avx512<false>, Avx512<true>, ByteQuads),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => choose!(Avx512<false>, Avx512<false>),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => choose!(Avx2, Avx2),
        _ => choose!(Portable, Portable, ByteQuads),
    }
}

/// How each lane gets its word: as it lies, from another lane, or the same for all.
const PLAIN: u8 = 0;
const PERMUTED: u8 = 1;
const BROADCAST: u8 = 2;

struct Tile<'a, O, const WORD_BYTES: usize, const LOAD: u8, const ZIPS: bool = false>(&'a Sweep<'a>, PhantomData<O>);

impl<O: Operation, const WORD_BYTES: usize, const LOAD: u8, const ZIPS: bool> Routine
    for Tile<'_, O, WORD_BYTES, LOAD, ZIPS>
{
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        // Copies, which the compiler knows that no store can change.
        let (sweep, sink) = (&self.0.clone(), self.0.sink.copied());
        let Packed { lanes, rows, ref weights, .. } = *sweep.packed;
        let (words, all_weights) = (if LOAD != PLAIN { lanes.words } else { 1 }, weights.as_slice::<f32>().as_ptr());
        for tile in 0..sweep.tiles {
            for vector in sweep.vectors.clone() {
                let [start, shift] = if LOAD != PLAIN { lanes.load(vector) } else { [vector * S::LANES, 0] };
                let offset = (tile * sweep.tile_bytes).wrapping_add(start * WORD_BYTES);
                // SAFETY: the weights have these rows, and the contract of `Kernel` covers the inputs and outputs.
                unsafe {
                    let (weights, mut sums) = (all_weights.add(vector * rows * S::LANES), [simd.zero(); PIXELS]);
                    if O::Finish::INTEGER {
                        let total = simd.load(weights.add((rows - 1) * S::LANES));
                        let mut start = simd.mul_i32(total, simd.splat_i32(-i32::from(sweep.input_zero)));
                        if let Some(sink) = &sink {
                            start = simd.add_i32(start, sink.terms::<S, O::Finish>(simd, vector * lanes.columns).bias);
                        }
                        sums = [start; PIXELS];
                    }
                    let (mut inputs, step) = (sweep.inputs, sweep.tap_step * words * S::LANES);
                    for slide in sweep.slides {
                        let weights = (weights.add(slide.first * words * S::LANES), step);
                        let (inputs_at, words) =
                            ((inputs, sweep.line_inputs, offset), (&sweep.packed.lanes, shift..shift + words));
                        match slide.taps {
                            1 => Self::slide::<S, 1>(simd, inputs_at, words, weights, &mut sums),
                            2 => Self::slide::<S, 2>(simd, inputs_at, words, weights, &mut sums),
                            3 => Self::slide::<S, 3>(simd, inputs_at, words, weights, &mut sums),
                            _ => Self::slide::<S, MAX_TAPS>(simd, inputs_at, words, weights, &mut sums),
                        }
                        inputs = inputs.add(slide.inputs());
                    }
                    let first = sweep.first + tile * PIXELS * sweep.step;
                    Self::finish(simd, sweep, sink.as_ref(), first, vector * lanes.columns, lanes.columns, &sums);
                }
            }
        }
    }
}

impl<O: Operation, const WORD_BYTES: usize, const LOAD: u8, const ZIPS: bool> Tile<'_, O, WORD_BYTES, LOAD, ZIPS> {
    unsafe fn kernel<S: Simd>(sweep: &Sweep<'_>) {
        // SAFETY: passed on from the caller.
        unsafe { S::enter(Tile::<O, WORD_BYTES, LOAD, ZIPS>(sweep, PhantomData)) }
    }

    #[inline(always)]
    unsafe fn slide<S: Simd, const TAPS: usize>(
        simd: S,
        (mut inputs, line_inputs, offset): (*const *const u8, usize, usize),
        (lanes, words): (&Lanes, Range<usize>),
        (mut weights, step): (*const f32, usize),
        sums: &mut [S::Vector; PIXELS],
    ) {
        for word in words {
            if LOAD == PERMUTED && S::REGISTERS <= 16 {
                // The inputs are the same for each word, but would not fit the registers.
                inputs = std::hint::black_box(inputs);
            }
            // SAFETY: the caller gives the slide's weights and inputs.
            unsafe {
                let indices = simd.add_i32(simd.load(lanes.indices.as_ptr()), simd.splat_i32(word as i32));
                let mut loaded = [simd.zero(); TAPS];
                for tap in 0..TAPS {
                    loaded[tap] = simd.load(weights.add(tap * step));
                }
                weights = weights.add(S::LANES);
                for index in 0..PIXELS + TAPS - 1 {
                    let input = match LOAD {
                        PLAIN => Self::load(simd, inputs.add(index), line_inputs, offset),
                        PERMUTED => simd.permute(Self::load(simd, inputs.add(index), line_inputs, offset), indices),
                        _ => simd
                            .splat((*inputs.add(index)).wrapping_add(offset).cast::<f32>().add(word).read_unaligned()),
                    };
                    for tap in 0..TAPS {
                        if tap <= index && index - tap < PIXELS {
                            sums[index - tap] = O::multiply_add(simd, input, loaded[tap], sums[index - tap]);
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, input: *const *const u8, line_inputs: usize, offset: usize) -> S::Vector {
        let mut lines = [simd.zero(); 3];
        for line in 0..if ZIPS { 3 } else { 1 } {
            // SAFETY: the caller gives a word for each lane, in each line.
            lines[line] = unsafe {
                simd.load_bytes((*input.add(line * line_inputs)).wrapping_add(offset), WORD_BYTES * S::LANES)
            };
        }
        let [stored, middle, lowest] = lines;
        match WORD_BYTES {
            _ if ZIPS => simd.zip_bytes(lowest, middle, stored),
            1 => simd.widen_u8(stored),
            2 => simd.widen_u8_to_u16(stored),
            _ => stored,
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd>(
        simd: S,
        sweep: &Sweep<'_>,
        sink: Option<&Sink>,
        first: usize,
        channel: usize,
        columns: usize,
        sums: &[S::Vector; PIXELS],
    ) {
        // Written out, because a loop this long would stay rolled and send the sums to the stack.
        macro_rules! each_output {
            ($pixel:ident => $body:expr) => { each_output!(@ $pixel, $body, 0 1 2 3 4 5 6 7) };
            (@ $pixel:ident, $body:expr, $($index:literal)*) => {{$(
                let $pixel = $index;
                if $pixel < sweep.outputs { $body } else { return }
            )*}};
        }
        // SAFETY: the sums or the sink take these outputs.
        unsafe {
            let Some(sink) = sink else {
                let to = sweep.sums.wrapping_add(first + channel);
                return each_output!(pixel => simd.store(to.add(pixel * sweep.step), sums[pixel]));
            };
            let (terms, count) = (sink.late_terms::<S, O::Finish>(simd, channel), columns.min(sweep.columns - channel));
            let mut at = sink.at_pixel(first, channel);
            let step = [sink.strides, sink.residual_strides].map(|strides| strides.pixel.wrapping_mul(sweep.step));
            if count == S::LANES && sink.residual.is_null() && (O::Finish::INTEGER || sink.finishing == Finishing::F32)
            {
                let sink = &Sink { residual: std::ptr::null(), ..*sink };
                if O::Finish::INTEGER {
                    let ([a, b, c, d, e, f, g, h], scales) = (*sums, [terms.scale; 4]);
                    let fours = [
                        requantize_together(simd, &sink.limits, &[a, b, c, d], scales),
                        requantize_together(simd, &sink.limits, &[e, f, g, h], scales),
                    ];
                    return each_output!(pixel => {
                        let quarter = simd.add_i32(simd.load_bytes([0, 1, 2, 3_u32].as_ptr().cast(), 16), simd.splat_i32((pixel % 4 * S::LANES / 4) as i32));
                        let bytes = simd.permute(fours[pixel / 4], quarter);
                        simd.store_bytes(sink.output.add(at[0] + pixel * step[0]), S::LANES, bytes);
                    });
                }
                return each_output!(pixel => {
                    sink.store::<S, O::Finish>(simd, sums[pixel], terms, [at[0] + pixel * step[0], 0], S::LANES);
                });
            }
            let copy = *sums;
            with_fused_finish!(O::Finish, sink.finishing, F => {
                for sum in std::hint::black_box(&copy[..sweep.outputs]) {
                    sink.store::<S, F>(simd, *sum, terms, at, count);
                    at = [at[0].wrapping_add(step[0]), at[1].wrapping_add(step[1])];
                }
            })
        }
    }
}
