//! Overlap-save convolution for large filters, along one to three axes.
//!
//! A block of tiles goes through three stages. First every line is transformed. Then, for one column of frequencies at
//! a time and so within the cache, come the transform down the column, a product for each frequency, and the inverse.
//! Last, the lines that hold outputs are transformed back. Strides, and filters longer than a tile, come in
//! [pieces](crate::exec::tiling), which are more channels. Integers go through it in f64, and come out [exact].

mod block;
mod cost;
mod exact;
mod lines;
mod outputs;
mod pack;
mod pass;
mod products;
mod run;
mod shared;
mod sizes;
mod subjects;
mod tiles;
mod transform;
mod wide;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;

use conv_pack::Result;
use conv_pack::cpu::Counts;

use super::accuracy::{ALLOWED_ERROR, Norms, SHORT_SUM, Summing};
use super::candidate::{Candidate, Refusal};
use super::guard::{Guard, Guarded};
use crate::exec::schedule::Runner;
use crate::exec::tiling::phase_taps;
use crate::layer::algorithm::Algorithm;
use crate::layer::check::Part;
use crate::layer::problem::Problem;
use block::OverlapSave;
use exact::widened;
use sizes::{Grid, Size, sizes};
use tiles::{InLanes, Tiles, block_bytes, phases};
use wide::Wide;

/// Under a filter of more taps than this, the transformed weights may be this many times as large as the originals.
const MANY_TAPS: usize = 4096;
const WEIGHT_GROWTH: usize = 32;
/// An FFT spreads the errors of its products evenly, but their largest is several times their mean.
const ERROR_GAIN: f64 = 2.0;
/// The guard allows for the many passes of a large tile too, and for the error on flat data, which no weights lower.
const GUARDED_GAIN: f64 = 8.0;
const LEAST_ERROR: f64 = 7e-7;
/// The usual tiles have sides that are powers of two, and equal where the filter's are. These are the
/// [handicaps](Candidate::handicap) of a tile that lacks the one or the other. With more axes than one, the powers of two lie
/// much further apart, and so the first has less.
const BETWEEN_HANDICAP: [f64; 2] = [0.2, 0.08];
const OBLONG_HANDICAP: f64 = 0.5;
/// With this few pairs of a channel and a filter, packing takes no longer than transforming a tile or two of the input.
const FEW_SPECTRA: usize = 4;

struct TileSize {
    points: [usize; 3],
    in_lanes: InLanes,
    /// That of the layer's first problem.
    grid: Grid,
    /// Those of the first problem that it was asked about. There are many sizes, and each is asked several times.
    tiles: OnceCell<Box<Tiles>>,
}

pub fn candidates(problem: &Problem) -> Vec<Box<dyn Candidate>> {
    let problem = &widened(problem);
    let Problem { groups, channels, filters, axes, .. } = *problem;
    let is_narrow = channels <= SHORT_SUM && channels.min(filters) < problem.cpu.lanes;
    let has_phases = is_narrow && problem.axes.iter().any(|axis| phase_taps(axis) > 1);
    let ways = [
        (InLanes::Channels, channels.max(filters) > 2 || !is_narrow),
        (InLanes::Groups, groups > 2 && (channels, filters) == (1, 1)),
        (InLanes::Tiles, is_narrow),
        (InLanes::Phases, has_phases),
    ];
    let mut candidates: Vec<Box<dyn Candidate>> = Vec::new();
    for (in_lanes, _) in ways.into_iter().filter(|way| way.1) {
        let along = |axis: usize| match in_lanes {
            InLanes::Phases if axis == 2 && phase_taps(&axes[2]) == 1 => vec![Size::new(&axes[2], 2 * phases(problem))],
            InLanes::Phases if axis == 2 => sizes(&axes, axis, 2 * phases(problem), true),
            _ => sizes(&axes, axis, 1, in_lanes != InLanes::Tiles),
        };
        let [depths, heights, widths] = &[0, 1, 2].map(along);
        let planes = depths.iter().flat_map(|depth| heights.iter().map(move |height| [depth, height]));
        for sizes in planes.flat_map(|[depth, height]| widths.iter().map(move |width| [depth, height, width])) {
            let points = sizes.map(|size| size.points);
            candidates.push(Box::new(TileSize { points, in_lanes, grid: Grid::of(sizes), tiles: OnceCell::new() }));
        }
    }
    candidates
}

impl fmt::Display for TileSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.points.iter().skip_while(|&&points| points == 1).map(usize::to_string).collect();
        write!(f, "fft {}{}", sizes.join("x"), ["", " groups", " tiles", " phases"][self.in_lanes as usize])
    }
}

impl TileSize {
    fn tiles(&self, problem: &Problem) -> Cow<'_, Tiles> {
        let problem = &widened(problem);
        let new = || Tiles::new(problem, self.points, self.in_lanes);
        let first = self.tiles.get_or_init(|| Box::new(new()));
        if first.problem == *problem { Cow::Borrowed(first) } else { Cow::Owned(new()) }
    }
}

impl Candidate for TileSize {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Fft
    }

    fn check(&self, problem: &Problem) -> Result<(), Refusal> {
        let problem = &widened(problem);
        Refusal::OtherVariant.unless(self.in_lanes != InLanes::Groups || problem.filters == 1)?;
        let points = self.points.into_iter().fold(problem.cpu.word_bytes, usize::saturating_mul);
        let fits = points <= block_bytes(problem) && self.tiles(problem).block_units > 0;
        Refusal::Scratch(problem.channels, (block_bytes(problem) >> 20) + 2).unless(fits)?;
        // Without a transform along the width, there has to be one along another axis.
        Refusal::OtherVariant.unless(self.in_lanes != InLanes::Phases || self.tiles(problem).frequencies() > 1)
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
        BETWEEN_HANDICAP[usize::from(!is_signal)] * f64::from(is_between) + OBLONG_HANDICAP * f64::from(is_oblong)
    }

    fn transformed_bytes(&self, problem: &Problem) -> Option<f64> {
        Some(self.tiles(problem).weight_bytes())
    }

    fn allowed_bytes(&self, problem: &Problem) -> f64 {
        let Problem { groups, channels, filters, cpu, .. } = widened(problem);
        let growth = if problem.taps() > MANY_TAPS { WEIGHT_GROWTH * cpu.word_bytes } else { 0 };
        growth as f64 * (groups * channels * filters * problem.taps()) as f64
    }

    fn objection(&self, part: &Part<'_>) -> Result<Option<Refusal>> {
        if part.problem.is_integer() {
            let error = exact::largest_error(&self.tiles(&part.problem), &*part.filters.magnitudes()?);
            return Ok(Refusal::InexactSums.unless(error < 0.5).err());
        }
        Ok(Norms::of(part)?.err())
    }

    fn prepare(&self, part: &Part<'_>) -> Result<Box<dyn Runner>> {
        let tiles = *self.tiles(&part.problem);
        if part.problem.is_integer() {
            return Ok(Box::new(OverlapSave::<f64>::new(part, tiles, Summing::Whole, None, None)?));
        }
        let sources = tiles.round_pieces * part.problem.channels;
        let terms = if tiles.mixes_lanes() { tiles.width + sources } else { 2 * sources };
        let norms = Norms::of(part)?.unwrap_or_default();
        let error = |gain: f64, summing: Summing| norms.error(part.problem.cpu, gain, terms, summing);
        let summing = if error(ERROR_GAIN, Summing::Whole) <= ALLOWED_ERROR { Summing::Whole } else { Summing::Short };
        let wide = Wide::new(part, &tiles)?;
        let guarded = Guarded {
            tiling: tiles.tiling,
            error: LEAST_ERROR + error(GUARDED_GAIN, summing),
            costs: cost::pass_costs(&self.tiles(&part.problem.for_deciding()), wide.is_some()),
            has_filters_in_lanes: self.in_lanes == InLanes::Channels,
        };
        let guard = Some(Guard::new(part, guarded)?);
        Ok(match part.problem.cpu.has_doubles() {
            true => Box::new(OverlapSave::<f64>::new(part, tiles, summing, guard, wide)?),
            false => Box::new(OverlapSave::<f32>::new(part, tiles, summing, guard, wide)?),
        })
    }
}
