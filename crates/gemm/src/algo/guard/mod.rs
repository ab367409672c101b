//! Keeps each output of a transform within the error bound of its own window.
//!
//! A transform spreads the rounding of its largest input over the whole tile. An output can bear that if its window holds
//! an input within a fixed ratio of that one, which is then called *loud*.
//!
//! 1. The transform's kernels measure the largest input as they go.
//! 2. A *probe* looks for a loud input in each window. One serves many windows, so ordinary data costs a few loads.
//! 3. If that fails, a *survey* finds the largest input of each window, and gives each output a label: the pass that it
//!    is taken from, a window of zeros, a gap, or plain sums.
//! 4. Each further *pass* transforms the tile again, without the inputs that are larger than all that its own outputs'
//!    windows hold.
//!
//! A probe succeeds only where the survey would take all outputs from the first pass. So what happens to a tile follows
//! from its own inputs, and from neither the block, nor the threads, nor the batch.

mod buffers;
mod labels;
mod probe;
mod survey;

use std::ops::Range;

use conv_pack::{Result, Tensor};

use super::accuracy::ALLOWED_ERROR;
use super::pixels::{BLOCK_FILTERS, PieceWeights, PixelBuffers, Pixels};
use crate::exec::output::Output;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::{TileRun, Tiling};
use crate::kernel::levels::{Level, Scale, level};
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
use buffers::SurveyBuffers;
pub use buffers::survey_bytes;
pub use labels::{Labels, PLAIN, Verdict};

/// What the transforms may add to an output's error, over `max|x| * sum|w|` with the maximum over its own window.
const WINDOW_ERROR: f64 = 1e-4;
/// Two magnitudes may be this many times as far apart as their levels tell.
const COARSENESS: f64 = 1.25;

#[derive(Debug)]
pub struct Guard {
    tiling: Tiling,
    problem: Problem,
    scale: Scale,
    /// How far a loud input may lie below the largest.
    ratio: Level,
    /// The most tiles of a run.
    tiles: usize,
    pixels: Pixels,
}

pub struct GuardBuffers<'a> {
    survey: SurveyBuffers<'a>,
    pixels: PixelBuffers<'a>,
}

impl Guard {
    /// For runs of at most `tiles` tiles, which err by at most `error` times `max|x| * sum|w|`.
    pub fn new(part: &Part<'_>, tiling: Tiling, tiles: usize, error: f64) -> Result<Guard> {
        let pixels = Pixels::for_tiles(&part.problem, PieceWeights::of(part)?, &tiling, tiles);
        let scale = Scale::of(part.problem.cpu.has_doubles());
        let ratio = WINDOW_ERROR / COARSENESS / error.min(ALLOWED_ERROR);
        let ratio = if part.problem.cpu.has_doubles() { level(ratio) } else { level(ratio as f32) } - scale.one;
        Ok(Guard { tiling, problem: part.problem, scale, ratio, tiles, pixels })
    }

    pub fn moved(&self, problem: &Problem) -> Guard {
        let tiling = Tiling::new(&problem.axes, self.tiling.sides());
        let pixels = self
            .pixels
            .with_problem(problem)
            .unwrap_or_else(|weights| Pixels::for_tiles(problem, weights, &tiling, self.tiles));
        Guard { tiling, problem: *problem, pixels, ..*self }
    }

    pub fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> GuardBuffers<'a> {
        GuardBuffers { survey: SurveyBuffers::new(&self.tiling, scratch), pixels: self.pixels.buffers(scratch) }
    }

    /// The level at which a tile's largest input would let no window pass that has less than `need`.
    pub fn level_that_demands(&self, need: f32) -> Level {
        if need == 0.0 { 0 } else { level(need).saturating_add(self.ratio) }
    }

    fn channels(&self, group: usize) -> Range<usize> {
        group * self.problem.channels..(group + 1) * self.problem.channels
    }

    /// Computes the output of some tiles by plain sums, for some filters of a group.
    pub fn sum_plainly(
        &self,
        tensor: &Tensor<'_>,
        (run, output): (&TileRun, Output<'_>),
        (group, filters): (usize, Range<usize>),
        buffers: &mut GuardBuffers<'_>,
        cancel: &Cancel,
    ) {
        let extent = self.pixels.extent();
        let cuts = |count: usize, longest: usize| {
            (0..count).step_by(longest).map(move |first| first..count.min(first + longest))
        };
        let [depth, height, width] = run.outputs.map(|span| span.count);
        for (z, y) in cuts(depth, 1).flat_map(|z| cuts(height, extent[2]).map(move |y| (z.clone(), y))) {
            for x in cuts(width, extent[3]) {
                let start = [0, 1, 2].map(|axis| run.outputs[axis].at([z.start, y.start, x.start][axis]) as usize);
                let output = output.along(0, z.clone()).along(1, y.clone()).along(2, x);
                for own in cuts(filters.len(), BLOCK_FILTERS) {
                    let filters = filters.start + own.start..filters.start + own.end;
                    self.pixels.convolve(
                        tensor,
                        (run.image, start),
                        (group, filters),
                        output.columns(own),
                        &mut buffers.pixels,
                        cancel,
                    );
                }
            }
        }
    }
}
