use std::marker::PhantomData;
use std::sync::Arc;

use conv_pack::buffer::zeros;
use conv_pack::{Element, Format, Isa, Layout, Result, checked_product};

use super::filters::Magnitudes;
use super::layer::ImageShape;
use super::run::Tensors;
use super::{Algorithm, Epilogue, Layer, Method, OutputStage, Packings, Run, planner};
use crate::{Byte, Quantization, Workspace};

/// A layer made ready for one image size. It is immutable, cheap to clone, and may run on many threads at once.
///
/// It shares the packed weights with its [`Conv`](crate::Conv), but not the originals. An image gives the same bits
/// whatever the threads, the batch and its place in the batch.
#[derive(Clone, Debug)]
pub struct Plan<X = f32, Y = X> {
    shared: Arc<Shared>,
    epilogue: Arc<Epilogue>,
    types: PhantomData<fn(X) -> Y>,
}

/// All that does not depend on the input's quantization.
#[derive(Debug)]
pub(super) struct Shared {
    pub formats: [Format; 2],
    pub layout: Layout,
    pub input: ImageShape,
    pub output: ImageShape,
    pub isa: Isa,
    algorithm: Algorithm,
    name: String,
    pub methods: Vec<Box<dyn Method>>,
    stage: OutputStage,
    magnitudes: Vec<Arc<Magnitudes>>,
}

impl Shared {
    fn new(
        layer: &Layer,
        packings: &Packings,
        formats: [Format; 2],
        input_size: &[usize],
    ) -> Result<(Shared, Epilogue)> {
        let checked = layer.check(packings, formats[0], input_size)?;
        let magnitudes = checked.magnitudes()?;
        let epilogue = Epilogue::new(&layer.stage, formats, checked.output.channels, layer.input, &magnitudes)?;

        let choice = planner::choose(layer, &checked.parts)?;
        let mut methods: Vec<_> =
            checked.parts.iter().map(|(problem, filters)| choice.prepare(problem, filters)).collect::<Result<_>>()?;
        methods.extend(checked.gaps.map(|gaps| Box::new(gaps) as Box<dyn Method>));
        let shared = Shared {
            formats,
            layout: layer.layout,
            input: checked.input,
            output: checked.output,
            isa: checked.isa,
            algorithm: choice.algorithm(),
            name: choice.to_string(),
            methods,
            stage: layer.stage.clone(),
            magnitudes,
        };
        Ok((shared, epilogue))
    }
}

impl<X: Element, Y: Element> Plan<X, Y> {
    pub(super) fn new(layer: &Layer, packings: &Packings, input_size: &[usize]) -> Result<Self> {
        let (shared, epilogue) = Shared::new(layer, packings, [X::FORMAT, Y::FORMAT], input_size)?;
        Ok(Plan { shared: Arc::new(shared), epilogue: Arc::new(epilogue), types: PhantomData })
    }

    /// Convolves any number of whole images into a new vector.
    ///
    /// # Errors
    /// The slice is not a whole number of images, or memory cannot be allocated.
    pub fn run(&self, images: &[X]) -> Result<Vec<Y>> {
        let batch = self.shared.batch(images.len(), self.shared.input.channels)?;
        let mut output = zeros(checked_product("the output", &self.output_shape(batch))?)?;
        self.run_into(images, &mut output, &mut Workspace::new())?;
        Ok(output)
    }

    /// Convolves any number of whole images into `output`.
    ///
    /// # Errors
    /// A length is wrong, or the workspace cannot grow. The output is then untouched.
    pub fn run_into(&self, images: &[X], output: &mut [Y], workspace: &mut Workspace) -> Result<()> {
        self.run_with(Run::new(images, output), workspace)
    }

    /// The same with a residual, or with tensors that are part of wider ones.
    ///
    /// # Errors
    /// A length or a range of channels is wrong, or the workspace cannot grow. The output is then untouched.
    pub fn run_with(&self, run: Run<'_, X, Y>, workspace: &mut Workspace) -> Result<()> {
        self.shared.run(&self.epilogue, Tensors::from(run), workspace)
    }

    /// The elements of one input image.
    pub fn input_len(&self) -> usize {
        self.shared.input.len()
    }

    /// The elements of one output image.
    pub fn output_len(&self) -> usize {
        self.shared.output.len()
    }

    /// The shape of a batch of inputs, in the order of the layout.
    pub fn input_shape(&self, batch: usize) -> Vec<usize> {
        self.shared.layout.shape(batch, self.shared.input.channels, &self.shared.input.size)
    }

    /// The shape of a batch of outputs, in the order of the layout.
    pub fn output_shape(&self, batch: usize) -> Vec<usize> {
        self.shared.layout.shape(batch, self.shared.output.channels, &self.shared.output.size)
    }

    /// The spatial size of the output, which the next layer is planned for.
    pub fn output_size(&self) -> &[usize] {
        &self.shared.output.size
    }

    /// The algorithm that was chosen. It is never [`Algorithm::Auto`].
    pub fn algorithm(&self) -> Algorithm {
        self.shared.algorithm
    }

    /// The algorithm's name, and then its variant or tile, in words that may change.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// The instruction set that the plan runs on.
    pub fn isa(&self) -> Isa {
        self.shared.isa
    }

    /// The size of the packed weights.
    pub fn weight_bytes(&self) -> usize {
        self.shared.methods.iter().map(|method| method.weight_bytes()).sum()
    }

    /// The most that a [`Workspace`] grows to for this plan, on all threads of the current pool and for any batch.
    pub fn workspace_bytes(&self) -> usize {
        self.shared.workspace_bytes()
    }
}

impl<X: Byte, Y: Element> Plan<X, Y> {
    /// The same plan for another scale and zero point of the input. Nothing is packed again, so this suits dynamic
    /// quantization.
    ///
    /// # Errors
    /// The scale or zero point is not valid, or with them the sums could pass 32 bits.
    pub fn with_input_quantization(&self, input: Quantization) -> Result<Self> {
        let Shared { stage, formats, output, magnitudes, .. } = &*self.shared;
        let epilogue = Epilogue::new(stage, *formats, output.channels, input, magnitudes)?;
        Ok(Plan { epilogue: Arc::new(epilogue), ..self.clone() })
    }
}
