//! `cargo xtask test`: every check, the quickest first.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::asm;
use crate::deps::Dependencies;

pub fn run(shell: &Shell, install_deps: bool) -> Result<()> {
    let dependencies = Dependencies::new(shell, install_deps);
    dependencies.require_component("fmt", "rustfmt", "rustfmt")?;
    dependencies.require_component("clippy", "clippy", "rust-clippy")?;

    cmd!(shell, "cargo fmt --all --check").run()?;
    // The same packages and features in each step, so that each reuses what the last one built.
    cmd!(shell, "cargo clippy --workspace --all-targets -- -D warnings").run()?;
    cmd!(shell, "cargo doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    cmd!(shell, "cargo test --workspace").run()?;
    asm::run(shell, None)?;

    println!("All checks passed.");
    Ok(())
}
