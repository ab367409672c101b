//! Aligned buffers whose allocation can fail without ending the process.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

pub const CACHE_LINE: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("too large for memory: cannot allocate {0} bytes")]
pub struct TooLarge(usize);

/// Elements that start on a cache line, as those of tensor libraries do.
#[derive(Default)]
pub struct Aligned<T> {
    storage: Vec<T>,
    start: usize,
}

impl<T: Pod> Aligned<T> {
    pub fn filled(len: usize, value: T) -> Result<Self, TooLarge> {
        let mut storage = Vec::<T>::new();
        storage
            .try_reserve_exact(len.saturating_add(CACHE_LINE))
            .map_err(|_| TooLarge(len.saturating_mul(size_of::<T>())))?;
        let start = storage.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        storage.resize(start + len, value);
        Ok(Self { storage, start })
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.storage[self.start..]
    }
}

impl<T> AsRef<[T]> for Aligned<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..]
    }
}

#[test]
fn tensors_start_on_a_cache_line() {
    let tensors: Vec<_> = (0..20)
        .map(|len| Aligned::filled(len, 7u16).unwrap())
        .collect();
    for (len, tensor) in tensors.iter().enumerate() {
        assert_eq!(
            (tensor.as_ptr().addr() % CACHE_LINE, &tensor[..]),
            (0, &vec![7; len][..])
        );
    }
}
