//! Blurs a photo as a lens out of focus does, with a large disc that cannot be split into two 1-D
//! filters.
//!
//! ```text
//! cargo run --release -p conv-gemm --example lens_blur -- photo.jpg blurred.png 15
//! ```

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use conv_gemm::{Conv, Padding};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};

/// Light adds up in linear values, which a file holds raised to about 1 / 2.2.
const GAMMA: f32 = 2.2;
const MAX_RADIUS: usize = 100;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [input, output, radius] = &arguments[..] else {
        bail!("usage: lens_blur PHOTO OUTPUT.png RADIUS")
    };
    let radius: usize = radius
        .parse()
        .with_context(|| format!("the radius {radius:?} is not a number of pixels"))?;
    ensure!(
        radius <= MAX_RADIUS,
        "the radius {radius} is over {MAX_RADIUS}"
    );
    let mut photo = read(input).with_context(|| format!("cannot read {input}"))?;
    let size = [photo.height() as usize, photo.width() as usize];
    let pixels = size[0] * size[1];
    let side = 2 * radius + 1;

    // A batch of four grey images: red, green, blue, and ones. The last tells how much of the disc
    // falls on the photo, and dividing by it keeps the borders from darkening.
    let mut planes = vec![1.0; 4 * pixels];
    for (index, &byte) in photo.iter().enumerate() {
        planes[index % 3 * pixels + index / 3] = (f32::from(byte) / 255.0).powf(GAMMA);
    }

    let plan = Conv::new(&disc(radius), &[1, 1, side, side])
        .padding(Padding::SameUpper)
        .expected_batch(4)
        .plan(&size)?;
    let start = Instant::now();
    let blurred = plan.run(&planes)?;
    eprintln!(
        "{side}x{side} on {}x{} with {}: {:.2?}",
        size[1],
        size[0],
        plan.name(),
        start.elapsed()
    );

    let (colours, coverage) = blurred.split_at(3 * pixels);
    for (index, byte) in photo.iter_mut().enumerate() {
        let light = colours[index % 3 * pixels + index / 3] / coverage[index / 3];
        *byte = (255.0 * light.max(0.0).powf(1.0 / GAMMA)).round() as u8;
    }
    photo
        .save(output)
        .with_context(|| format!("cannot write {output}"))
}

/// 1 inside, 0 outside, and a soft edge of one pixel.
fn disc(radius: usize) -> Vec<f32> {
    let offsets = || (0..=2 * radius).map(|position| position.abs_diff(radius) as f32);
    offsets()
        .flat_map(|y| offsets().map(move |x| (radius as f32 + 0.5 - x.hypot(y)).clamp(0.0, 1.0)))
        .collect()
}

/// Upright, as a viewer shows it.
fn read(path: &str) -> Result<RgbImage> {
    let mut decoder = ImageReader::open(path)?
        .with_guessed_format()?
        .into_decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut photo = DynamicImage::from_decoder(decoder)?;
    photo.apply_orientation(orientation);
    Ok(photo.into_rgb8())
}
