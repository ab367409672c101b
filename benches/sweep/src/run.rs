//! The results of a sweep, as `run.json` holds them. docs/benchmarks.md describes the format.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::case::{Case, Kind, Settings};
use crate::machine::Machine;

/// Goes up when a field changes its meaning or goes away. Older files must stay readable.
pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub version: u32,
    /// Seconds since 1970.
    pub started: u64,
    pub arguments: Vec<String>,
    #[serde(flatten)]
    pub machine: Machine,
    /// False until the last round has ended.
    pub complete: bool,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub suite: String,
    pub name: String,
    pub count: usize,
    pub kind: Kind,
    pub descriptor: String,
    pub operations: f64,
    pub settings: Settings,
    pub status: Status,
    pub message: Option<String>,
    pub peak_gflops: Option<f64>,
    pub plan_seconds: Option<f64>,
    pub ours: Timing,
    pub peer: Option<Timing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
    Valid,
    Unsupported,
    Failed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    pub implementation: String,
    /// The median seconds of each round.
    pub rounds: Vec<f64>,
}

impl Timing {
    /// The best round: other work on the machine only ever adds time.
    pub fn seconds(&self) -> Option<f64> {
        self.rounds.iter().copied().reduce(f64::min)
    }

    /// How much longer the worst round took than the best, as a share.
    pub fn spread(&self) -> Option<f64> {
        let worst = self
            .rounds
            .iter()
            .copied()
            .reduce(f64::max)
            .filter(|_| self.rounds.len() > 1)?;
        Some(worst / self.seconds()? - 1.0)
    }

    /// The rounds of a whole network, as far as all its layers have come.
    fn total<'a>(layers: impl Iterator<Item = (usize, &'a Timing)> + Clone) -> Timing {
        // Best with best and worst with worst, so that the total is the sum of the times that are
        // shown.
        let rounds = layers
            .clone()
            .map(|(_, timing)| timing.rounds.len())
            .min()
            .unwrap_or(0);
        let sorted = |timing: &Timing| {
            timing
                .rounds
                .iter()
                .copied()
                .sorted_by(f64::total_cmp)
                .collect_vec()
        };
        let round = |index: usize| {
            layers
                .clone()
                .map(|(count, timing)| count as f64 * sorted(timing)[index])
                .sum()
        };
        Timing {
            implementation: String::new(),
            rounds: (0..rounds).map(round).collect(),
        }
    }
}

impl Row {
    pub fn pending(case: &Case) -> Self {
        Self {
            suite: case.suite.clone(),
            name: case.name.clone(),
            count: case.count,
            kind: case.kind,
            descriptor: case.descriptor(),
            operations: case.problem.operations(),
            settings: case.settings.clone(),
            status: Status::Pending,
            message: None,
            peak_gflops: None,
            plan_seconds: None,
            ours: Timing::default(),
            peer: None,
        }
    }

    /// The sum of some layers under the same settings. It has a time only if all of them have.
    pub fn total(rows: &[&Row]) -> Row {
        let peers: Option<Vec<_>> = rows
            .iter()
            .map(|row| Some((row.count, row.peer.as_ref()?)))
            .collect();
        Row {
            name: "total".into(),
            count: 1,
            descriptor: rows
                .iter()
                .map(|row| format!("{}*{}", row.descriptor, row.count))
                .join(" "),
            operations: rows
                .iter()
                .map(|row| row.count as f64 * row.operations)
                .sum(),
            message: None,
            plan_seconds: None,
            ours: Timing::total(rows.iter().map(|row| (row.count, &row.ours))),
            peer: peers.map(|peers| Timing::total(peers.into_iter())),
            ..rows[0].clone()
        }
    }

    pub fn gflops(&self) -> Option<f64> {
        Some(self.operations / self.ours.seconds()? / 1e9)
    }

    pub fn share_of_peak(&self) -> Option<f64> {
        Some(self.gflops()? / self.peak_gflops?)
    }

    pub fn peer_seconds(&self) -> Option<f64> {
        self.peer.as_ref()?.seconds()
    }

    pub fn peer_gflops(&self) -> Option<f64> {
        Some(self.operations / self.peer_seconds()? / 1e9)
    }

    /// The peer's time over ours.
    pub fn speedup(&self) -> Option<f64> {
        Some(self.peer_seconds()? / self.ours.seconds()?)
    }

    pub fn peer_name(&self) -> &'static str {
        if self.kind == Kind::Product {
            "matrixmultiply"
        } else {
            "oneDNN"
        }
    }
}

impl Run {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let not_a_run = || format!("{} is not the run.json of a sweep", path.display());
        let Header { version } = serde_json::from_str(&text).with_context(not_a_run)?;
        ensure!(
            version == VERSION,
            "{} has format version {version}; this checkout reads {VERSION}",
            path.display()
        );
        serde_json::from_str(&text).with_context(not_a_run)
    }

    /// The rows that were reached, suite by suite.
    pub fn suites(&self) -> Vec<Vec<&Row>> {
        let suites = self
            .rows
            .chunk_by(|a, b| (&a.suite, a.kind) == (&b.suite, b.kind));
        let reached = suites.map(|rows| rows.iter().collect_vec());
        reached
            .filter(|rows| rows.iter().any(|row| row.status != Status::Pending))
            .collect()
    }
}

/// The layers of one suite, a group for each point of the sweep.
pub fn points<'a>(suite: &'a [&'a Row]) -> impl Iterator<Item = &'a [&'a Row]> {
    suite.chunk_by(|a, b| a.settings == b.settings)
}

/// The names of the axes that have several values among `rows`.
pub fn swept_axes(rows: &[&Row]) -> Vec<&'static str> {
    let axes = rows
        .iter()
        .flat_map(|row| row.settings.axes())
        .unique()
        .map(|(name, _)| name);
    axes.duplicates()
        .sorted_by_key(|name| {
            rows[0]
                .settings
                .axes()
                .iter()
                .position(|axis| axis.0 == *name)
        })
        .collect()
}
