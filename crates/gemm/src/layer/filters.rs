//! A view of the weights for one problem, whatever their order and type.

use std::any::Any;
use std::sync::Arc;

use conv_pack::{Format, Result, zeros};

use super::packings::Packings;
use super::problem::Problem;
use super::weights::Weights;

/// Evenly spaced taps along one axis of the filter.
#[derive(Clone, Copy, Debug)]
pub struct Taps {
    pub first: usize,
    pub step: isize,
    pub count: usize,
}

impl Taps {
    pub fn all(count: usize) -> Taps {
        Taps { first: 0, step: 1, count }
    }
}

/// The steps through the stored weights, and the size of their filters.
#[derive(Clone, Copy)]
pub struct Order {
    pub group: usize,
    pub filter: usize,
    pub channel: usize,
    pub tap: usize,
    pub kernel: [usize; 3],
}

impl Order {
    /// Where each tap of a box lies, in row-major order.
    fn offsets(&self, taps: [Taps; 3]) -> Result<Vec<usize>> {
        let at = |axis: usize, index: usize| {
            taps[axis].first.wrapping_add_signed((index % taps[axis].count) as isize * taps[axis].step)
        };
        let mut offsets = zeros(taps.iter().map(|taps| taps.count).product())?;
        for (tap, offset) in offsets.iter_mut().enumerate() {
            let line = tap / taps[2].count;
            *offset =
                ((at(0, line / taps[1].count) * self.kernel[1] + at(1, line)) * self.kernel[2] + at(2, tap)) * self.tap;
        }
        Ok(offsets)
    }
}

pub struct Filters<'a> {
    weights: &'a Weights,
    zero_points: &'a [i32],
    packings: &'a Packings,
    problem: Problem,
    order: Order,
    /// Where each filter of a group starts, and where each tap lies from there.
    starts: Vec<usize>,
    taps: Vec<usize>,
}

/// For each filter, the sum of its positive weights and that of its negative ones, less the zero point.
#[derive(Debug)]
pub struct Magnitudes {
    pub sums: Vec<[f64; 2]>,
    filters: usize,
    phases: usize,
}

impl Magnitudes {
    /// Those of each phase of an output channel.
    pub fn of_channel(&self, channel: usize) -> impl Iterator<Item = [f64; 2]> {
        let own = self.filters / self.phases;
        self.sums[channel / own * self.filters + channel % own..].iter().copied().step_by(own).take(self.phases)
    }
}

impl<'a> Filters<'a> {
    /// `taps` are those of the problem's first phase.
    pub fn new(
        weights: &'a Weights,
        zero_points: &'a [i32],
        packings: &'a Packings,
        problem: &Problem,
        order: Order,
        taps: [Taps; 3],
    ) -> Result<Filters<'a>> {
        let phases = order.offsets(problem.placement.map(|along| Taps::all(along.phases)))?;
        let mut starts = zeros(problem.filters)?;
        for (starts, phase) in starts.chunks_mut(problem.phase_filters()).zip(phases) {
            starts.iter_mut().enumerate().for_each(|(filter, start)| *start = phase + filter * order.filter);
        }
        Ok(Filters { weights, zero_points, packings, problem: *problem, order, starts, taps: order.offsets(taps)? })
    }

    #[inline]
    fn zero_point(&self, group: usize, filter: usize) -> i32 {
        match *self.zero_points {
            [all] => all,
            _ => self.zero_points[group * self.problem.phase_filters() + filter % self.problem.phase_filters()],
        }
    }

    /// A weight less its zero point. Bytes are exact in f32.
    #[inline]
    pub fn get(&self, group: usize, filter: usize, channel: usize, tap: usize) -> f32 {
        let at = group * self.order.group + self.starts[filter] + channel * self.order.channel + self.taps[tap];
        match self.weights {
            Weights::Floats(values) => values[at],
            Weights::Signed(values) => (i32::from(values[at]) - self.zero_point(group, filter)) as f32,
            Weights::Unsigned(values) => (i32::from(values[at]) - self.zero_point(group, filter)) as f32,
        }
    }

    /// The zero point that is left when the stored bytes are read as i8.
    pub fn signed_zero_point(&self, group: usize, filter: usize) -> i32 {
        self.zero_point(group, filter) - if self.weights.format() == Format::U8 { 128 } else { 0 }
    }

    /// Every filter, as its group and its place in the group.
    pub fn each(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let Problem { groups, filters, .. } = self.problem;
        (0..groups).flat_map(move |group| (0..filters).map(move |filter| (group, filter)))
    }

    /// The weights of one filter, channel after channel.
    pub fn of(&self, group: usize, filter: usize) -> impl Iterator<Item = f32> {
        (0..self.problem.channels)
            .flat_map(move |channel| (0..self.taps.len()).map(move |tap| self.get(group, filter, channel, tap)))
    }

    /// The weights of all filters.
    pub fn all(&self) -> impl Iterator<Item = f32> {
        self.each().flat_map(|(group, filter)| self.of(group, filter))
    }

    pub fn magnitudes(&self) -> Result<Arc<Magnitudes>> {
        self.packed(&[], || {
            let mut sums = zeros(self.problem.groups * self.problem.filters)?;
            for ((group, filter), sums) in self.each().zip(&mut sums) {
                let add =
                    |[up, down]: [i64; 2], weight: f32| [up + (weight as i64).max(0), down - (weight as i64).min(0)];
                *sums = self.of(group, filter).fold([0; 2], add).map(|sum| sum as f64);
            }
            Ok(Magnitudes { sums, filters: self.problem.filters, phases: self.problem.phases() })
        })
    }

    /// What `pack` makes of these weights, unless the layer has kept it for this type and variant. It must depend on no
    /// image size.
    pub fn packed<T: Any + Send + Sync>(&self, variant: &[usize], pack: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        self.packings.get_or_pack([self.taps[0], self.problem.filters], variant, pack)
    }
}
