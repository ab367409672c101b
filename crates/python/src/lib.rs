//! `conv_gemm._engine`: plans layers and runs them on contiguous arrays, and in [`torch`] records
//! and replays PyTorch's calls. Everything else about the package is in Python.
#![deny(unsafe_code)]

mod errors;
mod layer;
mod options;
mod plan;
mod shared_pool;
mod signals;
mod tensors;
mod threads;
mod torch;

use pyo3::prelude::*;

// The locks that outlive a call are safe across a fork because only a holder of the GIL takes them.
// A child makes a new pool.
#[pymodule(gil_used = true)]
mod _engine {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use super::errors::{Lost, Misfit};
    #[pymodule_export]
    use super::layer::Layer;
    #[pymodule_export]
    use super::plan::Plan;
    #[pymodule_export]
    use super::threads::{get_num_threads, set_num_threads};
    #[pymodule_export]
    use super::torch::{
        Arguments, Calibration, Deviation, Frozen, Layers, Observations, Record, Tape, TorchPool,
    };
}
