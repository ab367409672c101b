//! Loads and stores of up to 16 bytes, as two pieces that may overlap.
//!
//! Masked loads would be shorter, but AMD leaves open whether their unused lanes fault. Its masked stores are slower.

use bytemuck::Pod;

#[inline(always)]
pub fn read_short(from: &[u8]) -> u128 {
    macro_rules! both_ends {
        ($($piece:ty),*) => {$(
            if let (Some(&first), Some(&last)) = (from.first_chunk(), from.last_chunk()) {
                let shift = 8 * (from.len() - size_of::<$piece>());
                return u128::from(<$piece>::from_le_bytes(first)) | u128::from(<$piece>::from_le_bytes(last)) << shift;
            }
        )*};
    }
    both_ends!(u64, u32, u16, u8);
    0
}

#[inline(always)]
pub fn write_short(to: &mut [u8], bytes: u128) {
    macro_rules! both_ends {
        ($($piece:ty),*) => {$(
            if let Some(last) = to.len().checked_sub(size_of::<$piece>()) {
                to[..size_of::<$piece>()].copy_from_slice(&(bytes as $piece).to_le_bytes());
                return to[last..].copy_from_slice(&((bytes >> (8 * last)) as $piece).to_le_bytes());
            }
        )*};
    }
    both_ends!(u64, u32, u16, u8);
}

/// The first 16 bytes, or all and then zeros.
#[inline(always)]
pub fn load_sixteen<V: Pod>(from: &[u8]) -> V {
    if from.len() >= 16 { bytemuck::pod_read_unaligned(&from[..16]) } else { bytemuck::must_cast(read_short(from)) }
}

/// As many of 16 bytes as there is room for.
#[inline(always)]
pub fn store_sixteen<V: Pod>(to: &mut [u8], vector: V) {
    match to.first_chunk_mut::<16>() {
        Some(whole) => *whole = bytemuck::must_cast(vector),
        None => write_short(to, bytemuck::must_cast(vector)),
    }
}
