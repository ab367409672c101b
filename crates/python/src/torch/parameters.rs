//! Binds the arguments of a call to the parameters of its function.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::tensor::Tensor;

/// Why the engine does not take a call.
pub enum Refusal {
    /// The call stays in PyTorch, for this reason.
    Left(String),
    /// Python has raised an exception, most likely at an argument of an unexpected type.
    Raised(PyErr),
}

pub type Read<T> = Result<T, Refusal>;

pub const UNKNOWN_OPTIONS: &str = "the engine lacks its options";

impl From<PyErr> for Refusal {
    fn from(error: PyErr) -> Refusal {
        Refusal::Raised(error)
    }
}

pub fn left<T>(reason: impl Into<String>) -> Read<T> {
    Err(Refusal::Left(reason.into()))
}

/// A number that is no tensor.
#[derive(Clone, Copy)]
pub struct Number(pub f64);

impl<'py> FromPyObject<'_, 'py> for Number {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match Tensor::of(&object)? {
            Some(_) => Err(pyo3::exceptions::PyTypeError::new_err("expected a number")),
            None => object.extract().map(Number),
        }
    }
}

/// A tuple or a list, or one item in place of it.
pub struct Several<T>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Several<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>() {
            object.extract().map(Several)
        } else {
            Ok(Several(vec![object.extract().map_err(Into::into)?]))
        }
    }
}

/// The arguments of a call. They are taken one by one, in the order of the function's parameters.
pub struct Parameters<'py> {
    pub args: Bound<'py, PyTuple>,
    pub kwargs: Bound<'py, PyDict>,
    /// How many of `args` have been taken.
    positions: usize,
    /// How many of `kwargs` have been taken.
    keywords: usize,
}

fn unless_none<'py, T: FromPyObjectOwned<'py>>(
    argument: Option<Bound<'py, PyAny>>,
) -> Read<Option<T>> {
    let argument = argument.filter(|argument| !argument.is_none());
    let extracted = argument.map(|argument| argument.extract::<T>().map_err(Into::<PyErr>::into));
    Ok(extracted.transpose()?)
}

impl<'py> Parameters<'py> {
    pub fn new(args: Bound<'py, PyTuple>, kwargs: Bound<'py, PyDict>) -> Self {
        Parameters {
            args,
            kwargs,
            positions: 0,
            keywords: 0,
        }
    }

    /// A parameter that has no position. `None` if it is missing or `None`.
    pub fn keyword<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> Read<Option<T>> {
        let argument = self.kwargs.get_item(name)?;
        self.keywords += usize::from(argument.is_some());
        unless_none(argument)
    }

    /// The next parameter. `None` if it is missing or `None`.
    pub fn optional<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> Read<Option<T>> {
        if self.positions == self.args.len() {
            return self.keyword(name);
        }
        self.positions += 1;
        unless_none(Some(self.args.get_item(self.positions - 1)?))
    }

    pub fn required<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> Read<T> {
        self.optional(name)?
            .map_or_else(|| left(UNKNOWN_OPTIONS), Ok)
    }

    pub fn number(&mut self, name: &str, default: f64) -> Read<f64> {
        Ok(self.optional(name)?.map_or(default, |Number(value)| value))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Read<bool> {
        let argument: Option<Bound<'py, PyAny>> = self.optional(name)?;
        Ok(argument.map_or(Ok(default), |argument| argument.is_truthy())?)
    }

    /// One size for all axes, or one for each.
    pub fn sizes(&mut self, name: &str, default: &[usize]) -> Read<Vec<usize>> {
        let sizes = self.optional::<Several<usize>>(name)?;
        let sizes = sizes.filter(|Several(sizes)| !sizes.is_empty());
        Ok(sizes.map_or_else(|| default.to_vec(), |Several(sizes)| sizes))
    }

    /// Refuses a call with an argument that has not been taken, and so would be ignored.
    pub fn finish(&self) -> Read<()> {
        if self.positions < self.args.len() || self.keywords < self.kwargs.len() {
            return left(UNKNOWN_OPTIONS);
        }
        Ok(())
    }
}
