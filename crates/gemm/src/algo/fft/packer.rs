//! Takes the weights through the same transform as the input.

use conv_pack::cpu::Real;
use conv_pack::{Buffer, Result};

use super::tiles::Tiles;
use super::transform::Transform;
use crate::kernel::fft::Points;
use crate::kernel::product::PackedWeights;
use crate::layer::cancel::Cancel;
use crate::layer::originals::Originals;

/// A transform of this size takes long enough to be cancelled halfway.
const MANY_FREQUENCIES: usize = 1 << 16;

#[derive(Debug)]
pub enum Spectra {
    /// A matrix for each group and frequency, with the real parts of all pieces and channels above
    /// the imaginary ones.
    Matrices(PackedWeights),
    /// `[group][frequency][filter][piece][channel][re, im]`. With groups in the lanes, a group here
    /// is a bundle of them.
    Lanes(Buffer),
}

/// Names the taps that have one spectrum: those in one piece of one channel of a filter.
#[derive(Clone, Copy)]
pub struct Taps {
    pub group: usize,
    pub filter: usize,
    pub piece: usize,
    pub channel: usize,
}

/// Transforms one bundle of taps after another.
pub struct Packer<'a, T> {
    pub tiles: &'a Tiles,
    pub cancel: &'a Cancel,
    originals: &'a Originals,
    tap_offsets: Vec<usize>,
    transform: &'a Transform<T>,
    lines: Buffer,
    slots: Buffer,
}

impl<'a, T: Real> Packer<'a, T> {
    pub fn new(
        originals: &'a Originals,
        tiles: &'a Tiles,
        transform: &'a Transform<T>,
        cancel: &'a Cancel,
    ) -> Result<Self> {
        let lines = Buffer::zeros::<T>(tiles.lines() * tiles.line)?;
        let slots = Buffer::zeros::<T>(tiles.column * 2 * tiles.filling.width)?;
        Ok(Packer {
            originals,
            tap_offsets: originals.tap_offsets()?,
            cancel,
            tiles,
            transform,
            lines,
            slots,
        })
    }

    /// A packer for another thread.
    pub fn another(&self) -> Result<Self> {
        Packer::new(self.originals, self.tiles, self.transform, self.cancel)
    }

    /// [Transforms](Self::transform) a bundle that has other taps in each lane.
    pub fn transform_lanes(
        &mut self,
        lanes: &mut dyn Iterator<Item = Taps>,
        store: impl FnMut(usize, [&[T]; 2]),
    ) {
        if !self.cancel.is_cancelled() {
            let count = self.place_lanes(lanes);
            self.transform(count, store);
        }
    }

    /// Fills the lines with the taps of each lane, and counts the lanes.
    fn place_lanes(&mut self, lanes: &mut dyn Iterator<Item = Taps>) -> usize {
        let tiles = self.tiles;
        let mut count = 0;
        self.clear();
        for taps in lanes {
            self.place(taps, |x| Some(tiles.pixel(x) + count));
            count += 1;
        }
        count
    }

    pub fn clear(&mut self) {
        self.lines.as_mut_slice::<u8>().fill(0);
    }

    /// Puts taps into the lines. `word_of` tells where in its line the tap at each position along
    /// the width goes.
    pub fn place(&mut self, taps: Taps, word_of: impl Fn(usize) -> Option<usize>) {
        let Taps {
            group,
            filter,
            piece,
            channel,
        } = taps;
        let tiles = self.tiles;
        let lines = self.lines.as_mut_slice::<T>();
        let height = tiles.tiling.points()[1];
        // The transform back does not scale.
        let scale = 1.0 / tiles.frequencies() as f64;
        tiles.tiling.taps(piece).for_each(|([z, y, x], tap)| {
            if let Some(word) = word_of(x) {
                let weight = self
                    .originals
                    .get(group, filter, channel, self.tap_offsets[tap]);
                lines[(z * height + y) * tiles.line + word] = T::nearest(weight * scale);
            }
        });
    }

    /// Transforms the first `count` lanes of the lines. `store` gets each frequency's real and
    /// imaginary parts.
    pub fn transform(&mut self, count: usize, mut store: impl FnMut(usize, [&[T]; 2])) {
        let Packer {
            tiles,
            transform,
            cancel,
            ..
        } = *self;
        let width = tiles.filling.width;
        let lines = self.lines.as_mut_slice::<T>();
        let slots = self.slots.as_mut_slice::<T>();
        let height = tiles.tiling.points()[1];
        let is_short = tiles.frequencies() < MANY_FREQUENCIES;
        for z in 0..tiles.tiling.along()[0].side.taps {
            let points = tiles.line_points(&mut lines[z * height * tiles.line..], tiles.line);
            transform
                .of_lines(tiles, tiles.tiling.along()[1].side.taps, count)
                .forward(points);
        }
        for column in (0..tiles.columns()).take_while(|_| is_short || !cancel.is_cancelled()) {
            let from = tiles.column_points(&lines[column * tiles.column_step()..], 0);
            let to = Points {
                words: &mut *slots,
                pitch: 0,
                stride: 2 * width,
                gap: width,
            };
            transform
                .of_column(tiles, column, 1, count)
                .forward_into(from, to, false, 0);
            for (index, slot) in slots.chunks(2 * width).take(tiles.column).enumerate() {
                store(
                    column * tiles.column + index,
                    [&slot[..count], &slot[width..][..count]],
                );
            }
        }
    }
}
