//! Turns a layer's bias, scales and clamp into the tables that finishing reads.

use std::sync::Arc;

use conv_pack::cpu::{MAX_LANES, Scalar};
use conv_pack::{Element, Format, Result, ensure, zeros};

use super::filters::Magnitudes;
use super::quantization::{Quantization, check_scale};
use crate::kernel::finish::{Activation, Epilogue, Finishing, Limits, Stages, as_written};

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Bias {
    Real(Vec<f32>),
    Integer(Vec<i32>),
    /// The bits of f64, which no format rounds.
    Double(Vec<u64>),
}

/// The element types of a layer's tensors.
#[derive(Clone, Copy, Debug)]
pub struct Formats {
    pub input: Format,
    pub output: Format,
}

impl Formats {
    pub fn of<X: Element, Y: Element>() -> Formats {
        Formats {
            input: X::FORMAT,
            output: Y::FORMAT,
        }
    }
}

/// What the user asked to be done to the sums.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct OutputStage {
    pub bias: Option<Bias>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "read_clamp"))]
    pub clamp: [f32; 2],
    pub weight_scales: Vec<f32>,
    pub output: Quantization,
    pub residual: Option<Quantization>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub activation: Option<Activation>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub residual_last: bool,
    /// In a layer of f64, the bounds that replace `clamp`.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub double_clamp: Option<[f64; 2]>,
    /// In a layer of f64, the slope or alpha of the activation.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub double_parameter: Option<f64>,
    /// The slopes of a PReLU, which take the place of the activation.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub slopes: Option<Vec<f64>>,
}

/// JSON has no infinities, and writes an open bound as `null`.
#[cfg(feature = "serde")]
fn read_clamp<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<[f32; 2], D::Error> {
    use serde::Deserialize;

    /// Being untagged, it takes a bare number also in formats that spell `Some` out.
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Bound {
        Number(Option<f32>),
    }
    if !deserializer.is_human_readable() {
        return Deserialize::deserialize(deserializer);
    }
    let [Bound::Number(low), Bound::Number(high)] = Deserialize::deserialize(deserializer)?;
    Ok([
        low.unwrap_or(f32::NEG_INFINITY),
        high.unwrap_or(f32::INFINITY),
    ])
}

impl Default for OutputStage {
    fn default() -> OutputStage {
        let clamp = [f32::NEG_INFINITY, f32::INFINITY];
        OutputStage {
            bias: None,
            clamp,
            weight_scales: vec![1.0],
            output: Quantization::default(),
            residual: None,
            activation: None,
            residual_last: false,
            double_clamp: None,
            double_parameter: None,
            slopes: None,
        }
    }
}

fn set<T: bytemuck::Pod>(table: &mut [u8], channel: usize, word: T) {
    table[channel * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&word));
}

fn set_real(table: &mut [u8], channel: usize, value: f64, finishing: Finishing) {
    if finishing == Finishing::F64 {
        set(table, channel, value)
    } else {
        set(table, channel, value as f32)
    }
}

fn slope_table(slopes: &[f64], channels: usize, finishing: Finishing) -> Result<Vec<u8>> {
    let count = slopes.len();
    ensure!(
        [1, channels].contains(&count),
        "{count} slopes: give 1, or {channels} for the output channels"
    );
    ensure!(
        finishing != Finishing::I32,
        "slopes need real values, not i32 sums: give the layer its scales"
    );
    let mut table = zeros((channels + MAX_LANES) * finishing.word_bytes())?;
    for (channel, &slope) in slopes.iter().cycle().take(channels).enumerate() {
        ensure!(
            (slope as f32).is_finite(),
            "the slope {slope} of output channel {channel} must be finite in f32"
        );
        set_real(&mut table, channel, slope, finishing);
    }
    Ok(table)
}

impl OutputStage {
    /// Checks the stage, and works it out for one quantization of the input. `magnitudes` are those
    /// of each part of an integer layer.
    pub fn epilogue(
        &self,
        formats: Formats,
        channels: usize,
        input: Quantization,
        magnitudes: &[Arc<Magnitudes>],
    ) -> Result<Epilogue> {
        let written = self.double_clamp.unwrap_or(self.clamp.map(as_written));
        ensure!(
            written[0] <= written[1],
            "the clamp from {} to {} is empty",
            written[0],
            written[1]
        );
        let [low, high] = self.clamp;
        let given = match &self.bias {
            Some(Bias::Real(bias)) => bias.len(),
            Some(Bias::Integer(bias)) => bias.len(),
            Some(Bias::Double(bias)) => bias.len(),
            None => channels,
        };
        ensure!(
            given == channels,
            "the bias has {given} values, but there are {channels} output channels"
        );

        let integer = formats.input.bytes() == 1;
        let finishing = match formats.output {
            Format::F32 if integer => Finishing::Dequantize,
            Format::F64 => Finishing::F64,
            Format::F32 => Finishing::F32,
            Format::F16 => Finishing::F16,
            Format::Bf16 => Finishing::Bf16,
            Format::I32 => Finishing::I32,
            Format::U8 | Format::I8 => Finishing::Requantize,
        };
        let limits = match finishing {
            Finishing::Requantize => self.requantizing_limits(formats.output, self.clamp)?,
            Finishing::I32 => {
                ensure!(
                    low.ceil() <= high.floor(),
                    "the clamp from {low} to {high} holds no integer"
                );
                Limits::clamping(self.clamp.map(f64::from))
            }
            Finishing::F64 => Limits::clamping(written),
            _ => Limits::clamping(self.clamp.map(f64::from)),
        };
        let table_bytes = (channels + MAX_LANES) * finishing.word_bytes();
        let mut epilogue = Epilogue {
            finishing,
            limits,
            stages: self.stages(finishing, limits)?,
            bias: zeros(table_bytes)?,
            scale: zeros(if integer { table_bytes } else { 0 })?,
            slopes: self.slopes.as_ref().map_or(Ok(Vec::new()), |slopes| {
                slope_table(slopes, channels, finishing)
            })?,
        };
        if integer {
            input.check("the input", formats.input)?;
            self.fill_integer_terms(
                &mut epilogue,
                input.scale,
                input.bytes(formats.input).zero(),
                magnitudes,
            )?;
            return Ok(epilogue);
        }
        for channel in 0..channels {
            // Skipping a padded tap can change the sign of a zero sum. Adding a bias of +0, never
            // -0, hides that.
            let bias = match &self.bias {
                Some(Bias::Real(bias)) => f64::from(bias[channel]) + 0.0,
                Some(Bias::Double(bias)) => f64::from_bits(bias[channel]) + 0.0,
                Some(Bias::Integer(_)) | None => break,
            };
            set_real(&mut epilogue.bias, channel, bias, finishing);
        }
        Ok(epilogue)
    }

    fn stages(&self, finishing: Finishing, limits: Limits) -> Result<Stages> {
        if let Some(activation) = self.activation {
            activation.check()?;
            ensure!(
                self.double_parameter.is_none_or(f64::is_finite),
                "the activation {activation} needs a finite value"
            );
            ensure!(
                finishing != Finishing::I32,
                "the activation {activation} needs real values, not i32 sums: give the layer its \
                 scales"
            );
        }
        let parameter = self
            .double_parameter
            .map(Scalar::new)
            .or(self.activation.map(Activation::value));
        let unit = (finishing == Finishing::Requantize).then_some(self.output.scale);
        let before_residual = match unit {
            _ if !self.residual_last => None,
            None => Some(limits),
            // Only the sum with the residual is rounded, and has to fit a byte.
            Some(unit) => {
                let [low, high] = self.clamp.map(|bound| (bound / unit).into());
                Some(Limits {
                    low,
                    high,
                    ..limits
                })
            }
        };
        Ok(Stages {
            activation: self.activation,
            parameter: parameter.unwrap_or_default(),
            has_slopes: self.slopes.is_some(),
            unit,
            before_residual,
        })
    }

    fn fill_integer_terms(
        &self,
        epilogue: &mut Epilogue,
        input_scale: f32,
        input_zero: u8,
        magnitudes: &[Arc<Magnitudes>],
    ) -> Result<()> {
        let count = self.weight_scales.len();
        let channels = epilogue.bias.len() / size_of::<i32>() - MAX_LANES;
        ensure!(
            [1, channels].contains(&count),
            "{count} weight scales: give 1, or {channels} for the output channels"
        );
        // How far an input can lie from its zero point, on either side.
        let below = f64::from(input_zero);
        let above = f64::from(255 - input_zero);
        for (channel, &weight_scale) in self.weight_scales.iter().cycle().take(channels).enumerate()
        {
            check_scale("the weight", weight_scale)?;
            let unit = input_scale * weight_scale;
            let scale = unit / self.output.scale;
            ensure!(
                scale.is_finite() && unit > 0.0,
                "the input scale {input_scale}, weight scale {weight_scale} and output scale {} \
                 leave the range of f32",
                self.output.scale
            );
            let bias = match &self.bias {
                Some(Bias::Real(bias)) => f64::from((bias[channel] / unit).round_ties_even()),
                Some(Bias::Integer(bias)) => f64::from(bias[channel]),
                Some(Bias::Double(_)) | None => 0.0,
            };
            for [up, down] in magnitudes
                .iter()
                .flat_map(|part| part.of_channel(channel))
                .chain([[0.0; 2]])
            {
                let least = bias - below * up - above * down;
                let most = bias + above * up + below * down;
                ensure!(
                    least >= i32::MIN.into() && most <= i32::MAX.into(),
                    "the sums of output channel {channel} could overflow 32 bits: its weights and \
                     its bias of {bias} allow {least} to {most}"
                );
            }
            set(&mut epilogue.scale, channel, scale);
            set(&mut epilogue.bias, channel, bias as i32);
        }
        Ok(())
    }

    fn requantizing_limits(&self, format: Format, clamp: [f32; 2]) -> Result<Limits> {
        let output = self.output;
        let residual = self.residual.unwrap_or(self.output);
        output.check("the output", format)?;
        residual.check("the residual", format)?;
        let residual_scale = residual.scale / output.scale;
        ensure!(
            residual_scale.is_finite(),
            "the residual scale {} over the output scale {} leaves the range of f32",
            residual.scale,
            output.scale
        );
        Ok(Limits {
            residual: residual.bytes(format),
            residual_scale,
            ..output.limits(format, clamp)
        })
    }
}
