//! What `conv-bench` prints: the classic report, a table, or JSON.

use std::fmt::Display;
use std::io::{self, Write};

use clap::ValueEnum;
use indicatif::HumanBytes;
use serde_json::json;

use super::flags::{Flags, Schedule};
use super::measure::{Measurement, Setup};
use crate::cli::engine::Engine;
use crate::cli::progress::Progress;
use crate::cli::tell;
use crate::suite::{Layer, Problem};

#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// Scripts parse these lines: their spelling and order are fixed.
    Classic {
        iterations: usize,
    },
    Table,
    Json,
}

pub struct Report<'a> {
    flags: &'a Flags,
    engine: &'a Engine,
    style: Style,
    progress: Progress,
    name_width: usize,
    rows: usize,
    total_seconds: f64,
    total_operations: f64,
}

impl<'a> Report<'a> {
    pub fn new(flags: &'a Flags, engine: &'a Engine, layers: &[Layer]) -> Self {
        let (style, progress) = match flags.schedule() {
            Schedule::Mean(iterations) => (
                Style::Classic { iterations },
                Progress::new(iterations, "iterations"),
            ),
            Schedule::Median(..) => (Style::Table, Progress::new(layers.len(), "layers")),
        };
        let style = if flags.json { Style::Json } else { style };
        let name_width = layers
            .iter()
            .map(|layer| layer.name.chars().count())
            .fold("layer".len(), usize::max);
        Self {
            flags,
            engine,
            style,
            progress,
            name_width,
            rows: 0,
            total_seconds: 0.0,
            total_operations: 0.0,
        }
    }

    fn line(&self, line: impl Display) -> io::Result<()> {
        self.progress.suspend(|| writeln!(io::stdout(), "{line}"))
    }

    fn classic(&self, line: impl Display) -> io::Result<()> {
        if matches!(self.style, Style::Classic { .. }) {
            self.line(line)
        } else {
            Ok(())
        }
    }

    fn dtype(&self) -> String {
        self.flags
            .dtype
            .to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }

    fn machine(&self) -> String {
        if let Some(cores) = self.flags.simulate {
            return format!("Simulated cores: {cores}");
        }
        let mut threads = self.engine.threads();
        if threads.iter().all(|&count| count == threads[0]) {
            threads.truncate(1);
        }
        let threads: Vec<_> = threads.iter().map(usize::to_string).collect();
        format!(
            "Ranks: {}, threads of each: {}",
            self.engine.ranks(),
            threads.join(", ")
        )
    }

    pub fn options(&self, problem: &Problem) -> io::Result<()> {
        let Style::Classic { iterations } = self.style else {
            return Ok(());
        };
        let Problem {
            batch: n,
            channels: c,
            filters: k,
            ..
        } = problem;
        self.line("Options:")?;
        if let ([h, w], [oh, ow]) = (&problem.axes[..], &problem.output_size()[..]) {
            self.line(format_args!(
                "  Input size: N = {n}, C = {c}, H = {}, W = {}",
                h.input, w.input
            ))?;
            self.line(format_args!(
                "  Output size: N = {n}, K = {k}, OH = {oh}, OW = {ow}"
            ))?;
            self.line(format_args!(
                "  Filter size: K = {k}, C = {c}, R = {}, S = {}",
                h.kernel, w.kernel
            ))?;
        } else {
            self.line(format_args!(
                "  Problem size: M = {}, N = {k}, K = {c}",
                problem.axes[0].input
            ))?;
        }
        self.line(format_args!("  Number of iterations: {iterations}"))?;
        self.line(format_args!(
            "  Validation: {}\n",
            if self.flags.validate { "on" } else { "off" }
        ))
    }

    pub fn setup(
        &self,
        Setup {
            algorithm,
            isa,
            weight_bytes,
            plan_seconds,
            copies,
        }: &Setup,
    ) -> io::Result<()> {
        self.classic("Initializing... done!\nInitializing Convolution...")?;
        self.classic(format_args!(
            "  Algorithm: {algorithm}, type: {}, instruction set: {isa}",
            self.dtype()
        ))?;
        self.classic(format_args!("  {}", self.machine()))?;
        self.classic(format_args!(
            "  Planning and packing: {plan_seconds:.6} sec, {}",
            HumanBytes(*weight_bytes as u64)
        ))?;
        if self.flags.cold {
            self.classic(format_args!("  Copies of the plan: {copies}"))?;
        }
        Ok(())
    }

    pub fn iteration(&self, index: usize, seconds: f64) -> io::Result<()> {
        self.progress.advance(1);
        self.classic(format_args!(
            "Calculating...(iter={index}) {seconds:.6} sec"
        ))
    }

    pub fn result(&mut self, layer: &Layer, measurement: &Measurement) -> io::Result<()> {
        let operations = layer.problem.operations();
        let gflops = operations / measurement.seconds / 1e9;
        match self.style {
            Style::Classic { .. } => return self.classic_result(measurement, gflops),
            Style::Table => self.table_row(layer, measurement, gflops)?,
            Style::Json => self.json_row(layer, measurement, gflops)?,
        }
        for mismatch in measurement
            .verdict
            .iter()
            .flat_map(|verdict| &verdict.mismatches)
        {
            self.progress
                .suspend(|| tell(format_args!("{}: {mismatch}", layer.name)));
        }
        self.rows += 1;
        self.total_seconds += layer.count as f64 * measurement.seconds;
        self.total_operations += layer.count as f64 * operations;
        self.progress.advance(1);
        Ok(())
    }

    fn classic_result(&self, measurement: &Measurement, gflops: f64) -> io::Result<()> {
        self.line(format_args!(
            "  Workspace: {}",
            HumanBytes(measurement.workspace_bytes as u64)
        ))?;
        if self.engine.ranks() > 1 {
            self.line(format_args!(
                "  Waiting for transfers: {:.1}% of the time",
                100.0 * measurement.waiting_share
            ))?;
        }
        if let Some(reads) = measurement.weight_reads {
            self.line(format_args!("  Weights read: {reads:.1} times"))?;
        }
        if let Some(verdict) = &measurement.verdict {
            if verdict.compared < verdict.outputs {
                self.line(format_args!(
                    "  Compared a sample of {} of the {} outputs",
                    verdict.compared, verdict.outputs
                ))?;
            }
            self.line(format_args!(
                "Validation Result: {}",
                if verdict.is_valid() {
                    "VALID"
                } else {
                    "INVALID"
                }
            ))?;
            verdict
                .mismatches
                .iter()
                .try_for_each(|mismatch| self.line(format_args!("  {mismatch}")))?;
        }
        self.line(format_args!("Avg. throughput: {gflops:.6} GFLOPS"))
    }

    fn table_row(&self, layer: &Layer, measurement: &Measurement, gflops: f64) -> io::Result<()> {
        if self.rows == 0 {
            self.line(format_args!(
                "{}, type: {}, instruction set: {}",
                self.machine(),
                self.dtype(),
                measurement.setup.isa
            ))?;
            self.columns("layer", "count", "ms", "GFLOPS", "algorithm")?;
        }
        let mut notes = format!("{:16}", measurement.setup.algorithm);
        if self.engine.ranks() > 1 {
            notes += &format!(" {:3.0}% waiting", 100.0 * measurement.waiting_share);
        }
        if let Some(reads) = measurement.weight_reads {
            notes += &format!(" weights read {reads:.1} times");
        }
        notes += match &measurement.verdict {
            None => "",
            Some(verdict) if !verdict.is_valid() => " INVALID",
            Some(verdict) if verdict.compared < verdict.outputs => " VALID (sample)",
            Some(_) => " VALID",
        };
        self.figures(
            &layer.name,
            layer.count,
            measurement.seconds,
            gflops,
            &notes,
        )
    }

    fn figures(
        &self,
        name: &str,
        count: impl Display,
        seconds: f64,
        gflops: f64,
        notes: &str,
    ) -> io::Result<()> {
        self.columns(
            name,
            &count.to_string(),
            &format!("{:.4}", seconds * 1e3),
            &format!("{gflops:.1}"),
            notes,
        )
    }

    fn columns(
        &self,
        name: &str,
        count: &str,
        time: &str,
        speed: &str,
        notes: &str,
    ) -> io::Result<()> {
        let width = self.name_width.min(100);
        self.line(format!("{name:width$} {count:>5} {time:>11} {speed:>9}  {notes}").trim_end())
    }

    fn json_row(&self, layer: &Layer, measurement: &Measurement, gflops: f64) -> io::Result<()> {
        let Measurement { setup, verdict, .. } = measurement;
        let threads = self.engine.threads();
        let mut row = json!({
            "name": layer.name,
            "count": layer.count,
            "seconds": measurement.seconds,
            "gflops": gflops,
            "iterations": measurement.iterations,
            "dtype": self.dtype(),
            "algo": setup.algorithm,
            "isa": setup.isa.to_string(),
            "threads": self.flags.simulate.map_or(threads[0], usize::from),
            "ranks": self.engine.ranks(),
            "workspace_bytes": measurement.workspace_bytes,
            "weight_bytes": setup.weight_bytes,
            "plan_seconds": setup.plan_seconds,
            "copies": setup.copies,
        });
        if self.engine.ranks() > 1 {
            row["rank_threads"] = threads.into();
            row["waiting_share"] = measurement.waiting_share.into();
        }
        if let Some(reads) = measurement.weight_reads {
            row["weight_reads"] = reads.into();
        }
        if let Some(verdict) = verdict {
            row["valid"] = verdict.is_valid().into();
            row["sampled"] = (verdict.compared < verdict.outputs).into();
        }
        self.line(row)
    }

    pub fn total(&self) -> io::Result<()> {
        if self.style != Style::Table || self.flags.suite.is_none() || self.rows == 0 {
            return Ok(());
        }
        self.figures(
            "total",
            "",
            self.total_seconds,
            self.total_operations / self.total_seconds / 1e9,
            "",
        )
    }
}
