//! Runs a layer on the engine, if the engine can take it.

use std::any::Any;
use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Module, Result, Storage, Tensor, WithDType};
use candle_nn::Activation;
use conv_gemm::{
    Activation as Fused, Conv, Element, Error, Float, Precision, Workspace, bf16, f16,
};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The elements that one task hashes, or searches for NaN.
const TASK_ELEMENTS: usize = 64 << 10;

thread_local! {
    /// A run takes the workspace out, since rayon may start another run on the same thread
    /// meanwhile.
    static WORKSPACE: Cell<Workspace> = Cell::default();
}

/// A layer, whichever module it comes from.
pub struct Layer<'a> {
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub rank: usize,
    pub padding: usize,
    pub stride: usize,
    pub dilation: usize,
    pub groups: usize,
    /// `None` unless the layer is transposed.
    pub output_padding: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Hashes {
    weight: u64,
    bias: u64,
}

#[derive(Clone, Debug)]
struct Packed {
    /// A `Conv` of the weights' type.
    conv: Arc<dyn Any + Send + Sync>,
    /// The hashes of the tensors that the `Conv` was made of.
    hashes: Hashes,
}

/// What the engine does in place of one of candle's activations.
struct Finish {
    curve: Option<Fused>,
    low: f32,
    high: f32,
}

/// Starts a `Conv` with all that depends on the type of its sums: the weights, the bias and the
/// activation.
type Start<T> = fn(&Layer<'_>, Option<Activation>) -> Result<Conv<T>>;

#[derive(Clone, Debug, Default)]
pub struct Engine {
    packed: Arc<Mutex<Option<Packed>>>,
    pub activation: Option<Activation>,
    pub frozen: bool,
    pub precision: Precision,
}

impl Engine {
    /// An engine with these options, and with nothing packed.
    pub fn afresh(&self) -> Engine {
        Engine {
            packed: Arc::default(),
            ..*self
        }
    }

    /// Runs a layer on the engine if it can, and otherwise `original`, which is that layer on
    /// candle's operators.
    pub fn forward(
        &self,
        layer: &Layer<'_>,
        original: &impl Module,
        input: &Tensor,
    ) -> Result<Tensor> {
        let suits = |tensor: &Tensor| {
            tensor.device().is_cpu() && !tensor.track_op() && tensor.dtype() == input.dtype()
        };
        let ranks_fit = [input, layer.weight]
            .iter()
            .all(|tensor| tensor.rank() == layer.rank + 2);
        let takes =
            ranks_fit && suits(input) && suits(layer.weight) && layer.bias.is_none_or(suits);
        let output = match input.dtype() {
            DType::F32 if takes => self.run(layer, input, summed_in_f32::<f32>)?,
            DType::F16 if takes => self.run(layer, input, summed_in_f32::<f16>)?,
            DType::BF16 if takes => self.run(layer, input, summed_in_f32::<bf16>)?,
            DType::F64 if takes => self.run(layer, input, summed_in_f64)?,
            _ => None,
        };
        match output {
            Some(output) if self.activation.and_then(fused).is_some() => Ok(output),
            Some(output) => self.activation.as_ref().forward(&output),
            None => self.activation.as_ref().forward(&original.forward(input)?),
        }
    }

    /// `None` if the engine refuses the layer.
    fn run<T: Element + WithDType>(
        &self,
        layer: &Layer<'_>,
        input: &Tensor,
        start: Start<T>,
    ) -> Result<Option<Tensor>> {
        let conv = self.conv(layer, start)?;
        let input = input.contiguous()?;
        let size = &input.dims()[2..];
        let weights = layer.weight.dims();
        let channels = if layer.output_padding.is_some() {
            weights[0]
        } else {
            weights[1].saturating_mul(layer.groups)
        };
        if input.dims()[1] != channels {
            return Ok(None);
        }
        let mut workspace = WORKSPACE.take();
        let mut run = |images: &[T]| conv.run(images, size, &mut workspace);
        // A run on several threads waits in rayon, so it gets a copy rather than the tensor's lock.
        let outcome = match rayon::current_num_threads() {
            1 => with_elements(&input, run)?,
            _ => run(&with_elements(&input, <[T]>::to_vec)?),
        };
        WORKSPACE.set(workspace);
        match outcome {
            Ok((mut output, shape)) => {
                if self.activation == Some(Activation::Relu) {
                    clear_nans(&mut output);
                }
                Tensor::from_vec(output, shape, input.device()).map(Some)
            }
            Err(error @ Error::TooLarge(_)) => Err(candle_core::Error::wrap(error)),
            Err(_) => Ok(None),
        }
    }

    fn conv<T: Element + WithDType>(
        &self,
        layer: &Layer<'_>,
        start: Start<T>,
    ) -> Result<Arc<Conv<T>>> {
        let hash =
            |tensor: Option<&Tensor>| tensor.filter(|_| !self.frozen).map_or(Ok(0), hash::<T>);
        let hash_both = || {
            Result::Ok(Hashes {
                weight: hash(Some(layer.weight))?,
                bias: hash(layer.bias)?,
            })
        };
        let hashes = hash_both()?;
        let packed = || self.packed.lock().unwrap_or_else(PoisonError::into_inner);
        let current = packed()
            .clone()
            .filter(|old| old.hashes == hashes)
            .and_then(|old| old.conv.downcast().ok());
        if let Some(conv) = current {
            return Ok(conv);
        }
        let mut conv = start(layer, self.activation)?.groups(layer.groups);
        conv = conv
            .padding(layer.padding)
            .stride(layer.stride)
            .dilation(layer.dilation);
        if T::DTYPE != DType::F64 {
            conv = conv.precision(self.precision);
        }
        if let Some(output_padding) = layer.output_padding {
            conv = conv.transposed().output_padding(output_padding);
        }
        let conv = Arc::new(conv);
        // Another thread may have changed the weights while they were copied.
        if hash_both()? == hashes {
            *packed() = Some(Packed {
                conv: conv.clone(),
                hashes,
            });
        }
        Ok(conv)
    }
}

/// The engine's clamp keeps a NaN, as candle's other activations do. But candle's ReLU is `max`,
/// which makes it 0.
fn clear_nans<T: WithDType>(outputs: &mut [T]) {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    outputs.par_chunks_mut(TASK_ELEMENTS).for_each(|outputs| {
        if outputs.iter().fold(false, |any, value| any | is_nan(value)) {
            outputs
                .iter_mut()
                .filter(|value| is_nan(value))
                .for_each(|value| *value = T::zero());
        }
    });
}

fn summed_in_f32<T: Float>(layer: &Layer<'_>, activation: Option<Activation>) -> Result<Conv<T>> {
    let mut conv = Conv::new(&values::<f32>(layer.weight)?, layer.weight.dims()).activations::<T>();
    if let Some(bias) = layer.bias {
        conv = conv.bias(&values(bias)?);
    }
    Ok(fuse(conv, activation))
}

fn summed_in_f64(layer: &Layer<'_>, activation: Option<Activation>) -> Result<Conv<f64>> {
    let mut conv = Conv::from_f64(&values(layer.weight)?, layer.weight.dims());
    if let Some(bias) = layer.bias {
        conv = conv.bias_f64(&values(bias)?);
    }
    if let Some(Activation::Elu(value) | Activation::LeakyRelu(value)) = activation
        && let Some(Finish {
            curve: Some(curve), ..
        }) = activation.and_then(fused)
    {
        return Ok(conv.activation_f64(curve, value));
    }
    Ok(fuse(conv, activation))
}

fn values<T: WithDType>(tensor: &Tensor) -> Result<Vec<T>> {
    tensor.flatten_all()?.to_dtype(T::DTYPE)?.to_vec1()
}

fn fuse<T: Element>(conv: Conv<T>, activation: Option<Activation>) -> Conv<T> {
    let Some(Finish { curve, low, high }) = activation.and_then(fused) else {
        return conv;
    };
    let conv = conv.clamp(low, high);
    match curve {
        Some(curve) => conv.activation(curve),
        None => conv,
    }
}

/// The engine's activation and clamp for one of candle's, if it has them.
fn fused(activation: Activation) -> Option<Finish> {
    let curve = match activation {
        Activation::Relu => {
            return Some(Finish {
                curve: None,
                low: 0.0,
                high: f32::INFINITY,
            });
        }
        Activation::Relu6 => {
            return Some(Finish {
                curve: None,
                low: 0.0,
                high: 6.0,
            });
        }
        Activation::Gelu => Fused::Gelu,
        Activation::NewGelu | Activation::GeluPytorchTanh => Fused::GeluTanh,
        Activation::Silu | Activation::Swish => Fused::Silu,
        Activation::Sigmoid => Fused::Sigmoid,
        Activation::HardSwish => Fused::HardSwish,
        Activation::HardSigmoid => Fused::HardSigmoid,
        Activation::Mish => Fused::Mish,
        Activation::Elu(factor) => Fused::Elu(factor as f32),
        Activation::LeakyRelu(slope) => Fused::LeakyRelu(slope as f32),
        _ => return None,
    };
    Some(Finish {
        curve: Some(curve),
        low: f32::NEG_INFINITY,
        high: f32::INFINITY,
    })
}

/// Lends the memory from a tensor's first element to its last, under its lock.
///
/// `read` must not wait in rayon. A thread that does may start another task, which would wait for
/// this lock forever if it wrote to the tensor.
fn with_elements<T: WithDType, R>(tensor: &Tensor, read: impl FnOnce(&[T]) -> R) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        candle_core::bail!("the tensor is not on the CPU")
    };
    if tensor.elem_count() == 0 {
        return Ok(read(&[]));
    }
    let last: usize = layout
        .dims()
        .iter()
        .zip(layout.stride())
        .map(|(size, stride)| (size - 1) * stride)
        .sum();
    Ok(read(&storage.as_slice()?[layout.start_offset()..][..=last]))
}

fn hash<T: Element + WithDType>(tensor: &Tensor) -> Result<u64> {
    let len = with_elements(tensor, <[T]>::len)?;
    let hash_from = |first: usize| {
        let own = first..len.min(first + TASK_ELEMENTS);
        with_elements(tensor, |elements: &[T]| {
            xxh3_64_with_seed(bytemuck::cast_slice(&elements[own]), first as u64)
        })
    };
    (0..len)
        .into_par_iter()
        .step_by(TASK_ELEMENTS)
        .map(hash_from)
        .try_reduce(|| 0, |a, b| Ok(a.wrapping_add(b)))
}
