//! The check of a layer for one image size, and its lowering to the problems that algorithms solve.

use std::sync::Arc;

use conv_pack::{
    Axis, Error, Format, Geometry, Isa, Layout, PaddingMode, Result, checked_product, ensure,
};

use super::description::Layer;
use super::filters::{Filters, Magnitudes, Planning};
use super::originals::{Order, Taps};
use super::outline::Outline;
use super::phases::{self, Phases};
use super::precision::Precision;
use super::problem::{Placement, Problem};
use super::quantization::check_zero_point;
use super::weights::Weights;

/// The channels and spatial size of one image.
#[derive(Clone, Debug)]
pub struct ImageShape {
    pub channels: usize,
    pub size: Vec<usize>,
}

impl ImageShape {
    pub fn pixels(&self) -> usize {
        self.size.iter().product()
    }

    pub fn len(&self) -> usize {
        self.channels * self.pixels()
    }
}

/// An ordinary convolution, with its weights.
pub struct Part<'a> {
    pub problem: Problem,
    pub filters: Filters<'a>,
}

/// A layer that has passed its checks for one image size.
pub struct Checked<'a> {
    pub input: ImageShape,
    pub output: ImageShape,
    /// The whole layer. The axes of a transposed one are those that [`phases::complete`] gives.
    pub whole: Problem,
    /// The ways to divide it into ordinary convolutions, of which there is at least one.
    pub lowerings: Vec<Vec<Part<'a>>>,
}

impl Checked<'_> {
    /// The sums of each part's weights, which bound the outputs of an integer layer. A layer of
    /// floats has none.
    pub fn magnitudes(&self) -> Result<Vec<Arc<Magnitudes>>> {
        let parts = self.lowerings[0].iter().filter(|_| self.whole.is_integer());
        parts.map(|part| part.filters.magnitudes()).collect()
    }
}

impl Layer {
    /// Checks the layer for one input format and spatial size, and lists the ways to divide it into
    /// ordinary convolutions. Their filters get the packings and the cancel flag of `planning`.
    pub fn check<'a>(
        &'a self,
        planning: Planning<'a>,
        input: Format,
        input_size: &[usize],
    ) -> Result<Checked<'a>> {
        let groups = self.groups;
        let is_float = input.bytes() > 1;
        let cpu = self.isa.unwrap_or_else(Isa::best).require()?;
        // Integer sums are exact, so they are reproducible on any instruction set.
        let cpu = if self.reproducible && is_float {
            cpu.reproducible()
        } else {
            cpu
        };
        let cpu = if input == Format::F64 {
            cpu.with_words::<f64>()
        } else {
            cpu
        };
        let weights = self.checked_weights()?;
        // The outline checks that the groups divide the weights' first axis.
        self.outline()?;
        let inner = self.inner_channels();
        let kernel_size = self.kernel_size();
        ensure!(
            self.expected_batch > 0,
            "an expected batch of 0: it must be at least 1"
        );
        self.check_precision(input)?;
        let outer = self.shape[0] / groups;
        let (filters, channels) = if self.transposed {
            (inner, outer)
        } else {
            (outer, inner)
        };
        self.check_zero_points(weights, groups * filters)?;

        let axes = self.checked_axes(groups * channels, input_size, kernel_size)?;
        let size = axes[3 - kernel_size.len()..]
            .iter()
            .map(|axis| axis.output)
            .collect();
        let output = ImageShape {
            channels: groups * filters,
            size,
        };
        checked_product(
            "one output image",
            &self.layout.shape(1, output.channels, &output.size),
        )?;

        // With one pixel, the layouts are the same memory.
        let is_single_pixel = input_size.iter().all(|&size| size == 1);
        let layout = if is_single_pixel {
            Layout::Nhwc
        } else {
            self.layout
        };
        let whole = Problem {
            axes,
            margins: None,
            placement: Placement::dense(&axes),
            groups,
            channels,
            filters,
            phases_last: is_single_pixel && self.layout == Layout::Nchw,
            absorbed: [false; 3],
            layout,
            input,
            cpu,
            // The fast precision multiplies floats as scaled i16, which only some CPUs do quickly.
            // It is not reproducible, as a packet's norm is added up lane by lane.
            may_scale: self.precision == Precision::Fast
                && cpu.has_quick_shorts
                && !self.reproducible,
        };
        let mode = self.padding_mode;
        ensure!(
            !self.transposed || mode == PaddingMode::Zeros,
            "the padding mode {mode}: a transposed layer has only zeros"
        );
        let whole = if self.transposed {
            whole
        } else {
            whole.padded_with(mode).with_axes_marked_to_absorb()
        };
        let kernel = whole.with_axes_absorbed().kernel();
        let taps = whole.taps();
        let are_channels_last = self.weight_layout == Layout::Nhwc;
        let outer_step = inner * taps;
        let inner_step = if are_channels_last { 1 } else { taps };
        let order = Order {
            group: outer * outer_step,
            filter: if self.transposed {
                inner_step
            } else {
                outer_step
            },
            channel: if self.transposed {
                outer_step
            } else {
                inner_step
            },
            tap: if are_channels_last { inner } else { 1 },
            kernel,
        };
        let part = |problem: Problem, taps: [Taps; 3]| {
            let problem = problem.with_axes_absorbed();
            Ok(Part {
                problem,
                filters: Filters::new(
                    weights,
                    &self.weight_zero_points,
                    planning,
                    &problem,
                    order,
                    taps,
                )?,
            })
        };
        let lower = |phases: &Phases| {
            phases
                .parts(&whole)?
                .map(|(problem, taps)| part(problem, taps))
                .collect()
        };
        let lowerings = match self.transposed {
            true => Phases::choices(&whole.axes)
                .iter()
                .map(lower)
                .collect::<Result<_>>()?,
            false => vec![vec![part(whole, kernel.map(Taps::all))?]],
        };
        let input = ImageShape {
            channels: groups * channels,
            size: input_size.to_vec(),
        };
        Ok(Checked {
            input,
            output,
            whole,
            lowerings,
        })
    }

    fn check_precision(&self, input: Format) -> Result<()> {
        if self.precision == Precision::Fast {
            ensure!(
                !self.strict,
                "the fast precision and strict exclude each other"
            );
            ensure!(
                matches!(input, Format::F32 | Format::F16 | Format::Bf16),
                "the fast precision is for f32, f16 and bf16, and the input is {}",
                format!("{input:?}").to_lowercase()
            );
        }
        Ok(())
    }

    /// The channels of one group that a row of the weights has. The weights' shape must have been
    /// checked.
    fn inner_channels(&self) -> usize {
        if self.weight_layout == Layout::Nhwc {
            self.shape[self.shape.len() - 1]
        } else {
            self.shape[1]
        }
    }

    /// The filter's size along each spatial axis. The weights' shape must have been checked.
    fn kernel_size(&self) -> &[usize] {
        if self.weight_layout == Layout::Nhwc {
            &self.shape[1..self.shape.len() - 1]
        } else {
            &self.shape[2..]
        }
    }

    pub fn outline(&self) -> Result<Outline> {
        self.checked_weights()?;
        let groups = self.groups;
        let rows = self.shape[0];
        let side = if self.transposed { "input" } else { "output" };
        ensure!(
            groups > 0 && rows.is_multiple_of(groups),
            "{groups} groups do not divide {rows} {side} channels"
        );
        let inner = self.inner_channels();
        let kernel_size = self.kernel_size();
        let stage = &self.stage;
        let clamp = stage.double_clamp.unwrap_or(stage.clamp.map(f64::from));
        Ok(Outline {
            input_channels: if self.transposed {
                rows
            } else {
                groups * inner
            },
            output_channels: if self.transposed {
                groups * inner
            } else {
                rows
            },
            groups,
            axes: kernel_size.len(),
            taps: kernel_size.iter().product(),
            is_transposed: self.transposed,
            has_activation: stage.activation.is_some() || stage.slopes.is_some(),
            has_clamp: clamp != [f64::NEG_INFINITY, f64::INFINITY],
            takes_residual_last: stage.residual_last,
            is_strict: self.strict,
            weight_layout: self.weight_layout,
        })
    }

    pub fn output_size(&self, input_size: &[usize]) -> Result<Vec<usize>> {
        let outline = self.outline()?;
        let axes = self.checked_axes(outline.input_channels, input_size, self.kernel_size())?;
        Ok(axes[3 - outline.axes..]
            .iter()
            .map(|axis| axis.output)
            .collect())
    }

    fn checked_axes(
        &self,
        channels: usize,
        input_size: &[usize],
        kernel_size: &[usize],
    ) -> Result<[Axis; 3]> {
        let geometry = Geometry::builder(channels, input_size, kernel_size)
            .stride(self.stride.clone())
            .dilation(self.dilation.clone())
            .padding(self.padding.clone());
        if self.transposed {
            return phases::complete(
                geometry.unpadded_axes()?,
                kernel_size.len(),
                &self.padding,
                &self.output_padding,
            );
        }
        let axes = *geometry.build()?.axes();
        let extra = self
            .output_padding
            .resolve("output padding", kernel_size.len())?;
        ensure!(
            extra.iter().all(|&extra| extra == 0),
            "output padding {extra:?} needs a transposed layer"
        );
        Ok(axes)
    }

    fn checked_weights(&self) -> Result<&Weights> {
        let shape = &self.shape;
        ensure!(
            (3..=5).contains(&shape.len()),
            "the weight shape {shape:?} has rank {}: it needs two axes of channels and 1 to 3 \
             spatial axes",
            shape.len()
        );
        ensure!(
            !shape.contains(&0),
            "the weight shape {shape:?} has an axis of size 0"
        );
        let len = checked_product("a weight tensor", shape)?;
        let lost = || {
            Error::TooLarge(format!(
                "cannot allocate memory for a copy of the weights of shape {shape:?}"
            ))
        };
        let weights = self.weights.as_ref().ok_or_else(lost)?;
        ensure!(
            weights.len() == len,
            "the weight shape {shape:?} has {len} elements, but the slice has {}",
            weights.len()
        );
        Ok(weights)
    }

    fn check_zero_points(&self, weights: &Weights, filters: usize) -> Result<()> {
        let count = self.weight_zero_points.len();
        ensure!(
            [1, filters].contains(&count),
            "{count} weight zero points: give 1, or {filters} for the output channels"
        );
        self.weight_zero_points
            .iter()
            .try_for_each(|&zero| check_zero_point("the weight", zero, weights.format()))
    }
}
