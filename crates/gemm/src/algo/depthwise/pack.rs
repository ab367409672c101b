//! The weights, each in the lane of its filter.
//!
//! ```text
//! vector 0     [tap 0, word 0: lanes] [tap 0, word 1] [tap 1, word 0] ... [the sum of each lane's integers]
//! vector 1     ...
//! ```

use std::sync::Arc;

use conv_pack::{Buffer, Layout, Result, checked_product, zeros};

use crate::algo::packing::fit_bytes;
use crate::kernel::depthwise::{Groups, Lanes};
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

pub const NARROW: &str = "the candidate has checked that the groups are narrow";

/// A problem's groups, whose weights fit `integers` unless they are floats.
pub fn groups(problem: &Problem, integers: Word) -> Groups {
    let word = if problem.is_integer() { integers } else { Word::Float };
    let half = Some(problem.input).filter(|format| format.bytes() == 2 && problem.layout == Layout::Nhwc);
    Groups {
        count: problem.groups,
        channels: problem.channels,
        filters: problem.filters,
        axes: problem.axes,
        word,
        half,
    }
}

#[derive(Debug)]
pub struct LaneWeights {
    pub words: Buffer,
    /// The narrowest integers that they fit.
    pub integers: Word,
    /// Whether leaving out a tap is the same as multiplying it by zero.
    pub finite: bool,
}

impl LaneWeights {
    pub fn of(part: &Part<'_>) -> Result<Arc<LaneWeights>> {
        part.filters.packed(&[], || LaneWeights::new(part))
    }

    fn new(Part { problem, filters }: &Part<'_>) -> Result<LaneWeights> {
        let mut are_bytes = problem.is_integer();
        if are_bytes {
            filters.visit(|_, weights| are_bytes &= fit_bytes(weights))?;
        }
        let integers = if are_bytes { Word::Bytes } else { Word::Shorts };
        let lanes = Lanes::of(problem.cpu, groups(problem, integers)).expect(NARROW);
        let ([_, height, width], Lanes { stacked, rows, .. }) = (problem.kernel(), lanes);
        // Stacks end on the filter's last line.
        let (above, bits) = (height.next_multiple_of(stacked) - height, 32 / lanes.word_channels.max(stacked).max(2));
        let len = checked_product("the weights", &[lanes.vectors, rows, lanes.lanes])?;
        let mut buffer = Buffer::zeros::<u8>(len * problem.cpu.word_bytes)?;
        let first_column = |vector: usize| {
            vector * lanes.columns - if lanes.is_plain() { lanes.plain_load(vector * lanes.lanes).shift } else { 0 }
        };
        let own_lanes =
            |vector: usize| (first_column(vector)..problem.groups * problem.filters).take(lanes.columns).enumerate();
        // For each weight of a filter: its word from the lane's first, and the bit there at which an integer starts.
        let mut places = zeros::<[usize; 2]>(problem.channels * problem.taps())?;
        for (index, place) in places.iter_mut().enumerate() {
            let (channel, tap) = (index / problem.taps(), index % problem.taps());
            let line = tap / width + above;
            let row = (line / stacked * width + tap % width) * lanes.words + channel / lanes.word_channels;
            *place = [row * lanes.lanes, (channel % lanes.word_channels + stacked - 1 - line % stacked) * bits];
        }
        let mut weights = zeros(places.len())?;
        for (vector, (lane, column)) in
            (0..lanes.vectors).flat_map(|vector| own_lanes(vector).map(move |own| (vector, own)))
        {
            filters.originals.copy_taps([column / problem.filters, column % problem.filters, 0], &mut weights);
            let (first, placed) = (vector * rows * lanes.lanes + lane, places.iter().zip(&weights));
            if problem.cpu.has_doubles() {
                let words = &mut buffer.as_mut_slice()[first..];
                placed.for_each(|(&[word, _], &weight)| words[word] = weight);
            } else if !problem.is_integer() {
                let words = &mut buffer.as_mut_slice()[first..];
                placed.for_each(|(&[word, _], &weight)| words[word] = weight as f32);
            } else {
                let (words, sum) = (&mut buffer.as_mut_slice::<u32>()[first..], (rows - 1) * lanes.lanes);
                for (&[word, bit], &weight) in placed {
                    words[word] |= (weight as i32 as u32 & ((1 << bits) - 1)) << bit;
                    words[sum] = words[sum].wrapping_add_signed(weight as i32);
                }
            }
        }
        Ok(LaneWeights { words: buffer, integers, finite: filters.are_finite()? })
    }
}
