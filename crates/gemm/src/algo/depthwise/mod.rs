//! Depthwise layers and narrow groups, with the output channels of several groups in the lanes.

mod cost;
mod pack;
mod run;

use std::fmt;

use conv_pack::Result;

use super::candidate::{Candidate, Refusal};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::kernel::depthwise::Lanes;
use crate::kernel::word::Word;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The most taps of a filter, which bounds the table of a tile's inputs.
const MAX_TAPS: usize = 4096;

struct GroupsInLanes;

pub fn candidates(_: &Problem) -> Vec<Box<dyn Candidate>> {
    vec![Box::new(GroupsInLanes)]
}

impl fmt::Display for GroupsInLanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("direct groups")
    }
}

impl Candidate for GroupsInLanes {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Direct
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let serves = |word: Word| {
            Lanes::of(problem.cpu, pack::groups(problem, word))
                .is_some_and(|lanes| run::fits(problem, &lanes, [1; 4], 1))
        };
        let plain = problem.groups > 1 && problem.phases() == 1 && problem.taps() <= MAX_TAPS;
        Refusal::OtherVariant.unless(plain && serves(Word::Shorts) && serves(Word::Bytes))
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(problem).times(batch as f64)
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(run::Depthwise::new(part)?))
    }
}
