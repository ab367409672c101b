//! A stretch as a network that runs on PyTorch's tensors, and gives them PyTorch's strides.

use std::sync::{Mutex, OnceLock, PoisonError};

use conv_gemm::Precision;
use conv_net::{Number, Plan, StepTime};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::calibration::{Calibration, Observations};
use super::draft::{Port, Stretch};
use super::node::in_graph;
use super::pool::TorchPool;
use super::strides::Strided;
use super::tensor::{Float, Tensor, ask};
use crate::errors::{Lost, Misfit, exception};
use crate::tensors::Addresses;
use crate::threads::Threads;

/// While a calibration is chosen, the network of the one before keeps alive what the next would
/// pack again.
const KEPT_CALIBRATIONS: usize = 2;

/// What all records of a model share.
#[derive(FromPyObject)]
pub struct Settings<'py> {
    calibration: Option<Bound<'py, Calibration>>,
    /// There are observations while a calibration looks at the layers.
    observations: Option<Bound<'py, Observations>>,
}

/// What a replay runs under.
pub struct Conditions<'py> {
    pub settings: Settings<'py>,
    /// PyTorch's threads. Without them, the package's own pool serves.
    pub pool: Option<TorchPool>,
    /// Whether a network has found its input unlike the calibration.
    pub is_unfamiliar: bool,
    /// If there is a list, each network in f32 runs a second time, and adds the times of its passes.
    pub times: Option<Vec<StepTime>>,
}

enum Typed {
    Single(conv_net::Network<f32>),
    /// A network in f64 is neither observed nor calibrated.
    Double(conv_net::Network<f64>),
}

struct Calibrated {
    calibration: Py<Calibration>,
    network: conv_net::Network<f32>,
}

pub struct Network {
    in_floats: Typed,
    /// The list ends with the latest.
    calibrated: Mutex<Vec<Calibrated>>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    real: Float,
    /// Which axes of all its tensors had size 1 in the first run, which has the record's sizes.
    unit_axes: OnceLock<Vec<u8>>,
    pub layers: usize,
}

impl Network {
    /// The stretch's results become the outputs.
    pub fn new(mut stretch: Stretch, precision: Precision) -> PyResult<Network> {
        let outputs = std::mem::take(&mut stretch.results);
        let real = stretch.real;
        let graph = stretch.graph();
        for port in &outputs {
            graph.output(in_graph(graph, port.handle.node), port.layout());
        }
        let in_floats = match real {
            Float::F64 => graph.build().map(Typed::Double),
            _ => graph
                .build()
                .map(|it| Typed::Single(it.precision(precision))),
        };
        let refused = |error| Lost::new_err(format!("the engine refuses {error}"));
        Ok(Network {
            in_floats: in_floats.map_err(refused)?,
            calibrated: Mutex::default(),
            inputs: stretch.inputs,
            outputs,
            real,
            unit_axes: OnceLock::new(),
            layers: stretch.layers,
        })
    }

    fn with_calibration(
        &self,
        in_floats: &conv_net::Network<f32>,
        calibration: Option<&Bound<'_, Calibration>>,
    ) -> PyResult<conv_net::Network<f32>> {
        let Some(calibration) = calibration else {
            return Ok(in_floats.clone());
        };
        let mut kept = self
            .calibrated
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = kept.iter().find(|it| it.calibration.is(calibration)) {
            return Ok(found.network.clone());
        }
        let network = in_floats
            .with_calibration(&calibration.get().0)
            .map_err(exception)?;
        if kept.len() == KEPT_CALIBRATIONS {
            kept.remove(0);
        }
        kept.push(Calibrated {
            calibration: calibration.clone().unbind(),
            network: network.clone(),
        });
        Ok(network)
    }

    /// A line for each pass over memory.
    pub fn describe(&self, calibration: Option<&Bound<'_, Calibration>>) -> PyResult<String> {
        Ok(match &self.in_floats {
            Typed::Single(network) => self.with_calibration(network, calibration)?.to_string(),
            Typed::Double(network) => network.to_string(),
        })
    }

    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Tensor<'py>>,
        conditions: &mut Conditions<'py>,
    ) -> PyResult<Vec<Tensor<'py>>> {
        let threads = match conditions.pool {
            Some(pool) => Threads::Torch(pool),
            None => Threads::for_work(py, usize::MAX)?,
        };
        let in_floats = match &self.in_floats {
            Typed::Single(network) => network,
            Typed::Double(network) => {
                return self.run_typed(py, network, inputs, |plan, inputs, outputs| {
                    run_plan(py, plan, inputs, outputs, &threads).map(drop)
                });
            }
        };
        let settings = &conditions.settings;
        let calibration = settings.calibration.as_ref();
        let calibration = calibration.filter(|_| !conditions.is_unfamiliar);
        let network = self.with_calibration(in_floats, calibration)?;
        self.run_typed(py, &network, inputs, |plan, inputs, outputs| {
            if let Some(observations) = &settings.observations {
                return observe(py, plan, inputs, outputs, observations.get());
            }
            let is_familiar = run_plan(py, plan, inputs, outputs, &threads)?;
            conditions.is_unfamiliar |= !is_familiar;
            if let Some(times) = &mut conditions.times {
                times.extend(threads.run(py, |it| plan.profile(inputs, outputs, it))?);
            }
            Ok(())
        })
    }

    /// Lends `work` the memory of the inputs and of new outputs, and gives those.
    fn run_typed<'py, T: Number>(
        &self,
        py: Python<'py>,
        network: &conv_net::Network<T>,
        inputs: Vec<Tensor<'py>>,
        work: impl FnOnce(&Plan<T>, &[&[T]], &mut [&mut [T]]) -> PyResult<()>,
    ) -> PyResult<Vec<Tensor<'py>>> {
        let mut shapes = Vec::with_capacity(inputs.len());
        let mut dense_inputs = Vec::with_capacity(inputs.len());
        for (port, x) in self.inputs.iter().zip(inputs) {
            let strided = x.strided()?;
            if !(strided.is_laid_out_like(&port.value.strided) && x.is_cpu()?) {
                return Err(Misfit::new_err("the strides of a tensor have changed"));
            }
            let order = port.order();
            shapes.push(Vec::from_iter(
                order.iter().map(|&axis| strided.shape[axis]),
            ));
            let is_ready = strided.is_dense_in(&order)
                && x.float()? == Some(self.real)
                && !ask!(x.0, is_neg())?.is_truthy()?
                && address(&x)?.is_multiple_of(align_of::<T>());
            dense_inputs.push(if is_ready {
                x
            } else {
                Tensor(ask!(x.0, permute)?.call1((order,))?).dense_copy(self.real)?
            });
        }

        let plan = self.plan(py, network, &shapes)?;
        let outputs: Vec<Output<'py>> = self
            .outputs
            .iter()
            .zip(plan.output_shapes())
            .map(|(port, sizes)| Output::new(py, port, sizes, self.real))
            .collect::<PyResult<_>>()?;
        let addresses = Addresses {
            inputs: dense_inputs.iter().map(address).collect::<PyResult<_>>()?,
            outputs: outputs
                .iter()
                .map(|y| address(&y.written))
                .collect::<PyResult<_>>()?,
        };
        addresses.lend(&shapes, plan.output_shapes(), |inputs, outputs| {
            work(&plan, inputs, outputs)
        })?;
        outputs.into_iter().map(Output::finish).collect()
    }

    fn plan<T: Number>(
        &self,
        py: Python<'_>,
        network: &conv_net::Network<T>,
        shapes: &[Vec<usize>],
    ) -> PyResult<Plan<T>> {
        let shapes: Vec<&[usize]> = shapes.iter().map(Vec::as_slice).collect();
        let plan = match network.find_plan(&shapes) {
            Some(plan) => plan,
            // Packing takes as many threads as the pool that it runs in has. Outside one, it would
            // start rayon's own.
            None => Threads::pool(py)?
                .run(py, |it| network.plan_unless(&shapes, it.cancel_flag()))
                .map_err(|error| {
                    if !error.is_instance_of::<PyValueError>(py) {
                        return error;
                    }
                    Misfit::new_err(format!("the engine refuses {}", error.value(py)))
                })?,
        };
        // PyTorch lays out a result by which axes have size 1.
        if self.unit_axes.get_or_init(|| plan.unit_axes().to_vec()) != plan.unit_axes() {
            return Err(Misfit::new_err("other axes have size 1"));
        }
        Ok(plan)
    }
}

fn address(tensor: &Tensor<'_>) -> PyResult<usize> {
    ask!(tensor.0, data_ptr())?.extract()
}

/// A new output of a network.
struct Output<'py> {
    /// The tensor that the network writes to.
    written: Tensor<'py>,
    /// The tensor with PyTorch's strides and type, if that has to be another.
    converted: Option<Tensor<'py>>,
}

impl<'py> Output<'py> {
    /// `sizes` are in the order of the port's layout.
    fn new(py: Python<'py>, port: &Port, sizes: &[usize], real: Float) -> PyResult<Self> {
        let order = port.order();
        if sizes.len() != order.len() || port.value.strided.shape.len() != order.len() {
            return Err(Misfit::new_err("a result has another rank"));
        }
        let mut shape = vec![0; order.len()];
        for (&axis, &size) in order.iter().zip(sizes) {
            shape[axis] = size;
        }
        let wanted = Strided::dense(shape.clone(), &port.value.strided.order());
        let float = port.value.float.unwrap_or(real);
        let result = Tensor::empty(py, &wanted, float)?;
        if float == real && wanted.is_dense_in(&order) {
            return Ok(Output {
                written: result,
                converted: None,
            });
        }
        Ok(Output {
            written: Tensor::empty(py, &Strided::dense(shape, &order), real)?,
            converted: Some(result),
        })
    }

    fn finish(self) -> PyResult<Tensor<'py>> {
        match self.converted {
            Some(result) => ask!(result.0, copy_)?.call1((self.written.0,)).map(Tensor),
            None => Ok(self.written),
        }
    }
}

/// Runs a plan, and tells whether all images were like the calibration.
fn run_plan<T: Number>(
    py: Python<'_>,
    plan: &Plan<T>,
    inputs: &[&[T]],
    outputs: &mut [&mut [T]],
    threads: &Threads,
) -> PyResult<bool> {
    if threads.run(py, |it| plan.run_if_familiar(inputs, outputs, it))? {
        return Ok(true);
    }
    // Running in floats after all may have to pack weights, and so takes the package's own pool.
    let report = Threads::pool(py)?.run(py, |it| plan.run_into(inputs, outputs, it))?;
    Ok(report.unfamiliar_images == 0)
}

/// Observing may have to pack weights, and so takes the package's own pool.
fn observe(
    py: Python<'_>,
    plan: &Plan<f32>,
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
    observations: &Observations,
) -> PyResult<()> {
    Threads::pool(py)?.run(py, |workspace| {
        let mut observations = observations
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        plan.observe(inputs, outputs, &mut observations, workspace)
    })
}
