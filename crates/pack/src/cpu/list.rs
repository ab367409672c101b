//! The list of CPUs, and the way from a value to the code that is compiled for it.

use std::{cmp::Ordering, fmt, ops::Deref, str::FromStr};

use super::descriptor::Descriptor;
use super::model::{FEWEST_BYTES, MODEL};
use super::real::Real;
use super::simd::{Native, Routine, Simd};
use crate::error::{Error, Result};

/// An instruction set. Sets compare by preference, as in [`ALL`](Self::ALL). A CPU need not have
/// all that are below its best: only [`is_available`](Self::is_available) tells.
// Stored layers number the variants, so new ones go to the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// AVX2 with the 8-bit dot products of AVX-VNNI.
    AvxVnni,
    /// The vectors of every 64-bit Arm CPU.
    Neon,
    /// NEON with the 8-bit dot product `sdot`.
    NeonDot,
    /// For tests: the kernels of AVX-512 VNNI on any x86-64 CPU.
    #[cfg(feature = "plain-vnni")]
    #[doc(hidden)]
    PlainVnni,
    /// For tests: the kernels of AVX-VNNI on any CPU with AVX2.
    #[cfg(feature = "plain-vnni")]
    #[doc(hidden)]
    ImitatedAvxVnni,
}

/// What a [`Cpu`] is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Role {
    Fastest,
    Reproducible,
    /// The CPU has the [`MODEL`]'s descriptor, and runs nothing.
    Model,
}

/// Evaluates `$body` with `$simd` naming the vectors of `$cpu`, or `$absent` if it has none on this
/// target.
macro_rules! with_simd {
    ($cpu:expr, $simd:ident => $body:expr, $absent:expr) => {
        with_simd!(@ $cpu, $simd, $body, $absent,
            Portable, Fastest: super::portable::Portable, if all();
            Portable, Reproducible: super::portable::Fused, if all();
            Avx2, Fastest | Reproducible: super::avx2::Avx2<{ super::avx2::PAIRS }>, if target_arch = "x86_64";
            AvxVnni, Fastest | Reproducible: super::avx2::Avx2<{ super::avx2::VNNI }>, if target_arch = "x86_64";
            Avx512, Fastest | Reproducible: super::avx512::Avx512<false>, if target_arch = "x86_64";
            Avx512Vnni, Fastest | Reproducible: super::avx512::Avx512<true>, if target_arch = "x86_64";
            Neon, Fastest | Reproducible: super::neon::Neon<false>, if target_arch = "aarch64";
            NeonDot, Fastest | Reproducible: super::neon::Neon<true>, if target_arch = "aarch64";
            PlainVnni, Fastest: super::plain_vnni::PlainVnni, if all(feature = "plain-vnni", target_arch = "x86_64");
            ImitatedAvxVnni, Fastest: super::avx2::Avx2<{ super::avx2::IMITATED_VNNI }>,
                if all(feature = "plain-vnni", target_arch = "x86_64");
        )
    };
    (@ $cpu:expr, $simd:ident, $body:expr, $absent:expr, $($isa:ident, $($role:ident)|*: $type:ty, if $target:meta;)*) => {
        match $cpu {
            $(#[cfg($target)] Cpu { isa: Isa::$isa, role: $(Role::$role)|*, .. } => {
                type $simd = $type;
                $body
            })*
            _ => $absent,
        }
    };
}

impl Isa {
    /// Every instruction set, from the lowest to the highest.
    pub const ALL: &[Isa] = &[
        Isa::Portable,
        Isa::Neon,
        Isa::NeonDot,
        Isa::Avx2,
        Isa::AvxVnni,
        Isa::Avx512,
        Isa::Avx512Vnni,
    ];

    /// The highest instruction set of this CPU.
    pub fn best() -> Isa {
        Isa::ALL
            .iter()
            .copied()
            .rfind(|isa| isa.is_available())
            .unwrap_or(Isa::Portable)
    }

    /// Whether this CPU has the instruction set.
    pub fn is_available(self) -> bool {
        with_simd!(Cpu::fastest(self), S => (S::CPU.detect)(), false)
    }

    #[doc(hidden)]
    pub fn require(self) -> Result<Cpu> {
        let lacking = || {
            Error::Unsupported(format!(
                "this CPU lacks {self}: its best instruction set is {}",
                Isa::best()
            ))
        };
        self.is_available()
            .then_some(Cpu::fastest(self))
            .ok_or_else(lacking)
    }
}

impl Ord for Isa {
    fn cmp(&self, other: &Isa) -> Ordering {
        let rank = |isa: &Isa| {
            Isa::ALL
                .iter()
                .position(|each| each == isa)
                .unwrap_or(Isa::ALL.len() + *isa as usize)
        };
        rank(self).cmp(&rank(other))
    }
}

impl PartialOrd for Isa {
    fn partial_cmp(&self, other: &Isa) -> Option<Ordering> {
        Some(self.cmp(other))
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

/// An instruction set that this process is known to have, and the type in its lanes. It
/// dereferences to its [`Descriptor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    isa: Isa,
    role: Role,
    has_doubles: bool,
}

/// Something that is made for one type of vectors, such as a table of kernels.
pub trait Visitor {
    type Output;

    fn visit<S: Native>(self, simd: S) -> Self::Output;
}

impl Cpu {
    fn fastest(isa: Isa) -> Cpu {
        Cpu {
            isa,
            role: Role::Fastest,
            has_doubles: false,
        }
    }

    pub fn best() -> Cpu {
        Cpu::fastest(Isa::best())
    }

    /// This CPU with `T` in its lanes.
    #[inline(always)]
    pub fn with_words<T: Real>(self) -> Cpu {
        Cpu {
            has_doubles: T::IS_DOUBLE,
            ..self
        }
    }

    #[inline(always)]
    pub fn has_doubles(self) -> bool {
        self.has_doubles
    }

    /// Panics unless the CPU's lanes hold `T`. Slices that were checked for its lanes would be too
    /// short for others.
    #[inline(always)]
    pub fn assert_words<T: Real>(self) {
        assert!(
            self.has_doubles == T::IS_DOUBLE,
            "the lanes hold another type"
        );
    }

    pub fn isa(self) -> Isa {
        self.isa
    }

    /// This CPU as it runs a layer whose floats have the same bits everywhere.
    pub fn reproducible(self) -> Cpu {
        Cpu {
            role: Role::Reproducible,
            ..self
        }
    }

    /// The CPU whose descriptor makes every choice that can change bits: this one, or for
    /// reproducible layers the model.
    pub fn deciding(self) -> Cpu {
        if self.role == Role::Fastest {
            self
        } else {
            Cpu {
                role: Role::Model,
                ..self
            }
        }
    }

    /// Whether this is the model that reproducible layers are planned for.
    pub fn is_model(self) -> bool {
        self.role == Role::Model
    }

    /// The fewest lanes among the CPUs that have to follow the [deciding](Self::deciding) CPU's
    /// choices.
    pub fn fewest_lanes(self) -> usize {
        if self.role == Role::Fastest {
            self.lanes
        } else {
            FEWEST_BYTES / self.word_bytes
        }
    }

    /// Runs plain loops, which the compiler then vectorises with this CPU's vectors. The closure,
    /// and all that it calls in a loop, must be `#[inline(always)]`. It should be `move` too, or
    /// each store could change what it has borrowed.
    #[doc(hidden)]
    #[inline(always)]
    pub fn vectorized<R>(self, loops: impl FnOnce() -> R) -> R {
        struct Loops<F>(F);

        impl<R, F: FnOnce() -> R> Routine for Loops<F> {
            type Real = f32;
            type Output = R;
            const ADDS_PRODUCTS: bool = false;

            #[inline(always)]
            fn run<S: Simd>(self, _: S) -> R {
                self.0()
            }
        }
        self.with_words::<f32>().run(Loops(loops))
    }

    /// Runs a routine on this CPU's [base](Native::Base) vectors.
    #[inline(always)]
    pub fn run<R: Routine>(self, routine: R) -> R::Output {
        /// # Safety
        /// The CPU has `S`.
        #[inline(always)]
        unsafe fn run_on<S: Native, R: Routine>(routine: R) -> R::Output {
            // SAFETY: an instruction set includes its plainer forms.
            unsafe {
                if const { R::ADDS_PRODUCTS } {
                    S::assume().run(routine)
                } else {
                    S::Unfused::assume().run(routine)
                }
            }
        }
        self.assert_words::<R::Real>();
        // SAFETY: a `Cpu` is made only of what was detected.
        with_simd!(self, S => unsafe { run_on::<<S as Native>::Base, R>(routine) }, unreachable!())
    }

    #[inline(always)]
    pub fn visit<V: Visitor>(self, visitor: V) -> V::Output {
        // SAFETY: a `Cpu` is made only of what was detected.
        with_simd!(self, S => visitor.visit(unsafe { S::assume() }), unreachable!())
    }
}

impl Deref for Cpu {
    type Target = Descriptor;

    #[inline]
    fn deref(&self) -> &Descriptor {
        let both = with_simd!(*self, S => &const { [S::CPU, S::CPU.for_doubles()] }, &const { [MODEL, MODEL.for_doubles()] });
        &both[usize::from(self.has_doubles)]
    }
}
