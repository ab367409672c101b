//! The work of the product.

use conv_pack::cpu::{ByteProducts, Counts};
use conv_pack::{Format, Layout};

use crate::algo::counting::{TILE_STEPS, copies, panel_bytes, product_row, taps_inside, weight_reads};
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// The share of a skipped tap's time that the short strips at the border lose again, unless a dilation widens them.
const LOST_AT_BORDERS: f64 = 0.7;

pub fn counts(problem: &Problem, batch: usize) -> Counts {
    // Where byte products saturate, few weights allow them.
    let word = match problem.cpu.byte_products {
        _ if !problem.is_integer() => Word::Float,
        ByteProducts::Exact => Word::Bytes,
        ByteProducts::SaturatingPairs => Word::Shorts,
    };
    let ([planes, lines, columns], [_, down, across]) = (problem.axes.each_ref().map(taps_inside), problem.axes);
    let skipped = (down.kernel * across.kernel) as f64 - lines * columns;
    let taps = planes * (lines * columns + skipped * LOST_AT_BORDERS / across.dilation as f64);
    let taps_follow = across.dilation == 1 && (problem.groups == 1 || problem.layout == Layout::Nchw);
    let segments = if taps_follow { taps / columns.max(1.0) } else { taps };
    let tap_words = problem.channels.div_ceil(word.operands()) as f64;

    let copies_im2col = word == Word::Float && problem.cpu.prefers_matrixmultiply;
    let pixel = Counts {
        rows: 1.0,
        ragged_rows: f64::from(!problem.filters.is_multiple_of(problem.cpu.lanes)),
        elements_moved: if copies_im2col { taps * (problem.channels + 4) as f64 } else { 0.0 },
        ..product_row(problem, word, [f64::INFINITY, taps * tap_words, segments + TILE_STEPS], problem.filters)
    };
    let group = Counts { tasks: 1.0, ..pixel.times(problem.output_pixels() as f64) };
    let in_place = problem.channels == 1 && problem.input == Format::F32;
    let image = group.times(problem.groups as f64) + copies(problem, f64::from(!in_place), false);
    image.times(batch as f64) + weight_reads(panel_bytes(problem, problem.taps() as f64 * tap_words), 1.0)
}
