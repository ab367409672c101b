//! Finds the prices under which counts explain times best.

use crate::timing::Timed;
use conv_gemm::Counts;

/// What a run costs besides its counts, in cycles.
const RUN_CYCLES: f64 = 6000.0;
/// Choices depend on how the plans of a layer compare. An error that they all share counts this
/// much less.
const SHARED_WEIGHT: f64 = 0.25;
/// The pull towards the starting prices, which keeps those that the layers say little about.
const PULL: f64 = 0.04;

/// The logarithm of each plan's cycles over its seconds.
fn rates(plans: &[Timed], prices: Counts) -> impl Iterator<Item = f64> + Clone {
    plans
        .iter()
        .map(move |plan| ((plan.counts.cycles(prices) + RUN_CYCLES) / plan.seconds).ln())
}

fn loss(layers: &[Vec<Timed>], prices: Counts, start: Counts) -> f64 {
    // It grows only linearly for outliers.
    let penalty = |error: f64| (error * error + 0.01).sqrt();
    let means: Vec<f64> = layers
        .iter()
        .map(|plans| rates(plans, prices).sum::<f64>() / plans.len() as f64)
        .collect();
    let clock = means.iter().sum::<f64>() / means.len() as f64;
    let of_layer = |(plans, mean): (&Vec<Timed>, &f64)| {
        let own: f64 = rates(plans, prices).map(|rate| penalty(rate - mean)).sum();
        own / (plans.len() as f64).sqrt() + SHARED_WEIGHT * penalty(mean - clock)
    };
    let moved: f64 = prices
        .zip(start, |price, start| (price / start).ln().powi(2))
        .named()
        .iter()
        .map(|(_, square)| **square)
        .sum();
    layers.iter().zip(&means).map(of_layer).sum::<f64>() + PULL * moved
}

/// Changes one price at a time, by ever smaller factors. That of `multiplies` stays, and so sets
/// the unit.
pub fn fit(layers: &[Vec<Timed>], start: Counts) -> Counts {
    let mut prices = start;
    let mut least = loss(layers, start, start);
    for factor in [1.5, 1.2, 1.1, 1.04, 1.02] {
        let mut improved = true;
        while std::mem::take(&mut improved) {
            for (index, factor) in
                (0..prices.named().len()).flat_map(|index| [(index, factor), (index, 1.0 / factor)])
            {
                let mut trial = prices;
                *trial.named()[index].1 *= factor;
                // Holding one price is scaling all the others.
                let trial = trial.times(start.multiplies / trial.multiplies);
                let loss = loss(layers, trial, start);
                if loss < least - 1e-4 {
                    (prices, least, improved) = (trial, loss, true);
                }
            }
        }
    }
    prices
}

#[test]
fn true_prices_are_found_again() {
    let start = Counts::default().zip(Counts::default(), |_, _| 1.0);
    let truth = Counts {
        segments: 9.0,
        calls: 0.3,
        ..start
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let mut plan = || {
        let [multiplies, segments, calls] = [1e7, 1e6, 3e7].map(|most| most * rng.f64());
        let counts = Counts {
            multiplies,
            segments,
            calls,
            ..Counts::default()
        };
        Timed {
            name: String::new(),
            counts,
            seconds: counts.cycles(truth) / 3e9,
        }
    };
    let fitted = fit(
        &(0..60)
            .map(|_| vec![plan(), plan(), plan()])
            .collect::<Vec<_>>(),
        start,
    );
    assert!(
        (fitted.segments / 9.0 - 1.0).abs() < 0.05 && (fitted.calls / 0.3 - 1.0).abs() < 0.05,
        "{fitted:?}"
    );
    assert!((fitted.tasks - 1.0).abs() < 0.05, "{fitted:?}");
}
