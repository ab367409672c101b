//! PyTorch's tensors, through their public methods.

use numpy::{Element, PyReadonlyArrayDyn};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::strides::Strided;

/// An attribute of a Python object, or the result of its method without arguments. The name is
/// interned, which makes the lookup several times as fast.
macro_rules! ask {
    ($object:expr, $name:ident) => {
        $object.getattr(pyo3::intern!($object.py(), stringify!($name)))
    };
    ($object:expr, $name:ident()) => {
        $object.call_method0(pyo3::intern!($object.py(), stringify!($name)))
    };
}
pub(super) use ask;

/// The module `torch`.
pub fn torch(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static TORCH: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = TORCH.get_or_try_init(py, || py.import("torch").map(Bound::unbind))?;
    Ok(module.bind(py))
}

/// A type of floats that the engine takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F64,
    F16,
    Bf16,
}

impl Float {
    fn dtype(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let torch = torch(py)?;
        match self {
            Float::F32 => ask!(torch, float32),
            Float::F64 => ask!(torch, float64),
            Float::F16 => ask!(torch, float16),
            Float::Bf16 => ask!(torch, bfloat16),
        }
    }

    /// The type that the engine computes in.
    pub fn real(self) -> Float {
        if self == Float::F64 { self } else { Float::F32 }
    }
}

/// An object that is known to be a `torch.Tensor`.
#[derive(Clone)]
pub struct Tensor<'py>(pub Bound<'py, PyAny>);

impl<'py> FromPyObject<'_, 'py> for Tensor<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Tensor::of(&object)?.ok_or_else(|| PyTypeError::new_err("expected a tensor"))
    }
}

impl<'py> Tensor<'py> {
    pub fn of(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let kind = ask!(torch(object.py())?, Tensor)?;
        let is_tensor = object.get_type().is_subclass(&kind)?;
        Ok(is_tensor.then(|| Tensor(object.clone())))
    }

    /// A new tensor on the CPU, with no contents.
    pub fn empty(py: Python<'py>, strided: &Strided, float: Float) -> PyResult<Self> {
        let options = PyDict::new(py);
        options.set_item(pyo3::intern!(py, "dtype"), float.dtype(py)?)?;
        options.set_item(pyo3::intern!(py, "device"), pyo3::intern!(py, "cpu"))?;
        ask!(torch(py)?, empty_strided)?
            .call((&strided.shape, &strided.strides), Some(&options))
            .map(Tensor)
    }

    pub fn shape(&self) -> PyResult<Vec<usize>> {
        ask!(self.0, shape)?.extract()
    }

    /// A tensor that is not [strided](Self::is_strided) has no axes here.
    pub fn strided(&self) -> PyResult<Strided> {
        if !self.is_strided()? {
            return Ok(Strided::default());
        }
        Ok(Strided {
            shape: self.shape()?,
            strides: ask!(self.0, stride())?.extract()?,
        })
    }

    /// Whether the tensor is neither sparse nor nested.
    pub fn is_strided(&self) -> PyResult<bool> {
        Ok(self.has_storage()? && !ask!(self.0, is_nested)?.is_truthy()?)
    }

    fn has_storage(&self) -> PyResult<bool> {
        Ok(ask!(self.0, layout)?.is(ask!(torch(self.0.py())?, strided)?))
    }

    pub fn is_cpu(&self) -> PyResult<bool> {
        ask!(self.0, is_cpu)?.is_truthy()
    }

    /// Whether the tensor is of no subclass that could give its operators another meaning.
    pub fn is_plain(&self) -> PyResult<bool> {
        let torch = torch(self.0.py())?;
        let kind = self.0.get_type();
        Ok(kind.is(ask!(torch, Tensor)?) || kind.is(ask!(torch, nn)?.getattr("Parameter")?))
    }

    pub fn float(&self) -> PyResult<Option<Float>> {
        let dtype = ask!(self.0, dtype)?;
        for float in [Float::F32, Float::F64, Float::F16, Float::Bf16] {
            if dtype.is(float.dtype(self.0.py())?) {
                return Ok(Some(float));
            }
        }
        Ok(None)
    }

    pub fn shares_memory_with(&self, other: &Tensor<'_>) -> PyResult<bool> {
        if !(self.has_storage()? && other.has_storage()?) {
            return Ok(self.0.is(&other.0));
        }
        Ok(ask!(self.0, untyped_storage())?.is(ask!(other.0, untyped_storage())?))
    }

    /// A view in which each expanded axis has size 1, so that PyTorch lets it be written to.
    pub fn without_repeats(&self) -> PyResult<Self> {
        let Strided { shape, strides } = self.strided()?;
        let size =
            |(&size, &stride): (&usize, &usize)| if stride == 0 { size.min(1) } else { size };
        let shape = Vec::from_iter(shape.iter().zip(&strides).map(size));
        ask!(self.0, as_strided)?
            .call1((shape, strides))
            .map(Tensor)
    }

    /// A contiguous copy, in this type.
    pub fn dense_copy(&self, float: Float) -> PyResult<Self> {
        let py = self.0.py();
        let options = PyDict::new(py);
        options.set_item(pyo3::intern!(py, "copy"), true)?;
        let contiguous = ask!(torch(py)?, contiguous_format)?;
        options.set_item(pyo3::intern!(py, "memory_format"), contiguous)?;
        ask!(self.0, to)?
            .call((float.dtype(py)?,), Some(&options))
            .map(Tensor)
    }

    /// The elements, converted to `float`, which has to be `T`.
    pub fn to_array<T: Element>(&self, float: Float) -> PyResult<PyReadonlyArrayDyn<'py, T>> {
        // NumPy gets a copy, since lending it the tensor would count as a write, and fix its size.
        let copy = Tensor(ask!(self.0, detach())?).dense_copy(float)?;
        ask!(copy.0, numpy())?.extract()
    }
}
