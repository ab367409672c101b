use conv_pack::{Element, Isa, Layout, Padding, PaddingMode, PerAxis, Result};

use super::kept::Kept;
use super::plan::Plan;
use crate::exec::workspace::Workspace;
use crate::kernel::finish::Activation;
use crate::layer::algorithm::Algorithm;
use crate::layer::cancel::{Cancel, NEVER};
use crate::layer::description::Layer;
use crate::layer::element::{Byte, Float, Weight};
use crate::layer::filters::Planning;
use crate::layer::packings::Packings;
use crate::layer::precision::Precision;
use crate::layer::quantization::Quantization;
use crate::layer::stage::{Bias, OutputStage};
use crate::layer::weights::Weights;
use crate::planner;

/// A convolution layer with its weights, for inputs of type `X` and outputs of type `Y`.
///
/// The options mean what they do in ONNX's `Conv` and `ConvTranspose`. None of them fails:
/// [`plan`](Self::plan) checks them all. A `Conv` chooses among few packings of its weights and
/// keeps them, so planning it for another image size is cheap. Options that act on the finished
/// sums keep them too: the bias, the scales, the activation and the clamp. Any other forgets them.
///
/// | weights | starts as | can become |
/// | --- | --- | --- |
/// | `f32`, `f16`, `bf16` | input and output of that type | any other of the three, by [`activations`](Self::activations), then [`f32` output](Self::full_output) |
/// | `f64`, by [`from_f64`](Self::from_f64) | input and output of that type | |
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
    packings: Packings,
    kept: Kept<X, Y>,
}

impl<X: Element, Y: Element> Conv<X, Y> {
    /// A layer with a copy of `weights`, whose `shape` is `K x C/G x kernel...` with 1 to 3 spatial
    /// axes: output channels, input channels of one group, and the filter's size.
    pub fn new<W: Weight<Input = X, Output = Y>>(weights: &[W], shape: &[usize]) -> Self {
        let layer = Layer::new(
            Weights::copy(weights.len(), std::iter::once(weights)),
            shape,
        );
        Conv::of(layer)
    }

    pub(super) fn of(layer: Layer) -> Self {
        Conv {
            layer,
            packings: Packings::default(),
            kept: Kept::default(),
        }
    }

    fn with<X2: Element, Y2: Element>(mut self, change: impl FnOnce(&mut Layer)) -> Conv<X2, Y2> {
        change(&mut self.layer);
        self.without_plans()
    }

    /// Each option would otherwise compile its own copy of the code that drops the plans and
    /// packings.
    #[inline(never)]
    fn without_plans<X2: Element, Y2: Element>(self) -> Conv<X2, Y2> {
        Conv::of(self.layer)
    }

    fn with_stage<Y2>(mut self, change: impl FnOnce(&mut OutputStage)) -> Conv<X, Y2> {
        change(&mut self.layer.stage);
        Conv {
            layer: self.layer,
            packings: self.packings,
            kept: self.kept.only_packings(),
        }
    }

    /// The order of the weights. With [`Layout::Nhwc`] they and their shape are
    /// `K x kernel... x C/G`. Default [`Layout::Nchw`], whatever the [`layout`](Self::layout) of
    /// the images.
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

    /// What lies in the padding. No padded copy of the input is made. A transposed layer has only
    /// the default, zeros.
    pub fn padding_mode(self, mode: PaddingMode) -> Self {
        self.with(|layer| layer.padding_mode = mode)
    }

    /// Into how many groups the channels fall. As many as input channels make the layer depthwise.
    /// Default 1.
    pub fn groups(self, groups: usize) -> Self {
        self.with(|layer| layer.groups = groups)
    }

    /// Makes this a transposed convolution, whose weights are `C x K/G x kernel...`.
    pub fn transposed(self) -> Self {
        self.with(|layer| layer.transposed = true)
    }

    /// Positions added to the end of each axis of a transposed layer's output: fewer than the
    /// stride or the dilation.
    pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
        self.with(|layer| layer.output_padding = padding.into())
    }

    /// A real value to add to each output channel. An integer layer rounds it to a multiple of the
    /// input's scale times the weights'.
    pub fn bias(self, bias: &[f32]) -> Self {
        self.with_stage(|stage| stage.bias = Some(Bias::Real(bias.to_vec())))
    }

    /// Applies a function to each output, after the bias and the residual. It needs real values, so
    /// an integer layer has to [dequantize](Conv::dequantize) or [requantize](Conv::requantize).
    pub fn activation(self, activation: Activation) -> Self {
        self.with_stage(|stage| {
            stage.activation = Some(activation);
            stage.double_parameter = None;
            stage.slopes = None;
        })
    }

    /// Multiplies what lies below 0 by a slope, in place of an [activation](Self::activation).
    /// There is one slope for all, or one for each output channel.
    pub fn prelu<T: Copy + Into<f64>>(self, slopes: &[T]) -> Self {
        let slopes = slopes.iter().map(|&slope| slope.into()).collect();
        self.with_stage(|stage| {
            stage.activation = None;
            stage.double_parameter = None;
            stage.slopes = Some(slopes);
        })
    }

    /// Adds a run's residual after the activation and the clamp instead of before them, as in
    /// `x + silu(conv(x))`.
    pub fn residual_last(self) -> Self {
        self.with_stage(|stage| stage.residual_last = true)
    }

    /// Keeps the output from `low` to `high`, after the bias, the residual and the activation. The
    /// bounds are real values, except that they apply to an `i32` output as it is. A NaN stays a
    /// NaN.
    pub fn clamp(self, low: f32, high: f32) -> Self {
        self.with_stage(|stage| {
            stage.clamp = [low, high];
            stage.double_clamp = None;
        })
    }

    /// Clamps from 0 to infinity.
    pub fn relu(self) -> Self {
        self.clamp(0.0, f32::INFINITY)
    }

    /// Forces an algorithm. One that cannot do the layer is an error, never a fallback.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.with(|layer| layer.algorithm = algorithm)
    }

    /// Allows only algorithms that add up the plain products: no transform, and no factored filter.
    pub fn strict(self) -> Self {
        self.with(|layer| layer.strict = true)
    }

    /// With [`Precision::Fast`], the planner may also multiply in 16-bit fixed point. A layer that
    /// would not gain keeps `f32`, and so does a [reproducible](Self::reproducible) one. It is an
    /// error together with [`strict`](Self::strict), in `f64` and in integers. Default
    /// [`Precision::Full`].
    pub fn precision(self, precision: Precision) -> Self {
        self.with(|layer| layer.precision = precision)
    }

    /// Gives floats the same bits on every instruction set, x86 and Arm alike. Integers always have
    /// them.
    ///
    /// The bits still depend on the other options and on the image size, and may change with the
    /// release. [`Isa::Portable`] is many times slower with this option.
    pub fn reproducible(self) -> Self {
        self.with(|layer| layer.reproducible = true)
    }

    /// Uses this instruction set instead of the CPU's best.
    pub fn isa(self, isa: Isa) -> Self {
        self.with(|layer| layer.isa = Some(isa))
    }

    /// The batch that the algorithm is chosen for. A plan runs any batch. Default 1.
    pub fn expected_batch(self, images: usize) -> Self {
        self.with(|layer| layer.expected_batch = images)
    }

    /// Checks the layer for images of this spatial size, chooses an algorithm and packs the
    /// weights.
    ///
    /// The layer keeps the plans of its last 16 sizes, and its last 8 packings as far as they fit
    /// twice the largest. A packing that is needed again after it had to make room stays in any
    /// case.
    ///
    /// # Errors
    /// A shape, length or parameter is wrong, integer sums could pass 32 bits, a forced algorithm
    /// or instruction set cannot do the layer, or the packed weights cannot be allocated.
    pub fn plan(&self, input_size: &[usize]) -> Result<Plan<X, Y>> {
        self.plan_unless(input_size, &NEVER)
    }

    /// [`plan`](Self::plan) with a flag that ends the packing early.
    ///
    /// # Errors
    /// It fails where [`plan`](Self::plan) does, or if the flag was set before the weights were
    /// packed.
    pub fn plan_unless(&self, input_size: &[usize], cancel: &Cancel) -> Result<Plan<X, Y>> {
        if let Some(plan) = self.find_plan(input_size) {
            return Ok(plan);
        }
        let plan = Plan::new(&self.layer, self.planning(cancel), input_size, None)?;
        self.kept.keep(plan.clone());
        Ok(plan)
    }

    fn planning<'a>(&'a self, cancel: &'a Cancel) -> Planning<'a> {
        Planning {
            packings: &self.packings,
            cancel,
        }
    }

    /// Convolves any number of whole images of this spatial size, and gives the output with its
    /// shape.
    ///
    /// The run takes the [plan](Self::plan) for that size. Any number of threads may call this at
    /// once.
    ///
    /// ```
    /// use conv_gemm::{Conv, Workspace};
    ///
    /// let smooth = Conv::new(&[0.5_f32, 0.5], &[1, 1, 2]);
    /// let mut workspace = Workspace::new();
    /// assert_eq!(
    ///     smooth.run(&[2.0, 4.0], &[2], &mut workspace)?,
    ///     (vec![3.0], vec![1, 1, 1])
    /// );
    /// assert_eq!(
    ///     smooth.run(&[2.0, 4.0, 8.0], &[3], &mut workspace)?,
    ///     (vec![3.0, 6.0], vec![1, 1, 2])
    /// );
    /// # Ok::<(), conv_gemm::Error>(())
    /// ```
    ///
    /// # Errors
    /// It fails where [`plan`](Self::plan) or [`Plan::run`] does.
    pub fn run(
        &self,
        images: &[X],
        input_size: &[usize],
        workspace: &mut Workspace,
    ) -> Result<(Vec<Y>, Vec<usize>)> {
        let plan = self.plan_unless(input_size, workspace.cancel_flag())?;
        Ok((
            plan.run_new(images, workspace)?,
            plan.output_shape(images.len() / plan.input_len()),
        ))
    }

    /// Another name for [`plan`](Self::plan).
    ///
    /// # Errors
    /// It fails where [`plan`](Self::plan) does.
    pub fn kept_plan(&self, input_size: &[usize]) -> Result<Plan<X, Y>> {
        self.plan(input_size)
    }

    /// The plan that is kept for a size, if there is one. This never plans, and so is always quick.
    pub fn find_plan(&self, input_size: &[usize]) -> Option<Plan<X, Y>> {
        self.kept.find(input_size)
    }

    /// The names of all the plans that can do the layer, from the cheapest, for tests and for
    /// fitting prices.
    #[doc(hidden)]
    pub fn variants(&self, input_size: &[usize]) -> Result<Vec<String>> {
        planner::names(
            &self.layer,
            &self
                .layer
                .check(self.planning(&NEVER), X::FORMAT, input_size)?,
        )
    }

    /// The plan with one of the names that [`variants`](Self::variants) gives.
    #[doc(hidden)]
    pub fn plan_variant(&self, input_size: &[usize], name: &str) -> Result<Plan<X, Y>> {
        Plan::new(&self.layer, self.planning(&NEVER), input_size, Some(name))
    }
}

impl Conv<f64> {
    /// [`new`](Self::new) for a layer in `f64`: its input, weights, sums and output. Every error
    /// bound is 2^-29 times that of `f32`.
    ///
    /// A slope, an alpha or a clamp that is given in `f32` stands for its decimal number, so that
    /// 0.1 is 0.1.
    ///
    /// ```
    /// let plan = conv_gemm::Conv::from_f64(&[1e-50, 1.0], &[1, 1, 2])
    ///     .bias_f64(&[0.0])
    ///     .plan(&[2])?;
    /// assert_eq!(plan.run(&[3.0, 0.0])?, [3.0 * 1e-50]);
    /// # Ok::<(), conv_gemm::Error>(())
    /// ```
    pub fn from_f64(weights: &[f64], shape: &[usize]) -> Self {
        Conv::of(Layer::new(
            Weights::copy(weights.len(), std::iter::once(weights)),
            shape,
        ))
    }

    /// [`bias`](Self::bias) with all the digits of `f64`.
    pub fn bias_f64(self, bias: &[f64]) -> Self {
        self.with_stage(|stage| {
            stage.bias = Some(Bias::Double(bytemuck::cast_slice(bias).to_vec()))
        })
    }

    /// [`clamp`](Self::clamp) with all the digits of `f64`.
    pub fn clamp_f64(self, low: f64, high: f64) -> Self {
        self.with_stage(|stage| stage.double_clamp = Some([low, high]))
    }

    /// [`activation`](Self::activation) with `value` in the place of its slope or alpha, if it has
    /// one.
    pub fn activation_f64(self, activation: Activation, value: f64) -> Self {
        self.activation(activation)
            .with_stage(|stage| stage.double_parameter = Some(value))
    }
}

impl<X: Float> Conv<X> {
    /// Changes the type of the input and the output. The weights keep their precision.
    pub fn activations<T: Float>(self) -> Conv<T> {
        self.with(|_| ())
    }

    /// Makes the output `f32`, so that the sums of an input in half precision keep their digits.
    pub fn full_output(self) -> Conv<X, f32> {
        self.with_stage(|_| ())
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
        self.with_stage(|_| ())
    }

    /// Makes the output bytes of the input's type: `saturate(round(f32(sum) * (input scale * weight
    /// scale / output scale)) + output zero point)`.
    pub fn requantize(self, output: Quantization) -> Conv<X, X> {
        self.with_stage(|stage| stage.output = output)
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
        self.with_stage(|stage| stage.weight_scales = scales.to_vec())
    }

    /// One zero point for all weights, or one for each output channel. Default 0.
    pub fn weight_zero_points(self, zero_points: &[i32]) -> Self {
        self.with(|layer| layer.weight_zero_points = zero_points.to_vec())
    }

    /// A value to add to each output channel's sum as it is. It replaces a real
    /// [`bias`](Self::bias).
    pub fn integer_bias(self, bias: &[i32]) -> Self {
        self.with_stage(|stage| stage.bias = Some(Bias::Integer(bias.to_vec())))
    }
}

impl<X: Byte> Conv<X, X> {
    /// The scale and zero point of the residual, once the output is
    /// [requantized](Conv::requantize). Default those of the output.
    pub fn residual_quantization(self, residual: Quantization) -> Self {
        self.with_stage(|stage| stage.residual = Some(residual))
    }
}
