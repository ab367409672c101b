//! Makes a network of the nodes that Python lists.

use conv_gemm::{Conv, Element, Layout, Padding};
use conv_net::{BatchNorm, Graph, Interpolation, Tensor, Window};
use numpy::{PyReadonlyArray1, PyReadonlyArrayDyn, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::exception;

/// The weights of a layer, which networks share.
#[pyclass(frozen)]
pub struct Weights(conv_net::Layer);

#[derive(FromPyObject)]
enum Floats<'py> {
    Single(PyReadonlyArrayDyn<'py, f32>),
    Double(PyReadonlyArrayDyn<'py, f64>),
}

#[derive(FromPyObject)]
struct Geometry {
    stride: Vec<usize>,
    /// `None` stands for "same".
    padding: Option<Vec<usize>>,
    dilation: Vec<usize>,
    groups: usize,
    /// `None` unless the layer is transposed.
    output_padding: Option<Vec<usize>>,
}

impl Geometry {
    fn apply<X: Element>(self, conv: Conv<X>) -> Conv<X> {
        let padding = self.padding.map_or(Padding::SameUpper, Padding::from);
        let conv = conv
            .stride(self.stride)
            .padding(padding)
            .dilation(self.dilation)
            .groups(self.groups);
        match self.output_padding {
            Some(output_padding) => conv.transposed().output_padding(output_padding),
            None => conv,
        }
    }
}

#[pymethods]
impl Weights {
    #[new]
    fn new(
        name: String,
        weight: Floats<'_>,
        bias: Floats<'_>,
        geometry: Geometry,
    ) -> PyResult<Self> {
        Ok(Weights(match (weight, bias) {
            (Floats::Single(weight), Floats::Single(bias)) => {
                let conv = Conv::new(weight.as_slice()?, weight.shape()).bias(bias.as_slice()?);
                conv_net::Layer::named(name, geometry.apply(conv))
            }
            (Floats::Double(weight), Floats::Double(bias)) => {
                let conv =
                    Conv::from_f64(weight.as_slice()?, weight.shape()).bias_f64(bias.as_slice()?);
                conv_net::Layer::named(name, geometry.apply(conv))
            }
            _ => {
                return Err(PyValueError::new_err(
                    "the weights and the bias have different types",
                ));
            }
        }))
    }

    fn output_size(&self, input_size: Vec<usize>) -> PyResult<Vec<usize>> {
        self.0.output_size(&input_size).map_err(exception)
    }
}

#[derive(FromPyObject)]
pub struct Node<'py> {
    /// The name of a method of [`Tensor`] or of [`Graph`].
    operator: String,
    /// The earlier nodes that it reads.
    operands: Vec<usize>,
    options: Bound<'py, PyTuple>,
    name: String,
}

#[derive(FromPyObject)]
pub struct Output {
    node: usize,
    channels_last: bool,
}

fn layout(channels_last: bool) -> Layout {
    if channels_last {
        Layout::Nhwc
    } else {
        Layout::Nchw
    }
}

pub fn graph(nodes: &[Node<'_>], outputs: &[Output]) -> PyResult<Graph> {
    let graph = Graph::new();
    let mut tensors = Vec::with_capacity(nodes.len());
    for node in nodes {
        let operands: Vec<Tensor<'_>> = node
            .operands
            .iter()
            .map(|&operand| tensors[operand])
            .collect();
        tensors.push(node.add_to(&graph, &operands)?.named(&node.name));
    }
    outputs
        .iter()
        .for_each(|output| graph.output(tensors[output.node], layout(output.channels_last)));
    Ok(graph)
}

impl<'py> Node<'py> {
    fn option<T: for<'a> FromPyObject<'a, 'py, Error: Into<PyErr>>>(
        &self,
        index: usize,
    ) -> PyResult<T> {
        self.options.get_item(index)?.extract().map_err(Into::into)
    }

    fn sizes(&self, index: usize) -> PyResult<Vec<usize>> {
        self.option(index)
    }

    fn numbers(&self, index: usize) -> PyResult<Vec<f64>> {
        Ok(self
            .options
            .get_item(index)?
            .extract::<PyReadonlyArray1<'_, f64>>()?
            .as_array()
            .to_vec())
    }

    fn layer(&self) -> PyResult<conv_net::Layer> {
        Ok(self
            .options
            .get_item(0)?
            .getattr("weights")?
            .cast::<Weights>()?
            .get()
            .0
            .clone())
    }

    fn window(&self) -> PyResult<Window> {
        let window = Window::new(self.sizes(0)?)
            .stride(self.sizes(1)?)
            .padding(self.sizes(2)?)
            .dilation(self.sizes(3)?);
        Ok(window
            .ceil_mode(self.option(4)?)
            .count_include_pad(self.option(5)?))
    }

    fn interpolation(&self) -> PyResult<Interpolation> {
        Ok(match self.option::<String>(1)?.as_str() {
            "nearest" => Interpolation::Nearest,
            "nearest-exact" => Interpolation::NearestExact,
            _ if self.option(2)? => Interpolation::LinearAlignCorners,
            _ => Interpolation::Linear,
        })
    }

    fn add_to<'g>(&self, graph: &'g Graph, operands: &[Tensor<'g>]) -> PyResult<Tensor<'g>> {
        let Some(&x) = operands.first() else {
            return Ok(graph.input(layout(self.option(0)?)));
        };
        Ok(match self.operator.as_str() {
            "conv" => x.conv(self.layer()?),
            "linear" => x.linear(self.layer()?),
            "affine" => x.affine(&self.numbers(0)?, &self.numbers(1)?),
            "batch_norm" => x.batch_norm(BatchNorm {
                mean: &self.numbers(0)?,
                variance: &self.numbers(1)?,
                weight: &self.numbers(2)?,
                bias: &self.numbers(3)?,
                epsilon: self.option(4)?,
            }),
            "group_norm" => x.group_norm(self.option(0)?, self.option(1)?),
            "instance_norm" => x.instance_norm(self.option(0)?),
            "layer_norm" => x.layer_norm(self.option(0)?),
            "clamp" => x.clamp(self.option(0)?, self.option(1)?),
            "activation" => x.activation_f64(
                self.option::<String>(0)?.parse().map_err(exception)?,
                self.option(1)?,
            ),
            "prelu" => x.prelu(&self.numbers(0)?),
            "add" => x + operands[1],
            "mul" => x * operands[1],
            "concat" => graph.concat(operands),
            "slice" => x.slice(self.option(0)?..self.option(1)?),
            "pad" => x.pad(
                &self.option::<Vec<isize>>(0)?,
                self.option::<String>(1)?.parse().map_err(exception)?,
            ),
            "pad_with" => x.pad_with(&self.option::<Vec<isize>>(0)?, self.option(1)?),
            "pixel_shuffle" => x.pixel_shuffle(self.option(0)?),
            "flatten" => x.flatten(),
            "reshape_pixels" => x.reshape_pixels(&self.sizes(0)?),
            "max_pool" => x.max_pool(self.window()?),
            "avg_pool" => x.avg_pool(self.window()?),
            "adaptive_max_pool" => x.adaptive_max_pool(self.sizes(0)?),
            "adaptive_avg_pool" => x.adaptive_avg_pool(self.sizes(0)?),
            "global_avg_pool" => x.global_avg_pool(),
            "resize_to" => x.resize_to(self.sizes(0)?, self.interpolation()?),
            "resize_by" => x.resize_by(&self.option::<Vec<f64>>(0)?, self.interpolation()?),
            other => {
                return Err(PyValueError::new_err(format!(
                    "no operator is called {other:?}"
                )));
            }
        })
    }
}
