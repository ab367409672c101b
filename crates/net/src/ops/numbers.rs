//! The types that operators store and compute in, and the way into code that is compiled for the
//! CPU.

use bytemuck::Pod;
use conv_gemm::{Activation, bf16, f16};
use conv_pack::cpu::Cpu;

/// A type that is computed in: f32 or f64.
pub trait Real: conv_pack::cpu::Real + num_traits::Float + Stored<Self> {
    /// Puts values through an activation, whose slope or alpha is `value`.
    fn activate(values: &mut [Self], activation: Activation, value: f64);
}

impl Real for f32 {
    fn activate(values: &mut [f32], activation: Activation, _: f64) {
        activation.apply(values)
    }
}

impl Real for f64 {
    fn activate(values: &mut [f64], activation: Activation, value: f64) {
        activation.apply_f64(values, value)
    }
}

/// A type of elements that are computed with as `R`.
pub trait Stored<R>: Pod + PartialOrd + Send + Sync {
    /// No element is smaller.
    const LEAST: Self;

    fn widen(self) -> R;
    /// The nearest element.
    fn narrow(value: R) -> Self;
}

/// Adding this to a small f32 leaves the nearest integer in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

macro_rules! stored {
    ($($type:ty as $real:ty: $least:expr, $widen:expr, $narrow:expr;)*) => {$(
        impl Stored<$real> for $type {
            const LEAST: $type = $least;

            #[inline(always)]
            fn widen(self) -> $real {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: $real) -> $type {
                $narrow(value)
            }
        }
    )*};
}

stored! {
    f64 as f64: f64::NEG_INFINITY, f64::from, f64::from;
    f32 as f32: f32::NEG_INFINITY, f32::from, f32::from;
    f16 as f32: f16::NEG_INFINITY, f16::to_f32_const, f16::from_f32_const;
    bf16 as f32: bf16::NEG_INFINITY, bf16::to_f32_const, bf16::from_f32_const;
    u8 as f32: 0, f32::from, nearest_byte;
}

#[inline(always)]
fn nearest_byte(value: f32) -> u8 {
    (clamped(value, 0.0, 255.0) + ROUNDER).to_bits() as u8
}

/// Keeps a value from `low` to `high`. A NaN stays a NaN.
#[inline(always)]
pub fn clamped<R: Real>(value: R, low: R, high: R) -> R {
    let raised = if low > value { low } else { value };
    if high < raised { high } else { raised }
}

/// Runs `body` as code for the CPU's best instruction set. The body, and all that it calls in a
/// loop, must be `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(body: impl FnOnce() -> T) -> T {
    Cpu::best().vectorized(body)
}

/// Evaluates `$body` for blocks that cover `0..$channels`, with `$first` as a block's first channel
/// and the constant `$width` as its length. An array of that length stays in registers. The blocks
/// have the listed widths, from the widest, and then single channels. If `$may_overlap`, the last
/// block of 8 goes back over the one before it instead.
macro_rules! for_each_block {
    ($channels:expr, [$($wide:literal),*], $may_overlap:expr, |$first:ident, $width:ident| $body:expr) => {{
        let channels: usize = $channels;
        let mut done = 0;
        $(for_each_block!(@ channels, done, false, $wide, $first, $width, $body);)*
        for_each_block!(@ channels, done, $may_overlap, 8, $first, $width, $body);
        for_each_block!(@ channels, done, false, 1, $first, $width, $body);
    }};
    (@ $channels:ident, $done:ident, $may_overlap:expr, $len:literal, $first:ident, $width:ident, $body:expr) => {
        while $channels - $done >= $len || ($may_overlap && $done < $channels && $len <= $channels) {
            const $width: usize = $len;
            let $first = $done.min($channels - $len);
            $body;
            $done = $first + $len;
        }
    };
}
pub(super) use for_each_block;

/// The block of `N` elements from `first` on.
#[inline(always)]
pub fn block<T, const N: usize>(elements: &[T], first: usize) -> &[T; N] {
    elements[first..]
        .first_chunk()
        .expect("the block lies in the tensor")
}
