//! Lays out the lines of a tile, and decides how many pieces and units go through a block together.

use super::sizes::side;
use super::tiles::{InLanes, MAX_TILES, Tiles};
use super::variant::Variant;
use crate::algo::accuracy::SHORT_SUM;
use crate::exec::scratch::odd_lines;
use crate::exec::tiling::Tiling;
use crate::kernel::fft::radices;
use crate::layer::problem::Problem;

/// The words of a line from which on its halves would crowd into the same sets of the cache.
const LONG_LINE: usize = 4096;
/// The most frequencies in a column of a signal, for products of matrices and for those of lanes.
const MATRIX_COLUMN: usize = 8;
const LANE_COLUMN: usize = 128;
/// Weights of this size come from far away, and are worth using on as many tiles as a block can
/// have.
const DISTANT_WEIGHT_BYTES: f64 = 8e6;
/// With smaller weights, a block aims at lines of this many words.
const BLOCK_WORDS: usize = 64 << 10;
/// The units that fill one tile of the product, which has two rows for each.
const UNITS_OF_A_TILE: usize = 3;

impl Tiles {
    pub fn new(problem: &Problem, points: [usize; 3], in_lanes: InLanes) -> Tiles {
        let mut tiles = Tiles::of_one_unit(problem, points, in_lanes);
        let wanted = tiles.wanted_units();
        if problem.cpu != problem.cpu.deciding() {
            // The rounds decide the bits, and the units do not.
            tiles.round_pieces = Tiles::new(&problem.for_deciding(), points, in_lanes).round_pieces;
            tiles.block_units = (2..=wanted)
                .rev()
                .find(|&units| tiles.fits(units))
                .unwrap_or(1);
            return tiles;
        }
        while tiles.round_pieces > 1
            && !(tiles.has_short_sums() && tiles.fits(wanted.min(UNITS_OF_A_TILE)))
        {
            tiles.round_pieces = tiles.round_pieces.div_ceil(2);
        }
        tiles.block_units = (1..=wanted)
            .rev()
            .find(|&units| tiles.fits(units))
            .unwrap_or(0);
        tiles
    }

    /// Blocks of one unit, with all pieces in one round.
    fn of_one_unit(problem: &Problem, points: [usize; 3], in_lanes: InLanes) -> Tiles {
        let tiling = Tiling::new(
            &problem.axes,
            [0, 1, 2].map(|axis| side(&problem.axes[axis], points[axis])),
        );
        let filling = in_lanes.filling(problem, &tiling);
        let half_line = points[2] / 2 * filling.pixel_words;
        let gap = if 2 * half_line < LONG_LINE {
            half_line
        } else {
            odd_lines(half_line)
        };
        let most_in_column = if filling.has_matrices {
            MATRIX_COLUMN
        } else {
            LANE_COLUMN
        };
        let column = match points[0] * points[1] {
            1 => last_passes(half_line / filling.width, most_in_column),
            lines => lines,
        };
        Tiles {
            problem: *problem,
            tiling,
            in_lanes,
            filling,
            gap,
            line: odd_lines(gap + half_line),
            column,
            round_pieces: tiling.pieces(),
            block_units: 1,
        }
    }

    /// The size of the weights' spectra.
    pub fn weight_bytes(&self) -> f64 {
        self.in_lanes.weight_bytes(self)
    }

    /// The units of a block, if memory allows. Only a product of matrices gains from having
    /// several.
    fn wanted_units(&self) -> usize {
        if !self.filling.has_matrices {
            return 1;
        }
        if self.weight_bytes() > DISTANT_WEIGHT_BYTES {
            return MAX_TILES;
        }
        let product_tiles = BLOCK_WORDS / self.unit_words() / UNITS_OF_A_TILE;
        (product_tiles.max(2) * UNITS_OF_A_TILE).min(MAX_TILES)
    }

    fn fits(&self, units: usize) -> bool {
        self.block_bytes(units) <= self.budget()
    }

    /// Whether a round adds few enough terms in a row. A product of matrices can cut its own sums.
    fn has_short_sums(&self) -> bool {
        self.filling.has_matrices || self.round_pieces * self.problem.channels <= SHORT_SUM
    }
}

/// A signal has no columns, so the last passes of its line stand in for them. This gives the points
/// of as many of those passes as stay within `most`.
fn last_passes(points: usize, most: usize) -> usize {
    let mut left = points;
    for radix in radices(points) {
        if left <= most {
            break;
        }
        left /= radix;
    }
    left
}
