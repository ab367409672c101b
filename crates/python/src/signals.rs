//! Lets Ctrl-C end a call of the engine, which runs without the GIL.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use conv_gemm::Cancel;
use pyo3::prelude::*;

use crate::errors::exception;

/// How often Python's handlers get their turn. Taking the GIL from a busy thread can take 5 ms.
pub const PATIENCE: Duration = Duration::from_millis(50);

struct Turns {
    last: Instant,
    /// What a handler has raised.
    raised: Option<PyErr>,
}

/// A flag for the engine that runs Python's signal handlers when the calling thread looks at it,
/// and is set if one raises.
pub struct Signals {
    pub cancel: Arc<Cancel>,
    turns: Arc<Mutex<Turns>>,
}

impl Signals {
    pub fn of_this_thread() -> Signals {
        let caller = thread::current().id();
        let turns = Arc::new(Mutex::new(Turns {
            last: Instant::now(),
            raised: None,
        }));
        let shared = turns.clone();
        let has_raised = move || {
            if thread::current().id() != caller {
                return false;
            }
            let mut turns = shared.lock().unwrap_or_else(PoisonError::into_inner);
            if turns.last.elapsed() >= PATIENCE {
                turns.raised = Python::try_attach(|py| py.check_signals().err()).flatten();
                turns.last = Instant::now();
            }
            turns.raised.is_some()
        };
        Signals {
            cancel: Arc::new(Cancel::when(has_raised)),
            turns,
        }
    }

    /// The outcome of the call, unless a handler has raised an exception meanwhile.
    pub fn outcome<R>(self, outcome: conv_gemm::Result<R>) -> PyResult<R> {
        let raised = self
            .turns
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .raised
            .take();
        raised.map_or_else(|| outcome.map_err(exception), Err)
    }
}
