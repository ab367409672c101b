//! `cargo xtask test`: every check, in two series that run side by side, since each often keeps
//! only one core busy.

use std::thread;

use anyhow::{Context, Result, anyhow};
use xshell::{Shell, cmd};

use crate::deps::Dependencies;
use crate::workspace::WITHOUT_MPI;
use crate::{arm, asm, candle, emulation, mpi, oldest_rust, optimized, python, structure};

/// The share of the random cases that the development build runs. The optimised build runs them
/// all, and much faster.
const CASES_PERCENT: &str = "20";

pub fn run(shell: &Shell, install_deps: bool) -> Result<()> {
    let dependencies = Dependencies::new(shell, install_deps);
    dependencies.require_component("fmt", "rustfmt", "rustfmt")?;
    dependencies.require_component("clippy", "clippy", "rust-clippy")?;
    structure::run(shell)?;
    cmd!(shell, "cargo fmt --all --check").run()?;

    let tell = |error: &anyhow::Error| {
        eprintln!("error: {error:#}\nThe other series of checks goes on to its end.")
    };
    let other_shell = shell.clone();
    let others = thread::spawn(move || {
        other_builds(&other_shell, &Dependencies::new(&other_shell, install_deps)).inspect_err(tell)
    });
    let outcome = development_build(shell, &dependencies).inspect_err(tell);
    outcome.and(
        others
            .join()
            .map_err(|_| anyhow!("the checks of the other builds panicked"))?,
    )?;
    println!("All checks passed.");
    Ok(())
}

/// The checks that take the `dev` profile, whose folder cargo locks.
fn development_build(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    cmd!(
        shell,
        "cargo clippy {WITHOUT_MPI...} --all-targets -- -D warnings"
    )
    .run()?;
    cmd!(shell, "cargo doc {WITHOUT_MPI...} --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    cmd!(shell, "cargo test {WITHOUT_MPI...}")
        .env("CASES_PERCENT", CASES_PERCENT)
        .run()?;
    emulation::run(shell, dependencies)?;

    // The checks of MPI come last, so that the steps before show that everything else builds
    // without MPI.
    dependencies
        .require_mpi()
        .context("the checks of MPI cannot run")?;
    mpi::run(shell)
}

fn other_builds(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    if let Some(build) = arm::build(shell, dependencies)? {
        asm::check(&build.assembly, None)?;
        arm::test(&build, shell, dependencies)?;
    }
    oldest_rust::check(shell, dependencies)?;
    arm::check_other_systems(shell, dependencies)?;
    candle::check_renamed(shell)?;
    optimized::run(shell)?;
    python::run(shell, dependencies)
}
