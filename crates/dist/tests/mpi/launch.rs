//! Starts jobs under a real `mpirun`, or under the launcher that `MPIRUN` names, with a time limit.

use std::io::{Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use mpi::topology::SimpleCommunicator;
use rustix::process::{Pid, Signal, geteuid, kill_process};

const LIMIT: Duration = Duration::from_secs(60);
/// Set in the copies of a test that are its ranks.
const AS_RANK: &str = "CONV_TEST_AS_RANK";

pub fn mpirun() -> Command {
    let mut command = Command::new(std::env::var_os("MPIRUN").unwrap_or("mpirun".into()));
    command.args(["--bind-to", "none"]);
    // Other launchers ignore these, where they would refuse the flags. The first is Open MPI 4's,
    // the second 5's.
    command
        .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
        .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
    if geteuid().is_root() {
        command
            .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
            .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    }
    command
}

/// Waits for the job, and fails the test if it hangs.
pub fn finish(command: &mut Command) -> Output {
    // Each job may fill the machine by itself.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    command
        .stdin(Stdio::null())
        .stdout(files[0].try_clone().unwrap())
        .stderr(files[1].try_clone().unwrap());
    let (mut child, start) = (
        command.spawn().expect("MPI's launcher is not installed"),
        Instant::now(),
    );
    while child.try_wait().unwrap().is_none() && start.elapsed() < LIMIT {
        std::thread::sleep(Duration::from_millis(10));
    }
    let hung = child.try_wait().unwrap().is_none();
    if hung {
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    }
    let status = child.wait().unwrap();
    let [stdout, stderr] = files.map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut bytes))
            .unwrap();
        bytes
    });
    let output = Output {
        status,
        stdout,
        stderr,
    };
    assert!(!hung, "{command:?} hangs: {output:?}");
    output
}

pub fn is_rank() -> bool {
    std::env::var_os(AS_RANK).is_some()
}

/// What starts the calling test, whose full name is `test`, again on each rank.
pub fn again(test: &str, ranks: usize) -> Command {
    let mut command = mpirun();
    command
        .env(AS_RANK, "1")
        .args(["-np", &ranks.to_string()])
        .arg(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]);
    command
}

pub fn relaunch(test: &str, ranks: usize) -> Output {
    finish(&mut again(test, ranks))
}

/// Runs `body` on every rank of a world of each size.
pub fn on_ranks(test: &str, sizes: &[usize], body: impl FnOnce(&SimpleCommunicator)) {
    const PASSED: &str = "the rank passed";
    if is_rank() {
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).unwrap();
        if catch_unwind(AssertUnwindSafe(|| body(&universe.world()))).is_err() {
            std::process::abort();
        }
        return println!("{PASSED}");
    }
    for &ranks in sizes {
        let output = relaunch(test, ranks);
        let passes = String::from_utf8_lossy(&output.stdout)
            .matches(PASSED)
            .count();
        assert!(
            output.status.success() && passes == ranks,
            "on {ranks} ranks: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}
