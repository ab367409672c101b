//! Builds the wheel into a virtual environment of its own, and checks it there.

use std::env;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::deps::Dependencies;
use crate::oldest_rust::with_oldest_rust;

const PACKAGE: &str = "crates/python";

pub fn run(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    let programs = dependencies.require_python(&format!("{PACKAGE}/tests/requirements.txt"))?;
    let python = programs.join("python");
    let path =
        env::join_paths([programs].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    let install =
        cmd!(shell, "{python} -m pip install --quiet --no-deps --no-build-isolation --force-reinstall ./{PACKAGE}");
    // Unoptimised, the engine builds in a fraction of the time. That is also how it runs in users' debug builds.
    with_oldest_rust(shell, dependencies, install)?
        .env("MATURIN_PEP517_ARGS", "--profile xtask")
        .env("PATH", path)
        .run()?;

    let _in_package = shell.push_dir(PACKAGE);
    cmd!(shell, "{python} -m ruff check --no-cache").run()?;
    cmd!(shell, "{python} -m ruff format --no-cache --check").run()?;
    cmd!(shell, "{python} -m mypy --cache-dir=../../target/mypy python benchmarks").run()?;
    Ok(cmd!(shell, "{python} -m pytest --quiet tests --doctest-glob=python.md ../../docs/python.md --pyargs conv_gemm")
        .run()?)
}
