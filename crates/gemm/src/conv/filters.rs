//! The original weights, a view of them for one problem, and the packings that were made from them.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use conv_pack::buffer::zeros;
use conv_pack::{Format, Isa, Result};

use super::Problem;
use crate::Weight;

/// Half-precision weights are widened, which is exact.
#[derive(Clone)]
pub enum Weights {
    Floats(Arc<Vec<f32>>),
    Signed(Arc<Vec<i8>>),
    Unsigned(Arc<Vec<u8>>),
}

impl Weights {
    /// Joins lines of `len` weights in all. `None` if there is no memory for the copy.
    pub fn copy<'a, W: Weight>(len: usize, lines: impl Iterator<Item = &'a [W]>) -> Option<Weights> {
        fn join<'a, W: Weight, T>(
            len: usize,
            lines: impl Iterator<Item = &'a [W]>,
            convert: impl Fn(W) -> T,
        ) -> Option<Arc<Vec<T>>> {
            let mut copy = Vec::new();
            copy.try_reserve_exact(len).ok()?;
            lines.for_each(|line| copy.extend(line.iter().copied().map(&convert)));
            Some(Arc::new(copy))
        }
        match W::FORMAT {
            Format::I8 => join(len, lines, bytemuck::cast).map(Weights::Signed),
            Format::U8 => join(len, lines, bytemuck::cast).map(Weights::Unsigned),
            _ => join(len, lines, W::value).map(Weights::Floats),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Weights::Floats(values) => values.len(),
            Weights::Signed(values) => values.len(),
            Weights::Unsigned(values) => values.len(),
        }
    }

    pub fn format(&self) -> Format {
        match self {
            Weights::Floats(_) => Format::F32,
            Weights::Signed(_) => Format::I8,
            Weights::Unsigned(_) => Format::U8,
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}", self.len(), self.format())
    }
}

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

    /// Where each tap of a box lies in a filter of `size`, in row-major order.
    pub fn offsets(taps: [Taps; 3], size: [usize; 3], stride: usize) -> Result<Vec<usize>> {
        let at = |axis: usize, index: usize| {
            taps[axis].first.wrapping_add_signed((index % taps[axis].count) as isize * taps[axis].step)
        };
        let mut offsets = zeros(taps.iter().map(|taps| taps.count).product())?;
        for (tap, offset) in offsets.iter_mut().enumerate() {
            let line = tap / taps[2].count;
            *offset = ((at(0, line / taps[1].count) * size[1] + at(1, line)) * size[2] + at(2, tap)) * stride;
        }
        Ok(offsets)
    }
}

/// A packing's type, its instruction set, the offset of the part's first tap, and the packer's own choices.
type Key = (TypeId, Isa, usize, [usize; 2]);

/// The packings of one layer's weights.
#[derive(Debug, Default)]
pub struct Packings(Mutex<HashMap<Key, Arc<dyn Any + Send + Sync>>>);

impl Clone for Packings {
    fn clone(&self) -> Packings {
        Packings(Mutex::new(self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()))
    }
}

/// The weights of one problem, whatever their order and type.
pub struct Filters<'a> {
    weights: &'a Weights,
    zero_points: &'a [i32],
    packings: &'a Packings,
    isa: Isa,
    /// Groups, filters and channels.
    counts: [usize; 3],
    strides: [usize; 3],
    taps: Vec<usize>,
}

/// For each output channel, the sum of its positive weights and that of its negative ones, less the zero point.
#[derive(Debug)]
pub struct Magnitudes(pub Vec<[i64; 2]>);

impl<'a> Filters<'a> {
    pub fn new(
        weights: &'a Weights,
        zero_points: &'a [i32],
        packings: &'a Packings,
        problem: &Problem,
        strides: [usize; 3],
        taps: Vec<usize>,
    ) -> Filters<'a> {
        let counts = [problem.groups, problem.filters, problem.channels];
        Filters { weights, zero_points, packings, isa: problem.isa, counts, strides, taps }
    }

    #[inline]
    fn zero_point(&self, group: usize, filter: usize) -> i32 {
        self.zero_points[if self.zero_points.len() == 1 { 0 } else { group * self.counts[1] + filter }]
    }

    /// A weight less its zero point. Bytes are exact in f32.
    #[inline]
    pub fn get(&self, group: usize, filter: usize, channel: usize, tap: usize) -> f32 {
        let at = group * self.strides[0] + filter * self.strides[1] + channel * self.strides[2] + self.taps[tap];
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

    /// Every output channel, as its group and its filter in the group.
    pub fn each(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let [groups, filters, _] = self.counts;
        (0..groups).flat_map(move |group| (0..filters).map(move |filter| (group, filter)))
    }

    /// All weights of one filter.
    pub fn of(&self, group: usize, filter: usize) -> impl Iterator<Item = f32> {
        (0..self.counts[2])
            .flat_map(move |channel| (0..self.taps.len()).map(move |tap| self.get(group, filter, channel, tap)))
    }

    pub fn magnitudes(&self) -> Result<Arc<Magnitudes>> {
        self.packed([0; 2], || {
            let mut sums = zeros(self.counts[0] * self.counts[1])?;
            for ((group, filter), sums) in self.each().zip(&mut sums) {
                let add =
                    |[up, down]: [i64; 2], weight: f32| [up + (weight as i64).max(0), down - (weight as i64).min(0)];
                *sums = self.of(group, filter).fold([0; 2], add);
            }
            Ok(Magnitudes(sums))
        })
    }

    /// The largest ratio of a filter's Euclidean norm to the sum of its magnitudes: 1 if one weight is all there is,
    /// and small if many share the load. `None` if a weight is not finite.
    pub fn concentration(&self) -> Result<Option<f64>> {
        let ratio = |(group, filter)| {
            let add = |[sum, squares]: [f64; 2], weight: f64| [sum + weight.abs(), squares + weight * weight];
            let [sum, squares] = self.of(group, filter).map(f64::from).fold([0.0; 2], add);
            sum.is_finite().then(|| squares.sqrt() / sum)
        };
        // `max` passes over the NaN of a filter of zeros.
        Ok(*self.packed([0; 2], || Ok(self.each().map(ratio).try_fold(0.0, |most, ratio| Some(ratio?.max(most)))))?)
    }

    /// The packing of this type and variant, made by `pack` unless the layer has it already.
    pub fn packed<T: Any + Send + Sync>(
        &self,
        variant: [usize; 2],
        pack: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = (TypeId::of::<T>(), self.isa, self.taps[0], variant);
        // The lock is not held while packing, which may use the pool. Two threads then pack twice at worst.
        let made = || self.packings.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = made().get(&key).and_then(|packing| packing.clone().downcast().ok());
        if let Some(packing) = found {
            return Ok(packing);
        }
        let packing = Arc::new(pack()?);
        made().insert(key, packing.clone());
        Ok(packing)
    }
}
