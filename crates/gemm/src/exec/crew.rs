//! Keeps the threads of a pool through a series of runs.
//!
//! The whole series is one run of the pool. The thread that starts first is the *leader*, and does
//! the series. The others are *helpers*, and wait at their posts for its jobs. The leader does any
//! job that no helper has taken, so it never waits for a thread that has not started.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::pool::Pool;

/// A thread that has waited for so many turns lets others have its core.
const SPINS: usize = 1000;
/// A helper leaves if the leader offers no job for this long. The leader may be waiting for the
/// helper's own thread.
const PATIENCE: Duration = Duration::from_millis(50);
/// So may a job that uses the pool itself. A helper that is done with its part waits this long for
/// the rest.
const PATIENCE_IN_A_JOB: Duration = Duration::from_secs(10);
const NO_LEADER: usize = usize::MAX;

// The states of a post.
const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const TAKEN: u8 = 2;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Where the leader meets one helper.
#[derive(Default)]
#[repr(align(128))]
struct Post {
    state: AtomicU8,
    /// A [`Job`] that lives as long as the state is not idle.
    job: AtomicPtr<()>,
}

impl Post {
    fn take(&self) -> bool {
        self.state.load(Relaxed) == OFFERED
            && self
                .state
                .compare_exchange(OFFERED, TAKEN, Acquire, Relaxed)
                .is_ok()
    }
}

/// A pool for the leader alone, whose threads are the helpers.
pub struct Crew {
    /// One for each index of a job. Index 0 is the leader's own.
    posts: Vec<Post>,
    /// The index that the leader has in the lending pool.
    leader: AtomicUsize,
    is_dismissed: AtomicBool,
    has_job: AtomicBool,
}

impl Crew {
    pub fn new(threads: usize) -> Crew {
        let posts = (0..threads).map(|_| Post::default()).collect();
        Crew {
            posts,
            leader: AtomicUsize::new(NO_LEADER),
            is_dismissed: false.into(),
            has_job: false.into(),
        }
    }

    /// Calls `series` once, on a thread of `pool`, while the other threads serve the runs of this
    /// crew.
    pub fn serve(&self, pool: &dyn Pool, series: &mut (dyn FnMut() + Send)) {
        self.leader.store(NO_LEADER, Relaxed);
        self.is_dismissed.store(false, Relaxed);
        let series = Mutex::new(series);
        let panic = Mutex::new(None);
        let take_part = |index: usize| match self
            .leader
            .compare_exchange(NO_LEADER, index, Relaxed, Relaxed)
        {
            Ok(_) => {
                let mut series = series.lock().unwrap_or_else(PoisonError::into_inner);
                let outcome = catch_unwind(AssertUnwindSafe(&mut **series));
                self.is_dismissed.store(true, Relaxed);
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = outcome.err();
            }
            Err(leader) => self.help(if index == 0 { leader } else { index }),
        };
        pool.run(self.posts.len(), &take_part);
        if self.leader.load(Relaxed) == NO_LEADER {
            take_part(0);
        }
        if let Some(panic) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }

    fn help(&self, index: usize) {
        let Some(post) = self.posts.get(index) else {
            return;
        };
        let mut turns = 0;
        // The patience that it has been waiting with, and since when.
        let mut waiting: Option<(Duration, Instant)> = None;
        while !self.is_dismissed.load(Relaxed) {
            if post.take() {
                // SAFETY: `run` stored the job before it offered it, and does not return until the
                // post is idle again.
                let job = unsafe { *post.job.load(Relaxed).cast::<Job<'_>>() };
                job(index);
                post.state.store(IDLE, Release);
                turns = 0;
            }
            pause(&mut turns);
            let patience = if self.has_job.load(Relaxed) {
                PATIENCE_IN_A_JOB
            } else {
                PATIENCE
            };
            if turns < SPINS {
                waiting = None;
                continue;
            }
            let (_, since) = *waiting.insert(
                waiting
                    .filter(|&(own, _)| own == patience)
                    .unwrap_or_else(|| (patience, Instant::now())),
            );
            if since.elapsed() > patience {
                return;
            }
        }
    }
}

/// Only workspaces run jobs on a crew, and their jobs never panic.
impl Pool for Crew {
    fn threads(&self) -> usize {
        self.posts.len()
    }

    fn run(&self, count: usize, job: Job<'_>) {
        let posts = &self.posts[..count];
        // A workspace that was moved out of its series still has the crew, so two runs may meet
        // here.
        if self.has_job.swap(true, Acquire) {
            return (0..count).for_each(job);
        }
        for post in &posts[1..] {
            post.job.store((&raw const job).cast_mut().cast(), Relaxed);
            post.state.store(OFFERED, Release);
        }
        job(0);
        for (index, post) in posts.iter().enumerate().skip(1) {
            if post.take() {
                job(index);
                post.state.store(IDLE, Relaxed);
            }
            let mut turns = 0;
            while post.state.load(Acquire) != IDLE {
                pause(&mut turns);
            }
        }
        self.has_job.store(false, Release);
    }
}

fn pause(turns: &mut usize) {
    *turns += 1;
    if *turns < SPINS {
        std::hint::spin_loop()
    } else {
        std::thread::yield_now()
    }
}
