//! [`candle_nn`] with its convolution modules on the [`conv_gemm`] engine. All else is candle-nn's
//! own, so a model changes an import, or a whole crate takes this one under the name `candle-nn`.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Activation, VarBuilder};
//! use conv_candle::{Conv2dConfig, conv2d}; // instead of candle_nn::{Conv2dConfig, conv2d}
//!
//! let weights = VarBuilder::zeros(DType::F32, &Device::Cpu);
//! let layer = conv2d(
//!     3,
//!     16,
//!     3,
//!     Conv2dConfig {
//!         padding: 1,
//!         ..Default::default()
//!     },
//!     weights,
//! )?
//! .fuse(Activation::Silu);
//! let images = Tensor::ones((2, 3, 32, 32), DType::F32, &Device::Cpu)?;
//! assert_eq!(layer.forward(&images)?.dims(), [2, 16, 32, 32]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The engine takes f64, f32, f16 and bf16 tensors on the CPU, and runs in the rayon pool that
//! candle's operators do. Candle's own operator gets a tensor on a GPU, of another type or that
//! needs a gradient, and any layer that the engine refuses for another reason than its size.
//!
//! Weights are packed at the first call. A tensor that shares its memory with a variable can change
//! without a sign, so each call hashes the weights, and packs them again if they differ.
//! [`frozen`](Conv2d::frozen) saves that time.
#![forbid(unsafe_code)]

mod engine;
mod modules;
mod volume;

// The names that follow take precedence.
#[doc(no_inline)]
pub use candle_nn::*;
pub use conv_gemm::Precision;
pub use modules::{
    Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d,
    conv_transpose1d_no_bias, conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias,
    conv2d, conv2d_no_bias, conv3d, conv3d_no_bias,
};
pub use volume::Conv3dConfig;

/// In place of [`candle_nn::conv`].
pub mod conv {
    pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

    pub use crate::modules::*;
    pub use crate::volume::Conv3dConfig;
}
