//! The progress bar, and Ctrl-C as a request to stop and report.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

pub struct Progress {
    bar: ProgressBar,
    interrupted: Arc<AtomicBool>,
}

impl Progress {
    pub fn new(steps: usize) -> Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            // The second signal ends the program at once.
            signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left  {wide_msg}")?;
        Ok(Self {
            bar: ProgressBar::new(steps as u64).with_style(style),
            interrupted,
        })
    }

    pub fn start(&self, step: &str) {
        self.bar.set_message(crate::text::printable(step));
    }

    pub fn advance(&self) {
        self.bar.inc(1);
    }

    pub fn warn(&self, message: &str) {
        self.bar
            .suspend(|| eprintln!("{}", crate::text::printable(message)));
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// Removes the bar, and tells whether the work was interrupted.
    pub fn finish(self) -> bool {
        self.bar.finish_and_clear();
        self.is_interrupted()
    }
}
