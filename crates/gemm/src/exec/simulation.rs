//! Estimates the time of a run on more cores than the machine has.
//!
//! The calling thread plays each thread in turn, and times its tasks. The real
//! [scheduler](super::shares) deals them out, by the times that they took in earlier runs. A thread
//! starts afresh, so it reuses nothing that another has made.

use std::time::Instant;

use super::shares::{Share, Tasks, ThreadWork};
use crate::layer::cancel::Cancel;

/// What each wait for all threads adds.
const WAIT_SECONDS: f64 = 2e-6;

/// What the runs since the last report would have been on the simulated cores.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Simulated {
    /// How much sooner they would have ended.
    pub saved_seconds: f64,
    /// The packed weights that all threads would have read together.
    pub weight_bytes_read: usize,
    /// The most scratch that all threads would have needed together.
    pub workspace_bytes: usize,
}

pub struct Simulation {
    pub cores: usize,
    pub report: Simulated,
    /// For each run of the pool since the last report, the times of each task.
    histories: Vec<Vec<History>>,
    pool_runs: usize,
}

impl Simulation {
    pub fn new(cores: usize) -> Simulation {
        Simulation {
            cores,
            report: Simulated::default(),
            histories: Vec::new(),
            pool_runs: 0,
        }
    }

    /// The runs after a report are taken to repeat those before it.
    pub fn take_report(&mut self) -> Simulated {
        self.pool_runs = 0;
        std::mem::take(&mut self.report)
    }

    /// Does one run of the pool. All threads get the same scratch, which is thus as warm as their
    /// own would be.
    pub fn spread(
        &mut self,
        threads: usize,
        tasks: usize,
        scratch: &mut [u8],
        cancel: &Cancel,
        work: &ThreadWork<'_>,
    ) {
        let start = Instant::now();
        self.histories
            .resize_with(self.histories.len().max(self.pool_runs + 1), Vec::new);
        let histories = &mut self.histories[self.pool_runs];
        self.pool_runs += 1;
        if histories.len() != tasks {
            *histories = vec![History::default(); tasks];
        }
        let seconds: Vec<f64> = histories.iter().map(History::seconds).collect();
        let mut longest = 0.0;
        for own in deal(&seconds, threads, cancel) {
            play(&own, histories, scratch, work);
            longest = own
                .iter()
                .map(|&task| histories[task].seconds())
                .sum::<f64>()
                .max(longest);
        }
        let wait = if threads > 1 { WAIT_SECONDS } else { 0.0 };
        self.report.saved_seconds += start.elapsed().as_secs_f64() - (longest + wait);
    }
}

/// The latest times of one task.
///
/// Playing many threads takes long enough to meet an interrupt nearly always, which would count
/// against whichever thread it hits. So a task's time is the median of its last three.
#[derive(Clone, Default)]
struct History {
    /// The task that its thread did before it. What that one left can be reused, so times after
    /// another do not count.
    after: Option<usize>,
    times: Vec<f64>,
}

impl History {
    fn add(&mut self, after: Option<usize>, seconds: f64) {
        let kept = if after == self.after { 2 } else { 0 };
        self.times.truncate(kept);
        self.times.insert(0, seconds);
        self.after = after;
    }

    /// A task that has not run yet counts as longer than any real one.
    fn seconds(&self) -> f64 {
        let mut times = self.times.clone();
        times.sort_by(f64::total_cmp);
        times
            .get(times.len().saturating_sub(1) / 2)
            .copied()
            .unwrap_or(1e9)
    }
}

/// The tasks of each thread, if they take these times.
fn deal(seconds: &[f64], threads: usize, cancel: &Cancel) -> Vec<Vec<usize>> {
    let shares: Vec<_> = (0..threads)
        .map(|thread| Share::new(seconds.len(), threads, thread))
        .collect();
    let mut sources: Vec<_> = (0..threads)
        .map(|thread| Tasks::new(&shares, thread, cancel))
        .collect();
    let mut clocks = vec![0.0_f64; threads];
    let mut dealt = vec![Vec::new(); threads];
    loop {
        let first_free = (0..threads)
            .min_by(|&a, &b| clocks[a].total_cmp(&clocks[b]))
            .expect("a run has a thread");
        let Some(task) = sources[first_free].next() else {
            return dealt;
        };
        clocks[first_free] += seconds[task];
        dealt[first_free].push(task);
    }
}

/// Does the tasks of one thread, and notes their times. The first includes that of starting the
/// thread's work.
fn play(own: &[usize], histories: &mut [History], scratch: &mut [u8], work: &ThreadWork<'_>) {
    // When the thread asked for each task.
    let mut asked = Vec::with_capacity(own.len() + 1);
    let mut tasks = own.iter().copied();
    let mut timed = std::iter::from_fn(|| {
        asked.push(Instant::now());
        tasks.next()
    });
    let mut start = Instant::now();
    work(scratch, &mut timed);
    let mut after = None;
    for (&task, &end) in own.iter().zip(asked.iter().skip(1)) {
        histories[task].add(after, (end - start).as_secs_f64());
        after = Some(task);
        start = end;
    }
}
