//! The tiles of a problem, and where the spectra of a block of them lie.

use crate::algo::counting::panel_bytes;
use crate::exec::scratch::odd_lines;
use crate::exec::tiling::Tiling;
use crate::kernel::fft::MAX_POINTS;
use crate::layer::problem::Problem;

/// The most memory for a block, and its most filters.
const BLOCK_BYTES: usize = 23 << 20;
pub const MAX_COLUMNS: usize = 256;
/// Channels that are transformed together, so that two rows of them fit the first-level cache.
pub const BUNDLE: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    pub problem: Problem,
    pub tiling: Tiling,
    /// The height and width of a tile's input.
    pub size: [usize; 2],
}

/// How the row transforms of a block lie within one column of frequencies.
///
/// ```text
/// tile 0     bundle 0     row 0: [re: channels] [im: channels]
///                         row 1: ...
///            bundle 1     ...
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Spectra {
    /// The channels rounded up to vectors, and those of a bundle.
    pub padded: usize,
    pub width: usize,
    rows: usize,
}

/// Some channels of a tile, and the word at which their spectra start.
pub struct Bundle {
    pub start: usize,
    pub first: usize,
    pub channels: usize,
}

impl Spectra {
    fn new(problem: &Problem, channels: usize, rows: usize) -> Spectra {
        let padded = channels.next_multiple_of(problem.cpu.lanes);
        Spectra { padded, width: padded.min(BUNDLE), rows }
    }

    pub fn bundle_words(&self) -> usize {
        self.rows * 2 * self.width
    }

    pub fn tile_words(&self) -> usize {
        self.padded.div_ceil(self.width) * self.bundle_words()
    }

    /// Those of a tile's first `channels` channels.
    pub fn bundles(self, tile: usize, channels: usize) -> impl Iterator<Item = Bundle> {
        (0..channels).step_by(self.width).enumerate().map(move |(index, first)| Bundle {
            start: tile * self.tile_words() + index * self.bundle_words(),
            first,
            channels: self.width.min(channels - first),
        })
    }
}

/// The sizes of a block's buffers, in words.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub input: Spectra,
    pub output: Spectra,
    /// Of one column of frequencies, whose output overwrites its input.
    pub column: usize,
    /// Of one frequency's operand. Its product overwrites the operand of the frequency before.
    pub slot: usize,
    /// Of all columns, of all slots, and of two rows of a bundle's pixels.
    pub buffers: [usize; 3],
}

pub fn frequencies([height, width]: [usize; 2]) -> usize {
    height * (width / 2 + 1)
}

pub fn weight_bytes(problem: &Problem, size: [usize; 2]) -> f64 {
    panel_bytes(problem, 2.0 * frequencies(size) as f64 * problem.channels as f64)
}

impl Tiles {
    pub fn new(problem: &Problem, size: [usize; 2]) -> Tiles {
        let [_, height, width] = problem.kernel();
        Tiles {
            problem: *problem,
            tiling: Tiling::new(&problem.axes, [1, size[0] + 1 - height, size[1] + 1 - width]),
            size,
        }
    }

    /// For a block of `tiles` tiles.
    pub fn sizes(&self, tiles: usize) -> Sizes {
        let (problem, [height, width]) = (&self.problem, self.size);
        let input = Spectra::new(problem, problem.channels, height);
        let output = Spectra::new(
            problem,
            problem.filters.min(MAX_COLUMNS),
            (height + 1 - problem.axes[1].kernel).next_multiple_of(2),
        );
        // The inverse also writes the rows that hold no output, each bundle's under the next bundle.
        let column =
            odd_lines((tiles * input.tile_words()).max(tiles * output.tile_words() + 2 * height * output.width));
        let slot = odd_lines(tiles * (3 * input.padded).max(2 * output.padded));
        Sizes {
            input,
            output,
            column,
            slot,
            buffers: [(width / 2 + 1) * column, (height + 1) * slot, 2 * MAX_POINTS * BUNDLE],
        }
    }

    /// The most tiles in a block, which is 0 if not even one fits.
    pub fn block_tiles(&self) -> usize {
        // Weights that come from further away are worth using on more tiles.
        let wanted = if weight_bytes(&self.problem, self.size) <= 8e6 { 6 } else { 24 };
        (1..=wanted)
            .rev()
            .find(|&tiles| 4 * self.sizes(tiles).buffers.iter().sum::<usize>() <= BLOCK_BYTES)
            .unwrap_or(0)
    }
}
