//! The cycles that one of each count takes on each CPU. `cargo xtask bench prices` fits them.
//!
//! This is the only file of the crate that names instruction sets.

use conv_pack::Isa;
use conv_pack::cpu::Cpu;

use super::counts::Counts;

/// The prices on a CPU. One without a table of its own takes the nearest.
pub fn prices(cpu: Cpu) -> Counts {
    match cpu.isa() {
        // Reproducible layers are planned at these prices, so a change of them changes their bits.
        _ if cpu.is_model() => AVX512_VNNI,
        Isa::Avx512Vnni => AVX512_VNNI,
        Isa::Avx512 => AVX512,
        Isa::AvxVnni => AVX_VNNI,
        Isa::Neon | Isa::NeonDot => NEON,
        #[cfg(feature = "plain-vnni")]
        Isa::PlainVnni => AVX512_VNNI,
        #[cfg(feature = "plain-vnni")]
        Isa::ImitatedAvxVnni => AVX_VNNI,
        _ => AVX2,
    }
}

/// These prices are estimates, from the fact that an integer product is one instruction.
const AVX_VNNI: Counts = Counts {
    short_multiplies: 0.6,
    scaled_multiplies: 0.62,
    byte_multiplies: 0.6,
    ..AVX2
};

/// These prices are estimates for a core with two vector pipes.
const NEON: Counts = Counts {
    multiplies: 0.55,
    short_multiplies: 1.1,
    byte_multiplies: 0.55,
    ..AVX2
};

/// Each price is a geometric mean of fits on two cores: seven parts Zen 3, and one part Emerald
/// Rapids. The prices of scaled words are from Zen 3 alone.
const AVX2: Counts = Counts {
    multiplies: 0.6,
    short_multiplies: 0.72,
    scaled_multiplies: 0.78,
    byte_multiplies: 0.918,
    idle_steps: 0.939,
    cold_bytes: 0.2,
    cached_bytes: 0.0157,
    copied_weight_bytes: 0.0859,
    ragged_rows: 4.57,
    segments: 1.19,
    calls: 185.0,
    tasks: 782.0,
    tile_runs: 721.0,
    filter_lines: 1.52,
    edge_multiplies: 1.5,
    sliding_loads: 0.568,
    sliding_addresses: 7.76,
    lines_copied: 145.0,
    lines_finished: 26.4,
    vectors_copied: 4.02,
    vectors_scaled: 3.3,
    packets: 30.0,
    panel_vectors: 9.33,
    inputs_transposed: 0.778,
    outputs_transposed: 0.969,
    elements_moved: 1.38,
    winograd_vectors: 2.89,
    winograd_steps: 0.478,
    winograd_inputs: 6.38,
    far_vectors: 2.86,
    fft_steps: 2.66,
    far_fft_steps: 0.374,
    fft_calls: 68.4,
    lane_products: 0.869,
    lane_vectors: 0.898,
};

/// The prices were fitted on two cores of Skylake. Work that waits for memory varies most between
/// fits, and has a price from the upper end.
const AVX512: Counts = Counts {
    multiplies: 0.6,
    short_multiplies: 1.0,
    scaled_multiplies: 1.0,
    byte_multiplies: 1.73,
    idle_steps: 1.07,
    cold_bytes: 0.263,
    cached_bytes: 0.0818,
    copied_weight_bytes: 0.0514,
    ragged_rows: 2.35,
    segments: 0.866,
    calls: 234.0,
    tasks: 849.0,
    tile_runs: 618.0,
    filter_lines: 2.06,
    edge_multiplies: 2.09,
    sliding_loads: 0.541,
    sliding_addresses: 14.4,
    lines_copied: 204.0,
    lines_finished: 39.7,
    vectors_copied: 6.62,
    vectors_scaled: 6.0,
    packets: 30.0,
    panel_vectors: 8.99,
    inputs_transposed: 0.74,
    outputs_transposed: 0.798,
    elements_moved: 1.7,
    winograd_vectors: 3.27,
    winograd_steps: 0.401,
    winograd_inputs: 9.17,
    far_vectors: 12.0,
    fft_steps: 3.58,
    far_fft_steps: 2.35,
    fft_calls: 80.0,
    lane_products: 0.729,
    lane_vectors: 1.09,
};

/// Intel and AMD both have VNNI, so each price is the geometric mean of fits on Emerald Rapids and
/// on Zen 5. The products of i16 are set by hand, near that of bytes: each is one instruction.
/// Scaling is estimated from AVX2.
const AVX512_VNNI: Counts = Counts {
    multiplies: 0.6,
    short_multiplies: 0.7,
    scaled_multiplies: 0.62,
    byte_multiplies: 0.539,
    idle_steps: 0.856,
    cold_bytes: 0.189,
    cached_bytes: 0.0541,
    copied_weight_bytes: 0.0481,
    ragged_rows: 5.43,
    segments: 0.638,
    calls: 192.0,
    tasks: 602.0,
    tile_runs: 437.0,
    filter_lines: 1.97,
    edge_multiplies: 2.36,
    sliding_loads: 0.313,
    sliding_addresses: 6.77,
    lines_copied: 142.0,
    lines_finished: 18.2,
    vectors_copied: 4.99,
    vectors_scaled: 4.5,
    packets: 20.0,
    panel_vectors: 5.92,
    inputs_transposed: 0.545,
    outputs_transposed: 0.59,
    elements_moved: 1.41,
    winograd_vectors: 4.25,
    winograd_steps: 0.142,
    winograd_inputs: 7.64,
    far_vectors: 7.79,
    fft_steps: 2.98,
    far_fft_steps: 0.818,
    fft_calls: 70.3,
    lane_products: 0.624,
    lane_vectors: 1.01,
};
