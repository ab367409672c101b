//! A progress bar that shows on a terminal once the work has proved long.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const LONG: Duration = Duration::from_secs(1);

/// The bar has no thread of its own, which would disturb timings: it is redrawn as it advances.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: usize, unit: &'static str) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left")
            .expect("a valid template");
        let bar = ProgressBar::with_draw_target(Some(steps as u64), ProgressDrawTarget::hidden());
        Self(
            bar.with_style(style)
                .with_message(unit)
                .with_finish(ProgressFinish::AndClear),
        )
    }

    pub fn advance(&self, steps: usize) {
        if self.0.is_hidden() && self.0.elapsed() > LONG {
            self.0.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.0.inc(steps as u64);
    }

    /// Takes the bar off the screen while `print` runs.
    pub fn suspend<R>(&self, print: impl FnOnce() -> R) -> R {
        self.0.suspend(print)
    }
}
