//! Scales and zero points, and the conversion of whole slices.

use std::ops::RangeInclusive;

use conv_pack::buffer::zeros;
use conv_pack::convert::{Bytes, BytesToF32, Convert};
use conv_pack::simd::{Routine, Simd, dispatch};
use conv_pack::{Format, Isa, Result, ensure};

use crate::Byte;
use crate::finish::{Limits, round_to_bytes};

/// How bytes stand for real values: `real = scale * (byte - zero_point)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Quantization {
    /// Finite and above 0.
    pub scale: f32,
    /// Within the range of the bytes' type.
    pub zero_point: i32,
}

impl Default for Quantization {
    /// Each byte stands for itself.
    fn default() -> Quantization {
        Quantization::new(1.0, 0)
    }
}

pub(crate) fn byte_range(format: Format) -> RangeInclusive<i32> {
    if format == Format::I8 { -128..=127 } else { 0..=255 }
}

pub(crate) fn check_scale(what: &str, scale: f32) -> Result<()> {
    ensure!(scale.is_finite() && scale > 0.0, "{what} scale {scale}: it must be finite and above 0");
    Ok(())
}

pub(crate) fn check_zero_point(what: &str, zero_point: i32, format: Format) -> Result<()> {
    let range = byte_range(format);
    ensure!(range.contains(&zero_point), "{what} zero point {zero_point} is outside its type's range {range:?}");
    Ok(())
}

impl Quantization {
    /// The values are checked where they are used.
    pub const fn new(scale: f32, zero_point: i32) -> Quantization {
        Quantization { scale, zero_point }
    }

    /// Spreads the range over all values of `T`. It is first widened to hold 0, so that padding is exact.
    ///
    /// # Errors
    /// A bound is not finite, or they are in the wrong order.
    pub fn from_range<T: Byte>(min: f32, max: f32) -> Result<Quantization> {
        ensure!(min.is_finite() && max.is_finite() && min <= max, "the range {min} to {max} is empty or not finite");
        let (min, max) = (f64::from(min.min(0.0)), f64::from(max.max(0.0)));
        let scale = usable_scale((max - min) / 255.0);
        let zero = (-min / f64::from(scale)).round_ties_even().min(255.0) as i32;
        Ok(Quantization::new(scale, byte_range(T::FORMAT).start() + zero))
    }

    /// Writes `saturate(round(value / scale) + zero_point)`, with ties to even. A NaN becomes the lowest byte.
    ///
    /// # Errors
    /// The lengths differ, or the scale or zero point is not valid.
    pub fn quantize<T: Byte>(self, values: &[f32], bytes: &mut [T]) -> Result<()> {
        self.quantize_bytes(values, bytemuck::cast_slice_mut(bytes), T::FORMAT)
    }

    /// Writes `scale * (byte - zero_point)`.
    ///
    /// # Errors
    /// The lengths differ, or the scale or zero point is not valid.
    pub fn dequantize<T: Byte>(self, bytes: &[T], values: &mut [f32]) -> Result<()> {
        self.dequantize_bytes(bytemuck::cast_slice(bytes), values, T::FORMAT)
    }

    fn quantize_bytes(self, values: &[f32], bytes: &mut [u8], format: Format) -> Result<()> {
        self.check_slices(values.len(), bytes.len(), format)?;
        let limits = self.limits(format, [f32::NEG_INFINITY, f32::INFINITY]);
        // SAFETY: the CPU has its best instruction set, and the lengths are equal.
        unsafe { dispatch(Isa::best(), Quantize { values, bytes, scale: self.scale, limits }) };
        Ok(())
    }

    fn dequantize_bytes(self, bytes: &[u8], values: &mut [f32], format: Format) -> Result<()> {
        self.check_slices(values.len(), bytes.len(), format)?;
        let convert = BytesToF32(self.bytes(format));
        // SAFETY: the CPU has its best instruction set, and the lengths are equal.
        unsafe { dispatch(Isa::best(), Dequantize { bytes, values, scale: self.scale, convert }) };
        Ok(())
    }

    fn check_slices(self, values: usize, bytes: usize, format: Format) -> Result<()> {
        ensure!(values == bytes, "{values} values do not match {bytes} bytes");
        self.check("the", format)
    }

    pub(crate) fn check(self, what: &str, format: Format) -> Result<()> {
        check_scale(what, self.scale)?;
        check_zero_point(what, self.zero_point, format)
    }

    pub(crate) fn bytes(self, format: Format) -> Bytes {
        Bytes::new(format == Format::I8, self.zero_point)
    }

    /// A clamp in real values, in steps of the scale and within the type's range.
    pub(crate) fn limits(self, format: Format, clamp: [f32; 2]) -> Limits {
        let range = byte_range(format);
        let [min, max] = [range.start(), range.end()].map(|bound| (bound - self.zero_point) as f32);
        let [low, high] = clamp.map(|bound| (bound / self.scale).clamp(min, max).round_ties_even());
        let [floor, base] = [
            (low as i32 & 0xffff).wrapping_mul(0x1_0001),
            i32::from_le_bytes([(low as i32 + self.zero_point) as u8; 4]),
        ];
        Limits { low, high, zero_point: self.zero_point, floor, base, ..Limits::default() }
    }
}

/// All zeros can have any scale, but not 0.
fn usable_scale(scale: f64) -> f32 {
    if scale == 0.0 { 1.0 } else { (scale as f32).max(f32::MIN_POSITIVE) }
}

/// Weights as `i8` with a scale for each output channel, and zero points of 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizedWeights {
    /// From -127 to 127, in the order of the originals.
    pub values: Vec<i8>,
    /// For [`Conv::weight_scales`](crate::Conv::weight_scales).
    pub scales: Vec<f32>,
}

impl QuantizedWeights {
    /// Quantizes weights whose first axis is the `filters` output channels, which rules out transposed layers.
    ///
    /// # Errors
    /// The weights do not divide into that many filters, or one of them is not finite.
    pub fn per_channel(weights: &[f32], filters: usize) -> Result<QuantizedWeights> {
        Self::with_finest_scales(weights, filters, |_| 0.0)
    }

    /// The same for a layer with a `bias` for each output channel, and inputs of `input_scale` or coarser.
    ///
    /// Folding batch norm often leaves a filter that is all but zero beside an ordinary bias. On that filter's own fine
    /// scale the bias would not fit the 32-bit sums, so this gives it a coarser one.
    ///
    /// # Errors
    /// Those of [`per_channel`](Self::per_channel), or the scale is not valid.
    pub fn for_bias(weights: &[f32], bias: &[f32], input_scale: f32) -> Result<QuantizedWeights> {
        check_scale("the input", input_scale)?;
        Self::with_finest_scales(weights, bias.len(), |filter| {
            f64::from(bias[filter].abs()) / f64::from(input_scale) / f64::from(1 << 30)
        })
    }

    fn with_finest_scales(weights: &[f32], filters: usize, finest: impl Fn(usize) -> f64) -> Result<QuantizedWeights> {
        let len = weights.len();
        ensure!(len > 0 && len.is_multiple_of(filters), "{len} weights do not divide into {filters} filters");
        let mut quantized = QuantizedWeights { values: zeros(len)?, scales: zeros(filters)? };
        let rows = weights.chunks(len / filters).zip(quantized.values.chunks_mut(len / filters));
        for (index, ((weights, values), scale)) in rows.zip(&mut quantized.scales).enumerate() {
            ensure!(weights.iter().all(|weight| weight.is_finite()), "filter {index} has a weight that is not finite");
            let largest = weights.iter().fold(0.0, |most, weight| weight.abs().max(most));
            *scale = usable_scale((f64::from(largest) / 127.0).max(finest(index)));
            Quantization::new(*scale, 0).quantize(weights, values)?;
        }
        Ok(quantized)
    }
}

struct Quantize<'a> {
    values: &'a [f32],
    bytes: &'a mut [u8],
    scale: f32,
    limits: Limits,
}

impl Routine for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        for (values, bytes) in self.values.chunks(S::LANES).zip(self.bytes.chunks_mut(S::LANES)) {
            // SAFETY: each access has the length of its chunk.
            unsafe {
                let steps =
                    simd.div(simd.load_bytes(values.as_ptr().cast(), size_of_val(values)), simd.splat(self.scale));
                simd.store_bytes(bytes.as_mut_ptr(), bytes.len(), round_to_bytes(simd, &self.limits, steps));
            }
        }
    }
}

struct Dequantize<'a> {
    bytes: &'a [u8],
    values: &'a mut [f32],
    scale: f32,
    convert: BytesToF32,
}

impl Routine for Dequantize<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        for (bytes, values) in self.bytes.chunks(S::LANES).zip(self.values.chunks_mut(S::LANES)) {
            // SAFETY: each access has the length of its chunk.
            unsafe {
                let real = simd.mul(self.convert.load(simd, bytes.as_ptr(), bytes.len()), simd.splat(self.scale));
                simd.store_bytes(values.as_mut_ptr().cast(), size_of_val(values), real);
            }
        }
    }
}
