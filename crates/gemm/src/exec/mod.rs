//! Tasks, threads and scratch. Each task gets the input, and a part of the output that is its
//! alone.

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
mod shares;
pub mod simulation;
pub mod split;
pub mod stages;
pub mod stretches;
pub mod threads;
pub mod tiling;
pub mod workspace;
