//! The weights, transformed in f64.
//!
//! ```text
//! a matrix for each group and position, whose depth is
//! [piece in depth][block of channels][piece in height and width][channels of the block]
//! ```

use std::sync::Arc;

use bytemuck::Pod;
use conv_pack::cpu::{Routine, Simd};
use conv_pack::{Format, Result};

use super::tiles::Tiles;
use crate::algo::balance::Balance;
use crate::algo::packing::{PanelJob, ScaledMatrices, pack_panels};
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::scaled::{Packets, Rounding};
use crate::kernel::winograd::Points;
use crate::layer::check::Part;
use crate::layer::originals::WeightBlock;

/// The weights of a tap that are transformed together, unless a row of a panel has more.
const TOGETHER: usize = 256;

/// The weights that stay in registers while they are transformed.
type Bunch = [f64; 16];

#[derive(Debug)]
pub struct WinogradWeights(pub PackedWeights);

impl WinogradWeights {
    /// Scaled words need the balance.
    pub fn of(
        part: &Part<'_>,
        tiles: &Tiles,
        balance: Option<&Balance>,
    ) -> Result<Arc<WinogradWeights>> {
        let variant = [&tiles.tiling.key()[..], &[tiles.word as usize]].concat();
        part.filters.packed(&variant, || {
            Ok(WinogradWeights(
                match (part.problem.input, tiles.packets.zip(balance)) {
                    (_, Some((packets, balance))) => scaled(part, tiles, packets, balance)?,
                    // Whole factors and weights give whole values.
                    (Format::U8 | Format::I8, _) => transformed(part, tiles, |value| value as i16)?,
                    (Format::F64, _) => transformed(part, tiles, |value| value)?,
                    _ => transformed(part, tiles, to_f32)?,
                },
            ))
        })
    }
}

fn to_f32(value: f64) -> f32 {
    value as f32
}

fn scaled(
    part: &Part<'_>,
    tiles: &Tiles,
    packets: Packets,
    balance: &Balance,
) -> Result<PackedWeights> {
    let mut order = Vec::new();
    for block in (0..tiles.tiling.along()[0].pieces).flat_map(|_| tiles.blocks()) {
        let own = block.start / packets.words()..block.end / packets.words();
        order.extend((0..tiles.pieces).flat_map(|_| own.clone()));
    }
    let rounding = Rounding::TRANSFORMED_FILTER;
    let matrices = ScaledMatrices {
        balance,
        packets,
        rounding,
        count: tiles.positions(),
        order,
    };
    matrices.pack(part, filler(part, tiles.unscaled(), to_f32))
}

fn transformed<T: Pod + Send>(
    part: &Part<'_>,
    tiles: &Tiles,
    narrow: impl Fn(f64) -> T + Sync,
) -> Result<PackedWeights> {
    let problem = &part.problem;
    let shape = Kernels::of(problem.cpu, tiles.word).shape(problem.filters);
    let depth = tiles.depth() * tiles.word.operands();
    let panels = pack_panels(
        part,
        shape,
        tiles.positions(),
        depth,
        filler(part, *tiles, narrow),
    )?;
    Ok(PackedWeights::new(problem.cpu, tiles.word, panels))
}

/// A function that transforms some filters, and fills their panel in the matrix of every position.
fn filler<T>(
    Part { problem, filters }: &Part<'_>,
    tiles: Tiles,
    narrow: impl Fn(f64) -> T + Sync,
) -> impl Fn(PanelJob<'_, T>) + Sync {
    let positions = tiles.positions();
    let per_word = tiles.word.operands();
    let tiling = tiles.tiling;
    let bases = tiling
        .along()
        .map(|along| Points::of(along.side.points, problem.is_integer()).basis(along.side.taps));
    let [planes, height, width] = tiling.along().map(|along| along.side.taps);
    let [_, lines, columns] = tiling.points();
    move |PanelJob {
              group,
              first,
              width: stored,
              mut panels,
          }| {
        let row_len = stored * per_word;
        let rows = (TOGETHER / row_len).clamp(1, tiles.block_words);
        let bunches = (rows * row_len).div_ceil(size_of::<Bunch>() / size_of::<f64>());
        let mut values = vec![Bunch::default(); positions * bunches];
        let mut spare = values.clone();
        for piece in 0..tiling.pieces() {
            let taps: Vec<_> = tiling
                .taps(piece)
                .map(|([z, y, x], tap)| ((z * height + y) * width + x, tap))
                .collect();
            for (block, word) in tiles.blocks().flat_map(|block| {
                block
                    .clone()
                    .step_by(rows)
                    .map(move |at| (block.clone(), at))
            }) {
                let words = word..block.end.min(word + rows);
                let channels = tiles.channels_of(&words);
                let own = first..problem.filters.min(first + stored);
                let weights = WeightBlock {
                    group,
                    filters: own,
                    channels,
                    width: stored,
                    per_word,
                };
                values[..planes * height * width * bunches].fill(Bunch::default());
                for &(place, tap) in &taps {
                    filters.copy_tap(
                        &weights,
                        tap,
                        values[place * bunches..].as_flattened_mut(),
                        |_, weight| weight,
                    );
                }
                // An axis has taps until it is transformed, and points after that. The width goes
                // first.
                let outer_sizes = [1, planes, planes * height];
                let inner_sizes = [lines * columns, columns, 1];
                for axis in (0..3).rev().filter(|&axis| bases[axis].len() > 1) {
                    let basis = &bases[axis][..];
                    let outer = outer_sizes[axis];
                    let inner = inner_sizes[axis] * bunches;
                    let from = &values[..outer * basis[0].len() * inner];
                    problem.cpu.with_words::<f64>().run(AlongAxis {
                        basis,
                        from,
                        inner,
                        to: &mut spare,
                    });
                    std::mem::swap(&mut values, &mut spare);
                }
                let row = tiles.depth_of(piece / tiles.pieces, &block)
                    + piece % tiles.pieces * block.len();
                let start = (row + word - block.start) * row_len;
                for (position, values) in values.chunks(bunches).enumerate() {
                    let plane = position / (lines * columns);
                    let y = position / columns % lines;
                    let x = position % columns;
                    let to = &mut panels[(plane * columns + x) * lines + y][start..]
                        [..words.len() * row_len];
                    to.iter_mut()
                        .zip(values.as_flattened())
                        .for_each(|(word, &value)| *word = narrow(value));
                }
            }
        }
    }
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
        let AlongAxis {
            basis,
            from,
            inner,
            to,
        } = self;
        for (from, to) in from
            .chunks(basis[0].len() * inner)
            .zip(to.chunks_mut(basis.len() * inner))
        {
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
