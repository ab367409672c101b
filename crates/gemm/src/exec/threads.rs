//! Spreads numbered tasks over the threads of a pool, without allocating. It trusts the pool with
//! nothing: each task is done exactly once, however often an index is called, unless the run is
//! cancelled.
#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use conv_pack::cpu::LINE;

use super::pool::Pool;
use super::shares::{Share, Tasks, ThreadWork};
use super::simulation::Simulation;
use crate::layer::cancel::Cancel;

/// The place of one thread in a run. Whoever holds its lock may use its scratch, and leaves a panic
/// there.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Seat(Mutex<Option<Box<dyn Any + Send>>>);

/// Memory of which each thread takes other parts.
struct Divided<'a> {
    start: *mut u8,
    len: usize,
    lifetime: PhantomData<&'a mut [u8]>,
}

// SAFETY: the memory is reached only through `part`, whose callers keep the threads apart.
unsafe impl Sync for Divided<'_> {}

impl<'a> Divided<'a> {
    fn new(memory: &'a mut [u8]) -> Divided<'a> {
        Divided {
            start: memory.as_mut_ptr(),
            len: memory.len(),
            lifetime: PhantomData,
        }
    }

    /// # Safety
    /// No other part that is in use has any of these bytes.
    unsafe fn part(&self, first: usize, len: usize) -> &'a mut [u8] {
        assert!(first <= self.len && len <= self.len - first);
        // SAFETY: the bytes lie inside, and the caller has them alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}

/// Consecutive units of some memory, which one thread fills.
pub struct Units<'a> {
    pub numbers: Range<usize>,
    pub bytes: &'a mut [u8],
}

impl<'a> Units<'a> {
    /// The number and the bytes of each unit.
    pub fn each(self, unit_bytes: usize) -> impl Iterator<Item = (usize, &'a mut [u8])> {
        self.numbers.zip(self.bytes.chunks_mut(unit_bytes))
    }
}

/// What one thread does with its scratch and its units.
pub type UnitWork<'a> = dyn Fn(&mut [u8], &mut dyn Iterator<Item = Units<'_>>) + Sync + 'a;

/// The threads of one run.
pub struct Team<'a> {
    pub pool: &'a dyn Pool,
    /// A seat and a share for each thread.
    pub seats: &'a mut [Seat],
    pub shares: &'a mut [Share],
    /// The scratch of all threads, of which each gets `bytes_each`.
    pub memory: &'a mut [u8],
    pub bytes_each: usize,
    pub cancel: &'a Cancel,
    /// With this, the calling thread plays all the others.
    pub simulation: Option<&'a mut Simulation>,
}

impl Team<'_> {
    /// Tells a simulation how much of the packed weights the tasks read together.
    pub fn note_weights_read(&mut self, bytes: impl FnOnce() -> usize) {
        if let Some(simulation) = &mut self.simulation {
            simulation.report.weight_bytes_read += bytes();
        }
    }

    /// Calls `work` once for each thread, unless there are fewer tasks than that.
    pub fn spread(&mut self, tasks: usize, work: &ThreadWork<'_>) {
        let Team {
            bytes_each, cancel, ..
        } = *self;
        let threads = self.seats.len().min(tasks).max(1);
        if let Some(simulation) = &mut self.simulation {
            return simulation.spread(threads, tasks, &mut self.memory[..bytes_each], cancel, work);
        }
        for (thread, share) in self.shares[..threads].iter_mut().enumerate() {
            *share = Share::new(tasks, threads, thread);
        }
        // The memory is divided evenly, so that a thread's scratch stays in its place from layer to
        // layer.
        let step = self.memory.len() / LINE / self.seats.len() * LINE;
        assert!(bytes_each <= step, "the scratch of two threads overlaps");
        let memory = Divided::new(self.memory);
        let seats = &self.seats[..threads];
        let shares = &self.shares[..threads];
        let take_seat = |thread: usize| {
            let Some(Ok(mut seat)) = seats.get(thread).map(|seat| seat.0.try_lock()) else {
                return;
            };
            // SAFETY: each seat has other bytes, and its lock is held for as long as they are used.
            let scratch = unsafe { memory.part(thread * step, bytes_each) };
            let mut tasks = Tasks::new(shares, thread, cancel);
            // A pool may be foreign code, which no panic may cross.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(scratch, &mut tasks))) {
                *seat = Some(panic);
            }
        };
        if threads > 1 {
            self.pool.run(threads, &take_seat);
        }
        if shares.iter().any(Share::has_tasks) {
            take_seat(0);
        }
        let panic_of = |seat: &mut Seat| {
            seat.0
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner)
                .take()
        };
        if let Some(panic) = self.seats[..threads].iter_mut().filter_map(panic_of).last() {
            resume_unwind(panic);
        }
    }

    /// Divides `output` into at most so many tasks, each of whole units.
    pub fn divide(
        &mut self,
        output: &mut [u8],
        unit_bytes: usize,
        tasks: usize,
        work: &UnitWork<'_>,
    ) {
        let units = output.len() / unit_bytes;
        let tasks = tasks.min(units);
        // The longer tasks are spread evenly, so that no thread starts with many of them.
        let first_unit = |task: usize| (task as u128 * units as u128 / tasks as u128) as usize;
        let output = Divided::new(output);
        self.spread(tasks, &|scratch, tasks| {
            let units_of = |task: usize| {
                let numbers = first_unit(task)..first_unit(task + 1);
                // SAFETY: the units of two tasks do not overlap, and each task is handed out once.
                let bytes =
                    unsafe { output.part(numbers.start * unit_bytes, numbers.len() * unit_bytes) };
                Units { numbers, bytes }
            };
            work(scratch, &mut tasks.map(units_of))
        });
    }
}
