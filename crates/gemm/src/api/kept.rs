//! The plans that a layer keeps for the sizes that it has met last.

use std::sync::{Mutex, MutexGuard, PoisonError};

use conv_pack::Element;

use super::plan::Plan;

const MOST: usize = 16;

/// From the one that was used longest ago. The lock is never held while planning or running.
#[derive(Debug)]
pub struct KeptPlans<X, Y>(Mutex<Vec<Plan<X, Y>>>);

impl<X, Y> KeptPlans<X, Y> {
    fn plans(&self) -> MutexGuard<'_, Vec<Plan<X, Y>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<X: Element, Y: Element> KeptPlans<X, Y> {
    pub fn find(&self, input_size: &[usize]) -> Option<Plan<X, Y>> {
        let mut plans = self.plans();
        let index = plans.iter().rposition(|plan| plan.input_size() == input_size)?;
        plans[index..].rotate_left(1);
        plans.last().cloned()
    }

    /// Tells whether another had to go.
    pub fn keep(&self, plan: Plan<X, Y>) -> bool {
        let mut plans = self.plans();
        plans.retain(|other| other.input_size() != plan.input_size());
        plans.push(plan);
        (plans.len() > MOST).then(|| plans.remove(0)).is_some()
    }
}

impl<X, Y> Default for KeptPlans<X, Y> {
    fn default() -> Self {
        KeptPlans(Mutex::default())
    }
}

impl<X: Clone, Y: Clone> Clone for KeptPlans<X, Y> {
    fn clone(&self) -> Self {
        KeptPlans(Mutex::new(self.plans().clone()))
    }
}
