//! Winograd and FFT. Both cut the output into tiles, transform the input under each, multiply position by position on
//! the packed product, and transform back.

mod butterflies;
mod fft;
mod filters;
mod minimal;
mod numbers;
mod points;
mod tiling;
mod winograd;

pub use fft::Fft;
pub use tiling::Tiling;
pub use winograd::Winograd;

use conv_pack::buffer::LINE;

/// The distance between planes of `words` words: an odd number of cache lines, so that they spread over the sets.
fn plane_stride(words: usize) -> usize {
    words.next_multiple_of(LINE / 4) | (LINE / 4)
}
