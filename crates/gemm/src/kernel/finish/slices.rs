//! An activation on a whole slice, apart from any layer.

use conv_pack::cpu::{Cpu, CursorMut, MAX_LANES, Real, Scalar};

use super::activation::Activation;
use super::curves::InPlace;
use super::numbers::Stages;

impl Activation {
    /// Puts each value through the activation, on the calling thread. The results have the bits
    /// that a layer gives.
    ///
    /// ```
    /// let mut values = [-2.0, 3.0];
    /// conv_gemm::Activation::LeakyRelu(0.5).apply(&mut values);
    /// assert_eq!(values, [-1.0, 3.0]);
    /// ```
    pub fn apply(mut self, values: &mut [f32]) {
        let parameter = self.parameter().map_or(0.0, |value| *value);
        activate(self, parameter.into(), values)
    }

    /// [`apply`](Self::apply) in `f64`, with `value` in the place of the slope or alpha, if it has
    /// one.
    pub fn apply_f64(self, values: &mut [f64], value: f64) {
        activate(self, Scalar::new(value), values)
    }
}

fn activate<T: Real>(activation: Activation, parameter: Scalar, values: &mut [T]) {
    let cpu = Cpu::best().with_words::<T>();
    let stages = Stages {
        activation: Some(activation),
        parameter,
        ..Stages::default()
    };
    let lanes = cpu.lanes;
    let whole_vectors = |values: &mut [T]| {
        let rows = values.len() / lanes;
        // SAFETY: each row is one vector of the slice.
        cpu.run(unsafe { InPlace::new(CursorMut::from(values), rows, lanes, lanes, &stages) })
    };
    whole_vectors(values);
    let rest = values.chunks_exact_mut(lanes).into_remainder();
    if !rest.is_empty() {
        let mut room = [T::default(); MAX_LANES];
        room[..rest.len()].copy_from_slice(rest);
        whole_vectors(&mut room[..lanes]);
        rest.copy_from_slice(&room[..rest.len()]);
    }
}
