use conv_gemm::{Algorithm, Conv, Element, Isa, Layout, Padding, PaddingMode, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::family::*;

pub trait Real: Element {
    /// Half the distance from 1 to the next number, and the smallest step.
    const ROUNDING: [f64; 2];
    /// How large the error bounds are against those of f32.
    const BOUNDS: f64;
    /// The type of the sums.
    type Sum: Real;

    /// In f64 it gets digits that f32 lacks.
    fn near(value: f32) -> Self;
    fn widened(self) -> f64;
    fn exactly(self) -> Self::Sum;
    fn conv(case: &Case, weights: &[Self::Sum], bias: &[Self::Sum]) -> Conv<Self>;
}

macro_rules! singles {
    ($($type:ty: $rounding:expr, $from:expr;)*) => {$(
        impl Real for $type {
            const ROUNDING: [f64; 2] = $rounding;
            const BOUNDS: f64 = 1.0;
            type Sum = f32;

            fn near(value: f32) -> Self {
                $from(value)
            }

            fn widened(self) -> f64 {
                self.into()
            }

            fn exactly(self) -> f32 {
                self.into()
            }

            fn conv(case: &Case, weights: &[f32], bias: &[f32]) -> Conv<Self> {
                case.conv(weights).activations().bias(bias)
            }
        }
    )*};
}

singles! {
    f32: [f32::EPSILON as f64 / 2.0, 1e-42], std::convert::identity;
    f16: [1.0 / 2048.0, 6e-8], f16::from_f32;
    bf16: [1.0 / 256.0, 1e-40], bf16::from_f32;
}

impl Real for f64 {
    const ROUNDING: [f64; 2] = [f64::EPSILON / 2.0, 1e-320];
    const BOUNDS: f64 = 1.0 / (1 << 29) as f64;
    type Sum = f64;

    fn near(value: f32) -> f64 {
        value as f64 * 0.987
    }

    fn widened(self) -> f64 {
        self
    }

    fn exactly(self) -> f64 {
        self
    }

    fn conv(case: &Case, weights: &[f64], bias: &[f64]) -> Conv<f64> {
        case.conv_by(weights, Conv::from_f64).bias_f64(bias)
    }
}

pub fn typed<T: Real>(values: Vec<f32>) -> Vec<T> {
    values.into_iter().map(T::near).collect()
}

pub fn widened<T: Real>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.widened()).collect()
}

/// Holds a case to the promised error on every instruction set.
pub fn check<T: Real>(case: &Case, way: impl Into<Way>) {
    check_input::<T>(case, way, uniform(case.seed, case.input_len()));
}

pub fn check_input<T: Real>(case: &Case, way: impl Into<Way>, input: Vec<f32>) {
    check_on::<T>(&instruction_sets(), case, way.into(), input);
}

pub fn check_on<T: Real>(isas: &[Isa], case: &Case, way: Way, input: Vec<f32>) {
    check_weights::<T>(
        isas,
        case,
        way,
        input,
        uniform(case.seed ^ 2, case.weights_len()),
    );
}

pub fn check_weights<T: Real>(
    isas: &[Isa],
    case: &Case,
    way: Way,
    input: Vec<f32>,
    weights: Vec<f32>,
) {
    check_typed::<T>(
        isas,
        case,
        way,
        &typed(input),
        &typed(weights),
        &typed(uniform(case.seed ^ 3, case.output_channels())),
    );
}

pub fn check_typed<T: Real>(
    isas: &[Isa],
    case: &Case,
    way: Way,
    input: &[T],
    weights: &[T::Sum],
    bias: &[T::Sum],
) {
    let residual = typed::<T>(uniform(case.seed ^ 1, case.output_len()));
    let [low, high] = [
        [f32::NEG_INFINITY, f32::INFINITY],
        [0.0, f32::INFINITY],
        [-0.25, 0.5],
    ][case.seed as usize % 3];
    let [x, w, r, b] = [
        widened(input),
        widened(weights),
        widened(&residual),
        widened(bias),
    ];
    let reference = case.reference(&x, &w);
    let mut norms = vec![0.0; case.output_channels()];
    w.iter()
        .enumerate()
        .for_each(|(index, weight)| norms[case.channel_of_weight(index)] += weight.abs());
    let finite = |x: &f64| Some(x.abs()).filter(|size| size.is_finite());
    let loudest: Vec<f64> = x
        .chunks(x.len() / case.batch)
        .map(|image| image.iter().filter_map(finite).fold(0.0, f64::max))
        .collect();

    let conv = T::conv(case, weights, bias).clamp(low, high);
    for &isa in isas {
        let plan = case.plan_as(&conv, way, isa);
        let transforms = ![Algorithm::Gemm, Algorithm::Direct].contains(&plan.algorithm());
        let is_fast = plan.name().contains("fast");
        for (index, got) in widened(&case.run(&plan, input, &residual))
            .into_iter()
            .enumerate()
        {
            let channel = case.channel_of_output(index);
            let image = index / (case.output_len() / case.batch);
            let [sum, magnitude, window] = reference[index];
            let extras = [
                b[channel],
                if case.residual == Residual::None {
                    0.0
                } else {
                    r[index]
                },
            ];
            let wanted = (sum + extras[0] + extras[1]).clamp(low.into(), high.into());
            let magnitude = magnitude + extras[0].abs() + extras[1].abs();
            let of_sums = (4.0 + 2.0 * ((case.taps() * case.channels) as f64).sqrt())
                * f32::ROUNDING[0]
                * magnitude;
            let of_transforms = if transforms {
                (5e-6 * loudest[image]).min(1e-4 * window)
            } else {
                0.0
            };
            let beyond_sums = if is_fast {
                4e-3 * window
            } else {
                of_transforms
            } * norms[channel];
            let underflow = if magnitude > 0.0 { T::ROUNDING[1] } else { 0.0 };
            let allowed =
                (of_sums + beyond_sums) * T::BOUNDS + wanted.abs() * T::ROUNDING[0] + underflow;
            let is_right = match magnitude.is_finite() {
                true => (got - wanted).abs() <= allowed,
                false => got == wanted || got.is_nan() && wanted.is_nan(),
            };
            assert!(
                is_right,
                "{} on {isa}: {got:e} at {index}, not {wanted:e} within {allowed:e}\n{case:?}",
                plan.name()
            );
        }
    }
}

pub const SIXTEEN: Family = Family {
    ranks: &[2],
    kernels: &[16],
    groups: &[1],
    channels: &[1, 2, 3, 8, 17],
    filters: &[1, 2, 3, 5, 8, 16, 33],
    ..ANY
};

pub fn any_kind() -> impl Strategy<Value = Case> {
    prop_oneof![3 => ANY.cases(), 1 => POINTWISE.cases(), 1 => TRANSPOSED.cases(), 1 => DEPTHWISE.cases(), 1 => NARROW.cases()]
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn gemm(case in any_kind()) {
        check::<f32>(&case, Algorithm::Gemm);
    }

    #[test]
    fn direct(
        case in prop_oneof![SIXTEEN.cases(), any_kind(), Family { filters: &[1, 2, 3], ..ANY }.cases()],
    ) {
        check::<f32>(&case, Algorithm::Direct);
    }

    #[test]
    fn auto(case in any_kind()) {
        check::<f32>(&case, Algorithm::Auto);
    }

    #[test]
    fn doubles(
        case in any_kind(),
        number in prop_oneof![0..4_usize, 0..1000_usize],
        mode in select(PaddingMode::ALL),
    ) {
        let padding_mode = if case.transposed {
            PaddingMode::Zeros
        } else {
            mode
        };
        check::<f64>(
            &Case {
                padding_mode,
                ..case
            },
            Way::Numbered(number),
        );
    }

    #[test]
    fn half_precision(case in any_kind(), brain: bool) {
        if brain {
            check::<bf16>(&case, Algorithm::Auto)
        } else {
            check::<f16>(&case, Algorithm::Auto)
        }
    }
}

#[test]
fn every_tile_and_tail() {
    for filters in 1..=81 {
        for pixels in 1..=9 {
            let case = Case {
                residual: Residual::Other,
                threads: 1,
                ..Case::plain(1 + (filters + pixels) % 9, filters, &[pixels], 1, 0)
            };
            check::<f32>(&case, Algorithm::Gemm);
            if filters <= 33 {
                check::<f64>(&case, Algorithm::Gemm);
            }
        }
    }
    for width in 1..=70 {
        for filters in [1, 2, 3] {
            check::<f32>(
                &Case {
                    threads: 1,
                    ..Case::plain(2, filters, &[3 + width % 5, width], 3, 1)
                },
                Algorithm::Direct,
            );
        }
    }
    for (groups, width) in (2..=35).flat_map(|groups| [1, 7, 8, 9, 26].map(|width| (groups, width)))
    {
        let narrow = 1 + width % 3;
        let case = Case {
            groups,
            threads: 1,
            ..Case::plain(narrow, narrow, &[3, width], 1 + groups % 7, 3)
        };
        case.layouts()
            .iter()
            .for_each(|case| check::<f32>(case, Algorithm::Direct));
    }
}

#[test]
fn awkward_shapes() {
    let cases = [
        Case::plain(4, 6, &[7, 1], 5, 2),
        Case::plain(3, 5, &[2, 2], 3, 7),
        Case::plain(16, 16, &[5, 5], 1, 2),
        Case::plain(1500, 20, &[5, 5], 3, 1),
        Case::plain(600, 1000, &[1, 1], 1, 0),
        Case::plain(2, 3, &[70_001], 9, 0),
        Case::plain(8, 8, &[9, 9], 3, 12).with_axes(|axis| axis.dilation = 12),
        Case::plain(3, 8, &[20, 20], 2, 0).with_axes(|axis| axis.stride = 5),
        Case::plain(1, 1, &[230, 420], 16, 0).with_axes(|axis| axis.dilation = 14),
        Case::plain(2, 2, &[3], 2, 0).with_axes(|axis| axis.stride = 1 << 50),
        Case::plain(2, 2, &[3], 2, 0)
            .with_axes(|axis| (axis.dilation, axis.pads) = (1 << 50, [1 << 50, 0])),
        Case {
            groups: 20,
            ..Case::plain(1, 1, &[3, 3], 2, 0)
        }
        .with_axes(|axis| axis.stride = 1 << 55),
        Case {
            groups: 20,
            ..Case::plain(1, 1, &[3, 9], 2, 0)
        }
        .with_axes(|axis| (axis.dilation, axis.pads) = (1 << 54, [1 << 54, 0])),
        Case {
            groups: 300,
            ..Case::plain(1, 1, &[40, 70], 3, 1)
        },
        // Filters far longer than their input, in pieces.
        Case::plain(2, 1, &[10], 3000, 2999),
        Case::plain(1, 2, &[5, 70], 60, 40),
        Case {
            transposed: true,
            ..Case::plain(2, 3, &[7], 2000, 0)
        },
        // A single pixel, whose every tap is a phase.
        Case {
            transposed: true,
            batch: 5,
            ..Case::plain(9, 1, &[1, 1], 28, 0)
        },
        Case {
            transposed: true,
            residual: Residual::Other,
            ..Case::plain(4, 20, &[1, 3], 5, 2)
        }
        .with_axes(|axis| (axis.dilation, axis.output_padding) = (2, 1)),
        Case {
            transposed: true,
            batch: 3,
            groups: 2,
            ..Case::plain(6, 150, &[1, 1, 1], 3, 0)
        }
        .with_axes(|axis| {
            (axis.stride, axis.dilation, axis.pads, axis.output_padding) = (3, 2, [1, 0], 2)
        }),
        // Too deep and too dilated for a window.
        Case::plain(900, 9, &[24, 24], 3, 11).with_axes(|axis| axis.dilation = 11),
        Case {
            batch: 300,
            ..Case::plain(5, 9, &[1, 2], 1, 0)
        },
        Case {
            transposed: true,
            ..Case::plain(4, 2100, &[3, 3], 1, 0)
        }
        .with_axes(|axis| (axis.stride, axis.output_padding) = (3, 2)),
    ];
    for case in cases.iter().flat_map(Case::layouts) {
        check::<f32>(&case, Algorithm::Gemm);
        check::<f16>(&case, Algorithm::Direct);
        check::<f32>(&case, Algorithm::Auto);
        check::<f64>(&case, Algorithm::Auto);
    }
}

#[test]
fn numbers_without_a_type_stay_f32() {
    let output = Conv::new(&[0.5; 2], &[1, 1, 2])
        .bias(&[1.0])
        .plan(&[2])
        .unwrap()
        .run(&[2.0, 4.0])
        .unwrap();
    assert_eq!((size_of_val(&output[0]), output[0].abs()), (4, 4.0));
}

#[test]
fn same_padding_puts_the_odd_position_where_it_says() {
    let run = |conv: Conv, padding: Padding| {
        conv.stride(2)
            .padding(padding)
            .plan(&[4])
            .unwrap()
            .run(&[1.0, 2.0, 3.0, 4.0])
            .unwrap()
    };
    let conv = Conv::new(&[1.0_f32, 10.0, 100.0], &[1, 1, 3]);
    assert_eq!(run(conv.clone(), Padding::SameUpper), [321.0, 43.0]);
    assert_eq!(run(conv.clone(), Padding::SameLower), [210.0, 432.0]);
    assert_eq!(
        run(conv.clone().transposed(), Padding::SameUpper),
        [1.0, 10.0, 102.0, 20.0, 203.0, 30.0, 304.0, 40.0]
    );
    assert_eq!(
        run(conv.transposed(), Padding::SameLower),
        [10.0, 102.0, 20.0, 203.0, 30.0, 304.0, 40.0, 400.0]
    );
}

#[test]
fn half_precision_sums_are_f32_and_rounded_once() {
    fn total<T: Real + conv_gemm::Float>(isa: Isa, layout: Layout, ones: usize) -> f32 {
        let one = vec![T::near(1.0); ones];
        let conv = Conv::new(&vec![1.0_f32; ones], &[1, ones, 1])
            .activations::<T>()
            .isa(isa)
            .layout(layout);
        conv.plan(&[1]).unwrap().run(&one).unwrap()[0].into()
    }
    for (isa, layout) in instruction_sets()
        .into_iter()
        .flat_map(|isa| [(isa, Layout::Nchw), (isa, Layout::Nhwc)])
    {
        // Ties go to the even neighbour, once downwards and once upwards.
        assert_eq!(
            [8196, 8204].map(|ones| total::<f16>(isa, layout, ones)),
            [8192.0, 8208.0]
        );
        assert_eq!(
            [8224, 8288].map(|ones| total::<bf16>(isa, layout, ones)),
            [8192.0, 8320.0]
        );
        for nan in [0x7fff_ffff, 0xffff_ffff, 0x7f80_0001].map(f32::from_bits) {
            let layer = Conv::new(&[nan], &[1, 1, 1]).activations::<bf16>().isa(isa);
            assert!(layer.plan(&[1]).unwrap().run(&[bf16::ONE]).unwrap()[0].is_nan());
        }
    }
}

#[test]
fn an_empty_batch_gives_an_empty_output() {
    assert_eq!(
        Conv::new(&[1.0_f32; 9], &[1, 1, 3, 3])
            .plan(&[8, 8])
            .unwrap()
            .run(&[])
            .unwrap(),
        [0.0; 0]
    );
}
