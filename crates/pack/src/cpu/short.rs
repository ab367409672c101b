//! Loads and stores of up to 16 bytes, made of narrower ones.
//!
//! Masked loads would be shorter, but AMD leaves open whether their unused lanes fault. Its masked
//! stores are slower.

use std::mem::MaybeUninit;

use bytemuck::Pod;

/// Reads up to 16 bytes with two loads, one from each end, which may overlap.
#[inline(always)]
pub fn read_short(from: &[u8]) -> u128 {
    macro_rules! both_ends {
        ($($int:ty),*) => {$(
            if let (Some(&first), Some(&last)) = (from.first_chunk(), from.last_chunk()) {
                let shift = 8 * (from.len() - size_of::<$int>());
                return u128::from(<$int>::from_le_bytes(first)) | u128::from(<$int>::from_le_bytes(last)) << shift;
            }
        )*};
    }
    both_ends!(u64, u32, u16, u8);
    0
}

/// Writes what follows the last whole 16 bytes of `to`, with a store for each set bit of its
/// length.
#[inline(always)]
pub fn write_short(to: &mut [MaybeUninit<u8>], [mut bytes, upper]: [u64; 2]) {
    let len = to.len();
    for size in [8, 4, 2, 1] {
        if len & size != 0 {
            to[len & !(2 * size - 1)..][..size]
                .copy_from_slice(&bytes.to_le_bytes().map(MaybeUninit::new)[..size]);
            bytes = if size == 8 {
                upper
            } else {
                bytes >> (8 * size)
            };
        }
    }
}

/// Loads the first 16 bytes of `from`. A shorter slice is filled up with zeros.
#[inline(always)]
pub fn load_sixteen<V: Pod>(from: &[u8]) -> V {
    if from.len() >= 16 {
        bytemuck::pod_read_unaligned(&from[..16])
    } else {
        bytemuck::must_cast(read_short(from))
    }
}

/// Stores as many of the vector's 16 bytes as `to` has room for.
#[inline(always)]
pub fn store_sixteen<V: Pod>(to: &mut [MaybeUninit<u8>], vector: V) {
    match to.first_chunk_mut::<16>() {
        // SAFETY: these are 16 bytes of the slice.
        Some(whole) => unsafe {
            whole
                .as_mut_ptr()
                .cast::<[u8; 16]>()
                .write(bytemuck::must_cast(vector))
        },
        None => write_short(to, bytemuck::must_cast(vector)),
    }
}
