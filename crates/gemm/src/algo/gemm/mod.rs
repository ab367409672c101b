//! Convolution as the product of the virtual im2col matrix and the packed weights. It can do every
//! layer.
//!
//! The matrix has a row for each output pixel, and is never built: the kernel reads each tap where
//! it lies, in the input or in a copied window. This follows Dukhan's indirect convolution, with an
//! offset for each tap in place of a table of pointers.

mod blocking;
mod cost;
mod operand;
mod pack;
mod run;
mod strips;
mod zero_points;

use std::fmt;

use conv_pack::Result;

use super::balance::{Balance, scalings};
use super::candidate::{Candidate, Refusal};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
pub use pack::GemmWeights;
pub use run::Gemm;

struct ChannelsInLanes {
    algorithm: Algorithm,
    is_scaled: bool,
}

pub fn candidates(problem: &Problem, wanted: Algorithm) -> Vec<Box<dyn Candidate>> {
    // The product's tile is the best direct kernel for many filters too, so it serves a layer that
    // asks for one.
    let algorithm = if wanted == Algorithm::Direct {
        wanted
    } else {
        Algorithm::Gemm
    };
    scalings(problem)
        .map(|is_scaled| {
            Box::new(ChannelsInLanes {
                algorithm,
                is_scaled,
            }) as _
        })
        .collect()
}

impl fmt::Display for ChannelsInLanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.algorithm == Algorithm::Gemm {
            "gemm"
        } else {
            "direct channels"
        })?;
        f.write_str(if self.is_scaled { " fast" } else { "" })
    }
}

impl Candidate for ChannelsInLanes {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    fn is_scaled(&self) -> bool {
        self.is_scaled
    }

    fn check(&self, _: &Problem) -> Result<(), Refusal> {
        Ok(())
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem, self.is_scaled, batch)
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        Ok(if self.is_scaled {
            Balance::of(part)?.err()
        } else {
            None
        })
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Gemm::new(part, self.is_scaled)?))
    }
}
