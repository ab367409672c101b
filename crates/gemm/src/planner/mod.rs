//! Chooses how to compute a layer: the cheapest of the candidates that can do it.
//!
//! A cost is the work that a candidate counts, at the CPU's prices. It never sees a clock, a cache
//! size or the threads, so the same layer gives the same bits on every machine that has the
//! instruction set. A reproducible layer is planned for one model of a CPU, whichever it runs on.
//!
//! Transforming the weights can take ten runs, and neighbouring sizes have different cheapest tiles
//! at nearly the same cost. So each algorithm has a few usual tiles, and any other bears a
//! *handicap*. A layer whose sizes change then meets few packings.

use std::cmp::Reverse;

use conv_pack::{Error, Result};

use crate::algo::balance::LEAST_GAIN;
use crate::algo::candidate::{Candidate, Refusal};
use crate::algo::candidates;
use crate::algo::counts::Counts;
use crate::algo::prices::prices;
use crate::layer::check::{Checked, Part};
use crate::layer::description::Layer;
use crate::layer::problem::Problem;

const MAX_TRANSFORMED_BYTES: usize = 256 << 20;

/// The cycles that packing takes for each byte of transformed weights. No handicap is larger than
/// that.
const PACKING_CYCLES: f64 = 3.0;
/// The handicap of a transform of a transposed layer's phases one by one, where they could be
/// joined.
const APART_HANDICAP: f64 = 0.1;

/// A candidate for all the parts of one lowering.
pub struct Choice<'a> {
    pub candidate: Box<dyn Candidate>,
    pub parts: &'a [Part<'a>],
    /// The work for the expected batch, and the cycles that it takes.
    pub counts: Counts,
    pub cycles: f64,
    /// The cycles with the handicap, by which the choice is ranked.
    score: f64,
    /// The candidate's place among all, which breaks ties.
    place: usize,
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

    /// The largest [exact product](Candidate::exact_products) that holds for all parts.
    pub fn exact_products(&self) -> f64 {
        self.parts
            .iter()
            .map(|part| self.candidate.exact_products(&part.problem))
            .fold(f64::INFINITY, f64::min)
    }

    /// Why the weights rule this choice out, if they do.
    fn objection(&self) -> Result<Option<Refusal>> {
        self.parts
            .iter()
            .find_map(|part| self.candidate.objection(part).transpose())
            .transpose()
    }
}

/// Checks a candidate against the layer's shape and options, and gives the bytes of its transformed
/// weights. Without a transform, that is 0.
fn check(layer: &Layer, candidate: &dyn Candidate, problems: &[Problem]) -> Result<f64, Refusal> {
    problems
        .iter()
        .try_for_each(|problem| candidate.check(problem))?;
    Refusal::Strict.unless(!layer.strict || candidate.is_plain())?;
    let sizes = problems
        .iter()
        .filter_map(|problem| candidate.transformed_bytes(problem));
    let Some(bytes) = sizes.reduce(|all, bytes| all + bytes) else {
        return Ok(0.0);
    };
    let limit = problems
        .iter()
        .map(|problem| candidate.allowed_bytes(problem))
        .sum::<f64>()
        .max(MAX_TRANSFORMED_BYTES as f64);
    Refusal::WeightMemory(bytes, limit as usize)
        .unless(bytes < limit)
        .map(|()| bytes)
}

/// The cycles with a handicap, for transformed weights of this size.
fn score(cycles: f64, handicap: f64, bytes: f64) -> f64 {
    cycles + (handicap * cycles).min(PACKING_CYCLES * bytes)
}

/// A candidate whose work has not been counted yet.
struct Waiting {
    candidate: Box<dyn Candidate>,
    lowering: usize,
    /// The candidate's place among all, which breaks ties.
    place: usize,
    handicap: f64,
    least_score: f64,
}

/// The choices that the layer's shape and options allow, from the cheapest.
///
/// Counting the work of every candidate can take longer than a small run. So one is counted only
/// when the least that it could cost is no more than the best of the others.
struct Ranking<'a, 'b> {
    layer: &'b Layer,
    checked: &'a Checked<'a>,
    /// The problems of each lowering, on the [CPU that decides](Problem::for_deciding).
    problems: Vec<Vec<Problem>>,
    /// Both lists end with the cheapest.
    waiting: Vec<Waiting>,
    counted: Vec<Choice<'a>>,
    /// Why candidates are out, with their places.
    refusals: Vec<(usize, Refusal)>,
}

impl<'a, 'b> Ranking<'a, 'b> {
    fn new(layer: &'b Layer, checked: &'a Checked<'a>) -> Self {
        let whole = checked.whole.for_deciding();
        let of_parts = |parts: &Vec<Part<'_>>| {
            parts
                .iter()
                .map(|part| part.problem.for_deciding())
                .collect()
        };
        let problems: Vec<Vec<Problem>> = checked.lowerings.iter().map(of_parts).collect();
        let mut waiting = Vec::new();
        for (lowering, own) in problems.iter().enumerate() {
            let first = own.first().unwrap_or(&whole);
            let joins_more = |other: &Vec<Problem>| {
                other.len() < own.len() && !other.iter().any(Problem::is_ragged)
            };
            let lowering_handicap = if problems.iter().any(joins_more) {
                APART_HANDICAP
            } else {
                0.0
            };
            for candidate in candidates(first, layer.algorithm) {
                // The parts of a layer differ by a tap or an output.
                let least = candidate
                    .least_counts(first, layer.expected_batch)
                    .times(own.len() as f64);
                let handicap = lowering_handicap + candidate.handicap(first);
                let least_score =
                    score(least.cycles(prices(whole.cpu)), handicap, least.cold_bytes);
                waiting.push(Waiting {
                    candidate,
                    lowering,
                    place: waiting.len(),
                    handicap,
                    least_score,
                });
            }
        }
        // Floats that are not negative are in the order of their bits.
        waiting.sort_unstable_by_key(|waiting| {
            Reverse((waiting.least_score.to_bits(), waiting.place))
        });
        Ranking {
            layer,
            checked,
            problems,
            waiting,
            counted: Vec::new(),
            refusals: Vec::new(),
        }
    }

    fn count(
        &mut self,
        Waiting {
            candidate,
            lowering,
            place,
            handicap,
            ..
        }: Waiting,
    ) {
        let problems = &self.problems[lowering];
        let bytes = match check(self.layer, &*candidate, problems) {
            Ok(bytes) => bytes,
            Err(refusal) => return self.refusals.push((place, refusal)),
        };
        let batch = self.layer.expected_batch;
        let counts = problems.iter().fold(Counts::default(), |all, problem| {
            all + candidate.counts(problem, batch)
        });
        let cycles = counts.cycles(prices(self.checked.whole.cpu.deciding()));
        let parts = &self.checked.lowerings[lowering];
        let least_gain = if candidate.is_scaled() {
            LEAST_GAIN
        } else {
            0.0
        };
        let score = score(cycles, handicap, bytes) + least_gain * cycles;
        let choice = Choice {
            candidate,
            parts,
            counts,
            cycles,
            score,
            place,
        };
        let index = self
            .counted
            .partition_point(|other| (other.score, other.place) > (score, place));
        self.counted.insert(index, choice);
    }
}

impl<'a> Iterator for Ranking<'a, '_> {
    type Item = Choice<'a>;

    fn next(&mut self) -> Option<Choice<'a>> {
        loop {
            let best = self
                .counted
                .last()
                .map_or(f64::INFINITY, |choice| choice.score);
            match self.waiting.pop_if(|waiting| waiting.least_score <= best) {
                Some(waiting) => self.count(waiting),
                None => return self.counted.pop(),
            }
        }
    }
}

/// The cheapest choice that the weights allow too, of those with this name if one is given.
pub fn choose<'a>(
    layer: &Layer,
    checked: &'a Checked<'a>,
    name: Option<&str>,
) -> Result<Choice<'a>> {
    let mut ranking = Ranking::new(layer, checked);
    let mut objections = Vec::new();
    for choice in ranking
        .by_ref()
        .filter(|choice| name.is_none_or(|name| choice.name() == name))
    {
        match choice.objection()? {
            Some(objection) => objections.push(objection),
            None => return Ok(choice),
        }
    }
    ranking.refusals.sort_unstable_by_key(|(place, _)| *place);
    let refusals = ranking
        .refusals
        .into_iter()
        .map(|(_, refusal)| refusal)
        .chain(objections);
    let reason = refusals
        .rev()
        .max_by_key(|refusal| refusal.progress())
        .unwrap_or(Refusal::OtherVariant);
    let by_phases = if layer.transposed {
        ", phase by phase of the stride"
    } else {
        ""
    };
    Err(Error::Unsupported(format!(
        "{} cannot do the layer with weights {:?}{by_phases}: {reason}",
        layer.algorithm, layer.shape
    )))
}

/// The names of all choices that can do the layer, from the cheapest.
pub fn names(layer: &Layer, checked: &Checked<'_>) -> Result<Vec<String>> {
    let allowed = |choice: Choice<'_>| Ok(choice.objection()?.is_none().then(|| choice.name()));
    Ranking::new(layer, checked)
        .filter_map(|choice| allowed(choice).transpose())
        .collect()
}
