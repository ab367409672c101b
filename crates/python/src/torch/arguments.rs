//! The arguments of a call of a module, and all of them that a record depends on.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFloat, PyList, PyTuple, PyType};

use super::nested::is_scalar;
use super::tensor::{Tensor, ask, torch};
use crate::errors::Lost;

type Object<'py> = Bound<'py, PyAny>;

/// Containers that are nested more deeply most likely hold themselves.
const MOST_DEPTH: usize = 32;

/// Whether a record can keep an object as it is: it holds no tensor, and cannot change.
fn is_plain_value(object: &Object<'_>) -> PyResult<bool> {
    if is_scalar(object) {
        return Ok(true);
    }
    let torch = torch(object.py())?;
    let types = [
        ask!(torch, dtype)?,
        ask!(torch, device)?,
        ask!(torch, Size)?,
    ];
    Ok(types.iter().any(|it| object.get_type().is(it)))
}

fn is_plain_dict(object: &Object<'_>) -> PyResult<bool> {
    static ORDERED: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let ordered = ORDERED.import(object.py(), "collections", "OrderedDict")?;
    Ok(object.is_exact_instance_of::<PyDict>() || object.get_type().is(ordered))
}

/// An object's kind, as a key for a dict. Its tensors are added to `tensors`, each once.
fn kind_of<'py>(
    object: &Object<'py>,
    tensors: &mut Vec<Object<'py>>,
    depth: usize,
) -> PyResult<Object<'py>> {
    if depth > MOST_DEPTH {
        return Err(Lost::new_err("its arguments are nested too deeply"));
    }
    let py = object.py();
    let mut kind = vec![object.get_type().into_any()];
    let tensor = Tensor(object.clone());
    if let Ok(number) = object.cast_exact::<PyFloat>() {
        // As numbers, the two zeros are equal, and a NaN is unequal to itself.
        kind.push(number.value().to_bits().into_bound_py_any(py)?);
    } else if object.is_exact_instance_of::<PyTuple>() || object.is_exact_instance_of::<PyList>() {
        for item in object.try_iter()? {
            kind.push(kind_of(&item?, tensors, depth + 1)?);
        }
    } else if is_plain_dict(object)? {
        for key in object.try_iter()? {
            let key = key?;
            let item = kind_of(&object.get_item(&key)?, tensors, depth + 1)?;
            kind.extend([key, item]);
        }
    } else if tensor.is_plain()? {
        return kind_of_tensor(tensor, tensors);
    } else if is_plain_value(object)? {
        kind.push(object.clone());
    } else {
        let name = object.get_type().name()?;
        return Err(Lost::new_err(format!("it takes a {name}")));
    }
    PyTuple::new(py, kind).map(Bound::into_any)
}

fn kind_of_tensor<'py>(
    tensor: Tensor<'py>,
    tensors: &mut Vec<Object<'py>>,
) -> PyResult<Object<'py>> {
    if !tensor.is_strided()? {
        return Err(Lost::new_err("it takes a sparse or a nested tensor"));
    }
    let place = tensors.iter().position(|other| other.is(&tensor.0));
    let place = place.unwrap_or_else(|| {
        tensors.push(tensor.0.clone());
        tensors.len() - 1
    });
    let kind = (
        place,
        ask!(tensor.0, dtype)?,
        ask!(tensor.0, device)?,
        ask!(tensor.0, requires_grad)?,
        tensor.strided()?.arrangement(),
    );
    kind.into_bound_py_any(tensor.0.py())
}

#[pyclass(frozen, get_all)]
pub struct Arguments {
    given: Py<PyAny>,
    /// The tensors among them, each once.
    tensors: Vec<Py<PyAny>>,
    /// All of them that a record depends on, but their sizes.
    kind: Py<PyAny>,
}

#[pymethods]
impl Arguments {
    /// It raises [`Lost`] at an object that has no kind.
    #[new]
    fn new(given: Object<'_>) -> PyResult<Self> {
        let mut tensors = Vec::new();
        Ok(Arguments {
            kind: kind_of(&given, &mut tensors, 0)?.unbind(),
            tensors: tensors.into_iter().map(Bound::unbind).collect(),
            given: given.unbind(),
        })
    }

    /// Whether the containers still hold what they were given with.
    fn are_unchanged(&self, py: Python<'_>) -> PyResult<bool> {
        let now = match Arguments::new(self.given.bind(py).clone()) {
            Err(error) if error.is_instance_of::<Lost>(py) => return Ok(false),
            now => now?,
        };
        let mut pairs = now.tensors.iter().zip(&self.tensors);
        Ok(now.kind.bind(py).eq(&self.kind)? && pairs.all(|(new, old)| new.is(old)))
    }
}
