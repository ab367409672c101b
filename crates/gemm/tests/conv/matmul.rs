use conv_gemm::{Element, Matrix, MatrixMut, PackedMatrix, Workspace};
use proptest::prelude::*;

use crate::case::pool;
use crate::common::{Guarded, instruction_sets, noise, seeded};

#[derive(Clone, Copy, Debug)]
struct Shape {
    sizes: [usize; 3],
    transposed: [bool; 2],
    gap: usize,
    add: bool,
    threads: usize,
}

type Value<T> = fn(u32) -> T;

fn stored<T: Copy>(
    rows: usize,
    columns: usize,
    gap: usize,
    value: impl Fn(u32) -> T,
) -> Guarded<T> {
    let len = (rows * (columns + gap)).saturating_sub(gap);
    Guarded::new(
        &noise((rows * columns) as u64, len)
            .map(value)
            .collect::<Vec<_>>(),
        true,
    )
}

fn operand<T: Element>(
    data: &[T],
    rows: usize,
    columns: usize,
    gap: usize,
    transposed: bool,
) -> Matrix<'_, T> {
    match transposed {
        true => Matrix::with_stride(data, columns, rows, rows + gap)
            .unwrap()
            .transposed(),
        false => Matrix::with_stride(data, rows, columns, columns + gap).unwrap(),
    }
}

/// The values are small whole numbers, so that floats too are exact.
fn check<X: Element + Into<f64>, W: Element + Into<f64>, Y: Element + Into<f64>>(
    Shape {
        sizes: [m, n, k],
        transposed,
        gap,
        add,
        threads,
    }: Shape,
    values: (Value<X>, Value<W>, Value<Y>),
    zeros: [f64; 2],
    pack: impl Fn(Matrix<'_, W>) -> PackedMatrix<X, Y>,
) {
    let a = if transposed[0] {
        stored(k, m, gap, values.0)
    } else {
        stored(m, k, gap, values.0)
    };
    let b = if transposed[1] {
        stored(n, k, gap, values.1)
    } else {
        stored(k, n, gap, values.1)
    };
    let (a, b, mut c) = (
        operand(&a, m, k, gap, transposed[0]),
        operand(&b, k, n, gap, transposed[1]),
        stored(m, n, gap, values.2),
    );
    let (before, packed, into) = (
        c.to_vec(),
        pack(b),
        MatrixMut::with_stride(&mut c, m, n, n + gap).unwrap(),
    );
    let product = if add {
        PackedMatrix::multiply_add
    } else {
        PackedMatrix::multiply
    };
    pool(threads)
        .install(|| product(&packed, a, into, &mut Workspace::new()))
        .unwrap();
    for (index, (&got, &before)) in c.iter().zip(&before).enumerate() {
        let (row, column) = (index / (n + gap), index % (n + gap));
        let term =
            |at| Some((a.get(row, at)?.into() - zeros[0]) * (b.get(at, column)?.into() - zeros[1]));
        let kept = if add || column >= n {
            before.into()
        } else {
            0.0
        };
        assert_eq!(
            got.into(),
            kept + (0..k).filter_map(term).sum::<f64>(),
            "at {row}, {column} on {}",
            packed.isa()
        );
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn products_are_exact_on_whole_numbers(
        sizes in prop_oneof![[0..300_usize, 1..90, 1..70], [1..20_usize, 1..600, 1..70], [1..30_usize, 1..40, 600..1500]],
        (transposed, gap, add, threads) in (any::<[bool; 2]>(), 0..3_usize, any::<bool>(), 1..4_usize),
        (a_zero, b_zero) in (any::<u8>(), any::<i8>()),
    ) {
        let (shape, small) = (
            Shape {
                sizes,
                transposed,
                gap,
                add,
                threads,
            },
            |bits| (bits >> 28) as f32 - 8.0,
        );
        for isa in instruction_sets() {
            check(shape, (small, small, small), [0.0; 2], |b| {
                PackedMatrix::with_isa(b, isa).unwrap()
            });
            let wide = |bits| f64::from(bits >> 11);
            check(
                shape,
                (wide, |bits| f64::from(bits >> 12), wide),
                [0.0; 2],
                |b| PackedMatrix::from_f64(b, isa).unwrap(),
            );
            let pack = |b: Matrix<'_, i8>| {
                PackedMatrix::with_zero_points_and_isa(b, a_zero.into(), &[b_zero.into()], isa)
                    .unwrap()
            };
            check(
                shape,
                (
                    |bits| bits as u8,
                    |bits| bits as i8,
                    |bits| bits as i32 >> 8,
                ),
                [a_zero.into(), b_zero.into()],
                pack,
            );
        }
    }
}
