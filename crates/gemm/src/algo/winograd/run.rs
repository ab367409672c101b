//! One block of tiles on one thread:
//!
//! 1. transform the inputs, for one block of the depth;
//! 2. ask the guard about each run of tiles;
//! 3. multiply each position by its weights, and go back to 1 for the next block of the depth;
//! 4. transform each run back and finish it.

use super::engine::Winograd;
use super::forward::{DepthBlock, Measured, Transformed};
use super::inverse::Products;
use super::products::Slice;
use super::tiles::Tiles;
use super::verdicts::Verdicts;
use crate::exec::division::Task;
use crate::exec::input::{Input, Reader};
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::stages::Staged;
use crate::exec::tiling::Side;
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment, Start};
use crate::kernel::winograd::Planes;
use crate::layer::problem::Problem;

/// What the transformed inputs of a block are of.
#[derive(PartialEq)]
struct Held {
    first_tile: usize,
    group: usize,
    block: DepthBlock,
}

struct Buffers<'a> {
    inputs: &'a mut [u8],
    input_planes: Planes,
    products: &'a mut [u8],
    product_planes: Planes,
    /// The tiles among the inputs whose products are wanted.
    table: RowTable<'a>,
    held: Option<Held>,
    measured: &'a mut [Measured],
    floats: &'a mut [f32],
    /// A list for each way in which a position can lie at infinity.
    segments: &'a mut [Segment],
    verdicts: Verdicts<'a>,
}

impl Winograd {
    fn buffers<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> Buffers<'b> {
        let tiles = &self.tiles;
        let columns = tiles
            .problem
            .filters
            .min(self.panels() * self.weights.0.width());
        let input_planes = tiles.planes(tiles.block_tiles, tiles.input_words(tiles.block_words));
        let product_planes = tiles.planes(tiles.block_tiles, columns);
        Buffers {
            inputs: scratch.take(tiles.planes_bytes(input_planes)),
            input_planes,
            products: scratch.take(tiles.planes_bytes(product_planes)),
            product_planes,
            table: RowTable::new(
                scratch.take(tiles.block_tiles),
                scratch.take(1),
                self.weights.0.tile_rows,
            ),
            held: None,
            measured: scratch.take(tiles.block_tiles),
            floats: self.unscaled_floats(scratch),
            segments: scratch.take(4 * tiles.pieces),
            verdicts: Verdicts::new(tiles, tiles.block_tiles, self.guard.as_ref(), scratch),
        }
    }

    fn run_task(&self, task: &Task<'_>, reader: &mut Reader<'_>, buffers: &mut Buffers<'_>) {
        let mut start = self.first_start(buffers.products);
        for block in self.depth_blocks() {
            let wanted = Some(Held {
                first_tile: task.tile_numbers().start,
                group: task.group(),
                block: block.clone(),
            });
            if buffers.held != wanted {
                buffers.held = wanted;
                self.fill_inputs(task, &block, reader, buffers);
            }
            // 3.
            self.multiply(task, &block, start, buffers);
            start = Start::Sums;
        }
        // 4.
        let planes = buffers.product_planes;
        for run in task
            .runs(self.tiles.run_tiles)
            .take_while(|_| self.transforms.has_own_passes())
        {
            let products =
                &mut buffers.products[self.tiles.bytes(task.slot_of(&run) * planes.tile)..];
            self.transforms.begin_inverse(products, planes, run.tiles);
        }
        self.finish(
            task,
            Products {
                words: buffers.products,
                planes,
            },
            &mut buffers.verdicts,
            reader,
        );
    }

    /// Fills the inputs and their table for one block of the depth.
    fn fill_inputs(
        &self,
        task: &Task<'_>,
        block: &DepthBlock,
        reader: &mut Reader<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let depth = self.depth_of(block);
        let is_first = depth.start == 0;
        let is_last = depth.end == self.tiles.depth();
        if is_first {
            buffers.measured.fill(Measured::default());
            buffers.verdicts.clear();
        }
        // 1.
        let to = Transformed {
            words: buffers.inputs,
            planes: buffers.input_planes,
            measured: buffers.measured,
        };
        self.transform(task, block, reader, buffers.floats, to);
        // 2. Only the last block can clear a tile, but an early survey spares products. Scaled
        //    words know their needs last.
        if is_last || is_first && self.scaling.is_none() {
            buffers
                .verdicts
                .judge(task, &reader.tensor, buffers.measured);
        }
        self.list_tiles(task, block.piece, buffers);
    }

    /// Lists the tiles whose products are wanted.
    fn list_tiles(&self, task: &Task<'_>, piece: usize, buffers: &mut Buffers<'_>) {
        let Buffers {
            table,
            verdicts,
            input_planes,
            ..
        } = buffers;
        let step = self.tiles.bytes(input_planes.tile);
        table.clear([1, 1, 1, self.tiles.block_tiles], [0; 4]);
        for run in task
            .runs(self.tiles.run_tiles)
            .filter(|run| self.tiles.planes_read(run, piece).is_some())
        {
            let first = task.slot_of(&run);
            if verdicts.found.is_surveyed(first) {
                let wanted = (first..first + run.tiles)
                    .filter(|&slot| !verdicts.found.verdict(slot).skips_first());
                wanted.for_each(|slot| table.push_line([0, 0, 0, slot], 1, slot * step, step));
            } else {
                table.push_line([0, 0, 0, first], run.tiles, first * step, step);
            }
        }
        if table.row_count() > 0 {
            table.cut(table.row_count());
        }
    }

    /// Adds a block of the depth to the products of each position.
    fn multiply(
        &self,
        task: &Task<'_>,
        block: &DepthBlock,
        start: Start<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let tiles = &self.tiles;
        let weights = &self.weights.0;
        let columns = task.columns();
        let Some(strip) = buffers.table.strips().next() else {
            return;
        };
        let mut lists = buffers.segments.chunks_mut(tiles.pieces);
        let segments: [&[Segment]; 4] = std::array::from_fn(|at_infinity| {
            let whole = std::iter::once(Slice {
                words: block.words.clone(),
                first_byte: 0,
            });
            self.segments(block, whole, at_infinity, lists.next().unwrap_or_default())
        });
        let [planes, height, width] = tiles.tiling.points();
        let depth = self.depth_of(block);
        let positions = tiles.positions();
        let first = task.group() * positions;
        let mut position = 0;
        for x in (0..planes).flat_map(|_| 0..width) {
            for y in 0..height {
                let next = if position + 1 < positions {
                    NextPanels {
                        matrix: first + position + 1,
                        column: columns.start,
                        depth: depth.clone(),
                    }
                } else if depth.end < weights.depth {
                    NextPanels {
                        matrix: first,
                        column: columns.start,
                        depth: depth.end..depth.end + depth.len(),
                    }
                } else {
                    NextPanels {
                        matrix: first,
                        column: columns.end % tiles.problem.filters,
                        depth: 0..depth.len(),
                    }
                };
                let inputs = &buffers.inputs[tiles.bytes(position * buffers.input_planes.plane)..];
                let pass = Pass {
                    start,
                    ..Pass::new(inputs, weights.view(first + position, &columns, next))
                };
                let products =
                    &mut buffers.products[tiles.bytes(position * buffers.product_planes.plane)..];
                let segments = segments[self.at_infinity(y, x)];
                self.summing
                    .multiply(pass, strip, segments, products, buffers.product_planes.tile);
                position += 1;
            }
        }
    }
}

impl Runner for Winograd {
    fn problem(&self) -> &Problem {
        &self.tiles.problem
    }

    fn sides(&self) -> [Side; 3] {
        self.tiles.tiling.sides()
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(self.with_problem(problem))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.0.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| (self.buffers(scratch), self.staging(scratch)))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let Tiles {
            problem,
            tiling,
            block_tiles,
            ..
        } = self.tiles;
        let width = self.weights.0.width();
        let columns = Columns {
            groups: problem.groups,
            count: problem.filters,
            width,
            panels: self.panels(),
        };
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of
        // the weights.
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.05,
            few_rows: 6,
            columns_per_row: 8,
        };
        Split::of_tiles(batch, tiling, block_tiles, 1, columns).balanced(threads, cuts)
    }

    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let mut buffers = self.buffers(scratch);
        let mut reader = self.reader(input, self.staging(scratch));
        tasks.for_each(|task| self.run_task(&task, &mut reader, &mut buffers));
    }

    fn staged(&self) -> Option<&dyn Staged> {
        Some(self)
    }
}
