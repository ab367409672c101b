//! Chooses what the bytes of each tensor stand for.
//!
//! Each channel gets a *factor*, which the weights of the layers that read it undo, and the tensor
//! gets one scale and zero point over that. A depthwise layer loses nothing by any factor, so there
//! it is the channel's own range. In a dense layer a large factor coarsens the other channels'
//! weights, so it is the root of the range over the channel's gain.

use std::ops::Range;

use conv_gemm::{Quantization, Result};
use conv_pack::Format;

use super::fold::{Form, Scales};
use super::program::{Program, Step, Work};
use crate::graph::node::{Affine, Clamp, Curve, Nodes, Spatial};
use crate::int8::calibration::{Calibrated, Ranges};

/// No channel's range or gain is taken as less than this share of the largest.
const LEAST_SHARE: f32 = 1e-4;
/// Below this scale, the product of two scales would leave the range of f32.
const LEAST_SCALE: f32 = 1e-15;

/// What the readers of a tensor need of one channel.
#[derive(Clone, Copy, Debug, Default)]
struct Channel {
    low: f32,
    high: f32,
    /// The sum of the channel's squared gains in the dense layers that read it.
    squared_gain: f32,
}

impl Channel {
    fn peak(&self) -> f32 {
        self.high.max(-self.low)
    }
}

/// What the readers of a tensor need.
#[derive(Clone, Debug)]
pub struct Needs {
    channels: Vec<Channel>,
    /// Whether all channels share one range, and so get no factors.
    is_uniform: bool,
}

impl Needs {
    fn of(ranges: &Ranges, channels: usize) -> Needs {
        let channel = |(&low, &high)| Channel {
            low,
            high,
            squared_gain: 0.0,
        };
        let each = ranges
            .low
            .iter()
            .zip(&ranges.high)
            .map(channel)
            .cycle()
            .take(channels);
        Needs {
            channels: each.collect(),
            is_uniform: ranges.low.len() == 1,
        }
    }

    fn part(&self, channels: Range<usize>) -> Needs {
        Needs {
            channels: self.channels[channels].to_vec(),
            ..*self
        }
    }

    /// Makes room for `other`, whose values are first multiplied by `weight`.
    fn widen(&mut self, other: &Needs, weight: f32) {
        for (own, other) in self.channels.iter_mut().zip(&other.channels) {
            own.low = own.low.min(other.low * weight);
            own.high = own.high.max(other.high * weight);
            own.squared_gain += other.squared_gain;
        }
        self.is_uniform |= other.is_uniform;
    }

    fn peak(&self) -> f32 {
        self.channels
            .iter()
            .map(Channel::peak)
            .fold(f32::MIN_POSITIVE, f32::max)
    }

    fn factors(&self) -> Vec<f32> {
        let peak = self.peak();
        let largest_gain = self
            .channels
            .iter()
            .map(|channel| channel.squared_gain.sqrt())
            .fold(0.0, f32::max);
        let factor = |channel: &Channel| {
            let range = (channel.peak() / peak).max(LEAST_SHARE);
            match channel.squared_gain.sqrt() / largest_gain {
                _ if self.is_uniform => 1.0,
                _ if largest_gain == 0.0 => range,
                gain => (range / gain.max(LEAST_SHARE)).sqrt(),
            }
        };
        self.channels.iter().map(factor).collect()
    }

    /// The finest scales in proportion to `factors` that hold every channel's range.
    fn scales(&self, factors: &[f32]) -> Result<Scales> {
        let pairs = || self.channels.iter().zip(factors);
        let low = pairs()
            .map(|(channel, factor)| channel.low / factor)
            .fold(0.0, f32::min);
        let high = pairs()
            .map(|(channel, factor)| channel.high / factor)
            .fold(0.0, f32::max);
        let Quantization { scale, zero_point } = Quantization::from_range::<u8>(low, high)?;
        let steps = factors
            .iter()
            .map(|factor| factor * scale.max(LEAST_SCALE))
            .collect();
        Ok(Scales {
            steps,
            zero_point: zero_point as u8,
        })
    }

    fn is_held_by(&self, scales: &Scales) -> bool {
        let zero = f32::from(scales.zero_point);
        // A range may pass the first and the last byte by one step.
        let holds = |(channel, step): (&Channel, &f32)| {
            channel.low >= step * (-1.0 - zero) && channel.high <= step * (256.0 - zero)
        };
        self.channels.iter().zip(&scales.steps).all(holds)
    }
}

/// The scales of a tensor that is tied to no other.
pub fn alone(needs: &Needs) -> Result<Scales> {
    needs.scales(&needs.factors())
}

/// The needs of each value whose range is known: from the layers that read it, or else from the one
/// that gives it.
pub fn needs(
    program: &Program,
    graph: &Nodes,
    layers: &[Option<&Calibrated>],
) -> Vec<Option<Needs>> {
    let readers = program.reader_counts();
    let mut all: Vec<Option<Needs>> = vec![None; program.values.len()];
    for step in program.steps.iter().rev() {
        let operand = step.operands[0];
        let result = all[step.result].clone();
        let mut add = |value: usize, needs: Needs| match &mut all[value] {
            Some(known) => known.widen(&needs, 1.0),
            unknown => *unknown = Some(needs),
        };
        match (&step.work, result) {
            (Work::Layer { layer, .. }, _) => {
                let Some(calibrated) = layers[*layer] else {
                    continue;
                };
                let layer = &graph.layers[*layer];
                let mut needs =
                    Needs::of(&calibrated.input, program.values[operand].shape.channels);
                let is_dense = layer
                    .outline()
                    .is_ok_and(|outline| outline.groups < outline.input_channels);
                let gains = layer.input_gains().filter(|_| is_dense).unwrap_or_default();
                needs
                    .channels
                    .iter_mut()
                    .zip(gains)
                    .for_each(|(channel, gain)| channel.squared_gain = gain * gain);
                add(operand, needs);
            }
            (Work::Concat, Some(whole)) => {
                let mut first = 0;
                for &part in &step.operands {
                    let channels = program.values[part].shape.channels;
                    add(part, whole.part(first..first + channels));
                    first += channels;
                }
            }
            // Cutting off what lies below the least maximum changes no maximum.
            (Work::Spatial(Spatial::MaxPool(_)), Some(pooled)) if readers[operand] == 1 => {
                add(operand, pooled)
            }
            _ => (),
        }
    }
    for step in &program.steps {
        if let Work::Layer { layer, form } = &step.work
            && let Some(output) = layers[*layer].and_then(|layer| layer.output.as_ref())
            && all[step.result].is_none()
            && form.residual.is_none()
            && form.is_homogeneous()
        {
            all[step.result] = Some(after_form(
                Needs::of(output, program.values[step.result].shape.channels),
                form,
            ));
        }
    }
    all
}

/// The ranges of a layer's outputs, after what is folded into it. Its curve is straight on either
/// side of 0.
fn after_form(mut needs: Needs, form: &Form) -> Needs {
    let identity = Affine::identity();
    let affine = form.affine.as_ref().unwrap_or(&identity);
    let clamp = form.clamp.unwrap_or(Clamp {
        low: f64::NEG_INFINITY,
        high: f64::INFINITY,
    });
    for (index, channel) in needs.channels.iter_mut().enumerate() {
        let own = |numbers: &[f64]| numbers[index % numbers.len()];
        let slope = match &form.curve {
            Some(Curve::Named(_, slope)) => *slope,
            Some(Curve::Slopes(slopes)) => own(slopes),
            None => 1.0,
        };
        let [first, second] = [channel.low, channel.high].map(|end| {
            let end = f64::from(end) * own(&affine.scale) + own(&affine.shift);
            (end.max(0.0) + slope * end.min(0.0)).clamp(clamp.low, clamp.high) as f32
        });
        channel.low = first.min(second).min(0.0);
        channel.high = first.max(second).max(0.0);
    }
    needs
}

/// Gives each value that is to be bytes its scales.
///
/// A pool or a resize keeps the scales of its operand, whose own *source* chooses them. A layer's
/// output and its residual must share their factors, and so belong to one *family*.
pub fn assign(
    program: &mut Program,
    graph: &Nodes,
    is_bytes: &[bool],
    needs: &[Option<Needs>],
) -> Result<()> {
    let steps: Vec<&Step> = program
        .steps
        .iter()
        .filter(|step| is_bytes[step.result])
        .collect();
    let mut sources: Vec<usize> = (0..program.values.len()).collect();
    let mut founders = sources.clone();
    let mut families: Vec<Vec<&Step>> = vec![Vec::new(); program.values.len()];
    for &step in &steps {
        if matches!(step.work, Work::Spatial(_)) {
            sources[step.result] = sources[step.operands[0]];
            continue;
        }
        if let Some(residual) = step.residual() {
            founders[step.result] = founders[sources[residual]];
        }
        families[founders[step.result]].push(step);
    }

    let needs_of = |step: &Step| {
        needs[step.result]
            .as_ref()
            .expect("bytes have a known range")
    };
    let can_give = |step: &Step, scales: &Scales| match &step.work {
        Work::Layer { layer, form } => form.can_give(&graph.layers[*layer], scales),
        _ => true,
    };
    let mut chosen: Vec<Option<Scales>> = vec![None; program.values.len()];
    // The scales that a concatenation has for a value. With them, the value can be written straight
    // into it.
    let mut offers = chosen.clone();
    for step in steps.iter().rev() {
        let family = &families[step.result][..];
        let offer = offers[step.result].take().filter(|offer| {
            family.len() == 1 && needs_of(step).is_held_by(offer) && can_give(step, offer)
        });
        if offer.is_some() {
            chosen[step.result] = offer;
        } else if !family.is_empty() {
            let mut shared = Needs {
                channels: vec![Channel::default(); needs_of(step).channels.len()],
                is_uniform: false,
            };
            family
                .iter()
                .for_each(|member| shared.widen(needs_of(member), needs_of(member).peak().recip()));
            let with_factors = |factors: &[f32]| -> Result<Vec<Scales>> {
                family
                    .iter()
                    .map(|member| needs_of(member).scales(factors))
                    .collect()
            };
            let mut scales = with_factors(&shared.factors())?;
            if let [only] = &mut scales[..] {
                end_at_clamp(step, only);
            }
            if !family
                .iter()
                .zip(&scales)
                .all(|(member, scales)| can_give(member, scales))
            {
                scales = with_factors(&vec![1.0; shared.channels.len()])?;
            }
            family
                .iter()
                .zip(scales)
                .for_each(|(member, scales)| chosen[member.result] = Some(scales));
        }
        if let (Work::Concat, Some(whole)) = (&step.work, &chosen[step.result]) {
            let mut rest = &whole.steps[..];
            for &part in &step.operands {
                let steps = rest
                    .split_off(..program.values[part].shape.channels)
                    .expect("the parts fill the whole");
                offers[sources[part]].get_or_insert_with(|| Scales {
                    steps: steps.to_vec(),
                    zero_point: whole.zero_point,
                });
            }
        }
    }
    for (index, value) in program
        .values
        .iter_mut()
        .enumerate()
        .filter(|(index, _)| is_bytes[*index])
    {
        value.format = Format::U8;
        value.scales = chosen[sources[index]].clone();
    }
    Ok(())
}

/// Lets no channel's bytes reach past the clamp of a ReLU6 or its like, so that their own end does
/// the clamping.
fn end_at_clamp(step: &Step, scales: &mut Scales) {
    if let Work::Layer { form, .. } = &step.work
        && let Some(Clamp { low: 0.0, high }) = form.clamp
        && scales.zero_point == 0
        && high > 0.0
    {
        scales
            .steps
            .iter_mut()
            .for_each(|step| *step = step.min(high as f32 / 255.0));
    }
}
