//! Runs several layers in one call, on arrays of bytes that Python has laid out.

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Quantization, Workspace};
use pyo3::prelude::*;

use crate::gating::Images;
use crate::layer::Layer;
use crate::tensors::{LayerBytes, Memory, Tensors, memories};
use crate::threads::Threads;
use crate::torch_pool::TorchPool;

/// The values that one thread quantizes at a time.
const QUANTIZED_AT_ONCE: usize = 16 << 10;

/// A tensor at the start of an array, and the first of its channels that a step uses.
#[derive(Clone, Copy, FromPyObject)]
struct Place {
    array: usize,
    bytes: usize,
    first: usize,
    channels: usize,
}

#[derive(FromPyObject)]
enum Work {
    /// With the size of its input.
    Layer(Py<Layer>, Vec<usize>),
    /// Floats become bytes of this scale and zero point.
    Quantize(f32, i32),
    Mean {
        averaged_pixels: usize,
    },
    /// The input has a pixel for each image, which multiplies the residual.
    Gate {
        gated_pixels: usize,
    },
}

#[derive(FromPyObject)]
struct Step {
    work: Work,
    input: Place,
    output: Place,
    residual: Option<Place>,
}

impl Step {
    fn run(&self, memories: &mut [Memory<'_>], threads: &Threads, workspace: &mut Workspace) -> conv_gemm::Result<()> {
        let Memory::Writable(whole) = std::mem::take(&mut memories[self.output.array]) else {
            panic!("a step writes to an input")
        };
        let read = |place: Place| match &memories[place.array] {
            Memory::Readable(bytes) => &bytes[..place.bytes],
            Memory::Writable(bytes) => &bytes[..place.bytes],
            Memory::Taken => panic!("a step reads its own output"),
        };
        let (input, output) = (read(self.input), &mut whole[..self.output.bytes]);
        let accumulates = self.residual.is_some_and(|residual| residual.array == self.output.array);
        let residual = self.residual.filter(|_| !accumulates).map(read);
        let images = |pixels| Images { pixels, channels: self.input.channels };
        match &self.work {
            Work::Layer(layer, size) => {
                let tensors = Tensors { input, output, residual };
                let channels = [self.input, self.output].map(|place| (place.first, place.channels));
                layer.get().conv.run_on_bytes(size, LayerBytes { tensors, accumulates, channels }, workspace)?;
            }
            &Work::Quantize(scale, zero_point) => {
                let quantization = Quantization::new(scale, zero_point);
                // This checks the numbers, once for all parts.
                quantization.quantize::<u8>(&[], &mut [])?;
                let values = &cast_slice::<_, f32>(input)[..output.len()];
                let parts = values.chunks(QUANTIZED_AT_ONCE).zip(output.chunks_mut(QUANTIZED_AT_ONCE));
                threads.share(parts, |(values, bytes)| drop(quantization.quantize(values, bytes)));
            }
            &Work::Mean { averaged_pixels } => {
                images(averaged_pixels).mean(cast_slice(input), cast_slice_mut(output), threads)
            }
            &Work::Gate { gated_pixels } => {
                images(gated_pixels).gate(cast_slice(input), residual.map(cast_slice), cast_slice_mut(output), threads)
            }
        }
        memories[self.output.array] = Memory::Writable(whole);
        Ok(())
    }
}

#[pyclass(frozen)]
pub struct Chain {
    steps: Vec<Step>,
    /// The first so many arrays are only read.
    inputs: usize,
    /// Without it, the package's own pool serves.
    pool: Option<TorchPool>,
}

#[pymethods]
impl Chain {
    #[new]
    fn new(steps: Vec<Step>, inputs: usize, pool: Option<TorchPool>) -> Self {
        Chain { steps, inputs, pool }
    }

    fn run(&self, py: Python<'_>, mut arrays: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let threads = self.pool.map_or_else(|| Threads::for_work(py, usize::MAX), |pool| Ok(Threads::Torch(pool)))?;
        let mut memories = memories(&mut arrays, self.inputs)?;
        threads.run(py, |workspace| self.steps.iter().try_for_each(|step| step.run(&mut memories, &threads, workspace)))
    }
}
