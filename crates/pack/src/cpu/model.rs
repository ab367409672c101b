//! The CPU that reproducible layers are planned for, wherever they run. Any change here changes
//! their bits.

use super::descriptor::{ByteProducts, Descriptor};

/// The model's descriptor. No CPU has more lanes, so a buffer that fits here fits everywhere.
pub const MODEL: Descriptor = Descriptor {
    detect: || false,
    lanes: 16,
    word_bytes: 4,
    registers: 32,
    tile_rows: [8, 8, 8, 6],
    panel_vectors: &[4, 3, 2, 1],
    pixel_vectors: 4,
    multiplies_by_lane: false,
    broadcasts_operands: true,
    masks_lanes: true,
    byte_products: ByteProducts::Exact,
    has_quick_shorts: true,
    prefers_matrixmultiply: false,
    is_compact: false,
};

/// The bytes in the shortest vector that any CPU has.
pub const FEWEST_BYTES: usize = 16;
