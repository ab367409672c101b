//! The conversion of whole slices between floats and bytes.

use conv_pack::Bytes;
use conv_pack::cpu::convert::{BytesToF32, Convert};
use conv_pack::cpu::{Routine, Simd};

use super::numbers::Limits;
use super::steps::{Finish, Requantize};

pub struct Quantize<'a> {
    pub values: &'a [f32],
    pub bytes: &'a mut [u8],
    pub scale: f32,
    pub limits: Limits,
}

impl Routine for Quantize<'_> {
    type Real = f32;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = f32>>(self, simd: S) {
        for (values, bytes) in self
            .values
            .chunks(S::LANES)
            .zip(self.bytes.chunks_mut(S::LANES))
        {
            let steps = simd.div(simd.load(values), simd.splat(self.scale));
            simd.store(bytes, Requantize::end(simd, &self.limits, steps, None));
        }
    }
}

pub struct Dequantize<'a> {
    pub bytes: &'a [u8],
    pub values: &'a mut [f32],
    pub scale: f32,
    pub zero_point: Bytes,
}

impl Routine for Dequantize<'_> {
    type Real = f32;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = f32>>(self, simd: S) {
        for (bytes, values) in self
            .bytes
            .chunks(S::LANES)
            .zip(self.values.chunks_mut(S::LANES))
        {
            let steps = BytesToF32(self.zero_point).spread(simd, simd.load(bytes));
            simd.store(values, simd.mul(steps, simd.splat(self.scale)));
        }
    }
}
