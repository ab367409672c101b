//! A block that [all threads share](crate::exec::stages). A pass has these stages, whose units are
//! the innermost brackets:
//!
//! ```text
//! 1. lines       [unit][bundle][line]
//! 2. verdicts    [subject]                                      in the first pass of floats
//! 3. columns     [column][gang][unit, bundle, point: re, im]    transformed, multiplied and transformed back
//! 4. outputs     [tile][bundle][band of lines]
//! ```
//!
//! A *gang* is the units that go through a column together. There are several only if columns are
//! too few for the threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use conv_pack::Tensor;
use conv_pack::cpu::{LINE, MAX_LANES, Real};

use super::block::{OverlapSave, Workers};
use super::layout::{IN_BLOCK, Layout};
use super::lines::STAGE_PITCH;
use super::outputs::Outputs;
use super::pass::{Bunch, Pass, Unit};
use super::products::{Job, Products};
use super::subjects::{OpenTile, Subjects};
use super::tiles::{MAX_SHARED_TILES, Tiles};
use super::variant::Variant;
use crate::algo::accuracy::Summing;
use crate::algo::guard::Verdict;
use crate::exec::division::{Grain, Scope, Task};
use crate::exec::input::Input;
use crate::exec::scratch::Scratch;
use crate::exec::split::Overheads;
use crate::exec::stages::{Sharers, Sharing, Staged, Stages, TASKS_EACH};
use crate::kernel::word::InputType;

/// One thread's memory for the lines of a pass.
struct LineBuffers<'a, T> {
    staging: &'a mut [T],
    bunch: &'a mut [T],
}

impl<'a, T: Real> LineBuffers<'a, T> {
    fn new(tiles: &Tiles, scratch: &mut Scratch<'a>) -> Self {
        let staging = scratch.take(MAX_LANES * STAGE_PITCH);
        // Finishing reads a vector further.
        LineBuffers {
            staging,
            bunch: scratch.take(tiles.bunch_lines() * tiles.line + MAX_LANES),
        }
    }
}

/// The most units of a shared block. Only a product of matrices gains from having several.
fn most_units(tiles: &Tiles) -> usize {
    if tiles.filling.has_matrices {
        MAX_SHARED_TILES
    } else {
        1
    }
}

/// The scratch of a thread in the stages of a pass.
fn pass_bytes<T: Real>(tiles: &Tiles, gang_units: usize, summing: Summing) -> usize {
    let products =
        Scratch::measure(|scratch| Products::<T>::new(tiles, gang_units, 1, summing, scratch));
    products.max(Scratch::measure(|scratch| {
        LineBuffers::<T>::new(tiles, scratch)
    }))
}

struct AllThreads<'a, 's, 't> {
    stages: &'a mut Stages<'s, 't>,
    scope: &'a Scope<'s>,
    threads: usize,
    units: usize,
    window_bytes: usize,
    memory: &'a mut [u8],
}

impl AllThreads<'_, '_, '_> {
    /// Cuts each tile into enough bands for the threads. A unit's tiles stay together.
    fn grain(&self, tiles: &Tiles, list: &[OpenTile], columns: usize) -> Grain {
        let together = if tiles.filling.has_tiles() {
            usize::MAX
        } else {
            1
        };
        let whole_tasks =
            list.len().div_ceil(together) * self.scope.columns().len().div_ceil(columns);
        let bands = (TASKS_EACH * self.threads).div_ceil(whole_tasks);
        Grain {
            tiles: together,
            lines: tiles.tiling.along()[1].side.outputs.div_ceil(bands),
            columns,
        }
    }

    fn multiply<T: Real>(
        &mut self,
        pass: Pass<'_, T>,
        layout: &Layout<'_>,
        lines: &[T],
        columns: &mut [u8],
    ) {
        let Pass {
            tiles,
            weights,
            summing,
            ..
        } = pass;
        let gang_bytes = size_of::<T>() * layout.gang_words();
        let columns_read = AtomicUsize::new(0);
        self.stages.fill(columns, gang_bytes, &|memory, own| {
            let scratch = &mut Scratch::new(memory);
            let mut products = Products::new(
                tiles,
                layout.gang_units,
                weights.tile_rows(),
                summing,
                scratch,
            );
            let mut latest = None;
            let mut count = 0;
            for (number, words) in own.flat_map(|units| units.each(gang_bytes)) {
                let column = number / layout.gangs;
                count += usize::from(latest.replace(column) != Some(column));
                layout.multiply(
                    pass,
                    lines,
                    number,
                    bytemuck::cast_slice_mut(words),
                    &mut products,
                );
            }
            columns_read.fetch_add(count, Relaxed);
        });
        let all_columns = tiles.columns() * tiles.problem.groups * tiles.problem.filters;
        let share =
            (columns_read.into_inner() * layout.job.columns.len()) as f64 / all_columns as f64;
        self.stages
            .note_weights_read((share * weights.bytes() as f64).round() as usize);
    }

    fn judge(&mut self, list: &[OpenTile], tensor: &Tensor<'_>, subjects: &mut Subjects<'_>) {
        let Subjects {
            judge,
            records,
            record_bytes,
        } = subjects;
        let Some(guard) = judge.guard else { return };
        let count = judge.subjects_of(&list[list.len() - 1]).end;
        self.stages.fill(
            &mut records[..count * *record_bytes],
            *record_bytes,
            &|memory, own| {
                let mut buffers = guard.buffers(&mut Scratch::new(memory));
                for (subject, record) in own.flat_map(|units| units.each(*record_bytes)) {
                    if let Some(tile) = list
                        .iter()
                        .find(|tile| judge.subjects_of(tile).contains(&subject))
                    {
                        judge.judge(tile, subject, tensor, record, &mut buffers);
                    }
                }
            },
        );
    }
}

impl Workers for AllThreads<'_, '_, '_> {
    fn most_units(&self, tiles: &Tiles) -> usize {
        self.units.min(most_units(tiles))
    }

    fn run_pass<T: Real>(
        &mut self,
        pass: Pass<'_, T>,
        list: &[OpenTile],
        subjects: &mut Subjects<'_>,
    ) {
        let tiles = pass.tiles;
        let job = Job::new(tiles, list.len(), self.scope.group(), self.scope.columns());
        let layout = Layout::new(tiles, job, self.most_units(tiles), self.threads);
        let memory = std::mem::take(&mut self.memory);
        let (lines, columns) =
            memory[..layout.bytes()].split_at_mut(size_of::<T>() * layout.line_words());
        // 1.
        self.stages
            .fill(lines, size_of::<T>() * tiles.line, &|memory, own| {
                let LineBuffers { staging, .. } =
                    LineBuffers::new(tiles, &mut Scratch::new(memory));
                own.for_each(|units| layout.transform(pass, list, subjects, units, staging));
            });
        // 2.
        if list[0].pass == 0 {
            self.judge(list, pass.tensor, subjects);
        }
        // 3.
        let has_sums = !subjects.want_only_patches(list);
        if has_sums {
            self.multiply(pass, &layout, bytemuck::cast_slice(lines), columns);
        }
        // 4.
        let columns = has_sums.then_some(bytemuck::cast_slice(columns));
        let grain = self.grain(
            tiles,
            list,
            tiles.filling.width / tiles.filling.channel_words,
        );
        self.stages.finish(grain, &|memory, tasks| {
            let mut buffers = LineBuffers::new(tiles, &mut Scratch::new(memory));
            for task in tasks {
                let outputs = Outputs::new(&task, subjects);
                let last = LastStage {
                    pass,
                    layout: &layout,
                    columns,
                    task: &task,
                    outputs: &outputs,
                };
                for (index, own) in list.chunks(tiles.filling.unit_tiles).enumerate() {
                    if own.iter().any(|tile| outputs.of(tile).is_some()) {
                        last.finish(index, &Unit::new(own, subjects), &mut buffers);
                    }
                }
            }
        });
        self.memory = memory;
    }

    fn sum_plainly(&mut self, list: &[OpenTile], tensor: &Tensor<'_>, subjects: &Subjects<'_>) {
        let Some(guard) = subjects.judge.guard else {
            return;
        };
        let verdicts = || list.iter().flat_map(|tile| subjects.verdicts(tile));
        let height = list
            .iter()
            .map(|tile| tile.run.outputs[1].count)
            .max()
            .unwrap_or(1);
        let bands = (TASKS_EACH * self.threads).div_ceil(list.len());
        // The signs of infinities are found for a whole tile at once.
        let lines = if verdicts().any(Verdict::has_infinite) {
            usize::MAX
        } else {
            height.div_ceil(bands)
        };
        let window_bytes = self.window_bytes;
        self.stages.finish(
            Grain {
                tiles: 1,
                lines,
                columns: usize::MAX,
            },
            &|memory, tasks| {
                let scratch = &mut Scratch::new(memory);
                let windows = scratch.take(window_bytes);
                let mut buffers = guard.buffers(scratch);
                for task in tasks {
                    let outputs = Outputs::new(&task, subjects);
                    list.iter()
                        .for_each(|tile| outputs.sum_plainly(tile, tensor, windows, &mut buffers));
                }
            },
        );
    }
}

/// One task of the last stage.
struct LastStage<'a, 'b, T> {
    pass: Pass<'a, T>,
    layout: &'a Layout<'a>,
    /// The results of the third stage, unless no sum is wanted.
    columns: Option<&'a [T]>,
    task: &'a Task<'a>,
    outputs: &'a Outputs<'a, 'b>,
}

impl<T: Real> LastStage<'_, '_, T> {
    fn finish(&self, index: usize, unit: &Unit<'_, T>, buffers: &mut LineBuffers<'_, T>) {
        let LastStage {
            pass,
            layout,
            outputs,
            ..
        } = *self;
        let tiles = pass.tiles;
        let mut bundles = tiles.bundles(0..1, layout.job.output_words);
        let bundle = &bundles
            .nth(outputs.first_column * tiles.filling.channel_words / tiles.filling.width)
            .expect(IN_BLOCK);
        let band = unit
            .tiles
            .iter()
            .map(|tile| self.task.lines_of(&tile.run))
            .max_by_key(|lines| lines.len());
        for lines in pass.bunches(0..unit.outputs(0), band.unwrap_or_default()) {
            if let Some(columns) = self.columns {
                layout.gather(columns, index, bundle, &lines, buffers.bunch);
                pass.invert_lines(bundle, &lines, buffers.bunch);
            }
            pass.finish_lines(
                unit,
                Bunch {
                    bundle,
                    lines,
                    words: buffers.bunch,
                },
                outputs,
                buffers.staging,
            );
        }
    }
}

impl<T: Real> OverlapSave<T> {
    /// The tiles of the first pass, and those of the wide passes if there may be any.
    fn all_tiles(&self) -> impl Iterator<Item = &Tiles> {
        std::iter::once(&self.tiles).chain(self.wide.as_ref().map(|wide| &wide.tiles))
    }

    /// The scratch of a thread in any stage.
    fn own_bytes(&self, gang_units: usize) -> usize {
        let wide = self
            .wide
            .as_ref()
            .map_or(0, |wide| pass_bytes::<f64>(&wide.tiles, 1, self.summing));
        let guard =
            Scratch::measure(|scratch| self.guard.as_ref().map(|guard| guard.buffers(scratch)));
        pass_bytes::<T>(&self.tiles, gang_units, self.summing)
            .max(wide)
            .max(guard + self.window_bytes().next_multiple_of(LINE))
    }
}

impl<T: Real> Staged for OverlapSave<T> {
    fn overheads(&self) -> Overheads {
        self.tiles
            .in_lanes
            .overheads(&self.tiles, self.weights.bytes())
    }

    fn sharing(&self, batch: usize, sharers: Sharers) -> Option<Sharing> {
        let Sharers { threads, .. } = sharers;
        let tiles = &self.tiles;
        // The totals of several rounds would need a stage of their own, and few layers have them.
        if self.all_tiles().any(|tiles| tiles.rounds().len() > 1) {
            return None;
        }
        let unit_bytes = size_of::<T>()
            * tiles.lines()
            * tiles.line
            * (tiles.round_pieces * tiles.filling.input_words + tiles.filling.output_words)
            / tiles.filling.width;
        let mut units =
            (sharers.wanted_bytes(self.weights.bytes()) / unit_bytes).clamp(1, most_units(tiles));
        while units > 0 {
            let blocks = self.blocks(batch, units);
            units = blocks.rows();
            let layout = |tiles| {
                let job = Job::new(tiles, 0, 0, 0..blocks.widest());
                let units = units.min(most_units(tiles));
                Layout::new(tiles, Job { units, ..job }, units, threads)
            };
            let subjects = Scratch::measure(|scratch| {
                Subjects::new(tiles, units, self.guard.as_ref(), scratch)
            });
            let block_bytes =
                subjects + self.all_tiles().map(|tiles| layout(tiles).bytes()).max()?;
            let first = layout(tiles);
            let own_bytes = self.own_bytes(first.gang_units);
            if block_bytes <= sharers.room(own_bytes) {
                let lines =
                    units * first.job.output_bundles(tiles) * tiles.tiling.along()[1].side.outputs;
                let speedup = first.speedup(threads).min(lines as f64);
                return Some(Sharing {
                    blocks,
                    threads,
                    speedup,
                    block_bytes,
                    own_bytes,
                });
            }
            units = units * 3 / 4;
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
        let tensor = input.tensor(&self.tiles.problem, InputType::Float);
        let scope = &stages.scope();
        let units = sharing.blocks.rows();
        let scratch = &mut Scratch::new(memory);
        let mut subjects = Subjects::new(&self.tiles, units, self.guard.as_ref(), scratch);
        let window_bytes = self.window_bytes();
        let mut workers = AllThreads {
            stages,
            scope,
            threads: sharing.threads,
            units,
            window_bytes,
            memory: scratch.rest(),
        };
        self.run_block(scope, &tensor, &mut subjects, &mut workers);
    }
}
