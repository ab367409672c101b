//! Chooses an algorithm by a model of its cycles on one core.
//!
//! The model sees the shape of one image, the expected batch and the instruction set. It never sees a clock, a cache
//! size or the threads, so the same layer gives the same bits everywhere.

use std::fmt;

use conv_pack::simd::lanes;
use conv_pack::{Isa, Result};

use super::direct::Direct;
use super::filters::Filters;
use super::{Algorithm, Gemm, Layer, Method, Problem};
use crate::kernel::{Kernels, Operands};

/// One way to compute a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Gemm,
    /// The product's tile is the best direct kernel for many filters too: it broadcasts the input from where it lies.
    DirectChannels,
    DirectPixels,
}

impl Choice {
    pub fn algorithm(self) -> Algorithm {
        match self {
            Choice::Gemm => Algorithm::Gemm,
            Choice::DirectChannels | Choice::DirectPixels => Algorithm::Direct,
        }
    }

    pub fn prepare(self, problem: &Problem, filters: &Filters<'_>) -> Result<Box<dyn Method>> {
        Ok(match self {
            Choice::Gemm | Choice::DirectChannels => Box::new(Gemm::new(problem, filters)?),
            Choice::DirectPixels => Box::new(Direct::new(problem, filters)?),
        })
    }

    fn cycles(self, problem: &Problem) -> f64 {
        let lanes = lanes(problem.isa);
        let depth = (problem.taps() * problem.channels * problem.groups) as f64;
        let [planes, height, width] = problem.output_size();
        match self {
            Choice::Gemm | Choice::DirectChannels => {
                let kernels = Kernels::of(problem.isa, Operands::Floats);
                let copy = if problem.isa == Isa::Portable { 2.0 } else { 0.0 };
                let row = kernels.cost(problem.filters, kernels.shape(problem.filters).vectors) + copy;
                problem.output_pixels() as f64 * (depth + 16.0) * row / 2.0
            }
            Choice::DirectPixels => {
                let [filters, lines] = Direct::tile(problem);
                let vectors = planes * height.next_multiple_of(lines) * width.div_ceil(lanes);
                let copy = (problem.input_pixels() * problem.channels * problem.groups) as f64;
                vectors as f64 * problem.filters.next_multiple_of(filters) as f64 * depth * 0.7 + 2.0 * copy
            }
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Choice::Gemm => write!(f, "gemm"),
            Choice::DirectChannels => write!(f, "direct channels"),
            Choice::DirectPixels => write!(f, "direct pixels"),
        }
    }
}

pub fn choose(layer: &Layer, parts: &[(Problem, Filters<'_>)]) -> Result<Choice> {
    let allowed = |choice: &Choice| [Algorithm::Auto, choice.algorithm()].contains(&layer.algorithm);
    let possible =
        |choice: &Choice| *choice != Choice::DirectPixels || parts.iter().all(|(problem, _)| !problem.is_integer());
    let cycles = |choice: &Choice| parts.iter().map(|(problem, _)| choice.cycles(problem)).sum::<f64>();
    let choices =
        [Choice::Gemm, Choice::DirectChannels, Choice::DirectPixels].into_iter().filter(allowed).filter(possible);
    Ok(choices.min_by(|a, b| cycles(a).total_cmp(&cycles(b))).unwrap_or(Choice::Gemm))
}
