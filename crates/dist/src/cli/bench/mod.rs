//! `conv-bench`: times and validates.

mod curves;
mod data;
mod flags;
mod measure;
mod places;
mod reference;
mod report;
mod workload;

use anyhow::{Context, Result, ensure};

use super::{Command, Engine, SharedFlags};
pub use flags::Flags;
use report::Report;

/// Some layers failed validation.
#[derive(Debug, thiserror::Error)]
#[error("validation failed for {}", .0.join(", "))]
pub struct Invalid(Vec<String>);

impl Command for Flags {
    const SPARES_THREADS: bool = false;

    fn shared(&self) -> &SharedFlags {
        &self.shared
    }

    fn execute(&self, engine: &Engine) -> Result<()> {
        self.check()?;
        let layers = self.layers()?;
        let mut report = Report::new(self, engine, &layers);
        let mut invalid = Vec::new();
        for layer in &layers {
            if let Some(cores) = self.simulate {
                engine.simulate(cores.into())?;
            }
            let bench = measure::Bench {
                flags: self,
                engine,
                report: &report,
                problem: &layer.problem,
            };
            let measurement = bench.workload().with_context(|| layer.name.clone())?;
            report.result(layer, &measurement)?;
            if measurement
                .verdict
                .is_some_and(|verdict| !verdict.is_valid())
            {
                invalid.push(layer.name.clone());
            }
            engine.reset()?;
        }
        report.total()?;
        ensure!(invalid.is_empty(), Invalid(invalid));
        Ok(())
    }
}
