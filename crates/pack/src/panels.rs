use std::marker::PhantomData;

use bytemuck::Pod;

use crate::buffer::Buffer;
use crate::{Element, Geometry, Layout, Matrix, Result, checked_product, ensure};

/// The width of a microkernel's panels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PanelShape {
    /// The columns in one vector.
    pub lanes: usize,
    /// The vectors in a row of a panel. NR is `lanes * vectors`.
    pub vectors: usize,
}

impl PanelShape {
    /// NR: the columns of a full panel.
    pub fn width(self) -> usize {
        self.lanes * self.vectors
    }
}

/// Matrices of the same size, such as one for each group, in the order that a microkernel reads
/// them.
///
/// Each matrix is cut into *panels* of NR columns, and a panel is stored row after row. The last
/// panel is only as many vectors wide as it needs, and filled up with zeros. Types under 32 bits
/// are interleaved: a row of a panel holds, for each column, as many consecutive rows of the matrix
/// as fill 32 bits, and the depth is rounded up to that with zeros. The first panel starts on a
/// cache line.
///
/// ```text
/// a matrix of 3 rows       panel 0: 2 vectors of 2 lanes      panel 1: 1 vector
/// a0 a1 a2 a3 a4           a0 a1 a2 a3                        a4 0
/// b0 b1 b2 b3 b4           b0 b1 b2 b3                        b4 0
/// c0 c1 c2 c3 c4           c0 c1 c2 c3                        c4 0
///
/// panel 0 of bytes:        a0 b0 c0 0   a1 b1 c1 0   a2 b2 c2 0   a3 b3 c3 0
/// ```
#[derive(Clone, Debug)]
pub struct Panels<T> {
    buffer: Buffer,
    matrices: usize,
    depth: usize,
    columns: usize,
    shape: PanelShape,
    element: PhantomData<T>,
}

impl<T: Element> Panels<T> {
    /// Packs one matrix, whose rows are the depth of the product.
    ///
    /// # Errors
    /// The shape has no columns, or there is not enough memory.
    pub fn from_matrix(matrix: Matrix<'_, T>, shape: PanelShape) -> Result<Self> {
        let [row_stride, column_stride] = matrix.strides;
        Self::from_rows(1, matrix.rows, matrix.columns, shape, |_, row| {
            move |column| matrix.data[row * row_stride + column * column_stride]
        })
    }

    /// Packs a matrix for each group, whose rows match the columns of `geometry`'s virtual matrix.
    /// The weights are `K x C/G x kernel...` for [`Layout::Nchw`], and `K x kernel... x C/G` for
    /// [`Layout::Nhwc`].
    ///
    /// # Errors
    /// The weights are not a whole number of filters for each group, the shape has no columns, or
    /// there is not enough memory.
    pub fn from_weights(
        geometry: &Geometry,
        weights: &[T],
        layout: Layout,
        shape: PanelShape,
    ) -> Result<Self> {
        let groups = geometry.groups();
        let depth = geometry.depth();
        let taps = geometry.taps();
        ensure!(
            !weights.is_empty() && weights.len().is_multiple_of(groups * depth),
            "{} weights are not a whole number of filters of {depth} for each of {groups} groups",
            weights.len()
        );
        let filters = weights.len() / groups / depth;
        let channels = depth / taps;
        Self::from_rows(groups, depth, filters, shape, |group, row| {
            let at = if layout == Layout::Nhwc {
                row
            } else {
                row % channels * taps + row / channels
            };
            move |filter| weights[(group * filters + filter) * depth + at]
        })
    }
}

impl<T: Pod> Panels<T> {
    /// The rows of a matrix that share a row of a panel: as many as fill 32 bits.
    const INTERLEAVE: usize = 4_usize.div_ceil(size_of::<T>());

    /// Matrices of zeros.
    #[doc(hidden)]
    pub fn zeros(matrices: usize, depth: usize, columns: usize, shape: PanelShape) -> Result<Self> {
        ensure!(
            checked_product("a panel", &[shape.lanes, shape.vectors])? > 0,
            "{shape:?} has no columns"
        );
        let depth = depth.next_multiple_of(Self::INTERLEAVE);
        let len = checked_product(
            "the packed matrix",
            &[matrices, depth, columns.next_multiple_of(shape.lanes)],
        )?;
        Ok(Panels {
            buffer: Buffer::zeros::<T>(len)?,
            matrices,
            depth,
            columns,
            shape,
            element: PhantomData,
        })
    }

    /// Packs the elements that `elements(matrix, row)(column)` gives.
    #[doc(hidden)]
    #[inline]
    pub fn from_rows<Row: Fn(usize) -> T>(
        matrices: usize,
        depth: usize,
        columns: usize,
        shape: PanelShape,
        elements: impl Fn(usize, usize) -> Row,
    ) -> Result<Self> {
        let mut panels = Self::zeros(matrices, depth, columns, shape)?;
        for matrix in 0..matrices {
            for first in (0..columns).step_by(shape.width()) {
                let start = panels.offset(matrix, first);
                let width = panels.width_at(first);
                let panel = &mut panels.buffer.as_mut_slice::<T>()[start..];
                for row in 0..depth {
                    let slots = &mut panel[row / Self::INTERLEAVE * Self::INTERLEAVE * width
                        + row % Self::INTERLEAVE..];
                    let element = elements(matrix, row);
                    for column in 0..width.min(columns - first) {
                        slots[column * Self::INTERLEAVE] = element(first + column);
                    }
                }
            }
        }
        Ok(panels)
    }

    /// Where the panel that starts with `column` lies in [`as_slice`](Self::as_slice).
    #[doc(hidden)]
    #[inline]
    pub fn offset(&self, matrix: usize, column: usize) -> usize {
        (matrix * self.columns.next_multiple_of(self.shape.lanes) + column) * self.depth
    }

    /// The stored width of the panel that starts with `column`.
    #[doc(hidden)]
    #[inline]
    pub fn width_at(&self, column: usize) -> usize {
        self.shape
            .width()
            .min((self.columns - column).next_multiple_of(self.shape.lanes))
    }

    /// The number of matrices.
    pub fn matrices(&self) -> usize {
        self.matrices
    }

    /// The rows of each matrix, rounded up to the interleave.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The columns of each matrix, without the zeros that fill its last panel.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The shape that the panels were cut to.
    pub fn shape(&self) -> PanelShape {
        self.shape
    }

    /// One panel of one matrix, if there is such a panel.
    pub fn panel(&self, matrix: usize, index: usize) -> Option<&[T]> {
        let column = index
            .checked_mul(self.shape.width())
            .filter(|&column| column < self.columns && matrix < self.matrices)?;
        Some(&self.as_slice()[self.offset(matrix, column)..][..self.depth * self.width_at(column)])
    }

    /// All panels, one after another.
    pub fn as_slice(&self) -> &[T] {
        &self.buffer.as_slice()[..self.offset(self.matrices, 0)]
    }

    #[doc(hidden)]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        let len = self.offset(self.matrices, 0);
        &mut self.buffer.as_mut_slice()[..len]
    }

    #[doc(hidden)]
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}
