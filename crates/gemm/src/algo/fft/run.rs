//! A block on one thread. Each pass goes through these steps:
//!
//! 1. copy and transform every line, for one round of pieces;
//! 2. in the first pass, ask the guard about each tile;
//! 3. transform, multiply and transform back, column by column of frequencies;
//! 4. transform the lines back, and go to 1 for the next round, or finish the outputs of this pass.

use conv_pack::Tensor;
use conv_pack::cpu::{MAX_LANES, Real};

use super::block::{OverlapSave, Workers};
use super::lines::STAGE_PITCH;
use super::outputs::Outputs;
use super::pass::{Bunch, BundleLines, Pass, Unit};
use super::products::{ColumnTarget, Job, Products, Steps};
use super::subjects::{OpenTile, Subjects};
use super::tiles::Tiles;
use crate::algo::accuracy::Summing;
use crate::algo::guard::GuardBuffers;
use crate::exec::division::Task;
use crate::exec::input::Input;
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Cuts, Split};
use crate::exec::stages::Staged;
use crate::exec::tiling::Side;
use crate::kernel::word::InputType;
use crate::layer::problem::Problem;

/// One thread's state.
struct Buffers<'a> {
    /// The passes and the plain sums use this memory in turn.
    memory: &'a mut [u8],
    guard: Option<GuardBuffers<'a>>,
    subjects: Subjects<'a>,
}

/// The memory of a pass. Nothing in it outlasts the pass.
struct PassBuffers<'a, T> {
    /// The outputs overwrite the inputs here.
    lines: &'a mut [T],
    /// The outputs of earlier rounds.
    totals: &'a mut [T],
    staging: &'a mut [T],
    products: Products<'a, T>,
}

impl<'a, T: Real> PassBuffers<'a, T> {
    fn new<'b: 'a>(
        tiles: &'a Tiles,
        tile_rows: usize,
        summing: Summing,
        scratch: &mut Scratch<'b>,
    ) -> Self {
        let [lines, _, totals] = tiles.buffers(tiles.block_units);
        PassBuffers {
            lines: scratch.take(lines),
            products: Products::new(tiles, tiles.block_units, tile_rows, summing, scratch),
            totals: scratch.take(totals),
            staging: scratch.take(MAX_LANES * STAGE_PITCH),
        }
    }
}

struct OneThread<'a, 'b> {
    task: &'a Task<'a>,
    memory: &'a mut [u8],
    guard: &'a mut Option<GuardBuffers<'b>>,
}

impl Workers for OneThread<'_, '_> {
    fn most_units(&self, tiles: &Tiles) -> usize {
        tiles.block_units
    }

    fn run_pass<T: Real>(
        &mut self,
        pass: Pass<'_, T>,
        list: &[OpenTile],
        subjects: &mut Subjects<'_>,
    ) {
        let Pass { tiles, weights, .. } = pass;
        let task = self.task;
        let mut buffers = PassBuffers::new(
            tiles,
            weights.tile_rows(),
            pass.summing,
            &mut Scratch::new(self.memory),
        );
        let next_column = tiles.column_step().max(MAX_LANES);
        let steps = Steps {
            unit: tiles.unit_words(),
            bundle: tiles.bundle_words(),
            ahead: next_column,
        };
        for pieces in tiles.rounds() {
            let is_last = pieces.end == tiles.tiling.pieces();
            let job = Job {
                pieces,
                ..Job::new(tiles, list.len(), task.group(), task.columns())
            };
            for (index, own) in list.chunks(tiles.filling.unit_tiles).enumerate() {
                if task.cancel().is_cancelled() {
                    return;
                }
                // 1.
                let unit = Unit::new(own, subjects);
                for bundle in tiles.bundles(job.pieces.clone(), job.input_words) {
                    let words = &mut buffers.lines[steps.start(index, &bundle)..];
                    let to = BundleLines {
                        bundle: &bundle,
                        lines: 0..tiles.lines(),
                        words,
                    };
                    pass.transform_lines(&job, &unit, to, subjects, buffers.staging);
                }
                // 2. It comes early, while the input is in the cache.
                if let Some(guard) = self.guard.as_mut().filter(|_| is_last && list[0].pass == 0) {
                    own.iter()
                        .for_each(|tile| subjects.judge_tile(tile, pass.tensor, guard));
                }
            }
            // 3.
            let has_sums = !(is_last && subjects.want_only_patches(list));
            buffers.products.start(weights, &job);
            for column in (0..tiles.columns()).take_while(|_| has_sums) {
                buffers
                    .products
                    .multiply(weights, &job, column, buffers.lines, steps);
                let points = tiles.column_points(
                    &mut buffers.lines[column * tiles.column_step()..],
                    steps.unit,
                );
                // The first bundles overwrite inputs that have just been read.
                let to = ColumnTarget {
                    points,
                    steps,
                    near_bundles: job.input_bundles(tiles),
                };
                buffers.products.transform_back(weights, &job, column, to);
            }
            // 4.
            let outputs = Outputs::new(task, subjects);
            for (index, own) in list.chunks(tiles.filling.unit_tiles).enumerate() {
                let round = Round {
                    job: &job,
                    has_sums,
                    outputs: is_last.then_some(&outputs),
                };
                buffers.end_round(pass, &round, index, &Unit::new(own, subjects));
            }
        }
    }

    fn sum_plainly(&mut self, list: &[OpenTile], tensor: &Tensor<'_>, subjects: &Subjects<'_>) {
        let Some(guard) = self.guard else { return };
        let outputs = Outputs::new(self.task, subjects);
        for tile in list
            .iter()
            .take_while(|_| !self.task.cancel().is_cancelled())
        {
            outputs.sum_plainly(tile, tensor, self.memory, guard);
        }
    }
}

struct Round<'a, 'b> {
    job: &'a Job,
    /// Whether any sum is wanted.
    has_sums: bool,
    /// Only the last round has outputs.
    outputs: Option<&'a Outputs<'a, 'b>>,
}

impl<T: Real> PassBuffers<'_, T> {
    /// Transforms the lines of a unit that hold outputs back, and adds those of the earlier rounds.
    fn end_round(
        &mut self,
        pass: Pass<'_, T>,
        round: &Round<'_, '_>,
        index: usize,
        unit: &Unit<'_, T>,
    ) {
        let tiles = pass.tiles;
        let height = tiles.tiling.points()[1];
        let unit_totals = index * (self.totals.len() / tiles.block_units);
        for bundle in tiles.bundles(0..1, round.job.output_words) {
            for lines in pass.bunches(0..unit.outputs(0), 0..unit.outputs(1)) {
                let start = bundle.index * tiles.bundle_words()
                    + (lines.z * height + lines.ys.start) * tiles.line;
                let words = &mut self.lines[index * tiles.unit_words() + start..];
                let totals = unit_totals + start..unit_totals + start + lines.ys.len() * tiles.line;
                if round.has_sums {
                    pass.invert_lines(&bundle, &lines, words);
                }
                if round.job.pieces.start > 0 {
                    words
                        .iter_mut()
                        .zip(&self.totals[totals.clone()])
                        .for_each(|(word, &total)| *word += total);
                }
                match round.outputs {
                    Some(outputs) => pass.finish_lines(
                        unit,
                        Bunch {
                            bundle: &bundle,
                            lines,
                            words,
                        },
                        outputs,
                        self.staging,
                    ),
                    None => self.totals[totals.clone()].copy_from_slice(&words[..totals.len()]),
                }
            }
        }
    }
}

impl<T: Real> OverlapSave<T> {
    fn buffers<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> Buffers<'b> {
        let narrow = Scratch::measure(|scratch| {
            PassBuffers::<T>::new(&self.tiles, 1, self.summing, scratch)
        });
        let wide = self.wide.as_ref().map_or(0, |wide| {
            Scratch::measure(|scratch| {
                PassBuffers::<f64>::new(&wide.tiles, 1, self.summing, scratch)
            })
        });
        Buffers {
            memory: scratch.take(narrow.max(wide).max(self.window_bytes())),
            subjects: Subjects::new(
                &self.tiles,
                self.tiles.block_units,
                self.guard.as_ref(),
                scratch,
            ),
            guard: self.guard.as_ref().map(|guard| guard.buffers(scratch)),
        }
    }
}

impl<T: Real> Runner for OverlapSave<T> {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn sides(&self) -> [Side; 3] {
        self.tiles.tiling.sides()
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(self.with_problem(problem))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of
        // the weights.
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.12,
            few_rows: 1,
            columns_per_row: 16,
        };
        self.blocks(batch, self.tiles.block_units)
            .balanced(threads, cuts)
    }

    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let tensor = input.tensor(&self.tiles.problem, InputType::Float);
        let Buffers {
            memory,
            mut guard,
            mut subjects,
        } = self.buffers(scratch);
        for task in tasks {
            self.run_block(
                &task,
                &tensor,
                &mut subjects,
                &mut OneThread {
                    task: &task,
                    memory,
                    guard: &mut guard,
                },
            );
        }
    }

    fn staged(&self) -> Option<&dyn Staged> {
        Some(self)
    }
}
