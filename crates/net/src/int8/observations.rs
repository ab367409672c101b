//! Collects what layers meet, and chooses their types by measuring.

use std::collections::BTreeMap;

use conv_gemm::{Error, Outline, Result};
use conv_pack::ensure;

use super::calibration::{Calibrated, Calibration, Choice};
use super::tally::Tally;
use crate::ops::view::View;

/// Reading or writing an element takes about as long as so many of a layer's products.
const PRODUCTS_PER_ELEMENT: f64 = 16.0;

/// How much error a calibration may cause, and which layers it leaves alone.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tolerance {
    limit: f64,
    kept_in_floats: Vec<String>,
}

impl Default for Tolerance {
    /// A limit of 0.1.
    fn default() -> Tolerance {
        Tolerance::new(0.1)
    }
}

impl Tolerance {
    /// Bounds the [deviation](crate::Deviation) of the outputs from those in floats. Infinity puts
    /// every layer into int8.
    pub fn new(limit: f64) -> Tolerance {
        Tolerance {
            limit,
            kept_in_floats: Vec::new(),
        }
    }

    /// Keeps the layer with this name in floats.
    pub fn keep_float(mut self, layer: impl Into<String>) -> Tolerance {
        self.kept_in_floats.push(layer.into());
        self
    }
}

/// How much of the data a measurement should take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sample {
    /// All batches.
    All,
    /// A few images, and always the same. There is one such measurement for each layer.
    Few,
}

#[derive(Clone, Debug)]
struct Observed {
    input: Tally,
    output: Tally,
    /// About how long the layer has run, in products.
    work: f64,
}

/// The values that layers have met in floats, by the layers' names.
///
/// [`Network::calibrate`](crate::Network::calibrate) is all that one network needs. This serves a
/// model of several, with other code between them: [observe](crate::Plan::observe) each, and then
/// [choose](Self::choose) by the model's own outputs.
#[derive(Clone, Debug, Default)]
pub struct Observations {
    layers: BTreeMap<String, Observed>,
}

/// A tensor of f32 and its storage.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub view: &'a View,
    pub storage: &'a [u8],
}

impl Observations {
    /// Observations of no layer.
    pub fn new() -> Observations {
        Observations::default()
    }

    /// The names of the layers that have been observed.
    pub fn layers(&self) -> impl Iterator<Item = &str> {
        self.layers.keys().map(String::as_str)
    }

    pub(crate) fn add(
        &mut self,
        name: String,
        outline: Outline,
        input: Seen<'_>,
        output: Seen<'_>,
    ) -> Result<()> {
        let new = || Observed {
            input: Tally::new(outline.input_channels),
            output: Tally::new(outline.output_channels),
            work: 0.0,
        };
        let layer = self.layers.entry(name).or_insert_with(new);
        let fits = layer.input.channels == outline.input_channels
            && layer.output.channels == outline.output_channels;
        ensure!(fits, "another layer of this name has other channels");
        let is_finite = layer.input.add(input.view, input.storage)
            && layer.output.add(output.view, output.storage);
        ensure!(
            is_finite,
            "the calibration gives it values that are not finite"
        );
        let weights =
            outline.input_channels / outline.groups * outline.output_channels * outline.taps;
        let pixels = if outline.is_transposed {
            input.view.pixels
        } else {
            output.view.pixels
        };
        let elements = input.view.len() + output.view.len() + weights;
        layer.work += weights as f64 * (pixels * input.view.batch) as f64
            + PRODUCTS_PER_ELEMENT * elements as f64;
        Ok(())
    }

    /// Puts as many layers into int8 as the tolerance allows. Those that do the most harm for the
    /// least time stay in floats.
    ///
    /// `measure` runs the model under a calibration, and gives the [deviation](crate::Deviation) of
    /// its outputs.
    ///
    /// # Errors
    /// No layer was observed, the tolerance is negative or names a layer that was not, or `measure`
    /// fails.
    pub fn choose<E: From<Error>>(
        &self,
        tolerance: &Tolerance,
        mut measure: impl FnMut(&Calibration, Sample) -> Result<f64, E>,
    ) -> Result<Calibration, E> {
        self.check(tolerance)?;
        let free = || {
            self.layers
                .iter()
                .filter(|(name, _)| !tolerance.kept_in_floats.contains(name))
        };
        let calibrated = |layer: &Observed| Calibrated {
            input: layer.input.ranges(),
            output: Some(layer.output.ranges()),
            choice: Choice::Asked,
        };
        let in_floats = Calibration {
            layers: self
                .layers
                .iter()
                .map(|(name, layer)| (name.clone(), calibrated(layer)))
                .collect(),
            error: None,
        };
        let with_choices = |choices: &mut dyn Iterator<Item = (&String, Choice)>| {
            let mut calibration = in_floats.clone();
            for (name, choice) in choices {
                calibration
                    .layers
                    .get_mut(name)
                    .expect("it was observed")
                    .choice = choice;
            }
            calibration
        };

        let in_int8 = with_choices(&mut free().map(|(name, _)| (name, Choice::Int8)));
        let error = measure(&in_int8, Sample::All)?;
        if error <= tolerance.limit {
            return Ok(Calibration {
                error: Some(error.to_bits()),
                ..in_int8
            });
        }

        let mut suspects = Vec::new();
        for (name, layer) in free() {
            let error = measure(
                &with_choices(&mut std::iter::once((name, Choice::Int8))),
                Sample::Few,
            )?;
            // Independent errors add up by their squares.
            suspects.push(Suspect {
                name,
                error,
                harm_per_work: error * error / layer.work,
            });
        }
        suspects.sort_by(|a, b| b.harm_per_work.total_cmp(&a.harm_per_work));
        let without_worst = |count: usize| {
            let mut choices = suspects.iter().enumerate().map(|(rank, suspect)| {
                (
                    suspect.name,
                    if rank < count {
                        Choice::Harmful(suspect.error)
                    } else {
                        Choice::Int8
                    },
                )
            });
            with_choices(&mut choices)
        };

        // Bisects for the fewest layers in floats that hold the tolerance. With all of them there
        // is no error.
        let mut too_few = 0;
        let mut enough = suspects.len();
        let mut best = Calibration {
            error: Some(0.0_f64.to_bits()),
            ..without_worst(enough)
        };
        while enough - too_few > 1 {
            let count = too_few.midpoint(enough);
            let calibration = without_worst(count);
            let error = measure(&calibration, Sample::All)?;
            if error <= tolerance.limit {
                enough = count;
                best = Calibration {
                    error: Some(error.to_bits()),
                    ..calibration
                };
            } else {
                too_few = count;
            }
        }
        Ok(best)
    }

    fn check(&self, tolerance: &Tolerance) -> Result<()> {
        ensure!(
            !self.layers.is_empty(),
            "the calibration reached no layer: it needs at least one batch"
        );
        ensure!(
            tolerance.limit >= 0.0,
            "the tolerance {}: it must not be negative",
            tolerance.limit
        );
        for name in &tolerance.kept_in_floats {
            ensure!(
                self.layers.contains_key(name),
                "no layer that the calibration reached is called {name:?}"
            );
        }
        Ok(())
    }
}

struct Suspect<'a> {
    name: &'a String,
    /// The deviation with this layer alone in int8.
    error: f64,
    harm_per_work: f64,
}
