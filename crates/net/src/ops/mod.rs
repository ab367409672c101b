//! What runs between layers. Each operator is planned for its shapes, and then runs without
//! allocating.
//!
//! All tensors here are channels last. The loops are plain Rust, which
//! [`vectorized`](numbers::vectorized) compiles for each instruction set. None fuses a
//! multiplication with an addition, and no sum's order follows the lanes or the threads, so they
//! give the same bits everywhere.

pub mod map;
pub mod numbers;
pub mod shuffle;
pub mod statistics;
pub mod taps;
pub mod transpose;
pub mod view;
pub mod windows;
