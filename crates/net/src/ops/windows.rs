//! Pools, resizes and pads. Each output pixel is the maximum, a weighted sum or a copy of the input
//! pixels at its taps.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use conv_gemm::{Result, Workspace};

use super::numbers::{Real, Stored, block, for_each_block, vectorized};
use super::taps::{Axis, Taps};
use super::view::{CYCLES_PER_ELEMENT, Operator, Storages, View};
use crate::graph::node::Spatial;
use crate::graph::options::Interpolation;

/// What it takes to find the inputs of one tap, however few channels they have.
const CYCLES_PER_TAP: f64 = 4.0;
/// With fewer output pixels than this, as in a global pool, threads also divide each pixel into
/// parts of so many channels.
const FEW_PIXELS: usize = 32;
const PART_CHANNELS: usize = 32;

#[derive(Clone, Copy)]
enum Combination {
    Maximum,
    /// A sum whose taps have one weight.
    Mean,
    Sum,
    Copy,
}

/// `T` is what the tensors hold, and `R` what is summed in.
pub struct Windows<T, R> {
    combination: Combination,
    axes: [Axis; 3],
    input: View,
    /// The output, with each part of a pixel as a pixel of its own.
    output: View,
    parts: usize,
    /// The element that stands for 0.
    zero: R,
    /// What a copy gives where it has no tap.
    filler: T,
    cycles: f64,
}

/// The inputs of one output pixel.
struct Window<'a, T> {
    /// The input, from the first channel of the first tap on.
    elements: &'a [T],
    taps: [&'a Taps; 3],
    /// The elements from one tap to the next, along each axis.
    steps: [usize; 3],
}

impl<T> Window<'_, T> {
    /// Visits a block of channels at each tap, with the tap's weight.
    #[inline(always)]
    fn for_each_tap<const N: usize>(
        &self,
        first_channel: usize,
        mut visit: impl FnMut(&[T; N], f64),
    ) {
        let [depth, height, width] = self.taps;
        for z in 0..depth.count {
            for y in 0..height.count {
                let line = first_channel + z * self.steps[0] + y * self.steps[1];
                let line_weight = depth.weights[z.min(1)] * height.weights[y.min(1)];
                for x in 0..width.count {
                    visit(
                        block(self.elements, line + x * self.steps[2]),
                        line_weight * width.weights[x.min(1)],
                    );
                }
            }
        }
    }
}

impl<T: Stored<R>, R: Real> Windows<T, R> {
    /// `sizes` are the spatial sizes of the input and of the output, and `zero` is the element that
    /// stands for 0.
    pub fn new(
        spatial: &Spatial,
        sizes: [&[usize]; 2],
        input: View,
        output: View,
        zero: f64,
    ) -> Result<Self> {
        let [input_size, output_size] = sizes;
        let mut axes = std::array::from_fn(|_| Axis::unused());
        for (index, axis) in axes[3 - input_size.len()..].iter_mut().enumerate() {
            *axis = Axis::of(spatial, index, input_size, output_size[index])?;
        }
        let combination = match spatial {
            Spatial::MaxPool(_) | Spatial::AdaptiveMaxPool(_) => Combination::Maximum,
            Spatial::Pad(_)
            | Spatial::Resize(_, Interpolation::Nearest | Interpolation::NearestExact) => {
                Combination::Copy
            }
            Spatial::Resize(..) => Combination::Sum,
            Spatial::AveragePool(_) | Spatial::AdaptiveAveragePool(_) => Combination::Mean,
        };
        let value = if let Spatial::Pad(pad) = spatial {
            pad.value
        } else {
            0.0
        };
        let taps: f64 = axes
            .iter()
            .map(|axis| {
                axis.outputs
                    .iter()
                    .map(|taps| taps.count as f64)
                    .sum::<f64>()
            })
            .product();
        let per_pixel = CYCLES_PER_TAP + input.channels as f64 * CYCLES_PER_ELEMENT;
        let cycles = (taps + output.pixels as f64) * output.batch as f64 * per_pixel;
        let filler = T::narrow(R::nearest(zero + value));
        let is_divisible = output.is_dense() && output.channels.is_multiple_of(PART_CHANNELS);
        let parts = if is_divisible && output.batch * output.pixels < FEW_PIXELS {
            output.channels / PART_CHANNELS
        } else {
            1
        };
        let output = View {
            channels: output.channels / parts,
            pitch: output.pitch / parts,
            ..output
        };
        Ok(Windows {
            combination,
            axes,
            input,
            output,
            parts,
            zero: R::nearest(zero),
            filler,
            cycles,
        })
    }

    /// Calls `combine` with the window and the channels of each of some output pixels.
    #[inline(always)]
    fn for_each_pixel(
        &self,
        input: &[T],
        own: Range<usize>,
        output: &mut [u8],
        combine: impl Fn(&Window<'_, T>, &mut [T]),
    ) {
        let [depth, height, width] = &self.axes;
        let pixel_pitch = self.input.pitch;
        let line_pitch = width.input * pixel_pitch;
        let plane_pitch = height.input * line_pitch;
        // A step that no second tap takes may be of any size.
        let steps = [
            plane_pitch.wrapping_mul(depth.step),
            line_pitch.wrapping_mul(height.step),
            pixel_pitch.wrapping_mul(width.step),
        ];
        let mut pixels = cast_slice_mut::<u8, T>(output).chunks_exact_mut(self.output.pitch);
        let mut done = own.start;
        while done < own.end {
            let line = done / width.outputs.len();
            let plane = line / height.outputs.len();
            let image = plane / depth.outputs.len();
            let z = &depth.outputs[plane % depth.outputs.len()];
            let y = &height.outputs[line % height.outputs.len()];
            let line_start = (image * depth.input + z.first) * plane_pitch + y.first * line_pitch;
            let columns = &width.outputs[done % width.outputs.len()..];
            for (x, pixel) in columns.iter().zip(&mut pixels) {
                // A window without taps may start anywhere.
                let elements = input
                    .get(line_start + x.first * pixel_pitch..)
                    .unwrap_or_default();
                combine(
                    &Window {
                        elements,
                        taps: [z, y, x],
                        steps,
                    },
                    &mut pixel[self.output.first..][..self.output.channels],
                );
            }
            done += columns.len();
        }
    }

    /// A NaN among the inputs is the result.
    #[inline(always)]
    fn maximum<const N: usize>(window: &Window<'_, T>, first: usize) -> [T; N] {
        let mut largest = [T::LEAST; N];
        window.for_each_tap::<N>(
            first,
            #[inline(always)]
            |values, _| {
                for (largest, &value) in largest.iter_mut().zip(values) {
                    let is_nan = value.partial_cmp(&value).is_none();
                    *largest = if (value > *largest) | is_nan {
                        value
                    } else {
                        *largest
                    };
                }
            },
        );
        largest
    }

    #[inline(always)]
    fn sum<const N: usize, const IS_MEAN: bool>(
        &self,
        window: &Window<'_, T>,
        first: usize,
    ) -> [T; N] {
        let is_bytes = size_of::<T>() == 1;
        let zero = if is_bytes { self.zero } else { R::zero() };
        let mut sums = [R::zero(); N];
        window.for_each_tap::<N>(
            first,
            #[inline(always)]
            |values, weight| {
                for (sum, &value) in sums.iter_mut().zip(values) {
                    let term = value.widen() - zero;
                    *sum += if IS_MEAN {
                        term
                    } else {
                        term * R::nearest(weight)
                    };
                }
            },
        );
        let share = R::nearest(if IS_MEAN {
            window.taps.iter().map(|taps| taps.weights[0]).product()
        } else {
            1.0
        });
        let mut results = [T::LEAST; N];
        results.iter_mut().zip(sums).for_each(|(result, sum)| {
            *result = T::narrow(if is_bytes {
                sum * share + zero
            } else {
                sum * share
            })
        });
        results
    }

    #[inline(always)]
    fn copy<const N: usize>(&self, window: &Window<'_, T>, first: usize) -> [T; N] {
        let has_tap = window.taps.iter().all(|taps| taps.count > 0);
        if has_tap {
            *block(window.elements, first)
        } else {
            [self.filler; N]
        }
    }

    fn run_pixels(&self, input: &[T], own: Range<usize>, output: &mut [u8]) {
        macro_rules! each_block {
            ($wide:tt, |$window:ident, $first:ident, $width:ident| $values:expr) => {
                vectorized(
                    #[inline(always)]
                    || {
                        self.for_each_pixel(
                            input,
                            own,
                            output,
                            #[inline(always)]
                            |$window, pixel| {
                                for_each_block!(pixel.len(), $wide, true, |$first, $width| {
                                    pixel[$first..][..$width].copy_from_slice(&$values)
                                })
                            },
                        )
                    },
                )
            };
        }
        match self.combination {
            Combination::Maximum => each_block!(
                [32],
                |window, first, WIDTH| Self::maximum::<WIDTH>(window, first)
            ),
            Combination::Mean => each_block!([64, 32], |window, first, WIDTH| self
                .sum::<WIDTH, true>(window, first)),
            Combination::Sum => each_block!([32], |window, first, WIDTH| self
                .sum::<WIDTH, false>(window, first)),
            Combination::Copy => each_block!([64, 32], |window, first, WIDTH| self
                .copy::<WIDTH>(window, first)),
        }
    }
}

impl<T: Stored<R>, R: Real> Operator for Windows<T, R> {
    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()> {
        let input = self.input.elements(storages.operands[0]);
        workspace.spread(
            storages.output,
            self.output.by_pixels(self.cycles),
            &|stretch| {
                if self.parts == 1 {
                    return self.run_pixels(input, stretch.units, stretch.output);
                }
                for (unit, output) in stretch
                    .units
                    .zip(stretch.output.chunks_mut(PART_CHANNELS * size_of::<T>()))
                {
                    let pixel = unit / self.parts;
                    self.run_pixels(
                        &input[unit % self.parts * PART_CHANNELS..],
                        pixel..pixel + 1,
                        output,
                    );
                }
            },
        )
    }
}
