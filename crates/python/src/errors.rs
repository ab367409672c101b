//! The engine's errors as Python's exceptions.

use conv_gemm::Error;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::TooLarge(message) => PyMemoryError::new_err(message),
        _ => PyValueError::new_err(error.to_string()),
    }
}
