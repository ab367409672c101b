//! The libraries that ours is timed beside.

pub mod matrixmultiply;
pub mod onednn;

/// One round of a peer.
pub struct Round {
    pub seconds: f64,
    pub implementation: String,
}
