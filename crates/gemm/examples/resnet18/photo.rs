//! Turns a PNG or JPEG file into the network's input.

use std::path::Path;

use anyhow::{Context, Result};
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};

pub const SIDE: usize = 224;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// `SIDE x SIDE x 3` normalized values: the middle of the photo, once its shorter side has
/// `scaled_side` pixels.
pub fn read(path: &Path, scaled_side: f64) -> Result<Vec<f32>> {
    let mut decoder = ImageReader::open(path)?
        .with_guessed_format()?
        .into_decoder()?;
    let (width, height) = decoder.dimensions();
    // A damaged header must not take all memory.
    Limits::default()
        .reserve(decoder.total_bytes())
        .with_context(|| format!("it has {width}x{height} pixels"))?;
    let orientation = decoder.orientation()?;
    let mut photo = DynamicImage::from_decoder(decoder)?;
    photo.apply_orientation(orientation);

    let normalize = |(index, &byte): (usize, &u8)| {
        (f32::from(byte) / 255.0 - MEAN[index % 3]) / DEVIATION[index % 3]
    };
    Ok(fit(photo.into_rgb8(), scaled_side)
        .iter()
        .enumerate()
        .map(normalize)
        .collect())
}

/// Crops before it scales, so that a long thin photo does not grow huge on the way.
fn fit(photo: RgbImage, scaled_side: f64) -> RgbImage {
    let ((width, height), side) = (photo.dimensions(), SIDE as u32);
    if (width, height) == (side, side) {
        return photo;
    }
    let kept = (f64::from(width.min(height)) * f64::from(side) / scaled_side).round() as u32;
    let middle = imageops::crop_imm(&photo, (width - kept) / 2, (height - kept) / 2, kept, kept);
    imageops::resize(&*middle, side, side, FilterType::CatmullRom)
}
