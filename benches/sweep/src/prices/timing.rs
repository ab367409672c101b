//! Times the plans of a layer that could be the fastest.

use std::time::{Duration, Instant};

use anyhow::Result;
use conv_gemm::{Conv, Element, Isa, Plan, Quantization, Workspace};
use conv_pack::Buffer;
use conv_pack::cpu::Counts;

use crate::case::Case;

/// Plans that are expected to take this many times as long as the cheapest are left out.
const HOPELESS: f64 = 3.5;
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

pub fn contenders(case: &Case, isa: Isa) -> Result<Vec<Timed>> {
    let (mut rng, shape, weights) =
        (fastrand::Rng::with_seed(1), case.problem.weight_shape(), 0..case.problem.weight_len());
    if case.settings.dtype == "int8" {
        let conv = Conv::new(&weights.map(|_| rng.i8(..)).collect::<Vec<_>>(), &shape);
        return time(case, conv.requantize(Quantization::new(1e4, 0)).isa(isa), 7);
    }
    time(case, Conv::new(&weights.map(|_| rng.f32() - 0.5).collect::<Vec<_>>(), &shape).isa(isa), 0.5)
}

fn time<X: Element, Y: Element>(case: &Case, conv: Conv<X, Y>, value: X) -> Result<Vec<Timed>> {
    let (problem, size, mut plans) = (&case.problem, case.problem.input_size(), Vec::<Plan<X, Y>>::new());
    let conv = problem.shape(conv).layout(case.settings.layout.parse()?).expected_batch(problem.batch).relu();
    let conv = conv.precision(case.settings.precision);
    let family = |name: &str| name.replace(|letter: char| letter.is_ascii_digit() || letter == 'x', "");
    // `direct channels` is `gemm` by another name.
    for name in conv.variants(&size)?.iter().filter(|name| !name.starts_with("direct channels")) {
        if plans.iter().filter(|plan| family(plan.name()) == family(name)).count() < OF_A_FAMILY {
            let plan = conv.plan_variant(&size, name)?;
            let prices = plan.isa().require()?.prices;
            if plans
                .first()
                .is_some_and(|first| plan.counts().cycles(prices) > HOPELESS * first.counts().cycles(prices))
            {
                break;
            }
            plans.push(plan);
        }
    }
    let (mut input, mut output) = (Buffer::zeros::<X>(problem.input_len())?, Buffer::zeros::<Y>(problem.output_len())?);
    let (input, output) =
        (&mut input.as_mut_slice()[..problem.input_len()], &mut output.as_mut_slice()[..problem.output_len()]);
    input.fill(value);
    let untimed = |plan: &Plan<X, Y>| {
        let mut counts = plan.counts();
        if plan.weight_bytes() <= WARM_BYTES {
            counts.cached_bytes += std::mem::take(&mut counts.cold_bytes);
        }
        Timed { name: plan.name().into(), counts, seconds: f64::INFINITY }
    };
    let (mut times, mut workspace) = (plans.iter().map(untimed).collect::<Vec<_>>(), Workspace::new());
    for _ in 0..ROUNDS {
        for (plan, time) in plans.iter().zip(&mut times) {
            let (turn, mut runs) = (Instant::now(), 0);
            while runs < 2 || turn.elapsed() < TURN {
                let start = Instant::now();
                plan.run_into(input, output, &mut workspace)?;
                (time.seconds, runs) = (time.seconds.min(start.elapsed().as_secs_f64()), runs + 1);
            }
        }
    }
    Ok(times)
}
