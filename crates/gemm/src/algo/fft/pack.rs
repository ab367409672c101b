//! The spectra of the weights, which go through the same transform as the input.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use conv_pack::cpu::Real;
use conv_pack::{Buffer, Panels, Result, checked_product};

use super::tiles::{InLanes, Tiles};
use super::transform::Transform;
use crate::algo::packing::{WEIGHTS_PER_THREAD, share_out};
use crate::kernel::fft::Points;
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::word::Word;
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::originals::Originals;
use crate::layer::problem::Problem;

/// A transform of this size takes long enough to be cancelled halfway.
const MANY_FREQUENCIES: usize = 1 << 16;
/// Panels are cut between their rows until the threads have this many jobs.
const MOST_JOBS: usize = 64;

#[derive(Debug)]
pub enum Spectra {
    /// A matrix for each group and frequency, with the real parts of all pieces and channels above the imaginary ones.
    Matrices(PackedWeights),
    /// `[group][frequency][filter][piece][channel][re, im]`. With groups in the lanes, a group here is a bundle of them.
    Lanes(Buffer),
}

#[derive(Debug)]
pub struct FftWeights<T> {
    pub transform: Transform<T>,
    pub spectra: Spectra,
}

/// Transforms one bundle of filters after another.
struct Packer<'a, T> {
    originals: &'a Originals,
    tap_offsets: Vec<usize>,
    cancel: &'a Cancel,
    tiles: &'a Tiles,
    transform: &'a Transform<T>,
    lines: Buffer,
    slots: Buffer,
}

/// The rows of some sources, in the panel at one place of all a group's matrices. A *source* is a channel of a piece.
struct PanelRows<'a, T> {
    group: usize,
    /// The filter in the panel's first column, and the columns that it stores.
    first_filter: usize,
    stored: usize,
    sources: Range<usize>,
    /// For each frequency, the real rows and then the imaginary ones.
    parts: Vec<&'a mut [T]>,
}

impl<'a, T> PanelRows<'a, T> {
    /// Cuts the panels of all frequencies into rows of so many sources together.
    fn cut(
        group: usize,
        first_filter: usize,
        panels: Vec<&'a mut [T]>,
        sources: usize,
        together: usize,
    ) -> impl Iterator<Item = Self> {
        let stored = panels[0].len() / (2 * sources);
        let halves = panels.into_iter().flat_map(|panel| panel.chunks_mut(sources * stored));
        let mut halves: Vec<_> = halves.map(|half| half.chunks_mut(together * stored)).collect();
        (0..sources).step_by(together).map(move |first| {
            let parts = halves.iter_mut().filter_map(Iterator::next).collect();
            PanelRows { group, first_filter, stored, sources: first..sources.min(first + together), parts }
        })
    }
}

impl<'a, T: Real> Packer<'a, T> {
    fn new(
        originals: &'a Originals,
        tiles: &'a Tiles,
        transform: &'a Transform<T>,
        cancel: &'a Cancel,
    ) -> Result<Self> {
        let lines = Buffer::zeros::<T>(tiles.lines() * tiles.line)?;
        let slots = Buffer::zeros::<T>(tiles.column * 2 * tiles.width)?;
        Ok(Packer { originals, tap_offsets: originals.tap_offsets()?, cancel, tiles, transform, lines, slots })
    }

    /// A packer for another thread.
    fn another(&self) -> Result<Self> {
        Packer::new(self.originals, self.tiles, self.transform, self.cancel)
    }

    /// Each lane is a group, a filter, a piece and a channel. `store` gets each frequency's real and imaginary parts.
    fn spectra(&mut self, lanes: impl Iterator<Item = [usize; 4]>, mut store: impl FnMut(usize, [&[T]; 2])) {
        let tiles = self.tiles;
        if self.cancel.is_cancelled() {
            return;
        }
        let mut count = 0;
        self.lines.as_mut_slice::<u8>().fill(0);
        for source in lanes {
            self.place(source, |x| Some(tiles.pixel(x) + count));
            count += 1;
        }
        self.transform(count, &mut store);
    }

    /// Puts the taps of one piece of a filter's channel into the lines, at the word that `word_of` gives for each column.
    fn place(&mut self, [group, filter, piece, channel]: [usize; 4], word_of: impl Fn(usize) -> Option<usize>) {
        let tiles = self.tiles;
        let lines = self.lines.as_mut_slice::<T>();
        let height = tiles.tiling.points()[1];
        let scale = 1.0 / tiles.frequencies() as f64;
        tiles.tiling.taps(piece).for_each(|([z, y, x], tap)| {
            if let Some(word) = word_of(x) {
                lines[(z * height + y) * tiles.line + word] =
                    T::nearest(self.originals.get(group, filter, channel, self.tap_offsets[tap]) * scale);
            }
        });
    }

    fn transform(&mut self, count: usize, store: &mut impl FnMut(usize, [&[T]; 2])) {
        let tiles = self.tiles;
        let transform = self.transform;
        let lines = self.lines.as_mut_slice::<T>();
        let slots = self.slots.as_mut_slice::<T>();
        let height = tiles.tiling.points()[1];
        let is_short = tiles.frequencies() < MANY_FREQUENCIES;
        for z in 0..tiles.tiling.along()[0].side.taps {
            let points = tiles.line_points(&mut lines[z * height * tiles.line..], tiles.line);
            transform.of_lines(tiles, tiles.tiling.along()[1].side.taps, count).forward(points);
        }
        for column in (0..tiles.columns()).take_while(|_| is_short || !self.cancel.is_cancelled()) {
            let to = Points { words: &mut *slots, pitch: 0, stride: 2 * tiles.width, gap: tiles.width };
            transform.of_column(tiles, column, 1, count).forward_into(
                tiles.column_points(&lines[column * tiles.column_step()..], 0),
                to,
                false,
                0,
            );
            for (index, slot) in slots.chunks(2 * tiles.width).take(tiles.column).enumerate() {
                store(column * tiles.column + index, [&slot[..count], &slot[tiles.width..][..count]]);
            }
        }
    }

    /// Packs a matrix for each group and frequency, on as many threads as that is worth.
    fn matrices(&self) -> Result<PackedWeights> {
        let tiles = self.tiles;
        let Problem { groups, channels, filters, cpu, .. } = tiles.problem;
        let shape = Kernels::of(cpu, Word::Float).shape(filters);
        let sources = tiles.tiling.pieces() * channels;
        let mut panels = Panels::<T>::zeros(groups * tiles.frequencies(), 2 * sources, filters, shape)?;
        let matrix_len = panels.offset(1, 0);
        let most_threads = panels.as_slice().len() / WEIGHTS_PER_THREAD;
        let panel_count = groups * filters.div_ceil(shape.width());
        let together = sources.div_ceil(most_threads.clamp(1, MOST_JOBS).div_ceil(panel_count));

        let each_group = panels.as_mut_slice().chunks_mut(tiles.frequencies() * matrix_len).enumerate();
        let jobs = each_group.flat_map(|(group, own)| {
            let panel_len = 2 * sources * shape.width();
            let mut matrices: Vec<_> = own.chunks_mut(matrix_len).map(|matrix| matrix.chunks_mut(panel_len)).collect();
            (0..filters).step_by(shape.width()).flat_map(move |first_filter| {
                let panels = matrices.iter_mut().filter_map(Iterator::next).collect();
                PanelRows::cut(group, first_filter, panels, sources, together)
            })
        });
        let failure = OnceLock::new();
        share_out(jobs, most_threads, self.cancel, |rows| match self.another() {
            Ok(mut packer) => packer.fill(rows),
            Err(error) => drop(failure.set(error)),
        });
        failure.into_inner().map_or(Ok(PackedWeights::new(cpu, Word::Float, panels)), Err)
    }

    fn fill(&mut self, mut rows: PanelRows<'_, T>) {
        let Tiles { problem, width, .. } = *self.tiles;
        let PanelRows { group, first_filter, stored, .. } = rows;
        for (row, source) in rows.sources.clone().enumerate() {
            for first in (0..stored).step_by(width) {
                let own = first_filter + first..problem.filters.min(first_filter + stored.min(first + width));
                let lanes = own.map(|filter| [group, filter, source / problem.channels, source % problem.channels]);
                self.spectra(lanes, |frequency, parts| {
                    for (to, part) in rows.parts[2 * frequency..].iter_mut().zip(parts) {
                        to[row * stored + first..][..part.len()].copy_from_slice(part);
                    }
                });
            }
        }
    }

    fn of_groups(&mut self) -> Result<Buffer> {
        let (groups, width, pieces) = (self.tiles.problem.groups, self.tiles.width, self.tiles.tiling.pieces());
        let len = checked_product("the weights", &[self.tiles.frequencies(), pieces, 2, width])?;
        let mut buffer = Buffer::zeros::<T>(len * groups.div_ceil(width))?;
        for (first, words) in (0..groups).step_by(width).zip(buffer.as_mut_slice::<T>().chunks_mut(len)) {
            for piece in 0..pieces {
                self.spectra(
                    (first..groups.min(first + width)).map(|group| [group, 0, piece, 0]),
                    |frequency, parts| {
                        let slots = words[(frequency * pieces + piece) * 2 * width..].chunks_mut(width);
                        slots.zip(parts).for_each(|(slot, part)| slot[..part.len()].copy_from_slice(part));
                    },
                );
            }
        }
        Ok(buffer)
    }

    /// The phases of the filter are the diagonals of a matrix. Those below the main one reach into the next point.
    fn of_phases(&mut self) -> Result<Buffer> {
        let tiles = self.tiles;
        let Problem { groups, channels, filters, .. } = tiles.problem;
        let Tiles { width, .. } = *tiles;
        let sources = tiles.tiling.pieces() * channels;
        let each = filters * sources;
        let mut buffer =
            Buffer::zeros::<T>(checked_product("the weights", &[groups, tiles.frequencies(), each, 4 * width])?)?;
        for (at, half) in (0..groups * each).flat_map(|at| [(at, 0), (at, 1)]) {
            self.cancel.check()?;
            let source = [at / each, at % each / sources, at % sources / channels, at % channels];
            self.lines.as_mut_slice::<u8>().fill(0);
            // A tap that would leave the tile meets only padding, or outputs that are not kept.
            let points = tiles.tiling.points()[2];
            self.place(source, |x| {
                Some((x ^ (width - 1)) + half * width).filter(|&x| x < points).map(|x| tiles.pixel(x))
            });
            let weights =
                &mut buffer.as_mut_slice::<T>()[(at / each * tiles.frequencies() * each + at % each) * 4 * width..];
            self.transform(width, &mut |frequency, parts| {
                for (index, part) in parts.into_iter().enumerate() {
                    weights[(4 * frequency * each + 2 * index + half) * width..][..width].copy_from_slice(part);
                }
            });
        }
        Ok(buffer)
    }

    fn of_tiles(&mut self) -> Result<Buffer> {
        let (Problem { groups, channels, filters, .. }, tiles) = (self.tiles.problem, self.tiles);
        let sources = tiles.tiling.pieces() * channels;
        let (each, frequencies) = (filters * sources, tiles.frequencies());
        let mut buffer = Buffer::zeros::<T>(checked_product("the weights", &[groups, frequencies, each, 2])?)?;
        let weights = buffer.as_mut_slice::<[T; 2]>();
        for first in (0..groups * each).step_by(tiles.width) {
            let own = first..(groups * each).min(first + tiles.width);
            let starts: Vec<usize> = own.clone().map(|at| at / each * frequencies * each + at % each).collect();
            let lanes = own.map(|at| [at / each, at % each / sources, at % sources / channels, at % channels]);
            self.spectra(lanes, |frequency, [re, im]| {
                starts
                    .iter()
                    .enumerate()
                    .for_each(|(lane, start)| weights[start + frequency * each] = [re[lane], im[lane]])
            });
        }
        Ok(buffer)
    }
}

impl<T: Real> FftWeights<T> {
    pub fn of(part: &Part<'_>, tiles: &Tiles) -> Result<Arc<Self>> {
        part.filters.packed(&tiles.key(), || Self::new(&part.filters.originals, tiles, part.filters.cancel))
    }

    pub fn new(originals: &Originals, tiles: &Tiles, cancel: &Cancel) -> Result<Self> {
        let transform = Transform::new(tiles);
        let mut packer = Packer::new(originals, tiles, &transform, cancel)?;
        let spectra = match tiles.in_lanes {
            InLanes::Channels => Spectra::Matrices(packer.matrices()?),
            InLanes::Groups => Spectra::Lanes(packer.of_groups()?),
            InLanes::Phases if tiles.mixes_lanes() => Spectra::Lanes(packer.of_phases()?),
            InLanes::Tiles | InLanes::Phases => Spectra::Lanes(packer.of_tiles()?),
        };
        cancel.check()?;
        Ok(FftWeights { transform, spectra })
    }

    /// The most rows in a tile of their product.
    pub fn tile_rows(&self) -> usize {
        if let Spectra::Matrices(matrices) = &self.spectra { matrices.tile_rows } else { 1 }
    }

    pub fn bytes(&self) -> usize {
        self.transform.bytes()
            + match &self.spectra {
                Spectra::Matrices(matrices) => matrices.bytes(),
                Spectra::Lanes(buffer) => buffer.bytes(),
            }
    }
}
