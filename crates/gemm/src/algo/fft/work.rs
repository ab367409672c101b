//! The terms in which `cost.rs` and the variants count their shares of the work.

use crate::algo::counts::Counts;
use crate::layer::problem::Problem;

/// The real numbers in a complex one.
pub const COMPLEX: f64 = 2.0;

pub struct Work {
    /// The work of one unit, for one group or one bundle of groups.
    pub of_unit: Counts,
    /// The work that is counted for a whole image.
    pub of_image: Counts,
}

/// What goes through the transforms of one unit.
pub struct Traffic {
    /// The units that go through the products together.
    pub block_units: f64,
    pub input_bundles: f64,
    /// The vectors of each point that are transformed.
    pub input_vectors: f64,
    /// The vectors of each point that are transformed back.
    pub output_vectors: f64,
    /// The share of a tile's lines that are not padding.
    pub filled_share: f64,
    /// The share of a tile's lines that hold outputs.
    pub kept_share: f64,
    /// How often each input of the image is read.
    pub reads: f64,
    /// Whether a stride or a dilation keeps the pixels of a line apart in the input.
    pub is_gathered: bool,
}

/// The frequencies of a batch, as far as the size of the tile alone tells them.
#[derive(Clone, Copy)]
pub struct Frequencies {
    /// The frequencies of all tiles, groups and images together.
    pub count: f64,
    pub pieces: f64,
    pub images: f64,
}

/// A variant's share of the lower bound on the work.
pub struct LeastWork {
    /// The products and the copies.
    pub counts: Counts,
    /// The vectors that are transformed for each frequency, there and back.
    pub transformed_vectors: f64,
    /// The pixels that lie side by side in the lanes, and so shorten the transform.
    pub pixels_in_a_point: f64,
}

impl LeastWork {
    /// The least work where each lane is multiplied on its own, and all lanes are in use.
    pub fn lane_by_lane(problem: &Problem, frequencies: Frequencies) -> LeastWork {
        let Frequencies { count, pieces, .. } = frequencies;
        let channels = problem.channels as f64;
        let filters = problem.filters as f64;
        let lanes = problem.cpu.lanes as f64;
        LeastWork {
            counts: Counts {
                lane_products: count * pieces * channels * filters / lanes,
                ..Counts::default()
            },
            transformed_vectors: (pieces * channels + filters) / lanes,
            pixels_in_a_point: 1.0,
        }
    }
}

/// The share of so many words that waits for memory, if it is a half at `half_bytes`.
pub fn distant_share(problem: &Problem, words: usize, half_bytes: f64) -> f64 {
    let bytes = problem.cpu.word_bytes as f64 * words as f64;
    bytes * bytes / (bytes * bytes + half_bytes * half_bytes)
}
