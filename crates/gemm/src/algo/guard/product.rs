//! Plain sums for some outputs of a layer with many filters, by the kernels and at the speed of the
//! product.
//!
//! The outputs come in small *boxes*, which are the tiles of a [tiling](crate::exec::tiling) of its
//! own. The windows under a batch of boxes are copied, for one piece and some channels at a time.
//! Each output that is labelled for plain sums is a row of the product, and the others cost
//! nothing. A sum takes its terms in the same order in any batch.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::MAX_LANES;
use conv_pack::{Result, Rows, Tensor};

use super::labels::{Labels, PLAIN};
use crate::algo::gemm::GemmWeights;
use crate::exec::input::COPY_FITS;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::tiling::{Side, TileRun, Tiling};
use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::finish::Sums;
use crate::kernel::product::{NextPanels, Pass, RowTable, Segment, Start};
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::problem::{PARTIAL_SUM_TERMS, Problem};

/// The most boxes of a batch, and the memory for their windows and for their sums.
pub const MAX_BOXES: usize = 48;
pub const WINDOW_BYTES: usize = 256 << 10;
const SUM_BYTES: usize = 192 << 10;
/// The most points of a box, and the most bytes of each that are copied at a time.
const MAX_POINTS: usize = 512;
const PIXEL_BYTES: usize = 256;
/// The most outputs and taps along each side of a box with one, two and three axes. They keep it
/// within its points.
const MAX_SIDE_OUTPUTS: [usize; 3] = [64, 8, 4];
const MAX_SIDE_TAPS: [usize; 3] = [128, 15, 5];
/// The columns that are multiplied at a time, as far as they are whole panels.
const COLUMNS: usize = 64;
/// The most terms that are added one by one, unless the sums are [long](Problem::has_long_sums).
const TERMS: usize = 640;

#[derive(Clone, Debug)]
pub struct PlainProduct {
    problem: Problem,
    tiling: Tiling,
    weights: Arc<GemmWeights>,
    /// The channels and the columns that go through together, and the boxes of a batch.
    channels: usize,
    columns: usize,
    pub boxes: usize,
}

pub struct ProductBuffers<'a> {
    table: RowTable<'a>,
    segments: &'a mut [Segment],
    /// A row for each output of each box.
    sums: &'a mut [u8],
}

/// A box of one image's outputs, with their labels.
#[derive(Clone, Copy)]
pub struct PlainBox<'a> {
    pub run: TileRun,
    pub labels: Labels<'a>,
}

/// What is multiplied for a batch.
pub struct PlainJob<'a> {
    pub tensor: &'a Tensor<'a>,
    pub group: usize,
    /// One of the [chunks](PlainProduct::chunks).
    pub columns: Range<usize>,
    pub cancel: &'a Cancel,
}

/// The sides of a box: the transform's own if its tiles are small, and else smaller ones that lie
/// in the same sheets.
fn sides(transform: &Tiling) -> [Side; 3] {
    if transform.points().iter().product::<usize>() <= MAX_POINTS {
        return transform.sides();
    }
    let axes = transform
        .points()
        .iter()
        .filter(|&&points| points > 1)
        .count();
    let most_outputs = MAX_SIDE_OUTPUTS[axes - 1];
    let most_taps = MAX_SIDE_TAPS[axes - 1];
    transform.sides().map(|side| {
        let taps = side.taps.div_ceil(side.taps.div_ceil(most_taps));
        Side::new(side.outputs.min(most_outputs) + taps - 1, taps)
    })
}

impl PlainProduct {
    pub fn new(part: &Part<'_>, transform: &Tiling) -> Result<PlainProduct> {
        let problem = part.problem;
        let word_bytes = problem.cpu.word_bytes;
        // A tile of an FFT may wrap around, and so have fewer points than its outputs read.
        let sides = sides(transform).map(|side| Side::new(side.points, side.taps));
        let tiling = Tiling::new(&problem.axes, sides);
        let weights = GemmWeights::for_kernels(part)?;
        let channels = problem.channels.min(PIXEL_BYTES / word_bytes);
        let columns = (COLUMNS / weights.matrices.width()).max(1) * weights.matrices.width();
        let window_bytes = tiling.points().iter().product::<usize>() * channels * word_bytes;
        let sum_bytes = tiling.tile_outputs() * odd_lines(columns) * word_bytes;
        let boxes = (WINDOW_BYTES / window_bytes)
            .min(SUM_BYTES / sum_bytes)
            .clamp(1, MAX_BOXES);
        Ok(PlainProduct {
            problem,
            tiling,
            weights,
            channels,
            columns,
            boxes,
        })
    }

    pub fn moved(&self, problem: &Problem) -> PlainProduct {
        PlainProduct {
            problem: *problem,
            tiling: Tiling::new(&problem.axes, self.tiling.sides()),
            ..self.clone()
        }
    }

    /// The outputs of a whole box.
    pub fn extent(&self) -> [usize; 3] {
        self.tiling.sides().map(|side| side.outputs)
    }

    fn pitch(&self) -> usize {
        odd_lines(self.columns)
    }

    pub fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> ProductBuffers<'a> {
        let rows = self.boxes * self.tiling.tile_outputs();
        ProductBuffers {
            table: RowTable::new(
                scratch.take(rows),
                scratch.take(1),
                self.weights.matrices.tile_rows,
            ),
            segments: scratch.take(TERMS),
            sums: scratch.take((rows * self.pitch() + MAX_LANES) * self.problem.cpu.word_bytes),
        }
    }

    /// Cuts some columns into those that are multiplied together.
    pub fn chunks(&self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let most = self.columns;
        let firsts = (self.panel_start(columns.start)..columns.end).step_by(most);
        firsts.map(move |first| first.max(columns.start)..columns.end.min(first + most))
    }

    fn panel_start(&self, column: usize) -> usize {
        column - column % self.weights.matrices.width()
    }

    /// The sums of a box of the last batch, for the columns that it had. Only its plain outputs
    /// have any.
    pub fn sums<'a>(
        &self,
        index: usize,
        columns: &Range<usize>,
        buffers: &'a ProductBuffers<'_>,
    ) -> Sums<'a> {
        let [depth, height, width] = self.extent();
        let steps = dense_steps([1, depth, height, width], self.pitch());
        let first = index * steps[0] + columns.start - self.panel_start(columns.start);
        Sums::new(&buffers.sums[first * self.problem.cpu.word_bytes..], steps)
    }

    /// Lists the plain outputs of a batch, whose windows lie these bytes from box to box and from
    /// pixel to pixel.
    fn list_rows(&self, batch: &[PlainBox<'_>], steps: [usize; 4], table: &mut RowTable<'_>) {
        let [depth, height, width] = self.extent();
        table.clear([self.boxes, depth, height, width], [0; 4]);
        for (index, PlainBox { labels, .. }) in batch.iter().enumerate() {
            labels.boxes(PLAIN, &mut |z, ys, xs| {
                for place in ys.map(|y| [index, z, y, xs.start]) {
                    table.push_line(place, xs.len(), offset(place, steps), steps[3]);
                }
            });
        }
        table.cut(table.row_count());
    }

    /// Computes the plain outputs of a batch, each box of which has some. `windows` has
    /// [`WINDOW_BYTES`]. Gives `false` if the run was cancelled first.
    pub fn multiply(
        &self,
        job: &PlainJob<'_>,
        batch: &[PlainBox<'_>],
        windows: &mut [u8],
        ProductBuffers {
            table,
            segments,
            sums,
        }: &mut ProductBuffers<'_>,
    ) -> bool {
        let PlainProduct {
            problem, tiling, ..
        } = self;
        let matrices = &self.weights.matrices;
        let word_bytes = problem.cpu.word_bytes;
        let [depth, height, width] = tiling.points();
        let steps = dense_steps([1, depth, height, width], self.channels * word_bytes);
        self.list_rows(batch, steps, table);
        let strip = table.strips().next().expect("the batch has plain outputs");
        let panel_end = job
            .columns
            .end
            .next_multiple_of(matrices.width())
            .min(problem.filters);
        let columns = self.panel_start(job.columns.start)..panel_end;
        let panels = matrices.view(
            job.group,
            &columns,
            NextPanels {
                matrix: job.group,
                column: 0,
                depth: 0..0,
            },
        );
        let taps_together = if problem.has_long_sums() {
            PARTIAL_SUM_TERMS
        } else {
            TERMS
        } / self.channels;
        let mut start = Start::Zero;
        for piece in 0..tiling.pieces() {
            if problem.has_long_sums() && job.cancel.is_cancelled() {
                return false;
            }
            for first in (0..problem.channels).step_by(self.channels) {
                let count = self.channels.min(problem.channels - first);
                let channel = job.group * problem.channels + first;
                for (PlainBox { run, .. }, data) in batch.iter().zip(windows.chunks_mut(steps[0])) {
                    let spans = tiling.inputs(run, tiling.piece(piece));
                    let to = Rows {
                        data,
                        pitch: steps[3],
                    };
                    job.tensor
                        .copy_window(run.image, spans, channel..channel + count, to)
                        .expect(COPY_FITS);
                }
                let segment = |([z, y, x], tap): ([usize; 3], usize)| {
                    Segment::new(
                        offset([0, z, y, x], steps),
                        tap * problem.channels + first,
                        count,
                    )
                };
                let mut taps = tiling.taps(piece).map(segment).peekable();
                while taps.peek().is_some() {
                    let segments =
                        Segment::joined(taps.by_ref().take(taps_together), segments, word_bytes);
                    Pass {
                        start,
                        ..Pass::new(windows, panels)
                    }
                    .multiply(strip, segments, sums, self.pitch());
                    start = Start::Apart;
                }
            }
        }
        true
    }
}
