//! The error that a tolerance bounds.

use std::collections::BTreeMap;

use conv_gemm::{Layout, Result};
use conv_pack::ensure;

/// How far some outputs lie from the right ones: the root mean square of the differences, over the
/// standard deviation of the right values.
///
/// Each output is judged on its own, over all batches, and one with pixels in each of its channels.
/// The worst counts.
#[derive(Clone, Debug, Default)]
pub struct Deviation {
    parts: BTreeMap<Part, Sums>,
}

/// A channel of an output, which is judged on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    output: usize,
    channel: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    count: f64,
    mean: f64,
    /// The squared differences of the right values from their mean.
    spread: f64,
    /// The squared differences from the right values.
    errors: f64,
}

impl Sums {
    fn add(&mut self, value: f64, right: f64) {
        // An output that is not finite in floats either, as a mask makes it, is no error.
        if !right.is_finite() {
            return;
        }
        self.count += 1.0;
        let step = right - self.mean;
        self.mean += step / self.count;
        self.spread += step * (right - self.mean);
        self.errors += (value - right).powi(2);
    }

    fn share(&self) -> f64 {
        match self.errors {
            0.0 => 0.0,
            errors if errors.is_nan() => f64::INFINITY,
            errors => (errors / self.spread).sqrt(),
        }
    }
}

impl Deviation {
    /// The deviation of no outputs, which is 0.
    pub fn new() -> Deviation {
        Deviation::default()
    }

    /// Adds a batch of the output with this number. `shape` has any number of axes, in the order of
    /// `layout`.
    ///
    /// # Errors
    /// The lengths are not those of the shape.
    pub fn add<T: Copy + Into<f64>>(
        &mut self,
        output: usize,
        values: &[T],
        right: &[T],
        shape: &[usize],
        layout: Layout,
    ) -> Result<()> {
        let len = shape
            .iter()
            .fold(1_usize, |len, &size| len.saturating_mul(size));
        ensure!(
            values.len() == len && right.len() == len,
            "outputs of {} and {} elements, for the shape {shape:?}",
            values.len(),
            right.len()
        );
        if len == 0 {
            return Ok(());
        }
        let channels = match (shape, layout) {
            ([_, _, .., last], Layout::Nhwc) => *last,
            ([_, second, _, ..], _) => *second,
            _ => 1,
        };
        let pixels = len / channels / shape.first().unwrap_or(&1);
        let channels = if pixels > 1 { channels } else { 1 };
        let mut sums: Vec<Sums> = (0..channels)
            .map(|channel| {
                self.parts
                    .remove(&Part { output, channel })
                    .unwrap_or_default()
            })
            .collect();
        let run = if layout == Layout::Nhwc { 1 } else { pixels };
        for (index, (values, right)) in values.chunks(run).zip(right.chunks(run)).enumerate() {
            let sums = &mut sums[index % channels];
            values
                .iter()
                .zip(right)
                .for_each(|(&value, &right)| sums.add(value.into(), right.into()));
        }
        self.parts.extend(
            sums.into_iter()
                .enumerate()
                .map(|(channel, sums)| (Part { output, channel }, sums)),
        );
        Ok(())
    }

    /// The deviation of the worst output or channel.
    pub fn worst(&self) -> f64 {
        self.parts.values().map(Sums::share).fold(0.0, f64::max)
    }
}
