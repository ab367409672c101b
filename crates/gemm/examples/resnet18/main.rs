//! Classifies a photo with a pretrained ResNet-18, and prints the five best ImageNet classes as `index logit`.
//!
//! ```text
//! curl -L -o resnet18.safetensors https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors
//! cargo run --release -p conv-gemm --example resnet18 -- resnet18.safetensors photo.jpg
//! ```
//!
//! The library is used in `network.rs` and `int8.rs`. The other files read the weights and the photo.

mod int8;
mod model;
mod network;
mod photo;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use conv_gemm::{Algorithm, Conv, Element};

use model::{Layer, Model};
use network::Network;

const USAGE: &str = "usage: resnet18 WEIGHTS.safetensors PHOTO [--int8] [--strict] [--algo auto|gemm]";
/// timm scales the shorter side to 235 pixels for this model.
const SCALED_SIDE: f64 = 235.0;
const TIMED_RUNS: usize = 15;

#[derive(Default)]
struct Options {
    int8: bool,
    strict: bool,
    algorithm: Algorithm,
}

fn main() -> Result<()> {
    let ([weights, photo], options) = parse_arguments()?;
    let image = photo::read(&photo, SCALED_SIDE).with_context(|| format!("cannot read the photo {photo:?}"))?;
    let model = Model::read(&weights).with_context(|| format!("cannot read ResNet-18 from {weights:?}"))?;

    // From inside the pool, a layer starts at once instead of being handed over by a thread that then sleeps.
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    let logits = pool.install(|| {
        if options.int8 {
            let ranges = int8::Ranges::observe(&model, &image)?;
            let (bytes, restore) = (ranges.quantize_image(&image)?, |byte| ranges.feature(byte));
            classify(&model, &options, ranges.describer(), &bytes, restore)
        } else {
            classify(&model, &options, |layer| Ok(layer.describe(&layer.weights)), &image, |value| value)
        }
    })?;

    let mut classes: Vec<_> = logits.into_iter().enumerate().collect();
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (index, logit) in &classes[..5] {
        println!("{index} {logit:.4}");
    }
    Ok(())
}

/// Plans and times the network. `restore` gives the real value of one of the last convolution's outputs.
fn classify<T: Element + PartialOrd>(
    model: &Model,
    options: &Options,
    mut describe: impl FnMut(&Layer) -> Result<Conv<T>>,
    image: &[T],
    restore: impl Fn(T) -> f32,
) -> Result<Vec<f32>> {
    let start = Instant::now();
    let mut network = Network::plan(model, |layer| {
        let conv = describe(layer)?.algorithm(options.algorithm);
        Ok(if options.strict { conv.strict() } else { conv })
    })?;
    eprintln!("planning: {:.2?}", start.elapsed());

    // The first run also grows the workspace and warms the caches.
    let logits = network.logits(image, &restore, |_, _| ())?;
    let mut times = Vec::new();
    for _ in 0..TIMED_RUNS {
        let (start, mut convolutions) = (Instant::now(), Duration::ZERO);
        network.logits(image, &restore, |_, time| convolutions += time)?;
        times.push((start.elapsed(), convolutions));
    }
    times.sort();
    let ((whole, convolutions), threads) = (times[TIMED_RUNS / 2], rayon::current_num_threads());
    eprintln!("inference: {whole:.2?} (median of {TIMED_RUNS} runs on {threads} threads)");
    eprintln!("convolutions: {convolutions:.2?} ({:.0}%)", 100.0 * convolutions.div_duration_f64(whole));
    Ok(logits)
}

fn parse_arguments() -> Result<([PathBuf; 2], Options)> {
    let (mut paths, mut options) = (Vec::new(), Options::default());
    let mut arguments = std::env::args_os().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.to_str() {
            Some("--int8") => options.int8 = true,
            Some("--strict") => options.strict = true,
            Some("--algo") => options.algorithm = arguments.next().context(USAGE)?.to_string_lossy().parse()?,
            Some(flag) if flag.starts_with('-') => bail!("unknown flag {flag}\n{USAGE}"),
            _ => paths.push(argument.into()),
        }
    }
    Ok((paths.try_into().ok().context(USAGE)?, options))
}
