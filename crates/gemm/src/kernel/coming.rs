//! Memory that a kernel fetches on the side, so that waiting for it overlaps the products.

use conv_pack::cpu::{Cursor, LINE, Real};

/// Lines of words that are needed soon. They are never read, and so may reach past their slice.
#[derive(Clone, Copy)]
pub struct Coming<'a> {
    start: Cursor<'a, u8>,
    pitch: usize,
}

impl<'a> Coming<'a> {
    /// Lines that lie `pitch` words apart.
    pub fn new(start: impl Into<Cursor<'a, u8>>, pitch: usize) -> Coming<'a> {
        Coming {
            start: start.into(),
            pitch,
        }
    }

    /// Leaves out the first `lines` lines.
    pub fn below<T: Real>(self, lines: usize) -> Coming<'a> {
        Coming {
            start: self
                .start
                .skip(lines.wrapping_mul(self.pitch).wrapping_mul(size_of::<T>())),
            ..self
        }
    }

    /// Prefetches a box from word `x` of line `y` on. Its size should be constant.
    #[inline(always)]
    pub(super) fn fetch<T: Real>(self, [y, x]: [usize; 2], [lines, words]: [usize; 2]) {
        let mut line = self
            .start
            .cast::<T>()
            .skip(y.wrapping_mul(self.pitch))
            .skip(x);
        for _ in 0..lines {
            for word in (0..words).step_by(LINE / size_of::<T>()) {
                line.skip(word).prefetch_near();
            }
            line = line.step(self.pitch);
        }
    }
}
