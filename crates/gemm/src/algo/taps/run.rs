//! Goes through the input under a block a few lines at a time, while the block's sums stay in the
//! cache. Each sum takes its taps in their order, whatever the block.

use std::sync::Arc;

use conv_pack::cpu::MAX_LANES;
use conv_pack::{Rows, Span, Tensor};

use super::pack::{TapWeights, word};
use crate::exec::division::Task;
use crate::exec::input::{COPY_FITS, Input};
use crate::exec::output_box::largest_box;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, spread_pitch};
use crate::exec::split::{Columns, Cuts, Split};
use crate::kernel::diagonals::DiagonalSums;
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment};
use crate::layer::problem::Problem;

/// The most memory for the sums of a block, and for the inputs and products of a pass unless those
/// are very few.
const SUM_BYTES: usize = 192 << 10;
const PASS_BYTES: usize = 48 << 10;
const FEW_ROWS: usize = 36;

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub extent: [usize; 4],
    /// The most pixels of a pass.
    pub rows: usize,
    /// The bytes from pixel to pixel in the copy of the input.
    input_pitch: usize,
    /// The words from pixel to pixel in the products and in the sums.
    product_pitch: usize,
    sum_pitch: usize,
}

impl Blocking {
    pub fn new(problem: &Problem) -> Blocking {
        let lanes = problem.cpu.lanes;
        let word_bytes = problem.cpu.word_bytes;
        let input_pitch =
            spread_pitch(problem.channels.div_ceil(word(problem).operands()) * word_bytes);
        let product_bytes =
            spread_pitch((problem.taps() * problem.filters).next_multiple_of(lanes) * word_bytes);
        let sum_pitch = problem.filters.next_multiple_of(lanes);
        let overlap = problem.axes[2].kernel - 1;
        let rows = (PASS_BYTES / (input_pitch + product_bytes)).max(FEW_ROWS + 2 * overlap);
        let [depth, height, width] = problem.output_size();
        let [z, y, _] = problem.axes.map(|axis| usize::from(axis.kernel > 1));
        let extent = largest_box(
            [1, depth, height, width.min(rows - overlap)],
            [0, z, y, 2],
            |extent| {
                extent
                    .into_iter()
                    .fold(sum_pitch * word_bytes, usize::saturating_mul)
                    <= SUM_BYTES
            },
        );
        Blocking {
            extent,
            rows,
            input_pitch,
            product_pitch: product_bytes / word_bytes,
            sum_pitch,
        }
    }
}

#[derive(Debug)]
pub struct Diagonals {
    problem: Problem,
    weights: Arc<TapWeights>,
    blocking: Blocking,
}

struct Buffers<'a> {
    table: RowTable<'a>,
    inputs: &'a mut [u8],
    products: &'a mut [u8],
    sums: &'a mut [u8],
}

impl Diagonals {
    pub fn new(problem: &Problem, weights: Arc<TapWeights>) -> Diagonals {
        Diagonals {
            problem: *problem,
            weights,
            blocking: Blocking::new(problem),
        }
    }

    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> Buffers<'a> {
        let Blocking {
            extent,
            rows,
            input_pitch,
            product_pitch,
            sum_pitch,
        } = self.blocking;
        let table = RowTable::new(
            scratch.take(rows),
            scratch.take(1),
            self.weights.matrices.tile_rows,
        );
        // The products and the sums are read up to a vector past their end.
        let with_slack = |words: usize| (words + MAX_LANES) * self.problem.cpu.word_bytes;
        Buffers {
            table,
            products: scratch.take(with_slack(rows * product_pitch)),
            sums: scratch.take(with_slack(extent.iter().product::<usize>() * sum_pitch)),
            inputs: scratch.take(rows * input_pitch),
        }
    }

    fn run_task(&self, task: &Task<'_>, tensor: &Tensor<'_>, buffers: &mut Buffers<'_>) {
        let Diagonals {
            problem,
            weights,
            blocking,
        } = self;
        let block = task.block();
        let word_bytes = problem.cpu.word_bytes;
        let [_, depth, height, width] = block.extent();
        let [deep_taps, down_taps, across_taps] = problem.kernel();
        let line_bytes = width * blocking.sum_pitch * word_bytes;
        buffers.sums[..depth * height * line_bytes].fill(0);
        let diagonals = DiagonalSums {
            cpu: problem.cpu,
            is_integer: problem.is_integer(),
            pixels: width,
            taps: across_taps,
            filters: problem.filters,
            product_pitch: blocking.product_pitch,
            sum_pitch: blocking.sum_pitch,
        };

        let [planes, lines, pixels] =
            [0, 1, 2].map(|axis| problem.axes[axis].window(&block.along[axis]));
        let needed = |span: Span, axis: usize| match weights.finite {
            true => span.inside(problem.axes[axis].input),
            false => 0..span.count,
        };
        let zs = needed(planes, 0);
        let ys = needed(lines, 1);
        let together = blocking.rows / pixels.count;
        // The taps that take a position of the window into the block.
        let taps = |at: usize, outputs: usize, taps: usize| {
            (at + 1).saturating_sub(outputs)..taps.min(at + 1)
        };
        for z in zs {
            for first in ys.clone().step_by(together) {
                let count = together.min(ys.end - first);
                let plane = Span {
                    first: planes.at(z),
                    count: 1,
                    step: 1,
                };
                self.multiply(
                    task,
                    tensor,
                    [
                        plane,
                        Span {
                            first: lines.at(first),
                            count,
                            step: 1,
                        },
                        pixels,
                    ],
                    buffers,
                );
                for (line, y) in (first..first + count).enumerate() {
                    for deep_tap in taps(z, depth, deep_taps) {
                        for down_tap in taps(y, height, down_taps) {
                            let column =
                                (deep_tap * down_taps + down_tap) * across_taps * problem.filters;
                            let from = (line * pixels.count * blocking.product_pitch + column)
                                * word_bytes;
                            let to = ((z - deep_tap) * height + y - down_tap) * line_bytes;
                            let masks = weights
                                .masks
                                .as_ref()
                                .map(|masks| &masks[column * word_bytes..]);
                            diagonals.add(
                                &buffers.products[from..],
                                masks,
                                &mut buffers.sums[to..],
                            );
                        }
                    }
                }
            }
        }
        task.output().finish_rows(buffers.sums, blocking.sum_pitch);
    }

    /// Fills the products with those of a box of the input.
    fn multiply(
        &self,
        task: &Task<'_>,
        tensor: &Tensor<'_>,
        spans: [Span; 3],
        buffers: &mut Buffers<'_>,
    ) {
        let Buffers {
            table,
            inputs,
            products,
            ..
        } = buffers;
        let problem = &self.problem;
        let matrices = &self.weights.matrices;
        let pitch = self.blocking.input_pitch;
        let group = task.group();
        let rows = spans[1].count * spans[2].count;
        let channels = group * problem.channels..(group + 1) * problem.channels;
        tensor
            .copy_window(
                task.block().images.start,
                spans,
                channels,
                Rows {
                    data: inputs,
                    pitch,
                },
            )
            .expect(COPY_FITS);
        if table.row_count() != rows {
            table.clear([1, 1, 1, rows], [0; 4]);
            table.push_line([0; 4], rows, 0, pitch);
            table.cut(rows);
        }
        let nothing = NextPanels {
            matrix: group,
            column: 0,
            depth: 0..0,
        };
        let pass = Pass::new(
            inputs,
            matrices.view(group, &(0..problem.taps() * problem.filters), nothing),
        );
        for strip in table.strips() {
            pass.multiply(
                strip,
                &[Segment::new(0, 0, matrices.depth)],
                products,
                self.blocking.product_pitch,
            );
        }
    }
}

impl Runner for Diagonals {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(Diagonals::new(problem, self.weights.clone()))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.matrices.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let Problem {
            groups, filters, ..
        } = self.problem;
        let columns = Columns {
            groups,
            count: filters,
            width: filters,
            panels: 1,
        };
        // Each cut repeats the products of the inputs that both sides read.
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.08,
            few_rows: FEW_ROWS,
            columns_per_row: usize::MAX,
        };
        Split::of_boxes(
            batch,
            self.problem.output_size(),
            self.blocking.extent,
            1,
            columns,
        )
        .balanced(threads, cuts)
    }

    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let tensor = input.tensor(
            &self.problem,
            word(&self.problem).input_type(&self.problem.cpu),
        );
        let mut buffers = self.buffers(scratch);
        tasks.for_each(|task| self.run_task(&task, &tensor, &mut buffers));
    }
}
