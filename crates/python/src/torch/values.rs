//! What a record is made of: the values that a call of a module meets, and the functions of PyTorch
//! that it calls.

use std::collections::HashMap;
use std::sync::Arc;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyWeakrefReference};

use super::nested::{mapped, tensors_in};
use super::node::Node;
use super::strides::Strided;
use super::tensor::{Float, Tensor, ask};
use super::weights::Layer;
use crate::errors::Lost;

/// A place in [`Values::values`].
pub type ValueId = usize;
/// A place in [`Values::memories`].
pub type MemoryId = usize;

/// What a tensor shares with its views.
#[derive(Default)]
pub struct Memory {
    /// Whether the inputs decide the contents. If not, they are a constant of the record.
    pub varies: bool,
    /// Whether the memory outlasts the call, as a weight does.
    pub is_state: bool,
    pub is_written_by_pytorch: bool,
    /// Whether this is a copy that would have been a view at other sizes.
    pub may_be_a_view: bool,
    /// The names of the model's tensors that a constant is made of.
    pub origins: Vec<String>,
}

impl Memory {
    pub fn varying() -> Memory {
        Memory {
            varies: true,
            ..Memory::default()
        }
    }

    /// Notes what the contents are now made of too.
    pub fn take_in(&mut self, varies: bool, origins: &[String]) {
        self.varies |= varies;
        for origin in origins {
            if !self.origins.contains(origin) {
                self.origins.push(origin.clone());
            }
        }
    }
}

/// A tensor, from the call that gives it to the next one that changes it.
#[derive(Clone)]
pub struct Value {
    pub memory: MemoryId,
    pub strided: Strided,
    pub float: Option<Float>,
    /// Whether no other tensor can see a change of this one.
    pub is_private: bool,
    /// Whether the inputs have chosen this view of a constant, as in `table[index]`.
    pub is_chosen: bool,
}

/// Who does a call in a replay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    PyTorch,
    Engine,
    /// The engine looks through the call, and PyTorch repeats it only if it needs the result too.
    View,
}

/// A call of a function of PyTorch.
pub struct Call {
    pub function: Py<PyAny>,
    pub name: String,
    /// The tuple and the dict of the arguments, with a [`Slot`] in place of each tensor.
    pub arguments: Py<PyAny>,
    /// The names of the modules that were running, from the outermost.
    pub modules: Py<PyTuple>,
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
    pub written: Vec<MemoryId>,
    pub role: Role,
    /// Whether the name or a keyword says that the result replaces an operand.
    pub is_in_place: bool,
    pub nodes: Vec<Node>,
    pub layer: Option<Arc<Layer>>,
    /// The factor on each channel, if the call ends in an affine map.
    pub scale: Option<Vec<f64>>,
}

impl Call {
    /// Forgets what a reader has made of the call.
    pub fn leave_to_pytorch(&mut self) {
        self.role = Role::PyTorch;
        self.nodes.clear();
        self.layer = None;
        self.scale = None;
    }
}

/// Stands for a tensor in what a record keeps.
#[pyclass(frozen)]
pub struct Slot(pub ValueId);

/// A copy of an array, and any other object itself. The model may change an array after a call, and
/// a tensor may come to share its memory.
pub fn unshared<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    if object.is_instance_of::<PyUntypedArray>() {
        ask!(object, copy())
    } else {
        Ok(object.clone())
    }
}

/// A tensor among the arguments of a call.
pub struct Operand {
    pub value: ValueId,
    pub tensor: Py<PyAny>,
}

impl Operand {
    pub fn tensor<'py>(&self, py: Python<'py>) -> Tensor<'py> {
        Tensor(self.tensor.bind(py).clone())
    }
}

struct Binding {
    tensor: Py<PyWeakrefReference>,
    value: ValueId,
}

/// The values of a recording, and which of them each living tensor is now.
pub struct Values {
    pub values: Vec<Value>,
    pub memories: Vec<Memory>,
    /// The tensors that outlast the call, as far as it has used them.
    pub state: Vec<Operand>,
    /// The names of all tensors that outlast the call, by their `id`.
    state_names: Py<PyDict>,
    bindings: HashMap<usize, Binding>,
}

/// Python's `id`.
fn id_of(object: &Bound<'_, PyAny>) -> usize {
    object.as_ptr().addr()
}

impl Values {
    pub fn new(state_names: Py<PyDict>) -> Values {
        Values {
            values: Vec::new(),
            memories: Vec::new(),
            state: Vec::new(),
            state_names,
            bindings: HashMap::new(),
        }
    }

    pub fn add_memory(&mut self, memory: Memory) -> MemoryId {
        self.memories.push(memory);
        self.memories.len() - 1
    }

    /// Makes a tensor a new value.
    pub fn bind(&mut self, tensor: &Tensor<'_>, memory: MemoryId) -> PyResult<ValueId> {
        let binding = Binding {
            tensor: PyWeakrefReference::new(&tensor.0)?.unbind(),
            value: self.values.len(),
        };
        self.values.push(Value {
            memory,
            strided: tensor.strided()?,
            float: tensor.float()?,
            is_private: false,
            is_chosen: false,
        });
        self.bindings.insert(id_of(&tensor.0), binding);
        Ok(self.values.len() - 1)
    }

    /// The value that an object is now, if it is a tensor that the call has met.
    pub fn bound_to(&self, object: &Bound<'_, PyAny>) -> Option<ValueId> {
        let binding = self.bindings.get(&id_of(object))?;
        // Another tensor may have had the same `id`, but then it has died.
        binding.tensor.bind(object.py()).upgrade()?;
        Some(binding.value)
    }

    /// The value that a tensor is now. A tensor of the model becomes one at its first use.
    pub fn find(&mut self, tensor: &Tensor<'_>) -> PyResult<ValueId> {
        let py = tensor.0.py();
        if let Some(value) = self.bound_to(&tensor.0) {
            return Ok(value);
        }
        let Some(name) = self.state_names.bind(py).get_item(id_of(&tensor.0))? else {
            return Err(Lost::new_err(
                "it uses a tensor that neither its arguments nor its weights give",
            ));
        };
        let memory = self.add_memory(Memory {
            is_state: true,
            origins: vec![name.extract()?],
            ..Memory::default()
        });
        let value = self.bind(tensor, memory)?;
        self.state.push(Operand {
            value,
            tensor: tensor.0.clone().unbind(),
        });
        Ok(value)
    }

    /// Arguments or results as a record keeps them. Their tensors are added to `operands`.
    pub fn with_slots<'py>(
        &mut self,
        object: &Bound<'py, PyAny>,
        operands: &mut Vec<Operand>,
    ) -> PyResult<Bound<'py, PyAny>> {
        mapped(object, &mut |item| {
            let Some(tensor) = Tensor::of(item)? else {
                if !tensors_in(item)?.is_empty() {
                    return Err(Lost::new_err("it passes tensors in a container of its own"));
                }
                return unshared(item);
            };
            let value = self.find(&tensor)?;
            if operands.iter().all(|operand| operand.value != value) {
                let tensor = tensor.0.unbind();
                operands.push(Operand { value, tensor });
            }
            Ok(Bound::new(item.py(), Slot(value))?.into_any())
        })
    }

    pub fn memory(&self, value: ValueId) -> &Memory {
        &self.memories[self.values[value].memory]
    }

    /// Whether the inputs decide a value's elements or its shape.
    pub fn varies(&self, value: ValueId) -> bool {
        self.memory(value).varies || self.values[value].is_chosen
    }

    /// Whether any value that [varies](Self::varies) lies in a memory.
    pub fn has_a_variable(&self, memory: MemoryId) -> bool {
        let is_chosen = |value: &Value| value.is_chosen && value.memory == memory;
        self.memories[memory].varies || self.values.iter().any(is_chosen)
    }

    pub fn any_varies(&self, values: &[ValueId]) -> bool {
        values.iter().any(|&value| self.varies(value))
    }

    /// The names of the model's tensors that some values are made of.
    pub fn origins(&self, values: &[ValueId]) -> impl Iterator<Item = String> {
        values
            .iter()
            .flat_map(|&value| self.memory(value).origins.iter().cloned())
    }

    /// The values whose tensors something still holds.
    pub fn living(&self, py: Python<'_>) -> impl Iterator<Item = ValueId> {
        self.bindings
            .values()
            .filter(move |binding| binding.tensor.bind(py).upgrade().is_some())
            .map(|binding| binding.value)
    }
}
