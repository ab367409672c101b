//! The engine's side of a call: its operators, and the handles of its tensors.

use std::sync::Arc;

use conv_net::{Graph, Layout, Tensor};

/// A value as a node of a stretch's graph. Axis 0 of its tensor is the batch.
#[derive(Clone, PartialEq, Eq)]
pub struct Handle {
    pub node: usize,
    /// The axis of the tensor that has the channels, and then those that are the spatial axes.
    pub axes: Vec<usize>,
}

impl Handle {
    pub fn channel_axis(&self) -> usize {
        self.axes[0]
    }

    pub fn pixel_axes(&self) -> &[usize] {
        &self.axes[1..]
    }

    pub fn rank(&self) -> usize {
        self.axes.len() + 1
    }

    pub fn with_axes(self, axes: Vec<usize>) -> Handle {
        Handle { axes, ..self }
    }
}

pub fn in_graph(graph: &Graph, node: usize) -> Tensor<'_> {
    graph.tensor(node).expect("it is of the same stretch")
}

/// Adds an operator with its options to any graph.
type Builder = dyn for<'g> Fn(&'g Graph, &[Tensor<'g>]) -> Tensor<'g> + Send + Sync;

/// An operator in a graph. It is kept, so that it can be added to the graph for other sizes too.
pub struct Node {
    pub builder: Arc<Builder>,
    pub name: String,
    pub operands: Vec<usize>,
    pub number: usize,
    /// The shape of the result, channels first. `None` if the engine refuses the operator.
    pub shape: Option<Vec<usize>>,
}

impl Node {
    pub fn add(graph: &Graph, builder: Arc<Builder>, name: &str, operands: Vec<usize>) -> Node {
        let tensors = Vec::from_iter(operands.iter().map(|&node| in_graph(graph, node)));
        let result = builder(graph, &tensors).named(name);
        Node {
            builder,
            name: name.to_owned(),
            operands,
            number: result.number(),
            shape: result.example_shape(Layout::Nchw),
        }
    }
}
