//! The spectra of the weights.

use std::sync::Arc;

use conv_pack::Result;

use crate::algo::transformed::{Basis, transformed};
use crate::kernel::fft::root;
use crate::kernel::product::PackedWeights;
use crate::layer::check::Part;

/// A matrix for each group and frequency, with the real parts of all channels above the imaginary ones.
#[derive(Debug)]
pub struct FftWeights(pub PackedWeights);

impl FftWeights {
    pub fn of(part: &Part<'_>, size: [usize; 2]) -> Result<Arc<FftWeights>> {
        // The conjugate makes the product a correlation. The scale undoes the inverse's and the doubled rows'.
        let basis = |axis: usize, count: usize, scale: f64| -> Basis {
            let (points, taps) = (size[axis], part.problem.axes[axis + 1].kernel);
            let factor = |power: usize| root(power % points, points).map(|part| part * scale / points as f64);
            (0..count).map(|frequency| (0..taps).map(|tap| factor(frequency * tap)).collect()).collect()
        };
        part.filters.packed(&size, || {
            transformed::<f32, true>(part, [basis(0, size[0], 1.0), basis(1, size[1] / 2 + 1, 0.5)]).map(FftWeights)
        })
    }
}
