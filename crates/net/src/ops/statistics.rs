//! The means of an image's channels, and the means and variances of groups of them.
//!
//! The pixels of an image fall into *bands*, whose length follows from the shape alone. A first
//! pass gives each band the mean and the squared deviations of each channel, and a second merges
//! those in f64 and in order. So the threads change no bit. A band sums the differences from its
//! own first pixel, which keep their digits where the mean is far above the spread.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Result, Work, Workspace};

use super::numbers::{Real, Stored, block, for_each_block, vectorized};
use super::view::{CYCLES_PER_ELEMENT, Operator, Storages, View};
use crate::graph::node::GroupNorm;

/// A band has about this many elements.
const BAND_LEN: usize = 1 << 15;
const MIN_BAND_PIXELS: usize = 64;
const MAX_BAND_PIXELS: usize = 512;
/// The lists of a [`Band`]: its origins, sums and squares.
const BAND_LISTS: usize = 3;
/// The pixels that are summed in registers. So few stay in the first cache until all their channels
/// are done.
const PIXELS_IN_REGISTERS: usize = 16;
const CYCLES_PER_MERGE: f64 = 4.0;

/// The operator that gives the mean of each image and channel. For a norm it gives a pair instead:
/// the mean of the channel's group, and the factor that brings the group's variance to 1. The
/// output fills its storage.
pub struct Statistics<T, R> {
    norm: Option<GroupNorm>,
    input: View,
    band_pixels: usize,
    types: PhantomData<fn(T) -> R>,
}

/// What a band has for each channel, as three lists in a row.
struct Band<'a, R> {
    origins: &'a [R],
    /// The sums of the differences from the origins, and of their squares.
    sums: &'a [R],
    squares: &'a [R],
    pixels: f64,
}

impl<R: Real> Band<'_, R> {
    fn total(&self, channel: usize) -> f64 {
        self.origins[channel].into() * self.pixels + self.sums[channel].into()
    }

    /// The sum of a channel's squared differences from `mean`.
    fn deviations(&self, channel: usize, mean: f64) -> f64 {
        let offset = self.origins[channel].into() - mean;
        self.squares[channel].into()
            + offset * (2.0 * self.sums[channel].into() + offset * self.pixels)
    }
}

/// A few pixels of a band.
struct Strip<'a, T> {
    elements: &'a [T],
    pitch: usize,
    pixels: usize,
}

impl<T> Strip<'_, T> {
    /// For a block of channels: the sums of the differences from `origins`, and of their squares.
    #[inline(always)]
    fn sums<R: Real, const N: usize>(&self, first: usize, origins: &[R; N]) -> [[R; N]; 2]
    where
        T: Stored<R>,
    {
        let mut sums = [R::zero(); N];
        let mut squares = [R::zero(); N];
        for pixel in 0..self.pixels {
            let values: &[T; N] = block(self.elements, pixel * self.pitch + first);
            for lane in 0..N {
                let difference = values[lane].widen() - origins[lane];
                sums[lane] += difference;
                squares[lane] += difference * difference;
            }
        }
        [sums, squares]
    }
}

#[inline(always)]
fn add<R: Real, const N: usize>(totals: &mut [R], terms: [R; N]) {
    totals[..N]
        .iter_mut()
        .zip(terms)
        .for_each(|(total, term)| *total += term);
}

impl<T: Stored<R>, R: Real> Statistics<T, R> {
    pub fn new(norm: Option<GroupNorm>, input: View) -> Self {
        let band_pixels = (BAND_LEN / input.channels).clamp(MIN_BAND_PIXELS, MAX_BAND_PIXELS);
        Statistics {
            norm,
            input,
            band_pixels,
            types: PhantomData,
        }
    }

    fn bands_per_image(&self) -> usize {
        self.input.pixels.div_ceil(self.band_pixels)
    }

    fn band_len(&self) -> usize {
        BAND_LISTS * self.input.channels
    }

    fn pixels_in(&self, band: usize) -> usize {
        self.band_pixels
            .min(self.input.pixels - band * self.band_pixels)
    }

    /// Fills the lists of one [`Band`], which counts from the start of the batch.
    #[inline(always)]
    fn sum_band<const WITH_SQUARES: bool>(&self, input: &[T], number: usize, lists: &mut [R]) {
        let View {
            channels, pitch, ..
        } = self.input;
        let image = number / self.bands_per_image();
        let band = number % self.bands_per_image();
        let elements = &input[(image * self.input.pixels + band * self.band_pixels) * pitch..];
        lists.fill(R::zero());
        let (origins, lists) = lists.split_at_mut(channels);
        let (sums, squares) = lists.split_at_mut(channels);
        if WITH_SQUARES {
            origins
                .iter_mut()
                .zip(elements)
                .for_each(|(origin, element)| *origin = element.widen());
        }
        let pixels = self.pixels_in(band);
        // A strip's pixels lie apart, so that several streams keep the memory busy.
        let strips = pixels.div_ceil(PIXELS_IN_REGISTERS);
        for start in 0..strips {
            let strip = Strip {
                elements: &elements[start * pitch..],
                pitch: strips * pitch,
                pixels: (pixels - start).div_ceil(strips),
            };
            if WITH_SQUARES {
                for_each_block!(channels, [32], false, |first, WIDTH| {
                    let [own_sums, own_squares] =
                        strip.sums::<R, WIDTH>(first, block(origins, first));
                    add(&mut sums[first..], own_sums);
                    add(&mut squares[first..], own_squares);
                });
            } else {
                for_each_block!(channels, [64, 32], false, |first, WIDTH| {
                    add(
                        &mut sums[first..],
                        strip.sums::<R, WIDTH>(first, &[R::zero(); WIDTH])[0],
                    );
                });
            }
        }
    }

    /// The bands of one image, from all that the first pass has written.
    fn bands<'a>(&'a self, all: &'a [R], image: usize) -> impl Iterator<Item = Band<'a, R>> {
        let channels = self.input.channels;
        let len = self.bands_per_image() * self.band_len();
        all[image * len..][..len]
            .chunks(self.band_len())
            .enumerate()
            .map(move |(band, lists)| Band {
                origins: &lists[..channels],
                sums: &lists[channels..2 * channels],
                squares: &lists[2 * channels..],
                pixels: self.pixels_in(band) as f64,
            })
    }

    fn merge_means(&self, all: &[R], image: usize, totals: &mut [f64], means: &mut [R]) {
        totals.fill(0.0);
        for band in self.bands(all, image) {
            totals
                .iter_mut()
                .zip(band.sums)
                .for_each(|(total, &sum)| *total += sum.into());
        }
        let share = 1.0 / self.input.pixels as f64;
        means
            .iter_mut()
            .zip(totals)
            .for_each(|(mean, total)| *mean = R::nearest(*total * share));
    }

    /// Fills the pairs of one group, whose channels count from the start of the batch.
    fn merge_group(&self, all: &[R], first: usize, epsilon: f64, pairs: &mut [[R; 2]]) {
        let image = first / self.input.channels;
        let channels = first % self.input.channels..first % self.input.channels + pairs.len();
        let count = (self.input.pixels * pairs.len()) as f64;
        let total = |band: Band<'_, R>| {
            channels
                .clone()
                .map(|channel| band.total(channel))
                .sum::<f64>()
        };
        let mean = self.bands(all, image).map(total).sum::<f64>() / count;
        let deviations = |band: Band<'_, R>| {
            channels
                .clone()
                .map(|channel| band.deviations(channel, mean))
                .sum::<f64>()
        };
        let variance = self.bands(all, image).map(deviations).sum::<f64>() / count;
        // Rounding may leave the variance of equal values a little below 0.
        pairs.fill([mean, (variance.abs() + epsilon).sqrt().recip()].map(R::nearest));
    }
}

impl<T: Stored<R>, R: Real> Operator for Statistics<T, R> {
    fn spare_bytes(&self) -> usize {
        self.input.batch * self.bands_per_image() * self.band_len() * size_of::<R>()
    }

    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()> {
        let input = self.input.elements::<T>(storages.operands[0]);
        let channels = self.input.channels;
        let summing = Work::new(
            self.band_len() * size_of::<R>(),
            self.input.len() as f64 * CYCLES_PER_ELEMENT,
        );
        workspace.spread(storages.spare, summing, &|stretch| {
            for (number, lists) in stretch
                .units
                .zip(cast_slice_mut(stretch.output).chunks_mut(self.band_len()))
            {
                vectorized(
                    #[inline(always)]
                    || match self.norm {
                        Some(_) => self.sum_band::<true>(input, number, lists),
                        None => self.sum_band::<false>(input, number, lists),
                    },
                )
            }
        })?;

        let all: &[R] = cast_slice(storages.spare);
        let merges = (all.len() / BAND_LISTS) as f64;
        let Some(norm) = self.norm else {
            let work = Work::new(channels * size_of::<R>(), merges)
                .scratch_bytes(channels * size_of::<f64>());
            return workspace.spread(storages.output, work, &|stretch| {
                for (image, means) in stretch
                    .units
                    .zip(cast_slice_mut(stretch.output).chunks_mut(channels))
                {
                    self.merge_means(all, image, cast_slice_mut(stretch.scratch), means);
                }
            });
        };
        let group_channels = channels / norm.groups.unwrap_or(channels);
        let work = Work::new(
            group_channels * size_of::<[R; 2]>(),
            merges * CYCLES_PER_MERGE,
        );
        workspace.spread(storages.output, work, &|stretch| {
            for (group, pairs) in stretch
                .units
                .zip(cast_slice_mut(stretch.output).chunks_mut(group_channels))
            {
                self.merge_group(all, group * group_channels, norm.epsilon, pairs);
            }
        })
    }
}
