//! Classifies a photo with a pretrained ResNet-18, and prints the five best ImageNet classes as
//! `index logit`.
//!
//! ```text
//! curl -L -o resnet18.safetensors https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors
//! cargo run --release -p conv-gemm --example resnet18 -- resnet18.safetensors photo.jpg
//! ```
//!
//! `model.rs` describes the network, and `photo.rs` reads the photo.

mod model;
mod photo;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use conv_gemm::Algorithm;
use conv_net::{Conv, Input, Tolerance, Workspace};
use safetensors::SafeTensors;

const USAGE: &str =
    "usage: resnet18 WEIGHTS.safetensors PHOTO [--int8] [--strict] [--algo auto|gemm]";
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
    let image = photo::read(&photo, SCALED_SIDE)
        .with_context(|| format!("cannot read the photo {photo:?}"))?;
    let configure =
        |conv: Conv| if options.strict { conv.strict() } else { conv }.algorithm(options.algorithm);
    let read = || {
        model::Weights {
            file: SafeTensors::deserialize(&std::fs::read(&weights)?)?,
            configure: &configure,
        }
        .network()
    };
    let mut network = read().with_context(|| format!("cannot read ResNet-18 from {weights:?}"))?;
    let shape = [1, photo::SIDE, photo::SIDE, 3];
    let mut workspace = Workspace::new();
    if options.int8 {
        // A deployed network would be calibrated once, on a few dozen photos.
        network = network.calibrate(
            &[&[Input::new(&image, &shape)]],
            &Tolerance::default(),
            &mut workspace,
        )?;
    }
    let start = Instant::now();
    let plan = network.plan(&[&shape])?;
    eprintln!("planning: {:.2?}", start.elapsed());

    let mut logits = vec![0.0; model::CLASSES];
    let mut times = Vec::new();
    for _ in 0..TIMED_RUNS {
        let start = Instant::now();
        let steps = plan.profile(&[&image], &mut [&mut logits], &mut workspace)?;
        times.push((
            start.elapsed(),
            steps
                .iter()
                .filter(|step| step.is_layer)
                .map(|step| step.time)
                .sum::<Duration>(),
        ));
    }
    times.sort();
    let (whole, convolutions) = times[TIMED_RUNS / 2];
    eprintln!(
        "inference: {whole:.2?} (median of {TIMED_RUNS} runs on {} threads)",
        rayon::current_num_threads()
    );
    eprintln!(
        "convolutions: {convolutions:.2?} ({:.0}%)",
        100.0 * convolutions.div_duration_f64(whole)
    );

    let mut classes: Vec<_> = logits.into_iter().enumerate().collect();
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (index, logit) in &classes[..5] {
        println!("{index} {logit:.4}");
    }
    Ok(())
}

fn parse_arguments() -> Result<([PathBuf; 2], Options)> {
    let mut paths = Vec::new();
    let mut options = Options::default();
    let mut arguments = std::env::args_os().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.to_str() {
            Some("--int8") => options.int8 = true,
            Some("--strict") => options.strict = true,
            Some("--algo") => {
                options.algorithm = arguments.next().context(USAGE)?.to_string_lossy().parse()?
            }
            Some(flag) if flag.starts_with('-') => bail!("unknown flag {flag}\n{USAGE}"),
            _ => paths.push(argument.into()),
        }
    }
    Ok((paths.try_into().ok().context(USAGE)?, options))
}
