//! A layer for one type of input.

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::options::Options;
use crate::plan::{AnyConv, Plan};

#[pyclass(frozen)]
pub struct Layer {
    pub conv: Box<dyn AnyConv>,
    weight_shape: Vec<usize>,
}

#[pymethods]
impl Layer {
    /// `input_type` is NumPy's letter for it. That of uint16 stands for bfloat16, which NumPy lacks.
    #[new]
    fn new(input_type: char, weight: &Bound<'_, PyUntypedArray>, options: Options<'_>) -> PyResult<Self> {
        Ok(Layer { conv: options.layer(input_type, weight)?, weight_shape: weight.shape().to_vec() })
    }

    fn plan(&self, py: Python<'_>, size: Vec<usize>) -> PyResult<Plan> {
        self.conv.any_plan(py, &size, &self.weight_shape)
    }
}
