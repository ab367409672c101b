//! A network that runs on the memory of PyTorch's tensors.

use std::sync::PoisonError;

use conv_net::{Number, Plan};
use pyo3::prelude::*;

use crate::calibration::{Calibration, Observations};
use crate::errors::exception;
use crate::graph::{Node, Output, graph};
use crate::tensors::Addresses;
use crate::threads::Threads;
use crate::torch_pool::TorchPool;

enum Typed {
    Single(conv_net::Network<f32>),
    Double(conv_net::Network<f64>),
}

/// Evaluates `$body` with `$network` naming the network, whichever its type.
macro_rules! typed {
    ($self:expr, $network:ident => $body:expr) => {
        match &$self.network {
            Typed::Single($network) => $body,
            Typed::Double($network) => $body,
        }
    };
}

#[pyclass(frozen)]
pub struct Network {
    network: Typed,
    /// PyTorch's threads. Without them, the package's own pool serves.
    pool: Option<TorchPool>,
}

type Shapes = Vec<Vec<usize>>;

fn plan<T: Number>(
    py: Python<'_>,
    network: &conv_net::Network<T>,
    shapes: &Shapes,
) -> PyResult<Plan<T>> {
    let shapes: Vec<&[usize]> = shapes.iter().map(Vec::as_slice).collect();
    match network.find_plan(&shapes) {
        Some(plan) => Ok(plan),
        // Packing takes as many threads as the pool that it runs in has. Outside one, it would
        // start rayon's own.
        None => Threads::pool(py)?.run(py, |workspace| {
            network.plan_unless(&shapes, workspace.cancel_flag())
        }),
    }
}

#[pymethods]
impl Network {
    #[new]
    fn new(
        nodes: Vec<Node<'_>>,
        outputs: Vec<Output>,
        in_f64: bool,
        precision: &str,
        pool: Option<TorchPool>,
    ) -> PyResult<Self> {
        let graph = graph(&nodes, &outputs)?;
        let precision = precision.parse().map_err(exception)?;
        let network = if in_f64 {
            graph.build().map(Typed::Double)
        } else {
            graph
                .build()
                .map(|network| Typed::Single(network.precision(precision)))
        };
        Ok(Network {
            network: network.map_err(exception)?,
            pool,
        })
    }

    /// A network in f64 stays as it is.
    fn with_calibration(&self, calibration: &Calibration) -> PyResult<Network> {
        let network = match &self.network {
            Typed::Single(network) => Typed::Single(
                network
                    .with_calibration(&calibration.0)
                    .map_err(exception)?,
            ),
            Typed::Double(network) => Typed::Double(network.clone()),
        };
        Ok(Network {
            network,
            pool: self.pool,
        })
    }

    /// The shapes of the outputs, and which axes of all its tensors have size 1.
    fn plan(&self, py: Python<'_>, shapes: Shapes) -> PyResult<(Shapes, Vec<u8>)> {
        typed!(self, network => plan(py, network, &shapes).map(|plan| (plan.output_shapes().to_vec(), plan.unit_axes().to_vec())))
    }

    /// Runs on the tensors at these addresses, and tells how many images were unlike the
    /// calibration.
    fn run(
        &self,
        py: Python<'_>,
        shapes: Shapes,
        addresses: Addresses,
        observations: Option<&Observations>,
    ) -> PyResult<usize> {
        typed!(self, network => {
            let plan = plan(py, network, &shapes)?;
            addresses.lend(&shapes, plan.output_shapes(), |inputs, outputs| self.run_plan(py, &plan, inputs, outputs, observations))
        })
    }

    /// Runs as [`run`](Self::run) does, and gives each pass with its seconds.
    fn profile(
        &self,
        py: Python<'_>,
        shapes: Shapes,
        addresses: Addresses,
    ) -> PyResult<Vec<(String, f64)>> {
        let times = typed!(self, network => {
            let plan = plan(py, network, &shapes)?;
            let threads = self.threads(py)?;
            addresses.lend(&shapes, plan.output_shapes(), |inputs, outputs| threads.run(py, |workspace| plan.profile(inputs, outputs, workspace)))?
        });
        Ok(times
            .into_iter()
            .map(|step| (step.description, step.time.as_secs_f64()))
            .collect())
    }

    fn __str__(&self) -> String {
        typed!(self, network => network.to_string())
    }
}

impl Network {
    fn threads(&self, py: Python<'_>) -> PyResult<Threads> {
        self.pool.map_or_else(
            || Threads::for_work(py, usize::MAX),
            |pool| Ok(Threads::Torch(pool)),
        )
    }

    fn run_plan<T: Number>(
        &self,
        py: Python<'_>,
        plan: &Plan<T>,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
        observations: Option<&Observations>,
    ) -> PyResult<usize> {
        // Observing, and running in floats after all, may have to pack weights, and so take the
        // package's own pool.
        if let Some(observations) =
            observations.filter(|_| matches!(self.network, Typed::Single(_)))
        {
            return Threads::pool(py)?.run(py, |workspace| {
                let mut observations = observations
                    .0
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                plan.observe(inputs, outputs, &mut observations, workspace)
                    .map(|()| 0)
            });
        }
        if self.threads(py)?.run(py, |workspace| {
            plan.run_if_familiar(inputs, outputs, workspace)
        })? {
            return Ok(0);
        }
        Ok(Threads::pool(py)?
            .run(py, |workspace| plan.run_into(inputs, outputs, workspace))?
            .unfamiliar_images)
    }
}
