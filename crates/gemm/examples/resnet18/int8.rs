//! Static quantization: activations stay bytes from the first convolution to the last.

use anyhow::Result;
use conv_gemm::{Conv, Quantization, QuantizedWeights};

use crate::model::{Layer, Model, Role};
use crate::network::Network;

/// The quantization of the image and of each layer's output.
pub struct Ranges {
    image: Quantization,
    outputs: Vec<Quantization>,
}

impl Ranges {
    /// Finds them in an f32 pass. A deployed network would look at many images, once.
    pub fn observe(model: &Model, image: &[f32]) -> Result<Ranges> {
        let mut outputs = Vec::new();
        let mut network = Network::plan(model, |layer| Ok(layer.describe(&layer.weights)))?;
        network.logits(image, |value| value, |output, _| outputs.push(spanning(output)))?;
        Ok(Ranges { image: spanning(image)?, outputs: outputs.into_iter().collect::<Result<_>>()? })
    }

    pub fn quantize_image(&self, image: &[f32]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; image.len()];
        self.image.quantize(image, &mut bytes)?;
        Ok(bytes)
    }

    /// Gives the quantized form of each layer, when called with them in order.
    pub fn describer(&self) -> impl FnMut(&Layer) -> Result<Conv<u8>> {
        let (mut trunk, mut branch, mut index) = (self.image, self.image, 0);
        move |layer| {
            let output = self.outputs[index];
            index += 1;
            let input = if layer.role == Role::Second { branch } else { trunk };
            let weights = QuantizedWeights::for_bias(&layer.weights, &layer.bias, input.scale)?;
            let conv = layer
                .describe(&weights.values)
                .weight_scales(&weights.scales)
                .input_quantization(input)
                .requantize(output)
                .residual_quantization(trunk);
            // Max-pooling only picks among bytes, so the stem's quantization is the trunk's too.
            match layer.role {
                Role::First => branch = output,
                _ => trunk = output,
            }
            Ok(conv)
        }
    }

    /// The real value of a byte that the last layer wrote.
    pub fn feature(&self, byte: u8) -> f32 {
        let Quantization { scale, zero_point } = self.outputs[self.outputs.len() - 1];
        scale * (i32::from(byte) - zero_point) as f32
    }
}

fn spanning(values: &[f32]) -> Result<Quantization> {
    let (min, max) = values.iter().fold((0.0, 0.0), |(min, max), value| (value.min(min), value.max(max)));
    Ok(Quantization::from_range::<u8>(min, max)?)
}
