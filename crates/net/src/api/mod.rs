//! The public types. They check their arguments and hold no arithmetic.

mod calibrate;
pub mod graph;
mod kept;
pub mod network;
pub mod plan;
#[cfg(feature = "serde")]
mod serialize;
