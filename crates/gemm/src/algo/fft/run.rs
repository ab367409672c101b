//! One block of tiles:
//!
//! 1. take all its tiles through a first [pass](super::pass), after which ordinary data is done;
//! 2. do the further passes that the guard asks for;
//! 3. compute the outputs that no pass serves.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Result, Tensor};

use super::exact::widened;
use super::pack::{FftWeights, Spectra};
use super::pass::{BlockPass, PassBuffers};
use super::subjects::{OpenTile, Subjects};
use super::tiles::{InLanes, MAX_TILES, Tiles};
use super::wide::Wide;
use crate::algo::accuracy::Summing;
use crate::algo::guard::{Guard, WINDOW_BYTES};
use crate::exec::division::Task;
use crate::exec::input::Input;
use crate::exec::schedule::Runner;
use crate::exec::scratch::Scratch;
use crate::exec::split::{Columns, Cuts, Split};
use crate::exec::tiling::{Side, Tiling};
use crate::kernel::word::InputType;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

#[derive(Debug)]
pub struct OverlapSave<T> {
    /// That of the tiles may have wider words.
    problem: Problem,
    tiles: Tiles,
    weights: Arc<FftWeights<T>>,
    summing: Summing,
    /// Integers need none.
    guard: Option<Guard>,
    wide: Option<Wide>,
}

/// One thread's state.
struct Buffers<'a> {
    /// The passes and the plain sums use it in turn.
    memory: &'a mut [u8],
    subjects: Subjects<'a>,
}

impl<T: Real> OverlapSave<T> {
    pub fn new(
        part: &Part<'_>,
        tiles: Tiles,
        summing: Summing,
        guard: Option<Guard>,
        wide: Option<Wide>,
    ) -> Result<Self> {
        Ok(OverlapSave { problem: part.problem, weights: FftWeights::of(part, &tiles)?, tiles, summing, guard, wide })
    }

    fn buffers<'a: 'b, 'b>(&'b self, scratch: &mut Scratch<'a>) -> Buffers<'b> {
        let narrow = Scratch::measure(|scratch| PassBuffers::<T>::new(&self.tiles, 1, self.summing, scratch));
        let other = match &self.wide {
            Some(wide) => Scratch::measure(|scratch| PassBuffers::<f64>::new(&wide.tiles, 1, self.summing, scratch)),
            None if self.guard.is_some() && self.tiles.in_lanes == InLanes::Channels => WINDOW_BYTES,
            None => 0,
        };
        Buffers {
            memory: scratch.take(narrow.max(other)),
            subjects: Subjects::new(&self.tiles, self.guard.as_ref(), scratch),
        }
    }
}

impl<T: Real> Runner for OverlapSave<T> {
    fn problem(&self) -> &Problem {
        &self.problem
    }

    fn sides(&self) -> [Side; 3] {
        self.tiles.tiling.sides()
    }

    fn moved(&self, problem: &Problem) -> Box<dyn Runner> {
        let tiles = Tiles { problem: widened(problem), tiling: Tiling::new(&problem.axes, self.sides()), ..self.tiles };
        let guard = self.guard.as_ref().map(|guard| guard.moved(problem));
        let wide = self.wide.as_ref().map(|wide| wide.moved(problem, tiles.tiling));
        Box::new(OverlapSave { problem: *problem, tiles, guard, wide, weights: self.weights.clone(), ..*self })
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    fn scratch_bytes(&self) -> usize {
        Scratch::measure(|scratch| self.buffers(scratch))
    }

    fn split(&self, batch: usize, threads: usize) -> Split {
        let (tiles, Problem { groups, filters: count, .. }) = (&self.tiles, self.tiles.problem);
        let columns = match (&self.weights.spectra, tiles.in_lanes) {
            (Spectra::Matrices(matrices), _) => {
                Columns { groups, count, width: matrices.width(), panels: 256 / matrices.width() }
            }
            (_, InLanes::Groups) => Columns { groups: 1, count: groups, width: tiles.width, panels: 1 },
            (_, InLanes::Phases) => Columns { groups, count, width: 1, panels: tiles.output_words / tiles.width },
            _ => Columns { groups, count, width: 4, panels: 4 },
        };
        // Cutting the columns repeats the input's transform, and cutting the tiles the reading of the weights.
        let cuts = Cuts { tasks_each: 1, tolerance: 0.12, few_rows: 1, columns_per_row: 16 };
        let unit = tiles.unit_tiles();
        Split::of_tiles(batch, tiles.tiling, tiles.block_units * unit, unit, columns).balanced(threads, cuts)
    }

    fn run(&self, input: &Input<'_>, scratch: &mut Scratch<'_>, tasks: &mut dyn Iterator<Item = Task<'_>>) {
        let tensor = input.tensor(&self.tiles.problem, InputType::Float);
        let mut buffers = self.buffers(scratch);
        tasks.for_each(|task| self.run_task(&task, &tensor, &mut buffers));
    }
}

impl<T: Real> OverlapSave<T> {
    fn run_task(&self, task: &Task<'_>, tensor: &Tensor<'_>, Buffers { memory, subjects }: &mut Buffers<'_>) {
        let mut open = task.tiles(1).enumerate().map(|(index, (run, output))| OpenTile { index, pass: 0, run, output });
        let Some(first) = open.next() else { return };
        let mut list = [first; MAX_TILES];
        let count = 1 + open.zip(&mut list[1..]).map(|(tile, slot)| *slot = tile).count();
        let list = &list[..count];
        subjects.clear();
        // 1.
        let mut narrow = self.pass(&self.tiles, &self.weights, memory, subjects);
        narrow.run(task, list, tensor);
        if !narrow.subjects.any_surveyed() {
            return;
        }
        // 2.
        run_further(narrow, false, task, list, tensor);
        if let Some(wide) = self.wide.as_ref().filter(|_| list.iter().any(|tile| subjects.has_wide_pass(tile))) {
            match wide.weights(task.cancel()) {
                Ok(weights) => run_further(self.pass(&wide.tiles, weights, memory, subjects), true, task, list, tensor),
                // Plain sums need no memory.
                Err(_) => list.iter().for_each(|tile| subjects.drop_wide_passes(tile)),
            }
        }
        // 3.
        for tile in list.iter().take_while(|_| !task.cancel().is_cancelled()) {
            subjects.sum_plainly(task, tile, tensor, memory);
        }
    }

    fn pass<'a, 'b, U: Real>(
        &self,
        tiles: &'a Tiles,
        weights: &'a FftWeights<U>,
        memory: &'a mut [u8],
        subjects: &'a mut Subjects<'b>,
    ) -> BlockPass<'a, 'b, U> {
        let buffers = PassBuffers::new(tiles, weights.tile_rows(), self.summing, &mut Scratch::new(memory));
        BlockPass { tiles, weights, buffers, subjects }
    }
}

/// Does the further passes of some tiles that are wide, or those that are not. Each pass of each tile takes the place of a
/// tile in a block, so the lanes stay full however unlike the tiles are.
fn run_further<T: Real>(
    mut pass: BlockPass<'_, '_, T>,
    wide: bool,
    task: &Task<'_>,
    list: &[OpenTile<'_>],
    tensor: &Tensor<'_>,
) {
    let most = pass.tiles.block_units * pass.tiles.unit_tiles();
    let mut block = [list[0]; MAX_TILES];
    let mut count = 0;
    for tile in list {
        for number in 1..=pass.subjects.passes(tile) {
            block[count] = OpenTile { pass: number, ..*tile };
            count += usize::from(pass.subjects.is_wide(&block[count]) == wide);
            if count == most {
                pass.run(task, &block[..std::mem::take(&mut count)], tensor);
            }
        }
    }
    if count > 0 {
        pass.run(task, &block[..count], tensor);
    }
}
