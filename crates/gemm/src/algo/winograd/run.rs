//! Transforms a block of tiles, multiplies each position, and transforms back.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::MAX_LANES;
use conv_pack::{Result, Span};

use super::pack::WinogradWeights;
use super::tiles::{STAGED_PIXELS, Tiles};
use crate::algo::accuracy::Summing;
use crate::algo::marks::{MarkBuffers, PlainSums};
use crate::exec::division::Task;
use crate::exec::input::{Input, Reader};
use crate::exec::output::Output;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::{Side, TileRun, Tiling};
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment, Start};
use crate::kernel::winograd::{Patch, Planes, Transforms};
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// Words of each pixel that are copied or finished at a time.
const STAGED_WORDS: usize = 64;

#[derive(Debug)]
pub struct Winograd {
    tiles: Tiles,
    weights: Arc<WinogradWeights>,
    transforms: Transforms,
    summing: Summing,
    /// For floats.
    plain: Option<PlainSums>,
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
    inputs: &'a mut [f32],
    products: &'a mut [f32],
    /// Their first number, their group, their piece in depth and their first word.
    held: Option<[usize; 4]>,
    may_be_marked: bool,
    /// A list for each way in which a position can lie at infinity.
    segments: &'a mut [Segment],
    marks: Option<MarkBuffers<'a>>,
}

pub fn transforms(Tiles { problem, tiling, .. }: &Tiles) -> Transforms {
    Transforms::new(problem.cpu, problem.is_integer(), tiling.points(), tiling.0.map(|along| along.side.outputs))
}

impl Winograd {
    pub fn new(part: &Part<'_>, tiles: Tiles, summing: Summing) -> Result<Winograd> {
        let (problem, weights) = (&part.problem, WinogradWeights::of(part, &tiles)?);
        let width = weights.0.width();
        let panels = (tiles.block_columns / width).clamp(1, problem.filters.div_ceil(width));
        let input_words = tiles.pieces * tiles.block_words.next_multiple_of(problem.cpu.lanes);
        let [inputs, products] = [input_words, problem.filters.min(panels * width)].map(|words| {
            let tile = if words.is_multiple_of(256) { odd_lines(words) } else { words.next_multiple_of(MAX_LANES) };
            Planes { tile, plane: odd_lines(tiles.block_tiles * tile) }
        });
        let plain = (!problem.is_integer()).then(|| PlainSums::new(part, tiles.tiling, tiles.run_tiles)).transpose()?;
        let lacks = |piece: usize, axis: usize| {
            let along = &tiles.tiling.0[axis];
            usize::from(along.taps(tiles.tiling.piece(piece)[axis]).len() < along.side.taps)
        };
        let lacks = (0..tiles.pieces).map(|piece| 2 * lacks(piece, 1) + lacks(piece, 2)).collect();
        Ok(Winograd { transforms: transforms(&tiles), tiles, weights, summing, plain, panels, inputs, products, lacks })
    }

    /// The buffers, and the stage for pixels on their way in or out.
    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> (Buffers<'a>, &'a mut [u8]) {
        let [inputs, products] =
            [self.inputs, self.products].map(|planes| scratch.take(self.tiles.positions() * planes.plane));
        let table = RowTable::new(scratch.take(self.tiles.block_tiles), scratch.take(1), self.weights.0.tile_rows);
        let (segments, marks) =
            (scratch.take(4 * self.tiles.pieces), self.plain.as_ref().map(|plain| plain.buffers(scratch)));
        let buffers = Buffers { table, inputs, products, held: None, may_be_marked: false, segments, marks };
        (buffers, scratch.take(4 * STAGED_PIXELS * STAGED_WORDS))
    }

    fn run_task(&self, task: &Task<'_>, reader: &mut Reader<'_>, buffers: &mut Buffers<'_>) {
        let (deep, mut may_be_marked) = (&self.tiles.tiling.0[0], false);
        // A flat tile leaves out the taps in depth that fall in the padding, so no tap can be trusted to come first.
        let mut start = match deep.side.points > 1 || deep.axis.outputs_reached(0) == (0..deep.axis.output) {
            true => Start::Zero,
            false => {
                buffers.products.fill(0.0);
                Start::Sums
            }
        };
        for piece in 0..deep.pieces {
            for block in self.tiles.blocks() {
                self.transform(task, piece, &block, reader, buffers);
                may_be_marked |= buffers.may_be_marked;
                self.multiply(task, self.tiles.depth_of(piece, &block), block.len(), start, buffers);
                start = Start::Sums;
            }
        }
        let mut done = 0;
        for (run, output) in task.tiles(self.tiles.run_tiles) {
            let products = &mut buffers.products[done * self.products.tile..];
            self.transforms.begin_inverse(products, self.products, run.tiles);
            match self.plain.as_ref().zip(buffers.marks.as_mut()).filter(|_| may_be_marked) {
                None => self.transform_back(products, output, task.columns().len(), reader),
                Some(marks) => self.finish_marked(task, (&run, output), products, marks, reader),
            }
            done += run.tiles;
        }
    }

    /// Fills the inputs and their table, unless they hold this already.
    fn transform(
        &self,
        task: &Task<'_>,
        piece: usize,
        block: &Range<usize>,
        reader: &mut Reader<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let key = [task.block().along[2].start, task.group(), piece, block.start];
        if buffers.held.replace(key) == Some(key) {
            return;
        }
        let Tiles { problem, tiling, word, block_tiles, .. } = &self.tiles;
        let (table, mut slot, group) = (&mut buffers.table, 0, task.group() * problem.channels);
        let channels = group + block.start * word.operands()..group + problem.channels.min(block.end * word.operands());
        table.clear([1, 1, 1, *block_tiles], [0; 4]);
        buffers.may_be_marked = false;
        for run in task.runs(self.tiles.run_tiles) {
            let planes = tiling.0[0].inputs(run.outputs[0], 1, piece);
            if planes.count > 1 || !planes.inside(problem.axes[0].input).is_empty() {
                let start = table.row_count() * self.inputs.tile;
                let to = &mut buffers.inputs[start..];
                buffers.may_be_marked |= self.transform_run(&run, planes, channels.clone(), reader, to);
                self.transforms.complete(to, self.inputs, run.tiles);
                table.push_line([0, 0, 0, slot], run.tiles, 4 * start, 4 * self.inputs.tile);
            }
            slot += run.tiles;
        }
        if table.row_count() > 0 {
            table.cut(table.row_count());
        }
    }

    /// Tells whether the run may hold a mark.
    fn transform_run(
        &self,
        run: &TileRun,
        planes: Span,
        channels: Range<usize>,
        reader: &mut Reader<'_>,
        to: &mut [f32],
    ) -> bool {
        let Tiles { problem, word, tiling, shares_copies, .. } = &self.tiles;
        let ([deep, down, across], lanes, mut may_be_marked) = (&tiling.0, problem.cpu.lanes, false);
        let in_place =
            problem.lies_as(word.input_type(&problem.cpu), channels.len()) && channels.len().is_multiple_of(lanes);
        let step = if in_place { channels.len() } else { STAGED_WORDS * word.operands() };
        let shared = across.all_inputs(run.outputs[2], run.tiles).filter(|_| *shares_copies && !in_place);
        let piece_words = channels.len().div_ceil(word.operands()).next_multiple_of(lanes);
        for first in channels.clone().step_by(step) {
            let own = first..channels.end.min(first + step);
            let (words, done) = (own.len().div_ceil(word.operands()), (first - channels.start) / word.operands());
            let pitch = (!in_place).then_some(4 * words.next_multiple_of(MAX_LANES));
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
                    let to = &mut to[(down_piece * across.pieces + piece) * piece_words + done..];
                    may_be_marked |= self.transforms.forward(patch, z, to, self.inputs);
                }
            }
        }
        may_be_marked
    }

    /// Adds a block of the depth, of `words` words in each piece, to the products of each position.
    fn multiply(&self, task: &Task<'_>, depth: usize, words: usize, start: Start<'_>, buffers: &mut Buffers<'_>) {
        let (Tiles { problem, pieces, tiling, .. }, weights, columns) = (&self.tiles, &self.weights.0, task.columns());
        let Some(strip) = buffers.table.strips().next() else { return };
        let (padded, mut lists) = (words.next_multiple_of(problem.cpu.lanes), buffers.segments.chunks_mut(*pieces));
        let segments: [&[Segment]; 4] = std::array::from_fn(|at_infinity| {
            let live = (0..*pieces).filter(|&piece| self.lacks[piece] & at_infinity == 0);
            let segments = live.map(|piece| Segment::new(piece * padded, depth + piece * words, words));
            Segment::joined(segments, lists.next().unwrap_or_default())
        });
        let ([planes, height, width], depth) = (tiling.points(), depth..depth + pieces * words);
        let (first, positions) = (task.group() * self.tiles.positions(), self.tiles.positions());
        let mut position = 0;
        for x in (0..planes).flat_map(|_| 0..width) {
            for y in 0..height {
                let next = match position + 1 < positions {
                    true => NextPanels { matrix: first + position + 1, column: columns.start, depth: depth.clone() },
                    false if depth.end < weights.panels.depth() => {
                        NextPanels { matrix: first, column: columns.start, depth: depth.end..depth.end + depth.len() }
                    }
                    false => NextPanels { matrix: first, column: columns.end % problem.filters, depth: 0..depth.len() },
                };
                let inputs = bytemuck::cast_slice(&buffers.inputs[position * self.inputs.plane..]);
                let pass = Pass { start, ..Pass::new(inputs, weights.view(first + position, &columns, next)) };
                let segments = segments[2 * usize::from(y + 1 == height) + usize::from(x + 1 == width)];
                let products = &mut buffers.products[position * self.products.plane..];
                self.summing.multiply(pass, strip, segments, products, self.products.tile);
                position += 1;
            }
        }
    }

    fn transform_back(&self, products: &[f32], output: Output<'_>, columns: usize, reader: &mut Reader<'_>) {
        let ([_, depth, height, width], lines) = (output.extent(), self.transforms.inverse_lines());
        for (z, y) in (0..depth).flat_map(|z| (0..height).step_by(lines).map(move |y| (z, y))) {
            let (output, pitch) =
                (output.along(0, z..z + 1).along(1, y..height.min(y + lines)), odd_lines(STAGED_WORDS));
            if let Some(region) = output.region().filter(|region| self.transforms.can_finish(region)) {
                self.transforms.inverse_into(products, self.products, [z, y], &region);
                continue;
            }
            let (stage, outputs) = (bytemuck::cast_slice_mut(reader.buffer()), [output.extent()[2], width]);
            for first in (0..columns).step_by(STAGED_WORDS) {
                let count = STAGED_WORDS.min(columns - first);
                self.transforms.inverse((&products[first..], self.products), [z, y], outputs, count, (stage, pitch));
                output.columns(first..first + count).finish_rows(stage, pitch);
            }
        }
    }

    /// Finishes a run stretch by stretch: clean tiles from their products, and marked ones by plain sums.
    #[cold]
    fn finish_marked(
        &self,
        task: &Task<'_>,
        (run, output): (&TileRun, Output<'_>),
        products: &[f32],
        (plain, buffers): (&PlainSums, &mut MarkBuffers<'_>),
        reader: &mut Reader<'_>,
    ) {
        let ([z, y, x], outputs, tensor) = (run.outputs, self.tiles.tiling.0[2].side.outputs, reader.tensor);
        let stretch = |tiles: Range<usize>| {
            let pixels = tiles.start * outputs..x.count.min(tiles.end * outputs);
            let x = Span { first: x.at(pixels.start), count: pixels.len(), ..x };
            (TileRun { outputs: [z, y, x], tiles: tiles.len(), ..*run }, output.along(2, pixels))
        };
        let is_marked =
            |tile| plain.are_marked(&tensor, &stretch(tile..tile + 1).0, task.group()..task.group() + 1, buffers);
        let (marked, mut first) =
            ((0..run.tiles).rev().map(is_marked).fold(0_u32, |bits, marked| bits << 1 | u32::from(marked)), 0);
        while first < run.tiles {
            let is_marked = marked >> first & 1 == 1;
            let end =
                run.tiles.min(first + (if is_marked { !marked } else { marked } >> first).trailing_zeros() as usize);
            let (run, output) = stretch(first..end);
            match is_marked {
                true => plain.convolve(&tensor, (&run, output), (task.group(), task.columns()), buffers),
                false => {
                    self.transform_back(&products[first * self.products.tile..], output, task.columns().len(), reader)
                }
            }
            first = end;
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
        let plain = self.plain.as_ref().map(|plain| plain.moved(problem));
        Box::new(Winograd { tiles, plain, weights: self.weights.clone(), lacks: self.lacks.clone(), ..*self })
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
