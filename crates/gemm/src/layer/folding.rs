//! Folds a pad, or a factor for each channel, into a layer.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Error, Padding, PaddingMode, Result, ensure, zeros};

use super::description::Layer;
use super::outline::{Link, Outline};
use super::stage::Bias;
use super::weights::Weights;

impl Layer {
    pub fn after_padding(&self, pads: &[usize], mode: PaddingMode) -> Option<Layer> {
        let axes = self.outline().ok()?.axes;
        if self.transposed || pads.len() != 2 * axes || !matches!(self.padding, Padding::Explicit(_)) {
            return None;
        }
        let mut sums = pads.to_vec();
        for axis in 0..axes {
            let [before, after] = self.padding.resolve(axis, axes, 0).ok()?;
            sums[axis] = sums[axis].checked_add(before)?;
            sums[axes + axis] = sums[axes + axis].checked_add(after)?;
        }
        // A mirror of a mirrored image is not a wider mirror of the first.
        let are_both_zeros = mode == PaddingMode::Zeros && self.padding_mode == PaddingMode::Zeros;
        let has_own_pads = sums != pads;
        (are_both_zeros || !has_own_pads).then(|| Layer { padding: sums.into(), padding_mode: mode, ..self.clone() })
    }

    pub fn after_scaling(&self, factors: &[f64]) -> Result<Layer> {
        let outline = self.outline()?;
        check_count("factors", factors.len(), "input", outline.input_channels)?;
        self.with_scaled_weights(&outline, |link| factors[link.input])
    }

    pub fn then_scaling(&self, scale: &[f64], shift: &[f64]) -> Result<Layer> {
        let outline = self.outline()?;
        check_count("scales", scale.len(), "output", outline.output_channels)?;
        check_count("shifts", shift.len(), "output", outline.output_channels)?;
        let mut bias = self.real_bias(outline.output_channels)?;
        for (channel, bias) in bias.iter_mut().enumerate() {
            *bias = *bias * scale[channel] + shift[channel];
        }
        let mut layer = self.with_scaled_weights(&outline, |link| scale[link.output])?;
        layer.stage.bias = Some(match layer.weights {
            Some(Weights::Doubles(_)) => Bias::Double(bytemuck::cast_slice(&bias).to_vec()),
            _ => Bias::Real(bias.iter().map(|&bias| bias as f32).collect()),
        });
        Ok(layer)
    }

    /// The bias of a layer of floats, which is zeros if it has none.
    pub(super) fn real_bias(&self, channels: usize) -> Result<Vec<f64>> {
        let bias = match &self.stage.bias {
            Some(Bias::Real(bias)) => bias.iter().map(|&bias| bias.into()).collect(),
            Some(Bias::Double(bits)) => bytemuck::cast_slice(bits).to_vec(),
            Some(Bias::Integer(_)) | None => zeros(channels)?,
        };
        check_count("values of the bias", bias.len(), "output", channels)?;
        Ok(bias)
    }

    fn with_scaled_weights(&self, outline: &Outline, factor: impl Fn(&Link) -> f64) -> Result<Layer> {
        let weights = match &self.weights {
            Some(Weights::Floats(weights)) => Weights::Floats(scaled(weights, outline, factor)?),
            Some(Weights::Doubles(weights)) => Weights::Doubles(scaled(weights, outline, factor)?),
            _ => return Err(Error::Invalid("only weights that are floats can be scaled".to_owned())),
        };
        Ok(Layer { weights: Some(weights), ..self.clone() })
    }
}

fn scaled<T: Real>(weights: &[T], outline: &Outline, factor: impl Fn(&Link) -> f64) -> Result<Arc<Vec<T>>> {
    let mut result = zeros(weights.len())?;
    outline.for_each_link(|link| {
        let factor = factor(&link);
        for index in link.weights {
            result[index] = T::nearest(weights[index].into() * factor);
        }
    });
    Ok(Arc::new(result))
}

pub(super) fn check_count(what: &str, count: usize, side: &str, channels: usize) -> Result<()> {
    ensure!(count == channels, "there are {count} {what}, but {channels} {side} channels");
    Ok(())
}
