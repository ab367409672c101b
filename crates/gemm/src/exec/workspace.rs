use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use conv_pack::{Buffer, Result};

use super::pool::{Alone, Pool, Rayon};
use super::split::Split;
use super::threads::{Seat, Team};
use crate::layer::cancel::Cancel;

/// Less work than this for each thread, in cycles, is not worth handing over.
const CYCLES_PER_THREAD: f64 = 10_000.0;

/// Scratch memory for runs, and the threads that they use. It grows on demand, and one serves any number of plans, one
/// run at a time.
///
/// Once it has grown, a run from inside a rayon pool allocates nothing, except on [`Isa::Portable`](crate::Isa).
#[derive(Default)]
pub struct Workspace {
    seats: Vec<Seat>,
    splits: Vec<Split>,
    pool: Option<AssertUnwindSafe<Arc<dyn Pool>>>,
    cancel: Arc<Cancel>,
    /// The threads that runs are cut for, in place of those that they are worth.
    cut_for: Option<usize>,
}

fn or_rayon(pool: &Option<AssertUnwindSafe<Arc<dyn Pool>>>) -> &dyn Pool {
    pool.as_ref().map_or(&Rayon, |pool| &*pool.0)
}

impl Workspace {
    /// An empty workspace whose runs use the rayon pool that they are called in.
    pub fn new() -> Workspace {
        Workspace::default()
    }

    /// An empty workspace whose runs use these threads. They neither use a rayon pool nor start one.
    pub fn on(pool: Arc<dyn Pool>) -> Workspace {
        Workspace { pool: Some(AssertUnwindSafe(pool)), ..Workspace::default() }
    }

    /// The same for runs that stay on the calling thread.
    pub fn single_threaded() -> Workspace {
        Workspace::on(Arc::new(Alone))
    }

    /// For tests: an empty workspace whose runs are cut into the tasks that so many threads would get, however small the
    /// layer is. The threads of the current pool then do them.
    #[doc(hidden)]
    pub fn cut_for(threads: usize) -> Workspace {
        Workspace { cut_for: Some(threads.max(1)), ..Workspace::default() }
    }

    /// Lets a flag end its runs early, and the planning that [`Conv::run`](crate::Conv::run) does for them. It takes the
    /// place of the flag before it.
    pub fn set_cancel(&mut self, cancel: Arc<Cancel>) {
        self.cancel = cancel;
    }

    /// The flag that ends its runs. A new workspace has one of its own.
    pub fn cancel(&self) -> &Cancel {
        &self.cancel
    }

    /// How many threads a run of about this many cycles should use.
    pub(super) fn threads_for(&self, cycles: f64) -> usize {
        let worthwhile = || or_rayon(&self.pool).threads().min((cycles / CYCLES_PER_THREAD) as usize).max(1);
        self.cut_for.unwrap_or_else(worthwhile)
    }

    /// The size that it has grown to.
    pub fn bytes(&self) -> usize {
        self.seats.iter().map(Seat::bytes).sum()
    }

    /// Memory for the threads of one run, with any contents, and a list to keep its tasks in.
    pub(super) fn team(&mut self, threads: usize, bytes_each: usize) -> Result<(Team<'_>, &mut Vec<Split>)> {
        let pool = or_rayon(&self.pool);
        let threads = if self.cut_for.is_some() { pool.threads() } else { threads };
        self.seats.resize_with(threads.max(self.seats.len()), Seat::default);
        let seats = &mut self.seats[..threads];
        for memory in seats.iter_mut().map(|seat| &mut seat.belongings().memory) {
            if memory.bytes() < bytes_each {
                // Free first, so that the old and the new never add up.
                *memory = Buffer::default();
                *memory = Buffer::zeros::<u8>(bytes_each)?;
            }
            if cfg!(debug_assertions) {
                // As NaN, which shows in the output if anything is read before it is written.
                memory.as_mut_slice::<u8>()[..bytes_each].fill(0xff);
            }
        }
        Ok((Team { pool, seats, bytes_each, cancel: &self.cancel }, &mut self.splits))
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}
