//! `conv_gemm._engine`: plans layers and networks, and runs them on contiguous arrays. Everything
//! else about the package is in Python.
#![deny(unsafe_code)]

mod calibration;
mod errors;
mod graph;
mod layer;
mod network;
mod options;
mod plan;
mod shared_pool;
mod signals;
mod tensors;
mod threads;
mod torch_pool;

use pyo3::prelude::*;

// The locks that outlive a call are safe across a fork because only a holder of the GIL takes them.
// A child makes a new pool.
#[pymodule(gil_used = true)]
mod _engine {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use super::calibration::{Calibration, Deviation, Observations};
    #[pymodule_export]
    use super::graph::Weights;
    #[pymodule_export]
    use super::layer::Layer;
    #[pymodule_export]
    use super::network::Network;
    #[pymodule_export]
    use super::plan::Plan;
    #[pymodule_export]
    use super::threads::{get_num_threads, set_num_threads};
    #[pymodule_export]
    use super::torch_pool::TorchPool;
}
