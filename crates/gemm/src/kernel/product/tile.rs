//! The one body of the product's kernels, for every shape of tile, kind of word and CPU.

use std::marker::PhantomData;
use std::ops::Range;

use conv_pack::cpu::{Cursor, CursorMut, LINE, Native, Routine, Simd};

use super::rows::{Row, Segment};
use crate::kernel::bounds::zeros;
use crate::kernel::finish::{Sink, TilePlace, TileSums};
use crate::kernel::word::{Multiply, Word};

/// Words of depth in one turn of the inner loop.
pub const UNROLL: usize = 4;

/// How many bytes ahead a panel is prefetched. Panels outgrow the first-level cache, and Intel's
/// cores do not fetch them in time by themselves.
const WEIGHTS_AHEAD: usize = 12 * LINE;

/// Which weights to fetch for the next pass, in bytes.
#[derive(Clone, Copy)]
pub struct Prefetch {
    /// The distance from the start of each panel to what the first tile fetches, wrapping.
    pub ahead: usize,
    /// The bytes that each tile fetches.
    pub per_tile: usize,
    /// The bytes that a tile fetches for each [`UNROLL`] words of depth.
    pub per_turn: usize,
}

/// The arguments of a kernel. Its cursors point at words.
pub struct ProductCall<'a> {
    pub input: Cursor<'a, u8>,
    pub rows: &'a [Row],
    pub segments: &'a [Segment],
    /// The panel of column 0.
    pub weights: Cursor<'a, u8>,
    /// The rows of each panel.
    pub depth: usize,
    /// The words of a packet, which are at least 1 if the words are scaled.
    pub packet_words: usize,
    pub prefetch: Prefetch,
    /// What the sums start from, if not from zero.
    pub initial: Option<Cursor<'a, u8>>,
    pub initial_pitch: usize,
    pub sums: CursorMut<'a, u8>,
    pub pitch: usize,
    /// Whether `sums` are added to the results.
    pub adds_sums: bool,
    /// The sink that takes the results instead of `sums`.
    pub sink: Option<&'a Sink<'a>>,
    pub columns: Range<usize>,
}

/// A call that keeps the contract of [`kernel`](Self::kernel).
pub struct Tile<'a, M, const ROWS: usize, const VECTORS: usize>(
    &'a ProductCall<'a>,
    PhantomData<M>,
);

impl<M: Multiply, const ROWS: usize, const VECTORS: usize> Routine for Tile<'_, M, ROWS, VECTORS> {
    type Real = M::Real;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let call = self.0;
        let width = VECTORS * S::LANES;
        let mut ahead = call.prefetch.ahead;
        for rows in call.rows.as_chunks::<ROWS>().0 {
            let mut column = call.columns.start;
            while column < call.columns.end {
                let columns = if call.columns.end - column < width {
                    call.columns.end - column
                } else {
                    width
                };
                // SAFETY: these are a tile of the call's rows, and one of its panels.
                unsafe {
                    let mut sums = self.start(simd, rows, column, columns);
                    self.accumulate(
                        simd,
                        rows,
                        call.weights.cast().skip(column * call.depth),
                        ahead,
                        &mut sums,
                    );
                    self.store(simd, rows, column, columns, sums);
                }
                column += width;
            }
            ahead = ahead.wrapping_add(call.prefetch.per_tile);
        }
    }
}

impl<M: Multiply, const ROWS: usize, const VECTORS: usize> Tile<'_, M, ROWS, VECTORS> {
    /// Multiplies the rows by the panels, one tile at a time, with the tile's sums in registers.
    ///
    /// # Safety
    /// - The CPU has `S`. The columns are panels of `VECTORS` vectors, and only the last vector may
    ///   be cut short.
    /// - Every segment lies within the panels, and within the input in every row that does not read
    ///   zeros.
    /// - `initial` and `sums` hold every slot for the whole width of the panels.
    /// - A sink takes tiles of this kind of sums, and owns these pixels and channels.
    ///
    /// Debug builds assert this at each access.
    pub unsafe fn kernel<S: Native>(call: &ProductCall<'_>) {
        debug_assert!(call.rows.len().is_multiple_of(ROWS));
        // SAFETY: passed on from the caller.
        unsafe { S::assume() }.run(Tile::<M, ROWS, VECTORS>(call, PhantomData))
    }

    /// Whether each multiplication does its own broadcast. Loads then bound the tile, and on Intel
    /// an address with an index would make two operations of each.
    #[inline(always)]
    fn folds_broadcasts<S: Simd>() -> bool {
        const { VECTORS == 1 && matches!(M::WORD, Word::Float) && S::CPU.broadcasts_operands }
    }

    /// The sums that a tile starts from.
    ///
    /// # Safety
    /// The rows are the call's, and the columns one of its panels.
    #[inline(always)]
    unsafe fn start<S: Simd>(
        &self,
        simd: S,
        rows: &[Row; ROWS],
        column: usize,
        columns: usize,
    ) -> TileSums<S, ROWS, VECTORS> {
        let call = self.0;
        let mut sums = [[simd.zero(); VECTORS]; ROWS];
        if const { M::INTEGER && M::WORD.is_finished(&S::CPU) }
            && let Some(sink) = call.sink
        {
            // SAFETY: the sink owns the call's channels.
            sums = [unsafe { sink.integer_start(simd, column, columns) }; ROWS];
        }
        if let Some(initial) = call.initial {
            for row in 0..ROWS {
                let start = initial
                    .cast::<S::Real>()
                    .skip(rows[row].slot * call.initial_pitch + column);
                for vector in 0..VECTORS {
                    // SAFETY: `initial` holds every slot for the width of the panels.
                    let initial = unsafe { start.skip(vector * S::LANES).load(simd) };
                    sums[row][vector] = if M::INTEGER {
                        simd.add_i32(sums[row][vector], initial)
                    } else {
                        initial
                    };
                }
            }
        }
        sums
    }

    /// Adds a tile's products over all segments to its sums.
    ///
    /// # Safety
    /// The rows and the panel are the call's.
    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        &self,
        simd: S,
        rows: &[Row; ROWS],
        panel: Cursor<'_, S::Real>,
        ahead: usize,
        sums: &mut TileSums<S, ROWS, VECTORS>,
    ) {
        let call = self.0;
        let width = VECTORS * S::LANES;
        let zeros = Cursor::from(zeros());
        let mut coming = panel.cast::<u8>().skip(ahead);
        for segment in call.segments {
            let mut inputs = [zeros; ROWS];
            for row in 0..ROWS {
                inputs[row] = call.input.skip(segment.input).skip(rows[row].input).cast();
            }
            if segment.padded_rows != 0 {
                for row in 0..ROWS {
                    inputs[row] = if segment.padded_rows >> row & 1 == 1 {
                        zeros
                    } else {
                        inputs[row]
                    };
                }
            }
            let words = segment.words as usize;
            let weights = panel.skip(segment.depth * width);
            if const { !matches!(M::WORD, Word::Scaled) } {
                // SAFETY: the words are the segment's.
                unsafe { self.steps(simd, inputs, 0..words, weights, &mut coming, sums) };
                continue;
            }
            let mut first = 0;
            while first + call.packet_words <= words {
                let last = first + call.packet_words - 1;
                let mut exact = [[simd.zero(); VECTORS]; ROWS];
                // SAFETY: the packet lies within the segment.
                unsafe {
                    self.steps(
                        simd,
                        inputs,
                        first..last,
                        weights.skip(first * width),
                        &mut coming,
                        &mut exact,
                    );
                    Self::add_scaled(
                        simd,
                        &inputs,
                        last,
                        weights.skip(last * width),
                        &exact,
                        sums,
                    );
                }
                first = last + 1;
            }
        }
    }

    /// The inner loop, which also fetches its share of the coming weights.
    ///
    /// # Safety
    /// Every input has the words, and `weights` is the row of a panel for the first of them.
    #[inline(always)]
    unsafe fn steps<S: Simd>(
        &self,
        simd: S,
        mut inputs: [Cursor<'_, S::Real>; ROWS],
        Range {
            start: mut word,
            mut end,
        }: Range<usize>,
        mut weights: Cursor<'_, S::Real>,
        coming: &mut Cursor<'_, u8>,
        sums: &mut TileSums<S, ROWS, VECTORS>,
    ) {
        let call = self.0;
        let width = VECTORS * S::LANES;
        while word + UNROLL <= end {
            // With `lines` each, two tiles cover all the coming weights. Eight tiles need only
            // `few` each.
            let lines = const { (UNROLL * VECTORS * size_of::<S::Vector>()).div_ceil(2 * LINE) };
            let few = const { (UNROLL * VECTORS * size_of::<S::Vector>()).div_ceil(8 * LINE) };
            for line in 0..lines {
                if line == few && call.prefetch.per_turn <= few * LINE {
                    break;
                }
                coming.skip(line * LINE).prefetch();
            }
            *coming = coming.skip(call.prefetch.per_turn);
            // SAFETY: the turn lies within the words.
            unsafe {
                if const { S::CPU.multiplies_by_lane } {
                    Self::steps_by_lane(simd, &inputs, word, weights, sums);
                } else {
                    for turn in 0..UNROLL {
                        Self::step(simd, &inputs, word + turn, weights.skip(turn * width), sums);
                    }
                }
            }
            weights = weights.skip(UNROLL * width);
            if Self::folds_broadcasts::<S>() {
                end -= UNROLL;
                for row in 0..ROWS {
                    inputs[row] = inputs[row].step(UNROLL);
                }
            } else {
                word += UNROLL;
            }
        }
        while word < end {
            // SAFETY: this is one of the words.
            unsafe { Self::step(simd, &inputs, word, weights, sums) };
            word += 1;
            weights = weights.skip(width);
        }
    }

    /// Adds the exact sums of a packet, times the scales of their rows and columns, to floats.
    ///
    /// # Safety
    /// The contract of [`step`](Self::step) holds for the packet's last word.
    #[inline(always)]
    unsafe fn add_scaled<S: Simd>(
        simd: S,
        inputs: &[Cursor<'_, S::Real>; ROWS],
        word: usize,
        weights: Cursor<'_, S::Real>,
        exact: &TileSums<S, ROWS, VECTORS>,
        sums: &mut TileSums<S, ROWS, VECTORS>,
    ) {
        for row in 0..ROWS {
            // SAFETY: passed on from the caller.
            let row_scale = simd.splat(unsafe { inputs[row].skip(word).read() });
            for vector in 0..VECTORS {
                // SAFETY: passed on from the caller.
                let column_scales = unsafe { weights.skip(vector * S::LANES).load(simd) };
                // The weights are bounded and the inputs are not, so only this order cannot
                // overflow on the way.
                let product = simd.mul(simd.i32_to_f32(exact[row][vector]), column_scales);
                sums[row][vector] = simd.mul_add(product, row_scale, sums[row][vector]);
            }
        }
    }

    /// Adds the products of one word of each input with one row of a panel.
    ///
    /// # Safety
    /// Every input has the word, and `weights` is a row of a panel.
    #[inline(always)]
    unsafe fn step<S: Simd>(
        simd: S,
        inputs: &[Cursor<'_, S::Real>; ROWS],
        word: usize,
        weights: Cursor<'_, S::Real>,
        sums: &mut TileSums<S, ROWS, VECTORS>,
    ) {
        let mut loaded = [simd.zero(); VECTORS];
        // SAFETY: passed on from the caller.
        unsafe {
            for vector in 0..VECTORS {
                loaded[vector] = weights.skip(vector * S::LANES).load(simd);
                if (vector * size_of::<S::Vector>()).is_multiple_of(LINE)
                    && !Self::folds_broadcasts::<S>()
                {
                    weights
                        .skip(vector * S::LANES)
                        .cast::<u8>()
                        .skip(WEIGHTS_AHEAD)
                        .prefetch_near();
                }
            }
            for row in 0..ROWS {
                let input = simd.splat(inputs[row].skip(word).read());
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        M::multiply_add(simd, input, loaded[vector], sums[row][vector]);
                }
            }
        }
    }

    /// Takes [`UNROLL`] steps with one load from each input.
    ///
    /// # Safety
    /// The contract of [`step`](Self::step) holds for each step.
    #[inline(always)]
    unsafe fn steps_by_lane<S: Simd>(
        simd: S,
        inputs: &[Cursor<'_, S::Real>; ROWS],
        word: usize,
        weights: Cursor<'_, S::Real>,
        sums: &mut TileSums<S, ROWS, VECTORS>,
    ) {
        let mut words = [simd.zero(); ROWS];
        // SAFETY: passed on from the caller.
        unsafe {
            for row in 0..ROWS {
                words[row] = inputs[row].skip(word).load_first(simd, UNROLL);
            }
            macro_rules! steps {
                ($($lane:literal)*) => {$(
                    for vector in 0..VECTORS {
                        let loaded = weights.skip(($lane * VECTORS + vector) * S::LANES).load(simd);
                        for row in 0..ROWS {
                            sums[row][vector] = M::multiply_add_by(simd, words[row], $lane, loaded, sums[row][vector]);
                        }
                    }
                )*};
            }
            steps!(0 1 2 3);
        }
    }

    /// Hands a tile's sums to the sink, or else writes them to the block of sums.
    ///
    /// # Safety
    /// The rows are the call's, and the columns one of its panels.
    #[inline(always)]
    unsafe fn store<S: Simd>(
        &self,
        simd: S,
        rows: &[Row; ROWS],
        column: usize,
        columns: usize,
        mut sums: TileSums<S, ROWS, VECTORS>,
    ) {
        let ProductCall {
            sums: block,
            pitch,
            sink,
            adds_sums,
            ..
        } = *self.0;
        let block = block.cast::<S::Real>();
        if !M::INTEGER && adds_sums {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    // SAFETY: the block holds every slot for the width of the panels.
                    let earlier = unsafe {
                        block
                            .skip(rows[row].slot * pitch + column + vector * S::LANES)
                            .load(simd)
                    };
                    sums[row][vector] = simd.add(earlier, sums[row][vector]);
                }
            }
        }
        if const { M::WORD.is_finished(&S::CPU) }
            && let Some(sink) = sink
        {
            let mut at = TilePlace {
                pixels: [0; ROWS],
                rows: ROWS,
                channel: column,
                columns,
            };
            for row in 0..ROWS {
                at.pixels[row] = rows[row].pixel;
            }
            // SAFETY: the sink owns these pixels and channels.
            return unsafe { sink.store_tile::<S, M, ROWS, VECTORS>(simd, sums, at) };
        }
        for row in 0..ROWS {
            let start = block.skip(rows[row].slot * pitch + column);
            for vector in 0..VECTORS {
                // SAFETY: the block holds every slot for the width of the panels.
                unsafe { start.skip(vector * S::LANES).write(sums[row][vector]) };
            }
        }
    }
}
