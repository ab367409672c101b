use conv_gemm::{Algorithm, Conv, Layout, bf16, f16};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{instruction_sets, noise, seeded, uniform};
use crate::family::*;
use crate::floats::{check, check_input};
use crate::promises::check_same_bits;
use crate::refusals::refused;

const WINOGRAD: Family = Family {
    kernels: &[1, 2, 3, 3, 3, 3, 4, 5, 7, 11],
    dilations: &[1, 1, 1, 2, 5],
    ..ANY
};
const FFT: Family = Family {
    kernels: &[1, 5, 7, 8, 11, 16, 21, 31],
    strides: &[1, 1, 1, 2],
    dilations: &[1, 1, 1, 2],
    channels: &[1, 2, 3, 8, 17, 40],
    filters: &[1, 3, 8, 16, 33],
    ..ANY
};
const LONG: Family = Family {
    ranks: &[1],
    kernels: &[65, 255, 1000, 4097],
    channels: &[1, 2, 3],
    filters: &[1, 2, 5],
    ..FFT
};
const LARGE_DEPTHWISE: Family = Family {
    groups: &[3, 16, 17, 40],
    channels: &[1],
    filters: &[1],
    ..FFT
};

pub fn winograd_cases() -> impl Strategy<Value = Case> {
    // Some axis needs two taps in each phase of its stride. Along a single input, each tap is a
    // phase.
    let has_pairs = |case: &Case| {
        case.axes
            .iter()
            .any(|axis| axis.kernel >= 2 * axis.stride && !(case.transposed && axis.input == 1))
    };
    prop_oneof![4 => WINOGRAD.cases(), 1 => Family { transposed: true, ..WINOGRAD }.cases()]
        .prop_filter("taps", has_pairs)
}

pub fn cases() -> impl Strategy<Value = (Algorithm, Case)> {
    let fft = prop_oneof![4 => FFT.cases(), 1 => LONG.cases(), 1 => LARGE_DEPTHWISE.cases(), 1 => Family { transposed: true, ..FFT }.cases()];
    prop_oneof![
        (Just(Algorithm::Winograd), winograd_cases()),
        (Just(Algorithm::Fft), fft)
    ]
}

proptest! {
    #![proptest_config(seeded(70))]

    #[test]
    fn errors_keep_their_bound((algorithm, case) in cases(), kind in 0..8) {
        match kind {
            0 => check::<f16>(&case, algorithm),
            1 => check::<bf16>(&case, algorithm),
            2 | 3 => check::<f64>(&case, algorithm),
            _ => check::<f32>(&case, algorithm),
        }
    }

    #[test]
    fn a_loud_image_harms_no_other((algorithm, case) in cases()) {
        let case = Case { batch: 3, ..case };
        let (mut input, image) = (uniform(1, case.input_len()), case.input_len() / 3);
        input[2 * image..]
            .iter_mut()
            .for_each(|value| *value *= 1e8);
        check_input::<f32>(&case, algorithm, input);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn threads_and_batches_change_no_bit((algorithm, case) in cases()) {
        check_same_bits(&case, algorithm, |_, _| ());
    }
}

#[test]
fn several_blocks_of_tiles_channels_and_filters() {
    let layers = [
        (Case::plain(48, 80, &[42, 114], 3, 1), Algorithm::Winograd),
        (Case::plain(600, 270, &[4, 4], 3, 1), Algorithm::Winograd),
        (Case::plain(3, 270, &[20, 20], 7, 3), Algorithm::Fft),
        (Case::plain(8, 8, &[64, 113], 16, 0), Algorithm::Fft),
        (Case::plain(8, 8, &[100, 100], 5, 2), Algorithm::Fft),
        (Case::plain(1, 2, &[66, 70], 64, 0), Algorithm::Fft),
    ];
    for (layer, algorithm) in layers {
        layer
            .layouts()
            .iter()
            .for_each(|case| check::<f32>(case, algorithm));
    }
}

/// The hardest case for the bound: one weight has no others to average its error with, and every
/// input is large.
#[test]
fn a_single_weight_keeps_the_bound() {
    let input: Vec<f32> = noise(1, 32 * 96 * 96)
        .map(|bits| f32::from_bits(bits & 0x8007_ffff | 0x3f78_0000))
        .collect();
    for (algorithm, kernel, tap) in [
        (Algorithm::Winograd, 3, 0),
        (Algorithm::Winograd, 3, 8),
        (Algorithm::Fft, 7, 17),
    ] {
        let mut weights = vec![0.0_f32; 32 * 32 * kernel * kernel];
        (0..32).for_each(|filter| weights[filter * 33 * kernel * kernel + tap] = 0.7);
        let conv = Conv::new(&weights, &[32, 32, kernel, kernel]);
        let exact = conv
            .clone()
            .strict()
            .plan(&[96, 96])
            .unwrap()
            .run(&input)
            .unwrap();
        for isa in instruction_sets() {
            let got = conv
                .clone()
                .algorithm(algorithm)
                .isa(isa)
                .plan(&[96, 96])
                .unwrap()
                .run(&input)
                .unwrap();
            assert!(
                got.iter()
                    .zip(&exact)
                    .all(|(got, exact)| (got - exact).abs() <= 5e-6 * 0.7),
                "{algorithm} on {isa}"
            );
        }
    }
}

fn ones(shape: &[usize]) -> Conv {
    Conv::new(&vec![1.0_f32; shape.iter().product()], shape)
}

#[test]
fn a_forced_transform_that_cannot_serve_says_why() {
    for (conv, algorithm, words) in [
        (
            ones(&[4, 4, 2, 2]).stride(2),
            Algorithm::Winograd,
            "2 or more taps a stride apart",
        ),
        (ones(&[4, 4, 3, 3]).strict(), Algorithm::Winograd, "strict"),
        (
            Conv::new(&[f32::INFINITY; 9], &[1, 1, 3, 3]),
            Algorithm::Winograd,
            "not finite",
        ),
        (
            Conv::new(&[2e18_f32; 9], &[1, 1, 3, 3]),
            Algorithm::Fft,
            "not below 2^60",
        ),
        (ones(&[256, 256, 33, 33]), Algorithm::Fft, "256 MiB"),
    ] {
        refused(conv.algorithm(algorithm).plan(&[80, 80]), words);
    }
    let deep = Conv::new(&[127_i8; 9 * 2000], &[1, 2000, 3, 3]);
    refused(deep.algorithm(Algorithm::Winograd).plan(&[9, 9]), "exact");
}

#[test]
fn auto_takes_transforms_within_their_memory_unless_strict() {
    let layers: [(&[usize], _, _); 7] = [
        (&[64, 64, 3, 3], Algorithm::Winograd, 4),
        (&[600, 600, 3, 3], Algorithm::Winograd, 4),
        (&[64, 64, 3], Algorithm::Winograd, 4),
        (&[32, 32, 16, 16], Algorithm::Fft, 24),
        (&[1, 1, 101, 101], Algorithm::Fft, 24),
        (&[1, 1, 15, 15, 15], Algorithm::Fft, 24),
        (&[1, 1, 1_000_000], Algorithm::Fft, 64 * 4 + 2),
    ];
    for (shape, algorithm, limit) in layers {
        let conv = Conv::new(&uniform(1, shape.iter().product()), shape).layout(Layout::Nhwc);
        let size = |outputs: usize| {
            shape[2..]
                .iter()
                .map(|taps| outputs * taps)
                .collect::<Vec<_>>()
        };
        for outputs in [32, 2000] {
            let plan = conv.plan(&size(outputs)).unwrap();
            assert_eq!(plan.algorithm(), algorithm, "{shape:?}");
            assert!(pool(1).install(|| plan.workspace_bytes()) < limit << 20);
        }
        assert!(
            [Algorithm::Gemm, Algorithm::Direct]
                .contains(&conv.strict().plan(&size(32)).unwrap().algorithm())
        );
    }
}

#[test]
fn only_a_long_signal_takes_the_largest_tiles() {
    let (taps, echoes) = (100_000, [0, 777, 50_001, 99_999]);
    let weights: Vec<_> = (0..taps)
        .map(|tap| f32::from(echoes.contains(&tap)))
        .collect();
    let (conv, name) = (Conv::new(&weights, &[1, 1, taps]), "fft 262144 tiles");
    assert!(conv.plan_variant(&[500_000], name).is_err());

    let input = uniform(1, 4_400_000);
    let output = conv
        .plan_variant(&[input.len()], name)
        .unwrap()
        .run(&input)
        .unwrap();
    assert_eq!(output.len(), input.len() - taps + 1);
    let error =
        |at: usize| (output[at] - echoes.iter().map(|tap| input[at + tap]).sum::<f32>()).abs();
    assert!((0..output.len()).all(|at| error(at) <= 5e-6 * echoes.len() as f32));
}
