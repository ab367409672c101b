//! Times some plans of a layer in this process, taking turns.

use std::time::{Duration, Instant};

use anyhow::Result;
use conv_gemm::Counts;
use conv_gemm::{Conv, Element, Isa, Plan, Quantization, Workspace};
use conv_pack::Buffer;
use itertools::Itertools;

use crate::case::Case;

/// Plans that are expected to take this many times as long as the cheapest are left out.
const HOPELESS: f64 = 3.5;
/// A named plan is left out too if it is expected to take this many times as long as the first,
/// which could be minutes.
pub const TOO_SLOW: f64 = 30.0;
/// The most plans of one family.
const OF_A_FAMILY: usize = 3;
/// Weights up to this size stay in the last cache from run to run.
const WARM_BYTES: usize = 12 << 20;
const ROUNDS: usize = 3;
const TURN: Duration = Duration::from_millis(2);

pub struct Timed {
    pub name: String,
    pub counts: Counts,
    pub seconds: f64,
}

/// Which plans of a layer are timed.
#[derive(Clone, Copy)]
pub enum Choice {
    /// The plans that could be the fastest.
    Promising,
    /// The plans that a function picks from the names of all, which come from the cheapest on.
    Named(fn(&[String]) -> Vec<String>),
}

pub fn contenders(case: &Case, isa: Isa, choice: Choice) -> Result<Vec<Timed>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let shape = case.problem.weight_shape();
    let weights = 0..case.problem.weight_len();
    if case.settings.dtype == "int8" {
        let conv = Conv::new(&weights.map(|_| rng.i8(..)).collect::<Vec<_>>(), &shape);
        return time(
            case,
            conv.requantize(Quantization::new(1e4, 0)).isa(isa),
            7,
            choice,
        );
    }
    time(
        case,
        Conv::new(
            &weights.map(|_| rng.f32() - 0.5).collect::<Vec<_>>(),
            &shape,
        )
        .isa(isa),
        0.5,
        choice,
    )
}

fn promising<X: Element, Y: Element>(
    conv: &Conv<X, Y>,
    size: &[usize],
    names: &[String],
) -> Result<Vec<Plan<X, Y>>> {
    let family =
        |name: &str| name.replace(|letter: char| letter.is_ascii_digit() || letter == 'x', "");
    let mut plans = Vec::<Plan<X, Y>>::new();
    for name in names {
        if plans
            .iter()
            .filter(|plan| family(plan.name()) == family(name))
            .count()
            < OF_A_FAMILY
        {
            let plan = conv.plan_variant(size, name)?;
            let prices = conv_gemm::prices(plan.isa().require()?);
            let cycles = |plan: &Plan<X, Y>| plan.counts().cycles(prices);
            if plans
                .first()
                .is_some_and(|first| cycles(&plan) > HOPELESS * cycles(first))
            {
                break;
            }
            plans.push(plan);
        }
    }
    Ok(plans)
}

fn time<X: Element, Y: Element>(
    case: &Case,
    conv: Conv<X, Y>,
    value: X,
    choice: Choice,
) -> Result<Vec<Timed>> {
    let problem = &case.problem;
    let size = problem.input_size();
    let conv = problem
        .shape(conv)
        .layout(case.settings.layout.parse()?)
        .expected_batch(problem.batch)
        .relu();
    let conv = conv.precision(case.settings.precision);
    let names = conv.variants(&size)?;
    let plans = match choice {
        Choice::Promising => promising(&conv, &size, &names)?,
        Choice::Named(pick) => {
            let mut plans: Vec<_> = pick(&names)
                .iter()
                .map(|name| conv.plan_variant(&size, name))
                .try_collect()?;
            let most_cycles = TOO_SLOW * plans[0].estimated_cycles();
            plans.retain(|plan| plan.estimated_cycles() <= most_cycles);
            plans
        }
    };
    let mut input = Buffer::zeros::<X>(problem.input_len())?;
    let input = &mut input.as_mut_slice()[..problem.input_len()];
    let mut output = Buffer::zeros::<Y>(problem.output_len())?;
    let output = &mut output.as_mut_slice()[..problem.output_len()];
    input.fill(value);
    let untimed = |plan: &Plan<X, Y>| {
        let mut counts = plan.counts();
        if plan.weight_bytes() <= WARM_BYTES {
            counts.cached_bytes += std::mem::take(&mut counts.cold_bytes);
        }
        Timed {
            name: plan.name().into(),
            counts,
            seconds: f64::INFINITY,
        }
    };
    let mut times: Vec<_> = plans.iter().map(untimed).collect();
    let mut workspace = Workspace::new();
    for _ in 0..ROUNDS {
        for (plan, time) in plans.iter().zip(&mut times) {
            let turn = Instant::now();
            let mut runs = 0;
            while runs < 2 || turn.elapsed() < TURN {
                let start = Instant::now();
                plan.run_into(input, output, &mut workspace)?;
                time.seconds = time.seconds.min(start.elapsed().as_secs_f64());
                runs += 1;
            }
        }
    }
    Ok(times)
}
