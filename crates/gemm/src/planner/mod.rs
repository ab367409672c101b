//! Chooses how to compute a layer: the cheapest of the candidates that can do it.
//!
//! A cost is the work that a candidate counts, at the CPU's prices. It never sees a clock, a cache size or the threads,
//! so the same layer gives the same bits on every machine that has the instruction set. A reproducible layer is planned for
//! one model of a CPU, whichever it runs on.
//!
//! Transforming the weights can take ten runs, and neighbouring sizes have different cheapest tiles at nearly the same cost. So
//! each algorithm has a few usual tiles, and any other bears a *handicap*. A layer whose sizes change then meets few packings.

use conv_pack::cpu::Counts;
use conv_pack::{Error, Result};

use crate::algo::balance::LEAST_GAIN;
use crate::algo::candidate::{Candidate, Refusal};
use crate::algo::candidates;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::{Checked, Part};
use crate::layer::description::Layer;
use crate::layer::problem::Problem;

const MAX_TRANSFORMED_BYTES: usize = 256 << 20;

/// Refinements are taken to be at most this many times as fast as the best coarse candidate of their algorithm.
const REFINED_GAIN: f64 = 2.0;

/// The cycles that packing takes for each byte of transformed weights. No handicap is larger than that.
const PACKING_CYCLES: f64 = 3.0;
/// The handicap of a transform of a transposed layer's phases one by one, where they could be joined.
const APART_HANDICAP: f64 = 0.1;

/// A candidate for all the parts of one lowering.
pub struct Choice<'a> {
    pub candidate: Box<dyn Candidate>,
    pub parts: &'a [Part<'a>],
    /// For the expected batch.
    pub counts: Counts,
    pub cycles: f64,
    /// The cycles with the handicap, by which it is ranked.
    score: f64,
}

impl Choice<'_> {
    pub fn name(&self) -> String {
        let phases = match self.parts {
            [part] if part.problem.is_ragged() => " ragged",
            parts if parts.iter().any(|part| part.problem.phases() > 1) => " joined",
            _ => "",
        };
        format!("{}{phases}", self.candidate)
    }

    /// Why the weights rule it out, if they do.
    fn objection(&self) -> Result<Option<Refusal>> {
        self.parts.iter().find_map(|part| self.candidate.objection(part).transpose()).transpose()
    }
}

/// Tells the size of its transformed weights, which is 0 for a candidate without a transform.
fn check(layer: &Layer, candidate: &dyn Candidate, problems: &[Problem]) -> Result<f64, Refusal> {
    problems.iter().try_for_each(|problem| candidate.check(problem))?;
    Refusal::Strict.unless(!layer.strict || candidate.is_plain())?;
    let sizes = problems.iter().filter_map(|problem| candidate.transformed_bytes(problem));
    let Some(bytes) = sizes.reduce(|all, bytes| all + bytes) else { return Ok(0.0) };
    let limit =
        problems.iter().map(|problem| candidate.allowed_bytes(problem)).sum::<f64>().max(MAX_TRANSFORMED_BYTES as f64);
    Refusal::WeightMemory(bytes, limit as usize).unless(bytes < limit).map(|()| bytes)
}

fn is_hopeless(algorithm: Algorithm, choices: &[Choice<'_>]) -> bool {
    let own = choices.iter().filter(|choice| choice.candidate.algorithm() == algorithm);
    let least = own.map(|choice| choice.cycles).reduce(f64::min);
    // The weights may yet rule out a candidate that is neither plain nor a transform.
    let mut rivals =
        choices.iter().filter(|other| other.candidate.is_plain() || other.candidate.algorithm() != Algorithm::Direct);
    least.is_some_and(|least| rivals.any(|other| REFINED_GAIN * other.cycles < least))
}

/// The choices that the layer's shape and options allow, from the cheapest, and why each of the others is out.
/// Unless it is `thorough`, it leaves out refinements that have no hope: costing them can take longer than a small run.
fn rank<'a>(layer: &Layer, checked: &'a Checked<'a>, thorough: bool) -> (Vec<Choice<'a>>, Vec<Refusal>) {
    let (mut choices, mut refusals) = (Vec::new(), Vec::new());
    let whole = checked.whole.for_deciding();
    for parts in &checked.lowerings {
        let problems: Vec<Problem> = parts.iter().map(|part| part.problem.for_deciding()).collect();
        let candidates = candidates(problems.first().unwrap_or(&whole)).into_iter();
        let first = choices.len();
        let joins_more = |other: &Vec<Part<'_>>| matches!(&other[..], [part, ..] if other.len() < parts.len() && !part.problem.is_ragged());
        let lowering_handicap = if checked.lowerings.iter().any(joins_more) { APART_HANDICAP } else { 0.0 };
        for candidate in candidates.filter(|each| [Algorithm::Auto, each.algorithm()].contains(&layer.algorithm)) {
            if !thorough && candidate.is_refinement() && is_hopeless(candidate.algorithm(), &choices[first..]) {
                continue;
            }
            let bytes = match check(layer, &*candidate, &problems) {
                Ok(bytes) => bytes,
                Err(refusal) => {
                    refusals.push(refusal);
                    continue;
                }
            };
            let counts = problems
                .iter()
                .fold(Counts::default(), |all, problem| all + candidate.counts(problem, layer.expected_batch));
            let cycles = counts.cycles(whole.cpu.prices);
            let handicap = lowering_handicap + candidate.handicap(problems.first().unwrap_or(&whole));
            let least_gain = if candidate.is_scaled() { LEAST_GAIN } else { 0.0 };
            let score = cycles * (1.0 + least_gain) + (handicap * cycles).min(PACKING_CYCLES * bytes);
            choices.push(Choice { candidate, parts, counts, cycles, score });
        }
    }
    // Floats that are not negative are in the order of their bits.
    choices.sort_by_cached_key(|choice| choice.score.to_bits());
    (choices, refusals)
}

/// The cheapest choice that the weights allow too, of those with this name if one is given.
pub fn choose<'a>(layer: &Layer, checked: &'a Checked<'a>, name: Option<&str>) -> Result<Choice<'a>> {
    let (choices, mut refusals) = rank(layer, checked, name.is_some());
    for choice in choices.into_iter().filter(|choice| name.is_none_or(|name| choice.name() == name)) {
        match choice.objection()? {
            Some(refusal) => refusals.push(refusal),
            None => return Ok(choice),
        }
    }
    let reason = refusals.into_iter().rev().max_by_key(|refusal| refusal.progress()).unwrap_or(Refusal::OtherVariant);
    let by_phases = if layer.transposed { ", phase by phase of the stride" } else { "" };
    Err(Error::Unsupported(format!(
        "{} cannot do the layer with weights {:?}{by_phases}: {reason}",
        layer.algorithm, layer.shape
    )))
}

/// The names of all choices that can do the layer, from the cheapest.
pub fn names(layer: &Layer, checked: &Checked<'_>) -> Result<Vec<String>> {
    let allowed = |choice: Choice<'_>| Ok(choice.objection()?.is_none().then(|| choice.name()));
    rank(layer, checked, true).0.into_iter().filter_map(|choice| allowed(choice).transpose()).collect()
}
