//! The activations in f64, as `-v` expects them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use conv_gemm::Activation;

use crate::cli::flags::Curve;

pub fn activated(Curve { activation, value }: Curve, v: f64) -> f64 {
    let sigmoid = |v: f64| 1.0 / (1.0 + (-v).exp());
    match activation {
        Activation::LeakyRelu(_) if v < 0.0 => value * v,
        Activation::Elu(_) if v < 0.0 => value * v.exp_m1(),
        Activation::LeakyRelu(_) | Activation::Elu(_) => v,
        Activation::Sigmoid => sigmoid(v),
        Activation::Tanh => v.tanh(),
        Activation::Silu => v * sigmoid(v),
        Activation::HardSwish => v * (v + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::HardSigmoid => (v + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::Mish => v * v.exp().ln_1p().tanh(),
        Activation::Gelu => v * libm::erfc(-v * FRAC_1_SQRT_2) / 2.0,
        Activation::GeluTanh => v * sigmoid(2.0 * FRAC_2_PI.sqrt() * (v + 0.044715 * v.powi(3))),
        // Nothing equals it, so a curve that is missing here is never taken for valid.
        _ => f64::NAN,
    }
}

/// By how much the result may be off, if `v` is off by up to `error`. `scale` is that of the bounds
/// of its type.
pub fn error(Curve { activation, value }: Curve, v: f64, error: f64, scale: f64) -> f64 {
    let steepest = match activation {
        Activation::LeakyRelu(_) | Activation::Elu(_) => value.abs().max(1.0),
        _ => 1.5,
    };
    steepest * (error + 1e-6 * scale * v.abs().max(1.0))
}
