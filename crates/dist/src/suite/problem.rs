//! The sizes of a benchmark problem. They are worked out here, apart from the library, which is
//! held to them.

use conv_gemm::{Conv, Element};

use crate::shape::elements;

/// One spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Size of the input.
    pub input: usize,
    /// Number of taps.
    pub kernel: usize,
    /// Step between windows.
    pub stride: usize,
    /// Step between taps; 1 is a dense filter.
    pub dilation: usize,
    /// The leading and the trailing pad.
    pub pads: [usize; 2],
    /// Extra outputs at the end of a transposed layer.
    pub output_padding: usize,
}

/// A convolution over a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Number of images.
    pub batch: usize,
    /// Input channels of all groups.
    pub channels: usize,
    /// Output channels of all groups.
    pub filters: usize,
    /// Number of groups, at least 1.
    pub groups: usize,
    /// Whether the convolution is transposed.
    pub transposed: bool,
    /// The spatial axes, outermost first.
    pub axes: Vec<Axis>,
}

impl Problem {
    fn per_axis(&self, value: impl Fn(&Axis) -> usize) -> Vec<usize> {
        self.axes.iter().map(value).collect()
    }

    /// The spatial size of an input image.
    pub fn input_size(&self) -> Vec<usize> {
        self.per_axis(|axis| axis.input)
    }

    /// The spatial size of an output image; 0 along an axis that leaves no output.
    pub fn output_size(&self) -> Vec<usize> {
        self.per_axis(|axis| {
            let reach = axis
                .kernel
                .saturating_sub(1)
                .saturating_mul(axis.dilation)
                .saturating_add(1);
            let pads = axis.pads[0].saturating_add(axis.pads[1]);
            if self.transposed {
                let last = axis.input.saturating_sub(1).saturating_mul(axis.stride);
                last.saturating_add(reach)
                    .saturating_add(axis.output_padding)
                    .saturating_sub(pads)
            } else {
                axis.input
                    .saturating_add(pads)
                    .checked_sub(reach)
                    .map_or(0, |room| room / axis.stride + 1)
            }
        })
    }

    /// K x C/G x kernel, or C x K/G x kernel when transposed.
    pub fn weight_shape(&self) -> Vec<usize> {
        let (outer, inner) = if self.transposed {
            (self.channels, self.filters)
        } else {
            (self.filters, self.channels)
        };
        [
            vec![outer, inner / self.groups],
            self.per_axis(|axis| axis.kernel),
        ]
        .concat()
    }

    /// Elements of the whole input.
    pub fn input_len(&self) -> usize {
        elements(&[self.batch, self.channels, elements(&self.input_size())])
    }

    /// Elements of the whole output.
    pub fn output_len(&self) -> usize {
        elements(&[self.batch, self.filters, elements(&self.output_size())])
    }

    /// Elements of the weights.
    pub fn weight_len(&self) -> usize {
        elements(&self.weight_shape())
    }

    /// The weights of one output channel.
    pub fn depth(&self) -> usize {
        self.weight_len() / self.filters.max(1)
    }

    /// Two for each multiply-add of the plain algorithm.
    pub fn operations(&self) -> f64 {
        let positions = if self.transposed {
            self.input_size()
        } else {
            self.output_size()
        };
        2.0 * self.batch as f64 * elements(&positions) as f64 * self.weight_len() as f64
    }

    /// Gives a layer this problem's groups, strides, dilations and pads, and transposes it if need
    /// be.
    pub fn shape<X: Element, Y: Element>(&self, conv: Conv<X, Y>) -> Conv<X, Y> {
        let conv = conv
            .groups(self.groups)
            .stride(self.per_axis(|axis| axis.stride))
            .dilation(self.per_axis(|axis| axis.dilation))
            .padding(
                [
                    self.per_axis(|axis| axis.pads[0]),
                    self.per_axis(|axis| axis.pads[1]),
                ]
                .concat(),
            );
        if self.transposed {
            conv.transposed()
                .output_padding(self.per_axis(|axis| axis.output_padding))
        } else {
            conv
        }
    }
}
