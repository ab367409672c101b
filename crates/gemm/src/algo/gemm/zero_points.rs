//! The terms that byte kernels leave out.
//!
//! Over the taps of a row that lie inside the image, `sum (x - zx)(w - zw) = sum xw - zw sum x - zx
//! sum (w - zw)`. The kernel computes the first term, and starts from the other two. All of it may
//! wrap, since the total fits.

use conv_pack::cpu::{MAX_LANES, Routine, Simd};
use conv_pack::{Result, zeros};

use super::strips::Zone;
use crate::kernel::product::{Pass, Row, Segment, Start};
use crate::layer::check::Part;

#[derive(Debug)]
pub struct ZeroPoints {
    kernel: [usize; 3],
    /// `zw` for each output channel, or nothing if all are 0.
    weights: Vec<i32>,
    /// `sum (w - zw)` for each output channel: a row for each tap, and then one for all taps.
    column_sums: Vec<i32>,
    pitch: usize,
}

impl ZeroPoints {
    pub fn new(
        Part { problem, filters }: &Part<'_>,
        weight_zero_points: &[i32],
    ) -> Result<ZeroPoints> {
        let taps = problem.taps();
        let pitch = weight_zero_points.len() + MAX_LANES;
        let mut column_sums: Vec<i32> = zeros((taps + 1) * pitch)?;
        filters.visit(|column, weights| {
            for tap in 0..taps {
                let sum = weights[tap..]
                    .iter()
                    .step_by(taps)
                    .map(|&weight| weight as i32)
                    .fold(0, i32::wrapping_add);
                column_sums[tap * pitch + column] = sum;
                column_sums[taps * pitch + column] =
                    column_sums[taps * pitch + column].wrapping_add(sum);
            }
        })?;
        let any = weight_zero_points.iter().any(|&zero| zero != 0);
        let weights = if any {
            [weight_zero_points, &[0; MAX_LANES]].concat()
        } else {
            Vec::new()
        };
        Ok(ZeroPoints {
            kernel: problem.kernel(),
            weights,
            column_sums,
            pitch,
        })
    }

    pub fn bytes(&self) -> usize {
        size_of::<i32>() * (self.weights.len() + self.column_sums.len())
    }

    /// Whether a block of the depth has anything to correct.
    pub fn matter(&self, input_zero: i32, first_block: bool) -> bool {
        !self.weights.is_empty() || (first_block && input_zero != 0)
    }

    /// Writes `-zx sum (w - zw)` over a zone's taps, for whole vectors of channels from `first` on.
    #[inline(always)]
    fn input_term<S: Simd>(
        &self,
        simd: S,
        input_zero: i32,
        zone: &Zone,
        first: usize,
        to: &mut [f32],
    ) {
        let [depth, height, width] = self.kernel;
        let [zs, ys, xs] = zone.map(|[start, end]| start..end);
        let all_taps = *zone == self.kernel.map(|size| [0, size]);
        for (index, to) in to.chunks_exact_mut(S::LANES).enumerate() {
            let sums = &self.column_sums[first + index * S::LANES..];
            let mut sum = simd.zero();
            if all_taps {
                sum = simd.load(&sums[depth * height * width * self.pitch..][..S::LANES]);
            } else {
                for z in zs.clone() {
                    for y in ys.clone() {
                        for x in xs.clone() {
                            sum = simd.add_i32(
                                sum,
                                simd.load(
                                    &sums[((z * height + y) * width + x) * self.pitch..]
                                        [..S::LANES],
                                ),
                            );
                        }
                    }
                }
            }
            simd.store(to, simd.mul_i32(sum, simd.splat_i32(-input_zero)));
        }
    }
}

/// Works out the sums that one strip of a pass starts from, and tells where they are.
pub struct Seed<'a, 'b> {
    pub zero_points: &'a ZeroPoints,
    pub input_zero: i32,
    /// Whether the input is read as i8.
    pub signed: bool,
    pub pass: &'a Pass<'a>,
    /// The output channel of the pass's first column.
    pub first: usize,
    pub zones: &'a [Zone],
    pub rows: &'a [Row],
    pub segments: &'a [Segment],
    /// The block of sums, and one more row of the same pitch.
    pub sums: &'a mut [f32],
    pub shared: &'b mut [f32],
}

impl<'b> Routine for Seed<'_, 'b> {
    type Real = f32;
    type Output = Start<'b>;
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Start<'b> {
        let Seed {
            zero_points,
            pass,
            first,
            zones,
            segments,
            ..
        } = self;
        let pitch = self.shared.len();
        let columns = pass.panels.columns.next_multiple_of(S::LANES);
        let first_block = matches!(pass.start, Start::Zero);
        let shared = &mut self.shared[..columns];
        for (index, row) in self.rows.iter().enumerate() {
            if first_block && let Some(zone) = zones.get(index) {
                zero_points.input_term(simd, self.input_zero, zone, first, shared);
                if zones.len() == 1 && zero_points.weights.is_empty() {
                    return Start::Row(shared);
                }
            }
            let sums = &mut self.sums[row.slot * pitch..][..columns];
            if first_block {
                sums.copy_from_slice(shared);
            }
            if !zero_points.weights.is_empty() {
                let bit = if zones.len() == 1 { 1 } else { 1 << index };
                let inside = segments
                    .iter()
                    .filter(|segment| segment.padded_rows & bit == 0);
                let start = pass.origin.wrapping_add(row.input);
                let bytes = inside.map(|segment| {
                    &pass.input[start.wrapping_add(segment.input)..]
                        [..size_of::<u32>() * segment.words as usize]
                });
                let row_sum = simd.splat_i32(simd.sum_bytes(bytes, self.signed));
                for (sums, zeros) in sums
                    .chunks_exact_mut(S::LANES)
                    .zip(zero_points.weights[first..].chunks_exact(S::LANES))
                {
                    simd.store(
                        sums,
                        simd.sub_i32(simd.load(sums), simd.mul_i32(simd.load(zeros), row_sum)),
                    );
                }
            }
        }
        Start::Sums
    }
}
