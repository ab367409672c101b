//! The work of the FFTs and their products.

use conv_pack::Layout;
use conv_pack::cpu::{Counts, LINE};

use super::sizes::Grid;
use super::tiles::{InLanes, Tiles};
use crate::algo::counting::{
    IN_A_PLANE, LONE_STORE_MOVES, ProductRow, TILE_STEPS, copies, far_share, pixel_pitch, pixels_read, vectors,
    weight_reads,
};
use crate::algo::guard::PassCosts;
use crate::kernel::fft::radices;
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// Loading and storing a vector in a pass is worth this many levels of butterflies.
const PASS_LEVELS: f64 = 2.0;
/// Of a transform of this size, half has left the first-level cache by its next pass.
const NEAR_BYTES: f64 = 64e3;
/// Mixing one lane into a vector takes as long as this many multiplications, since its loads are not aligned. Each
/// vector takes some more, whatever its width.
const MIXING_STEPS: f64 = 5.0;
const MIXED_VECTOR_STEPS: f64 = 28.0;
/// Of a block's lines of this size, half have been pushed out of the last cache by the time they are read.
const DISTANT_BLOCK_BYTES: f64 = 12e6;
/// Fetching one byte of those lines takes as long as moving this many elements, at any width of the vectors.
const DISTANT_MOVES: f64 = 0.75;
/// In an image of this size, half of a tile's lines wait for memory, each as long as starting this many takes.
const DISTANT_IMAGE_BYTES: f64 = 6e6;
const DISTANT_LINES: f64 = 2.5;
/// Few tasks share out badly, however many threads there are: as if there were this many more.
const IDLE_TASKS: f64 = 0.6;
/// The fewest steps for a level of butterflies, which passes of radix 8 take.
const STEPS_PER_LEVEL: f64 = (3.0 + PASS_LEVELS) / 3.0;
/// A batch that fills all lanes and blocks.
const MANY_IMAGES: usize = 48;
/// The share of a first pass that comes after the guard's verdict, and what a further pass takes with its sifting.
const SPARED_SHARE: f64 = 0.6;
const FURTHER_PASS: f64 = 1.1;
/// With pixels in the lanes, plain sums compute about this many outputs around a stretch of those that are wanted.
const WASTED_PIXELS: f64 = 48.0;
/// The words of a *bunch* of lines, which one call transforms together: as many f32 as fit the first-level cache.
const BUNCH_WORDS: f64 = 4096.0;
/// The words of the columns that one call transforms together: a third of a bunch, since each takes three in the cache.
const COLUMN_CALL_WORDS: f64 = 1365.0;
/// Up to this many channels of a pixel are copied one by one.
const FEW_CHANNELS: usize = 4;
/// The real numbers in a complex one.
const COMPLEX: f64 = 2.0;

/// The levels of radix-2 butterflies that the arithmetic of a pass is worth: about the logarithm of its radix.
fn butterfly_levels(radix: usize) -> f64 {
    match radix {
        2 => 1.0,
        3 => 1.6,
        4 => 2.0,
        5 => 2.8,
        6 => 2.6,
        8 => 3.0,
        _ => unreachable!("no pass has radix {radix}"),
    }
}

/// The cost of a transform along some axes.
struct Transform {
    /// The work for each complex vector.
    per_vector: Counts,
    passes: f64,
}

impl Transform {
    /// A transform with these sizes, whose points take `bytes`.
    fn new(sizes: &[usize], bytes: usize) -> Transform {
        let radices = sizes.iter().flat_map(|&size| radices(size));
        let fft_steps: f64 = radices.clone().map(|radix| butterfly_levels(radix) + PASS_LEVELS).sum();
        let bytes = bytes as f64;
        let far_fft_steps = fft_steps * bytes * bytes / (bytes * bytes + NEAR_BYTES * NEAR_BYTES);
        Transform {
            per_vector: Counts { fft_steps, far_fft_steps, ..Counts::default() },
            passes: radices.count() as f64,
        }
    }
}

/// The share of so many words that waits for memory, if it is a half at `half_bytes`.
fn distant_share(problem: &Problem, words: usize, half_bytes: f64) -> f64 {
    let bytes = problem.cpu.word_bytes as f64 * words as f64;
    bytes * bytes / (bytes * bytes + half_bytes * half_bytes)
}

/// Whether the pixels of a channel lie side by side, in a tensor with so many in a group.
fn is_planar(problem: &Problem, channels: usize) -> bool {
    pixel_pitch(problem, channels) == 1
}

/// The moves that an image's outputs take if pixels lie in the lanes, but not side by side in the output.
fn scattered_outputs(problem: &Problem) -> f64 {
    let are_scattered = !is_planar(problem, problem.filters) || problem.placement[2].step > 1;
    LONE_STORE_MOVES
        * f64::from(are_scattered)
        * problem.groups as f64
        * (problem.filters * problem.output_pixels()) as f64
}

pub fn counts(tiles: &Tiles, batch: usize) -> Counts {
    let problem @ Problem { groups, channels, filters, .. } = &tiles.problem;
    let [deep, down, across] = tiles.tiling.along();
    let [depth, height, _] = tiles.tiling.points();
    let frequencies = tiles.frequencies() as f64;
    let pieces = tiles.tiling.pieces() as f64;
    let rounds = tiles.rounds().len() as f64;
    let lines = tiles.lines() as f64;
    let count = batch as f64 * tiles.tiling.used() as f64;
    let units = (count / tiles.unit_tiles() as f64).ceil();
    let block = units.min(tiles.block_units as f64);
    // A unit does its work once for each *set*: a group, or a bundle of groups.
    let has_groups_in_lanes = tiles.in_lanes == InLanes::Groups;
    let sets = if has_groups_in_lanes { groups.div_ceil(tiles.width) } else { *groups };
    let column_words = if has_groups_in_lanes { tiles.width } else { filters * tiles.filter_words() };
    let inputs = pieces * column_words.div_ceil(tiles.output_words) as f64;
    let input_vectors = inputs * vectors(problem, tiles.input_words);
    let output_vectors = rounds * vectors(problem, column_words);
    let input_bundles = inputs * tiles.input_words.div_ceil(tiles.width) as f64;
    let output_bundles = rounds * column_words.div_ceil(tiles.width) as f64;

    // Lines of padding are not transformed, nor are those without outputs transformed back.
    let filled =
        [deep, down].map(|along| (along.axis.input as f64 / along.side.points as f64).min(1.0)).iter().product::<f64>();
    let kept = [deep, down]
        .map(|along| along.axis.output as f64 / (along.used() * along.side.points) as f64)
        .iter()
        .product::<f64>();
    let is_signal = tiles.lines() == 1;
    let line_points = tiles.line_frequencies() / if is_signal { tiles.column } else { 1 };
    let line = Transform::new(&[line_points], problem.cpu.word_bytes * tiles.line);
    let column_points = if is_signal { [1, tiles.column] } else { [depth, height] };
    let column = Transform::new(&column_points, 2 * problem.cpu.word_bytes * tiles.column * tiles.width);
    let all_vectors = frequencies * (input_vectors + output_vectors);
    let transforms = line.per_vector.times(frequencies * (filled * input_vectors + kept * output_vectors))
        + column.per_vector.times(all_vectors);
    let bunches = (lines * tiles.line as f64 / BUNCH_WORDS).clamp(depth as f64, lines);
    let units_per_call = (COLUMN_CALL_WORDS / (tiles.column * tiles.width) as f64).clamp(1.0, block);
    let column_calls = tiles.columns() as f64 * (column.passes + 1.0) / units_per_call;
    let buffers = tiles.buffers(block as usize);
    let far_shares: f64 = buffers.map(|words| far_share((problem.cpu.word_bytes * words) as f64)).iter().sum();
    let mut unit = Counts {
        fft_calls: (input_bundles + output_bundles) * (bunches * (line.passes + 1.0) + column_calls),
        far_vectors: COMPLEX * all_vectors * far_shares,
        tile_runs: (input_bundles + output_bundles) * tiles.unit_tiles() as f64,
        lines_copied: input_bundles * filled * lines * tiles.unit_tiles() as f64,
        lines_finished: output_bundles / rounds * bunches * tiles.unit_tiles() as f64,
        ..transforms
    };

    let reads = inputs * (tiles.tiling.used() as f64 * filled * COMPLEX * frequencies) / pixels_read(problem);
    let gathered = across.step * across.axis.stride > 1;
    let mut moves = Counts::default();
    match tiles.in_lanes {
        InLanes::Channels => {
            let row = ProductRow {
                word: Word::Float,
                block_rows: COMPLEX * block,
                words: COMPLEX * pieces * *channels as f64,
                idle_steps: TILE_STEPS * rounds,
                columns: *filters,
            };
            let products = row.counts(problem).times(COMPLEX * frequencies);
            unit = unit + Counts { calls: rounds * frequencies / block, ..products };
            // A bundle of few channels still takes a whole line of the cache.
            let touched = input_vectors.max(input_bundles * vectors(problem, LINE / problem.cpu.word_bytes));
            let [line_words, ..] = buffers;
            let distant = distant_share(problem, line_words, DISTANT_BLOCK_BYTES);
            let bytes = frequencies * (touched + output_vectors) * (problem.cpu.lanes * problem.cpu.word_bytes) as f64;
            unit.elements_moved += DISTANT_MOVES * distant * bytes;
            moves = copies(problem, reads, gathered);
            if problem.layout == Layout::Nhwc && *channels <= FEW_CHANNELS {
                moves.elements_moved += reads * pixels_read(problem) * (groups * channels) as f64;
            }
        }
        InLanes::Groups => {
            unit.lane_products = frequencies * input_vectors;
            moves = copies(&Problem { groups: 1, channels: *groups, filters: *groups, ..*problem }, reads, gathered);
        }
        InLanes::Tiles | InLanes::Phases => {
            let products = frequencies * pieces * (channels * filters) as f64 * vectors(problem, tiles.width);
            let moved = COMPLEX * frequencies * (filled * input_vectors + kept * *filters as f64);
            match tiles.mixes_lanes() {
                true => unit.multiplies = products * (MIXING_STEPS * tiles.width as f64 + MIXED_VECTOR_STEPS),
                false => unit.lane_products = products,
            }
            let waiting =
                DISTANT_LINES * distant_share(problem, problem.input_pixels(), DISTANT_IMAGE_BYTES) * unit.lines_copied;
            match tiles.in_lanes {
                InLanes::Tiles => unit.lane_vectors = moved,
                _ => unit.lines_copied *= IN_A_PLANE,
            }
            unit.lines_copied += waiting;
            let singly = f64::from(!is_planar(problem, *channels) || gathered);
            let inputs = singly * reads * pixels_read(problem) * *channels as f64;
            moves.elements_moved = *groups as f64 * inputs + scattered_outputs(problem);
        }
    }
    let all =
        unit.times(sets as f64 * units) + weight_reads(tiles.weight_bytes(), units / block) + moves.times(batch as f64);
    all.times(1.0 + IDLE_TASKS / (sets as f64 * units))
}

/// What the guard weighs against plain sums.
pub fn pass_costs(tiles: &Tiles, may_be_wide: bool) -> PassCosts {
    let problem = &tiles.problem;
    let prices = problem.cpu.prices;
    let subjects = MANY_IMAGES as f64 * tiles.tiling.used() as f64 * problem.groups as f64;
    let pass = counts(tiles, MANY_IMAGES).cycles(prices) / subjects;
    let terms = problem.taps() as f64 * problem.channels as f64;
    let filters = problem.filters as f64;
    let has_filters_in_lanes = tiles.in_lanes == InLanes::Channels;
    let row = ProductRow {
        word: Word::Float,
        block_rows: f64::INFINITY,
        words: terms,
        idle_steps: TILE_STEPS,
        columns: problem.filters,
    };
    let output = match has_filters_in_lanes {
        true => row.counts(problem),
        false => Counts { multiplies: terms * filters / problem.cpu.lanes as f64, ..Counts::default() },
    };
    let output = output.cycles(prices);
    PassCosts {
        spared: SPARED_SHARE * pass / output,
        further: Some(FURTHER_PASS * pass / output),
        may_be_wide,
        stretch: prices.calls * if has_filters_in_lanes { 1.0 } else { filters } / output,
        waste: if has_filters_in_lanes { 0.0 } else { WASTED_PIXELS },
    }
}

/// The work that no tile of this size can do without. It takes far less time to count than all the work.
pub fn least_counts(problem: &Problem, in_lanes: InLanes, grid: Grid, batch: usize) -> Counts {
    let Grid { points, pieces, tiles } = grid;
    let groups = problem.groups as f64;
    let channels = problem.channels as f64;
    let filters = problem.filters as f64;
    let lanes = problem.cpu.lanes as f64;
    let frequencies = groups * batch as f64 * tiles * points / COMPLEX;
    let mut least = Counts::default();
    let transformed = if in_lanes == InLanes::Channels {
        least.multiplies = COMPLEX * COMPLEX * frequencies * pieces * channels * vectors(problem, problem.filters);
        pieces * vectors(problem, problem.channels) + vectors(problem, problem.filters)
    } else {
        least.lane_products = frequencies * pieces * channels * filters / lanes;
        (pieces * channels + filters) / lanes
    };
    if matches!(in_lanes, InLanes::Tiles | InLanes::Phases) {
        least.elements_moved = batch as f64 * scattered_outputs(problem);
    }
    let phases = if in_lanes == InLanes::Phases { lanes } else { 1.0 };
    let levels = ((points / COMPLEX / phases) as u64).max(1).ilog2();
    least.fft_steps = frequencies * transformed * STEPS_PER_LEVEL * f64::from(levels);
    least.cold_bytes = problem.cpu.word_bytes as f64 * groups * points * pieces * channels * filters;
    least
}
