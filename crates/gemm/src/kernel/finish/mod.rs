//! The epilogue: what happens to a finished sum, on its way into the output.
//!
//! ```text
//! sum -> bias, scale -> residual -> activation -> clamp -> residual, if it comes last -> the output's type
//!        \------ begin ------/                    \------------------------ end -----------------------/
//! ```
//!
//! `steps.rs` is the one body, for one vector. The other files only bring vectors to it:
//!
//! | file | the sums lie | the output is |
//! | --- | --- | --- |
//! | `tile.rs` | in a kernel's registers | channels last, of the sums' own type or requantized, without an activation |
//! | `batch.rs` | in the first-level cache | anything |
//! | `lines.rs` | in rows in memory | any layout |
//! | `deferred.rs` | in the output, all but their activation | of the sums' own size, with neither a clamp nor a residual to follow |

mod activation;
mod area;
mod batch;
mod curves;
mod deferred;
mod lines;
mod numbers;
mod quantize;
mod sink;
mod slices;
mod steps;
mod tile;

pub use activation::{Activation, as_written};
pub use area::{Area, OutputBytes, Residual, Sums};
pub use numbers::{Epilogue, Finishing, Limits, Stages};
pub use quantize::{Dequantize, Quantize};
pub(super) use sink::Sink;
pub(super) use tile::{Spaced, TilePixels, TilePlace, TileSums};
