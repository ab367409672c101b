//! Filters that are outer products, as Gaussians, boxes and Sobel's are: one pass for each axis,
//! while a block is in the cache.
//!
//! The weights decide whether it applies. They have to be an outer product to within their own
//! rounding, so the bound of plain sums holds.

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
use pack::Factors;
use run::{Blocking, Separable};

struct AxisByAxis;

pub fn candidates(_: &Problem) -> Vec<Box<dyn Candidate>> {
    vec![Box::new(AxisByAxis)]
}

impl fmt::Display for AxisByAxis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("direct separable")
    }
}

impl Candidate for AxisByAxis {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Direct
    }

    fn is_plain(&self) -> bool {
        false
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let is_grey = !problem.is_integer() && problem.channels == 1 && problem.phases() == 1;
        let has_passes = problem.axes.iter().filter(|axis| axis.kernel > 1).count() > 1;
        let slides = problem
            .axes
            .iter()
            .all(|axis| axis.stride == 1 && axis.kernel <= PARTIAL_SUM_TERMS);
        Refusal::OtherVariant
            .unless(is_grey && has_passes && slides && Blocking::new(problem).is_bounded(problem))
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem).times(batch as f64)
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        let is_separable = match part.problem.cpu.has_doubles() {
            true => Factors::<f64>::of(part)?.0.is_some(),
            false => Factors::<f32>::of(part)?.0.is_some(),
        };
        Ok(Refusal::NotSeparable.unless(is_separable).err())
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(match part.problem.cpu.has_doubles() {
            true => Box::new(Separable::<f64>::new(&part.problem, Factors::of(part)?)),
            false => Box::new(Separable::<f32>::new(&part.problem, Factors::of(part)?)),
        })
    }
}
