//! Notes what a call writes to and what it gives, and adds it to the draft.

use pyo3::prelude::*;

use super::Tape;
use crate::errors::Lost;
use crate::torch::draft::Port;
use crate::torch::names;
use crate::torch::node::Handle;
use crate::torch::tensor::{Tensor, ask};
use crate::torch::values::{Call, Memory, MemoryId, Operand, Role, ValueId};

/// A call that has begun.
pub struct Running {
    pub call: Call,
    pub operands: Vec<Operand>,
    /// The handles of the results, if the engine takes the call.
    pub handles: Vec<Handle>,
    /// Whether the call may give its operand back at any size, and then does nothing.
    pub may_be_idle: bool,
}

impl Running {
    /// The operands that a tensor shares its memory with.
    pub fn operands_under(&self, tensor: &Tensor<'_>) -> PyResult<Vec<ValueId>> {
        let mut values = Vec::new();
        for operand in &self.operands {
            if tensor.shares_memory_with(&operand.tensor(tensor.0.py()))? {
                values.push(operand.value);
            }
        }
        Ok(values)
    }
}

impl Tape {
    /// Notes that a call is about to write to a tensor.
    pub(super) fn write(&mut self, running: &mut Running, tensor: &Tensor<'_>) -> PyResult<()> {
        for operand in running.operands_under(tensor)? {
            let id = self.values.values[operand].memory;
            let memory = &self.values.memories[id];
            // An instance norm may write its statistics back unchanged. Its reader knows when it
            // changes them.
            if running.call.role == Role::Engine && !memory.varies {
                continue;
            }
            if memory.is_state {
                return Err(Lost::new_err("it changes a tensor of its own"));
            }
            self.size_questions += usize::from(memory.may_be_a_view);
            running.call.written.push(id);
        }
        for input in &mut self.inputs {
            let own = input.operand.tensor(tensor.0.py());
            if input.original.is_none() && own.shares_memory_with(tensor)? {
                if self.guide.is_some() {
                    return Err(Lost::new_err("it changes an input"));
                }
                input.original = Some(ask!(own.without_repeats()?.0, clone())?.unbind());
            }
        }
        Ok(())
    }

    /// Binds the results of a call that is no question, and adds it to the draft.
    pub(super) fn note_results(
        &mut self,
        running: &mut Running,
        returned: &Bound<'_, PyAny>,
        results: &[Tensor<'_>],
    ) -> PyResult<()> {
        let place = self.calls.len();
        if running.call.role == Role::Engine && self.note_engines(running, returned)? {
            return Ok(());
        }
        let gives_operand = running
            .operands
            .first()
            .is_some_and(|it| returned.is(&it.tensor));
        if running.may_be_idle && gives_operand && running.call.written.is_empty() {
            return Ok(());
        }
        self.bind_results(running, results)?;
        let call = &mut running.call;
        if call.role == Role::View && running.handles.len() == results.len() {
            let handles = std::mem::take(&mut running.handles);
            self.draft
                .open_stretch()
                .add_view(place, &call.results, handles);
        } else {
            call.leave_to_pytorch();
            let changes_a_variable = call
                .written
                .iter()
                .any(|&it| self.values.has_a_variable(it));
            self.draft
                .add_call(place, &call.operands, changes_a_variable);
        }
        Ok(())
    }

    /// Notes the result of an operator that has been read, and tells whether the engine can give
    /// it.
    fn note_engines(
        &mut self,
        running: &mut Running,
        returned: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let Some(result) = Tensor::of(returned)? else {
            return Ok(false);
        };
        let written = running.call.written.first().copied();
        // A function that has nothing to do may give its operand back, which the engine would not.
        let is_alias = written.is_none() && !running.operands_under(&result)?.is_empty();
        if is_alias || result.float()?.is_none() {
            return Ok(false);
        }
        let memory = written.unwrap_or_else(|| self.values.add_memory(Memory::varying()));
        let id = self.add_result(&result, memory, running.handles.remove(0))?;
        running.call.results.push(id);
        self.draft.open_stretch().layers += usize::from(running.call.layer.is_some());

        // In 3-D, PyTorch chooses by the size among kernels that differ in the layouts that they
        // keep.
        let mut operands = running
            .call
            .operands
            .iter()
            .map(|&id| &self.values.values[id].strided);
        if operands.any(|operand| operand.shape.len() == 5 && !operand.is_contiguous()) {
            self.has_strides_from_sizes = true;
            self.size_questions += 1;
        }
        Ok(true)
    }

    /// Makes a tensor a result of the open stretch.
    pub(super) fn add_result(
        &mut self,
        result: &Tensor<'_>,
        memory: MemoryId,
        handle: Handle,
    ) -> PyResult<ValueId> {
        let id = self.values.bind(result, memory)?;
        self.values.values[id].is_private = true;
        let value = self.values.values[id].clone();
        self.draft
            .open_stretch()
            .add_result(Port { id, value, handle });
        Ok(id)
    }

    /// Binds the results of a call that the engine does not compute, though it may look through it.
    fn bind_results(&mut self, running: &mut Running, results: &[Tensor<'_>]) -> PyResult<()> {
        let operands = &running.call.operands;
        let varies = self.values.any_varies(operands);
        let origins: Vec<String> = self.values.origins(operands).filter(|_| !varies).collect();
        for &id in operands {
            self.values.values[id].is_private = false;
        }
        for &id in &running.call.written {
            self.values.memories[id].take_in(varies, &origins);
            self.values.memories[id].is_written_by_pytorch = true;
        }
        for tensor in results {
            let memory = match running.operands_under(tensor)?.first() {
                Some(&operand) => self.values.values[operand].memory,
                None => {
                    let mut memory = Memory {
                        may_be_a_view: names::copies_only_if_needed(&running.call.name),
                        ..Memory::default()
                    };
                    memory.take_in(varies, &origins);
                    self.values.add_memory(memory)
                }
            };
            let id = self.values.bind(tensor, memory)?;
            self.values.values[id].is_chosen = varies && !self.values.memories[memory].varies;
            running.call.results.push(id);
        }
        Ok(())
    }
}
