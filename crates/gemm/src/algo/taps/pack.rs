//! A matrix for each group, with a row for each channel and a column for each tap and filter.

use std::sync::Arc;

use bytemuck::Pod;
use conv_pack::{Format, Panels, Result};

use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

#[derive(Debug)]
pub struct TapWeights {
    pub matrices: PackedWeights,
    /// Whether leaving out a line of padding is the same as multiplying it by zero.
    pub finite: bool,
}

/// Integers lose their zero points in the copy, so that padding is 0.
pub fn word(problem: &Problem) -> Word {
    if problem.is_integer() { Word::Shorts } else { Word::Float }
}

impl TapWeights {
    pub fn of(part: &Part<'_>) -> Result<Arc<TapWeights>> {
        part.filters.packed(&[], || {
            let matrices = match part.problem.input {
                Format::U8 | Format::I8 => matrices(part, |weight| weight as i16)?,
                Format::F64 => matrices(part, |weight| weight)?,
                _ => matrices(part, |weight| weight as f32)?,
            };
            Ok(TapWeights { matrices, finite: part.filters.are_finite()? })
        })
    }
}

fn matrices<T: Pod>(Part { problem, filters }: &Part<'_>, narrow: fn(f64) -> T) -> Result<PackedWeights> {
    let columns = problem.taps() * problem.filters;
    let shape = Kernels::of(problem.cpu, word(problem)).shape(columns);
    let panels = Panels::from_rows(problem.groups, problem.channels, columns, shape, |group, channel| {
        move |column| narrow(filters.get(group, column % problem.filters, channel, column / problem.filters))
    })?;
    Ok(PackedWeights::new(problem.cpu, word(problem), panels))
}
