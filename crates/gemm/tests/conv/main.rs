//! The public API against plain loops in f64.

// A link to conv-pack's folder, so that the package holds a copy.
mod common;

mod allocator;
mod case;
mod floats;
#[cfg(unix)]
mod guards;
mod hard_data;
mod integers;
mod matmul;
mod promises;
mod refusals;
mod transforms;
mod variants;
