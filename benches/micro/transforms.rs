//! Winograd and FFT, forced on layers with so few channels that the transforms outweigh the
//! products.

use std::convert::identity;

use conv_gemm::{Algorithm, Conv, Layout, Workspace};
use criterion::{Criterion, Throughput};

use crate::{isas, random};

const CHANNELS: usize = 16;
const SIDE: usize = 48;

pub fn bench(criterion: &mut Criterion) {
    let input = random(CHANNELS * SIDE * SIDE, identity);
    let mut output = vec![0.0; input.len()];
    for (algorithm, taps) in [(Algorithm::Winograd, 3), (Algorithm::Fft, 15)] {
        let weights = random(CHANNELS * CHANNELS * taps * taps, identity);
        let layer = || {
            Conv::new(&weights, &[CHANNELS, CHANNELS, taps, taps])
                .padding(taps / 2)
                .algorithm(algorithm)
        };
        let mut group = criterion.benchmark_group(algorithm.to_string());
        for isa in isas() {
            // A new layer each time, as a layer keeps the filters that it has transformed.
            group.throughput(Throughput::Elements(weights.len() as u64));
            group.bench_function(format!("filters {isa}"), |bencher| {
                bencher.iter(|| layer().isa(isa).plan(&[SIDE, SIDE]).unwrap())
            });

            group.throughput(Throughput::Elements(output.len() as u64));
            for layout in [Layout::Nhwc, Layout::Nchw] {
                let plan = layer().isa(isa).layout(layout).plan(&[SIDE, SIDE]).unwrap();
                let mut workspace = Workspace::new();
                group.bench_function(format!("image {layout} {isa}"), |bencher| {
                    bencher.iter(|| plan.run_into(&input, &mut output, &mut workspace).unwrap())
                });
            }
        }
    }
}
