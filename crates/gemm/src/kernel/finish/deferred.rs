//! An activation as a pass of its own over outputs that have just been stored, and are still in the cache.
//!
//! On the few vectors of one tile it would wait for its own long chain of results, and cost three times as much.

use conv_pack::cpu::{Cpu, CursorMut, MAX_LANES, Real};

use super::curves::InPlace;
use super::numbers::{Finishing, Stages};
use super::sink::Sink;
use crate::kernel::bounds::offset;

/// The ends of rows that fill no vector are gathered in so many words.
const TAIL_WORDS: usize = 16 * MAX_LANES;

/// The activation of a box of outputs.
pub struct Deferred<'a> {
    cpu: Cpu,
    output: CursorMut<'a, u8>,
    /// How many words there are along each axis, and their step, from the innermost. Its step is 1.
    axes: [(usize, usize); 5],
    stages: &'a Stages,
}

impl<'a> Deferred<'a> {
    /// For these axes of a sink, unless its activation cannot wait, or its outputs lie apart.
    #[inline]
    pub(super) fn of(sink: &Sink<'a>, axes: impl FnOnce() -> [(usize, usize); 5]) -> Option<Deferred<'a>> {
        let stages = sink.stages.filter(|stages| stages.activation.is_some())?;
        let is_last = !sink.limits.clamps() && (stages.before_residual.is_none() || sink.residual.is_none());
        let keeps_words = matches!(sink.finishing, Finishing::F32 | Finishing::F64 | Finishing::Dequantize);
        let axes = (is_last && keeps_words).then(|| joined(axes())).filter(|axes| axes[0].1 == 1)?;
        Some(Deferred { cpu: sink.cpu, output: sink.output, axes, stages })
    }

    /// # Safety
    /// All of the box has been written, and is still the caller's.
    pub(super) unsafe fn finish(&self) {
        // SAFETY: passed on from the caller, and these are the words of its CPU.
        unsafe { if self.cpu.has_doubles() { self.finish_as::<f64>() } else { self.finish_as::<f32>() } }
    }

    /// # Safety
    /// That of [`finish`](Self::finish), and the outputs have this type.
    unsafe fn finish_as<T: Real>(&self) {
        let Deferred { cpu, axes: [(len, _), (rows, pitch), outer @ ..], stages, .. } = *self;
        let (lanes, [near, middle, far]) = (cpu.lanes, outer.map(|axis| axis.0));
        let (whole, tail) = (len - len % lanes, len % lanes);
        for index in 0..near * middle * far {
            let place = [index % near, index / near % middle, index / near / middle];
            let first = self.output.cast::<T>().skip(offset(place, outer.map(|axis| axis.1)));
            // SAFETY: each row and its parts lie in the box, and the room is whole vectors.
            unsafe {
                if whole > 0 && rows < 4 {
                    let vectors = |row| InPlace::new(first.skip(row * pitch), [whole / lanes, lanes], lanes, stages);
                    (0..rows).for_each(|row| cpu.run(vectors(row)));
                } else if whole > 0 {
                    cpu.run(InPlace::new(first, [rows, whole], pitch, stages));
                }
                for start in (0..if tail > 0 { rows } else { 0 }).step_by(TAIL_WORDS / tail.max(1)) {
                    let mut room = [T::default(); TAIL_WORDS];
                    let count = (rows - start).min(TAIL_WORDS / tail);
                    let each_word = |visit: &mut dyn FnMut(usize, CursorMut<'_, T>)| {
                        for row in 0..count {
                            let end = first.skip((start + row) * pitch + whole);
                            (0..tail).for_each(|word| visit(row * tail + word, end.skip(word)));
                        }
                    };
                    each_word(&mut |index, word| room[index] = word.read());
                    let vectors = [(count * tail).div_ceil(lanes), lanes];
                    cpu.run(InPlace::new(CursorMut::from(&mut room[..]), vectors, lanes, stages));
                    each_word(&mut |index, word| word.write(room[index]));
                }
            }
        }
    }
}

/// The axes by their steps, with those that continue each other as one.
fn joined(mut axes: [(usize, usize); 5]) -> [(usize, usize); 5] {
    axes.sort_unstable_by_key(|axis| axis.1);
    let (mut joined, mut last) = ([(1, 0); 5], 0);
    for (count, step) in axes.into_iter().filter(|axis| axis.0 > 1) {
        match joined[last] {
            (1, _) => joined[last] = (count, step),
            (before, inner) if before * inner == step => joined[last].0 *= count,
            _ => (joined[last + 1], last) = ((count, step), last + 1),
        }
    }
    joined
}
