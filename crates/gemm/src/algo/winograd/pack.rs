//! The transformed weights.

use std::sync::Arc;

use conv_pack::Result;

use crate::algo::transformed::transformed;
use crate::kernel::product::PackedWeights;
use crate::kernel::winograd::Points;
use crate::layer::check::Part;

/// A matrix for each group and position of a tile.
#[derive(Debug)]
pub struct WinogradWeights(pub PackedWeights);

impl WinogradWeights {
    pub fn of(part: &Part<'_>, size: usize) -> Result<Arc<WinogradWeights>> {
        let exact = part.problem.is_integer();
        let pack = if exact { transformed::<i16, false> } else { transformed::<f32, false> };
        let basis =
            || Points::of(size, exact).basis().iter().map(|taps| taps.map(|factor| [factor, 0.0]).into()).collect();
        part.filters.packed(&[size], || pack(part, [basis(), basis()]).map(WinogradWeights))
    }
}
