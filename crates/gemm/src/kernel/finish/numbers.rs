//! The numbers of a layer's epilogue.

use conv_pack::Bytes;
use conv_pack::cpu::Scalar;

use super::activation::Activation;

#[derive(Debug)]
pub struct Epilogue {
    pub finishing: Finishing,
    pub limits: Limits,
    pub stages: Stages,
    /// The bytes of a word of the sums' type for each channel, and a whole vector after the last.
    pub bias: Vec<u8>,
    /// The bytes of an f32 for each channel, laid out as the bias is. Only integer sums have a
    /// scale.
    pub scale: Vec<u8>,
    /// Each channel's slope, laid out as the bias is, if the stages have slopes.
    pub slopes: Vec<u8>,
}

/// The kinds of epilogue, chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finishing {
    F64,
    F32,
    F16,
    Bf16,
    I32,
    Dequantize,
    Requantize,
}

/// The constants of an epilogue that all channels share.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The clamp, in units of the output's scale.
    pub low: Scalar,
    pub high: Scalar,
    /// The clamp of an i32 output.
    pub integers: [i32; 2],
    pub zero_point: i32,
    /// For an output of bytes: `low` as an i16, twice.
    pub floor: i32,
    /// For an output of bytes: the byte that stands for `low`, four times.
    pub base: i32,
    /// For an output of bytes: the least and the greatest byte, less the zero point.
    pub range: [f32; 2],
    pub residual: Bytes,
    pub residual_scale: f32,
}

impl Limits {
    /// Limits that clamp nothing. They are of no use for bytes.
    pub fn open() -> Limits {
        Limits::clamping([f64::NEG_INFINITY, f64::INFINITY])
    }

    pub fn clamps(&self) -> bool {
        self.low.double > f64::NEG_INFINITY || self.high.double < f64::INFINITY
    }

    pub fn clamping([low, high]: [f64; 2]) -> Limits {
        let integers = [low.ceil() as i32, high.floor() as i32];
        Limits {
            low: Scalar::new(low),
            high: Scalar::new(high),
            integers,
            ..Limits::default()
        }
    }
}

/// What takes an epilogue out of the kernels' registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stages {
    pub activation: Option<Activation>,
    /// The activation's slope or alpha.
    pub parameter: Scalar,
    /// Whether each channel has a slope below 0, in place of an activation.
    pub has_slopes: bool,
    /// The real value of a step of a requantized output.
    pub unit: Option<f32>,
    /// If the residual comes last: the limits of a run that has one.
    pub before_residual: Option<Limits>,
}
