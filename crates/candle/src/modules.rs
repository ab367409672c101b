//! The modules and their constructors. Each holds candle-nn's own, for what the engine does not
//! take.

use candle_core::{Module, Result, Tensor};
use candle_nn::{
    Activation, BatchNorm, Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig,
    ConvTranspose2dConfig, VarBuilder,
};
use conv_gemm::Precision;

use crate::engine::{Engine, Layer};
use crate::volume::{self, Conv3dConfig};

macro_rules! modules {
    ($($(#[$doc:meta])* $origin:ident::$name:ident, $config:ty, $rank:literal axes, [$($constructor:ident),*],
       |$options:ident| $groups:expr, $output_padding:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            original: $origin::$name,
            engine: Engine,
        }

        impl $name {
            /// A layer with these weights, which are not copied before its first call.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self { original: $origin::$name::new(weight, bias, config), engine: Engine::default() }
            }

            /// The layer's options.
            pub fn config(&self) -> &$config {
                self.original.config()
            }

            /// The layer's weights.
            pub fn weight(&self) -> &Tensor {
                self.original.weight()
            }

            /// The layer's bias.
            pub fn bias(&self) -> Option<&Tensor> {
                self.original.bias()
            }

            /// Applies an activation to the output, in place of any earlier one. The engine
            /// computes ReLU, ReLU6, leaky ReLU, ELU, both sigmoids, SiLU, hard swish, Mish and the
            /// GELUs as it stores the output.
            #[must_use]
            pub fn fuse(mut self, activation: Activation) -> Self {
                self.engine = self.engine.afresh();
                self.engine.activation = Some(activation);
                self
            }

            /// With [`Precision::Fast`], lets the engine multiply in 16-bit fixed point. Tensors of
            /// f64 keep their precision.
            #[must_use]
            pub fn precision(mut self, precision: Precision) -> Self {
                self.engine = self.engine.afresh();
                self.engine.precision = precision;
                self
            }

            /// Promises that nothing will write to the weights or the bias, which then are not
            /// hashed at each call.
            #[must_use]
            pub fn frozen(mut self) -> Self {
                self.engine = self.engine.afresh();
                self.engine.frozen = true;
                self
            }
        }

        impl Module for $name {
            fn forward(&self, input: &Tensor) -> Result<Tensor> {
                let $options = self.config();
                let layer = Layer {
                    weight: self.weight(),
                    bias: self.bias(),
                    rank: $rank,
                    padding: $options.padding,
                    stride: $options.stride,
                    dilation: $options.dilation,
                    groups: $groups,
                    output_padding: $output_padding,
                };
                self.engine.forward(&layer, &self.original, input)
            }
        }

        $(
            #[doc = concat!("A [`", stringify!($name), "`] from a builder's `weight` and, unless the name says no, its `bias`.")]
            pub fn $constructor(
                in_channels: usize,
                out_channels: usize,
                kernel_size: usize,
                config: $config,
                builder: VarBuilder,
            ) -> Result<$name> {
                let original = $origin::$constructor(in_channels, out_channels, kernel_size, config, builder)?;
                Ok($name { original, engine: Engine::default() })
            }
        )*
    )*};
}

modules! {
    /// In place of [`candle_nn::Conv1d`].
    candle_nn::Conv1d, Conv1dConfig, 1 axes, [conv1d, conv1d_no_bias], |config| config.groups, None;
    /// In place of [`candle_nn::Conv2d`].
    candle_nn::Conv2d, Conv2dConfig, 2 axes, [conv2d, conv2d_no_bias], |config| config.groups, None;
    /// A convolution over depth, height and width. Where the engine does not run, it is a sum of
    /// candle's 2-D convolutions.
    volume::Conv3d, Conv3dConfig, 3 axes, [conv3d, conv3d_no_bias], |config| config.groups, None;
    /// In place of [`candle_nn::ConvTranspose1d`].
    candle_nn::ConvTranspose1d, ConvTranspose1dConfig, 1 axes, [conv_transpose1d, conv_transpose1d_no_bias],
        |config| config.groups, Some(config.output_padding);
    /// In place of [`candle_nn::ConvTranspose2d`].
    candle_nn::ConvTranspose2d, ConvTranspose2dConfig, 2 axes, [conv_transpose2d, conv_transpose2d_no_bias],
        |config| 1, Some(config.output_padding);
}

impl Conv2d {
    /// The layer that gives what a batch norm makes of this one's output. A fused activation comes
    /// after the norm.
    ///
    /// # Errors
    /// The norm has no weight and bias, or other channels.
    pub fn absorb_bn(&self, norm: &BatchNorm) -> Result<Self> {
        let mut original = self.original.absorb_bn(norm)?;
        // A norm keeps its running statistics as variables even for inference, but nobody takes
        // their gradient.
        let of_norm = norm.weight_and_bias().into_iter().flat_map(<[_; 2]>::from);
        if !of_norm
            .chain([self.weight()])
            .chain(self.bias())
            .any(Tensor::track_op)
        {
            original = candle_nn::Conv2d::new(
                original.weight().detach(),
                original.bias().map(Tensor::detach),
                *self.config(),
            );
        }
        Ok(Self {
            original,
            engine: self.engine.afresh(),
        })
    }
}
