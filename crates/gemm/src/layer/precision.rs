use std::{fmt, str::FromStr};

use conv_pack::{Error, Result};

/// How many digits the products of a float layer keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Precision {
    /// All the digits of `f32`, or of `f64` in a layer of that type.
    #[default]
    Full,
    /// Products may be made in 16-bit fixed point, where that is quicker. It needs no calibration.
    ///
    /// An output errs by at most `4e-3 * max|x| * sum|w|` over its own window, and on ordinary data
    /// each output channel is right to 1.5e-3. It is for tensors of `f32`, `f16` and `bf16`.
    Fast,
}

impl Precision {
    /// Every choice.
    pub const ALL: &[Precision] = &[Precision::Full, Precision::Fast];
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Precision::Full => "full",
            Precision::Fast => "fast",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Precision> {
        Error::parse_choice("precision", Precision::ALL, name)
    }
}
