//! `cargo xtask bench`: builds and starts benches/sweep, which needs the library and a release
//! build.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use crate::deps::Dependencies;

pub fn run(shell: &Shell, arguments: &[OsString]) -> Result<()> {
    // Cargo stays in the caller's folder, where the paths among the arguments start.
    let mut cargo = Command::new("cargo");
    cargo.args([
        "run",
        "--release",
        "--package",
        "conv-sweep",
        "--manifest-path",
    ]);
    cargo.arg(shell.current_dir().join("Cargo.toml"));
    if arguments
        .iter()
        .any(|argument| argument.to_string_lossy().split('=').next() == Some("--ranks"))
    {
        Dependencies::new(shell, false).require_mpi()?;
        cargo.args(["--features", "mpi"]);
    }
    hand_over(cargo.arg("--").args(arguments))
}

/// Replaces this process, so that after Ctrl-C the shell waits for the sweep's report.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> Result<()> {
    Err(std::os::unix::process::CommandExt::exec(command).into())
}

#[cfg(not(unix))]
fn hand_over(command: &mut Command) -> Result<()> {
    std::process::exit(command.status()?.code().unwrap_or(1))
}
