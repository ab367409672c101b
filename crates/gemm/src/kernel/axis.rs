//! The kernel for a filter along one axis of a plane, with pixels in the lanes.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Real, Routine, Simd};

use super::bounds::assert_holds;
use super::coming::Coming;

/// The vectors of a full tile.
const VECTORS: usize = 8;
/// The vectors of the narrower tiles that may end a line.
pub const LEAST_VECTORS: usize = 2;

/// `to[y][x] = sum of weights[t] * from[y][x + t * step]`, added up in the order of the taps.
#[derive(Clone, Copy)]
pub struct AxisFilter<'a, T> {
    pub cpu: Cpu,
    pub weights: &'a [T],
    /// The words from tap to tap.
    pub step: usize,
    /// The words from line to line, in both the input and the output.
    pub pitch: usize,
    pub lines: usize,
    /// The outputs of a line, which the kernel rounds up to [`LEAST_VECTORS`] vectors.
    pub width: usize,
    /// Each tile fetches its own place in these lines.
    pub coming: Option<Coming<'a>>,
}

impl<T: Real> AxisFilter<'_, T> {
    pub fn apply(self, from: &[T], to: &mut [T]) {
        let width = self.width.next_multiple_of(LEAST_VECTORS * self.cpu.lanes);
        assert_holds(
            from.len(),
            [self.lines, self.weights.len()],
            [self.pitch, self.step],
            width,
        );
        assert_holds(to.len(), [self.lines], [self.pitch], width);
        self.cpu.run(Checked {
            filter: AxisFilter { width, ..self },
            from: from.into(),
            to: to.into(),
        })
    }
}

/// A filter whose slices have been checked.
struct Checked<'a, T> {
    filter: AxisFilter<'a, T>,
    from: Cursor<'a, T>,
    to: CursorMut<'a, T>,
}

impl<T: Real> Routine for Checked<'_, T> {
    type Real = T;
    type Output = ();

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let width = self.filter.width;
        let wide = width - width % (VECTORS * S::LANES);
        // SAFETY: the strips lie within the checked width.
        unsafe {
            for x in (0..wide).step_by(VECTORS * S::LANES) {
                self.strip::<S, VECTORS>(simd, x);
            }
            for x in (wide..width).step_by(LEAST_VECTORS * S::LANES) {
                self.strip::<S, LEAST_VECTORS>(simd, x);
            }
        }
    }
}

impl<T: Real> Checked<'_, T> {
    /// Going down a narrow strip, each line finds nearly all its inputs in the first-level cache.
    ///
    /// # Safety
    /// `COUNT` vectors from pixel `x` on lie within the width.
    #[inline(always)]
    unsafe fn strip<S: Simd<Real = T>, const COUNT: usize>(&self, simd: S, x: usize) {
        for y in 0..self.filter.lines {
            if let Some(coming) = self.filter.coming {
                coming.fetch::<T>([y, x], [1, COUNT * S::LANES]);
            }
            // SAFETY: passed on from the caller.
            unsafe { self.tile::<S, COUNT>(simd, y * self.filter.pitch + x) }
        }
    }

    /// # Safety
    /// `COUNT` vectors from word `first` on lie within a line.
    #[inline(always)]
    unsafe fn tile<S: Simd<Real = T>, const COUNT: usize>(&self, simd: S, first: usize) {
        let mut sums = [simd.zero(); COUNT];
        let mut from = self.from.skip(first);
        // SAFETY: passed on from the caller.
        unsafe {
            for &weight in self.filter.weights {
                for vector in 0..COUNT {
                    sums[vector] = simd.mul_add(
                        from.skip(vector * S::LANES).load(simd),
                        simd.splat(weight),
                        sums[vector],
                    );
                }
                from = from.step(self.filter.step);
            }
            for vector in 0..COUNT {
                self.to.skip(first + vector * S::LANES).write(sums[vector]);
            }
        }
    }
}
