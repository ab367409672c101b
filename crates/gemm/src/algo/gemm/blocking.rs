//! OutputBox sizes. They change no bit of the result, and so may follow the caches and the threads.
//! The exception is the KCB of long sums and of `matrixmultiply`, which is fixed.

use conv_pack::cpu::{LINE, level2_cache_bytes};

use super::operand::{Access, LeftOperand};
use super::pack::{GemmWeights, uses_matrixmultiply};
use crate::exec::output_box::largest_box;
use crate::exec::split::{Columns, Cuts, Split};
use crate::kernel::bounds::ZERO_WORDS;
use crate::kernel::product::PackedWeights;
use crate::kernel::scaled::{MAX_CHANNELS, Packets};
use crate::kernel::word::Word;
use crate::layer::problem::{PARTIAL_SUM_TERMS, Problem};

/// MCB, and the bounds on its growth.
pub const ROWS: usize = 256;
const MAX_ROWS: usize = 1024;
/// KCB, in words.
const DEPTH: usize = 640;
/// Below this many rows, reading the weights for each block starts to show.
pub const FEW_ROWS: usize = 48;
/// The most memory for a window.
const WINDOW_BYTES: usize = 1280 << 10;
/// KCB and NCB for im2col, whose copy should serve many columns. `matrixmultiply` rounds at each
/// KCB, so it is fixed.
const IM2COL_DEPTH: usize = 256;
const MAX_COLUMN_BYTES: usize = 2048;
/// Setting a task up takes as long as this many multiplications of vectors.
const TASK_MULTIPLIES: f64 = 2000.0;

const _: () = assert!(
    DEPTH + MAX_CHANNELS <= ZERO_WORDS,
    "a row in the padding reads the zeros"
);

fn pixels(extent: [usize; 4]) -> usize {
    extent.iter().product()
}

fn max_columns(problem: &Problem) -> usize {
    MAX_COLUMN_BYTES / problem.cpu.word_bytes
}

/// MCB grows where rows take so little work that setting a block up would show.
fn rows(problem: &Problem) -> usize {
    let words =
        (problem.taps() * problem.channels).div_ceil(if problem.is_integer() { 4 } else { 1 });
    (ROWS * max_columns(problem) / problem.filters / words.div_ceil(32)).clamp(
        ROWS,
        if problem.has_long_sums() {
            ROWS
        } else {
            MAX_ROWS
        },
    )
}

/// Whether a group is better copied than read in place, where it would crowd into a few sets of the
/// cache, and its taps would not lie side by side.
pub fn is_sliver(problem: &Problem, tap_bytes: usize) -> bool {
    problem.groups > 1 && problem.channels > 1 && problem.taps() > 1 && tap_bytes <= LINE
}

/// Whether the kernel can read the input without a copy.
pub fn reads_in_place(problem: &Problem, word: Word) -> bool {
    word != Word::Scaled
        && problem.lies_as(word.input_type(&problem.cpu), problem.channels)
        && problem.channels.is_multiple_of(word.operands())
        && !is_sliver(
            problem,
            problem.cpu.word_bytes * problem.channels / word.operands(),
        )
}

fn whole_images(problem: &Problem) -> [usize; 4] {
    let [depth, height, width] = problem.output_size();
    [
        (rows(problem) / problem.output_pixels()).max(1),
        depth,
        height,
        width,
    ]
}

/// The largest block whose pixels are consecutive rows of the virtual matrix.
fn consecutive_rows(problem: &Problem) -> [usize; 4] {
    largest_box(whole_images(problem), [0; 4], |extent| {
        pixels(extent) <= rows(problem)
    })
}

/// Squat boxes share more of their input, but their lines must stay long enough to be copied with
/// vectors.
fn rows_for_window(problem: &Problem, window: LeftOperand) -> [usize; 4] {
    let [z, y, x] = problem.axes.map(|axis| usize::from(axis.kernel > 1));
    largest_box(
        whole_images(problem),
        [0, z, y, (z | y | x) * 16],
        |extent| {
            let room = if pixels(extent) > 2 * FEW_ROWS {
                level2_cache_bytes() / 2
            } else {
                WINDOW_BYTES
            };
            pixels(extent) <= rows(problem) && window.buffer_bytes(problem, extent, 0) <= room
        },
    )
}

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub operand: LeftOperand,
    /// The largest block: MCB as a box of images and pixels.
    pub extent: [usize; 4],
    /// KCB, in words.
    pub depth: usize,
    /// NCB, in panels.
    pub panels: usize,
}

impl Blocking {
    pub fn new(problem: &Problem, weights: &GemmWeights) -> Blocking {
        let words = weights.matrices.depth;
        let width = weights.matrices.width();
        let word_bytes = problem.cpu.word_bytes;
        let (operand, extent) = Self::access(problem, weights.word, word_bytes * weights.tap_words);
        let limit = if operand.access == Access::Im2col {
            IM2COL_DEPTH
        } else {
            DEPTH
        };
        // No block of the depth ends within a packet.
        let unit = weights.matrices.packets.map_or(16, Packets::words);
        let depth = match weights.adds_partial_sums(problem) && !uses_matrixmultiply(problem) {
            true => PARTIAL_SUM_TERMS,
            false => words
                .div_ceil(words.div_ceil(limit))
                .next_multiple_of(unit)
                .min(words),
        };
        // The weights in use and those being fetched take half of the second-level cache.
        let share = if operand.access == Access::Im2col {
            2
        } else {
            4
        };
        let columns =
            (level2_cache_bytes() / share / (word_bytes * depth)).min(max_columns(problem));
        let panels = ((columns + width / 2) / width).clamp(1, problem.filters.div_ceil(width));
        Blocking {
            operand,
            extent,
            depth,
            panels,
        }
    }

    /// How the rows are read, and the largest block.
    fn access(problem: &Problem, word: Word, tap_bytes: usize) -> (LeftOperand, [usize; 4]) {
        let [in_place, window, im2col] = [Access::InPlace, Access::Window, Access::Im2col]
            .map(|access| LeftOperand { access, tap_bytes });
        if uses_matrixmultiply(problem) {
            return (im2col, consecutive_rows(problem));
        }
        if reads_in_place(problem, word) {
            return (in_place, consecutive_rows(problem));
        }
        let extent = rows_for_window(problem, window);
        let fits = window.buffer_bytes(problem, extent, 0) <= WINDOW_BYTES;
        let copies_less = problem.window_pixels(extent) <= pixels(extent) * problem.taps();
        let tall_enough = 2 * pixels(extent) >= FEW_ROWS.min(problem.output_pixels());
        if fits && copies_less && tall_enough {
            (window, extent)
        } else {
            (im2col, consecutive_rows(problem))
        }
    }

    /// The tasks of a batch.
    pub fn split(
        &self,
        problem: &Problem,
        batch: usize,
        weights: &PackedWeights,
        threads: usize,
    ) -> Split {
        let groups = problem.groups;
        let count = problem.filters;
        let width = weights.width();
        let vectors =
            weights.bytes() as f64 / (problem.cpu.word_bytes * problem.cpu.lanes * threads) as f64;
        let task_share =
            TASK_MULTIPLIES / (vectors * batch as f64 * problem.output_pixels() as f64);
        // In a short run, a further task costs more than the waiting that it saves.
        let (tasks_each, tolerance) = if task_share > 0.01 {
            (1, 0.03 + task_share)
        } else {
            (2, 0.03)
        };
        // A cut between rows has both threads read the weights. One between columns has both read
        // the input, and the next layer finds half of its own on the other core. With many threads,
        // weights that do not fit a core's cache count for more, as they come from the memory that
        // all share.
        let is_heavy = threads > 2 && weights.bytes() > groups * level2_cache_bytes().max(1 << 20);
        let columns_per_row = if is_heavy && self.operand.access != Access::Im2col {
            0
        } else {
            1 + count / weights.depth
        };
        let cuts = Cuts {
            tasks_each,
            tolerance,
            few_rows: FEW_ROWS / 2,
            columns_per_row,
        };
        let columns = Columns {
            groups,
            count,
            width,
            panels: self.panels,
        };
        Split::of_boxes(batch, problem.output_size(), self.extent, 1, columns)
            .balanced(threads, cuts)
    }
}
