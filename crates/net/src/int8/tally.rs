//! Finds the ranges of a tensor's channels over many images, in a way that an outlier cannot set.
//!
//! Each image falls into *patches* of pixels, which are tallied by the octave of their largest
//! magnitude. A few patches that lie octaves above nearly all others are left out of the ranges.

use std::collections::BTreeMap;

use super::calibration::Ranges;
use crate::ops::numbers::vectorized;
use crate::ops::view::View;

const PATCHES_PER_IMAGE: usize = 16;
/// The ranges hold at least this share of the patches, and all that lie within so many octaves
/// above those.
const USUAL_SHARE: f64 = 0.9;
const SPARE_OCTAVES: u32 = 2;

#[derive(Clone, Debug)]
struct Patches {
    count: usize,
    pixels: usize,
    low: Vec<f32>,
    high: Vec<f32>,
    sums: Vec<f64>,
}

impl Patches {
    fn new(channels: usize) -> Patches {
        let low = vec![f32::INFINITY; channels];
        Patches {
            count: 0,
            pixels: 0,
            low,
            high: vec![f32::NEG_INFINITY; channels],
            sums: vec![0.0; channels],
        }
    }

    fn add_pixel(&mut self, pixel: &[f32]) {
        self.pixels += 1;
        vectorized(
            #[inline(always)]
            || {
                for (((&value, low), high), sum) in pixel
                    .iter()
                    .zip(&mut self.low)
                    .zip(&mut self.high)
                    .zip(&mut self.sums)
                {
                    *low = if value < *low { value } else { *low };
                    *high = if value > *high { value } else { *high };
                    *sum += f64::from(value);
                }
            },
        )
    }

    fn merge(&mut self, other: &Patches) {
        self.count += other.count;
        self.pixels += other.pixels;
        for channel in 0..self.sums.len() {
            self.low[channel] = self.low[channel].min(other.low[channel]);
            self.high[channel] = self.high[channel].max(other.high[channel]);
            self.sums[channel] += other.sums[channel];
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tally {
    pub channels: usize,
    /// The patches, by the exponent bits of their largest magnitude.
    octaves: BTreeMap<u32, Patches>,
}

impl Tally {
    pub fn new(channels: usize) -> Tally {
        Tally {
            channels,
            octaves: BTreeMap::new(),
        }
    }

    /// Adds a tensor of f32, and tells whether it was finite.
    pub fn add(&mut self, view: &View, storage: &[u8]) -> bool {
        let images = view
            .elements::<f32>(storage)
            .chunks(view.pixels * view.pitch);
        for elements in images
            .flat_map(|image| image.chunks(view.pixels.div_ceil(PATCHES_PER_IMAGE) * view.pitch))
        {
            let mut patch = Patches {
                count: 1,
                ..Patches::new(self.channels)
            };
            elements
                .chunks(view.pitch)
                .for_each(|pixel| patch.add_pixel(&pixel[..self.channels]));
            if !patch.sums.iter().all(|sum| sum.is_finite()) {
                return false;
            }
            let peak = patch
                .low
                .iter()
                .chain(&patch.high)
                .map(|value| value.abs())
                .fold(0.0, f32::max);
            let octave = peak.to_bits() >> (f32::MANTISSA_DIGITS - 1);
            self.octaves
                .entry(octave)
                .or_insert_with(|| Patches::new(self.channels))
                .merge(&patch);
        }
        true
    }

    pub fn ranges(&self) -> Ranges {
        // Patches of zeros, as in sparse data, say nothing of what is usual.
        let telling = || self.octaves.range(1..);
        let usual = USUAL_SHARE
            * telling()
                .map(|(_, patches)| patches.count as f64)
                .sum::<f64>();
        let mut counted = 0;
        let last_usual = telling().find(|(_, patches)| {
            counted += patches.count;
            counted as f64 >= usual
        });
        let mut kept = Patches::new(self.channels);
        self.octaves
            .range(..=last_usual.map_or(0, |(octave, _)| octave + SPARE_OCTAVES))
            .for_each(|(_, patches)| kept.merge(patches));
        Ranges {
            low: kept.low,
            high: kept.high,
            mean: kept
                .sums
                .iter()
                .map(|sum| (sum / kept.pixels as f64) as f32)
                .collect(),
        }
    }
}
