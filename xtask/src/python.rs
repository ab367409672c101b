//! Builds the wheel into a virtual environment of its own, and checks it there.

use std::env;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::deps::Dependencies;

const PACKAGE: &str = "crates/python";

pub fn run(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    let programs = dependencies.require_python(&format!("{PACKAGE}/tests/requirements.txt"))?;
    let python = programs.join("python");
    let path =
        env::join_paths([programs].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    // This is the wheel that users get: maturin builds it with the `release` profile, in the workspace's own folder.
    cmd!(shell, "{python} -m pip install --quiet --no-deps --no-build-isolation --force-reinstall ./{PACKAGE}")
        .env("PATH", path)
        .run()?;

    let _in_package = shell.push_dir(PACKAGE);
    cmd!(shell, "{python} -m ruff check --no-cache").run()?;
    cmd!(shell, "{python} -m ruff format --no-cache --check").run()?;
    cmd!(shell, "{python} -m mypy --cache-dir=../../target/mypy python benchmarks").run()?;
    Ok(cmd!(shell, "{python} -m pytest --quiet tests --doctest-glob=python.md ../../docs/python.md --pyargs conv_gemm")
        .run()?)
}
