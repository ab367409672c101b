//! Times one problem, and has its result checked.

use std::time::Instant;

use anyhow::Result;
use conv_gemm::Isa;

use super::data::{Sample, Seed, fill_randomly, random};
use super::flags::{Flags, Schedule};
use super::reference::{Bound, Reference, Verdict};
use super::report::Report;
use crate::cli::engine::{Engine, Job, Operands, Timing};
use crate::suite::Problem;

pub struct Bench<'a> {
    pub flags: &'a Flags,
    pub engine: &'a Engine,
    pub report: &'a Report<'a>,
    pub problem: &'a Problem,
}

/// What is known once a problem is planned.
pub struct Setup {
    pub algorithm: String,
    pub isa: Isa,
    pub weight_bytes: usize,
    pub plan_seconds: f64,
    pub copies: usize,
}

pub struct Measurement {
    pub setup: Setup,
    /// The time of one run: the mean or the median, as the schedule says.
    pub seconds: f64,
    pub iterations: usize,
    pub waiting_share: f64,
    pub workspace_bytes: usize,
    /// In a simulation, the packed weights that all threads read together, over their size.
    pub weight_reads: Option<f64>,
    pub verdict: Option<Verdict>,
}

impl<'a> Bench<'a> {
    /// Each call of `plan` must pack the weights anew.
    pub fn measure<X: Sample, W: Sample, Y: Sample>(
        &self,
        reference: &Reference<W>,
        plan: impl Fn() -> Result<Job<'a, X, Y>>,
    ) -> Result<Measurement> {
        let start = Instant::now();
        let mut jobs = vec![plan()?];
        let plan_seconds = start.elapsed().as_secs_f64();
        let Job {
            ref algorithm,
            isa,
            weight_bytes,
            ..
        } = jobs[0];
        let copies = if self.flags.cold {
            cold_copies(weight_bytes)
        } else {
            1
        };
        let setup = Setup {
            algorithm: algorithm.clone(),
            isa,
            weight_bytes,
            plan_seconds,
            copies,
        };
        for _ in 1..copies {
            jobs.push(plan()?);
        }

        self.report.options(self.problem)?;
        let mut input = self.engine.tensor::<X>(self.problem.input_len())?;
        fill_randomly(&mut input, Seed::Input);
        let accumulates = self.flags.gemm.is_some();
        let mut output = self.engine.tensor(self.problem.output_len())?;
        output.fill(if accumulates {
            Y::zeroed()
        } else {
            Y::UNWRITTEN
        });
        self.report.setup(&setup)?;

        let mut turns = (0..copies).cycle();
        let mut run = |output: &mut [Y]| {
            (jobs[turns.next().unwrap_or(0)].run)(Operands {
                region: None,
                input: &input,
                output,
                accumulates,
            })
        };
        let (seconds, timings) = self.repeat(|| run(&mut output))?;

        let mut verdict = None;
        if self.flags.validate {
            // C holds the sum of all the iterations by now, so a product is checked on one more,
            // from a known C.
            let addend = accumulates
                .then(|| random::<Y>(output.len(), Seed::Addend))
                .transpose()?;
            if let Some(addend) = &addend {
                output.copy_from_slice(addend);
                run(&mut output)?;
            }
            verdict = Some(reference.check(
                &input,
                addend.as_deref(),
                &output,
                Bound::of(&setup.algorithm),
            ));
        }
        let waiting: f64 = timings.iter().map(|run| run.waiting).sum();
        let total: f64 = timings.iter().map(|run| run.total).sum();
        let simulated = timings[0].simulated;
        let workspace_bytes =
            simulated.map_or_else(|| self.engine.workspace_bytes(), |run| run.workspace_bytes);
        let weight_reads =
            simulated.map(|run| run.weight_bytes_read as f64 / weight_bytes.max(1) as f64);
        Ok(Measurement {
            setup,
            seconds,
            iterations: timings.len(),
            waiting_share: waiting / total,
            workspace_bytes,
            weight_reads,
            verdict,
        })
    }

    /// Gives the seconds to report, and every timed run.
    fn repeat(&self, mut run: impl FnMut() -> Result<Timing>) -> Result<(f64, Vec<Timing>)> {
        let mut timings = Vec::new();
        let seconds = match self.flags.schedule() {
            Schedule::Mean(runs) => {
                for index in 0..runs {
                    timings.push(run()?);
                    self.report.iteration(index, timings[index].total)?;
                }
                timings.iter().map(|run| run.total).sum::<f64>() / runs as f64
            }
            Schedule::Median(runs, duration) => {
                run()?;
                let start = Instant::now();
                while timings.len() < runs || start.elapsed() < duration {
                    timings.push(run()?);
                }
                timings.sort_by(|a, b| a.total.total_cmp(&b.total));
                (timings[(timings.len() - 1) / 2].total + timings[timings.len() / 2].total) / 2.0
            }
        };
        Ok((seconds, timings))
    }
}

/// Enough plans that the others fill the last cache twice between two turns of one.
fn cold_copies(weight_bytes: usize) -> usize {
    /// However few its weights, a plan takes about this much with its description.
    const SMALLEST_PLAN: usize = 1024;
    1 + (2 * last_cache_bytes()).div_ceil(weight_bytes.max(SMALLEST_PLAN))
}

/// The largest cache that Linux lists, and 64 MiB elsewhere.
fn last_cache_bytes() -> usize {
    let kibibytes = |index| {
        let size = std::fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu0/cache/index{index}/size"
        ))
        .ok()?;
        size.trim().strip_suffix('K')?.parse::<usize>().ok()
    };
    (0..).map_while(kibibytes).max().unwrap_or(64 << 10) << 10
}
