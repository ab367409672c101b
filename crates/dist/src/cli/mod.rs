//! The two commands.

mod bench;
#[cfg(target_os = "linux")]
mod control_groups;
mod engine;
mod flags;
mod launcher;
mod memory;
mod progress;
#[cfg(feature = "mpi")]
mod ranks;
mod run;
#[cfg(feature = "mpi")]
mod same_arguments;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::cores;
use engine::Engine;
use flags::SharedFlags;
use launcher::Launcher;

/// Runs the command `conv-bench` as the `main` of this process, whose threads, allocator and MPI it
/// sets up. The first argument is the program's name.
pub fn conv_bench(arguments: Vec<OsString>) -> ExitCode {
    start::<bench::Flags>(arguments)
}

/// Runs the command `conv-run` as the `main` of this process, whose threads, allocator and MPI it
/// sets up. The first argument is the program's name.
pub fn conv_run(arguments: Vec<OsString>) -> ExitCode {
    start::<run::Flags>(arguments)
}

/// A parsed command line that can carry itself out.
trait Command: clap::Parser + Sync {
    /// Whether the command may take fewer threads than it was asked for. A timing may not.
    const SPARES_THREADS: bool;

    fn shared(&self) -> &SharedFlags;
    fn execute(&self, engine: &Engine) -> Result<()>;
}

fn start<C: Command>(arguments: Vec<OsString>) -> ExitCode {
    memory::spare_address_space();
    let command = C::try_parse_from(&arguments);
    let alone = match &command {
        Ok(command) => command.shared().alone,
        // A wrong call must not wait for ranks that work alone.
        Err(_) => arguments.iter().any(|argument| argument == "--alone"),
    };
    let launcher = if alone { None } else { Launcher::detect() };
    // Help and version need no MPI, which may be missing or unable to start.
    let informs = command.as_ref().is_err_and(|usage| !usage.use_stderr());
    ExitCode::from(match &launcher {
        Some(launcher) if informs && launcher.follows_root() => 0,
        _ if informs => conclude(command.map(drop).map_err(Into::into)),
        #[cfg(feature = "mpi")]
        Some(launcher) if launcher.ranks > 1 || !launcher.counted => {
            ranks::start(command, &arguments, launcher)
        }
        #[cfg(not(feature = "mpi"))]
        Some(launcher) if launcher.ranks > 1 => launcher.refuse(
            "this build has no MPI; rebuild it with `cargo build --release --features mpi`",
        ),
        _ => conclude(
            command
                .map_err(Into::into)
                .and_then(|command| execute_alone(command, launcher.is_some())),
        ),
    })
}

/// The whole command runs inside the pool, so that no timed call pays for entering it.
fn execute_alone<C: Command>(command: C, launched: bool) -> Result<()> {
    if launched {
        command
            .shared()
            .hint_at_binding(cores::idle_cpus(&cores::own_cpus()));
    }
    let asked = command.shared().threads.map(usize::from);
    let fitting = memory::threads_that_fit();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = match asked {
        Some(asked) if C::SPARES_THREADS => asked.min(fitting),
        Some(asked) => asked,
        None if cores > fitting => fitting,
        // Rayon chooses.
        None => 0,
    };
    memory::ensure_room(
        format_args!("the stacks of {threads} threads"),
        &[(threads + 1) * memory::STACK_BYTES],
    )?;
    let builder = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(memory::STACK_BYTES);
    let pool = builder.build().context("cannot start the threads")?;
    memory::obey_control_groups();
    pool.install(|| command.execute(&Engine::Alone(Default::default())))
}

/// Prints the error, if any, and gives the exit status.
fn conclude(outcome: Result<()>) -> u8 {
    let Err(error) = outcome else { return 0 };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        // Help and version come this way too.
        let _ = usage.print();
        return if usage.use_stderr() { 2 } else { 0 };
    }
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    tell(format_args!("error: {error:#}"));
    if io_error.is_some() || error.is::<bench::Invalid>() {
        1
    } else {
        2
    }
}

/// A line on standard error. Unlike `eprintln!`, it survives a closed pipe.
fn tell(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
