//! The convolution modules of [`candle_nn`], on the [`conv_gemm`] engine. A model changes an import and nothing else.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Activation, VarBuilder};
//! use conv_candle::{Conv2dConfig, conv2d}; // instead of candle_nn::{Conv2dConfig, conv2d}
//!
//! let weights = VarBuilder::zeros(DType::F32, &Device::Cpu);
//! let layer = conv2d(3, 16, 3, Conv2dConfig { padding: 1, ..Default::default() }, weights)?.fuse(Activation::Silu);
//! let images = Tensor::ones((2, 3, 32, 32), DType::F32, &Device::Cpu)?;
//! assert_eq!(layer.forward(&images)?.dims(), [2, 16, 32, 32]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The engine takes f64, f32, f16 and bf16 tensors on the CPU, and runs in the rayon pool that candle's operators do.
//! It leaves to candle's own operator a tensor on a GPU, of another type or that needs a gradient, and any layer that
//! it refuses for another reason than its size.
//!
//! Weights are packed at the first call. A tensor that shares its memory with a variable can change without a sign, so
//! each call hashes the weights, and packs them again if they differ. [`frozen`](Conv2d::frozen) saves that time.
#![forbid(unsafe_code)]

mod engine;
mod modules;
mod volume;

pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};
pub use modules::*;
pub use volume::Conv3dConfig;
