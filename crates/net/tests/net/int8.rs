//! Calibration: its rounding, its tolerance, and inputs that are unlike it.

use conv_net::{
    Activation, Conv, Deviation, Input, Interpolation, Layer, Layout, Network, Tensor, Tolerance,
    Window, Workspace,
};

use crate::api::{conv, network, noise, passes, run};

const SHAPE: [usize; 4] = [4, 24, 24, 8];
const LEN: usize = 4 * 24 * 24 * 8;
const ALL_IN_INT8: f64 = f64::INFINITY;

fn calibrated(network: &Network, values: &[f32], tolerance: Tolerance) -> Network {
    network
        .calibrate(
            &[&[Input::new(values, &SHAPE)]],
            &tolerance,
            &mut Workspace::new(),
        )
        .unwrap()
}

/// The deviation of a network from another, on data that neither has seen.
fn deviation(small: &Network, full: &Network) -> f64 {
    let [got, wanted] = [small, full].map(|network| {
        network
            .run(&[Input::new(&noise(LEN, 2), &SHAPE)], &mut Workspace::new())
            .unwrap()
            .remove(0)
    });
    let mut deviation = Deviation::new();
    deviation
        .add(0, &got.values, &wanted.values, &got.shape, Layout::Nhwc)
        .unwrap();
    deviation.worst()
}

fn depthwise() -> Conv {
    Conv::new(&noise(8 * 9, 3), &[8, 1, 3, 3])
        .groups(8)
        .padding(1)
}

#[test]
fn channels_of_any_size_keep_their_digits_after_each_kind_of_activation() {
    let sizes = [1.0, 0.003, 0.3, 0.01, 1.0, 0.002, 0.1, 0.03];
    let curves: [fn(Tensor<'_>) -> Tensor<'_>; 4] = [
        |x| x,
        |x| x.relu(),
        |x| x.clamp(0.0, 0.5),
        |x| x.activation(Activation::Silu),
    ];
    for curve in curves {
        let full =
            network(|_, x| curve(x.conv(conv(8, 8)).affine(&sizes, &[0.0])).conv(depthwise()))
                .unwrap();
        let error = deviation(
            &calibrated(&full, &noise(LEN, 1), Tolerance::new(ALL_IN_INT8)),
            &full,
        );
        assert!((1e-3..0.03).contains(&error), "{error}:\n{full}");
    }
}

#[test]
fn the_bias_cancels_what_rounded_weights_add_to_an_input_with_a_mean() {
    // Beside the first weight, all others round to 0.
    let weights = [1.0, 0.003, 0.003, 0.003, 0.003, 0.003, 0.003, 0.003];
    let conv = Conv::new(&weights, &[1, 8, 1])
        .quantized(conv_gemm::Quantization::new(1.0, 0), &[100.0; 8])
        .unwrap();
    let sum = conv
        .dequantize()
        .plan(&[1])
        .unwrap()
        .run(&[100; 8])
        .unwrap()[0];
    assert!((sum - 102.1).abs() < 0.01, "{sum}");
}

#[test]
fn an_outlier_sets_no_range() {
    let full = network(|_, x| x.conv(conv(8, 8)).relu().conv(conv(8, 8))).unwrap();
    let mut spoiled = noise(LEN, 1);
    spoiled[1000] = 1000.0;
    let error = deviation(
        &calibrated(&full, &spoiled, Tolerance::new(ALL_IN_INT8)),
        &full,
    );
    assert!((1e-3..0.04).contains(&error), "{error}");
}

#[test]
fn the_layer_that_does_the_harm_goes_back_to_floats() {
    // The second layer's input is a small signal on a large constant.
    let centre = Conv::new(&noise(64, 4), &[8, 8, 1, 1]);
    let full = network(|_, x| {
        (x.conv(conv(8, 8)) + 50.0)
            .conv(Layer::named("faint", centre.clone()))
            .instance_norm(1e-5)
            .conv(conv(8, 8))
    })
    .unwrap();
    let values = noise(LEN, 1);
    assert!(
        calibrated(&full, &values, Tolerance::new(ALL_IN_INT8))
            .calibration()
            .unwrap()
            .error()
            .unwrap()
            > 0.1
    );
    let small = calibrated(&full, &values, Tolerance::default());
    let text = small.to_string();
    assert!(
        text.contains("faint: conv2d, in float32: in int8 it alone")
            && text.matches(", in int8").count() == 2,
        "{text}"
    );
    assert!(small.calibration().unwrap().error().unwrap() < 0.1 && deviation(&small, &full) < 0.1);

    let none = calibrated(&full, &values, Tolerance::new(0.0));
    assert_eq!(run(&none, &values, &SHAPE), run(&full, &values, &SHAPE));
    assert!(
        calibrated(&full, &values, Tolerance::default().keep_float("layer 0"))
            .to_string()
            .contains("add, in float32: as asked")
    );
}

#[test]
fn an_unfamiliar_image_runs_in_floats_and_leaves_the_others_alone() {
    let full = network(|_, x| x.conv(conv(8, 8)).relu().conv(conv(8, 8))).unwrap();
    let values = noise(LEN, 1);
    let small = calibrated(&full, &values, Tolerance::default());
    let usual = run(&small, &values, &SHAPE);
    let image = LEN / 4..LEN / 2;
    let spoilers: [fn(&mut [f32]); 4] = [
        |x| x[9] = f32::NAN,
        |x| x[9] = -f32::INFINITY,
        |x| x[9] = 5.0,
        |x| x.iter_mut().for_each(|x| *x /= 20.0),
    ];
    for spoil in spoilers {
        let mut odd = values.clone();
        spoil(&mut odd[image.clone()]);
        let mut output = vec![0.0; LEN];
        let report = small
            .plan(&[&SHAPE])
            .unwrap()
            .run_into(&[&odd], &mut [&mut output], &mut Workspace::new())
            .unwrap();
        let mut wanted = usual.clone();
        wanted[image.clone()].copy_from_slice(&run(&full, &odd, &SHAPE)[image.clone()]);
        assert_eq!(report.unfamiliar_images, 1);
        assert!(
            output
                .iter()
                .map(|y| y.to_bits())
                .eq(wanted.iter().map(|y| y.to_bits()))
        );
    }
}

#[test]
fn pools_resizes_joins_and_residuals_stay_in_bytes() {
    let full = network(|graph, x| {
        let skip = x.conv(conv(8, 8)).relu();
        let low = skip.max_pool(Window::new(2)).conv(conv(8, 8));
        let low = low.conv(conv(8, 8)).relu().conv(conv(8, 8)) + low;
        let high = low
            .conv(conv(8, 8))
            .resize_by(&[2.0], Interpolation::Nearest);
        graph.concat(&[skip * 100.0, high]).conv(conv(16, 8))
    });
    let full = full.unwrap();
    let values = noise(LEN, 1);
    let small = calibrated(&full, &values, Tolerance::new(ALL_IN_INT8));
    // Only the guard and the conversion of the input are added, and no tensor of floats is as large
    // as that input.
    assert_eq!(
        passes(&small, &values, &SHAPE),
        passes(&full, &values, &SHAPE) + 2
    );
    assert!(small.plan(&[&SHAPE]).unwrap().memory_bytes() <= LEN * size_of::<f32>());
    assert!(deviation(&small, &full) < 0.05);
}

#[test]
fn what_cannot_be_calibrated_says_why() {
    let full = network(|_, x| x.conv(conv(8, 8))).unwrap();
    let error = |batches: &[&[Input<'_>]], tolerance: Tolerance| {
        full.calibrate(batches, &tolerance, &mut Workspace::new())
            .unwrap_err()
            .to_string()
    };
    let values = noise(LEN, 1);
    let batch = [Input::new(&values, &SHAPE)];
    assert!(error(&[], Tolerance::default()).contains("at least one batch"));
    assert!(
        error(
            &[&[Input::new(&[f32::NAN; LEN], &SHAPE)]],
            Tolerance::default()
        )
        .contains("layer 0 (conv2d): the calibration gives it values that are not finite")
    );
    assert!(error(&[&batch], Tolerance::new(f64::NAN)).contains("tolerance"));
    assert!(error(&[&batch], Tolerance::default().keep_float("head")).contains("\"head\""));
    let other = network(|_, x| x.conv(conv(8, 4))).unwrap();
    let misfit = other
        .with_calibration(
            calibrated(&full, &values, Tolerance::default())
                .calibration()
                .unwrap(),
        )
        .unwrap();
    assert!(
        misfit
            .plan(&[&SHAPE])
            .unwrap_err()
            .to_string()
            .contains("other channels")
    );
}
