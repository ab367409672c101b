//! One thread's memory.

use bytemuck::Pod;
use conv_pack::cpu::LINE;

/// Memory with any contents, handed out in buffers that start on cache lines.
///
/// An algorithm lays its buffers out in one function, which also [measures](Self::measure) them.
pub struct Scratch<'a> {
    /// `None` while measuring.
    memory: Option<&'a mut [u8]>,
    taken: usize,
}

impl<'a> Scratch<'a> {
    /// The memory starts on a cache line.
    pub fn new(memory: &'a mut [u8]) -> Scratch<'a> {
        Scratch {
            memory: Some(memory),
            taken: 0,
        }
    }

    /// The bytes that `lay_out` takes. The buffers that it gets meanwhile are empty.
    pub fn measure<T>(lay_out: impl FnOnce(&mut Scratch<'a>) -> T) -> usize {
        let mut scratch = Scratch {
            memory: None,
            taken: 0,
        };
        lay_out(&mut scratch);
        scratch.taken
    }

    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let bytes = len.saturating_mul(size_of::<T>());
        let lines = bytes.checked_next_multiple_of(LINE).unwrap_or(usize::MAX);
        self.taken = self.taken.saturating_add(lines);
        let Some(memory) = &mut self.memory else {
            return &mut [];
        };
        bytemuck::cast_slice_mut(
            &mut memory
                .split_off_mut(..lines)
                .expect("the scratch was measured")[..bytes],
        )
    }

    /// All that has not been taken yet.
    pub fn rest(&mut self) -> &'a mut [u8] {
        self.memory.take().unwrap_or_default()
    }
}

/// The pitch for rows of this many bytes. Rows a multiple of 512 bytes apart would crowd into a few
/// sets of the cache.
pub fn spread_pitch(bytes: usize) -> usize {
    if bytes.is_multiple_of(512) {
        bytes + LINE
    } else {
        bytes
    }
}

/// At least this many words, in an odd number of cache lines, or of pairs of them in f64. Rows that
/// far apart spread over the sets of the cache.
pub fn odd_lines(words: usize) -> usize {
    words.next_multiple_of(LINE / 4) | (LINE / 4)
}
