//! The weights as plain rows.

use std::sync::Arc;

use conv_pack::{Result, zeros};

use crate::layer::check::Part;

/// `[group][filter][channel]`.
#[derive(Debug)]
pub struct WeightRows(pub Vec<f32>);

impl WeightRows {
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<Arc<WeightRows>> {
        filters.packed(&[], || {
            let mut rows = zeros(problem.groups * problem.filters * problem.channels)?;
            rows.iter_mut().zip(filters.all()).for_each(|(slot, weight)| *slot = weight);
            Ok(WeightRows(rows))
        })
    }
}
