//! The pixel shuffle: each input pixel becomes a block of output pixels, which take its channels in
//! turn.

use std::marker::PhantomData;

use bytemuck::cast_slice_mut;
use conv_gemm::{Result, Stretch, Workspace};

use super::numbers::{Real, block, for_each_block, vectorized};
use super::view::{Operator, Storages, View};

/// The cycles for one element, since each is moved on its own.
const CYCLES_PER_MOVE: f64 = 1.5;

pub struct Shuffle<R> {
    input: View,
    output: View,
    /// The depth, height and width of the input, and of a block.
    size: [usize; 3],
    block: [usize; 3],
    real: PhantomData<R>,
}

impl<R: Real> Shuffle<R> {
    pub fn new(factor: usize, input_size: &[usize], input: View, output: View) -> Self {
        let unused = 3 - input_size.len();
        let mut size = [1; 3];
        size[unused..].copy_from_slice(input_size);
        let mut block = [1; 3];
        block[unused..].fill(factor);
        Shuffle {
            input,
            output,
            size,
            block,
            real: PhantomData,
        }
    }

    #[inline(always)]
    fn run_task(&self, input: &[R], stretch: Stretch<'_>) {
        let [_, height, width] = self.size;
        let [block_depth, block_height, block_width] = self.block;
        let block_len = block_depth * block_height * block_width;
        let mut pixels =
            cast_slice_mut::<u8, R>(stretch.output).chunks_exact_mut(self.output.pitch);
        let mut done = stretch.units.start;
        while done < stretch.units.end {
            // Planes count on from one image to the next.
            let line = done / (width * block_width);
            let plane = line / (height * block_height);
            let y = line % (height * block_height);
            let x = done % (width * block_width);
            let first_channel =
                (plane % block_depth * block_height + y % block_height) * block_width;
            let mut source = ((plane / block_depth * height + y / block_height) * width
                + x / block_width)
                * self.input.pitch;
            let mut within_block = x % block_width;
            let count = width * block_width - x;
            for pixel in pixels.by_ref().take(count) {
                let blocks = &input[source..][..self.input.channels];
                let values = &mut pixel[self.output.first..][..self.output.channels];
                let picked = &blocks[first_channel + within_block..];
                match block_len {
                    4 => pick_of_four(picked, values),
                    _ => pick(picked, block_len, values),
                }
                within_block += 1;
                if within_block == block_width {
                    within_block = 0;
                    source += self.input.pitch;
                }
            }
            done += count;
        }
    }
}

/// Copies the first element of each block.
#[inline(always)]
fn pick<R: Copy>(blocks: &[R], block_len: usize, values: &mut [R]) {
    for (value, block) in values.iter_mut().zip(blocks.chunks(block_len)) {
        *value = block[0];
    }
}

/// [`pick`] for the commonest block. With constant places, it takes a few shuffles of vectors.
#[inline(always)]
fn pick_of_four<R: Copy>(blocks: &[R], values: &mut [R]) {
    for_each_block!(values.len(), [], true, |first, WIDTH| {
        let blocks: &[R; 4 * WIDTH - 3] = block(blocks, 4 * first);
        let picked: [R; WIDTH] = std::array::from_fn(|index| blocks[4 * index]);
        values[first..][..WIDTH].copy_from_slice(&picked);
    });
}

impl<R: Real> Operator for Shuffle<R> {
    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()> {
        let input = self.input.elements(storages.operands[0]);
        let work = self
            .output
            .by_pixels(self.output.len() as f64 * CYCLES_PER_MOVE);
        workspace.spread(storages.output, work, &|stretch| {
            vectorized(
                #[inline(always)]
                || self.run_task(input, stretch),
            )
        })
    }
}
