//! `serde` for a [`Conv`]: its element types, its description and its weights, but no packing. Every later release reads what
//! an earlier one wrote, so fields and variants keep their names, their order and their meaning.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;

use conv_pack::{Element, Format, Isa, zeros};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::conv::Conv;
use crate::layer::description::Layer;
use crate::layer::packings::Packings;
use crate::layer::weights::Weights;

impl<X: Element, Y: Element> Serialize for Conv<X, Y> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ([X::FORMAT, Y::FORMAT], &self.layer).serialize(serializer)
    }
}

/// Only the element types are checked here. [`Conv::plan`] checks the rest, as it does for any layer.
impl<'de, X: Element, Y: Element> Deserialize<'de> for Conv<X, Y> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use Format::{Bf16, F16, F32, I8, I32, U8};
        let (formats, layer): ([Format; 2], Layer) = Deserialize::deserialize(deserializer)?;
        let expected = [X::FORMAT, Y::FORMAT];
        if formats != expected {
            return Err(de::Error::custom(format!("a layer of types {formats:?}, where {expected:?} is expected")));
        }
        // The builder makes no other combination, and the kernels rely on that.
        let possible = match (layer.weights.as_ref().map(Weights::format), formats) {
            (Some(F32), [input @ (F32 | F16 | Bf16), output]) => output == input,
            (Some(U8 | I8), [input @ (U8 | I8), output]) => [input, I32, F32].contains(&output),
            _ => false,
        };
        if !possible {
            return Err(de::Error::custom(format!(
                "no layer of types {formats:?} has the weights {:?}",
                layer.weights
            )));
        }
        Ok(Conv { layer, packings: Packings::default(), types: PhantomData })
    }
}

impl<X: Element, Y: Element> Conv<X, Y> {
    /// Lowers the instruction set to one that every receiver of the layer has.
    #[doc(hidden)]
    pub fn isa_at_most(self, highest: Isa) -> Self {
        let isa = self.layer.isa.map_or(highest, |isa| isa.min(highest));
        self.isa(isa)
    }
}

/// The format, and then the values as one string of bytes, in this machine's byte order.
impl Serialize for Weights {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = match self {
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
            let mut values =
                zeros(bytes.len() / size_of::<T>()).ok().filter(|_| bytes.len().is_multiple_of(size_of::<T>()))?;
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
            Some(Arc::new(values))
        }
        let (format, Borrowed(bytes)) = Deserialize::deserialize(deserializer)?;
        let weights = match format {
            Format::F32 => values(&bytes).map(Weights::Floats),
            Format::I8 => values(&bytes).map(Weights::Signed),
            Format::U8 => values(&bytes).map(Weights::Unsigned),
            _ => None,
        };
        weights.ok_or_else(|| de::Error::custom(format!("cannot hold {} bytes as weights of {format:?}", bytes.len())))
    }
}

/// Bytes that are not copied if the deserializer can lend them.
#[derive(Deserialize)]
struct Borrowed<'a>(#[serde(borrow, with = "serde_bytes")] Cow<'a, [u8]>);
