//! The spectra of the weights, which go through the same transform as the input.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Buffer, Panels, Result, checked_product};

use super::tiles::{InLanes, Tiles};
use super::transform::Transform;
use crate::kernel::fft::Points;
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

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
    part: &'a Part<'a>,
    tiles: &'a Tiles,
    transform: Transform<T>,
    lines: Buffer,
    slots: Buffer,
}

impl<T: Real> Packer<'_, T> {
    /// Each lane is a group, a filter, a piece and a channel. `store` gets each frequency's real and imaginary parts.
    fn spectra(&mut self, lanes: impl Iterator<Item = [usize; 4]>, mut store: impl FnMut(usize, [&[T]; 2])) {
        let (transform, tiles, filters, mut count) = (&self.transform, self.tiles, &self.part.filters, 0);
        let (lines, slots) = (self.lines.as_mut_slice::<T>(), self.slots.as_mut_slice::<T>());
        let ([_, height, _], scale) = (tiles.tiling.points(), 1.0 / tiles.frequencies() as f64);
        lines.fill(T::default());
        for [group, filter, piece, channel] in lanes {
            tiles.tiling.taps(piece).for_each(|([z, y, x], tap)| {
                let weight = filters.get(group, filter, channel, tap) * scale;
                lines[(z * height + y) * tiles.line + tiles.pixel(x) + count] = T::nearest(weight);
            });
            count += 1;
        }
        for z in 0..tiles.tiling.along()[0].side.taps {
            let points = tiles.line_points(&mut lines[z * height * tiles.line..], tiles.line);
            transform.of_lines(tiles, tiles.tiling.along()[1].side.taps, count).forward(points);
        }
        for column in 0..tiles.columns() {
            let to = Points { words: slots, pitch: 0, stride: 2 * tiles.width, gap: tiles.width };
            transform.of_column(tiles, column, 1, count).forward_into(
                tiles.column_points(lines, column, 0),
                to,
                false,
                0,
            );
            for (index, slot) in slots.chunks(2 * tiles.width).take(tiles.column).enumerate() {
                store(column * tiles.column + index, [&slot[..count], &slot[tiles.width..][..count]]);
            }
        }
    }

    fn matrices(&mut self) -> Result<PackedWeights> {
        let (Problem { groups, channels, filters, cpu, .. }, tiles) = (self.tiles.problem, self.tiles);
        let (shape, sources) = (Kernels::of(cpu, Word::Float).shape(filters), tiles.tiling.pieces() * channels);
        let mut panels = Panels::<T>::zeros(groups * tiles.frequencies(), 2 * sources, filters, shape)?;
        for (group, panel) in
            (0..groups).flat_map(|group| (0..filters).step_by(shape.width()).map(move |at| (group, at)))
        {
            let (start, stored) = (panels.offset(group * tiles.frequencies(), panel), panels.width_at(panel));
            let (matrix, words) = (panels.offset(1, 0), &mut panels.as_mut_slice()[start..]);
            for (source, first) in
                (0..sources).flat_map(|source| (0..stored).step_by(tiles.width).map(move |at| (source, at)))
            {
                let own = panel + first..filters.min(panel + stored.min(first + tiles.width));
                self.spectra(
                    own.map(|filter| [group, filter, source / channels, source % channels]),
                    |frequency, parts| {
                        for (row, part) in [source, sources + source].into_iter().zip(parts) {
                            words[frequency * matrix + row * stored + first..][..part.len()].copy_from_slice(part);
                        }
                    },
                );
            }
        }
        Ok(PackedWeights::new(cpu, Word::Float, panels))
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
        part.filters.packed(&[tiles.tiling.key(), vec![tiles.in_lanes as usize]].concat(), || {
            let lines = Buffer::zeros::<T>(tiles.lines() * tiles.line)?;
            let slots = Buffer::zeros::<T>(tiles.column * 2 * tiles.width)?;
            let mut packer = Packer { part, tiles, transform: Transform::new(tiles), lines, slots };
            let spectra = match tiles.in_lanes {
                InLanes::Channels => Spectra::Matrices(packer.matrices()?),
                InLanes::Groups => Spectra::Lanes(packer.of_groups()?),
                InLanes::Tiles => Spectra::Lanes(packer.of_tiles()?),
            };
            Ok(FftWeights { transform: packer.transform, spectra })
        })
    }

    pub fn bytes(&self) -> usize {
        self.transform.bytes()
            + match &self.spectra {
                Spectra::Matrices(matrices) => matrices.bytes(),
                Spectra::Lanes(buffer) => buffer.bytes(),
            }
    }
}
