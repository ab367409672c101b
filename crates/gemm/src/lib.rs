//! Fast convolution on the CPU, in f64, f32, f16, bf16 and exact int8.
//!
//! Describe a layer with [`Conv`], [`plan`](Conv::plan) it for an image size, and
//! [`run`](Plan::run) the plan on any batch. Tensors are plain slices. The instruction set is
//! chosen at run time, and the work is spread over whichever [rayon](https://docs.rs/rayon) pool
//! the caller is in, or over a [`Pool`] of its own.
//!
//! ```
//! use conv_gemm::{Conv, Layout, Workspace};
//!
//! // 64 filters over 32 channels, stored as PyTorch and ONNX do.
//! let weights = vec![0.5_f32; 64 * 32 * 3 * 3];
//! let bias = vec![1.0; 64];
//! let conv = Conv::new(&weights, &[64, 32, 3, 3])
//!     .stride(2)
//!     .padding(1)
//!     .bias(&bias)
//!     .relu()
//!     .layout(Layout::Nhwc);
//! let plan = conv.plan(&[56, 56])?;
//!
//! let images = vec![1.0; 2 * 56 * 56 * 32];
//! let mut output = plan.run(&images)?;
//! assert_eq!(plan.output_shape(2), [2, 28, 28, 64]);
//! assert_eq!(output[0], 4.0 * 32.0 * 0.5 + 1.0);
//!
//! // This writes into the caller's memory. One workspace serves a whole network.
//! plan.run_into(&images, &mut output, &mut Workspace::new())?;
//! # Ok::<(), conv_gemm::Error>(())
//! ```
//!
//! The matrix product underneath is [`PackedMatrix`].
#![deny(unsafe_code)]

// Each floor uses only those after it: api, planner, algo, exec, layer, kernel.
mod algo;
mod api;
mod exec;
mod kernel;
mod layer;
mod planner;

/// For the benchmark that fits the prices.
#[doc(hidden)]
pub use algo::{counts::Counts, prices::prices};
pub use api::conv::Conv;
pub use api::matmul::PackedMatrix;
pub use api::plan::Plan;
pub use api::quantized_weights::QuantizedWeights;
pub use api::region::Region;
pub use api::run::Run;
pub use api::slabs::Slab;
pub use conv_pack::{
    Element, Error, Isa, Layout, Matrix, MatrixMut, Padding, PaddingMode, PerAxis, Result,
};
pub use exec::pool::Pool;
#[doc(hidden)]
pub use exec::simulation::Simulated;
pub use exec::stretches::{Stretch, Work};
pub use exec::workspace::Workspace;
pub use half::{bf16, f16};
pub use kernel::finish::Activation;
pub use layer::algorithm::Algorithm;
pub use layer::cancel::Cancel;
pub use layer::element::{Byte, Float, Weight};
pub use layer::outline::Outline;
pub use layer::precision::Precision;
pub use layer::quantization::Quantization;

/// For the tests of their checks. As unit tests, those would compile the whole engine a second
/// time.
#[cfg(feature = "kernel-entries")]
#[doc(hidden)]
pub mod kernel_entries {
    pub use crate::kernel::depthwise::{
        Groups, Image, Lanes, PERMUTED, Slide, Slider, Table, Target, stack,
    };
    pub use crate::kernel::diagonals::DiagonalSums;
    pub use crate::kernel::fft::{Fft, LaneProduct, Passes, Points};
    pub use crate::kernel::finish::{
        Area, Epilogue, Finishing, Limits, OutputBytes, Residual, Sums,
    };
    pub use crate::kernel::pixels::{Adding, FilterRow, PlaneSums, Stencil};
    pub use crate::kernel::product::{Kernels, PanelView, Pass, Row, RowTable, Segment};
    pub use crate::kernel::winograd::{Patch, Planes, SumRows, Transforms};
    pub use crate::kernel::word::Word;
}

/// The manual's Rust snippets, as doctests.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/quantization.md")]
struct Manual;
