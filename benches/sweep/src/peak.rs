//! Measures the most arithmetic that this CPU can do: multiply-adds that touch no memory, on its
//! best vectors.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use conv_pack::cpu::{ByteProducts, Cpu, Native, Routine, Simd, Visitor};

/// Enough independent sums to hide the latency of two multipliers, and few enough for 16 registers.
const CHAINS: usize = 12;
const STEPS: usize = 2_000_000;

/// GFLOP/s of `threads` threads. Half floats are summed as f32, so they have its peak.
pub fn gflops(dtype: &str, threads: usize) -> f64 {
    let attempt = || {
        let start = Instant::now();
        let operations: usize = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads)
                .map(|_| {
                    scope.spawn(|| {
                        Cpu::best().visit(Peak {
                            integers: dtype == "int8",
                        })
                    })
                })
                .collect();
            workers
                .into_iter()
                .map(|worker| worker.join().expect("arithmetic does not panic"))
                .sum()
        });
        operations as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..12).map(|_| attempt()).fold(0.0, f64::max)
}

/// Multiplies in the fastest exact way, and gives the number of operations that it did.
struct Peak {
    integers: bool,
}

impl Visitor for Peak {
    type Output = usize;

    fn visit<S: Native>(self, simd: S) -> usize {
        match (self.integers, S::CPU.byte_products) {
            (false, _) => simd.run(Chains::<1>),
            (true, ByteProducts::SaturatingPairs | ByteProducts::Slow) => simd.run(Chains::<2>),
            (true, ByteProducts::Exact | ByteProducts::ExactSigned) => simd.run(Chains::<4>),
        }
    }
}

/// Sums `PRODUCTS` products a step into each lane: one of floats, two of 16-bit integers or four of
/// bytes.
struct Chains<const PRODUCTS: usize>;

impl<const PRODUCTS: usize> Routine for Chains<PRODUCTS> {
    type Real = f32;
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd<Real = f32>>(self, simd: S) -> usize {
        let factor = black_box(simd.splat(0.5));
        let addend = black_box(simd.splat(1.0));
        // Hidden one by one: an array that has been through `black_box` stays in memory.
        let mut sums = [addend; CHAINS];
        for sum in &mut sums {
            *sum = black_box(addend);
        }
        for _ in 0..STEPS {
            // Each sum is its own next factor, or the compiler would multiply once.
            for sum in &mut sums {
                *sum = match PRODUCTS {
                    1 => simd.mul_add(*sum, factor, addend),
                    2 => simd.dot_i16(*sum, factor, *sum),
                    _ => simd.dot_bytes(*sum, factor, *sum),
                };
            }
        }
        for sum in sums {
            black_box(sum);
        }
        2 * PRODUCTS * S::LANES * CHAINS * STEPS
    }
}
