//! The right operand: packed panels, with the kernels that read them.

use std::ops::Range;

use bytemuck::Pod;
use conv_pack::cpu::Cpu;
use conv_pack::{Buffer, PanelShape, Panels};

use super::table::Kernels;
use crate::kernel::scaled::Packets;
use crate::kernel::word::Word;

/// The [`Panels`] of one matrix or several, in words.
#[derive(Debug)]
pub struct PackedWeights {
    pub kernels: &'static Kernels,
    words: Buffer,
    shape: PanelShape,
    /// The rows of each matrix.
    pub depth: usize,
    /// The columns of each matrix, with the zeros that fill the last vector.
    padded_columns: usize,
    matrices: usize,
    /// MR: the most rows in a tile of the product.
    pub tile_rows: usize,
    /// How the depth falls into packets, if the words are scaled.
    pub packets: Option<Packets>,
}

/// Consecutive panels of one matrix. All but the last are `vectors` vectors wide.
#[derive(Clone, Copy)]
pub struct PanelView<'a> {
    pub kernels: &'static Kernels,
    pub words: &'a [u8],
    pub depth: usize,
    pub vectors: usize,
    pub columns: usize,
    /// The words of a packet, if the words are scaled. Each segment then holds whole packets.
    pub packet_words: usize,
    /// The words from the start of each panel to what a pass should fetch for later, wrapping.
    pub ahead: usize,
    /// The rows that a pass should fetch for later.
    pub ahead_depth: usize,
}

/// The panels that the next pass will read.
pub struct NextPanels {
    pub matrix: usize,
    pub column: usize,
    pub depth: Range<usize>,
}

impl PackedWeights {
    pub fn new<T: Pod>(cpu: Cpu, word: Word, panels: Panels<T>) -> PackedWeights {
        let kernels = Kernels::of(cpu, word);
        let shape = panels.shape();
        PackedWeights {
            kernels,
            shape,
            depth: panels.depth() * size_of::<T>() / kernels.word_bytes(),
            padded_columns: panels.columns().next_multiple_of(shape.lanes),
            matrices: panels.matrices(),
            tile_rows: kernels.rows(shape.vectors).max(1),
            packets: None,
            words: panels.into_buffer(),
        }
    }

    /// Panels whose depth is a row of packets.
    pub fn scaled(cpu: Cpu, packets: Packets, panels: Panels<u32>) -> PackedWeights {
        PackedWeights {
            packets: Some(packets),
            ..PackedWeights::new(cpu, Word::Scaled, panels)
        }
    }

    /// NR: the columns of a full panel.
    pub fn width(&self) -> usize {
        self.shape.width()
    }

    pub fn bytes(&self) -> usize {
        self.offset(self.matrices, 0) * self.kernels.word_bytes()
    }

    /// The words before a panel.
    #[inline]
    fn offset(&self, matrix: usize, column: usize) -> usize {
        (matrix * self.padded_columns + column) * self.depth
    }

    /// Some columns of a matrix, which start with a panel and end with one or with the matrix.
    #[inline]
    pub fn view(&self, matrix: usize, columns: &Range<usize>, next: NextPanels) -> PanelView<'_> {
        let all = self.offset(self.matrices, 0);
        let start = self.offset(matrix, columns.start);
        // The fetch stays within the weights: on Intel, each one from an unmapped page walks the
        // page tables.
        let reach = columns.len().saturating_sub(self.width()) * self.depth
            + next.depth.len() * self.width();
        let coming = self.offset(next.matrix, next.column) + next.depth.start * self.width();
        let coming = if coming < all {
            coming.min(all.saturating_sub(reach))
        } else {
            0
        };
        PanelView {
            kernels: self.kernels,
            words: &self.words.as_slice()[start * self.kernels.word_bytes()..],
            depth: self.depth,
            vectors: self.shape.vectors,
            columns: columns.len(),
            packet_words: self.packets.map_or(0, Packets::words),
            ahead: coming.wrapping_sub(start),
            ahead_depth: next.depth.len(),
        }
    }
}
