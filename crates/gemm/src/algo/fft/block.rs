//! One block of tiles, on one thread or on all:
//!
//! 1. take all its tiles through a first pass, after which ordinary data is done;
//! 2. do the further passes that the guard asks for;
//! 3. compute the outputs that no pass serves.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Result, Tensor};

use super::exact::widened;
use super::pack::FftWeights;
use super::pass::Pass;
use super::subjects::{OpenTile, Subjects};
use super::tiles::{MAX_SHARED_TILES, Tiles};
use super::variant::Variant;
use super::wide::Wide;
use crate::algo::accuracy::Summing;
use crate::algo::guard::{Guard, WINDOW_BYTES};
use crate::exec::division::Scope;
use crate::exec::split::Split;
use crate::exec::tiling::Tiling;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

#[derive(Debug)]
pub struct OverlapSave<T> {
    /// The problem of the tiles may have wider words than this one.
    pub problem: Problem,
    pub tiles: Tiles,
    pub weights: Arc<FftWeights<T>>,
    pub summing: Summing,
    /// Integers need no guard.
    pub guard: Option<Guard>,
    pub wide: Option<Wide>,
}

/// The one thread, or all the threads, that do the steps of a block.
pub trait Workers {
    /// The most units that go through a pass together.
    fn most_units(&self, tiles: &Tiles) -> usize;

    /// Takes some tiles through a pass. In their first, it asks the guard about each before it
    /// writes any output.
    fn run_pass<T: Real>(
        &mut self,
        pass: Pass<'_, T>,
        list: &[OpenTile],
        subjects: &mut Subjects<'_>,
    );

    fn sum_plainly(&mut self, list: &[OpenTile], tensor: &Tensor<'_>, subjects: &Subjects<'_>);
}

impl<T: Real> OverlapSave<T> {
    pub fn new(
        part: &Part<'_>,
        tiles: Tiles,
        summing: Summing,
        guard: Option<Guard>,
        wide: Option<Wide>,
    ) -> Result<Self> {
        Ok(OverlapSave {
            problem: part.problem,
            weights: FftWeights::of(part, &tiles)?,
            tiles,
            summing,
            guard,
            wide,
        })
    }

    /// A runner for a cropped problem, which keeps these weights and tiles.
    pub fn with_problem(&self, problem: &Problem) -> Self {
        let tiling = Tiling::new(&problem.axes, self.tiles.tiling.sides());
        let tiles = Tiles {
            problem: widened(problem),
            tiling,
            ..self.tiles
        };
        let guard = self.guard.as_ref().map(|guard| guard.moved(problem));
        let wide = self.wide.as_ref().map(|wide| wide.moved(problem, tiling));
        OverlapSave {
            problem: *problem,
            tiles,
            guard,
            wide,
            weights: self.weights.clone(),
            ..*self
        }
    }

    /// As few blocks as possible, of at most so many units.
    pub fn blocks(&self, batch: usize, units: usize) -> Split {
        let tiles = &self.tiles;
        let columns = tiles.in_lanes.columns(tiles);
        Split::of_tiles(
            batch,
            tiles.tiling,
            units * tiles.filling.unit_tiles,
            tiles.filling.unit_tiles,
            columns,
        )
    }

    /// The memory that plain sums need for their windows.
    pub fn window_bytes(&self) -> usize {
        if self.guard.is_some() && self.tiles.filling.has_matrices {
            WINDOW_BYTES
        } else {
            0
        }
    }

    pub fn run_block(
        &self,
        scope: &Scope<'_>,
        tensor: &Tensor<'_>,
        subjects: &mut Subjects<'_>,
        workers: &mut impl Workers,
    ) {
        let mut open = scope.runs(1).map(|run| OpenTile {
            slot: scope.slot_of(&run),
            pass: 0,
            run,
        });
        let Some(first) = open.next() else { return };
        let mut list = [first; MAX_SHARED_TILES];
        let count = 1 + open
            .zip(&mut list[1..])
            .map(|(tile, slot)| *slot = tile)
            .count();
        let list = &list[..count];
        subjects.start(scope);
        // 1.
        let summing = self.summing;
        let narrow = Pass {
            tiles: &self.tiles,
            weights: &self.weights,
            summing,
            tensor,
        };
        workers.run_pass(narrow, list, subjects);
        if !subjects.judge.any_surveyed() || scope.cancel().is_cancelled() {
            return;
        }
        // 2.
        run_further(narrow, false, list, subjects, workers);
        if let Some(wide) = self
            .wide
            .as_ref()
            .filter(|_| list.iter().any(|tile| subjects.has_wide_pass(tile)))
        {
            match wide.weights(scope.cancel()) {
                Ok(weights) => run_further(
                    Pass {
                        tiles: &wide.tiles,
                        weights,
                        summing,
                        tensor,
                    },
                    true,
                    list,
                    subjects,
                    workers,
                ),
                // Plain sums need no memory.
                Err(_) => list.iter().for_each(|tile| subjects.drop_wide_passes(tile)),
            }
        }
        // 3.
        workers.sum_plainly(list, tensor, subjects);
    }
}

/// Does the further passes of some tiles that are wide, or those that are not. Each pass of each
/// tile takes the place of a tile in a block, so the lanes stay full however unlike the tiles are.
fn run_further<T: Real>(
    pass: Pass<'_, T>,
    wide: bool,
    list: &[OpenTile],
    subjects: &mut Subjects<'_>,
    workers: &mut impl Workers,
) {
    let most = workers.most_units(pass.tiles) * pass.tiles.filling.unit_tiles;
    let mut block = [list[0]; MAX_SHARED_TILES];
    let mut count = 0;
    for tile in list {
        for number in 1..=subjects.passes(tile) {
            block[count] = OpenTile {
                pass: number,
                ..*tile
            };
            count += usize::from(subjects.is_wide(&block[count]) == wide);
            if count == most {
                workers.run_pass(pass, &block[..std::mem::take(&mut count)], subjects);
            }
        }
    }
    if count > 0 {
        workers.run_pass(pass, &block[..count], subjects);
    }
}
