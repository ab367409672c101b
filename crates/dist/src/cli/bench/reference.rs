//! The plain loop that `-v` holds the library to. It shares no code with the library.
//!
//! Sums are f64, which is exact for integers: none comes near 2^53. They carry their rounding
//! errors along, and so can judge f64 too.

use conv_gemm::{Layout, PaddingMode, Quantization};
use rayon::prelude::*;

use super::curves::{self, activated};
use super::data::{FLOAT_BOUND, Sample};
use super::places::{Place, REGIONS, Shape, three_axes};
use crate::cli::flags::Curve;
use crate::suite::{Axis, Problem};

/// The multiply-adds that take about a second. Past them, a sample of the outputs is compared.
const BUDGET: usize = 1 << 29;
/// What finding an output's place costs, in multiply-adds.
const COST_OF_A_PLACE: usize = 100;
const MISMATCHES_SHOWN: usize = 5;

/// What happens to a sum before it is stored.
#[derive(Default)]
pub struct Epilogue {
    /// A bias for each output channel, or none.
    pub bias: Vec<f64>,
    pub relu: bool,
    pub activation: Option<Curve>,
    pub requantize: Option<Requantization>,
}

/// How integer sums become a u8 output.
pub struct Requantization {
    /// A multiplier for each output channel.
    pub multipliers: Vec<f32>,
    pub output: Quantization,
}

pub struct Reference<'a, W> {
    pub problem: &'a Problem,
    pub layout: Layout,
    pub pad_mode: PaddingMode,
    pub weights: &'a [W],
    /// The zero points of the input and of the weights.
    pub zero_points: [i32; 2],
    pub epilogue: Epilogue,
}

/// Which of the library's promises an output is held to.
#[derive(Clone, Copy, PartialEq)]
pub enum Bound {
    PlainSums,
    Transform,
    Fast,
}

impl Bound {
    /// The promise for a plan with this name.
    pub fn of(name: &str) -> Bound {
        if name.split(' ').any(|word| word == "fast") {
            Bound::Fast
        } else if name.starts_with("gemm") || name.starts_with("direct") {
            Bound::PlainSums
        } else {
            Bound::Transform
        }
    }

    /// What the promise allows beyond the error of plain sums, over `sum|w|`, given the largest
    /// input of the output's window.
    fn allowance(self, largest_input: f64) -> f64 {
        match self {
            Bound::PlainSums => 0.0,
            // A transform keeps one bound over the image, and another over the output's own window.
            Bound::Transform => (5e-6 * FLOAT_BOUND).min(1e-4 * largest_input),
            Bound::Fast => 4e-3 * largest_input,
        }
    }
}

pub struct Verdict {
    pub compared: usize,
    pub outputs: usize,
    /// The first wrong elements, in words.
    pub mismatches: Vec<String>,
}

impl Verdict {
    pub fn is_valid(&self) -> bool {
        self.mismatches.is_empty()
    }
}

/// The terms of one output.
#[derive(Default)]
struct Sum {
    rounded: f64,
    /// What the additions have rounded away.
    lost: f64,
    /// The sum of the terms' magnitudes.
    magnitude: f64,
    largest_input: f64,
}

impl Sum {
    fn add(&mut self, term: f64) {
        let next = self.rounded + term;
        let taken = next - self.rounded;
        self.lost += (self.rounded - (next - taken)) + (term - taken);
        self.rounded = next;
        self.magnitude += term.abs();
    }
}

impl<W: Sample> Reference<'_, W> {
    /// Compares `output` with the convolution of `input`, plus `addend`.
    pub fn check<X: Sample, Y: Sample>(
        &self,
        input: &[X],
        addend: Option<&[Y]>,
        output: &[Y],
        bound: Bound,
    ) -> Verdict {
        self.check_within(BUDGET, input, addend, output, bound)
    }

    fn check_within<X: Sample, Y: Sample>(
        &self,
        budget: usize,
        input: &[X],
        addend: Option<&[Y]>,
        output: &[Y],
        bound: Bound,
    ) -> Verdict {
        let problem = self.problem;
        let source = Shape::new(self.layout, problem.channels, &problem.input_size());
        let target = Shape::new(self.layout, problem.filters, &problem.output_size());
        let norm = |filter: usize| {
            if bound == Bound::PlainSums {
                0.0
            } else {
                self.filter_norm(filter)
            }
        };
        let norms: Vec<f64> = (0..problem.filters).map(norm).collect();
        let summing_error = (4.0 + 2.0 * (problem.depth() as f64).sqrt()) / f64::from(1 << 24);

        let mismatch = |index: usize| {
            let place = target.place(index);
            let extras = [
                self.epilogue.bias.get(place.channel).copied(),
                addend.map(|addend| addend[index].widen()),
            ];
            let mut terms = self.sum(input, &source, place);
            extras
                .into_iter()
                .flatten()
                .for_each(|extra| terms.add(extra));
            let sum = terms.rounded + terms.lost;
            let wanted = self.finish(sum, place.channel);
            let got = output[index].widen();
            // An activation can put an integer on the other side of a tie.
            let allowed = Y::ROUNDING.map_or(
                f64::from(self.epilogue.activation.is_some()),
                |[relative, absolute]| {
                    let allowance = bound.allowance(terms.largest_input) * norms[place.channel];
                    let of_sum = Y::ERROR_SCALE * (summing_error * terms.magnitude + allowance);
                    let before_rounding = self.epilogue.activation.map_or(of_sum, |curve| {
                        curves::error(curve, sum, of_sum, Y::ERROR_SCALE)
                    });
                    before_rounding + (wanted.abs() + before_rounding) * relative + absolute
                },
            );
            let right = (got - wanted).abs() <= allowed;
            let position = &place.position[3 - problem.axes.len()..];
            (!right).then(|| {
                format!(
                    "image {}, channel {}, position {position:?}: {got}, expected {wanted}",
                    place.image, place.channel
                )
            })
        };

        let affordable = budget / (problem.depth() + COST_OF_A_PLACE);
        let compared = affordable
            .max(problem.batch * REGIONS)
            .max(problem.filters)
            .min(output.len());
        let index_of = |draw| {
            if compared == output.len() {
                draw
            } else {
                target.index(target.sampled(problem.batch, draw))
            }
        };
        let first_wrong = (0..compared)
            .into_par_iter()
            .find_first(|&draw| mismatch(index_of(draw)).is_some());
        let suspects = (first_wrong.unwrap_or(compared)..compared).map(index_of);
        // A NaN needs no sum to be found, so every output is searched for one.
        let first_nan = first_wrong
            .is_none()
            .then(|| output.par_iter().position_first(|&y| y.widen().is_nan()))
            .flatten();
        let mismatches = suspects
            .chain(first_nan)
            .filter_map(mismatch)
            .take(MISMATCHES_SHOWN)
            .collect();
        Verdict {
            compared,
            outputs: output.len(),
            mismatches,
        }
    }

    /// Where the weights of an output channel start, and the step from one input channel's to the
    /// next.
    fn filter_start(&self, filter: usize) -> (usize, usize) {
        let Problem {
            channels,
            filters,
            groups,
            transposed,
            ..
        } = *self.problem;
        let inputs = channels / groups;
        let outputs = filters / groups;
        let taps = self
            .problem
            .axes
            .iter()
            .map(|axis| axis.kernel)
            .product::<usize>();
        if transposed {
            (
                (filter / outputs * inputs * outputs + filter % outputs) * taps,
                outputs * taps,
            )
        } else {
            (filter * inputs * taps, taps)
        }
    }

    fn filter_norm(&self, filter: usize) -> f64 {
        let (start, step) = self.filter_start(filter);
        let inputs = self.problem.channels / self.problem.groups;
        let taps = self.problem.depth() / inputs;
        (0..inputs)
            .flat_map(|channel| &self.weights[start + channel * step..][..taps])
            .map(|&w| w.widen().abs())
            .sum()
    }

    /// The position that is read in place of one that may lie in the padding.
    fn source(&self, at: isize, size: isize) -> Option<usize> {
        let folded =
            |period: isize, turn: isize| at.rem_euclid(period).min(turn - at.rem_euclid(period));
        let source = match self.pad_mode {
            PaddingMode::Reflect => folded((2 * size - 2).max(1), 2 * size - 2),
            PaddingMode::Symmetric => folded(2 * size, 2 * size - 1),
            PaddingMode::Replicate => at.clamp(0, size - 1),
            PaddingMode::Circular => at.rem_euclid(size),
            _ => at,
        };
        source.try_into().ok()
    }

    /// The taps along an axis that meet the input at this output position, each with the position
    /// it reads.
    fn taps(&self, axis: Axis, output: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..axis.kernel).filter_map(move |tap| {
            let input = if self.problem.transposed {
                let spread = (output + axis.pads[0]).checked_sub(tap * axis.dilation)?;
                (spread % axis.stride == 0).then_some(spread / axis.stride)?
            } else {
                self.source(
                    (output * axis.stride + tap * axis.dilation) as isize - axis.pads[0] as isize,
                    axis.input as isize,
                )?
            };
            (input < axis.input).then_some((tap, input))
        })
    }

    /// The products of an output.
    fn sum<X: Sample>(&self, input: &[X], source: &Shape, place: Place) -> Sum {
        const POINT: Axis = Axis {
            input: 1,
            kernel: 1,
            stride: 1,
            dilation: 1,
            pads: [0; 2],
            output_padding: 0,
        };
        let Problem {
            channels,
            filters,
            groups,
            ..
        } = *self.problem;
        let [depth, height, width] = three_axes(&self.problem.axes, POINT);
        let [input_zero, weight_zero] = self.zero_points.map(f64::from);
        let first_channel = place.channel / (filters / groups) * (channels / groups);
        let (filter, weight_step) = self.filter_start(place.channel);

        let mut sum = Sum::default();
        for (t, d) in self.taps(depth, place.position[0]) {
            for (r, h) in self.taps(height, place.position[1]) {
                for (s, w) in self.taps(width, place.position[2]) {
                    let pixel = source.index(Place {
                        image: place.image,
                        channel: first_channel,
                        position: [d, h, w],
                    });
                    let tap = filter + (t * height.kernel + r) * width.kernel + s;
                    for channel in 0..channels / groups {
                        let x = input[pixel + channel * source.channel_stride].widen() - input_zero;
                        sum.add(
                            x * (self.weights[tap + channel * weight_step].widen() - weight_zero),
                        );
                        sum.largest_input = sum.largest_input.max(x.abs());
                    }
                }
            }
        }
        sum
    }

    fn finish(&self, sum: f64, channel: usize) -> f64 {
        let value = if self.epilogue.relu {
            sum.max(0.0)
        } else {
            sum
        };
        let activate = |value: f64, unit: f64| {
            self.epilogue
                .activation
                .map_or(value, |curve| activated(curve, value * unit) / unit)
        };
        let Some(Requantization {
            multipliers,
            output,
        }) = &self.epilogue.requantize
        else {
            return activate(value, 1.0);
        };
        let steps = activate(
            (value as f32 * multipliers[channel]).into(),
            output.scale.into(),
        );
        (steps.round_ties_even() + f64::from(output.zero_point)).clamp(0.0, 255.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the output of a 3x3 box filter over 4 images of ones, each 20x20, after `damage`.
    fn verdict(budget: usize, damage: impl FnOnce(&mut [f32])) -> Verdict {
        verdict_on(1.0, Bound::PlainSums, budget, damage)
    }

    /// Does what `verdict` does, over images of any one value, and for any bound.
    fn verdict_on<T: Sample + From<f32>>(
        value: f32,
        bound: Bound,
        budget: usize,
        damage: impl FnOnce(&mut [T]),
    ) -> Verdict {
        let axis = Axis {
            input: 20,
            kernel: 3,
            stride: 1,
            dilation: 1,
            pads: [0; 2],
            output_padding: 0,
        };
        let problem = Problem {
            batch: 4,
            channels: 1,
            filters: 1,
            groups: 1,
            transposed: false,
            axes: vec![axis; 2],
        };
        let reference = Reference {
            problem: &problem,
            layout: Layout::Nchw,
            pad_mode: PaddingMode::Zeros,
            weights: &[1f32; 9],
            zero_points: [0; 2],
            epilogue: Epilogue::default(),
        };
        let mut output = vec![T::from(9.0 * value); 4 * 18 * 18];
        damage(&mut output);
        reference.check_within(budget, &[value; 4 * 20 * 20], None, &output, bound)
    }

    #[test]
    fn a_small_error_is_found_and_placed() {
        assert!(verdict(BUDGET, |_| {}).is_valid());
        let mismatches = verdict(BUDGET, |output| {
            output[18 * 18 + 2 * 18 + 3] = 9.0 + 1.0 / 65536.0
        })
        .mismatches;
        assert_eq!(
            mismatches,
            ["image 1, channel 0, position [2, 3]: 9.000015258789063, expected 9"]
        );
    }

    #[test]
    fn f64_and_faint_windows_have_bounds_of_their_own() {
        for (error, is_valid) in [(2e-15, true), (1e-13, false)] {
            assert_eq!(
                verdict_on::<f64>(1.0, Bound::Transform, BUDGET, |output| output[5] += error)
                    .is_valid(),
                is_valid
            );
        }
        assert!(
            verdict_on::<f32>(0.5, Bound::Transform, BUDGET, |output| output[5] += 1e-5).is_valid()
        );
        assert!(
            !verdict_on::<f32>(0.001, Bound::Transform, BUDGET, |output| output[5] += 1e-5)
                .is_valid()
        );
    }

    #[test]
    fn the_fast_precision_has_a_bound_of_its_own() {
        let bound = Bound::of("winograd F(4x4) fast joined");
        for (error, is_valid) in [(0.017, true), (0.019, false)] {
            assert_eq!(
                verdict_on::<f32>(0.5, bound, BUDGET, |output| output[5] += error).is_valid(),
                is_valid
            );
        }
    }

    #[test]
    fn the_smallest_sample_holds_every_corner_of_every_image() {
        let whole = verdict(0, |_| {});
        assert!(whole.is_valid() && whole.compared < whole.outputs);
        for index in (0..4)
            .flat_map(|image| [0, 17, 17 * 18, 18 * 18 - 1].map(|corner| image * 18 * 18 + corner))
        {
            assert!(
                !verdict(0, |output| output[index] = 8.0).is_valid(),
                "element {index}"
            );
        }
    }

    #[test]
    fn a_nan_is_found_outside_the_sample() {
        for index in 100..120 {
            assert!(
                !verdict(0, |output| output[index] = f32::NAN).is_valid(),
                "element {index}"
            );
        }
    }
}
