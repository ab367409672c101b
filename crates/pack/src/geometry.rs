use crate::axis::Axis;
use crate::{Layout, Padding, PerAxis, Result, checked_extent, checked_product, ensure};

/// The shape of a convolution's input side, checked: sizes, strides, dilations, pads, groups and
/// layout.
///
/// A geometry defines the virtual matrix of each group. Rows are output pixels in row-major order,
/// image after image. Columns are the filter's taps in row-major order, and within each tap the
/// group's channels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Depth, height and width. With fewer axes, the first are unused.
    axes: [Axis; 3],
    rank: usize,
    channels: usize,
    groups: usize,
    layout: Layout,
}

/// Collects the options of a [`Geometry`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GeometryBuilder {
    channels: usize,
    input_size: Vec<usize>,
    kernel_size: Vec<usize>,
    stride: PerAxis,
    dilation: PerAxis,
    padding: Padding,
    groups: usize,
    layout: Layout,
}

impl Geometry {
    /// Starts to describe a filter of `kernel_size` over images of `input_size`, with 1 to 3
    /// spatial axes and `channels` channels over all groups.
    pub fn builder(
        channels: usize,
        input_size: &[usize],
        kernel_size: &[usize],
    ) -> GeometryBuilder {
        GeometryBuilder {
            channels,
            input_size: input_size.to_vec(),
            kernel_size: kernel_size.to_vec(),
            stride: 1.into(),
            dilation: 1.into(),
            padding: 0.into(),
            groups: 1,
            layout: Layout::default(),
        }
    }

    /// The input's channels over all groups.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The number of groups, each with a virtual matrix of its own.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The order of the input's axes.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The spatial size of the input.
    pub fn input_size(&self) -> Vec<usize> {
        self.axes[3 - self.rank..]
            .iter()
            .map(|axis| axis.input)
            .collect()
    }

    /// The spatial size of the output.
    pub fn output_size(&self) -> Vec<usize> {
        self.axes[3 - self.rank..]
            .iter()
            .map(|axis| axis.output)
            .collect()
    }

    /// The elements of one input image.
    pub fn input_len(&self) -> usize {
        self.channels * self.axes.iter().map(|axis| axis.input).product::<usize>()
    }

    /// The rows that each image gives the virtual matrix: its output pixels.
    pub fn rows_per_image(&self) -> usize {
        self.axes.iter().map(|axis| axis.output).product()
    }

    /// The taps of the filter.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// The columns of the virtual matrix: taps times the channels of a group.
    pub fn depth(&self) -> usize {
        self.taps() * (self.channels / self.groups)
    }

    /// Whether the virtual matrix is the input itself: a 1x1 filter without stride or padding.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(Axis::is_identity)
    }

    /// Depth, height and width. With fewer spatial axes, the first are unused and have size 1.
    pub fn axes(&self) -> &[Axis; 3] {
        &self.axes
    }
}

impl GeometryBuilder {
    /// The step from one output to the next. Default 1.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self {
            stride: stride.into(),
            ..self
        }
    }

    /// The step from one tap to the next. Default 1.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self {
            dilation: dilation.into(),
            ..self
        }
    }

    /// The padding around the image. Default none.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self {
            padding: padding.into(),
            ..self
        }
    }

    /// The number of groups that the channels fall into. Default 1.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The order of the input's axes. Default [`Layout::Nchw`].
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Checks the options.
    ///
    /// # Errors
    /// A size, stride or dilation of 0, a list of the wrong length, groups that do not divide the
    /// channels, a filter that reaches past the padded image, or a size that is too large.
    pub fn build(&self) -> Result<Geometry> {
        let rank = self.input_size.len();
        let mut axes = self.unpadded_axes()?;
        for (index, axis) in axes[3 - rank..].iter_mut().enumerate() {
            let Axis {
                input,
                kernel,
                stride,
                dilation,
                ..
            } = *axis;
            let reach = (kernel - 1) * dilation + 1;
            let same = ((input - 1) / stride * stride + reach).saturating_sub(input);
            let [before, after] = self.padding.resolve(index, rank, same)?;
            let padded = checked_extent(
                format_args!("size {input} with pads {before} and {after}"),
                input as u128 + before as u128 + after as u128,
            )?;
            ensure!(
                reach <= padded,
                "the filter reaches over {reach} positions on axis {index} (kernel {kernel}, \
                 dilation {dilation}), but the input has {input} and its pads {before} and {after}"
            );
            axis.output = (padded - reach) / stride + 1;
            axis.pad = before as isize;
        }
        let geometry = Geometry {
            axes,
            rank,
            channels: self.channels,
            groups: self.groups,
            layout: self.layout,
        };
        checked_product("an output channel", &geometry.output_size())?;
        Ok(geometry)
    }

    /// Checks all but the padding, and gives the axes without their pad and output.
    #[doc(hidden)]
    pub fn unpadded_axes(&self) -> Result<[Axis; 3]> {
        let Self {
            channels,
            groups,
            input_size,
            kernel_size,
            ..
        } = self;
        let rank = kernel_size.len();
        ensure!(
            (1..=3).contains(&rank),
            "the filter {kernel_size:?} has {rank} spatial axes: 1 to 3 are supported"
        );
        ensure!(
            input_size.len() == rank,
            "the image size {input_size:?} and the filter {kernel_size:?} differ in axes"
        );
        ensure!(
            *groups > 0 && channels % groups == 0,
            "{groups} groups do not divide {channels} input channels"
        );
        let strides = self.stride.resolve("stride", rank)?;
        let dilations = self.dilation.resolve("dilation", rank)?;
        let sizes = [
            ("image size", input_size),
            ("filter size", kernel_size),
            ("stride", &strides),
            ("dilation", &dilations),
        ];
        for (what, values) in sizes {
            ensure!(
                !values.contains(&0),
                "{what} {values:?}: every value must be at least 1"
            );
            checked_extent(
                format_args!("{what} {values:?}"),
                values.iter().copied().max().unwrap_or(0) as u128,
            )?;
        }
        ensure!(*channels > 0, "0 input channels: there must be at least 1");
        checked_product("an image", &[&[*channels], &input_size[..]].concat())?;
        checked_product("a filter", &[&[*channels], &kernel_size[..]].concat())?;

        let mut axes = [Axis::identity(1); 3];
        for (index, axis) in axes[3 - rank..].iter_mut().enumerate() {
            let kernel = kernel_size[index];
            let stride = strides[index];
            let dilation = dilations[index];
            checked_extent(
                format_args!("kernel {kernel} with dilation {dilation}"),
                kernel as u128 * dilation as u128,
            )?;
            *axis = Axis {
                input: input_size[index],
                output: 0,
                kernel,
                stride,
                dilation,
                pad: 0,
            };
        }
        Ok(axes)
    }
}
