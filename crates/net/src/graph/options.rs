//! The options of pools, resizes and batch norms.

use conv_gemm::PerAxis;

/// The window of a pool. Its options mean what they do in PyTorch, and are checked when the network
/// is planned.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[must_use]
pub struct Window {
    pub(crate) size: PerAxis,
    pub(crate) stride: PerAxis,
    pub(crate) padding: PerAxis,
    pub(crate) dilation: PerAxis,
    pub(crate) rounds_up: bool,
    pub(crate) counts_padding: bool,
}

impl Window {
    /// A window of this size, which moves on by its own size.
    pub fn new(size: impl Into<PerAxis>) -> Window {
        let size = size.into();
        let stride = size.clone();
        Window {
            size,
            stride,
            padding: 0.into(),
            dilation: 1.into(),
            rounds_up: false,
            counts_padding: true,
        }
    }

    /// The step from one output to the next.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Window {
        Window {
            stride: stride.into(),
            ..self
        }
    }

    /// The pad on both sides of each axis: at most half the window. Default none.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Window {
        Window {
            padding: padding.into(),
            ..self
        }
    }

    /// The step from one tap to the next, for a maximum only. Default 1.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Window {
        Window {
            dilation: dilation.into(),
            ..self
        }
    }

    /// Whether a last window that reaches past the padding gives an output too, if it starts before
    /// the image ends. Default no.
    pub fn ceil_mode(self, rounds_up: bool) -> Window {
        Window { rounds_up, ..self }
    }

    /// Whether an average counts the padding, as zeros. Default yes.
    pub fn count_include_pad(self, counts_padding: bool) -> Window {
        Window {
            counts_padding,
            ..self
        }
    }
}

/// How a resize finds the values between pixels, as PyTorch's `interpolate` does.
// Stored networks number the variants, so new ones go to the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Interpolation {
    /// The pixel under the first corner of each output pixel.
    Nearest,
    /// The pixel under the centre of each output pixel.
    NearestExact,
    /// Linear along each axis, with the edges of the two images aligned.
    Linear,
    /// Linear along each axis, with the centres of their outermost pixels aligned.
    LinearAlignCorners,
}

/// The size that a resize gives.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum NewSize {
    Fixed(PerAxis),
    /// One factor for all axes, or one for each.
    Factors(#[cfg_attr(feature = "serde", serde(with = "super::bits"))] Vec<f64>),
}

/// The numbers of a trained batch norm, with one of each for each channel.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm<'a, T = f32> {
    /// The running mean.
    pub mean: &'a [T],
    /// The running variance.
    pub variance: &'a [T],
    /// The factor after normalizing.
    pub weight: &'a [T],
    /// What is added last.
    pub bias: &'a [T],
    /// What is added to the variance. PyTorch's default is 1e-5.
    pub epsilon: f64,
}
