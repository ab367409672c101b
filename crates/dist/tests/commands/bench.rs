use std::io::{BufRead, BufReader};
use std::process::{Output, Stdio};

use crate::folder::{BENCH, Folder, assert_refused, json_rows, succeeded};

const SUITE: &str = "\
mb2ic3oc8ih9kh3ph1n\"square*2\"
ic4oc6_iw20kw5sw2_n\"line\"
g2mb1oc4ic6id5od5kd3ncube
mb1g5ic5oc10ih11oh3kh3sh2dh1ph1_iw7kw2nuneven
";

fn bench(arguments: &str) -> Output {
    let folder = Folder::new();
    std::fs::write(folder.path("suite.txt"), SUITE).unwrap();
    folder.command(BENCH, arguments).output().unwrap()
}

#[test]
fn the_classic_report_keeps_its_lines() {
    let report = succeeded(bench("-p 2 -s 2 -d 3 4 3 40 50 64 3 5 -v -n 2"));
    let mut lines = report.lines();
    for start in [
        "Options:",
        "  Input size: N = 4, C = 3, H = 40, W = 50",
        "  Output size: N = 4, K = 64, OH = 19, OW = 21",
        "  Filter size: K = 64, C = 3, R = 3, S = 5",
        "  Number of iterations: 2",
        "  Validation: on",
        "Initializing... done!",
        "Initializing Convolution...",
        "Calculating...(iter=0) ",
        "Calculating...(iter=1) ",
        "Validation Result: VALID",
        "Avg. throughput: ",
    ] {
        assert!(
            lines.any(|line| line.starts_with(start)),
            "{start:?} is missing or out of order in\n{report}"
        );
    }
}

#[test]
fn every_type_and_layout_validates_on_a_suite() {
    for dtype in [
        "f32",
        "f64",
        "f16",
        "bf16",
        "int8",
        "int8 --input-zero-point 128 --weight-zero-point -3",
    ] {
        for flags in ["--layout nchw", "--layout nhwc"] {
            let rows = json_rows(bench(&format!(
                "--suite suite.txt -n 1 -v --json --dtype {dtype} {flags}"
            )));
            assert_eq!(
                rows.iter().filter(|row| row["valid"] == true).count(),
                4,
                "{dtype} {flags}"
            );
        }
    }
}

#[test]
fn transposed_layers_validate() {
    for flags in [
        "--dtype f32",
        "--dtype bf16 --layout nhwc",
        "--dtype int8 --input-zero-point 9 --weight-zero-point 2",
    ] {
        let rows = json_rows(bench(&format!(
            "--transposed --groups 2 -s 3 -d 2 -p 1 2 4 5 6 6 3 2 -v --json {flags}"
        )));
        assert_eq!(rows[0]["valid"], true, "{flags}");
    }
}

#[test]
fn products_validate_after_several_iterations() {
    for dtype in [
        "f32",
        "f64",
        "f16",
        "bf16",
        "int8",
        "int8 --input-zero-point 7 --weight-zero-point -5",
    ] {
        let rows = json_rows(bench(&format!(
            "--gemm 31 23 57 -n 3 -v --json --dtype {dtype}"
        )));
        assert_eq!(rows[0]["valid"], true, "{dtype}");
    }
}

#[test]
fn json_rows_name_and_count_their_work() {
    let rows = json_rows(bench(
        "--suite suite.txt --seconds 0 --json --batch 3 --threads 3 --isa portable",
    ));
    for (row, (name, count, operations)) in
        rows.iter()
            .zip([("square", 2, 34992), ("line", 1, 1920), ("cube", 1, 81000)])
    {
        assert!(
            row["name"] == name && row["count"] == count && row["iterations"] == 3,
            "{row}"
        );
        assert!(
            row["threads"] == 3
                && row["ranks"] == 1
                && row["isa"] == "portable"
                && row["valid"].is_null(),
            "{row}"
        );
        let counted = row["gflops"].as_f64().unwrap() * row["seconds"].as_f64().unwrap() * 1e9;
        assert_eq!(counted.round(), f64::from(3 * operations), "{row}");
    }
    assert_eq!(rows.len(), 4);
}

#[test]
fn a_table_has_a_row_for_each_layer_and_a_total() {
    let table = succeeded(bench("--suite suite.txt -n 1"));
    let names: Vec<_> = table
        .lines()
        .skip(1)
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(
        names,
        ["layer", "square", "line", "cube", "uneven", "total"]
    );
}

#[test]
fn cold_runs_rotate_through_megabytes_of_weights() {
    let row = &json_rows(bench("--cold -n 3 -v --json --algo gemm 1 256 3 3 256 3 3"))[0];
    let copies = row["copies"].as_u64().unwrap();
    assert!(
        row["valid"] == true
            && copies > 1
            && copies * row["weight_bytes"].as_u64().unwrap() > 4 << 20,
        "{row}"
    );
}

#[test]
fn wrong_calls_are_refused() {
    for (arguments, mention) in [
        ("1 1 2 2 1 3 3", "filter"),
        ("-s 0", "--stride"),
        ("-n 0", "--iterations"),
        ("-p -1", "--pad"),
        ("8 8 eight", "eight"),
        ("1 2 3 4 5 6 7 8", "8 sizes"),
        ("--groups 3", "3 groups"),
        ("100000 1000 10000 10000", "too large"),
        ("4294967296 4294967296 4 4", "too large"),
        ("--input-zero-point 1", "--dtype int8"),
        ("--dtype int8 --weight-zero-point 128", "128"),
        ("--gemm 1 2 3 --algo direct", "direct"),
        ("--suite suite.txt -p 1", "--pad"),
        ("--batch 2", "--suite"),
        ("--seconds nan", "nan"),
    ] {
        let output = bench(arguments);
        assert_refused(&output, 2, mention);
        assert!(output.stdout.is_empty(), "{output:?}");
    }
    assert_refused(&bench("--suite absent.txt"), 1, "absent.txt");
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let folder = Folder::new();
    let mut child = folder
        .command(BENCH, "-n 1000000000")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    assert_eq!(
        BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap(),
        "Options:"
    );
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

#[test]
fn the_fast_precision_is_validated_and_needs_floats_of_up_to_32_bits() {
    let folder = Folder::new();
    let bench = |arguments: &str| {
        folder
            .command(BENCH, &format!("--precision fast {arguments}"))
            .output()
            .unwrap()
    };
    for problem in [
        "--layout nhwc 1 128 9 9 128 1 1",
        "--dtype bf16 -p 1 1 64 12 12 64 3 3",
        "--gemm 20 130 300",
    ] {
        assert_eq!(
            json_rows(bench(&format!("-v --json {problem}")))[0]["valid"],
            true
        );
    }
    for other in ["--strict", "--dtype f64", "--dtype int8 --gemm 2 2 2"] {
        assert_refused(&bench(other), 2, "--precision fast");
    }
}

#[test]
fn a_simulation_is_validated_and_tells_how_often_the_weights_are_read() {
    for row in json_rows(bench("--suite suite.txt -n 2 -v --json --simulate 64")) {
        assert!(
            row["valid"] == true
                && row["threads"] == 64
                && row["weight_reads"].as_f64() >= Some(1.0),
            "{row}"
        );
    }
    let report = succeeded(bench("--gemm 300 200 100 -v -n 3 --simulate 16"));
    for words in ["Simulated cores: 16", "Weights read: ", "Result: VALID"] {
        assert!(report.contains(words), "{report}");
    }
    assert_refused(&bench("--simulate 0"), 2, "--simulate");
    assert_refused(&bench("--simulate 4 --threads 2"), 2, "cannot be used with");
}
