//! The plans that a layer keeps for the sizes that it has met last.

use std::sync::{Mutex, MutexGuard, PoisonError};

use conv_pack::Element;

use super::plan::Plan;

const MOST: usize = 16;
/// Their packings may take this many times what the largest one has, and so many bytes more.
const ROOM: f64 = 1.3;
const SPARE_BYTES: usize = 256 << 10;
/// A size that has been planned this often takes turns with others, as in a pyramid. It stays, whatever it takes.
const REGULAR: usize = 3;

#[derive(Clone, Debug)]
struct Entry<X, Y> {
    size: Vec<usize>,
    /// `None` if it had to make room.
    plan: Option<Plan<X, Y>>,
    times_planned: usize,
}

#[derive(Clone, Debug)]
struct Recent<X, Y> {
    /// From the one that was used longest ago.
    entries: Vec<Entry<X, Y>>,
    largest_bytes: usize,
}

/// The lock is never held while planning or running.
#[derive(Debug)]
pub struct KeptPlans<X, Y>(Mutex<Recent<X, Y>>);

impl<X, Y> KeptPlans<X, Y> {
    fn recent(&self) -> MutexGuard<'_, Recent<X, Y>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<X: Element, Y: Element> KeptPlans<X, Y> {
    pub fn find(&self, input_size: &[usize]) -> Option<Plan<X, Y>> {
        let entries = &mut self.recent().entries;
        let index = entries.iter().rposition(|entry| entry.size == input_size)?;
        entries[index..].rotate_left(1);
        entries.last()?.plan.clone()
    }

    pub fn keep(&self, plan: Plan<X, Y>) {
        let Recent { entries, largest_bytes } = &mut *self.recent();
        *largest_bytes = plan.weight_bytes().max(*largest_bytes);
        let size = plan.input_size().to_vec();
        let earlier = entries.iter().position(|entry| entry.size == size).map(|index| entries.remove(index));
        entries.push(Entry { size, plan: Some(plan), times_planned: 1 + earlier.map_or(0, |it| it.times_planned) });
        entries.drain(..entries.len().saturating_sub(MOST));

        let mut room = (ROOM * *largest_bytes as f64) as usize + SPARE_BYTES;
        let mut packings = Vec::new();
        for entry in entries.iter_mut().rev() {
            let Some(plan) = &entry.plan else { continue };
            let packing = (plan.name().to_owned(), plan.weight_bytes());
            if packings.contains(&packing) {
                continue;
            }
            if packing.1 <= room || entry.times_planned >= REGULAR {
                room = room.saturating_sub(packing.1);
                packings.push(packing);
            } else {
                entry.plan = None;
            }
        }
    }
}

impl<X, Y> Default for KeptPlans<X, Y> {
    fn default() -> Self {
        KeptPlans(Mutex::new(Recent { entries: Vec::new(), largest_bytes: 0 }))
    }
}

impl<X: Clone, Y: Clone> Clone for KeptPlans<X, Y> {
    fn clone(&self) -> Self {
        KeptPlans(Mutex::new(self.recent().clone()))
    }
}
