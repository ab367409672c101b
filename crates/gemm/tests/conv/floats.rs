use conv_gemm::{Algorithm, Conv, Float, Isa, Layout, Padding, bf16, f16};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};

pub trait Real: Float {
    /// Half the distance from 1 to the next number, and the smallest step.
    const ROUNDING: [f64; 2];
    fn from(value: f32) -> Self;
}

impl Real for f32 {
    const ROUNDING: [f64; 2] = [f32::EPSILON as f64 / 2.0, 1e-42];
    fn from(value: f32) -> f32 {
        value
    }
}

impl Real for f16 {
    const ROUNDING: [f64; 2] = [1.0 / 2048.0, 6e-8];
    fn from(value: f32) -> f16 {
        f16::from_f32(value)
    }
}

impl Real for bf16 {
    const ROUNDING: [f64; 2] = [1.0 / 256.0, 1e-40];
    fn from(value: f32) -> bf16 {
        bf16::from_f32(value)
    }
}

fn widened<T: Real>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value.into())).collect()
}

/// Holds a case to the promised error on every instruction set.
pub fn check<T: Real>(case: &Case, way: impl Into<Way>) {
    check_input::<T>(case, way, uniform(case.seed, case.input_len()));
}

pub fn check_input<T: Real>(case: &Case, way: impl Into<Way>, input: Vec<f32>) {
    check_on::<T>(&instruction_sets(), case, way.into(), input);
}

pub fn check_on<T: Real>(isas: &[Isa], case: &Case, way: Way, input: Vec<f32>) {
    check_weights::<T>(isas, case, way, input, uniform(case.seed ^ 2, case.weights_len()));
}

pub fn check_weights<T: Real>(isas: &[Isa], case: &Case, way: Way, input: Vec<f32>, weights: Vec<f32>) {
    let typed = |values: Vec<f32>| values.into_iter().map(<T as Real>::from).collect::<Vec<T>>();
    let (input, residual) = (typed(input), typed(uniform(case.seed ^ 1, case.output_len())));
    let bias = uniform(case.seed ^ 3, case.output_channels());
    let [low, high] = [[f32::NEG_INFINITY, f32::INFINITY], [0.0, f32::INFINITY], [-0.25, 0.5]][case.seed as usize % 3];
    let (x, w, r) = (widened(&input), widened(&weights), widened(&residual));
    let reference = case.reference(&x, &w);
    let mut norms = vec![0.0; case.output_channels()];
    w.iter().enumerate().for_each(|(index, weight)| norms[case.channel_of_weight(index)] += weight.abs());
    let images = x.chunks(x.len() / case.batch);
    let ordinary = |x: &f64| Some(x.abs()).filter(|&size| size < 2_f64.powi(60));
    let loudest: Vec<f64> = images.map(|image| image.iter().filter_map(ordinary).fold(0.0, f64::max)).collect();

    let conv = case.conv(&weights).activations::<T>().bias(&bias).clamp(low, high);
    for &isa in isas {
        let plan = case.plan_as(&conv, way, isa);
        let transforms = ![Algorithm::Gemm, Algorithm::Direct].contains(&plan.algorithm());
        for (index, got) in widened(&case.run(&plan, &input, &residual)).into_iter().enumerate() {
            let (channel, image) = (case.channel_of_output(index), index / (case.output_len() / case.batch));
            let extras = [f64::from(bias[channel]), if case.residual == Residual::None { 0.0 } else { r[index] }];
            let wanted = (reference[index][0] + extras[0] + extras[1]).clamp(low.into(), high.into());
            let magnitude = reference[index][1] + extras[0].abs() + extras[1].abs();
            let allowed = (4.0 + 2.0 * ((case.taps() * case.channels) as f64).sqrt()) * f32::ROUNDING[0] * magnitude
                + if transforms { 5e-6 * loudest[image] * norms[channel] } else { 0.0 }
                + wanted.abs() * T::ROUNDING[0]
                + T::ROUNDING[1];
            let is_right = match magnitude.is_finite() {
                true => (got - wanted).abs() <= allowed,
                false => got == wanted || got.is_nan() && wanted.is_nan(),
            };
            assert!(is_right, "{} on {isa}: {got} at {index}, not {wanted}\n{case:?}", plan.name());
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
    fn direct(case in prop_oneof![SIXTEEN.cases(), any_kind(), Family { filters: &[1, 2, 3], ..ANY }.cases()]) {
        check::<f32>(&case, Algorithm::Direct);
    }

    #[test]
    fn auto(case in any_kind()) {
        check::<f32>(&case, Algorithm::Auto);
    }

    #[test]
    fn half_precision(case in any_kind(), brain: bool) {
        if brain { check::<bf16>(&case, Algorithm::Auto) } else { check::<f16>(&case, Algorithm::Auto) }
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
        }
    }
    for width in 1..=70 {
        for filters in [1, 2, 3] {
            check::<f32>(
                &Case { threads: 1, ..Case::plain(2, filters, &[3 + width % 5, width], 3, 1) },
                Algorithm::Direct,
            );
        }
    }
    for (groups, width) in (2..=35).flat_map(|groups| [1, 7, 8, 9, 26].map(|width| (groups, width))) {
        let narrow = 1 + width % 3;
        let case = Case { groups, threads: 1, ..Case::plain(narrow, narrow, &[3, width], 1 + groups % 7, 3) };
        case.layouts().iter().for_each(|case| check::<f32>(case, Algorithm::Direct));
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
        Case::plain(2, 2, &[3], 2, 0).with_axes(|axis| (axis.dilation, axis.pads) = (1 << 50, [1 << 50, 0])),
        Case { groups: 20, ..Case::plain(1, 1, &[3, 3], 2, 0) }.with_axes(|axis| axis.stride = 1 << 55),
        Case { groups: 20, ..Case::plain(1, 1, &[3, 9], 2, 0) }
            .with_axes(|axis| (axis.dilation, axis.pads) = (1 << 54, [1 << 54, 0])),
        Case { groups: 300, ..Case::plain(1, 1, &[40, 70], 3, 1) },
        // Filters far longer than their input, in pieces.
        Case::plain(2, 1, &[10], 3000, 2999),
        Case::plain(1, 2, &[5, 70], 60, 40),
        Case { transposed: true, ..Case::plain(2, 3, &[7], 2000, 0) },
        // A single pixel, whose every tap is a phase.
        Case { transposed: true, batch: 5, ..Case::plain(9, 1, &[1, 1], 28, 0) },
        Case { transposed: true, residual: Residual::Other, ..Case::plain(4, 20, &[1, 3], 5, 2) }
            .with_axes(|axis| (axis.dilation, axis.output_padding) = (2, 1)),
        // Too deep and too dilated for a window.
        Case::plain(900, 9, &[24, 24], 3, 11).with_axes(|axis| axis.dilation = 11),
        Case { batch: 300, ..Case::plain(5, 9, &[1, 2], 1, 0) },
        Case { transposed: true, ..Case::plain(4, 2100, &[3, 3], 1, 0) }
            .with_axes(|axis| (axis.stride, axis.output_padding) = (3, 2)),
    ];
    for case in cases.iter().flat_map(Case::layouts) {
        check::<f32>(&case, Algorithm::Gemm);
        check::<f16>(&case, Algorithm::Direct);
        check::<f32>(&case, Algorithm::Auto);
    }
}

#[test]
fn same_padding_puts_the_odd_position_where_it_says() {
    let run = |conv: Conv, padding: Padding| {
        conv.stride(2).padding(padding).plan(&[4]).unwrap().run(&[1.0, 2.0, 3.0, 4.0]).unwrap()
    };
    let conv = Conv::new(&[1.0_f32, 10.0, 100.0], &[1, 1, 3]);
    assert_eq!(run(conv.clone(), Padding::SameUpper), [321.0, 43.0]);
    assert_eq!(run(conv.clone(), Padding::SameLower), [210.0, 432.0]);
    assert_eq!(run(conv.clone().transposed(), Padding::SameUpper), [1.0, 10.0, 102.0, 20.0, 203.0, 30.0, 304.0, 40.0]);
    assert_eq!(run(conv.transposed(), Padding::SameLower), [10.0, 102.0, 20.0, 203.0, 30.0, 304.0, 40.0, 400.0]);
}

#[test]
fn half_precision_sums_are_f32_and_rounded_once() {
    fn total<T: Real>(isa: Isa, layout: Layout, ones: usize) -> f32 {
        let one = vec![<T as Real>::from(1.0); ones];
        let conv = Conv::new(&vec![1.0_f32; ones], &[1, ones, 1]).activations::<T>().isa(isa).layout(layout);
        conv.plan(&[1]).unwrap().run(&one).unwrap()[0].into()
    }
    for (isa, layout) in instruction_sets().into_iter().flat_map(|isa| [(isa, Layout::Nchw), (isa, Layout::Nhwc)]) {
        // Ties go to the even neighbour, once downwards and once upwards.
        assert_eq!([8196, 8204].map(|ones| total::<f16>(isa, layout, ones)), [8192.0, 8208.0]);
        assert_eq!([8224, 8288].map(|ones| total::<bf16>(isa, layout, ones)), [8192.0, 8320.0]);
        let loud_nan = Conv::new(&[f32::from_bits(0x7fff_ffff)], &[1, 1, 1]).activations::<bf16>().isa(isa);
        assert!(loud_nan.plan(&[1]).unwrap().run(&[bf16::ONE]).unwrap()[0].is_nan());
    }
}

#[test]
fn an_empty_batch_gives_an_empty_output() {
    assert_eq!(Conv::new(&[1.0_f32; 9], &[1, 1, 3, 3]).plan(&[8, 8]).unwrap().run(&[]).unwrap(), [0.0; 0]);
}
