//! A watch on the values of a tensor.

use pyo3::prelude::*;

use super::strides::Strided;
use super::tensor::{Tensor, ask, torch};

/// Where a tensor's elements lie.
#[derive(PartialEq, Eq)]
struct Place {
    address: usize,
    offset: usize,
    strided: Strided,
}

impl Place {
    fn of(tensor: &Tensor<'_>) -> PyResult<Place> {
        let py = tensor.0.py();
        // `data_ptr` would count as a write. Older releases of PyTorch have only a private way.
        let address = match tensor.0.getattr_opt(pyo3::intern!(py, "const_data_ptr"))? {
            Some(method) => method.call0()?,
            None => ask!(torch(py)?, _C)?.call_method1("_data_address", (&tensor.0,))?,
        };
        Ok(Place {
            address: address.extract()?,
            offset: ask!(tensor.0, storage_offset())?.extract()?,
            strided: tensor.strided()?,
        })
    }
}

/// Memory that is shared with NumPy or with other processes can be written without PyTorch's
/// knowledge.
fn is_pytorchs_alone(tensor: &Tensor<'_>) -> PyResult<bool> {
    let storage = ask!(tensor.0, untyped_storage())?;
    Ok(ask!(storage, resizable())?.is_truthy()? && !ask!(storage, is_shared())?.is_truthy()?)
}

/// The values that a strided tensor on the CPU had.
///
/// The copy shares their memory, which PyTorch copies as soon as anything could write to the
/// tensor: a function, an alias, or NumPy. So an unchanged address proves unchanged values.
#[pyclass(frozen)]
pub struct Frozen {
    #[pyo3(get)]
    pub copy: Py<PyAny>,
    place: Place,
}

#[pymethods]
impl Frozen {
    #[new]
    pub fn new(tensor: Tensor<'_>) -> PyResult<Self> {
        let values = ask!(tensor.0, detach())?;
        let copy = Tensor(if is_pytorchs_alone(&tensor)? {
            torch(values.py())?.call_method1("_lazy_clone", (values,))?
        } else {
            ask!(values, clone())?
        });
        Ok(Frozen {
            place: Place::of(&copy)?,
            copy: copy.0.unbind(),
        })
    }

    /// Whether a tensor has these values.
    pub fn matches(&self, tensor: Tensor<'_>) -> PyResult<bool> {
        let torch = torch(tensor.0.py())?;
        let copy = self.copy.bind(tensor.0.py());
        let has_type = ask!(tensor.0, dtype)?.is(ask!(copy, dtype)?);
        if !(has_type && tensor.is_cpu()? && tensor.shape()? == self.place.strided.shape) {
            return Ok(false);
        }
        if Place::of(&tensor)? == self.place
            || torch
                .call_method1("equal", (&tensor.0, copy))?
                .is_truthy()?
        {
            return Ok(true);
        }
        // A NaN is unequal to itself, and is no change.
        let has_nan = copy
            .call_method0("isnan")?
            .call_method0("any")?
            .is_truthy()?;
        let exactly = (&tensor.0, copy, 0, 0, true);
        Ok(has_nan && torch.call_method1("allclose", exactly)?.is_truthy()?)
    }

    /// The watch to keep on a tensor from now on, or `None` if its values have changed.
    fn confirmed(this: Py<Self>, tensor: Tensor<'_>) -> PyResult<Option<Py<Self>>> {
        if Place::of(&tensor)? == this.get().place {
            return Ok(Some(this));
        }
        if !this.get().matches(tensor.clone())? {
            return Ok(None);
        }
        if !is_pytorchs_alone(&tensor)? {
            return Ok(Some(this));
        }
        // Something has only looked at the tensor. Sharing its memory again makes the next test
        // quick.
        Py::new(tensor.0.py(), Frozen::new(tensor)?).map(Some)
    }
}
