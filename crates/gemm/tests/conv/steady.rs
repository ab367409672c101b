//! Hard data and odd shapes take little more work than ordinary ones.

use std::sync::atomic::Ordering::Relaxed;

use conv_gemm::{Algorithm, Conv, Isa, Layout, PaddingMode, Plan, Workspace, bf16};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::cancelling::after;
use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::floats::check_weights;
use crate::promises::check_same_bits;
use crate::windows::check;

/// A measure of a run's work: it looks at its flag for each task, each pass of a transform, and
/// each piece of a long sum.
fn steps(plan: &Plan, input: &[f32]) -> usize {
    let (cancel, looks) = after(usize::MAX);
    let mut workspace = Workspace::single_threaded();
    workspace.set_cancel(cancel);
    plan.run_into(input, &mut vec![0.0; plan.output_len()], &mut workspace)
        .unwrap();
    looks.load(Relaxed)
}

fn signal_filter(taps: usize, len: usize, name: &str) -> Plan {
    Conv::new(&uniform(1, taps), &[1, 1, taps])
        .plan_variant(&[len], name)
        .unwrap()
}

/// Noise that falls by so many orders of magnitude along each line of `width`.
fn falling(len: usize, width: usize, decades: f32) -> Vec<f32> {
    let scale = |at: usize| 10_f32.powf(decades * (0.5 - (at % width) as f32 / width as f32));
    uniform(2, len)
        .into_iter()
        .enumerate()
        .map(|(at, value)| value * scale(at))
        .collect()
}

#[test]
fn a_faint_window_leaves_the_rest_of_its_tile_to_winograd() {
    // One tile of whole numbers. Plain sums of those are exact, and a transform's are not.
    let channels = 24;
    let whole = |seed: u64, len: usize| -> Vec<f32> {
        uniform(seed, len)
            .iter()
            .map(|it| (it * 200.0).round())
            .collect()
    };
    let mut input = whole(1, 6 * 6 * channels);
    for pixel in (0..3).flat_map(|y| (0..3).map(move |x| 6 * y + x)) {
        input[pixel * channels..][..channels]
            .iter_mut()
            .for_each(|value| *value = value.signum());
    }
    let conv = Conv::new(&whole(2, 16 * channels * 9), &[16, channels, 3, 3]).layout(Layout::Nhwc);
    let exact = conv
        .clone()
        .strict()
        .plan(&[6, 6])
        .unwrap()
        .run(&input)
        .unwrap();
    for isa in instruction_sets() {
        let got = conv
            .clone()
            .isa(isa)
            .plan_variant(&[6, 6], "winograd F(4x4)")
            .unwrap()
            .run(&input)
            .unwrap();
        let are_exact: Vec<bool> = got
            .chunks(16)
            .zip(exact.chunks(16))
            .map(|(got, exact)| got == exact)
            .collect();
        assert!(
            are_exact[0] && !are_exact[1..].contains(&true),
            "{are_exact:?} on {isa}"
        );
    }
}

#[test]
fn steep_data_takes_a_pass_for_each_ten_orders_of_magnitude() {
    // Prices decide when plain sums take over from the passes. The portable ones are the same on
    // every CPU.
    let weights = uniform(1, 2000);
    let plan = Conv::new(&weights, &[1, 1, 2000])
        .isa(Isa::Portable)
        .plan_variant(&[16_000], "fft 16384 phases")
        .unwrap();
    let further = steps(&plan, &falling(16_000, 16_000, 32.0)) - steps(&plan, &uniform(2, 16_000));
    // The first such run also transforms the weights in f64.
    let again = steps(&plan, &falling(16_000, 16_000, 32.0)) - steps(&plan, &uniform(2, 16_000));
    assert!(again < further && again <= 8, "{further}, then {again}");
}

#[test]
fn infinities_take_no_plain_sums() {
    let plan = signal_filter(30_000, 60_000, "fft 65536 phases");
    let ordinary = uniform(2, 60_000);
    let mut input = ordinary.clone();
    [100, 20_000, 20_001, 45_000]
        .into_iter()
        .for_each(|at| input[at] = f32::INFINITY);
    assert!(steps(&plan, &input) <= steps(&plan, &ordinary) + 4);
}

#[test]
fn the_product_skips_the_blocks_of_a_long_filter_that_meet_only_padding() {
    let taps = 100_000;
    let conv = Conv::new(&uniform(1, taps), &[1, 1, taps]).transposed();
    // `matrixmultiply` skips no padding.
    for isa in instruction_sets()
        .into_iter()
        .filter(|isa| !isa.require().unwrap().prefers_matrixmultiply)
    {
        let plan = conv.clone().isa(isa).plan_variant(&[10], "gemm").unwrap();
        assert!(steps(&plan, &uniform(2, 10)) < 10 * taps / 256, "{isa}");
    }
}

#[test]
fn two_phases_of_a_depthwise_layer_are_woven() {
    for (size, taps, pad) in [
        (&[300][..], 12, 5),
        (&[1], 4, 1),
        (&[7, 40], 4, 1),
        (&[3, 5, 9], 2, 0),
    ] {
        let case = Case {
            transposed: true,
            groups: 3,
            ..Case::plain(1, 1, size, taps, pad)
        }
        .with_axes(|axis| axis.stride = 2);
        for cut_for in [None, Some(FINEST)] {
            let case = Case {
                layout: Layout::Nchw,
                residual: Residual::Output,
                cut_for,
                ..case.clone()
            };
            let [input, weights] =
                [case.input_len(), case.weights_len()].map(|len| uniform(len as u64, len));
            check_weights::<f32>(
                &instruction_sets(),
                &case,
                Way::Named("direct pixels joined"),
                input,
                weights,
            );
        }
    }
}

/// Filters that are long enough for wide passes, and for the signs of infinities, to be cheaper
/// than plain sums.
fn long_filters() -> impl Strategy<Value = (Case, Way)> {
    let shapes = select(vec![
        (vec![3000], 700),
        (vec![2500], 2100),
        (vec![40, 70], 25),
        (vec![12, 13, 30], 9),
    ]);
    let widths = select(&[[1, 1, 1], [1, 1, 1], [1, 2, 2], [2, 1, 1], [1, 3, 9]][..]);
    let modes = select(&[PaddingMode::Zeros, PaddingMode::Zeros, PaddingMode::Reflect][..]);
    (
        shapes,
        widths,
        1..3_usize,
        modes,
        cuts(),
        any::<[bool; 2]>(),
    )
        .prop_map(
            |(
                (size, taps),
                [groups, channels, filters],
                stride,
                padding_mode,
                cut_for,
                [is_planar, shares],
            )| {
                let layout = if is_planar {
                    Layout::Nchw
                } else {
                    Layout::Nhwc
                };
                let case = Case {
                    groups,
                    padding_mode,
                    cut_for,
                    shares,
                    layout,
                    ..Case::plain(channels, filters, &size, taps, taps / 5)
                };
                (
                    case.with_axes(|axis| axis.stride = stride),
                    Algorithm::Fft.into(),
                )
            },
        )
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn wide_passes_keep_each_bound_and_their_bits(
        (case, way) in long_filters(),
        decades in 8_f32..50.0,
        is_half: bool,
    ) {
        let input = falling(case.input_len(), case.input_pixels(), decades);
        check_same_bits(&case, way, |into, _| {
            into.iter_mut()
                .zip(input.iter().cycle())
                .for_each(|(to, from)| *to = *from)
        });
        let weights = uniform(2, case.weights_len());
        if is_half {
            check::<bf16>(&case, way, input, weights)
        } else {
            check::<f32>(&case, way, input, weights)
        }
    }

    #[test]
    fn infinities_have_the_signs_of_plain_sums(
        (case, way) in long_filters(),
        places: [Index; 3],
        run in 1..40_usize,
        kind in 0..4,
    ) {
        let mut input = uniform(1, case.input_len());
        for (at, value) in places
            .iter()
            .zip([f32::INFINITY, f32::NEG_INFINITY, f32::INFINITY])
        {
            let first = at.index(input.len());
            input[first..]
                .iter_mut()
                .take(run)
                .for_each(|input| *input = value);
        }
        // Weights of one sign leave infinities where others leave a NaN, and so does a zero.
        let weight = |(tap, weight): (usize, f32)| {
            if kind == 0 {
                weight
            } else {
                weight.abs() * f32::from(tap != 5)
            }
        };
        let weights = uniform(2, case.weights_len())
            .into_iter()
            .enumerate()
            .map(weight)
            .collect();
        if kind == 1 {
            check::<f64>(&case, way, input, weights)
        } else {
            check::<f32>(&case, way, input, weights)
        }
    }
}
