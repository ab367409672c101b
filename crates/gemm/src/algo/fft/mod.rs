//! Overlap-save convolution for large filters, with the channels in the lanes.
//!
//! A block of tiles goes through three stages. First every row is transformed. Then, for one column of frequencies at
//! a time and so within the cache, come the transform down the column, a product for each frequency, and the inverse.
//! Last, the rows that hold outputs are transformed back.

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
use crate::kernel::fft::MAX_POINTS;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
use tiles::Tiles;

/// The height and width of a tile's input.
struct TileSize([usize; 2]);

pub fn candidates() -> Vec<Box<dyn Candidate>> {
    const SIDES: [usize; 4] = [8, 16, 32, MAX_POINTS];
    SIDES.into_iter().flat_map(|height| SIDES.map(|width| Box::new(TileSize([height, width])) as _)).collect()
}

impl fmt::Display for TileSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fft {}x{}", self.0[0], self.0[1])
    }
}

impl Candidate for TileSize {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Fft
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let ([depth, height, width], strides) = (problem.kernel(), [1, 2].map(|axis| problem.axes[axis].stride));
        Refusal::Rounds.unless(!problem.is_integer())?;
        Refusal::Stride(strides).unless(strides == [1, 1])?;
        Refusal::Depth(depth).unless(depth == 1)?;
        Refusal::LongFilter(MAX_POINTS, height, width).unless(height.max(width) <= MAX_POINTS)?;
        Refusal::OtherVariant.unless(height <= self.0[0] && width <= self.0[1])?;
        Refusal::Scratch(problem.channels).unless(Tiles::new(problem, self.0).block_tiles() > 0)
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(&Tiles::new(problem, self.0), batch)
    }

    fn transformed_bytes(&self, problem: &Problem) -> Option<f64> {
        Some(tiles::weight_bytes(problem, self.0))
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        Ok(concentration(part)?.is_none().then_some(Refusal::NotFinite))
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(run::OverlapSave::new(part, self.0)?))
    }
}
