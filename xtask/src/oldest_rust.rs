//! Builds the published crates with the oldest Rust that they promise to build with.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::deps::Dependencies;

/// The workspace's `rust-version`, which this package inherits.
const VERSION: &str = env!("CARGO_PKG_RUST_VERSION");
const PUBLISHED: [&str; 3] = ["--package=conv-pack", "--package=conv-gemm", "--package=conv-dist"];

pub fn run(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    let toolchain = dependencies.require_rust(VERSION)?;
    let cargo = toolchain.join("cargo");
    // Nothing of this is run, so it is not optimised. A folder of its own keeps it from replacing the tested programs.
    let options = ["--profile=xtask", "--target-dir=target/oldest-rust", "--features=conv-gemm/serde"];
    let build = cmd!(shell, "{cargo} build --locked {PUBLISHED...} {options...}");
    // Cargo would otherwise take the `rustc` on the path.
    Ok(build.env("RUSTC", toolchain.join("rustc")).run()?)
}
