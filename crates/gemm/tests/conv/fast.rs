//! The fast precision keeps its promises.

use conv_gemm::{
    Conv, Isa, Matrix, MatrixMut, PackedMatrix, PaddingMode, Precision, Workspace, bf16, f16,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::case::*;
use crate::common::{noise, notice, seeded, uniform};
use crate::family::*;
use crate::floats::{check_on, check_typed, widened};
use crate::promises::check_same_bits_in;
use crate::windows::spoilings;
use crate::{integers, regions};

/// The instruction sets that have scaled words, with what stands in for VNNI.
fn scaling_sets() -> Vec<Isa> {
    let mut isas = integers::instruction_sets();
    isas.retain(|isa| isa.require().unwrap().has_quick_shorts);
    if isas.is_empty() {
        notice("scaled words are not tested, because this CPU has none");
    }
    isas
}

/// The names of the plans that multiply scaled words.
fn fast_names(case: &Case, conv: &Conv, isa: Isa) -> Vec<&'static str> {
    let names = conv
        .clone()
        .precision(Precision::Fast)
        .isa(isa)
        .variants(&case.along(|axis| axis.input))
        .unwrap();
    let is_wanted = |name: &String| name.contains("fast") && !name.starts_with("direct");
    names
        .into_iter()
        .filter(is_wanted)
        .map(|name| &*name.leak())
        .collect()
}

fn layers() -> impl Strategy<Value = Case> {
    // One packet and several, with and without whole vectors.
    let wide = Family {
        channels: &[16, 17, 33, 64, 161, 257, 330],
        filters: &[1, 7, 16, 24, 40, 65],
        ..ANY
    };
    let deep = Family {
        channels: &[65, 700, 1300, 2100],
        ..POINTWISE
    };
    let families = [
        wide,
        wide,
        wide,
        deep,
        Family {
            transposed: true,
            ..wide
        },
    ];
    let cases = (0..families.len()).prop_flat_map(move |index| families[index].cases());
    (cases, select(PaddingMode::ALL)).prop_map(|(case, mode)| {
        let padding_mode = if case.transposed || case.seed % 2 == 0 {
            PaddingMode::Zeros
        } else {
            mode
        };
        Case {
            padding_mode,
            ..case
        }
    })
}

/// Without a bias, a residual or a clamp, which would hide the errors of faint outputs.
fn check_bare(isa: Isa, case: &Case, way: Way, input: &[f32], weights: &[f32]) {
    let case = Case {
        residual: Residual::None,
        seed: case.seed / 3 * 3,
        ..case.clone()
    };
    check_typed::<f32>(
        &[isa],
        &case,
        way,
        input,
        weights,
        &vec![0.0; case.output_channels()],
    );
}

/// Calls `check` with each plan of scaled words, of which there must be one.
fn for_each_plan(case: &Case, weights: &[f32], check: impl Fn(Isa, Way)) {
    for isa in scaling_sets() {
        let names = fast_names(case, &case.conv(weights), isa);
        assert!(!names.is_empty(), "{isa} has no scaled words for {case:?}");
        names
            .into_iter()
            .for_each(|name| check(isa, Way::Named(name)));
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn any_layer_keeps_its_bound(case in layers(), number in any::<usize>(), kind in 0..6) {
        let check = [check_on::<f16>, check_on::<bf16>]
            .get(kind as usize)
            .copied()
            .unwrap_or(check_on::<f32>);
        check(
            &scaling_sets(),
            &case,
            Way::Fast(number),
            uniform(case.seed, case.input_len()),
        );
    }

    #[test]
    fn data_of_any_range_keeps_the_bound(
        case in layers(),
        number in any::<usize>(),
        spoiling in spoilings(),
    ) {
        let mut input = uniform(1, case.input_len());
        spoiling.apply(&case, &mut input);
        // No sum of the largest fill value overflows.
        let terms = (case.taps() * case.channels) as f32;
        let weights: Vec<f32> = uniform(2, case.weights_len())
            .iter()
            .map(|weight| weight / terms)
            .collect();
        scaling_sets()
            .into_iter()
            .for_each(|isa| check_bare(isa, &case, Way::Fast(number), &input, &weights));
    }
}

proptest! {
    #![proptest_config(seeded(25))]

    #[test]
    fn threads_and_batches_change_no_bit(
        case in layers(),
        number in any::<usize>(),
        spoiling in spoilings(),
    ) {
        let spoil = |input: &mut [f32], _: &mut [f32]| {
            if number % 3 == 0 {
                spoiling.apply(&case, input)
            }
        };
        check_same_bits_in::<f32>(&scaling_sets(), &case, Way::Fast(number), spoil);
    }

    #[test]
    fn regions_change_no_bit(
        case in layers(),
        number in any::<usize>(),
        cuts in any::<[[Index; 2]; 3]>(),
        odd in any::<Index>(),
    ) {
        let case = Case { batch: 1, ..case };
        for isa in scaling_sets() {
            regions::check_floats(
                &case,
                Way::Fast(number),
                isa,
                &[(odd, [30.0, f32::INFINITY][number % 2])],
                &cuts,
            );
        }
    }
}

/// A sum is largest where a row is parallel to a filter. One weight alone fills 16 bits, and equal
/// ones round alike.
#[test]
fn operands_that_are_parallel_do_not_overflow() {
    for channels in [16, 64, 255, 256, 512] {
        let case = Case::plain(channels, channels, &[2 * channels], 1, 0);
        // Each filter is the last one turned by a channel, so all channels have nearly the same
        // factor.
        let signs: Vec<f32> = noise(1, channels)
            .map(|bits| if bits >> 31 == 0 { 1.0 } else { -1.0 })
            .collect();
        for used in [1, 4, 5, channels] {
            let weight = |filter: usize, channel: usize| {
                let place = (channel + filter) % channels;
                if place < used { signs[place] } else { 0.0 }
            };
            let weights: Vec<f32> = (0..channels * channels)
                .map(|at| weight(at / channels, at % channels))
                .collect();
            let pixel = |at: usize| {
                weight(at / 2 % channels, at / 2 / channels) * [f32::MAX / 1024.0, -0.7][at % 2]
            };
            let input: Vec<f32> = (0..case.input_len()).map(pixel).collect();
            for isa in scaling_sets() {
                check_bare(isa, &case, Way::Named("gemm fast"), &input, &weights);
            }
        }
    }
}

#[test]
fn inputs_and_weights_of_any_magnitude() {
    let case = Case::plain(40, 9, &[7, 9], 3, 1);
    for [of_input, of_weights] in [
        [6e38, 1e-3],
        [3e-38, 1e15],
        [1e35, 1e-33],
        [1e19, 1e16],
        [1e-20, 1.0],
    ] {
        let times = |values: Vec<f32>, factor: f64| -> Vec<f32> {
            values
                .into_iter()
                .map(|value| (f64::from(value) * factor) as f32)
                .collect()
        };
        let input = times(uniform(1, case.input_len()), of_input);
        let weights = times(uniform(2, case.weights_len()), of_weights);
        for_each_plan(&case, &weights, |isa, way| {
            check_bare(isa, &case, way, &input, &weights)
        });
    }
}

#[test]
fn infinities_meet_each_other_and_the_smallest_weights_as_in_floats() {
    for case in Case::plain(300, 20, &[6, 7], 3, 1).layouts() {
        let mut weights = uniform(2, case.weights_len());
        for (at, weight) in weights.iter_mut().enumerate() {
            // Filters 0 to 3 are positive, and channel 7 has no weights in odd filters.
            let is_missing = at / 9 % 300 == 7 && at / 2700 % 2 == 1;
            let size = if is_missing {
                0.0
            } else {
                [1e-20, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0][at % 7]
            };
            *weight = size * if at < 4 * 2700 { weight.abs() } else { *weight };
        }
        let mut input = uniform(1, case.input_len());
        for (channel, pixel, sign) in [
            (3, 0, 1.0),
            (7, 5, -1.0),
            (9, 21, 1.0),
            (10, 21, 1.0),
            (2, 41, 1.0),
            (5, 41, -1.0),
        ] {
            input[channel * 42 + pixel] = sign * f32::INFINITY;
            input[(channel + 200) * 42 + 24] = f32::INFINITY;
        }
        for_each_plan(&case, &weights, |isa, way| {
            check_bare(isa, &case, way, &input, &weights)
        });
    }
}

#[test]
fn a_window_too_large_for_the_scratch_is_scaled_tap_by_tap() {
    let spread = Case::plain(300, 8, &[70, 70], 3, 0).with_axes(|axis| axis.dilation = 31);
    let padded = spread
        .clone()
        .with_axes(|axis| (axis.dilation, axis.stride, axis.pads) = (37, 3, [11, 20]));
    let mirrored = Case {
        padding_mode: PaddingMode::Reflect,
        ..padded.clone()
    };
    for case in [spread, Case { batch: 2, ..padded }, mirrored]
        .iter()
        .flat_map(Case::layouts)
    {
        let mut input = uniform(1, case.input_len());
        input[70 * 70 * 200 + 3] = f32::INFINITY;
        check_on::<f32>(&scaling_sets(), &case, Way::Named("gemm fast"), input);
    }
}

#[test]
fn scratch_stays_within_its_bounds() {
    for (channels, kernel, dilation) in [
        (64, 3, 1),
        (1000, 3, 1),
        (2048, 3, 24),
        (30_000, 1, 1),
        (160, 13, 1),
    ] {
        for case in Case::plain(channels, 16, &[300, 2000], kernel, 1)
            .with_axes(|axis| axis.dilation = dilation)
            .layouts()
        {
            let weights = uniform(2, case.weights_len());
            for_each_plan(&case, &weights, |isa, way| {
                let plan = case.plan_as(&case.conv(&weights), way, isa);
                let bound = if plan.name().starts_with("gemm") {
                    2 << 20
                } else {
                    4 << 20
                };
                assert!(
                    pool(1).install(|| plan.workspace_bytes()) < bound,
                    "{way:?} on {isa}: {case:?}"
                );
            });
        }
    }
}

#[test]
fn each_channel_of_ordinary_data_is_right_to_its_own_size() {
    let plain = [
        Case::plain(520, 12, &[90], 1, 0),
        Case::plain(160, 8, &[12, 12], 3, 1),
    ];
    for case in plain
        .into_iter()
        .chain([Case::plain(48, 8, &[4, 8, 8], 3, 1)])
    {
        let sizes: Vec<f32> = uniform(5, case.channels)
            .iter()
            .map(|share| 1e4_f32.powf(*share))
            .collect();
        let mut input = uniform(1, case.input_len());
        let mut weights = uniform(2, case.weights_len());
        let flat = (
            vec![0.7; input.len()],
            weights.iter().map(|weight| weight.abs()).collect(),
        );
        input
            .iter_mut()
            .enumerate()
            .for_each(|(at, value)| *value *= sizes[at / case.input_pixels()]);
        for (at, weight) in weights.iter_mut().enumerate() {
            *weight *= 10_f32.powi(case.channel_of_weight(at) as i32 - 5)
                / sizes[at / case.taps() % case.channels];
        }
        for (input, weights) in [(input, weights), flat] {
            let reference = case.reference(&widened(&input), &widened(&weights));
            for_each_plan(&case, &weights, |isa, way| {
                let output = case.run(&case.plan_as(&case.conv(&weights), way, isa), &input, &[]);
                for (got, wanted) in output
                    .chunks(case.output_pixels())
                    .zip(reference.chunks(case.output_pixels()))
                {
                    let errors = got
                        .iter()
                        .zip(wanted)
                        .map(|(&got, wanted)| (f64::from(got) - wanted[0]).powi(2));
                    let error = errors.sum::<f64>()
                        / wanted.iter().map(|wanted| wanted[0].powi(2)).sum::<f64>();
                    assert!(
                        error.sqrt() <= 1.5e-3,
                        "{way:?} on {isa} is off by {:e}",
                        error.sqrt()
                    );
                }
            });
        }
    }
}

/// The hardest data for Winograd: every channel of a tile is as large as can be, in a pattern that
/// one position gathers.
#[test]
fn a_quiet_patch_at_any_depth_beside_loud_patterns() {
    let case = Case::plain(128, 4, &[12, 18], 3, 0);
    let weights = uniform(2, case.weights_len());
    for (octaves, pattern) in
        (1..8).flat_map(|octaves| (0..3).map(move |pattern| (octaves, pattern)))
    {
        let value = |(at, bits): (usize, u32)| {
            let [y, x] = [at / 18 % 12, at % 18];
            let sign = [0, x + y, (bits >> 31) as usize][pattern] % 2;
            [1.0, -1.0][sign]
                * if y % 8 >= 3 && x % 8 >= 3 {
                    0.5_f32.powi(octaves)
                } else {
                    1.0
                }
        };
        let input: Vec<f32> = noise(1, case.input_len()).enumerate().map(value).collect();
        for isa in scaling_sets() {
            check_bare(
                isa,
                &case,
                Way::Named("winograd F(4x4) fast"),
                &input,
                &weights,
            );
        }
    }
}

#[test]
fn weights_that_would_break_the_bound_keep_their_floats() {
    let case = Case::plain(256, 256, &[9], 1, 0);
    let diagonal = |other: f32| {
        (0..256 * 256)
            .map(|at| if at % 257 == 0 { 1.0 } else { other })
            .collect::<Vec<_>>()
    };
    for isa in scaling_sets() {
        assert_eq!(
            fast_names(&case, &case.conv(&diagonal(0.0)), isa),
            ["gemm fast"]
        );
        for other in [1e-9, 1e30, f32::INFINITY, f32::NAN] {
            assert_eq!(
                fast_names(&case, &case.conv(&diagonal(other)), isa),
                [""; 0],
                "{other}"
            );
        }
    }
}

#[test]
fn it_is_chosen_only_where_it_gains() {
    let plan = |case: &Case, isa: Isa, change: fn(Conv) -> Conv| {
        case.plan(&change(
            case.conv(&uniform(2, case.weights_len()))
                .precision(Precision::Fast)
                .isa(isa),
        ))
    };
    let wide = Case::plain(256, 256, &[14, 14], 1, 0);
    for isa in crate::common::instruction_sets() {
        let fast = plan(&wide, isa, |conv| conv);
        let full = plan(&wide, isa, |conv| conv.precision(Precision::Full));
        let scales = scaling_sets().contains(&isa);
        assert_eq!(fast.name() == "gemm fast", scales, "{isa}");
        assert_eq!(
            fast.weight_bytes() < full.weight_bytes() * 6 / 10,
            scales,
            "{isa}"
        );
        assert!(!plan(&wide, isa, Conv::reproducible).name().contains("fast"));
        for case in [
            Case::plain(3, 64, &[56, 56], 3, 1),
            Case::plain(64, 4, &[56, 56], 1, 0),
        ] {
            assert!(
                !plan(&case, isa, |conv| conv).name().contains("fast"),
                "{case:?} on {isa}"
            );
        }
    }
}

#[test]
fn it_is_refused_with_strict_and_in_other_types() {
    let errors = [
        Conv::new(&[1.0_f32], &[1, 1, 1])
            .strict()
            .precision(Precision::Fast)
            .plan(&[1])
            .unwrap_err(),
        Conv::from_f64(&[1.0], &[1, 1, 1])
            .precision(Precision::Fast)
            .plan(&[1])
            .unwrap_err(),
        Conv::new(&[1_i8], &[1, 1, 1])
            .precision(Precision::Fast)
            .plan(&[1])
            .unwrap_err(),
    ];
    for (error, cause) in errors.into_iter().zip(["strict", "f64", "u8"]) {
        assert!(
            matches!(&error, conv_gemm::Error::Invalid(text) if text.contains(cause)),
            "{error}"
        );
    }
}

#[test]
fn a_packed_matrix_takes_it_in_either_order() {
    let [rows, depth, columns] = [11, 300, 130];
    let a = uniform(1, rows * depth);
    let b = uniform(2, depth * columns);
    for isa in scaling_sets() {
        for (a, b) in [
            (
                Matrix::new(&a, rows, depth).unwrap(),
                Matrix::new(&b, depth, columns).unwrap(),
            ),
            (
                Matrix::new(&a, depth, rows).unwrap().transposed(),
                Matrix::new(&b, columns, depth).unwrap().transposed(),
            ),
        ] {
            let [full, fast] = [Precision::Full, Precision::Fast].map(|precision| {
                let packed = PackedMatrix::with_precision_and_isa(b, precision, isa).unwrap();
                assert_eq!(packed.precision(), precision);
                let mut c = vec![1.0; rows * columns];
                packed
                    .multiply_add(
                        a,
                        MatrixMut::new(&mut c, rows, columns).unwrap(),
                        &mut Workspace::new(),
                    )
                    .unwrap();
                c
            });
            assert!(
                full != fast
                    && full
                        .iter()
                        .zip(&fast)
                        .all(|(full, fast)| (full - fast).abs() < 2e-3),
                "{isa}"
            );
        }
    }
}
