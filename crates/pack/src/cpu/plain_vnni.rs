//! For tests: the lanes, tiles and byte products of AVX-512 VNNI in plain Rust, so that its kernels run on any CPU.

use super::descriptor::{ByteProducts, Descriptor};
use super::simd::{MAX_LANES, Routine, Simd};

#[derive(Clone, Copy)]
pub struct PlainVnni;

impl Simd for PlainVnni {
    #[cfg(target_arch = "x86_64")]
    const CPU: Descriptor =
        Descriptor { detect: || true, byte_products: ByteProducts::Exact, ..super::avx512::Avx512::<true>::CPU };
    #[cfg(not(target_arch = "x86_64"))]
    const CPU: Descriptor =
        Descriptor { lanes: 16, byte_products: ByteProducts::Exact, ..super::portable::Portable::CPU };

    // Inlined, sixteen lanes of plain arithmetic would take minutes to compile.
    lanewise_simd!(16 lanes, inline(never));

    #[inline(never)]
    fn load_bytes(self, from: &[u8]) -> [f32; 16] {
        let mut bytes = [0; 64];
        let count = from.len().min(64);
        bytes[..count].copy_from_slice(&from[..count]);
        bytemuck::cast(bytes)
    }

    #[inline(never)]
    fn store_bytes(self, to: &mut [u8], vector: [f32; 16]) {
        let count = to.len().min(64);
        to[..count].copy_from_slice(&bytemuck::bytes_of(&vector)[..count]);
    }
}
