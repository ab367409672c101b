//! The transform of a bundle: first along each line, then column by column of frequencies.

use conv_pack::cpu::Real;

use super::tiles::Tiles;
use crate::kernel::fft::{Fft, Passes, Points};

#[derive(Debug)]
pub struct Transform<T> {
    lines: Passes<T>,
    /// Down the depth and the height. If there is only one line, these are its last passes.
    columns: Passes<T>,
}

impl<T: Real> Transform<T> {
    pub fn new(tiles: &Tiles) -> Self {
        let [depth, height, _] = tiles.tiling.points();
        let mut lines = Passes::new(&[tiles.line_frequencies()], true);
        let columns = if tiles.lines() == 1 {
            lines.split_off(tiles.column)
        } else {
            Passes::new(&[depth, height], false)
        };
        Transform { lines, columns }
    }

    pub fn bytes(&self) -> usize {
        self.lines.bytes() + self.columns.bytes()
    }

    /// For `count` lines of `channels` words each.
    pub fn of_lines(&self, tiles: &Tiles, count: usize, channels: usize) -> Fft<'_, T> {
        Fft {
            cpu: tiles.problem.cpu,
            passes: &self.lines,
            part: 0,
            count,
            channels,
        }
    }

    /// For one column of `count` units.
    pub fn of_column(
        &self,
        tiles: &Tiles,
        column: usize,
        count: usize,
        channels: usize,
    ) -> Fft<'_, T> {
        Fft {
            cpu: tiles.problem.cpu,
            passes: &self.columns,
            part: column,
            count,
            channels,
        }
    }
}

impl Tiles {
    pub fn columns(&self) -> usize {
        self.frequencies() / self.column
    }

    /// Lines from the start of `words` on, `pitch` words apart.
    pub fn line_points<'a, T>(&self, words: &'a mut [T], pitch: usize) -> Points<&'a mut [T]> {
        Points {
            words,
            pitch,
            stride: self.filling.width,
            gap: self.gap,
        }
    }

    /// The words from column to column.
    pub fn column_step(&self) -> usize {
        if self.lines() == 1 {
            self.column * self.filling.width
        } else {
            self.filling.width
        }
    }

    /// The words from point to point of a column.
    pub fn column_stride(&self) -> usize {
        if self.lines() == 1 {
            self.filling.width
        } else {
            self.line
        }
    }

    /// The column at the start of `words`, and the same column of further units, `pitch` words
    /// apart.
    pub fn column_points<Words>(&self, words: Words, pitch: usize) -> Points<Words> {
        Points {
            words,
            pitch,
            stride: self.column_stride(),
            gap: self.gap,
        }
    }

    /// Where a pixel lies in its line.
    pub fn pixel(&self, x: usize) -> usize {
        let half = self.tiling.points()[2] / 2;
        if x < half {
            x * self.filling.pixel_words
        } else {
            self.gap + (x - half) * self.filling.pixel_words
        }
    }

    /// Cuts the first `count` pixels of a line into stretches that lie side by side, of at most
    /// `longest`.
    #[inline]
    pub fn stretches(
        &self,
        count: usize,
        longest: usize,
    ) -> impl Iterator<Item = std::ops::Range<usize>> + Clone + use<> {
        let half = self.tiling.points()[2] / 2;
        let has_gap = self.gap != half * self.filling.pixel_words;
        let seam = if has_gap { half.min(count) } else { count };
        let mut first = 0;
        std::iter::from_fn(move || {
            let stretch = first..(first + longest).min(if first < seam { seam } else { count });
            first = stretch.end;
            (!stretch.is_empty()).then_some(stretch)
        })
    }
}
