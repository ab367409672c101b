//! Calibration for int8, of a model whose networks Python runs.

use std::sync::{Mutex, PoisonError};

use conv_gemm::{Error, Layout};
use conv_net::{Sample, Tolerance};
use numpy::{PyReadonlyArrayDyn, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::exception;

#[pyclass(frozen)]
pub struct Calibration(pub conv_net::Calibration);

#[pymethods]
impl Calibration {
    /// The calibration that [`to_bytes`](Self::to_bytes) stored, or else one that knows no layer.
    #[new]
    #[pyo3(signature = (bytes=None))]
    fn new(bytes: Option<&[u8]>) -> PyResult<Self> {
        let calibration = bytes.map(postcard::from_bytes).transpose();
        let calibration = calibration.map_err(|error| {
            PyValueError::new_err(format!("the stored calibration is damaged: {error}"))
        })?;
        Ok(Calibration(calibration.unwrap_or_default()))
    }

    fn to_bytes(&self) -> PyResult<Vec<u8>> {
        postcard::to_stdvec(&self.0).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    /// A copy of the calibration with these layers in int8 too, each with the least and the
    /// greatest of its input.
    fn with_input_ranges(&self, ranges: Vec<(String, f32, f32)>) -> PyResult<Self> {
        let mut calibration = self.0.clone();
        for (layer, low, high) in ranges {
            calibration
                .set_input_range(&layer, low, high)
                .map_err(exception)?;
        }
        Ok(Calibration(calibration))
    }

    #[getter]
    fn error(&self) -> Option<f64> {
        self.0.error()
    }
}

#[pyclass(frozen)]
#[derive(Default)]
pub struct Observations(pub Mutex<conv_net::Observations>);

/// An error of the engine, or one that Python raised while it measured.
struct Failure(PyErr);

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure(exception(error))
    }
}

#[pymethods]
impl Observations {
    #[new]
    fn new() -> Self {
        Observations::default()
    }

    fn layers(&self) -> Vec<String> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .layers()
            .map(str::to_owned)
            .collect()
    }

    /// `measure` takes a calibration and whether a few images are enough, and gives the model's
    /// deviation.
    fn choose(
        &self,
        limit: f64,
        kept_in_floats: Vec<String>,
        measure: &Bound<'_, PyAny>,
    ) -> PyResult<Calibration> {
        let tolerance = kept_in_floats
            .into_iter()
            .fold(Tolerance::new(limit), Tolerance::keep_float);
        let observations = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        let calibration = observations.choose(&tolerance, |calibration, sample| {
            let deviation =
                measure.call1((Calibration(calibration.clone()), sample == Sample::Few));
            deviation
                .and_then(|deviation| deviation.extract())
                .map_err(Failure)
        });
        calibration.map(Calibration).map_err(|Failure(error)| error)
    }
}

#[pyclass]
#[derive(Default)]
pub struct Deviation(conv_net::Deviation);

#[pymethods]
impl Deviation {
    #[new]
    fn new() -> Self {
        Deviation::default()
    }

    fn add(
        &mut self,
        output: usize,
        values: PyReadonlyArrayDyn<'_, f32>,
        right: PyReadonlyArrayDyn<'_, f32>,
    ) -> PyResult<()> {
        self.0
            .add(
                output,
                values.as_slice()?,
                right.as_slice()?,
                right.shape(),
                Layout::Nchw,
            )
            .map_err(exception)
    }

    fn worst(&self) -> f64 {
        self.0.worst()
    }
}
