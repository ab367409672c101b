//! Winograd's minimal filtering, as Lavin and Gray applied it to convolutional networks.
//!
//! The output is cut into tiles, which are an F(m, r) along each axis. The input under each is
//! transformed, multiplied by the transformed weights position by position on the packed product,
//! and transformed back. Longer filters and strides come in [pieces](crate::exec::tiling), which
//! add to the depth of the product.

mod cost;
mod engine;
mod forward;
mod inverse;
mod pack;
mod products;
mod run;
mod scaling;
mod shared;
mod tiles;
mod verdicts;

use std::fmt;

use conv_pack::Result;

use super::accuracy::{ALLOWED_ERROR, Norms, Summing};
use super::balance::{Balance, scalings};
use super::candidate::{Candidate, Refusal};
use super::guard::{Guard, Guarded, PassCosts};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::exec::tiling::{Side, phase_taps};
use crate::kernel::scaled::Packets;
use crate::kernel::winograd::Points;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
use scaling::{MAX_GAIN, Scaling};
use tiles::Tiles;

/// The most pieces in height and width.
const MAX_PIECES: usize = 512;
/// On flat data the roundings of all channels agree, and the error falls no lower than this,
/// whatever the weights.
const LEAST_ERROR: f64 = 2.5e-6;
/// The [handicap](Candidate::handicap) of a tile that lies close between two others.
const MIDDLE_HANDICAP: f64 = 0.1;
/// What the work in floats may add beside scaled words. The guard lets it grow 16-fold in a faint
/// window.
const SCALED_FLOAT_ERROR: f64 = 2.0 * ALLOWED_ERROR;

struct TileSize {
    /// The points along the depth, and those along both the height and the width.
    points: [usize; 2],
    summing: Summing,
    is_scaled: bool,
    /// The sides of the first part's tile, from the first axis that the layer has.
    sides: Vec<Side>,
    /// Why the layer has no use for a transform.
    refusal: Option<Refusal>,
}

/// A candidate for each size of tile, way of summing and precision. A size is the points along the
/// depth, and those along both the height and the width, which are *flat*. One point means no
/// transform.
pub fn candidates(problem: &Problem) -> Vec<Box<dyn Candidate>> {
    let [deep, down, across] = problem.axes.each_ref().map(|axis| phase_taps(axis) > 1);
    let is_flat_wanted = down || across;
    // Eight points would overflow the i16 that integers work in.
    let most_points = if problem.is_integer() { 6 } else { 8 };
    let sizes = |is_wanted: bool| {
        [1, 4, 6, 8]
            .into_iter()
            .filter(move |&points| points == 1 || is_wanted && points <= most_points)
    };
    let all = sizes(deep).flat_map(|depth| sizes(is_flat_wanted).map(move |flat| [depth, flat]));
    let single_taps = Refusal::SingleTaps(problem.kernel(), problem.axes.map(|axis| axis.stride));
    let summings = &[Summing::Whole, Summing::Chunked][..if problem.is_integer() { 1 } else { 2 }];
    let candidate = |points: [usize; 2], summing: Summing, is_scaled: bool| {
        let sides = Tiles::new(problem, points, is_scaled)
            .tiling
            .along()
            .map(|along| along.side);
        let outputs = sides.map(|side| side.outputs);
        let first_used_axis = (0..2)
            .find(|&axis| outputs[axis] > 1 || (axis == 1 && problem.axes[1].output > 1))
            .unwrap_or(2);
        Box::new(TileSize {
            points,
            summing,
            is_scaled,
            sides: sides[first_used_axis..].to_vec(),
            refusal: (points == [1, 1]).then_some(single_taps),
        }) as _
    };
    // The depth may go without a transform if the height or the width has one. A layer that suits
    // no transform keeps its single candidate, to tell why.
    let all = all.filter(|&[depth, flat]| {
        if is_flat_wanted {
            flat > 1
        } else {
            depth > 1 || !deep
        }
    });
    let mut candidates = Vec::new();
    for points in all {
        for is_scaled in scalings(problem) {
            // The fast precision adds up each packet of i16 exactly.
            let summings = if is_scaled {
                &[Summing::Whole]
            } else {
                summings
            };
            candidates.extend(
                summings
                    .iter()
                    .map(|&summing| candidate(points, summing, is_scaled)),
            );
        }
    }
    candidates
}

impl fmt::Display for TileSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |number: fn(&Side) -> usize| {
            self.sides
                .iter()
                .map(|side| number(side).to_string())
                .collect::<Vec<_>>()
                .join("x")
        };
        write!(f, "winograd F({}", list(|side| side.outputs))?;
        if !self.sides.iter().map(|side| side.taps).eq([3, 3]) {
            write!(f, ", {}", list(|side| side.taps))?;
        }
        f.write_str(if self.summing == Summing::Chunked {
            ") short"
        } else {
            ")"
        })?;
        f.write_str(if self.is_scaled { " fast" } else { "" })
    }
}

impl TileSize {
    fn tiles(&self, problem: &Problem) -> Tiles {
        Tiles::new(problem, self.points, self.is_scaled)
    }

    /// The error of the work in floats, which adds a whole packet at a time.
    fn error(&self, tiles: &Tiles, norms: Norms) -> f64 {
        let terms = tiles.depth() / tiles.packets.map_or(1, Packets::words);
        norms.error(tiles.problem.cpu, tiles.gain(), terms, self.summing)
    }
}

/// How the tiles are scaled if they are, or why the weights rule that out.
fn scaling(part: &Part<'_>, tiles: &Tiles) -> Result<Result<Option<Scaling>, Refusal>> {
    let Some(packets) = tiles.packets else {
        return Ok(Ok(None));
    };
    Ok(Balance::of(part)?
        .and_then(|balance| Scaling::new(tiles, packets, balance))
        .map(Some))
}

impl Candidate for TileSize {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Winograd
    }

    fn is_scaled(&self) -> bool {
        self.is_scaled
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        self.refusal.map_or(Ok(()), Err)?;
        let tiles = self.tiles(problem);
        Refusal::LargeError.unless(!self.is_scaled || tiles.gain() <= MAX_GAIN)?;
        Refusal::Scratch(tiles.pieces * problem.channels, 4)
            .unless(tiles.pieces <= MAX_PIECES && tiles.block_tiles > 0)
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(&self.tiles(problem), self.summing, batch)
    }

    fn handicap(&self, _: &Problem) -> f64 {
        // Along a single axis, the weights for 6 points are nearly as large as those for 8.
        let points: usize = self.sides.iter().map(|side| side.points).product();
        if points == 6 { MIDDLE_HANDICAP } else { 0.0 }
    }

    fn transformed_bytes(&self, problem: &Problem) -> Option<f64> {
        Some(self.tiles(problem).weight_bytes())
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        let tiles = self.tiles(&part.problem);
        let exact = part.problem.is_integer();
        let sides = tiles
            .tiling
            .along()
            .map(|along| (Points::of(along.side.points, exact), along.side.taps));
        if exact {
            let growths = sides.map(|(points, taps)| points.growth(taps));
            let input_growth: f64 = growths.iter().map(|growth| growth.inputs).product();
            let weight_growth: f64 = growths.iter().map(|growth| growth.weights).product();
            let limit = engine::transforms(&tiles).division.exact_below() as f64;
            let sums_fit = part
                .filters
                .magnitudes()?
                .sums
                .iter()
                .all(|[up, down]| 255.0 * up.max(*down) < limit);
            return Ok(Refusal::InexactSums
                .unless(255.0 * input_growth.max(weight_growth) <= i16::MAX.into() && sums_fit)
                .err());
        }
        if self.is_scaled {
            let keeps_bound = |norms: Norms| {
                Refusal::LargeError.unless(self.error(&tiles, norms) <= SCALED_FLOAT_ERROR)
            };
            return Ok(Norms::of(part)?
                .and_then(keeps_bound)
                .and(scaling(part, &tiles)?)
                .err());
        }
        // With short sums, the smallest tiles err no more than plain sums do.
        let is_safe =
            self.summing == Summing::Chunked && self.points.iter().product::<usize>() == 4;
        let keeps_bound = |norms: Norms| {
            Refusal::LargeError.unless(is_safe || self.error(&tiles, norms) <= ALLOWED_ERROR)
        };
        Ok(Norms::of(part)?.and_then(keeps_bound).err())
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        let tiles = self.tiles(&part.problem);
        let norms = if part.problem.is_integer() {
            None
        } else {
            Norms::of(part)?.ok()
        };
        let error = norms.map(|norms| self.error(&tiles, norms).max(LEAST_ERROR));
        // A tile's products, against those of one output by plain sums.
        let spared =
            (tiles.positions() * tiles.tiling.pieces()) as f64 / part.problem.taps() as f64;
        let costs = PassCosts {
            spared,
            further: None,
            may_be_wide: false,
            stretch: 0.0,
            waste: 0.0,
        };
        let guarded = |error: f64| Guarded {
            tiling: tiles.tiling,
            error,
            costs,
            has_filters_in_lanes: true,
        };
        let guard = error
            .map(|error| Guard::new(part, guarded(error)))
            .transpose()?;
        let scaling = scaling(part, &tiles)?.expect("the weights had no objection");
        Ok(Box::new(engine::Winograd::new(
            part,
            tiles,
            self.summing,
            guard,
            scaling,
        )?))
    }
}
