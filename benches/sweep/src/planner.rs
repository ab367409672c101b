//! `cargo xtask bench planner`: how near `auto` comes to the best forced algorithm, on random
//! layers.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use conv_gemm::Algorithm;
use itertools::Itertools;

use crate::case::{Case, Settings};
use crate::conv_bench::{ConvBench, Failure};
use crate::progress::Progress;
use crate::shapes;

/// A choice this near to the best counts as right.
const NEAR: f64 = 1.1;
/// An algorithm whose screening is this far behind is not timed.
const HOPELESS: f64 = 2.5;
/// Only an algorithm this near to the best gets further rounds.
const CLOSE: f64 = 1.25;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Batch 1, with the weights coming from memory
    Cold,
    /// Batch 16, with the weights in cache
    Warm,
    /// Batches of 1 to 100,000, with the weights in cache
    Batches,
}

#[derive(clap::Args)]
pub struct Flags {
    #[arg(default_values = ["cold", "warm", "batches"], value_name = "MODE")]
    modes: Vec<Mode>,
    #[command(flatten)]
    layers: shapes::Flags,
    /// Most rounds; only close contests get more than one
    #[arg(long, default_value_t = 2, value_parser = crate::values::count)]
    rounds: usize,
}

struct Entrant {
    case: Case,
    name: String,
    /// The seconds of one warm run.
    screening: f64,
    /// The best round; infinite before the first.
    seconds: f64,
}

impl fmt::Display for Entrant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mark, seconds) = if self.seconds.is_finite() {
            ("", self.seconds)
        } else {
            ("~", self.screening)
        };
        write!(f, "{} {mark}{:.3} ms", self.name, seconds * 1e3)
    }
}

/// The entrants for one layer. The first is `auto`.
struct Contest(Vec<Entrant>);

pub fn run(flags: &Flags, conv_bench: &ConvBench) -> Result<()> {
    for &mode in &flags.modes {
        let progress = Progress::new(flags.layers.shapes)?;
        let mut contests = Vec::new();
        for case in cases(flags, mode) {
            progress.start(&case.descriptor());
            let contest = Contest::hold(&case, flags.rounds, conv_bench);
            if progress.is_interrupted() {
                break;
            }
            contests.push(
                contest.with_context(|| format!("{} in {}", case.descriptor(), case.variety()))?,
            );
            progress.advance();
        }
        let is_interrupted = progress.finish();
        print(mode, &mut contests, flags.layers.worst)?;
        ensure!(!is_interrupted, "interrupted");
    }
    Ok(())
}

fn cases(flags: &Flags, mode: Mode) -> impl Iterator<Item = Case> {
    flags
        .layers
        .cases(mode == Mode::Batches)
        .map(move |mut case| {
            case.settings.cold = mode == Mode::Cold;
            case.problem.batch *= if mode == Mode::Warm { 16 } else { 1 };
            case
        })
}

impl Contest {
    fn hold(case: &Case, rounds: usize, conv_bench: &ConvBench) -> Result<Self> {
        let mut contest = Self::screen(case, conv_bench)?;
        for round in 0..rounds {
            for index in 0..contest.0.len() {
                if contest.needs_round(index, round) {
                    let entrant = &mut contest.0[index];
                    let seconds = conv_bench
                        .run(&entrant.case, &["--seconds", "0.015"])?
                        .seconds;
                    entrant.seconds = entrant.seconds.min(seconds);
                }
            }
        }
        // The two that make the ratio must be right. One warm image under the same plan shows that
        // quickly.
        let winner = contest
            .0
            .iter()
            .position_min_by(|a, b| a.seconds.total_cmp(&b.seconds));
        for index in winner.into_iter().chain([0]).unique() {
            let mut image = contest.0[index].case.clone();
            (image.problem.batch, image.settings.cold) = (1, false);
            conv_bench.run(
                &image,
                &[
                    "-v",
                    "-n1",
                    "--expected-batch",
                    &case.problem.batch.to_string(),
                ],
            )?;
        }
        Ok(contest)
    }

    /// Gives each algorithm that applies one warm run.
    fn screen(case: &Case, conv_bench: &ConvBench) -> Result<Self> {
        let mut entrants: Vec<Entrant> = Vec::new();
        for algorithm in Algorithm::ALL {
            let mut case = case.clone();
            case.settings.algo = algorithm.to_string();
            let warm = Case {
                settings: Settings {
                    cold: false,
                    ..case.settings.clone()
                },
                ..case.clone()
            };
            let report = match conv_bench.run(&warm, &["-n1"]) {
                Err(Failure::Unsupported(_)) => continue,
                report => report?,
            };
            // Timing one plan a second time, under either of its names, would only measure the
            // noise.
            let name = report.algo.replace("direct channels", "gemm");
            if entrants.iter().all(|entrant| entrant.name != name) {
                entrants.push(Entrant {
                    case,
                    name,
                    screening: report.seconds,
                    seconds: f64::INFINITY,
                });
            }
        }
        Ok(Self(entrants))
    }

    fn needs_round(&self, index: usize, round: usize) -> bool {
        let is_close = |entrant: &Entrant| entrant.seconds <= CLOSE * self.best();
        match (round, index) {
            (0, _) => self.0[index].screening <= HOPELESS * self.best(),
            (_, 0) => self.0[1..].iter().any(is_close),
            _ => is_close(&self.0[index]),
        }
    }

    fn best(&self) -> f64 {
        self.0
            .iter()
            .map(|entrant| entrant.seconds)
            .fold(f64::INFINITY, f64::min)
    }

    fn ratio(&self) -> f64 {
        self.0[0].seconds / self.best()
    }
}

fn print(mode: Mode, contests: &mut [Contest], worst: usize) -> io::Result<()> {
    contests.sort_by(|a, b| b.ratio().total_cmp(&a.ratio()));
    let Some(first) = contests.first() else {
        return Ok(());
    };
    let near = contests
        .iter()
        .filter(|contest| contest.ratio() <= NEAR)
        .count();
    let mut out = io::stdout();
    writeln!(
        out,
        "# {}: auto is within 10% of the best on {near} of {} layers ({:.1}%), and at worst takes \
         {:.2} times as long",
        ["Cold at batch 1", "Warm at batch 16", "Warm at any batch"][mode as usize],
        contests.len(),
        100.0 * near as f64 / contests.len() as f64,
        first.ratio()
    )?;
    for contest in contests.iter().take(worst) {
        let case = &contest.0[0].case;
        let times = contest.0.iter().join(", ");
        writeln!(
            out,
            "{}  # {:.2}x {}, auto = {times}",
            case.descriptor(),
            contest.ratio(),
            case.variety()
        )?;
    }
    Ok(())
}
