//! All that the engine knows about a CPU.

/// The numbers that depend on the CPU. No code outside this folder guesses one of them from
/// another.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    /// Whether this process may use the instructions.
    pub detect: fn() -> bool,
    /// The words in a vector.
    pub lanes: usize,
    /// The size of a word: 8 bytes for a layer in f64, and else 4.
    pub word_bytes: usize,
    /// The vector registers that a kernel can count on.
    pub registers: usize,
    /// The most rows in a tile of the product that is 1, 2, 3 and 4 vectors wide, as far as the
    /// registers allow. Each shape costs build time.
    pub tile_rows: [usize; 4],
    /// The widths of panels to consider, in vectors. Of equally fast ones, the first is taken.
    pub panel_vectors: &'static [usize],
    /// The vectors in each line of a tile that has pixels in its lanes: 1 to 4.
    pub pixel_vectors: usize,
    /// Whether a multiplication takes one lane of a register for free, while a broadcast from
    /// memory is work.
    pub multiplies_by_lane: bool,
    /// Whether a multiplication of floats can broadcast an operand from memory by itself.
    pub broadcasts_operands: bool,
    /// Whether [part of a vector](super::simd::Simd::store_part) is loaded and stored as fast as a
    /// whole one.
    pub masks_lanes: bool,
    pub byte_products: ByteProducts,
    /// Whether a product of i16 takes clearly less time than two of f32. The fast precision has
    /// kernels only then.
    pub has_quick_shorts: bool,
    /// Whether plain float products go to `matrixmultiply`, which has kernels for CPUs that have
    /// none here.
    pub prefers_matrixmultiply: bool,
    /// Whether kernels keep to their most general shape, as each further one would take long to
    /// build and gain little.
    pub is_compact: bool,
}

impl Descriptor {
    /// Describes the CPU with f64 in its lanes. Doubles get fewer shapes of tile, since each costs
    /// build time.
    pub const fn for_doubles(self) -> Descriptor {
        let [one_vector, two_vectors, ..] = self.tile_rows;
        Descriptor {
            lanes: self.lanes / 2,
            word_bytes: 8,
            tile_rows: [one_vector, two_vectors, 0, 0],
            panel_vectors: if two_vectors > 0 { &[2, 1] } else { &[1] },
            multiplies_by_lane: false,
            ..self
        }
    }
}

/// How [`dot_bytes`](super::simd::Simd::dot_bytes) adds its four products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteProducts {
    Exact,
    /// Exact, but both sides are i8.
    ExactSigned,
    /// Exact, but no faster than twice as many products of i16.
    Slow,
    /// The first two and the last two are each added with saturation at 16 bits.
    SaturatingPairs,
}

impl ByteProducts {
    /// Whether bytes are the best operands whatever the weights.
    pub const fn suit_all_weights(self) -> bool {
        matches!(self, ByteProducts::Exact | ByteProducts::ExactSigned)
    }
}
