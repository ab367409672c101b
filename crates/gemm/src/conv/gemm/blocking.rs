//! Block sizes. None of them changes a bit of the result, so they are free to follow the caches and the threads.

use conv_pack::simd::level2_cache_bytes;
use conv_pack::{Format, Isa};

use super::operand::{Access, Operand};
use super::weights::Packed;
use crate::conv::Problem;
use crate::conv::blocks::{Blocks, largest_box};
use crate::kernel::{MAX_DEPTH, Operands};

pub fn tune(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}

/// MCB.
const ROWS: usize = 256;
/// KCB, in words.
const DEPTH: usize = 640;
/// Below this many rows, reading the weights for each block starts to show.
const FEW_ROWS: usize = 48;
/// The most memory for a window.
const WINDOW_BYTES: usize = 1280 << 10;
/// KCB and NCB for im2col, whose copy should serve many columns. `matrixmultiply` rounds at each KCB, so it is fixed.
const IM2COL_DEPTH: usize = 256;
const MAX_COLUMNS: usize = 512;

const _: () = assert!(DEPTH <= MAX_DEPTH);

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub operand: Operand,
    /// The largest block: MCB as a box of images and pixels.
    pub extent: [usize; 4],
    /// KCB, in words.
    pub depth: usize,
    /// NCB, in panels.
    pub panels: usize,
}

impl Blocking {
    pub fn new(problem: &Problem, packed: &Packed) -> Blocking {
        let (operand, extent) = Self::access(problem, packed.operands, 4 * packed.tap_words);
        let (words, width) = (packed.product.panels.depth(), packed.product.width());
        let limit = if operand.access == Access::Im2col { IM2COL_DEPTH } else { tune("KC", DEPTH) };
        let depth = words.div_ceil(words.div_ceil(limit)).next_multiple_of(16).min(words);
        // The weights in use and those being fetched take half of the second-level cache.
        let share = if operand.access == Access::Im2col { 2 } else { 4 };
        let columns = (tune("BB", level2_cache_bytes() >> 10) * 1024 / share / (4 * depth)).min(MAX_COLUMNS);
        let panels = ((columns + width / 2) / width).clamp(1, problem.filters.div_ceil(width));
        Blocking { operand, extent, depth, panels }
    }

    /// How the rows are read, and the largest block.
    pub fn access(problem: &Problem, operands: Operands, tap_bytes: usize) -> (Operand, [usize; 4]) {
        let rows = tune("MC", ROWS);
        let [depth, height, width] = problem.output_size();
        let size = [(rows / problem.output_pixels()).max(1), depth, height, width];
        let pixels = |extent: [usize; 4]| extent.iter().product::<usize>();
        let consecutive = largest_box(size, [0; 4], |extent| pixels(extent) <= rows);
        let [in_place, window, im2col] =
            [Access::InPlace, Access::Window, Access::Im2col].map(|access| Operand { access, tap_bytes });
        let stored_as_operands = match operands {
            Operands::Floats if problem.isa == Isa::Portable => return (im2col, consecutive),
            Operands::Floats => problem.input == Format::F32,
            Operands::Bytes => problem.input == Format::U8 && problem.channels == tap_bytes,
            Operands::Shorts => false,
        };
        if stored_as_operands && problem.channels_last() {
            return (in_place, consecutive);
        }
        // Squat boxes share more of their input, but lines must stay long enough to be copied with vectors.
        let [z, y, x] = problem.axes.map(|axis| usize::from(axis.kernel > 1));
        let extent = largest_box(size, [0, z, y, (z | y | x) * 16], |extent| {
            let room = if pixels(extent) > 2 * FEW_ROWS { level2_cache_bytes() / 2 } else { WINDOW_BYTES };
            pixels(extent) <= rows && window.buffer_bytes(problem, extent, 0) <= room
        });
        let fits = window.buffer_bytes(problem, extent, 0) <= WINDOW_BYTES;
        let copies_less = Operand::window_pixels(problem, extent) <= pixels(extent) * problem.taps();
        let tall_enough = 2 * pixels(extent) >= FEW_ROWS.min(problem.output_pixels());
        if fits && copies_less && tall_enough { (window, extent) } else { (im2col, consecutive) }
    }

    /// The blocks of a batch, and into how many parts each group's `panels` are cut, so that the threads end together.
    pub fn split(
        &self,
        problem: &Problem,
        batch: usize,
        (panels, width): (usize, usize),
        threads: usize,
    ) -> (Blocks, usize) {
        let (mut blocks, mut parts) =
            (Blocks::new(batch, problem.output_size(), self.extent), panels.div_ceil(self.panels));
        loop {
            let (tasks, rows) = (blocks.len() * problem.groups * parts, blocks.get(0).pixels());
            let uneven_parts = (panels.div_ceil(parts) * parts) as f64 / panels as f64 - 1.0;
            let imbalance =
                blocks.imbalance(problem.groups * parts, threads) + uneven_parts / tasks.div_ceil(threads) as f64;
            if threads == 1 || (imbalance < 0.03 && tasks >= 2 * threads) {
                break;
            }
            // Cutting the longer side adds the least to what is read twice.
            let cut_columns = parts < panels && (panels / parts * width >= rows || rows <= FEW_ROWS);
            if cut_columns {
                parts += 1;
            } else if rows <= FEW_ROWS / 4 || !blocks.refine() {
                break;
            }
        }
        (blocks, parts)
    }
}
