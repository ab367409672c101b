//! The epilogue of a *batch*: a few vectors of sums that have left the registers for the
//! first-level cache.
//!
//! Compiled into the kernels, each activation and type of output would multiply their number. A
//! batch without stages takes one loop. All others take three: up to the activation, through it,
//! and on.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use conv_pack::cpu::{Cursor, CursorMut, Real, Routine, Simd};

use super::curves::InPlace;
use super::sink::{Place, Sink, load_residual};
use super::steps::{Finish, with_finish};

pub const BATCH_VECTORS: usize = 64;

/// Lines of `len` elements, each rounded up to vectors.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub sink: &'a Sink<'a>,
    /// The lines' values, with `pitch` words from line to line.
    pub values: Cursor<'a, u8>,
    pub pitch: usize,
    /// The number of each line in the output.
    pub lines: &'a [usize],
    /// The step from one line's number to the next.
    pub line_step: Place,
    pub len: usize,
    pub elements: Elements,
}

#[derive(Clone, Copy)]
pub enum Elements {
    /// The sums of channels that lie side by side, from the given channel on.
    Sums(usize),
    /// Values that have their bias already, and the step from one to the next in the output. Either
    /// they or the lines are the channels, from the sink's first on. Only for a sink with stages.
    Values { step: Place, are_channels: bool },
}

impl Batch<'_> {
    /// # Safety
    /// The batch has from 1 to [`BATCH_VECTORS`] vectors, which its values hold. The sink owns its
    /// elements.
    #[inline(never)]
    pub unsafe fn finish(&self) {
        with_finish!(self.sink.finishing, F => self.sink.cpu.run(Loops::<F>(self, PhantomData)))
    }

    #[inline(always)]
    fn step(&self) -> Place {
        if let Elements::Values { step, .. } = self.elements {
            step
        } else {
            Place {
                output: 1,
                residual: 1,
            }
        }
    }

    /// Where an element of the line with this number lies.
    #[inline(always)]
    fn place(&self, number: usize, element: usize) -> Place {
        let element = element
            + if let Elements::Sums(channel) = self.elements {
                channel
            } else {
                0
            };
        Place {
            output: number
                .wrapping_mul(self.line_step.output)
                .wrapping_add(element * self.step().output),
            residual: number
                .wrapping_mul(self.line_step.residual)
                .wrapping_add(element * self.step().residual),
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
        // The compiler knows that no store can change these local copies.
        let limits = &{ *self.0.sink.limits };
        let sink = &Sink {
            limits,
            ..*self.0.sink
        };
        let batch = &Batch { sink, ..*self.0 };
        let Some(stages) = sink.stages else {
            return Self::without_stages(simd, batch);
        };
        let is_late = stages.before_residual.is_some();

        let mut room = [const { MaybeUninit::<S::Vector>::uninit() }; BATCH_VECTORS];
        let room = &mut room[..batch.lines.len() * batch.len.div_ceil(S::LANES)];
        Self::begin(simd, batch, sink.residual.filter(|_| !is_late), room);
        // SAFETY: beginning has written each of the batch's vectors.
        let values = unsafe { &mut *(std::ptr::from_mut(room) as *mut [S::Vector]) };
        if stages.activation.is_some() {
            let rows = values.len();
            let first = CursorMut::from(&mut *values).cast();
            // SAFETY: each vector is a row.
            simd.run(unsafe { InPlace::<F::Real>::new(first, rows, S::LANES, S::LANES, stages) });
        } else if stages.has_slopes {
            simd.run(Sloped::<F::Real> {
                batch: self.0,
                values: bytemuck::cast_slice_mut(values),
            });
        }
        Self::end(simd, batch, sink.residual.filter(|_| is_late), values);
    }
}

impl<F: Finish> Loops<'_, F> {
    #[inline(always)]
    fn without_stages<S: Simd>(simd: S, batch: &Batch<'_>) {
        let Elements::Sums(channel) = batch.elements else {
            unreachable!()
        };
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
        for (first, room) in (0..batch.len)
            .step_by(S::LANES)
            .zip(room.chunks_mut(batch.lines.len()))
        {
            let count = S::LANES.min(batch.len - first);
            // SAFETY: the vectors are the batch's, and their elements the sink's own.
            unsafe {
                let terms = match batch.elements {
                    Elements::Sums(channel) => {
                        Some(batch.sink.terms::<S, F>(simd, channel + first))
                    }
                    Elements::Values { .. } => None,
                };
                for (line, (&number, slot)) in batch.lines.iter().zip(room).enumerate() {
                    let value = batch
                        .values
                        .cast::<F::Real>()
                        .skip(line * batch.pitch + first)
                        .load(simd);
                    let at = batch.place(number, first).residual;
                    let residual =
                        load_residual::<S, F>(simd, residual, at, batch.step().residual, count);
                    slot.write(F::begin(simd, batch.sink.limits, value, terms, residual));
                }
            }
        }
    }

    #[inline(always)]
    fn end<S: Simd>(
        simd: S,
        batch: &Batch<'_>,
        residual: Option<Cursor<'_, u8>>,
        values: &[S::Vector],
    ) {
        for (first, values) in (0..batch.len)
            .step_by(S::LANES)
            .zip(values.chunks(batch.lines.len()))
        {
            let count = S::LANES.min(batch.len - first);
            for (&number, &value) in batch.lines.iter().zip(values) {
                let at = batch.place(number, first);
                // SAFETY: the elements are the sink's own.
                unsafe {
                    let residual = load_residual::<S, F>(
                        simd,
                        residual,
                        at.residual,
                        batch.step().residual,
                        count,
                    );
                    let outputs = F::end(simd, batch.sink.limits, value, residual);
                    let to = batch.sink.output.cast::<F::Output>().skip(at.output);
                    to.store_spaced(simd, batch.step().output, count, outputs);
                }
            }
        }
    }
}

/// Applies a slope for each channel to a batch that keeps the contract of [`Batch::finish`].
struct Sloped<'a, T> {
    batch: &'a Batch<'a>,
    /// The batch's values, as [`Loops`] has begun them.
    values: &'a mut [T],
}

impl<T: Real> Routine for Sloped<'_, T> {
    type Real = T;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let Sloped { batch, values } = self;
        let slopes = batch.sink.slopes.cast::<T>();
        let first_channel = match batch.elements {
            Elements::Sums(channel) => Some(channel).filter(|_| !batch.sink.is_swapped),
            Elements::Values { are_channels, .. } => are_channels.then_some(0),
        };
        let values: &mut [S::Vector] = bytemuck::cast_slice_mut(values);
        for (first, values) in (0..batch.len)
            .step_by(S::LANES)
            .zip(values.chunks_mut(batch.lines.len()))
        {
            for (&number, value) in batch.lines.iter().zip(values) {
                // SAFETY: the table reaches a vector past the sink's last channel.
                let slope = unsafe {
                    match first_channel {
                        Some(channel) => slopes.skip(channel + first).load(simd),
                        None => simd.splat(slopes.skip(number).read()),
                    }
                };
                *value = simd.add(
                    simd.mul(simd.min(simd.zero(), *value), slope),
                    simd.max(simd.zero(), *value),
                );
            }
        }
    }
}
