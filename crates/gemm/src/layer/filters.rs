//! The weights of one problem, as packers and the planner go through them.

use std::any::Any;
use std::sync::Arc;

use conv_pack::{Result, zeros};

use super::cancel::Cancel;
use super::originals::{FilterChannel, Order, Originals, Taps, WeightBlock};
use super::packings::{Keeping, Packings, Selection};
use super::problem::Problem;
use super::weights::Weights;

/// What one planning of a layer works with.
#[derive(Clone, Copy)]
pub struct Planning<'a> {
    pub packings: &'a Packings,
    pub cancel: &'a Cancel,
}

pub struct Filters<'a> {
    pub originals: Arc<Originals>,
    /// A packer may stop anywhere once this is set. What it has made is then dropped.
    pub cancel: &'a Cancel,
    packings: &'a Packings,
    problem: Problem,
    /// Where each tap lies from the start of its filter.
    taps: Vec<usize>,
}

/// For each filter, the sum of its positive weights and that of its negative ones, less the zero
/// point.
#[derive(Debug)]
pub struct Magnitudes {
    pub sums: Vec<[f64; 2]>,
    /// The columns of a group, and how many phases they fall into.
    columns: usize,
    phases: usize,
    /// The columns from one phase to the next, and from one filter to the next.
    phase_step: usize,
    filter_step: usize,
}

impl Magnitudes {
    /// The two sums for each phase of an output channel.
    pub fn of_channel(&self, channel: usize) -> impl Iterator<Item = [f64; 2]> {
        let filters = self.columns / self.phases;
        let first = channel / filters * self.columns + channel % filters * self.filter_step;
        self.sums[first..]
            .iter()
            .step_by(self.phase_step)
            .take(self.phases)
            .copied()
    }
}

impl<'a> Filters<'a> {
    /// `taps` are those of the problem's first phase.
    pub fn new(
        weights: &Weights,
        zero_points: &[i32],
        Planning { packings, cancel }: Planning<'a>,
        problem: &Problem,
        order: Order,
        taps: [Taps; 3],
    ) -> Result<Filters<'a>> {
        let originals = Arc::new(Originals::new(weights, zero_points, problem, order, taps)?);
        Ok(Filters {
            originals,
            cancel,
            packings,
            problem: *problem,
            taps: order.offsets(taps)?,
        })
    }

    /// A weight less its zero point.
    #[inline]
    pub fn get(&self, group: usize, filter: usize, channel: usize, tap: usize) -> f64 {
        self.originals.get(group, filter, channel, self.taps[tap])
    }

    /// The first channel of every filter.
    pub fn each(&self) -> impl Iterator<Item = FilterChannel> + use<> {
        let Problem {
            groups, filters, ..
        } = self.problem;
        (0..groups).flat_map(move |group| {
            (0..filters).map(move |filter| FilterChannel::first(group, filter))
        })
    }

    /// Shows `visit` each filter's number among all, and its weights, channel after channel.
    pub fn visit(&self, mut visit: impl FnMut(usize, &[f64])) -> Result<()> {
        let mut weights = zeros(self.problem.channels * self.taps.len())?;
        for (number, filter) in self.each().enumerate() {
            self.originals.copy_taps(filter, &mut weights);
            visit(number, &weights);
        }
        Ok(())
    }

    /// Copies one tap of some filters and channels into rows of a panel. `convert` gets each filter
    /// and weight.
    #[inline]
    pub fn copy_tap<T>(
        &self,
        block: &WeightBlock,
        tap: usize,
        to: &mut [T],
        convert: impl Fn(usize, f64) -> T,
    ) {
        self.originals.copy_tap(block, self.taps[tap], to, convert)
    }

    /// Whether leaving out a tap in the padding is the same as multiplying it by zero.
    pub fn are_finite(&self) -> Result<bool> {
        struct AreFinite(bool);
        Ok(self
            .remembered(|| Ok(AreFinite(self.originals.are_finite())))?
            .0)
    }

    pub fn magnitudes(&self) -> Result<Arc<Magnitudes>> {
        self.remembered(|| {
            let mut sums = zeros(self.problem.groups * self.problem.filters)?;
            self.visit(|number, weights| {
                let signed = total(weights, |weight| weight);
                let magnitude = total(weights, f64::abs);
                sums[number] = [(magnitude + signed) / 2.0, (magnitude - signed) / 2.0];
            })?;
            let problem = &self.problem;
            let [phase_step, filter_step] = problem.column_steps();
            Ok(Magnitudes {
                sums,
                columns: problem.filters,
                phases: problem.phases(),
                phase_step,
                filter_step,
            })
        })
    }

    /// What `pack` makes of these weights, unless a plan has it for this type and variant. It must
    /// depend on no image size.
    pub fn packed<T: Any + Send + Sync>(
        &self,
        variant: &[usize],
        pack: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        self.packings
            .get_or_pack(self.selection(), variant, Keeping::WhileInUse, || {
                self.unless_cancelled(pack)
            })
    }

    /// What `find` makes of these weights. It is found once and kept as long as the layer, so it
    /// should be small.
    pub fn remembered<T: Any + Send + Sync>(
        &self,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        self.packings
            .get_or_pack(self.selection(), &[], Keeping::Always, || {
                self.unless_cancelled(find)
            })
    }

    fn unless_cancelled<T>(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        self.cancel.check()?;
        let made = make()?;
        self.cancel.check().map(|()| made)
    }

    fn selection(&self) -> Selection {
        Selection {
            first_tap: self.taps[0],
            kernel: self.problem.kernel(),
            phases: self.problem.placement.map(|along| along.phases),
            phases_last: self.problem.phases_last,
        }
    }
}

/// The sum of a term for each weight. Several sums side by side do not wait for each other.
#[inline]
pub fn total(weights: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    const LANES: usize = 8;
    let (chunks, rest) = weights.as_chunks::<LANES>();
    let sums = chunks.iter().fold([0.0; LANES], |sums, chunk| {
        std::array::from_fn(|lane| sums[lane] + term(chunk[lane]))
    });
    sums.into_iter()
        .chain(rest.iter().map(|&weight| term(weight)))
        .sum()
}
