//! Groups the nodes of a graph into steps. A node joins the step of an operand that nothing else
//! reads, if that step can do its work on the way. The step then runs where its last node stood.

use super::fold::Form;
use super::program::{Step, Work};
use crate::graph::node::{Affine, Nodes, Op, Spatial};
use crate::graph::options::{Interpolation, NewSize};
use crate::graph::shapes::Shape;
use crate::ops::map::Stage;
use crate::ops::view::MAX_OPERANDS;

struct Fusion<'a> {
    graph: &'a Nodes,
    /// Without shapes, no operand is taken to broadcast.
    shapes: Option<&'a [Shape]>,
    /// How often each node's result is read, on the way to an output.
    readers: Vec<usize>,
    /// Each step, at the place of its last node.
    steps: Vec<Option<Step>>,
}

/// The steps of a checked graph. Unless it `fuses`, each node is a step of its own.
pub fn steps(graph: &Nodes, shapes: Option<&[Shape]>, fuses: bool) -> Vec<Step> {
    let mut fusion = Fusion {
        graph,
        shapes,
        readers: reader_counts(graph),
        steps: vec![None; graph.nodes.len()],
    };
    let mut statistics = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        if fusion.readers[index] == 0 || matches!(node.op, Op::Input(_)) {
            continue;
        }
        let joined = if fuses { fusion.join(index) } else { None };
        let mut step = joined.unwrap_or_else(|| fusion.start(index));
        if let Op::GroupNorm(norm) = node.op {
            let result = graph.nodes.len() + statistics.len();
            statistics.push((
                index,
                Step::serving(Work::Statistics(Some(norm)), node.operands[0], result),
            ));
            step.operands.push(result);
        }
        step.result = index;
        step.nodes.push(index);
        fusion.steps[index] = Some(step);
    }
    let mut statistics = statistics.into_iter().peekable();
    let mut steps = Vec::new();
    for (index, step) in fusion.steps.into_iter().enumerate() {
        steps.extend(
            statistics
                .next_if(|(norm, _)| *norm == index)
                .map(|(_, step)| step),
        );
        steps.extend(step);
    }
    steps
}

fn reader_counts(graph: &Nodes) -> Vec<usize> {
    let mut readers = vec![0; graph.nodes.len()];
    graph
        .outputs
        .iter()
        .for_each(|output| readers[output.node] += 1);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if readers[index] > 0 {
            node.operands
                .iter()
                .for_each(|&operand| readers[operand] += 1);
        }
    }
    readers
}

impl Fusion<'_> {
    /// Whether an operand has all the elements of a node's result, rather than one pixel or channel
    /// for many.
    fn is_whole(&self, operand: usize, node: usize) -> bool {
        self.shapes
            .is_none_or(|shapes| shapes[operand] == shapes[node])
    }

    /// The step of one of a node's operands, with the node's work added, if any can take it.
    fn join(&mut self, index: usize) -> Option<Step> {
        let node = &self.graph.nodes[index];
        if let Op::Conv(layer) = node.op {
            return self.join_before(layer, node.operands[0]);
        }
        // The later operand is still in the cache.
        let mut operands = node.operands.clone();
        operands.sort_by_key(|&operand| std::cmp::Reverse(operand));
        for &operand in &operands {
            if self.readers[operand] != 1 || !self.is_whole(operand, index) {
                continue;
            }
            let other = operands.iter().copied().find(|&other| other != operand);
            let other_is_whole = other.is_none_or(|other| self.is_whole(other, index));
            let Some(step) = &mut self.steps[operand] else {
                continue;
            };
            let is_taken = match &mut step.work {
                Work::Layer { layer, form } => {
                    other_is_whole && form.take(&self.graph.layers[*layer], &node.op)
                }
                Work::Map(stages) => take_stage(stages, &node.op, step.operands.len()),
                _ => false,
            };
            if is_taken {
                step.operands.extend(other);
                return self.steps[operand].take();
            }
        }
        None
    }

    /// The step of a pad or of a nearest resize, turned into that of the layer after it.
    fn join_before(&mut self, layer: usize, operand: usize) -> Option<Step> {
        let before = &self.graph.nodes[operand];
        let weights = &self.graph.layers[layer];
        let form = match &before.op {
            _ if self.readers[operand] != 1 => None,
            Op::Spatial(Spatial::Pad(pad)) => Form::after_pad(weights, pad),
            Op::Spatial(Spatial::Resize(
                size,
                Interpolation::Nearest | Interpolation::NearestExact,
            )) => match size {
                NewSize::Factors(factors) => Form::after_repeating(weights, factors),
                NewSize::Fixed(_) => {
                    let sizes = self.shapes?[operand]
                        .size
                        .iter()
                        .zip(&self.shapes?[before.operands[0]].size);
                    Form::after_repeating(
                        weights,
                        &Vec::from_iter(sizes.map(|(&new, &old)| new as f64 / old as f64)),
                    )
                }
            },
            _ => None,
        }?;
        Some(Step {
            work: Work::Layer {
                layer,
                form: Box::new(form),
            },
            ..self.steps[operand].take()?
        })
    }

    fn start(&self, index: usize) -> Step {
        let node = &self.graph.nodes[index];
        let mut operands = node.operands.clone();
        let work = match &node.op {
            Op::Conv(layer) => Work::Layer {
                layer: *layer,
                form: Box::default(),
            },
            Op::Linear(layer) => Work::Layer {
                layer: *layer,
                form: Box::new(Form::linear()),
            },
            Op::Concat => Work::Concat,
            Op::Slice(channels) => Work::Slice(channels.start),
            Op::PixelShuffle(factor) => Work::PixelShuffle(*factor),
            Op::Flatten
                if self
                    .shapes
                    .is_some_and(|shapes| shapes[operands[0]].pixels() == 1) =>
            {
                Work::Slice(0)
            }
            Op::Flatten => Work::ToPlanes,
            Op::Reshape(_) => Work::Slice(0),
            Op::Spatial(spatial) => Work::Spatial(spatial.clone()),
            Op::Mean => Work::Statistics(None),
            Op::GroupNorm(_) => Work::Map(vec![Stage::Normalize {
                operand: 1,
                affine: Affine::identity(),
            }]),
            op => {
                // A gate comes second, so that the image can be overwritten.
                operands.sort_by_key(|&operand| !self.is_whole(operand, index));
                Work::Map(stage(op, 1).into_iter().collect())
            }
        };
        Step {
            work,
            operands,
            result: index,
            nodes: Vec::new(),
        }
    }
}

/// The stage that does an operator, if there is one. A second operand would get the number
/// `operand`.
fn stage(op: &Op, operand: usize) -> Option<Stage> {
    Some(match op {
        Op::Affine(affine) => Stage::Affine(affine.clone()),
        Op::Curve(curve) => Stage::Curve(curve.clone()),
        Op::Clamp(clamp) => Stage::Clamp(*clamp),
        Op::Add => Stage::Add(operand),
        Op::Multiply => Stage::Multiply(operand),
        Op::LayerNorm(epsilon) => Stage::LayerNorm(*epsilon),
        _ => return None,
    })
}

/// Adds an operator to the stages of a step that has so many operands, and tells whether it could.
fn take_stage(stages: &mut Vec<Stage>, op: &Op, operands: usize) -> bool {
    if let Op::Affine(next) = op
        && let Some(Stage::Affine(last) | Stage::Normalize { affine: last, .. }) = stages.last_mut()
        && let Some(both) = last.then(next)
    {
        *last = both;
        return true;
    }
    let has_room = operands < MAX_OPERANDS || !matches!(op, Op::Add | Op::Multiply);
    let Some(stage) = stage(op, operands).filter(|_| has_room) else {
        return false;
    };
    stages.push(stage);
    true
}
