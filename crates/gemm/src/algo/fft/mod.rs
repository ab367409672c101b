//! Overlap-save convolution for large filters, along one to three axes.
//!
//! A block of tiles goes through three stages. First every line is transformed. Then, for one
//! column of frequencies at a time and so within the cache, come the transform down the column, a
//! product for each frequency, and the inverse. Last, the lines that hold outputs are transformed
//! back. Strides, and filters longer than a tile, come in [pieces](crate::exec::tiling), which are
//! more channels. Integers go through it in f64, and come out [exact]. What the lanes hold is up to
//! a [variant].

mod block;
mod blocking;
mod cost;
mod exact;
mod layout;
mod lines;
mod outputs;
mod pack;
mod packer;
mod pass;
mod products;
mod run;
mod shared;
mod sizes;
mod subjects;
mod tiles;
mod transform;
mod variant;
mod variants;
mod wide;
mod work;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;

use conv_pack::Result;

use super::accuracy::{ALLOWED_ERROR, Norms, Summing};
use super::candidate::{Candidate, Refusal};
use super::guard::{Guard, Guarded};
use crate::algo::counts::Counts;
use crate::exec::schedule::Runner;
use crate::exec::tiling::phase_taps;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
use block::OverlapSave;
use exact::widened;
use sizes::Grid;
use tiles::{InLanes, Tiles, block_bytes};
use variant::Variant;
use wide::Wide;

/// Under a filter of more taps than this, the transformed weights may be this many times as large
/// as the originals.
const MANY_TAPS: usize = 4096;
const WEIGHT_GROWTH: usize = 32;
/// An FFT spreads the errors of its products evenly, but their largest is several times their mean.
const ERROR_GAIN: f64 = 2.0;
/// The guard allows for the many passes of a large tile too, and for the error on flat data, which
/// no weights lower.
const GUARDED_GAIN: f64 = 8.0;
const LEAST_ERROR: f64 = 7e-7;
/// The [handicap](Candidate::handicap) of a signal's tile whose length is no power of two.
const SIGNAL_BETWEEN_HANDICAP: f64 = 0.2;
/// With more axes than one, the powers of two lie much further apart, so a tile between them has a
/// smaller handicap.
const BETWEEN_HANDICAP: f64 = 0.08;
/// The handicap of a tile whose sides differ where the filter's are equal.
const OBLONG_HANDICAP: f64 = 0.5;
/// With this few pairs of a channel and a filter, packing takes no longer than transforming a tile
/// or two of the input.
const FEW_SPECTRA: usize = 4;

struct TileSize {
    points: [usize; 3],
    in_lanes: InLanes,
    /// The grid of the layer's first problem.
    grid: Grid,
    /// The tiles of the first problem that it was asked about. There are many sizes, and each is
    /// asked several times.
    tiles: OnceCell<Box<Tiles>>,
}

pub fn candidates(problem: &Problem) -> Vec<Box<dyn Candidate>> {
    let problem = &widened(problem);
    let mut candidates: Vec<Box<dyn Candidate>> = Vec::new();
    for in_lanes in InLanes::ALL
        .into_iter()
        .filter(|in_lanes| in_lanes.suits(problem))
    {
        let [depths, heights, widths] = &[0, 1, 2].map(|axis| in_lanes.sizes(problem, axis));
        let planes = depths
            .iter()
            .flat_map(|depth| heights.iter().map(move |height| [depth, height]));
        for sizes in planes
            .flat_map(|[depth, height]| widths.iter().map(move |width| [depth, height, width]))
        {
            let points = sizes.map(|size| size.points);
            candidates.push(Box::new(TileSize {
                points,
                in_lanes,
                grid: Grid::of(sizes),
                tiles: OnceCell::new(),
            }));
        }
    }
    candidates
}

impl fmt::Display for TileSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self
            .points
            .iter()
            .skip_while(|&&points| points == 1)
            .map(usize::to_string)
            .collect();
        write!(f, "fft {}{}", sizes.join("x"), self.in_lanes.suffix())
    }
}

impl TileSize {
    fn tiles(&self, problem: &Problem) -> Cow<'_, Tiles> {
        let problem = &widened(problem);
        let new = || Tiles::new(problem, self.points, self.in_lanes);
        let first = self.tiles.get_or_init(|| Box::new(new()));
        if first.problem == *problem {
            Cow::Borrowed(first)
        } else {
            Cow::Owned(new())
        }
    }
}

impl Candidate for TileSize {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Fft
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let problem = &widened(problem);
        let points = self
            .points
            .into_iter()
            .fold(problem.cpu.word_bytes, usize::saturating_mul);
        let fits = points <= block_bytes(problem) && self.tiles(problem).block_units > 0;
        Refusal::Scratch(problem.channels, (block_bytes(problem) >> 20) + 2).unless(fits)?;
        Refusal::OtherVariant.unless(self.in_lanes.can_do(&self.tiles(problem)))
    }

    fn counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::counts(&self.tiles(problem), batch)
    }

    fn least_counts(&self, problem: &Problem, batch: usize) -> Counts {
        cost::least_counts(&widened(problem), self.in_lanes, self.grid, batch)
    }

    fn handicap(&self, problem: &Problem) -> f64 {
        if problem.groups * problem.channels * problem.filters <= FEW_SPECTRA {
            return 0.0;
        }
        let taps = problem.axes.each_ref().map(phase_taps);
        let differ = |[a, b]: [usize; 2]| taps[a] == taps[b] && self.points[a] != self.points[b];
        let is_oblong = [[0, 1], [0, 2], [1, 2]].into_iter().any(differ);
        let is_between = !self.points.into_iter().all(usize::is_power_of_two);
        let is_signal = self.points[..2] == [1, 1];
        let between = if is_signal {
            SIGNAL_BETWEEN_HANDICAP
        } else {
            BETWEEN_HANDICAP
        };
        between * f64::from(is_between) + OBLONG_HANDICAP * f64::from(is_oblong)
    }

    fn transformed_bytes(&self, problem: &Problem) -> Option<f64> {
        Some(self.tiles(problem).weight_bytes())
    }

    fn allowed_bytes(&self, problem: &Problem) -> f64 {
        let Problem {
            groups,
            channels,
            filters,
            cpu,
            ..
        } = widened(problem);
        let growth = if problem.taps() > MANY_TAPS {
            WEIGHT_GROWTH * cpu.word_bytes
        } else {
            0
        };
        growth as f64 * (groups * channels * filters * problem.taps()) as f64
    }

    fn exact_products(&self, problem: &Problem) -> f64 {
        exact::largest_product(&self.tiles(problem))
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        if part.problem.is_integer() {
            let is_exact =
                exact::is_exact_on_bytes(&self.tiles(&part.problem), &*part.filters.magnitudes()?);
            return Ok(Refusal::InexactSums.unless(is_exact).err());
        }
        Ok(Norms::of(part)?.err())
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        let tiles = *self.tiles(&part.problem);
        if part.problem.is_integer() {
            return Ok(Box::new(OverlapSave::<f64>::new(
                part,
                tiles,
                Summing::Whole,
                None,
                None,
            )?));
        }
        let sources = tiles.round_pieces * part.problem.channels;
        let terms = if tiles.filling.mixes_lanes {
            tiles.filling.width + sources
        } else {
            2 * sources
        };
        let norms = Norms::of(part)?.unwrap_or_default();
        let error =
            |gain: f64, summing: Summing| norms.error(part.problem.cpu, gain, terms, summing);
        let summing = if error(ERROR_GAIN, Summing::Whole) <= ALLOWED_ERROR {
            Summing::Whole
        } else {
            Summing::Chunked
        };
        let wide = Wide::new(part, &tiles)?;
        let guarded = Guarded {
            tiling: tiles.tiling,
            error: LEAST_ERROR + error(GUARDED_GAIN, summing),
            costs: cost::pass_costs(&self.tiles(&part.problem.for_deciding()), wide.is_some()),
            has_filters_in_lanes: tiles.filling.has_matrices,
        };
        let guard = Some(Guard::new(part, guarded)?);
        Ok(match part.problem.cpu.has_doubles() {
            true => Box::new(OverlapSave::<f64>::new(part, tiles, summing, guard, wide)?),
            false => Box::new(OverlapSave::<f32>::new(part, tiles, summing, guard, wide)?),
        })
    }
}
