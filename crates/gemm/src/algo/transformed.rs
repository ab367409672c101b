//! What Winograd and FFT do to the weights: a transform in f64, into a packed matrix for each position of a tile.

use std::sync::Mutex;

use bytemuck::Pod;
use conv_pack::{Panels, Result};

use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::word::Word;
use crate::layer::check::Part;

/// The real and imaginary part of a factor.
pub type Factor = [f64; 2];

/// For each position along an axis, the factor of each tap.
pub type Basis = Vec<Vec<Factor>>;

/// The widest panel.
const WIDEST: usize = 64;
/// Fewer transformed weights than this are not worth starting a thread.
const WEIGHTS_PER_THREAD: usize = 1 << 17;

/// A type that transformed weights are stored in.
pub trait Stored: Pod + Send {
    const WORD: Word;

    fn from_f64(value: f64) -> Self;
}

impl Stored for f32 {
    const WORD: Word = Word::Float;

    fn from_f64(value: f64) -> f32 {
        value as f32
    }
}

impl Stored for i16 {
    const WORD: Word = Word::Shorts;

    /// Whole factors and weights give whole values.
    fn from_f64(value: f64) -> i16 {
        value as i16
    }
}

/// The largest ratio of a filter's Euclidean norm to the sum of its magnitudes: 1 if one weight is all there is, and
/// small if many share the load. `None` if a weight is not finite.
pub fn concentration(Part { filters, .. }: &Part<'_>) -> Result<Option<f64>> {
    let ratio = |(group, filter)| {
        let add = |[sum, squares]: [f64; 2], weight: f64| [sum + weight.abs(), squares + weight * weight];
        let [sum, squares] = filters.of(group, filter).map(f64::from).fold([0.0; 2], add);
        sum.is_finite().then(|| squares.sqrt() / sum)
    };
    // `max` passes over the NaN of a filter of zeros.
    Ok(*filters.packed(&[], || Ok(filters.each().map(ratio).try_fold(0.0, |most, ratio| Some(ratio?.max(most)))))?)
}

/// Does each job once, on at most `most` threads of its own. A rayon pool would run the caller's other tasks meanwhile,
/// and one of them may wait for a lock that the caller holds around planning.
fn share_out<T>(jobs: impl Iterator<Item = T> + Send, most: usize, work: impl Fn(T) + Sync) {
    let allowed = match rayon::current_thread_index() {
        _ if most <= 1 => 1,
        Some(_) => rayon::current_num_threads(),
        None => std::thread::available_parallelism().map_or(1, usize::from),
    };
    let jobs = Mutex::new(jobs);
    let drain = || std::iter::from_fn(|| jobs.lock().ok()?.next()).for_each(&work);
    std::thread::scope(|scope| {
        // A thread that cannot be started leaves its jobs to the others.
        (1..allowed.min(most)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, drain)));
        drain()
    })
}

/// The matrices go by group, then column, then row of the tile. Their depth goes over the filter's depth, then the
/// real and imaginary part if `COMPLEX`, then the channels, rounded up to words.
pub fn transformed<T: Stored, const COMPLEX: bool>(
    Part { problem, filters }: &Part<'_>,
    [down, across]: [Basis; 2],
) -> Result<PackedWeights> {
    let ([planes, height, width], channels) = (problem.kernel(), problem.channels);
    let (parts, per_word) = (1 + usize::from(COMPLEX), T::WORD.operands());
    let words = channels.div_ceil(per_word);
    let shape = Kernels::of(problem.cpu, T::WORD).shape(problem.filters);
    let mut panels = Panels::<T>::zeros(
        problem.groups * across.len() * down.len(),
        planes * parts * words * per_word,
        problem.filters,
        shape,
    )?;
    let (matrix_len, depth) = (panels.offset(1, 0), panels.depth());
    let widths: Vec<usize> =
        (0..problem.filters).step_by(shape.width()).map(|column| panels.width_at(column)).collect();

    let threads = (panels.as_slice().len() / WEIGHTS_PER_THREAD).min(problem.groups * across.len());
    share_out(panels.as_mut_slice().chunks_mut(down.len() * matrix_len).enumerate(), threads, |(index, matrices)| {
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
    Ok(PackedWeights::new(problem.cpu, T::WORD, panels.into_words()))
}

#[inline(always)]
fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
