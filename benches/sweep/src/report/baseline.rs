//! Compares a run with a saved one.

use std::path::Path;

use anyhow::Result;

use crate::case::Settings;
use crate::machine::Machine;
use crate::run::{Row, Run, points};

/// A few rounds can agree by luck, so a smaller change is never marked.
const LEAST_NOISE: f64 = 0.05;

pub struct Baseline {
    pub machine: Machine,
    /// The layers, and the totals.
    rows: Vec<Row>,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        let run = Run::read(path)?;
        let totals: Vec<_> = run
            .suites()
            .iter()
            .flat_map(|suite| points(suite).map(Row::total))
            .collect();
        Ok(Self {
            machine: run.machine,
            rows: [run.rows, totals].concat(),
        })
    }

    /// The change in time, marked if it is beyond the noise. `None` if either run lacks this work
    /// under these settings.
    pub fn compare(&self, row: &Row) -> Option<String> {
        // The descriptor has the sizes, whether the suite or a flag gave them.
        let engine = |row: &Row| Settings {
            batch: None,
            size: None,
            channels: None,
            filter: None,
            ..row.settings.clone()
        };
        let same = |old: &&Row| {
            old.descriptor == row.descriptor && old.kind == row.kind && engine(old) == engine(row)
        };
        let old = self
            .rows
            .iter()
            .filter(same)
            .min_by_key(|old| old.name != row.name)?;
        let ratio = row.ours.seconds()? / old.ours.seconds()?;
        let noise = [old, row]
            .iter()
            .filter_map(|row| row.ours.spread())
            .fold(LEAST_NOISE, f64::max);
        let mark = match ratio {
            _ if ratio > 1.0 + noise => "SLOWER ",
            _ if 1.0 / ratio > 1.0 + noise => "FASTER ",
            _ => "",
        };
        Some(format!("{mark}{:+.1}%", 100.0 * (ratio - 1.0)))
    }
}
