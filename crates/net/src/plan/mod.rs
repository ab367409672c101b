//! A network made ready for one shape of its inputs: where each tensor lies, and the operators that
//! run.

mod arena;
mod layers;
mod operators;
mod places;
pub mod schedule;
