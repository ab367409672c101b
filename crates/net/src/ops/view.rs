//! How an operator sees its tensors.

use bytemuck::{Pod, cast_slice};
use conv_gemm::{Result, Work, Workspace};
use conv_pack::Format;

/// The most tensors that one operator reads.
pub const MAX_OPERANDS: usize = 4;

/// Where a tensor's elements lie in its *storage*, whose pixels may have more channels than the
/// tensor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub format: Format,
    pub batch: usize,
    /// The pixels of one image.
    pub pixels: usize,
    pub channels: usize,
    /// The tensor's first channel in the storage.
    pub first: usize,
    /// The channels of the storage.
    pub pitch: usize,
}

impl View {
    /// Whether the tensor fills its storage.
    pub fn is_dense(&self) -> bool {
        self.channels == self.pitch
    }

    /// The elements of the tensor.
    pub fn len(&self) -> usize {
        self.batch * self.pixels * self.channels
    }

    /// The storage's elements from this tensor's first on.
    pub fn elements<'a, T: Pod>(&self, storage: &'a [u8]) -> &'a [T] {
        &cast_slice(storage)[self.first..]
    }

    /// Work whose units are this tensor's pixels.
    pub fn by_pixels(&self, cycles: f64) -> Work {
        Work::new(self.pitch * self.format.bytes(), cycles)
    }
}

/// The storages of one run of an operator.
pub struct Storages<'a> {
    /// The storage of each operand, in order. It is empty for an operand that the output
    /// overwrites.
    pub operands: [&'a [u8]; MAX_OPERANDS],
    pub output: &'a mut [u8],
    /// The memory that the operator asked for, with any contents.
    pub spare: &'a mut [u8],
}

pub trait Operator: Send + Sync {
    /// The memory that the operator needs while it runs, beside each thread's scratch.
    fn spare_bytes(&self) -> usize {
        0
    }

    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()>;
}

/// About what it takes to read or write one element of a tensor that lies in the third cache.
pub const CYCLES_PER_ELEMENT: f64 = 0.3;
