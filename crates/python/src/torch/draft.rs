//! Gathers the calls of a record into steps: stretches for the engine, and the calls of PyTorch
//! between them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use conv_net::{Graph, Layout};

use super::node::{Handle, in_graph};
use super::strides::Strided;
use super::tensor::Float;
use super::values::{Value, ValueId, Values};

/// A tensor that a network takes or gives.
#[derive(Clone)]
pub struct Port {
    pub id: ValueId,
    /// The tensor as it was recorded.
    pub value: Value,
    pub handle: Handle,
}

/// The layout that is nearest to a value's strides.
fn layout_of(value: &Value, axes: &[usize]) -> Layout {
    let strided = &value.strided;
    let is_outside_channels = |&axis: &usize| {
        strided.strides[axes[0]] <= strided.strides[axis] || strided.shape[axis] == 1
    };
    if axes[1..].iter().all(is_outside_channels) {
        Layout::Nhwc
    } else {
        Layout::Nchw
    }
}

/// The axes of a tensor, in the order of a layout.
fn order_of(layout: Layout, axes: &[usize]) -> Vec<usize> {
    layout.shape(0, axes[0], &axes[1..])
}

impl Port {
    pub fn layout(&self) -> Layout {
        layout_of(&self.value, &self.handle.axes)
    }

    /// The axes of the tensor, in the order that the network has them in.
    pub fn order(&self) -> Vec<usize> {
        order_of(self.layout(), &self.handle.axes)
    }
}

/// Neighbouring calls that the engine does as one network.
pub struct Stretch {
    /// A Python object may be shared between threads, and a graph may not. It is never locked.
    graph: Mutex<Graph>,
    batch: usize,
    pub real: Float,
    pub inputs: Vec<Port>,
    /// The results of its calls, any of which may become an output.
    pub results: Vec<Port>,
    pub layers: usize,
    /// The calls that show its results in other ways.
    views: Vec<usize>,
    /// The handles of its results and of their views.
    handles: HashMap<ValueId, Handle>,
}

impl Stretch {
    pub fn graph(&mut self) -> &Graph {
        self.graph.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// The handle of a value, which becomes an input unless the stretch has it.
    fn handle_or_input(&mut self, id: ValueId, value: &Value, axes: &[usize]) -> Handle {
        let is_it = |input: &&Port| input.id == id && input.handle.axes == axes;
        let input = || self.inputs.iter().find(is_it).map(|input| &input.handle);
        if let Some(handle) = self.handles.get(&id).or_else(input) {
            return handle.clone();
        }
        let layout = layout_of(value, axes);
        let shape: Vec<usize> = order_of(layout, axes)
            .iter()
            .map(|&axis| value.strided.shape[axis])
            .collect();
        let handle = Handle {
            node: self.graph().input_like(&shape, layout).number(),
            axes: axes.to_vec(),
        };
        self.inputs.push(Port {
            id,
            value: value.clone(),
            handle: handle.clone(),
        });
        handle
    }

    /// The shape of the tensor that a handle stands for, unless the engine refuses its operator.
    pub fn shape(&mut self, handle: &Handle) -> Option<Vec<usize>> {
        let sizes = in_graph(self.graph(), handle.node).example_shape(Layout::Nchw)?;
        let mut shape = vec![self.batch; handle.rank()];
        for (&axis, &size) in handle.axes.iter().zip(&sizes[1..]) {
            shape[axis] = size;
        }
        Some(shape)
    }

    pub fn add_result(&mut self, result: Port) {
        self.handles.insert(result.id, result.handle.clone());
        self.results.push(result);
    }

    pub fn add_view(&mut self, call: usize, results: &[ValueId], handles: Vec<Handle>) {
        self.handles.extend(results.iter().copied().zip(handles));
        self.views.push(call);
    }
}

pub enum Step {
    /// A call of PyTorch, by its place among all calls.
    Call(usize),
    Stretch(Box<Stretch>),
}

/// The steps so far. The last stretch is *open* until PyTorch needs one of its results.
#[derive(Default)]
pub struct Draft {
    steps: Vec<Step>,
    open: Option<Box<Stretch>>,
    pub closed_stretches: usize,
    /// The results of the closed stretches.
    sources: HashMap<ValueId, Source>,
}

/// Where a result of a closed stretch comes from.
struct Source {
    step: usize,
    handle: Handle,
    /// Another result with the same contents, in the engine's own layout.
    twin: Option<ValueId>,
}

impl Draft {
    /// The open stretch. There is one for as long as a handle is valid.
    pub fn open_stretch(&mut self) -> &mut Stretch {
        self.open.as_mut().expect("a handle was taken from it")
    }

    /// The handle of a result of the open stretch.
    pub fn handle(&self, value: ValueId) -> Option<Handle> {
        self.open.as_ref()?.handles.get(&value).cloned()
    }

    fn close(&mut self) {
        if let Some(mut stretch) = self.open.take() {
            let views = std::mem::take(&mut stretch.views);
            for port in &stretch.results {
                let source = Source {
                    step: self.steps.len(),
                    handle: port.handle.clone(),
                    twin: None,
                };
                self.sources.insert(port.id, source);
            }
            self.closed_stretches += 1;
            self.steps.push(Step::Stretch(stretch));
            self.steps.extend(views.into_iter().map(Step::Call));
        }
    }

    /// The value that a stretch reads in place of `id`. What goes from one stretch to another needs
    /// none of PyTorch's strides, and so is not converted twice.
    fn twin_or_itself(&mut self, id: ValueId, values: &mut Values, axes: &[usize]) -> ValueId {
        let is_intact = !values.memory(id).is_written_by_pytorch;
        let source = self.sources.get_mut(&id);
        let Some(source) = source.filter(|it| is_intact && it.handle.axes == axes) else {
            return id;
        };
        let value = &values.values[id];
        let order = order_of(Layout::Nhwc, axes);
        let Step::Stretch(stretch) = &mut self.steps[source.step] else {
            return id;
        };
        if value.strided.is_dense_in(&order) {
            return id;
        }
        let twin = Value {
            strided: Strided::dense(value.strided.shape.clone(), &order),
            ..value.clone()
        };
        *source.twin.get_or_insert_with(|| {
            let id = values.values.len();
            values.values.push(twin.clone());
            stretch.results.push(Port {
                id,
                value: twin,
                handle: source.handle.clone(),
            });
            id
        })
    }

    /// The handles of some values of one batch and type, all with these axes. A new stretch opens
    /// if they do not fit the open one.
    pub fn handles(
        &mut self,
        ids: &[ValueId],
        values: &mut Values,
        axes: &[usize],
        real: Float,
    ) -> Vec<Handle> {
        let batch = values.values[ids[0]].strided.shape[0];
        let is_alike = |open: &Stretch| open.batch == batch && open.real == real;
        let has_axes = |&id: &ValueId| self.handle(id).is_none_or(|handle| handle.axes == axes);
        if !(self.open.as_deref().is_some_and(is_alike) && ids.iter().all(has_axes)) {
            self.close();
        }
        let twin = |&id: &ValueId| self.twin_or_itself(id, values, axes);
        let ids: Vec<ValueId> = ids.iter().map(twin).collect();
        let open = self.open.get_or_insert_with(|| {
            Box::new(Stretch {
                graph: Mutex::default(),
                batch,
                real,
                inputs: Vec::new(),
                results: Vec::new(),
                layers: 0,
                views: Vec::new(),
                handles: HashMap::new(),
            })
        });
        ids.iter()
            .map(|&id| open.handle_or_input(id, &values.values[id], axes))
            .collect()
    }

    /// Adds a call of PyTorch. It runs before the open stretch, unless it reads a result of that or
    /// changes a tensor that varies.
    pub fn add_call(&mut self, call: usize, operands: &[ValueId], changes_a_variable: bool) {
        if changes_a_variable || operands.iter().any(|&id| self.handle(id).is_some()) {
            self.close();
        }
        self.steps.push(Step::Call(call));
    }

    pub fn finish(&mut self) -> Vec<Step> {
        self.close();
        std::mem::take(&mut self.steps)
    }
}
