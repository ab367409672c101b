//! The numerical promises, apart from the error bounds and exactness that the other modules hold every case to.

use conv_gemm::{Algorithm, Conv, Layout};
use proptest::prelude::*;

use crate::case::*;
use crate::common::{instruction_sets, seeded, uniform};
use crate::floats::{SIXTEEN, check_input};

pub fn check_same_bits(case: &Case, way: impl Into<Way> + Copy, change: impl Fn(&mut [f32], &mut [f32])) {
    let case = Case { batch: 3, ..case.clone() };
    let (mut input, residual, mut weights) =
        (uniform(1, case.input_len()), uniform(2, case.output_len()), uniform(3, case.weights_len()));
    change(&mut input, &mut weights);
    for isa in instruction_sets() {
        let plan = case.plan_as(&case.conv(&weights), way, isa);
        let bits = |threads: usize, cut_for: Option<usize>, first: usize| -> Vec<u32> {
            let case = Case { threads, cut_for, batch: 3 - first, ..case.clone() };
            let output = case.run(&plan, &input[first * plan.input_len()..], &residual[first * plan.output_len()..]);
            output.into_iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect()
        };
        let alone = bits(1, None, 0);
        let many = Some(2 + case.seed as usize % 255);
        for (threads, cut_for, first) in
            [(2, None, 0), (7, Some(7), 0), (3, many, 1), (1, None, 2), (4, Some(FINEST), 2)]
        {
            assert!(
                bits(threads, cut_for, first) == alone[first * plan.output_len()..],
                "{} on {isa}, {threads} threads cut for {cut_for:?}\n{case:?}",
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
        check_same_bits(&case, Algorithm::Gemm, |_, weights| weights[0] = f32::INFINITY);
        check_same_bits(&case, Algorithm::Gemm, |_, weights| weights.iter_mut().for_each(|weight| *weight *= 3e-45));
    }
}

#[test]
fn point_wise_layers_have_the_same_bits_in_both_layouts() {
    for (channels, filters, pixels) in [(1, 1, 70), (3, 5, 1301), (16, 300, 600), (24, 16, 2049), (130, 7, 777)] {
        let case = Case { groups: 2, residual: Residual::Other, ..Case::plain(channels, filters, &[pixels], 1, 0) };
        let [input, residual, weights, bias] =
            [case.input_len(), case.output_len(), case.weights_len(), 2 * filters].map(|len| uniform(len as u64, len));
        for isa in instruction_sets() {
            let [first, second] = case.layouts().map(|case| {
                let conv = case.conv(&weights).bias(&bias).relu().algorithm(Algorithm::Gemm).isa(isa);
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
    let narrow = [(1, 1, 3, 1), (1, 1, 31, 1), (1, 1, 63, 2), (1, 2, 7, 50), (8, 8, 3, 1)];
    let layers = dense.map(|layer| (1, layer)).into_iter().chain(narrow.map(|layer| (200, layer)));
    for (groups, (channels, filters, kernel, dilation)) in layers {
        for case in Case::plain(channels, filters, &[], kernel, 0).layouts() {
            let shape = [groups * filters, channels, kernel, kernel];
            let conv = Conv::new(&vec![1.0_f32; shape.iter().product()], &shape).groups(groups);
            let conv = conv.dilation(dilation).padding(dilation * (kernel / 2)).layout(case.layout).strict();
            for isa in instruction_sets() {
                let conv = conv.clone().isa(isa);
                for size in [[7, 7], [112, 112], [50_000, 50_000], [3, 1_000_000]] {
                    let bytes = pool(1).install(|| conv.plan(&size).unwrap().workspace_bytes());
                    assert!(bytes < 2 << 20, "{bytes} for {size:?} on {isa}: {case:?}");
                }
            }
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
        // SAFETY: the test restores the register, and nothing in between depends on how subnormals are treated.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new) };
        old & !0x3f
    }
    let case = Case::plain(8, 8, &[20, 20], 3, 1);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for (isa, setting) in instruction_sets().into_iter().flat_map(|isa| [(isa, 0x1f80), (isa, 0x9fc0)]) {
        let (plan, input) =
            (case.plan(&case.conv(&uniform(1, case.weights_len())).isa(isa)), uniform(2, case.input_len()));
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
        let plan = Conv::new(&[0.5_f32; 2], &[1, 1, 2]).isa(isa).strict().plan(&[2]).unwrap();
        assert_eq!(plan.run(&[f32::from_bits(4); 2]).unwrap()[0].to_bits(), 4);
    }
}
