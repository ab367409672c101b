//! The flags of a sweep.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use conv_gemm::{Algorithm, Precision};

use crate::values::{count, isa, product, seconds, workers};

#[derive(Clone, Copy, ValueEnum)]
pub enum Peer {
    Onednn,
}

#[derive(Args)]
pub struct Sweep {
    /// A name from benches/suites, `all` of them, `product`, or a suite file [default: resnet50;
    /// with --size, --channels or --filter, one 3x3 layer of 64 channels at 56x56]
    #[arg(value_name = "SUITE")]
    pub suites: Vec<String>,
    /// The layers of your own files are transposed
    #[arg(long)]
    pub transposed: bool,
    /// Time these matrix products
    #[arg(long, value_delimiter = ',', value_name = "MxNxK", value_parser = product)]
    pub gemm: Vec<[usize; 3]>,
    /// Time a peer too, taking turns
    #[arg(long, value_name = "PEER", conflicts_with = "cold")]
    pub vs: Option<Peer>,
    /// Mark what moved since the run.json of an earlier run
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// A new or empty folder for the results [default: target/bench/TIME]
    #[arg(long, value_name = "FOLDER")]
    pub out: Option<PathBuf>,
    /// Two rounds of 0.02 seconds
    #[arg(long)]
    pub quick: bool,
    /// Passes over all the layers
    #[arg(long, default_value_t = 5, default_value_if("quick", "true", "2"), value_parser = count)]
    pub rounds: usize,
    /// Timing of each layer in each round
    #[arg(long, default_value_t = 0.1, default_value_if("quick", "true", "0.02"), value_parser = seconds)]
    pub seconds: f64,
    /// Make the weights come from memory and not from cache
    #[arg(long)]
    pub cold: bool,
    #[command(flatten)]
    pub axes: Axes,
}

#[derive(Args)]
#[command(next_help_heading = "Settings to sweep, each a list such as 1,2,4")]
pub struct Axes {
    /// Images [default: the suite's]
    #[arg(long, value_delimiter = ',', value_parser = count)]
    pub batch: Vec<usize>,
    /// Size of the input along every axis [default: the suite's]
    #[arg(long, value_delimiter = ',', value_parser = count)]
    pub size: Vec<usize>,
    /// Input and output channels [default: the suite's]
    #[arg(long, value_delimiter = ',', value_parser = count)]
    pub channels: Vec<usize>,
    /// Taps along every axis, with "same" padding [default: the suite's]
    #[arg(long, value_delimiter = ',', value_parser = count)]
    pub filter: Vec<usize>,
    /// Element type
    #[arg(long, value_delimiter = ',', default_value = "f32", value_parser = ["f32", "f16", "bf16", "int8"])]
    pub dtype: Vec<String>,
    /// Order of the input and output
    #[arg(long, value_delimiter = ',', default_value = "nhwc", value_parser = ["nhwc", "nchw"])]
    pub layout: Vec<String>,
    /// Algorithm: auto, gemm, direct, winograd or fft
    #[arg(long, value_delimiter = ',', default_value = "auto")]
    pub algo: Vec<Algorithm>,
    /// Precision of floats: full or fast
    #[arg(long, value_delimiter = ',', default_value = "full")]
    pub precision: Vec<Precision>,
    /// Highest instruction set: auto, portable, neon, neondot, avx2, avxvnni, avx512 or avx512vnni
    #[arg(long, value_delimiter = ',', default_value = "auto", value_parser = isa)]
    pub isa: Vec<String>,
    /// Threads of each rank [default: all cores; for products 1 and all; with --ranks 1]
    #[arg(long, value_delimiter = ',', value_parser = workers)]
    pub threads: Vec<usize>,
    /// MPI ranks on this machine, which share the batch [default: 1]
    #[arg(long, value_delimiter = ',', value_parser = workers)]
    pub ranks: Vec<usize>,
}
