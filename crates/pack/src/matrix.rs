use std::fmt;

use crate::{Element, Result, checked_product, ensure};

/// A matrix in a slice, with a leading dimension, and possibly transposed.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// The elements from one row to the next, and from one column to the next.
    pub(crate) strides: [usize; 2],
}

/// A row-major matrix to be written, with a leading dimension.
#[derive(Debug)]
pub struct MatrixMut<'a, T> {
    data: &'a mut [T],
    rows: usize,
    columns: usize,
    row_stride: usize,
}

fn check_dense(len: usize, rows: usize, columns: usize) -> Result<()> {
    let needed = checked_product("a matrix", &[rows, columns])?;
    ensure!(
        len == needed,
        "a {rows} x {columns} matrix has {needed} elements, but the slice has {len}"
    );
    Ok(())
}

fn check_strided(len: usize, rows: usize, columns: usize, row_stride: usize) -> Result<()> {
    ensure!(
        row_stride >= columns,
        "the row stride {row_stride} is less than the {columns} columns"
    );
    let needed =
        checked_product("a matrix", &[rows, row_stride])?.saturating_sub(row_stride - columns);
    ensure!(
        len >= needed,
        "a {rows} x {columns} matrix with row stride {row_stride} needs {needed} elements, but \
         the slice has {len}"
    );
    Ok(())
}

impl<'a, T: Element> Matrix<'a, T> {
    /// A row-major matrix that fills the slice.
    ///
    /// # Errors
    /// The slice has another length.
    pub fn new(data: &'a [T], rows: usize, columns: usize) -> Result<Self> {
        check_dense(data.len(), rows, columns)?;
        Self::with_stride(data, rows, columns, columns)
    }

    /// A row-major matrix whose rows start `row_stride` elements apart.
    ///
    /// # Errors
    /// The rows overlap, or the slice is too short.
    pub fn with_stride(
        data: &'a [T],
        rows: usize,
        columns: usize,
        row_stride: usize,
    ) -> Result<Self> {
        check_strided(data.len(), rows, columns, row_stride)?;
        Ok(Matrix {
            data,
            rows,
            columns,
            strides: [row_stride, 1],
        })
    }

    /// The transpose, in the same memory.
    #[must_use]
    pub fn transposed(self) -> Self {
        Matrix {
            data: self.data,
            rows: self.columns,
            columns: self.rows,
            strides: [self.strides[1], self.strides[0]],
        }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The elements from one row to the next, and from one column to the next.
    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    /// The slice that the matrix lies in.
    pub fn as_slice(&self) -> &'a [T] {
        self.data
    }

    /// One element, if the matrix has it.
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> Option<T> {
        (row < self.rows && column < self.columns)
            .then(|| self.data[row * self.strides[0] + column * self.strides[1]])
    }
}

impl<T: Element> fmt::Display for Matrix<'_, T> {
    /// A line for each row, with the columns aligned. A precision applies to each element.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |value: T| {
            f.precision()
                .map_or_else(|| value.to_string(), |digits| format!("{value:.digits$}"))
        };
        let row = |row| {
            (0..self.columns)
                .filter_map(|column| self.get(row, column))
                .map(text)
                .collect()
        };
        let rows: Vec<Vec<String>> = (0..self.rows).map(row).collect();
        let width = rows.iter().flatten().map(String::len).max().unwrap_or(0);
        rows.iter().try_for_each(|row| {
            let cells: Vec<String> = row.iter().map(|cell| format!("{cell:>width$}")).collect();
            writeln!(f, "{}", cells.join(" "))
        })
    }
}

impl<'a, T: Element> MatrixMut<'a, T> {
    /// A row-major matrix that fills the slice.
    ///
    /// # Errors
    /// The slice has another length.
    pub fn new(data: &'a mut [T], rows: usize, columns: usize) -> Result<Self> {
        check_dense(data.len(), rows, columns)?;
        Self::with_stride(data, rows, columns, columns)
    }

    /// A row-major matrix whose rows start `row_stride` elements apart. What lies between them is
    /// never written.
    ///
    /// # Errors
    /// The rows overlap, or the slice is too short.
    pub fn with_stride(
        data: &'a mut [T],
        rows: usize,
        columns: usize,
        row_stride: usize,
    ) -> Result<Self> {
        check_strided(data.len(), rows, columns, row_stride)?;
        Ok(MatrixMut {
            data,
            rows,
            columns,
            row_stride,
        })
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The elements from one row to the next.
    pub fn row_stride(&self) -> usize {
        self.row_stride
    }

    /// The slice that the matrix lies in.
    pub fn into_slice(self) -> &'a mut [T] {
        self.data
    }
}
