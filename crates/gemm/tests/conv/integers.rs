use conv_gemm::{Algorithm, Byte, Conv, Element, Isa, Layout, Quantization, QuantizedWeights};
use proptest::prelude::*;

use crate::allocator::with_last_buffer;
use crate::case::*;
use crate::common::{self, noise, seeded, uniform};
use crate::family::*;
use crate::transforms::winograd_cases;

/// With the stand-ins for those of x86 that this CPU lacks.
pub fn instruction_sets() -> Vec<Isa> {
    #[cfg(feature = "plain-vnni")]
    let stand_ins = [
        (Isa::Avx512Vnni, Isa::PlainVnni),
        (Isa::AvxVnni, Isa::ImitatedAvxVnni),
    ];
    #[cfg(not(feature = "plain-vnni"))]
    let stand_ins: [(Isa, Isa); 0] = [];
    if stand_ins.is_empty() {
        common::notice("nothing stands in for VNNI without the feature plain-vnni");
    }
    let needed = stand_ins
        .into_iter()
        .filter(|(real, stand_in)| !real.is_available() && stand_in.is_available());
    common::instruction_sets()
        .into_iter()
        .chain(needed.map(|(_, stand_in)| stand_in))
        .collect()
}

pub fn bytes<T: Byte>(seed: u64, len: usize) -> Vec<T> {
    noise(seed, len)
        .map(|bits| bytemuck::cast((bits >> 24) as u8))
        .collect()
}

fn lowest<T: Byte>() -> i32 {
    bytemuck::cast::<u8, T>(0x80).into().min(0)
}

fn exact_sums<X: Byte, W: Byte>(
    case: &Case,
    input: &[X],
    input_zero: i32,
    weights: &[W],
    weight_zeros: &[i32],
) -> Vec<i32> {
    let zero = |index| weight_zeros[case.channel_of_weight(index) % weight_zeros.len()];
    let x: Vec<f64> = input
        .iter()
        .map(|&x| f64::from(x.into() - input_zero))
        .collect();
    let w: Vec<f64> = weights
        .iter()
        .enumerate()
        .map(|(index, &w)| f64::from(w.into() - zero(index)))
        .collect();
    case.reference(&x, &w)
        .iter()
        .map(|sums| sums[0] as i32)
        .collect()
}

fn expect<X: Byte, Y: Element>(
    case: &Case,
    conv: Conv<X, Y>,
    input: &[X],
    residual: &[Y],
    wanted: &[Y],
) {
    expect_as(case, Algorithm::Auto.into(), conv, input, residual, wanted);
}

fn expect_as<X: Byte, Y: Element>(
    case: &Case,
    way: Way,
    conv: Conv<X, Y>,
    input: &[X],
    residual: &[Y],
    wanted: &[Y],
) {
    for isa in instruction_sets() {
        let plan = case.plan_as(&conv, way, isa);
        let got = case.run(&plan, input, residual);
        let wrong = (0..got.len()).find(|&index| got[index] != wanted[index]);
        assert_eq!(
            wrong.map(|at| (at, got[at], wanted[at])),
            None,
            "{} on {isa}\n{case:?}",
            plan.name()
        );
    }
}

#[derive(Clone, Copy, Debug)]
struct Style {
    output: u8,
    weight_zeros: u8,
    input_zero: bool,
    seven_bits: bool,
    way: Way,
}

fn check<X: Byte, W: Byte<Input = u8, Output = i32>>(
    case: &Case,
    style: Style,
    typed: fn(Conv<u8, i32>) -> Conv<X, i32>,
) {
    let (seed, channels) = (case.seed, case.output_channels());
    let zero_point = |salt: u64| bytes::<X>(seed ^ salt, 1)[0].into();
    let (input, mut weights) = (
        bytes::<X>(seed, case.input_len()),
        bytes::<W>(seed ^ 1, case.weights_len()),
    );
    if style.seven_bits {
        let middle = lowest::<W>() + 128;
        weights
            .iter_mut()
            .for_each(|w| *w = bytemuck::cast((((*w).into() - middle) / 2 + middle) as u8));
    }
    let weight_zeros: Vec<i32> = match style.weight_zeros {
        0 => vec![lowest::<W>() + 128],
        count => bytes::<W>(seed ^ 2, if count == 1 { 1 } else { channels })
            .into_iter()
            .map(W::into)
            .collect(),
    };
    let from = Quantization::new(
        0.05,
        if style.input_zero {
            zero_point(3)
        } else {
            lowest::<X>()
        },
    );
    let bias: Vec<i32> = noise(seed ^ 4, channels)
        .map(|bits| (bits % 20_000) as i32 - 10_000)
        .collect();
    let scales: Vec<f32> = uniform(seed ^ 5, channels)
        .iter()
        .map(|value| 0.003 + value * 0.004)
        .collect();
    let conv = typed(case.conv(&weights))
        .input_quantization(from)
        .weight_zero_points(&weight_zeros)
        .weight_scales(&scales);
    let conv = conv.integer_bias(&bias);

    let sums = exact_sums(case, &input, from.zero_point, &weights, &weight_zeros)
        .into_iter()
        .enumerate();
    let sums = sums.map(|(index, sum)| {
        (
            index,
            sum + bias[case.channel_of_output(index)],
            from.scale * scales[case.channel_of_output(index)],
        )
    });
    let (len, adds) = (case.output_len(), case.residual != Residual::None);
    match style.output {
        0 => {
            let residual: Vec<i32> = noise(seed ^ 6, len).map(|bits| bits as i32 >> 12).collect();
            let wanted: Vec<i32> = sums
                .map(|(index, sum, _)| (sum + residual[index] * i32::from(adds)).max(-7000))
                .collect();
            expect_as(
                case,
                style.way,
                conv.clamp(-7000.5, f32::INFINITY),
                &input,
                &residual,
                &wanted,
            );
        }
        1 => {
            let residual = uniform(seed ^ 6, len);
            let real = |(index, sum, unit): (usize, i32, f32)| {
                (sum as f32 * unit + residual[index] * f32::from(adds)).clamp(-3.0, 6.0)
            };
            expect_as(
                case,
                style.way,
                conv.dequantize().clamp(-3.0, 6.0),
                &input,
                &residual,
                &sums.map(real).collect::<Vec<_>>(),
            );
        }
        _ => {
            let to = Quantization::new(
                0.02 * ((case.taps() * case.channels) as f32).sqrt(),
                zero_point(7),
            );
            let (residual, other) = (
                bytes::<X>(seed ^ 6, len),
                Quantization::new(to.scale * 0.37, zero_point(8)),
            );
            let low = if seed % 2 == 0 {
                -2.0
            } else {
                f32::NEG_INFINITY
            };
            let byte = |(index, sum, unit): (usize, i32, f32)| {
                let extra =
                    (residual[index].into() - other.zero_point) as f32 * (other.scale / to.scale);
                let steps =
                    (sum as f32 * (unit / to.scale) + extra * f32::from(adds)).max(low / to.scale);
                bytemuck::cast(
                    (steps.round_ties_even() as i32 + to.zero_point)
                        .clamp(lowest::<X>(), lowest::<X>() + 255) as u8,
                )
            };
            let conv = conv
                .requantize(to)
                .residual_quantization(other)
                .clamp(low, f32::INFINITY);
            expect_as(
                case,
                style.way,
                conv,
                &input,
                &residual,
                &sums.map(byte).collect::<Vec<X>>(),
            );
        }
    }
}

/// Requantizes with zero points on both sides.
pub fn check_named(case: &Case, name: &'static str) {
    check_requantized(case, Way::Named(name));
}

pub fn check_requantized(case: &Case, way: Way) {
    for seven_bits in [false, true] {
        let style = Style {
            output: 2,
            weight_zeros: 2,
            input_zero: true,
            seven_bits,
            way,
        };
        check::<u8, i8>(case, style, |conv| conv);
    }
}

/// The sums of one plan on one instruction set.
pub fn check_on_bytes(case: &Case, isa: Isa, name: &'static str) {
    check_sums(
        case,
        (isa, name),
        &bytes(1, case.input_len()),
        77,
        &bytes(2, case.weights_len()),
    );
}

fn check_sums(
    case: &Case,
    (isa, name): (Isa, &'static str),
    input: &[u8],
    input_zero: i32,
    weights: &[i8],
) {
    let conv = case
        .conv(weights)
        .input_quantization(Quantization::new(1.0, input_zero));
    let sums = case.run(&case.plan_as(&conv, Way::Named(name), isa), input, &[]);
    assert!(
        sums == exact_sums(case, input, input_zero, weights, &[0]),
        "{name} on {isa}: {case:?}"
    );
}

fn cases() -> impl Strategy<Value = (Way, Case)> {
    let ways = prop_oneof![
        Just(Algorithm::Auto.into()),
        (0..60_usize).prop_map(Way::Numbered)
    ];
    let layers = prop_oneof![3 => ANY.cases(), 1 => POINTWISE.cases(), 1 => TRANSPOSED.cases(), 1 => DEPTHWISE.cases(), 1 => TALL.cases(), 2 => NARROW.cases()];
    prop_oneof![5 => (ways, layers), 1 => (Just(Algorithm::Winograd.into()), winograd_cases())]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn every_mix_of_types_is_exact(
        (way, case) in cases(),
        (output, weight_zeros, input_zero, seven_bits) in (0..4_u8, 0..3_u8, any::<bool>(), any::<bool>()),
        types in 0..5,
    ) {
        let style = Style {
            output,
            weight_zeros,
            input_zero,
            seven_bits,
            way,
        };
        match types {
            0 => check::<i8, i8>(&case, style, Conv::signed_input),
            1 => check::<i8, u8>(&case, style, Conv::signed_input),
            2 => check::<u8, u8>(&case, style, |conv| conv),
            _ => check::<u8, i8>(&case, style, |conv| conv),
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    /// The last vector of such a layer is loaded early, and under a fine cut it opens a task.
    #[test]
    fn requantized_depthwise_layers_are_exact_under_any_cut(
        case in Family { groups: &[17, 24, 33, 70, 100, 130, 232], filters: &[1], ..DEPTHWISE }.cases(),
        weight_zeros in 0..3_u8,
    ) {
        let case = Case {
            layout: Layout::Nhwc,
            residual: Residual::None,
            ..case
        };
        let style = Style {
            output: 2,
            weight_zeros,
            input_zero: true,
            seven_bits: false,
            way: Way::Named("direct groups"),
        };
        check::<u8, i8>(&case, style, |conv| conv);
    }
}

#[test]
fn every_tile_and_tail() {
    for (filters, pixels) in
        (1..=81).flat_map(|filters| (1..=9).map(move |pixels| (filters, pixels)))
    {
        let case = Case {
            threads: 1,
            ..Case::plain(1 + (filters + pixels) % 23, filters, &[pixels], 1, 0)
        };
        for residual in [Residual::None, Residual::Other] {
            for seven_bits in [false, true] {
                let style = Style {
                    output: 2,
                    weight_zeros: 0,
                    input_zero: true,
                    seven_bits,
                    way: Way::Named("gemm"),
                };
                check::<u8, i8>(
                    &Case {
                        residual,
                        ..case.clone()
                    },
                    style,
                    |conv| conv,
                );
            }
        }
    }
}

#[test]
fn a_layer_too_large_for_a_window_is_exact() {
    for case in Case::plain(2701, 5, &[24, 24], 3, 11)
        .with_axes(|axis| axis.dilation = 11)
        .layouts()
    {
        for seven_bits in [false, true] {
            let style = Style {
                output: 0,
                weight_zeros: 2,
                input_zero: true,
                seven_bits,
                way: Way::Named("gemm"),
            };
            check::<i8, i8>(&case, style, Conv::signed_input);
        }
    }
}

#[test]
fn extremes_at_the_greatest_depth_are_exact() {
    // 255 * -128 * 65793 is the last such sum above `i32::MIN`.
    for (depth, weight) in [
        (65_793, -128_i8),
        (65_792, -128),
        (66_311, 127),
        (131_586, -64),
        (129_561, 65),
    ] {
        for case in Case::plain(depth, 3, &[2], 1, 0).layouts() {
            let wanted = vec![255 * i32::from(weight) * depth as i32; 6];
            expect(
                &case,
                case.conv(&vec![weight; 3 * depth]),
                &vec![255; 2 * depth],
                &[],
                &wanted,
            );
        }
    }
    // Past 2^24, where f32 stops counting in ones.
    for case in (Case {
        groups: 9,
        ..Case::plain(1, 1, &[23, 23], 23, 0)
    })
    .layouts()
    {
        expect(
            &case,
            case.conv(&[127_i8; 9 * 529]),
            &[255; 9 * 529],
            &[],
            &[255 * 127 * 529; 9],
        );
    }
}

#[test]
fn winograd_is_exact_in_several_blocks_of_the_depth() {
    for case in Case::plain(1031, 70, &[5, 9], 3, 1).layouts() {
        let way = Algorithm::Winograd.into();
        let style = Style {
            output: 2,
            weight_zeros: 2,
            input_zero: true,
            seven_bits: true,
            way,
        };
        check::<u8, i8>(&case, style, |conv| conv);
    }
}

#[test]
fn winograd_is_exact_at_the_extremes_of_its_tiles() {
    // 255 * 255 * 9 * 57 is the last such sum under 2^25, and 917 channels the last under 2^29.
    for (channels, name) in [
        (57, "winograd F(4x4)"),
        (58, "winograd F(2x2)"),
        (917, "winograd F(2x2)"),
    ] {
        let case = Case::plain(channels, 16, &[24, 24], 3, 1);
        // Each period of 0 and 255 drives another position of the transformed input to its limit.
        let stripes = |period: usize| {
            let high =
                move |at: usize| (at % 24 / period + at / 24 % 24 / period).is_multiple_of(2);
            (0..case.input_len())
                .map(|at| 255 * u8::from(high(at)))
                .collect::<Vec<_>>()
        };
        for (period, weight, input_zero) in
            [(24, 127, 0), (24, -128, 0), (1, 127, 255), (2, -128, 255)]
        {
            let (input, weights, zeros) = (
                stripes(period),
                vec![weight as i8; case.weights_len()],
                [-1 - weight],
            );
            let conv = case.conv(&weights).weight_zero_points(&zeros);
            let conv = conv.input_quantization(Quantization::new(1.0, input_zero));
            assert_eq!(
                conv.variants(&[24, 24])
                    .unwrap()
                    .contains(&"winograd F(4x4)".into()),
                channels == 57
            );
            expect_as(
                &case,
                Way::Named(name),
                conv,
                &input,
                &[],
                &exact_sums(&case, &input, input_zero, &weights, &zeros),
            );
        }
    }
}

#[test]
fn the_fft_is_exact_on_operands_that_are_worst_for_its_bound() {
    // Each filter has about the largest magnitude whose sums fit 32 bits: in one channel, and in
    // many.
    for (channels, size, taps) in [
        (1, [1100, 1100], [255, 257]),
        (1, [1, 1 << 20], [1, 65_793]),
        (257, [64, 64], [16, 16]),
    ] {
        let shape = [1, channels, taps[0], taps[1]];
        let pixels = size[0] * size[1];
        // Flat operands put all into one frequency, and so do those whose signs alternate.
        for (period, weights) in [(usize::MAX, [-128_i8; 2]), (1, [-128, 127])] {
            let sign = |x: usize| x / period % 2;
            let input: Vec<u8> = (0..channels * pixels)
                .map(|at| [255, 0][sign(at % size[1])])
                .collect();
            let all: Vec<i8> = (0..shape.iter().product())
                .map(|at| weights[sign(at % taps[1])])
                .collect();
            let conv = Conv::new(&all, &shape).algorithm(Algorithm::Fft);
            let points = |name: &String| {
                name.split([' ', 'x'])
                    .filter_map(|side| side.parse::<usize>().ok())
                    .product::<usize>()
            };
            let largest = conv
                .variants(&size)
                .unwrap()
                .into_iter()
                .max_by_key(points)
                .unwrap();
            let plan = conv.plan_variant(&size, &largest).unwrap();
            let line = |x: usize| {
                (0..taps[1])
                    .map(|tap| i64::from(input[x + tap]) * i64::from(all[tap]))
                    .sum::<i64>()
            };
            let wanted = [0, 1].map(|x| line(x) * (channels * taps[0]) as i64);
            let (sums, width) = (plan.run(&input).unwrap(), plan.output_size()[1]);
            assert!(
                sums.iter()
                    .enumerate()
                    .all(|(at, &sum)| i64::from(sum) == wanted[at % width % 2]),
                "{largest}"
            );
        }
    }
}

#[test]
fn the_fft_takes_no_tile_whose_bound_reaches_a_half() {
    let has_largest_tile = |weight: i8| {
        let weights: Vec<i8> = (0..361 * 361)
            .map(|tap| [weight, -weight][tap % 2])
            .collect();
        let conv =
            Conv::new(&weights, &[1, 1, 361, 361]).input_quantization(Quantization::new(1.0, 128));
        let names = conv.algorithm(Algorithm::Fft).variants(&[1280; 2]).unwrap();
        names.contains(&"fft 1280x1280 phases".into())
    };
    assert!(has_largest_tile(1) && !has_largest_tile(127));
}

#[test]
fn every_zero_point_fills_the_border_without_packing_again() {
    for case in [
        Case::plain(5, 9, &[4, 5], 3, 2),
        Case {
            groups: 11,
            ..Case::plain(1, 1, &[4, 5], 3, 2)
        },
    ]
    .iter()
    .flat_map(Case::layouts)
    {
        let (input, weights) = (
            bytes::<u8>(1, case.input_len()),
            bytes::<i8>(2, case.weights_len()),
        );
        for isa in instruction_sets() {
            for zero in 0..=255 {
                let conv = case
                    .conv(&weights)
                    .weight_zero_points(&[zero - 128])
                    .isa(isa);
                // A pool of one thread keeps all packing where it is seen.
                let plan = pool(1).install(|| {
                    let (plan, packed) = with_last_buffer(|| case.plan(&conv));
                    // `direct pixels` packs into a plain vector, which the test of allocations
                    // watches.
                    let has_buffer = plan.name() != "direct pixels";
                    assert!(
                        packed.is_some() || !has_buffer,
                        "the packing of {} on {isa} is not seen",
                        plan.name()
                    );
                    let input = Quantization::new(1.0, zero);
                    let (plan, packed) =
                        with_last_buffer(|| plan.with_input_quantization(input).unwrap());
                    assert_eq!(packed, None, "{} on {isa} packed again", plan.name());
                    plan
                });
                assert_eq!(
                    case.run(&plan, &input, &[]),
                    exact_sums(&case, &input, zero, &weights, &[zero - 128])
                );
            }
        }
    }
}

#[test]
fn ties_go_to_even_and_large_values_saturate() {
    for case in Case::plain(1, 1, &[8], 1, 0).layouts() {
        let conv = |scale| {
            case.conv(&[1_i8])
                .input_quantization(Quantization::new(scale, 128))
                .requantize(Quantization::new(1.0, 101))
        };
        let input = [121, 123, 125, 127, 129, 131, 133, 128];
        expect(
            &case,
            conv(0.5),
            &input,
            &[],
            &[97, 99, 99, 101, 101, 103, 103, 101],
        );
        expect(
            &case,
            conv(1e20),
            &input,
            &[],
            &[0, 0, 0, 0, 255, 255, 255, 101],
        );
    }
}

#[test]
fn a_real_bias_follows_the_input_scale() {
    let plan = Conv::new(&[2_i8], &[1, 1, 1])
        .weight_scales(&[0.5])
        .bias(&[2.5])
        .plan(&[1])
        .unwrap();
    assert_eq!(plan.run(&[10]).unwrap(), [25]);
    assert_eq!(
        plan.with_input_quantization(Quantization::new(2.0, 4))
            .unwrap()
            .run(&[10])
            .unwrap(),
        [12 + 2]
    );
}

#[test]
fn seven_bit_weights_stay_bytes() {
    for isa in instruction_sets() {
        let size = |weight: i8| {
            Conv::new(&[weight; 64 * 64], &[64, 64, 1])
                .isa(isa)
                .plan(&[9])
                .unwrap()
                .weight_bytes()
        };
        let widens = [Isa::Avx2, Isa::Avx512, Isa::Neon].contains(&isa);
        assert_eq!(
            [size(64), size(-64), size(65), size(-65)].map(|bytes| bytes >= 2 * 64 * 64),
            [isa == Isa::Neon, isa == Isa::Neon, widens, widens]
        );
    }
}

#[test]
fn slices_round_trip() {
    assert_eq!(
        Quantization::from_range::<u8>(-1.0, 4.1).unwrap(),
        Quantization::new(0.02, 50)
    );
    assert_eq!(
        Quantization::from_range::<i8>(2.0, 255.0).unwrap(),
        Quantization::new(1.0, -128)
    );
    assert_eq!(
        Quantization::from_range::<u8>(0.0, 0.0).unwrap(),
        Quantization::new(1.0, 0)
    );
    let quantization = Quantization::new(0.5, -3);
    for len in 0..70 {
        let mut values: Vec<f32> = noise(1, len)
            .map(|bits| (bits % 801) as f32 / 4.0 - 100.0)
            .collect();
        let wanted: Vec<i8> = values
            .iter()
            .map(|value| ((value / 0.5).round_ties_even() - 3.0) as i8)
            .collect();
        let mut quantized = vec![0; len];
        quantization.quantize(&values, &mut quantized).unwrap();
        assert_eq!(quantized, wanted);
        quantization.dequantize(&quantized, &mut values).unwrap();
        assert_eq!(
            values,
            wanted
                .iter()
                .map(|&byte| (f32::from(byte) + 3.0) * 0.5)
                .collect::<Vec<_>>()
        );
    }
    let weights = QuantizedWeights::per_channel(&[254.0, -3.0, 0.0, 0.0, 0.5, -63.5], 3).unwrap();
    assert_eq!(
        (weights.values, weights.scales),
        (vec![127, -2, 0, 0, 1, -127], vec![2.0, 1.0, 0.5])
    );
}

#[test]
fn a_dead_filter_keeps_its_bias() {
    let (weights, bias, input) = (
        [1e-12, 0.0, 0.5],
        [0.3, -0.3, 0.0],
        Quantization::new(0.25, 0),
    );
    let quantized = QuantizedWeights::for_bias(&weights, &bias, input.scale).unwrap();
    let conv = Conv::new(&quantized.values, &[3, 1, 1])
        .weight_scales(&quantized.scales)
        .bias(&bias)
        .input_quantization(input);
    let output = conv.dequantize().plan(&[1]).unwrap().run(&[4]).unwrap();
    assert!(
        output
            .iter()
            .zip([0.3, -0.3, 0.5])
            .all(|(got, wanted)| (got - wanted).abs() < 1e-6),
        "{output:?}"
    );
}
