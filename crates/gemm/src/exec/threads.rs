//! Spreads numbered tasks over the threads of a pool, without allocating. It trusts the pool with nothing: each task is
//! done exactly once, however often an index is called, unless the run is cancelled.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use conv_pack::Buffer;

use super::pool::Pool;
use crate::kernel::bounds::part;
use crate::layer::cancel::Cancel;

/// The consecutive tasks that one thread starts with. It takes them from the front, so that it meets the same data on
/// every run; threads that have run out take them from the back.
#[derive(Debug, Default)]
struct Share {
    tasks: Range<usize>,
    claimed: AtomicUsize,
    begun: AtomicUsize,
    stolen: AtomicUsize,
}

impl Share {
    fn has_tasks(&self) -> bool {
        self.claimed.load(Relaxed) < self.tasks.len()
    }

    /// Looking first leaves the cache line of an empty share to all who read it.
    fn claim(&self) -> bool {
        self.has_tasks() && self.claimed.fetch_add(1, Relaxed) < self.tasks.len()
    }
}

/// What only the thread in a seat touches.
#[derive(Debug, Default)]
pub struct Belongings {
    pub memory: Buffer,
    panic: Option<Box<dyn Any + Send>>,
}

/// The place of one thread in a run.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Seat {
    share: Share,
    belongings: Mutex<Belongings>,
}

impl Seat {
    pub fn belongings(&mut self) -> &mut Belongings {
        self.belongings.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bytes(&self) -> usize {
        self.belongings.lock().map_or(0, |own| own.memory.bytes())
    }
}

/// The tasks that fall to one thread. Every task comes out of exactly one of these.
pub struct Tasks<'a> {
    seats: &'a [Seat],
    thread: usize,
    emptied: usize,
    cancel: &'a Cancel,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.cancel.is_cancelled() {
            return None;
        }
        while self.emptied < self.seats.len() {
            let share = &self.seats[(self.thread + self.emptied) % self.seats.len()].share;
            if !share.claim() {
                self.emptied += 1;
            } else if self.emptied == 0 {
                return Some(share.tasks.start + share.begun.fetch_add(1, Relaxed));
            } else {
                return Some(share.tasks.end - 1 - share.stolen.fetch_add(1, Relaxed));
            }
        }
        None
    }
}

/// A seat for each thread, with at least `bytes_each` of memory.
pub struct Team<'a> {
    pub pool: &'a dyn Pool,
    pub seats: &'a mut [Seat],
    pub bytes_each: usize,
    pub cancel: &'a Cancel,
}

impl Team<'_> {
    /// Calls `work` once for each thread, unless there are fewer tasks than that.
    pub fn spread(&mut self, tasks: usize, work: &(dyn Fn(&mut [u8], Tasks<'_>) + Sync)) {
        let (threads, bytes_each) = (self.seats.len().min(tasks).max(1), self.bytes_each);
        for (thread, seat) in self.seats[..threads].iter_mut().enumerate() {
            seat.share = Share { tasks: part(tasks, threads, thread), ..Share::default() };
        }
        let seats = &self.seats[..threads];
        let cancel = self.cancel;
        let take_seat = move |thread: usize| {
            let Some(Ok(mut own)) = seats.get(thread).map(|seat| seat.belongings.try_lock()) else { return };
            let memory = &mut own.memory.as_mut_slice()[..bytes_each];
            let tasks = Tasks { seats, thread, emptied: 0, cancel };
            // A pool may be foreign code, which no panic may cross.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(memory, tasks))) {
                own.panic = Some(panic);
            }
        };
        if threads > 1 {
            self.pool.run(threads, &take_seat);
        }
        if seats.iter().any(|seat| seat.share.has_tasks()) {
            take_seat(0);
        }
        if let Some(panic) = self.seats[..threads].iter_mut().filter_map(|seat| seat.belongings().panic.take()).last() {
            resume_unwind(panic);
        }
    }
}
