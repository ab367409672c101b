//! Data that is not random: fill values, channels that resemble each other, and flat images.

use conv_gemm::{Algorithm, Conv, Layout};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::floats::{check_input, check_weights};
use crate::promises::check_same_bits;
use crate::transforms::cases;

const ODD_VALUES: &[f32] = &[
    f32::NAN,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::MIN,
    9.96921e36,
    (1_u64 << 60) as f32,
];

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_huge_or_odd_value_reaches_exactly_the_windows_that_hold_it(
        (algorithm, case) in cases(),
        at: Index,
        odd in select(ODD_VALUES),
    ) {
        let mut input = uniform(1, case.input_len());
        *at.get_mut(&mut input) = odd;
        check_input::<f32>(&case, algorithm, input);
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn odd_values_change_no_bit_with_threads_or_batches(
        (algorithm, case) in cases(),
        places: [Index; 4],
    ) {
        check_same_bits(&case, algorithm, |input, _| {
            places.iter().for_each(|at| *at.get_mut(input) = 1e30)
        });
    }
}

#[test]
fn huge_values_that_cancel_in_a_transform_are_found() {
    for (algorithm, kernel) in [(Algorithm::Winograd, 3), (Algorithm::Fft, 9)] {
        for case in Case::plain(16, 16, &[20, 130], kernel, 1).layouts() {
            let mut input = uniform(1, case.input_len());
            input[300..340]
                .iter_mut()
                .zip([1e25, -1e25].into_iter().cycle())
                .for_each(|(value, odd)| *value = odd);
            check_input::<f32>(&case, algorithm, input);
        }
    }
}

#[test]
fn alike_channels_keep_the_bound() {
    let case = Case {
        seed: 3,
        ..Case::plain(256, 4, &[24, 24], 3, 1)
    };
    let (scene, noise) = (
        uniform(1, case.input_pixels()).repeat(256),
        uniform(2, case.input_len()),
    );
    let alike = scene
        .iter()
        .zip(&noise)
        .map(|(scene, noise)| scene + 0.05 * noise)
        .collect();
    let random = uniform(3, case.weights_len());
    let one_tap = (0..random.len())
        .map(|index| if index % 9 == 0 { 0.7 } else { 0.0 })
        .collect();
    for input in [alike, scene] {
        for weights in [
            &random.iter().map(|weight| weight.abs()).collect(),
            &one_tap,
            &random,
        ] {
            for algorithm in [Algorithm::Auto, Algorithm::Winograd, Algorithm::Fft] {
                check_weights::<f32>(
                    &instruction_sets(),
                    &case,
                    algorithm.into(),
                    input.clone(),
                    Vec::clone(weights),
                );
            }
        }
    }
}

#[test]
fn weights_like_trained_ones_keep_the_largest_tile() {
    for channels in [64, 256] {
        // Heavy tails, and a mean a little below zero.
        let [first, second] = [1, 2].map(|seed| uniform(seed, 64 * channels * 9));
        let weights: Vec<f32> = first
            .iter()
            .zip(&second)
            .map(|(first, second)| first * second - 0.002)
            .collect();
        let names = Conv::new(&weights, &[64, channels, 3, 3])
            .variants(&[56, 56])
            .unwrap();
        assert!(names.contains(&"winograd F(6x6)".into()), "{names:?}");
    }
}

#[test]
fn long_means_of_flat_data_do_not_drift() {
    let means: [(usize, usize, &[usize], f32); 6] = [
        (1, 1, &[51, 51], 1.0),
        (1, 1, &[101, 101], 255.0),
        (1, 1, &[48_000], 1.0),
        (1, 1, &[100_000], 293.15),
        (1, 40, &[21, 21], 255.0),
        (5, 1, &[63, 63], 293.15),
    ];
    for (groups, channels, kernel, level) in means {
        let terms = channels * kernel.iter().product::<usize>();
        let (weight, size) = (
            1.0 / terms as f32,
            kernel.iter().map(|taps| taps + 9).collect::<Vec<_>>(),
        );
        let conv = Conv::new(
            &vec![weight; groups * terms],
            &[&[groups, channels], kernel].concat(),
        );
        let wanted = f64::from(level) * f64::from(weight) * terms as f64;
        for isa in instruction_sets() {
            let conv = conv.clone().groups(groups).layout(Layout::Nhwc).isa(isa);
            let fft = conv.clone().algorithm(Algorithm::Fft).plan(&size).unwrap();
            let plain = conv.clone().strict().variants(&size).unwrap().into_iter();
            for plan in plain
                .map(|name| conv.plan_variant(&size, &name).unwrap())
                .chain([fft])
            {
                for got in plan.run(&vec![level; plan.input_len()]).unwrap() {
                    let error = f64::from(got) / wanted - 1.0;
                    assert!(
                        error.abs() <= 2e-5,
                        "{error:e} for {kernel:?} by {} on {isa}",
                        plan.name()
                    );
                }
            }
        }
    }
}
