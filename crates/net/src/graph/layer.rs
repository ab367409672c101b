//! Weights that any number of nodes and networks share.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use conv_gemm::{Conv, Outline, Result, bf16, f16};

/// A convolution, or a linear layer, for the nodes of a [`Graph`](crate::Graph).
///
/// A [`Conv`] of floats converts to one. Clones share the weights and all that is packed from them,
/// in one network or in many. So a layer that is used several times should be made once.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(from = "Definition", into = "Definition"))]
pub struct Layer(Arc<Shared>);

/// Half precision is storage only, so its layers are those of f32.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Floats {
    Single(Conv<f32>),
    Double(Conv<f64>),
}

/// What is stored of a layer.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
struct Definition {
    name: Option<String>,
    conv: Floats,
}

type Anything = dyn Any + Send + Sync;

#[derive(Debug)]
struct Shared {
    definition: Definition,
    input_gains: OnceLock<Result<Vec<f32>>>,
    /// What plans have made of the layer, for as long as any of them lives.
    made: Mutex<Vec<Weak<Anything>>>,
}

impl From<Definition> for Layer {
    fn from(definition: Definition) -> Layer {
        Layer(Arc::new(Shared {
            definition,
            input_gains: OnceLock::new(),
            made: Mutex::default(),
        }))
    }
}

impl From<Layer> for Definition {
    fn from(layer: Layer) -> Definition {
        layer.0.definition.clone()
    }
}

macro_rules! from_conv {
    ($($type:ty: $floats:expr;)*) => {$(
        impl From<Conv<$type>> for Layer {
            fn from(conv: Conv<$type>) -> Layer {
                Definition { name: None, conv: $floats(conv) }.into()
            }
        }
    )*};
}

from_conv! {
    f32: Floats::Single;
    f64: Floats::Double;
    f16: |conv: Conv<f16>| Floats::Single(conv.activations());
    bf16: |conv: Conv<bf16>| Floats::Single(conv.activations());
}

impl From<&Layer> for Layer {
    fn from(layer: &Layer) -> Layer {
        layer.clone()
    }
}

impl Layer {
    /// A layer with a name, which messages show and under which a
    /// [`Calibration`](crate::Calibration) knows it. Others are called `layer 0`, `layer 1` and so
    /// on, in the order of their first use.
    pub fn named(name: impl Into<String>, conv: impl Into<Layer>) -> Layer {
        Definition {
            name: Some(name.into()),
            conv: conv.into().floats().clone(),
        }
        .into()
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.0.definition.name.as_deref()
    }

    pub(crate) fn floats(&self) -> &Floats {
        &self.0.definition.conv
    }

    pub(crate) fn is(&self, other: &Layer) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn has_doubles(&self) -> bool {
        matches!(self.floats(), Floats::Double(_))
    }

    pub(crate) fn outline(&self) -> Result<Outline> {
        match self.floats() {
            Floats::Single(conv) => conv.outline(),
            Floats::Double(conv) => conv.outline(),
        }
    }

    /// The spatial size of the layer's output when it is used as a convolution.
    pub(crate) fn output_size(&self, input_size: &[usize]) -> Result<Vec<usize>> {
        match self.floats() {
            Floats::Single(conv) => conv.output_size(input_size),
            Floats::Double(conv) => conv.output_size(input_size),
        }
    }

    /// [`Conv::input_gains`], which takes a pass over the weights only once. `None` in f64.
    pub(crate) fn input_gains(&self) -> Option<&[f32]> {
        let Floats::Single(conv) = self.floats() else {
            return None;
        };
        self.0
            .input_gains
            .get_or_init(|| conv.input_gains())
            .as_deref()
            .ok()
    }

    fn made(&self) -> MutexGuard<'_, Vec<Weak<Anything>>> {
        self.0.made.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Something that was made of this layer, is still in use and `fits`, or else what `make`
    /// gives.
    pub(crate) fn find_or_make<T: Any + Send + Sync>(
        &self,
        fits: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let living = |made: &Weak<Anything>| made.upgrade()?.downcast::<T>().ok();
        if let Some(found) = self
            .made()
            .iter()
            .filter_map(living)
            .find(|made| fits(made))
        {
            return Ok(found);
        }
        // The lock is not held while `make` runs. Two threads do the work twice at worst.
        let new = Arc::new(make()?);
        let mut made = self.made();
        made.retain(|made| made.strong_count() > 0);
        made.push(Arc::downgrade(&new) as Weak<Anything>);
        Ok(new)
    }
}
