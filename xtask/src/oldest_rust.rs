//! The oldest Rust that the crates promise to build with.

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::deps::Dependencies;

/// The workspace's `rust-version`, which this package inherits.
const VERSION: &str = env!("CARGO_PKG_RUST_VERSION");
const PUBLISHED: [&str; 4] = [
    "--package=conv-pack",
    "--package=conv-gemm",
    "--package=conv-net",
    "--package=conv-dist",
];

pub fn check(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    let cargo = dependencies.require_rust(VERSION)?.join("cargo");
    let check = cmd!(
        shell,
        "{cargo} check --locked {PUBLISHED...} --profile=xtask --features=conv-net/serde"
    );
    Ok(with_oldest_rust(shell, dependencies, check)?.run()?)
}

/// Makes a command find the oldest Rust, and build in a folder of its own.
pub fn with_oldest_rust<'a>(
    shell: &Shell,
    dependencies: &Dependencies,
    command: Cmd<'a>,
) -> Result<Cmd<'a>> {
    let toolchain = dependencies.require_rust(VERSION)?;
    let folder = shell.current_dir().join("target/oldest-rust");
    let command = command
        .env("CARGO", toolchain.join("cargo"))
        .env("RUSTC", toolchain.join("rustc"));
    Ok(command.env("CARGO_TARGET_DIR", folder))
}
