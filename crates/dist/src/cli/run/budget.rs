//! Divides the memory that a cap leaves between the threads' scratch and the slabs.

use std::sync::Arc;

use conv_gemm::{Element, Plan, Pool, Workspace};
use rayon::prelude::*;

use crate::cli::memory::{self, STACK_BYTES};

/// The stacks of the threads that read and write, and room for small allocations.
const RESERVED_BYTES: usize = 2 * STACK_BYTES + (2 << 20);
/// Three slabs are held at a time, and the cache of the files needs as much again.
const SLABS_IN_THE_REST: usize = 6;

#[derive(Clone, Copy)]
pub struct Budget {
    /// The threads of this process that may compute.
    pub threads: usize,
    /// What a run allocates beside its slabs.
    pub other_bytes: usize,
    /// The most for the input and the output of one slab.
    pub slab_bytes: usize,
}

impl Budget {
    /// The budget for the threads of the current pool, once the weights are packed. `sharers`
    /// processes, this one among them, may count on the same memory.
    pub fn new<X: Element, Y: Element>(plan: &Plan<X, Y>, sharers: usize) -> Budget {
        let available = memory::available().map_or(usize::MAX, |bytes| bytes / sharers);
        let all_threads = rayon::current_num_threads();
        let scratch_each = (plan.workspace_bytes() / all_threads).max(1);
        // Fewer threads give the same bits, so they are better than a refusal.
        let threads =
            (available.saturating_sub(RESERVED_BYTES) / 2 / scratch_each).clamp(1, all_threads);
        let other_bytes = RESERVED_BYTES + threads * scratch_each;
        Budget {
            threads,
            other_bytes,
            slab_bytes: available.saturating_sub(other_bytes) / SLABS_IN_THE_REST,
        }
    }

    /// A workspace whose runs keep to the budget's threads.
    pub fn workspace(&self) -> Workspace {
        if self.threads < rayon::current_num_threads() {
            Workspace::on(Arc::new(SomeThreads(self.threads)))
        } else {
            Workspace::new()
        }
    }
}

/// So many threads of the current rayon pool.
struct SomeThreads(usize);

impl Pool for SomeThreads {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..count).into_par_iter().with_max_len(1).for_each(work)
    }
}
