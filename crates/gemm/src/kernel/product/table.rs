//! The shapes of tile that each CPU has a kernel for.

use conv_pack::PanelShape;
use conv_pack::cpu::{Cpu, Simd, Visitor};

use super::tile::{Call, Tile};
use crate::kernel::word::{Bytes, Floats, Multiply, Shorts, Word};

/// The tallest tile. Each row takes an address register.
const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 4;

/// So many sums keep two multipliers with a latency of four cycles busy.
const BUSY_SUMS: usize = 8;

type Kernel = unsafe fn(&Call<'_>);

/// The kernels of one CPU for one kind of word, by vectors and rows.
#[derive(Debug)]
pub struct Kernels {
    word: Word,
    lanes: usize,
    panel_vectors: &'static [usize],
    table: [[Option<Kernel>; MAX_ROWS]; MAX_VECTORS],
}

struct Lookup(Word);

impl Visitor for Lookup {
    type Output = &'static Kernels;

    fn visit<S: Simd>(self, _: S) -> &'static Kernels {
        match self.0 {
            Word::Float => &const { Kernels::new::<S::Base, Floats>() },
            Word::Shorts => &const { Kernels::new::<S, Shorts>() },
            Word::Bytes => &const { Kernels::new::<S, Bytes>() },
        }
    }
}

impl Kernels {
    pub fn of(cpu: Cpu, word: Word) -> &'static Kernels {
        cpu.visit(Lookup(word))
    }

    const fn new<S: Simd, M: Multiply>() -> Kernels {
        const fn tile<S: Simd, M: Multiply, const ROWS: usize, const VECTORS: usize>() -> Option<Kernel> {
            // Registers hold the sums, a row of the panel and the broadcast word.
            let fits = ROWS * VECTORS + VECTORS + 1 + M::WORD.spare_registers(&S::CPU) <= S::CPU.registers;
            if fits && ROWS <= S::CPU.tile_rows[VECTORS - 1] {
                Some(Tile::<M, ROWS, VECTORS>::kernel::<S>)
            } else {
                None
            }
        }
        macro_rules! table {
            ($($vectors:literal)*) => { [$(table!(@ $vectors: 1 2 3 4 5 6 7 8)),*] };
            (@ $vectors:literal: $($rows:literal)*) => { [$(tile::<S, M, $rows, $vectors>()),*] };
        }
        Kernels { word: M::WORD, lanes: S::LANES, panel_vectors: S::CPU.panel_vectors, table: table!(1 2 3 4) }
    }

    pub fn word(&self) -> Word {
        self.word
    }

    pub(super) fn lanes(&self) -> usize {
        self.lanes
    }

    #[inline]
    pub(super) fn kernel(&self, rows: usize, vectors: usize) -> Kernel {
        self.table[vectors - 1][rows - 1].expect("the tile fits the registers")
    }

    /// MR for panels of this width, or 0 if no kernel has it.
    pub fn rows(&self, vectors: usize) -> usize {
        self.table.get(vectors - 1).map_or(0, |kernels| kernels.iter().flatten().count())
    }

    /// The time of one word of depth for one row of `columns` columns, in multiplications of whole vectors.
    fn multiplies_in(&self, columns: usize, vectors: usize) -> f64 {
        let (all, rows) = (columns.div_ceil(self.lanes), self.rows(vectors));
        // A tile is bound by its multiplications, by its loads, or by the latency of its sums.
        let panel = |vectors: usize| (rows * vectors).max(rows + vectors).max(BUSY_SUMS) as f64 / rows as f64;
        (all / vectors) as f64 * panel(vectors) + if all % vectors > 0 { panel(all % vectors) } else { 0.0 }
    }

    /// The same in the fastest panels.
    pub fn multiplies(&self, columns: usize) -> f64 {
        self.multiplies_in(columns, self.shape(columns).vectors)
    }

    /// The fastest panels for a matrix with this many columns.
    pub fn shape(&self, columns: usize) -> PanelShape {
        let all = columns.div_ceil(self.lanes);
        // A few panels share out badly among threads unless they are equal, which breaks a tie.
        let unequal = |vectors: usize| if all < 16 && !all.is_multiple_of(vectors) { 0.01 } else { 0.0 };
        let cost = |vectors: usize| self.multiplies_in(columns, vectors) + unequal(vectors);
        let vectors = self.panel_vectors.iter().copied().min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1);
        PanelShape { lanes: self.lanes, vectors }
    }
}
