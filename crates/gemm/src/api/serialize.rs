//! `serde` for a [`Conv`]: its element types, its description and its weights, but no packing.
//! Every later release reads what an earlier one wrote, so fields and variants keep their names,
//! their order and their meaning.

use std::borrow::Cow;
use std::sync::Arc;

use conv_pack::{Element, Format, Isa, PaddingMode, zeros};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::conv::Conv;
use crate::kernel::finish::Activation;
use crate::layer::description::Layer;
use crate::layer::precision::Precision;
use crate::layer::weights::Weights;

/// The output's type, and the options that version 1 of the format lacks. A layer that sets none is
/// in that version.
#[derive(Serialize, Deserialize)]
enum Head {
    F32,
    F16,
    Bf16,
    U8,
    I8,
    I32,
    With(Format, Vec<Extra>),
}

/// An option that version 1 of the format lacks. New ones go to the end.
#[derive(Serialize, Deserialize)]
enum Extra {
    Reproducible,
    PaddingMode(PaddingMode),
    Activation(Activation),
    ResidualLast,
    /// As the bits of f64, which no format rounds or refuses.
    DoubleClamp([u64; 2]),
    DoubleParameter(u64),
    Slopes(Vec<u64>),
    Precision(Precision),
}

impl Head {
    fn new(output: Format, layer: &Layer) -> Head {
        let extras = [
            layer.reproducible.then_some(Extra::Reproducible),
            (layer.padding_mode != PaddingMode::Zeros)
                .then_some(Extra::PaddingMode(layer.padding_mode)),
            layer.stage.activation.map(Extra::Activation),
            layer.stage.residual_last.then_some(Extra::ResidualLast),
            layer
                .stage
                .double_clamp
                .map(|clamp| Extra::DoubleClamp(clamp.map(f64::to_bits))),
            layer
                .stage
                .double_parameter
                .map(|value| Extra::DoubleParameter(value.to_bits())),
            layer
                .stage
                .slopes
                .as_ref()
                .map(|slopes| Extra::Slopes(bytemuck::cast_slice(slopes).to_vec())),
            (layer.precision != Precision::Full).then_some(Extra::Precision(layer.precision)),
        ];
        match (output, extras.into_iter().flatten().collect::<Vec<_>>()) {
            (_, extras) if !extras.is_empty() => Head::With(output, extras),
            (Format::F64, extras) => Head::With(output, extras),
            (Format::F32, _) => Head::F32,
            (Format::F16, _) => Head::F16,
            (Format::Bf16, _) => Head::Bf16,
            (Format::U8, _) => Head::U8,
            (Format::I8, _) => Head::I8,
            (Format::I32, _) => Head::I32,
        }
    }

    /// Gives a layer the stored options, and tells the output's type.
    fn apply(self, layer: &mut Layer) -> Format {
        match self {
            Head::F32 => Format::F32,
            Head::F16 => Format::F16,
            Head::Bf16 => Format::Bf16,
            Head::U8 => Format::U8,
            Head::I8 => Format::I8,
            Head::I32 => Format::I32,
            Head::With(output, extras) => {
                for extra in extras {
                    match extra {
                        Extra::Reproducible => layer.reproducible = true,
                        Extra::PaddingMode(mode) => layer.padding_mode = mode,
                        Extra::Activation(activation) => layer.stage.activation = Some(activation),
                        Extra::ResidualLast => layer.stage.residual_last = true,
                        Extra::DoubleClamp(bits) => {
                            layer.stage.double_clamp = Some(bits.map(f64::from_bits))
                        }
                        Extra::DoubleParameter(bits) => {
                            layer.stage.double_parameter = Some(f64::from_bits(bits))
                        }
                        Extra::Slopes(bits) => {
                            layer.stage.slopes = Some(bytemuck::cast_slice(&bits).to_vec())
                        }
                        Extra::Precision(precision) => layer.precision = precision,
                    }
                }
                output
            }
        }
    }
}

impl<X: Element, Y: Element> Serialize for Conv<X, Y> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ((X::FORMAT, Head::new(Y::FORMAT, &self.layer)), &self.layer).serialize(serializer)
    }
}

/// Only the element types are checked here. [`Conv::plan`] checks the rest, as it does for any
/// layer.
impl<'de, X: Element, Y: Element> Deserialize<'de> for Conv<X, Y> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use Format::{Bf16, F16, F32, F64, I8, I32, U8};
        let ((input, head), mut layer): ((Format, Head), Layer) =
            Deserialize::deserialize(deserializer)?;
        let formats = [input, head.apply(&mut layer)];
        let expected = [X::FORMAT, Y::FORMAT];
        if formats != expected {
            return Err(de::Error::custom(format!(
                "a layer of types {formats:?}, where {expected:?} is expected"
            )));
        }
        // The builder makes no other combination, and the kernels rely on that.
        let possible = match (layer.weights.as_ref().map(Weights::format), formats) {
            (Some(F64), [F64, F64]) => true,
            (Some(F32), [input @ (F32 | F16 | Bf16), output]) => [input, F32].contains(&output),
            (Some(U8 | I8), [input @ (U8 | I8), output]) => [input, I32, F32].contains(&output),
            _ => false,
        };
        if !possible {
            return Err(de::Error::custom(format!(
                "no layer of types {formats:?} has the weights {:?}",
                layer.weights
            )));
        }
        Ok(Conv::of(layer))
    }
}

impl<X: Element, Y: Element> Conv<X, Y> {
    /// Lowers the instruction set to the best that every receiver of the layer has or, if that
    /// changes no bit, to the best that this one has.
    #[doc(hidden)]
    pub fn isa_among(self, shared: &[Isa], own: &[Isa]) -> Self {
        let offered = if self.layer.reproducible { own } else { shared };
        let allowed = offered
            .iter()
            .copied()
            .filter(|&isa| self.layer.isa.is_none_or(|highest| isa <= highest));
        match allowed.max() {
            Some(isa) => self.isa(isa),
            None => self,
        }
    }
}

/// The format, and then the values as one string of bytes, in this machine's byte order.
impl Serialize for Weights {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = match self {
            Weights::Doubles(values) => bytemuck::cast_slice(values),
            Weights::Floats(values) => bytemuck::cast_slice(values),
            Weights::Signed(values) => bytemuck::cast_slice(values),
            Weights::Unsigned(values) => &values[..],
        };
        (self.format(), serde_bytes::Bytes::new(bytes)).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Weights {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        fn values<T: Element>(bytes: &[u8]) -> Option<Arc<Vec<T>>> {
            let mut values = zeros(bytes.len() / size_of::<T>())
                .ok()
                .filter(|_| bytes.len().is_multiple_of(size_of::<T>()))?;
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
            Some(Arc::new(values))
        }
        let (format, Borrowed(bytes)) = Deserialize::deserialize(deserializer)?;
        let weights = match format {
            Format::F64 => values(&bytes).map(Weights::Doubles),
            Format::F32 => values(&bytes).map(Weights::Floats),
            Format::I8 => values(&bytes).map(Weights::Signed),
            Format::U8 => values(&bytes).map(Weights::Unsigned),
            _ => None,
        };
        weights.ok_or_else(|| {
            de::Error::custom(format!(
                "cannot hold {} bytes as weights of {format:?}",
                bytes.len()
            ))
        })
    }
}

/// Bytes that are not copied if the deserializer can lend them.
#[derive(Deserialize)]
struct Borrowed<'a>(#[serde(borrow, with = "serde_bytes")] Cow<'a, [u8]>);
