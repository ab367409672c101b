//! Convolution as the product of the virtual im2col matrix and the packed weights. It can do every layer.
//!
//! The matrix has a row for each output pixel, and is never built: the kernel reads each tap where it lies, in the
//! input or in a copied window. This follows Dukhan's indirect convolution, with an offset for each tap in place of
//! a table of pointers.

mod blocking;
mod cost;
mod operand;
mod pack;
mod run;
mod strips;
mod zero_points;

use std::fmt;

use conv_pack::Result;
use conv_pack::cpu::Counts;

use super::candidate::{Candidate, Refusal};
use crate::exec::schedule::Runner;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
pub use run::Gemm;

/// The product's tile is the best direct kernel for many filters too, so it answers to both names.
struct ChannelsInLanes(Algorithm);

pub fn candidates(_: &Problem) -> Vec<Box<dyn Candidate>> {
    vec![Box::new(ChannelsInLanes(Algorithm::Gemm)), Box::new(ChannelsInLanes(Algorithm::Direct))]
}

impl fmt::Display for ChannelsInLanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0 == Algorithm::Gemm { "gemm" } else { "direct channels" })
    }
}

impl Candidate for ChannelsInLanes {
    fn algorithm(&self) -> Algorithm {
        self.0
    }

    fn check(&self, _: &Problem) -> Result<(), Refusal> {
        Ok(())
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem, batch)
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Gemm::new(part)?))
    }
}
