//! The blocked loop.

use std::ops::Range;
use std::sync::Arc;

use conv_pack::cpu::MAX_LANES;
use conv_pack::{Layout, Result};

use super::blocking::Blocking;
use super::cost;
use super::operand::{Access, Addresses};
use super::pack::{GemmWeights, uses_matrixmultiply};
use super::strips::{Segmenter, Strips};
use super::zero_points::Seed;
use crate::algo::balance::{Balance, LEAST_GAIN, scalings};
use crate::algo::prices::prices;
use crate::exec::division::Task;
use crate::exec::input::{Input, Reader};
use crate::exec::output_box::OutputBox;
use crate::exec::scaler::Scaler;
use crate::exec::schedule::Runner;
use crate::exec::scratch::{Scratch, odd_lines};
use crate::exec::split::Split;
use crate::kernel::bounds::{dense_steps, offset};
use crate::kernel::finish::Area;
use crate::kernel::product::{InfinitySeed, NextPanels, Pass, Start, matrixmultiply};
use crate::kernel::word::InputType;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// With more words of depth, one task can take longer than a caller who cancels it should wait.
const LONG_DEPTH: usize = 1 << 16;

#[derive(Debug)]
pub struct Gemm {
    problem: Problem,
    weights: Arc<GemmWeights>,
    blocking: Blocking,
}

/// One thread's lists and sums.
struct Buffers<'a> {
    strips: Strips<'a>,
    segmenter: Segmenter<'a>,
    /// A row for each pixel, and one more that all pixels of a strip can start from. They lie
    /// `pitch` words apart.
    pitch: usize,
    sums: &'a mut [u8],
    shared_sums: &'a mut [u8],
    /// Whether the input of the current pass is packets, of which one holds an infinity.
    has_infinities: bool,
}

impl Gemm {
    /// With `wants_scaled`, it multiplies scaled words if the weights allow that.
    pub fn new(part: &Part<'_>, wants_scaled: bool) -> Result<Gemm> {
        let weights = match wants_scaled.then(|| Balance::of(part)).transpose()? {
            Some(Ok(balance)) => GemmWeights::scaled(part, balance)?,
            _ => GemmWeights::of(part)?,
        };
        Ok(Gemm::with_weights(&part.problem, weights))
    }

    /// Whether scaled words are allowed for a problem, and quicker.
    pub fn gains_from_scaling(problem: &Problem) -> bool {
        let cycles =
            |is_scaled: bool| cost::counts(problem, is_scaled, 1).cycles(prices(problem.cpu));
        scalings(problem)
            .any(|is_scaled| is_scaled && cycles(true) * (1.0 + LEAST_GAIN) < cycles(false))
    }

    /// A runner with these weights for other images, or in another layout.
    pub fn resized(&self, problem: &Problem) -> Gemm {
        Gemm::with_weights(problem, self.weights.clone())
    }

    pub fn is_scaled(&self) -> bool {
        self.weights.balance.is_some()
    }

    /// The planner's estimate for one image.
    pub fn cycles(&self) -> f64 {
        cost::counts(&self.problem, self.is_scaled(), 1).cycles(prices(self.problem.cpu))
    }

    fn with_weights(problem: &Problem, weights: Arc<GemmWeights>) -> Gemm {
        let problem = problem.flattened();
        Gemm {
            problem,
            blocking: Blocking::new(&problem, &weights),
            weights,
        }
    }

    fn input_type(&self) -> InputType {
        self.weights.word.input_type(&self.problem.cpu)
    }

    /// The scaler, if the words are scaled.
    fn scaler<'a, 's: 'a>(&'a self, scratch: &mut Scratch<'s>) -> Option<Scaler<'a>> {
        let packets = self.weights.matrices.packets?;
        Some(Scaler::new(
            &self.problem,
            packets,
            &self.weights.balance.as_ref()?.factors,
            scratch,
        ))
    }

    /// The buffers, and the room for a copy of the input.
    fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> (Buffers<'a>, &'a mut [u8]) {
        let Gemm {
            problem,
            weights,
            blocking,
        } = self;
        let rows = blocking.extent.iter().product();
        let word_bytes = problem.cpu.word_bytes;
        let pitch = odd_lines(
            problem
                .filters
                .min(blocking.panels * weights.matrices.width()),
        );
        let strips = Strips::new(scratch, rows, weights.matrices.tile_rows);
        let segments = scratch.take(blocking.depth);
        let segmenter = Segmenter {
            kernel: problem.kernel(),
            tap_words: weights.tap_words,
            word_bytes,
            skips: weights.finite,
            segments,
        };
        // Joined phases are finished from the middle of a row, and so read up to a vector past its
        // end.
        let [shared_sums, sums] =
            [pitch, rows * pitch + MAX_LANES].map(|words| scratch.take(words * word_bytes));
        let buffers = Buffers {
            strips,
            segmenter,
            pitch,
            shared_sums,
            sums,
            has_infinities: false,
        };
        (
            buffers,
            scratch.take(
                blocking
                    .operand
                    .buffer_bytes(problem, blocking.extent, blocking.depth),
            ),
        )
    }

    /// Whether a task may be left halfway. It then finishes nothing before all its sums are whole.
    fn is_long(&self) -> bool {
        self.weights.matrices.depth > LONG_DEPTH
    }

    fn is_left(&self, task: &Task<'_>) -> bool {
        self.is_long() && task.cancel().is_cancelled()
    }

    fn run_task(&self, task: &Task<'_>, reader: &mut Reader<'_>, buffers: &mut Buffers<'_>) {
        let all = task.columns();
        let finishes_tiles = !uses_matrixmultiply(&self.problem) && !self.is_long();
        let together = if finishes_tiles {
            self.columns_together()
        } else {
            self.problem.filters
        };
        for part in all.start / together..all.end.div_ceil(together) {
            let columns = all.start.max(part * together)..all.end.min((part + 1) * together);
            let output = task
                .output()
                .columns(columns.start - all.start..columns.end - all.start);
            match output
                .area()
                .filter(|area| area.takes_tiles() && finishes_tiles)
            {
                Some(area) => area.filled_by(&mut |area| {
                    self.run_block(task, &columns, Some(area), reader, buffers)
                }),
                None => {
                    self.run_block(task, &columns, None, reader, buffers);
                    if !self.is_left(task) {
                        output.finish_rows(buffers.sums, buffers.pitch);
                    }
                }
            }
        }
    }

    /// The columns that are multiplied together. Joined phases that are whole panels go one by one
    /// over the same copy of the input, since the kernel can then store their tiles itself, while
    /// it multiplies the next.
    fn columns_together(&self) -> usize {
        let Gemm {
            problem,
            weights,
            blocking,
        } = self;
        let are_panels = !problem.phases_last
            && problem
                .phase_filters()
                .is_multiple_of(weights.matrices.width());
        let shares_copy = blocking.operand.access != Access::Im2col;
        let go_apart = are_panels
            && shares_copy
            && problem.layout == Layout::Nhwc
            && problem.input_pixels() > 1;
        if go_apart {
            problem.phase_filters()
        } else {
            problem.filters
        }
    }

    /// The blocks of the depth, without those that meet only padding in all rows of a box. The
    /// first and the last stay, since they start and finish the sums.
    fn depth_blocks(&self, block: &OutputBox) -> impl Iterator<Item = Range<usize>> + use<> {
        let Gemm {
            problem,
            weights,
            blocking,
        } = self;
        let words = weights.matrices.depth;
        let step = blocking.depth;
        let last = (words - 1) / step;
        let mut between = 1..last;
        if last > 1 && weights.finite && !uses_matrixmultiply(problem) {
            let steps = dense_steps(problem.kernel(), weights.tap_words);
            let first_taps =
                [0, 1, 2].map(|axis| problem.axes[axis].taps(block.along[axis].end - 1).start);
            let last_taps = [0, 1, 2].map(|axis| {
                problem.axes[axis]
                    .taps(block.along[axis].start)
                    .end
                    .saturating_sub(1)
            });
            let end = offset(last_taps, steps) + weights.tap_words;
            between = (offset(first_taps, steps) / step).max(1)..end.div_ceil(step).min(last);
        }
        let numbers = std::iter::once(0)
            .chain(between)
            .chain((last > 0).then_some(last));
        numbers.map(move |number| number * step..words.min((number + 1) * step))
    }

    /// MCB rows and NCB columns, KCB words of the depth at a time. Without an area, the results
    /// stay in the sums.
    fn run_block(
        &self,
        task: &Task<'_>,
        columns: &Range<usize>,
        area: Option<&Area<'_>>,
        reader: &mut Reader<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let Gemm {
            problem,
            weights,
            blocking,
        } = self;
        let block = task.block();
        let group = task.group();
        let words = weights.matrices.depth;
        let pitch = buffers.pitch;
        let input_zero = self
            .input_type()
            .value_of(reader.tensor.conversion.padding());
        for depth in self.depth_blocks(block).take_while(|_| !self.is_left(task)) {
            let start = depth.start;
            let channels = group * problem.channels..(group + 1) * problem.channels;
            let (window, addresses) =
                blocking
                    .operand
                    .read(problem, reader, (block, channels), (&depth, blocking.depth));
            let input = window.data;
            buffers.has_infinities = window.has_infinities;
            let last = depth.end == words;
            let next = match last {
                true => NextPanels {
                    matrix: group,
                    column: columns.end,
                    depth: 0..blocking.depth,
                },
                false => NextPanels {
                    matrix: group,
                    column: columns.start,
                    depth: depth.end..depth.end + depth.len(),
                },
            };
            let panels = weights.matrices.view(group, columns, next);
            if uses_matrixmultiply(problem) {
                let input_pitch = addresses.row_steps[3] / problem.cpu.word_bytes;
                matrixmultiply(
                    input,
                    input_pitch,
                    block.pixels(),
                    depth,
                    &panels,
                    buffers.sums,
                    pitch,
                );
                continue;
            }
            if start == 0 {
                buffers.strips.arrange(
                    &problem.axes,
                    block,
                    &addresses,
                    area.map_or([0; 4], |area| area.steps()),
                );
            }
            let start = if start == 0 {
                Start::Zero
            } else if weights.adds_partial_sums(problem) {
                Start::Apart
            } else {
                Start::Sums
            };
            let pass = Pass {
                input,
                origin: addresses.origin,
                panels,
                start,
                output: area.filter(|_| last),
            };
            let first = group * problem.filters + columns.start;
            self.multiply(pass, (&addresses, depth), (first, input_zero), buffers);
        }
    }

    /// One pass over all strips, for the output channels from `first` on.
    fn multiply(
        &self,
        pass: Pass<'_>,
        (addresses, depth): (&Addresses, Range<usize>),
        (first, input_zero): (usize, i32),
        buffers: &mut Buffers<'_>,
    ) {
        let Buffers {
            strips,
            segmenter,
            pitch,
            sums,
            shared_sums,
            has_infinities,
        } = buffers;
        let zero_points = self
            .weights
            .zero_points
            .as_ref()
            .filter(|tables| tables.matter(input_zero, depth.start == 0));
        for (strip, zones) in strips.iter() {
            let segments = segmenter.cut(zones, addresses, &depth);
            let rows = strip.rows();
            let mut pass = pass;
            if 4 * rows.len() < strips.row_count() {
                // The border has too few tiles to spread a fetch over.
                (pass.panels.ahead, pass.panels.ahead_depth) = (0, 0);
            }
            if let Some(zero_points) = zero_points {
                let seed = Seed {
                    zero_points,
                    input_zero,
                    signed: self.input_type() == InputType::I8,
                    pass: &pass,
                    first,
                    zones,
                    rows,
                    segments,
                    sums: bytemuck::cast_slice_mut(sums),
                    shared: bytemuck::cast_slice_mut(shared_sums),
                };
                pass.start = self.problem.cpu.run(seed);
            }
            if *has_infinities {
                let sums = bytemuck::cast_slice_mut(sums);
                self.problem.cpu.run(InfinitySeed {
                    pass: &pass,
                    strip,
                    segments,
                    sums,
                    pitch: *pitch,
                });
                pass.start = Start::Sums;
            }
            let changes_nothing = segments.is_empty()
                && matches!(pass.start, Start::Sums | Start::Apart)
                && pass.output.is_none();
            if !changes_nothing {
                pass.multiply(strip, segments, sums, *pitch);
            }
        }
    }
}

impl Runner for Gemm {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        Box::new(self.resized(problem))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.matrices.bytes()
            + self
                .weights
                .zero_points
                .as_ref()
                .map_or(0, |tables| tables.bytes())
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| (self.buffers(scratch), self.scaler(scratch)))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        self.blocking
            .split(&self.problem, batch, &self.weights.matrices, threads)
    }

    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    ) {
        let (mut buffers, copy) = self.buffers(scratch);
        let mut reader = Reader::new(input.tensor(&self.problem, self.input_type()), copy)
            .scaled_by(self.scaler(scratch));
        self.blocking.operand.clear(&self.problem, &mut reader);
        tasks.for_each(|task| self.run_task(&task, &mut reader, &mut buffers));
    }
}
