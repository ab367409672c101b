//! What the passes work on. A *step* is one pass over memory, and a *value* is a tensor that a step
//! gives.

use conv_pack::Format;

use super::fold::{Form, Scales};
use crate::graph::node::{GroupNorm, Nodes, Op, Spatial};
use crate::graph::shapes::Shape;
use crate::int8::guard::Guard;
use crate::ops::map::Stage;

/// The statistics of a norm give each channel its group's mean, and `1 / sqrt(variance + epsilon)`.
const NORM_TERMS: usize = 2;

#[derive(Clone, Debug)]
pub enum Work {
    /// A layer of the graph. A second operand is its residual.
    Layer {
        layer: usize,
        form: Box<Form>,
    },
    /// Element-wise stages. A map without stages copies, and converts from its operand's type to
    /// its result's.
    Map(Vec<Stage>),
    /// The numbers that a norm needs or, without one, the mean over the pixels.
    Statistics(Option<GroupNorm>),
    Spatial(Spatial),
    Concat,
    /// The operand's own memory, from this channel on.
    Slice(usize),
    PixelShuffle(usize),
    ToPixels,
    ToPlanes,
    /// Ends the run unless the operand is like the calibration's. Its result is the operand.
    Guard(Guard),
}

#[derive(Clone, Debug)]
pub struct Step {
    pub work: Work,
    pub operands: Vec<usize>,
    pub result: usize,
    /// The nodes that the step stands for. A step that only serves others has none.
    pub nodes: Vec<usize>,
}

impl Step {
    /// A step that only serves others.
    pub fn serving(work: Work, operand: usize, result: usize) -> Step {
        Step {
            work,
            operands: vec![operand],
            result,
            nodes: Vec::new(),
        }
    }

    pub fn copy(operand: usize, result: usize) -> Step {
        Step::serving(Work::Map(Vec::new()), operand, result)
    }

    /// The operand that a layer adds to its sums.
    pub fn residual(&self) -> Option<usize> {
        self.operands
            .get(1)
            .copied()
            .filter(|_| matches!(self.work, Work::Layer { .. }))
    }
}

#[derive(Clone, Debug)]
pub struct Value {
    pub shape: Shape,
    pub format: Format,
    /// What the bytes stand for, if the value is of bytes.
    pub scales: Option<Scales>,
    /// The node that an error about this value names.
    pub node: usize,
}

/// Each step comes after those that give its operands. The first values are the results of the
/// graph's nodes.
#[derive(Debug)]
pub struct Program {
    pub steps: Vec<Step>,
    pub values: Vec<Value>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The type that is computed in.
    pub real: Format,
}

impl Program {
    /// `real` is the type that the network computes in.
    pub fn new(graph: &Nodes, shapes: Vec<Shape>, steps: Vec<Step>, real: Format) -> Program {
        let value = |(node, shape)| Value {
            shape,
            format: real,
            scales: None,
            node,
        };
        let mut values: Vec<Value> = shapes.into_iter().enumerate().map(value).collect();
        // The statistics of norms are the only results so far that are no node's, and they are
        // numbered in order.
        for step in steps.iter().filter(|step| step.result >= graph.nodes.len()) {
            let operand = &values[step.operands[0]];
            let shape = operand
                .shape
                .pooled()
                .with_channels(NORM_TERMS * operand.shape.channels);
            values.push(Value {
                shape,
                ..operand.clone()
            });
        }
        let inputs = (0..graph.nodes.len())
            .filter(|&node| matches!(graph.nodes[node].op, Op::Input(_)))
            .collect();
        let outputs = graph.outputs.iter().map(|output| output.node).collect();
        Program {
            steps,
            values,
            inputs,
            outputs,
            real,
        }
    }

    pub fn add_value(&mut self, value: Value) -> usize {
        self.values.push(value);
        self.values.len() - 1
    }

    /// A new value that is like another.
    pub fn add_twin(&mut self, value: usize) -> usize {
        self.add_value(self.values[value].clone())
    }

    /// How often each value is read, by a step or as an output.
    pub fn reader_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        self.steps
            .iter()
            .flat_map(|step| &step.operands)
            .chain(&self.outputs)
            .for_each(|&value| counts[value] += 1);
        counts
    }
}
