//! The public API against plain loops in f64.

// A link to conv-pack's folder, so that the package holds a copy.
mod common;

mod activations;
mod allocator;
mod any_size;
mod cancelling;
mod case;
mod cores;
mod family;
mod fast;
mod filters;
mod floats;
#[cfg(unix)]
mod guards;
mod hard_data;
mod integers;
#[cfg(feature = "kernel-entries")]
mod kernels;
#[cfg(not(feature = "kernel-entries"))]
#[path = "without_kernels.rs"]
mod kernels;
mod matmul;
mod padding;
mod planner;
mod pools;
mod promises;
mod refusals;
mod regions;
mod reproducible;
mod slabs;
mod steady;
mod transforms;
mod variants;
mod whole_numbers;
mod windows;
