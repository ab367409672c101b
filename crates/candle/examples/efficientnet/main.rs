//! Classifies a photo with a pretrained EfficientNet-B0, and prints the five best ImageNet classes
//! as `index logit`. It also times the same network on candle-nn's modules.
//!
//! ```text
//! curl -L -o efficientnet.safetensors https://huggingface.co/timm/efficientnet_b0.ra_in1k/resolve/main/model.safetensors
//! cargo run --release -p conv-candle --example efficientnet -- efficientnet.safetensors photo.jpg
//! ```

mod network;
// A link to conv-gemm's example.
mod photo;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;

use network::{CANDLE_NN, CONV_CANDLE, Network};

/// timm scales the shorter side to 256 pixels for this model.
const SCALED_SIDE: f64 = 256.0;
const TIMED_RUNS: usize = 7;

fn main() -> Result<()> {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [weights, photo] = paths
        .try_into()
        .ok()
        .context("usage: efficientnet WEIGHTS.safetensors PHOTO")?;
    let pixels = photo::read(&photo, SCALED_SIDE)
        .with_context(|| format!("cannot read the photo {photo:?}"))?;
    let image = Tensor::from_vec(pixels, (1, photo::SIDE, photo::SIDE, 3), &Device::Cpu)?
        .permute((0, 3, 1, 2))?
        .contiguous()?;
    let read = || -> Result<_> {
        let tensors = VarBuilder::from_buffered_safetensors(
            std::fs::read(&weights)?,
            DType::F32,
            &Device::Cpu,
        )?;
        Ok([
            Network::new(CONV_CANDLE, &tensors)?,
            Network::new(CANDLE_NN, &tensors)?,
        ])
    };
    let networks =
        read().with_context(|| format!("cannot read EfficientNet-B0 from {weights:?}"))?;

    // From inside candle's pool, a layer starts at once instead of being handed over by a thread
    // that then sleeps.
    Device::Cpu.with_context(|| {
        let mut classes: Vec<_> = networks[0]
            .logits(&image)?
            .0
            .into_iter()
            .enumerate()
            .collect();
        classes.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (index, logit) in &classes[..5] {
            println!("{index} {logit:.4}");
        }
        compare(&networks, &image)
    })
}

fn compare(networks: &[Network; 2], image: &Tensor) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..TIMED_RUNS {
        for (network, times) in networks.iter().zip(&mut times) {
            let (start, (_, convolutions)) = (Instant::now(), network.logits(image)?);
            times.push((start.elapsed(), convolutions));
        }
    }
    for (name, mut times) in ["conv-candle", "candle-nn"].into_iter().zip(times) {
        times.sort();
        let (whole, convolutions) = times[TIMED_RUNS / 2];
        eprintln!(
            "{name}: {whole:.2?}, of which {convolutions:.2?} in convolutions (median of \
             {TIMED_RUNS} runs)"
        );
    }
    Ok(())
}
