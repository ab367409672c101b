//! The weights in the order that they are broadcast.

use std::sync::Arc;

use conv_pack::{Result, zeros};

use crate::layer::check::Part;

/// `[group][channel][filter][tap]`, with filters of zeros up to a whole number of tiles.
#[derive(Debug)]
pub struct BroadcastWeights {
    pub values: Vec<f32>,
    pub filters: usize,
    /// Whether leaving out a tap in the padding is the same as multiplying it by zero.
    pub finite: bool,
}

impl BroadcastWeights {
    pub fn of(Part { problem, filters }: &Part<'_>, tile_filters: usize) -> Result<Arc<BroadcastWeights>> {
        let (padded, taps) = (problem.filters.next_multiple_of(tile_filters), problem.taps());
        filters.packed(&[padded], || {
            let mut values: Vec<f32> = zeros(problem.groups * problem.channels * padded * taps)?;
            for (row, weights) in values.chunks_mut(taps).enumerate().filter(|(row, _)| row % padded < problem.filters)
            {
                let (group, channel) = (row / padded / problem.channels, row / padded % problem.channels);
                weights
                    .iter_mut()
                    .enumerate()
                    .for_each(|(tap, weight)| *weight = filters.get(group, row % padded, channel, tap));
            }
            let finite = values.iter().fold(true, |all, weight| all & weight.is_finite());
            Ok(BroadcastWeights { values, filters: padded, finite })
        })
    }
}
