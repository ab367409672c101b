//! Keeps each output of a transform within the error bound of its own window.
//!
//! A transform spreads the rounding of its largest input over the whole tile. An output can bear
//! that if its window holds an input within a fixed ratio of that one, which is then called *loud*.
//!
//! 1. The transform's kernels measure the largest input as they go.
//! 2. A *probe* looks for a loud input in each window. One serves many windows, so ordinary data
//!    costs a few loads.
//! 3. If that fails, a *survey* finds the largest input of each window, and gives each output a
//!    label: the pass that it is taken from, a window of zeros, a gap, an infinity, or plain sums.
//! 4. Each further *pass* transforms the tile again, without the inputs that are larger than all
//!    that its own outputs' windows hold.
//! 5. The outputs that are not worth another pass get plain sums.
//!
//! A probe succeeds only where the survey would take all outputs from the first pass. So what
//! happens to a tile follows from its own inputs, and from neither the block, nor the threads, nor
//! the batch.

mod buffers;
mod infinities;
mod labels;
mod passes;
mod plain;
mod probe;
mod product;
mod sliding;
mod survey;

use std::ops::Range;
use std::sync::Arc;

use conv_pack::{Result, Tensor};

use super::accuracy::ALLOWED_ERROR;
use super::pixels::{PieceWeights, PixelBuffers, Pixels};
use crate::exec::output::Output;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::{TileRun, Tiling};
use crate::kernel::levels::{Level, Scale, level};
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::originals::Originals;
use crate::layer::problem::Problem;
use buffers::SurveyBuffers;
pub use buffers::survey_bytes;
use infinities::Infinities;
pub use labels::{Labels, Verdict};
pub use passes::PassCosts;
use passes::Passes;
pub use product::{MAX_BOXES, PlainBox, PlainJob, PlainProduct, ProductBuffers, WINDOW_BYTES};

/// What the transforms may add to an output's error, over `max|x| * sum|w|` with the maximum over
/// its own window.
const WINDOW_ERROR: f64 = 1e-4;
/// Two magnitudes may be this many times as far apart as their levels tell.
const COARSENESS: f64 = 1.25;

/// What a transform tells its guard.
pub struct Guarded {
    pub tiling: Tiling,
    /// The most that the transform errs by, over `max|x| * sum|w|`.
    pub error: f64,
    pub costs: PassCosts,
    /// Whether the transform's lanes hold filters. The lanes of plain sums then do too.
    pub has_filters_in_lanes: bool,
}

/// Some filters of one group of a tile.
pub struct Subject<'a> {
    pub tensor: &'a Tensor<'a>,
    pub tile: &'a TileRun,
    pub output: Output<'a>,
    pub group: usize,
    pub filters: Range<usize>,
    pub cancel: &'a Cancel,
}

#[derive(Debug)]
enum PlainSums {
    Product(Box<PlainProduct>),
    Pixels(Box<Pixels>),
}

#[derive(Debug)]
pub struct Guard {
    tiling: Tiling,
    problem: Problem,
    pass_rules: Passes,
    plain: PlainSums,
    originals: Arc<Originals>,
}

enum PlainBuffers<'a> {
    Product(ProductBuffers<'a>),
    Pixels(PixelBuffers<'a>),
}

pub struct GuardBuffers<'a> {
    survey: SurveyBuffers<'a>,
    plain: PlainBuffers<'a>,
}

impl Guard {
    pub fn new(
        part: &Part<'_>,
        Guarded {
            tiling,
            error,
            costs,
            has_filters_in_lanes,
        }: Guarded,
    ) -> Result<Guard> {
        let problem = part.problem;
        let plain = match has_filters_in_lanes {
            true => PlainSums::Product(PlainProduct::new(part, &tiling)?.into()),
            false => PlainSums::Pixels(
                Pixels::for_tiles(&problem, PieceWeights::of(part)?, &tiling).into(),
            ),
        };
        let scale = Scale::of(problem.cpu.has_doubles());
        let ratio = WINDOW_ERROR / COARSENESS / error.min(ALLOWED_ERROR);
        let ratio = if problem.cpu.has_doubles() {
            level(ratio)
        } else {
            level(ratio as f32)
        } - scale.one;
        let passes = Passes {
            cpu: problem.cpu,
            scale,
            ratio,
            costs,
        };
        Ok(Guard {
            tiling,
            problem,
            pass_rules: passes,
            plain,
            originals: part.filters.originals.clone(),
        })
    }

    /// This guard for a [cropped](Problem::cropped) problem, with the same weights and tile sides.
    pub fn moved(&self, problem: &Problem) -> Guard {
        let tiling = Tiling::new(&problem.axes, self.tiling.sides());
        let plain = match &self.plain {
            PlainSums::Product(product) => PlainSums::Product(product.moved(problem).into()),
            // With fewer interleaved signals, only the weights still serve.
            PlainSums::Pixels(pixels) => PlainSums::Pixels(
                pixels
                    .with_problem(problem)
                    .unwrap_or_else(|weights| Pixels::for_tiles(problem, weights, &tiling))
                    .into(),
            ),
        };
        Guard {
            tiling,
            problem: *problem,
            pass_rules: self.pass_rules,
            plain,
            originals: self.originals.clone(),
        }
    }

    pub fn buffers<'a>(&self, scratch: &mut Scratch<'a>) -> GuardBuffers<'a> {
        let plain = match &self.plain {
            PlainSums::Product(product) => PlainBuffers::Product(product.buffers(scratch)),
            PlainSums::Pixels(pixels) => PlainBuffers::Pixels(pixels.buffers(scratch)),
        };
        GuardBuffers {
            survey: SurveyBuffers::new(&self.tiling, scratch),
            plain,
        }
    }

    /// The plain sums of a transform with filters in its lanes, for one that finishes them together
    /// with its own.
    pub fn product<'a, 'b>(
        &self,
        buffers: &'a mut GuardBuffers<'b>,
    ) -> Option<(&PlainProduct, &'a mut ProductBuffers<'b>)> {
        match (&self.plain, &mut buffers.plain) {
            (PlainSums::Product(product), PlainBuffers::Product(buffers)) => {
                Some((product, buffers))
            }
            _ => None,
        }
    }

    /// The level that a tile's largest input must count as, so that no window whose inputs are all
    /// below `need` is loud.
    pub fn level_that_demands(&self, need: f32) -> Level {
        if need == 0.0 {
            0
        } else {
            level(need).saturating_add(self.pass_rules.ratio)
        }
    }

    fn infinities<'a>(
        &'a self,
        tensor: &'a Tensor<'a>,
        tile: &'a TileRun,
        group: usize,
    ) -> Infinities<'a> {
        Infinities {
            problem: &self.problem,
            tiling: &self.tiling,
            originals: &self.originals,
            tensor,
            tile,
            group,
        }
    }

    fn channels(&self, group: usize) -> Range<usize> {
        group * self.problem.channels..(group + 1) * self.problem.channels
    }
}
