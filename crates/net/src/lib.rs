//! Whole convolutional networks on [`conv_gemm`].
//!
//! Describe a network with a [`Graph`], [`build`](Graph::build) it, and [`run`](Network::run) it on
//! slices of any batch and size. It folds norms into layers, fuses what follows them, and shares
//! its buffers.
//!
//! ```
//! use conv_net::{Conv, Graph, Input, Layout, Network, Window, Workspace};
//!
//! let graph = Graph::new();
//! let x = graph.input(Layout::Nchw);
//! let y = x.conv(Conv::new(&[0.5_f32; 3 * 3 * 3 * 3], &[3, 3, 3, 3]).padding(1));
//! graph.output((y + x).relu().max_pool(Window::new(2)), Layout::Nchw);
//! let network: Network = graph.build()?;
//! assert_eq!(
//!     network.to_string(),
//!     "layer 0: conv2d + add + relu\nnode 4: max_pool"
//! );
//!
//! let outputs = network.run(
//!     &[Input::new(&[1.0; 3 * 8 * 8], &[1, 3, 8, 8])],
//!     &mut Workspace::new(),
//! )?;
//! assert_eq!(outputs[0].shape, [1, 3, 4, 4]);
//! assert_eq!(outputs[0].values[0], 14.5);
//! # Ok::<(), conv_net::Error>(())
//! ```
#![forbid(unsafe_code)]

// Each floor uses only those after it: api, plan, passes, int8, ops, graph.
mod api;
mod graph;
mod int8;
mod ops;
mod passes;
mod plan;

pub use api::graph::{Graph, Tensor};
pub use api::network::{Input, Network, Output};
pub use api::plan::{Number, Plan, Report, StepTime};
pub use conv_gemm::{
    Activation, Conv, Error, Layout, PaddingMode, Precision, Result, Workspace, bf16, f16,
};
pub use graph::layer::Layer;
pub use graph::options::{BatchNorm, Interpolation, Window};
pub use int8::calibration::Calibration;
pub use int8::deviation::Deviation;
pub use int8::observations::{Observations, Sample, Tolerance};

/// The manual's Rust snippets, as doctests.
#[cfg(doctest)]
#[doc = include_str!("../docs/networks.md")]
struct Manual;
