//! Lends the memory of NumPy's arrays to a run.
//!
//! The `numpy` crate keeps a table of the arrays that are borrowed. A child that is forked during another thread's run
//! would find that run's arrays in it forever. So the borrows only serve as a check, and end before the GIL is released.
#![allow(unsafe_code)]

use numpy::{Element, PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The arrays of a run, in any shapes.
pub struct Arrays<'py> {
    pub input: Bound<'py, PyAny>,
    pub output: Bound<'py, PyAny>,
    pub residual: Option<Bound<'py, PyAny>>,
}

pub struct Tensors<'a, X, Y> {
    pub input: &'a [X],
    pub output: &'a mut [Y],
    pub residual: Option<&'a [Y]>,
}

fn typed<'a, 'py, T: Element>(array: &'a Bound<'py, PyAny>) -> PyResult<&'a Bound<'py, PyArrayDyn<T>>> {
    let array = array.cast::<PyArrayDyn<T>>()?;
    if array.is_c_contiguous() { Ok(array) } else { Err(PyValueError::new_err("an array is not in C order")) }
}

impl Arrays<'_> {
    pub fn tensors<X: Element, Y: Element>(&mut self) -> PyResult<Tensors<'_, X, Y>> {
        let input = typed::<X>(&self.input)?;
        let output = typed::<Y>(&self.output)?;
        let residual = self.residual.as_ref().map(typed::<Y>).transpose()?;
        let _borrows =
            (input.try_readonly()?, output.try_readwrite()?, residual.map(|array| array.try_readonly()).transpose()?);
        // SAFETY: the borrows show that the output is writable and overlaps no other array, and `self` keeps all alive.
        // As with any function of NumPy that releases the GIL, it is the caller who keeps other threads away from them.
        unsafe {
            let residual = residual.map(|array| array.as_slice()).transpose()?;
            Ok(Tensors { input: input.as_slice()?, output: output.as_slice_mut()?, residual })
        }
    }
}
