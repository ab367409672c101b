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
use crate::layer::originals::FilterChannel;
use crate::layer::problem::Problem;

pub const NARROW: &str = "the candidate has checked that the groups are narrow";

/// A problem's groups, whose weights fit `integers` unless they are floats.
pub fn groups(problem: &Problem, integers: Word) -> Groups {
    let word = if problem.is_integer() {
        integers
    } else {
        Word::Float
    };
    let half =
        Some(problem.input).filter(|format| format.bytes() == 2 && problem.layout == Layout::Nhwc);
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
    /// The narrowest integers that the weights fit.
    pub integers: Word,
    /// Whether leaving out a tap is the same as multiplying it by zero.
    pub finite: bool,
}

/// Where one weight of a filter lies in that filter's lane.
#[derive(Clone, Copy, bytemuck::Zeroable)]
struct Place {
    /// The words from the lane's first word.
    word: usize,
    /// The bit of that word at which an integer starts.
    bit: usize,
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
        let [_, height, width] = problem.kernel();
        let Lanes { stacked, rows, .. } = lanes;
        // Stacks end on the filter's last line.
        let above = height.next_multiple_of(stacked) - height;
        // An integer weight takes a half or a quarter of a word.
        let bits = u32::BITS as usize / lanes.word_channels.max(stacked).max(2);
        let len = checked_product("the weights", &[lanes.vectors, rows, lanes.lanes])?;
        let mut buffer = Buffer::zeros::<u8>(len * problem.cpu.word_bytes)?;
        let first_column = |vector: usize| {
            vector * lanes.columns
                - if lanes.is_plain() {
                    lanes.plain_load(vector * lanes.lanes).shift
                } else {
                    0
                }
        };
        let own_lanes = |vector: usize| {
            (first_column(vector)..problem.groups * problem.filters)
                .take(lanes.columns)
                .enumerate()
        };
        let mut places = zeros::<Place>(problem.channels * problem.taps())?;
        for (index, place) in places.iter_mut().enumerate() {
            let channel = index / problem.taps();
            let tap = index % problem.taps();
            let line = tap / width + above;
            let row = (line / stacked * width + tap % width) * lanes.words
                + channel / lanes.word_channels;
            let place_in_word = channel % lanes.word_channels + stacked - 1 - line % stacked;
            *place = Place {
                word: row * lanes.lanes,
                bit: place_in_word * bits,
            };
        }
        let mut weights = zeros(places.len())?;
        for (vector, (lane, column)) in
            (0..lanes.vectors).flat_map(|vector| own_lanes(vector).map(move |own| (vector, own)))
        {
            let filter = FilterChannel::first(column / problem.filters, column % problem.filters);
            filters.originals.copy_taps(filter, &mut weights);
            let first = vector * rows * lanes.lanes + lane;
            let placed = places.iter().zip(&weights);
            if problem.cpu.has_doubles() {
                let words = &mut buffer.as_mut_slice()[first..];
                placed.for_each(|(place, &weight)| words[place.word] = weight);
            } else if !problem.is_integer() {
                let words = &mut buffer.as_mut_slice()[first..];
                placed.for_each(|(place, &weight)| words[place.word] = weight as f32);
            } else {
                let words = &mut buffer.as_mut_slice::<u32>()[first..];
                let sum = (rows - 1) * lanes.lanes;
                for (&Place { word, bit }, &weight) in placed {
                    words[word] |= (weight as i32 as u32 & ((1 << bits) - 1)) << bit;
                    words[sum] = words[sum].wrapping_add_signed(weight as i32);
                }
            }
        }
        Ok(LaneWeights {
            words: buffer,
            integers,
            finite: filters.are_finite()?,
        })
    }
}
