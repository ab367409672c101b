//! Winograd's minimal filtering for 3x3 filters, as Lavin and Gray applied it to convolutional networks.
//!
//! The output is cut into tiles. The input under each is transformed, multiplied by the transformed weights position by
//! position on the packed product, and transformed back. Further taps in depth add to the depth of the product.

mod cost;
mod pack;
mod run;
mod tiles;

use std::fmt;

use conv_pack::Result;
use conv_pack::cpu::Counts;

use super::candidate::{Candidate, Refusal};
use super::transformed::concentration;
use crate::exec::schedule::Runner;
use crate::kernel::winograd::Points;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
use tiles::Tiles;

/// What the transforms may add to the error, over `max|x| * sum|w|`.
const ALLOWED_ERROR: f64 = 5e-6;
/// The largest tile that 16 bits hold.
const MAX_INTEGER_SIZE: usize = 6;

struct TileSize {
    /// The side of a tile's input.
    size: usize,
    /// Its largest error over `max|x|` times a filter's Euclidean norm, as measured on inputs of random sign and with a
    /// margin.
    error: f64,
}

pub fn candidates() -> Vec<Box<dyn Candidate>> {
    [(4, 2e-6), (6, 1.1e-5), (8, 6e-5)].map(|(size, error)| Box::new(TileSize { size, error }) as _).into()
}

impl fmt::Display for TileSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "winograd F({0}x{0})", self.size - 2)
    }
}

impl Candidate for TileSize {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Winograd
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let [_, down, across] = problem.axes;
        Refusal::OtherVariant.unless(!problem.is_integer() || self.size <= MAX_INTEGER_SIZE)?;
        Refusal::Stride([down.stride, across.stride]).unless([down.stride, across.stride] == [1, 1])?;
        Refusal::NotThreeByThree(down.kernel, across.kernel).unless([down.kernel, across.kernel] == [3, 3])
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(&Tiles::new(problem, self.size), batch)
    }

    fn transformed_bytes(&self, problem: &Problem) -> Option<f64> {
        Some(Tiles::new(problem, self.size).weight_bytes())
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        if part.problem.is_integer() {
            let too_large =
                |[up, down]: &[f64; 2]| 255.0 * up.max(*down) >= Points::of(self.size, true).exact_below() as f64;
            return Ok(part.filters.magnitudes()?.sums.iter().any(too_large).then_some(Refusal::InexactSums));
        }
        Ok(match concentration(part)? {
            None => Some(Refusal::NotFinite),
            Some(concentration) => (self.error * concentration > ALLOWED_ERROR).then_some(Refusal::LargeError),
        })
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(run::Winograd::new(part, self.size)?))
    }
}
