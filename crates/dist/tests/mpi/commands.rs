use std::process::Output;
use std::time::Duration;

use crate::folder::{BENCH, FILES, Folder, RUN, assert_refused, json_rows, succeeded};
use crate::launch::{finish, is_rank, mpirun, relaunch};

/// Starts one rank for each command line.
fn launch(folder: &Folder, program: &str, command_lines: &[&str]) -> Output {
    let mut command = mpirun();
    for (rank, arguments) in command_lines.iter().enumerate() {
        command
            .args((rank > 0).then_some(":"))
            .args(["-np", "1", program])
            .args(arguments.split_whitespace());
    }
    finish(command.current_dir(folder.path("")))
}

#[test]
fn the_ranks_give_one_report() {
    let report = succeeded(launch(
        &Folder::new(),
        BENCH,
        &["-v -n 2 --threads 2 5", "--threads 1", "--threads 3"],
    ));
    for line in [
        "Options:",
        "Ranks: 3, threads of each: 2, 1, 3",
        "Waiting for transfers:",
        "Validation Result: VALID",
    ] {
        assert_eq!(report.matches(line).count(), 1, "{line} in\n{report}");
    }
}

#[test]
fn suites_and_products_validate() {
    let folder = Folder::new();
    std::fs::write(
        folder.path("suite.txt"),
        "mb5ic3oc8ih9kh3ph1\nmb1ic4oc6iw20kw5sw2",
    )
    .unwrap();
    for (arguments, layers) in [
        ("--suite suite.txt --seconds 0.01 --dtype f16", 2),
        ("--suite suite.txt -n 2 --dtype int8 --layout nhwc", 2),
        ("--suite suite.txt -n 1 --dtype f64 --activation elu:0.3", 2),
        ("--cold -n 3 --algo gemm 4 512 3 3 512 3 3", 1),
        (
            "--gemm 301 23 57 --dtype int8 --input-zero-point 7 --weight-zero-point -5",
            1,
        ),
    ] {
        let rows = json_rows(launch(
            &folder,
            BENCH,
            &[format!("{arguments} -v --json").as_str(); 3],
        ));
        assert_eq!(
            rows.iter()
                .filter(|row| row["valid"] == true && row["ranks"] == 3)
                .count(),
            layers,
            "{arguments}"
        );
    }
}

#[test]
fn files_are_read_and_written_by_the_root_alone() {
    let folder = Folder::new();
    folder
        .save("x.npy", &[3, 1, 2], &[1i8, 2, 3, 4, 5, 6])
        .save("w.npy", &[1, 1, 2], &[1i8, 10]);
    folder.save("r.npy", &[3, 1, 1], &[100i32, 200, 300]);
    let elsewhere = Folder::new();
    let arguments = format!("{FILES} --residual r.npy");
    let mut command = mpirun();
    for (separator, place) in [(None, &folder), (Some(":"), &elsewhere)] {
        command
            .args(separator)
            .args(["-np", "1", "-wdir"])
            .arg(place.path(""))
            .arg(RUN)
            .args(arguments.split(' '));
    }
    succeeded(finish(&mut command));
    assert_eq!(folder.output(), (vec![3, 1, 1], vec![121, 243, 365]));
    assert!(!elsewhere.path("y.npy").exists());
}

#[test]
fn ranks_with_different_arguments_are_refused() {
    let folder = Folder::new();
    for (program, command_lines, mention) in [
        (
            RUN,
            &[FILES, "--input x.npy --weight w.npy --output z.npy"][..],
            "rank 1: got 'z.npy' for --output, but rank 0 got 'y.npy'",
        ),
        (BENCH, &["2 4", "2 4", "4 2"], "rank 2: got '4 2' for sizes"),
        (
            BENCH,
            &["-v -n 2", "-v"],
            "rank 1: got none for --iterations",
        ),
        (BENCH, &["", "--strict"], "rank 1: got 'true' for --strict"),
    ] {
        assert_refused(&launch(&folder, program, command_lines), 2, mention);
    }
}

#[test]
fn ranks_may_differ_in_threads_instruction_set_and_spelling() {
    let command_lines = [
        "--json -p 1 --threads 2",
        "--isa portable --pad=1 -s 1 --json --threads 1",
    ];
    let row = &json_rows(launch(&Folder::new(), BENCH, &command_lines))[0];
    assert_eq!(
        (&row["rank_threads"], &row["isa"]),
        (&[2, 1].into(), &"portable".into())
    );
}

#[test]
fn an_error_on_any_rank_is_printed_once() {
    let folder = Folder::new();
    assert_refused(&launch(&folder, RUN, &[FILES; 3]), 1, "x.npy");
    assert_refused(&launch(&folder, BENCH, &["-s 0"; 3]), 2, "--stride");
    assert_refused(
        &launch(&folder, BENCH, &["", "", "-s 0"]),
        2,
        "rank 2: invalid value '0'",
    );
    assert_refused(&launch(&folder, BENCH, &["1 1 2 2 1 3 3"; 3]), 2, "filter");
    assert_eq!(
        succeeded(launch(&folder, BENCH, &["--help"; 2]))
            .matches("Examples:")
            .count(),
        1
    );
}

/// Rank 1 meets `fault` in the middle of a benchmark that would take days.
fn interrupted(test: &str, fault: fn()) -> Output {
    if is_rank() {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(1500));
            if ["OMPI_COMM_WORLD_RANK", "PMI_RANK"]
                .iter()
                .any(|name| std::env::var(name).is_ok_and(|rank| rank == "1"))
            {
                fault();
            }
        });
        conv_dist::conv_bench(
            "conv-bench --json -n 1000000000 6 16 32 32 16"
                .split(' ')
                .map(Into::into)
                .collect(),
        );
        std::process::exit(0);
    }
    let output = relaunch(test, 3);
    assert!(
        !output.status.success() && !String::from_utf8_lossy(&output.stdout).contains("gflops"),
        "{output:?}"
    );
    output
}

#[test]
fn a_panic_ends_the_job() {
    let output = interrupted("commands::a_panic_ends_the_job", || panic!("on purpose"));
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("on purpose"),
        "{output:?}"
    );
}

#[test]
fn a_killed_rank_ends_the_job() {
    use rustix::process::{Signal, getpid, kill_process};
    let output = interrupted("commands::a_killed_rank_ends_the_job", || {
        kill_process(getpid(), Signal::KILL).unwrap()
    });
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(text.contains("signal 9"), "{output:?}");
}

#[test]
fn a_launcher_that_mpi_does_not_recognise_is_reported() {
    for variable in ["OMPI_COMM_WORLD_SIZE", "PALS_RANKID"] {
        assert_refused(
            &finish(Folder::new().command(BENCH, "").env(variable, "2")),
            2,
            "launcher",
        );
    }
}

#[test]
fn mpi_counts_the_ranks_of_a_launcher_that_does_not() {
    // Open MPI's launcher then leaves only PMIx's variables. MPICH needs its own, and keeps them.
    let hidden = [
        "env",
        "-u",
        "OMPI_COMM_WORLD_SIZE",
        "-u",
        "OMPI_COMM_WORLD_RANK",
    ];
    for ranks in [1, 3] {
        let rows = json_rows(finish(
            mpirun()
                .args(["-np", &ranks.to_string()])
                .args(hidden)
                .args([BENCH, "-v", "--json"]),
        ));
        assert!(
            matches!(&rows[..], [row] if row["ranks"] == ranks && row["valid"] == true),
            "{rows:?}"
        );
    }
}

#[test]
fn ranks_that_work_alone_each_do_their_own_job() {
    let mut rows = json_rows(launch(
        &Folder::new(),
        BENCH,
        &["--alone --json 1", "--alone --json 2"],
    ));
    rows.sort_by_key(|row| row["name"].to_string());
    let jobs: Vec<_> = rows
        .iter()
        .map(|row| {
            (
                row["name"].as_str().unwrap(),
                row["ranks"].as_u64().unwrap(),
            )
        })
        .collect();
    assert_eq!(jobs, [("conv 1x8x8x8x8x3x3", 1), ("conv 2x8x8x8x8x3x3", 1)]);
}

#[cfg(target_os = "linux")]
#[test]
fn binding_that_leaves_cpus_idle_gets_a_hint() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap().to_string();
    for (wrapper, hints) in [
        (
            &["taskset", "-c", &cpu][..],
            usize::from(allowed.count() > 1),
        ),
        (&[], 0),
    ] {
        for ranks in ["1", "2"] {
            let output = finish(mpirun().args(["-np", ranks]).args(wrapper).arg(BENCH));
            assert_eq!(
                String::from_utf8_lossy(&output.stderr)
                    .matches("--bind-to none")
                    .count(),
                hints,
                "{output:?}"
            );
            succeeded(output);
        }
    }
}
