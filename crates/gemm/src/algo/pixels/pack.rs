//! The weights in the order that they are broadcast.

use std::sync::Arc;

use conv_pack::{Result, zeros};

use crate::kernel::pixels::SLOTS;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// The filters of a tile: as many as waste the fewest slots.
pub fn tile_filters(problem: &Problem) -> usize {
    let slots = |filters: usize| {
        problem.filters.next_multiple_of(filters) as u128
            * problem.axes[1].output.next_multiple_of(SLOTS / filters) as u128
    };
    [4, 2, 1].into_iter().min_by_key(|&filters| slots(filters)).unwrap_or(1)
}

/// `[group][channel][filter][tap]`, with filters of zeros up to a whole number of tiles.
#[derive(Debug)]
pub struct BroadcastWeights {
    pub values: Vec<f32>,
    pub filters: usize,
}

impl BroadcastWeights {
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<Arc<BroadcastWeights>> {
        let (padded, taps) = (problem.filters.next_multiple_of(tile_filters(problem)), problem.taps());
        filters.packed(&[padded], || {
            let mut values = zeros(problem.groups * problem.channels * padded * taps)?;
            for (row, weights) in values.chunks_mut(taps).enumerate().filter(|(row, _)| row % padded < problem.filters)
            {
                let (group, channel) = (row / padded / problem.channels, row / padded % problem.channels);
                weights
                    .iter_mut()
                    .enumerate()
                    .for_each(|(tap, weight)| *weight = filters.get(group, row % padded, channel, tap));
            }
            Ok(BroadcastWeights { values, filters: padded })
        })
    }
}
