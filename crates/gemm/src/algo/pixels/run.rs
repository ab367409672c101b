//! Adds up a block, one input channel and one piece of the filter after another.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::{MAX_LANES, Real};
use conv_pack::{Axis, Result, Tensor};

use super::blocking::{BLOCK_FILTERS, Blocking, weaves};
use super::pack::PieceWeights;
use super::plane::Plane;
use crate::exec::ahead::coming;
use crate::exec::division::Task;
use crate::exec::input::Input;
use crate::exec::output::Output;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::{Along, Tiling};
use crate::kernel::finish::Sums;
use crate::kernel::pixels::{Adding, PlaneSums, SLOTS, Stencil};
use crate::kernel::word::InputType;
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The most bytes in a plane, unless one tile needs more.
const PLANE_BYTES: usize = 1 << 19;
/// The most bytes in a plane that lies beside a transform's own scratch.
const SMALL_PLANE_BYTES: usize = 1 << 17;

#[derive(Clone, Debug)]
pub struct Pixels {
    problem: Problem,
    weights: PieceWeights,
    blocking: Blocking,
    plane: Arc<Plane>,
    /// The stencil for each shape of a piece. The index has a bit for each axis along which the
    /// piece is cut short.
    stencils: Arc<[Option<Stencil>; 8]>,
}

/// Where a block of outputs starts, and which filters it has.
pub struct Block {
    pub image: usize,
    /// The position of the first output.
    pub start: [usize; 3],
    pub group: usize,
    pub filters: Range<usize>,
}

pub struct PixelBuffers<'a> {
    plane: &'a mut [u8],
    weights: &'a mut [u8],
    sums: &'a mut [u8],
    /// The sums of two phases, taking turns.
    woven: &'a mut [u8],
}

impl Pixels {
    pub fn new(part: &Part<'_>) -> Result<Pixels> {
        Ok(Pixels::within(
            &part.problem,
            PieceWeights::of(part)?,
            part.problem.axes,
            PLANE_BYTES,
        ))
    }

    /// Plain sums for the tiles of a transform, whose outputs lie a step apart.
    pub fn for_tiles(problem: &Problem, weights: PieceWeights, tiling: &Tiling) -> Pixels {
        let axes = [0, 1, 2].map(|index| {
            let Along {
                axis, side, step, ..
            } = tiling.along()[index];
            let most = if index == 0 { 1 } else { side.outputs };
            Axis {
                stride: axis.stride * step,
                output: axis.output.min(most),
                ..axis
            }
        });
        Pixels::within(problem, weights, axes, SMALL_PLANE_BYTES)
    }

    fn within(
        problem: &Problem,
        weights: PieceWeights,
        axes: [Axis; 3],
        plane_bytes: usize,
    ) -> Pixels {
        let blocking = Blocking::new(&Problem { axes, ..*problem })
            .fitted(&axes, plane_bytes / problem.cpu.word_bytes);
        let plane = blocking.plane(&axes);
        let stencils = std::array::from_fn(|last| {
            let taps = [0, 1, 2].map(|axis| match last >> axis & 1 {
                0 => blocking.piece[axis],
                _ => axes[axis].kernel % blocking.piece[axis],
            });
            (!taps.contains(&0))
                .then(|| plane.stencil(blocking.tile_filters, blocking.fold, taps, blocking.piece))
        });
        Pixels {
            problem: *problem,
            weights,
            blocking,
            plane: Arc::new(plane),
            stencils: Arc::new(stencils),
        }
    }

    /// These blocks for a cropped problem. If that has fewer interleaved signals, only the weights
    /// still serve.
    pub fn with_problem(&self, problem: &Problem) -> Result<Pixels, PieceWeights> {
        match problem.axes[2].dilation == self.problem.axes[2].dilation {
            true => Ok(Pixels {
                problem: *problem,
                ..self.clone()
            }),
            false => Err(self.weights.clone()),
        }
    }

    /// The largest block.
    pub fn extent(&self) -> [usize; 4] {
        self.blocking.extent
    }

    /// The lines and pixels below which a block takes hardly less time.
    pub fn least_box(&self) -> [usize; 2] {
        let stretch = self.problem.cpu.pixel_vectors * self.problem.cpu.lanes;
        if self.blocking.fold.is_some() {
            [1, SLOTS * stretch]
        } else {
            [SLOTS, stretch]
        }
    }

    /// The words from one filter's sums to the next filter's.
    fn filter_pitch(&self) -> usize {
        let [_, _, height, width] = self.extent();
        odd_lines(height * width)
    }

    /// The words from line to line in the sums.
    fn line_pitch(&self) -> usize {
        let [.., width] = self.extent();
        self.blocking.fold.unwrap_or(width)
    }

    /// The sums of one filter of the last block.
    pub fn sums<'a>(&self, filter: usize, buffers: &'a PixelBuffers<'_>) -> Sums<'a> {
        let filter_pitch = self.filter_pitch();
        let line_pitch = self.line_pitch();
        let words = &buffers.sums[filter * filter_pitch * self.problem.cpu.word_bytes..];
        Sums {
            floats: true,
            ..Sums::new(words, [0, 0, line_pitch, 1])
        }
    }

    /// The sums have room for the vector that finishing reads from the last.
    pub fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> PixelBuffers<'a> {
        let [_, _, height, width] = self.extent();
        let filters = BLOCK_FILTERS.min(
            self.problem
                .filters
                .next_multiple_of(self.blocking.tile_filters),
        );
        let woven_words = if weaves(&self.problem) {
            2 * height * width + MAX_LANES
        } else {
            0
        };
        let mut take = |words: usize| scratch.take(words * self.problem.cpu.word_bytes);
        PixelBuffers {
            plane: take(self.plane.words()),
            weights: take(filters * self.weights.taps()),
            sums: take(filters * self.filter_pitch() + MAX_LANES),
            woven: take(woven_words),
        }
    }

    /// Computes the sums of one block, which has the extent of `output`. Gives `false` if the run
    /// was cancelled first.
    pub fn add_up(
        &self,
        tensor: &Tensor<'_>,
        Block {
            image,
            start,
            group,
            filters,
        }: Block,
        output: &Output<'_>,
        PixelBuffers {
            plane,
            weights,
            sums,
            ..
        }: &mut PixelBuffers<'_>,
        cancel: &Cancel,
    ) -> bool {
        let Pixels {
            problem, blocking, ..
        } = self;
        let [_, _, height, width] = output.extent();
        let filter_pitch = self.filter_pitch();
        let line_pitch = self.line_pitch();
        let counts = blocking.rounded(height, width);
        let lines = blocking.fold.map_or(height, |fold| width.div_ceil(fold));
        let pixels = blocking.fold.unwrap_or(width);
        let [zs, ys, xs] =
            [0, 1, 2].map(|axis| self.pieces(axis, start[axis], output.extent()[axis + 1]));
        let mut adding = Adding::Afresh;
        let mut coming = coming(problem, tensor, (image, start), group, output)
            .filter(|_| blocking.fold.is_none());
        let word_bytes = problem.cpu.word_bytes;
        let weights = &mut weights[..filters.len().next_multiple_of(blocking.tile_filters)
            * self.weights.taps()
            * word_bytes];
        for channel in 0..problem.channels {
            for (z, y) in zs.clone().flat_map(|z| ys.clone().map(move |y| (z, y))) {
                for taps in xs.clone().map(|x| [z, y, x]) {
                    if problem.has_long_sums() && cancel.is_cancelled() {
                        return false;
                    }
                    let first =
                        [0, 1, 2].map(|axis| problem.axes[axis].position(start[axis], taps[axis]));
                    self.plane.copy(
                        tensor,
                        image,
                        group * problem.channels + channel,
                        first,
                        counts,
                        plane,
                    );
                    let is_last =
                        |axis: usize| taps[axis] + blocking.piece[axis] > problem.axes[axis].kernel;
                    let stencil = &self.stencils[(0..3)
                        .map(|axis| usize::from(is_last(axis)) << axis)
                        .sum::<usize>()];
                    let coming = coming.take();
                    let block = PlaneSums {
                        sums,
                        filter_pitch,
                        line_pitch,
                        filters: filters.len(),
                        lines,
                        width: pixels,
                        coming,
                    };
                    match problem.cpu.has_doubles() {
                        true => self.weights.gather::<f64>(
                            group,
                            &filters,
                            channel,
                            taps,
                            bytemuck::cast_slice_mut(weights),
                        ),
                        false => self.weights.gather::<f32>(
                            group,
                            &filters,
                            channel,
                            taps,
                            bytemuck::cast_slice_mut(weights),
                        ),
                    }
                    stencil.as_ref().expect("each piece has one").multiply(
                        problem.cpu,
                        plane,
                        weights,
                        block,
                        adding,
                    );
                    adding = if problem.has_long_sums() {
                        Adding::Apart
                    } else {
                        Adding::Onwards
                    };
                }
            }
        }
        if adding == Adding::Afresh {
            sums.fill(0);
        }
        true
    }

    /// Finishes the last block.
    fn finish(&self, output: Output<'_>, buffers: &mut PixelBuffers<'_>) {
        let mut filter = 0;
        while filter < output.column_count() {
            let pair = output.columns(filter..output.column_count().min(filter + 2));
            if weaves(&self.problem) && pair.is_woven() {
                match self.problem.cpu.has_doubles() {
                    true => self.finish_woven::<f64>(filter, pair, buffers),
                    false => self.finish_woven::<f32>(filter, pair, buffers),
                }
                filter += 2;
            } else {
                pair.columns(0..1).finish(self.sums(filter, buffers));
                filter += 1;
            }
        }
    }

    fn finish_woven<T: Real>(
        &self,
        filter: usize,
        pair: Output<'_>,
        PixelBuffers { sums, woven, .. }: &mut PixelBuffers<'_>,
    ) {
        let filter_pitch = self.filter_pitch();
        let line_pitch = self.line_pitch();
        let [_, _, height, width] = pair.extent();
        let sums: &[T] = bytemuck::cast_slice(sums);
        let woven: &mut [T] = bytemuck::cast_slice_mut(woven);
        for (y, line) in woven
            .as_chunks_mut()
            .0
            .chunks_mut(width)
            .take(height)
            .enumerate()
        {
            let [even, odd] =
                [filter, filter + 1].map(|filter| &sums[filter * filter_pitch + y * line_pitch..]);
            line.iter_mut()
                .zip(even.iter().zip(odd))
                .for_each(|(both, (&even, &odd))| *both = [even, odd]);
        }
        pair.finish_woven(Sums {
            floats: true,
            ..Sums::new(woven, [0, 0, 2 * width, 1])
        });
    }

    /// The first tap of each piece along an axis, without those that only meet padding from `count`
    /// outputs.
    #[inline]
    fn pieces(&self, index: usize, first: usize, count: usize) -> std::iter::StepBy<Range<usize>> {
        let axis = &self.problem.axes[index];
        let piece = self.blocking.piece[index];
        if piece == axis.kernel || !self.weights.may_skip {
            return (0..axis.kernel).step_by(piece);
        }
        let last = first + (count - 1) * (self.plane.0[index].stride / axis.stride);
        (axis.taps(last).start / piece * piece..axis.taps(first).end).step_by(piece)
    }
}

impl Runner for Pixels {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(
            self.with_problem(problem).unwrap_or_else(|weights| {
                Pixels::within(problem, weights, problem.axes, PLANE_BYTES)
            }),
        )
    }

    fn weight_bytes(&self) -> usize {
        let Problem {
            groups,
            channels,
            filters,
            ..
        } = self.problem;
        groups * channels * filters * self.problem.taps() * self.weights.weight_size()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (
            problem,
            Blocking {
                tile_filters: width,
                extent,
                fold,
                ..
            },
        ) = (&self.problem, self.blocking);
        let columns = Columns {
            groups: problem.groups,
            count: problem.filters,
            width,
            panels: BLOCK_FILTERS / width,
        };
        let (unit, few_rows) = fold.map_or((1, SLOTS * extent[3]), |fold| (SLOTS * fold, 1));
        let cuts = Cuts {
            tasks_each: 1,
            tolerance: 0.05,
            few_rows,
            columns_per_row: usize::MAX,
        };
        Split::of_boxes(batch, problem.output_size(), extent, unit, columns).balanced(threads, cuts)
    }

    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let tensor = input.tensor(&self.problem, InputType::Float);
        let mut buffers = self.buffers(scratch);
        for task in tasks {
            let block = Block {
                image: task.block().images.start,
                start: task.block().along.each_ref().map(|outputs| outputs.start),
                group: task.group(),
                filters: task.columns(),
            };
            let output = task.output();
            if self.add_up(&tensor, block, &output, &mut buffers, task.cancel()) {
                self.finish(output, &mut buffers);
            }
        }
    }
}
