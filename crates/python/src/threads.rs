//! The package's own pool. Rayon's global one could be neither resized nor replaced after a fork.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::{env, hint, io, thread};

use conv_gemm::Workspace;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::shared_pool::SharedPool;
use crate::signals::Signals;
use crate::torch::TorchPool;

/// Fewer cycles take less time than waking the pool does.
const WORK_FOR_A_POOL: usize = 150_000;
/// A thread keeps no larger workspace for its next call.
const MOST_KEPT_BYTES: usize = 1 << 30;
/// Even on the hardest data, a call of fewer cycles ends before Ctrl-C would be seen.
const BRIEF_WORK: usize = 5_000_000;
const MAX_THREADS: usize = 1024;
/// Far more than a thread needs to start. glibc takes a block of this size from the system, never
/// from its own heap.
const ROOM_FOR_A_THREAD: usize = 32 << 20;

struct State {
    /// The number of threads, which is 0 until it is set or first needed.
    threads: usize,
    started: Option<Started>,
}

struct Started {
    pool: Arc<SharedPool>,
    /// The process that started the pool.
    process: u32,
}

/// The kinds of workspace. A calling thread keeps one of each.
#[derive(Clone, Copy)]
enum Slot {
    Alone,
    OwnPool,
    TorchPool,
}

/// Only a holder of the GIL locks the state, so a fork never finds it locked.
fn state(_: Python<'_>) -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        threads: 0,
        started: None,
    });
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    // A child has its parent's pool without the threads, and may not even drop it.
    std::mem::forget(
        state
            .started
            .take_if(|started| started.process != std::process::id()),
    );
    if state.threads == 0 {
        state.threads = default_threads().min(MAX_THREADS);
    }
    state
}

fn default_threads() -> usize {
    // OpenMP's variable may list a number for each level of nesting.
    let read = |name| {
        env::var(name)
            .ok()?
            .split(',')
            .next()?
            .trim()
            .parse()
            .ok()
            .filter(|&threads| threads > 0)
    };
    let chosen = read("RAYON_NUM_THREADS").or_else(|| read("OMP_NUM_THREADS"));
    chosen.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from))
}

/// The small allocations of a thread that starts abort the process if they fail, so a large one is
/// tried first.
fn check_room() -> io::Result<()> {
    let mut room = Vec::<u8>::new();
    room.try_reserve_exact(ROOM_FOR_A_THREAD)?;
    hint::black_box(room);
    Ok(())
}

fn start_pool(threads: usize) -> io::Result<ThreadPool> {
    let (started, wait) = mpsc::sync_channel(threads);
    let spawn = |worker: ThreadBuilder| {
        check_room()?;
        thread::Builder::new().spawn(|| worker.run())?;
        // One at a time, or the next would count on room that this one is about to take.
        wait.recv().map_err(io::Error::other)
    };
    check_room()?;
    let builder = ThreadPoolBuilder::new()
        .num_threads(threads)
        .start_handler(move |_| _ = started.send(()));
    builder
        .spawn_handler(spawn)
        .build()
        .map_err(io::Error::other)
}

/// Sets how many threads each later call may use. At first that is `RAYON_NUM_THREADS`, or else
/// `OMP_NUM_THREADS`, or else the number of CPUs that the process may run on.
#[pyfunction]
pub fn set_num_threads(py: Python<'_>, n: &Bound<'_, PyAny>) -> PyResult<()> {
    let threads = n
        .extract()
        .ok()
        .filter(|threads| (1..=MAX_THREADS).contains(threads));
    let threads = threads.ok_or_else(|| {
        PyValueError::new_err(format!("{n:?} threads: expected 1 to {MAX_THREADS}"))
    })?;
    let mut state = state(py);
    if state.threads != threads {
        *state = State {
            threads,
            started: None,
        };
    }
    Ok(())
}

/// How many threads a call may use.
#[pyfunction]
pub fn get_num_threads(py: Python<'_>) -> usize {
    state(py).threads
}

/// What a call runs on.
pub enum Threads {
    Alone,
    Own(Arc<SharedPool>),
    /// The package's own pool if it is free, for work of about a millisecond at most.
    Brief(Arc<SharedPool>),
    Torch(TorchPool),
}

impl Threads {
    /// The threads for a call of about so many cycles.
    pub fn for_work(py: Python<'_>, work: usize) -> PyResult<Threads> {
        if work < WORK_FOR_A_POOL || state(py).threads == 1 {
            return Ok(Threads::Alone);
        }
        Ok(match Threads::pool(py)? {
            Threads::Own(pool) if work < BRIEF_WORK => Threads::Brief(pool),
            threads => threads,
        })
    }

    /// The pool, even if it has only one thread.
    pub fn pool(py: Python<'_>) -> PyResult<Threads> {
        let mut state = state(py);
        if state.started.is_none() {
            let pool = start_pool(state.threads).map_err(|error| {
                PyMemoryError::new_err(format!("cannot start {} threads: {error}", state.threads))
            })?;
            state.started = Some(Started {
                pool: Arc::new(SharedPool::new(pool)),
                process: std::process::id(),
            });
        }
        Ok(state
            .started
            .as_ref()
            .map_or(Threads::Alone, |started| Threads::Own(started.pool.clone())))
    }

    /// Does `work` without the GIL, and lends it a workspace of the calling thread, whose flag
    /// Ctrl-C sets. It returns only when all threads have left the work.
    pub fn run<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Workspace) -> conv_gemm::Result<R> + Send,
    ) -> PyResult<R> {
        thread_local! {
            static WORKSPACES: [Cell<Option<Workspace>>; 3] = Default::default();
        }
        // A brief call does not wait for another thread's.
        let brief_turn = if let Threads::Brief(pool) = self {
            pool.try_take()
        } else {
            None
        };
        let slot = match self {
            Threads::Brief(_) if brief_turn.is_some() => Slot::OwnPool,
            Threads::Alone | Threads::Brief(_) => Slot::Alone,
            Threads::Own(_) => Slot::OwnPool,
            Threads::Torch(_) => Slot::TorchPool,
        };
        let new = || match self {
            Threads::Torch(pool) => Workspace::on(Arc::new(*pool)),
            _ if matches!(slot, Slot::Alone) => Workspace::single_threaded(),
            _ => Workspace::new(),
        };
        // The workspace leaves its slot, since a signal's handler may call the package again.
        let mut workspace = WORKSPACES
            .with(|slots| slots[slot as usize].take())
            .unwrap_or_else(new);
        let signals = Signals::of_this_thread();
        workspace.set_cancel(signals.cancel.clone());
        let outcome = py.detach(|| match (self, brief_turn) {
            (_, Some(turn)) => turn.run_briefly(|| work(&mut workspace)),
            (Threads::Own(pool), _) => pool
                .take(&signals.cancel)?
                .run(&signals.cancel, || work(&mut workspace)),
            _ => work(&mut workspace),
        });
        let kept = Some(workspace).filter(|workspace| workspace.bytes() <= MOST_KEPT_BYTES);
        WORKSPACES.with(|slots| slots[slot as usize].set(kept));
        signals.outcome(outcome)
    }
}
