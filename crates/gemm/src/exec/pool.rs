//! Where the threads of a run come from.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Threads that the caller lends to the runs of a [`Workspace`](crate::Workspace::on), in place of
/// rayon's.
///
/// The engine hands out the tasks itself, so a pool only has to get each thread started. Whatever
/// it does, the output is the same.
///
/// ```
/// use conv_gemm::{Conv, Pool, Workspace};
/// use std::sync::Arc;
///
/// struct Fresh;
///
/// impl Pool for Fresh {
///     fn threads(&self) -> usize {
///         4
///     }
///
///     fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| {
///             (0..count).for_each(|index| drop(scope.spawn(move || work(index))))
///         });
///     }
/// }
///
/// let double = Conv::new(&[2.0_f32], &[1, 1, 1]);
/// let mut workspace = Workspace::on(Arc::new(Fresh));
/// assert_eq!(
///     double.run(&[3.0; 100_000], &[100_000], &mut workspace)?.0,
///     [6.0; 100_000]
/// );
/// # Ok::<(), conv_gemm::Error>(())
/// ```
pub trait Pool: Send + Sync {
    /// The most threads that the next run may use.
    fn threads(&self) -> usize;

    /// Calls `work` with each index below `count`, each on a thread of its own if it can, and waits
    /// for them all.
    ///
    /// `work` never panics and never waits for another index to start. An index gets the same part
    /// of each layer, so it is fastest on the same thread each time.
    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync));
}

/// The calling thread.
pub struct Alone;

impl Pool for Alone {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(work)
    }
}

/// The rayon pool that the caller is in.
pub struct Rayon;

/// How long a thread that is done waits for the others, before it goes back to the pool.
const SPINS: usize = 400;
const YIELDS: usize = 1000;

impl Pool for Rayon {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let working = AtomicUsize::new(0);
        fork(0..count, &|index| {
            working.fetch_add(1, Relaxed);
            work(index);
            working.fetch_sub(1, Relaxed);
            // Back in the pool it would fall asleep within microseconds, and be late for the next
            // layer.
            for turn in (0..SPINS + YIELDS).take_while(|_| working.load(Relaxed) > 0) {
                if turn < SPINS {
                    std::hint::spin_loop()
                } else {
                    std::thread::yield_now()
                }
            }
        });
    }
}

fn fork(indices: Range<usize>, work: &(dyn Fn(usize) + Sync)) {
    if indices.len() == 1 {
        return work(indices.start);
    }
    let middle = indices.start + indices.len() / 2;
    rayon::join(
        || fork(indices.start..middle, work),
        || fork(middle..indices.end, work),
    );
}
