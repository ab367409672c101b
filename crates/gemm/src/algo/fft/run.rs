//! The three stages of a block.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::MAX_LANES;
use conv_pack::{Result, Span, Tensor};

use super::lines::{Lines, STAGE_PITCH, Tile};
use super::pack::{FftWeights, Spectra};
use super::tiles::{InLanes, MAX_TILES, Tiles};
use crate::algo::accuracy::Summing;
use crate::algo::marks::{MarkBuffers, PlainSums};
use crate::exec::division::Task;
use crate::exec::input::Input;
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::{Side, Tiling};
use crate::kernel::fft::{LaneProduct, Points};
use crate::kernel::product::{NextPanels, PackedWeights, Pass, RowTable, Segment};
use crate::kernel::word::InputType;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The words that go through all their passes together, within the first-level cache.
const NEAR_WORDS: usize = 4096;

#[derive(Debug)]
pub struct OverlapSave {
    tiles: Tiles,
    weights: Arc<FftWeights>,
    summing: Summing,
    plain: PlainSums,
}

/// One thread's state.
struct Worker<'a> {
    plan: &'a OverlapSave,
    lines: &'a mut [f32],
    slots: &'a mut [f32],
    totals: &'a mut [f32],
    stage: &'a mut [f32],
    table: RowTable<'a>,
    segments: &'a mut [Segment],
    marks: MarkBuffers<'a>,
}

/// A task, as the stages see it.
struct Block {
    units: usize,
    group: usize,
    columns: Range<usize>,
    /// The words in use of a piece's inputs in a pixel, and of its outputs.
    input_words: usize,
    output_words: usize,
}

impl OverlapSave {
    pub fn new(part: &Part<'_>, tiles: Tiles, summing: Summing) -> Result<OverlapSave> {
        let (weights, plain) = (FftWeights::of(part, &tiles)?, PlainSums::new(part, tiles.tiling, 1)?);
        Ok(OverlapSave { tiles, weights, summing, plain })
    }

    fn worker<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> Worker<'b> {
        let [lines, slots, totals] = self.tiles.buffers(self.tiles.block_units).map(|words| scratch.take(words));
        let tile_rows = if let Spectra::Matrices(matrices) = &self.weights.spectra { matrices.tile_rows } else { 1 };
        let table = RowTable::new(scratch.take(2 * self.tiles.block_units), scratch.take(1), tile_rows);
        let (stage, segments) = (scratch.take(MAX_LANES * STAGE_PITCH), scratch.take(2 * self.tiles.round_pieces));
        Worker { plan: self, lines, slots, totals, stage, table, segments, marks: self.plain.buffers(scratch) }
    }
}

impl Runner for OverlapSave {
    fn problem(&self) -> &Problem {
        &self.tiles.problem
    }

    fn sides(&self) -> [Side; 3] {
        self.tiles.tiling.sides()
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        let tiles = Tiles { problem: *problem, tiling: Tiling::new(&problem.axes, self.sides()), ..self.tiles };
        let plain = self.plain.moved(problem);
        Box::new(OverlapSave { tiles, plain, weights: self.weights.clone(), ..*self })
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
            _ => Columns { groups, count, width: 4, panels: 4 },
        };
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let cuts = Cuts { tasks_each: 1, tolerance: 0.12, few_rows: 1, columns_per_row: 16 };
        let unit = tiles.unit_tiles();
        Split::of_tiles(batch, tiles.tiling, tiles.block_units * unit, unit, columns).balanced(threads, cuts)
    }

    fn run(&self, input: &Input<'_>, scratch: &mut Scratch<'_>, tasks: &mut dyn Iterator<Item = Task<'_>>) {
        let (mut worker, tensor) = (self.worker(scratch), input.tensor(&self.tiles.problem, InputType::F32));
        tasks.for_each(|task| worker.run(&task, &tensor));
    }
}

impl Worker<'_> {
    fn run(&mut self, task: &Task<'_>, tensor: &Tensor<'_>) {
        let (tiles, mut list) = (&self.plan.tiles, [None; MAX_TILES]);
        let count = task.tiles(1).zip(&mut list).map(|(tile, slot)| *slot = Some(tile)).count();
        let (list, columns, unit) = (&mut list[..count], task.columns(), tiles.unit_tiles());
        let input_words = if tiles.in_lanes == InLanes::Groups { columns.len() } else { tiles.input_words };
        let block = Block {
            units: count.div_ceil(unit),
            group: task.group(),
            input_words,
            output_words: unit * columns.len(),
            columns,
        };
        let (mut marked, rounds) = (false, tiles.rounds().len());
        for (round, pieces) in tiles.rounds().enumerate().filter(|_| count > 0) {
            for (unit, list) in list.chunks(unit).enumerate() {
                marked |= self.transform_lines(&block, (unit, list), pieces.clone(), tensor);
            }
            self.multiply_columns(&block, pieces);
            if marked && round + 1 == rounds {
                list.iter_mut().for_each(|tile| self.sum_plainly_if_marked(&block, tile, tensor));
            }
            for (unit, list) in list.chunks(unit).enumerate() {
                self.finish_lines(&block, (unit, list), [round == 0, round + 1 == rounds]);
            }
        }
    }

    /// Cuts the first lines of a tile's first planes into bunches that fit the first-level cache. Each comes with the
    /// word at which it starts.
    fn bunches(tiles: &Tiles, [planes, lines]: [usize; 2]) -> impl Iterator<Item = (usize, Lines)> + use<> {
        let (together, height, line) = ((NEAR_WORDS / tiles.line).max(1), tiles.tiling.points()[1], tiles.line);
        (0..planes).flat_map(move |z| {
            (0..lines)
                .step_by(together)
                .map(move |y| ((z * height + y) * line, Lines { z, ys: y..lines.min(y + together) }))
        })
    }

    /// Tells whether the unit holds a mark.
    fn transform_lines(
        &mut self,
        block: &Block,
        (unit, list): (usize, &[Tile<'_>]),
        pieces: Range<usize>,
        tensor: &Tensor<'_>,
    ) -> bool {
        let (tiles, transform, mut marked) = (&self.plan.tiles, &self.plan.weights.transform, false);
        let ([depth, height, _], first) = (tiles.tiling.points(), block.group * tiles.problem.channels);
        let (mut images, mut inputs) = ([0; MAX_LANES], [[Span::all(0); 3]; MAX_LANES]);
        for bundle in tiles.bundles(pieces, block.input_words) {
            for (lane, (run, _)) in list.iter().flatten().enumerate() {
                (images[lane], inputs[lane]) = (run.image, tiles.tiling.inputs(run, tiles.tiling.piece(bundle.piece)));
            }
            let (first, channels, used) = match tiles.in_lanes {
                InLanes::Channels => (first + bundle.words.start, bundle.words.len(), bundle.words.len()),
                InLanes::Groups => (block.columns.start, bundle.words.len(), bundle.words.len()),
                InLanes::Tiles => (first + bundle.words.start / tiles.width, 1, list.len()),
            };
            let inputs = &inputs[..list.len()];
            let inside = |axis: usize| {
                let all = inputs.iter().map(|spans| spans[axis].inside(tensor.size[axis]));
                all.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default()
            };
            let (planes, rows) = (inside(0), inside(1));
            for (start, Lines { z, ys }) in Self::bunches(tiles, [depth, height]) {
                let words =
                    &mut self.lines[unit * tiles.unit_words() + bundle.start + start..][..ys.len() * tiles.line];
                // Lines of padding are their own transform.
                let first_row = if planes.contains(&z) { rows.start.clamp(ys.start, ys.end) } else { ys.end };
                let own = first_row..rows.end.clamp(first_row, ys.end);
                let (before, words) = words.split_at_mut((own.start - ys.start) * tiles.line);
                let (words, after) = words.split_at_mut(own.len() * tiles.line);
                [before, after].into_iter().for_each(|padding| padding.fill(0.0));
                if !own.is_empty() {
                    let fft = transform.of_lines(tiles, own.len(), used);
                    tiles.load(
                        (tensor, first..first + channels),
                        (&images, inputs),
                        Lines { z, ys: own },
                        words,
                        self.stage,
                    );
                    marked |= fft.finds_mark(tiles.line_points(words, tiles.line));
                    fft.forward(tiles.line_points(words, tiles.line));
                }
            }
        }
        marked
    }

    /// For each column of frequencies: the rest of the transform, the products, and the first of the way back.
    fn multiply_columns(&mut self, block: &Block, pieces: Range<usize>) {
        let (tiles, FftWeights { transform, spectra }) = (&self.plan.tiles, &*self.plan.weights);
        let (slot, gaps, steps, unit_words) =
            (tiles.slot(block.units), tiles.gaps(), tiles.slot_steps(), tiles.unit_words());
        let together = (NEAR_WORDS / (3 * tiles.column * tiles.width)).max(1);
        let units = || (0..block.units).step_by(together).map(|first| (first, together.min(block.units - first)));
        let segments = if let Spectra::Matrices(_) = spectra { self.list_rows(block, &pieces) } else { 0 };
        let ahead = tiles.column_step().max(MAX_LANES);
        for column in 0..tiles.columns() {
            for (unit, count) in units() {
                for bundle in tiles.bundles(pieces.clone(), block.input_words) {
                    let from =
                        tiles.column_points(&mut self.lines[unit * unit_words + bundle.start..], column, unit_words);
                    let words = &mut self.slots[slot + unit * steps[0] + bundle.in_slot..];
                    let (to, negate) = (Points { words, pitch: steps[0], stride: slot, gap: gaps[0] }, segments > 0);
                    let fft = transform.of_column(tiles, column, count, bundle.words.len());
                    fft.forward_into(from, to, negate, ahead);
                }
            }
            match spectra {
                Spectra::Matrices(matrices) => self.multiply_matrices(matrices, block, column, segments),
                Spectra::Lanes(weights) => self.multiply_lanes(weights.as_slice(), block, column, &pieces),
            }
            for (unit, count) in units() {
                for (index, bundle) in tiles.bundles(0..1, block.output_words).enumerate() {
                    // The first bundles overwrite inputs that have just been read.
                    let is_far = index >= pieces.len() * block.input_words.div_ceil(tiles.width);
                    let words = &mut self.slots[unit * steps[1] + bundle.in_slot..];
                    let from = Points { words, pitch: steps[1], stride: slot, gap: gaps[1] };
                    let to =
                        tiles.column_points(&mut self.lines[unit * unit_words + bundle.start..], column, unit_words);
                    transform.of_column(tiles, column, count, bundle.words.len()).inverse_into(
                        from,
                        to,
                        is_far.then_some(ahead),
                    );
                }
            }
        }
    }

    /// A tile is `re, im, -re`. Against weights of `re` over `im`, its first two thirds give the real part of the
    /// product with their conjugate, and its last two the imaginary part. Tells how many segments that takes.
    fn list_rows(&mut self, block: &Block, pieces: &Range<usize>) -> usize {
        let tiles = &self.plan.tiles;
        let (third, channels) = (tiles.gaps()[0], tiles.problem.channels);
        self.table.clear([1, 1, 1, 2 * block.units], [0; 4]);
        (0..block.units).for_each(|tile| self.table.push_line([0, 0, 0, 2 * tile], 2, 4 * 3 * tile * third, 4 * third));
        self.table.cut(2 * block.units);
        let segment = |part: usize, piece: usize| {
            let input = part * third + (piece - pieces.start) * tiles.piece_words();
            Segment::new(input, (part * tiles.tiling.pieces() + piece) * channels, channels)
        };
        Segment::joined((0..2).flat_map(|part| pieces.clone().map(move |piece| segment(part, piece))), self.segments)
            .len()
    }

    fn multiply_matrices(&mut self, matrices: &PackedWeights, block: &Block, column: usize, segments: usize) {
        let (tiles, strip) = (&self.plan.tiles, self.table.strips().next().expect("the block has tiles"));
        let (slot, pitch, first) =
            (tiles.slot(block.units), tiles.gaps()[1], block.group * tiles.frequencies() + column * tiles.column);
        for index in 0..tiles.column {
            let next = NextPanels {
                matrix: first + index + 1,
                column: block.columns.start,
                depth: 0..matrices.panels.depth(),
            };
            let (sums, operand) = self.slots[index * slot..].split_at_mut(slot);
            let pass = Pass::new(bytemuck::cast_slice(operand), matrices.view(first + index, &block.columns, next));
            self.plan.summing.multiply(pass, strip, &self.segments[..segments], sums, pitch);
        }
    }

    fn multiply_lanes(&mut self, weights: &[f32], block: &Block, column: usize, pieces: &Range<usize>) {
        let (tiles, Problem { cpu, channels, filters: all_filters, .. }) = (&self.plan.tiles, self.plan.tiles.problem);
        let (group, filters, weight_words) = match tiles.in_lanes {
            InLanes::Groups => (block.columns.start / tiles.width, 0..1, tiles.width),
            _ => (block.group, block.columns.clone(), 1),
        };
        let piece = channels * 2 * weight_words;
        let weight_steps = [all_filters * tiles.tiling.pieces() * piece, tiles.tiling.pieces() * piece];
        let frequency = group * tiles.frequencies() + column * tiles.column;
        let weights = &weights[frequency * weight_steps[0] + filters.start * weight_steps[1] + pieces.start * piece..];
        let (frequencies, sources, filters) = (tiles.column, pieces.len() * channels, filters.len());
        let (width, slot, gaps) = (tiles.width, tiles.slot(1), tiles.gaps());
        LaneProduct { cpu, frequencies, sources, filters, width, slot, gaps, weight_words, weight_steps }
            .multiply(self.slots, weights);
    }

    #[cold]
    fn sum_plainly_if_marked(&mut self, block: &Block, tile: &mut Tile<'_>, tensor: &Tensor<'_>) {
        let (plain, in_groups) = (&self.plan.plain, self.plan.tiles.in_lanes == InLanes::Groups);
        let groups = if in_groups { block.columns.clone() } else { block.group..block.group + 1 };
        let Some((run, output)) =
            tile.take_if(|(run, _)| plain.are_marked(tensor, run, groups.clone(), &mut self.marks))
        else {
            return;
        };
        for (index, group) in groups.enumerate() {
            let (output, filters) =
                if in_groups { (output.columns(index..index + 1), 0..1) } else { (output, block.columns.clone()) };
            plain.convolve(tensor, (&run, output), (group, filters), &mut self.marks);
        }
    }

    /// Transforms the lines that hold outputs back. After the last round it finishes them.
    fn finish_lines(&mut self, block: &Block, (unit, list): (usize, &[Tile<'_>]), [is_first, is_last]: [bool; 2]) {
        let (tiles, transform) = (&self.plan.tiles, &self.plan.weights.transform);
        let most = |axis: usize| list.iter().flatten().map(|(run, _)| run.outputs[axis].count).max().unwrap_or(0);
        let totals = unit * (self.totals.len() / tiles.block_units);
        for bundle in tiles.bundles(0..1, block.output_words) {
            let columns = bundle.words.start / tiles.unit_tiles()..bundle.words.end / tiles.unit_tiles();
            for (start, lines) in Self::bunches(tiles, [most(0), most(1)]) {
                let (words, len) =
                    (&mut self.lines[unit * tiles.unit_words() + bundle.start + start..], lines.ys.len() * tiles.line);
                transform
                    .of_lines(tiles, lines.ys.len(), bundle.words.len())
                    .inverse(tiles.line_points(words, tiles.line));
                if !is_first {
                    words
                        .iter_mut()
                        .zip(&self.totals[totals + bundle.start + start..][..len])
                        .for_each(|(word, total)| *word += total);
                }
                match is_last {
                    true => tiles.store(words, list, columns.clone(), lines, self.stage),
                    false => self.totals[totals + bundle.start + start..][..len].copy_from_slice(&words[..len]),
                }
            }
        }
    }
}
