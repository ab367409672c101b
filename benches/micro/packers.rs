//! The copies in front of the product. Throughput is in packed elements.

use std::convert::identity;
use std::hint::black_box;

use conv_gemm::f16;
use conv_pack::{BlockSize, Geometry, Im2col, Layout, Matrix, Packable, PanelShape, Panels};
use criterion::{Criterion, Throughput};

use crate::{isas, random, unsigned};

pub fn bench(criterion: &mut Criterion) {
    for layout in [Layout::Nhwc, Layout::Nchw] {
        let body = Geometry::builder(64, &[28, 28], &[3, 3]).padding(1);
        let stem = Geometry::builder(3, &[112, 112], &[7, 7])
            .stride(2)
            .padding(3);
        let [body, stem] = [body, stem].map(|layer| layer.layout(layout).build().unwrap());
        im2col(
            criterion,
            &format!("3x3 {layout} f32"),
            &body,
            identity,
            |packer| packer,
        );
        im2col(
            criterion,
            &format!("3x3 {layout} f16"),
            &body,
            f16::from_f32,
            |packer| packer,
        );
        im2col(
            criterion,
            &format!("3x3 {layout} u8 with sums"),
            &body,
            unsigned,
            |packer| packer.with_row_offsets(),
        );
        im2col(
            criterion,
            &format!("7x7 stem {layout} f32"),
            &stem,
            identity,
            |packer| packer,
        );
    }
    panels(criterion);
}

/// Packs every block of one image.
fn im2col<T: Packable>(
    criterion: &mut Criterion,
    name: &str,
    geometry: &Geometry,
    convert: fn(f32) -> T,
    configure: fn(Im2col<T>) -> Im2col<T>,
) {
    let image = random(geometry.input_len(), convert);
    let size = BlockSize::default();
    let rows = geometry.rows_per_image();
    let depth = geometry.depth();
    let pieces = |len: usize, step: usize| {
        (0..len)
            .step_by(step)
            .map(move |start| start..len.min(start + step))
    };
    let mut group = criterion.benchmark_group("im2col");
    group.throughput(Throughput::Elements((rows * depth) as u64));
    for isa in isas() {
        let mut packer = configure(
            Im2col::new(geometry, &image, size)
                .unwrap()
                .with_isa(isa)
                .unwrap(),
        );
        group.bench_function(format!("{name} {isa}"), |bencher| {
            bencher.iter(|| {
                for rows in pieces(rows, size.rows) {
                    for columns in pieces(depth, size.depth) {
                        black_box(packer.pack(0, rows.clone(), columns).unwrap());
                    }
                }
            })
        });
    }
}

fn panels(criterion: &mut Criterion) {
    const SIDE: usize = 256;
    let values = random(SIDE * SIDE, identity);
    let shape = PanelShape {
        lanes: 8,
        vectors: 2,
    };
    let matrix = Matrix::new(&values, SIDE, SIDE).unwrap();
    let mut group = criterion.benchmark_group("panels");
    group.throughput(Throughput::Elements(values.len() as u64));
    for (name, matrix) in [("row-major", matrix), ("column-major", matrix.transposed())] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| Panels::from_matrix(matrix, shape).unwrap())
        });
    }
}
