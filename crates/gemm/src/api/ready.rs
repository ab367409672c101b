//! A plan without its element types, which keeps the engine out of its users' builds.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::{Bytes, Isa, Layout, Result, Strides, checked_product, ensure};

use super::run::{Channels, RunBytes};
use crate::algo::counts::Counts;
use crate::exec::gaps::Gaps;
use crate::exec::input::Input;
use crate::exec::schedule::{Schedule, Tensors};
use crate::exec::workspace::Workspace;
use crate::kernel::finish::{Epilogue, Residual};
use crate::layer::algorithm::Algorithm;
use crate::layer::check::ImageShape;
use crate::layer::description::Layer;
use crate::layer::filters::{Magnitudes, Planning};
use crate::layer::quantization::Quantization;
use crate::layer::stage::{Formats, OutputStage};
use crate::planner;

/// The part of a plan that does not depend on the input's quantization.
#[derive(Clone, Debug)]
pub struct Ready {
    pub formats: Formats,
    pub layout: Layout,
    pub input: ImageShape,
    pub output: ImageShape,
    /// The pixels of the input and of the output that lie before the region, if one is computed in
    /// place.
    skipped_input: usize,
    skipped_output: usize,
    pub isa: Isa,
    pub algorithm: Algorithm,
    pub name: String,
    pub counts: Counts,
    pub exact_products: f64,
    pub schedule: Arc<Schedule>,
    stage: OutputStage,
    magnitudes: Vec<Arc<Magnitudes>>,
}

/// The part of a plan that depends on the input's quantization.
#[derive(Debug)]
pub struct Numbers {
    epilogue: Epilogue,
    input: Bytes,
}

/// The plan for a box of the output.
pub struct Cropped {
    pub ready: Ready,
    /// The box of the input that it reads.
    pub inputs: Vec<Range<usize>>,
}

impl Ready {
    /// Checks, chooses and packs. With a `name`, only that variant is chosen.
    pub fn new(
        layer: &Layer,
        planning: Planning<'_>,
        formats: Formats,
        input_size: &[usize],
        name: Option<&str>,
    ) -> Result<(Ready, Numbers)> {
        let checked = layer.check(planning, formats.input, input_size)?;
        let magnitudes = checked.magnitudes()?;
        let epilogue =
            layer
                .stage
                .epilogue(formats, checked.output.channels, layer.input, &magnitudes)?;
        let choice = planner::choose(layer, &checked, name)?;
        let runners = choice
            .parts
            .iter()
            .map(|part| choice.candidate.prepare(part))
            .collect::<Result<_>>()?;
        let parts = if layer.transposed {
            choice.parts.iter().map(|part| part.problem).collect()
        } else {
            vec![checked.whole]
        };
        let gaps = if layer.transposed {
            Gaps::of(&checked.whole)
        } else {
            None
        };
        let ready = Ready {
            formats,
            layout: layer.layout,
            input: checked.input.clone(),
            output: checked.output.clone(),
            skipped_input: 0,
            skipped_output: 0,
            isa: checked.whole.cpu.isa(),
            algorithm: choice.candidate.algorithm(),
            name: choice.name(),
            counts: choice.counts,
            exact_products: if checked.whole.cpu.has_doubles() {
                choice.exact_products()
            } else {
                0.0
            },
            schedule: Arc::new(Schedule::new(
                runners,
                parts,
                gaps,
                choice.cycles / layer.expected_batch as f64,
            )),
            stage: layer.stage.clone(),
            magnitudes,
        };
        Ok((
            ready,
            Numbers {
                epilogue,
                input: layer.input.bytes(formats.input),
            },
        ))
    }

    pub fn numbers(&self, input: Quantization) -> Result<Numbers> {
        let epilogue =
            self.stage
                .epilogue(self.formats, self.output.channels, input, &self.magnitudes)?;
        Ok(Numbers {
            epilogue,
            input: input.bytes(self.formats.input),
        })
    }

    /// The step between two cheap cuts, along each spatial axis that the layer has.
    pub fn cut_steps(&self) -> Vec<usize> {
        self.schedule.cut_steps()[3 - self.output.size.len()..].to_vec()
    }

    /// Fails unless the ranges are a box of the output.
    pub fn check_box(&self, outputs: &[Range<usize>]) -> Result<()> {
        let size = &self.output.size;
        let fits = |(range, size): (&Range<usize>, &usize)| !range.is_empty() && range.end <= *size;
        ensure!(
            outputs.len() == size.len() && outputs.iter().zip(size).all(fits),
            "the region {outputs:?} needs one range for each axis, that is not empty and lies in \
             the output of {size:?}"
        );
        Ok(())
    }

    /// The plan for a box of the output. The tensors keep their shapes.
    fn cropped(&self, outputs: &[Range<usize>], may_wrap: bool) -> Result<Cropped> {
        self.check_box(outputs)?;
        let unused = 3 - outputs.len();
        let outputs = std::array::from_fn(|axis| {
            axis.checked_sub(unused)
                .map_or(0..1, |axis| outputs[axis].clone())
        });
        let (schedule, inputs) = self.schedule.cropped(&outputs, may_wrap);
        let ready = Ready {
            schedule: Arc::new(schedule),
            ..self.clone()
        };
        Ok(Cropped {
            ready,
            inputs: inputs[unused..].to_vec(),
        })
    }

    /// The plan for tensors that hold just a box of the output, and the box of the input that comes
    /// with it.
    pub fn region(&self, outputs: &[Range<usize>]) -> Result<Cropped> {
        let Cropped { mut ready, inputs } = self.cropped(outputs, true)?;
        ready.input.size = inputs.iter().map(Range::len).collect();
        ready.output.size = outputs.iter().map(Range::len).collect();
        Ok(Cropped { ready, inputs })
    }

    /// The plan for some positions along the first axis of one image, within its whole tensors.
    pub fn region_in_place(&self, positions: Range<usize>) -> Result<Ready> {
        let mut outputs: Vec<_> = self.output.size.iter().map(|&size| 0..size).collect();
        outputs[0] = positions;
        let Cropped { mut ready, inputs } = self.cropped(&outputs, false)?;
        ready.skipped_input = inputs[0].start * (self.input.pixels() / self.input.size[0]);
        ready.skipped_output = outputs[0].start * (self.output.pixels() / self.output.size[0]);
        Ok(ready)
    }

    /// The images in an input of `len` elements.
    pub fn batch(&self, len: usize, channels: usize) -> Result<usize> {
        let size = &self.input.size;
        let image = channels * self.input.pixels();
        ensure!(
            len.is_multiple_of(image),
            "the input has {len} elements, not a whole number of images of {image} ({channels} \
             channels of {size:?})"
        );
        Ok(len / image)
    }

    /// Runs on tensors whose elements have been cast to bytes.
    pub fn run(
        &self,
        numbers: &Numbers,
        run: RunBytes<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let input_bytes = self.formats.input.bytes();
        let output_bytes = self.formats.output.bytes();
        let from = check_channels(run.input_channels, "input", &self.input)?;
        let to = check_channels(run.output_channels, "output", &self.output)?;
        let batch = self.batch(run.input.len() / input_bytes, from.total)?;
        let like_output = |what: &str, bytes: usize, channels: usize| {
            let len = bytes / output_bytes;
            let pixels = self.output.pixels();
            ensure!(
                batch.checked_mul(channels * pixels) == Some(len),
                "the {what} has {len} elements, but its shape must be {:?}",
                self.layout.shape(batch, channels, &self.output.size)
            );
            Ok(Strides::dense(self.layout, channels, pixels))
        };
        let strides = like_output("output", run.output.bytes(), to.total)?;
        let residual = match run.residual {
            Residual::None => Residual::None,
            Residual::Output => Residual::Output,
            Residual::Other(other) => {
                let strides = like_output("residual", other.len(), self.output.channels)?;
                Residual::Other((
                    &other[strides.at(0, self.skipped_output, 0) * output_bytes..],
                    strides,
                ))
            }
        };
        if batch == 0 {
            return Ok(());
        }
        let output = (
            run.output
                .from(strides.at(0, self.skipped_output, to.first) * output_bytes),
            strides,
        );
        let strides = Strides::dense(self.layout, from.total, self.input.pixels());
        let data = &run.input[strides.at(0, self.skipped_input, from.first) * input_bytes..];
        let tensors = Tensors {
            batch,
            input: Input {
                data,
                strides,
                bytes: numbers.input,
            },
            output,
            residual,
        };
        self.schedule.run(&numbers.epilogue, tensors, workspace)
    }
}

fn check_channels(channels: Option<Channels>, what: &str, shape: &ImageShape) -> Result<Channels> {
    let Channels { first, total } = channels.unwrap_or(Channels {
        first: 0,
        total: shape.channels,
    });
    let own = shape.channels;
    ensure!(
        own <= total && first <= total - own,
        "{own} {what} channels from {first} on do not fit in {total}"
    );
    checked_product("an image", &[total, shape.pixels()])?;
    Ok(Channels { first, total })
}
