//! Lets all threads share one block of a transform.
//!
//! A thread that has only a few tiles reads all the weights for them, or repeats the transform of
//! the input for a few columns, or has nothing to do. Where that would cost more, the threads go
//! through each block together:
//!
//! 1. they transform the inputs, divided by tile, line or channel;
//! 2. they multiply, divided by position or frequency, so that each weight is read by one thread;
//! 3. they transform back and finish, divided by tile, line or column.
//!
//! Each *stage* is one run of the pool, so no task waits for another. In it, a thread may read all
//! that earlier stages wrote, and writes only a part that is its alone. Every sum has the same
//! terms in the same order as on one thread.

use super::division::{Grain, Scope, Task, TaskWork};
use super::input::Input;
use super::split::{Overheads, Split};
use super::threads::{Team, UnitWork};

/// The scratch that each thread may bring to a shared block, even if it needs less by itself.
pub const POOLED_BYTES: usize = 3 << 20;
/// A block stays in the last cache between its stages if it has this size, or this much for each
/// thread.
const CACHED_BYTES: usize = 16 << 20;
const CACHED_BYTES_EACH: usize = 1 << 20;
/// A stage has about this many tasks for each thread, so that the threads end together.
pub const TASKS_EACH: usize = 6;
/// Shared transforms take this many times as long, because each stage finds its operands in the
/// caches of other cores.
const SHARING_COST: f64 = 2.0;
/// So few threads hardly compete for the memory, and share a block only if that is this many times
/// as quick.
const FEW_THREADS: usize = 4;
const FEW_THREADS_MARGIN: f64 = 1.12;
/// The cycles that the three stages of a block lose to waiting for all threads.
const WAITING_CYCLES: f64 = 30_000.0;
/// A shorter run could gain so little that even weighing it would not pay.
pub const LEAST_SHARED_CYCLES: f64 = 4.0 * WAITING_CYCLES;

/// An algorithm whose blocks can be shared.
pub trait Staged {
    fn overheads(&self) -> Overheads;

    /// How the threads would share the blocks of a batch, if a block fits their memory.
    fn sharing(&self, batch: usize, sharers: Sharers) -> Option<Sharing>;

    /// Does the block of the stages, and writes each of its outputs once. `memory` has any
    /// contents.
    fn run_shared(
        &self,
        input: &Input<'_>,
        sharing: &Sharing,
        memory: &mut [u8],
        stages: &mut Stages<'_, '_>,
    );
}

/// The threads that may share blocks.
#[derive(Clone, Copy, Debug)]
pub struct Sharers {
    /// The threads that the stages are cut for.
    pub threads: usize,
    /// The threads that really have scratch, and the most for each. Only tests make these fewer.
    pub seats: usize,
    pub bytes_each: usize,
}

impl Sharers {
    /// The size that a block should keep to. Each further block reads the weights again, so large
    /// ones allow more.
    pub fn wanted_bytes(&self, weight_bytes: usize) -> usize {
        let cached = CACHED_BYTES.max(self.seats * CACHED_BYTES_EACH);
        self.room(0).min(cached.max(2 * weight_bytes))
    }

    /// The most memory for a block, if each thread keeps so much for itself.
    pub fn room(&self, own_bytes: usize) -> usize {
        self.bytes_each
            .saturating_sub(own_bytes)
            .saturating_mul(self.seats)
    }
}

/// How the blocks of a batch are shared.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    /// Each of its tasks is one block.
    pub blocks: Split,
    /// The threads that the stages are cut for.
    pub threads: usize,
    /// The speed-up of the stage that divides worst.
    pub speedup: f64,
    /// The memory of a block, and the scratch of each thread.
    pub block_bytes: usize,
    pub own_bytes: usize,
}

impl Sharing {
    /// Its time, in the units of [`Split::longest_work`], for a run that takes one thread so many
    /// cycles.
    pub(super) fn work(&self, overheads: Overheads, cycles: f64) -> f64 {
        let all = self.blocks.longest_work(
            1,
            Overheads {
                input_columns: SHARING_COST * overheads.input_columns,
                ..overheads
            },
        );
        let waiting = all * WAITING_CYCLES * self.blocks.len() as f64 / cycles;
        let margin = if self.threads <= FEW_THREADS {
            FEW_THREADS_MARGIN
        } else {
            1.0
        };
        margin * all / self.speedup + waiting
    }
}

/// The threads of a run, on one block.
pub struct Stages<'a, 't> {
    pub(super) team: &'a mut Team<'t>,
    pub(super) block: Task<'a>,
    pub(super) threads: usize,
}

impl<'a> Stages<'a, '_> {
    pub fn scope(&self) -> Scope<'a> {
        Scope::clone(&self.block)
    }

    /// Tells a simulation how much of the packed weights the threads have read together.
    pub fn note_weights_read(&mut self, bytes: usize) {
        self.team.note_weights_read(|| bytes);
    }

    /// A stage that fills some memory, which the threads divide in units of so many bytes.
    pub fn fill(&mut self, memory: &mut [u8], unit_bytes: usize, work: &UnitWork<'_>) {
        self.team
            .divide(memory, unit_bytes, TASKS_EACH * self.threads, work);
    }

    /// A stage that writes outputs, which the threads divide in tasks of this size.
    pub fn finish(&mut self, grain: Grain, work: &TaskWork<'_>) {
        self.block.divide(grain, self.team, work);
    }
}
