//! A layer for one type of input.

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::options::Options;
use crate::plan::{AnyConv, Plan};
use crate::tensors::Arrays;

#[pyclass(frozen)]
pub struct Layer {
    conv: Box<dyn AnyConv>,
    /// The number of weights.
    weights: usize,
}

#[pymethods]
impl Layer {
    /// `input_type` is NumPy's letter for the type. The letter of uint16 stands for bfloat16, which
    /// NumPy lacks.
    #[new]
    fn new(
        input_type: char,
        weight: &Bound<'_, PyUntypedArray>,
        options: Options<'_>,
    ) -> PyResult<Self> {
        Ok(Layer {
            conv: options.layer(input_type, weight)?,
            weights: weight.len(),
        })
    }

    fn plan(&self, py: Python<'_>, size: Vec<usize>) -> PyResult<Plan> {
        self.conv.any_plan(py, &size, self.weights)
    }

    /// Runs the plan for a size on whole images.
    fn run<'py>(
        &self,
        size: Vec<usize>,
        input: Bound<'py, PyAny>,
        output: Bound<'py, PyAny>,
    ) -> PyResult<()> {
        self.conv.run_on_arrays(
            &size,
            self.weights,
            Arrays {
                input,
                output,
                residual: None,
            },
        )
    }
}
