//! Every variant and tile, each asserted to be the one that ran.

use conv_gemm::{Algorithm, Isa, Layout, PaddingMode, bf16, f16};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{seeded, uniform};
use crate::floats::{any_kind, check, check_input, check_on};
use crate::integers::{bytes, check_named, check_on_bytes};
use crate::promises::check_same_bits;

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn any_candidate_keeps_its_bound(case in any_kind(), number in 0..1000_usize) {
        check::<f32>(&case, Way::Numbered(number));
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_candidate_keeps_its_bits(case in any_kind(), number in 0..1000_usize) {
        check_same_bits(&case, Way::Numbered(number), |_, _| ());
    }
}

#[test]
fn each_variant_in_floats_and_integers() {
    let dense = Case {
        residual: Residual::Other,
        ..Case::plain(19, 21, &[13, 22], 3, 1)
    };
    let depthwise = Case {
        groups: 35,
        channels: 1,
        filters: 1,
        ..dense.clone()
    };
    let names = [
        "gemm",
        "direct pixels",
        "winograd F(2x2)",
        "winograd F(4x4)",
    ];
    for (case, name) in names
        .map(|name| (&dense, name))
        .into_iter()
        .chain([(&depthwise, "direct groups")])
    {
        for case in case.layouts() {
            check::<f32>(&case, Way::Named(name));
            check_named(&case, name);
        }
    }
}

#[test]
fn taps_in_the_lanes_over_several_blocks() {
    let plain = |filters, size: &[usize], kernel| Case {
        residual: Residual::Other,
        ..Case::plain(5, filters, size, kernel, 1)
    };
    let transposed = |size: &[usize], kernel, stride| {
        Case {
            transposed: true,
            ..plain(1, size, kernel)
        }
        .with_axes(|axis| axis.stride = stride)
    };
    for (case, name) in [
        (plain(1, &[2100], 7), "gemm taps"),
        (
            Case {
                groups: 2,
                padding_mode: PaddingMode::Reflect,
                ..plain(3, &[90, 101], 3)
            },
            "gemm taps",
        ),
        (transposed(&[5, 6, 7], 4, 2), "gemm taps"),
        (transposed(&[9, 11], 4, 2), "gemm taps joined"),
        (transposed(&[9, 11], 3, 2), "gemm taps"),
        (transposed(&[9, 11], 9, 4), "gemm taps joined"),
        (transposed(&[9, 11], 9, 4), "gemm taps ragged"),
        (transposed(&[5, 6, 7], 3, 2), "gemm taps ragged"),
    ] {
        for case in case.layouts() {
            check::<f32>(&case, Way::Named(name));
            check_named(&case, name);
        }
    }
}

#[test]
fn an_infinity_does_not_meet_the_gaps_of_ragged_phases() {
    for (filters, kernel, stride) in [(1, 3, 2), (3, 5, 2), (2, 4, 3)] {
        let case = Case {
            transposed: true,
            ..Case::plain(4, filters, &[5, 6], kernel, 1)
        };
        for case in case.with_axes(|axis| axis.stride = stride).layouts() {
            let mut input = uniform(1, case.input_len());
            (input[14], input[47]) = (f32::INFINITY, f32::NAN);
            check_input::<f32>(&case, Way::Named("gemm taps ragged"), input);
        }
    }
}

#[test]
fn the_fft_takes_any_few_channels_and_filters() {
    for (channels, filters) in
        (1..=3).flat_map(|channels| (1..=3).map(move |filters| (channels, filters)))
    {
        let case = Case::plain(channels, filters, &[40], 9, 1);
        check::<f32>(&case, Algorithm::Fft);
        check::<f64>(&case, Algorithm::Fft);
    }
}

#[test]
fn depthwise_layers_in_half_precision() {
    for (groups, residual) in [
        (16, Residual::None),
        (35, Residual::Other),
        (43, Residual::Output),
    ] {
        let case = Case {
            groups,
            residual,
            margins: [1, 2],
            ..Case::plain(1, 1, &[7, 19], 3, 1)
        };
        for case in [
            Case {
                padding_mode: PaddingMode::Circular,
                cut_for: Some(FINEST),
                ..case.clone()
            },
            case,
        ] {
            check::<f16>(&case, Way::Named("direct groups"));
            check::<bf16>(&case, Way::Named("direct groups"));
        }
    }
}

#[test]
fn groups_in_part_of_a_vector_and_in_pairs_of_them_over_several_bands_of_lines() {
    for (groups, stride) in [(3, 1), (12, 2), (35, 2), (48, 1)] {
        let case = Case {
            groups,
            batch: 2,
            ..Case::plain(1, 1, &[36 * stride, 19], 3, 1)
        }
        .with_axes(|axis| axis.stride = stride);
        for case in [
            Case {
                padding_mode: PaddingMode::Reflect,
                residual: Residual::Output,
                ..case.clone()
            },
            case,
        ] {
            check::<f32>(&case, Way::Named("direct groups"));
            check_named(&case, "direct groups");
        }
    }
}

#[test]
fn pixels_that_lie_a_few_elements_apart() {
    for (step, residual) in
        (2..=9).flat_map(|step| [(step, Residual::None), (step, Residual::Other)])
    {
        let signal = Case {
            residual,
            ..Case::plain(1, 1, &[53], step, 1)
        };
        check::<f32>(
            &Case {
                groups: step,
                ..signal.clone()
            },
            Way::Named("direct pixels"),
        );
        let phases = Case {
            transposed: true,
            layout: Layout::Nchw,
            filters: 2,
            ..signal
        }
        .with_axes(|axis| axis.stride = step);
        check::<f32>(&phases, Way::Named("direct pixels joined"));
    }
}

#[test]
fn a_grey_image_that_is_fetched_ahead() {
    let case = Case::plain(1, 1, &[1003, 2001], 2, 1);
    for case in [
        Case {
            padding_mode: PaddingMode::Reflect,
            ..case.clone()
        },
        case,
    ] {
        check_on::<f32>(
            &[Isa::best()],
            &case,
            Way::Named("direct pixels"),
            uniform(1, case.input_len()),
        );
    }
}

#[test]
fn each_tile_in_floats() {
    let case = Case::plain(40, 9, &[9, 70], 3, 1);
    let conv = case.conv(&uniform(case.seed ^ 2, case.weights_len()));
    let names = conv.variants(&[9, 70]).unwrap();
    assert!(
        [
            "winograd F(6x6)",
            "winograd F(6x6) short",
            "fft 8x8",
            "fft 10x72"
        ]
        .iter()
        .all(|name| names.contains(&name.to_string())),
        "{names:?}"
    );
    for name in names {
        let name = name.leak();
        case.layouts()
            .iter()
            .for_each(|case| check::<f32>(case, Way::Named(name)));
    }
}

#[test]
fn each_kind_of_tile() {
    let plain = |size: &[usize], kernel| Case {
        residual: Residual::Other,
        ..Case::plain(24, 21, size, kernel, 1)
    };
    let strided = |size: &[usize], kernel| plain(size, kernel).with_axes(|axis| axis.stride = 2);
    let mut tall = plain(&[30, 9], 3);
    tall.axes[1].kernel = 1;
    let exact = [
        (plain(&[70], 3), "winograd F(4, 3)"),
        (tall, "winograd F(4x1, 3x1)"),
        (plain(&[5, 6, 9], 3), "winograd F(2x2x2, 3x3x3)"),
        (strided(&[19, 30], 3), "winograd F(3x3, 2x2)"),
        (
            Case {
                transposed: true,
                ..strided(&[9, 8], 4)
            },
            "winograd F(3x3, 2x2) joined",
        ),
        (
            Case {
                transposed: true,
                ..strided(&[9, 8], 6)
            },
            "gemm joined",
        ),
    ];
    for (case, name) in exact
        .iter()
        .flat_map(|(case, name)| case.layouts().map(|case| (case, *name)))
    {
        check::<f32>(&case, Way::Named(name));
        check_named(&case, name);
    }
    plain(&[70], 7)
        .layouts()
        .iter()
        .for_each(|case| check::<f32>(case, Way::Named("winograd F(5, 4)")));
}

#[test]
fn each_kind_of_fft() {
    let kinds = [
        (Case::plain(24, 21, &[300], 11, 1), ""),
        (Case::plain(2, 1, &[40, 90], 9, 4), " tiles"),
        (Case::plain(1, 1, &[9000], 1000, 0), " tiles"),
        // In the smallest tile, its pieces take several rounds.
        (Case::plain(5, 2, &[2000], 1200, 0), " tiles"),
        (Case::plain(1, 1, &[20, 20, 20], 5, 2), " tiles"),
        // In the largest tile, all that wraps around is padding.
        (
            Case {
                groups: 21,
                ..Case::plain(1, 1, &[14, 14], 27, 13)
            },
            " groups",
        ),
    ];
    for (case, lanes) in kinds {
        let sides = |name: &String| -> Option<Vec<usize>> {
            name.strip_prefix("fft ")?
                .strip_suffix(lanes)?
                .split('x')
                .map(|side| side.parse().ok())
                .collect()
        };
        let mut names = case
            .conv(&uniform(1, case.weights_len()))
            .variants(&case.along(|axis| axis.input))
            .unwrap();
        names.retain(|name| sides(name).is_some_and(|sides| sides.len() == case.axes.len()));
        names.sort_by_key(|name| sides(name).unwrap().iter().product::<usize>());
        for (name, case) in [&names[0], &names[names.len() - 1]]
            .into_iter()
            .zip(case.layouts())
        {
            check::<f32>(&case, Way::Named(name.clone().leak()));
        }
        // Integers have tiles of their own, as their words are wider.
        let case = Case {
            filters: if lanes.is_empty() { case.filters } else { 1 },
            ..case
        };
        let conv = case.conv(&bytes::<i8>(1, case.weights_len()));
        for isa in crate::common::instruction_sets() {
            let names = conv
                .clone()
                .isa(isa)
                .variants(&case.along(|axis| axis.input))
                .unwrap();
            let name = names
                .into_iter()
                .find(|name| sides(name).is_some())
                .unwrap();
            check_on_bytes(&case, isa, name.leak());
        }
    }
}

#[test]
fn pixels_in_the_lanes_of_the_product() {
    // The portable product has no such variant.
    let mut isas = crate::integers::instruction_sets();
    isas.retain(|&isa| isa != Isa::Portable);
    for (filters, pixels) in
        (1..=9).flat_map(|filters| [2, 8, 17, 33, 49, 64, 700].map(|pixels| (filters, pixels)))
    {
        let case = Case {
            layout: Layout::Nchw,
            groups: 2,
            ..Case::plain(5, filters, &[pixels], 1, 0)
        };
        check_on::<f32>(
            &isas,
            &case,
            Way::Named("gemm pixels"),
            uniform(1, case.input_len()),
        );
    }
}
