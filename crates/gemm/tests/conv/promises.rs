//! The numerical promises, apart from the error bounds and exactness that the other modules hold
//! every case to.

use conv_gemm::{Algorithm, Conv, Isa, Layout};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::family::*;
use crate::floats::{Real, SIXTEEN, any_kind, check_input, typed};

pub fn check_same_bits(case: &Case, way: impl Into<Way>, change: impl Fn(&mut [f32], &mut [f32])) {
    match case.seed % 4 {
        0 => check_same_bits_in::<f64>(&instruction_sets(), case, way.into(), change),
        _ => check_same_bits_in::<f32>(&instruction_sets(), case, way.into(), change),
    }
}

pub fn check_same_bits_in<T: Real>(
    isas: &[Isa],
    case: &Case,
    way: Way,
    change: impl Fn(&mut [f32], &mut [f32]),
) {
    let case = Case {
        batch: 3,
        ..case.clone()
    };
    let (mut input, residual, mut weights) = (
        uniform(1, case.input_len()),
        uniform(2, case.output_len()),
        uniform(3, case.weights_len()),
    );
    change(&mut input, &mut weights);
    let [input, residual] = [input, residual].map(typed::<T>);
    let conv = T::conv(
        &case,
        &typed(weights),
        &typed(uniform(4, case.output_channels())),
    );
    for &isa in isas {
        let plan = case.plan_as(&conv, way, isa);
        let bits =
            |threads: usize, cut_for: Option<usize>, shares: bool, first: usize| -> Vec<u64> {
                let case = Case {
                    threads,
                    cut_for,
                    shares,
                    batch: 3 - first,
                    ..case.clone()
                };
                let output = case.run(
                    &plan,
                    &input[first * plan.input_len()..],
                    &residual[first * plan.output_len()..],
                );
                output
                    .into_iter()
                    .map(T::widened)
                    .map(|value| {
                        if value.is_nan() {
                            u64::MAX
                        } else {
                            value.to_bits()
                        }
                    })
                    .collect()
            };
        let alone = bits(1, None, false, 0);
        let many = Some(2 + case.seed as usize % 255);
        let apart = [
            (2, None, 0),
            (7, Some(7), 0),
            (3, many, 1),
            (1, None, 2),
            (4, Some(FINEST), 2),
        ];
        let is_transform = ["winograd", "fft"]
            .iter()
            .any(|name| plan.name().contains(name));
        let together = [(2, Some(2), 0), (3, many, 1), (4, Some(FINEST), 2)]
            .into_iter()
            .filter(|_| is_transform);
        let all = apart
            .into_iter()
            .map(|cut| (cut, false))
            .chain(together.map(|cut| (cut, true)));
        for ((threads, cut_for, first), shares) in all {
            assert!(
                bits(threads, cut_for, shares, first) == alone[first * plan.output_len()..],
                "{} on {isa}, {threads} threads cut for {cut_for:?}, sharing: {shares}\n{case:?}",
                plan.name()
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn threads_and_batches_change_no_bit(
        case in prop_oneof![ANY.cases(), POINTWISE.cases(), SIXTEEN.cases(), TRANSPOSED.cases(), DEPTHWISE.cases(), NARROW.cases()],
        algorithm in proptest::sample::select(&[Algorithm::Auto, Algorithm::Gemm, Algorithm::Direct][..]),
    ) {
        check_same_bits(&case, algorithm, |_, _| ());
    }

    /// Each time that an output is written, it grows by the bias.
    #[test]
    fn the_tasks_of_any_cut_write_each_output_once(case in any_kind(), number in 0..1000_usize) {
        let case = Case {
            residual: Residual::Output,
            ..case
        };
        let conv = case
            .conv(&uniform(1, case.weights_len()))
            .bias(&vec![1.0; case.output_channels()]);
        for isa in instruction_sets() {
            let plan = case.plan_as(&conv, Way::Numbered(number), isa);
            let output = case.run(
                &plan,
                &vec![0.0; case.input_len()],
                &vec![0.0; case.output_len()],
            );
            prop_assert!(
                output.iter().all(|&writes| writes == 1.0),
                "{} on {isa}",
                plan.name()
            );
        }
    }

    #[test]
    fn a_nan_reaches_exactly_the_windows_that_hold_it(
        case in prop_oneof![ANY.cases(), SIXTEEN.cases(), DEPTHWISE.cases(), NARROW.cases()],
        at: prop::sample::Index,
    ) {
        let mut input = uniform(1, case.input_len());
        *at.get_mut(&mut input) = f32::NAN;
        check_input::<f32>(&case, Algorithm::Gemm, input.clone());
        check_input::<f32>(&case, Algorithm::Direct, input);
    }
}

#[test]
fn skipping_padding_changes_no_bit_of_infinities_or_zeros() {
    for case in Case::plain(24, 40, &[7, 9], 3, 1).layouts() {
        check_same_bits(&case, Algorithm::Gemm, |_, weights| {
            weights[0] = f32::INFINITY
        });
        check_same_bits(&case, Algorithm::Gemm, |_, weights| {
            weights.iter_mut().for_each(|weight| *weight *= 3e-45)
        });
    }
}

#[test]
fn point_wise_layers_have_the_same_bits_in_both_layouts() {
    for (channels, filters, pixels) in [
        (1, 1, 70),
        (3, 5, 1301),
        (16, 300, 600),
        (24, 16, 2049),
        (130, 7, 777),
    ] {
        let case = Case {
            groups: 2,
            residual: Residual::Other,
            ..Case::plain(channels, filters, &[pixels], 1, 0)
        };
        let [input, residual, weights, bias] = [
            case.input_len(),
            case.output_len(),
            case.weights_len(),
            2 * filters,
        ]
        .map(|len| uniform(len as u64, len));
        for isa in instruction_sets() {
            let [first, second] = case.layouts().map(|case| {
                let conv = case
                    .conv(&weights)
                    .bias(&bias)
                    .relu()
                    .algorithm(Algorithm::Gemm)
                    .isa(isa);
                case.run(&case.plan(&conv), &input, &residual)
            });
            assert!(first == second, "{isa}: {case:?}");
        }
    }
}

#[test]
fn scratch_is_bounded_whatever_the_image() {
    let dense = [
        (64, 64, 3, 1),
        (3, 64, 7, 1),
        (2048, 256, 3, 24),
        (1024, 2048, 1, 1),
        (4, 600, 1, 1),
        (32, 32, 16, 1),
        (1, 1, 16, 40),
        (1, 1, 1001, 1),
        (2, 3, 301, 3),
    ];
    let narrow = [
        (1, 1, 3, 1),
        (1, 1, 31, 1),
        (1, 1, 63, 2),
        (1, 2, 7, 50),
        (8, 8, 3, 1),
    ];
    let layers = dense
        .map(|layer| (1, layer))
        .into_iter()
        .chain(narrow.map(|layer| (200, layer)));
    for (groups, (channels, filters, kernel, dilation)) in layers {
        for case in Case::plain(channels, filters, &[], kernel, 0).layouts() {
            let shape = [groups * filters, channels, kernel, kernel];
            let len = shape.iter().product();
            let layer = [groups, dilation, dilation * (kernel / 2)];
            check_scratch(
                Conv::new(&vec![1.0_f32; len], &shape).layout(case.layout),
                layer,
            );
            check_scratch(
                Conv::from_f64(&vec![1.0; len], &shape).layout(case.layout),
                layer,
            );
        }
    }
}

fn check_scratch<T: Real>(conv: Conv<T>, [groups, dilation, padding]: [usize; 3]) {
    for isa in instruction_sets() {
        let conv = conv
            .clone()
            .groups(groups)
            .dilation(dilation)
            .padding(padding)
            .strict()
            .isa(isa);
        for size in [[7, 7], [112, 112], [50_000, 50_000], [3, 1_000_000]] {
            let bytes = pool(1).install(|| conv.plan(&size).unwrap().workspace_bytes());
            assert!(
                bytes < size_of::<T>() << 19,
                "{bytes} for {size:?}: {conv:?}"
            );
        }
    }
}

#[test]
fn plans_outlive_their_layer_and_are_shared_between_threads() {
    let conv = Conv::new(&[2.0_f32], &[1, 1, 1]).layout(Layout::Nhwc);
    let plans = [conv.plan(&[2]).unwrap(), conv.plan(&[1]).unwrap()];
    drop(conv);
    std::thread::scope(|scope| {
        for plan in plans.iter().chain(&plans) {
            scope.spawn(|| assert_eq!(plan.run(&[1.0, 3.0]).unwrap(), [2.0, 6.0]));
        }
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_control_register_is_kept() {
    /// Sets the register and returns what it held, without the flags that record exceptions.
    fn exchange(new: u32) -> u32 {
        let mut old = 0_u32;
        // SAFETY: the test restores the register, and nothing in between depends on how subnormals
        // are treated.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new)
        };
        old & !0x3f
    }
    let case = Case::plain(8, 8, &[20, 20], 3, 1);
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    for (isa, setting) in instruction_sets()
        .into_iter()
        .flat_map(|isa| [(isa, 0x1f80), (isa, 0x9fc0)])
    {
        let (plan, input) = (
            case.plan(&case.conv(&uniform(1, case.weights_len())).isa(isa)),
            uniform(2, case.input_len()),
        );
        pool.install(|| {
            let original = exchange(setting);
            plan.run(&input).unwrap();
            assert_eq!(exchange(original), setting);
        });
    }
}

#[test]
fn subnormals_are_not_flushed() {
    for isa in instruction_sets() {
        let plan = Conv::new(&[0.5_f32; 2], &[1, 1, 2])
            .isa(isa)
            .strict()
            .plan(&[2])
            .unwrap();
        assert_eq!(plan.run(&[f32::from_bits(4); 2]).unwrap()[0].to_bits(), 4);
    }
}
