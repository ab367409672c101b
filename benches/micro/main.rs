//! `cargo bench`: the packers, the microkernels and the transforms, on one thread and on each
//! instruction set.

mod kernels;
mod packers;
mod transforms;

use std::time::Duration;

use conv_gemm::Isa;
use criterion::Criterion;

fn main() {
    // Inside the pool, so that no call pays for entering it.
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    pool.install(|| {
        let brief = Criterion::default().warm_up_time(Duration::from_millis(200));
        let mut criterion = brief
            .measurement_time(Duration::from_secs(1))
            .sample_size(20)
            .configure_from_args();
        packers::bench(&mut criterion);
        kernels::bench(&mut criterion);
        transforms::bench(&mut criterion);
        criterion.final_summary();
    });
}

/// The instruction sets of this CPU.
fn isas() -> impl Iterator<Item = Isa> {
    Isa::ALL.iter().copied().filter(|isa| isa.is_available())
}

/// Seeded values, made from numbers in [-0.5, 0.5).
fn random<T>(len: usize, convert: fn(f32) -> T) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| convert(rng.f32() - 0.5)).collect()
}

fn unsigned(value: f32) -> u8 {
    (256.0 * value + 128.0) as u8
}

fn signed(value: f32) -> i8 {
    (256.0 * value) as i8
}
