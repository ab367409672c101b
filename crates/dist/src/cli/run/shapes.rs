//! Matches the shapes of the input and the weights, whose files may leave out axes of size 1.

use anyhow::{Result, bail, ensure};
use conv_gemm::Layout;

use super::npy::Array;
use crate::cli::flags::SharedFlags;

/// The sizes of a layer, with every axis.
pub struct Shapes {
    pub batch: usize,
    /// The spatial size of an image.
    pub size: Vec<usize>,
    pub weight: Vec<usize>,
    /// The axes that the input's file leaves out, in ascending order.
    omitted_axes: Vec<usize>,
}

impl Shapes {
    pub fn new(input: &Array, weight: &Array, flags: &SharedFlags) -> Result<Self> {
        let SharedFlags {
            layout,
            groups,
            transposed,
            ..
        } = *flags;
        let x = &input.shape;
        let w = &weight.shape;
        let full_weight = match w.len() {
            1 | 2 if x.len() == w.len() => [&[1, 1], &w[..]].concat(),
            3..=5 => w.clone(),
            _ => bail!(
                "{} has shape {w:?} for an input of shape {x:?}; expected 3 to 5 axes, K x C/G x \
                 kernel, or a bare filter and a bare input that both have 1 or 2",
                weight.label
            ),
        };
        let axes = full_weight.len();
        let channel_axis = if layout == Layout::Nhwc { axes - 1 } else { 1 };
        let omitted_axes = match axes.checked_sub(x.len()) {
            Some(0) => vec![],
            Some(1) => vec![0],
            _ if w.len() < axes => vec![0, channel_axis],
            _ => bail!(
                "{} has shape {x:?}; expected {axes} axes as the weights have, the batch first, \
                 or {} without a batch",
                input.label,
                axes - 1
            ),
        };
        let mut size = x.clone();
        for &axis in &omitted_axes {
            size.insert(axis, 1);
        }
        let channels = size.remove(channel_axis);
        let batch = size.remove(0);
        let expected = if transposed {
            full_weight[0]
        } else {
            full_weight[1].saturating_mul(groups)
        };
        ensure!(
            channels == expected,
            "{} of shape {x:?} has {channels} channels with --layout {layout}; weights of shape \
             {w:?} with --groups {groups} take {expected}",
            input.label
        );
        Ok(Self {
            batch,
            size,
            weight: full_weight,
            omitted_axes,
        })
    }

    /// The output's file leaves out the same axes as the input's.
    pub fn of_output_file(&self, mut shape: Vec<usize>) -> Vec<usize> {
        for &axis in self.omitted_axes.iter().rev() {
            shape.remove(axis);
        }
        shape
    }
}
