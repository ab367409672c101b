//! Every variant and tile, each asserted to be the one that ran.

use conv_gemm::{Isa, Layout};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::floats::{any_kind, check, check_on};
use crate::integers::check_named;
use crate::promises::check_same_bits;

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_candidate_keeps_its_bound(case in any_kind(), number in 0..1000_usize) {
        check::<f32>(&case, Way::Numbered(number));
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_candidate_keeps_its_bits(case in any_kind(), number in 0..1000_usize) {
        check_same_bits(&case, Way::Numbered(number), |_| ());
    }
}

#[test]
fn each_variant_in_floats_and_integers() {
    let dense = Case { residual: Residual::Other, ..Case::plain(19, 21, &[13, 22], 3, 1) };
    let depthwise = Case { groups: 35, channels: 1, filters: 1, ..dense.clone() };
    let names = ["gemm", "direct channels", "direct pixels", "winograd F(2x2)", "winograd F(4x4)"];
    for (case, name) in names.map(|name| (&dense, name)).into_iter().chain([(&depthwise, "direct groups")]) {
        for case in case.layouts() {
            check::<f32>(&case, Way::Named(name));
            check_named(&case, name);
        }
    }
}

#[test]
fn each_tile_in_floats() {
    let case = Case::plain(40, 9, &[9, 70], 3, 1);
    let conv = case.conv(&uniform(case.seed ^ 2, case.weights_len()));
    let names = conv.variants(&[9, 70]).unwrap();
    assert!(
        ["winograd F(6x6)", "fft 8x8", "fft 64x64"].iter().all(|name| names.contains(&name.to_string())),
        "{names:?}"
    );
    for name in names {
        let name = name.leak();
        case.layouts().iter().for_each(|case| check::<f32>(case, Way::Named(name)));
    }
}

#[test]
fn pixels_in_the_lanes_of_the_product() {
    // The portable product has no such variant.
    let mut isas = [instruction_sets(), vec![Isa::PlainVnni]].concat();
    isas.retain(|&isa| isa != Isa::Portable);
    for (filters, pixels) in (1..=9).flat_map(|filters| [2, 8, 17, 33, 49, 64, 700].map(|pixels| (filters, pixels))) {
        let case = Case { layout: Layout::Nchw, groups: 2, ..Case::plain(5, filters, &[pixels], 1, 0) };
        check_on::<f32>(&isas, &case, Way::Named("gemm pixels"), uniform(1, case.input_len()));
    }
}
