//! Counts of the work that several algorithms have in common.

use conv_pack::cpu::MAX_SCATTER_STEP;
use conv_pack::{Axis, Format, Layout};

use crate::algo::counts::Counts;
use crate::kernel::product::TileShapes;
use crate::kernel::scaled::Packets;
use crate::kernel::word::{InputType, Word};
use crate::layer::problem::Problem;

/// Weights up to this size are taken to stay in the last cache from one block to the next.
const CACHED_BYTES: f64 = 12e6;

/// Of a buffer of this size, half is taken to stay in the second-level cache.
const NEAR_BYTES: f64 = 1e6;

/// The steps that starting and finishing a tile of the product is worth.
pub const TILE_STEPS: f64 = 3.0;

/// The steps that ending a packet is worth, beyond its word of scales.
pub const PACKET_STEPS: f64 = 3.0;
/// How many times longer scaling takes if the input is converted or transposed first, and so fills
/// more of the cache.
const STAGED_SCALING: f64 = 1.3;

/// What a line costs when a whole plane is copied at once, against one that is copied alone.
pub const IN_A_PLANE: f64 = 0.2;

/// Up to this many planes are woven into pixels one element at a time, and more are transposed in
/// vectors.
const FEW_PLANES: usize = 3;

/// Gathering an input whose neighbours are not needed takes as long as moving this many elements.
const GATHERING_MOVES: f64 = 2.0;
/// Storing a single output through the epilogue takes as long as moving this many elements.
pub const LONE_STORE_MOVES: f64 = 2.0;

/// With fewer rows than this, the product waits for its weights.
const BUSY_ROWS: f64 = 3.3;

/// The vectors that `count` words take.
pub fn vectors(problem: &Problem, count: usize) -> f64 {
    count.div_ceil(problem.cpu.lanes) as f64
}

/// The taps of an average output that lie inside the image.
pub fn taps_inside(axis: &Axis) -> f64 {
    (0..axis.kernel)
        .map(|tap| axis.outputs_reached(tap).len() as f64)
        .sum::<f64>()
        / axis.output as f64
}

pub fn multiplies(word: Word, count: f64) -> Counts {
    match word {
        Word::Float => Counts {
            multiplies: count,
            ..Counts::default()
        },
        Word::Shorts => Counts {
            short_multiplies: count,
            ..Counts::default()
        },
        Word::Scaled => Counts {
            scaled_multiplies: count,
            ..Counts::default()
        },
        Word::Bytes => Counts {
            byte_multiplies: count,
            ..Counts::default()
        },
    }
}

/// The work of turning the channels of one pixel into packets.
pub fn scaling(problem: &Problem, packets: Packets) -> Counts {
    // Without masks, part of a vector at the end takes as long as finding the scale.
    let is_ragged = !problem.cpu.masks_lanes
        && !problem
            .channels
            .is_multiple_of(2 * problem.cpu.lanes * packets.count());
    let staging = if problem.lies_as(InputType::Float, problem.channels) {
        1.0
    } else {
        STAGED_SCALING
    };
    let vectors_scaled = 2.0 * vectors(problem, packets.pairs()) * staging;
    Counts {
        vectors_scaled,
        packets: 1.0 + f64::from(is_ragged),
        ..Counts::default()
    }
    .times(packets.count() as f64)
}

/// One row of a product's left operand, with what decides its cost.
pub struct ProductRow {
    pub word: Word,
    /// The rows that are multiplied together with this one, itself included.
    pub block_rows: f64,
    /// The depth in words.
    pub words: f64,
    /// The steps without a multiplication, such as those that start and finish a tile.
    pub idle_steps: f64,
    pub columns: usize,
}

impl ProductRow {
    pub fn counts(self, problem: &Problem) -> Counts {
        let waiting = (BUSY_ROWS / self.block_rows).max(1.0);
        let step = TileShapes::of(&problem.cpu, self.word).multiplies(self.columns) * waiting;
        Counts {
            idle_steps: step * self.idle_steps,
            ..multiplies(self.word, step * self.words)
        }
    }
}

/// The size of `per_filter` words for each filter, packed into panels.
pub fn panel_bytes(problem: &Problem, per_filter: f64) -> f64 {
    problem.cpu.word_bytes as f64
        * per_filter
        * problem.groups as f64
        * problem.filters.next_multiple_of(problem.cpu.lanes) as f64
}

/// The work of reading the weights once for each block. They first arrive cold, as they do in a
/// network.
pub fn weight_reads(bytes: f64, blocks: f64) -> Counts {
    let again = (blocks - 1.0).max(0.0) * bytes;
    if bytes <= CACHED_BYTES {
        Counts {
            cold_bytes: bytes,
            cached_bytes: again,
            ..Counts::default()
        }
    } else {
        Counts {
            cold_bytes: bytes + again,
            ..Counts::default()
        }
    }
}

/// The share of a buffer of this size that has left the second-level cache when it is needed again.
pub fn far_share(bytes: f64) -> f64 {
    bytes / (bytes + NEAR_BYTES)
}

/// The pixels of one image that are read at all.
pub fn pixels_read(problem: &Problem) -> f64 {
    (problem.input_pixels() as f64).min(problem.output_pixels() as f64 * problem.taps() as f64)
}

/// The elements from one pixel to the next, in a tensor with so many channels in a group.
pub fn pixel_pitch(problem: &Problem, channels: usize) -> usize {
    if problem.layout == Layout::Nchw {
        1
    } else {
        problem.groups * channels
    }
}

/// The work of copying so many elements in whole vectors.
pub fn copied_in_vectors(problem: &Problem, elements: f64) -> Counts {
    Counts {
        vectors_copied: elements / problem.cpu.lanes as f64,
        ..Counts::default()
    }
}

/// The work of moving so many elements one by one.
pub fn moved_singly(elements: f64) -> Counts {
    Counts {
        elements_moved: elements,
        ..Counts::default()
    }
}

/// What storing an output is worth against moving one element, if the outputs lie `step` apart.
pub fn scattering(problem: &Problem, step: usize) -> f64 {
    let in_vectors =
        problem.cpu.masks_lanes && problem.input == Format::F32 && step <= MAX_SCATTER_STEP;
    if in_vectors {
        (step + 2) as f64 / problem.cpu.lanes as f64
    } else {
        1.0
    }
}

/// The work of copying each input of one image into a row of its group's channels `times` over, and
/// each output out of such a row. With `gathered`, the pixels that are copied together do not lie
/// side by side.
pub fn copies(problem: &Problem, times: f64, gathered: bool) -> Counts {
    let lanes = problem.cpu.lanes as f64;
    let channels = problem.channels as f64;
    let input_vectors = vectors(problem, problem.channels);
    let output_vectors = vectors(problem, problem.filters);
    let mut input = Counts::default();
    let mut output = Counts::default();
    if problem.layout == Layout::Nchw {
        match problem.channels {
            _ if gathered => input.elements_moved = GATHERING_MOVES * channels,
            ..=FEW_PLANES => input.elements_moved = channels,
            _ => input.inputs_transposed = input_vectors * lanes,
        }
        output.outputs_transposed = if problem.groups * problem.filters > 1 {
            output_vectors * lanes
        } else {
            0.0
        };
        if let step @ 2.. = problem.placement[2].step {
            output.elements_moved = problem.filters as f64 * scattering(problem, step);
        }
    } else if problem.input.bytes() < problem.cpu.word_bytes {
        input.vectors_copied = input_vectors;
        output.vectors_copied = output_vectors;
    }
    if problem.phases() > 1 && problem.input_pixels() > 1 {
        output.vectors_copied +=
            problem.phases() as f64 * vectors(problem, problem.phase_filters());
    }
    (input.times(times * pixels_read(problem)) + output.times(problem.output_pixels() as f64))
        .times(problem.groups as f64)
}
