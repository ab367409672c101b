//! An output with its epilogue, and the store of one vector.

use conv_pack::Strides;
use conv_pack::cpu::{Cursor, CursorMut, Simd};

use super::epilogue::{Finish, Finishing, Limits, Stages, Terms, with_finish};

/// An output with its epilogue, as unchecked pointers. A [`Region`](super::region::Region) says which elements are its
/// own. The methods that take pixels count them on across images, and need the channels to come last.
#[derive(Clone, Copy, Debug)]
pub struct Sink<'a> {
    pub output: CursorMut<'a, u8>,
    pub strides: Strides,
    /// Another tensor, or the output itself.
    pub residual: Option<Cursor<'a, u8>>,
    pub residual_strides: Strides,
    pub finishing: Finishing,
    pub limits: &'a Limits,
    /// If it has any for this run.
    pub stages: Option<&'a Stages>,
    pub bias: Cursor<'a, f32>,
    pub scale: Cursor<'a, f32>,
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

    /// The same sink from an element on. The bias and the scales stay.
    #[inline(always)]
    pub fn moved<F: Finish>(mut self, to: Place) -> Self {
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

    #[inline(always)]
    pub fn place_of_pixel(&self, pixel: usize, channel: usize) -> Place {
        let index = |strides: Strides| pixel.wrapping_mul(strides.pixel).wrapping_add(channel);
        Place { output: index(self.strides), residual: index(self.residual_strides) }
    }

    /// The terms of the channels from `channel` on.
    ///
    /// # Safety
    /// The channel is the sink's own, and `F` its kind.
    #[inline(always)]
    pub unsafe fn terms<S: Simd, F: Finish>(&self, simd: S, channel: usize) -> Terms<S::Vector> {
        // SAFETY: both tables reach a vector past the last channel.
        unsafe {
            let scale = if F::INTEGER { self.scale.skip(channel).load(simd) } else { simd.zero() };
            Terms { bias: self.bias.skip(channel).load(simd), scale }
        }
    }

    /// Finishes the first `count` lanes of `sum` into consecutive elements, without the stages.
    ///
    /// # Safety
    /// The elements are the sink's own, and `F` its kind.
    #[inline(always)]
    pub unsafe fn store<S: Simd, F: Finish>(
        &self,
        simd: S,
        sum: S::Vector,
        terms: Terms<S::Vector>,
        at: Place,
        count: usize,
    ) {
        // SAFETY: passed on from the caller.
        unsafe {
            #[allow(clippy::manual_map, reason = "a closure might not be inlined")]
            let residual = match self.residual {
                Some(residual) => Some(residual.cast::<F::Output>().skip(at.residual).load_first(simd, count)),
                None => None,
            };
            let outputs = F::apply(simd, self.limits, sum, terms, residual);
            self.output.cast::<F::Output>().skip(at.output).store_first(simd, count, outputs);
        }
    }

    /// Whether tiles can be finished in the kernel's registers. Each such epilogue is compiled into every kernel,
    /// so only the two commonest are.
    #[inline(always)]
    pub fn finishes_in_registers(&self, integer: bool) -> bool {
        match integer {
            _ if self.stages.is_some() => false,
            true => self.finishing == Finishing::Requantize && self.residual.is_none(),
            false => self.finishing == Finishing::F32,
        }
    }

    /// Whether storing an output twice would change it.
    #[inline(always)]
    pub fn accumulates(&self) -> bool {
        self.residual.is_some_and(|residual| residual.is_at(self.output.read_only()))
    }
}
