//! The kernels of each CPU, one for each shape of tile.

use conv_pack::PanelShape;
use conv_pack::cpu::{Cpu, Native, Real, Simd, Visitor};

use super::shapes::{MAX_VECTORS, TileShapes};
use super::tile::{ProductCall, Tile};
use crate::kernel::word::{Bytes, Doubles, Floats, Multiply, Scaled, Shorts, Word};

/// The rows of the tallest tile. Each row takes an address register.
const MAX_ROWS: usize = 8;

type Kernel = unsafe fn(&ProductCall<'_>);

/// The kernels of one CPU for one kind of word, by vectors and rows.
#[derive(Debug)]
pub struct Kernels {
    word: Word,
    word_bytes: usize,
    shapes: TileShapes,
    table: [[Option<Kernel>; MAX_ROWS]; MAX_VECTORS],
}

struct Lookup {
    word: Word,
    has_doubles: bool,
}

impl Visitor for Lookup {
    type Output = &'static Kernels;

    fn visit<S: Native>(self, _: S) -> &'static Kernels {
        match self.word {
            Word::Float if self.has_doubles => &const { Kernels::new::<S::Base, Doubles>() },
            Word::Float => &const { Kernels::new::<S::Base, Floats>() },
            Word::Shorts => &const { Kernels::new::<S::Unfused, Shorts>() },
            Word::Bytes => &const { Kernels::new::<S::Unfused, Bytes>() },
            Word::Scaled => &const { Kernels::new::<S::Unfused, Scaled>() },
        }
    }
}

impl Kernels {
    pub fn of(cpu: Cpu, word: Word) -> &'static Kernels {
        assert!(word == Word::Float || !cpu.has_doubles());
        cpu.visit(Lookup {
            word,
            has_doubles: cpu.has_doubles(),
        })
    }

    const fn new<S: Native, M: Multiply>() -> Kernels {
        const fn shapes<S: Native, M: Multiply>() -> TileShapes {
            TileShapes::of(&<M::Real as Real>::Vectors::<S>::CPU, M::WORD)
        }
        const fn tile<S: Native, M: Multiply, const ROWS: usize, const VECTORS: usize>()
        -> Option<Kernel> {
            if const { ROWS <= shapes::<S, M>().rows(VECTORS) } {
                Some(Tile::<M, ROWS, VECTORS>::kernel::<S>)
            } else {
                None
            }
        }
        macro_rules! table {
            ($($vectors:literal)*) => { [$(table!(@ $vectors: 1 2 3 4 5 6 7 8)),*] };
            (@ $vectors:literal: $($rows:literal)*) => { [$(tile::<S, M, $rows, $vectors>()),*] };
        }
        Kernels {
            word: M::WORD,
            word_bytes: size_of::<M::Real>(),
            shapes: shapes::<S, M>(),
            table: table!(1 2 3 4),
        }
    }

    pub fn word(&self) -> Word {
        self.word
    }

    pub fn word_bytes(&self) -> usize {
        self.word_bytes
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
