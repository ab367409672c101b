//! Winograd in the fast precision: tiles are transformed in f32, and each position then becomes
//! packets.
//!
//! The transform back spreads the rounding of every position over the tile. That error follows from
//! the tile's scales, so they tell how large an input each window needs to keep its bound, and the
//! [guard](crate::algo::guard) sees to that.

use std::ops::Range;
use std::sync::Arc;

use super::tiles::Tiles;
use crate::algo::balance::{Balance, ROUNDING_ERROR};
use crate::algo::candidate::Refusal;
use crate::kernel::scaled::{Packets, ROW_NORM, RowScaling};
use crate::kernel::winograd::{Planes, Points};

/// Tiles that multiply errors by more are too rough for ordinary data. It admits F(4x4) and
/// F(2x4x4), but not F(6x6).
pub const MAX_GAIN: f64 = 35.0;
/// The standard deviation of a packet's sum, over its row's scale and its weights' norm. Rounding
/// the row gives the root of a twelfth, and rounding the weights adds a fifth to that.
const DEVIATION: f64 = 0.35;
/// An error is taken to stay within so many standard deviations.
const DEVIATIONS: f64 = 5.0;
/// A tile is refused if a window could need more than this share of the tile's largest input.
const MAX_SHARE: f64 = 0.5;

#[derive(Clone, Debug)]
pub struct Scaling {
    pub balance: Arc<Balance>,
    packets: Packets,
    /// The most tiles that wait as floats, and where they lie.
    pub tiles: usize,
    pub floats: Planes,
    /// For each position, the input that a window needs, over the position's largest scale.
    needs: Vec<f32>,
}

impl Scaling {
    /// `Err` if the guard would turn ordinary data away with these weights.
    pub fn new(tiles: &Tiles, packets: Packets, balance: Arc<Balance>) -> Result<Scaling, Refusal> {
        let need = DEVIATIONS * DEVIATION * tiles.gain() * balance.euclidean / ROUNDING_ERROR;
        let groups = balance.factors.chunks(tiles.problem.channels);
        let norms =
            groups.flat_map(|factors| packets.each().map(|own| Balance::norm(&factors[own])));
        Refusal::LargeError.unless(need * norms.fold(0.0, f64::max) / ROW_NORM <= MAX_SHARE)?;

        // The gain counts on each position being as much larger than the inputs as it is on noise.
        let [deep, down, across] = tiles
            .tiling
            .points()
            .map(|points| Points::of(points, false).noise_gains());
        let mut needs = Vec::new();
        for plane in &deep {
            for column in &across {
                needs.extend(
                    down.iter()
                        .map(|line| (need / (plane * column * line)) as f32),
                );
            }
        }
        let (waiting, floats) = tiles.unscaled_planes();
        Ok(Scaling {
            balance,
            packets,
            tiles: waiting,
            floats,
            needs,
        })
    }

    /// Scales one tile's floats of some channels of the layer into the planes of the inputs, and
    /// tells the input that each of its windows needs.
    pub fn scale(
        &self,
        tiles: &Tiles,
        channels: &Range<usize>,
        from: &[f32],
        to: &mut [u32],
        planes: Planes,
    ) -> f32 {
        let cpu = tiles.problem.cpu;
        let packets = self.packets.holding(channels);
        let mut need = 0;
        for piece in 0..tiles.pieces {
            let to = &mut to[piece * packets.pixel_words().next_multiple_of(cpu.lanes)..];
            let scaling = RowScaling {
                packets,
                factors: &self.balance.factors[channels.clone()],
                rows: self.needs.len(),
                from: &from[piece * channels.len().next_multiple_of(cpu.lanes)..],
                from_step: self.floats.plane,
                to,
                to_step: planes.plane,
            };
            // The guard finds infinities by itself.
            scaling.copy(cpu);
            for word in (packets.pairs()..packets.pixel_words()).step_by(packets.words()) {
                for (position, factor) in self.needs.iter().enumerate() {
                    // Magnitudes are in the order of their bits, and integers compare sooner.
                    let own = f32::from_bits(to[position * planes.plane + word]) * factor;
                    need = own.abs().to_bits().max(need);
                }
            }
        }
        f32::from_bits(need)
    }
}
