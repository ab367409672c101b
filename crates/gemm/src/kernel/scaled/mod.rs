//! Floats as 16-bit fixed point, which is the word of the fast precision.
//!
//! A *packet* is some channels of one pixel, or of one tap of a filter, that share a scale. Both
//! operands lay it out alike:
//!
//! ```text
//! word      0          1                 pairs - 1       pairs
//! low       channel 0  channel 1    ...                  the scale,
//! high      pairs      pairs + 1    ...  2 pairs - 1     as an f32
//! ```
//!
//! The scale brings the Euclidean norm of a packet to just under 2^15 in a row, and 2^16 in a
//! filter. By the inequality of Cauchy and Schwarz, no sum of their products can then leave 32
//! bits. The product's kernel multiplies the pairs exactly, and adds the sum times both scales to
//! its floats. A scale follows from its own packet, so no cut changes a bit.

mod packets;
mod rounding;
mod rows;

pub use packets::{MAX_CHANNELS, Packets};
pub use rounding::{ROW_NORM, Rounding};
pub use rows::RowScaling;
