use std::marker::PhantomData;

use conv_pack::{Element, Isa, Layout, Padding, PerAxis, Result};

use super::plan::Plan;
use super::ready::Ready;
use crate::layer::algorithm::Algorithm;
use crate::layer::description::Layer;
use crate::layer::element::{Byte, Float, Weight};
use crate::layer::packings::Packings;
use crate::layer::quantization::Quantization;
use crate::layer::stage::Bias;
use crate::layer::weights::Weights;
use crate::planner;

/// A convolution layer with its weights, for inputs of type `X` and outputs of type `Y`.
///
/// The options mean what they do in ONNX's `Conv` and `ConvTranspose`. None of them fails: [`plan`](Self::plan) checks
/// them all. A `Conv` keeps each packing of the weights that it has made, so planning it for another image size is
/// cheap. Setting an option forgets them.
///
/// | weights | starts as | can become |
/// | --- | --- | --- |
/// | `f32`, `f16`, `bf16` | input and output of that type | any other of the three, by [`activations`](Self::activations) |
/// | `i8`, `u8` | `u8` input, `i32` output | [`i8` input](Self::signed_input), then [`f32`](Self::dequantize) or [8-bit](Self::requantize) output |
///
/// Floats and integers do not mix:
///
/// ```compile_fail
/// let plan = conv_gemm::Conv::new(&[1_i8], &[1, 1, 1]).plan(&[4]).unwrap();
/// plan.run(&[1.0_f32; 4]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv<X = f32, Y = X> {
    pub(super) layer: Layer,
    pub(super) packings: Packings,
    pub(super) types: PhantomData<fn(X) -> Y>,
}

impl<X: Element, Y: Element> Conv<X, Y> {
    /// A layer with a copy of `weights`, whose `shape` is `K x C/G x kernel...` with 1 to 3 spatial axes: output
    /// channels, input channels of one group, and the filter's size.
    pub fn new<W: Weight<Input = X, Output = Y>>(weights: &[W], shape: &[usize]) -> Self {
        let layer = Layer::new(Weights::copy(weights.len(), std::iter::once(weights)), shape);
        Conv { layer, packings: Packings::default(), types: PhantomData }
    }

    fn with<X2, Y2>(mut self, change: impl FnOnce(&mut Layer)) -> Conv<X2, Y2> {
        change(&mut self.layer);
        Conv { layer: self.layer, packings: Packings::default(), types: PhantomData }
    }

    /// The order of the weights. With [`Layout::Nhwc`] they and their shape are `K x kernel... x C/G`. Default
    /// [`Layout::Nchw`], whatever the [`layout`](Self::layout) of the images.
    pub fn weight_layout(self, layout: Layout) -> Self {
        self.with(|layer| layer.weight_layout = layout)
    }

    /// The order of the input, the output and the residual. Default [`Layout::Nchw`].
    pub fn layout(self, layout: Layout) -> Self {
        self.with(|layer| layer.layout = layout)
    }

    /// The step from one output to the next. Default 1.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        self.with(|layer| layer.stride = stride.into())
    }

    /// The step from one tap to the next. Default 1.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        self.with(|layer| layer.dilation = dilation.into())
    }

    /// What surrounds the input or, in a transposed layer, is cut from the output. Default none.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        self.with(|layer| layer.padding = padding.into())
    }

    /// Into how many groups the channels fall. As many as input channels make the layer depthwise. Default 1.
    pub fn groups(self, groups: usize) -> Self {
        self.with(|layer| layer.groups = groups)
    }

    /// Makes this a transposed convolution, whose weights are `C x K/G x kernel...`.
    pub fn transposed(self) -> Self {
        self.with(|layer| layer.transposed = true)
    }

    /// Positions added to the end of each axis of a transposed layer's output: fewer than the stride or the dilation.
    pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
        self.with(|layer| layer.output_padding = padding.into())
    }

    /// A real value to add to each output channel. An integer layer rounds it to a multiple of the input's scale
    /// times the weights'.
    pub fn bias(self, bias: &[f32]) -> Self {
        self.with(|layer| layer.stage.bias = Some(Bias::Real(bias.to_vec())))
    }

    /// Keeps the output from `low` to `high`, after the bias and the residual. The bounds are real values, except
    /// that they apply to an `i32` output as it is. A NaN stays a NaN.
    pub fn clamp(self, low: f32, high: f32) -> Self {
        self.with(|layer| layer.stage.clamp = [low, high])
    }

    /// Clamps from 0 to infinity.
    pub fn relu(self) -> Self {
        self.clamp(0.0, f32::INFINITY)
    }

    /// Forces an algorithm. One that cannot do the layer is an error, never a fallback.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.with(|layer| layer.algorithm = algorithm)
    }

    /// Allows only algorithms that add up the plain products, so that the error of each output is relative to its own
    /// terms, and a NaN reaches only the outputs whose window holds it.
    pub fn strict(self) -> Self {
        self.with(|layer| layer.strict = true)
    }

    /// Uses this instruction set instead of the CPU's best.
    pub fn isa(self, isa: Isa) -> Self {
        self.with(|layer| layer.isa = Some(isa))
    }

    /// The batch that the algorithm is chosen for. A plan runs any batch. Default 1.
    pub fn expected_batch(self, images: usize) -> Self {
        self.with(|layer| layer.expected_batch = images)
    }

    /// Checks the layer for images of this spatial size, chooses an algorithm and packs the weights.
    ///
    /// # Errors
    /// A shape, length or parameter is wrong, integer sums could pass 32 bits, a forced algorithm or instruction set
    /// cannot do the layer, or the packed weights cannot be allocated.
    pub fn plan(&self, input_size: &[usize]) -> Result<Plan<X, Y>> {
        Ready::new(&self.layer, &self.packings, [X::FORMAT, Y::FORMAT], input_size, None).map(Plan::new)
    }

    /// The names of all the plans that can do the layer, from the cheapest, for tests and for fitting prices.
    #[doc(hidden)]
    pub fn variants(&self, input_size: &[usize]) -> Result<Vec<String>> {
        planner::names(&self.layer, &self.layer.check(&self.packings, X::FORMAT, input_size)?)
    }

    /// The plan with one of those names.
    #[doc(hidden)]
    pub fn plan_variant(&self, input_size: &[usize], name: &str) -> Result<Plan<X, Y>> {
        Ready::new(&self.layer, &self.packings, [X::FORMAT, Y::FORMAT], input_size, Some(name)).map(Plan::new)
    }
}

impl<X: Float> Conv<X> {
    /// Changes the type of the input and the output. The weights keep their precision.
    pub fn activations<T: Float>(self) -> Conv<T> {
        self.with(|_| ())
    }
}

impl Conv<u8, i32> {
    /// Makes the input `i8`.
    pub fn signed_input(self) -> Conv<i8, i32> {
        self.with(|_| ())
    }
}

impl<X: Byte> Conv<X, i32> {
    /// Makes the output real values: `f32(sum) * (input scale * weight scale)`.
    pub fn dequantize(self) -> Conv<X, f32> {
        self.with(|_| ())
    }

    /// Makes the output bytes of the input's type:
    /// `saturate(round(f32(sum) * (input scale * weight scale / output scale)) + output zero point)`.
    pub fn requantize(self, output: Quantization) -> Conv<X, X> {
        self.with(|layer| layer.stage.output = output)
    }
}

impl<X: Byte, Y: Element> Conv<X, Y> {
    /// The scale and zero point of the input. Default 1 and 0. A plan can
    /// [change them](Plan::with_input_quantization) later.
    pub fn input_quantization(self, input: Quantization) -> Self {
        self.with(|layer| layer.input = input)
    }

    /// One scale for all weights, or one for each output channel. Default 1.
    pub fn weight_scales(self, scales: &[f32]) -> Self {
        self.with(|layer| layer.stage.weight_scales = scales.to_vec())
    }

    /// One zero point for all weights, or one for each output channel. Default 0.
    pub fn weight_zero_points(self, zero_points: &[i32]) -> Self {
        self.with(|layer| layer.weight_zero_points = zero_points.to_vec())
    }

    /// A value to add to each output channel's sum as it is. It replaces a real [`bias`](Self::bias).
    pub fn integer_bias(self, bias: &[i32]) -> Self {
        self.with(|layer| layer.stage.bias = Some(Bias::Integer(bias.to_vec())))
    }
}

impl<X: Byte> Conv<X, X> {
    /// The scale and zero point of the residual, once the output is [requantized](Conv::requantize). Default those of the output.
    pub fn residual_quantization(self, residual: Quantization) -> Self {
        self.with(|layer| layer.stage.residual = Some(residual))
    }
}
