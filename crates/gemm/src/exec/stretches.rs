//! Lends the threads of a workspace to work that is no layer, by dividing its output into
//! stretches.

use std::ops::Range;

use conv_pack::{Result, ensure};

use super::workspace::Workspace;

/// A thread starts with this many tasks, so that others can take some over.
const TASKS_PER_THREAD: usize = 4;
/// No task is longer than this, in cycles, so that a run can be cancelled soon.
const MOST_CYCLES: f64 = 2e7;

/// What [`Workspace::spread`] has to know of some work. A *unit* is the least part of the output
/// that a task gets.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    unit_bytes: usize,
    cycles: f64,
    scratch_bytes: usize,
}

impl Work {
    /// Work in units of so many bytes, which takes one thread about so many cycles in all.
    pub fn new(unit_bytes: usize, cycles: f64) -> Work {
        Work {
            unit_bytes,
            cycles,
            scratch_bytes: 0,
        }
    }

    /// Gives each task this much scratch. Default none.
    #[must_use]
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Work {
        Work {
            scratch_bytes,
            ..self
        }
    }
}

/// One task of [`Workspace::spread`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Stretch<'a> {
    /// The numbers of its units.
    pub units: Range<usize>,
    /// The bytes of those units.
    pub output: &'a mut [u8],
    /// Memory with any contents, which starts on a cache line.
    pub scratch: &'a mut [u8],
}

impl Workspace {
    /// Divides `output` into stretches of whole units, and calls `task` once for each, on as many
    /// threads as the work is worth. A thread gets the same share of an image as in a layer, and so
    /// tends to find it in its cache.
    ///
    /// ```
    /// use conv_gemm::{Work, Workspace};
    ///
    /// let mut bytes = [0_u8; 6];
    /// Workspace::new().spread(&mut bytes, Work::new(2, 1e6), &|stretch| {
    ///     stretch
    ///         .output
    ///         .chunks_mut(2)
    ///         .zip(stretch.units)
    ///         .for_each(|(pair, unit)| pair.fill(unit as u8))
    /// })?;
    /// assert_eq!(bytes, [0, 0, 1, 1, 2, 2]);
    /// # Ok::<(), conv_gemm::Error>(())
    /// ```
    ///
    /// # Errors
    /// The output is not whole units, the workspace cannot grow, or the run was cancelled.
    pub fn spread(
        &mut self,
        output: &mut [u8],
        work: Work,
        task: &(dyn Fn(Stretch<'_>) + Sync),
    ) -> Result<()> {
        let Work {
            unit_bytes,
            cycles,
            scratch_bytes,
        } = work;
        let bytes = output.len();
        ensure!(
            unit_bytes > 0 && bytes.is_multiple_of(unit_bytes),
            "{bytes} bytes are no whole units of {unit_bytes}"
        );
        let threads = self.threads_for(cycles);
        let for_balance = if threads > 1 {
            threads.saturating_mul(TASKS_PER_THREAD)
        } else {
            1
        };
        let tasks = for_balance.max((cycles / MOST_CYCLES) as usize);
        let mut team = self.team(threads, scratch_bytes)?;
        team.divide(output, unit_bytes, tasks, &|scratch, own| {
            own.for_each(|units| {
                task(Stretch {
                    units: units.numbers,
                    output: units.bytes,
                    scratch,
                })
            })
        });
        team.cancel.check()
    }
}
