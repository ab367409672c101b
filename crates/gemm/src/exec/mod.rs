//! Tasks, threads and scratch. Each task gets the input, and a part of the output that is its alone.

pub mod ahead;
mod crew;
pub mod division;
pub mod gaps;
pub mod input;
pub mod output;
pub mod output_box;
pub mod pool;
pub mod scaler;
pub mod schedule;
pub mod scratch;
pub mod split;
pub mod stretches;
mod threads;
pub mod tiling;
pub mod workspace;
