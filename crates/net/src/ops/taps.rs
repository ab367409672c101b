//! Which input positions each output position of a pool, a resize or a pad reads, along one axis.
//! The rules are PyTorch's.

use conv_gemm::{PaddingMode, Result};
use conv_pack::{Margins, zeros};

use crate::graph::node::{Pad, Spatial};
use crate::graph::options::{Interpolation, NewSize, Window};
use crate::graph::shapes::WindowAxis;

/// The inputs of one output position.
#[derive(Clone, Copy, Debug, bytemuck::Zeroable)]
pub struct Taps {
    pub first: usize,
    pub count: usize,
    /// The weight of the first tap in a sum, and of each later one.
    pub weights: [f64; 2],
}

impl Taps {
    const NONE: Taps = Taps {
        first: 0,
        count: 0,
        weights: [0.0; 2],
    };

    fn one(first: usize) -> Taps {
        Taps {
            first,
            count: 1,
            weights: [1.0; 2],
        }
    }
}

pub struct Axis {
    pub input: usize,
    /// The input positions from one tap to the next.
    pub step: usize,
    /// The taps of each output position.
    pub outputs: Vec<Taps>,
}

impl Axis {
    /// An axis that the tensor does not have.
    pub fn unused() -> Axis {
        Axis {
            input: 1,
            step: 1,
            outputs: vec![Taps::one(0)],
        }
    }

    /// Axis `index` of an operator whose shapes have been checked.
    pub fn of(
        spatial: &Spatial,
        index: usize,
        input_size: &[usize],
        output: usize,
    ) -> Result<Axis> {
        let input = input_size[index];
        let mut axis = Axis {
            input,
            step: 1,
            outputs: zeros(output)?,
        };
        let mut fill = |taps: &dyn Fn(usize) -> Taps| {
            axis.outputs
                .iter_mut()
                .enumerate()
                .for_each(|(at, slot)| *slot = taps(at))
        };
        match spatial {
            Spatial::MaxPool(window) | Spatial::AveragePool(window) => {
                let along = window.axes(input_size.len())?[index];
                fill(&|at| pool_taps(window, along, input, at));
                axis.step = along.dilation;
            }
            Spatial::AdaptiveMaxPool(_) | Spatial::AdaptiveAveragePool(_) => {
                fill(&|at| adaptive_taps(input, output, at))
            }
            Spatial::Resize(size, interpolation) => {
                let ratio = match size {
                    NewSize::Factors(factors) => 1.0 / factors[index % factors.len()],
                    NewSize::Fixed(_) => input as f64 / output as f64,
                };
                fill(&|at| resize_taps(*interpolation, input, output, ratio, at));
            }
            Spatial::Pad(pad) => fill(&|at| pad_taps(pad, index, input, at)),
        }
        Ok(axis)
    }
}

fn pool_taps(window: &Window, axis: WindowAxis, input: usize, at: usize) -> Taps {
    // Positions count from the start of the padding.
    let start = at * axis.stride;
    let taps_before = |position: usize| {
        position
            .saturating_sub(start)
            .div_ceil(axis.dilation)
            .min(axis.size)
    };
    let skipped = taps_before(axis.padding);
    let count = taps_before(axis.padding + input) - skipped;
    let divisor = if window.counts_padding {
        taps_before(2 * axis.padding + input)
    } else {
        count
    };
    let first = (start + skipped * axis.dilation).saturating_sub(axis.padding);
    Taps {
        first,
        count,
        weights: [1.0 / divisor as f64; 2],
    }
}

fn adaptive_taps(input: usize, output: usize, at: usize) -> Taps {
    let first = (at as u128 * input as u128 / output as u128) as usize;
    let end = ((at as u128 + 1) * input as u128).div_ceil(output as u128) as usize;
    Taps {
        first,
        count: end - first,
        weights: [1.0 / (end - first) as f64; 2],
    }
}

/// `ratio` is the width of an output pixel in input pixels.
fn resize_taps(
    interpolation: Interpolation,
    input: usize,
    output: usize,
    ratio: f64,
    at: usize,
) -> Taps {
    let last = input - 1;
    let position = match interpolation {
        // PyTorch picks pixels in f32, which decides where an output lies on the edge between two.
        Interpolation::Nearest => {
            return Taps::one(((at as f32 * ratio as f32) as usize).min(last));
        }
        Interpolation::NearestExact => {
            return Taps::one((((at as f32 + 0.5) * ratio as f32) as usize).min(last));
        }
        _ if input == output => return Taps::one(at),
        Interpolation::Linear => (ratio * (at as f64 + 0.5) - 0.5).max(0.0),
        Interpolation::LinearAlignCorners => at as f64 * last as f64 / (output - 1).max(1) as f64,
    };
    let first = position as usize;
    let beyond = position - first as f64;
    if first < last {
        Taps {
            first,
            count: 2,
            weights: [1.0 - beyond, beyond],
        }
    } else {
        Taps::one(last)
    }
}

fn pad_taps(pad: &Pad, index: usize, input: usize, at: usize) -> Taps {
    let before = pad.amounts[index];
    if pad.mode == PaddingMode::Zeros {
        let inside = usize::try_from(at as i128 - before as i128)
            .ok()
            .filter(|&position| position < input);
        return inside.map_or(Taps::NONE, Taps::one);
    }
    let margins = Margins {
        mode: pad.mode,
        before: [before as usize; 3],
        stored: [input; 3],
        interleaved: 1,
    };
    Taps::one(margins.source(0, at))
}
