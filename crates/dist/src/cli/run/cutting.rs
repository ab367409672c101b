//! Cuts the work of `conv-run` into blocks whose size does not depend on that of the files.

use std::io::IsTerminal;
use std::ops::Range;

use anyhow::Result;
use conv_gemm::{Algorithm, Element, Plan};

use crate::blocks::{Block, Cutout};

/// The bytes of input and output that a block should have for each thread.
const BYTES_EACH: usize = 8 << 20;
/// The most input and output of a block, however many threads there are.
const MOST_BYTES: usize = 256 << 20;
/// The multiply-adds of a thread between two updates of the progress bar.
const WORK_OF_A_STEP: usize = 20_000_000_000;
/// Cutting a later axis scatters a block over the files. It must save this share of the halos to be worth it.
const PRICE_OF_SCATTERING: f64 = 0.15;
/// A box is halved only if the bytes for each of its outputs grow by less than this factor.
const MOST_GROWTH: f64 = 1.5;

/// The most that a block should hold.
struct Limits {
    bytes: usize,
    outputs: usize,
}

/// `threads` are those of each rank that works on a block, and `depth` is the multiply-adds of an output. A block
/// stays within `allowed_bytes` if the filter's reach lets it.
pub fn cut<X: Element, Y: Element>(
    plan: &Plan<X, Y>,
    share: &[Block],
    threads: &[usize],
    depth: usize,
    allowed_bytes: usize,
) -> Result<Vec<Block>> {
    let all_threads: usize = threads.iter().sum();
    // Each block reads all the weights, and a large transform fills its scratch only from many tiles.
    let wanted =
        (BYTES_EACH * all_threads).max(2 * threads.len() * plan.weight_bytes().max(2 * plan.workspace_bytes()));
    let is_watched = std::io::stderr().is_terminal() && plan.algorithm() != Algorithm::Fft;
    let outputs = if is_watched { WORK_OF_A_STEP.div_ceil(depth.max(1)) * all_threads } else { usize::MAX };
    let limits = Limits { bytes: wanted.min(MOST_BYTES).min(allowed_bytes), outputs };

    let image_bytes = plan.input_len() * size_of::<X>() + plan.output_len() * size_of::<Y>();
    let images = (limits.bytes / image_bytes).min(limits.outputs / plan.output_len()).max(1);
    let images = if images > threads.len() { images - images % threads.len() } else { images };
    let extent = extent(plan, &limits)?;
    let blocks = share.iter().flat_map(|block| {
        let boxes = boxes(&block.outputs, &extent);
        spans(block.images.clone(), images).flat_map(move |images| {
            boxes.clone().into_iter().map(move |outputs| Block { images: images.clone(), outputs })
        })
    });
    Ok(blocks.collect())
}

/// Cuts a box of outputs into boxes of at most `extent`, in C order.
fn boxes(outputs: &[Range<usize>], extent: &[usize]) -> Vec<Vec<Range<usize>>> {
    let mut boxes = vec![Vec::new()];
    for (range, &longest) in outputs.iter().zip(extent) {
        let mut with_this_axis = Vec::new();
        for outer_axes in &boxes {
            with_this_axis.extend(spans(range.clone(), longest).map(|span| [&outer_axes[..], &[span]].concat()));
        }
        boxes = with_this_axis;
    }
    boxes
}

/// Cuts a range into consecutive ranges of `longest`, of which the last may be shorter.
fn spans(range: Range<usize>, longest: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(longest).map(move |first| first..range.end.min(first + longest))
}

/// The size of the boxes of an image. It is halved along one axis after another, at the plan's cheap cuts.
fn extent<X: Element, Y: Element>(plan: &Plan<X, Y>, limits: &Limits) -> Result<Vec<usize>> {
    let size = plan.output_size();
    let steps = plan.cut_steps();
    let measure = |extent: &[usize]| -> Result<Limits> {
        // A box in the middle has a halo on every side.
        let middle = |(&size, &extent): (&usize, &usize)| size / extent / 2 * extent..(size / extent / 2 + 1) * extent;
        let cutout =
            Cutout::new(plan, &Block { images: 0..1, outputs: size.iter().zip(extent).map(middle).collect() })?;
        let outputs = cutout.output.len();
        Ok(Limits { bytes: cutout.input.len() * size_of::<X>() + outputs * size_of::<Y>(), outputs })
    };
    let mut extent = size.to_vec();
    loop {
        let now = measure(&extent)?;
        if now.bytes <= limits.bytes && now.outputs <= limits.outputs {
            return Ok(extent);
        }
        let mut choices = Vec::new();
        for axis in (0..size.len()).filter(|&axis| extent[axis] > steps[axis]) {
            let mut halved = extent.clone();
            halved[axis] = extent[axis].div_ceil(steps[axis]).div_ceil(2) * steps[axis];
            let then = measure(&halved)?;
            let bytes_each = |block: &Limits| block.bytes as f64 / block.outputs as f64;
            let growth = bytes_each(&then) / bytes_each(&now);
            // Where the halo is most of a box, a smaller one saves little memory and reads the files many times over.
            if growth < MOST_GROWTH {
                choices.push((growth + PRICE_OF_SCATTERING * axis as f64, halved));
            }
        }
        match choices.into_iter().min_by(|(a, _), (b, _)| a.total_cmp(b)) {
            Some((_, halved)) => extent = halved,
            None => return Ok(extent),
        }
    }
}

#[test]
fn blocks_stay_small_and_cover_any_shape_once() {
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
        let plan = Conv::new(&vec![1.0_f32; shape.iter().product()], &shape).padding(1).plan(size).unwrap();
        let blocks = cut(&plan, &[Block::whole(&plan, 0..batch)], &[2], 1, usize::MAX).unwrap();
        let cutouts: Vec<_> = blocks.iter().map(|block| Cutout::new(&plan, block).unwrap()).collect();
        assert!(cutouts.iter().all(|cutout| 4 * (cutout.input.len() + cutout.output.len()) <= MOST_BYTES), "{size:?}");
        assert_eq!(cutouts.iter().map(|cutout| cutout.output.len()).sum::<usize>(), batch * plan.output_len());
        let read: usize = cutouts.iter().map(|cutout| cutout.input.len()).sum();
        assert!(read < 2 * batch * plan.input_len(), "{size:?} is read {} times", read / batch / plan.input_len());
    }
}
