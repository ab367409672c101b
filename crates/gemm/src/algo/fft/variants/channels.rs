//! Channels in the lanes on the way in, and filters on the way out. Each frequency is then a
//! product of matrices, which the packed product computes. This suits dense layers.

use std::ops::Range;
use std::sync::OnceLock;

use conv_pack::cpu::{LINE, Real};
use conv_pack::{Layout, Panels, Result};

use super::planes::has_few_channels;
use crate::algo::counting::{ProductRow, TILE_STEPS, copies, panel_bytes, pixels_read, vectors};
use crate::algo::counts::Counts;
use crate::algo::fft::packer::{Packer, Spectra, Taps};
use crate::algo::fft::tiles::{Filling, Tiles};
use crate::algo::fft::variant::Variant;
use crate::algo::fft::work::{COMPLEX, Frequencies, LeastWork, Traffic, Work, distant_share};
use crate::algo::packing::{WEIGHTS_PER_THREAD, share_out};
use crate::exec::split::{Columns, Overheads};
use crate::exec::tiling::Tiling;
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::word::Word;
use crate::layer::problem::Problem;

/// The most filters of a task.
const MOST_FILTERS: usize = 256;
/// Of a block's lines of this size, half have been pushed out of the last cache by the time they
/// are read.
const DISTANT_BLOCK_BYTES: f64 = 12e6;
/// Fetching one byte of those lines takes as long as moving this many elements, at any width of the
/// vectors.
const DISTANT_MOVES: f64 = 0.75;
/// Up to this many channels of a pixel are copied one by one.
const FEW_CHANNELS: usize = 4;
/// Panels are cut between their rows until the threads have this many jobs.
const MOST_JOBS: usize = 64;

pub struct ChannelsInLanes;

impl Variant for ChannelsInLanes {
    fn suffix(&self) -> &'static str {
        ""
    }

    fn suits(&self, problem: &Problem) -> bool {
        problem.channels.max(problem.filters) > 2 || !has_few_channels(problem)
    }

    fn least_work(&self, problem: &Problem, frequencies: Frequencies) -> LeastWork {
        let Frequencies { count, pieces, .. } = frequencies;
        let filter_vectors = vectors(problem, problem.filters);
        let multiplies =
            COMPLEX * COMPLEX * count * pieces * problem.channels as f64 * filter_vectors;
        LeastWork {
            counts: Counts {
                multiplies,
                ..Counts::default()
            },
            transformed_vectors: pieces * vectors(problem, problem.channels) + filter_vectors,
            pixels_in_a_point: 1.0,
        }
    }

    fn filling(&self, problem: &Problem, _: &Tiling) -> Filling {
        let Problem {
            channels,
            filters,
            cpu,
            ..
        } = *problem;
        let width = channels
            .max(filters)
            .next_multiple_of(cpu.lanes)
            .min(2 * LINE / cpu.word_bytes);
        let output_words = filters.min(MOST_FILTERS);
        Filling {
            input_words: channels,
            output_words,
            has_matrices: true,
            ..Filling::of_width(width)
        }
    }

    fn weight_bytes(&self, tiles: &Tiles) -> f64 {
        panel_bytes(&tiles.problem, tiles.spectrum_numbers())
    }

    fn add_work(&self, tiles: &Tiles, traffic: &Traffic, work: &mut Work) {
        let problem @ Problem {
            groups,
            channels,
            filters,
            cpu,
            ..
        } = &tiles.problem;
        let frequencies = tiles.frequencies() as f64;
        let rounds = tiles.rounds().len() as f64;
        let row = ProductRow {
            word: Word::Float,
            block_rows: COMPLEX * traffic.block_units,
            words: COMPLEX * tiles.tiling.pieces() as f64 * *channels as f64,
            idle_steps: TILE_STEPS * rounds,
            columns: *filters,
        };
        let products = row.counts(problem).times(COMPLEX * frequencies);
        work.of_unit = work.of_unit
            + Counts {
                calls: rounds * frequencies / traffic.block_units,
                ..products
            };

        // A bundle of few channels still takes a whole line of the cache.
        let touched = traffic
            .input_vectors
            .max(traffic.input_bundles * vectors(problem, LINE / cpu.word_bytes));
        let [line_words, ..] = tiles.buffers(traffic.block_units as usize);
        let distant = distant_share(problem, line_words, DISTANT_BLOCK_BYTES);
        let bytes =
            frequencies * (touched + traffic.output_vectors) * (cpu.lanes * cpu.word_bytes) as f64;
        work.of_unit.elements_moved += DISTANT_MOVES * distant * bytes;

        work.of_image = copies(problem, traffic.reads, traffic.is_gathered);
        if problem.layout == Layout::Nhwc && *channels <= FEW_CHANNELS {
            work.of_image.elements_moved +=
                traffic.reads * pixels_read(problem) * (groups * channels) as f64;
        }
    }

    /// Packs a matrix for each group and frequency, on as many threads as that is worth.
    fn pack<T: Real>(&self, packer: &mut Packer<'_, T>) -> Result<Spectra> {
        let packer = &*packer;
        let tiles = packer.tiles;
        let Problem {
            groups,
            channels,
            filters,
            cpu,
            ..
        } = tiles.problem;
        let shape = Kernels::of(cpu, Word::Float).shape(filters);
        let sources = tiles.tiling.pieces() * channels;
        let mut panels =
            Panels::<T>::zeros(groups * tiles.frequencies(), 2 * sources, filters, shape)?;
        let matrix_len = panels.offset(1, 0);
        let most_threads = panels.as_slice().len() / WEIGHTS_PER_THREAD;
        let panel_count = groups * filters.div_ceil(shape.width());
        let together = sources.div_ceil(most_threads.clamp(1, MOST_JOBS).div_ceil(panel_count));

        let each_group = panels
            .as_mut_slice()
            .chunks_mut(tiles.frequencies() * matrix_len)
            .enumerate();
        let jobs = each_group.flat_map(|(group, own)| {
            let panel_len = 2 * sources * shape.width();
            let mut matrices: Vec<_> = own
                .chunks_mut(matrix_len)
                .map(|matrix| matrix.chunks_mut(panel_len))
                .collect();
            (0..filters)
                .step_by(shape.width())
                .flat_map(move |first_filter| {
                    let panels = matrices.iter_mut().filter_map(Iterator::next).collect();
                    PanelRows::cut(group, first_filter, panels, sources, together)
                })
        });
        let failure = OnceLock::new();
        share_out(jobs, most_threads, packer.cancel, |rows| {
            match packer.another() {
                Ok(mut packer) => rows.fill(&mut packer),
                Err(error) => drop(failure.set(error)),
            }
        });
        match failure.into_inner() {
            Some(error) => Err(error),
            None => Ok(Spectra::Matrices(PackedWeights::new(
                cpu,
                Word::Float,
                panels,
            ))),
        }
    }

    fn columns(&self, tiles: &Tiles) -> Columns {
        let Problem {
            groups,
            filters,
            cpu,
            ..
        } = tiles.problem;
        let width = Kernels::of(cpu, Word::Float).shape(filters).width();
        Columns {
            groups,
            count: filters,
            width,
            panels: MOST_FILTERS / width,
        }
    }

    fn overheads(&self, _: &Tiles, weight_bytes: usize) -> Overheads {
        // A complex product has two rows.
        Overheads::of_panels(weight_bytes, 1, 2)
    }
}

/// The rows of some sources, in the panel at one place of all a group's matrices. A *source* is a
/// channel of a piece.
struct PanelRows<'a, T> {
    group: usize,
    /// The filter in the panel's first column.
    first_filter: usize,
    /// The columns that the panel stores.
    stored: usize,
    sources: Range<usize>,
    /// For each frequency, the real rows and then the imaginary ones.
    parts: Vec<&'a mut [T]>,
}

impl<'a, T: Real> PanelRows<'a, T> {
    /// Cuts the panels of all frequencies into rows of so many sources together.
    fn cut(
        group: usize,
        first_filter: usize,
        panels: Vec<&'a mut [T]>,
        sources: usize,
        together: usize,
    ) -> impl Iterator<Item = Self> {
        let stored = panels[0].len() / (2 * sources);
        let halves = panels
            .into_iter()
            .flat_map(|panel| panel.chunks_mut(sources * stored));
        let mut halves: Vec<_> = halves
            .map(|half| half.chunks_mut(together * stored))
            .collect();
        (0..sources).step_by(together).map(move |first| {
            let parts = halves.iter_mut().filter_map(Iterator::next).collect();
            PanelRows {
                group,
                first_filter,
                stored,
                sources: first..sources.min(first + together),
                parts,
            }
        })
    }

    /// Transforms the taps of each source, for a bundle of filters at a time.
    fn fill(mut self, packer: &mut Packer<'_, T>) {
        let Problem {
            channels, filters, ..
        } = packer.tiles.problem;
        let width = packer.tiles.filling.width;
        let PanelRows {
            group,
            first_filter,
            stored,
            ..
        } = self;
        for (row, source) in self.sources.clone().enumerate() {
            let piece = source / channels;
            let channel = source % channels;
            for first in (0..stored).step_by(width) {
                let own =
                    first_filter + first..filters.min(first_filter + stored.min(first + width));
                let mut lanes = own.map(|filter| Taps {
                    group,
                    filter,
                    piece,
                    channel,
                });
                packer.transform_lanes(&mut lanes, |frequency, parts| {
                    for (to, part) in self.parts[2 * frequency..].iter_mut().zip(parts) {
                        to[row * stored + first..][..part.len()].copy_from_slice(part);
                    }
                });
            }
        }
    }
}
