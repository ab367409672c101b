use conv_pack::{Buffer, Result};

use super::split::Split;
use super::threads::{Share, Team, threads_for};

/// Scratch memory for runs. It grows on demand, and one serves any number of plans, one run at a time.
///
/// Once it has grown, a run from inside a rayon pool allocates nothing, except on [`Isa::Portable`](crate::Isa).
#[derive(Debug, Default)]
pub struct Workspace {
    memory: Buffer,
    shares: Vec<Share>,
    splits: Vec<Split>,
    single_threaded: bool,
    /// The threads that runs are cut for, in place of those that they are worth.
    cut_for: Option<usize>,
}

impl Workspace {
    /// An empty workspace.
    pub fn new() -> Workspace {
        Workspace::default()
    }

    /// An empty workspace whose runs stay on the calling thread. They neither use a rayon pool nor start one.
    pub fn single_threaded() -> Workspace {
        Workspace { single_threaded: true, ..Workspace::default() }
    }

    /// For tests: an empty workspace whose runs are cut into the tasks that so many threads would get, however small the
    /// layer is. The threads of the current pool then do them.
    #[doc(hidden)]
    pub fn cut_for(threads: usize) -> Workspace {
        Workspace { cut_for: Some(threads.max(1)), ..Workspace::default() }
    }

    /// How many threads a run of about this many cycles should use.
    pub(super) fn threads_for(&self, cycles: f64) -> usize {
        self.cut_for.unwrap_or_else(|| if self.single_threaded { 1 } else { threads_for(cycles) })
    }

    /// The size that it has grown to.
    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// Memory for the threads of one run, with any contents, and a list to keep its tasks in.
    pub(super) fn team(&mut self, threads: usize, bytes_each: usize) -> Result<(Team<'_>, &mut Vec<Split>)> {
        let threads = if self.cut_for.is_some() { rayon::current_num_threads() } else { threads };
        let bytes = bytes_each.saturating_mul(threads);
        if self.memory.bytes() < bytes {
            // Free first, so that the old and the new never add up.
            self.memory = Buffer::default();
            self.memory = Buffer::zeros::<u8>(bytes)?;
        }
        self.shares.resize_with(threads, Share::default);
        let memory = &mut self.memory.as_mut_slice()[..bytes];
        if cfg!(debug_assertions) {
            // As NaN, which shows in the output if anything is read before it is written.
            memory.fill(0xff);
        }
        Ok((Team { memory, shares: &mut self.shares }, &mut self.splits))
    }
}
