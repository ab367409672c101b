//! Seeded random tensors.

use anyhow::Result;
use conv_gemm::{Element, bf16, f16};
use fastrand::Rng;
use rayon::prelude::*;

use crate::aligned::Aligned;

/// The largest magnitude of a random float.
pub const FLOAT_BOUND: f64 = 0.5;

/// An element type that benchmarks can draw and check.
pub trait Sample: Element {
    /// What an output holds before it is written.
    const UNWRITTEN: Self;
    /// Rounding to this type errs by at most this share of the value, plus this much. `None` for
    /// integers.
    const ROUNDING: Option<[f64; 2]>;
    /// The error bounds of a layer with this output, over those in f32.
    const ERROR_SCALE: f64 = 1.0;
    fn draw(rng: &mut Rng) -> Self;
    fn widen(self) -> f64;
}

macro_rules! floats {
    ($($float:ty: $from_f32:expr, $to_f64:expr),*) => {$(
        impl Sample for $float {
            const UNWRITTEN: Self = Self::NAN;
            const ROUNDING: Option<[f64; 2]> = {
                let half_step = 1.0 / (1u32 << Self::MANTISSA_DIGITS) as f64;
                // The second covers subnormals, of which only those of f16 are within reach.
                Some([half_step, half_step / (1 << 14) as f64])
            };
            fn draw(rng: &mut Rng) -> Self {
                // On a grid that the type holds exactly, so that nothing rounds up to the bound.
                let steps = 1u32 << Self::MANTISSA_DIGITS;
                $from_f32(rng.u32(..steps) as f32 / steps as f32 - FLOAT_BOUND as f32)
            }
            fn widen(self) -> f64 {
                $to_f64(self)
            }
        }
    )*};
}
// The other conversions of `half` use F16C wherever the CPU has it, which traps if the system has
// AVX off.
floats!(
    f32: f32::from, f64::from,
    f16: f16::from_f32_const, f16::to_f64_const,
    bf16: bf16::from_f32_const, bf16::to_f64_const
);

impl Sample for f64 {
    const UNWRITTEN: Self = Self::NAN;
    const ROUNDING: Option<[f64; 2]> = Some([Self::EPSILON / 2.0, 0.0]);
    const ERROR_SCALE: f64 = 1.0 / (1 << 29) as f64;
    fn draw(rng: &mut Rng) -> Self {
        rng.f64() - FLOAT_BOUND
    }
    fn widen(self) -> f64 {
        self
    }
}

macro_rules! integers {
    ($($integer:ty: $draw:expr),*) => {$(
        impl Sample for $integer {
            const UNWRITTEN: Self = Self::MAX;
            const ROUNDING: Option<[f64; 2]> = None;
            fn draw(rng: &mut Rng) -> Self {
                $draw(rng, ..).into()
            }
            fn widen(self) -> f64 {
                self.into()
            }
        }
    )*};
}
// An i32 is a bias or an addend, and leaves room for the sum.
integers!(u8: Rng::u8, i8: Rng::i8, i32: Rng::i16);

/// Each operand has its own stream of numbers.
#[derive(Clone, Copy)]
pub enum Seed {
    Input,
    Weights,
    Bias,
    Addend,
}

pub fn random<T: Sample>(len: usize, seed: Seed) -> Result<Aligned<T>> {
    let mut tensor = Aligned::filled(len, T::zeroed())?;
    fill_randomly(&mut tensor, seed);
    Ok(tensor)
}

/// Draws the same numbers on any number of threads.
pub fn fill_randomly<T: Sample>(tensor: &mut [T], seed: Seed) {
    tensor
        .par_chunks_mut(1 << 16)
        .enumerate()
        .for_each(|(index, chunk)| {
            let mut rng = Rng::with_seed((index as u64) << 8 | seed as u64).fork();
            chunk.fill_with(|| T::draw(&mut rng));
        });
}
