//! The weights, transformed in f64.
//!
//! ```text
//! a matrix for each group and position, whose depth is
//! [piece in depth][block of channels][piece in height and width][channels of the block]
//! ```

use std::sync::Arc;

use bytemuck::Pod;
use conv_pack::cpu::{Routine, Simd};
use conv_pack::{Format, Panels, Result};

use super::tiles::Tiles;
use crate::algo::packing::share_out;
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::winograd::Points;
use crate::layer::check::Part;
use crate::layer::originals::WeightBlock;

/// The weights of a tap that are transformed together, unless a row of a panel has more.
const TOGETHER: usize = 256;

/// Those of them that stay in registers.
type Bunch = [f64; 16];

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
    let ([planes, height, width], [_, lines, columns]) = (tiling.along().map(|along| along.side.taps), tiling.points());

    // A job is the same panel of every position.
    let (matrix_len, depth) = (panels.offset(1, 0), panels.depth());
    let size = [problem.groups * problem.filters.div_ceil(shape.width()), panels.as_slice().len()];
    let jobs = panels.as_mut_slice().chunks_mut(positions * matrix_len).enumerate().flat_map(|(group, matrices)| {
        let mut matrices: Vec<_> =
            matrices.chunks_mut(matrix_len).map(|all| all.chunks_mut(depth * shape.width())).collect();
        let firsts = (0..problem.filters).step_by(shape.width());
        firsts.map(move |first| (group, first, matrices.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>()))
    });
    share_out(jobs, size, filters.cancel, |(group, first, mut panels)| {
        let stored = panels[0].len() / depth;
        let row_len = stored * per_word;
        let rows = (TOGETHER / row_len).clamp(1, tiles.block_words);
        let bunches = (rows * row_len).div_ceil(size_of::<Bunch>() / size_of::<f64>());
        let [mut values, mut spare] = [(); 2].map(|()| vec![Bunch::default(); positions * bunches]);
        for piece in 0..tiling.pieces() {
            let taps: Vec<_> = tiling.taps(piece).map(|([z, y, x], tap)| ((z * height + y) * width + x, tap)).collect();
            for (block, word) in
                tiles.blocks().flat_map(|block| block.clone().step_by(rows).map(move |at| (block.clone(), at)))
            {
                let words = word..block.end.min(word + rows);
                let channels = words.start * per_word..problem.channels.min(words.end * per_word);
                let own = first..problem.filters.min(first + stored);
                let weights = WeightBlock { group, filters: own, channels, width: stored, per_word };
                values[..planes * height * width * bunches].fill(Bunch::default());
                for &(place, tap) in &taps {
                    filters.copy_tap(&weights, tap, values[place * bunches..].as_flattened_mut(), |_, weight| weight);
                }
                let passes = [(2, planes * height, 1), (1, planes, columns), (0, 1, lines * columns)];
                for (axis, outer, inner) in passes.into_iter().filter(|pass| bases[pass.0].len() > 1) {
                    let (basis, inner) = (&bases[axis][..], inner * bunches);
                    let from = &values[..outer * basis[0].len() * inner];
                    problem.cpu.with_words::<f64>().run(AlongAxis { basis, from, inner, to: &mut spare });
                    std::mem::swap(&mut values, &mut spare);
                }
                let row = tiles.depth_of(piece / tiles.pieces, &block) + piece % tiles.pieces * block.len();
                let start = (row + word - block.start) * row_len;
                for (position, values) in values.chunks(bunches).enumerate() {
                    let (plane, y, x) = (position / (lines * columns), position / columns % lines, position % columns);
                    let to = &mut panels[(plane * columns + x) * lines + y][start..][..words.len() * row_len];
                    to.iter_mut().zip(values.as_flattened()).for_each(|(word, &value)| *word = narrow(value));
                }
            }
        }
    });
    Ok(PackedWeights::new(problem.cpu, tiles.word, panels))
}

/// Multiplies one axis of a row-major box by a basis. The axes after it have `inner` bunches.
struct AlongAxis<'a> {
    basis: &'a [Vec<f64>],
    from: &'a [Bunch],
    inner: usize,
    to: &'a mut [Bunch],
}

impl Routine for AlongAxis<'_> {
    type Real = f64;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    /// The compiler makes the vectors. It fuses nothing, so every CPU gives the same bits.
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let AlongAxis { basis, from, inner, to } = self;
        for (from, to) in from.chunks(basis[0].len() * inner).zip(to.chunks_mut(basis.len() * inner)) {
            for (factors, to) in basis.iter().zip(to.chunks_mut(inner)) {
                for (index, to) in to.iter_mut().enumerate() {
                    let mut sums = Bunch::default();
                    for (tap, factor) in factors.iter().enumerate() {
                        for (sum, value) in sums.iter_mut().zip(&from[tap * inner + index]) {
                            *sum += factor * value;
                        }
                    }
                    *to = sums;
                }
            }
        }
    }
}
