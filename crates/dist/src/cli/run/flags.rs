//! The command line of `conv-run`.

use std::path::PathBuf;
use std::str::FromStr;

use conv_gemm::{Conv, Element, Padding};

use crate::cli::flags::{SharedFlags, positive, whole};

const EXAMPLES: &str = "\
Examples:
  conv-run --input image.npy --weight filter.npy --output blurred.npy --pad same
  conv-run --input x.npy --weight w.npy --output y.npy --pad same-upper --bias b.npy --relu
  conv-run --input x.npy --weight w.npy --output y.npy --transposed --stride 2 --layout nhwc
  conv-run --input xq.npy --weight wq.npy --output yq.npy --input-zero-point 128 \\
           --input-scale 0.02 --weight-scale scales.npy --output-scale 0.1";

/// Convolves NumPy files over 1 to 3 axes, as ONNX's Conv, ConvTranspose, ConvInteger and
/// QLinearConv do
#[derive(clap::Parser)]
#[command(name = "conv-run", version, after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Flags {
    /// The batch: floats or integers; one image may lack the batch axis
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// K x C/G x kernel in either layout, or C x K/G x kernel when transposed; or a bare 1-D or 2-D
    /// filter
    #[arg(long, value_name = "FILE")]
    pub weight: PathBuf,
    /// Written only once the result is whole
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// One value for each output channel
    #[arg(long, value_name = "FILE")]
    pub bias: Option<PathBuf>,
    /// Of the output's shape and type; added after the bias, and before the activation and the
    /// clamp
    #[arg(long, value_name = "FILE")]
    pub residual: Option<PathBuf>,
    /// Add the residual after the activation and the clamp instead
    #[arg(long)]
    residual_last: bool,
    /// One number, or one per axis: 2,1
    #[arg(long, default_value = "1", value_delimiter = ',', value_parser = positive, action = clap::ArgAction::Set)]
    stride: Vec<usize>,
    /// One number, or one per axis
    #[arg(long, default_value = "1", value_delimiter = ',', value_parser = positive, action = clap::ArgAction::Set)]
    dilation: Vec<usize>,
    /// One number; one per axis; all beginnings, then all ends; same-upper (or same), same-lower or
    /// valid
    #[arg(long, default_value = "valid", value_parser = padding, allow_hyphen_values = true)]
    pad: Padding,
    /// Extra outputs at the end of a transposed layer: one number, or one per axis
    #[arg(long, default_value = "0", value_delimiter = ',', value_parser = whole, action = clap::ArgAction::Set)]
    output_padding: Vec<usize>,
    /// Clamp the output at 0
    #[arg(long, conflicts_with = "clamp")]
    relu: bool,
    /// Clamp the output, in real values also when it is quantized
    #[arg(long, value_name = "LO,HI", value_parser = bounds, allow_hyphen_values = true)]
    clamp: Option<[f64; 2]>,
    /// Arithmetic and output of a float layer [default: f64 for float64 and for integers past 16
    /// bits]
    #[arg(long, value_enum)]
    pub dtype: Option<Precision>,
    /// Under MPI: all ranks see the same files, and each reads and writes its own part
    #[arg(long)]
    pub shared_files: bool,
    #[command(flatten)]
    pub quantization: QuantizationFlags,
    #[command(flatten)]
    pub shared: SharedFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Precision {
    F32,
    F64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For input and weights of uint8 or int8")]
pub struct QuantizationFlags {
    /// The input that stands for 0, and for padding [default: 0]
    #[arg(long, value_name = "Z")]
    pub input_zero_point: Option<i32>,
    /// One value, or a file with one for each output channel [default: 0]
    #[arg(long, value_name = "Z|FILE", value_parser = per_channel::<i32>)]
    pub weight_zero_point: Option<PerChannel<i32>>,
    /// The output that stands for 0 [default: 0]
    #[arg(long, value_name = "Z")]
    pub output_zero_point: Option<i32>,
    /// The residual that stands for 0 [default: 0]
    #[arg(long, value_name = "Z")]
    pub residual_zero_point: Option<i32>,
    /// With --weight-scale, makes the output float32 instead of int32 sums
    #[arg(long, value_name = "S")]
    pub input_scale: Option<f32>,
    /// One value, or a file with one for each output channel
    #[arg(long, value_name = "S|FILE", value_parser = per_channel::<f32>)]
    pub weight_scale: Option<PerChannel<f32>>,
    /// With the other two scales, requantizes the output to the input's type
    #[arg(long, value_name = "S")]
    pub output_scale: Option<f32>,
    /// The scale of a quantized residual
    #[arg(long, value_name = "S")]
    pub residual_scale: Option<f32>,
}

#[derive(Clone)]
pub enum PerChannel<T> {
    Same(T),
    File(PathBuf),
}

/// Whatever reads as a number is meant as one.
fn per_channel<T: FromStr>(text: &str) -> Result<PerChannel<T>, T::Err> {
    if text.parse::<f64>().is_ok() {
        text.parse().map(PerChannel::Same)
    } else {
        Ok(PerChannel::File(text.into()))
    }
}

fn padding(text: &str) -> Result<Padding, &'static str> {
    match text {
        "same" | "same-upper" => Ok(Padding::SameUpper),
        "same-lower" => Ok(Padding::SameLower),
        "valid" => Ok(0.into()),
        _ => text
            .split(',')
            .map(str::parse)
            .collect::<Result<Vec<usize>, _>>()
            .map(Padding::from)
            .map_err(
                |_| "expected whole numbers like 1,2, or same, same-upper, same-lower or valid",
            ),
    }
}

fn bounds(text: &str) -> Result<[f64; 2], &'static str> {
    let parse = |(low, high): (&str, &str)| Some([low.parse().ok()?, high.parse().ok()?]);
    text.split_once(',')
        .and_then(parse)
        .ok_or("expected two numbers like 0,6 or -inf,1")
}

impl Flags {
    /// Applies the flags that mean the same for every element type.
    pub fn configure<X: Element, Y: Element>(&self, conv: Conv<X, Y>) -> Conv<X, Y> {
        let expected_batch_without_flag = 1;
        let conv = self
            .shared
            .configure(conv, expected_batch_without_flag)
            .groups(self.shared.groups)
            .stride(&self.stride[..])
            .dilation(&self.dilation[..])
            .padding(self.pad.clone())
            .output_padding(&self.output_padding[..]);
        let conv = if self.residual_last {
            conv.residual_last()
        } else {
            conv
        };
        match self.clamp {
            Some([low, high]) => conv.clamp(low as f32, high as f32),
            None if self.relu => conv.relu(),
            None => conv,
        }
    }

    /// Configures a layer in f64, whose clamp and activation get all the digits that were given.
    pub fn configure_f64(&self, conv: Conv<f64>) -> Conv<f64> {
        let conv = self.shared.refine(self.configure(conv));
        if let Some([low, high]) = self.clamp {
            conv.clamp_f64(low, high)
        } else {
            conv
        }
    }

    /// The first flag that would have no effect, or that lacks its partner, with what it needs.
    pub fn unmet_need(&self, integers: bool) -> Option<UnmetNeed> {
        let condition = |name, holds| Condition { name, holds };
        let given = &self.quantization;
        let input_scale = condition("--input-scale", given.input_scale.is_some());
        let weight_scale = condition("--weight-scale", given.weight_scale.is_some());
        let output_scale = condition("--output-scale", given.output_scale.is_some());
        let residual_scale = condition("--residual-scale", given.residual_scale.is_some());
        let both_scales = condition("--input-scale and --weight-scale", input_scale.holds);
        let residual = condition("--residual", self.residual.is_some());
        let integers = condition("uint8 or int8 input and weights, without --dtype", integers);
        // The first condition of each pair needs the second.
        let needs = [
            (
                condition("--input-zero-point", given.input_zero_point.is_some()),
                integers,
            ),
            (
                condition("--weight-zero-point", given.weight_zero_point.is_some()),
                integers,
            ),
            (input_scale, integers),
            (weight_scale, integers),
            (output_scale, integers),
            (input_scale, weight_scale),
            (weight_scale, input_scale),
            (output_scale, both_scales),
            (
                condition("--output-zero-point", given.output_zero_point.is_some()),
                output_scale,
            ),
            (condition("--residual-last", self.residual_last), residual),
            (
                condition(
                    "--activation on integers",
                    integers.holds && self.shared.activation.is_some(),
                ),
                both_scales,
            ),
            (residual_scale, residual),
            (residual_scale, output_scale),
            (
                condition("--residual-zero-point", given.residual_zero_point.is_some()),
                residual_scale,
            ),
            (
                condition(
                    "--residual with --output-scale",
                    residual.holds && output_scale.holds,
                ),
                residual_scale,
            ),
        ];
        let (flag, need) = needs
            .into_iter()
            .find(|(flag, need)| flag.holds && !need.holds)?;
        Some(UnmetNeed {
            flag: flag.name,
            need: need.name,
        })
    }
}

/// A flag that was given without something that it needs.
pub struct UnmetNeed {
    pub flag: &'static str,
    pub need: &'static str,
}

/// Something that may be true of a command line, under the name that an error gives it.
#[derive(Clone, Copy)]
struct Condition {
    name: &'static str,
    holds: bool,
}
