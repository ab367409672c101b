//! Memory whose allocation may fail.

use bytemuck::{Pod, Zeroable};

use crate::{Error, Result};

/// The bytes in a cache line.
pub const LINE: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// `len` zeros.
pub fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len as u128 * size_of::<T>() as u128;
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::TooLarge(format!("cannot allocate {bytes} bytes of memory")))
}

/// Whole cache lines, aligned.
#[derive(Clone, Default)]
pub struct Buffer(Vec<Line>);

impl Buffer {
    /// Room for at least `len` elements, all zero.
    pub fn zeros<T>(len: usize) -> Result<Buffer> {
        zeros(len.div_ceil(LINE / size_of::<T>())).map(Buffer)
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.0.len() * LINE
    }

    /// All of it, as elements of any type.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    /// All of it, as elements of any type.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.bytes())
    }
}
