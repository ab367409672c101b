//! The timing of a sweep. A round passes over all the cases, so that the spread shows how the
//! machine drifts.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{env, io};

use anyhow::{Result, ensure};

use crate::case::{Case, Kind};
use crate::conv_bench::{ConvBench, Failure};
use crate::flags::{Peer, Sweep};
use crate::machine::Machine;
use crate::peers::onednn::OneDnn;
use crate::peers::{Round, matrixmultiply};
use crate::progress::Progress;
use crate::report::{Baseline, Folder, table};
use crate::run::{Row, Run, Status, VERSION};
use crate::{grid, peak};

/// The most that a killed sweep loses.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

pub fn run(flags: &Sweep, conv_bench: &ConvBench) -> Result<()> {
    let cases = grid::cases(flags)?;
    let baseline = flags.baseline.as_deref().map(Baseline::read).transpose()?;
    let onednn = flags.vs.map(|Peer::Onednn| OneDnn::build()).transpose()?;
    let mut run = Run {
        version: VERSION,
        started: SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs(),
        arguments: env::args_os()
            .skip(1)
            .map(|argument| argument.to_string_lossy().into_owned())
            .collect(),
        machine: Machine::describe()?,
        complete: false,
        rows: cases.iter().map(Row::pending).collect(),
    };
    let folder = Folder::create(flags.out.as_deref(), run.started)?;

    let progress = Progress::new(flags.rounds.saturating_mul(cases.len()))?;
    let timer = Timer {
        conv_bench,
        onednn,
        seconds: flags.seconds,
        progress: &progress,
    };
    timer.rounds(flags.rounds, &cases, &mut run, &folder)?;
    run.complete = !progress.finish();

    folder.save(&run)?;
    folder.draw(&run)?;
    table::print(&mut io::stdout(), &run, baseline.as_ref())?;
    eprintln!(
        "Saved run.json, run.csv and the plots in {}",
        folder.path().display()
    );

    let count = |status| run.rows.iter().filter(|row| row.status == status).count();
    ensure!(run.complete, "interrupted; what had been measured is saved");
    ensure!(
        count(Status::Failed) == 0,
        "{} of {} cases failed",
        count(Status::Failed),
        cases.len()
    );
    ensure!(
        count(Status::Valid) > 0,
        "no layer could run with these settings"
    );
    Ok(())
}

struct Timer<'a> {
    conv_bench: &'a ConvBench,
    onednn: Option<OneDnn>,
    seconds: f64,
    progress: &'a Progress,
}

impl Timer<'_> {
    fn rounds(&self, rounds: usize, cases: &[Case], run: &mut Run, folder: &Folder) -> Result<()> {
        let mut saved = Instant::now();
        for _ in 0..rounds {
            let mut peaks = HashMap::new();
            for (index, case) in cases.iter().enumerate() {
                self.progress.start(&case.name);
                let mut row = run.rows[index].clone();
                let warning = self.measure(case, &mut row);
                // Ctrl-C reaches the child too, whose end is then no fault of the layer.
                if self.progress.is_interrupted() {
                    return Ok(());
                }
                if let Some(warning) = warning {
                    self.progress.warn(&format!(
                        "{} ({}): {warning}",
                        case.name,
                        case.settings.label(|_| true)
                    ));
                }
                let dtype = &case.settings.dtype;
                let workers = case.settings.workers().min(run.machine.cores);
                let peak = *peaks
                    .entry((dtype, workers))
                    .or_insert_with(|| peak::gflops(dtype, workers));
                row.peak_gflops = Some(row.peak_gflops.map_or(peak, |earlier| earlier.max(peak)));
                run.rows[index] = row;
                if saved.elapsed() >= SAVE_INTERVAL {
                    folder.save(run)?;
                    saved = Instant::now();
                }
                self.progress.advance();
            }
        }
        Ok(())
    }

    /// Adds a round of each side to `row`, and gives what the user should hear of at once.
    fn measure(&self, case: &Case, row: &mut Row) -> Option<String> {
        let seconds = format!("--seconds={}", self.seconds);
        let flags: &[&str] = match row.status {
            // The data is seeded, so the later rounds compute the same.
            Status::Pending => &[&seconds, "--validate"],
            Status::Valid => &[&seconds],
            Status::Unsupported | Status::Failed => return None,
        };
        let report = match self.conv_bench.run(case, flags) {
            Ok(report) => report,
            Err(failure) => {
                let is_error = matches!(failure, Failure::Error(_));
                row.status = if is_error {
                    Status::Failed
                } else {
                    Status::Unsupported
                };
                (row.ours, row.peer, row.message) =
                    (Default::default(), None, Some(failure.to_string()));
                return row.message.clone().filter(|_| is_error);
            }
        };
        row.status = Status::Valid;
        row.ours.implementation = format!("{} {}", report.algo, report.isa);
        row.ours.rounds.push(report.seconds);
        row.plan_seconds = Some(
            row.plan_seconds
                .map_or(report.plan_seconds, |best| best.min(report.plan_seconds)),
        );

        // A message on a valid row means that the peer has failed before.
        if row.message.is_some() {
            return None;
        }
        match self.peer(case)? {
            Ok(Round {
                seconds,
                implementation,
            }) => {
                let peer = row.peer.get_or_insert_default();
                if peer.seconds().is_none_or(|best| seconds < best) {
                    peer.implementation = implementation;
                }
                peer.rounds.push(seconds);
            }
            Err(error) => row.message = Some(format!("{}: {error:#}", row.peer_name())),
        }
        row.message.clone()
    }

    fn peer(&self, case: &Case) -> Option<Result<Round>> {
        let settings = &case.settings;
        if case.kind != Kind::Product {
            return Some(self.onednn.as_ref()?.time(case, self.seconds));
        }
        let is_comparable = settings.dtype == "f32" && !settings.cold;
        is_comparable
            .then(|| matrixmultiply::time(case.product_sizes(), settings.workers(), self.seconds))
    }
}
