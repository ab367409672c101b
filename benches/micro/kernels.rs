//! The microkernels, through products that fit the second-level cache. An element of throughput is
//! an operation.

use std::convert::identity;

use conv_gemm::{Matrix, MatrixMut, PackedMatrix, Weight, Workspace, bf16, f16};
use criterion::{Criterion, Throughput};

use crate::{isas, random, signed, unsigned};

/// M, N and K.
const SHAPES: [(&str, [usize; 3]); 3] = [
    ("whole tiles", [96, 64, 256]),
    ("tails", [95, 53, 255]),
    ("one row", [1, 64, 256]),
];

pub fn bench(criterion: &mut Criterion) {
    products::<f32>(criterion, "f32", identity, identity);
    products::<f16>(criterion, "f16", f16::from_f32, f16::from_f32);
    products::<bf16>(criterion, "bf16", bf16::from_f32, bf16::from_f32);
    products::<i8>(criterion, "int8", unsigned, signed);
}

fn products<W: Weight<Output: Default>>(
    criterion: &mut Criterion,
    dtype: &str,
    to_a: fn(f32) -> W::Input,
    to_b: fn(f32) -> W,
) {
    let mut group = criterion.benchmark_group("kernel");
    for (shape, [m, n, k]) in SHAPES {
        let a = random(m * k, to_a);
        let b = random(k * n, to_b);
        let mut c = vec![W::Output::default(); m * n];
        let a = Matrix::new(&a, m, k).unwrap();
        let b = Matrix::new(&b, k, n).unwrap();
        group.throughput(Throughput::Elements((2 * m * n * k) as u64));
        for isa in isas() {
            let b = PackedMatrix::with_isa(b, isa).unwrap();
            let mut workspace = Workspace::new();
            group.bench_function(format!("{shape} {dtype} {isa}"), |bencher| {
                bencher.iter(|| {
                    b.multiply(a, MatrixMut::new(&mut c, m, n).unwrap(), &mut workspace)
                        .unwrap()
                })
            });
        }
    }
}
