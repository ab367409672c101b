//! The tests of whole networks. The Python package holds each operator to PyTorch's own.

mod api;
mod graphs;
mod int8;
mod plain;
mod random;
#[cfg(feature = "serde")]
mod stored;
