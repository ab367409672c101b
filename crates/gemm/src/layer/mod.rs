//! The checked problem, the weights with their kept packings, and the numbers of the epilogue.

pub mod algorithm;
pub mod cancel;
pub mod check;
pub mod crop;
pub mod description;
pub mod element;
pub mod filters;
mod folding;
pub mod originals;
pub mod outline;
pub mod packings;
pub mod phases;
pub mod precision;
pub mod problem;
pub mod quantization;
pub mod rounding;
mod single_taps;
pub mod stage;
pub mod weights;
