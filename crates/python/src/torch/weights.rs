//! The model's weights as the engine holds them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conv_gemm::{Conv, Element, Padding};
use pyo3::prelude::*;

use super::frozen::Frozen;
use super::parameters::{Read, left};
use super::tensor::{Float, Tensor};

/// A tensor of the model that gives more layers than this is taken to give new ones for ever.
const MOST_VARIANTS: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub struct Geometry {
    pub stride: Vec<usize>,
    /// `None` stands for "same".
    pub padding: Option<Vec<usize>>,
    pub dilation: Vec<usize>,
    pub groups: usize,
    /// `None` unless the layer is transposed.
    pub output_padding: Option<Vec<usize>>,
}

impl Geometry {
    /// The geometry of a linear layer, and PyTorch's default for a convolution.
    pub fn point() -> Geometry {
        Geometry {
            stride: vec![1],
            padding: Some(vec![0]),
            dilation: vec![1],
            groups: 1,
            output_padding: None,
        }
    }

    pub fn is_transposed(&self) -> bool {
        self.output_padding.is_some()
    }

    fn apply<X: Element>(self, conv: Conv<X>) -> Conv<X> {
        let padding = self.padding.map_or(Padding::SameUpper, Padding::from);
        let conv = conv
            .stride(self.stride)
            .padding(padding)
            .dilation(self.dilation)
            .groups(self.groups);
        match self.output_padding {
            Some(output_padding) => conv.transposed().output_padding(output_padding),
            None => conv,
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// What the layer's calibration is kept under. Stored models have such names.
    pub name: String,
    pub geometry: Geometry,
}

impl Key {
    /// `origin` is the model's name for the tensor behind the weights.
    fn new(origin: &str, shape: &[usize], geometry: Geometry) -> Key {
        // The weights that a parametrization gives have their own name, and not that of its
        // tensors: `a.parametrizations.weight.original` becomes `a.weight`.
        let mut path: Vec<&str> = origin.split('.').collect();
        if let Some(place) = path.windows(3).position(|it| it[0] == "parametrizations") {
            path.truncate(place + 2);
            path.remove(place);
        }
        let mut name = format!("{} {shape:?}", path.join("."));
        if geometry.groups > 1 {
            name += &format!(" in {} groups", geometry.groups);
        }
        if geometry.is_transposed() {
            name += " transposed";
        }
        Key { name, geometry }
    }
}

pub struct Layer {
    pub key: Key,
    pub engine: conv_net::Layer,
    pub filters: usize,
    pub weight: Frozen,
    bias: Option<Frozen>,
}

impl Layer {
    fn new(key: Key, weight: &Tensor<'_>, bias: Option<&Tensor<'_>>) -> Read<Layer> {
        let mut shape = weight.shape()?;
        let (Some(float), 2..) = (weight.float()?, shape.len()) else {
            return left("its weights are no array of floats");
        };
        let filters = if key.geometry.is_transposed() {
            shape[1].saturating_mul(key.geometry.groups.min(shape[0]))
        } else {
            shape[0]
        };
        // A linear layer has one tap.
        shape.resize(shape.len().max(3), 1);
        let shifts = Tensor(match bias {
            Some(bias) => bias.0.call_method1("expand", (filters,))?,
            None => weight.0.call_method1("new_zeros", (filters,))?,
        });
        Ok(Layer {
            engine: engine_layer(&key, &shape, weight, &shifts, float.real())?,
            key,
            filters,
            weight: Frozen::new(weight.clone())?,
            bias: bias.cloned().map(Frozen::new).transpose()?,
        })
    }

    fn has(&self, weight: &Tensor<'_>, bias: Option<&Tensor<'_>>) -> PyResult<bool> {
        let has_bias = match (&self.bias, bias) {
            (Some(own), Some(bias)) => own.matches(bias.clone())?,
            (own, bias) => own.is_none() && bias.is_none(),
        };
        Ok(has_bias && self.weight.matches(weight.clone())?)
    }
}

fn engine_layer(
    key: &Key,
    shape: &[usize],
    weight: &Tensor<'_>,
    bias: &Tensor<'_>,
    real: Float,
) -> PyResult<conv_net::Layer> {
    let geometry = key.geometry.clone();
    let layer: conv_net::Layer = if real == Float::F64 {
        let conv = Conv::from_f64(weight.to_array(real)?.as_slice()?, shape);
        geometry
            .apply(conv.bias_f64(bias.to_array(real)?.as_slice()?))
            .into()
    } else {
        let conv = Conv::new(weight.to_array::<f32>(real)?.as_slice()?, shape);
        geometry
            .apply(conv.bias(bias.to_array(real)?.as_slice()?))
            .into()
    };
    Ok(conv_net::Layer::named(&key.name, layer))
}

/// The layers, by the name of the tensor behind their weights.
type Made = HashMap<String, Vec<Arc<Layer>>>;

/// The layers that a model has so far. Each is made once, however many records and calls use it.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Layers(Mutex<Made>);

#[pymethods]
impl Layers {
    #[new]
    fn new() -> Self {
        Layers::default()
    }

    fn __len__(&self) -> usize {
        self.made().values().map(Vec::len).sum()
    }

    fn clear(&self) {
        // Freeing a tensor may release the GIL, so the lock has to go first.
        let made = std::mem::take(&mut *self.made());
        drop(made);
    }
}

impl Layers {
    /// The lock is never held while Python runs.
    fn made(&self) -> MutexGuard<'_, Made> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `origin` is the model's name for the tensor behind the weights.
    pub fn layer(
        &self,
        origin: &str,
        weight: &Tensor<'_>,
        bias: Option<&Tensor<'_>>,
        geometry: Geometry,
    ) -> Read<Arc<Layer>> {
        let key = Key::new(origin, &weight.shape()?, geometry);
        let variants = self.made().get(origin).cloned().unwrap_or_default();
        for layer in &variants {
            if layer.key == key && layer.has(weight, bias)? {
                return Ok(layer.clone());
            }
        }
        if variants.len() >= MOST_VARIANTS {
            return left("its weights keep changing");
        }
        let layer = Arc::new(Layer::new(key, weight, bias)?);
        self.made()
            .entry(origin.to_owned())
            .or_default()
            .push(layer.clone());
        Ok(layer)
    }
}
