//! The work of the sliding tiles.

use super::pack::{NARROW, groups};
use super::run::in_place;
use crate::algo::counting::{copies, multiplies, taps_inside};
use crate::algo::counts::Counts;
use crate::kernel::depthwise::{BAND, Lanes, PERMUTED, PIXELS, Slide, takes_pairs};
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// The share of its loads that each further word of a group repeats, where the registers can keep
/// the others.
const RELOADED: f64 = 0.4;
/// With few registers, each word loads and permutes its floats anew, which takes as long as this
/// many loads.
const PERMUTED_LOADS: f64 = 2.5;
/// Three lines that the kernel zips together take as long as this many.
const ZIPPED_LINES: f64 = 1.5;
/// The share of its own work that a vector has in a pair.
const IN_A_PAIR: f64 = 0.75;
/// A CPU with at most this many vector registers cannot keep permuted floats in them.
const FEW_REGISTERS: usize = 16;
/// At most this many vectors share the work of one table of addresses.
const VECTORS_PER_TABLE: usize = 32;

/// The work for one image.
pub fn counts(problem: &Problem) -> Counts {
    let lanes = Lanes::of(problem.cpu, groups(problem, Word::Bytes)).expect(NARROW);
    let [planes, height, width] = problem.output_size();
    let [deep, down, across] = &problem.axes;
    let loads = Slide::of_line(across)
        .iter()
        .map(|slide| slide.inputs() + slide.taps)
        .sum::<usize>() as f64;
    let words = lanes.words as f64;
    let spare_registers = !problem.is_integer() || problem.cpu.byte_products.suit_all_weights();
    let reloads_floats = !problem.is_integer()
        && lanes.fetch() == PERMUTED
        && problem.cpu.registers <= FEW_REGISTERS;
    let sliding_loads = match spare_registers {
        _ if reloads_floats => loads * words * PERMUTED_LOADS,
        true => loads * (1.0 + RELOADED * (words - 1.0)),
        false => loads * words,
    };
    let pairs = takes_pairs(&problem.cpu) && lanes.is_plain() && lanes.vectors > 1;
    let share = if pairs { IN_A_PAIR } else { 1.0 };
    // A line that meets the padding has a table of its own.
    let tables = (down.kernel as f64 / height as f64 + 1.0 / BAND as f64).min(1.0);
    let line = Counts {
        sliding_loads: share * sliding_loads,
        sliding_addresses: tables * loads / lanes.vectors.min(VECTORS_PER_TABLE) as f64
            * (2.0 * PIXELS as f64 / width as f64).min(1.0),
        ..multiplies(lanes.word, words * (PIXELS * across.kernel) as f64)
    };
    let lines = match lanes.stacked {
        1 => taps_inside(deep) * taps_inside(down),
        _ if lanes.zipped => ZIPPED_LINES,
        stacked => down.kernel.div_ceil(stacked) as f64,
    };
    let vectors_copied = if lanes.copies_stacks() {
        PIXELS as f64
    } else {
        0.0
    };
    let tile = Counts {
        vectors_copied,
        ..line.times(lines)
    };
    let tiles =
        planes as f64 * height as f64 * width.div_ceil(PIXELS) as f64 * lanes.vectors as f64;
    let as_one_group = Problem {
        groups: 1,
        channels: problem.channels * problem.groups,
        filters: problem.filters * problem.groups,
        ..*problem
    };
    let input_copies = f64::from(!in_place(problem, &lanes));
    Counts {
        tasks: planes as f64,
        ..tile.times(tiles)
    } + copies(&as_one_group, input_copies, false)
}
