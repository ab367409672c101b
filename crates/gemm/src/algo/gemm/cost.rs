//! The work of the product.

use conv_pack::Layout;

use super::blocking::{FEW_ROWS, ROWS, is_sliver, reads_in_place};
use crate::algo::balance::Balance;
use crate::algo::counting::{
    PACKET_STEPS, ProductRow, TILE_STEPS, copies, panel_bytes, pixels_read, scaling, taps_inside,
    vectors, weight_reads,
};
use crate::algo::counts::Counts;
use crate::exec::output_box::largest_box;
use crate::kernel::scaled::Packets;
use crate::kernel::word::{InputType, Word};
use crate::layer::problem::Problem;

/// The share of a skipped tap's time that the short strips at the border lose again, unless a
/// dilation widens them.
const LOST_AT_BORDERS: f64 = 0.7;
/// Corners share their tiles, but each row of those is looked at. So many corners cost as much as a
/// strip.
const CORNERS_PER_STRIP: f64 = 4.0;
/// A tile of corners goes tap by tap, and choosing each row's input or zeros is worth this many
/// segments.
const CORNER_SEGMENTS: f64 = 4.0;
/// A small run is taken to be cut into this many blocks, for the threads.
const FEWEST_BLOCKS: f64 = 4.0;
/// A panel is taken to be this many vectors wide.
const PANEL_VECTORS: f64 = 2.0;
/// Starting to copy a tap for im2col is worth moving this many elements.
const TAP_COPY_MOVES: usize = 4;

/// The pixels that are scaled for each output of a run with so many. Neighbouring blocks both copy
/// the inputs that they share.
fn scaled_per_output(problem: &Problem, outputs: f64) -> f64 {
    let rows = ((outputs / FEWEST_BLOCKS) as usize).clamp(FEW_ROWS / 2, ROWS);
    let [depth, height, width] = problem.output_size();
    let extent = largest_box([1, depth, height, width], [0, 1, 1, 2], |extent| {
        extent.iter().product::<usize>() <= rows
    });
    let in_windows = problem.window_pixels(extent) as f64 / extent.iter().product::<usize>() as f64;
    // Im2col copies each tap that is not padding.
    in_windows.min(problem.axes.iter().map(taps_inside).product())
}

pub fn counts(problem: &Problem, is_scaled: bool, batch: usize) -> Counts {
    // Where byte products saturate, few weights allow them.
    let integers = if problem.cpu.byte_products.suit_all_weights() {
        Word::Bytes
    } else {
        Word::Shorts
    };
    let floats = if is_scaled { Word::Scaled } else { Word::Float };
    let word = if problem.is_integer() {
        integers
    } else {
        floats
    };
    let packets = is_scaled.then(|| Balance::plain_packets(problem.channels));
    let [planes, lines, columns] = problem.axes.each_ref().map(taps_inside);
    let [_, down, across] = problem.axes;
    let skipped = (down.kernel * across.kernel) as f64 - lines * columns;
    let taps = planes
        * (lines * columns
            + skipped.min(lines * columns) * LOST_AT_BORDERS / across.dilation as f64);
    let tap_words = packets.map_or(
        problem.channels.div_ceil(word.operands()),
        Packets::pixel_words,
    ) as f64;
    let idle_steps = TILE_STEPS + PACKET_STEPS * taps * packets.map_or(0, Packets::count) as f64;
    let is_sliver = is_sliver(problem, problem.cpu.word_bytes * tap_words as usize);
    let has_dense_pixels = problem.groups == 1 || problem.layout == Layout::Nchw || is_sliver;
    let taps_follow = across.dilation == 1 && has_dense_pixels;
    let segments = if taps_follow {
        taps / columns.max(1.0)
    } else {
        taps
    };

    let copies_im2col = word == Word::Float && problem.cpu.prefers_matrixmultiply;
    let panels = (vectors(problem, problem.filters) / PANEL_VECTORS).ceil();
    let row = ProductRow {
        word,
        block_rows: f64::INFINITY,
        words: taps * tap_words,
        idle_steps,
        columns: problem.filters,
    };
    let pixel = Counts {
        segments: segments * panels,
        ragged_rows: f64::from(
            !problem.filters.is_multiple_of(problem.cpu.lanes) && !problem.cpu.masks_lanes,
        ),
        elements_moved: if copies_im2col {
            taps * (problem.channels + TAP_COPY_MOVES) as f64
        } else {
            0.0
        },
        ..row.counts(problem)
    };
    let pixels = batch as f64 * problem.output_pixels() as f64;
    let tasks = (pixels / ROWS as f64).ceil();
    // Each strip of a task goes through the taps, and each output near an edge has taps of its own.
    let [edge_planes, edge_lines, edge_columns] = problem.axes.map(|axis| {
        let whole = axis.outputs_reached(0).start..axis.outputs_reached(axis.kernel - 1).end;
        (axis.output - whole.len()).min(axis.kernel) as f64
    });
    let plane = down.output as f64 * across.output as f64;
    // With more images than that in a task, each corner is a strip.
    let corners = edge_lines * edge_columns * (CORNERS_PER_STRIP * tasks).min(pixels / plane);
    let strips = tasks
        + edge_columns * tasks.min(pixels / across.output as f64)
        + corners / CORNERS_PER_STRIP;
    let strips = strips * (edge_planes + 1.0).min((ROWS as f64 / plane).max(1.0));
    // A strip steps over the ends of a line that all its rows lack.
    let visited = planes * lines * (across.kernel as f64).min(2.0 * columns + 2.0)
        + (problem.taps() / across.kernel) as f64;
    // The window of each image is a copy of its own.
    let in_place = reads_in_place(problem, word);
    let lines_copied = if in_place { 0.0 } else { batch as f64 };
    let copies_floats = is_sliver && problem.lies_as(InputType::Float, problem.channels);
    let vectors_copied = if copies_floats {
        batch as f64 * pixels_read(problem)
    } else {
        0.0
    };
    let sliding_addresses = strips * visited;
    let mut group = Counts {
        tasks,
        lines_copied,
        vectors_copied,
        sliding_addresses,
        ..pixel.times(pixels)
    };
    if pixels / plane <= CORNERS_PER_STRIP * tasks {
        group.segments += CORNER_SEGMENTS * corners * taps * panels;
    }
    if let Some(packets) = packets {
        group =
            group + scaling(problem, packets).times(pixels * scaled_per_output(problem, pixels));
    }
    let is_gathered = across.kernel == 1 && across.stride > 2;
    let copies = copies(problem, f64::from(!in_place), is_gathered).times(batch as f64);
    group.times(problem.groups as f64)
        + copies
        + weight_reads(panel_bytes(problem, problem.taps() as f64 * tap_words), 1.0)
}
