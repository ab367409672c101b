//! The public API against plain loops in f64.

// A link to conv-pack's file, so that the package holds a copy.
mod common;

mod case;
mod floats;
mod integers;
mod matmul;
mod promises;
mod refusals;
mod transforms;
