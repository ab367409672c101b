//! An output with its epilogue, and the store of one pixel.

use conv_pack::Strides;
use conv_pack::cpu::{Cpu, Cursor, CursorMut, Simd};

use super::numbers::{Finishing, Limits, Stages};
use super::steps::{Finish, Terms, with_finish};

/// An output with its epilogue, as unchecked pointers. An [`Area`](super::area::Area) says which
/// elements are its own. The methods that take pixels count them on across images, and need the
/// channels to come last.
#[derive(Clone, Copy, Debug)]
pub struct Sink<'a> {
    pub cpu: Cpu,
    pub output: CursorMut<'a, u8>,
    pub strides: Strides,
    /// Another tensor, or the output itself.
    pub residual: Option<Cursor<'a, u8>>,
    pub residual_strides: Strides,
    pub finishing: Finishing,
    pub limits: &'a Limits,
    /// The epilogue's stages, if it has any in this run.
    pub stages: Option<&'a Stages>,
    /// The bias, the scale and the slopes are tables of a word for each channel, from the sink's
    /// first on.
    pub bias: Cursor<'a, u8>,
    pub scale: Cursor<'a, u8>,
    pub slopes: Cursor<'a, u8>,
    /// Whether the sink's pixels are the layer's channels, to which the slopes belong.
    pub is_swapped: bool,
}

/// The index of an element in the output and in the residual.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub output: usize,
    pub residual: usize,
}

impl Sink<'_> {
    #[inline(always)]
    pub fn place(&self, image: usize, pixel: usize, channel: usize) -> Place {
        Place {
            output: self.strides.at(image, pixel, channel),
            residual: self.residual_strides.at(image, pixel, channel),
        }
    }

    /// Moves the sink's start to an element. The tables stay where they are.
    #[inline(always)]
    pub(super) fn moved<F: Finish>(mut self, to: Place) -> Self {
        self.output = self.output.step(to.output * size_of::<F::Output>());
        if let Some(residual) = &mut self.residual {
            *residual = residual.step(to.residual * size_of::<F::Output>());
        }
        self
    }

    /// [`moved`](Self::moved), outside the kernels.
    #[inline]
    pub fn moved_to(self, to: Place) -> Self {
        with_finish!(self.finishing, F => self.moved::<F>(to))
    }

    /// Moves the start of the sink's tables to a channel.
    #[inline]
    pub fn with_terms_from(self, channel: usize) -> Self {
        let bytes = channel * self.cpu.word_bytes;
        Sink {
            bias: self.bias.skip(bytes),
            scale: self.scale.skip(bytes),
            slopes: self.slopes.skip(bytes),
            ..self
        }
    }

    #[inline(always)]
    pub fn place_of_pixel(&self, pixel: usize, channel: usize) -> Place {
        let index = |strides: Strides| pixel.wrapping_mul(strides.pixel).wrapping_add(channel);
        Place {
            output: index(self.strides),
            residual: index(self.residual_strides),
        }
    }

    /// The terms of the channels from `channel` on.
    ///
    /// # Safety
    /// The channel is the sink's own, and `F` its kind.
    #[inline(always)]
    pub(super) unsafe fn terms<S: Simd, F: Finish>(
        &self,
        simd: S,
        channel: usize,
    ) -> Terms<S::Vector> {
        // SAFETY: both tables reach a vector past the last channel.
        unsafe {
            let scale = if F::INTEGER {
                self.scale.cast::<F::Real>().skip(channel).load(simd)
            } else {
                simd.zero()
            };
            Terms {
                bias: self.bias.cast::<F::Real>().skip(channel).load(simd),
                scale,
            }
        }
    }

    /// Finishes the first `count` lanes of `sum`, or all, into consecutive elements, without the
    /// stages.
    ///
    /// # Safety
    /// The elements are the sink's own, and `F` its kind.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd, F: Finish>(
        &self,
        simd: S,
        sum: S::Vector,
        terms: Terms<S::Vector>,
        at: Place,
        count: usize,
    ) {
        macro_rules! store {
            ($count:expr) => {
                // SAFETY: passed on from the caller.
                unsafe {
                    let residual =
                        load_residual::<S, F>(simd, self.residual, at.residual, 1, $count);
                    let outputs = F::whole(simd, self.limits, sum, terms, residual);
                    self.output
                        .cast::<F::Output>()
                        .skip(at.output)
                        .store_first(simd, $count, outputs)
                }
            };
        }
        // A whole vector has short code of its own.
        if count >= S::LANES {
            store!(S::LANES)
        } else {
            store!(count)
        }
    }

    /// Whether tiles can be finished in the kernel's registers. Each such epilogue is compiled into
    /// every kernel, so only the two commonest are.
    #[inline(always)]
    pub fn finishes_in_registers(&self, integer: bool) -> bool {
        match integer {
            _ if self.stages.is_some() => false,
            true => self.finishing == Finishing::Requantize && self.residual.is_none(),
            false => matches!(self.finishing, Finishing::F32 | Finishing::F64),
        }
    }

    /// Whether storing an output twice would change it.
    #[inline(always)]
    pub fn accumulates(&self) -> bool {
        self.residual
            .is_some_and(|residual| residual.is_at(self.output.read_only()))
    }
}

/// Up to a vector of a residual's elements that lie `step` apart, if there is a residual.
///
/// # Safety
/// The residual has those elements, of the output type of `F`.
#[inline(always)]
#[allow(clippy::manual_map, reason = "a closure might not be inlined")]
pub(super) unsafe fn load_residual<S: Simd, F: Finish>(
    simd: S,
    residual: Option<Cursor<'_, u8>>,
    at: usize,
    step: usize,
    count: usize,
) -> Option<S::Vector> {
    match residual {
        // SAFETY: passed on from the caller.
        Some(residual) => Some(unsafe {
            residual
                .cast::<F::Output>()
                .skip(at)
                .load_spaced(simd, step, count)
        }),
        None => None,
    }
}
