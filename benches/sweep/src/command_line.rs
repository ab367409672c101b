//! The command line: a sweep, or one of the other modes, each of which has its own flags.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::flags::Sweep;

const EXAMPLES: &str = "\
Examples:
  cargo xtask bench --quick
  cargo xtask bench resnet50 vgg16 --vs onednn --dtype f32,int8
  cargo xtask bench resnet50 --precision full,fast
  cargo xtask bench product
  cargo xtask bench --filter 3,5,7,11,15,21,31 --algo direct,gemm,winograd,fft
  cargo xtask bench my_layers.txt --batch 8 --ranks 1,2,4
  cargo xtask bench resnet50 --baseline before/run.json
  cargo xtask bench cores --real
  cargo xtask bench planner cold
  cargo xtask bench prices --shapes 600";

/// Times suites of layers under every combination of the given settings, and saves the results with
/// plots
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
pub struct Flags {
    #[command(subcommand)]
    pub mode: Option<Mode>,
    /// Drive this build of conv-bench instead of the checkout's
    #[arg(long, global = true, value_name = "PROGRAM")]
    pub conv_bench: Option<PathBuf>,
    #[command(flatten)]
    pub sweep: Sweep,
}

#[derive(Subcommand)]
pub enum Mode {
    /// Compare the algorithm that `auto` chooses with every forced one, on random layers
    Planner(crate::planner::Flags),
    /// Fit the prices of the cost model to this machine, and print their table
    Prices(crate::prices::Flags),
    /// Plot the speed-up of suites from 1 to 128 simulated cores, or on this machine's own
    Cores(crate::cores::Flags),
    /// Leave out one variant at a time, and print what each gains
    Variants(crate::variants::Flags),
}
