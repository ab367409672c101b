//! Each module against candle-nn's in f64.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use candle_core::{DType, Device, Module, ModuleT, Tensor, Var};
use candle_nn::{Activation, BatchNorm, VarBuilder, VarMap};
use conv_candle::*;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use rayon::prelude::*;

/// Multiples of 1/16 from -1 to 1, which every type holds exactly.
fn numbers(seed: usize, shape: &[usize]) -> Tensor {
    let value =
        |index: usize| ((index + seed).wrapping_mul(2_654_435_761) >> 9) as f32 % 32.0 / 16.0 - 1.0;
    Tensor::from_iter((0..shape.iter().product()).map(value), &Device::Cpu)
        .unwrap()
        .reshape(shape)
        .unwrap()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor
        .to_dtype(DType::F64)
        .unwrap()
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap()
}

#[track_caller]
fn assert_close(got: &Tensor, wanted: &Tensor) {
    assert_eq!(got.dims(), wanted.dims());
    let (of_sums, rounding) = match got.dtype() {
        DType::F16 => (2e-4, 2e-3),
        DType::BF16 => (2e-4, 2e-2),
        DType::F64 => (1e-12, 1e-13),
        _ => (2e-4, 1e-5),
    };
    for (got, wanted) in values(got).into_iter().zip(values(wanted)) {
        assert!(
            (got - wanted).abs() <= of_sums + rounding * wanted.abs().max(1.0),
            "{got}, not {wanted}"
        );
    }
}

/// The same values with the last two axes swapped in memory, at an offset.
fn strided(tensor: &Tensor) -> Tensor {
    let twice = Tensor::cat(&[tensor, tensor], 0)
        .unwrap()
        .t()
        .unwrap()
        .contiguous()
        .unwrap()
        .t()
        .unwrap();
    twice.narrow(0, tensor.dims()[0], tensor.dims()[0]).unwrap()
}

const ACTIVATIONS: &[Activation] = &[
    Activation::Relu,
    Activation::Relu6,
    Activation::Relu2,
    Activation::Gelu,
    Activation::NewGelu,
    Activation::GeluPytorchTanh,
    Activation::Silu,
    Activation::Swish,
    Activation::Sigmoid,
    Activation::HardSwish,
    Activation::HardSigmoid,
    Activation::Mish,
    Activation::Elu(0.5),
    Activation::LeakyRelu(0.2),
];

macro_rules! like_the_original {
    ($($test:ident: $module:ident beside $original:ty, $rank:literal axes, transposed $transposed:literal, groups $groups:expr,
       |$($option:ident),*| $config:expr;)*) => {proptest! {
        #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        $(
            #[test]
            fn $test(
                (batch, groups, channels, filters) in (1..3_usize, $groups, 1..5_usize, 1..6_usize),
                (padding, stride, dilation) in (0..3_usize, 1..4_usize, 1..3_usize),
                sizes in proptest::collection::vec((1..4_usize, 0..[30_usize, 8, 3][$rank - 1]), $rank),
                dtype in select(&[DType::F64, DType::F32, DType::F32, DType::F16, DType::BF16][..]),
                (has_bias, is_strided, activation) in (any::<bool>(), any::<bool>(), proptest::option::of(select(ACTIVATIONS))),
            ) {
                let (kernel, size): (Vec<_>, Vec<_>) = sizes.iter().map(|&(taps, more)| (taps, 5 + more)).unzip();
                let outer = if $transposed { [groups * channels, filters] } else { [groups * filters, channels] };
                let tensors = [numbers(1, &[&[batch, groups * channels], &size[..]].concat()), numbers(2, &[&outer, &kernel[..]].concat())];
                let bias = |dtype| has_bias.then(|| numbers(3, &[groups * filters]).to_dtype(dtype).unwrap());
                let config = (|$($option),*| $config)(padding, stride, dilation, groups);

                let [input, weight] = tensors.clone().map(|tensor| tensor.to_dtype(DType::F64).unwrap());
                // Weights that need a gradient keep even `Conv3d` on candle's operators.
                let original = <$original>::new(Var::from_tensor(&weight).unwrap().into_inner(), bias(DType::F64), config);
                // Image by image, since candle 0.11.1 mixes up the batch in a transposed 1-D layer
                // without padding.
                let images: Vec<_> = input.chunk(batch, 0).unwrap().iter().map(|image| original.forward(image).unwrap()).collect();
                let wanted = Tensor::cat(&images, 0).unwrap();
                let typed = tensors.map(|tensor| tensor.to_dtype(dtype).unwrap());
                let [input, weight] = typed.map(|tensor| if is_strided { strided(&tensor) } else { tensor });
                let layer = activation.into_iter().fold($module::new(weight, bias(dtype), config), $module::fuse);
                let got = layer.forward(&input).unwrap();
                assert_eq!(got.dtype(), dtype);
                assert_close(&got, &activation.as_ref().forward(&wanted).unwrap());
            }
        )*
    }};
}

like_the_original! {
    signals: Conv1d beside candle_nn::Conv1d, 1 axes, transposed false, groups 1..4_usize,
        |padding, stride, dilation, groups| Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo: None };
    images: Conv2d beside candle_nn::Conv2d, 2 axes, transposed false, groups 1..4_usize,
        |padding, stride, dilation, groups| Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo: None };
    volumes: Conv3d beside Conv3d, 3 axes, transposed false, groups 1..3_usize,
        |padding, stride, dilation, groups| Conv3dConfig { padding, stride, dilation, groups };
    transposed_signals: ConvTranspose1d beside candle_nn::ConvTranspose1d, 1 axes, transposed true, groups 1..4_usize,
        |padding, stride, dilation, groups| ConvTranspose1dConfig { padding, stride, dilation, groups, output_padding: stride / 2 };
    transposed_images: ConvTranspose2d beside candle_nn::ConvTranspose2d, 2 axes, transposed true, groups 1..2_usize,
        |padding, stride, dilation, _groups| ConvTranspose2dConfig { padding, stride, dilation, output_padding: stride / 2 };
}

#[test]
fn the_engine_is_what_runs() {
    // It rounds only the output, where candle rounds before the bias too.
    let half = |values: &[f32], shape: &[usize]| {
        Tensor::from_slice(values, shape, &Device::Cpu)
            .unwrap()
            .to_dtype(DType::F16)
            .unwrap()
    };
    let (input, weight, bias) = (
        half(&[2048.0, 1.0], &[1, 2, 1]),
        half(&[1.0; 2], &[1, 2, 1]),
        Some(half(&[-2048.0], &[1])),
    );
    let original = candle_nn::Conv1d::new(weight.clone(), bias.clone(), Default::default())
        .forward(&input)
        .unwrap();
    let ours = Conv1d::new(weight, bias, Default::default())
        .forward(&input)
        .unwrap();
    assert_eq!([values(&ours), values(&original)], [[1.0], [0.0]]);
}

#[test]
fn f64_keeps_the_digits_of_weights_and_bias() {
    let one = |value: f64, shape: &[usize]| Tensor::full(value, shape, &Device::Cpu).unwrap();
    let layer = Conv1d::new(
        one(0.1, &[1, 1, 1]),
        Some(one(0.7, &[1])),
        Default::default(),
    );
    assert_eq!(
        values(&layer.forward(&one(2.0, &[1, 1, 1])).unwrap()),
        [0.2 + 0.7]
    );
}

#[test]
fn a_batch_norm_is_absorbed() {
    let (input, channels) = (numbers(1, &[2, 3, 6, 5]), |seed| numbers(seed, &[4]));
    let norm = BatchNorm::new(
        4,
        channels(2),
        (channels(3) + 2.0).unwrap(),
        channels(4),
        channels(5),
        1e-5,
    )
    .unwrap();
    let layer = Conv2d::new(
        numbers(6, &[4, 3, 3, 3]),
        Some(channels(7)),
        Default::default(),
    );
    let wanted = norm
        .forward_t(&layer.forward(&input).unwrap(), false)
        .unwrap();
    let got = layer.absorb_bn(&norm).unwrap().forward(&input).unwrap();
    assert_close(&got, &wanted);
    // Only candle's operator tracks a gradient, and the next layer would then take that too.
    assert!(!got.track_op() && !wanted.track_op());
    let trained = Conv2d::new(
        Var::from_tensor(layer.weight()).unwrap().into_inner(),
        None,
        Default::default(),
    );
    assert!(
        trained
            .absorb_bn(&norm)
            .unwrap()
            .forward(&input)
            .unwrap()
            .track_op()
    );
}

#[test]
fn gradients_reach_the_weights_and_the_input() {
    let (variables, input) = (
        VarMap::new(),
        Var::from_tensor(&numbers(1, &[1, 2, 4, 4, 4])).unwrap(),
    );
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let trained = conv3d(2, 3, 2, Default::default(), builder).unwrap();
    let gradients = trained
        .forward(&Tensor::ones_like(&input).unwrap())
        .unwrap()
        .sum_all()
        .unwrap()
        .backward()
        .unwrap();
    assert_eq!(
        values(gradients.get(trained.weight()).unwrap()),
        [27.0; 3 * 2 * 8]
    );
    assert_eq!(
        values(gradients.get(trained.bias().unwrap()).unwrap()),
        [27.0; 3]
    );

    let fixed = Conv3d::new(
        Tensor::ones((3, 2, 1, 1, 1), DType::F32, &Device::Cpu).unwrap(),
        None,
        Default::default(),
    );
    let gradients = fixed
        .forward(&input)
        .unwrap()
        .sum_all()
        .unwrap()
        .backward()
        .unwrap();
    assert_eq!(values(gradients.get(&input).unwrap()), [3.0; 2 * 64]);
}

#[test]
fn changed_weights_are_never_served_stale() {
    let [weight, bias] =
        [&[300, 300, 1][..], &[300]].map(|shape| Var::from_tensor(&numbers(1, shape)).unwrap());
    let input = Tensor::ones((1, 300, 2), DType::F32, &Device::Cpu).unwrap();
    let layers = [Tensor::clone, Tensor::detach]
        .map(|view| Conv1d::new(view(&weight), Some(view(&bias)), Default::default()));
    let check = || {
        let wanted =
            candle_nn::Conv1d::new(weight.detach(), Some(bias.detach()), Default::default())
                .forward(&input)
                .unwrap();
        layers
            .iter()
            .for_each(|layer| assert_close(&layer.forward(&input).unwrap(), &wanted));
    };
    check();
    let mut changed = weight.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    changed[77_777] += 1.0;
    weight
        .set(&Tensor::from_vec(changed, (300, 300, 1), &Device::Cpu).unwrap())
        .unwrap();
    check();
    bias.set(&numbers(9, &[300])).unwrap();
    check();
}

#[test]
fn one_layer_takes_any_size_and_refuses_what_candle_does() {
    let original = candle_nn::Conv2d::new(numbers(1, &[4, 2, 3, 3]), None, Default::default());
    let layer = Conv2d::new(original.weight().clone(), None, Default::default()).frozen();
    for side in 3..25 {
        let input = numbers(side, &[1, 2, side, 7]);
        assert_close(
            &layer.forward(&input).unwrap(),
            &original.forward(&input).unwrap(),
        );
    }
    // The first would make two images of two channels.
    for wrong in [
        numbers(1, &[1, 4, 5, 5]),
        numbers(1, &[2, 5, 5]),
        numbers(1, &[1, 2, 5, 5]).to_dtype(DType::F16).unwrap(),
    ] {
        assert!(original.forward(&wrong).is_err() && layer.forward(&wrong).is_err());
    }
}

#[test]
fn a_task_of_the_same_pool_may_write_to_the_input_and_the_weights() {
    let shapes = [&[300, 300, 1][..], &[1, 300, 8]];
    let [weight, input] = shapes.map(|shape| Var::from_tensor(&numbers(1, shape)).unwrap());
    let same_values = shapes.map(|shape| numbers(1, shape));
    let layer = Conv1d::new(weight.detach(), None, Default::default());
    let wanted = values(&layer.forward(&input.detach()).unwrap());
    let turn = move |index: usize| {
        [&weight, &input][index % 2]
            .set(&same_values[index % 2])
            .unwrap();
        assert_eq!(values(&layer.forward(&input.detach()).unwrap()), wanted);
    };
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(8)
        .build()
        .unwrap();
    let (finished, wait) = mpsc::channel();
    thread::spawn(move || {
        pool.install(|| (0..300).into_par_iter().with_max_len(1).for_each(turn));
        finished.send(())
    });
    wait.recv_timeout(Duration::from_secs(120))
        .expect("the pool hangs, or an output is wrong");
}

/// As `candle-transformers` writes them.
#[test]
fn the_crate_stands_in_for_all_of_candle_nn() {
    use conv_candle as nn;

    let weights = nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
    let layer: nn::conv::Conv2d =
        nn::conv2d(2, 3, 1, nn::Conv2dConfig::default(), weights.pp("conv")).unwrap();
    let norm: BatchNorm = nn::batch_norm(3, 1e-5, weights.pp("norm")).unwrap();
    let network = nn::seq()
        .add(layer.absorb_bn(&norm).unwrap().frozen())
        .add_fn(nn::ops::sigmoid);
    assert_eq!(
        values(&network.forward(&numbers(1, &[1, 2, 1, 1])).unwrap()),
        [0.5; 3]
    );
}

#[test]
fn a_fused_activation_makes_of_a_nan_what_candle_does() {
    let input = Tensor::new(&[[[f32::NAN, -1.0, 2.0, -f32::NAN, 0.5]]], &Device::Cpu).unwrap();
    for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
        let input = input.to_dtype(dtype).unwrap();
        let identity = Conv1d::new(
            Tensor::ones((1, 1, 1), dtype, &Device::Cpu).unwrap(),
            None,
            Default::default(),
        );
        for activation in ACTIVATIONS {
            let got = values(&identity.clone().fuse(*activation).forward(&input).unwrap());
            for (got, wanted) in got
                .into_iter()
                .zip(values(&activation.forward(&input).unwrap()))
            {
                let agree = (got - wanted).abs() < 0.03 || got.is_nan() && wanted.is_nan();
                assert!(
                    agree,
                    "{activation:?} in {dtype:?} gives {got}, not {wanted}"
                );
            }
        }
    }
}

#[test]
fn the_fast_precision_is_taken_by_all_but_f64() {
    let weight = numbers(1, &[128, 128, 1, 1]).sin().unwrap();
    let input = numbers(2, &[1, 128, 16, 16]).sin().unwrap();
    let takes_it =
        conv_gemm::Conv::new(&[1.0_f32; 128 * 128], &[128, 128, 1, 1]).precision(Precision::Fast);
    let takes_it = takes_it.plan(&[16, 16]).unwrap().name().contains("fast");
    for dtype in [DType::F32, DType::F64] {
        let layer = Conv2d::new(weight.to_dtype(dtype).unwrap(), None, Default::default());
        let input = input.to_dtype(dtype).unwrap();
        let full = values(&layer.forward(&input).unwrap());
        let fast = values(&layer.precision(Precision::Fast).forward(&input).unwrap());
        let error = full
            .iter()
            .zip(fast)
            .map(|(full, fast)| (full - fast).abs())
            .fold(0.0, f64::max);
        assert!(
            error < 0.01 && (error > 0.0) == (takes_it && dtype == DType::F32),
            "{error} in {dtype:?}"
        );
    }
}
