//! What the operators and the views are read with: a call's tensors as handles, numbers and layers.

use std::sync::Arc;

use conv_net::Graph;
use pyo3::prelude::*;

use super::draft::Draft;
use super::names;
use super::node::{Handle, Node};
use super::parameters::{Parameters, Read, left};
use super::tensor::{Float, Tensor, ask};
use super::values::{Call, ValueId, Values};
use super::weights::{Geometry, Layers};

const NO_LAYER_BEFORE: &str = "no layer comes before it";

/// Reads one call. Nodes that it has added before it gives up are never read.
pub struct Reader<'a, 'py> {
    pub parameters: Parameters<'py>,
    pub call: &'a mut Call,
    /// The name of the innermost module that is running.
    pub module: &'a str,
    pub values: &'a mut Values,
    pub draft: &'a mut Draft,
    pub layers: &'a Layers,
    /// `None` once a size may follow from values, which no record can be tied to.
    pub size_questions: Option<&'a mut usize>,
}

impl<'py> Reader<'_, 'py> {
    /// The first parameter of most functions.
    pub fn input(&mut self) -> Read<Tensor<'py>> {
        self.parameters.required("input")
    }

    /// Notes that the call's nodes hold only for the sizes of these inputs.
    pub fn ask_sizes(&mut self) -> Read<()> {
        let Some(count) = &mut self.size_questions else {
            return left("its sizes may follow from values");
        };
        **count += 1;
        Ok(())
    }

    /// Adds an operator. Its result has the axes of its first operand.
    pub fn join(
        &mut self,
        operands: &[Handle],
        builder: impl for<'g> Fn(&'g Graph, &[conv_net::Tensor<'g>]) -> conv_net::Tensor<'g>
        + Send
        + Sync
        + 'static,
    ) -> Handle {
        let graph = self.draft.open_stretch().graph();
        let numbers = operands.iter().map(|handle| handle.node).collect();
        let node = Node::add(graph, Arc::new(builder), names::shown(self.module), numbers);
        let handle = Handle {
            node: node.number,
            axes: operands[0].axes.clone(),
        };
        self.call.nodes.push(node);
        self.call.scale = None;
        handle
    }

    /// Adds an operator of one operand.
    pub fn add(
        &mut self,
        x: Handle,
        builder: impl Fn(conv_net::Tensor<'_>) -> conv_net::Tensor<'_> + Send + Sync + 'static,
    ) -> Handle {
        self.join(&[x], move |_, operands| builder(operands[0]))
    }

    pub fn affine(&mut self, x: Handle, scale: Vec<f64>, shift: Vec<f64>) -> Handle {
        let noted = scale.clone();
        let y = self.add(x, move |x| x.affine(&scale, &shift));
        self.call.scale = Some(noted);
        y
    }

    /// The argument as a tensor, if it is one that the inputs decide.
    pub fn variable(&mut self, argument: &Bound<'py, PyAny>) -> Read<Option<Tensor<'py>>> {
        let Some(tensor) = Tensor::of(argument)? else {
            return Ok(None);
        };
        let value = self.values.find(&tensor)?;
        Ok(self.values.varies(value).then_some(tensor))
    }

    fn constant(&mut self, tensor: &Tensor<'py>) -> Read<ValueId> {
        let id = self.values.find(tensor)?;
        if self.values.varies(id) {
            return left("its weights depend on the input");
        }
        let value = &self.values.values[id];
        let is_real = value.float.is_some() || !ask!(tensor.0, is_complex())?.is_truthy()?;
        if !(tensor.is_cpu()? && tensor.is_strided()? && is_real && value.strided.elements() > 0) {
            return left("its weights are empty, sparse, complex or not on the CPU");
        }
        Ok(id)
    }

    /// The type that the call's variables are computed in.
    fn real(&self) -> Float {
        let is_double = |&id: &ValueId| {
            !self.values.varies(id) || self.values.values[id].float == Some(Float::F64)
        };
        if self.call.operands.iter().all(is_double) {
            Float::F64
        } else {
            Float::F32
        }
    }

    /// A number or a constant tensor, as finite numbers in a row.
    pub fn numbers(&mut self, constant: &Bound<'py, PyAny>) -> Read<Vec<f64>> {
        let numbers = match Tensor::of(constant)? {
            Some(tensor) => {
                let id = self.constant(&tensor)?;
                let value = &self.values.values[id];
                let is_double = value.float == Some(Float::F64) && !value.strided.shape.is_empty();
                if is_double && self.real() != Float::F64 {
                    return left("its constant makes it float64");
                }
                let array = tensor.to_array::<f64>(Float::F64)?;
                array.as_slice().map_err(PyErr::from)?.to_vec()
            }
            None => vec![constant.extract()?],
        };
        if !numbers.iter().all(|number| number.is_finite()) {
            return left("its numbers are not finite");
        }
        Ok(numbers)
    }

    /// The next parameter as [numbers](Self::numbers), if it is given.
    pub fn optional_numbers(&mut self, name: &str) -> Read<Option<Vec<f64>>> {
        let constant: Option<Bound<'py, PyAny>> = self.parameters.optional(name)?;
        constant.map(|it| self.numbers(&it)).transpose()
    }

    pub fn layer(
        &mut self,
        weight: &Tensor<'py>,
        bias: Option<&Tensor<'py>>,
        geometry: Geometry,
    ) -> Read<conv_net::Layer> {
        if let Some(bias) = bias {
            self.constant(bias)?;
        }
        let id = self.constant(weight)?;
        let origin = self.values.memory(id).origins.first();
        let origin = origin.map_or(self.module, String::as_str);
        let layer = self.layers.layer(origin, weight, bias, geometry)?;
        Ok(self.call.layer.insert(layer).engine.clone())
    }

    fn handle(&mut self, tensor: &Tensor<'py>) -> Read<Option<Handle>> {
        Ok(self.draft.handle(self.values.find(tensor)?))
    }

    /// A result of the open stretch. Light work on any other tensor would not repay a call of the
    /// engine.
    pub fn pending(&mut self, tensor: &Tensor<'py>) -> Read<Handle> {
        self.handle(tensor)?
            .map_or_else(|| left(NO_LAYER_BEFORE), Ok)
    }

    /// A tensor whose channels are its axis 1.
    pub fn image(&mut self, tensor: &Tensor<'py>) -> Read<Handle> {
        let axes = Vec::from_iter(1..tensor.shape()?.len());
        self.one_with_axes(tensor, &axes)
    }

    /// An [image](Self::image) with so many spatial axes.
    pub fn image_of(&mut self, tensor: &Tensor<'py>, spatial_axes: usize) -> Read<Handle> {
        if tensor.shape()?.len() != spatial_axes + 2 {
            return left("its input has no batch");
        }
        self.image(tensor)
    }

    /// A tensor whose channels are its last axis, whichever order its pixels have.
    pub fn rows(&mut self, tensor: &Tensor<'py>) -> Read<Handle> {
        let last = tensor.shape()?.len().saturating_sub(1);
        match self.handle(tensor)? {
            Some(handle) if handle.channel_axis() == last => Ok(handle),
            _ => self.one_with_axes(tensor, &Vec::from_iter([last].into_iter().chain(1..last))),
        }
    }

    /// Operands with the same axes, of which one at least is a result of the open stretch. If they
    /// `broadcast`, some may have a single pixel.
    pub fn alike(&mut self, tensors: &[Tensor<'py>], broadcast: bool) -> Read<Vec<Handle>> {
        let mut handles = tensors.iter().map(|tensor| self.handle(tensor));
        let Some(known) = handles.find_map(Result::transpose).transpose()? else {
            return left(NO_LAYER_BEFORE);
        };
        let mut sizes: Vec<Vec<usize>> = Vec::new();
        for tensor in tensors {
            let shape = tensor.shape()?;
            if shape.len() != known.rank() {
                return left("its operands have different ranks");
            }
            sizes.push(known.pixel_axes().iter().map(|&axis| shape[axis]).collect());
        }
        sizes.retain(|size| !broadcast || size.iter().any(|&side| side != 1));
        if sizes.iter().any(|size| *size != sizes[0]) {
            return left("it broadcasts along some pixels");
        }
        self.with_axes(tensors, &known.axes)
    }

    fn one_with_axes(&mut self, tensor: &Tensor<'py>, axes: &[usize]) -> Read<Handle> {
        Ok(self
            .with_axes(std::slice::from_ref(tensor), axes)?
            .remove(0))
    }

    fn with_axes(&mut self, tensors: &[Tensor<'py>], axes: &[usize]) -> Read<Vec<Handle>> {
        let real = self.real();
        let mut ids = Vec::with_capacity(tensors.len());
        for tensor in tensors {
            let id = self.values.find(tensor)?;
            ids.push(id);
            let value = &self.values.values[id];
            let has_floats = value.float.is_some() && value.strided.elements() > 0;
            let is_usable = tensor.is_plain()? && tensor.is_cpu()? && has_floats;
            if !(is_usable && self.values.varies(id)) {
                return left("its input is a constant, or no floats on the CPU");
            }
            let shape = &value.strided.shape;
            let has_batch = shape.first() == self.values.values[ids[0]].strided.shape.first();
            let has_type = value.float.map(Float::real) == Some(real);
            if !((2..=5).contains(&shape.len()) && has_batch && has_type) {
                return left("its inputs are no images of one batch and type");
            }
        }
        Ok(self.draft.handles(&ids, self.values, axes, real))
    }
}
