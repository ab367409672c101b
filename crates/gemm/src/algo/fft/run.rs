//! One block of tiles:
//!
//! 1. copy and transform every line, for one round of pieces;
//! 2. transform, multiply and transform back, column by column of frequencies;
//! 3. before the first outputs are written, ask the guard about each tile;
//! 4. transform the lines back, and go to 1 for the next round, or finish the outputs of this pass;
//! 5. go to 1 with the tiles that need a further pass, and last compute the outputs that are left to plain sums.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::{MAX_LANES, Real};
use conv_pack::{Result, Span, Tensor};

use super::exact::widened;
use super::lines::{Lines, STAGE_PITCH};
use super::pack::{FftWeights, Spectra};
use super::products::{Job, Products};
use super::subjects::{OpenTile, Subjects};
use super::tiles::{InLanes, MAX_TILES, MAX_WIDTH, NEAR_BYTES, Tiles};
use crate::algo::accuracy::Summing;
use crate::algo::guard::Guard;
use crate::exec::division::Task;
use crate::exec::input::Input;
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::{Side, Tiling};
use crate::kernel::levels::{Scale, level};
use crate::kernel::word::InputType;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

#[derive(Debug)]
pub struct OverlapSave<T> {
    /// That of the tiles may have wider words.
    problem: Problem,
    tiles: Tiles,
    weights: Arc<FftWeights<T>>,
    summing: Summing,
    /// Integers need none.
    guard: Option<Guard>,
}

/// One thread's state.
struct Worker<'a, T> {
    tiles: &'a Tiles,
    weights: &'a FftWeights<T>,
    lines: &'a mut [T],
    totals: &'a mut [T],
    stage: &'a mut [T],
    products: Products<'a, T>,
    subjects: Subjects<'a>,
}

/// The tiles of one unit, in one pass.
#[derive(Clone, Copy)]
struct Unit<'a, 'b> {
    index: usize,
    tiles: &'a [OpenTile<'b>],
    pass: usize,
}

impl<T: Real> OverlapSave<T> {
    pub fn new(part: &Part<'_>, tiles: Tiles, summing: Summing, guard: Option<Guard>) -> Result<Self> {
        Ok(OverlapSave { problem: part.problem, weights: FftWeights::of(part, &tiles)?, tiles, summing, guard })
    }

    fn worker<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> Worker<'b, T> {
        let [lines, _, totals] = self.tiles.buffers(self.tiles.block_units);
        Worker {
            tiles: &self.tiles,
            weights: &self.weights,
            lines: scratch.take(lines),
            products: Products::new(&self.tiles, &self.weights, self.summing, scratch),
            totals: scratch.take(totals),
            stage: scratch.take(MAX_LANES * STAGE_PITCH),
            subjects: Subjects::new(&self.tiles, self.guard.as_ref(), scratch),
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
        let tiles = Tiles { problem: widened(problem), tiling: Tiling::new(&problem.axes, self.sides()), ..self.tiles };
        let guard = self.guard.as_ref().map(|guard| guard.moved(problem));
        Box::new(OverlapSave { problem: *problem, tiles, guard, weights: self.weights.clone(), ..*self })
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.worker(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (tiles, Problem { groups, filters: count, .. }) = (&self.tiles, self.tiles.problem);
        let columns = match (&self.weights.spectra, tiles.in_lanes) {
            (Spectra::Matrices(matrices), _) => {
                Columns { groups, count, width: matrices.width(), panels: 256 / matrices.width() }
            }
            (_, InLanes::Groups) => Columns { groups: 1, count: groups, width: tiles.width, panels: 1 },
            (_, InLanes::Phases) => Columns { groups, count, width: 1, panels: tiles.output_words / tiles.width },
            _ => Columns { groups, count, width: 4, panels: 4 },
        };
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let cuts = Cuts { tasks_each: 1, tolerance: 0.12, few_rows: 1, columns_per_row: 16 };
        let unit = tiles.unit_tiles();
        Split::of_tiles(batch, tiles.tiling, tiles.block_units * unit, unit, columns).balanced(threads, cuts)
    }

    fn run(&self, input: &Input<'_>, scratch: &mut Scratch<'_>, tasks: &mut dyn Iterator<Item = Task<'_>>) {
        let tensor = input.tensor(&self.tiles.problem, InputType::Float);
        let mut worker = self.worker(scratch);
        tasks.for_each(|task| worker.run(&task, &tensor));
    }
}

impl<T: Real> Worker<'_, T> {
    fn run(&mut self, task: &Task<'_>, tensor: &Tensor<'_>) {
        let mut open = task.tiles(1).enumerate().map(|(index, (run, output))| OpenTile { index, run, output });
        let Some(first) = open.next() else { return };
        let mut list = [first; MAX_TILES];
        let count = 1 + open.zip(&mut list[1..]).map(|(tile, slot)| *slot = tile).count();
        let list = &mut list[..count];
        self.subjects.clear();
        self.run_pass(task, list, 0, tensor);

        // 5. Those with the most passes come first.
        list.sort_unstable_by_key(|tile| std::cmp::Reverse(self.subjects.passes(tile)));
        for pass in 1..=self.subjects.passes(&list[0]) {
            let count = list.partition_point(|tile| self.subjects.passes(tile) >= pass);
            self.run_pass(task, &list[..count], pass, tensor);
        }
        list.iter().for_each(|tile| self.subjects.sum_plainly(task, tile, tensor));
    }

    fn run_pass(&mut self, task: &Task<'_>, list: &[OpenTile<'_>], pass: usize, tensor: &Tensor<'_>) {
        let tiles = self.tiles;
        let columns = task.columns();
        let job = Job {
            units: list.len().div_ceil(tiles.unit_tiles()),
            group: task.group(),
            input_words: if tiles.in_lanes == InLanes::Groups { columns.len() } else { tiles.input_words },
            output_words: tiles.filter_words() * columns.len(),
            columns,
        };
        let units = || list.chunks(tiles.unit_tiles()).enumerate().map(|(index, tiles)| Unit { index, tiles, pass });
        for pieces in tiles.rounds() {
            let is_first = pieces.start == 0;
            let is_last = pieces.end == tiles.tiling.pieces();
            for unit in units() {
                if task.cancel().is_cancelled() {
                    return;
                }
                // 1.
                self.transform_lines(&job, unit, pieces.clone(), tensor);
                // 3. It comes early, while the input is in the cache.
                if is_last && pass == 0 {
                    unit.tiles.iter().for_each(|tile| self.subjects.judge(task, tile, tensor));
                }
            }
            // 2.
            self.products.multiply_columns(self.lines, &job, pieces);
            // 4.
            units().for_each(|unit| self.finish_lines(&job, unit, [is_first, is_last]));
        }
    }

    /// Cuts the first lines of a tile's first planes into bunches that fit the first-level cache. Each comes with the
    /// word at which it starts.
    fn bunches(tiles: &Tiles, [planes, lines]: [usize; 2]) -> impl Iterator<Item = (usize, Lines)> + use<T> {
        let together = (NEAR_BYTES / size_of::<T>() / tiles.line).max(1);
        let height = tiles.tiling.points()[1];
        let line = tiles.line;
        (0..planes).flat_map(move |z| {
            (0..lines)
                .step_by(together)
                .map(move |y| ((z * height + y) * line, Lines { z, ys: y..lines.min(y + together) }))
        })
    }

    fn transform_lines(&mut self, job: &Job, unit: Unit<'_, '_>, pieces: Range<usize>, tensor: &Tensor<'_>) {
        let tiles = self.tiles;
        let [depth, height, _] = tiles.tiling.points();
        let first = job.group * tiles.problem.channels;
        let [bounds, factors, _] = self.subjects.sieves(unit.tiles, unit.pass);
        let mut images = [0; MAX_LANES];
        let mut inputs = [[Span::all(0); 3]; MAX_LANES];
        for bundle in tiles.bundles(pieces, job.input_words) {
            for (lane, OpenTile { run, .. }) in unit.tiles.iter().enumerate() {
                images[lane] = run.image;
                inputs[lane] = tiles.tiling.inputs(run, tiles.tiling.piece(bundle.piece));
            }
            let [first, channels, used] = match tiles.in_lanes {
                InLanes::Channels => [first + bundle.words.start, bundle.words.len(), bundle.words.len()],
                InLanes::Groups => [job.columns.start, bundle.words.len(), bundle.words.len()],
                InLanes::Tiles => [first + bundle.words.start / tiles.width, 1, unit.tiles.len()],
                InLanes::Phases => [first + bundle.words.start / tiles.width, 1, tiles.width],
            };
            let inputs = &inputs[..unit.tiles.len()];
            let [planes, rows] = [0, 1].map(|axis| {
                let all = inputs.iter().map(|spans| spans[axis].inside(tensor.size[axis]));
                all.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default()
            });
            let mut loudest = [T::default(); MAX_WIDTH];
            let mut highest = 0;
            for (start, Lines { z, ys }) in Self::bunches(tiles, [depth, height]) {
                let words =
                    &mut self.lines[unit.index * tiles.unit_words() + bundle.start + start..][..ys.len() * tiles.line];
                // Lines of padding are their own transform.
                let first_row = if planes.contains(&z) { rows.start.clamp(ys.start, ys.end) } else { ys.end };
                let own = first_row..rows.end.clamp(first_row, ys.end);
                let (before, words) = words.split_at_mut((own.start - ys.start) * tiles.line);
                let (words, after) = words.split_at_mut(own.len() * tiles.line);
                [before, after].into_iter().for_each(bytemuck::fill_zeroes);
                if own.is_empty() {
                    continue;
                }
                let fft = self.weights.transform.of_lines(tiles, own.len(), used);
                tiles.load(
                    (tensor, first..first + channels),
                    (&images, inputs),
                    Lines { z, ys: own },
                    words,
                    self.stage,
                );
                let measures = unit.pass == 0 && !tiles.problem.is_integer();
                let found = if measures { fft.measure(tiles.line_points(words, tiles.line), &mut loudest) } else { 0 };
                if unit.pass > 0 || found >= Scale::of(T::IS_DOUBLE).infinite {
                    fft.sift(tiles.line_points(words, tiles.line), &bounds, &factors);
                }
                fft.forward(tiles.line_points(words, tiles.line));
                highest = highest.max(found);
            }
            match tiles.in_lanes {
                InLanes::Channels | InLanes::Phases => self.subjects.hear(unit.tiles, 0, highest),
                _ => (0..used).for_each(|lane| self.subjects.hear(unit.tiles, lane, level(loudest[lane]))),
            }
        }
    }

    /// Transforms the lines that hold outputs back. After the last round it finishes them.
    fn finish_lines(&mut self, job: &Job, unit: Unit<'_, '_>, [is_first, is_last]: [bool; 2]) {
        let tiles = self.tiles;
        let most = [0, 1].map(|axis| unit.tiles.iter().map(|tile| tile.run.outputs[axis].count).max().unwrap_or(0));
        let totals = unit.index * (self.totals.len() / tiles.block_units);
        let [_, _, factors] = self.subjects.sieves::<T>(unit.tiles, unit.pass);
        let is_scaled = unit.pass > 0 && factors != [T::nearest(1.0); MAX_WIDTH];
        for bundle in tiles.bundles(0..1, job.output_words) {
            let columns = bundle.words.start / tiles.filter_words()..bundle.words.end / tiles.filter_words();
            for (start, lines) in Self::bunches(tiles, most) {
                let words = &mut self.lines[unit.index * tiles.unit_words() + bundle.start + start..];
                let totals = totals + bundle.start + start..totals + bundle.start + start + lines.ys.len() * tiles.line;
                let fft = self.weights.transform.of_lines(tiles, lines.ys.len(), bundle.words.len());
                fft.inverse(tiles.line_points(words, tiles.line));
                if !is_first {
                    words.iter_mut().zip(&self.totals[totals.clone()]).for_each(|(word, &total)| *word += total);
                }
                if !is_last {
                    self.totals[totals.clone()].copy_from_slice(&words[..totals.len()]);
                    continue;
                }
                if is_scaled {
                    fft.sift(tiles.line_points(words, tiles.line), &[T::nearest(f64::INFINITY); MAX_WIDTH], &factors);
                }
                tiles.store(words, unit.tiles.len(), lines, self.stage, |sums| {
                    self.subjects.finish(&unit.tiles[sums.tile], unit.pass, columns.clone(), sums)
                });
            }
        }
    }
}
