//! What the variants for few channels share. Both fill a whole bundle from the *plane* of a single
//! channel.

use conv_pack::cpu::Real;
use conv_pack::{Buffer, Result, checked_product};

use crate::algo::accuracy::SHORT_SUM;
use crate::algo::counting::{LONE_STORE_MOVES, pixel_pitch, pixels_read, vectors};
use crate::algo::counts::Counts;
use crate::algo::fft::packer::{Packer, Spectra, Taps};
use crate::algo::fft::tiles::{Filling, Tiles};
use crate::algo::fft::work::{Frequencies, LeastWork, Traffic, distant_share};
use crate::exec::split::Overheads;
use crate::layer::problem::Problem;

/// In an image of this size, half of a tile's lines wait for memory.
const DISTANT_IMAGE_BYTES: f64 = 6e6;
/// A line that waits for memory takes as long as starting this many lines.
const DISTANT_LINES: f64 = 2.5;

/// Whether the channels or the filters fill no vector, and the channels are few enough to be added
/// up one by one.
pub fn has_few_channels(problem: &Problem) -> bool {
    problem.channels <= SHORT_SUM && problem.channels.min(problem.filters) < problem.cpu.lanes
}

/// A bundle of `width` words for each channel, and for each of a task's filters.
pub fn filling(problem: &Problem, width: usize, most_filters: usize) -> Filling {
    Filling {
        input_words: width * problem.channels,
        output_words: width * problem.filters.min(most_filters),
        channel_words: width,
        ..Filling::of_width(width)
    }
}

pub fn weight_bytes(tiles: &Tiles) -> f64 {
    let Problem {
        groups,
        filters,
        cpu,
        ..
    } = tiles.problem;
    (cpu.word_bytes * tiles.filling.weight_words) as f64
        * tiles.spectrum_numbers()
        * groups as f64
        * filters as f64
}

/// Whether the pixels of a channel lie side by side, in a tensor with so many channels in a group.
fn is_planar(problem: &Problem, channels: usize) -> bool {
    pixel_pitch(problem, channels) == 1
}

/// The moves that an image's outputs take if their pixels do not lie side by side.
fn scattered_outputs(problem: &Problem) -> f64 {
    let are_scattered = !is_planar(problem, problem.filters) || problem.placement[2].step > 1;
    let outputs = problem.groups as f64 * (problem.filters * problem.output_pixels()) as f64;
    if are_scattered {
        LONE_STORE_MOVES * outputs
    } else {
        0.0
    }
}

pub fn least_work(problem: &Problem, frequencies: Frequencies) -> LeastWork {
    let mut least = LeastWork::lane_by_lane(problem, frequencies);
    least.counts.elements_moved = frequencies.images * scattered_outputs(problem);
    least
}

/// The complex products of vectors in a unit.
pub fn products(tiles: &Tiles) -> f64 {
    let problem = &tiles.problem;
    let pairs = (problem.channels * problem.filters) as f64;
    tiles.frequencies() as f64
        * tiles.tiling.pieces() as f64
        * pairs
        * vectors(problem, tiles.filling.width)
}

/// The time that so many lines wait for memory, as a count of further lines.
pub fn waiting_lines(problem: &Problem, lines: f64) -> f64 {
    DISTANT_LINES * distant_share(problem, problem.input_pixels(), DISTANT_IMAGE_BYTES) * lines
}

/// The inputs and outputs of an image that are moved one by one.
pub fn moves(problem: &Problem, traffic: &Traffic) -> Counts {
    let is_gathered = traffic.is_gathered || !is_planar(problem, problem.channels);
    let inputs = if is_gathered {
        traffic.reads * pixels_read(problem) * problem.channels as f64
    } else {
        0.0
    };
    Counts {
        elements_moved: problem.groups as f64 * inputs + scattered_outputs(problem),
        ..Counts::default()
    }
}

pub fn overheads(tiles: &Tiles) -> Overheads {
    Overheads {
        input_columns: tiles.problem.channels as f64,
        ..Overheads::default()
    }
}

/// Numbers the spectra of a layer as they are stored at one frequency: by group, filter, piece and
/// channel.
#[derive(Clone, Copy)]
pub struct Numbering {
    channels: usize,
    of_filter: usize,
    /// The spectra of one group.
    pub of_group: usize,
    frequencies: usize,
}

impl Numbering {
    pub fn new(tiles: &Tiles) -> Numbering {
        let Problem {
            channels, filters, ..
        } = tiles.problem;
        let of_filter = tiles.tiling.pieces() * channels;
        Numbering {
            channels,
            of_filter,
            of_group: filters * of_filter,
            frequencies: tiles.frequencies(),
        }
    }

    pub fn taps(self, number: usize) -> Taps {
        Taps {
            group: number / self.of_group,
            filter: number % self.of_group / self.of_filter,
            piece: number % self.of_filter / self.channels,
            channel: number % self.channels,
        }
    }

    /// The place of a spectrum's first frequency. Each further one lies
    /// [`of_group`](Self::of_group) places on.
    pub fn first_place(self, number: usize) -> usize {
        number / self.of_group * self.frequencies * self.of_group + number % self.of_group
    }
}

/// Packs one complex number for each spectrum and frequency, which the products broadcast to all
/// lanes.
pub fn pack_for_broadcasts<T: Real>(packer: &mut Packer<'_, T>) -> Result<Spectra> {
    let tiles = packer.tiles;
    let groups = tiles.problem.groups;
    let numbering = Numbering::new(tiles);
    let len = checked_product(
        "the weights",
        &[groups, tiles.frequencies(), numbering.of_group, 2],
    )?;
    let mut buffer = Buffer::zeros::<T>(len)?;
    let weights = buffer.as_mut_slice::<[T; 2]>();
    let spectra = groups * numbering.of_group;
    for first in (0..spectra).step_by(tiles.filling.width) {
        let own = first..spectra.min(first + tiles.filling.width);
        let places: Vec<usize> = own
            .clone()
            .map(|number| numbering.first_place(number))
            .collect();
        packer.transform_lanes(
            &mut own.map(|number| numbering.taps(number)),
            |frequency, [re, im]| {
                for (lane, place) in places.iter().enumerate() {
                    weights[place + frequency * numbering.of_group] = [re[lane], im[lane]];
                }
            },
        );
    }
    Ok(Spectra::Lanes(buffer))
}
