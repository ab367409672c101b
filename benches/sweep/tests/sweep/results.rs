//! What sweeps of the real conv-bench print and save.

use conv_dist::suite::Suite;

use crate::{Folder, TWO_LAYERS};

#[test]
fn every_layer_runs_under_every_combination() {
    let folder = Folder::new(&TWO_LAYERS.replace("kh3sh2ph1", "kh2sh2"));
    let table = folder
        .sweep("layers.txt --algo gemm,winograd --threads 1,2 --batch 3")
        .succeeded();

    assert_eq!(folder.column("/settings/threads"), [1, 1, 2, 2, 1, 1, 2, 2]);
    assert_eq!(
        folder.column("/status")[3..6],
        ["valid", "valid", "unsupported"]
    );
    assert_eq!(
        folder.column("/operations")[0],
        2.0 * (3 * 4 * 4 * 8 * 8 * 9) as f64
    );
    assert_eq!(
        folder.column("/ours/rounds")[0].as_array().unwrap().len(),
        2
    );
    assert!(
        folder.column("/ours/implementation")[4]
            .as_str()
            .unwrap()
            .starts_with("winograd")
    );
    assert_eq!(folder.saved()["complete"], true);
    // Winograd cannot do the second layer, so it has no total.
    assert_eq!(table.matches("| total").count(), 2, "{table}");
    assert!(
        folder
            .read("out/layers_txt-threads.svg")
            .contains("algo gemm")
    );
    assert_eq!(folder.read("out/run.csv").lines().count(), 9);
}

#[test]
fn swept_sizes_keep_a_layer_depthwise_and_its_output_the_same() {
    let folder = Folder::new("g4mb1ic4oc4iw8kw3dw1");
    folder
        .sweep("layers.txt --size 12 --channels 6 --filter 4")
        .succeeded();
    assert_eq!(
        folder.column("/descriptor"),
        ["g6mb1_ic6oc6_iw12ow12kw4sw1dw1pw3"]
    );
}

#[test]
fn floats_are_swept_over_both_precisions() {
    let folder = Folder::new("mb1ic128oc128ih8kh1");
    folder
        .sweep("layers.txt --precision full,fast --dtype f32,int8")
        .succeeded();
    assert_eq!(
        folder.column("/settings/precision"),
        ["full", "fast", "full"]
    );
}

#[test]
fn a_product_is_timed_beside_matrixmultiply() {
    let folder = Folder::new("");
    let table = folder
        .sweep("--gemm 9x5x7 --threads 2 --dtype f32,int8")
        .succeeded();
    assert!(
        table.contains("matrixmultiply") && table.contains("with packing"),
        "{table}"
    );
    assert_eq!(
        folder
            .column("/peer")
            .iter()
            .map(|peer| peer.is_object())
            .collect::<Vec<_>>(),
        [true, false]
    );
}

#[test]
fn names_stay_text() {
    let folder = Folder::new("mb1ic4oc4ih8kh3n\"=1+1,<b>&$(x)\u{1b}\"");
    assert!(
        folder
            .sweep("layers.txt")
            .succeeded()
            .contains("=1+1,<b>&$(x)\u{fffd}")
    );
    assert!(
        folder
            .read("out/run.csv")
            .contains(",\"'=1+1,<b>&$(x)\u{fffd}\",")
    );
    assert!(
        folder
            .read("out/layers_txt-layers.svg")
            .contains("=1+1,&lt;b&gt;&amp;$(x)\u{fffd}")
    );
}

#[test]
fn a_layer_that_fails_stops_no_other() {
    let folder = Folder::new(&format!("g3mb1ic4oc4ih8kh3n\"odd\"\n{TWO_LAYERS}"));
    let table = folder.sweep("layers.txt").failed("1 of 3 cases failed");
    assert!(
        table.contains("FAILED: 3 groups must divide") && !table.contains("total"),
        "{table}"
    );
    assert_eq!(folder.column("/status"), ["failed", "valid", "valid"]);
}

#[test]
fn wrong_calls_are_refused() {
    let folder = Folder::new(TWO_LAYERS);
    folder.write("future.json", r#"{"version": 2}"#);
    folder.write("bad.txt", "mb1ic4");
    for (arguments, message) in [
        ("resnet5", "resnet50"),
        ("bad.txt", "line 1"),
        ("--threads 1,0", "expected 1 to 1024"),
        ("--gemm 4x4", "three sizes"),
        ("--baseline layers.txt", "is not the run.json"),
        ("--baseline future.json", "format version 2"),
        ("--vs onednn --cold", "cannot be used with"),
    ] {
        folder.sweep(arguments).failed(message);
    }
    crate::Outcome::from(folder.command("--out .").output().unwrap()).failed("holds files");
    let without_onednn = folder
        .command("--vs onednn")
        .env("DNNL_ROOT", ".")
        .output()
        .unwrap();
    crate::Outcome::from(without_onednn).failed("export DNNL_ROOT");
}

#[test]
fn a_fit_prints_the_table_of_prices() {
    let report = crate::Outcome::from(
        Folder::new("")
            .command("prices --shapes 2")
            .output()
            .unwrap(),
    )
    .succeeded();
    assert!(
        report.contains("of 2 choices") && report.contains("Counts {\n    multiplies: "),
        "{report}"
    );
}

#[test]
fn the_planner_prints_a_suite() {
    let folder = Folder::new("");
    let output = folder
        .command("planner warm --shapes 1 --rounds 1")
        .output()
        .unwrap();
    let report = crate::Outcome::from(output).succeeded();
    assert!(
        report.contains("of 1 layers") && report.contains("auto = "),
        "{report}"
    );
    assert_eq!(
        Suite::parse(&report, false).unwrap().layers[0]
            .problem
            .batch,
        16
    );
}

#[test]
fn cores_are_simulated_or_real() {
    for (flag, title) in [
        ("--cores 64,4", "Simulated speed-up"),
        ("--cores 2 --real", "Speed-up"),
    ] {
        let folder = Folder::new(TWO_LAYERS);
        let mut command = folder.command(&format!(
            "cores layers.txt --rounds 1 --seconds 0.001 --out out {flag}"
        ));
        let report = crate::Outcome::from(command.output().unwrap()).succeeded();
        let row = report
            .lines()
            .find(|line| line.contains("layers.txt"))
            .unwrap();
        assert!(
            report.starts_with(title) && row.split_whitespace().nth(1) == Some("1.00"),
            "{report}"
        );
        assert_eq!(
            row.matches('(').count(),
            if flag.contains("real") { 0 } else { 3 },
            "{report}"
        );
        assert!(folder.read("out/cores.svg").contains("layers.txt"));
    }
}

#[test]
fn a_variant_is_timed_beside_the_plan_without_it() {
    let folder = Folder::new("g8mb1ic8oc8ih20kh3ph1");
    let report = crate::Outcome::from(
        folder
            .command("variants layers.txt --shapes 1")
            .output()
            .unwrap(),
    )
    .succeeded();
    let row = report
        .lines()
        .find(|line| line.starts_with("| `direct groups` |"))
        .unwrap();
    let gain: f64 = row.split(" | ").nth(2).unwrap().parse().unwrap();
    assert!(
        gain.is_finite() && gain > 0.0 && row.contains("ic8oc8"),
        "{report}"
    );
}
