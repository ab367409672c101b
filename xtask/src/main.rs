//! The project's checks, run as `cargo xtask`.

mod arm;
mod asm;
mod bench;
mod candle;
mod deps;
mod emulation;
mod mpi;
mod oldest_rust;
mod optimized;
mod python;
mod structure;
mod test;
mod wheels;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

/// The project's checks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check: structure, lints, docs, the tests, the oldest Rust, other CPUs under qemu,
    /// `asm`, Python and MPI
    Test {
        /// Install the tools that are missing, with rustup, micromamba, pip or apt-get
        #[arg(long)]
        install_deps: bool,
    },
    /// Time suites of layers, with tables and plots; `bench --help` lists the options
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Show the microkernels' inner loops, and fail if one holds a call or a spill
    Asm {
        /// Print the loops of the kernels whose name contains this, instead of a summary
        filter: Option<String>,
        /// Take the kernels for Arm, instead of this machine's
        #[arg(long)]
        arm: bool,
    },
    /// Check the order of conv-gemm's floors, and that only the CPUs' files name an instruction set
    Structure,
    /// Build the Python package's manylinux wheels and its source package, into target/wheels
    Wheels {
        /// What to build [default: all]
        distributions: Vec<wheels::Distribution>,
        /// Install the tools that are missing, with rustup, micromamba, pip or apt-get
        #[arg(long)]
        install_deps: bool,
    },
}

fn main() -> ExitCode {
    // Returning the error would bury a failed check under a backtrace wherever RUST_BACKTRACE is
    // set.
    let Err(error) = run(Task::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    match task {
        Task::Test { install_deps } => test::run(&shell, install_deps),
        Task::Bench { arguments } => bench::run(&shell, &arguments),
        Task::Asm { filter, arm: false } => asm::run(&shell, filter.as_deref()),
        Task::Asm { filter, arm: true } => {
            let build = arm::build(&shell, &deps::Dependencies::new(&shell, false))?;
            asm::check(
                &build.context("there is no build for Arm")?.assembly,
                filter.as_deref(),
            )
        }
        Task::Structure => structure::run(&shell),
        Task::Wheels {
            distributions,
            install_deps,
        } => wheels::run(
            &shell,
            &deps::Dependencies::new(&shell, install_deps),
            &distributions,
        ),
    }
}
