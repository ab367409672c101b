//! Times `C += A * B` in the `matrixmultiply` crate, with the rows split evenly over rayon's
//! threads.

use std::time::Instant;

use anyhow::Result;
use rayon::prelude::*;

use super::Round;

/// Follows conv-bench: the same range of data, calls from inside the pool, a warm-up, and the
/// median of at least three.
pub fn time([m, n, k]: [usize; 3], threads: usize, seconds: f64) -> Result<Round> {
    let mut rng = fastrand::Rng::with_seed(1);
    let [a, b, mut c] =
        [m * k, k * n, m * n].map(|len| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>());
    let mut times = Vec::new();
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()?
        .install(|| {
            multiply_add(&a, &b, &mut c, [m, n, k]);
            let start = Instant::now();
            while times.len() < 3 || start.elapsed().as_secs_f64() < seconds {
                let call = Instant::now();
                multiply_add(&a, &b, &mut c, [m, n, k]);
                times.push(call.elapsed().as_secs_f64());
            }
        });
    times.sort_by(f64::total_cmp);
    Ok(Round {
        seconds: times[times.len() / 2],
        implementation: "sgemm".into(),
    })
}

fn multiply_add(a: &[f32], b: &[f32], c: &mut [f32], [m, n, k]: [usize; 3]) {
    assert_eq!([a.len(), b.len(), c.len()], [m * k, k * n, m * n]);
    let rows = m.div_ceil(rayon::current_num_threads());
    a.par_chunks(rows * k)
        .zip(c.par_chunks_mut(rows * n))
        .for_each(|(a, c)| {
            let rows = c.len() / n;
            let a_row = k as isize;
            let row = n as isize;
            // SAFETY: the three are dense row-major matrices of these sizes, and this part of C is
            // borrowed exclusively.
            unsafe {
                matrixmultiply::sgemm(
                    rows,
                    k,
                    n,
                    1.0,
                    a.as_ptr(),
                    a_row,
                    1,
                    b.as_ptr(),
                    row,
                    1,
                    1.0,
                    c.as_mut_ptr(),
                    row,
                    1,
                )
            }
        });
}

#[test]
fn rows_that_do_not_divide_among_the_threads_are_all_multiplied() {
    let a = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    let b = [1.0, 10.0];
    let mut c = [0.5; 3];
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(2)
        .build()
        .unwrap();
    pool.install(|| multiply_add(&a, &b, &mut c, [3, 1, 2]));
    assert_eq!(c, [21.5, 43.5, 65.5]);
}
