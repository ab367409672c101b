//! The weights of one problem, as packers and the planner go through them.

use std::any::Any;
use std::sync::Arc;

use conv_pack::{Result, zeros};

use super::originals::{Order, Originals, Taps};
use super::packings::{Packings, Selection};
use super::problem::Problem;
use super::weights::Weights;

pub struct Filters<'a> {
    pub originals: Arc<Originals>,
    packings: &'a Packings,
    problem: Problem,
    /// Where each tap lies from the start of its filter.
    taps: Vec<usize>,
}

/// For each filter, the sum of its positive weights and that of its negative ones, less the zero point.
#[derive(Debug)]
pub struct Magnitudes {
    pub sums: Vec<[f64; 2]>,
    /// The columns of a group, how many phases they are, and the problem's [steps](Problem::column_steps).
    columns: usize,
    phases: usize,
    steps: [usize; 2],
}

impl Magnitudes {
    /// Those of each phase of an output channel.
    pub fn of_channel(&self, channel: usize) -> impl Iterator<Item = [f64; 2]> {
        let filters = self.columns / self.phases;
        let first = channel / filters * self.columns + channel % filters * self.steps[1];
        self.sums[first..].iter().step_by(self.steps[0]).take(self.phases).copied()
    }
}

impl<'a> Filters<'a> {
    /// `taps` are those of the problem's first phase.
    pub fn new(
        weights: &Weights,
        zero_points: &[i32],
        packings: &'a Packings,
        problem: &Problem,
        order: Order,
        taps: [Taps; 3],
    ) -> Result<Filters<'a>> {
        let originals = Arc::new(Originals::new(weights, zero_points, problem, order, taps)?);
        Ok(Filters { originals, packings, problem: *problem, taps: order.offsets(taps)? })
    }

    /// A weight less its zero point.
    #[inline]
    pub fn get(&self, group: usize, filter: usize, channel: usize, tap: usize) -> f64 {
        self.originals.get(group, filter, channel, self.taps[tap])
    }

    /// Every filter, as its group and its place in the group.
    pub fn each(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let Problem { groups, filters, .. } = self.problem;
        (0..groups).flat_map(move |group| (0..filters).map(move |filter| (group, filter)))
    }

    /// The weights of one filter, channel after channel.
    pub fn of(&self, group: usize, filter: usize) -> impl Iterator<Item = f64> {
        (0..self.problem.channels)
            .flat_map(move |channel| (0..self.taps.len()).map(move |tap| self.get(group, filter, channel, tap)))
    }

    /// The weights of all filters.
    pub fn all(&self) -> impl Iterator<Item = f64> {
        self.each().flat_map(|(group, filter)| self.of(group, filter))
    }

    /// Whether leaving out a tap in the padding is the same as multiplying it by zero.
    pub fn are_finite(&self) -> Result<bool> {
        struct AreFinite(bool);
        Ok(self.packed(&[], || Ok(AreFinite(self.originals.are_finite())))?.0)
    }

    pub fn magnitudes(&self) -> Result<Arc<Magnitudes>> {
        self.packed(&[], || {
            let mut sums = zeros(self.problem.groups * self.problem.filters)?;
            for ((group, filter), sums) in self.each().zip(&mut sums) {
                let add =
                    |[up, down]: [i64; 2], weight: f64| [up + (weight as i64).max(0), down - (weight as i64).min(0)];
                *sums = self.of(group, filter).fold([0; 2], add).map(|sum| sum as f64);
            }
            let problem = &self.problem;
            Ok(Magnitudes { sums, columns: problem.filters, phases: problem.phases(), steps: problem.column_steps() })
        })
    }

    /// What `pack` makes of these weights, unless the layer has kept it for this type and variant. It must depend on no
    /// image size.
    pub fn packed<T: Any + Send + Sync>(&self, variant: &[usize], pack: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let selection = Selection {
            first_tap: self.taps[0],
            kernel: self.problem.kernel(),
            phases: self.problem.placement.map(|along| along.phases),
            phases_last: self.problem.phases_last,
        };
        self.packings.get_or_pack(selection, variant, pack)
    }
}
