//! The shapes of tile that fit a CPU, and the panels that are fastest with them.

use conv_pack::PanelShape;
use conv_pack::cpu::Descriptor;

use crate::kernel::word::Word;

pub const MAX_VECTORS: usize = 4;

/// The sums that it takes to keep two multipliers with a latency of four cycles busy.
const BUSY_SUMS: usize = 8;

/// A matrix of fewer vectors than this has so few panels that threads share them badly unless they
/// are equal.
const FEW_VECTORS: usize = 16;

/// The cost of unequal panels in such a matrix, which is small enough only to break a tie.
const UNEQUAL_PANELS_COST: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub struct TileShapes {
    pub lanes: usize,
    panel_vectors: &'static [usize],
    /// The most rows for each width.
    rows: [usize; MAX_VECTORS],
}

impl TileShapes {
    pub const fn of(cpu: &Descriptor, word: Word) -> TileShapes {
        let mut rows = [0; MAX_VECTORS];
        let mut vectors = 1;
        while vectors <= MAX_VECTORS && word.is_offered(cpu) {
            // Registers hold the sums, a row of the panel and the broadcast word.
            let fit = (cpu.registers - vectors - 1 - word.spare_registers(cpu)) / vectors;
            let most = cpu.tile_rows[vectors - 1];
            rows[vectors - 1] = if fit < most { fit } else { most };
            vectors += 1;
        }
        TileShapes {
            lanes: cpu.lanes,
            panel_vectors: cpu.panel_vectors,
            rows,
        }
    }

    /// MR for panels of this width, or 0 if no kernel has it.
    pub const fn rows(&self, vectors: usize) -> usize {
        if vectors <= MAX_VECTORS {
            self.rows[vectors - 1]
        } else {
            0
        }
    }

    /// The time of one word of depth for one row of `columns` columns, in multiplications of whole
    /// vectors.
    fn multiplies_in(&self, columns: usize, vectors: usize) -> f64 {
        let all = columns.div_ceil(self.lanes);
        let rows = self.rows(vectors);
        // A tile is bound by its multiplications, by its loads, or by the latency of its sums.
        let panel = |vectors: usize| {
            (rows * vectors).max(rows + vectors).max(BUSY_SUMS) as f64 / rows as f64
        };
        let last_panel = if all.is_multiple_of(vectors) {
            0.0
        } else {
            panel(all % vectors)
        };
        (all / vectors) as f64 * panel(vectors) + last_panel
    }

    /// The time of one word of depth for one row in the fastest panels, in multiplications of whole
    /// vectors.
    pub fn multiplies(&self, columns: usize) -> f64 {
        self.multiplies_in(columns, self.panels(columns).vectors)
    }

    /// The fastest panels for a matrix with this many columns.
    pub fn panels(&self, columns: usize) -> PanelShape {
        let all = columns.div_ceil(self.lanes);
        let shares_badly = |vectors: usize| all < FEW_VECTORS && !all.is_multiple_of(vectors);
        let unequal = |vectors: usize| {
            if shares_badly(vectors) {
                UNEQUAL_PANELS_COST
            } else {
                0.0
            }
        };
        let cost = |vectors: usize| self.multiplies_in(columns, vectors) + unequal(vectors);
        let vectors = self
            .panel_vectors
            .iter()
            .copied()
            .min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
            .unwrap_or(1);
        PanelShape {
            lanes: self.lanes,
            vectors,
        }
    }
}
