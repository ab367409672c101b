//! A layer as the user described it. Stored layers have these fields, by name or in this order. The
//! fields that serde skips are stored apart, so that the others keep their places.

use conv_pack::{Isa, Layout, Padding, PaddingMode, PerAxis};

use super::algorithm::Algorithm;
use super::precision::Precision;
use super::quantization::Quantization;
use super::stage::OutputStage;
use super::weights::Weights;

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
    #[cfg_attr(feature = "serde", serde(skip))]
    pub reproducible: bool,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub padding_mode: PaddingMode,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub precision: Precision,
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
            reproducible: false,
            padding_mode: PaddingMode::Zeros,
            precision: Precision::Full,
        }
    }
}
