//! Replays a record: its stretches as networks of the engine, and its other calls in PyTorch.

use std::collections::{HashMap, HashSet};

use conv_gemm::Precision;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use super::calibration::Calibration;
use super::draft;
use super::nested::{mapped, tensors_in};
use super::network::{Conditions, Network, Settings};
use super::pool::TorchPool;
use super::tape::{Part, PartKey};
use super::tensor::Tensor;
use super::values::{Call, MemoryId, Operand, Role, Slot, Value, ValueId, Values, unshared};
use crate::errors::{Misfit, exception};

/// What a tape hands over at its end.
pub struct Recording {
    pub steps: Vec<draft::Step>,
    pub calls: Vec<Call>,
    pub parts: HashMap<PartKey, Part>,
    pub inputs: Vec<ValueId>,
    /// The lines of the report for what stays in PyTorch.
    pub left: Vec<String>,
    pub changes_inputs: bool,
    pub can_guide: bool,
    pub is_cheap_to_follow: bool,
}

enum Work {
    /// A call of PyTorch, by its place among all calls.
    Call(usize),
    Network(Box<Network>),
}

struct Step {
    work: Work,
    operands: Vec<ValueId>,
    results: Vec<ValueId>,
    /// The values that no later step reads.
    finished: Vec<ValueId>,
}

#[pyclass(frozen)]
pub struct Record {
    pub calls: Vec<Call>,
    pub values: Vec<Value>,
    pub parts: HashMap<PartKey, Part>,
    steps: Vec<Step>,
    inputs: Vec<ValueId>,
    /// The model's tensors that the steps read.
    state: Vec<Operand>,
    /// The list of what the module returns, with a [`Slot`] in place of each tensor.
    leaves: Py<PyAny>,
    left: Vec<String>,
    /// Whether a result shares its memory with a tensor of the model.
    #[pyo3(get)]
    gives_state: bool,
    /// A replay that has changed an input cannot be made again.
    #[pyo3(get)]
    changes_inputs: bool,
    /// Whether a call at other sizes could do without the tensors' contents, and could tell their
    /// strides from this record.
    #[pyo3(get)]
    can_guide: bool,
    /// Whether following takes less time than running the module's parts does.
    #[pyo3(get)]
    is_cheap_to_follow: bool,
}

/// The values that the steps after some point read.
#[derive(Default)]
struct Needs {
    values: HashSet<ValueId>,
    memories: HashSet<MemoryId>,
}

impl Needs {
    fn add(&mut self, id: ValueId, values: &Values) {
        self.values.insert(id);
        self.memories.insert(values.values[id].memory);
    }

    fn include(&self, call: &Call, values: &Values) -> bool {
        // A call on the inputs runs in any case: it may change them, or raise an error.
        (call.role == Role::PyTorch && values.any_varies(&call.operands))
            || call.results.iter().any(|id| self.values.contains(id))
            || call.written.iter().any(|id| self.memories.contains(id))
    }

    /// The step of a draft's step, unless nothing needs it.
    fn step(
        &self,
        step: draft::Step,
        calls: &[Call],
        values: &Values,
        precision: Precision,
    ) -> PyResult<Option<Step>> {
        let (work, operands, results) = match step {
            draft::Step::Call(place) if self.include(&calls[place], values) => {
                let call = &calls[place];
                (
                    Work::Call(place),
                    call.operands.clone(),
                    call.results.clone(),
                )
            }
            draft::Step::Call(_) => return Ok(None),
            draft::Step::Stretch(mut stretch) => {
                stretch
                    .results
                    .retain(|port| self.values.contains(&port.id));
                if stretch.results.is_empty() {
                    return Ok(None);
                }
                let operands = stretch.inputs.iter().map(|port| port.id).collect();
                let results = stretch.results.iter().map(|port| port.id).collect();
                let network = Network::new(*stretch, precision)?;
                (Work::Network(Box::new(network)), operands, results)
            }
        };
        let used = operands.iter().chain(&results).copied();
        Ok(Some(Step {
            finished: used.filter(|id| !self.values.contains(id)).collect(),
            work,
            operands,
            results,
        }))
    }
}

impl Record {
    pub fn new(
        recording: Recording,
        values: &mut Values,
        leaves: &Bound<'_, PyAny>,
        precision: &str,
    ) -> PyResult<Record> {
        let precision = precision.parse().map_err(exception)?;
        let mut returned = Vec::new();
        let leaves = values.with_slots(leaves, &mut returned)?.unbind();
        let mut needs = Needs::default();
        for operand in &returned {
            needs.add(operand.value, values);
        }
        let mut steps = Vec::new();
        for step in recording.steps.into_iter().rev() {
            if let Some(step) = needs.step(step, &recording.calls, values, precision)? {
                step.operands.iter().for_each(|&id| needs.add(id, values));
                steps.push(step);
            }
        }
        steps.reverse();
        let mut state = std::mem::take(&mut values.state);
        state.retain(|operand| needs.values.contains(&operand.value));
        Ok(Record {
            gives_state: returned.iter().any(|it| values.memory(it.value).is_state),
            calls: recording.calls,
            values: values.values.clone(),
            parts: recording.parts,
            steps,
            inputs: recording.inputs,
            state,
            leaves,
            left: recording.left,
            changes_inputs: recording.changes_inputs,
            can_guide: recording.can_guide,
            is_cheap_to_follow: recording.is_cheap_to_follow,
        })
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Tensor<'py>>,
        conditions: &mut Conditions<'py>,
    ) -> PyResult<Tensors<'py>> {
        let mut tensors = Tensors(vec![None; self.values.len()]);
        tensors.set(&self.inputs, inputs)?;
        for operand in &self.state {
            tensors.0[operand.value] = Some(operand.tensor(py));
        }
        for step in &self.steps {
            py.check_signals()?;
            let results = match &step.work {
                Work::Call(place) => tensors.call(py, &self.calls[*place])?,
                Work::Network(network) => {
                    let operands = step.operands.iter().map(|&id| tensors.get(id));
                    network.run(py, operands.collect(), conditions)?
                }
            };
            tensors.set(&step.results, results)?;
            for &id in &step.finished {
                tensors.0[id] = None;
            }
        }
        Ok(tensors)
    }

    fn networks(&self) -> impl Iterator<Item = &Network> {
        self.steps.iter().filter_map(|step| match &step.work {
            Work::Network(network) => Some(&**network),
            Work::Call(_) => None,
        })
    }
}

/// The tensors of a replay, by their values.
struct Tensors<'py>(Vec<Option<Tensor<'py>>>);

impl<'py> Tensors<'py> {
    fn get(&self, id: ValueId) -> Tensor<'py> {
        self.0[id].clone().expect("an earlier step has given it")
    }

    fn set(&mut self, ids: &[ValueId], tensors: Vec<Tensor<'py>>) -> PyResult<()> {
        if ids.len() != tensors.len() {
            return Err(Misfit::new_err("a function gives other results"));
        }
        for (&id, tensor) in ids.iter().zip(tensors) {
            self.0[id] = Some(tensor);
        }
        Ok(())
    }

    /// Arguments or results, with the tensors in place of their slots.
    fn filled(&self, kept: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        mapped(kept, &mut |item| match item.cast_exact::<Slot>() {
            Ok(slot) => Ok(self.get(slot.get().0).0),
            Err(_) => unshared(item),
        })
    }

    fn call(&self, py: Python<'py>, call: &Call) -> PyResult<Vec<Tensor<'py>>> {
        let (args, kwargs): (Bound<'_, PyTuple>, Bound<'_, PyDict>) =
            self.filled(call.arguments.bind(py))?.extract()?;
        tensors_in(&call.function.bind(py).call(args, Some(&kwargs))?)
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[pymethods]
impl Record {
    /// Gives the leaves of the module's result, and whether the call has turned out to be unlike
    /// the calibration. Once it `is_unfamiliar`, all its networks run in floats.
    fn replay<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Tensor<'py>>,
        settings: Settings<'py>,
        pool: Option<TorchPool>,
        is_unfamiliar: bool,
    ) -> PyResult<(Bound<'py, PyAny>, bool)> {
        let mut conditions = Conditions {
            settings,
            pool,
            is_unfamiliar,
            times: None,
        };
        let tensors = self.run(py, inputs, &mut conditions)?;
        let leaves = tensors.filled(self.leaves.bind(py))?;
        Ok((leaves, conditions.is_unfamiliar))
    }

    /// The description of each pass of the engine in a replay, with its seconds.
    fn profile<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Tensor<'py>>,
        settings: Settings<'py>,
        pool: Option<TorchPool>,
    ) -> PyResult<Vec<(String, f64)>> {
        let mut conditions = Conditions {
            settings,
            pool,
            is_unfamiliar: false,
            times: Some(Vec::new()),
        };
        self.run(py, inputs, &mut conditions)?;
        let passes = conditions.times.into_iter().flatten();
        Ok(passes
            .map(|it| (it.description, it.time.as_secs_f64()))
            .collect())
    }

    /// A line that counts the layers, one for each pass, and one for each call that is left.
    fn report(&self, calibration: Option<Bound<'_, Calibration>>) -> PyResult<Vec<String>> {
        let layers = counted(self.networks().map(|it| it.layers).sum(), "layer");
        let calls = counted(self.networks().count(), "call");
        let mut lines = vec![format!("{layers} in {calls} of the engine")];
        for network in self.networks() {
            let passes = network.describe(calibration.as_ref())?;
            lines.extend(passes.lines().map(str::to_owned));
        }
        let mut seen = HashSet::new();
        lines.extend(self.left.iter().filter(|&line| seen.insert(line)).cloned());
        Ok(lines)
    }

    /// A function may be a method of the module that holds this record.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for call in &self.calls {
            visit.call(&call.function)?;
            visit.call(&call.arguments)?;
        }
        for part in self.parts.values() {
            visit.call(&part.state)?;
        }
        self.state.iter().try_for_each(|it| visit.call(&it.tensor))
    }
}
