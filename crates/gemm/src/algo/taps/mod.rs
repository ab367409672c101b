//! Few filters over many channels, as in the last layer of a decoder: the taps join the filters in
//! the lanes.
//!
//! Each input pixel is multiplied by all taps at once, which is the product of a point-wise layer.
//! Its columns are then added into the outputs that they belong to.
//!
//! ```text
//! pixel 0   [channels]                          [tap 0] [tap 1] [tap 2]      output 0 is the sum
//! pixel 1   [channels]   x   the weights   =    [tap 0] [tap 1] [tap 2]      of the diagonal that
//! pixel 2   [channels]                          [tap 0] [tap 1] [tap 2]      starts at pixel 0
//! ```

mod cost;
mod pack;
mod run;

use std::fmt;

use conv_pack::Result;

use super::candidate::{Candidate, Refusal};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::{PARTIAL_SUM_TERMS, Problem};

/// Neither the depth nor the columns are ever cut, so these bound the scratch.
const MAX_CHANNELS: usize = 2048;
const MAX_COLUMNS: usize = PARTIAL_SUM_TERMS;
const MAX_WIDTH_TAPS: usize = 32;
/// More filters than this fill their vectors well enough by themselves.
const MAX_FILTERS: usize = 20;

struct TapsInLanes;

pub fn candidates(_: &Problem) -> Vec<Box<dyn Candidate>> {
    vec![Box::new(TapsInLanes)]
}

impl fmt::Display for TapsInLanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("gemm taps")
    }
}

impl Candidate for TapsInLanes {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Gemm
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let slides = problem
            .axes
            .iter()
            .all(|axis| axis.stride == 1 && (axis.dilation == 1 || axis.kernel == 1));
        let most_channels = if problem.has_long_sums() {
            PARTIAL_SUM_TERMS
        } else {
            MAX_CHANNELS
        };
        let fits = (2..=most_channels).contains(&problem.channels)
            && problem.taps().saturating_mul(problem.filters) <= MAX_COLUMNS
            && problem.axes[2].kernel <= MAX_WIDTH_TAPS;
        Refusal::OtherVariant
            .unless(slides && fits && problem.filters <= MAX_FILTERS && !problem.is_point_wise())
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem).times(batch as f64)
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(run::Diagonals::new(
            &part.problem,
            pack::TapWeights::of(part)?,
        )))
    }
}
