//! What the guard has found out about a block.
//!
//! A *subject* is one group of one tile. With groups in the lanes, a block is one tile and its
//! subjects are the lanes. Otherwise it is one group, and its subjects are the tiles.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};

use bytemuck::Zeroable;
use conv_pack::Tensor;
use conv_pack::cpu::{LINE, Real};

use super::tiles::{MAX_SHARED_TILES, MAX_WIDTH, Tiles};
use crate::algo::guard::{Guard, GuardBuffers, Labels, Verdict};
use crate::exec::division::Scope;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::TileRun;
use crate::kernel::levels::Level;

const MAX_SUBJECTS: usize = MAX_SHARED_TILES;
const _: () = assert!(MAX_WIDTH <= MAX_SUBJECTS);

/// A tile of a block, with its slot there and the pass that it goes through.
#[derive(Clone, Copy)]
pub struct OpenTile {
    pub slot: usize,
    pub pass: usize,
    pub run: TileRun,
}

/// The [sieve](Verdict::sieve) of each lane.
pub struct Sieves<T> {
    pub bounds: [T; MAX_WIDTH],
    pub factors: [T; MAX_WIDTH],
    pub undoing: [T; MAX_WIDTH],
}

/// Comes to the verdicts. Any thread may tell it what it has heard, or ask it about a subject.
pub struct Judge<'a> {
    /// Whether each lane is a group, and so a subject.
    pub has_groups: bool,
    /// Whether each lane is a tile, and so a subject.
    has_tiles: bool,
    /// Without one, the sums are integers, and every verdict stays that of a whole tile.
    pub guard: Option<&'a Guard>,
    group: usize,
    /// The block's columns.
    pub columns: Range<usize>,
    loudest: [AtomicU16; MAX_SUBJECTS],
    /// Whether any verdict is that of a survey.
    any_surveyed: AtomicBool,
}

impl Judge<'_> {
    pub fn subjects_of(&self, tile: &OpenTile) -> Range<usize> {
        if self.has_groups {
            0..self.columns.len()
        } else {
            tile.slot..tile.slot + 1
        }
    }

    /// The subject in a lane of a unit, if any is.
    fn in_lane(&self, unit: &[OpenTile], lane: usize) -> Option<usize> {
        if self.has_groups {
            return (lane < self.columns.len()).then_some(lane);
        }
        unit.get(if self.has_tiles { lane } else { 0 })
            .map(|tile| tile.slot)
    }

    /// Notes that a lane of a unit has an input of this level.
    pub fn hear(&self, unit: &[OpenTile], lane: usize, level: Level) {
        // Looking first spares most of the atomic writes.
        let loudest = self
            .in_lane(unit, lane)
            .map(|subject| &self.loudest[subject]);
        if let Some(loudest) = loudest.filter(|loudest| loudest.load(Relaxed) < level) {
            loudest.fetch_max(level, Relaxed);
        }
    }

    /// The layer's group of a subject.
    pub fn group_of(&self, subject: usize) -> usize {
        if self.has_groups {
            self.columns.start + subject
        } else {
            self.group
        }
    }

    /// Fills the record of a subject of a tile, once all its inputs have been heard.
    pub fn judge(
        &self,
        tile: &OpenTile,
        subject: usize,
        tensor: &Tensor<'_>,
        record: &mut [u8],
        buffers: &mut GuardBuffers<'_>,
    ) {
        let Some(guard) = self.guard else { return };
        let group = self.group_of(subject);
        if !guard.is_quickly_cleared(
            tensor,
            &tile.run,
            group,
            self.loudest[subject].load(Relaxed),
        ) {
            let (verdict, labels) = split_record(record);
            *verdict = guard.survey(tensor, &tile.run, group, 0, labels, buffers);
            self.any_surveyed.store(true, Relaxed);
        }
    }

    pub fn any_surveyed(&self) -> bool {
        self.any_surveyed.load(Relaxed)
    }
}

fn split_record(record: &mut [u8]) -> (&mut Verdict, &mut [u8]) {
    let (verdict, labels) = record.split_at_mut(size_of::<Verdict>());
    (bytemuck::from_bytes_mut(verdict), labels)
}

pub struct Subjects<'a> {
    pub judge: Judge<'a>,
    /// A *record* for each subject: its verdict, and then its labels.
    pub records: &'a mut [u8],
    pub record_bytes: usize,
}

impl<'a> Subjects<'a> {
    /// For blocks of at most so many units.
    pub fn new<'b: 'a>(
        tiles: &Tiles,
        units: usize,
        guard: Option<&'a Guard>,
        scratch: &mut Scratch<'b>,
    ) -> Self {
        let labels = guard.map_or(0, |_| tiles.tiling.tile_outputs());
        let record_bytes = (size_of::<Verdict>() + labels).next_multiple_of(LINE);
        let loudest = [const { AtomicU16::new(0) }; MAX_SUBJECTS];
        // The records have any contents, as those of a survey have.
        let any_surveyed = AtomicBool::new(true);
        let has_groups = tiles.filling.has_groups;
        let has_tiles = tiles.filling.has_tiles();
        let judge = Judge {
            has_groups,
            has_tiles,
            guard,
            group: 0,
            columns: 0..0,
            loudest,
            any_surveyed,
        };
        Subjects {
            judge,
            records: scratch.take(tiles.subjects(units) * record_bytes),
            record_bytes,
        }
    }

    /// Starts a block.
    pub fn start(&mut self, scope: &Scope<'_>) {
        self.judge.group = scope.group();
        self.judge.columns = scope.columns();
        self.judge.loudest.fill_with(AtomicU16::default);
        if std::mem::take(self.judge.any_surveyed.get_mut()) {
            self.records
                .chunks_mut(self.record_bytes)
                .for_each(|record| *split_record(record).0 = Verdict::zeroed());
        }
    }

    /// Comes to a verdict on the subjects of a tile.
    pub fn judge_tile(
        &mut self,
        tile: &OpenTile,
        tensor: &Tensor<'_>,
        buffers: &mut GuardBuffers<'_>,
    ) {
        for subject in self.judge.subjects_of(tile) {
            self.judge.judge(
                tile,
                subject,
                tensor,
                &mut self.records[subject * self.record_bytes..],
                buffers,
            );
        }
    }

    pub fn verdict(&self, subject: usize) -> &Verdict {
        bytemuck::from_bytes(&self.records[subject * self.record_bytes..][..size_of::<Verdict>()])
    }

    pub fn labels(&self, subject: usize, tile: &OpenTile) -> Labels<'_> {
        Labels::of(
            &tile.run,
            &self.records[subject * self.record_bytes + size_of::<Verdict>()..],
        )
    }

    pub fn verdicts(&self, tile: &OpenTile) -> impl Iterator<Item = &Verdict> {
        self.judge
            .subjects_of(tile)
            .map(|subject| self.verdict(subject))
    }

    /// The passes that a tile needs after the first.
    pub fn passes(&self, tile: &OpenTile) -> usize {
        self.verdicts(tile)
            .map(|verdict| verdict.passes.into())
            .max()
            .unwrap_or(0)
    }

    /// Whether a further pass of a tile is in f64, though the layer is in f32.
    pub fn is_wide(&self, tile: &OpenTile) -> bool {
        self.verdict(self.judge.subjects_of(tile).start)
            .is_wide(tile.pass)
    }

    pub fn has_wide_pass(&self, tile: &OpenTile) -> bool {
        (1..=self.passes(tile)).any(|pass| self.is_wide(&OpenTile { pass, ..*tile }))
    }

    /// Leaves the outputs of a tile's wide passes to plain sums.
    pub fn drop_wide_passes(&mut self, tile: &OpenTile) {
        let (verdict, labels) = split_record(&mut self.records[tile.slot * self.record_bytes..]);
        verdict.drop_wide_passes(
            &mut labels[..tile.run.outputs.iter().map(|span| span.count).product()],
        );
    }

    /// Whether these tiles are in their first pass, and that serves none of their outputs, apart
    /// from the patches.
    pub fn want_only_patches(&self, list: &[OpenTile]) -> bool {
        list[0].pass == 0
            && list
                .iter()
                .all(|tile| self.verdicts(tile).all(Verdict::skips_first))
    }

    /// The sieves of a unit. That of the first pass lets in all that is finite.
    pub fn sieves<T: Real>(&self, unit: &[OpenTile]) -> Sieves<T> {
        let [bounds, factors, undoing] =
            [f64::INFINITY, 1.0, 1.0].map(|value| [T::nearest(value); MAX_WIDTH]);
        let mut sieves = Sieves {
            bounds,
            factors,
            undoing,
        };
        for lane in (0..MAX_WIDTH).take_while(|_| unit[0].pass > 0) {
            let Some(subject) = self.judge.in_lane(unit, lane) else {
                break;
            };
            let pass = unit[if self.judge.has_tiles { lane } else { 0 }].pass;
            [
                sieves.bounds[lane],
                sieves.factors[lane],
                sieves.undoing[lane],
            ] = self.verdict(subject).sieve(pass);
        }
        sieves
    }
}
