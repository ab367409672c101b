//! The direct path for few output channels, down to one grey image: pixels in the lanes, weights
//! broadcast.
//!
//! Each input channel of a block is copied into a padded plane in which the stride is undone, so
//! that every tap is a plain vector load. A long filter is cut into *pieces*, which are boxes of
//! neighbouring taps. That bounds both the plane and the length of a sum.

mod blocking;
mod cost;
mod pack;
mod plane;
mod run;

use std::fmt;

use conv_pack::Result;

use super::candidate::{Candidate, Refusal};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
pub use blocking::BLOCK_FILTERS;
pub use pack::PieceWeights;
pub use run::{Block, PixelBuffers, Pixels};

struct PixelsInLanes;

pub fn candidates(_: &Problem) -> Vec<Box<dyn Candidate>> {
    vec![Box::new(PixelsInLanes)]
}

impl fmt::Display for PixelsInLanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("direct pixels")
    }
}

impl Candidate for PixelsInLanes {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Direct
    }

    fn check(&self, _: &Problem) -> Result<(), Refusal> {
        Ok(())
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem).times(batch as f64)
    }

    fn objection(&self, Part { problem, filters }: &Part<'_>) -> Result<Option<Refusal>> {
        // The sums are f32, which holds every integer up to 2^24. An input is at most 255 from its
        // zero point.
        let too_large =
            |[up, down]: &[f64; 2]| 255.0 * (up + down) > f64::from(1 << f32::MANTISSA_DIGITS);
        Ok(
            (problem.is_integer() && filters.magnitudes()?.sums.iter().any(too_large))
                .then_some(Refusal::InexactSums),
        )
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Pixels::new(part)?))
    }
}
