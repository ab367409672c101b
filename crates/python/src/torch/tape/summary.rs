//! A call as plain data, for `_old_ranges.py`, which matches calls to the first stored format.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::torch::values::{Call, Role, ValueId, Values};
use crate::torch::weights::Layer;

#[pyclass(frozen, get_all)]
pub struct Summary {
    name: String,
    modules: Py<PyTuple>,
    /// Only the operands that vary.
    operands: Vec<ValueId>,
    results: Vec<ValueId>,
    is_moved: bool,
    scale: Option<Vec<f64>>,
    layer: Option<LayerSummary>,
}

#[pyclass(frozen)]
#[derive(Clone)]
struct LayerSummary(std::sync::Arc<Layer>);

#[pymethods]
impl LayerSummary {
    #[getter]
    fn name(&self) -> &str {
        &self.0.key.name
    }

    #[getter]
    fn weight(&self) -> &Py<PyAny> {
        &self.0.weight.copy
    }

    #[getter]
    fn filters(&self) -> usize {
        self.0.filters
    }

    /// `None` unless the layer is transposed.
    #[getter]
    fn transposed_stride(&self) -> Option<Vec<usize>> {
        let geometry = &self.0.key.geometry;
        geometry.is_transposed().then(|| geometry.stride.clone())
    }
}

impl Summary {
    pub fn of(py: Python<'_>, call: &Call, values: &Values) -> Summary {
        let operands = call.operands.iter().copied();
        Summary {
            name: call.name.clone(),
            modules: call.modules.clone_ref(py),
            operands: operands.filter(|&id| values.varies(id)).collect(),
            results: call.results.clone(),
            is_moved: call.role != Role::PyTorch,
            scale: call.scale.clone(),
            layer: call.layer.clone().map(LayerSummary),
        }
    }
}
