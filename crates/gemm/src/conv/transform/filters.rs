//! Transforms the weights, in f64, into a packed matrix for each position of a tile.

use bytemuck::Pod;
use conv_pack::{Panels, Result};
use rayon::prelude::*;

use crate::conv::Problem;
use crate::conv::filters::Filters;
use crate::kernel::{Kernels, Operands};
use crate::product::Product;

/// The real and imaginary part of a factor.
pub type Factor = [f64; 2];

/// For each position along an axis, the factor of each tap.
pub type Basis = Vec<Vec<Factor>>;

/// A type that transformed weights are stored in.
pub trait Stored: Pod + Send {
    const OPERANDS: Operands;

    fn from_f64(value: f64) -> Self;
}

impl Stored for f32 {
    const OPERANDS: Operands = Operands::Floats;

    fn from_f64(value: f64) -> f32 {
        value as f32
    }
}

impl Stored for i16 {
    const OPERANDS: Operands = Operands::Shorts;

    /// Whole factors and weights give whole values.
    fn from_f64(value: f64) -> i16 {
        value as i16
    }
}

/// The matrices go by group, then column, then row of the tile. Their depth goes over the filter's depth, then the
/// real and imaginary part if `COMPLEX`, then the channels, rounded up to words.
pub fn transformed<T: Stored, const COMPLEX: bool>(
    problem: &Problem,
    filters: &Filters<'_>,
    [down, across]: [Basis; 2],
) -> Result<Product> {
    let ([planes, height, width], channels) = (problem.axes.map(|axis| axis.kernel), problem.channels);
    let (parts, per_word) = (1 + usize::from(COMPLEX), 4 / size_of::<T>());
    let words = channels.div_ceil(per_word);
    let shape = Kernels::of(problem.isa, T::OPERANDS).shape(problem.filters);
    let mut panels = Panels::<T>::zeros(
        problem.groups * across.len() * down.len(),
        planes * parts * words * per_word,
        problem.filters,
        shape,
    )?;
    let (matrix_len, depth) = (panels.offset(1, 0), panels.depth());
    let widths: Vec<usize> =
        (0..problem.filters).step_by(shape.width()).map(|column| panels.width_at(column)).collect();

    panels.as_mut_slice().par_chunks_mut(down.len() * matrix_len).enumerate().for_each(|(index, matrices)| {
        let (group, across) = (index / across.len(), &across[index % across.len()]);
        let (mut weights, mut rows, mut sum) = ([0.0; WIDEST], vec![[[0.0; WIDEST]; 2]; height], [[0.0; WIDEST]; 2]);
        for (first, &stored) in (0..).step_by(shape.width()).zip(&widths) {
            let count = stored.min(problem.filters - first);
            for (plane, channel) in (0..planes).flat_map(|plane| (0..channels).map(move |channel| (plane, channel))) {
                for (y, row) in rows.iter_mut().enumerate() {
                    row.iter_mut().for_each(|part| part[..count].fill(0.0));
                    for (x, factor) in across.iter().enumerate().filter(|(_, factor)| **factor != [0.0; 2]) {
                        let tap = (plane * height + y) * width + x;
                        (0..count).for_each(|column| {
                            weights[column] = filters.get(group, first + column, channel, tap).into()
                        });
                        (0..parts).for_each(|part| add_scaled(&mut row[part][..count], factor[part], &weights));
                    }
                }
                for (matrix, down) in matrices.chunks_mut(matrix_len).zip(&down) {
                    sum.iter_mut().for_each(|part| part[..count].fill(0.0));
                    for (row, &[re, im]) in rows.iter().zip(down) {
                        add_scaled(&mut sum[0][..count], re, &row[0]);
                        if COMPLEX {
                            add_scaled(&mut sum[0][..count], -im, &row[1]);
                            add_scaled(&mut sum[1][..count], re, &row[1]);
                            add_scaled(&mut sum[1][..count], im, &row[0]);
                        }
                    }
                    for (part, sum) in sum[..parts].iter().enumerate() {
                        let row = (plane * parts + part) * words + channel / per_word;
                        let packed = &mut matrix[first * depth + row * stored * per_word..][..count * per_word];
                        for (word, &sum) in packed.chunks_exact_mut(per_word).zip(sum) {
                            word[channel % per_word] = T::from_f64(sum);
                        }
                    }
                }
            }
        }
    });
    Ok(Product::new(problem.isa, T::OPERANDS, panels.into_words()))
}

/// The widest panel.
const WIDEST: usize = 64;

#[inline(always)]
fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
