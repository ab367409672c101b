//! A `Conv` through `serde`.

use conv_gemm::{Conv, Layout, Quantization};

#[test]
fn a_layer_survives_the_trip() {
    let conv = Conv::new(&[1_i8, -2, 3, 4], &[2, 1, 2]).padding([1, 0]).layout(Layout::Nhwc).integer_bias(&[7, 8]);
    let conv = conv.weight_scales(&[0.5, 2.0]).requantize(Quantization::new(1.0, 9)).relu();
    let copy: Conv<u8> = postcard::from_bytes(&postcard::to_stdvec(&conv).unwrap()).unwrap();
    assert_eq!(copy.plan(&[2]).unwrap().run(&[1, 2]).unwrap(), [11, 33, 11, 47]);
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
