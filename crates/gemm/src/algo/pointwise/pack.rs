//! The weights as plain rows.

use std::sync::Arc;

use conv_pack::cpu::Real;
use conv_pack::{Result, zeros};

use crate::layer::check::Part;

/// `[group][filter][channel]`.
#[derive(Debug)]
pub struct WeightRows<T>(pub Vec<T>);

impl<T: Real> WeightRows<T> {
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<Arc<WeightRows<T>>> {
        filters.packed(&[], || {
            let mut rows = zeros(problem.groups * problem.filters * problem.channels)?;
            filters.visit(|number, weights| {
                let row = rows[number * weights.len()..].iter_mut();
                row.zip(weights)
                    .for_each(|(slot, &weight)| *slot = T::nearest(weight));
            })?;
            Ok(WeightRows(rows))
        })
    }
}
