//! Following: a recording at new sizes that computes no layer.
//!
//! The module's Python runs again, and has to make the calls of an earlier record, its *guide*,
//! though their options may differ. In place of each result of the engine it gets a tensor with the
//! right shape and strides, and no contents. Python that looked at contents would have left no guide.

use pyo3::prelude::*;

use super::Tape;
use super::running::Running;
use crate::errors::Lost;
use crate::torch::names;
use crate::torch::record::Record;
use crate::torch::strides::{Strided, have_same_unit_axes};
use crate::torch::tensor::Tensor;
use crate::torch::values::{Role, Value};

/// Whether an operator gives results of the same type and layout on either value.
pub fn is_alike(old: &Value, new: &Value) -> bool {
    old.float == new.float && old.strided.arrangement() == new.strided.arrangement()
}

/// A tensor of this shape that is laid out as a result of the guide was. `None` if other axes have
/// size 1, since PyTorch may then choose other strides.
pub fn stand_in_for<'py>(
    py: Python<'py>,
    old: &Value,
    shape: Vec<usize>,
) -> PyResult<Option<Tensor<'py>>> {
    let is_alike = have_same_unit_axes(&shape, &old.strided.shape);
    let Some(float) = old.float.filter(|_| is_alike) else {
        return Ok(None);
    };
    Tensor::empty(py, &Strided::dense(shape, &old.strided.order()), float).map(Some)
}

impl Tape {
    /// Checks a call against the guide, and gives what stands in for its result. `None` if PyTorch
    /// has to make the call.
    pub(super) fn follow<'py>(
        &mut self,
        py: Python<'py>,
        guide: &Record,
        running: &mut Running,
    ) -> PyResult<Option<Tensor<'py>>> {
        let call = &running.call;
        let old = guide.calls.get(self.place_in_guide()).filter(|old| {
            old.function.bind(py).eq(&call.function).unwrap_or(false)
                && old.operands.len() == call.operands.len()
                && old.is_in_place == call.is_in_place
        });
        let Some(old) = old else {
            return match names::question(&call.name) {
                Some(_) => Ok(None),
                None => Err(Lost::new_err("it takes another way")),
            };
        };

        // No operator is watched, so the guide tells which operands are written to.
        let mut has_same_layouts = true;
        for (index, &id) in old.operands.iter().enumerate() {
            let operand = &running.operands[index];
            has_same_layouts &= is_alike(&guide.values[id], &self.values.values[operand.value]);
            if old.written.contains(&guide.values[id].memory) {
                let tensor = operand.tensor(py);
                self.write(running, &tensor)?;
            }
        }

        if !(has_same_layouts && old.role == Role::Engine && running.call.role == Role::Engine) {
            return Ok(None);
        }
        // A pad that adds nothing keeps any strides, and another only those of a memory format.
        let first = &self.values.values[running.operands[0].value];
        if running.call.name == "pad" && !first.strided.has_a_memory_format() {
            return Ok(None);
        }
        let Some(shape) = self.draft.open_stretch().shape(&running.handles[0]) else {
            return Ok(None);
        };
        if old.written.is_empty() {
            return stand_in_for(py, &guide.values[old.results[0]], shape);
        }
        let changed = &running.operands[0];
        let keeps_shape = self.values.values[changed.value].strided.shape == shape;
        Ok(keeps_shape.then(|| changed.tensor(py)))
    }
}
