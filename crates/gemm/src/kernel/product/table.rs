//! The kernels of each CPU, one for each shape of tile.

use conv_pack::PanelShape;
use conv_pack::cpu::{Cpu, Simd, Visitor};

use super::shapes::{MAX_VECTORS, TileShapes};
use super::tile::{Call, Tile};
use crate::kernel::word::{Bytes, Floats, Multiply, Shorts, Word};

/// The tallest tile. Each row takes an address register.
const MAX_ROWS: usize = 8;

type Kernel = unsafe fn(&Call<'_>);

/// The kernels of one CPU for one kind of word, by vectors and rows.
#[derive(Debug)]
pub struct Kernels {
    word: Word,
    shapes: TileShapes,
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
            if const { ROWS <= TileShapes::of(&S::CPU, M::WORD).rows(VECTORS) } {
                Some(Tile::<M, ROWS, VECTORS>::kernel::<S>)
            } else {
                None
            }
        }
        macro_rules! table {
            ($($vectors:literal)*) => { [$(table!(@ $vectors: 1 2 3 4 5 6 7 8)),*] };
            (@ $vectors:literal: $($rows:literal)*) => { [$(tile::<S, M, $rows, $vectors>()),*] };
        }
        Kernels { word: M::WORD, shapes: TileShapes::of(&S::CPU, M::WORD), table: table!(1 2 3 4) }
    }

    pub fn word(&self) -> Word {
        self.word
    }

    pub(super) fn lanes(&self) -> usize {
        self.shapes.lanes
    }

    #[inline]
    pub(super) fn kernel(&self, rows: usize, vectors: usize) -> Kernel {
        self.table[vectors - 1][rows - 1].expect("the tile fits the registers")
    }

    /// MR for panels of this width, or 0 if no kernel has it.
    pub fn rows(&self, vectors: usize) -> usize {
        self.shapes.rows(vectors)
    }

    /// The fastest panels for a matrix with this many columns.
    pub fn shape(&self, columns: usize) -> PanelShape {
        self.shapes.panels(columns)
    }
}
