//! Transforms a block of tiles, multiplies each position, and transforms back.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::MAX_LANES;
use conv_pack::{Result, Span};

use super::pack::WinogradWeights;
use super::tiles::Tiles;
use crate::exec::division::Task;
use crate::exec::input::{Input, Reader};
use crate::exec::output::Output;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::TileRun;
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment, Start};
use crate::kernel::winograd::{MAX_SIZE, Patch, Planes, Transforms};
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// Words of each pixel that are copied or finished at a time, and the longest run of tiles that they are for.
const STAGED_WORDS: usize = 64;
const STAGED_TILES: usize = 16;
const STAGE_WORDS: usize = MAX_SIZE * (STAGED_TILES * (MAX_SIZE - 2) + 2) * STAGED_WORDS;

#[derive(Debug)]
pub struct Winograd {
    tiles: Tiles,
    weights: Arc<WinogradWeights>,
    transforms: Transforms,
    /// The most panels in a block.
    panels: usize,
    /// Where the transformed inputs and the products of a block lie.
    inputs: Planes,
    products: Planes,
}

struct Buffers<'a> {
    /// The tiles that `inputs` holds.
    table: RowTable<'a>,
    inputs: &'a mut [f32],
    products: &'a mut [f32],
    /// Their first number, their tap in depth and their first channel.
    held: Option<[usize; 3]>,
}

impl Winograd {
    pub fn new(part: &Part<'_>, size: usize) -> Result<Winograd> {
        let (problem, tiles, weights) =
            (&part.problem, Tiles::new(&part.problem, size), WinogradWeights::of(part, size)?);
        let width = weights.0.width();
        let panels = (tiles.block_columns / width).clamp(1, problem.filters.div_ceil(width));
        let [inputs, products] = [tiles.block_words, problem.filters.min(panels * width)].map(|words| {
            let tile = if words.is_multiple_of(256) { odd_lines(words) } else { words.next_multiple_of(MAX_LANES) };
            Planes { tile, plane: odd_lines(tiles.block_tiles * tile) }
        });
        let transforms = Transforms { cpu: problem.cpu, size, exact: problem.is_integer() };
        Ok(Winograd { tiles, weights, transforms, panels, inputs, products })
    }

    /// The buffers, and the stage for pixels on their way in or out.
    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> (Buffers<'a>, &'a mut [u8]) {
        let [inputs, products] =
            [self.inputs, self.products].map(|planes| scratch.take(self.tiles.positions() * planes.plane));
        let table = RowTable::new(scratch.take(self.tiles.block_tiles), scratch.take(1), self.weights.0.tile_rows);
        (Buffers { table, inputs, products, held: None }, scratch.take(4 * STAGE_WORDS))
    }

    fn run_task(&self, task: &Task<'_>, reader: &mut Reader<'_>, buffers: &mut Buffers<'_>) {
        let Tiles { problem, word, pixel_words, block_words, .. } = &self.tiles;
        let (deep, per_word) = (&problem.axes[0], word.operands());
        // A tile leaves out the taps in depth that fall in the padding, so no tap can be trusted to come first.
        let starts_from_zero = deep.outputs_reached(0) == (0..deep.output);
        if !starts_from_zero {
            buffers.products.fill(0.0);
        }
        for tap in 0..deep.kernel {
            for first in (0..*pixel_words).step_by(*block_words) {
                let words = (*block_words).min(pixel_words - first);
                let channel = task.group() * problem.channels + first * per_word;
                let channels = channel..channel + (words * per_word).min(problem.channels - first * per_word);
                self.transform(task, tap, channels, reader, buffers);
                let depth = tap * pixel_words + first;
                self.multiply(
                    task,
                    depth..depth + words,
                    if depth == 0 && starts_from_zero { Start::Zero } else { Start::Sums },
                    buffers,
                );
            }
        }
        let mut done = 0;
        for (run, output) in task.tiles(STAGED_TILES) {
            self.transform_back(&buffers.products[done * self.products.tile..], output, task.columns().len(), reader);
            done += run.tiles;
        }
    }

    /// Fills the inputs and their table, unless they hold this already.
    fn transform(
        &self,
        task: &Task<'_>,
        tap: usize,
        channels: Range<usize>,
        reader: &mut Reader<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let key = [task.block().along[2].start, tap, channels.start];
        if buffers.held.replace(key) == Some(key) {
            return;
        }
        let (table, [deep, ..], mut slot) = (&mut buffers.table, &self.tiles.problem.axes, 0);
        table.clear([1, 1, 1, self.tiles.block_tiles], [0; 4]);
        for (run, _) in task.tiles(STAGED_TILES) {
            let plane = deep.position(run.outputs[0].first as usize, tap);
            if (0..deep.input as isize).contains(&plane) {
                let start = table.row_count() * self.inputs.tile;
                self.transform_run(&run, plane, channels.clone(), reader, &mut buffers.inputs[start..]);
                table.push_line([0, 0, 0, slot], run.tiles, 4 * start, 4 * self.inputs.tile);
            }
            slot += run.tiles;
        }
        if table.row_count() > 0 {
            table.cut(table.row_count());
        }
    }

    fn transform_run(
        &self,
        run: &TileRun,
        plane: isize,
        channels: Range<usize>,
        reader: &mut Reader<'_>,
        to: &mut [f32],
    ) {
        let Tiles { problem, word, size, .. } = &self.tiles;
        let span = |axis: usize, tiles: usize| {
            let first = problem.axes[axis].position(run.outputs[axis].first as usize, 0);
            Span { first, count: tiles * (size - 2) + 2, step: run.outputs[axis].step }
        };
        let spans = [Span { first: plane, count: 1, step: 1 }, span(1, 1), span(2, run.tiles)];
        let inside = [1, 2].map(|axis| spans[axis].inside(problem.axes[axis].input));
        let clipped = [0, 1, 2].map(|axis| spans[axis].clipped(problem.axes[axis].input));
        let in_place = problem.lies_as(*word, channels.len()) && channels.len().is_multiple_of(problem.cpu.lanes);
        let step = if in_place { channels.len() } else { STAGED_WORDS * word.operands() };
        for first in channels.clone().step_by(step) {
            let count = step.min(channels.end - first);
            let words = count.div_ceil(word.operands());
            let pitch = (!in_place).then_some(4 * words.next_multiple_of(MAX_LANES));
            let window = reader.read(run.image..run.image + 1, clipped, first..first + count, pitch);
            let patch = Patch {
                data: window.data,
                steps: [window.steps[2], window.steps[3]],
                inside: inside.clone(),
                tiles: run.tiles,
                words,
            };
            self.transforms.forward(patch, &mut to[(first - channels.start) / word.operands()..], self.inputs);
        }
    }

    /// Adds a range of the depth to the products of each position.
    fn multiply(&self, task: &Task<'_>, depth: Range<usize>, start: Start<'_>, buffers: &mut Buffers<'_>) {
        let (weights, positions, columns) = (&self.weights.0, self.tiles.positions(), task.columns());
        let Some(strip) = buffers.table.strips().next() else { return };
        let (first, segments) = (task.group() * positions, [Segment::new(0, depth.start, depth.len())]);
        for position in 0..positions {
            let next = match position + 1 < positions {
                true => NextPanels { matrix: first + position + 1, column: columns.start, depth: depth.clone() },
                false if depth.end < weights.panels.depth() => {
                    NextPanels { matrix: first, column: columns.start, depth: depth.end..depth.end + depth.len() }
                }
                false => NextPanels {
                    matrix: first,
                    column: columns.end % self.tiles.problem.filters,
                    depth: 0..depth.len(),
                },
            };
            let inputs = bytemuck::cast_slice(&buffers.inputs[position * self.inputs.plane..]);
            let pass = Pass { start, ..Pass::new(inputs, weights.view(first + position, &columns, next)) };
            pass.multiply(
                strip,
                &segments,
                &mut buffers.products[position * self.products.plane..],
                self.products.tile,
            );
        }
    }

    fn transform_back(&self, products: &[f32], output: Output<'_>, columns: usize, reader: &mut Reader<'_>) {
        if let Some(region) = output.region().filter(|region| self.transforms.can_finish(region)) {
            return self.transforms.inverse_into(products, self.products, &region);
        }
        let ([_, _, height, width], stage, pitch) =
            (output.extent(), bytemuck::cast_slice_mut(reader.buffer()), odd_lines(STAGED_WORDS));
        for first in (0..columns).step_by(STAGED_WORDS) {
            let count = STAGED_WORDS.min(columns - first);
            self.transforms.inverse(&products[first..], self.products, [height, width], count, stage, pitch);
            output.columns(first..first + count).finish_rows(stage, pitch);
        }
    }
}

impl Runner for Winograd {
    fn problem(&self) -> &Problem {
        &self.tiles.problem
    }

    fn weight_bytes(&self) -> usize {
        self.weights.0.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let Tiles { problem, tiling, block_tiles, .. } = self.tiles;
        let columns = Columns {
            groups: problem.groups,
            count: problem.filters,
            width: self.weights.0.width(),
            panels: self.panels,
        };
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let cuts = Cuts { tasks_each: 1, tolerance: 0.05, few_rows: 6, columns_per_row: 8 };
        Split::of_tiles(batch, tiling, block_tiles, 1, columns).balanced(threads, cuts)
    }

    fn run(&self, input: &Input<'_>, scratch: &mut Scratch<'_>, tasks: &mut dyn Iterator<Item = Task<'_>>) {
        let (mut buffers, stage) = self.buffers(scratch);
        let mut reader = Reader::new(input.tensor(&self.tiles.problem, self.tiles.word), stage);
        tasks.for_each(|task| self.run_task(&task, &mut reader, &mut buffers));
    }
}
