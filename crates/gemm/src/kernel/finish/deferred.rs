//! An activation as a pass of its own over outputs that have just been stored, and are still in the
//! cache.
//!
//! On the few vectors of one tile, an activation would wait for its own long chain of results, and
//! cost three times as much.

use conv_pack::cpu::{Cpu, CursorMut, MAX_LANES, Real};

use super::curves::{InPlace, TOGETHER};
use super::numbers::{Finishing, Stages};
use super::sink::Sink;
use crate::kernel::bounds::offset;

/// The words of the buffer that gathers the ends of rows, where they fill no vector.
const TAIL_WORDS: usize = 16 * MAX_LANES;

/// One axis of a box of words.
#[derive(Clone, Copy)]
pub struct Dimension {
    pub count: usize,
    /// The words from one place on the axis to the next.
    pub step: usize,
}

/// The activation of a box of outputs.
pub struct Deferred<'a> {
    cpu: Cpu,
    output: CursorMut<'a, u8>,
    /// The box's axes from the innermost, whose step is 1.
    axes: [Dimension; 5],
    stages: &'a Stages,
}

impl<'a> Deferred<'a> {
    /// Defers a sink's activation over a box with these axes, unless the activation cannot wait or
    /// the outputs lie apart.
    #[inline]
    pub(super) fn of(
        sink: &Sink<'a>,
        axes: impl FnOnce() -> [Dimension; 5],
    ) -> Option<Deferred<'a>> {
        let stages = sink.stages.filter(|stages| stages.activation.is_some())?;
        let is_last =
            !sink.limits.clamps() && (stages.before_residual.is_none() || sink.residual.is_none());
        let keeps_words = matches!(
            sink.finishing,
            Finishing::F32 | Finishing::F64 | Finishing::Dequantize
        );
        let axes = (is_last && keeps_words)
            .then(|| joined(axes()))
            .filter(|axes| axes[0].step == 1)?;
        Some(Deferred {
            cpu: sink.cpu,
            output: sink.output,
            axes,
            stages,
        })
    }

    /// # Safety
    /// All of the box has been written, and is still the caller's.
    pub(super) unsafe fn finish(&self) {
        // SAFETY: passed on from the caller, and these are the words of its CPU.
        unsafe {
            if self.cpu.has_doubles() {
                self.finish_as::<f64>()
            } else {
                self.finish_as::<f32>()
            }
        }
    }

    /// # Safety
    /// The contract of [`finish`](Self::finish) holds, and the outputs have the type `T`.
    unsafe fn finish_as<T: Real>(&self) {
        let Deferred {
            cpu,
            axes:
                [
                    innermost,
                    Dimension {
                        count: rows,
                        step: pitch,
                    },
                    outer @ ..,
                ],
            stages,
            ..
        } = *self;
        let lanes = cpu.lanes;
        let [near, middle, far] = outer.map(|axis| axis.count);
        let tail = innermost.count % lanes;
        let whole = innermost.count - tail;
        let rows_with_tails = if tail > 0 { rows } else { 0 };
        for index in 0..near * middle * far {
            let place = [index % near, index / near % middle, index / near / middle];
            let first = self
                .output
                .cast::<T>()
                .skip(offset(place, outer.map(|axis| axis.step)));
            // SAFETY: each row and its parts lie in the box, and the room is whole vectors.
            unsafe {
                if whole > 0 && rows < TOGETHER {
                    // These rows are too few to go through the curve together, so each vector
                    // counts as a row.
                    let vectors = |row| {
                        InPlace::new(first.skip(row * pitch), whole / lanes, lanes, lanes, stages)
                    };
                    (0..rows).for_each(|row| cpu.run(vectors(row)));
                } else if whole > 0 {
                    cpu.run(InPlace::new(first, rows, whole, pitch, stages));
                }
                for start in (0..rows_with_tails).step_by(TAIL_WORDS / tail.max(1)) {
                    let mut room = [T::default(); TAIL_WORDS];
                    let count = (rows - start).min(TAIL_WORDS / tail);
                    let each_word = |visit: &mut dyn FnMut(usize, CursorMut<'_, T>)| {
                        for row in 0..count {
                            let end = first.skip((start + row) * pitch + whole);
                            (0..tail).for_each(|word| visit(row * tail + word, end.skip(word)));
                        }
                    };
                    each_word(&mut |index, word| room[index] = word.read());
                    let vectors = (count * tail).div_ceil(lanes);
                    cpu.run(InPlace::new(
                        CursorMut::from(&mut room[..]),
                        vectors,
                        lanes,
                        lanes,
                        stages,
                    ));
                    each_word(&mut |index, word| word.write(room[index]));
                }
            }
        }
    }
}

/// Sorts the axes by their steps, and joins those that continue each other.
fn joined(mut axes: [Dimension; 5]) -> [Dimension; 5] {
    axes.sort_unstable_by_key(|axis| axis.step);
    let mut joined = [Dimension { count: 1, step: 0 }; 5];
    let mut last = 0;
    for axis in axes.into_iter().filter(|axis| axis.count > 1) {
        let inner = joined[last];
        if inner.count == 1 {
            joined[last] = axis;
        } else if inner.count * inner.step == axis.step {
            joined[last].count *= axis.count;
        } else {
            last += 1;
            joined[last] = axis;
        }
    }
    joined
}
