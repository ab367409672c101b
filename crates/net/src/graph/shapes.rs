//! Works out the shape of each node's result, and refuses shapes that do not fit.

use conv_gemm::{Layout, PaddingMode, PerAxis, Result};
use conv_pack::{checked_extent, checked_product, ensure};

use super::layer::Layer;
use super::node::{Curve, Nodes, Op, Pad, Spatial};
use super::options::{NewSize, Window};

/// The shape of a tensor, whatever its layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub batch: usize,
    pub channels: usize,
    /// From none to three spatial axes.
    pub size: Vec<usize>,
}

impl Shape {
    /// The shape whose axes are listed in the order of a layout.
    pub fn read(axes: &[usize], layout: Layout) -> Result<Shape> {
        ensure!(
            (2..=5).contains(&axes.len()),
            "the shape {axes:?} needs a batch, channels, and up to 3 spatial axes"
        );
        ensure!(
            !axes[1..].contains(&0),
            "the shape {axes:?} has an axis of size 0"
        );
        let last = axes.len() - 1;
        checked_product("a tensor", axes)?;
        Ok(match layout {
            Layout::Nhwc => Shape {
                batch: axes[0],
                channels: axes[last],
                size: axes[1..last].to_vec(),
            },
            _ => Shape {
                batch: axes[0],
                channels: axes[1],
                size: axes[2..].to_vec(),
            },
        })
    }

    pub fn axes(&self, layout: Layout) -> Vec<usize> {
        layout.shape(self.batch, self.channels, &self.size)
    }

    /// The pixels of one image.
    pub fn pixels(&self) -> usize {
        self.size.iter().product()
    }

    pub fn len(&self) -> usize {
        self.batch * self.channels * self.pixels()
    }

    /// A bit for each axis that has size 1, channels first.
    pub fn unit_axes(&self) -> u8 {
        [self.batch, self.channels]
            .iter()
            .chain(&self.size)
            .fold(0, |bits, &size| bits << 1 | u8::from(size == 1))
    }

    pub fn with_channels(&self, channels: usize) -> Shape {
        Shape {
            channels,
            ..self.clone()
        }
    }

    fn with_size(&self, size: Vec<usize>) -> Shape {
        Shape { size, ..*self }
    }

    /// This shape with a size of 1 along every spatial axis.
    pub fn pooled(&self) -> Shape {
        self.with_size(vec![1; self.size.len()])
    }
}

/// A pool's window along one axis.
#[derive(Clone, Copy, Debug)]
pub struct WindowAxis {
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Window {
    pub(crate) fn axes(&self, count: usize) -> Result<Vec<WindowAxis>> {
        let sizes = positive("window", &self.size, count)?;
        let strides = positive("stride", &self.stride, count)?;
        let dilations = positive("dilation", &self.dilation, count)?;
        let pads = self.padding.resolve("padding", count)?;
        let axis = |axis| WindowAxis {
            size: sizes[axis],
            stride: strides[axis],
            padding: pads[axis],
            dilation: dilations[axis],
        };
        Ok((0..count).map(axis).collect())
    }

    fn output_size(&self, input_size: &[usize]) -> Result<Vec<usize>> {
        let output = |(axis, &input): (WindowAxis, &usize)| {
            let WindowAxis {
                size,
                stride,
                padding,
                dilation,
            } = axis;
            let reach = (size as u128 - 1) * dilation as u128 + 1;
            let reach = checked_extent(
                format_args!("window {size} with dilation {dilation}"),
                reach,
            )?;
            ensure!(
                padding <= reach / 2,
                "the pad {padding} is more than half the window's {reach} positions"
            );
            let room = input + 2 * padding + if self.rounds_up { stride - 1 } else { 0 };
            ensure!(
                reach <= room,
                "the window reaches over {reach} positions, but the input has {input} and pads of \
                 {padding}"
            );
            let last = (room - reach) / stride;
            let starts_outside = self.rounds_up && last * stride >= input + padding;
            Ok(if starts_outside { last } else { last + 1 })
        };
        self.axes(input_size.len())?
            .into_iter()
            .zip(input_size)
            .map(output)
            .collect()
    }
}

fn positive(what: &str, numbers: &PerAxis, axes: usize) -> Result<Vec<usize>> {
    let numbers = numbers.resolve(what, axes)?;
    ensure!(
        !numbers.contains(&0),
        "{what} {numbers:?}: every value must be at least 1"
    );
    numbers
        .iter()
        .map(|&number| checked_extent(format_args!("{what} {number}"), number as u128))
        .collect()
}

impl Nodes {
    /// The shape of each node's result, for inputs of these shapes.
    pub fn shapes(&self, inputs: &[&[usize]]) -> Result<Vec<Shape>> {
        let wanted = self
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Input(_)))
            .count();
        ensure!(
            inputs.len() == wanted,
            "the network has {wanted} inputs, but was given {}",
            inputs.len()
        );
        let mut inputs = inputs.iter();
        let mut shapes: Vec<Shape> = Vec::with_capacity(self.nodes.len());
        for (index, node) in self.nodes.iter().enumerate() {
            let operands: Vec<&Shape> = node
                .operands
                .iter()
                .map(|&operand| &shapes[operand])
                .collect();
            let shape = match node.op {
                Op::Input(layout) => Shape::read(inputs.next().expect("they were counted"), layout),
                _ => self.result_shape(&node.op, &operands),
            };
            let checked = shape.and_then(|shape| {
                let batch = shapes.first().unwrap_or(&shape).batch;
                ensure!(
                    shape.batch == batch,
                    "it has a batch of {}, and the first input one of {batch}",
                    shape.batch
                );
                Ok(shape)
            });
            shapes.push(checked.map_err(|error| self.blame(index, error))?);
        }
        Ok(shapes)
    }

    /// The shape that an operator gives. It has at least one operand.
    pub fn result_shape(&self, op: &Op, operands: &[&Shape]) -> Result<Shape> {
        let shape = self.shape_by_rule(op, operands)?;
        checked_product("a tensor", &shape.axes(Layout::Nchw))?;
        Ok(shape)
    }

    fn shape_by_rule(&self, op: &Op, operands: &[&Shape]) -> Result<Shape> {
        let input = operands[0];
        let channels = input.channels;
        match op {
            Op::Conv(layer) => {
                let layer = &self.layers[*layer];
                Ok(after_layer(layer, input)?.with_size(layer.output_size(&input.size)?))
            }
            Op::Linear(layer) => {
                let layer = &self.layers[*layer];
                // A stride and padding can cancel at one length, but not at these two.
                let keeps = |length: usize| {
                    layer
                        .output_size(&[length])
                        .is_ok_and(|size| size == [length])
                };
                let is_linear = layer.outline()?.taps == 1 && keeps(1) && keeps(1 << 16);
                ensure!(
                    is_linear,
                    "a linear layer has weights of the shape [outputs, inputs, 1], and no stride \
                     or padding"
                );
                after_layer(layer, input)
            }
            Op::Affine(affine) => with_lists(input, &[&affine.scale, &affine.shift]),
            Op::Curve(Curve::Slopes(slopes)) => with_lists(input, &[slopes]),
            Op::Input(_) | Op::Curve(_) | Op::Clamp(_) | Op::LayerNorm(_) => Ok(input.clone()),
            Op::Add | Op::Multiply => broadcast(input, operands[1]),
            Op::Concat => {
                for part in operands {
                    ensure!(
                        part.size == input.size,
                        "its parts have the sizes {:?} and {:?}",
                        input.size,
                        part.size
                    );
                }
                Ok(input.with_channels(
                    operands
                        .iter()
                        .map(|part| part.channels)
                        .fold(0, usize::saturating_add),
                ))
            }
            Op::Slice(range) => {
                ensure!(
                    !range.is_empty() && range.end <= channels,
                    "the channels {range:?} are no part of {channels}"
                );
                Ok(input.with_channels(range.len()))
            }
            Op::PixelShuffle(factor) => {
                let block = factor.saturating_pow(input.size.len() as u32);
                ensure!(
                    *factor > 0 && channels.is_multiple_of(block),
                    "{channels} channels are no whole blocks of {block}"
                );
                Ok(input
                    .with_channels(channels / block)
                    .with_size(input.size.iter().map(|size| size * factor).collect()))
            }
            Op::Flatten => Ok(input
                .with_channels(channels * input.pixels())
                .with_size(Vec::new())),
            Op::Reshape(size) => {
                let fits = size.len() <= 3 && checked_product("an image", size)? == input.pixels();
                ensure!(
                    fits,
                    "the pixels of {:?} do not fill up to 3 axes of {size:?}",
                    input.size
                );
                Ok(input.with_size(size.clone()))
            }
            Op::Spatial(spatial) => Ok(input.with_size(spatial.output_size(&input.size)?)),
            Op::Mean => Ok(input.pooled()),
            Op::GroupNorm(norm) => {
                let groups = norm.groups.unwrap_or(channels);
                ensure!(
                    groups > 0 && channels.is_multiple_of(groups),
                    "{groups} groups do not divide {channels} channels"
                );
                Ok(input.clone())
            }
        }
    }
}

fn after_layer(layer: &Layer, input: &Shape) -> Result<Shape> {
    let outline = layer.outline()?;
    let wanted = outline.input_channels;
    ensure!(
        input.channels == wanted,
        "its input has {} channels, but its weights are for {wanted}",
        input.channels
    );
    Ok(input.with_channels(outline.output_channels))
}

fn with_lists(input: &Shape, lists: &[&Vec<f64>]) -> Result<Shape> {
    let channels = input.channels;
    for count in lists.iter().map(|list| list.len()) {
        ensure!(
            [1, channels].contains(&count),
            "it has {count} numbers for {channels} channels: give 1, or one for each"
        );
    }
    Ok(input.clone())
}

/// Either operand may have a single pixel for all of the other's, or a single channel.
fn broadcast(first: &Shape, second: &Shape) -> Result<Shape> {
    let sizes_fit = first.size == second.size || first.pixels() == 1 || second.pixels() == 1;
    let channels_fit =
        first.channels == second.channels || first.channels == 1 || second.channels == 1;
    ensure!(
        sizes_fit && channels_fit,
        "its operands have {} channels of {:?} and {} of {:?}",
        first.channels,
        first.size,
        second.channels,
        second.size
    );
    let larger = std::cmp::max_by_key(first, second, |shape| (shape.pixels(), shape.size.len()));
    Ok(larger.with_channels(first.channels.max(second.channels)))
}

impl Spatial {
    fn output_size(&self, input_size: &[usize]) -> Result<Vec<usize>> {
        let axes = input_size.len();
        ensure!(axes > 0, "its input has no spatial axis");
        match self {
            Spatial::MaxPool(window) => window.output_size(input_size),
            Spatial::AveragePool(window) => {
                ensure!(
                    window.axes(axes)?.iter().all(|axis| axis.dilation == 1),
                    "an average has no dilation"
                );
                window.output_size(input_size)
            }
            Spatial::AdaptiveMaxPool(size)
            | Spatial::AdaptiveAveragePool(size)
            | Spatial::Resize(NewSize::Fixed(size), _) => positive("size", size, axes),
            Spatial::Resize(NewSize::Factors(factors), _) => {
                ensure!(
                    [1, axes].contains(&factors.len()),
                    "factors {factors:?}: give one, or one for each of {axes} axes"
                );
                let scaled = |(&size, factor): (&usize, &f64)| (size as f64 * factor) as usize;
                let size: Vec<usize> = input_size
                    .iter()
                    .zip(factors.iter().cycle())
                    .map(scaled)
                    .collect();
                positive("size", &size.into(), axes)
            }
            Spatial::Pad(Pad { amounts, mode, .. }) => {
                ensure!(
                    amounts.len() == 2 * axes,
                    "pads {amounts:?}: give the beginnings and the ends of {axes} axes"
                );
                let cuts = amounts.iter().any(|&amount| amount < 0);
                ensure!(
                    !cuts || *mode == PaddingMode::Zeros,
                    "pads {amounts:?}: the mode {mode} cuts nothing off"
                );
                let padded = |axis: usize| {
                    input_size[axis] as i128 + amounts[axis] as i128 + amounts[axes + axis] as i128
                };
                let size: Vec<usize> = (0..axes)
                    .map(|axis| padded(axis).clamp(0, isize::MAX as i128) as usize)
                    .collect();
                positive("padded size", &size.into(), axes)
            }
        }
    }
}
