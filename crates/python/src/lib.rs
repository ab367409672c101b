//! `conv_gemm._engine`: runs layers on contiguous arrays. Everything else about the package is in Python.
#![forbid(unsafe_code)]

mod options;
mod run;
mod threads;

use std::mem::replace;
use std::sync::{Mutex, PoisonError};

use conv_gemm::Error;
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

/// The engine packs fewer weights than this on the calling thread.
const MANY_WEIGHTS: usize = 1 << 13;

fn exception(error: Error) -> PyErr {
    match error {
        Error::TooLarge(message) => PyMemoryError::new_err(message),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// A layer for one type of input.
#[pyclass(frozen)]
struct Layer {
    conv: Box<dyn run::AnyConv>,
    /// The weights of one filter.
    depth: usize,
    weights: usize,
    /// The shape of the last input, which needs no new plan. Only a holder of the GIL locks it.
    last_shape: Mutex<Vec<usize>>,
}

#[pymethods]
impl Layer {
    #[new]
    fn new(input_type: &str, weight: &Bound<'_, PyUntypedArray>, options: options::Options<'_>) -> PyResult<Self> {
        let (conv, depth) = (options.layer(input_type, weight)?, weight.shape().iter().skip(1).product());
        Ok(Layer { conv, depth, weights: weight.len(), last_shape: Mutex::default() })
    }

    fn run<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        residual: Option<&Bound<'py, PyAny>>,
        out: Option<Bound<'py, PyAny>>,
        channels_last: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let shape = input.cast::<PyUntypedArray>()?.shape();
        let is_new =
            || replace(&mut *self.last_shape.lock().unwrap_or_else(PoisonError::into_inner), shape.to_vec()) != shape;
        let packs_in_pool = self.weights >= MANY_WEIGHTS && is_new();
        self.conv.call(run::Call { input, residual, out, channels_last, depth: self.depth, packs_in_pool })
    }
}

// The locks of this module are safe across a fork because only a holder of the GIL takes them.
#[pymodule(gil_used = true)]
mod _engine {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use super::Layer;
    #[pymodule_export]
    use super::threads::{get_num_threads, set_num_threads};
}
