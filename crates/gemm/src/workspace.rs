use bytemuck::Pod;
use conv_pack::Result;
use conv_pack::buffer::{Buffer, LINE};

use crate::blocks::Split;
use crate::parallel::{Share, Team};

/// Scratch memory for runs. It grows on demand, and one serves any number of plans, one run at a time.
///
/// Once it has grown, a run from inside a rayon pool allocates nothing, except on [`Isa::Portable`](crate::Isa).
#[derive(Debug, Default)]
pub struct Workspace {
    memory: Buffer,
    shares: Vec<Share>,
    splits: Vec<Split>,
}

impl Workspace {
    /// An empty workspace.
    pub fn new() -> Workspace {
        Workspace::default()
    }

    /// The size that it has grown to.
    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// Memory for the threads of one run, with any contents, and a list to keep its tasks in.
    pub(crate) fn team(&mut self, threads: usize, bytes_each: usize) -> Result<(Team<'_>, &mut Vec<Split>)> {
        let bytes = bytes_each.saturating_mul(threads);
        if self.memory.bytes() < bytes {
            // Free first, so that the old and the new never add up.
            self.memory = Buffer::default();
            self.memory = Buffer::zeros::<u8>(bytes)?;
        }
        self.shares.resize_with(threads, Share::default);
        let memory = &mut self.memory.as_mut_slice()[..bytes];
        if cfg!(debug_assertions) {
            // As NaN, which shows in the output if anything is read before it is written.
            memory.fill(0xff);
        }
        Ok((Team { memory, shares: &mut self.shares }, &mut self.splits))
    }
}

/// The pitch for rows of this length. Rows that lie a multiple of 512 bytes apart crowd into a few sets of the cache.
pub(crate) fn spread_pitch(bytes: usize) -> usize {
    if bytes.is_multiple_of(512) { bytes + LINE } else { bytes }
}

/// One thread's part of a workspace, handed out in pieces that start on cache lines.
pub(crate) struct Scratch<'a>(pub &'a mut [u8]);

impl<'a> Scratch<'a> {
    /// What [`take`](Self::take) uses up.
    pub const fn bytes<T>(len: usize) -> usize {
        (len * size_of::<T>()).next_multiple_of(LINE)
    }

    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let (piece, rest) = std::mem::take(&mut self.0).split_at_mut(Self::bytes::<T>(len));
        self.0 = rest;
        bytemuck::cast_slice_mut(&mut piece[..len * size_of::<T>()])
    }
}
