//! Notes the calls of PyTorch that one call of a module makes.
//!
//! The module's Python gets true answers. A question about a size ties the record to the sizes of
//! these arguments, and one about values means that no record can hold: that raises [`Lost`].

mod guide;
mod parts;
mod reading;
mod running;
mod summary;

use std::collections::{BTreeSet, HashMap, HashSet};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use self::parts::RunningPart;
pub use self::parts::{Part, PartKey};
use self::running::Running;
use self::summary::Summary;
use super::draft::Draft;
use super::names::{self, Question};
use super::nested::tensors_in;
use super::parameters::Parameters;
use super::record::{Record, Recording};
use super::tensor::{Tensor, ask, torch};
use super::values::{Call, Memory, MemoryId, Operand, Role, ValueId, Values};
use super::weights::Layers;
use crate::errors::Lost;

/// Following spends on each question about a size what PyTorch does on so many elements.
const ELEMENTS_PER_QUESTION: usize = 20_000;
/// So many questions do no harm, however small the tensors are.
const FREE_QUESTIONS: usize = 32;

struct Input {
    operand: Operand,
    /// What the tensor held before the call changed it.
    original: Option<Py<PyAny>>,
}

#[pyclass]
pub struct Tape {
    values: Values,
    draft: Draft,
    calls: Vec<Call>,
    inputs: Vec<Input>,
    layers: Py<Layers>,
    guide: Option<Py<Record>>,
    running: Option<Running>,
    /// The lines of the report for what stays in PyTorch.
    left: Vec<String>,
    /// An entry for each part of the module that is running, from the outermost.
    running_parts: Vec<Option<RunningPart>>,
    parts: HashMap<PartKey, Part>,
    /// The calls of the guide that have not been made, since their parts were skipped.
    skipped_calls: usize,
    /// How often the module, a reader or a choice of PyTorch has depended on a size.
    size_questions: usize,
    /// The names of the model's tensors whose values have gone into the record.
    #[pyo3(get)]
    origins: BTreeSet<String>,
    has_shapes_from_values: bool,
    /// Whether a size could change the strides of a result.
    has_strides_from_sizes: bool,
}

#[pymethods]
impl Tape {
    /// `state_names` has the names of the tensors that outlast the call, by their `id`. With a
    /// `guide`, the tape [follows](guide) that record.
    #[new]
    fn new(
        inputs: Vec<Tensor<'_>>,
        state_names: Py<PyDict>,
        layers: Py<Layers>,
        guide: Option<Py<Record>>,
    ) -> PyResult<Self> {
        let mut values = Values::new(state_names);
        let mut input = |tensor: Tensor<'_>| {
            let memory = values.add_memory(Memory::varying());
            let operand = Operand {
                value: values.bind(&tensor, memory)?,
                tensor: tensor.0.unbind(),
            };
            Ok(Input {
                operand,
                original: None,
            })
        };
        Ok(Tape {
            inputs: inputs
                .into_iter()
                .map(&mut input)
                .collect::<PyResult<_>>()?,
            values,
            draft: Draft::default(),
            calls: Vec::new(),
            layers,
            guide,
            running: None,
            left: Vec::new(),
            running_parts: Vec::new(),
            parts: HashMap::new(),
            skipped_calls: 0,
            size_questions: 0,
            origins: BTreeSet::new(),
            has_shapes_from_values: false,
            has_strides_from_sizes: false,
        })
    }

    /// Notes a call that is about to be made. While following, it may give what stands in for the
    /// result, and then the call must not be made.
    fn begin<'py>(
        &mut self,
        function: Py<PyAny>,
        name: String,
        args: Bound<'py, PyTuple>,
        kwargs: Bound<'py, PyDict>,
        modules: Py<PyTuple>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = args.py();
        let mut operands = Vec::new();
        let arguments = (&args, &kwargs).into_pyobject(py)?;
        let arguments = self.values.with_slots(&arguments, &mut operands)?;
        let has_flag = kwargs.get_item("inplace")?.map(|flag| flag.is_truthy());
        let may_be_idle = names::may_be_idle(&name) && !kwargs.contains("memory_format")?;
        let mut call = Call {
            is_in_place: names::without_underscore(&name) != name
                || has_flag.unwrap_or(Ok(false))?
                || kwargs.get_item("out")?.is_some_and(|out| !out.is_none()),
            function,
            name,
            arguments: arguments.unbind(),
            modules,
            operands: operands.iter().map(|operand| operand.value).collect(),
            results: Vec::new(),
            written: Vec::new(),
            role: Role::PyTorch,
            nodes: Vec::new(),
            layer: None,
            scale: None,
        };
        let handles = self.read(&mut call, Parameters::new(args, kwargs))?;
        let mut running = Running {
            call,
            operands,
            handles,
            may_be_idle,
        };
        let stand_in = match self.guide(py) {
            Some(guide) => self.follow(py, guide.get(), &mut running)?,
            None => None,
        };
        self.running = Some(running);
        Ok(stand_in.map(|tensor| tensor.0))
    }

    /// Notes that the running call is about to write to these tensors.
    fn note_write(&mut self, tensors: &Bound<'_, PyAny>) -> PyResult<()> {
        let Some(mut running) = self.running.take() else {
            return Ok(());
        };
        for tensor in tensors_in(tensors)? {
            self.write(&mut running, &tensor)?;
        }
        self.running = Some(running);
        Ok(())
    }

    /// Notes that the shapes of the running call's results may follow from these tensors' values.
    fn note_shapes_from(&mut self, tensors: &Bound<'_, PyAny>) -> PyResult<()> {
        let varies = |running: &&Running| self.values.any_varies(&running.call.operands);
        let Some(running) = self.running.as_ref().filter(varies) else {
            return Ok(());
        };
        for tensor in tensors_in(tensors)? {
            let mut sources = running.operands_under(&tensor)?.into_iter().peekable();
            // A tensor that is none of the operands has been computed from any of them.
            let may_vary = sources.peek().is_none() || sources.any(|id| self.values.varies(id));
            self.has_shapes_from_values |= may_vary;
        }
        Ok(())
    }

    /// Notes what the running call has given.
    fn end(&mut self, result: &Bound<'_, PyAny>) -> PyResult<()> {
        let Some(mut running) = self.running.take() else {
            return Ok(());
        };
        let results = tensors_in(result)?;
        for tensor in &results {
            let wants_gradient = ask!(tensor.0, requires_grad)?.is_truthy()?;
            if wants_gradient && ask!(torch(result.py())?, is_grad_enabled())?.is_truthy()? {
                return Err(Lost::new_err("it asks for gradients"));
            }
        }

        let call = &running.call;
        let varies = self.values.any_varies(&call.operands);
        let has_integers =
            |&id: &ValueId| self.values.varies(id) && self.values.values[id].float.is_none();
        self.has_shapes_from_values |=
            names::reads_sizes(&call.name) && call.operands.iter().any(has_integers);
        let is_question = results.is_empty() && call.written.is_empty();
        let question = names::question(&call.name).filter(|_| is_question);
        // The number of results may follow a size too, and so may their rank.
        let is_list =
            result.is_exact_instance_of::<PyTuple>() || result.is_exact_instance_of::<PyList>();
        let follows_sizes = question == Some(Question::AboutSizes)
            || (is_list && !results.is_empty())
            || names::without_underscore(&call.name) == "squeeze";
        if varies && follows_sizes {
            if self.has_shapes_from_values {
                return Err(Lost::new_err(
                    "it asks for a size that may follow from values",
                ));
            }
            self.size_questions += 1;
        }
        if question.is_some() {
            return Ok(());
        }

        if !is_question {
            self.note_results(&mut running, result, &results)?;
        } else if varies || names::lends_memory(&call.name) {
            return Err(Lost::new_err(
                "it branches on values, or takes them out of PyTorch",
            ));
        } else {
            self.origins.extend(self.values.origins(&call.operands));
        }
        self.calls.push(running.call);
        Ok(())
    }

    /// Notes that a part of the module, whose `id` is `module`, is about to run. It has no `args`
    /// if more than those reaches it. `take_state` gives its present `State`, unless that has no use.
    ///
    /// While following, this may give what stands in for the part's result, and then the part must
    /// not run.
    fn begin_part<'py>(
        &mut self,
        module: usize,
        args: Bound<'py, PyTuple>,
        take_state: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = args.py();
        let key = PartKey {
            first_call: self.place_in_guide(),
            module,
        };
        let mut running = None;
        if let Some(operands) = self.ports(&args) {
            if let Some(guide) = self.guide(py) {
                if let Some(result) = self.skip(py, guide.get(), &key, &operands)? {
                    return Ok(Some(result.0));
                }
            } else if let Some(state) = take_state.call0()?.extract()? {
                running = Some(self.running_part(key, operands, state));
            }
        }
        self.running_parts.push(running);
        Ok(None)
    }

    /// Notes what the innermost part has given.
    fn end_part(&mut self, result: &Bound<'_, PyAny>) -> PyResult<()> {
        let part = self.running_parts.pop().flatten();
        part.map_or(Ok(()), |part| self.keep_part(part, result))
    }

    /// Whether the record holds only for the sizes of these inputs.
    #[getter]
    fn asks_sizes(&self) -> bool {
        self.size_questions > 0
    }

    /// Gives the inputs their values back.
    fn undo(&self, py: Python<'_>) -> PyResult<()> {
        for Input { operand, original } in &self.inputs {
            if let Some(original) = original {
                let input = operand.tensor(py).without_repeats()?;
                input.0.call_method1("copy_", (original,))?;
            }
        }
        Ok(())
    }

    /// Whether anything holds a tensor that varies, and that is neither an input nor in `leaves`.
    fn has_kept_a_tensor(&mut self, leaves: &Bound<'_, PyAny>) -> PyResult<bool> {
        let mut results = Vec::new();
        self.values.with_slots(leaves, &mut results)?;
        let inputs = self.inputs.iter().map(|input| &input.operand);
        let memory_of = |value: ValueId| self.values.values[value].memory;
        let expected: HashSet<MemoryId> = inputs
            .chain(&results)
            .map(|operand| memory_of(operand.value))
            .collect();
        let mut living = self.values.living(leaves.py());
        Ok(living.any(|id| self.values.varies(id) && !expected.contains(&memory_of(id))))
    }

    /// The calls on tensors that vary.
    fn summaries(&self, py: Python<'_>) -> Vec<Summary> {
        let varies = |call: &&Call| self.values.any_varies(&call.operands);
        let calls = self.calls.iter().filter(varies);
        calls
            .map(|call| Summary::of(py, call, &self.values))
            .collect()
    }

    /// The record of a call that has returned `leaves`. It takes the tape's calls.
    fn finish(&mut self, leaves: &Bound<'_, PyAny>, precision: &str) -> PyResult<Record> {
        let changes_inputs = self.inputs.iter().any(|input| input.original.is_some());
        if changes_inputs && self.has_shapes_from_values {
            return Err(Lost::new_err(
                "it changes an input, and has shapes that follow from values",
            ));
        }
        let results = self.calls.iter().flat_map(|call| &call.results);
        let elements = results.map(|&id| self.values.values[id].strided.elements());
        let elements = elements.fold(0, usize::saturating_add);
        let recording = Recording {
            steps: self.draft.finish(),
            calls: std::mem::take(&mut self.calls),
            inputs: self.inputs.iter().map(|it| it.operand.value).collect(),
            left: std::mem::take(&mut self.left),
            parts: std::mem::take(&mut self.parts),
            changes_inputs,
            can_guide: !(changes_inputs
                || self.has_shapes_from_values
                || self.has_strides_from_sizes),
            is_cheap_to_follow: self.size_questions
                <= FREE_QUESTIONS + elements / ELEMENTS_PER_QUESTION,
        };
        Record::new(recording, &mut self.values, leaves, precision)
    }
}

impl Tape {
    /// The place that the next call has in a record that has skipped no part.
    fn place_in_guide(&self) -> usize {
        self.calls.len() + self.skipped_calls
    }

    fn guide(&self, py: Python<'_>) -> Option<Py<Record>> {
        self.guide.as_ref().map(|guide| guide.clone_ref(py))
    }
}
