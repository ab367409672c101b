//! The CPUs and their vectors. Intrinsics, and the names of instruction sets, appear in this folder
//! only.
//!
//! A CPU is one file, which implements [`Simd`] and [`Native`] and has a [`Descriptor`], and one
//! line in `list.rs`.
#![allow(unsafe_code)]

#[macro_use]
mod lanewise;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[macro_use]
mod intrinsics;
#[cfg(target_arch = "x86_64")]
#[macro_use]
mod x86;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cache;
pub mod convert;
mod cursor;
mod descriptor;
mod doubles;
mod list;
mod model;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(all(feature = "plain-vnni", target_arch = "x86_64"))]
mod plain_vnni;
mod portable;
mod real;
mod short;
mod simd;

pub use cache::{LINE, level2_cache_bytes};
pub use cursor::{Cursor, CursorMut};
pub use descriptor::{ByteProducts, Descriptor};
pub use list::{Cpu, Isa, Visitor};
pub use real::{Real, Scalar};
pub use simd::{MAX_LANES, MAX_SCATTER_STEP, Native, Routine, Simd};
