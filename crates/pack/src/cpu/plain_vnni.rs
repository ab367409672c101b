//! For tests: the lanes, tiles and byte products of AVX-512 VNNI in plain Rust, so that its kernels
//! run on any CPU.

use super::descriptor::Descriptor;
use super::simd::{MAX_LANES, Native, Routine, Sealed, Simd};

#[derive(Clone, Copy)]
pub struct PlainVnni;

impl Sealed for PlainVnni {}

impl Simd for PlainVnni {
    const CPU: Descriptor = Descriptor {
        detect: || true,
        ..super::model::MODEL
    };

    // Inlined, sixteen lanes of plain arithmetic would take minutes to compile.
    lanewise_simd!(16 lanes, inline(never), fused false);
}

impl Native for PlainVnni {
    type Unfused = Self;

    lanewise_native!(inline(never), fused false);
}
