//! The transforms of Winograd's minimal filtering, with the channels in the lanes.

mod numbers;
mod points;
mod transforms;

pub use points::Points;
pub use transforms::{MAX_SIZE, Patch, Planes, Transforms};
