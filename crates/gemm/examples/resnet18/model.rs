//! Reads the weights of timm's and torchvision's ResNet-18, and folds each batch norm into its convolution.

use std::path::Path;

use anyhow::{Result, ensure};
use safetensors::{Dtype, SafeTensors};

use crate::photo::SIDE;

pub const FEATURES: usize = 512;
pub const CLASSES: usize = 1000;
const NORM_EPSILON: f32 = 1e-5;

/// After the stem come eight blocks, each `relu(second(first(x)) + x)`. Where a block changes the shape, a shortcut
/// brings `x` to it.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Stem,
    First,
    Shortcut,
    Second,
}

pub struct Layer {
    pub name: String,
    pub role: Role,
    /// The height and width of the input.
    pub side: usize,
    pub stride: usize,
    pub shape: [usize; 4],
    pub weights: Vec<f32>,
    pub bias: Vec<f32>,
}

pub struct Model {
    /// In the order that they run.
    pub layers: Vec<Layer>,
    pub class_weights: Vec<f32>,
    pub class_bias: Vec<f32>,
}

impl Model {
    pub fn read(path: &Path) -> Result<Model> {
        let bytes = std::fs::read(path)?;
        let file = SafeTensors::deserialize(&bytes)?;
        let mut layers = vec![read_layer(&file, "", Role::Stem, SIDE, 2, [64, 3, 7, 7])?];
        let (mut channels, mut side) = (64, SIDE / 4);
        for (index, filters) in [64, 64, 128, 128, 256, 256, 512, 512].into_iter().enumerate() {
            let (block, stride) = (format!("layer{}.{}.", index / 2 + 1, index % 2), filters / channels);
            layers.push(read_layer(&file, &block, Role::First, side, stride, [filters, channels, 3, 3])?);
            if stride > 1 {
                layers.push(read_layer(&file, &block, Role::Shortcut, side, stride, [filters, channels, 1, 1])?);
            }
            (channels, side) = (filters, side / stride);
            layers.push(read_layer(&file, &block, Role::Second, side, 1, [filters, filters, 3, 3])?);
        }
        let class_weights = read_tensor(&file, "fc.weight", &[CLASSES, FEATURES])?;
        Ok(Model { layers, class_weights, class_bias: read_tensor(&file, "fc.bias", &[CLASSES])? })
    }
}

fn read_layer(
    file: &SafeTensors,
    block: &str,
    role: Role,
    side: usize,
    stride: usize,
    shape: [usize; 4],
) -> Result<Layer> {
    let (conv, norm) = match role {
        Role::Stem | Role::First => ("conv1", "bn1"),
        Role::Shortcut => ("downsample.0", "downsample.1"),
        Role::Second => ("conv2", "bn2"),
    };
    let name = format!("{block}{conv}");
    let mut weights = read_tensor(file, &format!("{name}.weight"), &shape)?;
    let read_norm = |part| read_tensor(file, &format!("{block}{norm}.{part}"), &shape[..1]);
    let (gain, mut bias) = (read_norm("weight")?, read_norm("bias")?);
    let (mean, variance) = (read_norm("running_mean")?, read_norm("running_var")?);
    for (k, filter) in weights.chunks_mut(shape[1..].iter().product()).enumerate() {
        let factor = gain[k] / (variance[k] + NORM_EPSILON).sqrt();
        filter.iter_mut().for_each(|weight| *weight *= factor);
        bias[k] -= mean[k] * factor;
    }
    Ok(Layer { name, role, side, stride, shape, weights, bias })
}

fn read_tensor(file: &SafeTensors, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
    let tensor = file.tensor(name)?;
    let (dtype, found) = (tensor.dtype(), tensor.shape());
    ensure!(dtype == Dtype::F32 && found == shape, "{name} is {dtype:?} {found:?}, but must be F32 {shape:?}");
    Ok(tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}
