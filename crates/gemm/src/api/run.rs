use conv_pack::Element;

use crate::kernel::finish::{OutputBytes, Residual};

/// The tensors of one call to [`Plan::run_with`](crate::Plan::run_with).
///
/// ```
/// use conv_gemm::{Conv, Layout, Run, Workspace};
///
/// // Two layers write their channels side by side, so that nothing has to be concatenated.
/// let image = [1.0, 2.0];
/// let mut both = [0.0; 4];
/// let mut workspace = Workspace::new();
/// for (first, weight) in [(0, 10.0_f32), (1, 100.0)] {
///     let plan = Conv::new(&[weight], &[1, 1, 1])
///         .layout(Layout::Nhwc)
///         .plan(&[2])?;
///     plan.run_with(
///         Run::new(&image, &mut both).output_channels(first, 2),
///         &mut workspace,
///     )?;
/// }
/// assert_eq!(both, [10.0, 100.0, 20.0, 200.0]);
/// # Ok::<(), conv_gemm::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Run<'a, X = f32, Y = X> {
    pub(super) input: &'a [X],
    pub(super) output: &'a mut [Y],
    pub(super) residual: Residual<&'a [Y]>,
    pub(super) input_channels: Option<Channels>,
    pub(super) output_channels: Option<Channels>,
}

/// Where a layer's channels lie in a wider tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Channels {
    pub(super) first: usize,
    pub(super) total: usize,
}

impl<'a, X: Element, Y: Element> Run<'a, X, Y> {
    /// From any number of whole images into as many.
    pub fn new(input: &'a [X], output: &'a mut [Y]) -> Self {
        Run {
            input,
            output,
            residual: Residual::None,
            input_channels: None,
            output_channels: None,
        }
    }

    /// Adds a tensor of the layer's own output shape, after the bias unless the layer takes its
    /// [residual last](crate::Conv::residual_last). An `i32` sum wraps.
    pub fn residual(self, residual: &'a [Y]) -> Self {
        Run {
            residual: Residual::Other(residual),
            ..self
        }
    }

    /// Takes what the output holds as the residual, in place of any other: `y += conv(x)`.
    pub fn accumulate(self) -> Self {
        Run {
            residual: Residual::Output,
            ..self
        }
    }

    /// The input has `total` channels, and the layer reads its own from `first` on.
    pub fn input_channels(self, first: usize, total: usize) -> Self {
        Run {
            input_channels: Some(Channels { first, total }),
            ..self
        }
    }

    /// The output has `total` channels, and the layer writes its own from `first` on. The others
    /// are not touched.
    pub fn output_channels(self, first: usize, total: usize) -> Self {
        Run {
            output_channels: Some(Channels { first, total }),
            ..self
        }
    }

    pub(super) fn into_bytes(self) -> RunBytes<'a> {
        let Run {
            input,
            output,
            residual,
            input_channels,
            output_channels,
        } = self;
        let residual = match residual {
            Residual::None => Residual::None,
            Residual::Output => Residual::Output,
            Residual::Other(residual) => Residual::Other(bytemuck::cast_slice(residual)),
        };
        let output = OutputBytes::Written(bytemuck::cast_slice_mut(output));
        RunBytes {
            input: bytemuck::cast_slice(input),
            output,
            residual,
            input_channels,
            output_channels,
        }
    }
}

/// A [`Run`] without its element types.
pub struct RunBytes<'a> {
    pub(super) input: &'a [u8],
    pub(super) output: OutputBytes<'a>,
    pub(super) residual: Residual<&'a [u8]>,
    pub(super) input_channels: Option<Channels>,
    pub(super) output_channels: Option<Channels>,
}
