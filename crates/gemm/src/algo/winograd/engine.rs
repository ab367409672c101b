//! What all stages of Winograd know of a layer.

use std::sync::Arc;

use conv_pack::Result;

use super::pack::WinogradWeights;
use super::scaling::Scaling;
use super::tiles::{STAGED_PIXELS, Tiles};
use crate::algo::accuracy::Summing;
use crate::algo::guard::{Guard, WINDOW_BYTES};
use crate::exec::input::{Input, Reader};
use crate::exec::scratch::Scratch;
use crate::exec::tiling::Tiling;
use crate::kernel::winograd::Transforms;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// Bytes of each pixel that are copied or finished at a time.
pub const STAGED_BYTES: usize = 256;

#[derive(Debug)]
pub struct Winograd {
    pub tiles: Tiles,
    pub weights: Arc<WinogradWeights>,
    pub transforms: Transforms,
    pub summing: Summing,
    /// Only floats have a guard, and only scaled words a scaling.
    pub guard: Option<Guard>,
    pub scaling: Option<Scaling>,
    /// For each piece, whether it lacks its last line (2) and its last column (1). Its weights at
    /// infinity are then 0.
    pub lacks: Vec<usize>,
}

pub fn transforms(
    Tiles {
        problem, tiling, ..
    }: &Tiles,
) -> Transforms {
    Transforms::new(
        problem.cpu,
        problem.is_integer(),
        tiling.points(),
        tiling.along().map(|along| along.side.outputs),
    )
}

impl Winograd {
    pub fn new(
        part: &Part<'_>,
        tiles: Tiles,
        summing: Summing,
        guard: Option<Guard>,
        scaling: Option<Scaling>,
    ) -> Result<Winograd> {
        let weights = WinogradWeights::of(
            part,
            &tiles,
            scaling.as_ref().map(|scaling| &*scaling.balance),
        )?;
        let lacks = |piece: usize, axis: usize| {
            let along = &tiles.tiling.along()[axis];
            usize::from(along.taps(tiles.tiling.piece(piece)[axis]).len() < along.side.taps)
        };
        let lacks = (0..tiles.pieces)
            .map(|piece| 2 * lacks(piece, 1) + lacks(piece, 2))
            .collect();
        Ok(Winograd {
            transforms: transforms(&tiles),
            tiles,
            weights,
            summing,
            guard,
            scaling,
            lacks,
        })
    }

    /// A runner for a cropped problem, which keeps these weights and tiles.
    pub fn with_problem(&self, problem: &Problem) -> Winograd {
        let tiling = Tiling::new(&problem.axes, self.tiles.tiling.sides());
        Winograd {
            tiles: Tiles {
                problem: *problem,
                tiling,
                ..self.tiles
            },
            guard: self.guard.as_ref().map(|guard| guard.moved(problem)),
            scaling: self.scaling.clone(),
            weights: self.weights.clone(),
            lacks: self.lacks.clone(),
            ..*self
        }
    }

    /// The most panels of columns that are multiplied together.
    pub fn panels(&self) -> usize {
        let width = self.weights.0.width();
        (self.tiles.block_columns / width).clamp(1, self.tiles.problem.filters.div_ceil(width))
    }

    /// The memory for pixels on their way in or out, which plain sums use too.
    pub fn staging<'a>(&self, scratch: &mut Scratch<'a>) -> &'a mut [u8] {
        scratch.take(WINDOW_BYTES.max(STAGED_PIXELS * STAGED_BYTES))
    }

    pub fn reader<'a>(&self, input: &Input<'a>, staging: &'a mut [u8]) -> Reader<'a> {
        let Tiles { problem, word, .. } = &self.tiles;
        Reader::new(
            input.tensor(problem, word.input_type(&problem.cpu)),
            staging,
        )
    }
}
