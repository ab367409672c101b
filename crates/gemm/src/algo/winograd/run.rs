//! One block of tiles:
//!
//! 1. transform the inputs, for one block of the depth;
//! 2. ask the guard about each run of tiles;
//! 3. multiply each position by its weights, and go back to 1 for the next block of the depth;
//! 4. transform each run back and finish it, with plain sums for the outputs that the guard has taken away.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::LINE;
use conv_pack::{Result, Span};

use super::pack::WinogradWeights;
use super::scaling::Scaling;
use super::tiles::{STAGED_PIXELS, Tiles};
use super::verdicts::{Mending, Verdicts};
use crate::algo::accuracy::Summing;
use crate::algo::guard::{Guard, MAX_BOXES, PlainBox, PlainJob, WINDOW_BYTES};
use crate::exec::division::Task;
use crate::exec::input::{Input, Reader};
use crate::exec::output::Output;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::{Side, TileRun, Tiling};
use crate::kernel::levels::Level;
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment, Start};
use crate::kernel::winograd::{Patch, Planes, Transforms};
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// Bytes of each pixel that are copied or finished at a time.
const STAGED_BYTES: usize = 256;

#[derive(Debug)]
pub struct Winograd {
    tiles: Tiles,
    weights: Arc<WinogradWeights>,
    transforms: Transforms,
    summing: Summing,
    /// For floats.
    guard: Option<Guard>,
    /// For scaled words.
    scaling: Option<Scaling>,
    /// The most panels in a block.
    panels: usize,
    /// Where the transformed inputs and the products of a block lie.
    inputs: Planes,
    products: Planes,
    /// For each piece, whether it lacks its last line (2) and its last column (1). Its weights at infinity are then 0.
    lacks: Vec<usize>,
}

struct Buffers<'a> {
    /// The tiles that `inputs` holds.
    table: RowTable<'a>,
    inputs: &'a mut [u8],
    products: &'a mut [u8],
    /// Their first number, their group, their piece in depth and their first word.
    held: Option<[usize; 4]>,
    /// For each run, the highest level among its inputs.
    loudest: &'a mut [Level],
    /// For scaled words: the tiles that are still floats, and for each tile the input that its windows need.
    floats: &'a mut [f32],
    needs: &'a mut [f32],
    /// A list for each way in which a position can lie at infinity.
    segments: &'a mut [Segment],
    verdicts: Verdicts<'a>,
}

pub fn transforms(Tiles { problem, tiling, .. }: &Tiles) -> Transforms {
    Transforms::new(problem.cpu, problem.is_integer(), tiling.points(), tiling.along().map(|along| along.side.outputs))
}

impl Winograd {
    pub fn new(
        part: &Part<'_>,
        tiles: Tiles,
        summing: Summing,
        guard: Option<Guard>,
        scaling: Option<Scaling>,
    ) -> Result<Winograd> {
        let problem = &part.problem;
        let weights = WinogradWeights::of(part, &tiles, scaling.as_ref().map(|scaling| &*scaling.balance))?;
        let width = weights.0.width();
        let panels = (tiles.block_columns / width).clamp(1, problem.filters.div_ceil(width));
        let input_words = tiles.pieces * tiles.block_words.next_multiple_of(problem.cpu.lanes);
        let [inputs, products] = [input_words, problem.filters.min(panels * width)].map(|words| {
            let tile = if words.is_multiple_of(256) {
                odd_lines(words)
            } else {
                words.next_multiple_of(LINE / problem.cpu.word_bytes)
            };
            Planes { tile, plane: odd_lines(tiles.block_tiles * tile) }
        });
        let lacks = |piece: usize, axis: usize| {
            let along = &tiles.tiling.along()[axis];
            usize::from(along.taps(tiles.tiling.piece(piece)[axis]).len() < along.side.taps)
        };
        let lacks = (0..tiles.pieces).map(|piece| 2 * lacks(piece, 1) + lacks(piece, 2)).collect();
        Ok(Winograd {
            transforms: transforms(&tiles),
            tiles,
            weights,
            summing,
            guard,
            scaling,
            panels,
            inputs,
            products,
            lacks,
        })
    }

    #[inline]
    fn bytes(&self, words: usize) -> usize {
        words * self.tiles.problem.cpu.word_bytes
    }

    /// The buffers, and the stage for pixels on their way in or out, which plain sums use too.
    fn buffers<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> (Buffers<'b>, &'b mut [u8]) {
        let tiles = &self.tiles;
        let buffers = Buffers {
            inputs: scratch.take(self.bytes(tiles.positions() * self.inputs.plane)),
            products: scratch.take(self.bytes(tiles.positions() * self.products.plane)),
            table: RowTable::new(scratch.take(tiles.block_tiles), scratch.take(1), self.weights.0.tile_rows),
            held: None,
            loudest: scratch.take(tiles.block_tiles),
            floats: scratch.take(self.scaling.as_ref().map_or(0, |scaling| tiles.positions() * scaling.floats.plane)),
            needs: scratch.take(tiles.block_tiles),
            segments: scratch.take(4 * tiles.pieces),
            verdicts: Verdicts::new(tiles, self.guard.as_ref(), scratch),
        };
        (buffers, scratch.take(WINDOW_BYTES.max(STAGED_PIXELS * STAGED_BYTES)))
    }

    fn run_task(&self, task: &Task<'_>, reader: &mut Reader<'_>, buffers: &mut Buffers<'_>) {
        let deep = &self.tiles.tiling.along()[0];
        // A flat tile leaves out the taps in depth that fall in the padding, so no tap can be trusted to come first.
        let mut start = match deep.side.points > 1 || deep.axis.outputs_reached(0) == (0..deep.axis.output) {
            true => Start::Zero,
            false => {
                buffers.products.fill(0);
                Start::Sums
            }
        };
        for piece in 0..deep.pieces {
            for block in self.tiles.blocks() {
                let key = [task.block().along[2].start, task.group(), piece, block.start];
                if buffers.held.replace(key) != Some(key) {
                    self.fill_inputs(task, piece, &block, reader, buffers);
                }
                // 3.
                self.multiply(task, self.tiles.depth_of(piece, &block), block.len(), start, buffers);
                start = Start::Sums;
            }
        }
        // 4.
        let mut slot = 0;
        for (run, output) in task.tiles(self.tiles.run_tiles) {
            let products = &mut buffers.products[self.bytes(slot * self.products.tile)..];
            self.transforms.begin_inverse(products, self.products, run.tiles);
            if !buffers.verdicts.found.is_surveyed(slot) {
                self.transform_back(products, output, None, reader);
            }
            slot += run.tiles;
        }
        if buffers.verdicts.found.any_surveyed() {
            self.finish_surveyed(task, reader, buffers);
        }
    }

    /// Fills the inputs and their table for one block of the depth.
    fn fill_inputs(
        &self,
        task: &Task<'_>,
        piece: usize,
        block: &Range<usize>,
        reader: &mut Reader<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let is_first = piece == 0 && block.start == 0;
        let is_last = piece + 1 == self.tiles.tiling.along()[0].pieces && block.end == self.tiles.pixel_words;
        if is_first {
            buffers.loudest.fill(0);
            buffers.needs.fill(0.0);
            buffers.verdicts.clear();
        }
        // 1.
        self.transform(task, piece, block, reader, buffers);
        // 2. Only the last block can clear a tile, but an early survey spares products. Scaled words know their needs last.
        if is_last || is_first && self.scaling.is_none() {
            buffers.verdicts.judge(task, &reader.tensor, buffers.loudest, buffers.needs);
        }
        self.list_tiles(task, piece, buffers);
    }

    /// The planes that a run reads for a piece in depth, unless it is a single one in the padding.
    fn planes_read(&self, run: &TileRun, piece: usize) -> Option<Span> {
        let deep = &self.tiles.tiling.along()[0];
        let planes = deep.inputs(run.outputs[0], 1, piece);
        (planes.count > 1 || !planes.inside(deep.axis.input).is_empty()).then_some(planes)
    }

    /// Lists the tiles whose products are wanted.
    fn list_tiles(&self, task: &Task<'_>, piece: usize, Buffers { table, verdicts, .. }: &mut Buffers<'_>) {
        let step = self.bytes(self.inputs.tile);
        table.clear([1, 1, 1, self.tiles.block_tiles], [0; 4]);
        let mut first = 0;
        for run in task.runs(self.tiles.run_tiles) {
            match self.planes_read(&run, piece) {
                None => (),
                Some(_) if verdicts.found.is_surveyed(first) => {
                    let wanted = (first..first + run.tiles).filter(|&slot| !verdicts.found.verdict(slot).skips_first());
                    wanted.for_each(|slot| table.push_line([0, 0, 0, slot], 1, slot * step, step));
                }
                Some(_) => table.push_line([0, 0, 0, first], run.tiles, first * step, step),
            }
            first += run.tiles;
        }
        if table.row_count() > 0 {
            table.cut(table.row_count());
        }
    }

    fn transform(
        &self,
        task: &Task<'_>,
        piece: usize,
        block: &Range<usize>,
        reader: &mut Reader<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let problem = &self.tiles.problem;
        let group = task.group() * problem.channels;
        let mut slot = 0;
        let own = self.tiles.channels_of(block);
        let channels = group + own.start..group + own.end;
        for (run, loudest) in task.runs(self.tiles.run_tiles).zip(&mut *buffers.loudest) {
            if let Some(planes) = self.planes_read(&run, piece) {
                let to = &mut buffers.inputs[self.bytes(slot * self.inputs.tile)..];
                let mut transform = |run: &TileRun, to: &mut [u8], layout: Planes| {
                    *loudest = self.transform_run(run, planes, channels.clone(), reader, to, layout).max(*loudest);
                };
                match &self.scaling {
                    None => transform(&run, to, self.inputs),
                    Some(scaling) => {
                        for (tile, need) in buffers.needs[slot..][..run.tiles].iter_mut().enumerate() {
                            let waiting = tile % scaling.tiles;
                            if waiting == 0 {
                                let some = self.tiles.some_tiles(&run, tile..run.tiles.min(tile + scaling.tiles));
                                transform(&some, bytemuck::cast_slice_mut(buffers.floats), scaling.floats);
                            }
                            let from = &buffers.floats[waiting * scaling.floats.tile..];
                            let to = &mut bytemuck::cast_slice_mut(to)[tile * self.inputs.tile..];
                            *need = scaling.scale(&self.tiles, &channels, from, to, self.inputs).max(*need);
                        }
                    }
                }
            }
            slot += run.tiles;
        }
    }

    /// Transforms a run into planes with this layout, and tells the highest level among its inputs, if they are floats.
    fn transform_run(
        &self,
        run: &TileRun,
        planes: Span,
        channels: Range<usize>,
        reader: &mut Reader<'_>,
        to: &mut [u8],
        layout: Planes,
    ) -> Level {
        let Tiles { problem, tiling, shares_copies, .. } = &self.tiles;
        let word = if problem.is_integer() { Word::Shorts } else { Word::Float };
        let [deep, down, across] = tiling.along();
        let lanes = problem.cpu.lanes;
        let mut loudest = 0;
        let in_place =
            problem.lies_as(word.input_type(&problem.cpu), channels.len()) && channels.len().is_multiple_of(lanes);
        let step = if in_place { channels.len() } else { STAGED_BYTES / self.bytes(1) * word.operands() };
        let shared = across.all_inputs(run.outputs[2], run.tiles).filter(|_| *shares_copies && !in_place);
        let piece_words = channels.len().div_ceil(word.operands()).next_multiple_of(lanes);
        for first in channels.clone().step_by(step) {
            let own = first..channels.end.min(first + step);
            let (words, done) = (own.len().div_ceil(word.operands()), (first - channels.start) / word.operands());
            let pitch = (!in_place).then_some(self.bytes(words).next_multiple_of(LINE));
            for (z, down_piece) in (0..planes.count).flat_map(|z| (0..down.pieces).map(move |piece| (z, piece))) {
                let plane = Span { first: planes.at(z), count: 1, step: 1 }.clipped(deep.axis.input);
                let lines = down.inputs(run.outputs[1], 1, down_piece);
                let rows = if plane.count == 0 { 0..0 } else { lines.inside(down.axis.input) };
                for piece in 0..across.pieces {
                    let pixels = across.inputs(run.outputs[2], run.tiles, piece);
                    let (columns, read) =
                        (pixels.inside(across.axis.input), shared.unwrap_or(pixels).clipped(across.axis.input));
                    let spans = [plane, Span { first: lines.at(rows.start), count: rows.len(), ..lines }, read];
                    let window = reader.read(run.image..run.image + 1, spans, own.clone(), pitch);
                    let (mut data, mut steps) = (window.data, [window.steps[2], window.steps[3]]);
                    if shared.is_some() && !columns.is_empty() {
                        data = &data[pixels.at(columns.start).abs_diff(read.first) / read.step * steps[1]..];
                        steps[1] *= pixels.step / read.step;
                    }
                    let patch = Patch { data, steps, inside: [rows.clone(), columns], tiles: run.tiles, words };
                    let to = &mut to[self.bytes((down_piece * across.pieces + piece) * piece_words + done)..];
                    loudest = self.transforms.forward(patch, z, to, layout).max(loudest);
                }
            }
        }
        self.transforms.complete(to, layout, run.tiles);
        loudest
    }

    /// Adds a block of the depth, of `words` words in each piece, to the products of each position.
    fn multiply(&self, task: &Task<'_>, depth: usize, words: usize, start: Start<'_>, buffers: &mut Buffers<'_>) {
        let Tiles { problem, pieces, tiling, .. } = &self.tiles;
        let weights = &self.weights.0;
        let columns = task.columns();
        let word_bytes = problem.cpu.word_bytes;
        let Some(strip) = buffers.table.strips().next() else { return };
        let padded = words.next_multiple_of(problem.cpu.lanes);
        let mut lists = buffers.segments.chunks_mut(*pieces);
        let segments: [&[Segment]; 4] = std::array::from_fn(|at_infinity| {
            let live = (0..*pieces).filter(|&piece| self.lacks[piece] & at_infinity == 0);
            let segments = live.map(|piece| Segment::new(piece * padded * word_bytes, depth + piece * words, words));
            Segment::joined(segments, lists.next().unwrap_or_default(), word_bytes)
        });
        let [planes, height, width] = tiling.points();
        let depth = depth..depth + pieces * words;
        let positions = self.tiles.positions();
        let first = task.group() * positions;
        let mut position = 0;
        for x in (0..planes).flat_map(|_| 0..width) {
            for y in 0..height {
                let next = match position + 1 < positions {
                    true => NextPanels { matrix: first + position + 1, column: columns.start, depth: depth.clone() },
                    false if depth.end < weights.depth => {
                        NextPanels { matrix: first, column: columns.start, depth: depth.end..depth.end + depth.len() }
                    }
                    false => NextPanels { matrix: first, column: columns.end % problem.filters, depth: 0..depth.len() },
                };
                let inputs = &buffers.inputs[position * self.inputs.plane * word_bytes..];
                let pass = Pass { start, ..Pass::new(inputs, weights.view(first + position, &columns, next)) };
                let segments = segments[2 * usize::from(y + 1 == height) + usize::from(x + 1 == width)];
                let products = &mut buffers.products[position * self.products.plane * word_bytes..];
                self.summing.multiply(pass, strip, segments, products, self.products.tile);
                position += 1;
            }
        }
    }

    /// With `mending`, the tile is a single one.
    fn transform_back(
        &self,
        products: &[u8],
        output: Output<'_>,
        mending: Option<Mending<'_>>,
        reader: &mut Reader<'_>,
    ) {
        let [_, depth, height, width] = output.extent();
        let lines = self.transforms.inverse_lines();
        let staged = STAGED_BYTES / self.bytes(1);
        let pitch = (STAGED_BYTES + LINE) / self.bytes(1);
        for (z, y) in (0..depth).flat_map(|z| (0..height).step_by(lines).map(move |y| (z, y))) {
            let ys = y..height.min(y + lines);
            let output = output.along(0, z..z + 1).along(1, ys.clone());
            if let Some(area) = output.area().filter(|area| mending.is_none() && self.transforms.can_finish(area)) {
                self.transforms.inverse_into(products, self.products, [z, y], &area);
                continue;
            }
            let stage = reader.buffer();
            for first in (0..output.column_count()).step_by(staged) {
                let count = staged.min(output.column_count() - first);
                if !mending.is_some_and(|mending| mending.verdict.skips_first()) {
                    let from = (&products[self.bytes(first)..], self.products);
                    self.transforms.inverse(from, [z, y], [ys.len(), width], count, (stage, pitch));
                }
                if let Some(mending) = mending {
                    for (y, line) in ys.clone().zip(stage.chunks_mut(self.bytes(width * pitch))) {
                        match self.tiles.problem.cpu.has_doubles() {
                            true => mending.mend::<f64>([z, y], first..first + count, line, pitch),
                            false => mending.mend::<f32>([z, y], first..first + count, line, pitch),
                        }
                    }
                }
                output.columns(first..first + count).finish_rows(stage, pitch);
            }
        }
    }

    /// Finishes the surveyed tiles one by one. Those with plain outputs wait until they make a batch for the product.
    #[cold]
    fn finish_surveyed(&self, task: &Task<'_>, reader: &mut Reader<'_>, buffers: &mut Buffers<'_>) {
        let Verdicts { guard: Some((guard, scratch)), found, .. } = &mut buffers.verdicts else { return };
        let (product, scratch) = guard.product(scratch).expect("the lanes hold filters");
        let products = |slot: usize, column: usize| &buffers.products[self.bytes(slot * self.products.tile + column)..];
        let tiles = task.tiles(self.tiles.run_tiles).flat_map(|(run, output)| {
            (0..run.tiles).map(move |index| index..index + 1).map(move |tile| {
                (self.tiles.some_tiles(&run, tile.clone()), output.along(2, self.tiles.outputs_of(&run, &tile)))
            })
        });
        let surveyed = tiles.enumerate().filter(|(slot, _)| found.is_surveyed(*slot));
        for (slot, (tile, output)) in surveyed.clone().filter(|(slot, _)| !found.verdict(*slot).has_plain()) {
            let verdict = found.verdict(slot);
            let mending = Mending { verdict, labels: found.labels(slot, &tile), plain: None };
            self.transform_back(products(slot, 0), output, verdict.has_patches().then_some(mending), reader);
        }

        let tensor = &{ reader.tensor };
        let mut waiting = surveyed.filter(|(slot, _)| found.verdict(*slot).has_plain());
        let Some((slot, (run, output))) = waiting.clone().next() else { return };
        let mut batch = [PlainBox { run, labels: found.labels(slot, &run) }; MAX_BOXES];
        let mut places = [(slot, output); MAX_BOXES];
        loop {
            let mut count = 0;
            for (slot, (run, output)) in waiting.by_ref().take(product.boxes) {
                batch[count] = PlainBox { run, labels: found.labels(slot, &run) };
                places[count] = (slot, output);
                count += 1;
            }
            for columns in product.chunks(task.columns()) {
                let own = columns.start - task.columns().start..columns.end - task.columns().start;
                let job = PlainJob { tensor, group: task.group(), columns, cancel: task.cancel() };
                if count == 0 || !product.multiply(&job, &batch[..count], reader.buffer(), scratch) {
                    return;
                }
                for (index, &(slot, output)) in places[..count].iter().enumerate() {
                    let plain = Some(product.sums(index, &job.columns, scratch));
                    let mending = Mending { verdict: found.verdict(slot), labels: batch[index].labels, plain };
                    self.transform_back(products(slot, own.start), output.columns(own.clone()), Some(mending), reader);
                }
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
        let tiles = Tiles { problem: *problem, tiling: Tiling::new(&problem.axes, self.sides()), ..self.tiles };
        let guard = self.guard.as_ref().map(|guard| guard.moved(problem));
        Box::new(Winograd {
            tiles,
            guard,
            scaling: self.scaling.clone(),
            weights: self.weights.clone(),
            lacks: self.lacks.clone(),
            ..*self
        })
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
        let (Tiles { problem, word, .. }, (mut buffers, stage)) = (&self.tiles, self.buffers(scratch));
        let mut reader = Reader::new(input.tensor(problem, word.input_type(&problem.cpu)), stage);
        tasks.for_each(|task| self.run_task(&task, &mut reader, &mut buffers));
    }
}
