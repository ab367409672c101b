//! The work of the FFTs and their products.

use super::sizes::Grid;
use super::tiles::{Filling, InLanes, Tiles};
use super::variant::Variant;
use super::work::{COMPLEX, Frequencies, LeastWork, Traffic, Work};
use crate::algo::counting::{
    ProductRow, TILE_STEPS, far_share, pixels_read, vectors, weight_reads,
};
use crate::algo::counts::Counts;
use crate::algo::guard::PassCosts;
use crate::algo::prices::prices;
use crate::exec::tiling::Along;
use crate::kernel::fft::radices;
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// Loading and storing a vector in a pass is worth this many levels of butterflies.
const PASS_LEVELS: f64 = 2.0;
/// Of a transform of this size, half has left the first-level cache by its next pass.
const NEAR_BYTES: f64 = 64e3;
/// Few tasks share out badly, however many threads there are: as if there were this many more.
const IDLE_TASKS: f64 = 0.6;
/// The fewest steps for a level of butterflies, which passes of radix 8 take.
const STEPS_PER_LEVEL: f64 = (3.0 + PASS_LEVELS) / 3.0;
/// A batch that fills all lanes and blocks.
const MANY_IMAGES: usize = 48;
/// The share of a first pass that comes after the guard's verdict, and what a further pass takes
/// with its sifting.
const SPARED_SHARE: f64 = 0.6;
const FURTHER_PASS: f64 = 1.1;
/// With pixels in the lanes, plain sums compute about this many outputs around a stretch of those
/// that are wanted.
const WASTED_PIXELS: f64 = 48.0;
/// The words of a *bunch* of lines, which one call transforms together: as many f32 as fit the
/// first-level cache.
const BUNCH_WORDS: f64 = 4096.0;
/// The words of the columns that one call transforms together: a third of a bunch, since each takes
/// three in the cache.
const COLUMN_CALL_WORDS: f64 = 1365.0;

/// The levels of radix-2 butterflies that the arithmetic of a pass is worth: about the logarithm of
/// its radix.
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
        let fft_steps: f64 = radices
            .clone()
            .map(|radix| butterfly_levels(radix) + PASS_LEVELS)
            .sum();
        let bytes = bytes as f64;
        let far_fft_steps = fft_steps * bytes * bytes / (bytes * bytes + NEAR_BYTES * NEAR_BYTES);
        Transform {
            per_vector: Counts {
                fft_steps,
                far_fft_steps,
                ..Counts::default()
            },
            passes: radices.count() as f64,
        }
    }
}

/// What goes through the transforms of a unit, which makes `column_words` words of outputs in each
/// pixel.
fn traffic(tiles: &Tiles, column_words: usize, block_units: f64) -> Traffic {
    let problem = &tiles.problem;
    let Filling {
        width,
        input_words,
        output_words,
        ..
    } = tiles.filling;
    let [deep, down, across] = tiles.tiling.along();
    // Each task of a unit transforms all pieces of the input again.
    let inputs = tiles.tiling.pieces() as f64 * column_words.div_ceil(output_words) as f64;
    let filled = |along: &Along| (along.axis.input as f64 / along.side.points as f64).min(1.0);
    let kept = |along: &Along| along.axis.output as f64 / (along.used() * along.side.points) as f64;
    let filled_share = filled(deep) * filled(down);
    let filled_points =
        tiles.tiling.used() as f64 * filled_share * COMPLEX * tiles.frequencies() as f64;
    Traffic {
        block_units,
        input_bundles: inputs * input_words.div_ceil(width) as f64,
        input_vectors: inputs * vectors(problem, input_words),
        output_vectors: tiles.rounds().len() as f64 * vectors(problem, column_words),
        filled_share,
        kept_share: kept(deep) * kept(down),
        reads: inputs * filled_points / pixels_read(problem),
        is_gathered: across.step * across.axis.stride > 1,
    }
}

/// The work of a unit that all variants have: its transforms, and the lines that it starts.
fn transforms(tiles: &Tiles, column_words: usize, traffic: &Traffic) -> Counts {
    let Traffic {
        block_units,
        input_bundles,
        input_vectors,
        output_vectors,
        filled_share,
        kept_share,
        ..
    } = *traffic;
    let Filling {
        width, unit_tiles, ..
    } = tiles.filling;
    let word_bytes = tiles.problem.cpu.word_bytes;
    let [depth, height, _] = tiles.tiling.points();
    let frequencies = tiles.frequencies() as f64;
    let rounds = tiles.rounds().len() as f64;
    let lines = tiles.lines() as f64;

    let is_signal = tiles.lines() == 1;
    let line_points = tiles.line_frequencies() / if is_signal { tiles.column } else { 1 };
    let line = Transform::new(&[line_points], word_bytes * tiles.line);
    let column_points = if is_signal {
        [1, tiles.column]
    } else {
        [depth, height]
    };
    let column = Transform::new(&column_points, 2 * word_bytes * tiles.column * width);
    // Lines of padding are not transformed, nor are those without outputs transformed back.
    let line_vectors = frequencies * (filled_share * input_vectors + kept_share * output_vectors);
    let all_vectors = frequencies * (input_vectors + output_vectors);

    let output_bundles = rounds * column_words.div_ceil(width) as f64;
    let bunches = (lines * tiles.line as f64 / BUNCH_WORDS).clamp(depth as f64, lines);
    let units_per_call =
        (COLUMN_CALL_WORDS / (tiles.column * width) as f64).clamp(1.0, block_units);
    let column_calls = tiles.columns() as f64 * (column.passes + 1.0) / units_per_call;
    let buffers = tiles.buffers(block_units as usize);
    let far_shares: f64 = buffers
        .iter()
        .map(|words| far_share((word_bytes * words) as f64))
        .sum();
    Counts {
        fft_calls: (input_bundles + output_bundles)
            * (bunches * (line.passes + 1.0) + column_calls),
        far_vectors: COMPLEX * all_vectors * far_shares,
        tile_runs: (input_bundles + output_bundles) * unit_tiles as f64,
        lines_copied: input_bundles * filled_share * lines * unit_tiles as f64,
        lines_finished: output_bundles / rounds * bunches * unit_tiles as f64,
        ..line.per_vector.times(line_vectors) + column.per_vector.times(all_vectors)
    }
}

pub fn counts(tiles: &Tiles, batch: usize) -> Counts {
    let Problem {
        groups, filters, ..
    } = tiles.problem;
    let Filling {
        width,
        channel_words,
        unit_tiles,
        has_groups,
        ..
    } = tiles.filling;
    let units = (batch as f64 * tiles.tiling.used() as f64 / unit_tiles as f64).ceil();
    let block_units = units.min(tiles.block_units as f64);
    // A unit does its work once for each *set*: a group, or a bundle of groups.
    let sets = if has_groups {
        groups.div_ceil(width)
    } else {
        groups
    };
    let column_words = if has_groups {
        width
    } else {
        filters * channel_words
    };

    let traffic = traffic(tiles, column_words, block_units);
    let mut work = Work {
        of_unit: transforms(tiles, column_words, &traffic),
        of_image: Counts::default(),
    };
    tiles.in_lanes.add_work(tiles, &traffic, &mut work);

    let tasks = sets as f64 * units;
    let weights = weight_reads(tiles.weight_bytes(), units / block_units);
    let all = work.of_unit.times(tasks) + weights + work.of_image.times(batch as f64);
    all.times(1.0 + IDLE_TASKS / tasks)
}

/// What the guard weighs against plain sums.
pub fn pass_costs(tiles: &Tiles, may_be_wide: bool) -> PassCosts {
    let problem = &tiles.problem;
    let prices = prices(problem.cpu);
    let subjects = MANY_IMAGES as f64 * tiles.tiling.used() as f64 * problem.groups as f64;
    let pass = counts(tiles, MANY_IMAGES).cycles(prices) / subjects;
    let terms = problem.taps() as f64 * problem.channels as f64;
    let filters = problem.filters as f64;
    let has_filters_in_lanes = tiles.filling.has_matrices;
    let row = ProductRow {
        word: Word::Float,
        block_rows: f64::INFINITY,
        words: terms,
        idle_steps: TILE_STEPS,
        columns: problem.filters,
    };
    let output = match has_filters_in_lanes {
        true => row.counts(problem),
        false => Counts {
            multiplies: terms * filters / problem.cpu.lanes as f64,
            ..Counts::default()
        },
    };
    let output = output.cycles(prices);
    PassCosts {
        spared: SPARED_SHARE * pass / output,
        further: Some(FURTHER_PASS * pass / output),
        may_be_wide,
        stretch: prices.calls * if has_filters_in_lanes { 1.0 } else { filters } / output,
        waste: if has_filters_in_lanes {
            0.0
        } else {
            WASTED_PIXELS
        },
    }
}

/// The work that no tile of this size can do without. It takes far less time to count than all the
/// work.
pub fn least_counts(problem: &Problem, in_lanes: InLanes, grid: Grid, batch: usize) -> Counts {
    let Grid {
        points,
        pieces,
        tiles,
    } = grid;
    let groups = problem.groups as f64;
    let images = batch as f64;
    let frequencies = Frequencies {
        count: groups * images * tiles * points / COMPLEX,
        pieces,
        images,
    };
    let LeastWork {
        counts,
        transformed_vectors,
        pixels_in_a_point,
    } = in_lanes.least_work(problem, frequencies);
    let levels = ((points / COMPLEX / pixels_in_a_point) as u64)
        .max(1)
        .ilog2();
    let weights = groups * points * pieces * problem.channels as f64 * problem.filters as f64;
    Counts {
        fft_steps: frequencies.count * transformed_vectors * STEPS_PER_LEVEL * f64::from(levels),
        cold_bytes: problem.cpu.word_bytes as f64 * weights,
        ..counts
    }
}
