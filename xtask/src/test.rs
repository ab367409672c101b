//! `cargo xtask test`: every check, the quickest first.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::deps::Dependencies;
use crate::{arm, asm, emulation, mpi, oldest_rust, python, structure};

// The same packages and features in each step, so that each reuses what the last one built.
pub const WITHOUT_MPI: [&str; 2] = ["--workspace", "--features=conv-gemm/serde"];

pub fn run(shell: &Shell, install_deps: bool) -> Result<()> {
    let dependencies = Dependencies::new(shell, install_deps);
    dependencies.require_component("fmt", "rustfmt", "rustfmt")?;
    dependencies.require_component("clippy", "clippy", "rust-clippy")?;

    structure::run(shell)?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy {WITHOUT_MPI...} --all-targets -- -D warnings").run()?;
    cmd!(shell, "cargo doc {WITHOUT_MPI...} --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    cmd!(shell, "cargo test {WITHOUT_MPI...}").run()?;
    oldest_rust::run(shell, &dependencies)?;
    emulation::run(shell, &dependencies)?;
    asm::run(shell, None)?;
    arm::check_other_systems(shell, &dependencies)?;
    if let Some(build) = arm::build(shell, &dependencies)? {
        asm::check(&build.assembly, None)?;
        build.test(shell, &dependencies)?;
    }
    python::run(shell, &dependencies)?;

    // They come last, so that the steps before show that everything else builds without MPI.
    dependencies.require_mpi().context("the other checks passed, but those of MPI cannot run")?;
    mpi::run(shell)?;

    println!("All checks passed.");
    Ok(())
}
