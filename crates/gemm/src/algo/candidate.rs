//! All that the planner knows of an algorithm.

use std::fmt::Display;

use conv_pack::Result;

use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// One variant of an algorithm, or one size of its tiles. It displays as the plan's name.
pub trait Candidate: Display {
    fn algorithm(&self) -> Algorithm;

    /// Whether the candidate can do a problem of this shape. This is asked first.
    fn check(&self, problem: &Problem) -> Result<(), Refusal>;

    /// The work of one core for a batch.
    fn counts(&self, problem: &Problem, batch: usize) -> Counts;

    /// A lower bound on the work, if one is much quicker to count. The planner asks no more of a
    /// candidate that loses by this alone.
    fn least_counts(&self, _: &Problem, _batch: usize) -> Counts {
        Counts::default()
    }

    /// The share of its time that the candidate must save to be taken, if its packing is not one of
    /// the few that serve all sizes.
    fn handicap(&self, _: &Problem) -> f64 {
        0.0
    }

    /// Whether the candidate multiplies scaled words.
    fn is_scaled(&self) -> bool {
        false
    }

    /// The size of its weights after their transform, if they have one.
    fn transformed_bytes(&self, _: &Problem) -> Option<f64> {
        None
    }

    /// How large the transformed weights may get where the usual limit is too small.
    fn allowed_bytes(&self, _: &Problem) -> f64 {
        0.0
    }

    /// Whether each output adds up its plain products.
    fn is_plain(&self) -> bool {
        matches!(self.algorithm(), Algorithm::Gemm | Algorithm::Direct)
    }

    /// For whole numbers in f64: the sums provably round to the exact ones while the largest input
    /// times the largest weight stays below this. It is 0 without such a proof.
    fn exact_products(&self, problem: &Problem) -> f64 {
        let whole_numbers = (1_u64 << f64::MANTISSA_DIGITS) as f64;
        if self.is_plain() {
            whole_numbers / (problem.taps() as f64 * problem.channels as f64)
        } else {
            0.0
        }
    }

    /// Why these weights rule the candidate out, if they do. This is asked last, since it has to
    /// read them.
    fn objection(&self, _: &Part<'_>) -> Result<Option<Refusal>> {
        Ok(None)
    }

    /// Packs the weights, unless the layer has kept that packing.
    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>>;
}

/// Why a candidate cannot do a layer.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("this variant is for other layers")]
    OtherVariant,
    #[error("strict allows only plain sums")]
    Strict,
    #[error(
        "it needs 2 or more taps a stride apart along some axis, which a filter of {0:?} at \
         stride {1:?} lacks"
    )]
    SingleTaps([usize; 3], [usize; 3]),
    #[error("the transformed weights would take {:.0} MiB, and do not fit the limit of {} MiB", .0 / 1048576.0, .1 >> 20)]
    WeightMemory(f64, usize),
    #[error("one tile of {0} channels does not fit the limit of {1} MiB of scratch")]
    Scratch(usize, usize),
    #[error("its sums would not be exact")]
    InexactSums,
    #[error("a weight of {0:e} is not finite, or not below 2^{1}")]
    LargeWeight(f64, u16),
    #[error("its filters are no outer products")]
    NotSeparable,
    #[error("its error would be too large")]
    LargeError,
}

impl Refusal {
    /// How far the candidate got. The user is told of the one that got furthest.
    pub fn progress(self) -> u8 {
        match self {
            Refusal::OtherVariant | Refusal::NotSeparable => 0,
            Refusal::InexactSums | Refusal::LargeWeight(..) | Refusal::LargeError => 2,
            _ => 1,
        }
    }

    /// `Ok` if the candidate's condition holds.
    pub fn unless(self, condition: bool) -> Result<(), Refusal> {
        if condition { Ok(()) } else { Err(self) }
    }
}
