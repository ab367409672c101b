//! The 3-D convolution that candle lacks, made of its 2-D one. It has gradients, and runs on any
//! device.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder, init};

/// The options of a [`Conv3d`](crate::Conv3d), each for all three axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv3dConfig {
    /// The zeros on each side. Default 0.
    pub padding: usize,
    /// Default 1.
    pub stride: usize,
    /// Default 1.
    pub dilation: usize,
    /// Default 1.
    pub groups: usize,
}

impl Default for Conv3dConfig {
    fn default() -> Self {
        Conv3dConfig {
            padding: 0,
            stride: 1,
            dilation: 1,
            groups: 1,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Conv3d {
    weight: Tensor,
    bias: Option<Tensor>,
    config: Conv3dConfig,
}

impl Conv3d {
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: Conv3dConfig) -> Self {
        Conv3d {
            weight,
            bias,
            config,
        }
    }

    pub fn config(&self) -> &Conv3dConfig {
        &self.config
    }

    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Conv3d {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Conv3dConfig {
            padding,
            stride,
            dilation,
            groups,
        } = self.config;
        let (batch, _, depth, ..) = input.dims5()?;
        let (_, _, taps, height, width) = self.weight.dims5()?;
        let fits =
            |(taps, size): (usize, &usize)| taps > 0 && (taps - 1) * dilation < size + 2 * padding;
        let has_zero = [stride, dilation, groups].contains(&0);
        if has_zero
            || ![taps, height, width]
                .into_iter()
                .zip(&input.dims()[2..])
                .all(fits)
        {
            bail!(
                "weights {:?} with {:?} do not fit the input {:?}",
                self.weight.dims(),
                self.config,
                input.dims()
            );
        }
        let planes = (depth + 2 * padding - (taps - 1) * dilation - 1) / stride + 1;
        let padded = input
            .pad_with_zeros(2, padding, padding)?
            .transpose(1, 2)?
            .contiguous()?;
        let of_tap = |tap: usize| {
            let met = Tensor::from_iter(
                (0..planes).map(|plane| (plane * stride + tap * dilation) as u32),
                input.device(),
            )?;
            let weight = self.weight.get_on_dim(2, tap)?.contiguous()?;
            padded
                .index_select(&met, 1)?
                .flatten_to(1)?
                .conv2d(&weight, padding, stride, dilation, groups)
        };
        let sums = (1..taps).try_fold(of_tap(0)?, |sums, tap| sums + of_tap(tap)?)?;
        let sums = sums
            .reshape([&[batch, planes], &sums.dims()[1..]].concat())?
            .transpose(1, 2)?
            .contiguous()?;
        match &self.bias {
            Some(bias) => sums.broadcast_add(&bias.reshape(((), 1, 1, 1))?),
            None => Ok(sums),
        }
    }
}

pub fn conv3d_no_bias(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: Conv3dConfig,
    builder: VarBuilder,
) -> Result<Conv3d> {
    let Some(channels) = inputs.checked_div(config.groups) else {
        bail!("0 groups: there must be at least 1")
    };
    let weight = builder.get_with_hints(
        (outputs, channels, kernel, kernel, kernel),
        "weight",
        init::DEFAULT_KAIMING_NORMAL,
    )?;
    Ok(Conv3d::new(weight, None, config))
}

pub fn conv3d(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: Conv3dConfig,
    builder: VarBuilder,
) -> Result<Conv3d> {
    let up = (inputs as f64).sqrt().recip();
    let bias = builder.get_with_hints(outputs, "bias", Init::Uniform { lo: -up, up })?;
    Ok(Conv3d {
        bias: Some(bias),
        ..conv3d_no_bias(inputs, outputs, kernel, config, builder)?
    })
}
