//! The list of CPUs, and the way from a value to the code that is compiled for it.

use std::{fmt, ops::Deref, str::FromStr};

use super::descriptor::Descriptor;
use super::simd::{Routine, Simd};
use crate::error::{Error, Result};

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
    /// For tests. It comes last, because stored layers number the others.
    #[cfg(feature = "plain-vnni")]
    #[doc(hidden)]
    PlainVnni,
}

/// Evaluates `$body` with `$simd` naming the vectors of `$isa`, or `$absent` if this target has none.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr, $absent:expr) => {
        with_simd!(@ $isa, $simd, $body, $absent,
            Portable: super::portable::Portable, if all();
            Avx2: super::avx2::Avx2, if target_arch = "x86_64";
            Avx512: super::avx512::Avx512<false>, if target_arch = "x86_64";
            Avx512Vnni: super::avx512::Avx512<true>, if target_arch = "x86_64";
            PlainVnni: super::plain_vnni::PlainVnni, if feature = "plain-vnni";
        )
    };
    (@ $isa:expr, $simd:ident, $body:expr, $absent:expr, $($variant:ident: $type:ty, if $target:meta;)*) => {
        match $isa {
            $(#[cfg($target)] Isa::$variant => {
                type $simd = $type;
                $body
            })*
            #[allow(unreachable_patterns)]
            _ => $absent,
        }
    };
}

impl Isa {
    /// Every instruction set, from the lowest to the highest.
    pub const ALL: &[Isa] = &[Isa::Portable, Isa::Avx2, Isa::Avx512, Isa::Avx512Vnni];

    /// The highest instruction set of this CPU.
    pub fn best() -> Isa {
        Isa::ALL.iter().copied().rfind(|isa| isa.is_available()).unwrap_or(Isa::Portable)
    }

    /// Whether this CPU has the instruction set.
    pub fn is_available(self) -> bool {
        with_simd!(self, S => (S::CPU.detect)(), false)
    }

    #[doc(hidden)]
    pub fn require(self) -> Result<Cpu> {
        let lacking =
            || Error::Unsupported(format!("this CPU lacks {self}: its best instruction set is {}", Isa::best()));
        self.is_available().then_some(Cpu(self)).ok_or_else(lacking)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Isa> {
        Error::parse_choice("instruction set", Isa::ALL, name)
    }
}

/// An instruction set that this process is known to have. It dereferences to its [`Descriptor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu(Isa);

/// Something that is made for one type of vectors, such as a table of kernels.
pub trait Visitor {
    type Output;

    fn visit<S: Simd>(self, simd: S) -> Self::Output;
}

impl Cpu {
    pub fn best() -> Cpu {
        Cpu(Isa::best())
    }

    pub fn isa(self) -> Isa {
        self.0
    }

    /// Runs a routine on this CPU's [base](Simd::Base) vectors.
    #[inline(always)]
    pub fn run<R: Routine>(self, routine: R) -> R::Output {
        // SAFETY: a `Cpu` is made only of what was detected.
        with_simd!(self.0, S => unsafe { S::assume() }.base().run(routine), unreachable!())
    }

    #[inline(always)]
    pub fn visit<V: Visitor>(self, visitor: V) -> V::Output {
        // SAFETY: a `Cpu` is made only of what was detected.
        with_simd!(self.0, S => visitor.visit(unsafe { S::assume() }), unreachable!())
    }
}

impl Deref for Cpu {
    type Target = Descriptor;

    #[inline]
    fn deref(&self) -> &Descriptor {
        with_simd!(self.0, S => &S::CPU, unreachable!())
    }
}
