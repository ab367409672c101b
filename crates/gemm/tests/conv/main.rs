//! The public API against plain loops in f64.

#[path = "../../../pack/tests/common/mod.rs"]
mod common;

mod case;
mod floats;
mod integers;
mod matmul;
mod promises;
mod refusals;
mod transforms;
