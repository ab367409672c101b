//! Integers by an FFT in f64, whose results are rounded to whole numbers. That is exact if they err
//! by less than a half.
//!
//! The bound is a proved one, in roundoffs `e = 2^-53`. For one channel of one piece, let `x` be a
//! tile and `w` the weights, with Euclidean norms `|x|` and `|w|`.
//!
//! - A pass is a unitary map, up to its scale. It adds at most [`PASS_ERROR`] roundoffs of its
//!   input's norm, so each of the two spectra errs by `passes * PASS_ERROR * e` of its own.
//! - By Cauchy and Schwarz, the magnitudes of their products add up to at most `|x| |w|` over all
//!   frequencies, and those of the products' errors to that times the two relative errors. Adding
//!   up the products errs by under 2 roundoffs of those magnitudes for each term.
//! - Each output is a sum of all frequencies with factors of magnitude 1. So it errs by at most the
//!   sum of their errors, and in each pass back by `PASS_ERROR` roundoffs of the sum of their
//!   magnitudes.
//!
//! `|x|` is at most the root of the points times the largest input, which is 255 for bytes with any
//! zero point. In a layer of floats, the guard's further passes only drop inputs and scale by
//! powers of two, so they keep the bound.

use super::tiles::Tiles;
use crate::kernel::fft::radices;
use crate::layer::filters::Magnitudes;
use crate::layer::problem::Problem;

/// A twiddle errs by under 4 roundoffs, and its product by under 3. A small DFT has at most 6
/// roundings on a path, on values of at most twice the magnitudes of its inputs: 12 in each output,
/// and the root of 8 times that in their norm.
const PASS_ERROR: f64 = 48.0;
/// Rounding removes any error below this.
const MOST_ERROR: f64 = 0.5;

/// The problem as the transform sees it, with f64 in the lanes for integers.
pub fn widened(problem: &Problem) -> Problem {
    if problem.is_integer() {
        Problem {
            cpu: problem.cpu.with_words::<f64>(),
            ..*problem
        }
    } else {
        *problem
    }
}

/// The bound on an output's error, over the largest input and the sum of the `|w|` of all channels
/// and pieces.
fn error_share(tiles: &Tiles) -> f64 {
    let points @ [depth, height, _] = tiles.tiling.points();
    let passes = [depth, height, tiles.line_frequencies()]
        .into_iter()
        .flat_map(radices)
        .count();
    let sources = tiles.round_pieces * tiles.problem.channels;
    // The scaling of the weights and the adding of the rounds count as terms too.
    let terms = 2 * sources + tiles.filling.width + 1 + tiles.rounds().len();
    // There are three transforms: of the tile, of the weights, and back.
    let roundoffs = 3.0 * PASS_ERROR * passes as f64 + 2.0 * terms as f64;
    roundoffs * f64::EPSILON / 2.0 * (points.iter().product::<usize>() as f64).sqrt()
}

/// Whether the sums of any bytes with these weights come out exact.
pub fn is_exact_on_bytes(tiles: &Tiles, magnitudes: &Magnitudes) -> bool {
    // The `|w|` add up to at most the magnitudes of the filter.
    let norms = magnitudes
        .sums
        .iter()
        .map(|[up, down]| up + down)
        .fold(0.0, f64::max);
    error_share(tiles) * 255.0 * norms < MOST_ERROR
}

/// The sums of whole numbers come out exact while the largest input times the largest weight stays
/// below this.
pub fn largest_product(tiles: &Tiles) -> f64 {
    // By Cauchy and Schwarz, the `|w|` of a channel's pieces add up to at most this times the
    // largest weight.
    let of_channel = (tiles.tiling.pieces() as f64 * tiles.problem.taps() as f64).sqrt();
    MOST_ERROR / (error_share(tiles) * of_channel * tiles.problem.channels as f64)
}

/// The bits of the i32 that is nearest to a value which fits one.
#[inline(always)]
pub fn nearest_integer(value: f64) -> u32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    (value + ROUNDER).to_bits() as u32
}
