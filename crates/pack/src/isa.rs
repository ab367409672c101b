use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// An instruction set. The order is that of preference: only [`is_available`](Self::is_available) tells what a CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Isa {
    /// No intrinsics: runs on every CPU.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with the 8-bit dot products of VNNI.
    Avx512Vnni,
}

impl Isa {
    /// Every instruction set, from the lowest to the highest.
    pub const ALL: &[Isa] = &[Isa::Portable, Isa::Avx2, Isa::Avx512, Isa::Avx512Vnni];

    /// The highest instruction set of this CPU.
    pub fn best() -> Isa {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! has {
                ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
            }
            match (has!("avx2", "fma", "f16c"), has!("avx512f", "avx512bw", "avx512dq", "avx512vl")) {
                (true, true) if has!("avx512vnni") => return Isa::Avx512Vnni,
                (true, true) => return Isa::Avx512,
                (true, false) => return Isa::Avx2,
                (false, _) => {}
            }
        }
        Isa::Portable
    }

    /// Whether this CPU has the instruction set.
    pub fn is_available(self) -> bool {
        self <= Isa::best()
    }

    #[doc(hidden)]
    pub fn require(self) -> Result<Isa> {
        let lacking =
            || Error::Unsupported(format!("this CPU lacks {self}: its best instruction set is {}", Isa::best()));
        self.is_available().then_some(self).ok_or_else(lacking)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Isa::Portable => "portable",
            Isa::Avx2 => "avx2",
            Isa::Avx512 => "avx512",
            Isa::Avx512Vnni => "avx512vnni",
        })
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Isa> {
        Error::parse_choice("instruction set", Isa::ALL, name)
    }
}
