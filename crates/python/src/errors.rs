//! The engine's errors as Python's exceptions.

use conv_gemm::Error;
use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyMemoryError, PyValueError};
use pyo3::prelude::*;

create_exception!(
    conv_gemm._engine,
    Lost,
    PyException,
    "A replay of a module's call would lose something, which the message names."
);
create_exception!(
    conv_gemm._engine,
    Misfit,
    PyException,
    "The tensors are not what a record was made for."
);

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::TooLarge(message) => PyMemoryError::new_err(message),
        _ => PyValueError::new_err(error.to_string()),
    }
}
