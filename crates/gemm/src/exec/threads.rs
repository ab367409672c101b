//! Spreads numbered tasks over the threads of the caller's rayon pool, without allocating.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::kernel::bounds::part;

/// Less work than this for each thread, in cycles, is not worth handing over.
const CYCLES_PER_THREAD: f64 = 5_000.0;

/// How long a thread that is done waits for the others, before it goes back to the pool.
const SPINS: usize = 400;
const YIELDS: usize = 1000;

/// How many of the pool's threads a job of about this many cycles should use.
pub fn threads_for(cycles: f64) -> usize {
    rayon::current_num_threads().min((cycles / CYCLES_PER_THREAD) as usize).max(1)
}

/// The consecutive tasks that one thread starts with. It takes them from the front, so that it meets the same data on
/// every run; threads that have run out take them from the back.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Share {
    tasks: Range<usize>,
    claimed: AtomicUsize,
    stolen: AtomicUsize,
}

impl Share {
    fn claim(&self) -> bool {
        self.claimed.fetch_add(1, Relaxed) < self.tasks.len()
    }
}

/// The tasks that fall to one thread. Every task comes out of exactly one of these.
pub struct Tasks<'a> {
    shares: &'a [Share],
    thread: usize,
    front: usize,
    emptied: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied < self.shares.len() {
            let share = &self.shares[(self.thread + self.emptied) % self.shares.len()];
            if !share.claim() {
                self.emptied += 1;
            } else if self.emptied == 0 {
                self.front += 1;
                return Some(share.tasks.start + self.front - 1);
            } else {
                return Some(share.tasks.end - 1 - share.stolen.fetch_add(1, Relaxed));
            }
        }
        None
    }
}

/// A share for each thread, and memory that divides into whole cache lines among them.
pub struct Team<'a> {
    pub memory: &'a mut [u8],
    pub shares: &'a mut [Share],
}

impl Team<'_> {
    /// Calls `work` once for each thread, unless there are fewer tasks than that.
    pub fn spread(&mut self, tasks: usize, work: &(dyn Fn(&mut [u8], Tasks<'_>) + Sync)) {
        let (threads, bytes_each) = (self.shares.len().min(tasks).max(1), self.memory.len() / self.shares.len());
        for (thread, share) in self.shares[..threads].iter_mut().enumerate() {
            *share = Share { tasks: part(tasks, threads, thread), ..Share::default() };
        }
        let (shares, working) = (&self.shares[..threads], AtomicUsize::new(0));
        fork(0..threads, &mut self.memory[..threads * bytes_each], &|thread, memory| {
            working.fetch_add(1, Relaxed);
            work(memory, Tasks { shares, thread, front: 0, emptied: 0 });
            working.fetch_sub(1, Relaxed);
            // Back in the pool it would fall asleep within microseconds, and be late for the next layer.
            for turn in (0..SPINS + YIELDS).take_while(|_| working.load(Relaxed) > 0) {
                if turn < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
            }
        });
    }
}

fn fork(threads: Range<usize>, memory: &mut [u8], work: &(dyn Fn(usize, &mut [u8]) + Sync)) {
    if threads.len() == 1 {
        return work(threads.start, memory);
    }
    let half = threads.len() / 2;
    let (left, right) = memory.split_at_mut(memory.len() / threads.len() * half);
    let middle = threads.start + half;
    rayon::join(|| fork(threads.start..middle, left, work), || fork(middle..threads.end, right, work));
}
