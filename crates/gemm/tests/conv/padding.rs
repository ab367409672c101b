//! Padding that repeats the image.

use conv_gemm::{Algorithm, Conv, PaddingMode, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::*;
use crate::common::{seeded, uniform};
use crate::family::*;
use crate::floats::{check, check_input};
use crate::integers::check_requantized;
use crate::promises::check_same_bits;

fn padded() -> impl Strategy<Value = Case> {
    let layers = prop_oneof![3 => ANY.cases(), 2 => DEPTHWISE.cases(), 1 => TALL.cases(), 1 => NARROW.cases()];
    (layers, select(&PaddingMode::ALL[1..])).prop_map(|(case, padding_mode)| Case {
        padding_mode,
        ..case
    })
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn floats(case in padded(), number in 0..1000_usize) {
        check::<f32>(&case, Algorithm::Direct);
        check::<f32>(&case, Way::Numbered(number));
    }

    #[test]
    fn integers(case in padded(), number in 0..4_usize) {
        check_requantized(&case, Way::Numbered(number));
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn halves_odd_values_and_bits(case in padded(), number in 0..1000_usize) {
        check::<f16>(&case, Algorithm::Auto);
        let mut input = uniform(1, case.input_len());
        input[0] = f32::NAN;
        check_input::<f32>(&case, Way::Numbered(number), input);
        check_same_bits(&case, Way::Numbered(number), |_, _| ());
    }
}

#[test]
fn pads_wider_than_the_image_are_those_of_numpy() {
    let padded = |mode: &str, image: &[f32]| {
        let conv = Conv::new(&[1.0_f32], &[1, 1, 1])
            .padding([5, 4])
            .padding_mode(mode.parse().unwrap());
        conv.plan(&[image.len()])
            .unwrap()
            .run(image)
            .unwrap()
            .iter()
            .map(f32::to_string)
            .collect::<String>()
    };
    let modes = ["reflect", "symmetric", "replicate", "circular"];
    assert_eq!(
        modes.map(|mode| padded(mode, &[1.0, 2.0, 3.0])),
        [
            "212321232123",
            "233211233211",
            "111111233333",
            "231231231231"
        ]
    );
    assert_eq!(modes.map(|mode| padded(mode, &[7.0])), ["7777777777"; 4]);
}

#[test]
fn a_transposed_layer_has_only_zeros() {
    let conv = Conv::new(&[1.0_f32; 3], &[1, 1, 3])
        .transposed()
        .padding_mode(PaddingMode::Reflect);
    assert!(
        conv.plan(&[4])
            .unwrap_err()
            .to_string()
            .contains("padding mode reflect")
    );
}
