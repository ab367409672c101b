//! One block of tiles that [all threads share](crate::exec::stages), with all its depth and all its
//! columns.
//!
//! A *portion* is a few tiles, a *slice* some words of a block of the depth, and a *part* some
//! columns. Each stage writes units, which are the innermost brackets here:
//!
//! ```text
//! 1. inputs      [portion][block of the depth][slice][planes of the portion's tiles, and what was measured]
//! 2. products    [position][part][a row for each tile]
//! 3. outputs     [portion][part]
//! ```

use std::ops::Range;

use conv_pack::cpu::LINE;

use super::engine::Winograd;
use super::forward::{DepthBlock, Measured, Transformed};
use super::inverse::Products;
use super::products::Slice;
use super::verdicts::Verdicts;
use crate::exec::division::{Grain, Scope, Task};
use crate::exec::input::Input;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::{Columns, Overheads, Split};
use crate::exec::stages::{Sharers, Sharing, Staged, Stages};
use crate::exec::threads::Units;
use crate::kernel::bounds::part;
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment, Start};
use crate::kernel::scaled::Packets;
use crate::kernel::winograd::Planes;

/// The most tiles in a portion, and in one product, whose inputs should stay in the second-level
/// cache.
const PORTION_TILES: usize = 8;
const STRIP_TILES: usize = 60;
/// The fewest words of a slice. Each is a segment of the product, which takes a few steps to start.
const SLICE_WORDS: usize = 32;
/// The units of a stage that each thread should have. Smaller ones divide more evenly, but take
/// longer.
const UNITS_EACH: usize = 3;
/// The most columns of a part.
const PART_COLUMNS: usize = 64;

/// Where a block lies in the shared memory.
#[derive(Clone, Copy)]
struct SharedBlock<'a> {
    winograd: &'a Winograd,
    portions: usize,
    portion_tiles: usize,
    /// The blocks of the depth, and the slices of each. Some slices of a short block may be empty.
    depth_blocks: usize,
    slices: usize,
    slice_words: usize,
    parts: usize,
    part_columns: usize,
    /// The planes within a unit of the inputs, and the rows and the size of a unit of the products.
    inputs: Planes,
    products: Planes,
}

/// One thread's memory for the products.
struct Lists<'a> {
    table: RowTable<'a>,
    /// The piece in depth that the table is for.
    piece: Option<usize>,
    segments: &'a mut [Segment],
}

/// One thread's memory for the last stage.
struct Finisher<'a> {
    measured: &'a mut [Measured],
    verdicts: Verdicts<'a>,
    /// A copy of a task's products, if their transform begins in place.
    products: &'a mut [u8],
    planes: Planes,
    staging: &'a mut [u8],
}

impl<'a> SharedBlock<'a> {
    /// Cuts a block of so many tiles just finely enough for the threads.
    fn new(winograd: &'a Winograd, count: usize, threads: usize) -> SharedBlock<'a> {
        let tiles = &winograd.tiles;
        let wanted = UNITS_EACH * threads;
        let depth_blocks = winograd.depth_blocks().count();
        let portion_tiles = (count / wanted).clamp(1, PORTION_TILES);
        let portions = count.div_ceil(portion_tiles);

        let unit = tiles.packets.map_or(SLICE_WORDS, Packets::words);
        let slice_words = tiles
            .block_words
            .div_ceil(wanted.div_ceil(portions * depth_blocks))
            .next_multiple_of(unit);
        let slice_words = slice_words.min(tiles.block_words);

        let width = winograd.weights.0.width();
        let panels = tiles.problem.filters.div_ceil(width);
        let part_panels = (panels * tiles.positions().min(portions) / wanted)
            .clamp(1, PART_COLUMNS.div_ceil(width));
        let part_columns = tiles.problem.filters.min(part_panels * width);
        SharedBlock {
            winograd,
            portions,
            portion_tiles,
            depth_blocks,
            slices: tiles.block_words.div_ceil(slice_words),
            slice_words,
            parts: tiles.problem.filters.div_ceil(part_columns),
            part_columns,
            inputs: tiles.planes(portion_tiles, tiles.input_words(slice_words)),
            products: tiles.planes(count, part_columns),
        }
    }

    fn input_unit_bytes(&self) -> usize {
        let measured = (self.portion_tiles * size_of::<Measured>()).next_multiple_of(LINE);
        // Rows of different units would crowd into a few sets of the cache, if those were an even
        // number of lines.
        4 * odd_lines((self.winograd.tiles.planes_bytes(self.inputs) + measured) / 4)
    }

    fn portion_bytes(&self) -> usize {
        self.depth_blocks * self.slices * self.input_unit_bytes()
    }

    fn product_unit_bytes(&self) -> usize {
        self.winograd.tiles.bytes(self.products.plane)
    }

    /// The bytes of the inputs, and of the products.
    fn bytes(&self) -> [usize; 2] {
        let positions = self.winograd.tiles.positions();
        [
            self.portions * self.portion_bytes(),
            positions * self.parts * self.product_unit_bytes(),
        ]
    }

    fn slice(&self, block: &DepthBlock, slice: usize) -> Range<usize> {
        let edge = |slice: usize| {
            block
                .words
                .end
                .min(block.words.start + slice * self.slice_words)
        };
        edge(slice)..edge(slice + 1)
    }

    fn part(&self, part: usize) -> Range<usize> {
        part * self.part_columns
            ..self
                .winograd
                .tiles
                .problem
                .filters
                .min((part + 1) * self.part_columns)
    }

    fn lists<'s>(&self, scratch: &mut Scratch<'s>) -> Lists<'s> {
        let rows = self.portions * self.portion_tiles;
        let strips = scratch.take(rows.div_ceil(STRIP_TILES));
        Lists {
            table: RowTable::new(
                scratch.take(rows),
                strips,
                self.winograd.weights.0.tile_rows,
            ),
            piece: None,
            segments: scratch.take(self.winograd.tiles.pieces * self.slices),
        }
    }

    fn finisher<'s: 'a>(&self, scratch: &mut Scratch<'s>) -> Finisher<'a> {
        let Winograd {
            tiles,
            transforms,
            guard,
            ..
        } = self.winograd;
        let planes = tiles.planes(self.portion_tiles, self.part_columns);
        Finisher {
            measured: scratch.take(self.portion_tiles),
            verdicts: Verdicts::new(tiles, self.portion_tiles, guard.as_ref(), scratch),
            products: scratch.take(if transforms.has_own_passes() {
                tiles.planes_bytes(planes)
            } else {
                0
            }),
            planes,
            staging: self.winograd.staging(scratch),
        }
    }

    /// The scratch of a thread, which the stages use in turn.
    fn own_bytes(&self) -> usize {
        let winograd = self.winograd;
        let first = Scratch::measure(|scratch| {
            (winograd.unscaled_floats(scratch), winograd.staging(scratch))
        });
        let second = Scratch::measure(|scratch| self.lists(scratch));
        first
            .max(second)
            .max(Scratch::measure(|scratch| self.finisher(scratch)))
    }

    /// The first stage, on one thread.
    fn transform(
        &self,
        scope: &Scope<'_>,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        own: &mut dyn Iterator<Item = Units<'_>>,
    ) {
        let winograd = self.winograd;
        let floats = winograd.unscaled_floats(scratch);
        let mut reader = winograd.reader(input, winograd.staging(scratch));
        for (number, unit) in own.flat_map(|units| units.each(self.input_unit_bytes())) {
            let (words, measured) = unit.split_at_mut(winograd.tiles.planes_bytes(self.inputs));
            measured.fill(0);
            let block = winograd.depth_block(number / self.slices % self.depth_blocks);
            let slice = DepthBlock {
                words: self.slice(&block, number % self.slices),
                ..block
            };
            if !slice.words.is_empty() {
                let portion =
                    scope.some_tiles(number / self.slices / self.depth_blocks, self.portion_tiles);
                let to = Transformed {
                    words,
                    planes: self.inputs,
                    measured: bytemuck::cast_slice_mut(measured),
                };
                winograd.transform(&portion, &slice, &mut reader, floats, to);
            }
        }
    }

    /// Lists the tiles that have inputs for a piece in depth.
    fn list_tiles(&self, scope: &Scope<'_>, piece: usize, table: &mut RowTable<'_>) {
        let tiles = &self.winograd.tiles;
        let step = tiles.bytes(self.inputs.tile);
        let portion_bytes = self.portion_bytes();
        table.clear([1, 1, 1, scope.tile_numbers().len()], [0; 4]);
        for run in scope
            .runs(usize::MAX)
            .filter(|run| tiles.planes_read(run, piece).is_some())
        {
            let mut slot = scope.slot_of(&run);
            let end = slot + run.tiles;
            while slot < end {
                let within = slot % self.portion_tiles;
                let count = (self.portion_tiles - within).min(end - slot);
                table.push_line(
                    [0, 0, 0, slot],
                    count,
                    slot / self.portion_tiles * portion_bytes + within * step,
                    step,
                );
                slot += count;
            }
        }
        let rows = table.row_count();
        let strips = rows.div_ceil(STRIP_TILES);
        (0..strips).for_each(|strip| table.cut(part(rows, strips, strip).len()));
    }

    /// One unit of the second stage.
    fn multiply(
        &self,
        scope: &Scope<'_>,
        inputs: &[u8],
        number: usize,
        sums: &mut [u8],
        lists: &mut Lists<'_>,
    ) {
        let winograd = self.winograd;
        let Winograd { tiles, summing, .. } = winograd;
        let weights = &winograd.weights.0;
        let [_, height, width] = tiles.tiling.points();
        let position = number / self.parts;
        let at_infinity = winograd.at_infinity(position % height, position / height % width);
        let matrix = scope.group() * tiles.positions() + position;
        let columns = self.part(number % self.parts);
        let inputs = &inputs[tiles.bytes(position * self.inputs.plane)..];
        let unit_bytes = self.input_unit_bytes();
        let mut start = winograd.first_start(sums);
        for (index, block) in winograd.depth_blocks().enumerate() {
            if lists.piece.replace(block.piece) != Some(block.piece) {
                self.list_tiles(scope, block.piece, &mut lists.table);
            }
            let slice = |slice: usize| Slice {
                words: self.slice(&block, slice),
                first_byte: (index * self.slices + slice) * unit_bytes,
            };
            let slices = (0..self.slices)
                .map(slice)
                .filter(|slice| !slice.words.is_empty());
            let segments = winograd.segments(&block, slices, at_infinity, lists.segments);
            let depth = winograd.depth_of(&block);
            // The next part follows this one in the weights, also from one position to the next.
            let next = match depth.end < weights.depth {
                true => NextPanels {
                    matrix,
                    column: columns.start,
                    depth: depth.end..depth.end + depth.len(),
                },
                false if columns.end < tiles.problem.filters => NextPanels {
                    matrix,
                    column: columns.end,
                    depth: 0..depth.len(),
                },
                false => NextPanels {
                    matrix: matrix + 1,
                    column: 0,
                    depth: 0..depth.len(),
                },
            };
            let mut pass = Pass {
                start,
                ..Pass::new(inputs, weights.view(matrix, &columns, next))
            };
            for strip in lists.table.strips() {
                summing.multiply(pass, strip, segments, sums, self.products.tile);
                pass.panels.ahead_depth = 0;
            }
            start = Start::Sums;
        }
    }

    /// The last stage, on one thread.
    fn finish(
        &self,
        scope: &Scope<'_>,
        input: &Input<'_>,
        [inputs, products]: [&[u8]; 2],
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let winograd = self.winograd;
        let tiles = &winograd.tiles;
        let Finisher {
            measured,
            mut verdicts,
            products: copy,
            planes,
            staging,
        } = self.finisher(scratch);
        let mut reader = winograd.reader(input, staging);
        let mut judged = None;
        for task in tasks {
            let first = task.tile_numbers().start - scope.tile_numbers().start;
            if judged.replace(first) != Some(first) && winograd.guard.is_some() {
                self.gather_measured(
                    &inputs[first / self.portion_tiles * self.portion_bytes()..],
                    measured,
                );
                verdicts.clear();
                verdicts.judge(&task, &reader.tensor, measured);
            }
            let part = task.columns().start / self.part_columns;
            let words =
                &products[tiles.bytes(part * self.products.plane + first * self.products.tile)..];
            let mut own = Products {
                words,
                planes: Planes {
                    plane: self.parts * self.products.plane,
                    ..self.products
                },
            };
            if winograd.transforms.has_own_passes() {
                let count = task.tile_numbers().len();
                let bytes = tiles.bytes(count * planes.tile);
                for (to, from) in copy
                    .chunks_mut(tiles.bytes(planes.plane))
                    .zip(words.chunks(tiles.bytes(own.planes.plane)))
                {
                    to[..bytes].copy_from_slice(&from[..bytes]);
                }
                winograd.transforms.begin_inverse(copy, planes, count);
                own = Products {
                    words: copy,
                    planes,
                };
            }
            winograd.finish(&task, own, &mut verdicts, &mut reader);
        }
    }

    /// What was measured of the portion at the start of `inputs`, over all its slices.
    fn gather_measured(&self, inputs: &[u8], all: &mut [Measured]) {
        all.fill(Measured::default());
        for unit in inputs[..self.portion_bytes()].chunks(self.input_unit_bytes()) {
            let own: &[Measured] =
                bytemuck::cast_slice(&unit[self.winograd.tiles.planes_bytes(self.inputs)..]);
            all.iter_mut()
                .zip(own)
                .for_each(|(all, &own)| *all = all.max(own));
        }
    }
}

impl Staged for Winograd {
    fn overheads(&self) -> Overheads {
        let of_panels = Overheads::of_panels(
            self.weights.0.bytes(),
            self.weights.0.kernels.word().operands(),
            1,
        );
        Overheads {
            keeps_inputs: self.depth_blocks().count() == 1,
            ..of_panels
        }
    }

    fn sharing(&self, batch: usize, sharers: Sharers) -> Option<Sharing> {
        let Sharers { threads, .. } = sharers;
        let problem = &self.tiles.problem;
        let all = Columns {
            groups: problem.groups,
            count: problem.filters,
            width: problem.filters,
            panels: 1,
        };
        let least_tile_bytes = self
            .tiles
            .bytes(self.tiles.positions() * (self.tiles.depth() + problem.filters));
        let mut most_tiles =
            sharers.wanted_bytes(self.weights.0.bytes() / problem.groups) / least_tile_bytes;
        while most_tiles > 0 {
            let blocks = Split::of_tiles(batch, self.tiles.tiling, most_tiles, 1, all);
            let block = SharedBlock::new(self, blocks.rows(), threads);
            let block_bytes = block.bytes().iter().sum();
            let own_bytes = block.own_bytes();
            if block_bytes <= sharers.room(own_bytes) {
                let products = self.tiles.positions() * block.parts;
                let speedup = products as f64 / products.div_ceil(threads) as f64;
                return Some(Sharing {
                    blocks,
                    threads,
                    speedup,
                    block_bytes,
                    own_bytes,
                });
            }
            most_tiles = blocks.rows() * 3 / 4;
        }
        None
    }

    fn run_shared(
        &self,
        input: &Input<'_>,
        sharing: &Sharing,
        memory: &mut [u8],
        stages: &mut Stages<'_, '_>,
    ) {
        let scope = &stages.scope();
        let block = SharedBlock::new(self, sharing.blocks.rows(), sharing.threads);
        let [input_bytes, product_bytes] = block.bytes();
        let (inputs, products) = memory[..input_bytes + product_bytes].split_at_mut(input_bytes);
        // 1.
        stages.fill(inputs, block.input_unit_bytes(), &|memory, own| {
            block.transform(scope, input, &mut Scratch::new(memory), own)
        });
        // 2.
        stages.fill(products, block.product_unit_bytes(), &|memory, own| {
            let mut lists = block.lists(&mut Scratch::new(memory));
            for (number, sums) in own.flat_map(|units| units.each(block.product_unit_bytes())) {
                block.multiply(scope, inputs, number, sums, &mut lists);
            }
        });
        stages.note_weights_read(self.weights.0.bytes() / self.tiles.problem.groups);
        // 3.
        let grain = Grain {
            tiles: block.portion_tiles,
            lines: usize::MAX,
            columns: block.part_columns,
        };
        stages.finish(grain, &|memory, tasks| {
            block.finish(
                scope,
                input,
                [inputs, products],
                &mut Scratch::new(memory),
                tasks,
            )
        });
    }
}
