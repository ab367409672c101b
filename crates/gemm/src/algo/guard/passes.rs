//! Which outputs of a tile each pass serves, and which are left to plain sums.
//!
//! Each further pass starts from the loudest window that is left. As many are taken as make the tile cheapest, so a tile never
//! costs much more than plain sums for all its outputs would. Costs are counted in such outputs.

use bytemuck::Zeroable;
use conv_pack::cpu::Cpu;

use super::labels::{GAP, INFINITE, MAX_PASSES, PLAIN, Verdict, ZERO};
use super::vectorized::vectorized;
use crate::kernel::levels::{Level, Scale};

/// A wide pass serves windows that lie this many octaves further below its largest input.
const WIDE_OCTAVES: Level = 28;
/// A wide pass takes as long as this many others.
const WIDE_COST: f64 = 2.2;

/// What the passes over a tile cost, in outputs by plain sums.
#[derive(Clone, Copy, Debug)]
pub struct PassCosts {
    /// What is saved if no output is taken from the first pass.
    pub spared: f64,
    /// A further pass. `None` for a transform that cannot leave inputs out, and so lets in those that are not finite too.
    pub further: Option<f64>,
    /// Whether further passes may be *wide*: in f64, for a layer in f32.
    pub may_be_wide: bool,
}

/// The rules by which the outputs of a tile are labelled.
#[derive(Clone, Copy, Debug)]
pub struct Passes {
    pub cpu: Cpu,
    pub scale: Scale,
    /// How far a loud input may lie below the largest.
    pub ratio: Level,
    pub costs: PassCosts,
    /// Whether plain sums are computed in whole boxes, so that part of a tile costs more than its share.
    pub sums_boxes: bool,
}

/// The windows that are not all zeros, but lie below a level.
#[derive(Clone, Copy)]
struct Below {
    floor: Level,
    count: usize,
    /// The highest level among them.
    top: Level,
}

impl Passes {
    fn below(&self, windows: &[Level], floor: Level) -> Below {
        vectorized(
            self.cpu,
            #[inline(always)]
            || {
                let mut below = Below { floor, count: 0, top: 0 };
                // Counts of 16 bits fill the vectors as the levels do.
                for windows in windows.chunks(u16::MAX.into()) {
                    let (count, top) = windows.iter().fold((0_u16, 0), |(count, top), &window| {
                        let is_below = window.wrapping_sub(1) < floor - 1;
                        (count + u16::from(is_below), top.max(if is_below { window } else { 0 }))
                    });
                    below = Below { floor, count: below.count + usize::from(count), top: below.top.max(top) };
                }
                below
            },
        )
    }

    /// What is left by a pass that lets in all up to `top`, and serves the windows within `ratio` of that.
    fn left_by(&self, windows: &[Level], top: Level, ratio: Level) -> Below {
        self.below(windows, top.saturating_sub(ratio).max(1))
    }

    fn plain_cost(&self, count: usize, windows: &[Level]) -> f64 {
        let count = count as f64;
        if self.sums_boxes { count * (2.0 - count / windows.len() as f64) } else { count }
    }

    /// Lists the further passes in the verdict, and gives the lowest level that each serves.
    fn choose_further(&self, windows: &[Level], mut left: Below, verdict: &mut Verdict) -> [Level; MAX_PASSES] {
        let mut floors = [0; MAX_PASSES];
        let Some(pass_cost) = self.costs.further else { return floors };
        let mut least = self.plain_cost(left.count, windows);
        let mut spent = 0.0;
        for (pass, floor) in floors.iter_mut().enumerate() {
            if spent + pass_cost >= least {
                break;
            }
            // The lowest bit of a level stands for all later bits, so a bound can only follow an odd one.
            let top = left.top | 1;
            let narrow = self.left_by(windows, top, self.ratio);
            let wide = (self.costs.may_be_wide && narrow.count > 0)
                .then(|| self.left_by(windows, top, self.ratio + WIDE_OCTAVES * self.scale.octave));
            // A narrow pass that serves few is worth more only if it is the last.
            let is_last = self.plain_cost(narrow.count, windows) < (WIDE_COST - 1.0) * pass_cost;
            let served = |after: Below| (left.count - after.count) as f64;
            let wide = wide.filter(|&wide| !is_last && served(wide) > WIDE_COST * served(narrow));
            left = wide.unwrap_or(narrow);
            spent += if wide.is_some() { WIDE_COST * pass_cost } else { pass_cost };
            *floor = left.floor;
            verdict.tops[pass] = top;
            verdict.are_wide[pass] = wide.is_some().into();
            let cost = spent + self.plain_cost(left.count, windows);
            if cost < least {
                least = cost;
                verdict.passes = pass as Level + 1;
                verdict.has_plain = (left.count > 0).into();
            }
        }
        floors
    }

    /// Labels the outputs whose windows have these levels. `first_top` is the highest level that the first pass has let
    /// in, if its results are of any use.
    pub fn label(&self, windows: &[Level], first_top: Option<Level>, labels: &mut [u8]) -> Verdict {
        let infinite = self.scale.infinite;
        let finite = self.below(windows, infinite);
        let mut left = first_top.map_or(finite, |top| self.left_by(windows, top, self.ratio));
        let mut verdict = Verdict { has_plain: (left.count > 0).into(), ..Verdict::zeroed() };
        let floors = self.choose_further(windows, left, &mut verdict);

        // A tile that a probe could have cleared must keep its first pass.
        let is_ordinary = left.count == 0 && finite.count == windows.len();
        let first_saves = self.plain_cost(finite.count, windows) - self.plain_cost(left.count, windows);
        if verdict.passes == 0 && !is_ordinary && first_saves < self.costs.spared {
            left = finite;
            verdict.has_plain = (left.count > 0).into();
        }
        verdict.skips_first = (left.count == finite.count).into();

        let floor = left.floor;
        let infinite_label = if self.costs.further.is_some() { INFINITE } else { PLAIN };
        let [has_patches, has_infinite] = vectorized(
            self.cpu,
            #[inline(always)]
            || {
                let mut found = [false; 2];
                for (label, &window) in labels.iter_mut().zip(windows) {
                    let patch = if window == 0 { ZERO } else { GAP };
                    let is_patched = (window == 0) | (window > infinite);
                    let other = if window == infinite { infinite_label } else { PLAIN * u8::from(window < floor) };
                    *label = if is_patched { patch } else { other };
                    found = [found[0] | is_patched, found[1] | (window == infinite)];
                }
                found
            },
        );
        verdict.has_patches = has_patches.into();
        verdict.has_infinite = (has_infinite && infinite_label == INFINITE).into();
        verdict.has_plain |= Level::from(has_infinite && infinite_label == PLAIN);

        let mut ceiling = floor;
        for (pass, &floor) in (1..).zip(&floors[..verdict.passes.into()]) {
            vectorized(
                self.cpu,
                #[inline(always)]
                || {
                    for (label, &window) in labels.iter_mut().zip(windows) {
                        *label = if window.wrapping_sub(floor) < ceiling - floor { pass } else { *label };
                    }
                },
            );
            ceiling = floor;
        }
        verdict
    }
}
