//! Networks through serde. The files are version 1 of the format, and must never change.

use conv_net::{
    Activation, Conv, Input, Interpolation, Layer, Network, PaddingMode, Precision, Tolerance,
    Window, Workspace,
};

use crate::api::{conv, network, noise, run};

const SHAPE: [usize; 4] = [2, 6, 6, 4];

/// A calibrated network with every kind of operator and option.
fn everything() -> Network {
    let shared = Layer::named("shared", conv(4, 4));
    let network = network(|graph, x| {
        let y = x
            .pad(&[1, 0, 0, 1], PaddingMode::Reflect)
            .conv(&shared)
            .activation(Activation::Elu(0.5))
            .conv(&shared)
            .relu();
        let y = y
            .pad_with(&[1, 0, 0, 1], 0.25)
            .max_pool(Window::new(2).ceil_mode(true))
            .avg_pool(Window::new(3).stride(1).padding(1));
        let y = graph
            .concat(&[y.group_norm(2, 1e-3), y * y.global_avg_pool() + y])
            .slice(2..6)
            .prelu(&[0.1])
            .pixel_shuffle(2);
        let y = y
            .resize_by(&[1.5], Interpolation::Linear)
            .adaptive_avg_pool(5)
            .adaptive_max_pool(4)
            .resize_to(2, Interpolation::NearestExact);
        (y.reshape_pixels(&[4]).flatten().layer_norm(1e-3) * 0.5)
            .linear(Conv::new(&noise(12, 5), &[3, 4, 1]))
    });
    let tolerance = Tolerance::new(f64::INFINITY).keep_float("layer 1");
    let values = noise(288, 1);
    let batch = [Input::new(&values, &SHAPE)];
    network
        .unwrap()
        .precision(Precision::Fast)
        .calibrate(&[&batch], &tolerance, &mut Workspace::new())
        .unwrap()
}

#[test]
fn a_network_comes_back_with_the_same_bits() {
    let values = noise(288, 1);
    for network in [everything(), everything().unfused()] {
        let by_json: Network =
            serde_json::from_str(&serde_json::to_string(&network).unwrap()).unwrap();
        let by_postcard: Network =
            postcard::from_bytes(&postcard::to_stdvec(&network).unwrap()).unwrap();
        for twin in [by_json, by_postcard] {
            assert_eq!(twin.to_string(), network.to_string());
            assert_eq!(run(&twin, &values, &SHAPE), run(&network, &values, &SHAPE));
        }
    }
}

#[test]
fn the_first_format_opens() {
    let by_json: Network = serde_json::from_str(include_str!("../stored/network-1.json")).unwrap();
    let by_postcard: Network =
        postcard::from_bytes(include_bytes!("../stored/network-1.postcard")).unwrap();
    let values = noise(288, 1);
    for stored in [by_json, by_postcard] {
        assert_eq!(stored.to_string(), everything().to_string());
        let wanted = run(&everything(), &values, &SHAPE);
        assert!(
            run(&stored, &values, &SHAPE)
                .iter()
                .zip(wanted)
                .all(|(got, wanted)| (got - wanted).abs() < 0.02)
        );
    }
}

#[test]
fn a_damaged_network_is_an_error_and_no_panic() {
    let bytes = postcard::to_stdvec(&everything()).unwrap();
    assert!(postcard::from_bytes::<Network<f64>>(&bytes).is_err());
    let values = noise(288, 1);
    let mut refused = 0;
    for (index, byte) in (0..bytes.len()).flat_map(|index| [(index, 0), (index, 9)]) {
        let mut damaged = bytes.clone();
        damaged[index] = byte;
        let ran = postcard::from_bytes::<Network>(&damaged)
            .ok()
            .and_then(|network| {
                network
                    .run(
                        &[Input::new(&values, &SHAPE)],
                        &mut Workspace::single_threaded(),
                    )
                    .ok()
            });
        refused += usize::from(ran.is_none());
    }
    assert!(refused > 100, "only {refused} were refused");
}
