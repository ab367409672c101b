//! Skips the Python of a module's parts while following.
//!
//! A part that asked for no size makes the same calls at all sizes, as long as its attributes are
//! the same. If the engine does all those calls, and the part changes no attribute, their nodes are
//! simply added again, and only the part's result needs a stand-in.

use std::collections::{HashMap, HashSet};

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Tape;
use super::guide::{is_alike, stand_in_for};
use crate::errors::Lost;
use crate::torch::draft::Port;
use crate::torch::node::{Handle, Node};
use crate::torch::record::Record;
use crate::torch::strides::have_same_unit_axes;
use crate::torch::tensor::{Tensor, ask};
use crate::torch::values::{Call, Memory, Role};

/// One call of a part of the module that can be skipped. It lies within a stretch.
pub struct Part {
    /// How many calls of PyTorch it has made.
    calls: usize,
    operands: Vec<Port>,
    result: Port,
    /// The Python `State` that the part began and ended in.
    pub state: Py<PyAny>,
}

#[derive(PartialEq, Eq, Hash)]
pub struct PartKey {
    pub first_call: usize,
    /// The `id` of the module.
    pub module: usize,
}

/// A part that is running, and that may turn out to be one that can be skipped.
pub struct RunningPart {
    key: PartKey,
    operands: Vec<Port>,
    state: Py<PyAny>,
    /// The tape's counts when the part began.
    before: Counts,
}

fn holds(state: &Bound<'_, PyAny>) -> PyResult<bool> {
    ask!(state, holds())?.is_truthy()
}

#[derive(Clone, Copy)]
struct Counts {
    size_questions: usize,
    closed_stretches: usize,
    memories: usize,
}

impl Tape {
    /// An argument or a result of a part, if it is a result of the open stretch.
    fn port(&self, object: &Bound<'_, PyAny>) -> Option<Port> {
        let id = self.values.bound_to(object)?;
        Some(Port {
            id,
            value: self.values.values[id].clone(),
            handle: self.draft.handle(id)?,
        })
    }

    pub(super) fn ports(&self, args: &Bound<'_, PyTuple>) -> Option<Vec<Port>> {
        let ports: Vec<Port> = args
            .iter()
            .map(|it| self.port(&it))
            .collect::<Option<_>>()?;
        (!ports.is_empty()).then_some(ports)
    }

    pub(super) fn running_part(
        &self,
        key: PartKey,
        operands: Vec<Port>,
        state: Py<PyAny>,
    ) -> RunningPart {
        RunningPart {
            key,
            operands,
            state,
            before: Counts {
                size_questions: self.size_questions,
                closed_stretches: self.draft.closed_stretches,
                memories: self.values.memories.len(),
            },
        }
    }

    /// Keeps a part that has ended, if it can be skipped.
    pub(super) fn keep_part(
        &mut self,
        part: RunningPart,
        returned: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let RunningPart {
            key,
            operands,
            state,
            before,
        } = part;
        let Some(result) = self.port(returned) else {
            return Ok(());
        };
        let calls = &self.calls[key.first_call..];
        let is_computed = |call: &Call| call.role == Role::Engine && call.results == [result.id];
        let mut nodes = calls.iter().flat_map(|call| &call.nodes);
        let mut known = HashSet::<usize>::from_iter(operands.iter().map(|it| it.handle.node));
        let can_be_skipped = self.size_questions == before.size_questions
            && self.draft.closed_stretches == before.closed_stretches
            && calls.iter().any(is_computed)
            && calls
                .iter()
                .all(|call| self.is_self_contained(call, before))
            && nodes.all(|node| {
                node.operands.iter().all(|it| known.contains(it)) && known.insert(node.number)
            })
            && known.contains(&result.handle.node)
            && holds(state.bind(returned.py()))?;
        if can_be_skipped {
            let part = Part {
                calls: calls.len(),
                operands,
                result,
                state,
            };
            self.parts.insert(key, part);
        }
        Ok(())
    }

    /// Whether a call of a part needs nothing but its nodes, and changes nothing outside the part.
    fn is_self_contained(&self, call: &Call, before: Counts) -> bool {
        let is_new = |memory: usize| memory >= before.memories;
        // A constant from the caller may follow the sizes.
        let is_steady = |&id: &usize| {
            let memory = self.values.memory(id);
            memory.varies || memory.is_state || is_new(self.values.values[id].memory)
        };
        let is_idle = call.results.is_empty() && call.written.is_empty();
        (call.role != Role::PyTorch || is_idle || !self.values.any_varies(&call.operands))
            && call.operands.iter().all(is_steady)
            && call.written.iter().copied().all(is_new)
    }

    /// Adds what a part did in the guide, and gives what stands in for its result. `None` if the
    /// part has to run.
    pub(super) fn skip<'py>(
        &mut self,
        py: Python<'py>,
        guide: &Record,
        key: &PartKey,
        operands: &[Port],
    ) -> PyResult<Option<Tensor<'py>>> {
        let Some(part) = guide.parts.get(key) else {
            return Ok(None);
        };
        // The guide's nodes, with those that take their places.
        let mut numbers = HashMap::new();
        let mut fits = |(old, new): (&Port, &Port)| {
            let number = *numbers.entry(old.handle.node).or_insert(new.handle.node);
            number == new.handle.node
                && old.handle.axes == new.handle.axes
                && is_alike(&old.value, &new.value)
        };
        if part.operands.len() != operands.len()
            || !part.operands.iter().zip(operands).all(&mut fits)
            || !holds(part.state.bind(py))?
        {
            return Ok(None);
        }

        let strays = || Lost::new_err("a part gives other shapes");
        let calls = &guide.calls[key.first_call..][..part.calls];
        let stretch = self.draft.open_stretch();
        for old in calls.iter().flat_map(|call| &call.nodes) {
            let operands = old.operands.iter().map(|node| numbers[node]).collect();
            let new = Node::add(stretch.graph(), old.builder.clone(), &old.name, operands);
            let shapes = old.shape.as_ref().zip(new.shape.as_ref());
            if !shapes.is_some_and(|(old, new)| have_same_unit_axes(old, new)) {
                return Err(strays());
            }
            numbers.insert(old.number, new.number);
        }
        stretch.layers += calls.iter().filter(|call| call.layer.is_some()).count();
        self.skipped_calls += part.calls;

        let handle = Handle {
            node: numbers[&part.result.handle.node],
            axes: part.result.handle.axes.clone(),
        };
        let shape = stretch.shape(&handle).ok_or_else(strays)?;
        let result = stand_in_for(py, &part.result.value, shape)?.ok_or_else(strays)?;
        let memory = self.values.add_memory(Memory::varying());
        self.add_result(&result, memory, handle)?;
        Ok(Some(result))
    }
}
