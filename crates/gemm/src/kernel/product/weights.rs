//! The right operand: packed panels, with the kernels that read them.

use std::ops::Range;

use conv_pack::Panels;
use conv_pack::cpu::Cpu;

use super::table::Kernels;
use crate::kernel::word::Word;

/// One matrix or several, in words.
#[derive(Debug)]
pub struct PackedWeights {
    pub kernels: &'static Kernels,
    pub panels: Panels<f32>,
    /// MR.
    pub tile_rows: usize,
}

/// Consecutive panels of one matrix. All but the last are `vectors` vectors wide.
#[derive(Clone, Copy)]
pub struct PanelView<'a> {
    pub kernels: &'static Kernels,
    pub words: &'a [f32],
    pub depth: usize,
    pub vectors: usize,
    pub columns: usize,
    /// The words from the start of each panel to what a pass should fetch for later, wrapping, and how many rows.
    pub ahead: usize,
    pub ahead_depth: usize,
}

/// The panels that the next pass will read.
pub struct NextPanels {
    pub matrix: usize,
    pub column: usize,
    pub depth: Range<usize>,
}

impl PackedWeights {
    pub fn new(cpu: Cpu, word: Word, panels: Panels<f32>) -> PackedWeights {
        let kernels = Kernels::of(cpu, word);
        PackedWeights { kernels, tile_rows: kernels.rows(panels.shape().vectors).max(1), panels }
    }

    /// NR.
    pub fn width(&self) -> usize {
        self.panels.shape().width()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.panels.as_slice())
    }

    /// Some columns of a matrix, which start with a panel and end with one or with the matrix.
    #[inline]
    pub fn view(&self, matrix: usize, columns: &Range<usize>, next: NextPanels) -> PanelView<'_> {
        let (all, depth, width) = (self.panels.as_slice(), self.panels.depth(), self.width());
        let start = self.panels.offset(matrix, columns.start);
        // The fetch stays within the weights: on Intel, each one from an unmapped page walks the page tables.
        let reach = columns.len().saturating_sub(width) * depth + next.depth.len() * width;
        let coming = self.panels.offset(next.matrix, next.column) + next.depth.start * width;
        let coming = if coming < all.len() { coming.min(all.len().saturating_sub(reach)) } else { 0 };
        PanelView {
            kernels: self.kernels,
            words: &all[start..],
            depth,
            vectors: self.panels.shape().vectors,
            columns: columns.len(),
            ahead: coming.wrapping_sub(start),
            ahead_depth: next.depth.len(),
        }
    }
}
