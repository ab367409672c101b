//! The terms that byte kernels leave out.
//!
//! Over the taps of a row that lie inside the image, `sum (x - zx)(w - zw) = sum xw - zw sum x - zx sum (w - zw)`.
//! The kernel computes the first term, and starts from the other two. All of it may wrap, since the total fits.

use std::ops::Range;

use conv_pack::Result;
use conv_pack::buffer::zeros;
use conv_pack::copy::SumBytes;
use conv_pack::simd::{MAX_LANES, Routine, Simd};

use super::strips::{Region, TapBox};
use crate::conv::Problem;
use crate::conv::filters::Filters;
use crate::kernel::{Row, Segment};
use crate::product::Pass;

#[derive(Debug)]
pub struct ZeroPoints {
    kernel: [usize; 3],
    filters: usize,
    /// `zw` for each output channel, or nothing if all are 0.
    weights: Vec<i32>,
    /// `sum (w - zw)` for each output channel: a row for each tap, and then one for all taps.
    column_sums: Vec<i32>,
    pitch: usize,
}

impl ZeroPoints {
    pub fn new(problem: &Problem, filters: &Filters<'_>, weight_zero_points: &[i32]) -> Result<ZeroPoints> {
        let (taps, pitch) = (problem.taps(), weight_zero_points.len() + MAX_LANES);
        let mut column_sums: Vec<i32> = zeros((taps + 1) * pitch)?;
        for (column, (group, filter)) in filters.each().enumerate() {
            for tap in 0..taps {
                let weights = (0..problem.channels).map(|channel| filters.get(group, filter, channel, tap) as i32);
                column_sums[tap * pitch + column] = weights.fold(0, i32::wrapping_add);
                column_sums[taps * pitch + column] =
                    column_sums[taps * pitch + column].wrapping_add(column_sums[tap * pitch + column]);
            }
        }
        let any = weight_zero_points.iter().any(|&zero| zero != 0);
        let weights = if any { [weight_zero_points, &[0; MAX_LANES]].concat() } else { Vec::new() };
        Ok(ZeroPoints {
            kernel: problem.axes.map(|axis| axis.kernel),
            filters: problem.filters,
            weights,
            column_sums,
            pitch,
        })
    }

    pub fn bytes(&self) -> usize {
        4 * (self.weights.len() + self.column_sums.len())
    }

    /// Whether a block of the depth has anything to correct.
    pub fn matter(&self, input_zero: u8, first_block: bool) -> bool {
        !self.weights.is_empty() || (first_block && input_zero != 0)
    }
}

/// Points a pass at the initial sums of one strip.
///
/// As a [`Routine`], it needs the strip and the pass to be fit for [`multiply`](crate::product::Product::multiply),
/// and `shared` to be as wide as the pass's sums.
pub struct Seed<'a, 'b> {
    pub zero_points: &'a ZeroPoints,
    pub input_zero: u8,
    pub pass: &'a mut Pass<'b>,
    pub regions: &'a [Region],
    pub rows: &'a [Row],
    pub segments: &'a [Segment],
    /// Room for one row of sums.
    pub shared: &'a mut [f32],
}

impl Routine for Seed<'_, '_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let first = self.pass.matrix * self.zero_points.filters + self.pass.columns.start;
        let (columns, shared) = (first..first + self.pass.columns.len(), self.shared.as_mut_ptr());
        let (first_block, weight_zeros) = (self.pass.initial.is_null(), &self.zero_points.weights);
        let mut rows = self.rows.iter().enumerate();
        for region in self.regions {
            if first_block {
                // SAFETY: `shared` is as wide as the columns.
                unsafe { self.input_term(simd, &region.taps, &columns, shared) };
                if self.regions.len() == 1 && weight_zeros.is_empty() {
                    return (self.pass.initial, self.pass.initial_pitch) = (shared, 0);
                }
            }
            for (index, row) in rows.by_ref().take(region.rows) {
                let inside =
                    self.segments.iter().filter(|segment| segment.padded_rows.unbounded_shr(index as u32) & 1 == 0);
                let start = self.pass.input.wrapping_add(row.input);
                let runs = inside.map(|segment| (start.wrapping_add(segment.input), 4 * segment.words as usize));
                // SAFETY: these are the bytes that the kernel reads, and the slot that it writes.
                unsafe {
                    let sums = self.pass.sums.add(row.slot * self.pass.pitch);
                    let row_sum = if weight_zeros.is_empty() { 0 } else { SumBytes(runs).run(simd) };
                    for at in (0..columns.len()).step_by(S::LANES) {
                        let mut sum = simd.load(if first_block { shared } else { sums }.add(at));
                        if row_sum != 0 {
                            let zeros = simd.load(weight_zeros.as_ptr().add(first + at));
                            sum = simd.sub_i32(sum, simd.mul_i32(zeros, simd.splat_i32(row_sum)));
                        }
                        simd.store(sums.add(at), sum);
                    }
                }
            }
        }
        (self.pass.initial, self.pass.initial_pitch) = (self.pass.sums, self.pass.pitch);
    }
}

impl Seed<'_, '_> {
    /// Writes `-zx sum (w - zw)` over `taps` for each column.
    #[inline(always)]
    unsafe fn input_term<S: Simd>(&self, simd: S, taps: &TapBox, columns: &Range<usize>, to: *mut f32) {
        let ZeroPoints { kernel, ref column_sums, pitch, .. } = *self.zero_points;
        let all = kernel[0] * kernel[1] * kernel[2];
        for at in (0..columns.len()).step_by(S::LANES) {
            let sums = column_sums[columns.start + at..].as_ptr();
            // SAFETY: each row of the table reaches a vector past the last column.
            unsafe {
                let mut sum = simd.zero();
                if *taps == kernel.map(|size| [0, size]) {
                    sum = simd.load(sums.add(all * pitch));
                } else {
                    for z in taps[0][0]..taps[0][1] {
                        for y in taps[1][0]..taps[1][1] {
                            for x in taps[2][0]..taps[2][1] {
                                sum = simd
                                    .add_i32(sum, simd.load(sums.add(((z * kernel[1] + y) * kernel[2] + x) * pitch)));
                            }
                        }
                    }
                }
                simd.store(to.add(at), simd.mul_i32(sum, simd.splat_i32(-i32::from(self.input_zero))));
            }
        }
    }
}
