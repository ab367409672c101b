//! Activations, and the residual after them.

use std::f64::consts::{PI, SQRT_2};

use conv_gemm::{Activation, Conv, Element, Isa, Quantization, Run, Workspace, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::floats::{Real, any_kind, typed};
use crate::integers::{self, bytes};

fn written(value: f32) -> f64 {
    value.to_string().parse().unwrap()
}

fn exactly(activation: Activation, v: f64) -> f64 {
    let half_up = |v: f64| (1.0 + v.tanh()) / 2.0;
    match activation {
        Activation::LeakyRelu(slope) => v.max(0.0) + written(slope) * v.min(0.0),
        Activation::Elu(factor) => v.max(0.0) + written(factor) * v.min(0.0).exp_m1(),
        Activation::Sigmoid => half_up(v / 2.0),
        Activation::Tanh => v.tanh(),
        Activation::Silu => v * half_up(v / 2.0),
        Activation::HardSwish => v * (v / 6.0 + 0.5).clamp(0.0, 1.0),
        Activation::Gelu => v / 2.0 * (1.0 + libm::erf(v / SQRT_2)),
        Activation::GeluTanh => v * half_up((2.0 / PI).sqrt() * (v + 0.044715 * v * v * v)),
        Activation::HardSigmoid => (v / 6.0 + 0.5).clamp(0.0, 1.0),
        Activation::Mish => v * v.exp().ln_1p().tanh(),
        _ => unreachable!("{activation} has no reference"),
    }
}

fn applied(activation: Activation, isa: Isa, values: &[f32]) -> Vec<f32> {
    let conv = Conv::new(&[1.0_f32], &[1, 1, 1])
        .strict()
        .isa(isa)
        .activation(activation);
    conv.plan(&[values.len()]).unwrap().run(values).unwrap()
}

#[test]
fn each_keeps_its_bound_and_has_the_same_bits_everywhere() {
    let sizes = (0..=0x7f7f_ffff)
        .step_by(0x3_0001)
        .map(f32::from_bits)
        .chain((0..12_000).map(|step| step as f32 / 1000.0));
    let values: Vec<f32> = sizes
        .chain([f32::MAX])
        .flat_map(|size| [size, -size])
        .collect();
    for &activation in Activation::ALL
        .iter()
        .chain(&[Activation::LeakyRelu(-0.7), Activation::Elu(1.67)])
    {
        let outputs = applied(activation, Isa::Portable, &values);
        for (&v, &got) in values.iter().zip(&outputs) {
            let error = (f64::from(got) - exactly(activation, v.into())).abs();
            assert!(
                error <= 1e-6 * f64::from(v.abs().max(1.0)),
                "{activation} of {v} is {got}"
            );
        }
        for isa in instruction_sets() {
            assert!(
                applied(activation, isa, &values) == outputs,
                "{activation} on {isa}"
            );
        }
    }
}

#[test]
fn each_keeps_its_bound_in_f64() {
    let sizes = (0..0x7ff0_0000_0000_0000)
        .step_by(0x3_0000_0000_0001)
        .map(f64::from_bits)
        .chain((0..12_000).map(|step| f64::from(step) / 293.0));
    let values: Vec<f64> = sizes.flat_map(|size| [size, -size]).collect();
    let applied = |conv: Conv<f64>, isa: Isa| {
        conv.strict()
            .isa(isa)
            .plan(&[values.len()])
            .unwrap()
            .run(&values)
            .unwrap()
    };
    let identity = Conv::from_f64(&[1.0], &[1, 1, 1]);
    for &activation in Activation::ALL {
        let outputs = applied(identity.clone().activation(activation), Isa::Portable);
        for (&v, &got) in values.iter().zip(&outputs) {
            assert!(
                (got - exactly(activation, v)).abs() <= 1e-6 * f64::BOUNDS * v.abs().max(1.0),
                "{activation} of {v} is {got}"
            );
        }
        for isa in instruction_sets() {
            assert!(
                applied(identity.clone().activation(activation), isa) == outputs,
                "{activation} on {isa}"
            );
        }
    }
    let outputs = applied(
        identity
            .activation_f64(Activation::LeakyRelu(0.0), PI)
            .clamp_f64(-SQRT_2, 1.0 / 3.0),
        Isa::best(),
    );
    assert!(
        values
            .iter()
            .zip(outputs)
            .all(|(v, got)| got == (v.max(0.0) + PI * v.min(0.0)).clamp(-SQRT_2, 1.0 / 3.0))
    );
}

#[test]
fn a_nan_stays_and_infinities_reach_the_limits() {
    let infinity = f32::INFINITY;
    let limits = [
        [-infinity, infinity],
        [-1.0, infinity],
        [0.0, 1.0],
        [-1.0, 1.0],
    ]
    .into_iter()
    .chain([[0.0, infinity]; 4])
    .chain([[0.0, 1.0], [0.0, infinity]]);
    for (&activation, limits) in Activation::ALL.iter().zip(limits) {
        for isa in instruction_sets() {
            let got = applied(activation, isa, &[-infinity, infinity, f32::NAN]);
            let are_near =
                (0..2).all(|end| got[end] == limits[end] || (got[end] - limits[end]).abs() < 1e-10);
            assert!(
                are_near && got[2].is_nan(),
                "{activation} on {isa}: {got:?}"
            );
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Stages {
    activation: Option<Activation>,
    /// In place of the activation.
    has_slopes: bool,
    residual_last: bool,
    clamp: [f32; 2],
}

impl Stages {
    fn any() -> impl Strategy<Value = Stages> {
        let clamps = select(&[[f32::NEG_INFINITY, f32::INFINITY], [-0.1, 0.73]][..]);
        (
            proptest::option::weighted(0.8, select(Activation::ALL)),
            prop::bool::weighted(0.25),
            any::<bool>(),
            clamps,
        )
            .prop_map(|(activation, has_slopes, residual_last, clamp)| Stages {
                activation,
                has_slopes,
                residual_last,
                clamp,
            })
    }

    fn slope(channel: usize) -> f64 {
        (channel % 13) as f64 / 8.0 - 0.5
    }

    fn on<X: Element, Y: Element>(self, case: &Case, conv: Conv<X, Y>) -> Conv<X, Y> {
        let conv = self
            .activation
            .into_iter()
            .fold(conv.clamp(self.clamp[0], self.clamp[1]), Conv::activation);
        let slopes: Vec<_> = (0..case.output_channels()).map(Stages::slope).collect();
        let conv = if self.has_slopes {
            conv.prelu(&slopes)
        } else {
            conv
        };
        if self.residual_last {
            conv.residual_last()
        } else {
            conv
        }
    }

    /// The output for a sum and a residual, and by how much it may be off.
    fn of(self, (case, index): (&Case, usize), sum: f64, residual: f64, bounds: f64) -> (f64, f64) {
        let residual = if case.residual == Residual::None {
            0.0
        } else {
            residual
        };
        let (before, after) = if self.residual_last {
            (0.0, residual)
        } else {
            (residual, 0.0)
        };
        let v = sum + before;
        let activated = match self.has_slopes {
            true => v.max(0.0) + Stages::slope(case.channel_of_output(index)) * v.min(0.0),
            false => self
                .activation
                .map_or(v, |activation| exactly(activation, v)),
        };
        let allowed = 2e-6 * bounds * (sum.abs() + residual.abs()).max(1.0);
        (
            activated.clamp(written(self.clamp[0]), written(self.clamp[1])) + after,
            allowed,
        )
    }
}

/// The same plan without the stages gives the sums.
fn check_floats<T: Real<Sum: Real<Sum = T::Sum>>>(case: &Case, way: Way, stages: Stages) {
    let [input, residual] =
        [uniform(1, case.input_len()), uniform(2, case.output_len())].map(typed::<T>);
    let [weights, bias] = [
        uniform(3, case.weights_len()),
        uniform(4, case.output_channels()),
    ]
    .map(typed::<T::Sum>);
    let plain = Case {
        residual: Residual::None,
        ..case.clone()
    };
    let wide: Vec<T::Sum> = input.iter().map(|x| x.exactly()).collect();
    for isa in instruction_sets() {
        let plan = case.plan_as(&stages.on(case, T::conv(case, &weights, &bias)), way, isa);
        let name = Way::Named(plan.name().to_owned().leak());
        let sums = plain.run(
            &plain.plan_as(&T::Sum::conv(case, &weights, &bias), name, isa),
            &wide,
            &[],
        );
        for (index, got) in case.run(&plan, &input, &residual).into_iter().enumerate() {
            let (wanted, allowed) = stages.of(
                (case, index),
                sums[index].widened(),
                residual[index].widened(),
                T::BOUNDS,
            );
            let allowed = allowed + wanted.abs() * T::ROUNDING[0] + T::ROUNDING[1];
            assert!(
                (got.widened() - wanted).abs() <= allowed,
                "{} on {isa}: {got} at {index}, not {wanted}",
                plan.name()
            );
        }
    }
}

fn check_integers(case: &Case, way: Way, stages: Stages) {
    let (input, residual) = (
        bytes::<u8>(1, case.input_len()),
        bytes::<u8>(2, case.output_len()),
    );
    let unit = 2e-4 / ((case.taps() * case.channels) as f32).sqrt();
    let conv = case
        .conv(&bytes::<i8>(3, case.weights_len()))
        .input_quantization(Quantization::new(unit, 128));
    let conv = conv.bias(&uniform(4, case.output_channels()));
    let (to, other) = (Quantization::new(0.013, 90), Quantization::new(0.004, 140));
    let reals: Vec<f32> = residual
        .iter()
        .map(|&byte| other.scale * (byte as f32 - 140.0))
        .collect();
    let sums = Case {
        residual: Residual::None,
        ..case.clone()
    }
    .run(&case.plan(&conv.clone().dequantize()), &input, &[]);
    let wanted: Vec<_> = (0..sums.len())
        .map(|index| stages.of((case, index), sums[index].into(), reals[index].into(), 1.0))
        .collect();
    let mut first = None;
    for isa in integers::instruction_sets() {
        let floats = case.run(
            &case.plan_as(&stages.on(case, conv.clone().dequantize()), way, isa),
            &input,
            &reals,
        );
        let requantized = stages.on(
            case,
            conv.clone().requantize(to).residual_quantization(other),
        );
        let bytes = case.run(&case.plan_as(&requantized, way, isa), &input, &residual);
        for (index, &(wanted, allowed)) in wanted.iter().enumerate() {
            let steps = (wanted / f64::from(to.scale) + 90.0).clamp(0.0, 255.0);
            let are_right = (f64::from(floats[index]) - wanted).abs() <= allowed
                && (f64::from(bytes[index]) - steps).abs() < 0.501;
            assert!(
                are_right,
                "on {isa}: {} and {} at {index}, not {wanted} and {steps}",
                floats[index], bytes[index]
            );
        }
        let outputs = (floats, bytes);
        assert!(
            *first.get_or_insert_with(|| outputs.clone()) == outputs,
            "other bits on {isa}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn every_algorithm_in_floats(
        case in any_kind(),
        number in prop_oneof![0..4_usize, 0..1000_usize],
        stages in Stages::any(),
        kind in 0..5,
    ) {
        match kind {
            0 => check_floats::<f16>(&case, Way::Numbered(number), stages),
            1 => check_floats::<bf16>(&case, Way::Numbered(number), stages),
            2 => check_floats::<f64>(&case, Way::Numbered(number), stages),
            _ => check_floats::<f32>(&case, Way::Numbered(number), stages),
        }
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn every_algorithm_in_integers(
        case in any_kind(),
        number in prop_oneof![0..6_usize, 0..1000_usize],
        stages in Stages::any(),
    ) {
        check_integers(&case, Way::Numbered(number), stages);
    }
}

#[test]
fn slopes_follow_their_channels_where_pixels_lie_in_the_lanes() {
    let stages = Stages {
        activation: None,
        has_slopes: true,
        residual_last: false,
        clamp: [f32::NEG_INFINITY, f32::INFINITY],
    };
    let case = Case {
        layout: conv_gemm::Layout::Nchw,
        groups: 2,
        cut_for: Some(FINEST),
        ..Case::plain(3, 19, &[77], 1, 0)
    };
    for number in 0..4 {
        check_floats::<f32>(&case, Way::Numbered(number), stages);
    }
    let layer = Conv::new(&[1.0_f32; 3], &[3, 1, 1]);
    assert_eq!(
        layer
            .clone()
            .prelu(&[0.5])
            .plan(&[1])
            .unwrap()
            .run(&[-2.0])
            .unwrap(),
        [-1.0; 3]
    );
    assert!(
        layer
            .clone()
            .prelu(&[0.5; 2])
            .plan(&[1])
            .unwrap_err()
            .to_string()
            .contains("2 slopes")
    );
    assert!(
        layer
            .prelu(&[f32::NAN])
            .plan(&[1])
            .unwrap_err()
            .to_string()
            .contains("finite")
    );
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn a_full_output_has_the_sums_of_the_widened_input(
        case in any_kind(),
        number in 0..1000_usize,
    ) {
        let (input, residual) = (
            typed::<bf16>(uniform(1, case.input_len())),
            uniform(2, case.output_len()),
        );
        let conv = case
            .conv(&uniform(3, case.weights_len()))
            .activation(Activation::Mish);
        let plan = case.plan_as(
            &conv.clone().activations::<bf16>().full_output(),
            Way::Numbered(number),
            Isa::best(),
        );
        let twin = case.plan_as(
            &conv,
            Way::Named(plan.name().to_owned().leak()),
            Isa::best(),
        );
        let wide: Vec<f32> = input.iter().map(|&x| x.into()).collect();
        prop_assert!(
            case.run(&plan, &input, &residual) == case.run(&twin, &wide, &residual),
            "{}",
            plan.name()
        );
    }
}

#[test]
fn sums_take_their_residual_last_but_no_activation() {
    let (conv, mut output) = (
        Conv::new(&[-2_i8], &[1, 1, 1])
            .clamp(-5.0, 0.0)
            .residual_last(),
        [100, 100],
    );
    conv.plan(&[2])
        .unwrap()
        .run_with(
            Run::new(&[1, 9], &mut output).accumulate(),
            &mut Workspace::new(),
        )
        .unwrap();
    assert_eq!(output, [98, 95]);
    assert!(
        conv.activation(Activation::Silu)
            .plan(&[2])
            .unwrap_err()
            .to_string()
            .contains("silu needs real values")
    );
}

#[test]
fn names_round_trip_and_wrong_ones_are_explained() {
    for &activation in Activation::ALL {
        assert_eq!(activation.to_string().parse(), Ok(activation));
    }
    for (text, words) in [
        ("swish", "silu"),
        ("tanh:2", "takes no value"),
        ("elu:x", "not a number"),
        ("elu:inf", "finite"),
    ] {
        assert!(
            text.parse::<Activation>()
                .unwrap_err()
                .to_string()
                .contains(words),
            "{text}"
        );
    }
}
