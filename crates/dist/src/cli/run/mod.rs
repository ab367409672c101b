//! `conv-run`: convolves NumPy files.

#[cfg(unix)]
mod access;
#[cfg(unix)]
mod access_list;
mod budget;
mod cutting;
mod destination;
mod draft;
mod flags;
mod header;
mod npy;
#[cfg(feature = "mpi")]
mod own_part;
mod shapes;
#[cfg(feature = "mpi")]
mod shared_files;
mod stream;

use anyhow::{Result, bail, ensure};
use conv_gemm::{Byte, Conv, Quantization, f16};

use super::{Command, Engine, SharedFlags};
use crate::aligned::Aligned;
use crate::shape::elements;
pub use budget::Budget;
use destination::Destination;
pub use flags::Flags;
use flags::{PerChannel, Precision, UnmetNeed};
pub use header::Stored;
use npy::Array;
use shapes::Shapes;
#[cfg(feature = "mpi")]
pub use shared_files::SharedFiles;
use stream::{Sources, Stream};

impl Command for Flags {
    const SPARES_THREADS: bool = true;

    fn shared(&self) -> &SharedFlags {
        &self.shared
    }

    fn execute(&self, engine: &Engine) -> Result<()> {
        let input = Array::open("--input", &self.input)?;
        let weight = Array::open("--weight", &self.weight)?;
        let precision = self.dtype.unwrap_or(input.precision()?);
        let integers = input.is_byte() && weight.is_byte() && self.dtype.is_none();
        if let Some(UnmetNeed { flag, need }) = self.unmet_need(integers) {
            bail!("{flag} needs {need}");
        }
        let shapes = Shapes::new(&input, &weight, &self.shared)?;
        let destination = Destination::new(&self.output, self.shared_files && engine.ranks() > 1)?;
        let task = Task {
            flags: self,
            engine,
            input,
            shapes,
            destination,
        };
        match precision {
            _ if integers => task.integers(weight),
            Precision::F32 => task.floats(weight),
            Precision::F64 => task.doubles(weight),
        }
    }
}

/// An input whose shape suits the weights, on its way to the output.
struct Task<'a> {
    flags: &'a Flags,
    engine: &'a Engine,
    input: Array,
    shapes: Shapes,
    destination: Destination,
}

impl Task<'_> {
    fn bias(&self) -> Result<Option<Array>> {
        self.flags
            .bias
            .as_ref()
            .map(|path| Array::open("--bias", path)?.vector())
            .transpose()
    }

    fn floats(self, weight: Array) -> Result<()> {
        let mut conv = Conv::new(&weight.floats()?[..], &self.shapes.weight);
        if let Some(bias) = self.bias()? {
            conv = conv.bias(&bias.floats()?);
        }
        let stays_half = self.input.dtype == "float16" && self.flags.dtype.is_none();
        if stays_half {
            self.convolve(conv.activations::<f16>())
        } else {
            self.convolve(conv)
        }
    }

    fn doubles(self, weight: Array) -> Result<()> {
        let mut conv = Conv::from_f64(&weight.values()?, &self.shapes.weight);
        if let Some(bias) = self.bias()? {
            conv = conv.bias_f64(&bias.values()?);
        }
        let conv = self.flags.configure_f64(conv);
        self.write_output(&conv)
    }

    fn integers(self, weight: Array) -> Result<()> {
        let conv = if weight.dtype == "int8" {
            Conv::new(&weight.values::<i8>()?[..], &self.shapes.weight)
        } else {
            Conv::new(&weight.values::<u8>()?[..], &self.shapes.weight)
        };
        if self.input.dtype == "int8" {
            self.quantized(conv.signed_input())
        } else {
            self.quantized(conv)
        }
    }

    fn quantized<X: Byte + Stored>(self, conv: Conv<X, i32>) -> Result<()> {
        let flags = &self.flags.quantization;
        let quantization =
            |scale, zero_point: Option<i32>| Quantization::new(scale, zero_point.unwrap_or(0));
        let mut conv = conv.input_quantization(quantization(
            flags.input_scale.unwrap_or(1.0),
            flags.input_zero_point,
        ));
        if let Some(zero_points) = &flags.weight_zero_point {
            conv = conv.weight_zero_points(&per_channel(
                "--weight-zero-point",
                zero_points,
                Array::integers,
            )?);
        }
        if let Some(scales) = &flags.weight_scale {
            conv = conv.weight_scales(&per_channel("--weight-scale", scales, Array::scales)?);
        }
        conv = match self.bias()? {
            None => conv,
            Some(bias) if !bias.is_float() => conv.integer_bias(&bias.integers()?),
            Some(bias) if flags.input_scale.is_some() => conv.bias(&bias.floats()?),
            Some(bias) => {
                return bias.wrong_type("int32 or int64, or else --input-scale and --weight-scale");
            }
        };
        match (flags.input_scale, flags.output_scale) {
            (_, Some(scale)) => {
                let output = quantization(scale, flags.output_zero_point);
                let residual = flags
                    .residual_scale
                    .map(|scale| quantization(scale, flags.residual_zero_point));
                self.convolve(
                    conv.requantize(output)
                        .residual_quantization(residual.unwrap_or(output)),
                )
            }
            (Some(_), None) => self.convolve(conv.dequantize()),
            (None, None) => self.convolve(conv),
        }
    }

    fn convolve<X: Stored, Y: Stored>(self, conv: Conv<X, Y>) -> Result<()> {
        let conv = self.flags.configure(conv);
        self.write_output(&conv)
    }

    fn write_output<X: Stored, Y: Stored>(self, conv: &Conv<X, Y>) -> Result<()> {
        let (plan, job) = self.engine.plan(conv, &self.shapes.size)?;
        let batch = self.shapes.batch;
        let shape = self.shapes.of_output_file(plan.output_shape(batch));
        let residual = self
            .flags
            .residual
            .as_ref()
            .map(|path| Array::open("--residual", path))
            .transpose()?;
        if let Some(
            residual @ Array {
                label,
                shape: found,
                ..
            },
        ) = &residual
        {
            ensure!(
                *found == shape,
                "{label} has shape {found:?}; expected the output's, {shape:?}"
            );
            residual.check_residual(Y::TYPE)?;
        }
        let header = header::of_array(Y::TYPE, &shape);
        let writer = self.destination.begin(
            header.len(),
            elements(&[batch, plan.output_len(), size_of::<Y>()]),
        )?;
        let sources = Sources {
            input: self.input,
            residual,
        };
        let depth = elements(&self.shapes.weight[1..]);
        #[cfg(feature = "mpi")]
        if let Some(run) = job.run_on_shared_files.filter(|_| self.flags.shared_files) {
            run(&SharedFiles::new(
                &sources,
                &self.destination,
                header.len(),
                batch,
                depth,
            )?)?;
            return self.destination.commit(&header);
        }
        let mut sources = sources.seekable(self.destination.folder())?;
        let budget = self.engine.budget(&plan);
        let whole = [plan.whole_images(0..batch)];
        let stream = Stream {
            slabs: cutting::cut(
                &plan,
                &whole,
                &self.engine.threads(),
                depth,
                budget.slab_bytes,
            )?,
            budget,
            sources: &mut sources,
            writer,
            shows_progress: true,
        };
        stream.run(&|bytes| self.engine.tensor(bytes), &mut |operands| {
            (job.run)(operands.cast()).map(drop)
        })?;
        sources
            .arrays()
            .filter(|array| array.has_overflowed)
            .for_each(Array::note_overflow);
        self.destination.commit(&header)
    }
}

fn per_channel<T: Copy>(
    flag: &str,
    given: &PerChannel<T>,
    read: fn(Array) -> Result<Aligned<T>>,
) -> Result<Vec<T>> {
    Ok(match given {
        PerChannel::Same(value) => vec![*value],
        PerChannel::File(path) => read(Array::open(flag, path)?.vector()?)?.to_vec(),
    })
}
