//! The same bits on every instruction set.

use conv_gemm::{Activation, PaddingMode};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::floats::{Real, any_kind, typed};

/// The name of the plan, and a hash of the output that each instruction set is asserted to give.
fn outcome<T: Real>(case: &Case, way: Way, activation: Option<Activation>) -> (String, u64) {
    let [mut input, residual, weights, bias] = [
        case.input_len(),
        case.output_len(),
        case.weights_len(),
        case.output_channels(),
    ]
    .map(|len| uniform(len as u64, len));
    if case.seed.is_multiple_of(5) {
        input[0] = 1e30;
    }
    let conv = activation.into_iter().fold(
        T::conv(case, &typed(weights), &typed(bias)).reproducible(),
        conv_gemm::Conv::activation,
    );
    let [input, residual] = [input, residual].map(typed::<T>);
    let mut outcomes = instruction_sets().into_iter().map(|isa| {
        let plan = case.plan_as(&conv, way, isa);
        let bits = |value: f64| {
            if size_of::<T>() == 4 {
                u64::from((value as f32).to_bits())
            } else {
                value.to_bits()
            }
        };
        let add = |hash: u64, value: &T| {
            (hash ^ bits(value.widened()))
                .wrapping_mul(0x100_0000_01b3)
                .rotate_left(5)
        };
        (
            isa,
            (
                plan.name().to_owned(),
                case.run(&plan, &input, &residual).iter().fold(0, add),
            ),
        )
    });
    let (_, first) = outcomes.next().unwrap();
    outcomes.for_each(|(isa, outcome)| assert_eq!(outcome, first, "on {isa}: {case:?}"));
    first
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_candidate_has_the_same_bits(
        case in any_kind().prop_filter("quick on portable", |case| case.output_len() * case.taps() * case.channels < 2_000_000),
        number in prop_oneof![0..5_usize, 0..1000_usize],
        doubles in prop::bool::weighted(0.3),
    ) {
        let way = Way::Numbered(number);
        if doubles {
            outcome::<f64>(&case, way, None)
        } else {
            outcome::<f32>(&case, way, None)
        };
    }
}

/// These tie x86 to Arm, which never meet in one process.
#[test]
fn outputs_have_their_stored_hashes() {
    let (auto, dense) = (Way::Numbered(0), Case::plain(20, 18, &[12, 13], 3, 1));
    let layers = [
        (dense.clone(), auto, None),
        (
            dense.clone(),
            Way::Named("winograd F(4x4) short"),
            Some(Activation::Gelu),
        ),
        (
            Case {
                padding_mode: PaddingMode::Reflect,
                ..dense.clone()
            },
            Way::Named("gemm"),
            Some(Activation::Silu),
        ),
        (
            Case {
                transposed: true,
                ..dense.clone()
            }
            .with_axes(|axis| axis.stride = 2),
            auto,
            None,
        ),
        (
            Case {
                groups: 19,
                ..Case::plain(1, 1, &[9, 11], 5, 2)
            },
            Way::Named("direct groups"),
            None,
        ),
        (
            Case::plain(1, 2, &[30, 70], 5, 2)
                .with_axes(|axis| (axis.stride, axis.dilation) = (2, 3)),
            Way::Named("direct pixels"),
            None,
        ),
        (
            Case::plain(9, 10, &[30, 30], 16, 0),
            Way::Named("fft 20x32"),
            None,
        ),
        (
            Case::plain(1, 1, &[9000], 700, 0),
            auto,
            Some(Activation::Tanh),
        ),
        (Case::plain(3, 5, &[8, 9, 10], 3, 1), auto, None),
        (
            Case::plain(1, 1, &[9000], 700, 0),
            Way::Named("fft 1280 tiles"),
            Some(Activation::Tanh),
        ),
    ];
    let singles = layers
        .iter()
        .map(|(case, way, activation)| outcome::<f32>(case, *way, *activation));
    let doubles = [1, 2, 7]
        .map(|index| &layers[index])
        .map(|(case, way, activation)| outcome::<f64>(case, *way, *activation));
    let lines: String = singles
        .chain(doubles)
        .map(|(name, hash)| format!("{hash:016x} {name}\n"))
        .collect();
    assert_eq!(lines, include_str!("../stored/reproducible.txt"));
}
