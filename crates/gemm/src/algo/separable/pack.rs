//! Takes each filter apart into a line of weights for each axis.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Result, zeros};

use crate::kernel::bounds::dense_steps;
use crate::layer::check::Part;

/// The largest weight of the last pass, which magnifies what the earlier ones have lost to
/// underflow.
const MAX_GAIN: f64 = (1 << 24) as f64;
/// The next power of two above this still fits a `u64`.
const MAX_MAGNITUDE: f64 = 1e18;

/// `[filter][depth, height, width]`, unless some filter is no outer product.
#[derive(Debug)]
pub struct Factors<T>(pub Option<Vec<T>>);

impl<T: Real> Factors<T> {
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<Arc<Self>> {
        filters.remembered(|| {
            let mut weights = zeros(problem.taps())?;
            let mut all = Vec::new();
            for filter in filters.each() {
                filters.originals.copy_taps(filter, &mut weights);
                let Some(lines) = factored(&weights, problem.kernel(), T::IS_DOUBLE) else {
                    return Ok(Factors(None));
                };
                all.extend(lines.into_iter().flatten().map(T::nearest));
            }
            Ok(Factors(Some(all)))
        })
    }
}

fn common_divisor(a: f64, b: f64) -> f64 {
    if b == 0.0 {
        a.abs()
    } else {
        common_divisor(b, a % b)
    }
}

/// The lines through the largest weight, scaled so that their product is the filter. An axis of one
/// tap has a 1.
fn factored(weights: &[f64], kernel: [usize; 3], doubles: bool) -> Option<[Vec<f64>; 3]> {
    let roundoff = if doubles {
        f64::EPSILON
    } else {
        f32::EPSILON.into()
    } / 2.0;
    let rounded = |value: f64| {
        if doubles {
            value
        } else {
            f64::from(value as f32)
        }
    };
    let steps = dense_steps(kernel, 1);
    let pivot = (0..weights.len()).max_by_key(|&tap| weights[tap].abs().to_bits())?;
    let mut lines = [0, 1, 2].map(|axis| {
        let first = pivot - pivot / steps[axis] % kernel[axis] * steps[axis];
        weights[first..]
            .iter()
            .step_by(steps[axis])
            .take(kernel[axis])
            .copied()
            .collect::<Vec<f64>>()
    });

    // Whole numbers keep whole factors, so that their sums stay exact.
    let is_whole = weights
        .iter()
        .all(|weight| weight.abs() * roundoff < 1.0 && *weight == *weight as i64 as f64);
    let last = kernel.iter().rposition(|&taps| taps > 1)?;
    let mut at_pivot = 1.0;
    for axis in (0..3).filter(|&axis| axis != last) {
        let unit = match is_whole {
            true if kernel[axis] > 1 => lines[axis].iter().copied().fold(0.0, common_divisor),
            _ => weights[pivot],
        };
        // A power of two keeps the sums of the early passes from outgrowing their inputs, and
        // changes no digit.
        let magnitude = lines[axis]
            .iter()
            .map(|weight| (weight / unit).abs())
            .sum::<f64>();
        let unit = unit * (magnitude.ceil().min(MAX_MAGNITUDE) as u64).next_power_of_two() as f64;
        lines[axis]
            .iter_mut()
            .for_each(|weight| *weight = rounded(*weight / unit));
        at_pivot *= weights[pivot] / unit;
    }
    lines[last]
        .iter_mut()
        .for_each(|weight| *weight = rounded(*weight / at_pivot));

    // The tolerance is less than half of what plain sums may err by. Each weight was rounded, and
    // so were those of the lines.
    let tolerance = if is_whole {
        0.0
    } else {
        (2.0 + (weights.len() as f64).sqrt()) * roundoff
    };
    let [deep, down, across] = &lines;
    let products = deep.iter().flat_map(|z| {
        down.iter()
            .flat_map(move |y| across.iter().map(move |x| z * y * x))
    });
    let is_near = |(product, weight): (f64, &f64)| {
        weight.is_finite() && (product - weight).abs() <= tolerance * weight.abs()
    };
    let is_tame = lines[last].iter().all(|weight| weight.abs() <= MAX_GAIN);
    (is_tame && products.zip(weights).all(is_near)).then_some(lines)
}
