//! The part of `conv_gemm.torch` that runs for each operator of a model. The Python watches a call
//! through PyTorch's modes, and reports each function to a [`Tape`]:
//!
//! ```text
//! Tape -> Reader, operators, views -> Draft -> Record -> Network
//! notes   read a call as nodes        gathers   replays   runs a stretch on PyTorch's tensors
//! a call                              stretches
//! ```
//!
//! A *stretch* is a run of neighbouring calls that the engine does as one network.

mod arguments;
mod calibration;
mod draft;
mod frozen;
mod names;
mod nested;
mod network;
mod node;
mod operators;
mod parameters;
mod pool;
mod reader;
mod record;
mod strides;
mod tape;
mod tensor;
mod values;
mod views;
mod weights;

pub use arguments::Arguments;
pub use calibration::{Calibration, Deviation, Observations};
pub use frozen::Frozen;
pub use pool::TorchPool;
pub use record::Record;
pub use tape::Tape;
pub use weights::Layers;
