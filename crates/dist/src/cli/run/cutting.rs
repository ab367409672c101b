//! Chooses the size of the slabs of `conv-run`, which does not depend on that of the files.

use std::io::IsTerminal;

use anyhow::Result;
use conv_gemm::{Algorithm, Plan, Slab};

use super::header::{ElementType, Stored};
use crate::excerpts::Cutout;

/// The bytes of input and output that a slab should have for each thread.
const BYTES_EACH: usize = 8 << 20;
/// The most input and output of a slab, however many threads there are.
const MOST_BYTES: usize = 256 << 20;
/// Under a cap that leaves less than this, smaller slabs would not help, and their list would be
/// long.
const LEAST_BYTES: usize = 64 << 10;
/// The multiply-adds of a thread between two updates of the progress bar.
const WORK_OF_A_STEP: usize = 20_000_000_000;

/// The slabs of a run, with all that a stream needs to know of their plan.
pub struct Slabs {
    pub cutouts: Vec<Cutout>,
    pub input_type: ElementType,
    pub output_type: ElementType,
    /// The size of the packed weights, for the message of a refusal.
    pub weight_bytes: usize,
}

/// Cuts a share of the batch into slabs, which stay within `allowed_bytes` if the filter's reach
/// lets them.
///
/// `threads` are those of each rank that works on a slab, and `depth` is the multiply-adds of an
/// output.
pub fn cut<X: Stored, Y: Stored>(
    plan: &Plan<X, Y>,
    share: &[Slab],
    threads: &[usize],
    depth: usize,
    allowed_bytes: usize,
) -> Result<Slabs> {
    let ranks = threads.len();
    let all_threads: usize = threads.iter().sum();
    let image_bytes = plan.input_len() * size_of::<X>() + plan.output_len() * size_of::<Y>();
    // Each slab reads all the weights, and a large transform fills its scratch only from many
    // tiles.
    let worthwhile = 2 * ranks * plan.weight_bytes().max(2 * plan.workspace_bytes());
    let mut bytes = (BYTES_EACH * all_threads)
        .max(worthwhile)
        .min(MOST_BYTES)
        .min(allowed_bytes.max(LEAST_BYTES));
    if std::io::stderr().is_terminal() && plan.algorithm() != Algorithm::Fft {
        let outputs_of_a_step = WORK_OF_A_STEP.div_ceil(depth.max(1)) * all_threads;
        bytes =
            bytes.min(outputs_of_a_step.saturating_mul(image_bytes.div_ceil(plan.output_len())));
    }
    // Whole images should divide evenly among the ranks.
    let images = bytes / image_bytes;
    if images > ranks {
        bytes = (images - images % ranks) * image_bytes;
    }

    let mut cutouts = Vec::new();
    for part in share {
        for slab in plan.slabs_within(part, bytes)? {
            cutouts.push(Cutout::new(plan, &slab)?);
        }
    }
    Ok(Slabs {
        cutouts,
        input_type: X::TYPE,
        output_type: Y::TYPE,
        weight_bytes: plan.weight_bytes(),
    })
}

#[test]
fn slabs_stay_small_and_cover_any_shape_once() {
    use conv_gemm::Conv;

    let shapes: [(usize, usize, &[usize]); 5] = [
        (1, 1, &[40_000, 40_000]),
        (9000, 16, &[64, 64]),
        (1, 2, &[3, 1 << 28]),
        (2, 8, &[300, 900, 900]),
        (1, 1, &[1 << 31]),
    ];
    for (batch, channels, size) in shapes {
        let shape = [&[channels; 2], &vec![3; size.len()][..]].concat();
        let plan = Conv::new(&vec![1.0_f32; shape.iter().product()], &shape)
            .padding(1)
            .plan(size)
            .unwrap();
        let cutouts = cut(&plan, &[plan.whole_images(0..batch)], &[2], 1, usize::MAX)
            .unwrap()
            .cutouts;
        assert!(
            cutouts
                .iter()
                .all(|cutout| 4 * (cutout.input.len() + cutout.output.len()) <= MOST_BYTES),
            "{size:?}"
        );
        assert_eq!(
            cutouts
                .iter()
                .map(|cutout| cutout.output.len())
                .sum::<usize>(),
            batch * plan.output_len()
        );
        let read: usize = cutouts.iter().map(|cutout| cutout.input.len()).sum();
        assert!(
            read < 2 * batch * plan.input_len(),
            "{size:?} is read {} times",
            read / batch / plan.input_len()
        );
    }
}
