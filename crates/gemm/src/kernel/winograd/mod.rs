//! The transforms of Winograd's minimal filtering, with the channels in the lanes.

mod bodies;
mod line;
mod numbers;
mod points;
mod transforms;

pub use bodies::{Patch, Planes};
pub use points::Points;
pub use transforms::{SumRows, Transforms};
