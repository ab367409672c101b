//! The checks of what the feature `mpi` changes.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace::{WITH_MPI, WITHOUT_MPI};

pub fn run(shell: &Shell) -> Result<()> {
    // Cargo lints and documents only the crates that the feature reaches, as the others are up to
    // date.
    cmd!(
        shell,
        "cargo clippy {WITH_MPI...} --all-targets -- -D warnings"
    )
    .run()?;
    cmd!(shell, "cargo doc {WITH_MPI...} --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    cmd!(
        shell,
        "cargo clippy -p conv-dist --no-deps --no-default-features --features mpi -- -D warnings"
    )
    .run()?;
    run_added_tests(shell)
}

/// Runs the tests that exist only with MPI.
fn run_added_tests(shell: &Shell) -> Result<()> {
    let list = |features: [&str; 2]| cmd!(shell, "cargo test {features...} -- --list").read();
    let without = list(WITHOUT_MPI)?;
    let with = list(WITH_MPI)?;
    let added = added_tests(&without, &with);
    ensure!(
        !added.is_empty(),
        "MPI adds no test to `cargo test`, which lists:\n{with}"
    );
    Ok(cmd!(shell, "cargo test {WITH_MPI...} -- {added...}").run()?)
}

/// A filter for each test that only the second listing has.
fn added_tests<'a>(before: &str, after: &'a str) -> Vec<&'a str> {
    let added = after
        .lines()
        .filter(|line| !before.lines().any(|old| old == *line));
    // rustdoc splits its filters at spaces, so a doctest goes by the first word of its name, which
    // is its file.
    added
        .filter_map(|line| line.strip_suffix(": test")?.split(' ').next())
        .collect()
}

#[test]
fn only_tests_that_the_first_listing_lacks_are_added() {
    let before = "a::old: test\nsrc/lib.rs - f (line 3): test\n\n2 tests, 0 benchmarks";
    let after = "a::new: test\na::old: test\nsrc/b.rs - g (line 9): test\nsrc/lib.rs - f (line \
                 3): test\n\n4 tests";
    assert_eq!(added_tests(before, after), ["a::new", "src/b.rs"]);
    assert!(added_tests(before, before).is_empty());
}
