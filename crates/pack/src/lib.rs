//! Convolution geometry, and the copying of operands into the blocks that a matrix product wants.
//!
//! A convolution is the product of a *virtual matrix*, with a row for each output pixel and a
//! column for each tap and channel, and the matrix of the weights. This crate is for people who
//! bring their own product:
//!
//! - [`Geometry`] checks a layer's shape once.
//! - [`Im2col`] packs any block of at most MCB rows and KCB columns of the virtual matrix, and sums
//!   its rows for quantized layers. The whole matrix never exists.
//! - [`Tensor`] is the view underneath, for any strides. It also copies lines and windows of an
//!   image.
//! - [`Panels`] holds the weights, or a plain [`Matrix`], in the order that a microkernel reads
//!   them.
//!
//! ```
//! use conv_pack::{BlockSize, Geometry, Im2col};
//!
//! // One 3x3 image of one channel, under a 2x2 filter, with a column of padding on the left.
//! let geometry = Geometry::builder(1, &[3, 3], &[2, 2])
//!     .padding([0, 1, 0, 0])
//!     .build()?;
//! let image: [u8; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 9];
//! let mut packer = Im2col::new(&geometry, &image, BlockSize::default())?
//!     .with_zero_point(10)
//!     .with_row_offsets();
//!
//! let block = packer.pack(0, 0..3, 0..4)?;
//! assert_eq!(block.to_string(), "10  1 10  4\n 1  2  4  5\n 2  3  5  6\n");
//! assert_eq!(block.row_offsets(), Some(&[25, 12, 16][..]));
//! # Ok::<(), conv_pack::Error>(())
//! ```
//!
//! Nothing here starts a thread.
#![deny(unsafe_code)]

mod axis;
mod block;
mod buffer;
mod conversion;
mod copy;
mod element;
mod error;
mod geometry;
mod im2col;
mod margins;
mod matrix;
mod options;
mod panels;
mod tensor;

pub use axis::{Axis, Span};
pub use block::{Block, BlockSize};
pub use conversion::{Bytes, Conversion};
pub use cpu::Isa;
pub use element::Element;
pub use error::{Error, Result};
pub use geometry::{Geometry, GeometryBuilder};
pub use im2col::{Im2col, Packable, Source};
pub use margins::PaddingMode;
pub use matrix::{Matrix, MatrixMut};
pub use options::{Layout, Padding, PerAxis};
pub use panels::{PanelShape, Panels};
pub use tensor::{Rows, Strides, Tensor};

// The vectors, their memory, margins and three checks serve conv-gemm, which pins this crate's
// exact version. They may change.
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub use {
    buffer::{Buffer, zeros},
    element::Format,
    error::{checked_extent, checked_product},
    margins::Margins,
};
