//! Plans the network and runs it, on `f32` or on bytes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use conv_gemm::{Conv, Element, Layout, Plan, Run, Weight, Workspace};
use rayon::prelude::*;

use crate::model::{CLASSES, FEATURES, Layer, Model, Role};

impl Layer {
    /// This layer with `weights` of any type.
    pub fn describe<W: Weight>(&self, weights: &[W]) -> Conv<W::Input, W::Output> {
        let conv = Conv::new(weights, &self.shape)
            .stride(self.stride)
            .padding(self.shape[2] / 2)
            .bias(&self.bias)
            .layout(Layout::Nhwc);
        if self.role == Role::Shortcut { conv } else { conv.relu() }
    }
}

pub struct Network<T> {
    layers: Vec<(Role, Plan<T>)>,
    classifier: Plan,
    workspace: Workspace,
    /// What passes from block to block.
    trunk: Vec<T>,
    /// What passes between the two convolutions of a block.
    branch: Vec<T>,
    /// The shortcut's output, which becomes the trunk.
    spare: Vec<T>,
}

impl<T: Element + PartialOrd> Network<T> {
    pub fn plan(model: &Model, mut describe: impl FnMut(&Layer) -> Result<Conv<T>>) -> Result<Self> {
        let (mut layers, mut largest) = (Vec::new(), 0);
        for layer in &model.layers {
            let plan =
                describe(layer)?.plan(&[layer.side; 2]).with_context(|| format!("cannot plan {}", layer.name))?;
            largest = plan.output_len().max(largest);
            layers.push((layer.role, plan));
        }
        // A fully connected layer is a convolution of one pixel.
        let classifier = Conv::new(&model.class_weights, &[CLASSES, FEATURES, 1]).bias(&model.class_bias).plan(&[1])?;
        let [trunk, branch, spare] = std::array::from_fn(|_| vec![T::zeroed(); largest]);
        Ok(Network { layers, classifier, workspace: Workspace::new(), trunk, branch, spare })
    }

    /// Classifies one image. `observe` sees each convolution's output and how long it took.
    pub fn logits(
        &mut self,
        image: &[T],
        restore: impl Fn(T) -> f32,
        mut observe: impl FnMut(&[T], Duration),
    ) -> Result<Vec<f32>> {
        let Network { layers, classifier, workspace, trunk, branch, spare } = self;
        let mut trunk_len = 0;
        for (role, plan) in layers {
            let (input, output) = match role {
                Role::Stem => (image, &mut *branch),
                Role::First => (&trunk[..], &mut *branch),
                Role::Shortcut => (&trunk[..], &mut *spare),
                Role::Second => (&branch[..], &mut *trunk),
            };
            let output = &mut output[..plan.output_len()];
            let run = Run::new(&input[..plan.input_len()], output);
            let start = Instant::now();
            // A block ends in `trunk = relu(trunk + conv(branch))`, in one pass.
            plan.run_with(if *role == Role::Second { run.accumulate() } else { run }, workspace)?;
            observe(output, start.elapsed());

            match role {
                Role::Stem => max_pool(&branch[..plan.output_len()], plan.output_size()[0], trunk),
                Role::First => (),
                Role::Shortcut => std::mem::swap(trunk, spare),
                Role::Second => trunk_len = plan.output_len(),
            }
        }
        let mut logits = vec![0.0; CLASSES];
        classifier.run_into(&average_pool(&trunk[..trunk_len], restore), &mut logits, workspace)?;
        Ok(logits)
    }
}

/// The greatest of 3x3 pixels, at stride 2 with a pad of 1, of a square image whose `side` is even.
fn max_pool<T: Element + PartialOrd>(input: &[T], side: usize, output: &mut [T]) {
    let channels = input.len() / (side * side);
    let pixel = |y: usize, x: usize| &input[(y * side + x) * channels..][..channels];
    let window = |centre: usize| centre.saturating_sub(1)..centre + 2;
    output[..input.len() / 4].par_chunks_mut(side / 2 * channels).enumerate().for_each(|(row, output)| {
        for (column, greatest) in output.chunks_mut(channels).enumerate() {
            greatest.copy_from_slice(pixel(2 * row, 2 * column));
            for y in window(2 * row) {
                for x in window(2 * column) {
                    greatest.iter_mut().zip(pixel(y, x)).for_each(|(a, &b)| *a = if b > *a { b } else { *a });
                }
            }
        }
    });
}

fn average_pool<T: Copy>(input: &[T], restore: impl Fn(T) -> f32) -> [f32; FEATURES] {
    let mut sums = [0.0; FEATURES];
    for pixel in input.chunks(FEATURES) {
        sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += restore(value));
    }
    sums.map(|sum| sum / (input.len() / FEATURES) as f32)
}
