//! `cargo xtask bench variants`: what each variant gains over the plan that would be chosen without
//! it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use conv_gemm::Isa;
use itertools::Itertools;

use crate::case::Case;
use crate::progress::Progress;
use crate::timing::{self, Choice};
use crate::{grid, shapes};

/// The types and layouts that the layers of a suite run in.
const FORMS: [[&str; 2]; 3] = [["f32", "nhwc"], ["f32", "nchw"], ["int8", "nhwc"]];

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    layers: shapes::Flags,
    /// A name from benches/suites, `all` of them, or a suite file
    #[arg(value_name = "SUITE", default_value = "all")]
    suites: Vec<String>,
}

/// The variants that a plan's name tells of: a transform, and each word after the algorithm but the
/// tile.
fn variants_of(name: &str) -> Vec<String> {
    let mut words = name
        .split(' ')
        .filter(|word| word.chars().all(char::is_alphabetic));
    let algorithm = words.next().unwrap_or_default();
    let transform = ["winograd", "fft"]
        .contains(&algorithm)
        .then(|| algorithm.to_owned());
    transform
        .into_iter()
        .chain(words.map(|word| format!("{algorithm} {word}")))
        .collect()
}

/// Of some names from the cheapest on, the first that does without a variant.
fn first_without<'a>(
    variant: &String,
    mut names: impl Iterator<Item = &'a String>,
) -> Option<&'a String> {
    names.find(|name| !variants_of(name).contains(variant))
}

/// The planner's choice, and what it would choose without each of that one's variants.
fn choice_and_alternatives(names: &[String]) -> Vec<String> {
    let own = names
        .first()
        .map(|name| variants_of(name))
        .unwrap_or_default();
    let alternatives = own
        .iter()
        .filter_map(|variant| first_without(variant, names.iter()));
    names
        .first()
        .into_iter()
        .chain(alternatives)
        .unique()
        .cloned()
        .collect()
}

/// What a variant gains on one layer that chooses it.
struct Gain<'a> {
    case: &'a Case,
    factor: f64,
}

pub fn run(flags: &Flags) -> Result<()> {
    let isa = flags.layers.isa.parse().unwrap_or(Isa::best());
    let mut cases = Vec::new();
    for [dtype, layout] in FORMS {
        cases.extend(grid::layers(
            &flags.suites,
            &flags.layers.settings(dtype, layout),
        )?);
    }
    let listed = cases.len();
    cases.extend(flags.layers.cases(true));

    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(cases[0].settings.threads)
        .build()?;
    let progress = Progress::new(cases.len())?;
    // For each variant, its gains in the suites and on the random layers.
    let mut gains: BTreeMap<String, [Vec<Gain<'_>>; 2]> = BTreeMap::new();
    for (index, case) in cases
        .iter()
        .enumerate()
        .take_while(|_| !progress.is_interrupted())
    {
        progress.start(&case.descriptor());
        let plans =
            pool.install(|| timing::contenders(case, isa, Choice::Named(choice_and_alternatives)));
        let plans = plans.with_context(|| case.descriptor())?;
        for variant in variants_of(&plans[0].name) {
            let others = plans
                .iter()
                .filter(|plan| !variants_of(&plan.name).contains(&variant));
            let factor = others
                .map(|plan| plan.seconds / plans[0].seconds)
                .fold(f64::INFINITY, f64::min);
            gains.entry(variant).or_default()[usize::from(index >= listed)]
                .push(Gain { case, factor });
        }
        progress.advance();
    }
    ensure!(!progress.finish(), "interrupted");

    println!(
        "| variant | chosen in the suites | largest gain | on | chosen at random | largest gain | \
         on |"
    );
    println!("| --- | ---: | ---: | --- | ---: | ---: | --- |");
    for (variant, sources) in &gains {
        println!(
            "| `{variant}` | {} |",
            sources.iter().map(|gains| cells(gains)).join(" | ")
        );
    }
    Ok(())
}

fn cells(gains: &[Gain<'_>]) -> String {
    let Some(Gain { case, factor }) = gains.iter().max_by(|a, b| a.factor.total_cmp(&b.factor))
    else {
        return "0 | | ".to_owned();
    };
    let factor = if factor.is_finite() {
        format!("{factor:.2}")
    } else {
        format!("over {} by estimate", timing::TOO_SLOW)
    };
    format!(
        "{} | {factor} | `{}`, {}",
        gains.len(),
        case.descriptor(),
        case.variety()
    )
}

#[test]
fn each_variant_of_the_choice_gets_the_cheapest_plan_without_it() {
    assert_eq!(
        variants_of("winograd F(5x5, 2x2) short"),
        ["winograd", "winograd short"]
    );
    assert_eq!(variants_of("gemm"), [""; 0]);
    let names = [
        "fft 32x32 tiles",
        "fft 64x64 tiles",
        "fft 64x64 phases",
        "direct pixels",
        "gemm",
    ]
    .map(String::from);
    assert_eq!(
        choice_and_alternatives(&names),
        ["fft 32x32 tiles", "direct pixels", "fft 64x64 phases"]
    );
}
