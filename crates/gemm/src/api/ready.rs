//! A plan without its element types, which keeps the engine out of its users' builds.

use std::sync::Arc;

use conv_pack::cpu::{Counts, MAX_LANES};
use conv_pack::{Bytes, Format, Isa, Layout, Result, Strides, checked_product, ensure};

use super::run::{Channels, Run};
use crate::exec::gaps::Gaps;
use crate::exec::input::Input;
use crate::exec::schedule::{Schedule, Tensors};
use crate::exec::workspace::Workspace;
use crate::kernel::epilogue::Epilogue;
use crate::kernel::region::Residual;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::ImageShape;
use crate::layer::description::Layer;
use crate::layer::filters::Magnitudes;
use crate::layer::originals::repeated;
use crate::layer::packings::Packings;
use crate::layer::quantization::Quantization;
use crate::layer::stage::OutputStage;
use crate::planner;

/// All that does not depend on the input's quantization.
#[derive(Debug)]
pub struct Ready {
    formats: [Format; 2],
    pub layout: Layout,
    pub input: ImageShape,
    pub output: ImageShape,
    /// See [`Checked::folds`](crate::layer::check::Checked::folds).
    folds: usize,
    pub isa: Isa,
    pub algorithm: Algorithm,
    pub name: String,
    pub counts: Counts,
    pub schedule: Schedule,
    stage: OutputStage,
    magnitudes: Vec<Arc<Magnitudes>>,
}

/// All that does.
#[derive(Debug)]
pub struct Numbers {
    epilogue: Epilogue,
    input: Bytes,
}

impl Numbers {
    fn new(mut epilogue: Epilogue, folds: usize, input: Bytes) -> Result<Numbers> {
        for table in
            [&mut epilogue.bias, &mut epilogue.scale].into_iter().filter(|table| folds > 1 && !table.is_empty())
        {
            *table = repeated(&table[..table.len() - MAX_LANES], folds, MAX_LANES)?;
        }
        Ok(Numbers { epilogue, input })
    }
}

impl Ready {
    /// Checks, chooses and packs. With a `name`, only that variant is chosen.
    pub fn new(
        layer: &Layer,
        packings: &Packings,
        formats: [Format; 2],
        input_size: &[usize],
        name: Option<&str>,
    ) -> Result<(Ready, Numbers)> {
        let checked = layer.check(packings, formats[0], input_size)?;
        let magnitudes = checked.magnitudes()?;
        let epilogue = layer.stage.epilogue(formats, checked.output.channels, layer.input, &magnitudes)?;
        let choice = planner::choose(layer, &checked, name)?;
        let runners = choice.parts.iter().map(|part| choice.candidate.prepare(part)).collect::<Result<_>>()?;
        let gaps = if layer.transposed { Gaps::of(&checked.whole) } else { None };
        let ready = Ready {
            formats,
            layout: layer.layout,
            input: checked.input.clone(),
            output: checked.output.clone(),
            folds: checked.folds,
            isa: checked.whole.cpu.isa(),
            algorithm: choice.candidate.algorithm(),
            name: choice.name(),
            counts: choice.counts,
            schedule: Schedule::new(runners, gaps, choice.cycles / layer.expected_batch as f64),
            stage: layer.stage.clone(),
            magnitudes,
        };
        Ok((ready, Numbers::new(epilogue, checked.folds, layer.input.bytes(formats[0]))?))
    }

    pub fn numbers(&self, input: Quantization) -> Result<Numbers> {
        let epilogue = self.stage.epilogue(self.formats, self.output.channels, input, &self.magnitudes)?;
        Numbers::new(epilogue, self.folds, input.bytes(self.formats[0]))
    }

    /// The images in an input of `len` elements.
    pub fn batch(&self, len: usize, channels: usize) -> Result<usize> {
        let (size, image) = (&self.input.size, channels * self.input.pixels());
        ensure!(
            len.is_multiple_of(image),
            "the input has {len} elements, not a whole number of images of {image} ({channels} channels of {size:?})"
        );
        Ok(len / image)
    }

    /// Runs on tensors whose elements have been cast to bytes.
    pub fn run(&self, numbers: &Numbers, run: Run<'_, u8, u8>, workspace: &mut Workspace) -> Result<()> {
        let [input_bytes, output_bytes] = self.formats.map(|format| format.bytes());
        let from = check_channels(run.input_channels, "input", &self.input)?;
        let to = check_channels(run.output_channels, "output", &self.output)?;
        let batch = self.batch(run.input.len() / input_bytes, from.total)?;
        let like_output = |what: &str, bytes: &[u8], channels: usize| {
            let (len, pixels) = (bytes.len() / output_bytes, self.output.pixels());
            ensure!(
                batch.checked_mul(channels * pixels) == Some(len),
                "the {what} has {len} elements, but its shape must be {:?}",
                self.layout.shape(batch, channels, &self.output.size)
            );
            let layout = if self.folds > 1 { Layout::Nhwc } else { self.layout };
            Ok(Strides::dense(layout, channels * self.folds, pixels / self.folds))
        };
        let strides = like_output("output", run.output, to.total)?;
        let residual = match run.residual {
            Residual::None => Residual::None,
            Residual::Output => Residual::Output,
            Residual::Other(other) => Residual::Other((other, like_output("residual", other, self.output.channels)?)),
        };
        if batch == 0 {
            return Ok(());
        }
        let output = (&mut run.output[to.first * self.folds * strides.channel * output_bytes..], strides);
        let strides = Strides::dense(self.layout, from.total, self.input.pixels());
        let input =
            Input { data: &run.input[from.first * strides.channel * input_bytes..], strides, bytes: numbers.input };
        self.schedule.run(&numbers.epilogue, Tensors { batch, input, output, residual }, workspace)
    }
}

fn check_channels(channels: Option<Channels>, what: &str, shape: &ImageShape) -> Result<Channels> {
    let (Channels { first, total }, own) =
        (channels.unwrap_or(Channels { first: 0, total: shape.channels }), shape.channels);
    ensure!(own <= total && first <= total - own, "{own} {what} channels from {first} on do not fit in {total}");
    checked_product("an image", &[total, shape.pixels()])?;
    Ok(Channels { first, total })
}
