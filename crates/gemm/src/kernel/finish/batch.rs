//! The epilogue of a *batch*: a few vectors of sums that have left the registers for the first-level cache.
//!
//! Compiled into the kernels, each activation and type of output would multiply their number. A batch without stages
//! takes one loop, and so do whole vectors of f32. All others take three: up to the activation, through it, and on.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use conv_pack::cpu::{Cursor, CursorMut, Routine, Simd};

use super::curves::{InPlace, Stream, TOGETHER, activate};
use super::numbers::{Finishing, Limits, Stages};
use super::sink::{Place, Sink, load_residual};
use super::steps::{F32, Finish, Terms, with_finish};
use crate::kernel::bounds::zeros;

pub const BATCH_VECTORS: usize = 64;

/// Lines of `len` elements, each rounded up to vectors.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub sink: &'a Sink<'a>,
    /// Line after line, `pitch` words apart.
    pub values: Cursor<'a, u8>,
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
    /// Values that have their bias already, and the step from one to the next in the output. Only for a sink with stages.
    Values(Place),
}

impl Batch<'_> {
    /// # Safety
    /// The batch has from 1 to [`BATCH_VECTORS`] vectors, which its values hold. The sink owns its elements.
    #[inline(never)]
    pub unsafe fn finish(&self) {
        let cpu = self.sink.cpu;
        let is_whole = self.sink.finishing == Finishing::F32 && self.len & (cpu.lanes - 1) == 0 && !cpu.is_compact;
        let side_by_side = self.step().output == 1 && self.step().residual == 1;
        match self.sink.stages {
            Some(stages) if stages.activation.is_some() && is_whole && side_by_side => cpu.run(OneLoop(self, stages)),
            _ => with_finish!(self.sink.finishing, F => cpu.run(Loops::<F>(self, PhantomData))),
        }
    }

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

/// A batch that keeps the contract of [`Batch::finish`], whose sink is of the kind `F`.
struct Loops<'a, F>(&'a Batch<'a>, PhantomData<F>);

impl<F: Finish> Routine for Loops<'_, F> {
    type Real = F::Real;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = F::Real>>(self, simd: S) {
        // Copies, which the compiler knows that no store can change.
        let limits = &{ *self.0.sink.limits };
        let sink = &Sink { limits, ..*self.0.sink };
        let batch = &Batch { sink, ..*self.0 };
        let Some(stages) = sink.stages else { return Self::without_stages(simd, batch) };
        let is_late = stages.before_residual.is_some();

        let mut room = [const { MaybeUninit::<S::Vector>::uninit() }; BATCH_VECTORS];
        let room = &mut room[..(batch.lines.len() * batch.len.div_ceil(S::LANES)).next_multiple_of(TOGETHER)];
        room.last_chunk_mut::<TOGETHER>().expect("a batch is not empty").fill(MaybeUninit::new(simd.zero()));
        Self::begin(simd, batch, sink.residual.filter(|_| !is_late), room);
        // SAFETY: beginning has written each of the batch's vectors, and those after them are zeros.
        let values = unsafe { &mut *(std::ptr::from_mut(room) as *mut [S::Vector]) };
        if stages.activation.is_some() {
            simd.run(InPlace::<F::Real> { values: bytemuck::cast_slice_mut(values), stages });
        }
        Self::end(simd, batch, sink.residual.filter(|_| is_late), values);
    }
}

impl<F: Finish> Loops<'_, F> {
    #[inline(always)]
    fn without_stages<S: Simd>(simd: S, batch: &Batch<'_>) {
        let Elements::Sums(channel) = batch.elements else { unreachable!() };
        let mut first = 0;
        while first < batch.len {
            // SAFETY: the vectors are the batch's, and their elements the sink's own.
            unsafe {
                let terms = batch.sink.terms::<S, F>(simd, channel + first);
                let mut sums = batch.values.cast::<F::Real>().skip(first);
                for &number in batch.lines {
                    batch.sink.store::<S, F>(
                        simd,
                        sums.load(simd),
                        terms,
                        batch.place(number, first),
                        batch.len - first,
                    );
                    sums = sums.skip(batch.pitch);
                }
            }
            first += S::LANES;
        }
    }

    #[inline(always)]
    fn begin<S: Simd>(
        simd: S,
        batch: &Batch<'_>,
        residual: Option<Cursor<'_, u8>>,
        room: &mut [MaybeUninit<S::Vector>],
    ) {
        for (first, room) in (0..batch.len).step_by(S::LANES).zip(room.chunks_mut(batch.lines.len())) {
            let count = S::LANES.min(batch.len - first);
            // SAFETY: the vectors are the batch's, and their elements the sink's own.
            unsafe {
                let terms = match batch.elements {
                    Elements::Sums(channel) => Some(batch.sink.terms::<S, F>(simd, channel + first)),
                    Elements::Values(_) => None,
                };
                for (line, (&number, slot)) in batch.lines.iter().zip(room).enumerate() {
                    let value = batch.values.cast::<F::Real>().skip(line * batch.pitch + first).load(simd);
                    let at = batch.place(number, first).residual;
                    let residual = load_residual::<S, F>(simd, residual, at, batch.step().residual, count);
                    slot.write(F::begin(simd, batch.sink.limits, value, terms, residual));
                }
            }
        }
    }

    #[inline(always)]
    fn end<S: Simd>(simd: S, batch: &Batch<'_>, residual: Option<Cursor<'_, u8>>, values: &[S::Vector]) {
        for (first, values) in (0..batch.len).step_by(S::LANES).zip(values.chunks(batch.lines.len())) {
            let count = S::LANES.min(batch.len - first);
            for (&number, &value) in batch.lines.iter().zip(values) {
                let at = batch.place(number, first);
                // SAFETY: the elements are the sink's own.
                unsafe {
                    let residual = load_residual::<S, F>(simd, residual, at.residual, batch.step().residual, count);
                    let outputs = F::end(simd, batch.sink.limits, value, residual);
                    let to = batch.sink.output.cast::<F::Output>().skip(at.output);
                    to.store_spaced(simd, batch.step().output, count, outputs);
                }
            }
        }
    }
}

/// A batch that keeps the contract of [`Batch::finish`], of whole vectors of f32 that lie side by side.
struct OneLoop<'a>(&'a Batch<'a>, &'a Stages);

impl Routine for OneLoop<'_> {
    type Real = f32;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = f32>>(self, simd: S) {
        let OneLoop(&Batch { sink, values, pitch, lines, line_step, len, elements }, stages) = self;
        let (first, bias) = match elements {
            Elements::Sums(channel) => (channel, sink.bias.cast().skip(channel)),
            Elements::Values(_) => (0, Cursor::from(zeros::<f32>())),
        };
        let residual = sink.residual.map(|residual| residual.skip(first * size_of::<f32>()));
        let is_late = stages.before_residual.is_some();
        let stream = Through {
            values: values.cast(),
            pitch,
            lines,
            line_step,
            len,
            element: 0,
            taken: [Taken::default(); TOGETHER],
            bias,
            early_residual: residual.filter(|_| !is_late),
            late_residual: residual.filter(|_| is_late),
            limits: *sink.limits,
            clamps: sink.limits.low.single > f32::NEG_INFINITY || sink.limits.high.single < f32::INFINITY,
            output: sink.output.cast().skip(first),
        };
        if const { S::CPU.is_compact } { unreachable!() } else { activate(simd, stages, stream) }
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
    taken: [Taken; TOGETHER],
    bias: Cursor<'a, f32>,
    early_residual: Option<Cursor<'a, u8>>,
    late_residual: Option<Cursor<'a, u8>>,
    limits: Limits,
    clamps: bool,
    output: CursorMut<'a, f32>,
}

/// A vector that is under way: the number of its line, and its first element there.
#[derive(Clone, Copy, Default)]
struct Taken {
    number: usize,
    element: usize,
}

impl Taken {
    #[inline(always)]
    fn at(self, line_step: usize) -> usize {
        self.number.wrapping_mul(line_step).wrapping_add(self.element)
    }
}

impl<S: Simd> Stream<S> for Through<'_> {
    #[inline(always)]
    fn take(&mut self, simd: S) -> Option<[S::Vector; TOGETHER]> {
        let mut taken = Taken { number: *self.lines.first()?, element: 0 };
        let mut from = self.values;
        let mut vectors = [simd.zero(); TOGETHER];
        for index in 0..TOGETHER {
            // Past the end, the last vector is done again. All loads come before the stores, so that does no harm.
            if let Some((&number, rest)) = self.lines.split_first() {
                taken = Taken { number, element: self.element };
                from = self.values.skip(self.element);
                self.element += S::LANES;
                if self.element == self.len {
                    self.element = 0;
                    self.lines = rest;
                    self.values = self.values.skip(self.pitch);
                }
            }
            self.taken[index] = taken;
            // SAFETY: this is a vector of the batch, and the bias has its channels.
            unsafe {
                let terms = Terms { bias: self.bias.skip(taken.element).load(simd), scale: simd.zero() };
                let at = taken.at(self.line_step.residual);
                let residual = load_residual::<S, F32>(simd, self.early_residual, at, 1, S::LANES);
                vectors[index] = F32::begin(simd, &self.limits, from.load(simd), Some(terms), residual);
            }
        }
        Some(vectors)
    }

    #[inline(always)]
    fn put(&mut self, simd: S, mut results: [S::Vector; TOGETHER]) {
        // SAFETY: the sink owns the vectors of the batch.
        unsafe {
            if self.clamps || self.late_residual.is_some() {
                for index in 0..TOGETHER {
                    let at = self.taken[index].at(self.line_step.residual);
                    let residual = load_residual::<S, F32>(simd, self.late_residual, at, 1, S::LANES);
                    results[index] = F32::end(simd, &self.limits, results[index], residual);
                }
            }
            for index in 0..TOGETHER {
                self.output.skip(self.taken[index].at(self.line_step.output)).write(results[index]);
            }
        }
    }
}
