//! One layer for images of any size.

use std::collections::HashSet;
use std::mem::MaybeUninit;

use conv_gemm::{Algorithm, Conv, Layout, Workspace};

use crate::allocator::with_last_buffer;
use crate::case::{Case, Residual, pool};
use crate::common::uniform;
use crate::{floats, integers};

fn layer() -> Conv {
    Conv::new(&uniform(1, 4 * 3 * 9), &[4, 3, 3, 3])
        .padding(1)
        .layout(Layout::Nhwc)
}

#[test]
fn threads_share_a_layer_over_more_sizes_than_it_keeps() {
    let conv = layer();
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let conv = &conv;
            scope.spawn(move || {
                for width in (0..60).map(|turn| 1 + turn * (thread + 1) % 23) {
                    let (size, images) = ([5, width], uniform(2, 2 * 5 * width * 3));
                    let wanted = layer().plan(&size).unwrap().run(&images).unwrap();
                    assert_eq!(
                        conv.run(&images, &size, &mut Workspace::new()).unwrap(),
                        (wanted, vec![2, 5, width, 4])
                    );
                }
            });
        }
    });
}

#[test]
fn the_plans_of_the_last_sixteen_sizes_are_kept() {
    let conv = layer();
    // The first plans stay alive, so that no later one can have their address.
    let plans: Vec<_> = (1..=16)
        .map(|width| conv.kept_plan(&[1, width]).unwrap())
        .collect();
    let is_kept = |width: usize| {
        std::ptr::eq(
            conv.kept_plan(&[1, width]).unwrap().name(),
            plans[width - 1].name(),
        )
    };
    assert!(is_kept(1));
    conv.kept_plan(&[1, 17]).unwrap();
    assert!(is_kept(1) && is_kept(3) && !is_kept(2));
}

/// Whether planning for a size allocates a buffer, as only packing does.
fn packs(conv: &Conv, size: &[usize]) -> bool {
    pool(1).install(|| with_last_buffer(|| conv.plan(size).unwrap()).1.is_some())
}

#[test]
fn sizes_that_change_meet_few_packings_and_make_each_once() {
    let lengths: Vec<_> = (0..40).map(|turn| vec![120 + turn * 149 % 360]).collect();
    let images: Vec<_> = (0..40)
        .map(|turn| vec![7 + turn * 13 % 33, 7 + turn * 19 % 31])
        .collect();
    let dense = |shape: &[usize]| {
        Conv::new(&uniform(1, shape.iter().product()), shape).padding(shape[2] / 2)
    };
    let layers = [
        (dense(&[128, 128, 11]), &lengths),
        (dense(&[128, 128, 7]).dilation(3), &lengths),
        (dense(&[128, 32, 16]).transposed().stride(8), &lengths),
        (dense(&[96, 96, 3, 3]), &images),
    ];
    for (conv, sizes) in layers {
        let names: HashSet<_> = sizes
            .iter()
            .map(|size| conv.variants(size).unwrap().remove(0))
            .collect();
        let packings = sizes
            .iter()
            .chain(sizes)
            .filter(|size| packs(&conv, size))
            .count();
        assert!(
            packings <= names.len() && names.len() <= 4,
            "{packings} packings for {names:?}"
        );
    }
}

#[test]
fn packings_make_room_past_twice_the_largest_unless_they_return() {
    // Being reproducible, it has the same tiles on every CPU.
    let conv = Conv::new(&uniform(1, 32 * 32 * 49), &[32, 32, 7, 7])
        .algorithm(Algorithm::Fft)
        .padding(3)
        .reproducible();
    let sizes = [[2, 100], [100, 2], [12, 12], [6, 40]];
    let fresh = conv.clone();
    let bytes = sizes.map(|size| fresh.plan(&size).unwrap().weight_bytes());
    assert!(
        bytes.iter().sum::<usize>() > 2 * bytes.iter().max().unwrap() + (256 << 10),
        "{bytes:?}"
    );
    let round = || sizes.iter().filter(|size| packs(&conv, &size[..])).count();
    assert_eq!(round(), sizes.len());
    assert!(round() > 0);
    round();
    assert_eq!(round(), 0);
}

#[test]
fn a_packing_outlives_its_plan_and_an_option_of_the_sums() {
    let conv = layer().algorithm(Algorithm::Gemm);
    assert!(packs(&conv, &[4, 5]) && !packs(&conv, &[4, 6]) && !packs(&conv.relu(), &[4, 7]));
}

#[test]
fn a_new_option_is_not_served_by_a_kept_plan() {
    let (conv, workspace) = (Conv::new(&[2.0_f32], &[1, 1, 1]), &mut Workspace::new());
    assert_eq!(conv.run(&[3.0], &[1], workspace).unwrap().0, [6.0]);
    assert_eq!(
        conv.bias(&[1.0]).run(&[3.0], &[1], workspace).unwrap().0,
        [7.0]
    );
}

#[test]
fn a_plan_tells_its_input_and_fills_fresh_memory() {
    let (plan, image) = (layer().plan(&[2, 3]).unwrap(), uniform(2, 18));
    assert_eq!(
        (plan.input_size(), plan.layout()),
        (&[2, 3][..], Layout::Nhwc)
    );
    let (mut fresh, mut zeroed) = ([MaybeUninit::uninit(); 24], [0.0; 24]);
    plan.run_into(&image, &mut zeroed, &mut Workspace::new())
        .unwrap();
    assert_eq!(
        plan.run_uninit(&image, &mut fresh, &mut Workspace::new())
            .unwrap(),
        zeroed
    );
    assert!(
        plan.run_uninit(&image, &mut fresh[1..], &mut Workspace::new())
            .is_err()
    );
}

#[test]
fn a_transposed_layer_makes_planes_of_a_single_pixel_without_transposing() {
    for (size, taps, pad) in [
        (&[1][..], 8, 0),
        (&[1, 1], 4, 0),
        (&[1, 1], 7, 2),
        (&[1, 1, 1], 3, 0),
        (&[1, 1], 3, 1),
    ] {
        for (groups, residual, margins) in
            [(1, Residual::None, [0, 0]), (3, Residual::Other, [2, 1])]
        {
            let plain = Case::plain(9, 5, size, taps, pad);
            let planes = Case {
                transposed: true,
                batch: 11,
                layout: Layout::Nchw,
                groups,
                residual,
                margins,
                ..plain
            };
            for case in [Layout::Nchw, Layout::Nhwc].map(|weight_layout| Case {
                weight_layout,
                ..planes.clone()
            }) {
                floats::check::<f32>(&case, Algorithm::Auto);
                integers::check_requantized(&case, Algorithm::Auto.into());
                let point_wise = Case {
                    groups,
                    ..Case::plain(9, 5 * case.output_pixels(), &[1], 1, 0)
                };
                let counts = |case: &Case| {
                    case.conv(&uniform(1, case.weights_len()))
                        .plan(&case.along(|axis| axis.input))
                        .unwrap()
                        .counts()
                };
                assert_eq!(counts(&case), counts(&point_wise), "{case:?}");
            }
        }
    }
}

#[test]
fn a_transposed_layer_refuses_sums_that_overflow_at_any_tap_of_a_single_pixel() {
    let (channels, mut weights) = (70_000, vec![0_i8; 70_000 * 2 * 3]);
    (0..channels).for_each(|channel| weights[channel * 6 + 5] = 127);
    let error = Conv::new(&weights, &[channels, 2, 3])
        .transposed()
        .plan(&[1])
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("output channel 1 could overflow"),
        "{error}"
    );
}

#[test]
fn a_transposed_layer_does_not_mix_up_the_parts_of_a_single_pixel_with_those_of_more() {
    for (taps, stride, [before, after]) in [
        (3, 1, [2, 0]),
        (3, 3, [0, 0]),
        (3, 2, [1, 0]),
        (4, 2, [1, 1]),
    ] {
        let layer = || {
            let conv = Conv::new(&uniform(1, 2 * 3 * taps * taps), &[2, 3, taps, taps])
                .transposed()
                .stride(stride);
            conv.padding([before, before, after, after])
        };
        let shared = layer();
        for size in [[1, 1], [1, 3], [3, 1], [3, 3], [1, 1]] {
            let image = uniform(2, 2 * size[0] * size[1]);
            for name in layer().variants(&size).unwrap() {
                let run = |conv: &Conv| {
                    conv.plan_variant(&size, &name)
                        .unwrap()
                        .run(&image)
                        .unwrap()
                };
                assert_eq!(
                    run(&shared),
                    run(&layer()),
                    "{name} with {taps} taps on {size:?}"
                );
            }
        }
    }
}
