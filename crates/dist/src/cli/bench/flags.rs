//! The command line of `conv-bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use conv_gemm::{Algorithm, Precision};

use crate::cli::flags::{SharedFlags, positive, whole};
use crate::cli::tell;
use crate::suite::{Axis, Layer, Problem, Suite};

const EXAMPLES: &str = "\
Examples:
  conv-bench -v -n 5 32 32 64 64 32 16 16
  conv-bench --dtype int8 --layout nhwc -n 50 -p 1 8 128 28 28 128 3 3
  conv-bench --suite benches/suites/resnet50.txt --layout nhwc --json
  conv-bench --gemm 1024 1024 1024 -v -n 10
  mpirun -np 2 --bind-to none conv-bench -v -n 5 32 32 64 64 32 16 16";

const ONE_LAYER: [&str; 5] = ["sizes", "pad", "dilation", "stride", "groups"];

/// Times a convolution, a matrix product or a suite of layers on seeded random data
#[derive(clap::Parser)]
#[command(name = "conv-bench", version, after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(override_usage = "conv-bench [OPTIONS] [N C H W K R S]")]
pub struct Flags {
    /// Batch N, channels C, height H, width W, filters K, filter height R and width S [default: 8 8
    /// 8 8 8 3 3]
    #[arg(value_name = "SIZE", value_parser = whole)]
    sizes: Vec<usize>,
    /// Compare the result with a plain loop
    #[arg(short, long)]
    pub validate: bool,
    /// Padding on every side
    #[arg(short, long, default_value = "0", value_parser = whole)]
    pad: usize,
    /// Step between the filter's taps
    #[arg(short, long, default_value = "1", value_parser = positive)]
    dilation: usize,
    /// Step between windows
    #[arg(short, long, default_value = "1", value_parser = positive)]
    stride: usize,
    /// Number of timed runs [default: 1]
    #[arg(short = 'n', long, value_parser = positive, conflicts_with = "seconds")]
    iterations: Option<usize>,
    /// Warm up, repeat for S seconds and at least 3 times, and report the median [default with
    /// --suite: 0.2]
    #[arg(long, value_name = "S", value_parser = duration)]
    seconds: Option<Duration>,
    /// Element type; int8 is u8 input, i8 weights and u8 output
    #[arg(long, value_enum, default_value = "f32")]
    pub dtype: Dtype,
    /// Zero point of the input, for int8 [default: 0]
    #[arg(long, value_name = "Z")]
    input_zero_point: Option<u8>,
    /// Zero point of the weights, for int8 [default: 0]
    #[arg(long, value_name = "Z")]
    weight_zero_point: Option<i8>,
    /// Time the matrix product C += A * B, where A is M x K and B is K x N
    #[arg(long, num_args = 3, value_names = ["M", "N", "K"], value_parser = positive, action = clap::ArgAction::Set)]
    #[arg(conflicts_with_all = ONE_LAYER, conflicts_with_all = ["suite", "transposed", "layout", "activation", "pad_mode", "reproducible"])]
    pub gemm: Option<Vec<usize>>,
    /// Time every layer of a file of benchdnn descriptors, with bias and ReLU
    #[arg(long, value_name = "FILE", conflicts_with_all = ONE_LAYER)]
    pub suite: Option<PathBuf>,
    /// Replace the batch of every layer of the suite
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Rotate through copies of the plan, so that the weights come from memory and not from cache
    #[arg(long)]
    pub cold: bool,
    /// Report the time that N cores would take: the tasks of N threads are timed one by one
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), conflicts_with = "threads")]
    pub simulate: Option<u16>,
    /// Print one JSON object a line and nothing else
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub shared: SharedFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Dtype {
    F32,
    F64,
    F16,
    Bf16,
    Int8,
}

/// How often a layer runs.
#[derive(Clone, Copy)]
pub enum Schedule {
    /// So many runs, and their mean.
    Mean(usize),
    /// A warm-up, at least so many runs for at least so long, and their median.
    Median(usize, Duration),
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected seconds, 0 or more")
}

impl Flags {
    /// Refuses flags that would have no effect.
    pub fn check(&self) -> Result<()> {
        let zero_points = self.input_zero_point.is_some() || self.weight_zero_point.is_some();
        ensure!(
            self.dtype == Dtype::Int8 || !zero_points,
            "a zero point needs --dtype int8"
        );
        ensure!(
            self.suite.is_some() || self.batch.is_none(),
            "--batch needs --suite; one layer's batch is its first size"
        );
        if self.shared.precision == Precision::Fast {
            ensure!(
                !self.shared.strict,
                "--precision fast and --strict exclude each other"
            );
            let is_narrow_float = matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16);
            ensure!(
                is_narrow_float,
                "--precision fast needs --dtype f32, f16 or bf16"
            );
        }
        let algo = self.shared.algo;
        let suits_product = matches!(algo, Algorithm::Auto | Algorithm::Gemm);
        ensure!(
            self.gemm.is_none() || suits_product,
            "--algo {algo} cannot do --gemm; expected auto or gemm"
        );
        Ok(())
    }

    pub fn schedule(&self) -> Schedule {
        match (self.seconds, self.iterations, self.suite.is_some()) {
            (Some(seconds), ..) => Schedule::Median(3, seconds),
            (None, Some(runs), true) => Schedule::Median(runs, Duration::ZERO),
            (None, None, true) => Schedule::Median(3, Duration::from_millis(200)),
            (None, runs, false) => Schedule::Mean(runs.unwrap_or(1)),
        }
    }

    /// The zero points of the input and of the weights.
    pub fn zero_points(&self) -> [i32; 2] {
        [
            self.input_zero_point.map_or(0, i32::from),
            self.weight_zero_point.map_or(0, i32::from),
        ]
    }

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let Some(path) = &self.suite else {
            return Ok(vec![self.one_layer()?]);
        };
        let mut suite = Suite::read(path, self.shared.transposed)?;
        for notice in &suite.skipped {
            tell(format_args!("note: {}: {notice}", path.display()));
        }
        for layer in &mut suite.layers {
            layer.problem.batch = self.batch.unwrap_or(layer.problem.batch);
        }
        Ok(suite.layers)
    }

    fn one_layer(&self) -> Result<Layer> {
        let Self {
            stride,
            dilation,
            pad,
            ..
        } = *self;
        let axis = |input, kernel| Axis {
            input,
            kernel,
            stride,
            dilation,
            pads: [pad; 2],
            output_padding: 0,
        };
        if let Some(&[m, n, k]) = self.gemm.as_deref() {
            // With channels last, a transposed point-wise layer has the memory layout of a
            // row-major product.
            let problem = Problem {
                batch: 1,
                channels: k,
                filters: n,
                groups: 1,
                transposed: true,
                axes: vec![axis(m, 1)],
            };
            return Ok(Layer {
                name: format!("gemm {m}x{n}x{k}"),
                count: 1,
                problem,
            });
        }
        let mut sizes = [8, 8, 8, 8, 8, 3, 3];
        ensure!(
            self.sizes.len() <= sizes.len(),
            "{} sizes; expected at most the 7 of N C H W K R S",
            self.sizes.len()
        );
        sizes[..self.sizes.len()].copy_from_slice(&self.sizes);
        let [batch, channels, height, width, filters, rows, columns] = sizes;
        let SharedFlags {
            groups, transposed, ..
        } = self.shared;
        let axes = vec![axis(height, rows), axis(width, columns)];
        let name = format!("conv {}", sizes.map(|size| size.to_string()).join("x"));
        Ok(Layer {
            name,
            count: 1,
            problem: Problem {
                batch,
                channels,
                filters,
                groups,
                transposed,
                axes,
            },
        })
    }
}
