//! Where the elements of a slab lie in the tensors of a batch.

use std::ops::Range;

use conv_gemm::{Element, Layout, Plan, Result, Slab};

/// What a slab takes from the batch's input and output.
pub struct Cutout {
    /// The box of the outputs, unless the slab has whole images.
    pub region: Option<Vec<Range<usize>>>,
    pub input: Excerpt,
    pub output: Excerpt,
}

impl Cutout {
    pub fn new<X: Element, Y: Element>(plan: &Plan<X, Y>, slab: &Slab) -> Result<Cutout> {
        let is_whole = *slab == plan.whole_images(slab.images.clone());
        let inputs = if is_whole {
            Vec::new()
        } else {
            plan.region(&slab.outputs)?.input().to_vec()
        };
        Ok(Cutout {
            region: (!is_whole).then(|| slab.outputs.clone()),
            input: Excerpt::new(
                plan.input_shape(slab.images.end),
                plan.layout(),
                &slab.images,
                &inputs,
            ),
            output: Excerpt::new(
                plan.output_shape(slab.images.end),
                plan.layout(),
                &slab.images,
                &slab.outputs,
            ),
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
    /// Some images of a tensor, with all channels. Without `spatial` ranges they are whole.
    fn new(
        shape: Vec<usize>,
        layout: Layout,
        images: &Range<usize>,
        spatial: &[Range<usize>],
    ) -> Excerpt {
        let first_spatial = if layout == Layout::Nhwc { 1 } else { 2 };
        let mut ranges: Vec<_> = shape.iter().map(|&size| 0..size).collect();
        ranges[0] = images.clone();
        ranges[first_spatial..][..spatial.len()].clone_from_slice(spatial);
        Excerpt { shape, ranges }
    }

    pub fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).product()
    }

    pub fn stretches(&self) -> impl Iterator<Item = Stretch> {
        let Excerpt { shape, ranges } = self;
        // The axes after the last one that is cut are contiguous.
        let cut = (0..shape.len())
            .rfind(|&axis| ranges[axis] != (0..shape[axis]))
            .unwrap_or(0);
        let inner: usize = shape[cut + 1..].iter().product();
        let Range { start, end } = ranges[cut];
        // A range that wraps round has two spans.
        let spans = [
            start..end.min(shape[cut]),
            0..end.saturating_sub(shape[cut]),
        ];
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
        let all = lines.flat_map(move |line| {
            spans
                .clone()
                .map(|span| line + span.start * inner..line + span.end * inner)
        });
        all.filter(|in_tensor| !in_tensor.is_empty())
            .scan(0, |done, in_tensor| {
                let in_excerpt = *done..*done + in_tensor.len();
                *done = in_excerpt.end;
                Some(Stretch {
                    in_tensor,
                    in_excerpt,
                })
            })
    }
}
