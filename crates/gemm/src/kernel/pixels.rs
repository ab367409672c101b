//! The kernel with pixels in the lanes and broadcast weights.
//!
//! A tile is four *slots*, each a few vectors of one line of one filter's outputs. Slots share
//! their loads, whether they are different filters or neighbouring lines of the same one.
//!
//! ```text
//! line of the plane     0    1    2    3        two filters a and b of three rows, on two lines of outputs
//! slot 0: a, line 0    a0   a1   a2    -
//! slot 1: b, line 0    b0   b1   b2    -
//! slot 2: a, line 1     -   a0   a1   a2
//! slot 3: b, line 1     -   b0   b1   b2
//! ```

use std::collections::{BTreeMap, BTreeSet};

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Real, Routine, Simd};

use super::bounds::assert_holds;
use super::coming::Coming;

pub const SLOTS: usize = 4;

/// A line of the plane that a tile reads, and the row of `taps` weights that each slot meets there,
/// if any.
#[derive(Clone, Copy, Debug)]
struct Visit {
    plane: usize,
    taps: usize,
    weights: [Option<usize>; SLOTS],
}

/// Where a row of the filter starts in the plane and in the weights, in words.
#[derive(Clone, Copy, Debug)]
pub struct FilterRow {
    pub plane: usize,
    pub weights: usize,
}

/// Where a filter's taps lie in a plane.
#[derive(Debug)]
pub struct Stencil {
    /// The filters of a tile: 1, 2 or 4. It has as many lines of each as fill the slots.
    filters: usize,
    visits: Vec<Visit>,
    columns: Vec<usize>,
    pitch: usize,
    /// The weights from one filter to the next.
    filter_pitch: usize,
    /// The weights that the visits of a tile span, from the tile's first.
    weight_reach: usize,
    /// The furthest word of the plane that the first output of a tile's first line makes it read.
    reach: usize,
}

/// How products join the sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Adding {
    /// The products replace the sums.
    Afresh,
    /// The products are added to the sums one by one.
    Onwards,
    /// The products are added up from zero, and their total is added to the sums.
    Apart,
}

/// The sums of a block, as `[filter][line][pixel]`, and how many of each are wanted.
pub struct PlaneSums<'a> {
    pub sums: &'a mut [u8],
    pub filter_pitch: usize,
    pub line_pitch: usize,
    pub filters: usize,
    pub lines: usize,
    pub width: usize,
    /// Input and output to prefetch, of as many lines and pixels as the block. Each tile of a
    /// single filter fetches its share.
    pub coming: Option<[Coming<'a>; 2]>,
}

impl Stencil {
    /// A stencil for a plane in which the lines of outputs are `pitch` words apart. The taps of
    /// each row of the filter lie at the offsets `columns` from the row's start.
    pub fn new(
        filters: usize,
        rows: &[FilterRow],
        columns: Vec<usize>,
        pitch: usize,
        filter_pitch: usize,
    ) -> Stencil {
        assert!(SLOTS.is_multiple_of(filters));
        // Taps that lie side by side can be visited in parts, so that lines which overlap share
        // what they can.
        let dense = columns.iter().copied().eq(0..columns.len());
        let slot_rows = || {
            rows.iter()
                .flat_map(|row| (0..SLOTS).map(move |slot| (row, slot)))
        };
        let start_of = |row: &FilterRow, slot: usize| row.plane + slot / filters * pitch;
        let starts = slot_rows().map(|(row, slot)| start_of(row, slot));
        let cuts: BTreeSet<usize> = starts
            .flat_map(|start| [start, start + columns.len()])
            .collect();
        let mut visits = BTreeMap::new();
        for (row, slot) in slot_rows() {
            let start = start_of(row, slot);
            let mut plane = start;
            let end = start + columns.len();
            for &cut in cuts.range(if dense { start + 1..=end } else { end..=end }) {
                let visit = visits.entry(plane).or_insert(Visit {
                    plane,
                    taps: cut - plane,
                    weights: [None; SLOTS],
                });
                visit.weights[slot] =
                    Some(slot % filters * filter_pitch + row.weights + plane - start);
                plane = cut;
            }
        }
        let visits: Vec<Visit> = visits.into_values().collect();
        let furthest = |visit: &Visit| {
            visit
                .plane
                .saturating_add(*columns[..visit.taps].iter().max().unwrap_or(&0))
        };
        let weights_end = |visit: &Visit| {
            visit
                .weights
                .iter()
                .flatten()
                .max()
                .unwrap_or(&0)
                .saturating_add(visit.taps)
        };
        let reach = visits.iter().map(furthest).max().unwrap_or(0);
        let weight_reach = visits.iter().map(weights_end).max().unwrap_or(0);
        Stencil {
            filters,
            visits,
            columns,
            pitch,
            filter_pitch,
            weight_reach,
            reach,
        }
    }

    /// Multiplies a plane by weights of `[filter][tap]`. Filters, lines and pixels are rounded up
    /// to whole tiles and vectors, in the plane and the weights too.
    pub fn multiply(
        &self,
        cpu: Cpu,
        plane: &[u8],
        weights: &[u8],
        block: PlaneSums<'_>,
        adding: Adding,
    ) {
        match cpu.has_doubles() {
            true => self.multiply_words::<f64>(cpu, plane, weights, block, adding),
            false => self.multiply_words::<f32>(cpu, plane, weights, block, adding),
        }
    }

    fn multiply_words<T: Real>(
        &self,
        cpu: Cpu,
        plane: &[u8],
        weights: &[u8],
        block: PlaneSums<'_>,
        adding: Adding,
    ) {
        let tile_lines = SLOTS / self.filters;
        let filters = block.filters.next_multiple_of(self.filters);
        let lines = block.lines.next_multiple_of(tile_lines);
        let width = block.width.next_multiple_of(cpu.lanes);
        assert!(width > 0);
        assert_holds(
            plane.len() / size_of::<T>(),
            [lines / tile_lines],
            [self.pitch.saturating_mul(tile_lines)],
            self.reach.saturating_add(width),
        );
        assert_holds(
            weights.len() / size_of::<T>(),
            [filters / self.filters],
            [self.filters.saturating_mul(self.filter_pitch)],
            self.weight_reach,
        );
        assert_holds(
            block.sums.len() / size_of::<T>(),
            [filters, lines],
            [block.filter_pitch, block.line_pitch],
            width,
        );
        let PlaneSums {
            filter_pitch,
            line_pitch,
            coming,
            ..
        } = block;
        let slots = std::array::from_fn(|slot| {
            slot % self.filters * filter_pitch + slot / self.filters * line_pitch
        });
        cpu.run(Sweep {
            stencil: self,
            plane: Cursor::from(plane).cast::<T>(),
            weights: Cursor::from(weights).cast(),
            sums: CursorMut::from(block.sums).cast(),
            filter_pitch,
            line_pitch,
            slots,
            filters,
            lines,
            width,
            adding,
            coming,
        })
    }
}

/// The arguments of [`Stencil::multiply`], checked and rounded up.
struct Sweep<'a, T> {
    stencil: &'a Stencil,
    plane: Cursor<'a, T>,
    weights: Cursor<'a, T>,
    sums: CursorMut<'a, T>,
    filter_pitch: usize,
    line_pitch: usize,
    /// Where the sums of each slot lie, from those of the first.
    slots: [usize; SLOTS],
    filters: usize,
    lines: usize,
    width: usize,
    adding: Adding,
    coming: Option<[Coming<'a>; 2]>,
}

impl<T: Real> Routine for Sweep<'_, T> {
    type Real = T;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let vectors = self.width / S::LANES;
        let tiles = vectors.div_ceil(S::CPU.pixel_vectors);
        let least_width = vectors / tiles;
        let wider_tiles = vectors % tiles;
        for y in (0..self.lines).step_by(SLOTS / self.stencil.filters) {
            for filter in (0..self.filters).step_by(self.stencil.filters) {
                let mut done = 0;
                for tile in 0..tiles {
                    let width = least_width + usize::from(tile < wider_tiles);
                    let x = done * S::LANES;
                    if let Some(both) = &self.coming {
                        for coming in both {
                            coming.fetch::<T>([y, x], [SLOTS, S::CPU.pixel_vectors * S::LANES]);
                        }
                    }
                    // SAFETY: the tile lies within the filters, the lines and the width.
                    unsafe {
                        match width {
                            2 if const { S::CPU.pixel_vectors >= 2 } => {
                                self.tile::<S, 2>(simd, filter, y, x)
                            }
                            3 if const { S::CPU.pixel_vectors >= 3 } => {
                                self.tile::<S, 3>(simd, filter, y, x)
                            }
                            4 if const { S::CPU.pixel_vectors == 4 } => {
                                self.tile::<S, 4>(simd, filter, y, x)
                            }
                            _ => self.tile::<S, 1>(simd, filter, y, x),
                        }
                    }
                    done += width;
                }
            }
        }
    }
}

impl<T: Real> Sweep<'_, T> {
    /// # Safety
    /// The tile that starts at this filter, line and pixel lies within the sweep.
    #[inline(always)]
    unsafe fn tile<S: Simd<Real = T>, const VECTORS: usize>(
        &self,
        simd: S,
        filter: usize,
        y: usize,
        x: usize,
    ) {
        let stencil = self.stencil;
        let first = filter * self.filter_pitch + y * self.line_pitch + x;
        let mut sums = [[simd.zero(); VECTORS]; SLOTS];
        let mut places = [self.sums; SLOTS];
        // SAFETY: the slots are the tile's, and the visits stay within the stencil's reach and its
        // taps.
        unsafe {
            for slot in 0..SLOTS {
                places[slot] = self.sums.step(first + self.slots[slot]);
                for vector in 0..VECTORS {
                    if self.adding == Adding::Onwards {
                        sums[slot][vector] = places[slot].skip(vector * S::LANES).load(simd);
                    }
                }
            }
            let plane = self.plane.step(y * stencil.pitch + x);
            let weights = self.weights.step(filter * stencil.filter_pitch);
            for visit in &stencil.visits {
                let line = plane.skip(visit.plane);
                let columns = stencil.columns.get_unchecked(..visit.taps);
                macro_rules! taps {
                    ($($rows:tt)*) => { Self::taps(simd, line, columns, weights, [$($rows)*], &mut sums) };
                }
                // The usual cases get loops without branches. Narrower tiles are too rare to be
                // worth their code.
                match visit.weights {
                    [Some(a), Some(b), Some(c), Some(d)] => {
                        taps![Some(a), Some(b), Some(c), Some(d)]
                    }
                    [a, b, c, d] if const { VECTORS + 1 < S::CPU.pixel_vectors || S::CPU.is_compact } =>
                    {
                        taps![a, b, c, d]
                    }
                    [Some(a), None, None, None] => taps![Some(a), None, None, None],
                    [Some(a), Some(b), None, None] => taps![Some(a), Some(b), None, None],
                    [Some(a), Some(b), Some(c), None] => taps![Some(a), Some(b), Some(c), None],
                    [None, Some(b), Some(c), Some(d)] => taps![None, Some(b), Some(c), Some(d)],
                    [None, None, Some(c), Some(d)] => taps![None, None, Some(c), Some(d)],
                    [None, None, None, Some(d)] => taps![None, None, None, Some(d)],
                    [a, b, c, d] => taps![a, b, c, d],
                }
            }
            for slot in 0..SLOTS {
                for vector in 0..VECTORS {
                    let place = places[slot].skip(vector * S::LANES);
                    if self.adding == Adding::Apart {
                        sums[slot][vector] = simd.add(place.load(simd), sums[slot][vector]);
                    }
                    place.write(sums[slot][vector]);
                }
            }
        }
    }

    /// Multiplies one line of the plane. A slot without a row is left out, since a product with
    /// zero would spread a NaN.
    ///
    /// # Safety
    /// The line and the rows are those of one of a tile's visits.
    #[inline(always)]
    unsafe fn taps<S: Simd<Real = T>, const VECTORS: usize>(
        simd: S,
        line: Cursor<'_, T>,
        columns: &[usize],
        weights: Cursor<'_, T>,
        rows: [Option<usize>; SLOTS],
        sums: &mut [[S::Vector; VECTORS]; SLOTS],
    ) {
        for (tap, &offset) in columns.iter().enumerate() {
            let mut inputs = [simd.zero(); VECTORS];
            // SAFETY: passed on from the caller.
            unsafe {
                for vector in 0..VECTORS {
                    inputs[vector] = line.skip(offset).skip(vector * S::LANES).load(simd);
                }
                for slot in 0..SLOTS {
                    let Some(row) = rows[slot] else { continue };
                    let weight = simd.splat(weights.skip(row + tap).read());
                    for vector in 0..VECTORS {
                        // The widest tile has no register to spare for a weight that is loaded
                        // early.
                        sums[slot][vector] =
                            simd.settled(simd.mul_add(inputs[vector], weight, sums[slot][vector]));
                    }
                }
            }
        }
    }
}
