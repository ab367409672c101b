//! The weights, transformed in f64.
//!
//! ```text
//! a matrix for each group and position, whose depth is
//! [piece in depth][block of channels][piece in height and width][channels of the block]
//! ```

use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use conv_pack::{Format, Panels, Result};

use super::tiles::Tiles;
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::winograd::Points;
use crate::layer::check::Part;

/// Fewer transformed weights than this are not worth starting a thread.
const WEIGHTS_PER_THREAD: usize = 1 << 17;

#[derive(Debug)]
pub struct WinogradWeights(pub PackedWeights);

impl WinogradWeights {
    pub fn of(part: &Part<'_>, tiles: &Tiles) -> Result<Arc<WinogradWeights>> {
        part.filters.packed(&tiles.tiling.key(), || {
            Ok(WinogradWeights(match part.problem.input {
                // Whole factors and weights give whole values.
                Format::U8 | Format::I8 => transformed(part, tiles, |value| value as i16)?,
                Format::F64 => transformed(part, tiles, |value| value)?,
                _ => transformed(part, tiles, |value| value as f32)?,
            }))
        })
    }
}

fn transformed<T: Pod + Send>(
    Part { problem, filters }: &Part<'_>,
    tiles: &Tiles,
    narrow: impl Fn(f64) -> T + Sync,
) -> Result<PackedWeights> {
    let (positions, per_word, tiling) = (tiles.positions(), tiles.word.operands(), &tiles.tiling);
    let shape = Kernels::of(problem.cpu, tiles.word).shape(problem.filters);
    let mut panels = Panels::<T>::zeros(problem.groups * positions, tiles.depth() * per_word, problem.filters, shape)?;
    let bases = tiling.along().map(|along| Points::of(along.side.points, problem.is_integer()).basis(along.side.taps));
    let ([_, height, width], [_, lines, columns]) = (tiling.along().map(|along| along.side.taps), tiling.points());

    // A job is the same panel of every position.
    let (matrix_len, depth, threads) =
        (panels.offset(1, 0), panels.depth(), panels.as_slice().len() / WEIGHTS_PER_THREAD);
    let jobs = panels.as_mut_slice().chunks_mut(positions * matrix_len).enumerate().flat_map(|(group, matrices)| {
        let mut matrices: Vec<_> =
            matrices.chunks_mut(matrix_len).map(|all| all.chunks_mut(depth * shape.width())).collect();
        let firsts = (0..problem.filters).step_by(shape.width());
        firsts.map(move |first| (group, first, matrices.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>()))
    });
    share_out(
        jobs,
        threads.min(problem.groups * problem.filters.div_ceil(shape.width())),
        |(group, first, mut panels)| {
            let (stored, count) = (panels[0].len() / depth, shape.width().min(problem.filters - first));
            let [mut weights, mut across, mut down, mut all] = [(); 4].map(|()| vec![0.0; positions * count]);
            for piece in 0..tiling.pieces() {
                let taps: Vec<_> =
                    tiling.taps(piece).map(|([z, y, x], tap)| ((z * height + y) * width + x, tap)).collect();
                weights.fill(0.0);
                for (block, channel) in tiles.blocks().flat_map(|block| {
                    (block.start * per_word..problem.channels.min(block.end * per_word))
                        .map(move |at| (block.clone(), at))
                }) {
                    for &(place, tap) in &taps {
                        for (column, weight) in weights[place * count..][..count].iter_mut().enumerate() {
                            *weight = filters.get(group, first + column, channel, tap);
                        }
                    }
                    let planes = bases[0][0].len();
                    along_axis(&bases[2], &weights[..planes * height * width * count], count, &mut across);
                    along_axis(&bases[1], &across[..planes * height * columns * count], columns * count, &mut down);
                    along_axis(&bases[0], &down[..planes * lines * columns * count], lines * columns * count, &mut all);
                    let row = tiles.depth_of(piece / tiles.pieces, &block) + piece % tiles.pieces * block.len();
                    let start = (row + channel / per_word - block.start) * stored * per_word + channel % per_word;
                    let mut values = all.chunks(count);
                    for plane in panels.chunks_mut(columns * lines) {
                        for (y, x) in (0..lines).flat_map(|y| (0..columns).map(move |x| (y, x))) {
                            let words = plane[x * lines + y][start..].iter_mut().step_by(per_word);
                            words
                                .zip(values.next().unwrap_or_default())
                                .for_each(|(word, &value)| *word = narrow(value));
                        }
                    }
                }
            }
        },
    );
    Ok(PackedWeights::new(problem.cpu, tiles.word, panels))
}

/// Multiplies one axis of a row-major box by a basis. The axes after it have `inner` values.
fn along_axis(basis: &[Vec<f64>], from: &[f64], inner: usize, to: &mut [f64]) {
    for (from, to) in from.chunks(basis[0].len() * inner).zip(to.chunks_mut(basis.len() * inner)) {
        for (factors, sums) in basis.iter().zip(to.chunks_mut(inner)) {
            sums.fill(0.0);
            for (&factor, values) in factors.iter().zip(from.chunks(inner)).filter(|(factor, _)| **factor != 0.0) {
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
            }
        }
    }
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
