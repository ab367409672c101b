//! Which outputs of a tile each pass serves, and which are left to plain sums.
//!
//! Each further pass starts from the loudest window that is left. As many are taken as make the
//! tile cheapest, so a tile never costs much more than plain sums for all its outputs would. Costs
//! are counted in such outputs.

use std::ops::Range;

use bytemuck::Zeroable;
use conv_pack::cpu::Cpu;

use super::labels::{GAP, INFINITE, MAX_PASSES, PLAIN, Verdict, ZERO};
use crate::kernel::levels::{Level, Scale};

/// A wide pass serves windows that lie this many octaves further below its largest input.
const WIDE_OCTAVES: Level = 28;
/// A wide pass takes as long as this many others.
const WIDE_COST: f64 = 2.2;

/// What the work on a tile costs, in outputs by plain sums.
#[derive(Clone, Copy, Debug)]
pub struct PassCosts {
    /// What is saved if no output is taken from the first pass.
    pub spared: f64,
    /// A further pass. `None` for a transform that cannot leave inputs out, and so lets in those
    /// that are not finite too.
    pub further: Option<f64>,
    /// Whether further passes may be *wide*: in f64, for a layer in f32.
    pub may_be_wide: bool,
    /// Finishing a *stretch* of neighbouring outputs apart from the others.
    pub stretch: f64,
    /// The outputs around a stretch that plain sums compute and drop.
    pub waste: f64,
}

/// The rules by which the outputs of a tile are labelled.
#[derive(Clone, Copy, Debug)]
pub struct Passes {
    pub cpu: Cpu,
    pub scale: Scale,
    /// How far a loud input may lie below the largest.
    pub ratio: Level,
    pub costs: PassCosts,
}

/// The windows whose levels lie in a range.
#[derive(Clone, Copy)]
pub struct Among {
    /// The end of the range of levels.
    end: Level,
    pub count: usize,
    stretches: usize,
    /// The highest level among them, if there are any.
    pub top: Level,
}

/// The further passes of a tile, and the plain sums after them.
struct Further {
    verdict: Verdict,
    /// The lowest level that each pass serves.
    floors: [Level; MAX_PASSES],
    cost: f64,
}

impl Passes {
    pub fn among(&self, windows: &[Level], Range { start, end }: Range<Level>) -> Among {
        let is_among = move |window: Level| window.wrapping_sub(start) < end - start;
        let first = usize::from(is_among(windows[0]));
        let mut among = Among {
            end,
            count: first,
            stretches: first,
            top: 0,
        };
        // Less the end, the levels below it wrap around to the top. A plain maximum then finds the
        // highest.
        let mut highest = windows[0].wrapping_sub(end);
        // Counts of 16 bits fill the vectors as the levels do.
        for (earlier, windows) in windows
            .chunks(u16::MAX.into())
            .zip(windows[1..].chunks(u16::MAX.into()))
        {
            let chunk = self.cpu.vectorized(
                #[inline(always)]
                move || {
                    let mut count = 0_u16;
                    let mut stretches = 0_u16;
                    let mut top = 0_u16;
                    for (&earlier, &window) in earlier.iter().zip(windows) {
                        count += u16::from(is_among(window));
                        stretches += u16::from(is_among(window) & !is_among(earlier));
                        top = top.max(window.wrapping_sub(end));
                    }
                    Among {
                        end,
                        count: count.into(),
                        stretches: stretches.into(),
                        top,
                    }
                },
            );
            among.count += chunk.count;
            among.stretches += chunk.stretches;
            highest = highest.max(chunk.top);
        }
        Among {
            top: highest.wrapping_add(end),
            ..among
        }
    }

    /// What is left by a pass that lets in all up to `top`, and serves the windows within `ratio`
    /// of that.
    fn left_by(&self, windows: &[Level], top: Level, ratio: Level) -> Among {
        self.among(windows, 1..top.saturating_sub(ratio).max(1))
    }

    /// Each stretch that is cut out leaves another beside it.
    fn finishing_cost(&self, some: Among) -> f64 {
        2.0 * self.costs.stretch * some.stretches as f64
    }

    fn plain_cost(&self, some: Among, windows: &[Level]) -> f64 {
        let computed = some.count as f64 + self.costs.waste * some.stretches as f64;
        computed.min(windows.len() as f64) + self.finishing_cost(some)
    }

    fn choose_further(&self, windows: &[Level], mut left: Among) -> Further {
        let verdict = Verdict {
            has_plain: (left.count > 0).into(),
            ..Verdict::zeroed()
        };
        let mut best = Further {
            verdict,
            floors: [0; MAX_PASSES],
            cost: self.plain_cost(left, windows),
        };
        let Some(pass_cost) = self.costs.further else {
            return best;
        };
        let mut spent = 0.0;
        for pass in 0..MAX_PASSES {
            spent += self.finishing_cost(left);
            if spent + pass_cost >= best.cost.min(windows.len() as f64) {
                break;
            }
            // The lowest bit of a level stands for all later bits, so a bound can only follow an
            // odd one.
            let top = left.top | 1;
            let narrow = self.left_by(windows, top, self.ratio);
            let is_last = self.plain_cost(narrow, windows) < (WIDE_COST - 1.0) * pass_cost;
            let wide = (self.costs.may_be_wide && !is_last)
                .then(|| self.left_by(windows, top, self.ratio + WIDE_OCTAVES * self.scale.octave));
            let served = |after: Among| (left.count - after.count) as f64;
            let wide = wide.filter(|&wide| served(wide) > WIDE_COST * served(narrow));
            left = wide.unwrap_or(narrow);
            spent += if wide.is_some() {
                WIDE_COST * pass_cost
            } else {
                pass_cost
            };
            best.floors[pass] = left.end;
            best.verdict.tops[pass] = top;
            best.verdict.are_wide[pass] = wide.is_some().into();
            let cost = spent + self.plain_cost(left, windows);
            if cost < best.cost {
                best.cost = cost;
                best.verdict.passes = pass as Level + 1;
                best.verdict.has_plain = (left.count > 0).into();
            }
        }
        best
    }

    /// Labels the outputs whose windows have these levels. `first_top` is the highest level that
    /// the first pass has let in, if its results are of any use. `signs_cost` tells what [the
    /// signs](super::infinities) of the infinities cost, unless that is more than its argument.
    pub fn label(
        &self,
        windows: &[Level],
        first_top: Option<Level>,
        signs_cost: impl FnOnce(f64) -> Option<f64>,
        labels: &mut [u8],
    ) -> Verdict {
        let infinite = self.scale.infinite;
        let labels = &mut labels[..windows.len()];
        let finite = self.among(windows, 1..infinite);
        let mut left = first_top.map_or(finite, |top| self.left_by(windows, top, self.ratio));
        // A tile that a probe could have cleared must keep its first pass, whatever that costs.
        if left.count == 0 && finite.count == windows.len() {
            labels.fill(0);
            return Verdict::zeroed();
        }
        let Further {
            mut verdict,
            floors,
            mut cost,
        } = self.choose_further(windows, left);
        if verdict.passes == 0 && self.plain_cost(finite, windows) - self.costs.spared < cost {
            left = finite;
            cost = self.plain_cost(left, windows);
            verdict.has_plain = (left.count > 0).into();
        }
        verdict.skips_first = (left.count == finite.count).into();
        verdict.has_patches = (finite.count < windows.len()).into();

        let spoiled = verdict
            .has_patches()
            .then(|| self.among(windows, infinite..infinite + 1));
        if let Some(spoiled) = spoiled.filter(|spoiled| spoiled.count > 0) {
            let plain = self.plain_cost(spoiled, windows);
            let finishing = self.finishing_cost(spoiled);
            let by_signs = self
                .costs
                .further
                .and_then(|_| signs_cost(plain - finishing));
            cost += by_signs.map_or(plain, |signs| signs + finishing);
            verdict.has_infinite = by_signs.is_some().into();
            verdict.has_plain |= Level::from(by_signs.is_none());
            verdict.has_patches = (finite.count + spoiled.count < windows.len()).into();
        }
        // Plain sums are right for any window, and for a whole tile they have no stretches.
        let first_pass_cost = if verdict.skips_first() {
            0.0
        } else {
            self.costs.spared
        };
        if cost + first_pass_cost > windows.len() as f64 {
            labels.fill(PLAIN);
            return Verdict {
                skips_first: 1,
                has_plain: 1,
                ..Verdict::zeroed()
            };
        }

        self.label_first(
            windows,
            left.end,
            if verdict.has_infinite() {
                INFINITE
            } else {
                PLAIN
            },
            labels,
        );
        let mut end = left.end;
        for (pass, &floor) in (1..).zip(&floors[..verdict.passes.into()]) {
            self.relabel(windows, floor..end, pass, labels);
            end = floor;
        }
        verdict
    }

    /// Gives the first pass all windows from `floor` on, and plain sums those below. Masks keep the
    /// loop free of branches.
    fn label_first(&self, windows: &[Level], floor: Level, infinite_label: u8, labels: &mut [u8]) {
        let infinite = self.scale.infinite;
        self.cpu.vectorized(
            #[inline(always)]
            move || {
                for (label, &window) in labels.iter_mut().zip(windows) {
                    let only_if =
                        |condition: bool, label: u8| label & u8::from(condition).wrapping_neg();
                    *label = only_if(window == 0, ZERO)
                        | only_if(window.wrapping_sub(1) < floor - 1, PLAIN)
                        | only_if(window == infinite, infinite_label)
                        | only_if(window > infinite, GAP);
                }
            },
        )
    }

    fn relabel(
        &self,
        windows: &[Level],
        Range { start, end }: Range<Level>,
        pass: u8,
        labels: &mut [u8],
    ) {
        self.cpu.vectorized(
            #[inline(always)]
            move || {
                for (label, &window) in labels.iter_mut().zip(windows) {
                    *label ^= (*label ^ pass)
                        & u8::from(window.wrapping_sub(start) < end - start).wrapping_neg();
                }
            },
        )
    }
}
