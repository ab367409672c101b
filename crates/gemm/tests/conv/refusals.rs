use std::fmt::Debug;

use conv_gemm::*;
use proptest::prelude::*;
use proptest::sample::select;

use crate::common::seeded;

#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn floats() -> Conv {
    Conv::new(&[1.0_f32; 6 * 4 * 9], &[6, 4, 3, 3])
}

fn integers() -> Conv<u8, i32> {
    Conv::new(&[1_i8; 6 * 4 * 9], &[6, 4, 3, 3])
}

#[test]
fn wrong_layers() {
    for (conv, words) in [
        (
            Conv::new(&[1.0_f32; 5], &[6, 4, 3, 3]),
            "216 elements, but the slice has 5",
        ),
        (Conv::new(&[1.0_f32; 4], &[2, 2]), "[2, 2] has rank 2"),
        (Conv::new::<f32>(&[], &[0, 4, 3, 3]), "size 0"),
        (Conv::new::<f32>(&[], &[usize::MAX, 4, 3, 3]), "too large"),
        (floats().groups(4), "4 groups do not divide 6 output"),
        (floats().groups(0), "0 groups"),
        (floats().stride([1, 0]), "stride [1, 0]"),
        (floats().stride([1, 1, 1]), "stride [1, 1, 1]"),
        (floats().dilation(0), "dilation [0, 0]"),
        (floats().dilation(3), "reaches over 7"),
        (floats().dilation(usize::MAX), "too large"),
        (floats().padding([1, 1, 1]), "padding [1, 1, 1]"),
        (floats().padding(usize::MAX), "too large"),
        (floats().padding(2_000_000_000), "too large"),
        (floats().bias(&[0.0; 5]), "bias has 5"),
        (floats().clamp(2.0, 1.0), "clamp from 2 to 1"),
        (floats().clamp(f32::NAN, 1.0), "clamp from NaN"),
        (floats().expected_batch(0), "batch of 0"),
        (floats().output_padding(1), "needs a transposed"),
        (
            floats().transposed().stride(2).output_padding(2),
            "output padding 2",
        ),
        (floats().transposed().padding(4), "pads 4 and 4"),
    ] {
        refused(conv.plan(&[6, 6]), words);
    }
    refused(floats().plan(&[6]), "differ in axes");
    refused(floats().plan(&[6, 0]), "image size [6, 0]");
    for isa in Isa::ALL {
        assert_eq!(floats().isa(*isa).plan(&[6, 6]).is_ok(), isa.is_available());
    }
    refused("fast".parse::<Algorithm>(), "auto, gemm, direct");
}

#[test]
fn wrong_quantization() {
    let input =
        |scale, zero_point| integers().input_quantization(Quantization::new(scale, zero_point));
    for (conv, words) in [
        (input(0.0, 0), "input scale 0"),
        (input(-1.0, 0), "input scale -1"),
        (input(f32::NAN, 0), "input scale NaN"),
        (input(1.0, 256), "zero point 256"),
        (input(1e30, 0).weight_scales(&[1e30]), "range of f32"),
        (
            integers().weight_scales(&[f32::INFINITY]),
            "weight scale inf",
        ),
        (integers().weight_scales(&[1.0; 4]), "4 weight scales"),
        (integers().weight_zero_points(&[128]), "zero point 128"),
        (integers().weight_zero_points(&[]), "0 weight zero points"),
        (
            integers().integer_bias(&[i32::MAX - 255 * 36 + 1; 6]),
            "overflow 32 bits",
        ),
        (integers().clamp(0.2, 0.8), "holds no integer"),
        (integers().bias(&[f32::NAN; 6]), "bias of NaN"),
    ] {
        refused(conv.plan(&[6, 6]), words);
    }
    assert!(
        integers()
            .integer_bias(&[i32::MAX - 255 * 36; 6])
            .plan(&[6, 6])
            .is_ok()
    );
    refused(
        input(1.0, 128).signed_input().plan(&[6, 6]),
        "zero point 128",
    );
    refused(
        integers()
            .requantize(Quantization::new(0.0, 0))
            .plan(&[6, 6]),
        "output scale 0",
    );
    let residual = Quantization::new(1.0, -1);
    refused(
        integers()
            .requantize(Quantization::default())
            .residual_quantization(residual)
            .plan(&[6, 6]),
        "residual zero point -1",
    );

    let deep = Conv::new(&vec![-128_i8; 65_794], &[1, 65_794, 1]);
    refused(deep.plan(&[1]), "overflow 32 bits");
    let centred = deep
        .input_quantization(Quantization::new(1.0, 128))
        .plan(&[1])
        .unwrap();
    refused(
        centred.with_input_quantization(Quantization::default()),
        "overflow 32 bits",
    );

    refused(Quantization::from_range::<u8>(1.0, f32::NAN), "1 to NaN");
    refused(
        Quantization::default().quantize(&[0.0; 3], &mut [0_u8; 2]),
        "3 values",
    );
    refused(QuantizedWeights::per_channel(&[1.0; 5], 0), "0 filters");
    refused(
        QuantizedWeights::per_channel(&[1.0, f32::NAN], 2),
        "filter 1",
    );
}

#[test]
fn wrong_runs_leave_the_output_alone() {
    let (plan, input, mut output) = (floats().plan(&[3, 3]).unwrap(), [1.0; 36], [7.0; 6]);
    let workspace = &mut Workspace::new();
    refused(plan.run(&input[1..]), "35 elements");
    refused(
        plan.run_into(&input, &mut output[1..], workspace),
        "[1, 6, 1, 1]",
    );
    refused(
        plan.run_with(Run::new(&input, &mut output).residual(&[0.0; 7]), workspace),
        "residual has 7",
    );
    refused(
        plan.run_with(
            Run::new(&input, &mut output).input_channels(1, 4),
            workspace,
        ),
        "from 1 on do not fit in 4",
    );
    refused(
        plan.run_with(
            Run::new(&input, &mut output).output_channels(usize::MAX, 6),
            workspace,
        ),
        "do not fit",
    );
    refused(
        plan.run_with(
            Run::new(&input, &mut output).input_channels(0, usize::MAX),
            workspace,
        ),
        "too large",
    );
    let single = Conv::new(&[1.0_f32], &[1, 1, 1]).plan(&[1]).unwrap();
    refused(
        single.run_with(
            Run::new(&[], &mut []).output_channels(usize::MAX - 1, usize::MAX),
            workspace,
        ),
        "too large",
    );
    assert_eq!(output, [7.0; 6]);
    refused(
        floats()
            .padding(40_000_000)
            .plan(&[3, 3])
            .unwrap()
            .run(&input),
        "cannot allocate",
    );
}

#[test]
fn wrong_products() {
    refused(
        PackedMatrix::new(Matrix::<f32>::new(&[], 0, 3).unwrap()),
        "0 x 3",
    );
    let b = PackedMatrix::new(Matrix::new(&[0.0_f32; 6], 2, 3).unwrap()).unwrap();
    let (a, mut c) = (Matrix::new(&[0.0; 3], 1, 3).unwrap(), [0.0; 3]);
    refused(
        b.multiply(
            a,
            MatrixMut::new(&mut c, 1, 3).unwrap(),
            &mut Workspace::new(),
        ),
        "A of 1 x 3 times B of 2 x 3",
    );
}

fn extreme() -> impl Strategy<Value = usize> {
    const LARGE: &[usize] = &[
        0,
        255,
        65_537,
        1 << 31,
        1 << 32,
        (1 << 55) - 1,
        (1 << 56) - 1,
        1 << 56,
        1 << 63,
        usize::MAX,
    ];
    prop_oneof![12 => 1..4_usize, 1 => select(LARGE), 1 => (0..56).prop_map(|bits| 1_usize << bits)]
}

proptest! {
    #![proptest_config(seeded(5000))]

    /// Whatever is planned and small enough to run gives, in each output, the number of ones in its
    /// window.
    #[test]
    fn extreme_sizes_are_refused_or_right(
        axes in proptest::collection::vec((1..6_usize, [extreme(), extreme(), extreme(), extreme(), extreme()]), 1..=3),
        (groups, channels, filters) in (1..4_usize, 1..10_usize, 1..10_usize),
        (transposed, channels_last, batch) in (any::<bool>(), any::<bool>(), extreme()),
        algorithm in select(Algorithm::ALL),
    ) {
        let (kernel, field): (Vec<usize>, _) = (
            axes.iter().map(|axis| axis.0).collect(),
            |at: usize| -> Vec<usize> { axes.iter().map(|axis| axis.1[at]).collect() },
        );
        let shape = [&[groups * filters, channels], &kernel[..]].concat();
        let weights = vec![1.0_f32; shape.iter().product()];
        let conv = Conv::new(&weights, &shape)
            .groups(groups)
            .stride(field(1))
            .dilation(field(2))
            .padding([field(3), field(4)].concat());
        let conv = conv
            .layout(if channels_last {
                Layout::Nhwc
            } else {
                Layout::Nchw
            })
            .algorithm(algorithm)
            .expected_batch(batch);
        match if transposed { conv.transposed() } else { conv }.plan(&field(0)) {
            Ok(plan) if plan.input_len().max(plan.output_len()) < 100_000 => {
                let output = plan.run(&vec![1.0; plan.input_len()]).unwrap();
                // Along each axis, the taps of each output that meet the input.
                let met = |(&(kernel, [input, stride, dilation, pad, _]), &size): (
                    &(usize, [usize; 5]),
                    &usize,
                )|
                 -> Vec<usize> {
                    let [input, stride, dilation, pad] =
                        [input, stride, dilation, pad].map(|value| value as i128);
                    let meets = |at: i128, tap: i128| match transposed {
                        true => {
                            (at + pad - tap * dilation) % stride == 0
                                && (0..input * stride).contains(&(at + pad - tap * dilation))
                        }
                        false => (0..input).contains(&(at * stride + tap * dilation - pad)),
                    };
                    (0..size as i128)
                        .map(|at| (0..kernel as i128).filter(|&tap| meets(at, tap)).count())
                        .collect()
                };
                let taps =
                    axes.iter()
                        .zip(plan.output_size())
                        .map(met)
                        .fold(vec![1], |outer, inner| {
                            outer
                                .iter()
                                .flat_map(|a| inner.iter().map(move |b| a * b))
                                .collect()
                        });
                for (index, sum) in output.iter().enumerate() {
                    let pixel = if channels_last {
                        index / (output.len() / taps.len())
                    } else {
                        index % taps.len()
                    };
                    let wanted = taps[pixel] * if transposed { filters } else { channels };
                    prop_assert!(
                        (sum - wanted as f32).abs() < 0.01,
                        "{sum} at {index}, not {wanted}"
                    );
                }
            }
            Ok(plan) => {
                prop_assert!(plan.workspace_bytes() / rayon::current_num_threads() < 24 << 20)
            }
            Err(error) => prop_assert!(
                error
                    .to_string()
                    .contains(|letter: char| letter.is_ascii_digit()),
                "{error}"
            ),
        }
    }
}
