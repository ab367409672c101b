//! The one body of the depthwise kernels: eight pixels of a line, by one or two vectors of output
//! channels.

use std::marker::PhantomData;
use std::ops::Range;

use conv_pack::cpu::convert::{Convert, FromBf16, FromF16};
use conv_pack::cpu::{Cursor, CursorMut, Native, Routine, Simd};

use super::image::{PIXELS, Slide};
use super::lanes::{Lanes, Load, PERMUTED, PLAIN, ZIPPED_LINES, takes_pairs};
use crate::kernel::bounds::offset;
use crate::kernel::finish::{Sink, Spaced, TilePixels, TilePlace, TileSums};
use crate::kernel::word::Multiply;

/// The arguments of a kernel: tiles side by side, in one line or several.
#[derive(Clone)]
pub struct SlideCall<'a> {
    pub lanes: &'a Lanes,
    /// The weights, the sink and the sums start with the first of the vectors, and the pixels with
    /// `first_word`.
    pub weights: Cursor<'a, u8>,
    pub first_word: usize,
    pub vectors: Range<usize>,
    pub slides: &'a [Slide],
    /// The most slides in one partial sum, which starts from zero and is then added to the earlier
    /// ones. Only for floats.
    pub slides_per_sum: usize,
    /// The step from one tap of a slide to the next.
    pub tap_step: usize,
    /// The `input_count` addresses of the first tile's pixels, slide after slide.
    pub inputs: CursorMut<'a, usize>,
    pub input_count: usize,
    /// The inputs for one line of the filter. A zipping kernel gets the slides of the first, and
    /// the inputs of all three.
    pub line_inputs: usize,
    /// The call's memory, which the inputs point into: the image, and its pixel of padding.
    pub image: &'a [u8],
    pub padding: &'a [u8],
    pub lines: usize,
    pub tiles: usize,
    /// The distance from each input that is not padding to the next line's.
    pub line_bytes: usize,
    /// The distance from each input to the next tile's.
    pub tile_bytes: usize,
    /// How many outputs of each tile are kept.
    pub outputs: usize,
    /// The sink that takes the results. Without one they go to `sums`.
    pub sink: Option<&'a Sink<'a>>,
    /// The output channels of all the vectors.
    pub channels: usize,
    /// Whether an output may be stored twice.
    pub may_overlap: bool,
    pub sums: CursorMut<'a, u8>,
    /// The first output and the steps to the next line and output, in pixels of the sink or in
    /// words of the sums.
    pub first: usize,
    pub line_step: usize,
    pub output_step: usize,
}

impl SlideCall<'_> {
    /// Makes the table that of the next line.
    ///
    /// # Safety
    /// The table has `input_count` addresses.
    #[inline(always)]
    unsafe fn move_down(&self) {
        let padding = self.padding.as_ptr().addr();
        for index in 0..self.input_count {
            // SAFETY: passed on from the caller.
            unsafe {
                let input = self.inputs.skip(index).read();
                self.inputs
                    .skip(index)
                    .write(input.wrapping_add(if input == padding { 0 } else { self.line_bytes }));
            }
        }
    }
}

/// A call that keeps the contract of [`kernel`](Self::kernel). A word is stored in `WORD_BYTES`,
/// and with `ZIPS` it is made of three lines. A float of two bytes is f16, or bf16 if `BF16` is
/// set.
pub struct SlidingTile<
    'a,
    M,
    const WORD_BYTES: usize,
    const LOAD: u8,
    const ZIPS: bool = false,
    const BF16: bool = false,
>(&'a SlideCall<'a>, PhantomData<M>);

/// What a slide reads.
#[derive(Clone)]
struct Operands<'a, T> {
    inputs: Cursor<'a, usize>,
    /// The bytes from each input to the vector.
    offset: usize,
    /// The words of the first group in the loaded vector.
    words: Range<usize>,
    weights: Cursor<'a, T>,
    /// The words from the weights of one tap to the next tap's.
    tap_pitch: usize,
    /// The words from the weights of one vector to the next vector's.
    vector_pitch: usize,
}

impl<M: Multiply, const WORD_BYTES: usize, const LOAD: u8, const ZIPS: bool, const BF16: bool>
    Routine for SlidingTile<'_, M, WORD_BYTES, LOAD, ZIPS, BF16>
{
    type Real = M::Real;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // The compiler knows that no store can change these local copies.
        let call = &self.0.clone();
        let lanes = &{ *self.0.lanes };
        let whole = (call.channels / S::LANES).min(call.vectors.len());
        let makes_pairs = const { Self::has_pairs::<S>() }
            && lanes.columns == S::LANES
            && call.slides.len() <= call.slides_per_sum;
        let paired = if makes_pairs { whole & !1 } else { 0 };
        for line in 0..call.lines {
            if line > 0 {
                // SAFETY: this is the call's table.
                unsafe { call.move_down() };
            }
            for tile in 0..call.tiles {
                let first = offset(
                    [1, line, tile * PIXELS],
                    [call.first, call.line_step, call.output_step],
                );
                let pixels = Spaced {
                    first,
                    step: call.output_step,
                };
                let bytes = tile.wrapping_mul(call.tile_bytes);
                // SAFETY: the vectors and the tile are the call's, and those in pairs are whole.
                unsafe {
                    let mut done = 0;
                    while const { Self::has_pairs::<S>() } && done < paired {
                        Self::tile::<S, 2>(simd, call, lanes, done, bytes, pixels);
                        done += 2;
                    }
                    for index in paired..call.vectors.len() {
                        Self::tile::<S, 1>(simd, call, lanes, index, bytes, pixels);
                    }
                }
            }
        }
    }
}

impl<M: Multiply, const WORD_BYTES: usize, const LOAD: u8, const ZIPS: bool, const BF16: bool>
    SlidingTile<'_, M, WORD_BYTES, LOAD, ZIPS, BF16>
{
    const fn has_pairs<S: Simd>() -> bool {
        LOAD == PLAIN && takes_pairs(&S::CPU)
    }

    /// Each sum takes its terms in the order of the slides, then of a group's words, then of a
    /// slide's taps.
    ///
    /// # Safety
    /// - The CPU has `S`, and this is the kernel for these lanes and vectors.
    /// - What the vectors load lies in the call's memory at every input of every tile and line, and
    ///   the weights have every slide.
    /// - A sink takes tiles of this kind of sums, and owns these outputs. The sums have room for a
    ///   whole vector at each, whose spare lanes the next vector overwrites.
    ///
    /// Debug builds assert this at each access.
    pub unsafe fn kernel<S: Native>(call: &SlideCall<'_>) {
        // SAFETY: passed on from the caller.
        unsafe { S::assume() }.run(SlidingTile::<M, WORD_BYTES, LOAD, ZIPS, BF16>(
            call,
            PhantomData,
        ))
    }

    /// One tile, whose inputs lie `bytes` after those in the table, for the call's vectors from
    /// `index` on.
    ///
    /// # Safety
    /// The tile and the vectors are the call's. Several vectors are plain and whole, and they need
    /// no partial sums.
    #[inline(always)]
    unsafe fn tile<S: Simd, const VECTORS: usize>(
        simd: S,
        call: &SlideCall<'_>,
        lanes: &Lanes,
        index: usize,
        bytes: usize,
        pixels: Spaced,
    ) {
        let vector = call.vectors.start + index;
        let words = if LOAD == PLAIN { 1 } else { lanes.words };
        let width = if LOAD == PLAIN && (VECTORS > 1 || !M::INTEGER) {
            S::LANES
        } else {
            lanes.columns
        };
        let Load { start, shift } = match LOAD {
            _ if VECTORS > 1 => Load {
                start: vector * S::LANES,
                shift: 0,
            },
            PLAIN => lanes.plain_load(vector * S::LANES),
            _ => lanes.load(vector),
        };
        // A last vector that was loaded early also has outputs of the one before, which may be
        // stored again.
        let overlaps = LOAD == PLAIN && call.may_overlap && index > 0;
        let moves_sums = LOAD == PLAIN && shift > 0 && !overlaps;
        let channel = index * width - if overlaps { shift } else { 0 };
        let columns = if VECTORS > 1 {
            VECTORS * width
        } else {
            width.min(call.channels - channel)
        };
        let mut operands = Operands {
            inputs: call.inputs.read_only(),
            offset: bytes.wrapping_add((start - call.first_word) * WORD_BYTES),
            words: shift..shift + words,
            weights: call.weights.cast().skip(index * lanes.rows * S::LANES),
            tap_pitch: call.tap_step * words * S::LANES,
            vector_pitch: lanes.rows * S::LANES,
        };
        let mut sums = [[simd.zero(); VECTORS]; PIXELS];
        // SAFETY: passed on from the caller.
        unsafe {
            if const { M::INTEGER } {
                let input_zero =
                    simd.splat_i32(M::WORD.input_type(&S::CPU).value_of(call.padding[0]));
                if let Some(sink) = call.sink {
                    sums[0] = sink.integer_start(simd, channel, columns);
                }
                if moves_sums {
                    // The bias lies in the lanes of the outputs, and the sums in those of the load.
                    let indices =
                        simd.sub_i32(simd.load(&call.lanes.indices), simd.splat_i32(shift as i32));
                    sums[0][0] = simd.permute(sums[0][0], indices);
                }
                for vector in 0..VECTORS {
                    let total = operands
                        .weights
                        .skip((vector + 1) * operands.vector_pitch - S::LANES)
                        .load(simd);
                    sums[0][vector] =
                        simd.sub_i32(sums[0][vector], simd.mul_i32(total, input_zero));
                }
                sums = [sums[0]; PIXELS];
            }
            if const { !M::INTEGER && VECTORS == 1 } && call.slides.len() > call.slides_per_sum {
                for slides in call.slides.chunks(call.slides_per_sum) {
                    // The hint keeps the earlier sums in memory, where they take no registers.
                    let mut earlier =
                        std::mem::replace(&mut sums, [[simd.zero(); VECTORS]; PIXELS]);
                    let earlier = std::hint::black_box(&mut earlier);
                    operands.inputs = Self::slides(simd, call, slides, operands.clone(), &mut sums);
                    for pixel in 0..PIXELS {
                        sums[pixel][0] = simd.add(earlier[pixel][0], sums[pixel][0]);
                    }
                }
            } else {
                Self::slides(simd, call, call.slides, operands, &mut sums);
            }
            if moves_sums {
                let indices =
                    simd.add_i32(simd.load(&call.lanes.indices), simd.splat_i32(shift as i32));
                for pixel in 0..PIXELS {
                    sums[pixel][0] = simd.permute(sums[pixel][0], indices);
                }
            }
            let at = TilePlace {
                pixels,
                rows: call.outputs,
                channel,
                columns,
            };
            if let Some(sink) = call.sink {
                if const { WORD_BYTES == 2 && !M::INTEGER } {
                    return sink.store_halves::<S, BF16, PIXELS, VECTORS>(simd, sums, at);
                }
                return sink.store_tile::<S, M, PIXELS, VECTORS>(simd, sums, at);
            }
            let mut last = call.sums.cast::<S::Real>().skip(channel);
            for pixel in 0..PIXELS {
                if pixel < at.rows {
                    TilePixels::<PIXELS>::row(pixels, pixel, &mut last, 1).write(sums[pixel]);
                }
            }
        }
    }

    /// Adds some consecutive slides, and tells where the inputs of the next lie.
    ///
    /// # Safety
    /// The slides are the call's. The operands have the inputs of the first, and the weights of
    /// tap 0.
    #[inline(always)]
    unsafe fn slides<'a, S: Simd, const VECTORS: usize>(
        simd: S,
        call: &SlideCall<'_>,
        slides: &[Slide],
        mut first: Operands<'a, S::Real>,
        sums: &mut TileSums<S, PIXELS, VECTORS>,
    ) -> Cursor<'a, usize> {
        let words = if LOAD == PLAIN { 1 } else { first.words.len() };
        for slide in slides {
            let operands = Operands {
                weights: first.weights.skip(slide.first * words * S::LANES),
                words: if LOAD == PLAIN {
                    0..1
                } else {
                    first.words.clone()
                },
                ..first
            };
            // SAFETY: passed on from the caller.
            unsafe {
                if const { S::CPU.is_compact } {
                    for (index, word) in operands.words.clone().enumerate() {
                        for tap in 0..slide.taps {
                            let weights = operands
                                .weights
                                .skip(index * S::LANES + tap * operands.tap_pitch);
                            let inputs = operands.inputs.skip(tap);
                            let single = Operands {
                                inputs,
                                weights,
                                words: word..word + 1,
                                ..operands
                            };
                            Self::slide::<S, 1, VECTORS>(simd, call, single, sums);
                        }
                    }
                    first.inputs = first.inputs.skip(slide.inputs());
                    continue;
                }
                if slide.taps == 3 {
                    Self::slide::<S, 3, VECTORS>(simd, call, operands, sums);
                    first.inputs = first.inputs.skip(PIXELS + 2);
                    continue;
                }
                match slide.taps {
                    1 => Self::slide::<S, 1, VECTORS>(simd, call, operands, sums),
                    2 => Self::slide::<S, 2, VECTORS>(simd, call, operands, sums),
                    _ => Self::slide::<S, { Slide::MAX_TAPS }, VECTORS>(simd, call, operands, sums),
                }
            }
            first.inputs = first.inputs.skip(slide.inputs());
        }
        first.inputs
    }

    /// Adds the products of one slide to a tile's sums.
    ///
    /// # Safety
    /// The operands are those of one of the call's slides, which has `TAPS` taps.
    #[inline(always)]
    unsafe fn slide<S: Simd, const TAPS: usize, const VECTORS: usize>(
        simd: S,
        call: &SlideCall<'_>,
        operands: Operands<'_, S::Real>,
        sums: &mut TileSums<S, PIXELS, VECTORS>,
    ) {
        let Operands {
            mut inputs,
            offset,
            words,
            mut weights,
            tap_pitch,
            vector_pitch,
        } = operands;
        for word in words {
            let indices = simd.add_i32(simd.load(&call.lanes.indices), simd.splat_i32(word as i32));
            let mut loaded = [[simd.zero(); VECTORS]; TAPS];
            // SAFETY: passed on from the caller.
            unsafe {
                for tap in 0..TAPS {
                    for vector in 0..VECTORS {
                        loaded[tap][vector] = weights
                            .skip(tap * tap_pitch + vector * vector_pitch)
                            .load(simd);
                    }
                }
                if const { LOAD == PERMUTED && (S::CPU.registers <= 16 || size_of::<S::Vector>() == 16) }
                {
                    // The inputs are the same for each word, but would not fit the registers beside
                    // a permute's tables.
                    inputs = std::hint::black_box(inputs);
                }
                unrolled!(index in 0..PIXELS + TAPS - 1, {
                    for vector in 0..VECTORS {
                        let input = inputs.skip(index);
                        let input = match LOAD {
                            PLAIN => Self::load::<S, VECTORS>(simd, call, input, offset, vector),
                            PERMUTED => simd.permute(Self::load::<S, VECTORS>(simd, call, input, offset, vector), indices),
                            _ => {
                                let bytes = Self::bytes(call, input, offset + WORD_BYTES * word, WORD_BYTES);
                                simd.splat(Cursor::from(bytes).cast().read())
                            }
                        };
                        for tap in 0..TAPS {
                            if tap <= index && index - tap < PIXELS {
                                let sum = &mut sums[index - tap][vector];
                                *sum = M::multiply_add(simd, input, loaded[tap][vector], *sum);
                                if const { LOAD == PERMUTED && TAPS == 1 } {
                                    *sum = simd.settled(*sum);
                                }
                            }
                        }
                    }
                });
            }
            weights = weights.skip(S::LANES);
        }
    }

    /// A word for each lane of one of the tile's vectors.
    ///
    /// # Safety
    /// The contract of [`bytes`](Self::bytes) holds for the words of all the tile's vectors, and
    /// with `ZIPS` for the same input of the next two lines.
    #[inline(always)]
    unsafe fn load<S: Simd, const VECTORS: usize>(
        simd: S,
        call: &SlideCall<'_>,
        input: Cursor<'_, usize>,
        offset: usize,
        vector: usize,
    ) -> S::Vector {
        let mut lines = [&[][..]; ZIPPED_LINES];
        let len = WORD_BYTES * S::LANES;
        for line in 0..if ZIPS { ZIPPED_LINES } else { 1 } {
            // SAFETY: passed on from the caller.
            lines[line] = unsafe {
                Self::bytes(
                    call,
                    input.skip(line * call.line_inputs),
                    offset,
                    VECTORS * len,
                )
            };
        }
        let [first, middle, lowest] = lines;
        let stored = simd.load_bytes(&first[vector * len..][..len]);
        match WORD_BYTES {
            _ if ZIPS => simd.zip_bytes([lowest, middle, first], vector),
            1 => simd.widen_u8(stored),
            2 if BF16 => FromBf16.spread(simd, stored),
            2 if !M::INTEGER => FromF16.spread(simd, stored),
            2 => simd.widen_u8_to_u16(stored),
            _ => stored,
        }
    }

    /// # Safety
    /// `input` lies in the table, and `len` bytes at `offset` from the address there lie in the
    /// call's memory.
    #[inline(always)]
    unsafe fn bytes<'a>(
        call: &SlideCall<'a>,
        input: Cursor<'_, usize>,
        offset: usize,
        len: usize,
    ) -> &'a [u8] {
        // SAFETY: passed on from the caller.
        unsafe {
            let start = std::ptr::with_exposed_provenance::<u8>(input.read()).wrapping_add(offset);
            debug_assert!(lies_in(call, start, len));
            &*std::ptr::slice_from_raw_parts(start, len)
        }
    }
}

/// Whether `len` bytes from `start` on lie in the call's memory.
#[inline(never)]
fn lies_in(call: &SlideCall<'_>, start: *const u8, len: usize) -> bool {
    let holds = |slice: &[u8]| {
        start
            .addr()
            .wrapping_sub(slice.as_ptr().addr())
            .saturating_add(len)
            <= slice.len()
    };
    holds(call.image) || holds(call.padding)
}
