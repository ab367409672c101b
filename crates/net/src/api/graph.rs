//! Describing a network.

use std::cell::{Cell, RefCell};
use std::ops::{Add, Mul, Range, Sub};

use conv_gemm::{Activation, Layout, PaddingMode, PerAxis, Result};
use conv_pack::ensure;

use super::network::Network;
use super::plan::Number;
use crate::graph::layer::Layer;
use crate::graph::node::{Affine, Clamp, Curve, GroupNorm, Node, Nodes, Op, Output, Pad, Spatial};
use crate::graph::options::{BatchNorm, Interpolation, NewSize, Window};
use crate::graph::shapes::Shape;

/// A network that is being described. Its [`Tensor`]s have the operators as methods.
///
/// No operator fails: [`build`](Self::build) checks their options, and [`Network::plan`] their
/// shapes.
#[derive(Debug, Default)]
pub struct Graph {
    nodes: RefCell<Nodes>,
    /// The shape of each node's result for the inputs' examples, where those give it one.
    examples: RefCell<Vec<Option<Shape>>>,
    has_foreign_tensor: Cell<bool>,
}

/// A tensor of a [`Graph`]: a batch, channels, and from none to three spatial axes.
///
/// A batch of vectors has no spatial axis, and tokens are the pixels of one. Operators never mix
/// the images of a batch.
///
/// Tensors have `+`, `-` and `*`, with each other and with an `f64`. Either tensor may have one
/// pixel for all of the other's, as a gate does, or one channel.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Tensor<'g> {
    graph: &'g Graph,
    node: usize,
}

impl Graph {
    /// A graph without nodes.
    pub fn new() -> Graph {
        Graph::default()
    }

    /// Adds an input, whose axes come in this order. Tokens of the shape
    /// `[batch, tokens, features]` are [`Layout::Nhwc`].
    pub fn input(&self, layout: Layout) -> Tensor<'_> {
        self.add("input", Op::Input(layout), &[])
    }

    /// Adds an [input](Self::input) with an example of its shape, from which later tensors can
    /// [tell theirs](Tensor::example_shape). The network still takes any batch and size.
    pub fn input_like(&self, shape: &[usize], layout: Layout) -> Tensor<'_> {
        let input = self.input(layout);
        self.examples.borrow_mut()[input.node] = Shape::read(shape, layout).ok();
        input
    }

    /// The tensor with this [number](Tensor::number), if the graph has so many.
    pub fn tensor(&self, number: usize) -> Option<Tensor<'_>> {
        (number < self.nodes.borrow().nodes.len()).then_some(Tensor {
            graph: self,
            node: number,
        })
    }

    /// Makes a tensor the next output, with its axes in this order.
    pub fn output(&self, tensor: Tensor<'_>, layout: Layout) {
        let node = self.node_of(tensor);
        self.nodes
            .borrow_mut()
            .outputs
            .push(Output { node, layout });
    }

    /// Puts the channels of some tensors side by side.
    pub fn concat(&self, parts: &[Tensor<'_>]) -> Tensor<'_> {
        self.add("cat", Op::Concat, parts)
    }

    /// The network, for tensors of type `T`.
    ///
    /// # Errors
    /// There is no output, an operator's options are wrong, or its layers are not all in f64 or all
    /// in narrower floats, as `T` is.
    pub fn build<T: Number>(&self) -> Result<Network<T>> {
        ensure!(
            !self.has_foreign_tensor.get(),
            "a tensor of another graph was used in this one"
        );
        Network::of(self.nodes.borrow().clone())
    }

    fn node_of(&self, tensor: Tensor<'_>) -> usize {
        self.has_foreign_tensor
            .set(self.has_foreign_tensor.get() || !std::ptr::eq(self, tensor.graph));
        tensor.node
    }

    fn add(&self, title: &str, op: Op, operands: &[Tensor<'_>]) -> Tensor<'_> {
        let operands: Vec<usize> = operands
            .iter()
            .map(|&operand| self.node_of(operand))
            .collect();
        let example = self.example_of(&op, &operands);
        self.examples.borrow_mut().push(example);
        let nodes = &mut self.nodes.borrow_mut().nodes;
        nodes.push(Node {
            op,
            operands,
            title: title.to_owned(),
            name: String::new(),
        });
        Tensor {
            graph: self,
            node: nodes.len() - 1,
        }
    }

    fn example_of(&self, op: &Op, operands: &[usize]) -> Option<Shape> {
        let examples = self.examples.borrow();
        let shapes: Vec<&Shape> = operands
            .iter()
            .map(|&operand| examples.get(operand)?.as_ref())
            .collect::<Option<_>>()?;
        if shapes.is_empty() {
            return None;
        }
        self.nodes.borrow().result_shape(op, &shapes).ok()
    }

    fn layer_number(&self, layer: Layer) -> usize {
        let layers = &mut self.nodes.borrow_mut().layers;
        layers
            .iter()
            .position(|known| known.is(&layer))
            .unwrap_or_else(|| {
                layers.push(layer);
                layers.len() - 1
            })
    }
}

fn doubles<T: Copy + Into<f64>>(numbers: &[T]) -> Vec<f64> {
    numbers.iter().map(|&number| number.into()).collect()
}

impl<'g> Tensor<'g> {
    fn then(self, title: &str, op: Op) -> Self {
        self.graph.add(title, op, &[self])
    }

    /// Names the operator that gives this tensor, for messages and for printing the network.
    pub fn named(self, name: impl Into<String>) -> Self {
        self.graph.nodes.borrow_mut().nodes[self.node].name = name.into();
        self
    }

    /// The tensor's place in its graph. A front end that owns the graph keeps this in place of the
    /// tensor, which borrows it.
    pub fn number(self) -> usize {
        self.node
    }

    /// The tensor's shape for the [examples of the inputs](Graph::input_like). `None` if an input
    /// that it comes from has no example, or if an operator on the way does not fit them.
    pub fn example_shape(self, layout: Layout) -> Option<Vec<usize>> {
        let examples = self.graph.examples.borrow();
        Some(examples[self.node].as_ref()?.axes(layout))
    }

    /// A convolution, with all its options but its layout.
    pub fn conv(self, layer: impl Into<Layer>) -> Self {
        let layer = layer.into();
        let title = match layer.outline() {
            Ok(outline) if outline.is_transposed => format!("conv_transpose{}d", outline.axes),
            Ok(outline) => format!("conv{}d", outline.axes),
            Err(_) => "conv".to_owned(),
        };
        self.then(&title, Op::Conv(self.graph.layer_number(layer)))
    }

    /// A linear layer on the channels of each vector, pixel or token. It is a
    /// [`Conv`](conv_gemm::Conv) whose weights have the shape `[outputs, inputs, 1]`.
    pub fn linear(self, layer: impl Into<Layer>) -> Self {
        self.then("linear", Op::Linear(self.graph.layer_number(layer.into())))
    }

    /// `x * scale + shift`. Each list has one number for all channels, or one for each. After a
    /// norm, they are its weight and its bias.
    pub fn affine<T: Copy + Into<f64>>(self, scale: &[T], shift: &[T]) -> Self {
        self.then(
            "affine",
            Op::Affine(Affine {
                scale: doubles(scale),
                shift: doubles(shift),
            }),
        )
    }

    /// A batch norm with its running statistics.
    pub fn batch_norm<T: Copy + Into<f64>>(self, norm: BatchNorm<'_, T>) -> Self {
        let BatchNorm {
            mean,
            variance,
            weight,
            bias,
            epsilon,
        } = norm;
        let mut affine = Affine {
            scale: Vec::new(),
            shift: Vec::new(),
        };
        // Lists of unequal lengths leave it empty, which `build` refuses.
        if [variance, weight, bias]
            .iter()
            .all(|list| list.len() == mean.len())
        {
            for channel in 0..mean.len() {
                let scale = weight[channel].into() / (variance[channel].into() + epsilon).sqrt();
                affine.scale.push(scale);
                affine
                    .shift
                    .push(bias[channel].into() - mean[channel].into() * scale);
            }
        }
        self.then("batch_norm", Op::Affine(affine))
    }

    /// Brings each of so many groups of channels to a mean of 0 and a variance of 1, over all
    /// pixels of an image.
    pub fn group_norm(self, groups: usize, epsilon: f64) -> Self {
        self.then(
            "group_norm",
            Op::GroupNorm(GroupNorm {
                groups: Some(groups),
                epsilon,
            }),
        )
    }

    /// A [group norm](Self::group_norm) with each channel as a group.
    pub fn instance_norm(self, epsilon: f64) -> Self {
        self.then(
            "instance_norm",
            Op::GroupNorm(GroupNorm {
                groups: None,
                epsilon,
            }),
        )
    }

    /// Brings the channels of each vector, pixel or token to a mean of 0 and a variance of 1.
    pub fn layer_norm(self, epsilon: f64) -> Self {
        self.then("layer_norm", Op::LayerNorm(epsilon))
    }

    /// Keeps the values from `low` to `high`. A NaN stays a NaN.
    pub fn clamp(self, low: f64, high: f64) -> Self {
        let title = if low == 0.0 && high == f64::INFINITY {
            "relu"
        } else {
            "clamp"
        };
        self.then(title, Op::Clamp(Clamp { low, high }))
    }

    /// Clamps from 0 to infinity.
    pub fn relu(self) -> Self {
        self.clamp(0.0, f64::INFINITY)
    }

    /// An activation. In f64, its slope or alpha stands for its decimal number, so that 0.1 is 0.1.
    pub fn activation(self, activation: Activation) -> Self {
        self.activation_f64(activation, activation.value_f64())
    }

    /// [`activation`](Self::activation) with `value` in the place of its slope or alpha, if it has
    /// one.
    pub fn activation_f64(self, activation: Activation, value: f64) -> Self {
        let activation = match activation {
            Activation::LeakyRelu(_) => Activation::LeakyRelu(value as f32),
            Activation::Elu(_) => Activation::Elu(value as f32),
            other => other,
        };
        let text = activation
            .to_string()
            .replace("hard-", "hard")
            .replace('-', "_");
        let title = text.split(':').next().unwrap_or_default();
        self.then(title, Op::Curve(Curve::Named(activation, value)))
    }

    /// Multiplies what lies below 0 by a slope. There is one for all channels, or one for each.
    pub fn prelu<T: Copy + Into<f64>>(self, slopes: &[T]) -> Self {
        self.then("prelu", Op::Curve(Curve::Slopes(doubles(slopes))))
    }

    /// Surrounds each image. `amounts` lists the beginnings of all spatial axes and then their
    /// ends, such as `[top, left, bottom, right]`. With zeros, a negative amount cuts pixels off.
    pub fn pad(self, amounts: &[isize], mode: PaddingMode) -> Self {
        self.then(
            "pad",
            Op::Spatial(Spatial::Pad(Pad {
                amounts: amounts.to_vec(),
                mode,
                value: 0.0,
            })),
        )
    }

    /// [Pads](Self::pad) with a constant.
    pub fn pad_with(self, amounts: &[isize], value: f64) -> Self {
        self.then(
            "pad",
            Op::Spatial(Spatial::Pad(Pad {
                amounts: amounts.to_vec(),
                mode: PaddingMode::Zeros,
                value,
            })),
        )
    }

    /// Some of the channels. Nothing is copied.
    pub fn slice(self, channels: Range<usize>) -> Self {
        self.then("slice", Op::Slice(channels))
    }

    /// Makes each pixel a block with `factor` pixels along every spatial axis, which take its
    /// channels in turn.
    pub fn pixel_shuffle(self, factor: usize) -> Self {
        self.then("pixel_shuffle", Op::PixelShuffle(factor))
    }

    /// Makes each image a vector, channel after channel, as PyTorch's `flatten(1)` does.
    pub fn flatten(self) -> Self {
        self.then("flatten", Op::Flatten)
    }

    /// Gives the pixels another spatial size, and keeps their order. That turns an image into
    /// tokens, or a vector into an image of one pixel, and back. Nothing is copied.
    pub fn reshape_pixels(self, size: &[usize]) -> Self {
        self.then("reshape", Op::Reshape(size.to_vec()))
    }

    /// The greatest value in each window. A NaN counts as the greatest.
    pub fn max_pool(self, window: Window) -> Self {
        self.then("max_pool", Op::Spatial(Spatial::MaxPool(window)))
    }

    /// The mean of each window.
    pub fn avg_pool(self, window: Window) -> Self {
        self.then("avg_pool", Op::Spatial(Spatial::AveragePool(window)))
    }

    /// The greatest value in each of the windows that divide an image into this size.
    pub fn adaptive_max_pool(self, size: impl Into<PerAxis>) -> Self {
        self.then(
            "adaptive_max_pool",
            Op::Spatial(Spatial::AdaptiveMaxPool(size.into())),
        )
    }

    /// The mean of each of the windows that divide an image into this size.
    pub fn adaptive_avg_pool(self, size: impl Into<PerAxis>) -> Self {
        self.then(
            "adaptive_avg_pool",
            Op::Spatial(Spatial::AdaptiveAveragePool(size.into())),
        )
    }

    /// The mean over all pixels, which leaves one.
    pub fn global_avg_pool(self) -> Self {
        self.then("global_avg_pool", Op::Mean)
    }

    /// The greatest value of all pixels, which leaves one.
    pub fn global_max_pool(self) -> Self {
        self.then(
            "global_max_pool",
            Op::Spatial(Spatial::AdaptiveMaxPool(1.into())),
        )
    }

    /// Resizes each image to a size.
    pub fn resize_to(self, size: impl Into<PerAxis>, interpolation: Interpolation) -> Self {
        self.then(
            "resize",
            Op::Spatial(Spatial::Resize(NewSize::Fixed(size.into()), interpolation)),
        )
    }

    /// Resizes each image by one factor for all axes, or one for each. The size is rounded down.
    pub fn resize_by(self, factors: &[f64], interpolation: Interpolation) -> Self {
        self.then(
            "resize",
            Op::Spatial(Spatial::Resize(
                NewSize::Factors(factors.to_vec()),
                interpolation,
            )),
        )
    }
}

impl<'g> Add for Tensor<'g> {
    type Output = Tensor<'g>;

    fn add(self, other: Self) -> Self {
        self.graph.add("add", Op::Add, &[self, other])
    }
}

impl<'g> Sub for Tensor<'g> {
    type Output = Tensor<'g>;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl<'g> Mul for Tensor<'g> {
    type Output = Tensor<'g>;

    fn mul(self, other: Self) -> Self {
        self.graph.add("mul", Op::Multiply, &[self, other])
    }
}

impl<'g> Add<f64> for Tensor<'g> {
    type Output = Tensor<'g>;

    fn add(self, shift: f64) -> Self {
        self.then(
            "add",
            Op::Affine(Affine {
                scale: vec![1.0],
                shift: vec![shift],
            }),
        )
    }
}

impl<'g> Sub<f64> for Tensor<'g> {
    type Output = Tensor<'g>;

    fn sub(self, shift: f64) -> Self {
        self + -shift
    }
}

impl<'g> Mul<f64> for Tensor<'g> {
    type Output = Tensor<'g>;

    fn mul(self, scale: f64) -> Self {
        self.then(
            "mul",
            Op::Affine(Affine {
                scale: vec![scale],
                shift: vec![0.0],
            }),
        )
    }
}
