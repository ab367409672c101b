//! The weights are not packed beforehand. A block gathers one piece at a time from the originals,
//! which is little work beside its products. So a transform needs no plain copy for the outputs
//! that it leaves to plain sums.
//!
//! ```text
//! [filter of the block][plane][line][tap]      at the size of a whole piece, and with filters of zeros to fill a tile
//! ```

use std::ops::Range;
use std::sync::Arc;

use conv_pack::Result;
use conv_pack::cpu::Real;

use super::blocking::piece_of;
use crate::layer::check::Part;
use crate::layer::originals::{FilterChannel, Originals};

#[derive(Clone, Debug)]
pub struct PieceWeights {
    originals: Arc<Originals>,
    kernel: [usize; 3],
    piece: [usize; 3],
    /// Whether there are several pieces, and leaving one out in the padding is the same as
    /// multiplying it by zero.
    pub may_skip: bool,
}

impl PieceWeights {
    pub fn of(Part { problem, filters }: &Part<'_>) -> Result<PieceWeights> {
        let piece = piece_of(problem.kernel());
        let may_skip = piece != problem.kernel() && filters.are_finite()?;
        Ok(PieceWeights {
            originals: filters.originals.clone(),
            kernel: problem.kernel(),
            piece,
            may_skip,
        })
    }

    /// The taps of a whole piece.
    pub fn taps(&self) -> usize {
        self.piece.iter().product()
    }

    pub fn weight_size(&self) -> usize {
        self.originals.weight_size()
    }

    /// Fills `to` with the piece that starts at the tap `first`, for one channel of some filters.
    pub fn gather<T: Real>(
        &self,
        group: usize,
        filters: &Range<usize>,
        channel: usize,
        first: [usize; 3],
        to: &mut [T],
    ) {
        let [depth, height, width] =
            [0, 1, 2].map(|axis| self.piece[axis].min(self.kernel[axis] - first[axis]));
        for (index, filter) in filters.clone().enumerate() {
            let from = FilterChannel {
                group,
                filter,
                channel,
            };
            for z in 0..depth {
                for y in 0..height {
                    let line = &mut to
                        [((index * self.piece[0] + z) * self.piece[1] + y) * self.piece[2]..]
                        [..width];
                    self.originals
                        .copy_line(from, [first[0] + z, first[1] + y, first[2]], line);
                }
            }
        }
        to[filters.len() * self.taps()..].fill(T::default());
    }
}
