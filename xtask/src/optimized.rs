//! Builds the libraries' tests on the engine as users get it, together with its assembly.

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::asm::{self, emit};

pub const LIBRARIES: [&str; 2] = ["--package=conv-pack", "--package=conv-gemm"];

/// The programs that test the libraries, and the libraries' assembly.
pub struct Build {
    pub tests: Vec<String>,
    pub assembly: String,
}

impl Build {
    /// `cargo_test` names a profile, and has [`emit::RUSTC_FLAGS`] among its flags.
    pub fn new(shell: &Shell, cargo_test: Cmd<'_>) -> Result<Build> {
        let tests = [
            "--test=conv",
            "--test=packing",
            "--no-run",
            "--message-format=json-render-diagnostics",
        ];
        let messages = cargo_test.args(LIBRARIES).args(tests).read()?;
        let artifacts = messages
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let tests: Vec<_> = artifacts
            .filter_map(|it| it["executable"].as_str().map(str::to_owned))
            .collect();
        ensure!(!tests.is_empty(), "cargo built no test");
        let assembly = emit::read(shell, &messages, "conv_pack")?
            + &emit::read(shell, &messages, "conv_gemm")?;
        Ok(Build { tests, assembly })
    }
}

/// The profile of the optimised build, whose engine the wheel shares.
pub const PROFILE: &str = "--profile=optimized";

/// The compiler's flags for the optimised build.
pub fn rustc_flags() -> String {
    format!("{} {}", emit::RUSTC_FLAGS.join(" "), emit::INTEL_SYNTAX)
}

/// Tests this machine's optimised build, and checks its assembly.
pub fn run(shell: &Shell) -> Result<()> {
    // Naming the wheel's package gives the engine's dependencies the features that they have there.
    let cargo_test =
        cmd!(shell, "cargo test {PROFILE} --package=conv-python").env("RUSTFLAGS", rustc_flags());
    let build = Build::new(shell, cargo_test)?;
    match asm::is_known() {
        true => asm::check(&build.assembly, None)?,
        false => println!(
            "The assembly is not checked: that takes Linux on x86-64 or Arm, and this is {ARCH} \
             {OS}."
        ),
    }
    build
        .tests
        .iter()
        .try_for_each(|program| Ok(cmd!(shell, "{program} -q").run()?))
}
