//! `cargo xtask wheels`: builds the files of a release of the Python package.
//!
//! Zig links the wheels against an old glibc, so any recent Linux can build them for both CPUs,
//! without a container.

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Cmd, Shell, cmd};

use crate::deps::{self, Dependencies};

const MANIFEST: &str = "crates/python/Cargo.toml";
const TOOLS: &str = "xtask/wheel-tools.txt";
const OUTPUT_FOLDER: &str = "target/wheels";
/// This stands for glibc 2.17, the oldest that Rust supports.
const MANYLINUX: &str = "manylinux2014";

/// A file of a release.
#[derive(Clone, Copy, ValueEnum)]
pub enum Distribution {
    /// The source package
    Source,
    /// The manylinux wheel for x86-64
    X86_64,
    /// The manylinux wheel for 64-bit Arm
    Arm,
}

/// Builds the `chosen` distributions, or all if none is chosen.
pub fn run(shell: &Shell, dependencies: &Dependencies, chosen: &[Distribution]) -> Result<()> {
    let programs = dependencies.require_python("wheel-tools", TOOLS)?;
    // maturin finds Zig through the first Python on the path.
    let path = deps::path_starting_with(&programs)?;
    let distributions = if chosen.is_empty() {
        Distribution::value_variants()
    } else {
        chosen
    };
    for distribution in distributions {
        let maturin = cmd!(shell, "{programs}/maturin").env("PATH", &path);
        let build = match distribution {
            Distribution::Source => maturin.arg("sdist"),
            Distribution::X86_64 => {
                wheel_command(maturin, dependencies, "x86_64-unknown-linux-gnu")?
            }
            Distribution::Arm => wheel_command(maturin, dependencies, "aarch64-unknown-linux-gnu")?,
        };
        build
            .args(["--manifest-path", MANIFEST, "--out", OUTPUT_FOLDER])
            .run()?;
    }
    Ok(())
}

/// One wheel serves every supported Python, since the extension keeps to the stable ABI.
fn wheel_command<'a>(
    maturin: Cmd<'a>,
    dependencies: &Dependencies,
    target: &str,
) -> Result<Cmd<'a>> {
    let toolchain = dependencies.require_target(target)?;
    Ok(maturin
        .args([
            "build",
            "--release",
            "--locked",
            "--strip",
            "--zig",
            "--compatibility",
            MANYLINUX,
            "--target",
            target,
        ])
        .env("CARGO", toolchain.join("cargo"))
        .env("RUSTC", toolchain.join("rustc")))
}
