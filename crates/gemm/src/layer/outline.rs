//! What a layer tells of itself, for code that puts layers together.

use std::ops::Range;

use conv_pack::Layout;

/// The shape of a [`Conv`](crate::Conv), and what it does to its finished sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outline {
    /// The input's channels over all groups.
    pub input_channels: usize,
    /// The output's channels over all groups.
    pub output_channels: usize,
    /// Into how many groups the channels fall.
    pub groups: usize,
    /// The number of spatial axes.
    pub axes: usize,
    /// The positions in a filter.
    pub taps: usize,
    /// Whether the layer is a transposed convolution.
    pub is_transposed: bool,
    /// Whether the layer has an activation or slopes.
    pub has_activation: bool,
    /// Whether the layer has a clamp, as a ReLU is.
    pub has_clamp: bool,
    /// Whether a run's residual is added after the activation and the clamp.
    pub takes_residual_last: bool,
    /// Whether the layer allows only plain sums.
    pub is_strict: bool,
    pub(super) weight_layout: Layout,
}

/// Neighbouring weights that all lead from one input channel to one output channel.
pub struct Link {
    pub input: usize,
    pub output: usize,
    pub weights: Range<usize>,
}

impl Outline {
    /// Visits all weights, in the order that they are stored in.
    pub(crate) fn for_each_link(&self, mut visit: impl FnMut(Link)) {
        let mut sides = [self.output_channels, self.input_channels];
        if self.is_transposed {
            sides.reverse();
        }
        let [rows, columns] = sides;
        let group_rows = rows / self.groups;
        let group_columns = columns / self.groups;
        let len = if self.weight_layout == Layout::Nhwc {
            1
        } else {
            self.taps
        };
        let mut start = 0;
        for row in 0..rows {
            let first = row / group_rows * group_columns;
            for _ in 0..self.taps / len {
                for column in first..first + group_columns {
                    let weights = start..start + len;
                    visit(match self.is_transposed {
                        true => Link {
                            input: row,
                            output: column,
                            weights,
                        },
                        false => Link {
                            input: column,
                            output: row,
                            weights,
                        },
                    });
                    start += len;
                }
            }
        }
    }
}
