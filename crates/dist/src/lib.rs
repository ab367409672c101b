//! The commands `conv-run` and `conv-bench`.

#[cfg(feature = "cli")]
mod aligned;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
