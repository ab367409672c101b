//! What many cores would do, by simulation. Only counts are checked, and never a time.

use conv_gemm::{Algorithm, Conv, Layout, Simulated, Workspace};

use crate::case::{Case, FINEST, Way};
use crate::common::uniform;
use crate::integers::check_requantized;

/// One simulated run, whose output must have the bits of a single thread's.
fn simulated(conv: &Conv, size: &[usize], cores: usize) -> (Simulated, usize) {
    let plan = conv.plan(size).unwrap();
    let input = uniform(2, plan.input_len());
    let mut wanted = vec![0.0; plan.output_len()];
    plan.run_into(&input, &mut wanted, &mut Workspace::single_threaded())
        .unwrap();
    let mut workspace = Workspace::simulating(cores);
    let mut report = None;
    // The second run is dealt out by the times of the first.
    for _ in 0..2 {
        let mut output = vec![f32::NAN; wanted.len()];
        plan.run_into(&input, &mut output, &mut workspace).unwrap();
        assert!(output == wanted, "{} on {cores} cores", plan.name());
        report = workspace.take_simulated();
    }
    (report.unwrap(), plan.weight_bytes())
}

#[test]
fn many_cores_read_large_weights_once() {
    for (algorithm, taps, channels, size) in [
        (Algorithm::Winograd, 3, 192, 56),
        (Algorithm::Fft, 9, 32, 96),
    ] {
        let weights = uniform(1, channels * channels * taps * taps);
        let conv = Conv::new(&weights, &[channels, channels, taps, taps])
            .layout(Layout::Nhwc)
            .algorithm(algorithm);
        let (report, weight_bytes) = simulated(&conv, &[size, size], 16);
        let reads = report.weight_bytes_read as f64 / weight_bytes as f64;
        assert!(
            (1.0..=2.0).contains(&reads),
            "{algorithm} reads its weights {reads} times"
        );
        let limit = if algorithm == Algorithm::Fft { 24 } else { 4 };
        assert!(report.workspace_bytes <= 16 * (limit << 20));
    }
}

#[test]
fn a_simulation_gives_the_bits_of_one_thread() {
    let conv = Conv::new(&uniform(1, 24 * 8 * 9), &[24, 8, 3, 3]).padding(1);
    for algorithm in [
        Algorithm::Gemm,
        Algorithm::Direct,
        Algorithm::Winograd,
        Algorithm::Fft,
    ] {
        for cores in [1, 5, 128] {
            let (report, weight_bytes) =
                simulated(&conv.clone().algorithm(algorithm), &[40, 50], cores);
            assert!(report.weight_bytes_read >= weight_bytes);
        }
    }
}

#[test]
fn shared_integers_are_exact_with_many_tiles_and_with_few() {
    for algorithm in [Algorithm::Winograd, Algorithm::Fft] {
        for (size, cut_for) in [([9, 9], FINEST), ([40, 50], FINEST), ([40, 50], 2)] {
            let case = Case {
                cut_for: Some(cut_for),
                shares: true,
                ..Case::plain(70, 20, &size, 3, 1)
            };
            check_requantized(&case, Way::from(algorithm));
        }
    }
}

#[test]
fn two_threads_with_many_tiles_keep_to_their_own_tasks() {
    let conv = Conv::new(&uniform(1, 512 * 80 * 3), &[512, 80, 3])
        .layout(Layout::Nhwc)
        .algorithm(Algorithm::Winograd);
    let [one, two] = [1, 2].map(|cores| simulated(&conv, &[3000], cores).0.workspace_bytes);
    assert_eq!(two, 2 * one);
}
