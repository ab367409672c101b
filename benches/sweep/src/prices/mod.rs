//! `cargo xtask bench prices`: fits the prices of the cost model to this machine, and prints their
//! table.

mod fit;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use conv_dist::suite::Suite;
use conv_gemm::Counts;
use conv_gemm::Isa;
use itertools::Itertools;

use crate::case::{Case, Kind};
use crate::progress::Progress;
use crate::shapes;
use crate::timing::{self, Choice, Timed};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    layers: shapes::Flags,
    /// Time the layers of these suite files too, channels last
    #[arg(value_name = "FILE")]
    suites: Vec<PathBuf>,
    /// The layers of those files are transposed
    #[arg(long)]
    transposed: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    let isa = flags.layers.isa.parse().unwrap_or(Isa::best());
    let mut cases: Vec<Case> = flags.layers.cases(true).collect();
    for path in &flags.suites {
        let kind = if flags.transposed {
            Kind::Transposed
        } else {
            Kind::Convolution
        };
        cases.extend(
            Suite::read(path, flags.transposed)?
                .layers
                .into_iter()
                .map(|layer| {
                    let settings = flags.layers.settings("f32", "nhwc");
                    Case {
                        suite: String::new(),
                        name: layer.name,
                        count: 1,
                        kind,
                        problem: layer.problem,
                        settings,
                    }
                }),
        );
    }
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(cases[0].settings.threads)
        .build()?;
    let progress = Progress::new(cases.len())?;
    let mut layers = Vec::new();
    for case in cases.iter().take_while(|_| !progress.is_interrupted()) {
        progress.start(&case.descriptor());
        layers.push(
            pool.install(|| timing::contenders(case, isa, Choice::Promising))
                .with_context(|| case.descriptor())?,
        );
        progress.advance();
    }
    ensure!(!progress.finish(), "interrupted");

    let before = conv_gemm::prices(isa.require()?);
    let mut fitted = fit::fit(&layers, before);
    let mut out = io::stdout();
    for (when, prices) in [("today's", before), ("these", fitted)] {
        let regrets = layers
            .iter()
            .map(|plans| regret(plans, prices))
            .collect_vec();
        let near = regrets.iter().filter(|&&regret| regret <= 1.1).count();
        let worst = regrets.iter().copied().fold(1.0, f64::max);
        writeln!(
            out,
            "// With {when} prices for {isa}, {near} of {} choices are within 10% of the best, \
             and all within {worst:.2} times.",
            layers.len()
        )?;
    }
    writeln!(
        out,
        "// Today's choices are as good without: {}.",
        needless(&layers, before).join(", ")
    )?;
    let by_regret = cases
        .iter()
        .zip(&layers)
        .sorted_by(|a, b| regret(b.1, fitted).total_cmp(&regret(a.1, fitted)));
    for (case, plans) in by_regret.take(flags.layers.worst) {
        let by_cost = plans
            .iter()
            .sorted_by(|a, b| a.counts.cycles(fitted).total_cmp(&b.counts.cycles(fitted)));
        let times = by_cost.map(|plan| {
            format!(
                "{} {:.3} ({:.2})",
                plan.name,
                plan.seconds * 1e3,
                plan.counts.cycles(fitted) / 1e6
            )
        });
        writeln!(
            out,
            "// {:.2}x {} {}, ms (million cycles): {}",
            regret(plans, fitted),
            case.descriptor(),
            case.variety(),
            { times }.join(", ")
        )?;
    }
    writeln!(out, "const PRICES: Counts = Counts {{")?;
    for (name, price) in fitted.named() {
        writeln!(
            out,
            "    {name}: {:?},",
            format!("{price:.2e}").parse::<f64>()?
        )?;
    }
    Ok(writeln!(out, "}};")?)
}

/// The counts that can go, one after the other, without making the choices slower on average.
fn needless(layers: &[Vec<Timed>], mut prices: Counts) -> Vec<&'static str> {
    let loss = |prices: Counts| {
        layers
            .iter()
            .map(|plans| regret(plans, prices).ln())
            .sum::<f64>()
    };
    let mut names = Vec::new();
    for index in 0..prices.named().len() {
        let mut trial = prices;
        *trial.named()[index].1 = 0.0;
        let is_counted = |plan: &Timed| *{ plan.counts }.named()[index].1 > 0.0;
        if layers.iter().flatten().any(is_counted) && loss(trial) <= loss(prices) {
            prices = trial;
            names.push(prices.named()[index].0);
        }
    }
    names
}

/// The time of the plan that these prices choose, over that of the fastest.
fn regret(plans: &[Timed], prices: Counts) -> f64 {
    let chosen = plans
        .iter()
        .min_by(|a, b| a.counts.cycles(prices).total_cmp(&b.counts.cycles(prices)));
    chosen.map_or(1.0, |chosen| {
        plans
            .iter()
            .map(|plan| chosen.seconds / plan.seconds)
            .fold(1.0, f64::max)
    })
}

#[test]
fn a_count_is_needless_if_no_choice_needs_it() {
    let prices = Counts::default().zip(Counts::default(), |_, _| 1.0);
    let plan = |segments, calls, seconds| Timed {
        name: String::new(),
        counts: Counts {
            segments,
            calls,
            ..Counts::default()
        },
        seconds,
    };
    assert_eq!(
        needless(&[vec![plan(9.0, 1.0, 2.0), plan(1.0, 2.0, 1.0)]], prices),
        ["calls"]
    );
}
