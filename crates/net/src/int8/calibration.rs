//! The outcome of calibrating. Stored calibrations have these fields and variants, by name or in
//! this order.

use std::collections::BTreeMap;
use std::fmt;

use conv_gemm::Result;
use conv_pack::ensure;

/// The values of a tensor. Each list has one number for all channels, or one for each.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Ranges {
    #[cfg_attr(feature = "serde", serde(with = "crate::graph::bits"))]
    pub low: Vec<f32>,
    #[cfg_attr(feature = "serde", serde(with = "crate::graph::bits"))]
    pub high: Vec<f32>,
    #[cfg_attr(feature = "serde", serde(with = "crate::graph::bits"))]
    pub mean: Vec<f32>,
}

impl Ranges {
    pub fn means(&self, channels: usize) -> Vec<f32> {
        self.mean.iter().copied().cycle().take(channels).collect()
    }

    fn fits(&self, channels: usize) -> bool {
        let len = self.low.len();
        [1, channels].contains(&len) && self.high.len() == len && self.mean.len() == len
    }
}

/// The type of a layer, and why.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Choice {
    Int8,
    /// The user wants the layer in floats.
    Asked,
    /// The layer is in floats because of this error, which it causes as the only layer in int8.
    Harmful(#[cfg_attr(feature = "serde", serde(with = "crate::graph::bits"))] f64),
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Calibrated {
    pub input: Ranges,
    /// The layer's own output, with nothing folded into it.
    pub output: Option<Ranges>,
    pub choice: Choice,
}

impl Calibrated {
    pub fn is_int8(&self) -> bool {
        self.choice == Choice::Int8
    }

    pub fn fits(&self, input_channels: usize, output_channels: usize) -> bool {
        self.input.fits(input_channels)
            && self
                .output
                .as_ref()
                .is_none_or(|output| output.fits(output_channels))
    }
}

/// Which layers run in int8, and the ranges of their values.
///
/// A calibration knows layers by their [names](crate::Layer::named), so it serves every network
/// that has them. A layer that it does not know stays in floats.
/// [`Network::calibrate`](crate::Network::calibrate) makes one.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Calibration {
    pub(super) layers: BTreeMap<String, Calibrated>,
    /// The measured deviation, as the bits of an f64.
    pub(super) error: Option<u64>,
}

impl Calibration {
    /// A calibration that knows no layer.
    pub fn new() -> Calibration {
        Calibration::default()
    }

    /// The [deviation](crate::Deviation) of the outputs from those in floats, if it was measured.
    pub fn error(&self) -> Option<f64> {
        self.error.map(f64::from_bits)
    }

    /// Puts a layer into int8 with one range for all its input, which was found in some other way.
    ///
    /// # Errors
    /// The range is empty or not finite.
    pub fn set_input_range(&mut self, layer: &str, low: f32, high: f32) -> Result<()> {
        ensure!(
            low.is_finite() && high.is_finite() && low <= high,
            "the range {low} to {high} is empty or not finite"
        );
        let input = Ranges {
            low: vec![low],
            high: vec![high],
            mean: vec![0.0],
        };
        self.layers.insert(
            layer.to_owned(),
            Calibrated {
                input,
                output: None,
                choice: Choice::Int8,
            },
        );
        self.error = None;
        Ok(())
    }

    pub(crate) fn layer(&self, name: &str) -> Option<&Calibrated> {
        self.layers.get(name)
    }

    /// Writes a layer's type, and the reason if it is floats.
    pub(crate) fn describe(&self, name: &str, f: &mut impl fmt::Write) -> fmt::Result {
        match self.layer(name).map(|layer| layer.choice) {
            Some(Choice::Int8) => write!(f, "in int8"),
            Some(Choice::Asked) => write!(f, "in float32: as asked"),
            Some(Choice::Harmful(error)) => write!(
                f,
                "in float32: in int8 it alone causes an error of {error:.3}"
            ),
            None => write!(f, "in float32: the calibration has no range for it"),
        }
    }
}
