//! Sweeps of a scripted conv-bench, whose times and faults the test chooses.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::{Folder, Outcome, TWO_LAYERS};

/// `script` sees the number of the call as `$call`, and may set `$algo` and `$seconds`.
fn scripted(layers: &str, script: &str) -> Folder {
    let folder = Folder::new(layers);
    let report =
        r#"printf '{"seconds":%s,"plan_seconds":1,"algo":"%s","isa":"avx2"}' $seconds $algo"#;
    let prologue =
        "#!/bin/sh\necho \"$*\" >> calls\ncall=$(($(wc -l < calls))) algo=gemm seconds=0.001";
    folder.write("fake", &format!("{prologue}\n{script}\n{report}\n"));
    fs::set_permissions(folder.0.path().join("fake"), Permissions::from_mode(0o755)).unwrap();
    folder
}

fn line<'a>(table: &'a str, start: &str) -> Vec<&'a str> {
    let line = table
        .lines()
        .find(|line| line.starts_with(&format!("| {start}")))
        .unwrap();
    line.split('|').map(str::trim).collect()
}

#[test]
fn a_time_is_the_best_round_and_a_total_weighs_the_counts() {
    let folder = scripted(
        TWO_LAYERS,
        "case $call in 1) seconds=0.0015;; 2|4) seconds=0.004;; esac",
    );
    let table = folder.sweep("layers.txt --conv-bench fake").succeeded();
    let time_and_spread = |name| [2, 5].map(|column| line(&table, name)[column]);
    assert_eq!(time_and_spread("first x2"), ["1.000", "50%"]);
    assert_eq!(time_and_spread("total"), ["6.000", "17%"]);
    let validated: Vec<_> = folder
        .read("calls")
        .lines()
        .map(|call| call.contains("--validate"))
        .collect();
    assert_eq!(validated, [true, true, false, false]);
}

#[test]
fn a_crash_in_a_later_round_voids_only_its_layer() {
    let folder = scripted(TWO_LAYERS, "[ $call = 3 ] && kill -KILL $$");
    assert!(
        folder
            .sweep("layers.txt --conv-bench fake")
            .failed("1 of 2 cases failed")
            .contains("SIGKILL")
    );
    assert_eq!(folder.column("/status"), ["failed", "valid"]);
}

#[test]
fn an_interrupted_sweep_keeps_what_it_had_measured() {
    let folder = scripted(TWO_LAYERS, "[ $call = 2 ] && kill -INT $PPID $$");
    assert!(
        folder
            .sweep("layers.txt --conv-bench fake")
            .failed("interrupted")
            .contains("first x2")
    );
    assert_eq!(folder.column("/status"), ["valid", "pending"]);
    assert_eq!(folder.saved()["complete"], false);
    assert!(folder.read("out/layers_txt-layers.svg").contains("first"));
}

/// The saved rounds are 1.00 to 1.02 ms for the first layer, and 2.0 to 2.6 ms for the second.
#[test]
fn a_baseline_of_version_1_marks_what_moved_beyond_its_noise() {
    for (first, second, changes) in [
        ("0.00104", "0.0024", ["+4.0%", "+20.0%", "+12.0%"]),
        (
            "0.0012",
            "0.001",
            ["SLOWER +20.0%", "FASTER -50.0%", "FASTER -15.0%"],
        ),
    ] {
        let folder = scripted(
            TWO_LAYERS,
            &format!("case $call in 1|3) seconds={first};; *) seconds={second};; esac"),
        );
        folder.write("old.json", include_str!("run-v1.json"));
        let table = folder
            .sweep("layers.txt --threads 1 --conv-bench fake --baseline old.json")
            .succeeded();
        assert_eq!(
            ["first", "second", "total"].map(|name| line(&table, name)[6]),
            changes,
            "{table}"
        );
    }
}

#[test]
fn the_planner_holds_auto_to_the_fastest_algorithm() {
    let script = r#"case "$*" in
        *"algo direct"*) algo=direct seconds=0.0005;;
        *"algo fft"*) algo=fft seconds=0.01;;
        *"algo winograd"*) echo "error: winograd cannot do it" >&2; exit 2;;
    esac"#;
    let folder = scripted("", script);
    let report = Outcome::from(
        folder
            .command("planner cold --shapes 2 --conv-bench fake")
            .output()
            .unwrap(),
    )
    .succeeded();
    assert!(
        report.contains("on 0 of 2 layers (0.0%), and at worst takes 2.00 times"),
        "{report}"
    );
    assert!(
        report.contains("auto = gemm 1.000 ms, direct 0.500 ms, fft ~10.000 ms"),
        "{report}"
    );
}
