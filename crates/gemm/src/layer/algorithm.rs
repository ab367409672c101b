use std::{fmt, str::FromStr};

use conv_pack::{Error, Result};

/// How a convolution is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Algorithm {
    /// Whichever the cost model expects to be fastest. The choice never depends on timing or on the
    /// batch that arrives.
    #[default]
    Auto,
    /// The packed matrix product on the virtual im2col matrix. It can do every layer.
    Gemm,
    /// Plain sums with pixels, groups or output channels in the lanes, whichever suits the layer. A
    /// filter that is an outer product may run as one pass for each axis, unless the layer is
    /// strict.
    Direct,
    /// Fewer multiplications for short filters, along any axes and at any stride. Integers stay
    /// exact.
    Winograd,
    /// Far fewer multiplications for long filters along 1 to 3 axes. Integers stay exact.
    Fft,
}

impl Algorithm {
    /// Every choice.
    pub const ALL: &[Algorithm] = &[
        Algorithm::Auto,
        Algorithm::Gemm,
        Algorithm::Direct,
        Algorithm::Winograd,
        Algorithm::Fft,
    ];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Algorithm::Auto => "auto",
            Algorithm::Gemm => "gemm",
            Algorithm::Direct => "direct",
            Algorithm::Winograd => "winograd",
            Algorithm::Fft => "fft",
        })
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Algorithm> {
        Error::parse_choice("algorithm", Algorithm::ALL, name)
    }
}
