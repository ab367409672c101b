//! Any CPU: plain arrays, which the compiler vectorises for the target's baseline.

use super::descriptor::{ByteProducts, Counts, Descriptor};
use super::short::{read_short, write_short};
use super::simd::{MAX_LANES, Routine, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

const PRICES: Counts = Counts {
    multiplies: 0.6,
    short_multiplies: 0.6,
    byte_multiplies: 1.2,
    idle_steps: 0.6,
    cold_bytes: 0.333,
    cached_bytes: 0.167,
    copied_weight_bytes: 0.333,
    rows: 14.0,
    ragged_rows: 10.0,
    calls: 160.0,
    tasks: 700.0,
    tile_runs: 300.0,
    filter_lines: 1.3,
    edge_multiplies: 3.7,
    sliding_loads: 0.3,
    permuted_loads: 0.3,
    integer_loads: 0.3,
    sliding_addresses: 2.0,
    sliding_outputs: 5.0,
    lines_copied: 110.0,
    lines_finished: 80.0,
    vectors_copied: 2.0,
    panel_vectors: 3.0,
    inputs_transposed: 0.3,
    outputs_transposed: 1.0,
    elements_moved: 1.4,
    winograd_vectors: 2.0,
    winograd_steps: 0.3,
    winograd_inputs: 3.0,
    far_vectors: 5.0,
    fft_steps: 0.7,
    far_fft_steps: 0.3,
    fft_calls: 50.0,
    lane_products: 3.0,
    lane_vectors: 4.0,
};

impl Simd for Portable {
    const CPU: Descriptor = Descriptor {
        detect: || true,
        lanes: 4,
        registers: 16,
        tile_rows: [3, 3, 0, 0],
        panel_vectors: &[2, 1],
        pixel_vectors: 3,
        byte_products: ByteProducts::Exact,
        prefers_matrixmultiply: true,
        prices: PRICES,
    };

    lanewise_simd!(4 lanes, inline(always));

    #[inline(always)]
    fn load_bytes(self, from: &[u8]) -> [f32; 4] {
        if from.len() >= 16 { bytemuck::pod_read_unaligned(&from[..16]) } else { bytemuck::cast(read_short(from)) }
    }

    #[inline(always)]
    fn store_bytes(self, to: &mut [u8], vector: [f32; 4]) {
        match to.first_chunk_mut::<16>() {
            Some(whole) => *whole = bytemuck::cast(vector),
            None => write_short(to, bytemuck::cast(vector)),
        }
    }
}
