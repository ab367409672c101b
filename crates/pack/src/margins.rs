//! Padding that repeats the image.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// What lies in the padding. Pads may be of any size, as in `numpy.pad`.
///
/// | mode | around `a b c` | NumPy | PyTorch | SciPy's `ndimage` |
/// | --- | --- | --- | --- | --- |
/// | `Zeros` | `0 0 a b c 0 0` | `constant` | `zeros` | `constant` |
/// | `Reflect` | `c b a b c b a` | `reflect` | `reflect` | `mirror` |
/// | `Symmetric` | `b a a b c c b` | `symmetric` | | `reflect` |
/// | `Replicate` | `a a a b c c c` | `edge` | `replicate` | `nearest` |
/// | `Circular` | `b c a b c a b` | `wrap` | `circular` | `wrap` |
// Stored layers number the variants, so new ones go to the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum PaddingMode {
    /// Zeros, or the zero point of a quantized input.
    #[default]
    Zeros,
    /// The image, mirrored about its outermost pixel.
    Reflect,
    /// The image, mirrored about its edge.
    Symmetric,
    /// The outermost pixel.
    Replicate,
    /// The other end of the image.
    Circular,
}

use PaddingMode::*;

impl PaddingMode {
    /// Every mode.
    pub const ALL: &[PaddingMode] = &[Zeros, Reflect, Symmetric, Replicate, Circular];
}

impl fmt::Display for PaddingMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for PaddingMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<PaddingMode> {
        Error::parse_choice("padding mode", PaddingMode::ALL, name)
    }
}

/// How a larger image is made of a stored one, whose pixels its margins repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Margins {
    /// How the margins repeat the image. The mode is never [`Zeros`].
    pub mode: PaddingMode,
    /// Where the stored image starts in the larger one.
    pub before: [usize; 3],
    /// The size of the stored image.
    pub stored: [usize; 3],
    /// The number of signals that take turns along the width. Each has margins of its own.
    pub interleaved: usize,
}

impl Margins {
    /// The stored position that a position of the larger image shows.
    #[inline]
    pub fn source(&self, axis: usize, position: usize) -> usize {
        let at = position.wrapping_sub(self.before[axis]) as isize;
        let size = self.stored[axis] as isize;
        let is_interleaved = axis >= 2 && self.interleaved != 1;
        if !is_interleaved || (0..size).contains(&at) {
            return self.shown(at, size);
        }
        let signals = self.interleaved as isize;
        self.shown(at.div_euclid(signals), size / signals) * self.interleaved
            + at.rem_euclid(signals) as usize
    }

    /// The position in `0..size` that the mode shows at `at`, which may lie on either side.
    #[inline]
    fn shown(&self, at: isize, size: isize) -> usize {
        // Most pads are narrower than the image, and need no division.
        let wrapped = |period: isize| match at {
            _ if (-period..0).contains(&at) => at + period,
            _ if (0..period).contains(&at) => at,
            _ => at.rem_euclid(period.max(1)),
        };
        let mirrored = |period: isize, turn: isize| wrapped(period).min(turn - wrapped(period));
        let source = match self.mode {
            _ if (0..size).contains(&at) => at,
            Reflect => mirrored(2 * size - 2, 2 * size - 2),
            Symmetric => mirrored(2 * size, 2 * size - 1),
            Circular => wrapped(size),
            Replicate | Zeros => at.clamp(0, size - 1),
        };
        source as usize
    }
}
