use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use conv_pack::cpu::LINE;
use conv_pack::{Buffer, Result};

use super::crew::Crew;
use super::pool::{Alone, Pool, Rayon};
use super::shares::Share;
use super::simulation::{Simulated, Simulation};
use super::split::Split;
use super::stages::Sharers;
use super::threads::{Seat, Team};
use crate::layer::cancel::Cancel;

/// Less work than this for each thread, in cycles, is not worth handing over.
const CYCLES_PER_THREAD: f64 = 10_000.0;
/// No stage of a shared block is cut for more threads.
const MOST_SHARERS: usize = 4096;

/// Scratch memory for runs, and the threads that they use. It grows on demand, and one serves any
/// number of plans, one run at a time.
///
/// Once it has grown, a run from inside a rayon pool allocates nothing, except on
/// [`Isa::Portable`](crate::Isa). An FFT also transforms its weights once more when it first meets
/// data that spans many orders of magnitude.
#[derive(Default)]
pub struct Workspace {
    seats: Vec<Seat>,
    shares: Vec<Share>,
    /// The scratch of all threads, and after it the block that they share.
    scratch: Buffer,
    /// A list for a run to keep its tasks in.
    pub(super) splits: Vec<Split>,
    pool: Option<AssertUnwindSafe<Arc<dyn Pool>>>,
    /// The threads of a series of runs, while none is going on.
    crew: Option<Arc<Crew>>,
    is_in_series: bool,
    /// The memory that it lends to its caller.
    memory: Buffer,
    cancel: Arc<Cancel>,
    /// The threads that runs are cut for, in place of those that they are worth.
    cut_for: Option<usize>,
    /// Whether the threads share blocks wherever they can, rather than where that is quicker.
    pub(super) always_shares: bool,
    simulation: Option<Simulation>,
}

fn or_rayon(pool: &Option<AssertUnwindSafe<Arc<dyn Pool>>>) -> &dyn Pool {
    pool.as_ref().map_or(&Rayon, |pool| &*pool.0)
}

/// All of a buffer, which grows to hold so many bytes.
fn grown(memory: &mut Buffer, bytes: usize) -> Result<&mut [u8]> {
    if memory.bytes() < bytes {
        // Free first, so that the old and the new never add up.
        *memory = Buffer::default();
        *memory = Buffer::zeros::<u8>(bytes)?;
    }
    let memory = memory.as_mut_slice();
    if cfg!(debug_assertions) {
        // As NaN, which shows in the output if anything is read before it is written.
        memory.fill(0xff);
    }
    Ok(memory)
}

impl Workspace {
    /// An empty workspace whose runs use the rayon pool that they are called in.
    pub fn new() -> Workspace {
        Workspace::default()
    }

    /// An empty workspace whose runs use these threads. They neither use a rayon pool nor start
    /// one.
    pub fn on(pool: Arc<dyn Pool>) -> Workspace {
        Workspace {
            pool: Some(AssertUnwindSafe(pool)),
            ..Workspace::default()
        }
    }

    /// An empty workspace whose runs stay on the calling thread.
    pub fn single_threaded() -> Workspace {
        Workspace::on(Arc::new(Alone))
    }

    /// For tests: an empty workspace whose runs are cut into the tasks that so many threads would
    /// get, however small the layer is. The threads of the current pool then do them.
    #[doc(hidden)]
    pub fn cut_for(threads: usize) -> Workspace {
        Workspace {
            cut_for: Some(threads.max(1)),
            ..Workspace::default()
        }
    }

    /// For tests: has the threads share the blocks of a transform, even where that is slower.
    #[doc(hidden)]
    pub fn always_sharing(self) -> Workspace {
        Workspace {
            always_shares: true,
            ..self
        }
    }

    /// For benchmarks: an empty workspace whose runs do the tasks of so many threads one by one, on
    /// the calling thread.
    #[doc(hidden)]
    pub fn simulating(cores: usize) -> Workspace {
        Workspace {
            simulation: Some(Simulation::new(cores.max(1))),
            ..Workspace::single_threaded()
        }
    }

    /// What the runs since the last call would have been on those cores, if it simulates any.
    #[doc(hidden)]
    pub fn take_simulated(&mut self) -> Option<Simulated> {
        self.simulation.as_mut().map(Simulation::take_report)
    }

    /// Lets a flag end its runs early, and the planning that [`Conv::run`](crate::Conv::run) does
    /// for them. It takes the place of the flag before it.
    pub fn set_cancel(&mut self, cancel: Arc<Cancel>) {
        self.cancel = cancel;
    }

    /// The flag that ends its runs. A new workspace has one of its own.
    pub fn cancel_flag(&self) -> &Cancel {
        &self.cancel
    }

    /// Lends `work` this much memory, with any contents and from the start of a cache line, beside
    /// the workspace itself. The workspace keeps the memory for the next call.
    ///
    /// # Errors
    /// The memory cannot be allocated.
    pub fn with_memory<R>(
        &mut self,
        bytes: usize,
        work: impl FnOnce(&mut [u8], &mut Workspace) -> R,
    ) -> Result<R> {
        let mut memory = std::mem::take(&mut self.memory);
        let result = work(&mut grown(&mut memory, bytes)?[..bytes], self);
        self.memory = memory;
        Ok(result)
    }

    /// Does a series of runs with one start of the pool's threads, which wait between the runs
    /// instead of going back to the pool. That speeds up a series of small layers. `series` may be
    /// called on any of those threads, and should do little but run: planning, for one, would get
    /// no help from them.
    pub fn keeping_threads<R: Send>(
        &mut self,
        series: impl FnOnce(&mut Workspace) -> R + Send,
    ) -> R {
        let mut series = Some(series);
        let mut result = None;
        self.with_crew(&mut |workspace| result = series.take().map(|series| series(workspace)));
        result.expect("the series was called once")
    }

    fn with_crew(&mut self, series: &mut (dyn FnMut(&mut Workspace) + Send)) {
        let threads = or_rayon(&self.pool).threads();
        if threads <= 1 || self.is_in_series {
            return series(self);
        }
        let crew = self
            .crew
            .take()
            .filter(|crew| crew.threads() == threads)
            .unwrap_or_else(|| Arc::new(Crew::new(threads)));
        let pool = self.pool.replace(AssertUnwindSafe(crew.clone()));
        self.is_in_series = true;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            crew.serve(or_rayon(&pool), &mut || series(self))
        }));
        self.is_in_series = false;
        self.pool = pool;
        self.crew = Some(crew);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// How many threads a run of about this many cycles should use.
    pub(super) fn threads_for(&self, cycles: f64) -> usize {
        let cores = || {
            self.simulation
                .as_ref()
                .map_or_else(|| or_rayon(&self.pool).threads(), |it| it.cores)
        };
        let worthwhile = || cores().min((cycles / CYCLES_PER_THREAD) as usize).max(1);
        self.cut_for.unwrap_or_else(worthwhile)
    }

    /// The threads that really do a run which is cut for so many.
    fn seats_for(&self, threads: usize) -> usize {
        if self.cut_for.is_some() {
            or_rayon(&self.pool).threads().max(1)
        } else {
            threads
        }
    }

    /// The threads that may share blocks in a run which is cut for so many, each with at most so
    /// much memory.
    pub(super) fn sharers(&self, threads: usize, bytes_each: usize) -> Sharers {
        Sharers {
            threads: threads.min(MOST_SHARERS),
            seats: self.seats_for(threads).max(2),
            bytes_each,
        }
    }

    /// The size that it has grown to.
    pub fn bytes(&self) -> usize {
        self.memory.bytes() + self.scratch.bytes()
    }

    /// The threads of one run, each with so much scratch of any contents.
    pub(super) fn team(&mut self, threads: usize, bytes_each: usize) -> Result<Team<'_>> {
        Ok(self.team_with_block(threads, bytes_each, 0)?.0)
    }

    /// The threads of one run, and memory for a block that they share.
    pub(super) fn team_with_block(
        &mut self,
        threads: usize,
        bytes_each: usize,
        block_bytes: usize,
    ) -> Result<(Team<'_>, &mut [u8])> {
        let threads = self.seats_for(threads);
        self.seats
            .resize_with(threads.max(self.seats.len()), Seat::default);
        self.shares.resize_with(self.seats.len(), Share::default);
        let in_lines = |bytes: usize| bytes.div_ceil(LINE).saturating_mul(LINE);
        let block_bytes = in_lines(block_bytes);
        let bytes_for = |threads: usize| {
            in_lines(bytes_each)
                .saturating_mul(threads)
                .saturating_add(block_bytes)
        };
        let mut bytes = bytes_for(threads);
        if let Some(Simulation { report, .. }) = &mut self.simulation {
            report.workspace_bytes = report.workspace_bytes.max(bytes);
            bytes = bytes_for(1);
        }
        let all = grown(&mut self.scratch, bytes)?;
        let (memory, block) = all.split_at_mut(all.len() - block_bytes);
        let team = Team {
            pool: or_rayon(&self.pool),
            seats: &mut self.seats[..threads],
            shares: &mut self.shares[..threads],
            memory,
            bytes_each,
            cancel: &self.cancel,
            simulation: self.simulation.as_mut(),
        };
        Ok((team, block))
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace")
            .field("bytes", &self.bytes())
            .finish_non_exhaustive()
    }
}
