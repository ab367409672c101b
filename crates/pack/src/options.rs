//! The values that describe a layer before they are checked.

use std::{fmt, str::FromStr};

use crate::{Error, Result, ensure};

/// The order of a tensor's axes, for any number of spatial axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Layout {
    /// Channels first: NCW, NCHW or NCDHW.
    #[default]
    Nchw,
    /// Channels last: NWC, NHWC or NDHWC.
    Nhwc,
}

impl Layout {
    /// The shape of a tensor in this order.
    pub fn shape(self, batch: usize, channels: usize, size: &[usize]) -> Vec<usize> {
        match self {
            Layout::Nchw => [&[batch, channels], size].concat(),
            Layout::Nhwc => [&[batch], size, &[channels]].concat(),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Layout::Nchw => "nchw",
            Layout::Nhwc => "nhwc",
        })
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Layout> {
        Error::parse_choice("layout", &[Layout::Nchw, Layout::Nhwc], name)
    }
}

/// One number for all spatial axes, or one for each: `2`, `[2, 1]`, a slice or a `Vec`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PerAxis(Vec<usize>);

impl PerAxis {
    /// One value for each of `rank` axes.
    #[doc(hidden)]
    pub fn resolve(&self, what: &str, rank: usize) -> Result<Vec<usize>> {
        let PerAxis(values) = self;
        ensure!(
            [1, rank].contains(&values.len()),
            "{what} {values:?}: give one number, or one for each of {rank} axes"
        );
        Ok(values.iter().copied().cycle().take(rank).collect())
    }
}

/// What surrounds the image: zeros, or the zero point of a quantized input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Padding {
    /// One number for all sides, one for both sides of each axis, or all beginnings and then all
    /// ends, such as `[top, left, bottom, right]`. Numbers, arrays and slices convert to this.
    Explicit(Vec<usize>),
    /// As much padding as makes the output the input's size over the stride, rounded up. Of an odd
    /// total, the larger half goes to the end.
    SameUpper,
    /// As much padding as [`SameUpper`](Self::SameUpper), with the larger half at the beginning.
    SameLower,
}

impl Padding {
    /// The pads before and after one of `rank` axes. `same` is the sum of both that the named
    /// paddings stand for.
    #[doc(hidden)]
    pub fn resolve(&self, axis: usize, rank: usize, same: usize) -> Result<[usize; 2]> {
        match self {
            Padding::SameUpper => Ok([same / 2, same - same / 2]),
            Padding::SameLower => Ok([same - same / 2, same / 2]),
            Padding::Explicit(pads) => {
                ensure!(
                    [1, rank, 2 * rank].contains(&pads.len()),
                    "padding {pads:?}: give one number, one for each of {rank} axes, or {} for \
                     beginnings and ends",
                    2 * rank
                );
                Ok([pads[axis % pads.len()], pads[(rank + axis) % pads.len()]])
            }
        }
    }
}

macro_rules! from_numbers {
    ($($type:ty: $make:path),*) => {$(
        impl From<usize> for $type {
            fn from(value: usize) -> Self {
                $make(vec![value])
            }
        }
        impl<const N: usize> From<[usize; N]> for $type {
            fn from(values: [usize; N]) -> Self {
                $make(values.to_vec())
            }
        }
        impl<const N: usize> From<&[usize; N]> for $type {
            fn from(values: &[usize; N]) -> Self {
                $make(values.to_vec())
            }
        }
        impl From<&[usize]> for $type {
            fn from(values: &[usize]) -> Self {
                $make(values.to_vec())
            }
        }
        impl From<Vec<usize>> for $type {
            fn from(values: Vec<usize>) -> Self {
                $make(values)
            }
        }
    )*};
}

from_numbers!(PerAxis: PerAxis, Padding: Padding::Explicit);
