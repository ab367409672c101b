//! One call of a layer.

use conv_gemm::{Conv, Element, Run};
use numpy::{PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::exception;
use crate::threads::Threads;

/// What reading the input and storing an output are worth, in multiply-adds.
const WORK_OF_AN_OUTPUT: usize = 40;
/// The multiply-adds of a thread between two looks for Ctrl-C.
const WORK_OF_A_STEP: usize = 4_000_000_000;

/// The arrays are contiguous and aligned, and `out` overlaps no other.
pub struct Call<'a, 'py> {
    pub input: &'a Bound<'py, PyAny>,
    pub residual: Option<&'a Bound<'py, PyAny>>,
    pub out: Option<Bound<'py, PyAny>>,
    pub channels_last: bool,
    pub depth: usize,
    /// Whether it may have to pack many weights, which takes as many threads as the pool that it runs in has.
    pub packs_in_pool: bool,
}

pub trait AnyConv: Send + Sync {
    fn call<'py>(&self, call: Call<'_, 'py>) -> PyResult<Bound<'py, PyAny>>;
}

impl<X: Element + numpy::Element, Y: Element + numpy::Element> AnyConv for Conv<X, Y> {
    fn call<'py>(
        &self,
        Call { input, residual, out, channels_last, depth, packs_in_pool }: Call<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, input) = (input.py(), input.cast::<PyArrayDyn<X>>()?.try_readonly()?);
        let (batch, size) = match input.shape() {
            [batch, size @ .., _] if channels_last => (*batch, size),
            [batch, _, size @ ..] => (*batch, size),
            shape => return Err(PyValueError::new_err(format!("the input of shape {shape:?} has too few axes"))),
        };
        let pool = packs_in_pool.then(|| Threads::pool(py)).transpose()?;
        let plan = || self.kept_plan(size);
        let plan = py.detach(|| pool.map_or_else(plan, |pool| pool.run(|_| plan()))).map_err(exception)?;
        let (wanted, shape) = (plan.input_shape(batch), plan.output_shape(batch));
        if input.shape() != wanted {
            let message =
                format!("the input has shape {:?}, but the channels of the weights need {wanted:?}", input.shape());
            return Err(PyValueError::new_err(message));
        }
        let residual = residual
            .map(|residual| like_output::<Y>("the residual", residual, &shape)?.try_readonly().map_err(PyErr::from))
            .transpose()?;
        let out = out.map_or_else(|| empty::<Y>(py, &shape), Ok)?;
        let mut output = like_output::<Y>("out", &out, &shape)?.try_readwrite()?;

        let (input, output, residual) =
            (input.as_slice()?, output.as_slice_mut()?, residual.as_ref().map(|array| array.as_slice()).transpose()?);
        let work = plan.output_len().saturating_mul(depth + WORK_OF_AN_OUTPUT);
        let threads = Threads::for_work(py, work.saturating_mul(batch))?;
        let step = (WORK_OF_A_STEP / work).max(1).saturating_mul(threads.count());
        for first in (0..batch).step_by(step) {
            let span = |len: usize| first * len..batch.min(first + step) * len;
            let run = Run::new(&input[span(plan.input_len())], &mut output[span(plan.output_len())]);
            let run = residual.into_iter().fold(run, |run, residual| run.residual(&residual[span(plan.output_len())]));
            py.detach(|| threads.run(|workspace| plan.run_with(run, workspace))).map_err(exception)?;
            py.check_signals()?;
        }
        Ok(out)
    }
}

fn like_output<'a, 'py, Y: numpy::Element>(
    name: &str,
    array: &'a Bound<'py, PyAny>,
    shape: &[usize],
) -> PyResult<&'a Bound<'py, PyArrayDyn<Y>>> {
    let Ok(array) = array.cast::<PyArrayDyn<Y>>() else {
        let (found, wanted) = (array.getattr("dtype")?, numpy::dtype::<Y>(array.py()));
        return Err(PyTypeError::new_err(format!("{name} has type {found}, but the output has {wanted}")));
    };
    match array.shape() {
        found if found == shape => Ok(array),
        found => Err(PyValueError::new_err(format!("{name} has shape {found:?}, but the output has {shape:?}"))),
    }
}

/// Through Python, since the `numpy` crate panics where memory runs out.
fn empty<'py, Y: numpy::Element>(py: Python<'py>, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    EMPTY.import(py, "numpy", "empty")?.call1((shape, numpy::dtype::<Y>(py)))
}
