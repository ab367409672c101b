//! Turns a layer of floats into one with 8-bit weights.

use std::sync::Arc;

use conv_pack::{Error, Result, ensure, zeros};

use super::description::Layer;
use super::folding::check_count;
use super::precision::Precision;
use super::quantization::{Quantization, check_scale, usable_scale};
use super::stage::Bias;
use super::weights::Weights;

/// A scale keeps a filter's sums within this, which is half the range of i32.
const SUM_LIMIT: f64 = (1 << 30) as f64;

/// The scale of one filter's 8-bit weights. `reach` is what its sums must have room for, in steps
/// of the input.
pub fn weight_scale(largest_weight: f32, reach: f64) -> f32 {
    usable_scale((f64::from(largest_weight) / 127.0).max(reach / SUM_LIMIT))
}

impl Layer {
    fn float_weights(&self) -> Result<&[f32]> {
        match &self.weights {
            Some(Weights::Floats(weights)) => Ok(weights),
            _ => Err(Error::Invalid("the weights are not f32".to_owned())),
        }
    }

    pub fn input_gains(&self) -> Result<Vec<f32>> {
        let outline = self.outline()?;
        let weights = self.float_weights()?;
        let sum_of_squares = |weights: &[f32]| {
            weights
                .iter()
                .map(|&weight| f64::from(weight).powi(2))
                .sum::<f64>()
        };
        let mut filters = zeros::<f64>(outline.output_channels)?;
        outline
            .for_each_link(|link| filters[link.output] += sum_of_squares(&weights[link.weights]));
        let mut channels = zeros::<f64>(outline.input_channels)?;
        outline.for_each_link(|link| {
            channels[link.input] +=
                sum_of_squares(&weights[link.weights]) / filters[link.output].max(f64::MIN_POSITIVE)
        });
        Ok(channels
            .iter()
            .map(|squares| squares.sqrt() as f32)
            .collect())
    }

    pub fn quantized(&self, input: Quantization, input_means: &[f32]) -> Result<Layer> {
        let outline = self.outline()?;
        let weights = self.float_weights()?;
        check_scale("the input", input.scale)?;
        check_count("means", input_means.len(), "input", outline.input_channels)?;
        ensure!(
            weights.iter().all(|weight| weight.is_finite()),
            "a weight is not finite"
        );
        let mut bias = self.real_bias(outline.output_channels)?;

        let mut largest = zeros::<f32>(outline.output_channels)?;
        let mut reaches: Vec<f64> = bias
            .iter()
            .map(|bias| bias.abs() / f64::from(input.scale))
            .collect();
        outline.for_each_link(|link| {
            for weight in &weights[link.weights] {
                largest[link.output] = largest[link.output].max(weight.abs());
                reaches[link.output] += 255.0 * f64::from(weight.abs());
            }
        });
        let scales: Vec<f32> = largest
            .into_iter()
            .zip(reaches)
            .map(|(most, reach)| weight_scale(most, reach))
            .collect();

        // An output of a transposed layer meets only the taps of its own phase.
        let strides = self.stride.resolve("stride", outline.axes)?;
        let phases: f64 = strides
            .iter()
            .filter(|_| self.transposed)
            .map(|&stride| stride.max(1) as f64)
            .product();
        let mut values = zeros::<i8>(weights.len())?;
        outline.for_each_link(|link| {
            let scale = scales[link.output];
            for index in link.weights {
                values[index] = (weights[index] / scale).round_ties_even() as i8;
                let error = f32::from(values[index]) * scale - weights[index];
                bias[link.output] -= f64::from(error * input_means[link.input]) / phases;
            }
        });

        let mut layer = Layer {
            weights: Some(Weights::Signed(Arc::new(values))),
            input,
            ..self.clone()
        };
        layer.precision = Precision::Full;
        layer.stage.weight_scales = scales;
        layer.stage.bias = Some(Bias::Real(bias.iter().map(|&bias| bias as f32).collect()));
        Ok(layer)
    }
}
