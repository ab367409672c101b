//! Folds a pad, a nearest resize or a factor for each channel, into a layer.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Error, Layout, Padding, PaddingMode, Result, checked_product, ensure, zeros};

use super::algorithm::Algorithm;
use super::description::Layer;
use super::outline::{Link, Outline};
use super::stage::Bias;
use super::weights::Weights;

impl Layer {
    pub fn after_padding(&self, pads: &[usize], mode: PaddingMode) -> Option<Layer> {
        let axes = self.outline().ok()?.axes;
        if self.transposed
            || pads.len() != 2 * axes
            || !matches!(self.padding, Padding::Explicit(_))
        {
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
        (are_both_zeros || !has_own_pads).then(|| Layer {
            padding: sums.into(),
            padding_mode: mode,
            ..self.clone()
        })
    }

    /// The pads of the transposed layer that has the same outputs with the filter flipped, if this
    /// layer is plain enough.
    pub fn transposed_pads(&self) -> Option<Vec<usize>> {
        let axes = self.outline().ok()?.axes;
        let is_one = |numbers: &conv_pack::PerAxis| {
            numbers
                .resolve("", axes)
                .is_ok_and(|all| all == vec![1; axes])
        };
        let is_dense =
            self.groups == 1 && !self.transposed && is_one(&self.stride) && is_one(&self.dilation);
        let is_floats = matches!(self.weights, Some(Weights::Floats(_) | Weights::Doubles(_)));
        let is_usual =
            self.weight_layout == Layout::Nchw && self.padding_mode == PaddingMode::Zeros;
        // An algorithm that was asked for may not do a transposed layer, and a strict one adds no
        // weights up.
        let is_free = self.algorithm == Algorithm::Auto && !self.strict;
        if !(is_dense && is_floats && is_usual && is_free) {
            return None;
        }
        let pad = |index: usize| {
            let reach = self.shape[2 + index % axes] - 1;
            reach.checked_sub(self.padding.resolve(index % axes, axes, reach).ok()?[index / axes])
        };
        (0..2 * axes).map(pad).collect()
    }

    pub fn after_repeating(&self, times: &[usize]) -> Option<Layer> {
        let pads = self
            .transposed_pads()
            .filter(|pads| pads.len() == 2 * times.len() && !times.contains(&0))?;
        let mut shape = vec![self.shape[1], self.shape[0]];
        shape.extend(
            self.shape[2..]
                .iter()
                .zip(times)
                .map(|(size, times)| size.saturating_add(times - 1)),
        );
        let weights = match self.weights.as_ref()? {
            Weights::Floats(weights) => repeated(weights, &self.shape, &shape).map(Weights::Floats),
            Weights::Doubles(weights) => {
                repeated(weights, &self.shape, &shape).map(Weights::Doubles)
            }
            _ => return None,
        };
        // Weights that could not be allocated are an error when the layer is planned.
        Some(Layer {
            weights: weights.ok(),
            shape,
            stride: times.into(),
            padding: pads.into(),
            transposed: true,
            ..self.clone()
        })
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

    fn with_scaled_weights(
        &self,
        outline: &Outline,
        factor: impl Fn(&Link) -> f64,
    ) -> Result<Layer> {
        let weights = match &self.weights {
            Some(Weights::Floats(weights)) => Weights::Floats(scaled(weights, outline, factor)?),
            Some(Weights::Doubles(weights)) => Weights::Doubles(scaled(weights, outline, factor)?),
            _ => {
                return Err(Error::Invalid(
                    "only weights that are floats can be scaled".to_owned(),
                ));
            }
        };
        Ok(Layer {
            weights: Some(weights),
            ..self.clone()
        })
    }
}

/// The weights of a transposed layer, of the shape `wider`, in which each tap of the flipped filter
/// covers a box of taps.
fn repeated<T: Real>(weights: &[T], shape: &[usize], wider: &[usize]) -> Result<Arc<Vec<T>>> {
    let mut result = zeros::<T>(checked_product("a weight tensor", wider)?)?;
    // Each tap of the old filter with each tap that it covers in the new one, as their numbers.
    let mut pairs = vec![[0, 0]];
    for (&size, &wide) in shape[2..].iter().zip(&wider[2..]) {
        let along = (0..size)
            .flat_map(|tap| (0..=wide - size).map(move |offset| [tap, size - 1 - tap + offset]));
        let extended = |[old, new]: [usize; 2]| {
            along
                .clone()
                .map(move |[tap, covered]| [old * size + tap, new * wide + covered])
        };
        pairs = pairs.into_iter().flat_map(extended).collect();
    }
    let filters = shape[0];
    let channels = shape[1];
    let wide_taps = result.len() / (filters * channels);
    for (index, filter) in weights
        .chunks(weights.len() / (filters * channels))
        .enumerate()
    {
        let target =
            &mut result[(index % channels * filters + index / channels) * wide_taps..][..wide_taps];
        pairs
            .iter()
            .for_each(|&[old, new]| target[new] += filter[old]);
    }
    Ok(Arc::new(result))
}

fn scaled<T: Real>(
    weights: &[T],
    outline: &Outline,
    factor: impl Fn(&Link) -> f64,
) -> Result<Arc<Vec<T>>> {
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
    ensure!(
        count == channels,
        "there are {count} {what}, but {channels} {side} channels"
    );
    Ok(())
}
