//! `conv_gemm._engine`: runs layers on contiguous arrays. Everything else about the package is in Python.
#![forbid(unsafe_code)]

mod options;
mod run;
mod threads;

use conv_gemm::Error;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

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
}

#[pymethods]
impl Layer {
    #[new]
    fn new(
        input_type: &str,
        weight: &Bound<'_, numpy::PyUntypedArray>,
        options: options::Options<'_>,
    ) -> PyResult<Self> {
        use numpy::PyUntypedArrayMethods;
        Ok(Layer { conv: options.layer(input_type, weight)?, depth: weight.shape().iter().skip(1).product() })
    }

    fn run<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        residual: Option<&Bound<'py, PyAny>>,
        out: Option<Bound<'py, PyAny>>,
        channels_last: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.conv.call(run::Call { input, residual, out, channels_last, depth: self.depth })
    }
}

#[pymodule]
mod _engine {
    #[pymodule_export]
    use super::Layer;
    #[pymodule_export]
    use super::threads::{get_num_threads, set_num_threads};
}
