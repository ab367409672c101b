//! A network without its element type, and the schedules that it keeps for the shapes that it has
//! met last.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conv_gemm::{Cancel, Precision, Result};
use conv_pack::Format;

use crate::graph::node::Nodes;
use crate::int8::calibration::Calibration;
use crate::plan::schedule::{Schedule, Settings};

/// The most schedules that are kept for each purpose. Each holds its layers' packed weights. The
/// layers themselves keep plans for more sizes, from which a schedule is soon made.
const MOST_KEPT: usize = 4;

/// Which of a network's schedules for a shape is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Usual,
    /// The schedule for inputs that are unlike the calibration.
    InFloats,
    /// The schedule for calibrating: in floats, with each layer's own output in memory.
    Observed,
}

struct Kept {
    purpose: Purpose,
    schedule: Arc<Schedule>,
}

pub struct Core {
    pub graph: Arc<Nodes>,
    pub format: Format,
    pub fuses: bool,
    pub precision: Precision,
    pub calibration: Option<Calibration>,
    /// The list starts with the schedule that was used longest ago.
    kept: Mutex<Vec<Kept>>,
}

/// A clone is about to get other settings, so it keeps no schedule.
impl Clone for Core {
    fn clone(&self) -> Core {
        Core {
            graph: self.graph.clone(),
            calibration: self.calibration.clone(),
            kept: Mutex::default(),
            ..*self
        }
    }
}

impl Core {
    pub fn new(graph: Nodes, format: Format) -> Result<Core> {
        graph.check(format == Format::F64)?;
        Ok(Core {
            graph: Arc::new(graph),
            format,
            fuses: true,
            precision: Precision::Full,
            calibration: None,
            kept: Mutex::default(),
        })
    }

    fn kept(&self) -> MutexGuard<'_, Vec<Kept>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, purpose: Purpose, shapes: &[&[usize]]) -> Option<Arc<Schedule>> {
        let mut kept = self.kept();
        let index = kept
            .iter()
            .rposition(|kept| kept.purpose == purpose && kept.schedule.input_shapes == shapes)?;
        kept[index..].rotate_left(1);
        kept.last().map(|kept| kept.schedule.clone())
    }

    pub fn schedule(
        &self,
        purpose: Purpose,
        shapes: &[&[usize]],
        cancel: &Cancel,
    ) -> Result<Arc<Schedule>> {
        if let Some(schedule) = self.find(purpose, shapes) {
            return Ok(schedule);
        }
        let settings = Settings {
            format: self.format,
            fuses: self.fuses && purpose != Purpose::Observed,
            precision: self.precision,
            calibration: self
                .calibration
                .as_ref()
                .filter(|_| purpose == Purpose::Usual),
        };
        // The lock is not held while planning.
        let schedule = Arc::new(Schedule::new(&self.graph, settings, shapes, cancel)?);
        let mut kept = self.kept();
        kept.push(Kept {
            purpose,
            schedule: schedule.clone(),
        });
        if kept.iter().filter(|kept| kept.purpose == purpose).count() > MOST_KEPT {
            let oldest = kept
                .iter()
                .position(|kept| kept.purpose == purpose)
                .expect("one was just added");
            kept.remove(oldest);
        }
        Ok(schedule)
    }
}
