//! Where the lines and columns of a [shared block](super::shared) lie in memory, and how each stage
//! reaches its part of them.

use conv_pack::cpu::{Cursor, LINE, MAX_LANES, Real};

use super::lines::Lines;
use super::pass::{BundleLines, Pass, Unit};
use super::products::{ColumnTarget, Job, Products, Steps};
use super::subjects::{OpenTile, Subjects};
use super::tiles::{Bundle, MAX_TILES, Tiles};
use crate::exec::scratch::odd_lines;
use crate::exec::threads::Units;
use crate::kernel::fft::Points;

/// A further gang reads the weights once more, which takes as long as multiplying this many units.
const GANG_COST: usize = 3;

/// The time of the third stage with gangs of this size, in columns of a unit.
fn column_time(tiles: &Tiles, units: usize, gang_units: usize, threads: usize) -> usize {
    (tiles.columns() * units.div_ceil(gang_units)).div_ceil(threads) * (gang_units + GANG_COST)
}

/// Where a pass lies in the shared memory.
pub struct Layout<'a> {
    tiles: &'a Tiles,
    pub job: Job,
    /// The steps in the lines, and within a gang's column.
    lines: Steps,
    columns: Steps,
    pub gangs: usize,
    pub gang_units: usize,
}

impl<'a> Layout<'a> {
    /// For a job of at most so many units. The gangs follow from that number, so a smaller job
    /// needs no more memory.
    pub fn new(tiles: &'a Tiles, job: Job, most_units: usize, threads: usize) -> Layout<'a> {
        // An odd number of lines spreads the bundles over the sets of the cache.
        let bundle = (tiles.lines() | 1) * tiles.line;
        let unit = job.input_bundles(tiles) * bundle;
        // A thread has few columns, so it fetches the same column of the next bundle or units, if
        // there are any.
        let next = if tiles.bunch_units() > 1 {
            tiles.bunch_units() * unit
        } else {
            bundle
        };
        let ahead = if next < most_units * unit {
            next
        } else {
            tiles.column_step().max(MAX_LANES)
        };
        let lines = Steps {
            unit,
            bundle,
            ahead,
        };

        let bundle = 2 * tiles.column * tiles.filling.width;
        let columns = Steps {
            unit: job.output_bundles(tiles) * bundle,
            bundle,
            ahead: 0,
        };
        let sizes =
            (most_units.div_ceil(MAX_TILES)..=most_units).map(|gangs| most_units.div_ceil(gangs));
        let gang_units = sizes
            .min_by_key(|&size| column_time(tiles, most_units, size, threads))
            .unwrap_or(1);
        Layout {
            tiles,
            lines,
            columns,
            gangs: job.units.div_ceil(gang_units),
            gang_units,
            job,
        }
    }

    /// The speed-up of the third stage.
    pub fn speedup(&self, threads: usize) -> f64 {
        let units = self.job.units;
        column_time(self.tiles, units, units, 1) as f64
            / column_time(self.tiles, units, self.gang_units, threads) as f64
    }

    pub fn line_words(&self) -> usize {
        self.job.units * self.lines.unit
    }

    pub fn gang_words(&self) -> usize {
        odd_lines(self.gang_units * self.columns.unit)
    }

    fn column_words(&self) -> usize {
        self.tiles.columns() * self.gangs * self.gang_words()
    }

    pub fn bytes(&self) -> usize {
        let word_bytes = self.tiles.problem.cpu.word_bytes;
        word_bytes * (self.line_words() + self.column_words())
    }

    /// The first stage, for some lines of the block.
    pub fn transform<T: Real>(
        &self,
        pass: Pass<'_, T>,
        list: &[OpenTile],
        subjects: &Subjects<'_>,
        own: Units<'_>,
        staging: &mut [T],
    ) {
        let tiles = self.tiles;
        let bundle_lines = self.lines.bundle / tiles.line;
        let bundles = self.job.input_bundles(tiles);
        let words: &mut [T] = bytemuck::cast_slice_mut(own.bytes);
        for number in own.numbers.start / bundle_lines..own.numbers.end.div_ceil(bundle_lines) {
            let first = number * bundle_lines;
            let lines =
                own.numbers.start.saturating_sub(first)..tiles.lines().min(own.numbers.end - first);
            if lines.is_empty() {
                continue;
            }
            let unit = Unit::new(
                list.chunks(tiles.filling.unit_tiles)
                    .nth(number / bundles)
                    .expect(IN_BLOCK),
                subjects,
            );
            let bundle = tiles
                .bundles(self.job.pieces.clone(), self.job.input_words)
                .nth(number % bundles);
            let words = &mut words[(first + lines.start - own.numbers.start) * tiles.line..];
            let to = BundleLines {
                bundle: &bundle.expect(IN_BLOCK),
                lines,
                words,
            };
            pass.transform_lines(&self.job, &unit, to, subjects, staging);
        }
    }

    /// The third stage, for one column of one gang.
    pub fn multiply<T: Real>(
        &self,
        pass: Pass<'_, T>,
        lines: &[T],
        number: usize,
        words: &mut [T],
        products: &mut Products<'_, T>,
    ) {
        let column = number / self.gangs;
        let first = number % self.gangs * self.gang_units;
        let job = Job {
            units: self.gang_units.min(self.job.units - first),
            ..self.job.clone()
        };
        products.start(pass.weights, &job);
        products.multiply(
            pass.weights,
            &job,
            column,
            &lines[first * self.lines.unit..],
            self.lines,
        );
        let points = Points {
            words,
            pitch: self.columns.unit,
            stride: 2 * self.tiles.filling.width,
            gap: self.tiles.filling.width,
        };
        let to = ColumnTarget {
            points,
            steps: self.columns,
            near_bundles: usize::MAX,
        };
        products.transform_back(pass.weights, &job, column, to);
    }

    /// Collects some lines of a unit's bundle from all columns, and fetches the next lines.
    pub fn gather<T: Real>(
        &self,
        columns: &[T],
        unit: usize,
        bundle: &Bundle,
        lines: &Lines,
        to: &mut [T],
    ) {
        let tiles = self.tiles;
        let first = lines.z * tiles.tiling.points()[1] + lines.ys.start;
        let points = if tiles.lines() == 1 {
            0..tiles.column
        } else {
            first..first + lines.ys.len()
        };
        let start = unit / self.gang_units * self.gang_words()
            + self.columns.start(unit % self.gang_units, bundle);
        let from = &columns[start + 2 * tiles.filling.width * points.start..];
        // A call of `memcpy` would take longer than one of a constant length.
        match size_of::<T>() * tiles.filling.width {
            32 => self.copy_points(from, points.len(), 32 / size_of::<T>(), to),
            64 => self.copy_points(from, points.len(), 64 / size_of::<T>(), to),
            128 => self.copy_points(from, points.len(), 128 / size_of::<T>(), to),
            _ => self.copy_points(from, points.len(), tiles.filling.width, to),
        }
    }

    #[inline(always)]
    fn copy_points<T: Real>(&self, from: &[T], count: usize, width: usize, to: &mut [T]) {
        let tiles = self.tiles;
        let stride = tiles.column_stride();
        let column_step = tiles.column_step();
        let ahead = count * 2 * width;
        for (column, from) in from
            .chunks(self.gangs * self.gang_words())
            .enumerate()
            .take(tiles.columns())
        {
            for (point, from) in from.chunks_exact(2 * width).enumerate().take(count) {
                (0..2 * width)
                    .step_by(LINE / size_of::<T>())
                    .for_each(|word| Cursor::from(from).skip(ahead + word).prefetch());
                let to = &mut to[column * column_step + point * stride..];
                to[..width].copy_from_slice(&from[..width]);
                to[tiles.gap..][..width].copy_from_slice(&from[width..]);
            }
        }
    }
}

pub const IN_BLOCK: &str = "the layout has just the block's units and bundles";
