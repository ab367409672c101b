//! What is folded into a layer, and the engine's layer that does all of it.
//!
//! ```text
//! pad or nearest resize -> layer -> affine map -> residual -> curve -> clamp -> residual, if it comes last
//! ```

use conv_gemm::{Activation, Conv, Element, Layout, PaddingMode, Precision, Quantization, Result};

use crate::graph::layer::{Floats, Layer};
use crate::graph::node::{Affine, Clamp, Curve, Op, Pad, per_channel};

/// The factors at which a nearest resize picks its pixels without rounding.
const EXACT_REPEATS: [f64; 3] = [1.0, 2.0, 4.0];
/// Bytes count as ending at a clamp's bound if they reach at most this many times as far, which
/// allows for rounding.
const CLAMP_TOLERANCE: f64 = 1.0001;

/// How bytes stand for real values: `real = steps[channel] * (byte - zero_point)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Scales {
    pub steps: Vec<f32>,
    pub zero_point: u8,
}

impl Scales {
    pub fn is_uniform(&self) -> bool {
        self.steps.iter().all(|&step| step == self.steps[0])
    }

    fn largest_step(&self) -> f32 {
        self.steps.iter().copied().fold(0.0, f32::max)
    }

    /// From bytes to real values.
    pub fn decoding(&self) -> Affine {
        let scale: Vec<f64> = self.steps.iter().map(|&step| step.into()).collect();
        Affine {
            shift: scale
                .iter()
                .map(|step| -step * f64::from(self.zero_point))
                .collect(),
            scale,
        }
    }

    /// From real values to bytes, before rounding.
    pub fn encoding(&self) -> Affine {
        Affine {
            scale: self
                .steps
                .iter()
                .map(|&step| f64::from(step).recip())
                .collect(),
            shift: vec![self.zero_point.into()],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    BeforeCurve,
    Last,
}

/// What a layer does to its input first.
#[derive(Clone, Debug, PartialEq)]
enum Before {
    Pad {
        amounts: Vec<usize>,
        mode: PaddingMode,
    },
    /// Each pixel is repeated so many times along each axis.
    Repeat(Vec<usize>),
}

/// The types of a layer in int8.
#[derive(Clone, Debug, PartialEq)]
pub struct Int8 {
    pub input: Scales,
    /// The usual real value of each input channel.
    pub input_means: Vec<f32>,
    /// The output's scales, or `None` if it is floats. A residual has the type of the output, and
    /// steps in proportion to its steps.
    pub output: Option<Scales>,
    pub residual: Option<Scales>,
}

/// All that makes one use of a layer differ from another.
#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    pub is_linear: bool,
    before: Option<Before>,
    pub affine: Option<Affine>,
    pub residual: Option<Residual>,
    pub curve: Option<Curve>,
    pub clamp: Option<Clamp>,
    pub layout: Layout,
    /// Whether the network allows the fast precision, whatever the layer's own.
    pub is_fast: bool,
    pub int8: Option<Int8>,
}

impl Default for Form {
    fn default() -> Form {
        Form {
            is_linear: false,
            before: None,
            affine: None,
            residual: None,
            curve: None,
            clamp: None,
            layout: Layout::Nhwc,
            is_fast: false,
            int8: None,
        }
    }
}

/// A layer of the engine, of any of the types that a network uses.
#[derive(Debug)]
pub enum Engine {
    Single(Conv<f32>),
    Double(Conv<f64>),
    BytesToFloats(Conv<u8, f32>),
    Bytes(Conv<u8>),
}

impl Form {
    pub fn linear() -> Form {
        Form {
            is_linear: true,
            ..Form::default()
        }
    }

    /// The form of a layer that does a pad first, if it can.
    pub fn after_pad(layer: &Layer, pad: &Pad) -> Option<Form> {
        let amounts: Vec<usize> = pad
            .amounts
            .iter()
            .map(|&amount| amount.try_into().ok())
            .collect::<Option<_>>()?;
        let fits = match layer.floats() {
            Floats::Single(conv) => conv.after_padding(&amounts, pad.mode).is_some(),
            Floats::Double(conv) => conv.after_padding(&amounts, pad.mode).is_some(),
        };
        (fits && pad.value == 0.0).then(|| Form {
            before: Some(Before::Pad {
                amounts,
                mode: pad.mode,
            }),
            ..Form::default()
        })
    }

    /// The form of a layer that repeats each pixel first, if it can and would gain.
    pub fn after_repeating(layer: &Layer, times: &[f64]) -> Option<Form> {
        let fits = match layer.floats() {
            Floats::Single(conv) => conv.can_repeat(),
            Floats::Double(conv) => conv.can_repeat(),
        };
        let is_exact = times.iter().all(|times| EXACT_REPEATS.contains(times));
        let times = per_channel(times, layer.outline().ok()?.axes)
            .map(|times| times as usize)
            .collect();
        (fits && is_exact).then(|| Form {
            before: Some(Before::Repeat(times)),
            ..Form::default()
        })
    }

    /// Folds in an operator on the layer's result, if the engine has it at this point, and tells
    /// whether it did.
    pub fn take(&mut self, layer: &Layer, op: &Op) -> bool {
        let Ok(own) = layer.outline() else {
            return false;
        };
        let is_clamped = own.has_clamp || self.clamp.is_some();
        let is_curved = is_clamped || own.has_activation || self.curve.is_some();
        match op {
            _ if self.residual == Some(Residual::Last) => return false,
            Op::Affine(next) if !is_curved && self.residual.is_none() => {
                let Some(both) = self
                    .affine
                    .as_ref()
                    .unwrap_or(&Affine::identity())
                    .then(next)
                else {
                    return false;
                };
                self.affine = Some(both);
            }
            Op::Add if self.residual.is_none() => {
                self.residual = Some(if is_curved || own.takes_residual_last {
                    Residual::Last
                } else {
                    Residual::BeforeCurve
                });
            }
            Op::Curve(curve) if !is_curved => self.curve = Some(curve.clone()),
            Op::Clamp(clamp) if !is_clamped => self.clamp = Some(*clamp),
            _ => return false,
        }
        true
    }

    /// Whether scaling the curve's input scales its output alike, so that a factor can go into the
    /// weights. Only such a layer gives bytes.
    pub fn is_homogeneous(&self) -> bool {
        matches!(
            self.curve,
            None | Some(Curve::Slopes(_) | Curve::Named(Activation::LeakyRelu(_), _))
        )
    }

    /// Whether the layer can give bytes with these scales. The engine has one clamp for all
    /// channels, and one scale for the residual.
    pub fn can_give(&self, layer: &Layer, scales: &Scales) -> bool {
        let is_plain = layer
            .outline()
            .is_ok_and(|own| !own.has_activation && !own.has_clamp);
        let is_free = |bound: f64, last_byte: f64| {
            let reach =
                f64::from(scales.largest_step()) * (last_byte - f64::from(scales.zero_point));
            // The bytes end where the clamp would, or before it.
            let saturates = self.residual != Some(Residual::Last)
                && (0.0..=CLAMP_TOLERANCE).contains(&(reach / bound));
            bound == 0.0 || bound.is_infinite() || saturates
        };
        let clamp_fits = self.clamp.is_none_or(|Clamp { low, high }| {
            let holds_zero = low <= 0.0 && high >= 0.0;
            holds_zero && is_free(low, u8::MIN.into()) && is_free(high, u8::MAX.into())
        });
        scales.is_uniform() || (is_plain && clamp_fits)
    }

    pub fn engine(&self, layer: &Layer) -> Result<Engine> {
        let conv = match layer.floats() {
            Floats::Single(conv) => self.with_folded_weights(conv)?,
            Floats::Double(conv) => {
                let mut conv = self.with_finish(self.with_folded_weights(conv)?);
                if let Some(Curve::Named(activation, value)) = self.curve {
                    conv = conv.activation_f64(activation, value);
                }
                if let Some(Clamp { low, high }) = self.clamp {
                    conv = conv.clamp_f64(low, high);
                }
                return Ok(Engine::Double(conv));
            }
        };
        match &self.int8 {
            Some(int8) => self.in_int8(conv, int8),
            None if self.is_fast && !conv.outline()?.is_strict => Ok(Engine::Single(
                self.with_finish(conv.precision(Precision::Fast)),
            )),
            None => Ok(Engine::Single(self.with_finish(conv))),
        }
    }

    fn with_folded_weights<X: Element>(&self, conv: &Conv<X>) -> Result<Conv<X>> {
        let extended = self.before.as_ref().and_then(|before| match before {
            Before::Pad { amounts, mode } => conv.after_padding(amounts, *mode),
            Before::Repeat(times) => conv.after_repeating(times),
        });
        let conv = extended.unwrap_or_else(|| conv.clone()).layout(self.layout);
        let Some(Affine { scale, shift }) = &self.affine else {
            return Ok(conv);
        };
        let channels = conv.outline()?.output_channels;
        conv.then_scaling(
            &Vec::from_iter(per_channel(scale, channels)),
            &Vec::from_iter(per_channel(shift, channels)),
        )
    }

    fn with_finish<X: Element, Y: Element>(&self, mut conv: Conv<X, Y>) -> Conv<X, Y> {
        conv = match &self.curve {
            Some(Curve::Named(activation, _)) => conv.activation(*activation),
            Some(Curve::Slopes(slopes)) => conv.prelu(slopes),
            None => conv,
        };
        if let Some(Clamp { low, high }) = self.clamp {
            conv = conv.clamp(low as f32, high as f32);
        }
        if self.residual == Some(Residual::Last) {
            conv.residual_last()
        } else {
            conv
        }
    }

    /// The engine has one scale for a tensor: the largest step. Each channel's own step is a factor
    /// on that, which goes into the weights.
    fn in_int8(&self, mut conv: Conv<f32>, int8: &Int8) -> Result<Engine> {
        let input = Quantization::new(int8.input.largest_step(), int8.input.zero_point.into());
        let input_factors: Vec<f64> = int8
            .input
            .steps
            .iter()
            .map(|step| f64::from(step / input.scale))
            .collect();
        let means: Vec<f32> = int8
            .input_means
            .iter()
            .zip(&input_factors)
            .map(|(mean, &factor)| mean / factor as f32)
            .collect();
        conv = conv.after_scaling(&input_factors)?;
        let Some(output) = &int8.output else {
            return Ok(Engine::BytesToFloats(
                self.with_finish(conv.quantized(input, &means)?.dequantize()),
            ));
        };

        let unit = output.largest_step();
        let factors: Vec<f64> = output
            .steps
            .iter()
            .map(|step| f64::from(unit / step))
            .collect();
        conv = conv.then_scaling(&factors, &vec![0.0; factors.len()])?;
        let conv = conv
            .quantized(input, &means)?
            .requantize(Quantization::new(unit, output.zero_point.into()));
        let mut conv = self.with_finish(conv);
        if let Some(residual) = &int8.residual {
            conv = conv.residual_quantization(Quantization::new(
                residual.largest_step(),
                residual.zero_point.into(),
            ));
        }
        Ok(Engine::Bytes(conv))
    }
}
