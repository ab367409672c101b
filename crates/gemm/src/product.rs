//! Packed weights with the kernels that read them.

use std::ops::Range;

use conv_pack::{Isa, Panels};

use crate::kernel::{Kernels, Operands, Prefetch, Row, Segment, Strip, UNROLL};
use crate::sink::Sink;

/// The right operand of a product: one matrix or several, in words.
#[derive(Debug)]
pub struct Product {
    pub kernels: &'static Kernels,
    pub panels: Panels<f32>,
    /// MR.
    pub tile_rows: usize,
}

/// One visit to some columns of one matrix, for any number of strips of rows. See [`Strip`] for the fields.
#[derive(Clone)]
pub struct Pass<'a> {
    pub input: *const u8,
    pub matrix: usize,
    /// They start with a panel, and end with one or with the matrix.
    pub columns: Range<usize>,
    /// The matrix, first column and depth of the pass that comes next, whose weights this one fetches.
    pub next: Option<(usize, usize, Range<usize>)>,
    pub initial: *const f32,
    pub initial_pitch: usize,
    pub sums: *mut f32,
    pub pitch: usize,
    pub sink: Option<&'a Sink>,
}

impl Pass<'_> {
    /// A pass from zero into a block of sums, which fetches nothing.
    pub fn new(input: *const u8, matrix: usize, columns: Range<usize>, sums: *mut f32, pitch: usize) -> Self {
        let initial = std::ptr::null();
        Pass { input, matrix, columns, next: None, initial, initial_pitch: pitch, sums, pitch, sink: None }
    }
}

impl Product {
    pub fn new(isa: Isa, operands: Operands, panels: Panels<f32>) -> Product {
        let kernels = Kernels::of(isa, operands);
        Product { kernels, tile_rows: kernels.rows(panels.shape().vectors), panels }
    }

    /// NR.
    pub fn width(&self) -> usize {
        self.panels.shape().width()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.panels.as_slice())
    }

    /// Multiplies the rows, over the segments, by the columns of the pass. Segments may leave rows out only if the
    /// rows are one tile.
    ///
    /// # Safety
    /// That of [`Kernel`](crate::kernel::Kernel), apart from the shapes of tiles and panels. The sink's channels are
    /// the columns of all the matrices, one after another.
    pub unsafe fn multiply(&self, pass: &Pass<'_>, rows: &[Row], segments: &[Segment]) {
        let (tiles, width) = (rows.len().div_ceil(self.tile_rows), self.width());
        let prefetch = pass.next.as_ref().map_or_else(Prefetch::default, |(matrix, column, depth)| {
            // The fetch stays within the weights: on Intel, each one from an unmapped page walks the page tables.
            let (start, all) =
                (self.panels.offset(*matrix, *column) + depth.start * width, self.panels.as_slice().len());
            let reach = (pass.columns.len().div_ceil(width) - 1) * self.panels.depth() * width + depth.len() * width;
            let start = if start < all { start.min(all.saturating_sub(reach)) } else { 0 };
            let ahead = start.wrapping_sub(self.panels.offset(pass.matrix, pass.columns.start)).wrapping_mul(4);
            let per_turn = (4 * UNROLL * width).div_ceil(tiles);
            Prefetch { ahead, per_tile: per_turn * (depth.len() / UNROLL), per_turn }
        });
        let strip = Strip {
            input: pass.input,
            rows,
            segments,
            weights: self.panels.as_slice()[self.panels.offset(pass.matrix, pass.columns.start)..].as_ptr(),
            panel_stride: self.panels.depth() * width,
            prefetch,
            initial: pass.initial,
            initial_pitch: pass.initial_pitch,
            sums: pass.sums,
            pitch: pass.pitch,
            sink: pass.sink,
            channel: pass.matrix * self.panels.columns() + pass.columns.start,
            columns: pass.columns.len(),
        };
        // SAFETY: passed on from the caller.
        unsafe { self.kernels.multiply(self.panels.shape().vectors, &strip) };
    }
}
