use conv_pack::{Result, ensure, zeros};

use crate::layer::quantization::{Quantization, check_scale};
use crate::layer::rounding::weight_scale;

/// Weights as `i8` with a scale for each output channel, and zero points of 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizedWeights {
    /// The weights, from -127 to 127, in the order of the originals.
    pub values: Vec<i8>,
    /// The scales for [`Conv::weight_scales`](crate::Conv::weight_scales).
    pub scales: Vec<f32>,
}

impl QuantizedWeights {
    /// Quantizes weights whose first axis is the `filters` output channels, which rules out
    /// transposed layers.
    ///
    /// # Errors
    /// The weights do not divide into that many filters, or one of them is not finite.
    pub fn per_channel(weights: &[f32], filters: usize) -> Result<QuantizedWeights> {
        Self::with_finest_scales(weights, filters, |_| 0.0)
    }

    /// [`per_channel`](Self::per_channel) for a layer with a `bias` for each output channel, and
    /// inputs of `input_scale` or coarser.
    ///
    /// Folding batch norm often leaves a filter that is all but zero beside an ordinary bias. On
    /// that filter's own fine scale the bias would not fit the 32-bit sums, so this gives it a
    /// coarser one.
    ///
    /// # Errors
    /// It fails where [`per_channel`](Self::per_channel) does, or if the scale is not valid.
    pub fn for_bias(weights: &[f32], bias: &[f32], input_scale: f32) -> Result<QuantizedWeights> {
        check_scale("the input", input_scale)?;
        Self::with_finest_scales(weights, bias.len(), |filter| {
            f64::from(bias[filter].abs()) / f64::from(input_scale)
        })
    }

    fn with_finest_scales(
        weights: &[f32],
        filters: usize,
        reach: impl Fn(usize) -> f64,
    ) -> Result<QuantizedWeights> {
        let len = weights.len();
        ensure!(
            len > 0 && len.is_multiple_of(filters),
            "{len} weights do not divide into {filters} filters"
        );
        let mut quantized = QuantizedWeights {
            values: zeros(len)?,
            scales: zeros(filters)?,
        };
        let rows = weights
            .chunks(len / filters)
            .zip(quantized.values.chunks_mut(len / filters));
        for (index, ((weights, values), scale)) in rows.zip(&mut quantized.scales).enumerate() {
            ensure!(
                weights.iter().all(|weight| weight.is_finite()),
                "filter {index} has a weight that is not finite"
            );
            let largest = weights
                .iter()
                .fold(0.0, |most, weight| weight.abs().max(most));
            *scale = weight_scale(largest, reach(index));
            Quantization::new(*scale, 0).quantize(weights, values)?;
        }
        Ok(quantized)
    }
}
