//! What is worth fetching ahead in a large grey image.

use conv_pack::Tensor;

use super::output::Output;
use crate::kernel::coming::Coming;
use crate::layer::problem::Problem;

/// Smaller images tend to lie in a cache, and fetching them ahead would only cost time.
const UNCACHED_PIXELS: usize = 2_000_000;

/// The lines that the next block reads anew, and the outputs of this one, if a large grey image is
/// being filtered.
pub fn coming<'a>(
    problem: &Problem,
    tensor: &Tensor<'a>,
    (image, [z, y, x]): (usize, [usize; 3]),
    group: usize,
    output: &Output<'a>,
) -> Option<[Coming<'a>; 2]> {
    let stored = tensor.without_margins();
    let [_, _, height, width] = output.extent();
    let [_, down, across] = &problem.axes;
    let is_grey = (problem.channels, problem.filters) == (1, 1) && stored.conversion.is_identity();
    let is_dense = stored.strides.pixel == 1 && (down.stride, across.stride) == (1, 1);
    if !is_grey || !is_dense || problem.input_pixels() < UNCACHED_PIXELS {
        return None;
    }
    let [y, x] = if x + width < across.output {
        [y, x + width]
    } else {
        [y + height, 0]
    };
    // From an output to the line of its last tap, if the padding is the same on both sides.
    let below =
        (stored.size[1] + (down.kernel - 1) * down.dilation).saturating_sub(down.output) / 2;
    let input = stored.from(
        image,
        stored.line_start([z as isize, (y + below) as isize])? + x,
        group,
    )?;
    Some([Coming::new(input, stored.size[2]), output.area()?.coming()?])
}
