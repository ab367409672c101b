//! Filters of signals and images: outer products, axes of one tap, and kernels as large as the
//! data.

use conv_gemm::{Algorithm, Conv, Isa, PaddingMode, f16};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::case::*;
use crate::common::{instruction_sets, noise, seeded, uniform};
use crate::family::*;
use crate::floats::{Real, check, check_on, check_typed, typed};
use crate::integers::check_requantized;
use crate::promises::check_same_bits;
use crate::regions;

const SEPARABLE: &str = "direct separable";
const GREY: Family = Family {
    ranks: &[2, 2, 3],
    kernels: &[1, 2, 3, 5, 9, 14],
    strides: &[1],
    dilations: &[1, 1, 1, 2, 3],
    groups: &[1, 1, 3],
    channels: &[1],
    filters: &[1, 1, 2],
    transposed: false,
};

/// Each filter is the outer product of its own lines.
fn outer_products(case: &Case, line: impl Fn(u64, usize) -> Vec<f64>) -> Vec<f64> {
    let filter = |filter: usize| {
        case.axes
            .iter()
            .enumerate()
            .fold(vec![1.0], |outer, (index, axis)| {
                let line = line((3 * filter + index) as u64, axis.kernel);
                outer
                    .iter()
                    .flat_map(|outer| line.iter().map(move |weight| outer * weight))
                    .collect()
            })
    };
    (0..case.output_channels()).flat_map(filter).collect()
}

fn random_line(seed: u64, taps: usize) -> Vec<f64> {
    typed(uniform(seed, taps))
}

fn singles(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn in_any_mode(cases: impl Strategy<Value = Case>) -> impl Strategy<Value = Case> {
    (cases, select(PaddingMode::ALL)).prop_map(|(case, padding_mode)| Case {
        padding_mode,
        ..case
    })
}

/// Layers with taps along two axes or three.
fn planar() -> impl Strategy<Value = Case> {
    in_any_mode(GREY.cases()).prop_filter("passes", |case| {
        case.axes.iter().filter(|axis| axis.kernel > 1).count() > 1
    })
}

/// Layers into which axes of one tap are put, before, between or after their own.
fn with_single_taps() -> impl Strategy<Value = Case> {
    let family = Family {
        ranks: &[1, 2],
        strides: &[1, 1, 1, 2],
        channels: &[1, 1, 1, 3],
        ..GREY
    };
    let added =
        proptest::collection::vec((any::<Index>(), select(&[1, 1, 2, 3, 5, 17][..]), 0..16), 2);
    (in_any_mode(family.cases()), added).prop_map(|(mut case, added)| {
        for (at, input, kind) in added.into_iter().take(3 - case.axes.len()) {
            let at = if kind % 2 == 0 {
                case.axes.len()
            } else {
                at.index(case.axes.len() + 1)
            };
            // With a pad or a stride, such an axis has to stay.
            let axis = Case::plain(1, 1, &[input], 1, usize::from(kind < 2)).axes[0];
            case.axes.insert(
                at,
                Axis {
                    stride: if kind > 13 { 3 } else { 1 },
                    ..axis
                },
            );
        }
        case
    })
}

fn check_separable<T: Real>(case: &Case, input: Vec<f32>, weights: &[T::Sum]) {
    let bias = typed(uniform(3, case.output_channels()));
    check_typed::<T>(
        &instruction_sets(),
        case,
        Way::Named(SEPARABLE),
        &typed(input),
        weights,
        &bias,
    );
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn outer_products_keep_the_bound_of_plain_sums(
        case in planar(),
        kind in 0..4,
        odd in select(&[0.5, 1e20, f32::NAN, f32::INFINITY][..]),
    ) {
        let weights = outer_products(&case, random_line);
        let mut input = uniform(1, case.input_len());
        input[case.seed as usize % case.input_len()] = odd;
        match kind {
            0 => check_separable::<f64>(&case, input, &weights),
            1 => check_separable::<f16>(&case, input, &singles(&weights)),
            _ => check_separable::<f32>(&case, input, &singles(&weights)),
        }
    }

    #[test]
    fn outer_products_of_whole_numbers_are_exact(case in planar()) {
        let whole = |seed: u64, taps: usize| {
            noise(seed, taps)
                .enumerate()
                .map(|(tap, bits)| {
                    if tap == 1 {
                        3.0
                    } else {
                        f64::from(bits >> 9 & 7) - 3.0
                    }
                })
                .collect()
        };
        let conv = case.conv(&singles(&outer_products(&case, whole)));
        let input: Vec<f32> = noise(1, case.input_len())
            .map(|bits| (bits >> 9 & 255) as f32)
            .collect();
        let residual = vec![1.0; case.output_len()];
        let outputs = [SEPARABLE, "direct pixels"].map(|name| {
            case.run(
                &case.plan_as(&conv, Way::Named(name), Isa::best()),
                &input,
                &residual,
            )
        });
        prop_assert!(outputs[0] == outputs[1]);
    }

    #[test]
    fn outer_products_have_the_same_bits_in_any_cut(
        case in planar(),
        isa in select(instruction_sets()),
        cuts: [[Index; 2]; 3],
    ) {
        // Another seed would ask for f64, in which these weights are no outer products.
        let case = Case {
            seed: case.seed | 1,
            batch: 1,
            ..case
        };
        let weights = singles(&outer_products(&case, random_line));
        check_same_bits(&case, Way::Named(SEPARABLE), |_, own| {
            own.copy_from_slice(&weights)
        });
        let plan = case.plan_as(&case.conv(&weights), Way::Named(SEPARABLE), isa);
        regions::check(
            &case,
            &plan,
            &uniform(1, case.input_len()),
            &uniform(2, case.output_len()),
            &cuts,
        );
    }

    #[test]
    fn axes_of_one_tap_change_no_result(
        case in with_single_taps(),
        number in 0..1000_usize,
        cuts: [[Index; 2]; 3],
    ) {
        check::<f32>(&case, Algorithm::Auto);
        check_requantized(&case, Algorithm::Auto.into());
        let conv = case.conv(&uniform(case.seed ^ 2, case.weights_len()));
        let plan = case.plan_as(&conv, Way::Numbered(number), Isa::best());
        check_on::<f32>(
            &[Isa::best()],
            &case,
            Way::Numbered(number),
            uniform(1, case.input_len()),
        );
        regions::check(
            &case,
            &plan,
            &uniform(1, plan.input_len()),
            &uniform(2, plan.output_len()),
            &cuts,
        );
    }
}

fn gaussian(taps: usize) -> Vec<f64> {
    (0..taps)
        .map(|tap| {
            (-(6.0 * (tap as f64 / (taps - 1) as f64 - 0.5)).powi(2) / 2.0).exp() / taps as f64
        })
        .collect()
}

#[test]
fn the_planner_finds_an_outer_product_but_not_one_that_is_nearly_so() {
    for size in [&[400, 600][..], &[400, 600, 3]] {
        let mut case = Case::plain(1, 1, size, 9, 4);
        case.axes[2..]
            .iter_mut()
            .for_each(|axis| (axis.kernel, axis.pads) = (1, [0; 2]));
        let mut weights = outer_products(
            &case,
            |_, taps| if taps > 1 { gaussian(taps) } else { vec![1.0] },
        );
        let conv = case.conv(&singles(&weights));
        assert_eq!(case.plan(&conv).name(), SEPARABLE);
        assert_ne!(case.plan(&conv.strict()).name(), SEPARABLE);
        assert_eq!(
            case.plan(&case.conv_by(&weights, Conv::from_f64)).name(),
            SEPARABLE
        );

        weights[0] *= 1.0 + 1e-13;
        assert_ne!(
            case.plan(&case.conv_by(&weights, Conv::from_f64)).name(),
            SEPARABLE
        );
        weights[0] *= 1.0 + 1e-5;
        assert_ne!(case.plan(&case.conv(&singles(&weights))).name(), SEPARABLE);
    }
}

#[test]
fn outer_products_at_the_limits() {
    let mut case = Case {
        seed: 0,
        ..Case::plain(1, 1, &[1, 30, 40], 9, 0)
    };
    (case.axes[0].kernel, case.axes[0].dilation) = (1, 1 << 55);
    check_separable::<f32>(&case, uniform(1, 1200), &[1.0; 81]);

    let faint = case
        .plan(&case.conv(&[1e20_f32; 81]).algorithm(Algorithm::Direct))
        .run(&[1e-42; 1200])
        .unwrap();
    assert!(
        faint
            .iter()
            .all(|got| (got / (81.0 * 1e20 * 1e-42_f32) - 1.0).abs() < 1e-5)
    );
}

#[test]
fn axes_of_one_tap_cost_nothing() {
    let counts = |size: &[usize], kernel: &[usize], dilation: &[usize]| {
        let conv = Conv::new(
            &uniform(1, kernel.iter().product()),
            &[&[1, 1], kernel].concat(),
        );
        conv.dilation(dilation.to_vec())
            .plan(size)
            .unwrap()
            .counts()
    };
    let plane = counts(&[256, 256], &[20, 20], &[1]);
    assert_eq!(counts(&[256, 256, 1], &[20, 20, 1], &[1]), plane);
    assert_eq!(counts(&[256, 1, 256], &[20, 1, 20], &[1]), plane);
    assert_eq!(
        counts(&[48_000, 2], &[4800, 1], &[1]),
        counts(&[96_000], &[4800], &[2])
    );
}

#[test]
fn one_long_filter_in_the_phases_of_its_signal() {
    let layers = [
        Case::plain(1, 1, &[3000], 700, 100),
        Case::plain(1, 3, &[900], 333, 332),
        Case::plain(3, 1, &[900], 200, 7),
        Case::plain(1, 1, &[1500], 100, 0).with_axes(|axis| (axis.stride, axis.dilation) = (2, 3)),
        Case::plain(1, 1, &[40, 70], 33, 16),
        Case {
            groups: 2,
            ..Case::plain(1, 1, &[9, 10, 40], 9, 4)
        },
    ];
    for (case, isa) in layers
        .iter()
        .flat_map(|case| instruction_sets().into_iter().map(move |isa| (case, isa)))
    {
        let case = Case {
            cut_for: Some(FINEST),
            ..case.clone()
        };
        check_phases::<f32>(&case, isa);
        check_phases::<f64>(&case, isa);
    }
}

#[test]
fn phases_of_many_flat_channels_do_not_drift() {
    for isa in instruction_sets() {
        let case = Case {
            seed: 0,
            ..Case::plain(32, 1, &[500], 16, 0)
        };
        let weights = vec![0.1; case.weights_len()];
        let names = case.conv(&weights).isa(isa).variants(&[500]).unwrap();
        let name = names
            .into_iter()
            .find(|name| name.ends_with(" phases"))
            .unwrap()
            .leak();
        check_typed::<f32>(
            &[isa],
            &case,
            Way::Named(name),
            &vec![0.7; case.input_len()],
            &weights,
            &[0.0],
        );
    }
}

fn check_phases<T: Real>(case: &Case, isa: Isa) {
    let (weights, bias) = (
        typed(uniform(2, case.weights_len())),
        typed(uniform(3, case.output_channels())),
    );
    let mut names = T::conv(case, &weights, &bias)
        .isa(isa)
        .variants(&case.along(|axis| axis.input))
        .unwrap();
    names.retain(|name| name.ends_with(" phases"));
    let mut input = uniform(1, case.input_len());
    input[case.input_len() / 9] = 1e9;
    for name in [&names[0], &names[names.len() - 1]] {
        check_typed::<T>(
            &[isa],
            case,
            Way::Named(name.clone().leak()),
            &typed(input.clone()),
            &weights,
            &bias,
        );
    }
}

/// A filter of a few echoes has outputs that are quick to check.
#[test]
fn no_filter_is_too_large_for_the_fft() {
    for (size, taps) in [
        (&[1_200_000][..], 1_200_000_usize),
        (&[520, 520], 520),
        (&[64, 70, 70], 63),
    ] {
        let case = Case::plain(1, 1, size, taps, taps / 2);
        let echoes = [0, case.taps() / 3, case.taps() / 2, case.taps() - 1];
        let weights: Vec<_> = (0..case.taps())
            .map(|tap| f32::from(echoes.contains(&tap)))
            .collect();
        let plan = case.plan(&case.conv(&weights));
        assert_eq!(plan.algorithm(), Algorithm::Fft, "{size:?}");

        let input = uniform(1, case.input_len());
        let output = plan.run(&input).unwrap();
        let under = |mut output: usize, mut tap: usize| {
            let (mut index, mut step) = (0, 1);
            for (&size, &outputs) in size.iter().zip(plan.output_size()).rev() {
                index += step
                    * (output % outputs + tap % taps)
                        .checked_sub(taps / 2)
                        .filter(|&at| at < size)?;
                (output, tap, step) = (output / outputs, tap / taps, step * size);
            }
            Some(input[index])
        };
        for (at, got) in output.iter().enumerate() {
            let wanted: f32 = echoes.iter().filter_map(|&tap| under(at, tap)).sum();
            assert!(
                (got - wanted).abs() <= 5e-6 * 0.5 * echoes.len() as f32,
                "{got} at {at} of {size:?}, not {wanted}"
            );
        }
    }
}
