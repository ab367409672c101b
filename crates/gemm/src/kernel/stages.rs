//! The epilogue with an activation, or with the residual last.
//!
//! Compiled into the kernels, each activation would multiply their number. So a few vectors at a time leave the
//! registers for the first-level cache. Whole vectors of f32 go from there to the output in one loop. All others take
//! three: up to the activation, through it, and on into the output.

use std::mem::MaybeUninit;

use conv_pack::cpu::{Cursor, CursorMut, Routine, Simd};

use super::bounds::ZEROS;
use super::curves::{Stream, TOGETHER, activate};
use super::epilogue::{Finish, Finishing, Limits, clamp, with_finish};
use super::sink::{Place, Sink};

pub const BATCH_VECTORS: usize = 64;

/// Lines of `len` elements, each rounded up to vectors, of which there are 1 to [`BATCH_VECTORS`] in all. The sink has
/// stages, and owns the elements.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub sink: &'a Sink<'a>,
    /// Line after line, `pitch` words apart.
    pub values: Cursor<'a, f32>,
    pub pitch: usize,
    /// The number of each line in the output, and the step from one number to the next.
    pub lines: &'a [usize],
    pub line_step: Place,
    pub len: usize,
    pub elements: Elements,
}

#[derive(Clone, Copy)]
pub enum Elements {
    /// The sums of channels that lie side by side, from this one on.
    Sums(usize),
    /// Values that have their bias already, and the step from one to the next in the output.
    Values(Place),
}

impl Batch<'_> {
    #[inline(always)]
    fn step(&self) -> Place {
        if let Elements::Values(step) = self.elements { step } else { Place { output: 1, residual: 1 } }
    }

    /// Where an element of the line with this number lies.
    #[inline(always)]
    fn place(&self, number: usize, element: usize) -> Place {
        let element = element + if let Elements::Sums(channel) = self.elements { channel } else { 0 };
        Place {
            output: number.wrapping_mul(self.line_step.output).wrapping_add(element * self.step().output),
            residual: number.wrapping_mul(self.line_step.residual).wrapping_add(element * self.step().residual),
        }
    }
}

impl Routine for Batch<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let is_plain = self.sink.finishing == Finishing::F32 && self.len.is_multiple_of(S::LANES);
        let side_by_side = (self.step().output, self.step().residual) == (1, 1);
        match self.sink.stages {
            Some(stages) if stages.activation.is_some() && is_plain && side_by_side => OneLoop(self).run(simd),
            _ => simd.run(ThreeLoops(self)),
        }
    }
}

/// A batch of whole vectors of f32 that lie side by side.
struct OneLoop<'a>(Batch<'a>);

impl Routine for OneLoop<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Batch { sink, values, pitch, lines, line_step, len, elements } = self.0;
        let Some((stages, Some(activation))) = sink.stages.map(|stages| (stages, stages.activation)) else { return };
        let (first, bias) = match elements {
            Elements::Sums(channel) => (channel, sink.bias.skip(channel)),
            Elements::Values(_) => (0, Cursor::from(&ZEROS[..])),
        };
        let (output, residual) =
            (sink.output.cast().skip(first), sink.residual.map(|residual| residual.cast().skip(first)));
        let (limits, is_late, taken) = (*sink.limits, stages.around_residual.is_some(), [(0, 0); TOGETHER]);
        let stream = Through {
            values,
            pitch,
            lines,
            line_step,
            len,
            element: 0,
            taken,
            bias,
            residual,
            is_late,
            limits,
            output,
        };
        activate(simd, activation, stream)
    }
}

/// What is left of a [`OneLoop`].
struct Through<'a> {
    values: Cursor<'a, f32>,
    pitch: usize,
    lines: &'a [usize],
    line_step: Place,
    len: usize,
    element: usize,
    /// The line and the element of each vector that is under way.
    taken: [(usize, usize); TOGETHER],
    bias: Cursor<'a, f32>,
    residual: Option<Cursor<'a, f32>>,
    is_late: bool,
    limits: Limits,
    output: CursorMut<'a, f32>,
}

impl Through<'_> {
    #[inline(always)]
    fn add_residual<S: Simd>(&self, simd: S, is_late: bool, vectors: &mut [S::Vector; TOGETHER]) {
        let Some(residual) = self.residual.filter(|_| is_late == self.is_late) else { return };
        for index in 0..TOGETHER {
            let (number, element) = self.taken[index];
            // SAFETY: the sink owns the vectors of the batch.
            let residual =
                unsafe { residual.skip(number.wrapping_mul(self.line_step.residual)).skip(element).load(simd) };
            vectors[index] = simd.add(vectors[index], residual);
        }
    }
}

impl<S: Simd> Stream<S> for Through<'_> {
    #[inline(always)]
    fn take(&mut self, simd: S) -> Option<[S::Vector; TOGETHER]> {
        let (mut vectors, mut place) = ([simd.zero(); TOGETHER], (*self.lines.first()?, 0));
        let mut from = self.values;
        for index in 0..TOGETHER {
            // Past the end, the last vector is done again. All loads come before the stores, so that does no harm.
            if let Some((&number, rest)) = self.lines.split_first() {
                (place, from) = ((number, self.element), self.values.skip(self.element));
                self.element += S::LANES;
                if self.element == self.len {
                    (self.element, self.lines, self.values) = (0, rest, self.values.skip(self.pitch));
                }
            }
            self.taken[index] = place;
            // SAFETY: this is a vector of the batch, and the bias has its channels.
            vectors[index] = unsafe { simd.add(from.load(simd), self.bias.skip(place.1).load(simd)) };
        }
        self.add_residual(simd, false, &mut vectors);
        Some(vectors)
    }

    #[inline(always)]
    fn put(&mut self, simd: S, mut results: [S::Vector; TOGETHER]) {
        if (self.limits.low, self.limits.high) != (f32::NEG_INFINITY, f32::INFINITY) {
            for index in 0..TOGETHER {
                results[index] = clamp(simd, &self.limits, results[index]);
            }
        }
        self.add_residual(simd, true, &mut results);
        for index in 0..TOGETHER {
            let (number, element) = self.taken[index];
            // SAFETY: the sink owns the vectors of the batch.
            unsafe { self.output.skip(number.wrapping_mul(self.line_step.output)).skip(element).write(results[index]) };
        }
    }
}

struct ThreeLoops<'a>(Batch<'a>);

impl Routine for ThreeLoops<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Batch { sink, lines, len, .. } = self.0;
        let stages = sink.stages.expect("only they make batches");
        let mut room = [const { MaybeUninit::<S::Vector>::uninit() }; BATCH_VECTORS];
        let room = &mut room[..(lines.len() * len.div_ceil(S::LANES)).next_multiple_of(TOGETHER)];
        room.last_chunk_mut::<TOGETHER>().expect("a batch is not empty").fill(MaybeUninit::new(simd.zero()));
        // SAFETY: `F` is the sink's kind. Beginning writes each of the vectors, and those after them are zeros.
        let values = unsafe {
            with_finish!(sink.finishing, F => self.begin::<S, F>(simd, stages.around_residual.is_none(), room));
            &mut *(std::ptr::from_mut(room) as *mut [S::Vector])
        };
        if let Some(activation) = stages.activation {
            let unit = stages.unit.unwrap_or(1.0);
            activate(
                simd,
                activation,
                InPlace::<S> { groups: values.as_chunks_mut().0, factors: [unit, unit.recip()] },
            );
        }
        // SAFETY: `F` is the sink's kind.
        unsafe { with_finish!(sink.finishing, F => self.end::<S, F>(simd, values)) }
    }
}

impl ThreeLoops<'_> {
    /// # Safety
    /// `F` is the sink's kind, and there is room for the batch.
    #[inline(always)]
    unsafe fn begin<S: Simd, F: Finish>(&self, simd: S, adds: bool, room: &mut [MaybeUninit<S::Vector>]) {
        let (batch @ Batch { lines, len, .. }, sink) = (self.0, *self.0.sink);
        let (limits, residual) = (*sink.limits, sink.residual.filter(|_| adds));
        for (first, room) in (0..len).step_by(S::LANES).zip(room.chunks_mut(lines.len())) {
            // SAFETY: the vectors are the batch's, and their elements the sink's own.
            unsafe {
                let terms = match batch.elements {
                    Elements::Sums(channel) => Some(sink.terms::<S, F>(simd, channel + first)),
                    Elements::Values(_) => None,
                };
                for (line, (&number, slot)) in lines.iter().zip(room).enumerate() {
                    let mut value = batch.values.skip(line * batch.pitch + first).load(simd);
                    if let Some(terms) = terms {
                        value = F::value(simd, value, terms);
                    }
                    if let Some(residual) = residual {
                        let residual = residual.cast::<F::Output>().skip(batch.place(number, first).residual);
                        let residual = residual.load_spaced(simd, batch.step().residual, S::LANES.min(len - first));
                        value = F::add(simd, &limits, value, residual);
                    }
                    slot.write(value);
                }
            }
        }
    }

    /// # Safety
    /// `F` is the sink's kind, and the values are the batch's.
    #[inline(always)]
    unsafe fn end<S: Simd, F: Finish>(&self, simd: S, values: &[S::Vector]) {
        let (batch @ Batch { lines, len, .. }, sink) = (self.0, *self.0.sink);
        let late = sink.residual.zip(sink.stages.and_then(|stages| stages.around_residual.as_ref()));
        let limits = *late.map_or(sink.limits, |(_, [_, after])| after);
        for (first, values) in (0..len).step_by(S::LANES).zip(values.chunks(lines.len())) {
            for (&number, &(mut value)) in lines.iter().zip(values) {
                let (at, step, count) = (batch.place(number, first), batch.step(), S::LANES.min(len - first));
                // SAFETY: the elements are the sink's own.
                unsafe {
                    if let Some((residual, [before, _])) = late {
                        let residual =
                            residual.cast::<F::Output>().skip(at.residual).load_spaced(simd, step.residual, count);
                        value = F::add(simd, &limits, F::clamp(simd, before, value), residual);
                    }
                    let outputs = F::narrow(simd, &limits, F::clamp(simd, &limits, value));
                    sink.output.cast::<F::Output>().skip(at.output).store_spaced(simd, step.output, count, outputs);
                }
            }
        }
    }
}

/// Values in memory, with the factors that make them real and that turn them back.
struct InPlace<'a, S: Simd> {
    groups: &'a mut [[S::Vector; TOGETHER]],
    factors: [f32; 2],
}

#[inline(always)]
fn scaled<S: Simd>(simd: S, mut vectors: [S::Vector; TOGETHER], factor: f32) -> [S::Vector; TOGETHER] {
    for index in 0..TOGETHER {
        vectors[index] = simd.mul(vectors[index], simd.splat(factor));
    }
    vectors
}

impl<S: Simd> Stream<S> for InPlace<'_, S> {
    #[inline(always)]
    fn take(&mut self, simd: S) -> Option<[S::Vector; TOGETHER]> {
        Some(scaled(simd, *self.groups.first()?, self.factors[0]))
    }

    #[inline(always)]
    fn put(&mut self, simd: S, results: [S::Vector; TOGETHER]) {
        if let Some(group) = self.groups.split_off_first_mut() {
            *group = scaled(simd, results, self.factors[1]);
        }
    }
}
