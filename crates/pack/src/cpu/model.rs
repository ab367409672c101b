//! The CPU that reproducible layers are planned for, wherever they run. Any change here changes their bits.

use super::descriptor::{ByteProducts, Counts, Descriptor};

/// Estimates for Zen 4: the fit for AVX2 on Zen 3, scaled for vectors of twice the width.
const PRICES: Counts = Counts {
    multiplies: 0.6,
    short_multiplies: 0.7,
    byte_multiplies: 0.6,
    idle_steps: 1.08,
    cold_bytes: 0.164,
    cached_bytes: 0.0309,
    copied_weight_bytes: 0.105,
    rows: 1.9,
    ragged_rows: 5.45,
    segments: 2.25,
    calls: 134.0,
    tasks: 560.0,
    tile_runs: 516.0,
    filter_lines: 4.22,
    edge_multiplies: 1.35,
    sliding_loads: 0.982,
    permuted_loads: 0.252,
    integer_loads: 0.132,
    sliding_addresses: 1.42,
    sliding_outputs: 3.2,
    lines_copied: 116.0,
    lines_finished: 49.0,
    vectors_copied: 6.89,
    panel_vectors: 8.26,
    inputs_transposed: 0.892,
    outputs_transposed: 1.22,
    elements_moved: 1.39,
    winograd_vectors: 1.56,
    winograd_steps: 0.506,
    winograd_inputs: 6.68,
    far_vectors: 10.3,
    fft_steps: 2.95,
    far_fft_steps: 0.718,
    fft_calls: 45.3,
    lane_products: 1.33,
    lane_vectors: 1.92,
};

/// No CPU has more lanes, so a buffer that fits here fits everywhere.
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
    prefers_matrixmultiply: false,
    is_compact: false,
    prices: PRICES,
};

/// No CPU has shorter vectors.
pub const FEWEST_BYTES: usize = 16;
