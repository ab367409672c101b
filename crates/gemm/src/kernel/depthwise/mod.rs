//! The kernel for depthwise layers and narrow groups, with the output channels of several groups in
//! the lanes.
//!
//! A group of few channels cannot fill a vector, and joining groups with zero weights would let a
//! NaN cross between them. So each lane gets the input of its own group. In a plain depthwise layer
//! the channels lie that way already; otherwise each load is permuted.
//!
//! ```text
//! groups of two channels and two filters     a0 a1 b0 b1 c0 c1 d0 d1     a pixel as it is loaded
//!                          first word        a0 a0 b0 b0 c0 c0 d0 d0     times a row of weights
//!                          second word       a1 a1 b1 b1 c1 c1 d1 d1     times the next row
//! ```
//!
//! A tile is eight outputs of a line. It finds its inputs through a table of addresses, in which
//! padding points at a pixel of zero points. One table serves many lines: the kernel moves it down.

mod image;
mod lanes;
mod slider;
mod stack;
mod tile;

pub use image::{Image, PIXELS, Slide, Table, within};
pub use lanes::{Groups, Lanes, PERMUTED, takes_pairs};
pub use slider::{BAND, Slider, TableSize, Target};
pub use stack::{stack, stack_bytes};
