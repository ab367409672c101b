//! `cargo xtask test`: every check, the quickest first.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::deps::Dependencies;
use crate::{asm, emulation};

// The same packages and features in each step, so that each reuses what the last one built.
pub const WITHOUT_MPI: [&str; 2] = ["--workspace", "--features=conv-gemm/serde"];
const WITH_MPI: [&str; 2] = ["--workspace", "--features=conv-dist/mpi"];

pub fn run(shell: &Shell, install_deps: bool) -> Result<()> {
    let dependencies = Dependencies::new(shell, install_deps);
    dependencies.require_component("fmt", "rustfmt", "rustfmt")?;
    dependencies.require_component("clippy", "clippy", "rust-clippy")?;

    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy {WITHOUT_MPI...} --all-targets -- -D warnings").run()?;
    cmd!(shell, "cargo doc {WITHOUT_MPI...} --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    cmd!(shell, "cargo test {WITHOUT_MPI...}").run()?;
    emulation::run(shell, &dependencies)?;
    asm::run(shell, None)?;

    dependencies.require_mpi().context("the other checks passed, but those of MPI cannot run")?;
    mpi_checks(shell)?;

    println!("All checks passed.");
    Ok(())
}

/// They come last, so that the steps before show that everything else builds without MPI.
fn mpi_checks(shell: &Shell) -> Result<()> {
    cmd!(shell, "cargo clippy {WITH_MPI...} --all-targets -- -D warnings").run()?;
    cmd!(shell, "cargo clippy -p conv-dist --no-default-features --features mpi -- -D warnings").run()?;
    cmd!(shell, "cargo doc {WITH_MPI...} --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    cmd!(shell, "cargo test {WITH_MPI...} --lib --test mpi").run()?;
    Ok(cmd!(shell, "cargo test {WITH_MPI...} --doc").run()?)
}
