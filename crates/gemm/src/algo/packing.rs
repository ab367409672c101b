//! What the packers of several algorithms have in common.

use std::sync::Mutex;

use crate::layer::cancel::Cancel;

/// Fewer packed weights than this are not worth starting a thread.
const WEIGHTS_PER_THREAD: usize = 1 << 17;

/// Whether integer weights fit i8 without their zero point.
pub fn fit_bytes(weights: &[f64]) -> bool {
    weights.iter().fold(true, |all, weight| all & (-128.0..=127.0).contains(weight))
}

/// Does each of `count` jobs, which pack so many weights in all, on threads of its own. A rayon pool would run the
/// caller's other tasks meanwhile, and one of them may wait for a lock that the caller holds around planning.
pub fn share_out<T>(
    jobs: impl Iterator<Item = T> + Send,
    [count, weights]: [usize; 2],
    cancel: &Cancel,
    work: impl Fn(T) + Sync,
) {
    let jobs = Mutex::new(jobs);
    on_threads(count.min(weights / WEIGHTS_PER_THREAD), &|| {
        std::iter::from_fn(|| jobs.lock().ok()?.next()).take_while(|_| !cancel.is_cancelled()).for_each(&work)
    })
}

fn on_threads(most: usize, drain: &(dyn Fn() + Sync)) {
    let allowed = match rayon::current_thread_index() {
        _ if most <= 1 => return drain(),
        Some(_) => rayon::current_num_threads(),
        None => std::thread::available_parallelism().map_or(1, usize::from),
    };
    std::thread::scope(|scope| {
        // A thread that cannot be started leaves its jobs to the others.
        (1..allowed.min(most)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, drain)));
        drain()
    })
}
