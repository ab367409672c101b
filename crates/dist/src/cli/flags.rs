//! The flags that both commands take.

use std::fmt::Display;
use std::num::NonZeroUsize;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use conv_gemm::{Activation, Algorithm, Conv, Element, Isa, Layout, PaddingMode, Precision};

#[derive(clap::Args)]
#[command(next_help_heading = "Layer and engine")]
pub struct SharedFlags {
    /// Order of the input, residual and output, for any number of axes
    #[arg(long, default_value = "nchw", value_parser = one_of([Layout::Nchw, Layout::Nhwc]))]
    pub layout: Layout,
    /// Transposed convolution
    #[arg(long)]
    pub transposed: bool,
    /// Number of channel groups
    #[arg(long, value_name = "G", default_value = "1", value_parser = positive)]
    pub groups: usize,
    /// What lies in the padding
    #[arg(long, default_value = "zeros", value_parser = one_of(PaddingMode::ALL.iter().copied()))]
    pub pad_mode: PaddingMode,
    /// leaky-relu[:SLOPE], elu[:ALPHA], sigmoid, tanh, silu, hard-swish, hard-sigmoid, mish, gelu
    /// or gelu-tanh; in a suite it replaces the ReLU
    #[arg(long, value_name = "NAME[:VALUE]")]
    pub activation: Option<Curve>,
    /// Algorithm; one that cannot do the problem is an error
    #[arg(long, default_value = "auto", value_parser = one_of(Algorithm::ALL.iter().copied()))]
    pub algo: Algorithm,
    /// Keep to algorithms that add up the plain products
    #[arg(long)]
    pub strict: bool,
    /// With fast, a float layer may multiply in 16-bit fixed point; not with --strict, f64 or int8
    #[arg(long, default_value = "full", value_parser = one_of(Precision::ALL.iter().copied()))]
    pub precision: Precision,
    /// Give the same bits on every instruction set and CPU
    #[arg(long)]
    pub reproducible: bool,
    /// Highest instruction set to use
    #[arg(long, default_value = "auto", value_parser = instruction_set())]
    pub isa: Isa,
    /// Threads per rank [default: the rank's share of the cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Batch that the planner assumes [default: 1 in conv-run, the whole batch in conv-bench]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub expected_batch: Option<usize>,
    /// Ignore mpirun or srun: each process does its own whole job, without MPI
    #[arg(long)]
    pub alone: bool,
}

/// An activation, and its slope or alpha with all the digits that were given.
#[derive(Clone, Copy)]
pub struct Curve {
    pub activation: Activation,
    /// The slope or alpha, or 0 if the activation has none.
    pub value: f64,
}

impl std::str::FromStr for Curve {
    type Err = conv_gemm::Error;

    fn from_str(text: &str) -> conv_gemm::Result<Curve> {
        let activation = text.parse()?;
        let default = match activation {
            Activation::LeakyRelu(value) | Activation::Elu(value) => value.to_string(),
            _ => String::new(),
        };
        let digits = text.split_once(':').map_or(&*default, |(_, digits)| digits);
        Ok(Curve {
            activation,
            value: digits.parse().unwrap_or(0.0),
        })
    }
}

impl SharedFlags {
    /// Applies every flag but the groups, which a suite gives for each layer.
    pub fn configure<X: Element, Y: Element>(
        &self,
        conv: Conv<X, Y>,
        default_batch: usize,
    ) -> Conv<X, Y> {
        let batch = self.expected_batch.unwrap_or(default_batch.max(1));
        let conv = conv
            .layout(self.layout)
            .padding_mode(self.pad_mode)
            .algorithm(self.algo)
            .expected_batch(batch);
        let conv = conv.precision(self.precision);
        // The best of this CPU is no limit for other ranks.
        let conv = if self.isa == Isa::best() {
            conv
        } else {
            conv.isa(self.isa)
        };
        let conv = if self.reproducible {
            conv.reproducible()
        } else {
            conv
        };
        let conv = if let Some(curve) = self.activation {
            conv.activation(curve.activation)
        } else {
            conv
        };
        let conv = if self.transposed {
            conv.transposed()
        } else {
            conv
        };
        if self.strict { conv.strict() } else { conv }
    }

    /// Gives a configured layer the digits that f32 lacks.
    pub fn refine(&self, conv: Conv<f64>) -> Conv<f64> {
        if let Some(Curve { activation, value }) = self.activation {
            conv.activation_f64(activation, value)
        } else {
            conv
        }
    }

    /// Says that a host has CPUs to spare, unless the user asked for no more threads than this rank
    /// can run.
    pub fn hint_at_binding(&self, idle_cpus: usize) {
        let own_cpus = crate::cores::own_cpus().iter().sum::<u32>();
        if idle_cpus > 0
            && self
                .threads
                .is_none_or(|threads| u32::from(threads) > own_cpus)
        {
            super::tell(format_args!(
                "hint: the ranks are bound so that a host leaves {idle_cpus} of its CPUs idle; \
                 pass `--bind-to none` to mpirun, or `--cpus-per-task` to srun"
            ));
        }
    }
}

pub fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse()
        .map(NonZeroUsize::get)
        .map_err(|_| "expected a whole number of 1 or more")
}

pub fn whole(text: &str) -> Result<usize, &'static str> {
    text.parse()
        .map_err(|_| "expected a whole number of 0 or more")
}

/// Parses the values by their printed names, which `--help` then lists.
fn one_of<T>(values: impl IntoIterator<Item = T>) -> impl TypedValueParser<Value = T>
where
    T: Display
        + std::str::FromStr<Err: std::error::Error + Send + Sync>
        + Clone
        + Send
        + Sync
        + 'static,
{
    PossibleValuesParser::new(values.into_iter().map(|value| value.to_string()))
        .try_map(|name| name.parse::<T>())
}

fn instruction_set() -> impl TypedValueParser<Value = Isa> {
    let names = std::iter::once("auto".to_owned()).chain(Isa::ALL.iter().map(Isa::to_string));
    PossibleValuesParser::new(names).try_map(|name| {
        let isa = Isa::ALL
            .iter()
            .copied()
            .find(|isa| isa.to_string() == name)
            .unwrap_or_else(Isa::best);
        isa.is_available()
            .then_some(isa)
            .ok_or_else(|| format!("this CPU lacks it; its highest is {}", Isa::best()))
    })
}
