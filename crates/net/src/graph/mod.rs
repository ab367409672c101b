//! A network as its user described it, and the shapes of its tensors. No arithmetic.

#[cfg(feature = "serde")]
pub mod bits;
pub mod layer;
pub mod node;
pub mod options;
pub mod shapes;
