//! Point-wise layers on channels-first floats, as a product with the roles swapped: the weights are
//! broadcast, and the pixels lie in the lanes. Nothing is transposed, which would cost more than
//! the arithmetic of a few channels.
//!
//! The bias is one more step of the depth, against a row of ones. That rounds as adding it does, so
//! the bits are those of the usual product.
//!
//! ```text
//! filter 0   [w w w b]       channel 0   [pixels ...]
//! filter 1   [w w w b]   x   channel 1   [pixels ...]
//!                            channel 2   [pixels ...]
//!                                        [1 1 1 1 ..]
//! ```

mod cost;
mod pack;
mod run;

use std::fmt;

use conv_pack::{Layout, Result};

use super::candidate::{Candidate, Refusal};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The depth is never cut, so this bounds the scratch.
const MAX_CHANNELS: usize = 2048;

struct SwappedProduct;

pub fn candidates(_: &Problem) -> Vec<Box<dyn Candidate>> {
    vec![Box::new(SwappedProduct)]
}

impl fmt::Display for SwappedProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("gemm pixels")
    }
}

impl Candidate for SwappedProduct {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Gemm
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let planes = problem.layout == Layout::Nchw && problem.output_pixels() > 1;
        let floats = !problem.is_integer() && !problem.cpu.prefers_matrixmultiply;
        Refusal::OtherVariant
            .unless(problem.is_point_wise() && planes && floats && problem.channels <= MAX_CHANNELS)
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem, batch)
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(match part.problem.cpu.has_doubles() {
            true => Box::new(run::Pointwise::<f64>::new(part)?),
            false => Box::new(run::Pointwise::<f32>::new(part)?),
        })
    }
}
