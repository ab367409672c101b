//! Arguments and results, whose tensors may lie in tuples, lists, dicts and slices.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PySlice, PyString, PyTuple};

use super::tensor::Tensor;

type Object<'py> = Bound<'py, PyAny>;

pub fn is_scalar(object: &Object<'_>) -> bool {
    object.is_none()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyBool>()
        || object.is_exact_instance_of::<PyString>()
}

/// A copy of the containers, with `replace` applied to each item but numbers, strings and `None`.
/// A subclass of a container is an item, since it cannot be made anew.
pub fn mapped<'py>(
    object: &Object<'py>,
    replace: &mut dyn FnMut(&Object<'py>) -> PyResult<Object<'py>>,
) -> PyResult<Object<'py>> {
    let py = object.py();
    let mut each = |items: &mut dyn Iterator<Item = Object<'py>>| -> PyResult<Vec<_>> {
        items.map(|item| mapped(&item, replace)).collect()
    };
    if is_scalar(object) {
        Ok(object.clone())
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        Ok(PyTuple::new(py, each(&mut tuple.iter())?)?.into_any())
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        Ok(PyList::new(py, each(&mut list.iter())?)?.into_any())
    } else if let Ok(dict) = object.cast_exact::<PyDict>() {
        let copy = PyDict::new(py);
        for (key, item) in dict {
            copy.set_item(key, mapped(&item, replace)?)?;
        }
        Ok(copy.into_any())
    } else if object.is_instance_of::<PySlice>() {
        let mut bound = |name| mapped(&object.getattr(name)?, replace);
        let bounds = (bound("start")?, bound("stop")?, bound("step")?);
        object.get_type().call1(bounds)
    } else {
        replace(object)
    }
}

/// The tensors in nested tuples and lists, and in their subclasses.
pub fn tensors_in<'py>(object: &Object<'py>) -> PyResult<Vec<Tensor<'py>>> {
    if is_scalar(object) {
        return Ok(Vec::new());
    }
    if !(object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>()) {
        return Ok(Vec::from_iter(Tensor::of(object)?));
    }
    let mut tensors = Vec::new();
    for item in object.try_iter()? {
        tensors.extend(tensors_in(&item?)?);
    }
    Ok(tensors)
}
