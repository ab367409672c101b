//! Validates every algorithm and type on emulated older CPUs, where an instruction from a newer one
//! would trap.

use std::env::consts::{ARCH, OS};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::deps::Dependencies;
use crate::workspace::WITHOUT_MPI;

/// qemu's models, and the instruction set that must be chosen on each.
const CPUS: [(&str, &str); 2] = [("Haswell", "avx2"), ("Nehalem", "portable")];
const ALL_TYPES: &[&str] = &["f32", "f64", "f16", "bf16", "int8"];

/// Odd sizes, so that every vector loop has a tail.
const SMALL_FILTER: &str = "mb2ic19oc21ih9kh3ph1";
const LARGE_FILTER: &str = "mb1ic3oc5ih13kh7ph3";
const STRIDED: &str = "mb1ic3oc17ih11kh3sh2dh1ph1";
const POINTWISE: &str = "mb1ic35oc9ih5kh1";
const DEPTHWISE: &str = "g18mb1ic18oc18ih9kh3ph1";
const ONE_FILTER: &str = "mb1ic2oc1iw75kw5pw2";
const VOLUME: &str = "mb1ic5oc6id4kd3pd1";
const EVERY_LAYER: &[&str] = &[
    SMALL_FILTER,
    LARGE_FILTER,
    STRIDED,
    POINTWISE,
    DEPTHWISE,
    ONE_FILTER,
    VOLUME,
];

/// A flag of conv-bench, with the types and the layers that it is tried on.
struct Check {
    flag: &'static str,
    dtypes: &'static [&'static str],
    layers: &'static [&'static str],
}

const CHECKS: [Check; 6] = [
    Check {
        flag: "--algo=auto",
        dtypes: ALL_TYPES,
        layers: EVERY_LAYER,
    },
    Check {
        flag: "--algo=gemm",
        dtypes: ALL_TYPES,
        layers: EVERY_LAYER,
    },
    Check {
        flag: "--algo=direct",
        dtypes: ALL_TYPES,
        layers: EVERY_LAYER,
    },
    Check {
        flag: "--algo=winograd",
        dtypes: ALL_TYPES,
        layers: &[SMALL_FILTER, VOLUME],
    },
    Check {
        flag: "--algo=fft",
        dtypes: ALL_TYPES,
        layers: &[SMALL_FILTER, LARGE_FILTER],
    },
    Check {
        flag: "--transposed",
        dtypes: ALL_TYPES,
        layers: &[STRIDED],
    },
];

pub fn run(shell: &Shell, dependencies: &Dependencies) -> Result<()> {
    if (ARCH, OS) != ("x86_64", "linux") {
        println!(
            "Older CPUs are not checked: qemu-x86_64 runs programs of x86-64 Linux, and this is \
             {ARCH} {OS}."
        );
        return Ok(());
    }
    dependencies.require_program("qemu-x86_64", &["qemu-user"])?;
    let conv_bench = tested_conv_bench(shell)?;
    let folder = shell.create_temp_dir()?;
    let suite = folder.path().join("layers.txt");

    for (cpu, isa) in CPUS {
        let mut validated = 0;
        for (
            index,
            Check {
                flag,
                dtypes,
                layers,
            },
        ) in CHECKS.into_iter().enumerate()
        {
            shell.write_file(&suite, layers.join("\n"))?;
            for (dtype, layout) in dtypes
                .iter()
                .zip(["nchw", "nhwc"].into_iter().cycle().skip(index))
            {
                let command = cmd!(
                    shell,
                    "qemu-x86_64 -cpu {cpu} {conv_bench} -v -n1 --json --threads 2 {flag}"
                );
                let command = command
                    .args(["--dtype", dtype, "--layout", layout, "--suite"])
                    .arg(&suite);
                // qemu warns of every feature that it does not emulate, so its words are shown only
                // on a failure.
                let context = command.to_string();
                let output = command.quiet().ignore_status().output()?;
                let status = output.status;
                let messages = String::from_utf8_lossy(&output.stderr);
                ensure!(
                    status.success(),
                    "`{context}` ended with {status} on {layers:?}:\n{messages}"
                );
                check_reports(&String::from_utf8_lossy(&output.stdout), layers.len(), isa)
                    .context(context)?;
                validated += layers.len();
            }
        }
        println!("On {cpu}, {validated} layers are valid with {isa}.");
    }
    Ok(())
}

/// The binary that the tests have built. Any other set of packages or features would build another.
fn tested_conv_bench(shell: &Shell) -> Result<String> {
    let messages = cmd!(
        shell,
        "cargo test {WITHOUT_MPI...} --no-run --quiet --message-format=json"
    )
    .read()?;
    let mut artifacts = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let program =
        artifacts.find(|it| it["target"]["name"] == "conv-bench" && it["profile"]["test"] == false);
    program
        .and_then(|it| it["executable"].as_str().map(str::to_owned))
        .context("cargo test built no conv-bench")
}

fn check_reports(lines: &str, layers: usize, isa: &str) -> Result<()> {
    ensure!(
        lines.lines().count() == layers,
        "expected {layers} reports in:\n{lines}"
    );
    for line in lines.lines() {
        let report: Value = serde_json::from_str(line)?;
        ensure!(
            report["valid"] == true && report["isa"] == isa,
            "expected a valid result with {isa}: {line}"
        );
    }
    Ok(())
}

#[test]
fn a_missing_or_invalid_report_or_another_instruction_set_fails() {
    let report = r#"{"valid":true,"isa":"avx2"}"#;
    check_reports(report, 1, "avx2").unwrap();
    assert!(check_reports(report, 2, "avx2").is_err());
    assert!(check_reports(report, 1, "portable").is_err());
    assert!(check_reports(&report.replace("true", "false"), 1, "avx2").is_err());
}
