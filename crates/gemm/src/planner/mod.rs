//! Chooses how to compute a layer: the cheapest of the candidates that can do it.
//!
//! A cost is the work that a candidate counts, at the CPU's prices. It never sees a clock, a cache size or the threads,
//! so the same layer gives the same bits on every machine that has the instruction set. A reproducible layer is planned for
//! one model of a CPU, whichever it runs on.

use conv_pack::cpu::Counts;
use conv_pack::{Error, Result};

use crate::algo::candidate::{Candidate, Refusal};
use crate::algo::candidates;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::{Checked, Part};
use crate::layer::description::Layer;

const MAX_TRANSFORMED_BYTES: usize = 256 << 20;

/// A candidate for all the parts of one lowering.
pub struct Choice<'a> {
    pub candidate: Box<dyn Candidate>,
    pub parts: &'a [Part<'a>],
    /// For the expected batch.
    pub counts: Counts,
    pub cycles: f64,
}

impl Choice<'_> {
    pub fn name(&self) -> String {
        let joined = self.parts.iter().any(|part| part.problem.phases() > 1);
        format!("{}{}", self.candidate, if joined { " joined" } else { "" })
    }

    /// Why the weights rule it out, if they do.
    fn objection(&self) -> Result<Option<Refusal>> {
        self.parts.iter().find_map(|part| self.candidate.objection(part).transpose()).transpose()
    }
}

fn check(layer: &Layer, candidate: &dyn Candidate, parts: &[Part<'_>]) -> Result<(), Refusal> {
    parts.iter().try_for_each(|part| candidate.check(&part.problem.for_deciding()))?;
    let sizes = parts.iter().filter_map(|part| candidate.transformed_bytes(&part.problem.for_deciding()));
    let Some(bytes) = sizes.reduce(|all, bytes| all + bytes) else { return Ok(()) };
    Refusal::Strict.unless(!layer.strict)?;
    Refusal::WeightMemory(bytes, MAX_TRANSFORMED_BYTES).unless(bytes < MAX_TRANSFORMED_BYTES as f64)
}

/// The choices that the layer's shape and options allow, from the cheapest, and why each of the others is out.
fn rank<'a>(layer: &Layer, checked: &'a Checked<'a>) -> (Vec<Choice<'a>>, Vec<Refusal>) {
    let (mut choices, mut refusals) = (Vec::new(), Vec::new());
    for parts in &checked.lowerings {
        let candidates =
            candidates(&parts.first().map_or(checked.whole, |part| part.problem).for_deciding()).into_iter();
        for candidate in candidates.filter(|each| [Algorithm::Auto, each.algorithm()].contains(&layer.algorithm)) {
            if let Err(refusal) = check(layer, &*candidate, parts) {
                refusals.push(refusal);
                continue;
            }
            let counts = parts.iter().fold(Counts::default(), |all, part| {
                all + candidate.counts(&part.problem.for_deciding(), layer.expected_batch)
            });
            choices.push(Choice {
                candidate,
                parts,
                counts,
                cycles: counts.cycles(checked.whole.cpu.deciding().prices),
            });
        }
    }
    choices.sort_by(|a, b| a.cycles.total_cmp(&b.cycles));
    (choices, refusals)
}

/// The cheapest choice that the weights allow too, of those with this name if one is given.
pub fn choose<'a>(layer: &Layer, checked: &'a Checked<'a>, name: Option<&str>) -> Result<Choice<'a>> {
    let (choices, mut refusals) = rank(layer, checked);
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
    rank(layer, checked).0.into_iter().filter_map(|choice| allowed(choice).transpose()).collect()
}
