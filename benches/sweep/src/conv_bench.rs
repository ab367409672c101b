//! Times our side: each round of each case is one conv-bench process, so that a failure ends
//! nothing else.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fmt};

use anyhow::{Context, Result};
use conv_gemm::Precision;
use itertools::Itertools;
use serde::Deserialize;

use crate::case::{Case, Kind};

/// With this first argument the program is conv-bench. It is then never stale, and replaces no
/// binary of the user's.
pub const OWN_COMMAND: &str = "conv-bench";

/// What is used of conv-bench's JSON.
#[derive(Debug, Deserialize)]
pub struct Report {
    pub seconds: f64,
    pub plan_seconds: f64,
    pub algo: String,
    pub isa: String,
    #[serde(default)]
    pub weight_bytes: f64,
    /// Only a simulation tells this.
    #[serde(default)]
    pub weight_reads: f64,
}

#[derive(Debug)]
pub enum Failure {
    /// A forced algorithm does not apply to the layer.
    Unsupported(String),
    Error(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Failure::Unsupported(message) | Failure::Error(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Failure {}

pub struct ConvBench {
    program: PathBuf,
    is_own: bool,
}

impl ConvBench {
    /// Drives `program`, or else the conv-bench inside this one.
    pub fn new(program: Option<&Path>) -> Result<Self> {
        let path = program.map_or_else(env::current_exe, Path::canonicalize);
        let name = program.unwrap_or(Path::new("this program")).display();
        Ok(Self {
            program: path.with_context(|| format!("cannot find {name}"))?,
            is_own: program.is_none(),
        })
    }

    /// Runs `case` with more `flags`. A result that fails validation is a failure.
    pub fn run(&self, case: &Case, flags: &[&str]) -> Result<Report, Failure> {
        let output = self
            .output(case, flags)
            .map_err(|error| Failure::Error(format!("{error:#}")))?;
        if output.status.success() {
            return serde_json::from_slice(&output.stdout).map_err(|error| {
                Failure::Error(format!("cannot read conv-bench's report: {error}"))
            });
        }
        let message = complaint(&output).replace(&format!("{}: ", case.descriptor()), "");
        let is_unsupported = message.starts_with(&format!("{} cannot do", case.settings.algo));
        Err(if is_unsupported {
            Failure::Unsupported(message)
        } else {
            Failure::Error(message)
        })
    }

    fn output(&self, case: &Case, flags: &[&str]) -> Result<Output> {
        let settings = &case.settings;
        let mut command = Command::new(&self.program);
        if settings.ranks > 1 {
            command = Command::new(env::var_os("MPIRUN").unwrap_or("mpirun".into()));
            command
                .args(["-np", &settings.ranks.to_string(), "--bind-to", "none"])
                .arg(&self.program);
        }
        command
            .args(self.is_own.then_some(OWN_COMMAND))
            .arg("--json")
            .args(flags);
        command.args(["--dtype", &settings.dtype, "--isa", &settings.isa]);
        command.args([
            if settings.is_simulated {
                "--simulate"
            } else {
                "--threads"
            },
            &settings.threads.to_string(),
        ]);
        // The conv-bench of an earlier release lacks the flag.
        if settings.precision != Precision::Full {
            command.args(["--precision", &settings.precision.to_string()]);
        }
        command.args(settings.cold.then_some("--cold"));

        let mut suite = tempfile::NamedTempFile::new()?;
        if case.kind == Kind::Product {
            command
                .arg("--gemm")
                .args(case.product_sizes().map(|size| size.to_string()));
        } else {
            writeln!(suite, "{}", case.descriptor())?;
            command.arg("--suite").arg(suite.path()).args([
                "--layout",
                &settings.layout,
                "--algo",
                &settings.algo,
            ]);
            command.args((case.kind == Kind::Transposed).then_some("--transposed"));
        }
        command
            .output()
            .with_context(|| format!("cannot start {}", command.get_program().display()))
    }
}

/// Why a process failed, in one line.
pub fn complaint(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    if let Some(error) = text.lines().find_map(|line| line.strip_prefix("error: ")) {
        return error.to_owned();
    }
    // A crash or a launcher: mpirun frames its text with dashes.
    let mut lines = text
        .lines()
        .filter(|line| line.contains(char::is_alphabetic))
        .take(3);
    format!("{} ({})", lines.join(" "), output.status)
        .trim_start()
        .to_owned()
}
