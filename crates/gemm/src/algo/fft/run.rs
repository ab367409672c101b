//! The three stages of a block.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::{Result, Rows, Span, Tensor};

use super::pack::FftWeights;
use super::tiles::{Bundle, MAX_COLUMNS, Sizes, Spectra, Tiles};
use crate::exec::division::Task;
use crate::exec::input::{COPY_FITS, Input};
use crate::exec::output::Output;
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::TileRun;
use crate::kernel::fft::{Fft, Points};
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment};
use crate::kernel::region::Sums;
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// How early a column of spectra is fetched from the last cache.
const BUNDLES_AHEAD: usize = 4;

#[derive(Debug)]
pub struct OverlapSave {
    tiles: Tiles,
    weights: Arc<FftWeights>,
    block_tiles: usize,
}

/// One thread's state.
struct Worker<'a> {
    plan: &'a OverlapSave,
    /// Those of the current block.
    sizes: Sizes,
    table: RowTable<'a>,
    spectra: &'a mut [f32],
    slots: &'a mut [f32],
    stage: &'a mut [f32],
}

impl OverlapSave {
    pub fn new(part: &Part<'_>, size: [usize; 2]) -> Result<OverlapSave> {
        let tiles = Tiles::new(&part.problem, size);
        Ok(OverlapSave { tiles, weights: FftWeights::of(part, size)?, block_tiles: tiles.block_tiles() })
    }

    fn worker<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> Worker<'b> {
        let sizes = self.tiles.sizes(self.block_tiles);
        let [spectra, slots, stage] = sizes.buffers.map(|words| scratch.take(words));
        let table = RowTable::new(scratch.take(2 * self.block_tiles), scratch.take(1), self.weights.0.tile_rows);
        Worker { plan: self, sizes, table, spectra, slots, stage }
    }
}

impl Runner for OverlapSave {
    fn problem(&self) -> &Problem {
        &self.tiles.problem
    }

    fn weight_bytes(&self) -> usize {
        self.weights.0.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.worker(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (problem, width) = (&self.tiles.problem, self.weights.0.width());
        let columns = Columns { groups: problem.groups, count: problem.filters, width, panels: MAX_COLUMNS / width };
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let cuts = Cuts { tasks_each: 1, tolerance: 0.12, few_rows: 1, columns_per_row: 16 };
        Split::of_tiles(batch, self.tiles.tiling, self.block_tiles, 1, columns).balanced(threads, cuts)
    }

    fn run(&self, input: &Input<'_>, scratch: &mut Scratch<'_>, tasks: &mut dyn Iterator<Item = Task<'_>>) {
        let (mut worker, tensor) = (self.worker(scratch), input.tensor(&self.tiles.problem, Word::Float));
        tasks.for_each(|task| worker.run(&task, &tensor));
    }
}

impl Worker<'_> {
    fn run(&mut self, task: &Task<'_>, tensor: &Tensor<'_>) {
        let (count, width) = (task.tiles(1).count(), self.plan.tiles.size[1]);
        if count == 0 {
            return;
        }
        self.sizes = self.plan.tiles.sizes(count);
        // A tile is `im, re, -im`. Against weights of `re` over `im`, its last two thirds give the real part of the
        // product, and its first two the imaginary part.
        let third = 4 * self.sizes.input.padded;
        self.table.clear([1, 1, 1, 2 * count], [0; 4]);
        (0..count).for_each(|tile| {
            self.table.push_line([0, 0, 0, 2 * tile], 2, (3 * tile + 1) * third, third.wrapping_neg())
        });
        self.table.cut(2 * count);

        task.tiles(1)
            .enumerate()
            .for_each(|(index, (tile, _))| self.transform_rows(index, &tile, task.group(), tensor));
        (0..=width / 2).for_each(|column| self.multiply_column(count, task.group(), column, &task.columns()));
        task.tiles(1)
            .enumerate()
            .for_each(|(index, (_, output))| self.finish_rows(index, output, task.columns().len()));
    }

    /// The transform of a bundle's rows, two rows of pixels in the stage, and where their spectra lie.
    fn row_pair(&mut self, layout: Spectra, bundle: &Bundle, row: usize) -> (Fft, Points<'_>, Points<'_>) {
        let (width, points) = (layout.width, self.plan.tiles.size[1]);
        let spectra = Points {
            words: &mut self.spectra[bundle.start + 2 * width * row..],
            stride: self.sizes.column,
            gap: width,
        };
        let fft = Fft { cpu: self.plan.tiles.problem.cpu, points, channels: bundle.channels };
        (fft, Points { words: self.stage, stride: width, gap: points * width }, spectra)
    }

    fn transform_rows(&mut self, index: usize, tile: &TileRun, group: usize, tensor: &Tensor<'_>) {
        let Tiles { problem, size, .. } = &self.plan.tiles;
        let first = |axis: usize| problem.axes[axis].position(tile.outputs[axis].first as usize, 0);
        let step = |axis: usize| if problem.axes[axis].kernel == 1 { 1 } else { problem.axes[axis].dilation };
        let span = |axis: usize| Span { first: first(axis), count: size[axis - 1], step: step(axis) };
        for bundle in self.sizes.input.bundles(index, problem.channels) {
            let channel = group * problem.channels + bundle.first;
            for row in (0..size[0]).step_by(2) {
                let (fft, pair, spectra) = self.row_pair(self.sizes.input, &bundle, row);
                for half in 0..2 {
                    let to = Rows {
                        data: bytemuck::cast_slice_mut(&mut pair.words[half * pair.gap..]),
                        pitch: 4 * pair.stride,
                    };
                    let line = [first(0), span(1).at(row + half)];
                    tensor
                        .copy_line(tile.image, line, span(2), channel..channel + bundle.channels, to)
                        .expect(COPY_FITS);
                }
                fft.forward_rows(pair, spectra);
            }
        }
    }

    fn multiply_column(&mut self, tiles: usize, group: usize, column: usize, columns: &Range<usize>) {
        let (Tiles { problem, size: [points, width], .. }, Sizes { input, output, slot, .. }) =
            (self.plan.tiles, self.sizes);
        let spectra = &mut self.spectra[column * self.sizes.column..];
        let fft = |bundle: &Bundle| Fft { cpu: problem.cpu, points, channels: bundle.channels };
        for tile in 0..tiles {
            for bundle in input.bundles(tile, problem.channels) {
                let (ahead, all) = (BUNDLES_AHEAD * input.bundle_words(), tiles * input.tile_words());
                let coming = if bundle.start + ahead < all { ahead } else { self.sizes.column + ahead - all };
                let from = Points { words: &mut spectra[bundle.start..], stride: 2 * input.width, gap: input.width };
                let words = &mut self.slots[slot + 3 * input.padded * tile + bundle.first..];
                fft(&bundle).forward(from, Points { words, stride: slot, gap: input.padded }, coming);
            }
        }
        let segments = match problem.channels {
            whole if whole == input.padded => &[Segment::new(0, 0, 2 * whole)][..],
            ragged => &[Segment::new(0, 0, ragged), Segment::new(input.padded, ragged, ragged)],
        };
        let strip = self.table.strips().next().expect("the block has tiles");
        for frequency in 0..points {
            let matrix = (group * (width / 2 + 1) + column) * points + frequency;
            let next = NextPanels { matrix: matrix + 1, column: columns.start, depth: 0..2 * problem.channels };
            let (sums, operand) = self.slots[frequency * slot..].split_at_mut(slot);
            let pass = Pass::new(bytemuck::cast_slice(operand), self.plan.weights.0.view(matrix, columns, next));
            pass.multiply(strip, segments, sums, output.padded);
        }
        for tile in 0..tiles {
            for bundle in output.bundles(tile, columns.len()) {
                let from = Points {
                    words: &mut self.slots[2 * output.padded * tile + bundle.first..],
                    stride: slot,
                    gap: output.padded,
                };
                fft(&bundle).inverse(
                    from,
                    Points { words: &mut spectra[bundle.start..], stride: 2 * output.width, gap: output.width },
                );
            }
        }
    }

    fn finish_rows(&mut self, index: usize, output: Output<'_>, columns: usize) {
        let height = output.extent()[2];
        for bundle in self.sizes.output.bundles(index, columns) {
            let output = output.columns(bundle.first..bundle.first + bundle.channels);
            for row in (0..height).step_by(2) {
                let (fft, pair, spectra) = self.row_pair(self.sizes.output, &bundle, row);
                let steps = [0, 0, pair.gap, pair.stride];
                fft.inverse_rows(spectra, pair);
                output.along(1, row..height.min(row + 2)).finish(Sums { words: self.stage, steps, floats: false });
            }
        }
    }
}
