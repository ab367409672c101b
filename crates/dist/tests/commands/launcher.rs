//! The commands among the variables of a launcher, with no MPI behind them.

use std::process::Output;

use crate::folder::{BENCH, Folder, assert_refused, json_rows, succeeded};

/// Processes that can tell that they are one of several, and that speak up about it.
const ONE_OF_SEVERAL: [&str; 6] = [
    "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0",
    "PMI_SIZE=2 PMI_RANK=0",
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0",
    "PALS_RANKID=0 PALS_LOCAL_SIZE=2",
    "PALS_RANKID=1",
    "PMIX_RANK=1",
];

fn bench(variables: &str, arguments: &str) -> Output {
    let variables = variables
        .split(' ')
        .map(|variable| variable.split_once('=').unwrap());
    Folder::new()
        .command(BENCH, arguments)
        .envs(variables)
        .output()
        .unwrap()
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several_ranks() {
    for variables in ONE_OF_SEVERAL {
        assert_refused(&bench(variables, ""), 2, "--features mpi`, or pass --alone");
    }
}

#[test]
fn a_process_can_work_alone() {
    for variables in ONE_OF_SEVERAL {
        assert_eq!(
            json_rows(bench(variables, "--alone --json"))[0]["ranks"],
            1,
            "{variables}"
        );
        assert_refused(&bench(variables, "-s 0 --alone"), 2, "--stride");
    }
}

#[test]
fn the_only_task_of_a_job_needs_no_mpi() {
    let mut jobs = vec![
        "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0",
        "PMI_SIZE=1 PMI_RANK=0 PALS_RANKID=0",
    ];
    if cfg!(not(feature = "mpi")) {
        jobs.extend(["PMIX_RANK=0", "PALS_RANKID=0 PALS_LOCAL_SIZE=1"]);
    }
    for variables in jobs {
        assert_eq!(
            json_rows(bench(variables, "--json"))[0]["ranks"],
            1,
            "{variables}"
        );
    }
}

#[test]
fn help_and_version_need_no_mpi() {
    for variables in [
        "PMI_SIZE=2 PMI_RANK=0",
        "PMIX_RANK=0",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3",
    ] {
        assert!(
            succeeded(bench(variables, "--help")).contains("Examples:"),
            "{variables}"
        );
        assert_eq!(
            succeeded(bench(variables, "--version")),
            format!("conv-bench {}\n", env!("CARGO_PKG_VERSION"))
        );
    }
}
