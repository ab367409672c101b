//! What a layer keeps from one planning to the next: its recent packings, and the plans of its
//! recent sizes.
//!
//! No other code decides what is kept. [`Packings`](crate::layer::packings::Packings) finds a
//! packing for as long as anything holds it, and the adapters hold none.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conv_pack::Element;

use super::plan::Plan;
use crate::exec::schedule::Schedule;

const MOST_PLANS: usize = 16;
const MOST_PACKINGS: usize = 8;
/// The packings may take this many times the bytes of the largest, and so many bytes more. The
/// planner's usual tiles grow by factors of two or more, so all of them fit.
const ROOM: usize = 2;
const SPARE_BYTES: usize = 256 << 10;

/// Plans with the same name and the same size of weights share their packing.
#[derive(Clone, Debug)]
struct Packing {
    name: String,
    bytes: usize,
    /// The schedule that keeps the packing alive, or `None` if the packing had to make room.
    holder: Option<Arc<Schedule>>,
    /// Whether the packing was needed again after it had made room. It then takes turns with
    /// others, and stays whatever its size.
    has_returned: bool,
}

impl Packing {
    fn serves<X: Element, Y: Element>(&self, plan: &Plan<X, Y>) -> bool {
        self.name == plan.name() && self.bytes == plan.weight_bytes()
    }
}

/// Both lists start with what was used longest ago.
#[derive(Clone, Debug)]
struct Recent<X, Y> {
    packings: Vec<Packing>,
    plans: Vec<Plan<X, Y>>,
}

impl<X: Element, Y: Element> Recent<X, Y> {
    /// Makes the packing of a plan the latest, and drops those that no longer fit.
    fn hold_packing(&mut self, plan: &Plan<X, Y>) {
        let packings = &mut self.packings;
        let earlier = packings
            .iter()
            .position(|packing| packing.serves(plan))
            .map(|index| packings.remove(index));
        packings.push(Packing {
            name: plan.name().to_owned(),
            bytes: plan.weight_bytes(),
            holder: Some(plan.ready.schedule.clone()),
            has_returned: earlier
                .is_some_and(|earlier| earlier.has_returned || earlier.holder.is_none()),
        });
        packings.drain(..packings.len().saturating_sub(MOST_PACKINGS));

        let largest = packings
            .iter()
            .map(|packing| packing.bytes)
            .max()
            .unwrap_or(0);
        let mut room = ROOM * largest + SPARE_BYTES;
        for packing in packings
            .iter_mut()
            .rev()
            .filter(|packing| packing.holder.is_some())
        {
            if packing.bytes <= room || packing.has_returned {
                room = room.saturating_sub(packing.bytes);
            } else {
                packing.holder = None;
            }
        }
    }
}

/// The lock is never held while planning or running.
#[derive(Debug)]
pub struct Kept<X, Y>(Mutex<Recent<X, Y>>);

impl<X, Y> Kept<X, Y> {
    fn recent(&self) -> MutexGuard<'_, Recent<X, Y>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The packings without the plans, for a layer whose epilogue changes.
    pub fn only_packings<Y2>(self) -> Kept<X, Y2> {
        let packings = std::mem::take(&mut self.recent().packings);
        Kept(Mutex::new(Recent {
            packings,
            plans: Vec::new(),
        }))
    }
}

impl<X: Element, Y: Element> Kept<X, Y> {
    pub fn find(&self, input_size: &[usize]) -> Option<Plan<X, Y>> {
        let Recent { packings, plans } = &mut *self.recent();
        let index = plans
            .iter()
            .rposition(|plan| plan.input_size() == input_size)?;
        plans[index..].rotate_left(1);
        let plan = plans.last()?;
        let index = packings.iter().rposition(|packing| packing.serves(plan))?;
        packings[index..].rotate_left(1);
        Some(plan.clone())
    }

    pub fn keep(&self, plan: Plan<X, Y>) {
        let recent = &mut *self.recent();
        recent.hold_packing(&plan);
        let Recent { packings, plans } = recent;
        let is_held = |plan: &Plan<X, Y>| {
            packings
                .iter()
                .any(|it| it.holder.is_some() && it.serves(plan))
        };
        plans.retain(|other| other.input_size() != plan.input_size() && is_held(other));
        plans.push(plan);
        plans.drain(..plans.len().saturating_sub(MOST_PLANS));
    }
}

impl<X, Y> Default for Kept<X, Y> {
    fn default() -> Self {
        Kept(Mutex::new(Recent {
            packings: Vec::new(),
            plans: Vec::new(),
        }))
    }
}

impl<X: Clone, Y: Clone> Clone for Kept<X, Y> {
    fn clone(&self) -> Self {
        Kept(Mutex::new(self.recent().clone()))
    }
}
