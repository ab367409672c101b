//! An output depends on its own window alone, whatever lies beside it.

use conv_gemm::{Algorithm, Conv, Layout, PaddingMode, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::*;
use crate::common::{instruction_sets, noise, seeded, uniform};
use crate::floats::{Real, check_typed, typed};
use crate::promises::check_same_bits;
use crate::transforms::cases;

#[derive(Clone, Copy, Debug)]
pub enum Spoiling {
    /// Over 30 orders of magnitude: pixel by pixel, in patches, and falling steadily.
    Scattered,
    Patchy,
    Decaying,
    Fill(f32),
    Spikes(f32),
    PointsOnZeros,
}

pub fn spoilings() -> impl Strategy<Value = Spoiling> {
    let values = || {
        select(
            &[
                0.0,
                -9999.0,
                1e10,
                9.96921e36,
                1e-30,
                f32::NAN,
                f32::INFINITY,
            ][..],
        )
    };
    let kinds = select(
        &[
            Spoiling::Scattered,
            Spoiling::Patchy,
            Spoiling::Decaying,
            Spoiling::PointsOnZeros,
        ][..],
    );
    prop_oneof![2 => kinds, 1 => values().prop_map(Spoiling::Fill), 1 => values().prop_map(Spoiling::Spikes)]
}

impl Spoiling {
    /// All channels of a pixel are changed alike, as otherwise each window would hold a large
    /// value.
    pub fn apply(self, case: &Case, input: &mut [f32]) {
        let pixels = case.input_pixels();
        let width = case.axes[case.axes.len() - 1].input;
        let random: Vec<f32> = uniform(case.seed ^ 7, pixels);
        let is_rare = |pixel: usize| (random[pixel] + 0.5) * pixels as f32 <= 3.0;
        for (index, value) in input.iter_mut().enumerate() {
            let pixel = index % pixels;
            let x = pixel % width;
            *value = match self {
                Spoiling::Scattered => *value * 1e30_f32.powf(random[pixel]),
                Spoiling::Patchy => {
                    *value * 1e30_f32.powf(random[pixel / width / 9 * width + x / 19])
                }
                Spoiling::Decaying => *value * 1e30_f32.powf(0.5 - x as f32 / width as f32),
                Spoiling::Fill(fill) if 3 * x < width => fill,
                // One channel is spared, so that finite values lie beside the others.
                Spoiling::Spikes(spike) if is_rare(pixel) && index / pixels % 3 != 1 => spike,
                Spoiling::PointsOnZeros if !is_rare(pixel) => 0.0,
                _ => *value,
            };
        }
    }
}

/// Without a bias, which would hide the errors of faint outputs.
pub fn check<T: Real>(case: &Case, way: impl Into<Way>, input: Vec<f32>, weights: Vec<f32>) {
    let case = Case {
        residual: Residual::None,
        seed: case.seed / 3 * 3,
        ..case.clone()
    };
    check_typed::<T>(
        &instruction_sets(),
        &case,
        way.into(),
        &typed(input),
        &typed(weights),
        &typed(vec![0.0; case.output_channels()]),
    );
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn data_of_any_range_keeps_each_bound(
        (algorithm, case) in cases(),
        spoiling in spoilings(),
        mode in select(PaddingMode::ALL),
        kind in 0..8,
    ) {
        let padding_mode = if case.transposed || case.seed % 2 == 0 {
            PaddingMode::Zeros
        } else {
            mode
        };
        let case = Case {
            padding_mode,
            ..case
        };
        let mut input = uniform(1, case.input_len());
        spoiling.apply(&case, &mut input);
        // No sum of the largest fill value overflows.
        let weights = uniform(2, case.weights_len())
            .iter()
            .map(|weight| weight / (case.taps() * case.channels) as f32)
            .collect();
        match kind {
            0 => check::<f16>(&case, algorithm, input, weights),
            1 => check::<bf16>(&case, algorithm, input, weights),
            2 | 3 => check::<f64>(&case, algorithm, input, weights),
            _ => check::<f32>(&case, algorithm, input, weights),
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn threads_and_batches_change_no_bit((algorithm, case) in cases(), spoiling in spoilings()) {
        check_same_bits(&case, algorithm, |input, _| spoiling.apply(&case, input));
    }
}

fn bell(taps: usize) -> Vec<f32> {
    let along = |at: usize| (-(5.0 * (at as f32 / (taps - 1) as f32 - 0.5)).powi(2)).exp();
    (0..taps * taps)
        .map(|tap| along(tap / taps) * along(tap % taps))
        .collect()
}

#[test]
fn a_gaussian_beside_fill_values_and_on_a_steep_decay() {
    let case = Case::plain(1, 1, &[70, 150], 31, 15);
    for spoiling in [
        Spoiling::Fill(1e10),
        Spoiling::Fill(f32::NAN),
        Spoiling::Decaying,
    ] {
        let mut input = uniform(1, case.input_len());
        spoiling.apply(&case, &mut input);
        check::<f32>(&case, Algorithm::Fft, input, bell(31));
    }
}

#[test]
fn a_small_filter_beside_a_huge_value() {
    for case in Case::plain(16, 16, &[12, 30], 3, 1).layouts() {
        let mut input = uniform(1, case.input_len());
        input[100] = 1e12;
        check::<f32>(
            &case,
            Algorithm::Winograd,
            input,
            uniform(2, case.weights_len()),
        );
    }
}

#[test]
fn a_long_filter_on_noise_with_one_spike() {
    let case = Case::plain(1, 1, &[6000], 400, 0);
    let mut input = uniform(1, 6000);
    input[3000] = 1e7;
    check::<f32>(&case, Algorithm::Fft, input, uniform(2, 400));
}

#[test]
fn windows_of_zeros_give_exactly_the_bias() {
    for (algorithm, taps, channels) in [
        (Algorithm::Fft, 17, 1),
        (Algorithm::Fft, 17, 5),
        (Algorithm::Winograd, 3, 5),
    ] {
        let mut input = vec![0.0; 60 * 60 * channels];
        noise(1, 4).for_each(|bits| input[bits as usize % (60 * 60 * channels)] = 1000.0);
        let conv = Conv::new(&bell(taps).repeat(channels), &[1, channels, taps, taps])
            .layout(Layout::Nhwc)
            .bias(&[0.3]);
        let plain = conv
            .clone()
            .strict()
            .plan(&[60, 60])
            .unwrap()
            .run(&input)
            .unwrap();
        assert!(plain.contains(&0.3));
        for isa in instruction_sets() {
            let got = conv
                .clone()
                .algorithm(algorithm)
                .isa(isa)
                .plan(&[60, 60])
                .unwrap()
                .run(&input)
                .unwrap();
            assert!(
                got.iter()
                    .zip(&plain)
                    .all(|(&got, &plain)| plain != 0.3 || got == 0.3),
                "{algorithm} on {isa}"
            );
        }
    }
}

/// The hardest data for the ratio of the guard: most of a tile is as large as can be, and one
/// weight does everything.
#[test]
fn a_quiet_patch_at_any_depth_below_loud_noise() {
    let case = Case::plain(1, 1, &[64, 128], 9, 4);
    let single: Vec<f32> = (0..81).map(|tap| f32::from(tap == 40)).collect();
    for (depth, weights) in
        (2..12).flat_map(|octaves| [(octaves, single.clone()), (octaves, vec![1.0; 81])])
    {
        let sign = |bits: u32| {
            if bits.is_multiple_of(2) || weights[0] == 1.0 {
                0.999
            } else {
                -0.999
            }
        };
        let quiet = |at: usize| {
            if at % 128 > 110 {
                0.5_f32.powi(depth)
            } else {
                1.0
            }
        };
        let input: Vec<f32> = noise(1, 64 * 128)
            .enumerate()
            .map(|(at, bits)| sign(bits >> 9) * quiet(at))
            .collect();
        check::<f32>(&case, Algorithm::Fft, input.clone(), weights.clone());
        check::<f64>(&case, Algorithm::Fft, input, weights);
    }
}

#[test]
fn doubles_over_their_whole_range() {
    let case = Case {
        seed: 0,
        ..Case::plain(1, 1, &[8000], 200, 0)
    };
    let weights: Vec<f64> = typed(uniform(2, 200));
    let falling = typed::<f64>(uniform(1, 8000))
        .into_iter()
        .enumerate()
        .map(|(at, value)| value * 10_f64.powi(300 - at as i32 / 14));
    check_typed::<f64>(
        &instruction_sets(),
        &case,
        Algorithm::Fft.into(),
        &falling.collect::<Vec<_>>(),
        &weights,
        &[0.0],
    );
}
