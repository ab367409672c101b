use std::fmt;

use crate::{Element, Matrix};

/// The largest block that a packer makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockSize {
    /// MCB: the most rows.
    pub rows: usize,
    /// KCB: the most columns.
    pub depth: usize,
}

impl Default for BlockSize {
    /// 96 rows of 256 columns: 96 KiB of f32, which leaves room for the weights in a 256 KiB
    /// second-level cache.
    fn default() -> BlockSize {
        BlockSize {
            rows: 96,
            depth: 256,
        }
    }
}

/// A packed block of the virtual matrix, row by row. It prints as a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) row_stride: usize,
    pub(crate) row_offsets: Option<&'a [i32]>,
}

impl<'a, T: Element> Block<'a, T> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns. For `u8` it is rounded up to a multiple of 4, with zeros.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The elements from the start of one row to the start of the next.
    pub fn row_stride(&self) -> usize {
        self.row_stride
    }

    /// The block's memory, from the first element of the first row to the last element of the last.
    pub fn as_slice(&self) -> &'a [T] {
        self.data
    }

    /// One row, if the block has it.
    pub fn row(&self, index: usize) -> Option<&'a [T]> {
        (index < self.rows).then(|| &self.data[index * self.row_stride..][..self.depth])
    }

    /// The sum of each row from column 0 to the end of this block, if the packer was asked for
    /// them.
    pub fn row_offsets(&self) -> Option<&'a [i32]> {
        self.row_offsets
    }
}

impl<'a, T: Element> From<Block<'a, T>> for Matrix<'a, T> {
    fn from(block: Block<'a, T>) -> Self {
        Matrix {
            data: block.data,
            rows: block.rows,
            columns: block.depth,
            strides: [block.row_stride, 1],
        }
    }
}

impl<T: Element> fmt::Display for Block<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Matrix::from(*self).fmt(f)
    }
}
