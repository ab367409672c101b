//! A matrix for each group, with a row for each channel and a column for each tap and filter.

use std::iter;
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
    /// In a ragged problem of floats, a word for each column: all ones, or zero for a gap, whose
    /// product with an infinity would be a NaN. A vector of zeros follows.
    pub masks: Option<Vec<u8>>,
}

/// Integers lose their zero points in the copy, so that padding is 0.
pub fn word(problem: &Problem) -> Word {
    if problem.is_integer() {
        Word::Shorts
    } else {
        Word::Float
    }
}

impl TapWeights {
    pub fn of(part: &Part<'_>) -> Result<Arc<TapWeights>> {
        part.filters.packed(&[], || {
            let matrices = match part.problem.input {
                Format::U8 | Format::I8 => matrices(part, |weight| weight as i16)?,
                Format::F64 => matrices(part, |weight| weight)?,
                _ => matrices(part, |weight| weight as f32)?,
            };
            Ok(TapWeights {
                matrices,
                finite: part.filters.are_finite()?,
                masks: masks(&part.problem),
            })
        })
    }
}

fn matrices<T: Pod>(
    Part { problem, filters }: &Part<'_>,
    narrow: fn(f64) -> T,
) -> Result<PackedWeights> {
    let columns = problem.taps() * problem.filters;
    let is_ragged = problem.is_ragged();
    let shape = Kernels::of(problem.cpu, word(problem)).shape(columns);
    let panels = Panels::from_rows(
        problem.groups,
        problem.channels,
        columns,
        shape,
        |group, channel| {
            move |column| {
                let filter = column % problem.filters;
                let tap = column / problem.filters;
                let is_gap = is_ragged && !problem.has_tap(filter, tap);
                narrow(if is_gap {
                    0.0
                } else {
                    filters.get(group, filter, channel, tap)
                })
            }
        },
    )?;
    Ok(PackedWeights::new(problem.cpu, word(problem), panels))
}

fn masks(problem: &Problem) -> Option<Vec<u8>> {
    let mask = |column| {
        let tap = column / problem.filters;
        let is_there = tap < problem.taps() && problem.has_tap(column % problem.filters, tap);
        iter::repeat_n(if is_there { u8::MAX } else { 0 }, problem.cpu.word_bytes)
    };
    let columns = 0..problem.taps() * problem.filters + problem.cpu.lanes;
    (problem.is_ragged() && !problem.is_integer()).then(|| columns.flat_map(mask).collect())
}
