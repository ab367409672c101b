//! Memory whose allocation may fail.

use bytemuck::{Pod, Zeroable};

use crate::cpu::LINE;
use crate::{Error, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// Allocates `len` zeros.
pub fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| no_memory::<T>(len))
}

fn no_memory<T>(len: usize) -> Error {
    Error::TooLarge(format!(
        "cannot allocate {} bytes of memory",
        len as u128 * size_of::<T>() as u128
    ))
}

/// Huge pages help because transformed weights and tiles are read in more streams than the TLB has
/// entries.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn ask_for_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let bytes = size_of_val(memory).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if bytes > 0 {
        // SAFETY: the range lies within `memory`, and this advice never changes its contents. It
        // may be refused.
        unsafe { libc::madvise(start.add(skipped).cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

/// Memory in whole, aligned cache lines.
#[derive(Clone, Default)]
pub struct Buffer(Vec<Line>);

impl Buffer {
    /// Room for at least `len` elements, all zero.
    pub fn zeros<T>(len: usize) -> Result<Buffer> {
        let count = len.div_ceil(LINE / size_of::<T>());
        let mut lines = Vec::new();
        lines
            .try_reserve_exact(count)
            .map_err(|_| no_memory::<T>(len))?;
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(lines.spare_capacity_mut());
        lines.resize(count, Line::zeroed());
        Ok(Buffer(lines))
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.0.len() * LINE
    }

    /// The whole buffer, as elements of any type.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    /// The whole buffer, as elements of any type.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.bytes())
    }
}
