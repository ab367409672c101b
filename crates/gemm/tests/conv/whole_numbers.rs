//! Layers in f64 on whole numbers, up to the size that a plan proves exact.

use conv_gemm::{Algorithm, Conv};

use crate::common::{instruction_sets, uniform};

#[test]
fn sums_round_to_the_exact_ones_at_the_largest_products() {
    const LEN: usize = 3000;
    const WEIGHT: i64 = 1 << 10;
    for (channels, taps) in [(1, 400), (3, 150), (20, 33)] {
        for (algorithm, is_flat) in [
            (Algorithm::Fft, true),
            (Algorithm::Fft, false),
            (Algorithm::Gemm, true),
        ] {
            // Flat data has the largest spectra, and random signs round at every frequency.
            let signs = |seed, len| -> Vec<i64> {
                uniform(seed, len)
                    .into_iter()
                    .map(|value| if is_flat || value > 0.0 { 1 } else { -1 })
                    .collect()
            };
            let weights = signs(1, channels * taps);
            let input = signs(2, channels * LEN);
            let scaled = |signs: &[i64], factor: i64| {
                signs
                    .iter()
                    .map(|sign| (sign * factor) as f64)
                    .collect::<Vec<_>>()
            };
            let sum = |at: usize| -> i64 {
                let term =
                    |index: usize| weights[index] * input[index / taps * LEN + at + index % taps];
                (0..channels * taps).map(term).sum()
            };
            let sums: Vec<i64> = (0..=LEN - taps).map(sum).collect();
            for isa in instruction_sets() {
                let conv = Conv::from_f64(&scaled(&weights, WEIGHT), &[1, channels, taps]);
                let plan = conv.algorithm(algorithm).isa(isa).plan(&[LEN]).unwrap();
                let largest = (plan.exact_products_below() / WEIGHT as f64) as i64 - 1;
                assert!(largest > 1 << 16, "{} proves only {largest}", plan.name());
                let output = plan.run(&scaled(&input, largest)).unwrap();
                let is_exact =
                    |(got, sum): (&f64, &i64)| got.round() as i64 == sum * largest * WEIGHT;
                assert!(
                    output.iter().zip(&sums).all(is_exact),
                    "{} on {isa}",
                    plan.name()
                );
            }
        }
    }
}

#[test]
fn nothing_is_proved_for_f32_winograd_or_separable_passes() {
    let singles = Conv::new(&[1.0_f32; 9], &[1, 1, 3, 3])
        .strict()
        .plan(&[20, 20])
        .unwrap();
    let winograd = Conv::from_f64(&[1.0; 9], &[1, 1, 3, 3])
        .algorithm(Algorithm::Winograd)
        .plan(&[20, 20])
        .unwrap();
    let passes = Conv::from_f64(&[1.0; 225], &[1, 1, 15, 15])
        .plan_variant(&[99, 99], "direct separable")
        .unwrap();
    let bounds = [
        singles.exact_products_below(),
        winograd.exact_products_below(),
        passes.exact_products_below(),
    ];
    assert_eq!(bounds, [0.0; 3]);
}
