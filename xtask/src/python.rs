//! Builds the wheel into a virtual environment of its own, and checks it there.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::deps::{self, Dependencies};
use crate::optimized;

const PACKAGE: &str = "crates/python";

pub fn run(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    let programs =
        dependencies.require_python("python", &format!("{PACKAGE}/tests/requirements.txt"))?;
    let python = programs.join("python");
    let path = deps::path_starting_with(&programs)?;
    // maturin builds in the workspace's own folder, where it finds the optimised engine.
    cmd!(
        shell,
        "{python} -m pip install --quiet --no-deps --no-build-isolation --force-reinstall ./{PACKAGE}"
    )
    .env("PATH", path)
    .env("MATURIN_PEP517_ARGS", optimized::PROFILE)
    .env("RUSTFLAGS", optimized::rustc_flags())
    .run()?;

    let _in_package = shell.push_dir(PACKAGE);
    cmd!(shell, "{python} -m ruff check --no-cache").run()?;
    cmd!(shell, "{python} -m ruff format --no-cache --check").run()?;
    cmd!(
        shell,
        "{python} -m mypy --cache-dir=../../target/mypy python benchmarks"
    )
    .run()?;
    let pages = [
        "--doctest-glob=py*.md",
        "../../docs/python.md",
        "../../docs/pytorch.md",
    ];
    // Other checks run meanwhile, and PyTorch's threads would spin while they wait for a core.
    let pytest = cmd!(
        shell,
        "{python} -m pytest --quiet tests {pages...} --pyargs conv_gemm"
    );
    Ok(pytest.env("OMP_WAIT_POLICY", "passive").run()?)
}
