//! The epilogue with an activation, or with the residual last.
//!
//! Compiled into the kernels, each activation would multiply their number. So a few vectors at a time leave the
//! registers for the first-level cache, and go through three short loops: up to the activation, through it, and on into
//! the output.

use std::mem::MaybeUninit;

use conv_pack::cpu::{Cursor, Routine, Simd};

use super::curves::{TOGETHER, activate};
use super::epilogue::{Finish, with_finish};
use super::sink::{Place, Sink};

pub const BATCH_VECTORS: usize = 64;

/// What the lines of a batch are.
#[derive(Clone, Copy)]
pub enum Origin {
    /// Pixels whose sums are channels from this one on, and lack their bias.
    Tile { channel: usize },
    /// Values with their bias. The sink's strides lead from line to line, and within a line.
    Values { lines: Place, elements: Place },
}

/// Lines of `len` elements, each rounded up to vectors, of which there are at most [`BATCH_VECTORS`] in all. The sink
/// has stages, and owns the elements.
pub struct Batch<'a> {
    pub sink: &'a Sink<'a>,
    pub values: Cursor<'a, f32>,
    /// The number of each line.
    pub lines: &'a [usize],
    pub len: usize,
    pub origin: Origin,
}

/// Runs `$body` for each vector of a batch, column by column, with its index, its place and its elements.
macro_rules! for_each_vector {
    ($batch:ident, |$first:ident| $column:ident = $start:expr, |$index:ident, $at:ident, $count:ident| $body:expr) => {{
        let (across, (lines, elements)) = ($batch.len.div_ceil(S::LANES), $batch.steps());
        for vector in 0..across {
            let $first = vector * S::LANES;
            let ($column, $count) = ($start, ($batch.len - $first).min(S::LANES));
            let start = $batch.start($first, elements);
            for (line, &number) in $batch.lines.iter().enumerate() {
                let $index = line * across + vector;
                let $at = Place {
                    output: number.wrapping_mul(lines.output).wrapping_add(start.output),
                    residual: number.wrapping_mul(lines.residual).wrapping_add(start.residual),
                };
                $body
            }
        }
    }};
}

impl Routine for Batch<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (stages, vectors) =
            (self.sink.stages.expect("only they make batches"), self.lines.len() * self.len.div_ceil(S::LANES));
        let mut room = [const { MaybeUninit::<S::Vector>::uninit() }; BATCH_VECTORS];
        let room = &mut room[..vectors.next_multiple_of(TOGETHER)];
        room.last_chunk_mut::<TOGETHER>().expect("a batch is not empty").fill(MaybeUninit::new(simd.zero()));
        // SAFETY: `F` is the sink's kind. Beginning writes each of the vectors, and those after them are zeros.
        let values = unsafe {
            with_finish!(self.sink.finishing, F => self.begin::<S, F>(simd, stages.around_residual.is_none(), room));
            &mut *(std::ptr::from_mut(room) as *mut [S::Vector])
        };
        if let Some(activation) = stages.activation {
            activate(simd, activation, stages.unit, values.as_chunks_mut().0);
        }
        // SAFETY: `F` is the sink's kind.
        unsafe { with_finish!(self.sink.finishing, F => self.end::<S, F>(simd, values)) }
    }
}

impl Batch<'_> {
    /// From line to line, and from element to element.
    #[inline(always)]
    fn steps(&self) -> (Place, Place) {
        match self.origin {
            Origin::Tile { .. } => (self.sink.place_of_pixel(1, 0), Place { output: 1, residual: 1 }),
            Origin::Values { lines, elements } => (lines, elements),
        }
    }

    /// Where an element of line 0 lies.
    #[inline(always)]
    fn start(&self, element: usize, steps: Place) -> Place {
        let first = if let Origin::Tile { channel } = self.origin { channel + element } else { element };
        Place { output: first * steps.output, residual: first * steps.residual }
    }

    /// # Safety
    /// `F` is the sink's kind, and there is room for the batch.
    #[inline(always)]
    unsafe fn begin<S: Simd, F: Finish>(&self, simd: S, adds: bool, room: &mut [MaybeUninit<S::Vector>]) {
        let (sink, step) = (*self.sink, self.steps().1.residual);
        let (limits, residual) = (*sink.limits, sink.residual.filter(|_| adds));
        // SAFETY: the vectors are the batch's, and their elements the sink's own.
        unsafe {
            for_each_vector!(
                self,
                |first| terms = match self.origin {
                    Origin::Tile { channel } => Some(sink.terms::<S, F>(simd, channel + first)),
                    Origin::Values { .. } => None,
                },
                |index, at, count| {
                    let mut value = self.values.skip(index * S::LANES).load(simd);
                    if let Some(terms) = terms {
                        value = F::value(simd, value, terms);
                    }
                    if let Some(residual) = residual {
                        let residual = residual.cast::<F::Output>().skip(at.residual);
                        value = F::add(simd, &limits, value, residual.load_spaced(simd, step, count));
                    }
                    room.get_unchecked_mut(index).write(value);
                }
            )
        }
    }

    /// # Safety
    /// `F` is the sink's kind, and the values are the batch's.
    #[inline(always)]
    unsafe fn end<S: Simd, F: Finish>(&self, simd: S, values: &[S::Vector]) {
        let (sink, steps) = (*self.sink, self.steps().1);
        let late = sink.residual.zip(sink.stages.and_then(|stages| stages.around_residual.as_ref()));
        let limits = *late.map_or(sink.limits, |(_, [_, after])| after);
        // SAFETY: the vectors are the batch's, and their elements the sink's own.
        unsafe {
            for_each_vector!(self, |_first| _nothing = (), |index, at, count| {
                let mut value = *values.get_unchecked(index);
                if let Some((residual, [before, _])) = late {
                    let residual =
                        residual.cast::<F::Output>().skip(at.residual).load_spaced(simd, steps.residual, count);
                    value = F::add(simd, &limits, F::clamp(simd, before, value), residual);
                }
                let outputs = F::narrow(simd, &limits, F::clamp(simd, &limits, value));
                sink.output.cast::<F::Output>().skip(at.output).store_spaced(simd, steps.output, count, outputs);
            })
        }
    }
}
