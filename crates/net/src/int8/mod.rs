//! Calibration for int8: what the layers meet, which of them go into int8, and whether a later
//! input is alike.

pub mod calibration;
pub mod deviation;
pub mod guard;
pub mod observations;
mod tally;
