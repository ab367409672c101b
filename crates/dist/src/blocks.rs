//! Parts of a batch: which belong to a rank, and where their elements lie.
//!
//! A *block* is some images and a box of their outputs. A *slab* is a block of one image that is cut only along its
//! first spatial axis. That axis falls into *bands*, between which a plan is cheap to cut.

use std::ops::Range;

use conv_gemm::{Element, Layout, Plan, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub images: Range<usize>,
    /// The positions along each spatial axis.
    pub outputs: Vec<Range<usize>>,
}

impl Block {
    pub fn whole<X: Element, Y: Element>(plan: &Plan<X, Y>, images: Range<usize>) -> Block {
        Block { images, outputs: plan.output_size().iter().map(|&size| 0..size).collect() }
    }

    pub fn is_whole<X: Element, Y: Element>(&self, plan: &Plan<X, Y>) -> bool {
        self.outputs.iter().map(Range::len).eq(plan.output_size().iter().copied())
    }
}

/// The number of bands in one image.
#[cfg(feature = "mpi")]
pub fn bands<X: Element, Y: Element>(plan: &Plan<X, Y>) -> usize {
    plan.output_size()[0].div_ceil(plan.cut_steps()[0])
}

/// A rank's even share of the bands of a batch: the end of an image, whole images, and the start of another.
#[cfg(feature = "mpi")]
pub fn share<X: Element, Y: Element>(plan: &Plan<X, Y>, batch: usize, rank: usize, ranks: usize) -> Vec<Block> {
    let per_image = bands(plan);
    let step = plan.cut_steps()[0];
    let mut left = crate::shard(batch * per_image, rank, ranks);
    let mut blocks = Vec::new();
    while !left.is_empty() {
        let image = left.start / per_image;
        let first = left.start % per_image;
        let end = per_image.min(first + left.len());
        let images = if first == 0 { (left.len() / per_image).max(1) } else { 1 };
        let mut block = Block::whole(plan, image..image + images);
        block.outputs[0] = first * step..block.outputs[0].end.min(end * step);
        blocks.push(block);
        left.start += images * (end - first);
    }
    blocks
}

/// A block on its own: what it takes from the batch's tensors, and the plan from the one excerpt to the other.
pub struct Cutout<X, Y> {
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub plan: Plan<X, Y>,
    pub input: Excerpt,
    pub output: Excerpt,
}

impl<X: Element, Y: Element> Cutout<X, Y> {
    pub fn new(whole: &Plan<X, Y>, block: &Block) -> Result<Self> {
        let region = (!block.is_whole(whole)).then(|| whole.region(&block.outputs)).transpose()?;
        let first_spatial = if whole.layout() == Layout::Nhwc { 1 } else { 2 };
        let excerpt = |shape: Vec<usize>, spatial: &[Range<usize>]| {
            let mut ranges: Vec<_> = shape.iter().map(|&size| 0..size).collect();
            ranges[0] = block.images.clone();
            ranges[first_spatial..][..spatial.len()].clone_from_slice(spatial);
            Excerpt { shape, ranges }
        };
        Ok(Cutout {
            plan: region.as_ref().map_or(whole, |region| region.plan()).clone(),
            input: excerpt(whole.input_shape(block.images.end), region.as_ref().map_or(&[], |region| region.input())),
            output: excerpt(whole.output_shape(block.images.end), &block.outputs),
        })
    }
}

/// A box of a tensor in C order. A range that passes the end of its axis goes on at the start.
pub struct Excerpt {
    shape: Vec<usize>,
    ranges: Vec<Range<usize>>,
}

/// Elements that follow each other both in the tensor and in the excerpt.
pub struct Stretch {
    pub in_tensor: Range<usize>,
    pub in_excerpt: Range<usize>,
}

impl Excerpt {
    pub fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).product()
    }

    pub fn stretches(&self) -> impl Iterator<Item = Stretch> {
        let Excerpt { shape, ranges } = self;
        // The axes after the last one that is cut are contiguous.
        let cut = (0..shape.len()).rfind(|&axis| ranges[axis] != (0..shape[axis])).unwrap_or(0);
        let inner: usize = shape[cut + 1..].iter().product();
        let Range { start, end } = ranges[cut];
        // A range that wraps round has two spans.
        let spans = [start..end.min(shape[cut]), 0..end.saturating_sub(shape[cut])];
        let line_start = move |mut line: usize| {
            let mut stride = shape[cut] * inner;
            let mut offset = 0;
            for (range, size) in ranges.iter().zip(shape).take(cut).rev() {
                offset += (range.start + line % range.len()) % size * stride;
                line /= range.len();
                stride *= size;
            }
            offset
        };
        let lines = (0..ranges[..cut].iter().map(Range::len).product()).map(line_start);
        let all =
            lines.flat_map(move |line| spans.clone().map(|span| line + span.start * inner..line + span.end * inner));
        all.filter(|in_tensor| !in_tensor.is_empty()).scan(0, |done, in_tensor| {
            let in_excerpt = *done..*done + in_tensor.len();
            *done = in_excerpt.end;
            Some(Stretch { in_tensor, in_excerpt })
        })
    }
}
