//! Finds out whether the engine takes a call.

use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;

use super::Tape;
use crate::errors::Lost;
use crate::torch::names;
use crate::torch::node::Handle;
use crate::torch::operators::{Operator, operator};
use crate::torch::parameters::{Parameters, Read, Refusal, UNKNOWN_OPTIONS};
use crate::torch::reader::Reader;
use crate::torch::values::{Call, Role, ValueId};
use crate::torch::views::{View, view};

impl Tape {
    /// Reads a call as nodes of the engine, and gives the handles of its results. It gives none if
    /// the call stays in PyTorch.
    pub(super) fn read(
        &mut self,
        call: &mut Call,
        parameters: Parameters<'_>,
    ) -> PyResult<Vec<Handle>> {
        let py = parameters.args.py();
        let view = view(&call.name);
        let operator = operator(names::without_underscore(&call.name));
        if (view.is_none() && operator.is_none()) || !self.may_move(py, call)? {
            return Ok(Vec::new());
        }
        self.origins.extend(self.values.origins(&call.operands));
        let modules = call.modules.bind(py);
        let module: String = modules
            .get_item(modules.len().saturating_sub(1))?
            .extract()?;
        let mut reader = Reader {
            parameters,
            call,
            module: &module,
            values: &mut self.values,
            draft: &mut self.draft,
            layers: self.layers.get(),
            size_questions: (!self.has_shapes_from_values).then_some(&mut self.size_questions),
        };
        let reason = match read_with(&mut reader, operator, view) {
            Ok(handles) => {
                call.role = if view.is_some() {
                    Role::View
                } else {
                    Role::Engine
                };
                return Ok(handles);
            }
            Err(Refusal::Left(reason)) => reason,
            Err(Refusal::Raised(error)) => {
                let is_grave = error.is_instance_of::<Lost>(py)
                    || error.is_instance_of::<PyMemoryError>(py)
                    || !error.is_instance_of::<PyException>(py);
                if is_grave {
                    return Err(error);
                }
                UNKNOWN_OPTIONS.to_owned()
            }
        };
        call.leave_to_pytorch();
        if names::is_heavy(&call.name) {
            let module = names::shown(&module);
            let line = format!("{module}: {} stays in PyTorch: {reason}", call.name);
            self.left.push(line);
        }
        Ok(Vec::new())
    }

    /// Whether the engine could take a call, whatever its function does.
    fn may_move(&self, py: Python<'_>, call: &Call) -> PyResult<bool> {
        let home = call.function.bind(py).getattr_opt("__module__")?;
        let home: Option<String> = home.and_then(|home| home.extract().ok());
        // A number that varies can be no option of a node.
        let is_number = |&id: &ValueId| {
            let value = &self.values.values[id];
            let is_image = value.strided.shape.len() >= 2 && value.float.is_some();
            self.values.varies(id) && !is_image
        };
        Ok(home.is_none_or(|home| names::is_pytorchs(&home))
            && self.values.any_varies(&call.operands)
            && !call.operands.iter().any(is_number)
            && (!call.is_in_place || self.values.values[call.operands[0]].is_private))
    }
}

fn read_with(
    reader: &mut Reader<'_, '_>,
    operator: Option<Operator>,
    view: Option<View>,
) -> Read<Vec<Handle>> {
    if let Some(view) = view {
        let input = reader.input()?;
        let x = reader.pending(&input)?;
        return view(reader, &input, x);
    }
    reader.parameters.keyword::<Bound<'_, PyAny>>("inplace")?;
    let handles = operator.map(|operator| operator(reader)).transpose()?;
    reader.parameters.finish()?;
    Ok(Vec::from_iter(handles))
}
