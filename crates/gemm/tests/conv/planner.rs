//! The planner's choices where they are clear on every CPU, and the counts of work behind closer
//! ones.

use conv_gemm::Counts;
use conv_gemm::{Conv, Isa};
use conv_pack::cpu::ByteProducts;

use crate::case::*;
use crate::common::{instruction_sets, uniform};
use crate::integers::{self, bytes};

#[test]
fn auto_takes_the_plain_product_for_many_tiny_images() {
    for (shape, size, pad) in [
        ([2, 4, 1, 1], 1, 0),
        ([16, 16, 3, 3], 1, 1),
        ([1, 1, 3, 3], 3, 0),
    ] {
        let conv = Conv::new(&vec![1.0_f32; shape.iter().product()], &shape)
            .padding(pad)
            .expected_batch(100_000);
        for isa in instruction_sets() {
            assert_eq!(
                conv.clone().isa(isa).plan(&[size; 2]).unwrap().name(),
                "gemm",
                "{shape:?} on {isa}"
            );
        }
    }
}

fn float_counts(case: &Case, name: &'static str, isa: Isa) -> Counts {
    case.plan_as(
        &case.conv(&uniform(1, case.weights_len())),
        Way::Named(name),
        isa,
    )
    .counts()
}

fn integer_counts(case: &Case, name: &'static str, isa: Isa) -> Counts {
    case.plan_as(
        &case.conv(&bytes::<i8>(1, case.weights_len())),
        Way::Named(name),
        isa,
    )
    .counts()
}

#[test]
fn the_product_copies_all_the_input_of_narrow_groups() {
    let case = Case {
        groups: 5,
        ..Case::plain(4, 4, &[20, 20], 3, 1)
    }
    .with_axes(|axis| axis.stride = 2);
    for isa in instruction_sets() {
        assert_eq!(
            float_counts(&case, "gemm", isa).vectors_copied,
            5.0 * 20.0 * 20.0,
            "{isa}"
        );
    }
}

#[test]
fn the_product_copies_no_integers_that_it_reads_in_place() {
    let case = Case::plain(64, 32, &[9, 9], 3, 1);
    for isa in integers::instruction_sets() {
        let in_place = isa.require().unwrap().byte_products == ByteProducts::Exact;
        assert_eq!(
            integer_counts(&case, "gemm", isa).lines_copied == 0.0,
            in_place,
            "{isa}"
        );
    }
}

#[test]
fn the_product_pays_nothing_for_the_ends_of_a_filter_that_meet_only_padding() {
    for isa in instruction_sets() {
        let [short, long] = [301, 3001]
            .map(|taps| float_counts(&Case::plain(3, 8, &[20], taps, taps / 2), "gemm", isa));
        assert_eq!(short.sliding_addresses, long.sliding_addresses, "{isa}");
    }
}
