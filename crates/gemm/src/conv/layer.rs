//! A layer as the user described it, and its check into the problems that algorithms solve.

use std::sync::Arc;

use conv_pack::axis::Axis;
use conv_pack::{Error, Format, Geometry, Isa, Layout, Padding, PerAxis, Result, checked_product, ensure};

use super::filters::{Filters, Magnitudes, Taps};
use super::problem::Grid;
use super::transposed::{self, Gaps};
use super::{Algorithm, OutputStage, Packings, Problem, Weights};
use crate::Quantization;
use crate::quantize::check_zero_point;

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Layer {
    /// `None` if the copy could not be allocated.
    pub weights: Option<Weights>,
    pub shape: Vec<usize>,
    pub weight_layout: Layout,
    pub weight_zero_points: Vec<i32>,
    pub layout: Layout,
    pub stride: PerAxis,
    pub dilation: PerAxis,
    pub padding: Padding,
    pub groups: usize,
    pub transposed: bool,
    pub output_padding: PerAxis,
    pub input: Quantization,
    pub stage: OutputStage,
    pub algorithm: Algorithm,
    pub strict: bool,
    pub isa: Option<Isa>,
    pub expected_batch: usize,
}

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

/// A layer that has passed its checks for one image size.
pub struct Checked<'a> {
    pub isa: Isa,
    pub input: ImageShape,
    pub output: ImageShape,
    /// One ordinary convolution, or one for each phase of a transposed layer's stride.
    pub parts: Vec<(Problem, Filters<'a>)>,
    /// The outputs that belong to no part.
    pub gaps: Option<Gaps>,
}

impl Checked<'_> {
    /// What bounds the sums of each part, if they are integers.
    pub fn magnitudes(&self) -> Result<Vec<Arc<Magnitudes>>> {
        self.parts.iter().filter(|(problem, _)| problem.is_integer()).map(|(_, filters)| filters.magnitudes()).collect()
    }
}

impl Layer {
    pub fn new(weights: Option<Weights>, shape: &[usize]) -> Layer {
        Layer {
            weights,
            shape: shape.to_vec(),
            weight_layout: Layout::Nchw,
            weight_zero_points: vec![0],
            layout: Layout::Nchw,
            stride: 1.into(),
            dilation: 1.into(),
            padding: 0.into(),
            groups: 1,
            transposed: false,
            output_padding: 0.into(),
            input: Quantization::default(),
            stage: OutputStage::default(),
            algorithm: Algorithm::Auto,
            strict: false,
            isa: None,
            expected_batch: 1,
        }
    }

    pub fn check<'a>(&'a self, packings: &'a Packings, input: Format, input_size: &[usize]) -> Result<Checked<'a>> {
        let Layer { shape, groups, layout, .. } = self;
        let isa = self.isa.unwrap_or_else(Isa::best).require()?;
        let weights = self.checked_weights()?;
        let (inner, kernel_size) = match self.weight_layout {
            Layout::Nhwc => (shape[shape.len() - 1], &shape[1..shape.len() - 1]),
            _ => (shape[1], &shape[2..]),
        };
        let side = if self.transposed { "input" } else { "output" };
        ensure!(*groups > 0 && shape[0] % groups == 0, "{groups} groups do not divide {} {side} channels", shape[0]);
        ensure!(self.expected_batch > 0, "an expected batch of 0: it must be at least 1");
        let outer = shape[0] / groups;
        let (filters, channels) = if self.transposed { (inner, outer) } else { (outer, inner) };
        self.check_zero_points(weights, groups * filters)?;

        let geometry = Geometry::builder(groups * channels, input_size, kernel_size)
            .stride(self.stride.clone())
            .dilation(self.dilation.clone())
            .padding(self.padding.clone());
        let rank = kernel_size.len();
        let axes = if self.transposed {
            transposed::complete(geometry.unpadded_axes()?, rank, &self.padding, &self.output_padding)?
        } else {
            let (axes, extra) = (*geometry.build()?.axes(), self.output_padding.resolve("output padding", rank)?);
            ensure!(extra.iter().all(|&extra| extra == 0), "output padding {extra:?} needs a transposed layer");
            axes
        };
        let output =
            ImageShape { channels: groups * filters, size: axes[3 - rank..].iter().map(|axis| axis.output).collect() };
        checked_product("one output image", &layout.shape(1, output.channels, &output.size))?;

        // With one pixel, the layouts are the same memory.
        let layout = if input_size.iter().all(|&size| size == 1) { Layout::Nhwc } else { *layout };
        let taps: usize = kernel_size.iter().product();
        let (inner_stride, tap_stride) = if self.weight_layout == Layout::Nhwc { (1, inner) } else { (taps, 1) };
        let [filter_stride, channel_stride] =
            if self.transposed { [inner_stride, inner * taps] } else { [inner * taps, inner_stride] };
        let part = |part_axes: [Axis; 3], grid: Grid, part_taps: [Taps; 3]| {
            let problem = Problem { axes: part_axes, grid, groups: *groups, channels, filters, layout, input, isa };
            let strides = [outer * inner * taps, filter_stride, channel_stride];
            let offsets = Taps::offsets(part_taps, axes.map(|axis| axis.kernel), tap_stride)?;
            Ok((problem, Filters::new(weights, &self.weight_zero_points, packings, &problem, strides, offsets)))
        };
        let (parts, gaps) = if self.transposed {
            let parts = transposed::phases(&axes).map(|(axes, grid, taps)| part(axes, grid, taps));
            (parts.collect::<Result<_>>()?, Gaps::of(&axes, output.channels))
        } else {
            (vec![part(axes, Grid::dense(&axes), axes.map(|axis| Taps::all(axis.kernel)))?], None)
        };
        Ok(Checked {
            isa,
            input: ImageShape { channels: groups * channels, size: input_size.to_vec() },
            output,
            parts,
            gaps,
        })
    }

    fn checked_weights(&self) -> Result<&Weights> {
        let shape = &self.shape;
        ensure!(
            (3..=5).contains(&shape.len()),
            "the weight shape {shape:?} has rank {}: it needs two axes of channels and 1 to 3 spatial axes",
            shape.len()
        );
        ensure!(!shape.contains(&0), "the weight shape {shape:?} has an axis of size 0");
        let len = checked_product("a weight tensor", shape)?;
        let lost = || Error::TooLarge(format!("cannot allocate memory for a copy of the weights of shape {shape:?}"));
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
        self.weight_zero_points.iter().try_for_each(|&zero| check_zero_point("the weight", zero, weights.format()))
    }
}
