//! The flag that ends a run or a planning early.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use conv_gemm::{Algorithm, Cancel, Conv, Error, Workspace};

use crate::case::pool;
use crate::common::uniform;

/// A flag that sets itself when it has been looked at so often, and the count of those looks.
pub fn after(looks: usize) -> (Arc<Cancel>, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    (
        Arc::new(Cancel::when(move || counted.fetch_add(1, Relaxed) >= looks)),
        count,
    )
}

fn layer(algorithm: Algorithm) -> Conv {
    Conv::new(&uniform(1, 40 * 8 * 9), &[40, 8, 3, 3])
        .padding(1)
        .algorithm(algorithm)
}

#[test]
fn a_cancelled_run_leaves_each_output_right_or_untouched() {
    let (size, input) = ([20, 30], uniform(2, 12 * 8 * 20 * 30));
    for algorithm in [Algorithm::Gemm, Algorithm::Winograd, Algorithm::Fft] {
        let plan = layer(algorithm).plan(&size).unwrap();
        let wanted = plan.run(&input).unwrap();
        for threads in [1, 3] {
            let mut workspace = Workspace::cut_for(64);
            let mut output = vec![f32::NAN; wanted.len()];
            workspace.set_cancel(after(5).0);
            let outcome =
                pool(threads).install(|| plan.run_into(&input, &mut output, &mut workspace));
            assert_eq!(outcome, Err(Error::Cancelled));
            assert!(
                output.iter().any(|value| value.is_nan()),
                "{algorithm} went on"
            );
            assert!(
                output
                    .iter()
                    .zip(&wanted)
                    .all(|(got, wanted)| got.is_nan() || got == wanted)
            );

            workspace.set_cancel(Arc::default());
            plan.run_into(&input, &mut output, &mut workspace).unwrap();
            assert!(output == wanted);
        }
    }
}

#[test]
fn a_shared_block_can_be_left_in_any_stage() {
    let input = uniform(2, 8 * 9 * 9);
    for algorithm in [Algorithm::Winograd, Algorithm::Fft] {
        let plan = layer(algorithm).plan(&[9, 9]).unwrap();
        let wanted = plan.run(&input).unwrap();
        let run = |cancel: Arc<Cancel>| {
            let mut workspace = Workspace::cut_for(2).always_sharing();
            let mut output = vec![f32::NAN; wanted.len()];
            workspace.set_cancel(cancel);
            let outcome = pool(1).install(|| plan.run_into(&input, &mut output, &mut workspace));
            assert!(
                output
                    .iter()
                    .zip(&wanted)
                    .all(|(got, wanted)| got.is_nan() || got == wanted)
            );
            outcome
        };
        let (never, looks) = after(usize::MAX);
        run(never).unwrap();
        for look in 0..looks.load(Relaxed) {
            assert_eq!(
                run(after(look).0),
                Err(Error::Cancelled),
                "{algorithm} at look {look}"
            );
        }
    }
}

#[test]
fn a_long_task_is_left_halfway() {
    let taps = 200_000;
    let conv = Conv::new(&vec![1.0_f32; taps], &[1, 1, taps]);
    for name in ["gemm", "direct pixels"] {
        let (mut workspace, mut output) = (Workspace::single_threaded(), [0.0; 4]);
        workspace.set_cancel(after(20).0);
        let plan = conv.plan_variant(&[taps + 3], name).unwrap();
        assert_eq!(
            plan.run_into(&vec![1.0; taps + 3], &mut output, &mut workspace),
            Err(Error::Cancelled)
        );
        assert_eq!(output, [0.0; 4], "{name}");
    }
}

#[test]
fn a_planning_that_is_cancelled_at_any_point_leaves_no_half_packing() {
    let (size, input) = ([9, 9], uniform(2, 8 * 9 * 9));
    for algorithm in [Algorithm::Gemm, Algorithm::Winograd, Algorithm::Fft] {
        let (never, looks) = after(usize::MAX);
        let wanted = layer(algorithm)
            .plan_unless(&size, &never)
            .unwrap()
            .run(&input)
            .unwrap();
        assert!(
            looks.load(Relaxed) > 2,
            "{algorithm} does not look while it packs"
        );
        for look in 0..looks.load(Relaxed) {
            let conv = layer(algorithm);
            assert_eq!(
                conv.plan_unless(&size, &after(look).0).unwrap_err(),
                Error::Cancelled
            );
            assert!(
                conv.plan(&size).unwrap().run(&input).unwrap() == wanted,
                "{algorithm} at look {look}"
            );
        }
    }
}
