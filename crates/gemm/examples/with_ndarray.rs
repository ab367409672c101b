//! Convolves `ndarray` arrays: finds the edges of a square with the two Sobel filters.
//!
//! ```text
//! cargo run --release -p conv-gemm --example with_ndarray
//! ```

use anyhow::{Context, Result, ensure};
use conv_gemm::Conv;
use ndarray::{Array4, ArrayD, ArrayView4, Axis, array, s, stack};

/// `torch.nn.functional.conv2d`, for views with any strides. To run a layer more than once, keep
/// its plan.
fn conv2d(
    images: ArrayView4<f32>,
    weights: ArrayView4<f32>,
    padding: usize,
) -> Result<ArrayD<f32>> {
    // These copy only an array that is not already in C order.
    let images = images.as_standard_layout();
    let weights = weights.as_standard_layout();
    let conv = Conv::new(
        weights.as_slice().context("weights not in C order")?,
        weights.shape(),
    )
    .padding(padding);
    let plan = conv.plan(&images.shape()[2..])?;

    // A slice has no shape: without this, wrong channels could pass for another batch size.
    let batch = images.len_of(Axis(0));
    ensure!(
        images.shape() == plan.input_shape(batch),
        "{:?} is not {:?}",
        images.shape(),
        plan.input_shape(batch)
    );

    let output = plan.run(images.as_slice().context("images not in C order")?)?;
    Ok(ArrayD::from_shape_vec(plan.output_shape(batch), output)?)
}

fn main() -> Result<()> {
    let mut image = Array4::zeros((1, 1, 8, 8));
    image.slice_mut(s![0, 0, 2..6, 2..6]).fill(1.0);

    let sobel = array![[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]];
    let weights = stack![Axis(0), sobel, sobel.t()].insert_axis(Axis(1));

    let edges = conv2d(image.view(), weights.view(), 1)?;
    println!("Left to right:\n{:2.0}", edges.slice(s![0, 0, .., ..]));
    println!("Top to bottom:\n{:2.0}", edges.slice(s![0, 1, .., ..]));
    Ok(())
}
