//! Turns a PNG or JPEG file into the network's input.

use std::path::Path;

use anyhow::{Context, Result};
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};

pub const SIDE: usize = 224;
/// timm scales the shorter side to 235 pixels for this model, and keeps the middle 224.
const KEPT: f64 = 224.0 / 235.0;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// `SIDE x SIDE x 3` normalized values.
pub fn read(path: &Path) -> Result<Vec<f32>> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let (width, height) = decoder.dimensions();
    // A damaged header must not take all memory.
    Limits::default().reserve(decoder.total_bytes()).with_context(|| format!("it has {width}x{height} pixels"))?;
    let orientation = decoder.orientation()?;
    let mut photo = DynamicImage::from_decoder(decoder)?;
    photo.apply_orientation(orientation);

    let normalize = |(index, &byte): (usize, &u8)| (f32::from(byte) / 255.0 - MEAN[index % 3]) / DEVIATION[index % 3];
    Ok(fit(photo.into_rgb8()).iter().enumerate().map(normalize).collect())
}

/// Crops before it scales, so that a long thin photo does not grow huge on the way.
fn fit(photo: RgbImage) -> RgbImage {
    let ((width, height), side) = (photo.dimensions(), SIDE as u32);
    if (width, height) == (side, side) {
        return photo;
    }
    let kept = (f64::from(width.min(height)) * KEPT).round() as u32;
    let middle = imageops::crop_imm(&photo, (width - kept) / 2, (height - kept) / 2, kept, kept);
    imageops::resize(&*middle, side, side, FilterType::CatmullRom)
}
