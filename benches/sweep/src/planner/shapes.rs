//! Seeded random layers of the kinds that networks and signal processing use.

use conv_dist::cli::problem::{Axis, Problem};
use fastrand::Rng;

/// The multiply-adds of one image: from a layer of a small network to one of ResNet-50.
const WORK: std::ops::Range<f64> = 1e6..1.3e8;

/// A layer with a batch of 1.
pub fn random_layer(rng: &mut Rng) -> Problem {
    // Drawn before the sizes, so that kinds which are often too large stay as frequent.
    let kind = rng.u32(0..100);
    loop {
        let problem = draw(kind, rng);
        if WORK.contains(&(problem.operations() / 2.0)) {
            return problem;
        }
    }
}

fn draw(kind: u32, rng: &mut Rng) -> Problem {
    const CHANNELS: &[usize] = &[8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 1024];
    const FEW_CHANNELS: &[usize] = &[1, 2, 3, 4, 8, 16, 24, 32, 48, 64];
    const IMAGES: &[usize] = &[7, 10, 13, 14, 19, 20, 28, 32, 38, 40, 56, 64, 75, 80, 112, 128, 160, 224];
    let mut pick = |values: &[usize]| values[rng.usize(..values.len())];

    let (rank, kernel, stride, dilation) = match kind {
        0..16 => (2, 1, pick(&[1, 1, 1, 2]), 1),
        16..42 => (2, 3, 1, 1),
        42..48 => (2, 3, 2, 1),
        48..55 => (2, 3, 1, pick(&[2, 2, 3, 4, 6])),
        55..65 => (2, pick(&[4, 5, 5, 7]), pick(&[1, 1, 1, 2]), 1),
        65..77 => (2, pick(&[9, 11, 13, 15, 16, 21, 25, 31]), pick(&[1, 1, 1, 1, 4]), 1),
        77..87 => (2, pick(&[3, 3, 3, 5, 7, 13, 31]), pick(&[1, 1, 1, 2]), 1),
        87..94 => (1, pick(&[3, 3, 5, 7, 10, 15, 31]), pick(&[1, 1, 2]), pick(&[1, 1, 1, 3])),
        _ => (3, 3, pick(&[1, 1, 1, 2]), 1),
    };
    let is_depthwise = (77..87).contains(&kind);
    let is_narrow = !is_depthwise && (rank == 2 && kernel > 7 || pick(&[0, 1, 2, 3, 4, 5]) == 0);
    let channels = pick(if is_narrow { FEW_CHANNELS } else { CHANNELS });
    let filters = match (is_depthwise, is_narrow) {
        (true, _) => channels,
        (_, true) => pick(FEW_CHANNELS),
        _ => pick(&[channels / 4, channels / 2, channels, channels, channels * 2, channels * 4]),
    };
    let (side, aspect) = (pick(IMAGES).max(kernel), pick(&[3, 3, 3, 4]));
    let sizes = match rank {
        1 => vec![pick(&[100, 250, 1000, 3000, 16000])],
        2 => vec![side, side * aspect / 3],
        _ => vec![pick(&[4, 8, 16]), side, side],
    };
    let pad = pick(&[0, 1, 1, 1, 1]) * (kernel - 1) * dilation / 2;
    let axis = |input| Axis { input, kernel, stride, dilation, pads: [pad; 2], output_padding: 0 };
    let groups = if is_depthwise { channels } else { 1 };
    Problem { batch: 1, channels, filters, groups, transposed: false, axes: sizes.into_iter().map(axis).collect() }
}
