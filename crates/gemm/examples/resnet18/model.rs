//! ResNet-18, with the weights of timm or torchvision.

use anyhow::{Result, ensure};
use conv_net::{BatchNorm, Conv, Graph, Layer, Layout, Network, Tensor, Window};
use safetensors::{Dtype, SafeTensors};

pub const CLASSES: usize = 1000;

/// A file of weights, and what adds the user's options to each layer.
pub struct Weights<'a> {
    pub file: SafeTensors<'a>,
    pub configure: &'a dyn Fn(Conv) -> Conv,
}

impl Weights<'_> {
    pub fn network(&self) -> Result<Network> {
        let graph = Graph::new();
        let stem = self.conv_norm(graph.input(Layout::Nhwc), "", ["conv1", "bn1"], 2)?;
        let mut x = stem.relu().max_pool(Window::new(3).stride(2).padding(1));
        for stage in 1..=4 {
            x = self.block(
                x,
                &format!("layer{stage}.0."),
                if stage > 1 { 2 } else { 1 },
            )?;
            x = self.block(x, &format!("layer{stage}.1."), 1)?;
        }
        let classifier = Conv::new(&self.values("fc.weight")?, &[CLASSES, 512, 1])
            .bias(&self.values("fc.bias")?);
        graph.output(
            x.global_avg_pool()
                .flatten()
                .linear(Layer::named("fc", classifier)),
            Layout::Nhwc,
        );
        Ok(graph.build()?)
    }

    fn block<'g>(&self, x: Tensor<'g>, block: &str, stride: usize) -> Result<Tensor<'g>> {
        let y = self.conv_norm(x, block, ["conv1", "bn1"], stride)?.relu();
        let y = self.conv_norm(y, block, ["conv2", "bn2"], 1)?;
        let shortcut = if stride > 1 {
            self.conv_norm(x, block, ["downsample.0", "downsample.1"], stride)?
        } else {
            x
        };
        Ok((y + shortcut).relu())
    }

    fn conv_norm<'g>(
        &self,
        x: Tensor<'g>,
        block: &str,
        [conv, norm]: [&str; 2],
        stride: usize,
    ) -> Result<Tensor<'g>> {
        let name = format!("{block}{conv}.weight");
        let shape = self.file.tensor(&name)?.shape().to_vec();
        let conv = Conv::new(&self.values(&name)?, &shape)
            .stride(stride)
            .padding(shape.last().unwrap_or(&1) / 2);
        let [mean, variance, weight, bias] = ["running_mean", "running_var", "weight", "bias"]
            .map(|part| self.values(&format!("{block}{norm}.{part}")));
        let norm = BatchNorm {
            mean: &mean?,
            variance: &variance?,
            weight: &weight?,
            bias: &bias?,
            epsilon: 1e-5,
        };
        Ok(x.conv(Layer::named(name, (self.configure)(conv)))
            .batch_norm(norm))
    }

    fn values(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.file.tensor(name)?;
        ensure!(
            tensor.dtype() == Dtype::F32,
            "{name} is {:?}, but must be F32",
            tensor.dtype()
        );
        Ok(tensor
            .data()
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_le_bytes(bytes))
            .collect())
    }
}
