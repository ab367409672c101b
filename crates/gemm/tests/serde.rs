//! A `Conv` through `serde`.

#[expect(
    dead_code,
    reason = "the guard pages and the random cases are for the other tests"
)]
#[path = "conv/common/mod.rs"]
mod common;
mod stored;

use std::path::Path;

use conv_gemm::{
    Activation, Conv, Element, Isa, Layout, PaddingMode, Precision, Quantization, Run, Workspace,
    f16,
};
use stored::{Built, Sample};

#[test]
fn a_layer_survives_the_trip() {
    let conv = Conv::new(&[1_i8, -2, 3, 4], &[2, 1, 2])
        .padding([1, 0])
        .layout(Layout::Nhwc)
        .integer_bias(&[7, 8]);
    let conv = conv
        .weight_scales(&[0.5, 2.0])
        .requantize(Quantization::new(1.0, 9))
        .relu();
    let copy: Conv<u8> = postcard::from_bytes(&postcard::to_stdvec(&conv).unwrap()).unwrap();
    assert_eq!(
        copy.plan(&[2]).unwrap().run(&[1, 2]).unwrap(),
        [11, 33, 11, 47]
    );
}

#[test]
fn later_options_are_stored_beside_version_1() {
    let plain = Conv::new(&[1.0_f32, -3.0], &[1, 1, 2]).padding(1);
    let conv = plain
        .clone()
        .reproducible()
        .padding_mode(PaddingMode::Circular)
        .activation(Activation::LeakyRelu(0.5))
        .residual_last();
    let (bytes, json) = (
        postcard::to_stdvec(&conv).unwrap(),
        serde_json::to_string(&conv).unwrap(),
    );
    let head = [0, 6, 0, 4, 0, 1, 4, 2, 0, 0, 0, 0, 0x3f, 3];
    assert_eq!(
        bytes,
        [&head, &postcard::to_stdvec(&plain).unwrap()[2..]].concat()
    );
    let head = r#"[["F32",{"With":["F32",["Reproducible",{"PaddingMode":"Circular"},{"Activation":{"LeakyRelu":0.5}},"ResidualLast"]]}],"#;
    assert!(json.starts_with(head), "{json}");
    for copy in [
        postcard::from_bytes::<Conv>(&bytes).unwrap(),
        serde_json::from_str(&json).unwrap(),
    ] {
        assert_eq!(postcard::to_stdvec(&copy).unwrap(), bytes);
    }
}

#[test]
fn the_precision_is_stored_only_if_it_is_fast() {
    let plain = Conv::new(&[1.0_f32, -3.0], &[1, 1, 2]);
    let plain_bytes = postcard::to_stdvec(&plain).unwrap();
    assert_eq!(
        postcard::to_stdvec(&plain.clone().precision(Precision::Full)).unwrap(),
        plain_bytes
    );
    let fast = plain.precision(Precision::Fast);
    let (bytes, json) = (
        postcard::to_stdvec(&fast).unwrap(),
        serde_json::to_string(&fast).unwrap(),
    );
    assert_eq!(bytes, [&[0, 6, 0, 1, 7, 1], &plain_bytes[2..]].concat());
    assert!(
        json.starts_with(r#"[["F32",{"With":["F32",[{"Precision":"Fast"}]]}],"#),
        "{json}"
    );
    for copy in [
        postcard::from_bytes::<Conv>(&bytes).unwrap(),
        serde_json::from_str(&json).unwrap(),
    ] {
        assert_eq!(postcard::to_stdvec(&copy).unwrap(), bytes);
    }
}

#[test]
fn a_layer_in_f64_keeps_every_digit() {
    let [weight, bias, slope] = [1e-50 / 3.0, -0.1 / 7.0, 1.0 / 9.0];
    let conv = Conv::from_f64(&[weight], &[1, 1, 1])
        .bias_f64(&[bias])
        .clamp_f64(f64::NEG_INFINITY, 2.0 / 3.0);
    let conv = conv.activation_f64(Activation::LeakyRelu(0.0), slope);
    let bytes = postcard::to_stdvec(&conv).unwrap();
    let json = serde_json::to_string(&conv).unwrap();
    for copy in [
        postcard::from_bytes::<Conv<f64>>(&bytes).unwrap(),
        serde_json::from_str(&json).unwrap(),
    ] {
        let wanted = [bias * slope, 3e49 * weight + bias, 2.0 / 3.0];
        assert_eq!(
            copy.plan(&[3]).unwrap().run(&[0.0, 3e49, 1e51]).unwrap(),
            wanted
        );
    }
    assert!(postcard::from_bytes::<Conv>(&bytes).is_err());
}

#[test]
fn slopes_and_a_full_output_survive_the_trip() {
    let conv = Conv::new(&[1.0_f32; 2], &[2, 1, 1])
        .activations::<f16>()
        .full_output()
        .prelu(&[0.5, 0.25]);
    let (bytes, json) = (
        postcard::to_stdvec(&conv).unwrap(),
        serde_json::to_string(&conv).unwrap(),
    );
    for copy in [
        postcard::from_bytes::<Conv<f16, f32>>(&bytes).unwrap(),
        serde_json::from_str(&json).unwrap(),
    ] {
        assert_eq!(
            copy.plan(&[1]).unwrap().run(&[f16::NEG_ONE]).unwrap(),
            [-0.5, -0.25]
        );
    }
}

#[test]
fn instruction_sets_keep_their_numbers_and_their_order() {
    let names = [
        "portable",
        "avx2",
        "avx512",
        "avx512vnni",
        "avxvnni",
        "neon",
        "neondot",
    ];
    let isas = names.map(|name| name.parse::<Isa>().unwrap());
    assert_eq!(postcard::to_stdvec(&isas).unwrap(), [0, 1, 2, 3, 4, 5, 6]);
    assert!(isas[..4].is_sorted() && Isa::ALL.is_sorted());
}

#[test]
fn other_element_types_are_refused() {
    let mut bytes = postcard::to_stdvec(&Conv::new(&[1_i8], &[1, 1, 1]).dequantize()).unwrap();
    assert!(postcard::from_bytes::<Conv<u8, f32>>(&bytes).is_ok());
    assert!(postcard::from_bytes::<Conv<i8, f32>>(&bytes).is_err());
    // A float input in front of integer weights.
    bytes[0] = bytes[1];
    assert!(postcard::from_bytes::<Conv<f32>>(&bytes).is_err());
}

fn read_stored(name: &str, extension: &str) -> Vec<u8> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    std::fs::read(folder.join(name).with_extension(extension)).unwrap()
}

fn output_bytes<X: Element + Sample, Y: Element + Sample>(
    conv: &Conv<X, Y>,
    size: &[usize],
) -> Vec<u8> {
    let plan = conv.plan(size).unwrap();
    let (input, mut output) = (X::samples(plan.input_len()), Y::samples(plan.output_len()));
    // With a residual, so that its quantization counts too.
    plan.run_with(
        Run::new(&input, &mut output).accumulate(),
        &mut Workspace::new(),
    )
    .unwrap();
    bytemuck::cast_slice(&output).to_vec()
}

fn assert_same_layer<X: Element + Sample, Y: Element + Sample>(
    name: &str,
    opened: &Conv<X, Y>,
    built: &Built<X, Y>,
) {
    // Postcard keeps every bit, also of the options that change no output.
    assert_eq!(
        postcard::to_stdvec(opened).unwrap(),
        postcard::to_stdvec(&built.conv).unwrap()
    );
    let forced_isa = name
        .split_once("_on_")
        .map(|(_, isa)| isa.parse::<Isa>().unwrap());
    match forced_isa.filter(|isa| !isa.is_available()) {
        Some(isa) => common::notice(&format!(
            "{name} is compared but not run, because this CPU lacks {isa}"
        )),
        None => assert_eq!(
            output_bytes(opened, built.size),
            output_bytes(&built.conv, built.size)
        ),
    }
}

fn stored_postcard_opens<X: Element + Sample, Y: Element + Sample>(name: &str, built: Built<X, Y>) {
    assert_same_layer(
        name,
        &postcard::from_bytes(&read_stored(name, "postcard")).unwrap(),
        &built,
    );
}

fn postcard_is_written_as_stored<X: Element, Y: Element>(name: &str, built: Built<X, Y>) {
    assert_eq!(
        postcard::to_stdvec(&built.conv).unwrap(),
        read_stored(name, "postcard")
    );
}

fn stored_json_opens<X: Element + Sample, Y: Element + Sample>(name: &str, built: Built<X, Y>) {
    assert_same_layer(
        name,
        &serde_json::from_slice(&read_stored(name, "json")).unwrap(),
        &built,
    );
}

fn json_round_trips<X: Element + Sample, Y: Element + Sample>(name: &str, built: Built<X, Y>) {
    assert_same_layer(
        name,
        &serde_json::from_str(&serde_json::to_string(&built.conv).unwrap()).unwrap(),
        &built,
    );
}

/// Makes a module for each layer, with a test for each check.
macro_rules! test_layers {
    ($checks:tt for $($layer:ident),*) => {$(
        mod $layer {
            test_layers!($layer: $checks);
        }
    )*};
    ($layer:ident: [$($check:ident),*]) => {$(
        #[test]
        fn $check() {
            crate::$check(stringify!($layer), crate::stored::$layer());
        }
    )*};
}

test_layers!(
    [stored_postcard_opens, postcard_is_written_as_stored, stored_json_opens, json_round_trips] for
    f32_strided, f16_transposed, bf16_volume, f32_fft_on_portable, u8_to_i32_winograd_on_avx2, i8_to_f32_on_avx512,
    u8_requantized_on_avx512vnni, i8_requantized, f32_defaults, f32_open_below, u8_open_above
);
