//! The store of a kernel's tile through the epilogue.

use bytemuck::Pod;
use conv_pack::cpu::{Cursor, Simd};

use super::batch::{BATCH_VECTORS, Batch, Elements};
use super::numbers::Finishing;
use super::sink::Sink;
use super::steps::{Bf16, F16, Finish, Same, requantize_four};
use crate::kernel::word::Multiply;

/// The sums that a kernel holds in registers: a row for each pixel.
pub type TileSums<S, const ROWS: usize, const VECTORS: usize> =
    [[<S as Simd>::Vector; VECTORS]; ROWS];

/// The columns of a tile that is finished in registers, as a constant where the CPU cannot store
/// part of a vector.
#[inline(always)]
fn stored_columns<S: Simd, const VECTORS: usize>(columns: usize) -> usize {
    if const { S::CPU.masks_lanes } {
        columns
    } else {
        VECTORS * S::LANES
    }
}

impl Sink<'_> {
    #[inline(always)]
    fn keeps_in_registers<S: Simd, const VECTORS: usize>(
        &self,
        integer: bool,
        columns: usize,
    ) -> bool {
        stored_columns::<S, VECTORS>(columns) == columns && self.finishes_in_registers(integer)
    }

    /// What an integer tile of `columns` channels starts from, in the lanes of its outputs.
    /// Starting from the bias saves adding it.
    ///
    /// # Safety
    /// The channels are the sink's own.
    #[inline(always)]
    pub unsafe fn integer_start<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        channel: usize,
        columns: usize,
    ) -> [S::Vector; VECTORS] {
        let mut start = [simd.zero(); VECTORS];
        if self.keeps_in_registers::<S, VECTORS>(true, columns) {
            for vector in 0..VECTORS {
                // SAFETY: passed on from the caller.
                start[vector] = unsafe {
                    self.bias
                        .cast::<i32>()
                        .skip(channel + vector * S::LANES)
                        .load(simd)
                };
            }
        }
        start
    }

    /// Finishes a tile. Integer sums have begun with [`integer_start`](Self::integer_start).
    ///
    /// # Safety
    /// The place is the sink's own, its columns end in the last vector, and the sink takes this
    /// kind of sums.
    #[inline(always)]
    pub unsafe fn store_tile<S: Simd, M: Multiply, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        sums: TileSums<S, ROWS, VECTORS>,
        at: TilePlace<impl TilePixels<ROWS>>,
    ) {
        if self.keeps_in_registers::<S, VECTORS>(M::INTEGER, at.columns) {
            // SAFETY: passed on from the caller.
            return unsafe {
                if const { M::INTEGER } {
                    self.store_bytes(simd, sums, at)
                } else {
                    self.store_floats(simd, sums, at)
                }
            };
        }
        // Only these copies have an address, which leaves the originals in registers.
        let spilled = sums;
        let pixels = at.pixels.list();
        const { assert!(ROWS * VECTORS <= BATCH_VECTORS) };
        let batch = Batch {
            sink: self,
            values: Cursor::from(spilled.as_flattened()).cast(),
            pitch: VECTORS * S::LANES,
            lines: &pixels[..at.rows],
            line_step: self.place_of_pixel(1, 0),
            len: at.columns,
            elements: Elements::Sums(at.channel),
        };
        // SAFETY: the batch is the tile.
        unsafe { batch.finish() }
    }

    /// The epilogue of floats that keep their type, one step for the whole tile at a time.
    ///
    /// # Safety
    /// The contract of [`store_tile`](Self::store_tile) holds, and the output is `S::Real`. The
    /// last vector is whole unless the CPU has masks.
    #[inline(always)]
    pub unsafe fn store_floats<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        mut sums: TileSums<S, ROWS, VECTORS>,
        at: TilePlace<impl TilePixels<ROWS>>,
    ) {
        let limits = &{ *self.limits };
        let last_lanes = stored_columns::<S, VECTORS>(at.columns) - (VECTORS - 1) * S::LANES;
        // SAFETY: only the first `at.rows` pixels are touched.
        unsafe {
            for vector in 0..VECTORS {
                let terms = self.terms::<S, Same<S::Real>>(simd, at.channel + vector * S::LANES);
                for row in 0..ROWS {
                    sums[row][vector] =
                        Same::<S::Real>::begin(simd, limits, sums[row][vector], Some(terms), None);
                }
            }
            if let Some(residual) = self.residual {
                let mut last = residual.cast::<S::Real>().skip(at.channel);
                for row in 0..ROWS {
                    let start = at.pixels.row(row, &mut last, self.residual_strides.pixel);
                    for vector in 0..VECTORS {
                        if row < at.rows {
                            let from = start.skip(vector * S::LANES);
                            let residual = if vector + 1 < VECTORS {
                                from.load(simd)
                            } else {
                                from.load_part(simd, last_lanes)
                            };
                            sums[row][vector] = Same::<S::Real>::begin(
                                simd,
                                limits,
                                sums[row][vector],
                                None,
                                Some(residual),
                            );
                        }
                    }
                }
            }
            let mut last = self.output.cast::<S::Real>().skip(at.channel);
            for row in 0..ROWS {
                let start = at.pixels.row(row, &mut last, self.strides.pixel);
                for vector in 0..VECTORS {
                    if row < at.rows {
                        let to = start.skip(vector * S::LANES);
                        let value = Same::<S::Real>::end(simd, limits, sums[row][vector], None);
                        match vector + 1 < VECTORS {
                            true => to.write(value),
                            false => to.store_part(simd, last_lanes, S::LANES, value),
                        }
                    }
                }
            }
        }
    }

    /// Whether a kernel for f16, or for bf16, can [store](Self::store_halves) its tiles in that
    /// type.
    pub fn takes_halves(&self, bf16: bool) -> bool {
        self.stages.is_none()
            && self.finishing
                == if bf16 {
                    Finishing::Bf16
                } else {
                    Finishing::F16
                }
    }

    /// Finishes a tile into f16, or with `BF16` into bf16.
    ///
    /// # Safety
    /// The contract of [`store_tile`](Self::store_tile) holds, and the sink
    /// [takes](Self::takes_halves) that type.
    #[inline(always)]
    pub unsafe fn store_halves<
        S: Simd,
        const BF16: bool,
        const ROWS: usize,
        const VECTORS: usize,
    >(
        self,
        simd: S,
        sums: TileSums<S, ROWS, VECTORS>,
        at: TilePlace<Spaced>,
    ) {
        let sink = Sink {
            limits: &{ *self.limits },
            ..self
        };
        // Only this copy is indexed at run time, which leaves the sums in registers.
        let spilled = sums;
        for vector in 0..VECTORS {
            let channel = at.channel + vector * S::LANES;
            let count = at.columns - vector * S::LANES;
            // SAFETY: these are the tile's pixels and channels.
            unsafe {
                let terms = sink.terms::<S, F16>(simd, channel);
                for (row, sums) in spilled.iter().enumerate().take(at.rows) {
                    let place =
                        sink.place_of_pixel(at.pixels.first + row * at.pixels.step, channel);
                    match BF16 {
                        true => sink.store::<S, Bf16>(simd, sums[vector], terms, place, count),
                        false => sink.store::<S, F16>(simd, sums[vector], terms, place, count),
                    }
                }
            }
        }
    }

    /// Requantizes vectors four at a time, from as many rows as that takes.
    ///
    /// # Safety
    /// The contract of [`store_tile`](Self::store_tile) holds, and the output is bytes. The last
    /// vector is whole unless the CPU has masks.
    #[inline(always)]
    unsafe fn store_bytes<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        sums: TileSums<S, ROWS, VECTORS>,
        at: TilePlace<impl TilePixels<ROWS>>,
    ) {
        let limits = *self.limits;
        let mut scales = [simd.zero(); 4];
        let mut four = [simd.zero(); 4];
        let mut bytes = simd.zero();
        for index in 0..4 {
            // SAFETY: each vector starts with one of the sink's channels.
            scales[index] = unsafe {
                self.scale
                    .cast::<f32>()
                    .skip(at.channel + index % VECTORS * S::LANES)
                    .load(simd)
            };
        }
        let mut last = self.output.skip(at.channel);
        let rows_at_once = 4 / VECTORS;
        unrolled!(row in 0..ROWS, {
            let row_bytes = if row.is_multiple_of(rows_at_once) {
                for index in 0..4 {
                    four[index] = sums[(row + index / VECTORS % rows_at_once).min(ROWS - 1)][index % VECTORS];
                }
                bytes = requantize_four(simd, &limits, four, scales);
                bytes
            } else {
                let first = simd.splat_i32((row % rows_at_once * VECTORS * S::LANES / 4) as i32);
                simd.permute(bytes, simd.add_i32(simd.load(&[0_u32, 1, 2, 3, 4, 5, 6, 7]), first))
            };
            if row < at.rows {
                let start = at.pixels.row(row, &mut last, self.strides.pixel);
                let columns = stored_columns::<S, VECTORS>(at.columns);
                // SAFETY: these are the tile's channels in one of its pixels.
                unsafe { start.store_part(simd, columns, VECTORS * S::LANES, row_bytes) };
            }
        });
    }
}

/// Where a tile goes: its first `rows` rows into these pixels, and `columns` channels from
/// `channel` on.
#[derive(Clone, Copy)]
pub struct TilePlace<P> {
    pub pixels: P,
    pub rows: usize,
    pub channel: usize,
    pub columns: usize,
}

/// The pixel of each row of a tile.
pub trait TilePixels<const ROWS: usize>: Copy {
    fn list(self) -> [usize; ROWS];

    /// Where a row lies in a tensor whose pixels are `stride` apart. `last` is pixel 0 for the
    /// first row, and then the result for the row before.
    fn row<'a, T: Pod, const W: bool>(
        self,
        row: usize,
        last: &mut Cursor<'a, T, W>,
        stride: usize,
    ) -> Cursor<'a, T, W>;
}

impl<const ROWS: usize> TilePixels<ROWS> for [usize; ROWS] {
    #[inline(always)]
    fn list(self) -> [usize; ROWS] {
        self
    }

    #[inline(always)]
    fn row<'a, T: Pod, const W: bool>(
        self,
        row: usize,
        last: &mut Cursor<'a, T, W>,
        stride: usize,
    ) -> Cursor<'a, T, W> {
        last.skip(self[row].wrapping_mul(stride))
    }
}

/// Pixels at a constant step.
#[derive(Clone, Copy)]
pub struct Spaced {
    pub first: usize,
    pub step: usize,
}

impl<const ROWS: usize> TilePixels<ROWS> for Spaced {
    #[inline(always)]
    fn list(self) -> [usize; ROWS] {
        // The hint keeps this work out of the loops that have no use for it.
        let Spaced { first, step } = std::hint::black_box(self);
        std::array::from_fn(|row| first.wrapping_add(row.wrapping_mul(step)))
    }

    #[inline(always)]
    fn row<'a, T: Pod, const W: bool>(
        self,
        row: usize,
        last: &mut Cursor<'a, T, W>,
        stride: usize,
    ) -> Cursor<'a, T, W> {
        *last = last.step(if row == 0 { self.first } else { self.step }.wrapping_mul(stride));
        *last
    }
}
