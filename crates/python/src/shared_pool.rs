//! A rayon pool that serves one call at a time.
//!
//! A job that waits in rayon's own queue behind another thread's long call could not be taken back
//! after Ctrl-C. A call that waits here can.

use std::sync::{Condvar, Mutex, PoisonError, mpsc};

use conv_gemm::{Cancel, Result};
use rayon::ThreadPool;

use crate::signals::PATIENCE;

pub struct SharedPool {
    pool: ThreadPool,
    is_taken: Mutex<bool>,
    freed: Condvar,
}

/// The pool is one call's until this is dropped.
pub struct Turn<'a>(&'a SharedPool);

impl SharedPool {
    pub fn new(pool: ThreadPool) -> SharedPool {
        SharedPool {
            pool,
            is_taken: Mutex::new(false),
            freed: Condvar::new(),
        }
    }

    /// A turn, if the pool is free now.
    pub fn try_take(&self) -> Option<Turn<'_>> {
        let was_taken = std::mem::replace(
            &mut *self.is_taken.lock().unwrap_or_else(PoisonError::into_inner),
            true,
        );
        (!was_taken).then(|| Turn(self))
    }

    /// Waits for a turn, and looks at the flag meanwhile.
    pub fn take(&self, cancel: &Cancel) -> Result<Turn<'_>> {
        loop {
            if let Some(turn) = self.try_take() {
                return Ok(turn);
            }
            let is_taken = self.is_taken.lock().unwrap_or_else(PoisonError::into_inner);
            drop(
                self.freed
                    .wait_timeout_while(is_taken, PATIENCE, |is_taken| *is_taken),
            );
            cancel.check()?;
        }
    }
}

impl Turn<'_> {
    /// Does work in the pool that ends before anyone could want to cancel it.
    pub fn run_briefly<R: Send>(self, work: impl FnOnce() -> R + Send) -> R {
        self.0.pool.install(work)
    }

    /// Does any work in the pool. The calling thread has no task meanwhile, so it looks at the flag
    /// from time to time.
    pub fn run<R: Send>(self, cancel: &Cancel, work: impl FnOnce() -> R + Send) -> R {
        let (sender, receiver) = mpsc::sync_channel(1);
        let outcome = self.0.pool.in_place_scope(|scope| {
            scope.spawn(move |_| {
                let outcome = work();
                // The turn ends here, since the calling thread may be in a signal's handler that
                // waits for one.
                drop(self);
                _ = sender.send(outcome);
            });
            loop {
                match receiver.recv_timeout(PATIENCE) {
                    Err(mpsc::RecvTimeoutError::Timeout) => _ = cancel.is_cancelled(),
                    outcome => return outcome,
                }
            }
        });
        outcome.expect("the scope has passed a panic on")
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self
            .0
            .is_taken
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = false;
        self.0.freed.notify_all();
    }
}
