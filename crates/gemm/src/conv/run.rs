//! The arguments of one run, and their check.

use conv_pack::source::Strides;
use conv_pack::{Element, Result, checked_product, ensure};

use super::layer::ImageShape;
use super::plan::Shared;
use super::{Epilogue, Job};
use crate::Workspace;

/// The tensors of one call to [`Plan::run_with`](crate::Plan::run_with).
///
/// ```
/// use conv_gemm::{Conv, Layout, Run, Workspace};
///
/// // Two layers write their channels side by side, so that nothing has to be concatenated.
/// let (image, mut both, mut workspace) = ([1.0, 2.0], [0.0; 4], Workspace::new());
/// for (first, weight) in [(0, 10.0_f32), (1, 100.0)] {
///     let plan = Conv::new(&[weight], &[1, 1, 1]).layout(Layout::Nhwc).plan(&[2])?;
///     plan.run_with(Run::new(&image, &mut both).output_channels(first, 2), &mut workspace)?;
/// }
/// assert_eq!(both, [10.0, 100.0, 20.0, 200.0]);
/// # Ok::<(), conv_gemm::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Run<'a, X = f32, Y = X> {
    input: &'a [X],
    output: &'a mut [Y],
    residual: Residual<&'a [Y]>,
    input_part: Option<Part>,
    output_part: Option<Part>,
}

#[derive(Clone, Copy, Debug)]
enum Residual<T> {
    None,
    Output,
    Other(T),
}

/// Where a layer's channels lie in a wider tensor.
#[derive(Clone, Copy, Debug)]
struct Part {
    first: usize,
    total: usize,
}

impl<'a, X: Element, Y: Element> Run<'a, X, Y> {
    /// From any number of whole images into as many.
    pub fn new(input: &'a [X], output: &'a mut [Y]) -> Self {
        Run { input, output, residual: Residual::None, input_part: None, output_part: None }
    }

    /// Adds a tensor of the layer's own output shape, after the bias and before the clamp. An `i32` sum wraps.
    pub fn residual(self, residual: &'a [Y]) -> Self {
        Run { residual: Residual::Other(residual), ..self }
    }

    /// Takes what the output holds as the residual, in place of any other: `y += conv(x)`.
    pub fn accumulate(self) -> Self {
        Run { residual: Residual::Output, ..self }
    }

    /// The input has `total` channels, and the layer reads its own from `first` on.
    pub fn input_channels(self, first: usize, total: usize) -> Self {
        Run { input_part: Some(Part { first, total }), ..self }
    }

    /// The output has `total` channels, and the layer writes its own from `first` on. The others are not touched.
    pub fn output_channels(self, first: usize, total: usize) -> Self {
        Run { output_part: Some(Part { first, total }), ..self }
    }
}

/// A [`Run`] without its types.
pub(super) struct Tensors<'a>(Run<'a, u8, u8>);

impl<'a, X: Element, Y: Element> From<Run<'a, X, Y>> for Tensors<'a> {
    fn from(Run { input, output, residual, input_part, output_part }: Run<'a, X, Y>) -> Self {
        let residual = match residual {
            Residual::None => Residual::None,
            Residual::Output => Residual::Output,
            Residual::Other(residual) => Residual::Other(bytemuck::cast_slice(residual)),
        };
        let (input, output) = (bytemuck::cast_slice(input), bytemuck::cast_slice_mut(output));
        Tensors(Run { input, output, residual, input_part, output_part })
    }
}

impl Part {
    fn check(part: Option<Part>, what: &str, shape: &ImageShape) -> Result<Part> {
        let (Part { first, total }, own) = (part.unwrap_or(Part { first: 0, total: shape.channels }), shape.channels);
        ensure!(own <= total && first <= total - own, "{own} {what} channels from {first} on do not fit in {total}");
        checked_product("an image", &[total, shape.pixels()])?;
        Ok(Part { first, total })
    }
}

impl Shared {
    /// The images in an input of `len` elements.
    pub fn batch(&self, len: usize, channels: usize) -> Result<usize> {
        let (size, image) = (&self.input.size, channels * self.input.pixels());
        ensure!(
            len.is_multiple_of(image),
            "the input has {len} elements, not a whole number of images of {image} ({channels} channels of {size:?})"
        );
        Ok(len / image)
    }

    pub fn workspace_bytes(&self) -> usize {
        Job::scratch_bytes(&self.methods).saturating_mul(rayon::current_num_threads())
    }

    pub fn run(&self, epilogue: &Epilogue, Tensors(run): Tensors<'_>, workspace: &mut Workspace) -> Result<()> {
        let [input_bytes, output_bytes] = self.formats.map(|format| format.bytes());
        let (from, to) =
            (Part::check(run.input_part, "input", &self.input)?, Part::check(run.output_part, "output", &self.output)?);
        let batch = self.batch(run.input.len() / input_bytes, from.total)?;
        let like_output = |what: &str, bytes: &[u8], channels: usize| {
            let (len, pixels) = (bytes.len() / output_bytes, self.output.pixels());
            ensure!(
                batch.checked_mul(channels * pixels) == Some(len),
                "the {what} has {len} elements, but its shape must be {:?}",
                self.layout.shape(batch, channels, &self.output.size)
            );
            Ok(Strides::dense(self.layout, channels, pixels))
        };
        let strides = like_output("output", run.output, to.total)?;
        let output = run.output.as_mut_ptr().wrapping_add(to.first * strides.channel * output_bytes);
        let residual = match run.residual {
            Residual::None => None,
            Residual::Output => Some((output.cast_const(), strides)),
            Residual::Other(other) => Some((other.as_ptr(), like_output("residual", other, self.output.channels)?)),
        };
        if batch == 0 {
            return Ok(());
        }
        let sink = epilogue.sink(self.isa, (output, strides), residual);
        let strides = Strides::dense(self.layout, from.total, self.input.pixels());
        let input = run.input[from.first * strides.channel * input_bytes..].as_ptr();
        let job = Job { batch, input, strides, bytes: epilogue.input, sink };
        // SAFETY: the lengths were checked against the shapes that the methods were planned for, `Plan`'s types are
        // the formats, and the output is borrowed exclusively.
        unsafe { job.run(&self.methods, workspace) }
    }
}
