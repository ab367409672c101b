//! The operators of a graph. Stored networks have these fields and variants, by name or in this
//! order, so new variants go to the end.

use std::ops::Range;

use conv_gemm::{Activation, Error, Layout, PaddingMode, PerAxis, Result};
use conv_pack::ensure;

use super::layer::Layer;
use super::options::{Interpolation, NewSize, Window};

/// `x * scale + shift`. Each list has one number for all channels, or one for each.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Affine {
    #[cfg_attr(feature = "serde", serde(with = "super::bits"))]
    pub scale: Vec<f64>,
    #[cfg_attr(feature = "serde", serde(with = "super::bits"))]
    pub shift: Vec<f64>,
}

/// Gives each channel its number from a list that has one for all channels, or one for each.
pub fn per_channel(numbers: &[f64], channels: usize) -> impl Iterator<Item = f64> {
    numbers.iter().copied().cycle().take(channels)
}

impl Affine {
    pub fn identity() -> Affine {
        Affine {
            scale: vec![1.0],
            shift: vec![0.0],
        }
    }

    /// The map that does this one and then `next`. `None` if a number would leave the range of f32,
    /// where the two might not.
    pub fn then(&self, next: &Affine) -> Option<Affine> {
        let channels = [&self.scale, &self.shift, &next.scale, &next.shift]
            .map(Vec::len)
            .into_iter()
            .max()?;
        let times_next =
            |numbers| per_channel(numbers, channels).zip(per_channel(&next.scale, channels));
        let scale: Vec<f64> = times_next(&self.scale)
            .map(|(first, second)| first * second)
            .collect();
        let shifts = times_next(&self.shift).zip(per_channel(&next.shift, channels));
        let shift: Vec<f64> = shifts
            .map(|((first, scale), second)| first * scale + second)
            .collect();
        scale
            .iter()
            .chain(&shift)
            .all(|&number| (number as f32).is_finite())
            .then_some(Affine { scale, shift })
    }
}

/// An activation that is no clamp.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Curve {
    /// An activation, and its slope or alpha with all the digits of f64.
    Named(
        Activation,
        #[cfg_attr(feature = "serde", serde(with = "super::bits"))] f64,
    ),
    /// The slopes of a PReLU.
    Slopes(#[cfg_attr(feature = "serde", serde(with = "super::bits"))] Vec<f64>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Clamp {
    #[cfg_attr(feature = "serde", serde(with = "super::bits"))]
    pub low: f64,
    #[cfg_attr(feature = "serde", serde(with = "super::bits"))]
    pub high: f64,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Pad {
    /// The beginnings of all axes, and then their ends. A negative amount cuts pixels off.
    pub amounts: Vec<isize>,
    pub mode: PaddingMode,
    /// What lies in the padding, if the mode is `Zeros`.
    #[cfg_attr(feature = "serde", serde(with = "super::bits"))]
    pub value: f64,
}

/// An operator that makes each output pixel from a window of input pixels, channel by channel.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Spatial {
    MaxPool(Window),
    AveragePool(Window),
    AdaptiveMaxPool(PerAxis),
    AdaptiveAveragePool(PerAxis),
    Resize(NewSize, Interpolation),
    Pad(Pad),
}

/// Brings groups of channels to a mean of 0 and a variance of 1, over all pixels of an image.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct GroupNorm {
    /// `None` makes each channel a group.
    pub groups: Option<usize>,
    #[cfg_attr(feature = "serde", serde(with = "super::bits"))]
    pub epsilon: f64,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Op {
    Input(Layout),
    /// A convolution, by its place among the graph's layers.
    Conv(usize),
    /// A layer of one tap, which takes all pixels as one line.
    Linear(usize),
    Affine(Affine),
    Curve(Curve),
    Clamp(Clamp),
    Add,
    Multiply,
    Concat,
    Slice(Range<usize>),
    PixelShuffle(usize),
    Flatten,
    /// Gives the pixels another spatial size.
    Reshape(Vec<usize>),
    Spatial(Spatial),
    /// The mean over all pixels, which leaves one.
    Mean,
    GroupNorm(GroupNorm),
    /// Normalizes the channels of each pixel, with this epsilon.
    LayerNorm(#[cfg_attr(feature = "serde", serde(with = "super::bits"))] f64),
}

impl Op {
    /// The operator's place among the graph's layers, if it has weights.
    pub fn layer(&self) -> Option<usize> {
        if let Op::Conv(layer) | Op::Linear(layer) = *self {
            Some(layer)
        } else {
            None
        }
    }
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Node {
    pub op: Op,
    /// The earlier nodes whose results it reads.
    pub operands: Vec<usize>,
    /// What the operator is called in print, such as `batch_norm` for an [`Op::Affine`].
    pub title: String,
    /// The user's name for the node, or nothing.
    pub name: String,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Output {
    pub node: usize,
    pub layout: Layout,
}

/// A whole graph. Each node comes after those that it reads.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Nodes {
    pub layers: Vec<Layer>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Output>,
}

impl Nodes {
    /// What a layer's calibration is kept under.
    pub fn layer_name(&self, layer: usize) -> String {
        self.layers[layer]
            .name()
            .map_or_else(|| format!("layer {layer}"), str::to_owned)
    }

    /// The first of some nodes that has weights.
    pub fn layer_node(&self, nodes: &[usize]) -> Option<usize> {
        nodes
            .iter()
            .copied()
            .find(|&node| self.nodes[node].op.layer().is_some())
    }

    /// What a node is called in messages and in print.
    pub fn name(&self, node: usize) -> String {
        match &self.nodes[node] {
            Node { name, .. } if !name.is_empty() => name.clone(),
            Node {
                op: Op::Conv(layer) | Op::Linear(layer),
                ..
            } if *layer < self.layers.len() => self.layer_name(*layer),
            _ => format!("node {node}"),
        }
    }

    /// The error with the node at fault named.
    pub fn blame(&self, node: usize, error: Error) -> Error {
        let named = |message| {
            format!(
                "{} ({}): {message}",
                self.name(node),
                self.nodes[node].title
            )
        };
        match error {
            Error::Invalid(message) => Error::Invalid(named(message)),
            Error::Unsupported(message) => Error::Unsupported(named(message)),
            Error::TooLarge(message) => Error::TooLarge(named(message)),
            other => other,
        }
    }

    /// Checks all that does not depend on the inputs' shapes. A stored graph may hold anything.
    pub fn check(&self, has_doubles: bool) -> Result<()> {
        ensure!(!self.outputs.is_empty(), "the network has no output");
        ensure!(
            self.outputs
                .iter()
                .all(|output| output.node < self.nodes.len()),
            "an output is no node"
        );
        (0..self.nodes.len()).try_for_each(|node| {
            self.check_node(node, has_doubles)
                .map_err(|error| self.blame(node, error))
        })
    }

    fn check_node(&self, node: usize, has_doubles: bool) -> Result<()> {
        let Node { op, operands, .. } = &self.nodes[node];
        let count = match op {
            Op::Input(_) => 0,
            Op::Add | Op::Multiply => 2,
            Op::Concat => operands.len().max(1),
            _ => 1,
        };
        ensure!(
            operands.len() == count,
            "it has {} operands, and needs {count}",
            operands.len()
        );
        ensure!(
            operands.iter().all(|&operand| operand < node),
            "an operand is no earlier node"
        );
        match op {
            Op::Conv(layer) | Op::Linear(layer) => {
                ensure!(*layer < self.layers.len(), "the graph has no layer {layer}");
                let layer = &self.layers[*layer];
                ensure!(
                    layer.has_doubles() == has_doubles,
                    "a network in f64 needs layers in f64, and no other takes them"
                );
                layer.outline()?;
            }
            Op::Affine(Affine { scale, shift }) => {
                ensure!(
                    !scale.is_empty() && !shift.is_empty(),
                    "a list of its numbers is empty"
                );
            }
            Op::Curve(Curve::Named(activation, value)) => {
                ensure!(
                    (*value as f32).is_finite(),
                    "the activation {activation} needs a finite value"
                );
            }
            Op::Curve(Curve::Slopes(slopes)) => {
                ensure!(
                    slopes.iter().all(|&slope| (slope as f32).is_finite()),
                    "a slope is not finite"
                );
            }
            Op::Clamp(Clamp { low, high }) => {
                ensure!(low <= high, "the clamp from {low} to {high} is empty");
            }
            Op::GroupNorm(GroupNorm { epsilon, .. }) | Op::LayerNorm(epsilon) => {
                ensure!(
                    *epsilon >= 0.0,
                    "epsilon is {epsilon}: it must not be negative"
                );
            }
            _ => (),
        }
        Ok(())
    }
}
