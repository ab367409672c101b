//! A layer that is ready for one image size, whatever its types.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use conv_gemm::{Algorithm, Conv, Element, Run, Workspace, bf16, f16};
use numpy::PyArrayDescr;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::tensors::{Arrays, LayerBytes, Tensors};
use crate::threads::Threads;

/// The engine packs fewer weights than this on the calling thread.
const MANY_WEIGHTS: usize = 1 << 13;

// *Work* is a generous estimate of time, in the multiply-adds of plain sums.
/// Reading the input and storing an output.
const WORK_OF_AN_OUTPUT: usize = 40;
/// The transforms of one channel, for each output.
const WORK_OF_TRANSFORMS: usize = 500;
/// An FFT takes a long filter in pieces, so its work grows with the weights too: this many of them count as one.
const GAIN_OF_AN_FFT: usize = 100;

/// The start and the end of a range.
type Span = (usize, usize);

#[pyclass(frozen)]
pub struct Plan {
    plan: Box<dyn AnyPlan>,
    output_work: usize,
    /// That of one image.
    #[pyo3(get)]
    work: usize,
    #[pyo3(get)]
    algorithm: String,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    weight_bytes: usize,
    #[pyo3(get)]
    input_type: Py<PyArrayDescr>,
    #[pyo3(get)]
    output_type: Py<PyArrayDescr>,
    /// The shapes of a batch of one image.
    #[pyo3(get)]
    input_shape: Vec<usize>,
    #[pyo3(get)]
    output_shape: Vec<usize>,
    #[pyo3(get)]
    output_size: Vec<usize>,
    #[pyo3(get)]
    cut_steps: Vec<usize>,
}

impl Plan {
    fn new<X: Number, Y: Number>(py: Python<'_>, plan: conv_gemm::Plan<X, Y>, output_work: usize) -> Plan {
        Plan {
            output_work,
            work: plan.output_len().saturating_mul(output_work),
            algorithm: plan.algorithm().to_string(),
            name: plan.name().to_owned(),
            weight_bytes: plan.weight_bytes(),
            input_type: numpy::dtype::<X::Stored>(py).unbind(),
            output_type: numpy::dtype::<Y::Stored>(py).unbind(),
            input_shape: plan.input_shape(1),
            output_shape: plan.output_shape(1),
            output_size: plan.output_size().to_vec(),
            cut_steps: plan.cut_steps(),
            plan: Box::new(plan),
        }
    }
}

#[pymethods]
impl Plan {
    /// The plan of a box of the output, and the box of the input that it reads.
    fn region(&self, py: Python<'_>, output: Vec<Span>) -> PyResult<(Plan, Vec<Span>)> {
        let output: Vec<_> = output.into_iter().map(|(start, end)| start..end).collect();
        self.plan.any_region(py, &output, self.output_work)
    }

    /// Runs on whole images, or on a slab of one.
    #[pyo3(signature = (input, output, residual=None, slab=None))]
    fn run<'py>(
        &self,
        input: Bound<'py, PyAny>,
        output: Bound<'py, PyAny>,
        residual: Option<Bound<'py, PyAny>>,
        slab: Option<Span>,
    ) -> PyResult<()> {
        self.plan.any_run(Arrays { input, output, residual }, slab.map(|(start, end)| start..end), self.output_work)
    }
}

/// An element of the engine, and the one of NumPy that holds its bits.
pub trait Number: Element {
    type Stored: numpy::Element + Pod;
}

macro_rules! numbers {
    ($($type:ty: $stored:ty),*) => {$(
        impl Number for $type {
            type Stored = $stored;
        }
    )*};
}

numbers!(f64: f64, f32: f32, f16: f16, bf16: u16, i32: i32, u8: u8, i8: i8);

pub trait AnyConv: Send + Sync {
    fn any_plan(&self, py: Python<'_>, size: &[usize], weight_shape: &[usize]) -> PyResult<Plan>;

    /// It asks the layer for its plan each time, so that the layer alone decides which packings stay.
    fn run_on_bytes(&self, size: &[usize], bytes: LayerBytes<'_>, workspace: &mut Workspace) -> conv_gemm::Result<()>;
}

impl<X: Number, Y: Number> AnyConv for Conv<X, Y> {
    fn any_plan(&self, py: Python<'_>, size: &[usize], weight_shape: &[usize]) -> PyResult<Plan> {
        // Packing takes as many threads as the pool that it runs in has. Outside one, it would start rayon's own.
        let packs_in_pool = weight_shape.iter().product::<usize>() >= MANY_WEIGHTS;
        let threads = if packs_in_pool { Threads::pool(py)? } else { Threads::Alone };
        let plan = py.detach(|| threads.run(|_| self.kept_plan(size))).map_err(exception)?;
        let terms: usize = weight_shape[1..].iter().product();
        let sum_work = match plan.algorithm() {
            Algorithm::Fft => terms.min(WORK_OF_TRANSFORMS * weight_shape[1] + terms / GAIN_OF_AN_FFT),
            // A filter that runs as one pass for each axis keeps only the weights of those.
            _ => terms.min(plan.weight_bytes() / weight_shape[0]),
        };
        Ok(Plan::new(py, plan, WORK_OF_AN_OUTPUT + sum_work))
    }

    fn run_on_bytes(&self, size: &[usize], bytes: LayerBytes<'_>, workspace: &mut Workspace) -> conv_gemm::Result<()> {
        let LayerBytes { tensors: Tensors { input, output, residual }, accumulates, channels: [from, to] } = bytes;
        let run = Run::new(cast_slice(input), cast_slice_mut(output));
        let run =
            if accumulates { run.accumulate() } else { residual.map(cast_slice).into_iter().fold(run, Run::residual) };
        self.kept_plan(size)?.run_with(run.input_channels(from.0, from.1).output_channels(to.0, to.1), workspace)
    }
}

trait AnyPlan: Send + Sync {
    fn any_region(&self, py: Python<'_>, output: &[Range<usize>], output_work: usize) -> PyResult<(Plan, Vec<Span>)>;
    fn any_run(&self, arrays: Arrays<'_>, slab: Option<Range<usize>>, output_work: usize) -> PyResult<()>;
}

impl<X: Number, Y: Number> AnyPlan for conv_gemm::Plan<X, Y> {
    fn any_region(&self, py: Python<'_>, output: &[Range<usize>], output_work: usize) -> PyResult<(Plan, Vec<Span>)> {
        let region = self.region(output).map_err(exception)?;
        let input = region.input().iter().map(|range| (range.start, range.end)).collect();
        Ok((Plan::new(py, region.plan().clone(), output_work), input))
    }

    fn any_run(&self, mut arrays: Arrays<'_>, slab: Option<Range<usize>>, output_work: usize) -> PyResult<()> {
        let py = arrays.input.py();
        let Tensors { input, output, residual } = arrays.tensors::<X::Stored, Y::Stored>()?;
        let threads = Threads::for_work(py, output.len().saturating_mul(output_work))?;
        let run = Run::new(cast_slice(input), cast_slice_mut(output));
        let run = residual.map(cast_slice).into_iter().fold(run, Run::residual);
        let outcome = py.detach(|| {
            threads.run(|workspace| match slab {
                Some(slab) => self.run_slab(slab, run, workspace),
                None => self.run_with(run, workspace),
            })
        });
        outcome.map_err(exception)
    }
}
