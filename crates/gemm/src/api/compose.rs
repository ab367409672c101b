//! For code that puts layers together: a layer's shape, and the layer with a neighbouring operator
//! folded in.

use conv_pack::{Element, PaddingMode, Result};

use super::conv::Conv;
use crate::layer::outline::Outline;
use crate::layer::quantization::Quantization;

impl<X: Element, Y: Element> Conv<X, Y> {
    /// The layer's channels, axes and finishing steps.
    ///
    /// # Errors
    /// The weights do not fit their shape or the groups.
    pub fn outline(&self) -> Result<Outline> {
        self.layer.outline()
    }

    /// The spatial size of the output, without the work of a [`plan`](Self::plan).
    ///
    /// # Errors
    /// The layer's shape or options are wrong, or do not fit an input of this size.
    pub fn output_size(&self, input_size: &[usize]) -> Result<Vec<usize>> {
        self.layer.output_size(input_size)
    }

    /// The layer that pads its input by `pads` first, if one layer can do both. `pads` lists the
    /// beginnings of all axes, and then their ends.
    pub fn after_padding(&self, pads: &[usize], mode: PaddingMode) -> Option<Self> {
        self.layer.after_padding(pads, mode).map(Conv::of)
    }

    /// The transposed layer that gives what this one does after each input pixel has been repeated
    /// so many times along each axis, as in a nearest resize. It takes fewer products. `None`
    /// unless this is a dense layer of floats, without stride or dilation, and with pads of zeros
    /// that are shorter than its filter.
    pub fn after_repeating(&self, times: &[usize]) -> Option<Self> {
        self.layer.after_repeating(times).map(Conv::of)
    }

    /// Whether [`after_repeating`](Self::after_repeating) gives a layer. This does not read the
    /// weights.
    pub fn can_repeat(&self) -> bool {
        self.layer.transposed_pads().is_some()
    }

    /// The layer of floats that multiplies each input channel by a factor first.
    ///
    /// # Errors
    /// The layer is not of floats, its shape is wrong, or there is not one factor for each input
    /// channel.
    pub fn after_scaling(&self, factors: &[f64]) -> Result<Self> {
        self.layer.after_scaling(factors).map(Conv::of)
    }

    /// The layer of floats whose sums, with their bias, become `sum * scale + shift`, as under a
    /// batch norm. That is before the residual, the activation and the clamp.
    ///
    /// ```
    /// let conv = conv_gemm::Conv::new(&[2.0_f32], &[1, 1, 1])
    ///     .bias(&[1.0])
    ///     .then_scaling(&[10.0], &[0.5])?;
    /// assert_eq!(conv.plan(&[1])?.run(&[3.0])?, [70.5]);
    /// # Ok::<(), conv_gemm::Error>(())
    /// ```
    ///
    /// # Errors
    /// The layer is not of floats, its shape is wrong, or a list does not have one number for each
    /// output channel.
    pub fn then_scaling(&self, scale: &[f64], shift: &[f64]) -> Result<Self> {
        self.layer.then_scaling(scale, shift).map(Conv::of)
    }
}

impl Conv<f32> {
    /// How much an error in each input channel matters: the Euclidean norm of the weights that read
    /// it, once each filter has been scaled to a norm of 1.
    ///
    /// # Errors
    /// The weights do not fit their shape or the groups.
    pub fn input_gains(&self) -> Result<Vec<f32>> {
        self.layer.input_gains()
    }

    /// The layer with 8-bit weights, for inputs of this quantization. Each filter gets a scale as
    /// in [`QuantizedWeights::for_bias`](crate::QuantizedWeights::for_bias), in a transposed layer
    /// too.
    ///
    /// `input_means` has the usual real value of each input channel, or zeros. The bias cancels
    /// what the rounding of the weights adds to the sums of such an input.
    ///
    /// # Errors
    /// A weight is not finite, the scale is not valid, or there is not one mean for each input
    /// channel.
    pub fn quantized(&self, input: Quantization, input_means: &[f32]) -> Result<Conv<u8, i32>> {
        self.layer.quantized(input, input_means).map(Conv::of)
    }
}
