//! The layers that version 0.1.0 wrote into this folder, each under the name of its function.
//!
//! Users hold such files, so none may ever be written again. Together they have every field and
//! every variant.

use conv_gemm::{Algorithm, Conv, Isa, Layout, Padding, Quantization, Weight, bf16, f16};

/// An element type that test data can be made in.
pub trait Sample: Sized {
    fn from_number(number: i8) -> Self;

    /// Small whole numbers, of both signs where the type has them.
    fn samples(len: usize) -> Vec<Self> {
        (0..len)
            .map(|index| Self::from_number((index * 7 % 11) as i8 - 4))
            .collect()
    }
}

macro_rules! samples {
    ($($type:ty: $convert:expr),*) => {$(
        impl Sample for $type {
            fn from_number(number: i8) -> Self {
                $convert(number)
            }
        }
    )*};
}

samples!(f32: f32::from, f16: f16::from, bf16: bf16::from, i32: i32::from, i8: i8::from, u8: i8::unsigned_abs);

/// A layer as the builder makes it, and an image size to run it on.
pub struct Built<X, Y> {
    pub conv: Conv<X, Y>,
    pub size: &'static [usize],
}

fn conv<W: Weight + Sample>(shape: &[usize]) -> Conv<W::Input, W::Output> {
    Conv::new(&W::samples(shape.iter().product()), shape)
}

pub fn f32_strided() -> Built<f32, f32> {
    let conv = conv::<f32>(&[4, 1, 2, 3])
        .groups(2)
        .stride([2, 1])
        .dilation([1, 2])
        .padding([1, 0, 2, 3]);
    let conv = conv
        .bias(&[0.1, -2.5, 3.0, 1e-3])
        .clamp(-20.5, 30.25)
        .strict()
        .expected_batch(300);
    Built {
        conv,
        size: &[6, 7],
    }
}

pub fn f16_transposed() -> Built<f16, f16> {
    let conv = conv::<f16>(&[2, 3, 3])
        .transposed()
        .stride(3)
        .output_padding(2)
        .padding(1)
        .layout(Layout::Nhwc);
    Built {
        conv: conv.clamp(-12.0, 12.0).algorithm(Algorithm::Gemm),
        size: &[5],
    }
}

pub fn bf16_volume() -> Built<bf16, bf16> {
    let conv = conv::<bf16>(&[2, 2, 1, 2, 3])
        .weight_layout(Layout::Nhwc)
        .padding(Padding::SameLower);
    Built {
        conv: conv.clamp(-40.0, 50.0).algorithm(Algorithm::Direct),
        size: &[3, 4, 5],
    }
}

pub fn f32_fft_on_portable() -> Built<f32, f32> {
    let conv = conv::<f32>(&[1, 1, 4, 4])
        .padding(Padding::SameUpper)
        .clamp(f32::MIN, f32::MAX);
    Built {
        conv: conv.algorithm(Algorithm::Fft).isa(Isa::Portable),
        size: &[9, 8],
    }
}

pub fn u8_to_i32_winograd_on_avx2() -> Built<u8, i32> {
    let conv = conv::<i8>(&[2, 2, 3, 3])
        .integer_bias(&[-70_000, 9])
        .clamp(-100_000.0, 100.5);
    Built {
        conv: conv.algorithm(Algorithm::Winograd).isa(Isa::Avx2),
        size: &[6, 6],
    }
}

pub fn i8_to_f32_on_avx512() -> Built<i8, f32> {
    let conv = conv::<u8>(&[2, 3, 2])
        .signed_input()
        .input_quantization(Quantization::new(0.3, -2));
    let conv = conv
        .weight_zero_points(&[3, 200])
        .weight_scales(&[0.5, 0.01])
        .bias(&[1.5, -0.7])
        .dequantize();
    Built {
        conv: conv.clamp(-9.0, 6.0).isa(Isa::Avx512),
        size: &[8],
    }
}

pub fn u8_requantized_on_avx512vnni() -> Built<u8, u8> {
    let conv = conv::<i8>(&[3, 2, 2]).requantize(Quantization::new(0.7, 130));
    Built {
        conv: conv.clamp(-30.0, 40.0).isa(Isa::Avx512Vnni),
        size: &[8],
    }
}

pub fn i8_requantized() -> Built<i8, i8> {
    let conv = conv::<i8>(&[3, 2, 2])
        .signed_input()
        .weight_scales(&[0.25])
        .weight_zero_points(&[-1]);
    let conv = conv
        .requantize(Quantization::new(0.2, -7))
        .residual_quantization(Quantization::new(0.6, 2));
    Built {
        conv: conv.integer_bias(&[5, -6, 7]).clamp(-8.0, 9.0),
        size: &[8],
    }
}

/// No option is set, so the clamp is open on both sides.
pub fn f32_defaults() -> Built<f32, f32> {
    Built {
        conv: conv::<f32>(&[2, 2, 2]),
        size: &[8],
    }
}

pub fn f32_open_below() -> Built<f32, f32> {
    Built {
        conv: conv::<f32>(&[2, 2, 2]).clamp(f32::NEG_INFINITY, 6.0),
        size: &[8],
    }
}

pub fn u8_open_above() -> Built<u8, u8> {
    Built {
        conv: conv::<i8>(&[2, 2, 2])
            .requantize(Quantization::new(0.5, 100))
            .relu(),
        size: &[8],
    }
}
