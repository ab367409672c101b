//! What the guard has found out about the tiles of a block. A tile is too small for further passes
//! to pay.

use std::ops::Range;

use conv_pack::Tensor;
use conv_pack::cpu::Real;

use super::forward::Measured;
use super::tiles::Tiles;
use crate::algo::guard::{Guard, GuardBuffers, Labels, Verdict};
use crate::exec::division::Scope;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::TileRun;
use crate::kernel::finish::Sums;

/// Tiles go by their *slot*, which is their place in the block.
pub struct Verdicts<'a> {
    tiles: &'a Tiles,
    /// Integers need none.
    pub guard: Option<(&'a Guard, GuardBuffers<'a>)>,
    pub found: Findings<'a>,
}

pub struct Findings<'a> {
    /// For each tile, 1 if its run has been surveyed. Only then does it have a verdict and labels.
    surveyed: &'a mut [u8],
    verdicts: &'a mut [Verdict],
    labels: &'a mut [u8],
    pitch: usize,
}

/// What takes the place of the transform's own sums in some outputs of a tile.
#[derive(Clone, Copy)]
pub struct Mending<'a> {
    pub verdict: &'a Verdict,
    pub labels: Labels<'a>,
    pub plain: Option<Sums<'a>>,
}

impl Mending<'_> {
    /// Mends some columns of one line of outputs, whose rows of sums lie `pitch` words apart.
    pub fn mend<T: Real>(
        &self,
        line: [usize; 2],
        columns: Range<usize>,
        rows: &mut [u8],
        pitch: usize,
    ) {
        let rows: &mut [T] = bytemuck::cast_slice_mut(rows);
        if self.verdict.has_patches() {
            self.labels.patch(
                line,
                &(0..self.labels.extent[2]),
                rows,
                pitch,
                columns.len(),
            );
        }
        if let Some(plain) = self.plain {
            self.labels.copy_plain(line, plain, columns, rows, pitch);
        }
    }
}

impl Findings<'_> {
    #[inline]
    pub fn is_surveyed(&self, slot: usize) -> bool {
        self.surveyed[slot] != 0
    }

    pub fn any_surveyed(&self) -> bool {
        self.surveyed.contains(&1)
    }

    pub fn verdict(&self, slot: usize) -> &Verdict {
        &self.verdicts[slot]
    }

    pub fn labels(&self, slot: usize, tile: &TileRun) -> Labels<'_> {
        Labels::of(tile, &self.labels[slot * self.pitch..])
    }
}

impl<'a> Verdicts<'a> {
    pub fn new<'b: 'a>(
        tiles: &'a Tiles,
        slots: usize,
        guard: Option<&'a Guard>,
        scratch: &mut Scratch<'b>,
    ) -> Verdicts<'a> {
        let pitch = tiles.tiling.tile_outputs();
        let found = Findings {
            surveyed: scratch.take(slots),
            verdicts: scratch.take(slots),
            labels: scratch.take(slots * pitch),
            pitch,
        };
        found.surveyed.fill(0);
        Verdicts {
            tiles,
            guard: guard.map(|guard| (guard, guard.buffers(scratch))),
            found,
        }
    }

    /// Starts a block.
    pub fn clear(&mut self) {
        self.found.surveyed.fill(0);
    }

    /// Surveys the runs that a probe cannot clear, by what has been measured of each tile so far.
    pub fn judge(&mut self, task: &Scope<'_>, tensor: &Tensor<'_>, measured: &[Measured]) {
        let Some((guard, buffers)) = &mut self.guard else {
            return;
        };
        let Findings {
            surveyed,
            verdicts,
            labels,
            pitch,
        } = &mut self.found;
        for run in task.runs(self.tiles.run_tiles) {
            let first = task.slot_of(&run);
            let slots = first..first + run.tiles;
            let Measured { need, loudest, .. } = measured[slots.clone()]
                .iter()
                .copied()
                .fold(measured[first], Measured::max);
            let top = loudest.max(guard.level_that_demands(need));
            if surveyed[slots.start] != 0
                || loudest == 0
                || guard.is_quickly_cleared(tensor, &run, task.group(), top)
            {
                continue;
            }
            for (index, slot) in slots.enumerate() {
                let tile = self.tiles.some_tiles(&run, index..index + 1);
                let least_top = guard.level_that_demands(measured[slot].need);
                verdicts[slot] = guard.survey(
                    tensor,
                    &tile,
                    task.group(),
                    least_top,
                    &mut labels[slot * *pitch..],
                    buffers,
                );
                surveyed[slot] = 1;
            }
        }
    }
}
