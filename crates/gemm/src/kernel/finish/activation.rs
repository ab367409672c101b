use std::{fmt, str::FromStr};

use conv_pack::cpu::Scalar;
use conv_pack::{Error, Result, ensure};

/// A function that a layer applies to each output, with the meaning that it has in PyTorch.
///
/// At a value `v` an activation errs by at most `1e-6 * max(1, |v|)`, or in f64 by 2^-29 times
/// that, and it keeps a NaN. For ReLU and its bounded forms, see
/// [`Conv::clamp`](crate::Conv::clamp), and for a slope in each channel
/// [`Conv::prelu`](crate::Conv::prelu). An activation parses from and displays as `NAME[:VALUE]`:
///
/// ```
/// use conv_gemm::Activation;
///
/// assert_eq!("leaky-relu:0.2".parse(), Ok(Activation::LeakyRelu(0.2)));
/// assert_eq!("elu".parse(), Ok(Activation::Elu(1.0)));
/// assert_eq!(Activation::GeluTanh.to_string(), "gelu-tanh");
/// ```
// Stored layers number the variants, so new ones go to the end.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Activation {
    /// `v`, or this slope times `v` below 0.
    LeakyRelu(f32),
    /// `v`, or this factor times `exp(v) - 1` below 0.
    Elu(f32),
    /// `1 / (1 + exp(-v))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `v * sigmoid(v)`, which is also called swish.
    Silu,
    /// `v * clamp(v + 3, 0, 6) / 6`.
    HardSwish,
    /// `v * (1 + erf(v / sqrt(2))) / 2`.
    Gelu,
    /// `v * (1 + tanh(sqrt(2 / pi) * (v + 0.044715 * v^3))) / 2`.
    GeluTanh,
    /// `clamp(v + 3, 0, 6) / 6`.
    HardSigmoid,
    /// `v * tanh(ln(1 + exp(v)))`.
    Mish,
}

use Activation::*;

impl Activation {
    /// Every kind, with PyTorch's default for a parameter.
    pub const ALL: &[Activation] = &[
        LeakyRelu(0.01),
        Elu(1.0),
        Sigmoid,
        Tanh,
        Silu,
        HardSwish,
        Gelu,
        GeluTanh,
        HardSigmoid,
        Mish,
    ];

    fn name(&self) -> &'static str {
        match self {
            LeakyRelu(_) => "leaky-relu",
            Elu(_) => "elu",
            Sigmoid => "sigmoid",
            Tanh => "tanh",
            Silu => "silu",
            HardSwish => "hard-swish",
            Gelu => "gelu",
            GeluTanh => "gelu-tanh",
            HardSigmoid => "hard-sigmoid",
            Mish => "mish",
        }
    }

    pub(super) fn parameter(&mut self) -> Option<&mut f32> {
        match self {
            LeakyRelu(value) | Elu(value) => Some(value),
            _ => None,
        }
    }

    /// The activation's slope or alpha as a layer in `f64` takes it, or 0 if it has none.
    pub fn value_f64(self) -> f64 {
        self.value().double
    }

    /// The slope or alpha, or 0. An f64 layer takes it as the decimal number that it was written
    /// as, such as 0.01.
    pub(crate) fn value(mut self) -> Scalar {
        let single = self.parameter().map_or(0.0, |value| *value);
        Scalar {
            single,
            double: as_written(single),
        }
    }

    pub(crate) fn check(mut self) -> Result<()> {
        ensure!(
            self.parameter().is_none_or(|value| value.is_finite()),
            "the activation {self} needs a finite value"
        );
        Ok(())
    }
}

/// The shortest decimal number that rounds to this value.
pub fn as_written(value: f32) -> f64 {
    if value.fract() == 0.0 {
        value.into()
    } else {
        value.to_string().parse().unwrap_or(value.into())
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = { *self }.parameter().map(|value| format!(":{value}"));
        f.pad(&format!("{}{}", self.name(), value.unwrap_or_default()))
    }
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Activation> {
        let (name, value) = text
            .split_once(':')
            .map_or((text, None), |(name, value)| (name, Some(value)));
        let names: Vec<_> = Activation::ALL.iter().map(Activation::name).collect();
        let name = Error::parse_choice("activation", &names, name)?;
        let mut activation =
            Activation::ALL[names.iter().take_while(|&&other| other != name).count()];
        if let Some(value) = value {
            let slot = activation.parameter().ok_or_else(|| {
                Error::Invalid(format!("{name} takes no value, such as {value:?}"))
            })?;
            *slot = value.parse().map_err(|_| {
                Error::Invalid(format!("the value {value:?} of {name} is not a number"))
            })?;
        }
        activation.check().map(|()| activation)
    }
}
