//! Parses the values of flags, for all modes.

use anyhow::{Context, Result, ensure};
use conv_gemm::Isa;

fn up_to(most: usize, text: &str) -> Result<usize> {
    text.parse()
        .ok()
        .filter(|value| (1..=most).contains(value))
        .with_context(|| format!("expected 1 to {most}"))
}

/// Sizes end where those of a suite file do.
pub fn count(text: &str) -> Result<usize> {
    up_to(i32::MAX as usize, text)
}

pub fn workers(text: &str) -> Result<usize> {
    up_to(1024, text)
}

pub fn isa(text: &str) -> Result<String> {
    Ok(if text == "auto" {
        text.to_owned()
    } else {
        text.parse::<Isa>()?.require()?.isa().to_string()
    })
}

pub fn seconds(text: &str) -> Result<f64> {
    let seconds = text.parse()?;
    ensure!(
        seconds > 0.0 && seconds <= 3600.0,
        "expected more than 0 and at most 3600"
    );
    Ok(seconds)
}

pub fn product(text: &str) -> Result<[usize; 3]> {
    let sizes: Vec<_> = text.split('x').map(count).collect::<Result<_>>()?;
    sizes
        .try_into()
        .ok()
        .context("expected three sizes, such as 3136x64x576")
}
