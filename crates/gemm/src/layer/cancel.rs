//! Ending a run or a planning early.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use conv_pack::{Error, Result};

type Condition = Box<dyn Fn() -> bool + Send + Sync>;

/// A flag that ends the runs of a [`Workspace`](crate::Workspace::set_cancel), or a
/// [planning](crate::Conv::plan_unless), with [`Error::Cancelled`]. Once it is set, it stays set.
///
/// Every thread looks at it between its tasks, and within long ones. When the call returns, all
/// threads have left its tensors, and the output is written in part.
///
/// ```
/// use conv_gemm::{Cancel, Conv, Error, Workspace};
/// use std::sync::Arc;
///
/// let cancel = Arc::new(Cancel::new());
/// let mut workspace = Workspace::new();
/// workspace.set_cancel(cancel.clone());
/// // Any thread may do this, at any time.
/// cancel.cancel();
/// assert_eq!(
///     Conv::new(&[2.0_f32], &[1, 1, 1]).run(&[3.0], &[1], &mut workspace),
///     Err(Error::Cancelled)
/// );
/// ```
#[derive(Default)]
pub struct Cancel {
    is_set: AtomicBool,
    condition: Option<AssertUnwindSafe<Condition>>,
}

/// The flag of a call that cannot be cancelled.
pub static NEVER: Cancel = Cancel::new();

impl Cancel {
    /// A flag that is not set.
    pub const fn new() -> Cancel {
        Cancel {
            is_set: AtomicBool::new(false),
            condition: None,
        }
    }

    /// A flag that also sets itself once `condition` holds, such as a deadline or a pending signal.
    /// Each thread that looks at the flag calls it, so it should be quick.
    pub fn when(condition: impl Fn() -> bool + Send + Sync + 'static) -> Cancel {
        Cancel {
            condition: Some(AssertUnwindSafe(Box::new(condition))),
            ..Cancel::new()
        }
    }

    /// Sets the flag.
    pub fn cancel(&self) {
        self.is_set.store(true, Relaxed);
    }

    /// Looks at the flag, and at its condition if it is not set yet.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        if !self.is_set.load(Relaxed)
            && self
                .condition
                .as_ref()
                .is_some_and(|condition| condition.0())
        {
            self.cancel();
        }
        self.is_set.load(Relaxed)
    }

    /// [`is_cancelled`](Self::is_cancelled) for the `?` operator.
    ///
    /// # Errors
    /// [`Error::Cancelled`] if the flag is set.
    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancel")
            .field("is_set", &self.is_set)
            .finish_non_exhaustive()
    }
}
