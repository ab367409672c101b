//! The public types. They check their arguments and hold no arithmetic.

mod compose;
pub mod conv;
mod fresh;
mod kept;
pub mod matmul;
pub mod plan;
pub mod quantized_weights;
mod ready;
pub mod region;
pub mod run;
#[cfg(feature = "serde")]
mod serialize;
pub mod slabs;
