//! Deals numbered tasks out to threads. Each thread starts on a share of its own, and then takes
//! over from the others.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::kernel::bounds::part;
use crate::layer::cancel::Cancel;

/// The consecutive tasks that one thread starts with. It takes them from the front, so that it
/// meets the same data on every run; threads that have run out take them from the back.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Share {
    tasks: Range<usize>,
    claimed: AtomicUsize,
    begun: AtomicUsize,
    stolen: AtomicUsize,
}

impl Share {
    pub fn new(tasks: usize, threads: usize, thread: usize) -> Share {
        Share {
            tasks: part(tasks, threads, thread),
            ..Share::default()
        }
    }

    pub fn has_tasks(&self) -> bool {
        self.claimed.load(Relaxed) < self.tasks.len()
    }

    /// Looking first leaves the cache line of an empty share to all who read it.
    fn claim(&self) -> bool {
        self.has_tasks() && self.claimed.fetch_add(1, Relaxed) < self.tasks.len()
    }
}

/// The tasks that fall to one thread. Every task comes out of exactly one of these.
pub struct Tasks<'a> {
    shares: &'a [Share],
    thread: usize,
    /// How many shares it has found empty, from its own on.
    emptied: usize,
    cancel: &'a Cancel,
}

impl<'a> Tasks<'a> {
    pub fn new(shares: &'a [Share], thread: usize, cancel: &'a Cancel) -> Tasks<'a> {
        Tasks {
            shares,
            thread,
            emptied: 0,
            cancel,
        }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.cancel.is_cancelled() {
            return None;
        }
        while self.emptied < self.shares.len() {
            let share = &self.shares[(self.thread + self.emptied) % self.shares.len()];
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

/// What one thread does with its scratch and the numbers of its tasks.
pub type ThreadWork<'a> = dyn Fn(&mut [u8], &mut dyn Iterator<Item = usize>) + Sync + 'a;
