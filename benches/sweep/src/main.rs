//! The program behind `cargo xtask bench`. docs/benchmarks.md tells how to run it and read its
//! results.

mod case;
mod command_line;
mod conv_bench;
mod cores;
mod flags;
mod grid;
mod machine;
mod peak;
mod peers;
mod planner;
mod prices;
mod progress;
mod report;
mod run;
mod shapes;
mod sweep;
mod text;
mod timing;
mod values;
mod variants;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use command_line::{Flags, Mode};
use conv_bench::ConvBench;

fn main() -> ExitCode {
    if env::args_os()
        .nth(1)
        .is_some_and(|first| first == conv_bench::OWN_COMMAND)
    {
        return conv_dist::conv_bench(env::args_os().skip(1).collect());
    }
    let Err(error) = run(&Flags::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(flags: &Flags) -> Result<()> {
    let conv_bench = ConvBench::new(flags.conv_bench.as_deref())?;
    match &flags.mode {
        Some(Mode::Planner(planner)) => planner::run(planner, &conv_bench),
        Some(Mode::Prices(prices)) => prices::run(prices),
        Some(Mode::Cores(cores)) => cores::run(cores, &conv_bench),
        Some(Mode::Variants(variants)) => variants::run(variants),
        None => sweep::run(&flags.sweep, &conv_bench),
    }
}
