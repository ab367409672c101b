//! Any CPU: plain arrays, which the compiler vectorises for the target's baseline.

use super::descriptor::{ByteProducts, Counts, Descriptor};
use super::simd::{MAX_LANES, Native, Routine, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

/// Estimates: those of AVX2.
const PRICES: Counts = Counts {
    multiplies: 0.6,
    short_multiplies: 0.692,
    byte_multiplies: 1.2,
    idle_steps: 1.35,
    cold_bytes: 0.218,
    cached_bytes: 0.0412,
    copied_weight_bytes: 0.14,
    rows: 2.53,
    ragged_rows: 7.26,
    segments: 3.0,
    calls: 178.0,
    tasks: 747.0,
    tile_runs: 688.0,
    filter_lines: 4.02,
    edge_multiplies: 1.29,
    sliding_loads: 0.935,
    permuted_loads: 0.24,
    integer_loads: 0.126,
    sliding_addresses: 1.89,
    sliding_outputs: 3.05,
    lines_copied: 154.0,
    lines_finished: 65.3,
    vectors_copied: 6.56,
    panel_vectors: 7.87,
    inputs_transposed: 1.19,
    outputs_transposed: 1.62,
    elements_moved: 1.85,
    winograd_vectors: 1.49,
    winograd_steps: 0.482,
    winograd_inputs: 8.91,
    far_vectors: 7.96,
    fft_steps: 2.81,
    far_fft_steps: 0.552,
    fft_calls: 60.4,
    lane_products: 1.27,
    lane_vectors: 1.83,
};

impl Simd for Portable {
    const CPU: Descriptor = Descriptor {
        detect: || true,
        lanes: 4,
        word_bytes: 4,
        registers: 16,
        tile_rows: [3, 3, 0, 0],
        panel_vectors: &[2, 1],
        pixel_vectors: 3,
        multiplies_by_lane: false,
        broadcasts_operands: false,
        masks_lanes: false,
        byte_products: ByteProducts::Exact,
        prefers_matrixmultiply: true,
        is_compact: true,
        prices: PRICES,
    };

    lanewise_simd!(4 lanes, inline(always), fused false);
}

impl Native for Portable {
    type Unfused = Self;

    lanewise_native!(inline(always), fused false);
}

/// The same for reproducible layers. Without an instruction for it, each fused multiply-add is a call, so these
/// vectors are built quickly rather than made fast.
#[derive(Clone, Copy)]
pub struct Fused;

impl Simd for Fused {
    const CPU: Descriptor = Descriptor {
        tile_rows: [1, 0, 0, 0],
        pixel_vectors: 1,
        panel_vectors: &[1],
        prefers_matrixmultiply: false,
        ..Portable::CPU
    };

    lanewise_simd!(4 lanes, inline(never), fused true);
}

impl Native for Fused {
    type Unfused = Portable;

    lanewise_native!(inline(never), fused true);
}
