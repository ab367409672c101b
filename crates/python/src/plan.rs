//! A layer that is ready for one image size, whatever its types.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use conv_gemm::{Conv, Element, Run, Slab, bf16, f16};
use numpy::PyArrayDescr;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::tensors::{Arrays, Tensors};
use crate::threads::Threads;

/// The engine packs fewer weights than this on the calling thread.
const MANY_WEIGHTS: usize = 1 << 13;

/// The start and the end of a range.
type Span = (usize, usize);

fn spans(ranges: &[Range<usize>]) -> Vec<Span> {
    ranges
        .iter()
        .map(|range| (range.start, range.end))
        .collect()
}

#[pyclass(frozen)]
pub struct Plan {
    plan: Box<dyn AnyPlan>,
    #[pyo3(get)]
    algorithm: String,
    #[pyo3(get)]
    name: String,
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
    #[pyo3(get)]
    exact_products_below: f64,
}

impl Plan {
    fn new<X: Number, Y: Number>(py: Python<'_>, plan: conv_gemm::Plan<X, Y>) -> Plan {
        Plan {
            algorithm: plan.algorithm().to_string(),
            name: plan.name().to_owned(),
            input_type: numpy::dtype::<X::Stored>(py).unbind(),
            output_type: numpy::dtype::<Y::Stored>(py).unbind(),
            input_shape: plan.input_shape(1),
            output_shape: plan.output_shape(1),
            output_size: plan.output_size().to_vec(),
            cut_steps: plan.cut_steps(),
            exact_products_below: plan.exact_products_below(),
            plan: Box::new(plan),
        }
    }
}

#[pymethods]
impl Plan {
    /// The plan of a box of the output, and the box of the input that it reads.
    fn region(&self, py: Python<'_>, output: Vec<Span>) -> PyResult<(Plan, Vec<Span>)> {
        let output: Vec<_> = output.into_iter().map(|(start, end)| start..end).collect();
        self.plan.any_region(py, &output)
    }

    /// Cuts the output of an image into boxes that take at most so many bytes with their input.
    fn boxes_within(&self, bytes: usize) -> PyResult<Vec<Vec<Span>>> {
        let slabs = self.plan.any_slabs(bytes).map_err(exception)?;
        Ok(slabs.iter().map(|slab| spans(&slab.outputs)).collect())
    }

    /// Runs on whole images.
    #[pyo3(signature = (input, output, residual=None))]
    fn run<'py>(
        &self,
        input: Bound<'py, PyAny>,
        output: Bound<'py, PyAny>,
        residual: Option<Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        self.plan.any_run(Arrays {
            input,
            output,
            residual,
        })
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
    fn any_plan(&self, py: Python<'_>, size: &[usize], weights: usize) -> PyResult<Plan>;

    fn run_on_arrays(&self, size: &[usize], weights: usize, arrays: Arrays<'_>) -> PyResult<()>;
}

/// The layer's plan for a size. Only a new one gives up the GIL.
fn plan_of<X: Number, Y: Number>(
    py: Python<'_>,
    conv: &Conv<X, Y>,
    size: &[usize],
    weights: usize,
) -> PyResult<conv_gemm::Plan<X, Y>> {
    if let Some(plan) = conv.find_plan(size) {
        return Ok(plan);
    }
    // Packing takes as many threads as the pool that it runs in has. Outside one, it would take all
    // CPUs.
    let threads = if weights >= MANY_WEIGHTS {
        Threads::pool(py)?
    } else {
        Threads::Alone
    };
    threads.run(py, |workspace| {
        conv.plan_unless(size, workspace.cancel_flag())
    })
}

impl<X: Number, Y: Number> AnyConv for Conv<X, Y> {
    fn any_plan(&self, py: Python<'_>, size: &[usize], weights: usize) -> PyResult<Plan> {
        Ok(Plan::new(py, plan_of(py, self, size, weights)?))
    }

    fn run_on_arrays(&self, size: &[usize], weights: usize, arrays: Arrays<'_>) -> PyResult<()> {
        plan_of(arrays.input.py(), self, size, weights)?.any_run(arrays)
    }
}

trait AnyPlan: Send + Sync {
    fn any_region(&self, py: Python<'_>, output: &[Range<usize>]) -> PyResult<(Plan, Vec<Span>)>;
    fn any_slabs(&self, bytes: usize) -> conv_gemm::Result<Vec<Slab>>;
    fn any_run(&self, arrays: Arrays<'_>) -> PyResult<()>;
}

impl<X: Number, Y: Number> AnyPlan for conv_gemm::Plan<X, Y> {
    fn any_region(&self, py: Python<'_>, output: &[Range<usize>]) -> PyResult<(Plan, Vec<Span>)> {
        let region = self.region(output).map_err(exception)?;
        Ok((Plan::new(py, region.plan().clone()), spans(region.input())))
    }

    fn any_slabs(&self, bytes: usize) -> conv_gemm::Result<Vec<Slab>> {
        self.slabs_within(&self.whole_images(0..1), bytes)
    }

    fn any_run(&self, mut arrays: Arrays<'_>) -> PyResult<()> {
        let py = arrays.input.py();
        let Tensors {
            input,
            output,
            residual,
        } = arrays.tensors::<X::Stored, Y::Stored>()?;
        let images = output.len() / self.output_len();
        let threads = Threads::for_work(py, (images as f64 * self.estimated_cycles()) as usize)?;
        let mut run = Run::new(cast_slice(input), cast_slice_mut(output));
        if let Some(residual) = residual {
            run = run.residual(cast_slice(residual));
        }
        threads.run(py, |workspace| self.run_with(run, workspace))
    }
}
