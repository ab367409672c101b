use std::marker::PhantomData;
use std::sync::Arc;

use conv_pack::{Element, Isa, Layout, Result};

use super::ready::{Numbers, Ready};
use super::run::Run;
use crate::algo::counts::Counts;
use crate::exec::workspace::Workspace;
use crate::layer::algorithm::Algorithm;
use crate::layer::description::Layer;
use crate::layer::element::Byte;
use crate::layer::filters::Planning;
use crate::layer::quantization::Quantization;
use crate::layer::stage::Formats;

/// A layer made ready for one image size. It is immutable, cheap to clone, and may run on many
/// threads at once.
///
/// A plan shares the packed weights with its [`Conv`](crate::Conv). A plan that reads the
/// originals, as the guard of a transform may, shares those too. An image gives the same bits
/// whatever the threads, the batch and its place in the batch.
#[derive(Clone, Debug)]
pub struct Plan<X = f32, Y = X> {
    pub(super) ready: Arc<Ready>,
    pub(super) numbers: Arc<Numbers>,
    types: PhantomData<fn(X) -> Y>,
}

impl<X: Element, Y: Element> Plan<X, Y> {
    /// Checks, chooses and packs. With a `name`, only that variant is chosen.
    pub(super) fn new(
        layer: &Layer,
        planning: Planning<'_>,
        input_size: &[usize],
        name: Option<&str>,
    ) -> Result<Self> {
        let (ready, numbers) =
            Ready::new(layer, planning, Formats::of::<X, Y>(), input_size, name)?;
        Ok(Plan {
            ready: Arc::new(ready),
            numbers: Arc::new(numbers),
            types: PhantomData,
        })
    }

    pub(super) fn with_ready(&self, ready: Ready) -> Self {
        Plan {
            ready: Arc::new(ready),
            ..self.clone()
        }
    }

    pub(super) fn batch(&self, images: &[X]) -> Result<usize> {
        self.ready.batch(images.len(), self.ready.input.channels)
    }

    /// Convolves any number of whole images into `output`.
    ///
    /// # Errors
    /// A length is wrong, or the workspace cannot grow. The output is then untouched. A run that is
    /// [cancelled](crate::Cancel) leaves it written in part.
    pub fn run_into(
        &self,
        images: &[X],
        output: &mut [Y],
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.run_with(Run::new(images, output), workspace)
    }

    /// [`run_into`](Self::run_into) with a residual, or with tensors that are part of wider ones.
    ///
    /// # Errors
    /// It fails as [`run_into`](Self::run_into) does, or if a range of channels is wrong.
    pub fn run_with(&self, run: Run<'_, X, Y>, workspace: &mut Workspace) -> Result<()> {
        self.ready.run(&self.numbers, run.into_bytes(), workspace)
    }

    /// The elements of one input image.
    pub fn input_len(&self) -> usize {
        self.ready.input.len()
    }

    /// The elements of one output image.
    pub fn output_len(&self) -> usize {
        self.ready.output.len()
    }

    /// The shape of a batch of inputs, in the order of the layout.
    pub fn input_shape(&self, batch: usize) -> Vec<usize> {
        self.ready
            .layout
            .shape(batch, self.ready.input.channels, &self.ready.input.size)
    }

    /// The shape of a batch of outputs, in the order of the layout.
    pub fn output_shape(&self, batch: usize) -> Vec<usize> {
        self.ready
            .layout
            .shape(batch, self.ready.output.channels, &self.ready.output.size)
    }

    /// The order of the input, the output and the residual.
    pub fn layout(&self) -> Layout {
        self.ready.layout
    }

    /// The spatial size that it was planned for.
    pub fn input_size(&self) -> &[usize] {
        &self.ready.input.size
    }

    /// The spatial size of the output, which the next layer is planned for.
    pub fn output_size(&self) -> &[usize] {
        &self.ready.output.size
    }

    /// The algorithm that was chosen. It is never [`Algorithm::Auto`].
    pub fn algorithm(&self) -> Algorithm {
        self.ready.algorithm
    }

    /// The algorithm's name, and then its variant or tile, in words that may change.
    pub fn name(&self) -> &str {
        &self.ready.name
    }

    /// The instruction set that the plan runs on.
    pub fn isa(&self) -> Isa {
        self.ready.isa
    }

    /// The size of the weights as its kernels read them: packed, or transformed.
    pub fn weight_bytes(&self) -> usize {
        self.ready.schedule.weight_bytes()
    }

    /// The most that a [`Workspace`] grows to for this plan, on all threads of the current rayon
    /// pool and for any batch.
    pub fn workspace_bytes(&self) -> usize {
        self.ready.schedule.workspace_bytes()
    }

    /// The planner's estimate of the cycles that one image takes one core. It is rough, and tells
    /// whether waking threads is worth it.
    pub fn estimated_cycles(&self) -> f64 {
        self.ready.schedule.cycles()
    }

    /// How large whole numbers may be, for a layer in f64 to add up their products exactly.
    ///
    /// While the largest input times the largest weight is below this, rounding a sum to the
    /// nearest whole number provably gives the exact one. It is 0 where nothing is proved: in any
    /// other type, for Winograd, and for a filter that runs as one pass for each axis. A bias, a
    /// residual and an activation come on top.
    pub fn exact_products_below(&self) -> f64 {
        self.ready.exact_products
    }

    /// The work that the planner counted, for fitting its prices.
    #[doc(hidden)]
    pub fn counts(&self) -> Counts {
        self.ready.counts
    }
}

impl<X: Byte, Y: Element> Plan<X, Y> {
    /// A copy of this plan for another scale and zero point of the input. Nothing is packed again,
    /// so this suits dynamic quantization.
    ///
    /// # Errors
    /// The scale or zero point is not valid, or with them the sums could pass 32 bits.
    pub fn with_input_quantization(&self, input: Quantization) -> Result<Self> {
        Ok(Plan {
            numbers: Arc::new(self.ready.numbers(input)?),
            ..self.clone()
        })
    }
}
