//! Scales and zero points, and the conversion of whole slices.

use std::ops::RangeInclusive;

use conv_pack::cpu::Cpu;
use conv_pack::{Bytes, Format, Result, ensure};

use super::element::Byte;
use crate::kernel::finish::Limits;
use crate::kernel::finish::{Dequantize, Quantize};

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

fn byte_range(format: Format) -> RangeInclusive<i32> {
    if format == Format::I8 {
        -128..=127
    } else {
        0..=255
    }
}

pub(crate) fn check_scale(what: &str, scale: f32) -> Result<()> {
    ensure!(
        scale.is_finite() && scale > 0.0,
        "{what} scale {scale}: it must be finite and above 0"
    );
    Ok(())
}

pub(crate) fn check_zero_point(what: &str, zero_point: i32, format: Format) -> Result<()> {
    let range = byte_range(format);
    ensure!(
        range.contains(&zero_point),
        "{what} zero point {zero_point} is outside its type's range {range:?}"
    );
    Ok(())
}

impl Quantization {
    /// The values are checked where they are used.
    pub const fn new(scale: f32, zero_point: i32) -> Quantization {
        Quantization { scale, zero_point }
    }

    /// Spreads the range over all values of `T`. It is first widened to hold 0, so that padding is
    /// exact.
    ///
    /// # Errors
    /// A bound is not finite, or they are in the wrong order.
    pub fn from_range<T: Byte>(min: f32, max: f32) -> Result<Quantization> {
        ensure!(
            min.is_finite() && max.is_finite() && min <= max,
            "the range {min} to {max} is empty or not finite"
        );
        let min = f64::from(min.min(0.0));
        let max = f64::from(max.max(0.0));
        let scale = usable_scale((max - min) / 255.0);
        let zero = (-min / f64::from(scale)).round_ties_even().min(255.0) as i32;
        Ok(Quantization::new(
            scale,
            byte_range(T::FORMAT).start() + zero,
        ))
    }

    /// Writes `saturate(round(value / scale) + zero_point)`, with ties to even. A NaN becomes the
    /// lowest byte.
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
        Cpu::best().run(Quantize {
            values,
            bytes,
            scale: self.scale,
            limits,
        });
        Ok(())
    }

    fn dequantize_bytes(self, bytes: &[u8], values: &mut [f32], format: Format) -> Result<()> {
        self.check_slices(values.len(), bytes.len(), format)?;
        Cpu::best().run(Dequantize {
            bytes,
            values,
            scale: self.scale,
            zero_point: self.bytes(format),
        });
        Ok(())
    }

    fn check_slices(self, values: usize, bytes: usize, format: Format) -> Result<()> {
        ensure!(
            values == bytes,
            "{values} values do not match {bytes} bytes"
        );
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
        // The lower bound is repeated to fill a word: in both halves without the zero point, and in
        // all bytes with it.
        let floor = (low as i32 & 0xffff).wrapping_mul(0x1_0001);
        let base = i32::from_le_bytes([(low as i32 + self.zero_point) as u8; 4]);
        Limits {
            zero_point: self.zero_point,
            floor,
            base,
            range: [min, max],
            ..Limits::clamping([low.into(), high.into()])
        }
    }
}

/// A scale as a normal f32. Values that are all zero would give a scale of 0, and get 1 instead.
pub(crate) fn usable_scale(scale: f64) -> f32 {
    if scale == 0.0 {
        1.0
    } else {
        (scale as f32).max(f32::MIN_POSITIVE)
    }
}
