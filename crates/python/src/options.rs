//! Makes a layer of the options that Python has checked and converted.

use conv_gemm::{Activation, Byte, Conv, Padding, Quantization, Weight, bf16, f16};
use numpy::{
    PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::plan::{AnyConv, Number};

// NumPy's letters for the types of an input. NumPy lacks bfloat16, so the letter of uint16 stands
// for it.
const FLOAT64: char = 'd';
const FLOAT16: char = 'e';
const BFLOAT16: char = 'H';
const INT8: char = 'b';

#[derive(FromPyObject)]
enum Bias<'py> {
    Real(PyReadonlyArrayDyn<'py, f32>),
    Double(PyReadonlyArrayDyn<'py, f64>),
    Integer(PyReadonlyArrayDyn<'py, i32>),
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options<'py> {
    bias: Option<Bias<'py>>,
    stride: Vec<usize>,
    /// `None` stands for "same".
    padding: Option<Vec<usize>>,
    dilation: Vec<usize>,
    groups: usize,
    padding_mode: String,
    transposed: bool,
    output_padding: Vec<usize>,
    activation: Option<String>,
    #[pyo3(default)]
    slopes: Option<Vec<f64>>,
    clamp: [f64; 2],
    residual_last: bool,
    layout: String,
    algorithm: String,
    #[pyo3(default)]
    precision: Option<String>,
    strict: bool,
    reproducible: bool,
    expected_batch: usize,
    integers: Option<Integers>,
    /// Whether bfloat16 gives float32.
    #[pyo3(default)]
    full_output: bool,
}

/// The quantization of each tensor, as Python passes it: a pair of the scale and the zero point.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Integers {
    input: (Option<f32>, i32),
    weight: (Vec<f32>, Vec<i32>),
    output: Option<(f32, i32)>,
    residual: Option<(f32, i32)>,
}

fn conv<W: Weight + numpy::Element>(
    weight: &Bound<'_, PyUntypedArray>,
) -> PyResult<Conv<W::Input, W::Output>> {
    Ok(Conv::new(
        weight.cast::<PyArrayDyn<W>>()?.try_readonly()?.as_slice()?,
        weight.shape(),
    ))
}

impl Options<'_> {
    pub fn layer(
        &self,
        input_type: char,
        weight: &Bound<'_, PyUntypedArray>,
    ) -> PyResult<Box<dyn AnyConv>> {
        let Some(integers) = &self.integers else {
            return match input_type {
                FLOAT64 => self.double(weight),
                FLOAT16 => self.finish(conv::<f32>(weight)?.activations::<f16>()),
                BFLOAT16 if self.full_output => {
                    self.finish(conv::<f32>(weight)?.activations::<bf16>().full_output())
                }
                BFLOAT16 => self.finish(conv::<f32>(weight)?.activations::<bf16>()),
                _ => self.finish(conv::<f32>(weight)?),
            };
        };
        let conv = conv::<i8>(weight).or_else(|_| conv::<u8>(weight))?;
        if input_type == INT8 {
            self.quantized(conv.signed_input(), integers)
        } else {
            self.quantized(conv, integers)
        }
    }

    fn double(&self, weight: &Bound<'_, PyUntypedArray>) -> PyResult<Box<dyn AnyConv>> {
        let conv = Conv::from_f64(
            weight
                .cast::<PyArrayDyn<f64>>()?
                .try_readonly()?
                .as_slice()?,
            weight.shape(),
        );
        let mut conv = self
            .configure(conv)?
            .clamp_f64(self.clamp[0], self.clamp[1]);
        if let Some(Bias::Double(bias)) = &self.bias {
            conv = conv.bias_f64(bias.as_slice()?);
        }
        if let Some(text) = &self.activation {
            let activation: Activation = text.parse().map_err(exception)?;
            // The value is read again with all its digits. A default one shows only in the
            // activation's own text.
            let value_in = |text: &str| text.split_once(':')?.1.parse().ok();
            if let Some(value) = value_in(text).or_else(|| value_in(&activation.to_string())) {
                conv = conv.activation_f64(activation, value);
            }
        }
        Ok(Box::new(conv))
    }

    fn quantized<X: Byte + Number>(
        &self,
        conv: Conv<X, i32>,
        integers: &Integers,
    ) -> PyResult<Box<dyn AnyConv>> {
        let (scale, zero_point) = integers.input;
        let (scales, zero_points) = &integers.weight;
        let conv = conv.input_quantization(Quantization::new(scale.unwrap_or(1.0), zero_point));
        let mut conv = conv.weight_scales(scales).weight_zero_points(zero_points);
        if let Some(Bias::Integer(bias)) = &self.bias {
            conv = conv.integer_bias(bias.as_slice()?);
        }
        let quantization = |(scale, zero_point)| Quantization::new(scale, zero_point);
        match integers.output.map(quantization) {
            Some(output) => {
                let residual = integers.residual.map_or(output, quantization);
                self.finish(conv.requantize(output).residual_quantization(residual))
            }
            None if scale.is_some() => self.finish(conv.dequantize()),
            None => self.finish(conv),
        }
    }

    fn finish<X: Number, Y: Number>(&self, conv: Conv<X, Y>) -> PyResult<Box<dyn AnyConv>> {
        Ok(Box::new(self.configure(conv)?))
    }

    fn configure<X: Number, Y: Number>(&self, conv: Conv<X, Y>) -> PyResult<Conv<X, Y>> {
        let mut conv = conv
            .stride(&self.stride[..])
            .padding(
                self.padding
                    .clone()
                    .map_or(Padding::SameUpper, Padding::from),
            )
            .dilation(&self.dilation[..])
            .groups(self.groups)
            .padding_mode(self.padding_mode.parse().map_err(exception)?)
            .output_padding(&self.output_padding[..])
            .clamp(self.clamp[0] as f32, self.clamp[1] as f32)
            .layout(self.layout.parse().map_err(exception)?)
            .algorithm(self.algorithm.parse().map_err(exception)?)
            .expected_batch(self.expected_batch);
        if let Some(precision) = &self.precision {
            conv = conv.precision(precision.parse().map_err(exception)?);
        }
        if let Some(Bias::Real(bias)) = &self.bias {
            conv = conv.bias(bias.as_slice()?);
        }
        if let Some(activation) = &self.activation {
            conv = conv.activation(activation.parse().map_err(exception)?);
        }
        if let Some(slopes) = &self.slopes {
            conv = conv.prelu(slopes);
        }
        if self.transposed {
            conv = conv.transposed();
        }
        if self.residual_last {
            conv = conv.residual_last();
        }
        if self.strict {
            conv = conv.strict();
        }
        if self.reproducible {
            conv = conv.reproducible();
        }
        Ok(conv)
    }
}
