use std::fmt::{self, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use conv_gemm::{Cancel, Precision, Result, Workspace};
use conv_pack::{Format, ensure, zeros};

use super::kept::{Core, Purpose};
use super::plan::{Number, Plan};
use crate::graph::node::Nodes;
use crate::int8::calibration::Calibration;
use crate::passes::fuse;

/// A whole network, for tensors of type `T` and inputs of any batch and size.
/// [`Graph::build`](crate::Graph::build) makes one.
///
/// A network is cheap to clone, and may run on many threads at once. An image gives the same bits
/// whatever the threads, the batch and its place in the batch. Printing it shows what is fused.
#[derive(Clone)]
pub struct Network<T = f32> {
    pub(super) core: Arc<Core>,
    element: PhantomData<fn(T) -> T>,
}

/// An input of a network.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a, T = f32> {
    /// The elements, without gaps.
    pub values: &'a [T],
    /// The batch, the channels and the spatial axes, in the order of the input's layout.
    pub shape: &'a [usize],
}

impl<'a, T> Input<'a, T> {
    /// The lengths are checked when it is used.
    pub fn new(values: &'a [T], shape: &'a [usize]) -> Self {
        Input { values, shape }
    }
}

/// An output of a network.
#[derive(Clone, Debug, PartialEq)]
pub struct Output<T = f32> {
    /// The elements, without gaps.
    pub values: Vec<T>,
    /// The batch, the channels and the spatial axes, in the order of the output's layout.
    pub shape: Vec<usize>,
}

impl<T: Number> Network<T> {
    pub(super) fn of(graph: Nodes) -> Result<Self> {
        Ok(Network {
            core: Arc::new(Core::new(graph, T::FORMAT)?),
            element: PhantomData,
        })
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut Core)) -> Self {
        let mut core = Core::clone(&self.core);
        change(&mut core);
        Network {
            core: Arc::new(core),
            element: PhantomData,
        }
    }

    /// A copy of this network with each operator as a pass of its own, to see what fusing gains or
    /// changes.
    #[must_use]
    pub fn unfused(&self) -> Self {
        self.with(|core| core.fuses = false)
    }

    /// A copy of this network with [`Precision::Fast`] allowed in all its layers of floats that are
    /// not strict, or with each layer's own precision again. A network in f64 is not changed.
    #[must_use]
    pub fn precision(&self, precision: Precision) -> Self {
        self.with(|core| core.precision = precision)
    }

    /// A copy of this network with the layers that a calibration has chosen in int8.
    ///
    /// # Errors
    /// The network is in f64.
    pub fn with_calibration(&self, calibration: &Calibration) -> Result<Self> {
        ensure!(
            T::FORMAT != Format::F64,
            "a network in f64 cannot be calibrated"
        );
        Ok(self.with(|core| core.calibration = Some(calibration.clone())))
    }

    /// The calibration that the network runs under, if it has one.
    pub fn calibration(&self) -> Option<&Calibration> {
        self.core.calibration.as_ref()
    }

    /// Runs the network, and gives its outputs in new vectors.
    ///
    /// # Errors
    /// It fails where [`plan`](Self::plan) or [`Plan::run_into`] does, or if the outputs cannot be
    /// allocated.
    pub fn run(
        &self,
        inputs: &[Input<'_, T>],
        workspace: &mut Workspace,
    ) -> Result<Vec<Output<T>>> {
        let shapes: Vec<&[usize]> = inputs.iter().map(|input| input.shape).collect();
        let plan = self.plan_unless(&shapes, workspace.cancel_flag())?;
        let new = |shape: &Vec<usize>| {
            Ok(Output {
                values: zeros(shape.iter().product())?,
                shape: shape.clone(),
            })
        };
        let mut outputs = plan
            .output_shapes()
            .iter()
            .map(new)
            .collect::<Result<Vec<_>>>()?;
        let inputs: Vec<&[T]> = inputs.iter().map(|input| input.values).collect();
        let mut targets: Vec<&mut [T]> = outputs
            .iter_mut()
            .map(|output| &mut output.values[..])
            .collect();
        plan.run_into(&inputs, &mut targets, workspace)?;
        Ok(outputs)
    }

    /// Checks the network for inputs of these shapes, plans its layers and lays out its memory. The
    /// network keeps its last few plans, and its layers keep their packed weights, so only the
    /// first plan takes long.
    ///
    /// # Errors
    /// A shape does not fit, or a layer cannot be planned. The message names the node.
    pub fn plan(&self, shapes: &[&[usize]]) -> Result<Plan<T>> {
        self.plan_unless(shapes, &Cancel::new())
    }

    /// [`plan`](Self::plan) with a flag that ends the packing early.
    ///
    /// # Errors
    /// It fails where [`plan`](Self::plan) does, or if the flag was set.
    pub fn plan_unless(&self, shapes: &[&[usize]], cancel: &Cancel) -> Result<Plan<T>> {
        Ok(Plan::new(
            self.core.clone(),
            self.core.schedule(Purpose::Usual, shapes, cancel)?,
        ))
    }

    /// The plan that is kept for these shapes, if there is one. This never plans, and so is always
    /// quick.
    pub fn find_plan(&self, shapes: &[&[usize]]) -> Option<Plan<T>> {
        Some(Plan::new(
            self.core.clone(),
            self.core.find(Purpose::Usual, shapes)?,
        ))
    }
}

impl Core {
    /// The name of a step that stands for these nodes, their operators, and a layer's type.
    pub fn describe(&self, nodes: &[usize]) -> String {
        let graph = &self.graph;
        let Some(&first) = nodes.first() else {
            return "a conversion, a copy, or the sums of a norm".to_owned();
        };
        let layer_node = graph.layer_node(nodes);
        let titles: Vec<&str> = nodes
            .iter()
            .map(|&node| &graph.nodes[node].title[..])
            .collect();
        let mut line = format!(
            "{}: {}",
            graph.name(layer_node.unwrap_or(first)),
            titles.join(" + ")
        );
        if let Some(layer) = layer_node.and_then(|node| graph.nodes[node].op.layer())
            && let Some(calibration) = &self.calibration
        {
            line += ", ";
            calibration
                .describe(&graph.layer_name(layer), &mut line)
                .expect("a string takes all");
        }
        line
    }
}

/// A line for each pass over memory. A sum is shown as fused even if an operand turns out to have
/// one pixel.
impl<T> fmt::Display for Network<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = fuse::steps(&self.core.graph, None, self.core.fuses);
        for (index, step) in steps
            .iter()
            .filter(|step| !step.nodes.is_empty())
            .enumerate()
        {
            if index > 0 {
                f.write_char('\n')?;
            }
            f.write_str(&self.core.describe(&step.nodes))?;
        }
        Ok(())
    }
}

impl<T> fmt::Debug for Network<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let graph = &self.core.graph;
        f.debug_struct("Network")
            .field("nodes", &graph.nodes.len())
            .field("layers", &graph.layers.len())
            .finish_non_exhaustive()
    }
}
