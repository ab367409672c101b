//! Builds the libraries for 64-bit Arm, runs their tests under qemu, and checks that other systems
//! can build them.

use std::env::consts::{ARCH, OS};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::asm::emit;
use crate::deps::Dependencies;
use crate::optimized::{Build, LIBRARIES};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const OTHER_TARGETS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

/// qemu's models, the instruction sets that the tests must find missing on each, and the tests to
/// run there. `sdot` changes only integers.
const CPUS: [(&str, &str, &[&str]); 2] = [
    (
        "neoverse-n1",
        "[Avx2, AvxVnni, Avx512, Avx512Vnni]",
        &["integers", "matmul", "reproducible::outputs"],
    ),
    (
        "cortex-a53",
        "[NeonDot, Avx2, AvxVnni, Avx512, Avx512Vnni]",
        &[],
    ),
];
/// Emulated floats are a hundred times slower, so few random cases run, and no test of large
/// layers.
const CASES_PERCENT: &str = "4";
const TOO_SLOW: [&str; 22] = [
    "largest_tiles",
    "fetched_ahead",
    "awkward_shapes",
    "floats::every_tile",
    "alike_channels",
    "long_means",
    "values_that_cancel",
    "too_large_for_a_window",
    "several_blocks",
    "scratch_is_bounded",
    "a_loud_image",
    "a_single_weight",
    "within_their_memory",
    "each_kind_of_fft",
    "each_tile_in_floats",
    "too_large_for_the_fft",
    "a_gaussian_beside",
    "a_quiet_patch",
    "worst_for_its_bound",
    "packings_make_room",
    "cores::",
    "left_in_any_stage",
];

/// Builds the libraries' tests for Arm, or gives `None` where the tools do not exist.
pub fn build(shell: &Shell, dependencies: &Dependencies) -> Result<Option<Build>> {
    if (ARCH, OS) != ("x86_64", "linux") {
        println!("Arm is not emulated: that takes x86-64 Linux, and this is {ARCH} {OS}.");
        return Ok(None);
    }
    dependencies.require_program(LINKER, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    let toolchain = dependencies.require_target(TARGET)?;
    let cargo = toolchain.join("cargo");
    let setting = |name| format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{name}");
    let cargo_test = cmd!(shell, "{cargo} test --profile=emulated --target={TARGET}")
        .env("RUSTC", toolchain.join("rustc"))
        .env(setting("LINKER"), LINKER)
        .env(setting("RUSTFLAGS"), emit::RUSTC_FLAGS.join(" "));
    Build::new(shell, cargo_test).map(Some)
}

pub fn test(build: &Build, shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    dependencies.require_program("qemu-aarch64", &["qemu-user"])?;
    let skips: Vec<_> = TOO_SLOW
        .iter()
        .map(|name| format!("--skip={name}"))
        .collect();
    for (cpu, missing, filters) in CPUS {
        let mut notices = String::new();
        for program in &build.tests {
            let skips = &skips;
            let qemu = cmd!(
                shell,
                "qemu-aarch64 -cpu {cpu} -L /usr/aarch64-linux-gnu {program} {filters...} {skips...}"
            );
            let output = qemu
                .env("CASES_PERCENT", CASES_PERCENT)
                .env("BEST_ISA_ONLY", "1")
                .ignore_status()
                .output()?;
            let [report, errors] =
                [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            ensure!(
                output.status.success(),
                "{program} ended with {} on {cpu}:\n{report}{errors}",
                output.status
            );
            println!(
                "On {cpu}, {}",
                report
                    .trim()
                    .lines()
                    .last()
                    .context("the tests printed nothing")?
            );
            notices += &errors;
        }
        ensure!(
            notices.contains(&format!("lacks them: {missing}")),
            "{cpu} should lack just {missing}:\n{notices}"
        );
    }
    println!(
        "Under emulation, {CASES_PERCENT}% of the random cases ran, and not these: {}.",
        TOO_SLOW.join(", ")
    );
    Ok(())
}

pub fn check_other_systems(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    for target in OTHER_TARGETS {
        match dependencies.add_target(target) {
            Ok(_) => cmd!(
                shell,
                "cargo clippy {LIBRARIES...} --profile=xtask --target={target} -- -D warnings"
            )
            .run()?,
            Err(error) => println!("{target} is not checked: {error:#}"),
        }
    }
    Ok(())
}
