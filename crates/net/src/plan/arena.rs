//! Lays the storages out in one block of memory, where those that are never alive together overlap.

use std::ops::Range;

use conv_gemm::{Error, Result};
use conv_pack::cpu::LINE;

/// Hands out the lowest room that is free, which was in use most often and so is likeliest to be in
/// a cache.
#[derive(Default)]
pub struct Arena {
    /// The rooms that are in use, sorted by their starts.
    taken: Vec<Range<usize>>,
    /// The end of all that has ever been taken.
    pub bytes: usize,
}

impl Arena {
    pub fn take(&mut self, bytes: usize) -> Result<Range<usize>> {
        if bytes == 0 {
            return Ok(0..0);
        }
        let mut start = 0;
        let mut index = 0;
        while let Some(next) = self
            .taken
            .get(index)
            .filter(|next| next.start - start < bytes)
        {
            start = next.end.next_multiple_of(LINE);
            index += 1;
        }
        let end = start
            .checked_add(bytes)
            .filter(|&end| end <= isize::MAX as usize);
        let end = end.ok_or_else(|| {
            Error::TooLarge("the network's tensors are too large together".to_owned())
        })?;
        self.taken.insert(index, start..end);
        self.bytes = self.bytes.max(end);
        Ok(start..end)
    }

    pub fn free(&mut self, room: &Range<usize>) {
        self.taken.retain(|taken| taken != room);
    }
}

/// The memory of an arena, without two ranges that are lent out for writing.
pub struct Readable<'a> {
    /// The memory before, between and after the two ranges, each with its start in the arena.
    parts: [(usize, &'a [u8]); 3],
}

impl<'a> Readable<'a> {
    /// Divides the memory. The two ranges do not overlap, and either may be empty.
    pub fn split(
        memory: &'a mut [u8],
        written: [&Range<usize>; 2],
    ) -> ([&'a mut [u8]; 2], Readable<'a>) {
        let is_in_order = written[0].end <= written[1].start;
        let [lower, upper] = if is_in_order {
            written
        } else {
            [written[1], written[0]]
        };
        let (memory, after) = memory.split_at_mut(upper.end);
        let (memory, upper_room) = memory.split_at_mut(upper.start);
        let (memory, between) = memory.split_at_mut(lower.end);
        let (before, lower_room) = memory.split_at_mut(lower.start);
        let rooms = if is_in_order {
            [lower_room, upper_room]
        } else {
            [upper_room, lower_room]
        };
        (
            rooms,
            Readable {
                parts: [(0, before), (lower.end, between), (upper.end, after)],
            },
        )
    }

    pub fn get(&self, room: &Range<usize>) -> &'a [u8] {
        let within = |&(start, part): &(usize, &'a [u8])| {
            part.get(room.start.checked_sub(start)?..room.end - start)
        };
        self.parts
            .iter()
            .find_map(within)
            .expect("no step reads what it writes")
    }
}
