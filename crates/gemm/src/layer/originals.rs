//! Where the weights of one problem lie in the layer's own copy, whatever their order and type.

use std::ops::Range;

use conv_pack::cpu::Real;
use conv_pack::{Format, Result, zeros};

use super::problem::Problem;
use super::weights::Weights;

/// Evenly spaced taps along one axis of the filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Taps {
    pub first: usize,
    pub step: isize,
    pub count: usize,
}

impl Taps {
    pub fn all(count: usize) -> Taps {
        Taps {
            first: 0,
            step: 1,
            count,
        }
    }
}

/// The steps through the stored weights, and the size of their filters.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub group: usize,
    pub filter: usize,
    pub channel: usize,
    pub tap: usize,
    pub kernel: [usize; 3],
}

impl Order {
    /// Where a place in a box of taps lies.
    #[inline]
    fn offset(&self, taps: &[Taps; 3], place: [usize; 3]) -> usize {
        let [z, y, x] = [0, 1, 2].map(|axis| {
            taps[axis]
                .first
                .wrapping_add_signed(place[axis] as isize * taps[axis].step)
        });
        ((z * self.kernel[1] + y) * self.kernel[2] + x) * self.tap
    }

    /// The offsets of all places in a box of taps, in row-major order.
    pub fn offsets(&self, taps: [Taps; 3]) -> Result<Vec<usize>> {
        let [depth, height, width] = taps.map(|taps| taps.count);
        let mut offsets = zeros(depth * height * width)?;
        for (line, offsets) in offsets.chunks_mut(width).enumerate() {
            let z = line / height;
            let y = line % height;
            offsets
                .iter_mut()
                .enumerate()
                .for_each(|(x, offset)| *offset = self.offset(&taps, [z, y, x]));
        }
        Ok(offsets)
    }
}

/// Some filters and channels of a group, on their way into a panel.
pub struct WeightBlock {
    pub group: usize,
    pub filters: Range<usize>,
    pub channels: Range<usize>,
    /// The columns of the panel, and the channels that share a word there: 1, 2 or 4.
    pub width: usize,
    pub per_word: usize,
}

/// One input channel of one filter. Both are numbered within their group.
#[derive(Clone, Copy)]
pub struct FilterChannel {
    pub group: usize,
    pub filter: usize,
    pub channel: usize,
}

impl FilterChannel {
    /// The first channel of a filter.
    pub fn first(group: usize, filter: usize) -> FilterChannel {
        FilterChannel {
            group,
            filter,
            channel: 0,
        }
    }
}

/// The weights of one problem, unpacked. They are shared with the layer, and outlive it if need be.
#[derive(Debug)]
pub struct Originals {
    weights: Weights,
    zero_points: Vec<i32>,
    order: Order,
    taps: [Taps; 3],
    /// The filters of one phase, and the columns from one of them to the next.
    phase_filters: usize,
    filter_step: usize,
    /// Where each filter of a group starts.
    starts: Vec<usize>,
}

impl Originals {
    /// `taps` are those of the problem's first phase.
    pub fn new(
        weights: &Weights,
        zero_points: &[i32],
        problem: &Problem,
        order: Order,
        taps: [Taps; 3],
    ) -> Result<Originals> {
        let phases = order.offsets(problem.placement.map(|along| Taps::all(along.phases)))?;
        let mut starts = zeros(problem.filters)?;
        let [phase_step, filter_step] = problem.column_steps();
        for (phase, offset) in phases.into_iter().enumerate() {
            for filter in 0..problem.phase_filters() {
                starts[phase * phase_step + filter * filter_step] = offset + filter * order.filter;
            }
        }
        let zero_points = zero_points.to_vec();
        Ok(Originals {
            weights: weights.clone(),
            zero_points,
            order,
            taps,
            phase_filters: problem.phase_filters(),
            filter_step,
            starts,
        })
    }

    #[inline]
    fn zero_point(&self, group: usize, filter: usize) -> i32 {
        match *self.zero_points {
            [all] => all,
            _ => {
                self.zero_points
                    [group * self.phase_filters + filter / self.filter_step % self.phase_filters]
            }
        }
    }

    /// The zero point that is left when the stored bytes are read as i8.
    pub fn signed_zero_point(&self, group: usize, filter: usize) -> i32 {
        self.zero_point(group, filter)
            - if self.weights.format() == Format::U8 {
                128
            } else {
                0
            }
    }

    /// Where each tap lies from the start of its filter.
    pub fn tap_offsets(&self) -> Result<Vec<usize>> {
        self.order.offsets(self.taps)
    }

    /// Whether all of the layer's weights are finite.
    pub(super) fn are_finite(&self) -> bool {
        match &self.weights {
            Weights::Doubles(values) => values
                .iter()
                .fold(true, |all, weight| all & weight.is_finite()),
            Weights::Floats(values) => values
                .iter()
                .fold(true, |all, weight| all & weight.is_finite()),
            Weights::Signed(_) | Weights::Unsigned(_) => true,
        }
    }

    pub fn weight_size(&self) -> usize {
        self.weights.format().bytes()
    }

    /// The weight of the tap at this offset, less its zero point.
    #[inline]
    pub fn get(&self, group: usize, filter: usize, channel: usize, offset: usize) -> f64 {
        let at = self.start(FilterChannel {
            group,
            filter,
            channel,
        }) + offset;
        match &self.weights {
            Weights::Doubles(values) => values[at],
            Weights::Floats(values) => values[at].into(),
            Weights::Signed(values) => {
                (i32::from(values[at]) - self.zero_point(group, filter)).into()
            }
            Weights::Unsigned(values) => {
                (i32::from(values[at]) - self.zero_point(group, filter)).into()
            }
        }
    }

    /// Copies some of a line of a filter, from the tap at this place on.
    #[inline]
    pub fn copy_line<T: Real>(&self, from: FilterChannel, first: [usize; 3], to: &mut [T]) {
        let start = self.start(from) + self.order.offset(&self.taps, first);
        self.copy_spaced(
            from,
            start,
            self.taps[2].step.wrapping_mul(self.order.tap as isize),
            to,
        );
    }

    /// Copies the taps of one channel of a filter, or of as many channels as `to` has room for.
    pub fn copy_taps(&self, from: FilterChannel, to: &mut [f64]) {
        let [depth, height, width] = self.taps.map(|taps| taps.count);
        let is_dense = self.order.tap == 1
            && self.order.kernel == [depth, height, width]
            && self.taps[2].step == 1;
        if is_dense && self.order.channel == depth * height * width {
            return self.copy_spaced(from, self.start(from), 1, to);
        }
        for (channel, taps) in (from.channel..).zip(to.chunks_mut(depth * height * width)) {
            for (line, to) in taps.chunks_mut(width).enumerate() {
                self.copy_line(
                    FilterChannel { channel, ..from },
                    [line / height, line % height, 0],
                    to,
                );
            }
        }
    }

    /// Copies the tap at this offset. It goes filter by filter, since filters often lie a power of
    /// two apart.
    #[inline]
    pub(super) fn copy_tap<T>(
        &self,
        block: &WeightBlock,
        offset: usize,
        to: &mut [T],
        convert: impl Fn(usize, f64) -> T,
    ) {
        macro_rules! copy {
            ($values:expr) => {{
                let values = &$values[..];
                let step = self.order.channel;
                // The bits of a channel's number that tell its place in a word.
                let within = block.per_word - 1;
                for (column, filter) in block.filters.clone().enumerate() {
                    let first = FilterChannel {
                        group: block.group,
                        filter,
                        channel: block.channels.start,
                    };
                    let from = &values[self.start(first) + offset..];
                    let to = &mut to[column * block.per_word..];
                    let zero = self.zero_point(block.group, filter);
                    for channel in 0..block.channels.len() {
                        let weight = f64::from(from[channel * step]) - f64::from(zero);
                        to[(channel & !within) * block.width + (channel & within)] =
                            convert(filter, weight);
                    }
                }
            }};
        }
        match &self.weights {
            Weights::Doubles(values) => copy!(values),
            Weights::Floats(values) => copy!(values),
            Weights::Signed(values) => copy!(values),
            Weights::Unsigned(values) => copy!(values),
        }
    }

    #[inline]
    fn start(
        &self,
        FilterChannel {
            group,
            filter,
            channel,
        }: FilterChannel,
    ) -> usize {
        group * self.order.group + self.starts[filter] + channel * self.order.channel
    }

    /// Copies weights that lie `step` apart from `start` on, less the zero point of the filter that
    /// they belong to.
    #[inline]
    fn copy_spaced<T: Real>(&self, owner: FilterChannel, start: usize, step: isize, to: &mut [T]) {
        fn copy<W: Copy, T>(
            from: &[W],
            start: usize,
            step: isize,
            to: &mut [T],
            convert: impl Fn(W) -> T,
        ) {
            match step {
                1 => to
                    .iter_mut()
                    .zip(&from[start..])
                    .for_each(|(to, &weight)| *to = convert(weight)),
                _ => (0..).zip(to).for_each(|(index, to)| {
                    *to = convert(from[start.wrapping_add_signed(index * step)])
                }),
            }
        }
        let zero = self.zero_point(owner.group, owner.filter);
        let whole = |value: i32| T::nearest((value - zero).into());
        match &self.weights {
            Weights::Doubles(values) => copy(values, start, step, to, T::nearest),
            Weights::Floats(values) => {
                copy(values, start, step, to, |weight| T::nearest(weight.into()))
            }
            Weights::Signed(values) => copy(values, start, step, to, |weight| whole(weight.into())),
            Weights::Unsigned(values) => {
                copy(values, start, step, to, |weight| whole(weight.into()))
            }
        }
    }
}
